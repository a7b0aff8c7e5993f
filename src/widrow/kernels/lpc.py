"""Linear prediction, to interpolate a signal across gaps or extrapolate it past its end.

The autoregressive model is fitted by Burg's method (Burg, 1975, "Maximum Entropy Spectral Analysis"). The forward and
backward extrapolations are crossfaded, a single-model variant of Etter (1996).
"""

import functools

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.validation import Array

_MAX_ORDER = 32
_MIN_SAMPLES_PER_COEFFICIENT = 4
_MAX_FIT_SAMPLES = 2**15
_RELATIVE_DITHER_STD = 1e-4  # fraction of the signal's RMS
_ENERGY_FLOOR = 1e-300  # prevents division by zero
_STABILITY_MARGIN = 1e-9  # relative; keeps the magnitude of each reflection coefficient below 1
_FLUSH_MAGNITUDE = 1e-100  # smaller predictions are set to zero, to avoid denormals


@inline
def raise_order(polynomial: Array, order: int, reflection: complex) -> None:
    """Extend a prediction error filter to `order` by a reflection coefficient (the Levinson step), in place."""
    for k in range(order // 2 + 1):
        low, high = polynomial[k], polynomial[order - k]
        polynomial[k] = low + reflection * high.conjugate()
        polynomial[order - k] = high + reflection * low.conjugate()


@kernel
def _fit_burg(forward_errors: Array, backward_errors: Array, polynomial: Array) -> None:
    """Fit the prediction error filter A(z) into `polynomial` by Burg's method, which is always stable.

    `forward_errors` (f) and `backward_errors` (b) start as copies of the signal, and are overwritten.
    """
    sample_count = len(forward_errors)
    for order in range(1, len(polynomial)):
        cross_correlation = forward_errors[0] * 0
        energy = _ENERGY_FLOOR
        for n in range(sample_count - order):
            f, b = forward_errors[np.uint64(n + order)], backward_errors[np.uint64(n)]
            cross_correlation += f * b.conjugate()
            energy += (f * f.conjugate() + b * b.conjugate()).real
        reflection = -2 * cross_correlation / (energy * (1 + _STABILITY_MARGIN))
        for n in range(sample_count - order):
            f, b = forward_errors[np.uint64(n + order)], backward_errors[np.uint64(n)]
            forward_errors[np.uint64(n + order)], backward_errors[np.uint64(n)] = (
                f + reflection * b,
                b + reflection.conjugate() * f,
            )
        raise_order(polynomial, order, reflection)


@kernel
def _predict_gaps(samples: Array, gap_indices: Array, direction: int, polynomial: Array, distances: Array) -> None:
    """Predict the samples at `gap_indices` in turn, and write each one's distance from the last valid sample.

    `direction` is 1 to predict forwards and -1 to predict backwards. `samples` is circular.
    """
    distance = 0
    for position, n in enumerate(gap_indices):
        is_continued = position > 0 and (n - gap_indices[position - 1] - direction) % len(samples) == 0
        distance = distance + 1 if is_continued else 1
        distances[position] = distance
        prediction = samples[0] * 0
        for k in range(1, len(polynomial)):
            index = n - direction * k
            prediction -= polynomial[k] * samples[index - len(samples) if index >= len(samples) else index]
        samples[n] = prediction if abs(prediction) > _FLUSH_MAGNITUDE else 0


def interpolate_gaps(samples: Array, is_valid: Array) -> Array:
    """Return the circular, zero-mean signal `samples`, predicted from both sides where `is_valid` is False."""
    interpolated = samples.copy()
    first_valid = int(is_valid.argmax())
    polynomial = fit_predictor(samples, is_valid)
    # A gap that wraps around the end is predicted in one run.
    gap_indices = np.roll(np.flatnonzero(~is_valid), -first_valid)
    forward_distances, backward_distances = np.empty((2, len(gap_indices)))
    _predict_gaps(interpolated, gap_indices, 1, polynomial, forward_distances)
    forward_predictions = interpolated[gap_indices]
    _predict_gaps(interpolated, gap_indices[::-1].copy(), -1, polynomial.conj(), backward_distances)
    forward_weights = np.cos(np.pi / 2 * forward_distances / (forward_distances + backward_distances[::-1])) ** 2
    interpolated[gap_indices] += forward_weights * (forward_predictions - interpolated[gap_indices])
    return interpolated


@functools.cache
def _get_dither() -> Array:
    return np.random.default_rng(0).standard_normal(_MAX_FIT_SAMPLES)


def fit_predictor(samples: Array, is_valid: Array) -> Array:
    """Return the prediction error filter of `samples`, which have zero mean, with gaps bridged linearly."""
    first_valid = int(is_valid.argmax())
    valid_indices = first_valid + np.flatnonzero(is_valid[first_valid : first_valid + _MAX_FIT_SAMPLES])
    bridged = samples[first_valid : valid_indices[-1] + 1].copy()
    if len(bridged) > len(valid_indices):
        bridged = np.interp(np.arange(first_valid, valid_indices[-1] + 1), valid_indices, samples[valid_indices])
    # Add dither: on an exactly periodic signal, rounding would make the predictor unstable.
    dither_std = _RELATIVE_DITHER_STD * np.sqrt(np.mean(np.abs(bridged) ** 2))
    bridged += dither_std * _get_dither()[: len(bridged)]
    polynomial = np.zeros(min(_MAX_ORDER, len(valid_indices) // _MIN_SAMPLES_PER_COEFFICIENT) + 1, samples.dtype)
    polynomial[0] = 1
    _fit_burg(bridged.copy(), bridged, polynomial)
    return polynomial

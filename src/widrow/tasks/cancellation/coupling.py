"""AC coupling in the primary's amplifier: a first-order high-pass filter that the references did not pass through.

Its pole is near 1, so no short path represents it. The time constant is the one with the largest Whittle likelihood
at low frequencies, where the rest of the path is close to a polynomial in frequency.
"""

import numpy as np

from widrow.tasks.cancellation.spectra import abs_squared, smooth_periodogram, to_single
from widrow.validation import Array

_BAND_DIVISOR = 24  # the lowest 1/24 of the bins are used
_MIN_BIN_COUNT = 64
_MAX_REFERENCE_COUNT = 8
_POLYNOMIAL_DEGREE = 2
_MIN_TIME_CONSTANT_SAMPLES = 32  # a shorter one is part of an ordinary path
_MIN_TIME_CONSTANT_COUNT = 16  # in the segment
_REFINEMENT_OCTAVES = (0.5, 0.25, 0.125, 0.0625)
_MAX_REFINEMENT_GAIN = 2  # in the product of the log likelihood ratio and the time constant
_MIN_LOG_LIKELIHOOD_RATIO = 30.0
_MIN_LOG_LIKELIHOOD_PER_BIN = 1.0  # of those below the corner frequency
_RESPONSE_TIME_CONSTANTS = 10


def compute_highpass_response(time_constant: float, angular_frequencies: Array) -> Array:
    """Return the frequency response of the filter; `time_constant` is in samples."""
    return _compute_response(time_constant, np.exp(-1j * angular_frequencies))


def _compute_response(time_constant: float, delays: Array) -> Array:
    return np.asarray((1 - delays) / (1 - np.exp(-1 / time_constant) * delays))


def compute_highpass_tail(time_constant: float) -> Array:
    """Return the impulse response of the filter, less its leading 1."""
    pole = np.exp(-1 / time_constant)
    return np.append(0, (pole - 1) * pole ** np.arange(int(_RESPONSE_TIME_CONSTANTS * time_constant)))


def find_time_constant(spectrum: Array, reference_spectra: Array, delay: int) -> float | None:
    """Return the time constant in samples, if there is evidence of one. Spectra are of real signals of even length."""
    length, bin_count = 2 * (len(spectrum) - 1), len(spectrum) // _BAND_DIVISOR
    if bin_count < _MIN_BIN_COUNT or len(reference_spectra) > _MAX_REFERENCE_COUNT:
        return None
    target, frequencies = spectrum[1:bin_count], 2 * np.pi * np.arange(1, bin_count) / length
    polynomials = (1j * frequencies / frequencies[-1]) ** np.arange(_POLYNOMIAL_DEGREE + 1)[:, np.newaxis]
    delayed = reference_spectra[:, np.newaxis, 1:bin_count] * np.exp(-1j * frequencies * delay)
    regressors = to_single(delayed * polynomials).reshape(-1, len(target))
    delays = np.exp(-1j * frequencies)
    initial_psd = smooth_periodogram(abs_squared(target), length)

    def compute_log_likelihood(time_constant: float | None) -> float:
        filtered = regressors * to_single(_compute_response(time_constant, delays)) if time_constant else regressors
        psd = initial_psd
        for _ in range(2):
            adjoint = filtered.conj() / psd
            weights = np.linalg.lstsq((adjoint @ filtered.T).real, (adjoint @ target).real)[0]
            psd = smooth_periodogram(abs_squared(target - weights @ filtered), length)
        return -float(np.log(psd).sum(dtype=float))

    octave_count = int(np.log2(length / (_MIN_TIME_CONSTANT_COUNT * _MIN_TIME_CONSTANT_SAMPLES))) + 1
    scores = {
        value: compute_log_likelihood(value) for value in _MIN_TIME_CONSTANT_SAMPLES * 2.0 ** np.arange(octave_count)
    }
    baseline = compute_log_likelihood(None)
    # A long path, such as a room's, can resemble the filter slightly over many bins.
    min_product = _MIN_LOG_LIKELIHOOD_PER_BIN * length / (2 * np.pi)  # of the ratio and the time constant
    best = max(scores, key=scores.__getitem__, default=0)
    if not best or scores[best] - baseline < max(
        _MIN_LOG_LIKELIHOOD_RATIO, min_product / (_MAX_REFINEMENT_GAIN * best)
    ):
        return None
    for octaves in _REFINEMENT_OCTAVES:
        best = max(scores, key=scores.__getitem__)
        scores |= {value: compute_log_likelihood(value) for value in (best / 2**octaves, best * 2**octaves)}
    best = max(scores, key=scores.__getitem__)
    is_close_fit = scores[best] - baseline > min_product / best
    return float(best) if is_close_fit and best > _MIN_TIME_CONSTANT_SAMPLES else None

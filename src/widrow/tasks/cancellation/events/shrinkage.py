"""Wiener shrinkage of a noisy sequence at each position and scale.

The scales are those of the undecimated wavelet transform with a cubic B-spline (Starck, Fadili and Murtagh, 2007,
"The Undecimated Wavelet Decomposition and its Reconstruction"). Averages are weighted by the precision of each value.
"""

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.tasks.cancellation.events.epochs import EPSILON
from widrow.validation import Array

# The variance of each scale's coefficients for white noise of unit variance. It halves with each further scale.
_FINEST_SCALE_VARIANCE = 0.523
_SECOND_SCALE_VARIANCE = 0.0815
_HALF_WIDTH_STEPS = 3  # of the neighbourhood whose power is measured, in steps of the scale


def shrink(values: Array, precision: Array, noise_factor: float) -> Array:
    """Return the part of each row of `values` that exceeds its noise.

    The noise is white with variance 1 / `precision`, and is overestimated by `noise_factor` for a margin.
    """
    shrunk = np.zeros(values.shape)
    precision = np.broadcast_to(precision, values.shape).astype(float, order="C") + EPSILON
    _shrink_rows(values.astype(float, order="C"), precision, noise_factor, shrunk)
    return shrunk.astype(np.float32)


@inline
def _smooth_weighted(values: Array, precision: Array, step: int, means: Array, mean_precision: Array) -> None:
    """Filter with the B-spline whose taps are `step` apart, reflecting at the ends."""
    count = len(values)
    for n in range(count):
        total = weight_sum = 0.0
        for tap, coefficient in enumerate((1.0, 4.0, 6.0, 4.0, 1.0)):
            index = abs(n + (tap - 2) * step)
            index = min(index, 2 * count - 2 - index)
            total += coefficient * precision[index] * values[index]
            weight_sum += coefficient * precision[index]
        means[n], mean_precision[n] = total / weight_sum, weight_sum / 16


@kernel
def _shrink_rows(rows: Array, precisions: Array, noise_factor: float, out: Array) -> None:
    count = rows.shape[1]
    means, mean_precision = np.zeros(count), np.zeros(count)
    energy_sums, precision_sums = np.zeros(count + 1), np.zeros(count + 1)
    for row in range(len(rows)):
        values, precision = rows[row], precisions[row]
        step, scale_variance = 1, _FINEST_SCALE_VARIANCE
        while 2 * step < count:
            _smooth_weighted(values, precision, step, means, mean_precision)
            for n in range(count):
                energy_sums[n + 1] = energy_sums[n] + precision[n] * (values[n] - means[n]) ** 2
                precision_sums[n + 1] = precision_sums[n] + precision[n]
            for n in range(count):
                start, stop = max(n - _HALF_WIDTH_STEPS * step, 0), min(n + _HALF_WIDTH_STEPS * step + 1, count)
                excess = energy_sums[stop] - energy_sums[start] - noise_factor * scale_variance * (stop - start)
                if excess > 0:
                    power = excess * precision[n] / max(precision_sums[stop] - precision_sums[start], precision[n])
                    out[row, n] += (values[n] - means[n]) * power / (power + noise_factor * scale_variance)
                values[n], precision[n] = means[n], mean_precision[n]
            step, scale_variance = 2 * step, _SECOND_SCALE_VARIANCE / step
        energy = 0.0
        for n in range(count):
            energy += precision[n] * values[n] ** 2
        for n in range(count):
            out[row, n] += values[n] * max(1 - noise_factor / energy, 0) if energy else 0

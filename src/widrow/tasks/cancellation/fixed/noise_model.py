"""The fixed-path estimator's noise model: an autoregression (Yule-Walker), and a weight for each block of samples."""

import math
from typing import NamedTuple

import numpy as np

from widrow.kernels.correlation import fill_correlations
from widrow.kernels.jit import inline, kernel, vectorized
from widrow.kernels.lpc import raise_order
from widrow.kernels.stream import abs_squared
from widrow.tasks.cancellation.preprocess import LENGTH_MULTIPLE
from widrow.validation import Array

_AR_ORDER = 15
_MARGIN = _AR_ORDER + 1  # zeros beyond the ends of a signal, for the filters to read
_MISMATCH_FLOOR_FRACTION = 0.05  # of the smaller of the residual and interference powers, as in the smoother
_MIN_FLOOR_FRACTION = 1e-4  # of the residual power; single precision resolves this
_MIN_POWER = 1e-13  # for a primary of unit variance
WEIGHT_BLOCK_SIZE = 16  # samples
_GAUSSIAN_LOG_POWER_VARIANCE = 0.05  # of the smoothed block power of stationary white noise: 2 / (43 samples)
_MIN_USED_FRACTION = 0.5  # of the valid samples, that must be in complete blocks
_MIN_SHRINKAGE = 0.25  # of the typical variance, added to each local variance


class NoiseModel(NamedTuple):
    """With A the prediction error filter and W the weights, the residual's inverse covariance is A'WA."""

    polynomial: Array  # A
    weighted_innovation: Array  # WA @ residual
    weighted_residual: Array  # A'WA @ residual
    block_weights: Array  # the diagonal of W
    weight_sum: float
    weighting_gain_db: float  # the arithmetic over the geometric mean of the local variance
    prediction_gain_db: float
    residual_power: float


def fit_noise_model(samples: Array, output: Array, rows: range, gap_indices: Array) -> NoiseModel:
    """Fit `samples - output` over `rows`, outside the gaps. `output` has single precision, and is overwritten."""
    polynomial = np.zeros(_AR_ORDER + 1, samples.dtype)
    buffer = np.empty(len(samples) + 2 * _MARGIN, output.dtype)
    weights = np.zeros(len(samples) // WEIGHT_BLOCK_SIZE, np.float32)
    statistics = _fit_noise_model(samples, output, rows.start, rows.stop, gap_indices, polynomial, buffer, weights)
    return NoiseModel(polynomial, output, buffer[: len(samples)], weights, *statistics)


@kernel
def _fit_noise_model(
    samples: Array,
    output: Array,
    start: int,
    stop: int,
    gap_indices: Array,
    polynomial: Array,
    buffer: Array,
    weights: Array,
) -> tuple[float, float, float, float]:
    """Fill `weights`, `output` with the weighted innovation and `buffer` with the weighted residual."""
    buffer[: _MARGIN + start] = buffer[_MARGIN + stop :] = 0
    residual = buffer[_MARGIN:-_MARGIN]
    for n in range(np.uint64(start), np.uint64(stop)):
        residual[n] = samples[n] - output[n]
    # A block counts only if the prediction error filter reads no missing sample for it.
    is_valid = np.zeros(len(samples) // WEIGHT_BLOCK_SIZE, np.float32)
    is_valid[-(-(start + _AR_ORDER) // WEIGHT_BLOCK_SIZE) : stop // WEIGHT_BLOCK_SIZE] = 1
    for n in gap_indices:
        residual[n] = is_valid[n // WEIGHT_BLOCK_SIZE] = is_valid[(n + _AR_ORDER) // WEIGHT_BLOCK_SIZE] = 0

    sample_count = max(stop - start - len(gap_indices), 1)
    autocorrelation = _compute_autocorrelation(buffer, output, sample_count)
    power = autocorrelation[0].real + _MIN_POWER
    # Far below the interference, the residual is mostly path mismatch, so whitening is limited there.
    floor = _MISMATCH_FLOOR_FRACTION * min(power, abs(1 - power)) + _MIN_FLOOR_FRACTION * power
    autocorrelation[0] = power + floor
    prediction_gain_db = 10 * math.log10((power + floor) / _solve_levinson(autocorrelation, polynomial))

    factors = np.empty((1, len(polynomial)), output.dtype)
    for lag, coefficient in enumerate(polynomial):
        factors[0, _AR_ORDER - lag] = coefficient
    fill_correlations(factors, buffer, _MARGIN - _AR_ORDER, 0, output.reshape(1, -1))
    weight_sum, weighting_gain_db = _weight_blocks(output, is_valid, weights)
    if is_valid.sum() * WEIGHT_BLOCK_SIZE < _MIN_USED_FRACTION * sample_count:
        weighting_gain_db = math.inf  # the smoother loses fewer samples to scattered gaps
    for lag, coefficient in enumerate(polynomial):
        factors[0, lag] = coefficient.conjugate()
    # The last LENGTH_MULTIPLE samples are padding, and the filter must not read beyond them.
    length = len(samples) - LENGTH_MULTIPLE
    fill_correlations(factors, output, 0, 0, buffer[:length].reshape(1, -1))
    buffer[length:] = 0
    return weight_sum, weighting_gain_db, prediction_gain_db, power


@inline
def _compute_autocorrelation(padded_residual: Array, scratch: Array, sample_count: int) -> Array:
    """Return the lags up to the model's order, from sums short enough to be accurate in single precision."""
    residual = padded_residual[_MARGIN:]
    for n in range(len(scratch)):
        scratch[n] = residual[n].conjugate()
    products = np.empty((len(scratch) // LENGTH_MULTIPLE, _AR_ORDER + 1), scratch.dtype)
    fill_correlations(scratch.reshape(len(products), -1), padded_residual, _MARGIN, LENGTH_MULTIPLE, products)
    autocorrelation = np.zeros(_AR_ORDER + 1, type(scratch[0] * 1.0))
    factor = 1 / sample_count
    for index in range(len(products)):
        for lag in range(_AR_ORDER + 1):
            autocorrelation[lag] += factor * products[index, lag]
    return autocorrelation


@inline
def _solve_levinson(autocorrelation: Array, polynomial: Array) -> float:
    """Fill the zeroed `polynomial` by the Levinson-Durbin recursion, and return the innovation's power."""
    polynomial[0] = 1
    power = autocorrelation[0].real
    for order in range(1, len(polynomial)):
        reflection = polynomial[order]
        for k in range(order):
            reflection -= polynomial[k] * autocorrelation[order - k] / power
        raise_order(polynomial, order, reflection)
        power *= 1 - abs_squared(reflection)
    return float(power)


@vectorized
def _weight_blocks(innovation: Array, is_valid: Array, weights: Array) -> tuple[float, float]:
    """Divide each block by its variance. Return the sum of the weights, and their gain in dB over uniform weights.

    The local variances are shrunk as far as their spread is sampling noise, so that stationary noise gets uniform
    weights and loses no efficiency.
    """
    blocks = innovation.reshape(-1, WEIGHT_BLOCK_SIZE)
    powers = np.empty(len(is_valid), np.float32)
    for index in range(len(is_valid)):
        energy = np.float32(WEIGHT_BLOCK_SIZE * _MIN_POWER)
        for n in range(WEIGHT_BLOCK_SIZE):
            energy += abs_squared(blocks[index, n])
        powers[index] = is_valid[index] * energy / WEIGHT_BLOCK_SIZE
    local_powers = np.ones(len(is_valid), np.float32)
    count = power_sum = log_sum = log_square_sum = 0.0
    for index in range(1, len(is_valid) - 1):
        if is_valid[index]:
            total = powers[index - 1] + 2 * powers[index] + powers[index + 1]
            local_powers[index] = total / (is_valid[index - 1] + 2 + is_valid[index + 1])
            log_power = math.log(local_powers[index])
            count, power_sum = count + 1, power_sum + powers[index]
            log_sum, log_square_sum = log_sum + log_power, log_square_sum + log_power**2
    if not count:
        innovation[:] = 0
        return _MIN_POWER, math.inf
    typical_power = math.exp(log_sum / count)
    excess_variance = log_square_sum / count - (log_sum / count) ** 2 - _GAUSSIAN_LOG_POWER_VARIANCE
    prior_power = typical_power * max(_GAUSSIAN_LOG_POWER_VARIANCE / max(excess_variance, 1e-6), _MIN_SHRINKAGE)
    weight_sum = weighted_power = 0.0
    for index in range(len(is_valid)):
        weights[index] = is_valid[index] / (local_powers[index] + prior_power)
        weight_sum += weights[index]
        weighted_power += weights[index] * powers[index]
    for index in range(len(is_valid)):
        weights[index] = weight = np.float32(weights[index] * count / weighted_power)
        for n in range(WEIGHT_BLOCK_SIZE):
            blocks[index, n] *= weight
    weighting_gain_db = 10 * math.log10(power_sum / count / typical_power)
    return WEIGHT_BLOCK_SIZE * weight_sum * count / weighted_power, weighting_gain_db

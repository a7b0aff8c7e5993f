"""The fixed-path estimator's tests: which taps the evidence supports, and whether the path drifts."""

import math

import numpy as np

from widrow.kernels.jit import kernel, vectorized
from widrow.kernels.regression import fill_cholesky_factor, solve_best_prefix
from widrow.kernels.stream import abs_squared
from widrow.validation import Array

_MIN_ENERGY = 1e-300


@kernel
def select_taps(
    gram: Array, right_side: Array, noise_variance: float, precursor_count: int, is_delay_free: bool, weights: Array
) -> tuple[int, int, float]:
    """Solve the normal equations for the range of taps with the largest log evidence. Return that range and evidence.

    `weights` (taps, references) receives the solution. Its first `precursor_count` taps are at negative lags.
    """
    tap_count, reference_count = weights.shape
    forward, backward = np.arange(len(gram)), np.arange(len(gram) - 1, -1, -1)
    solution = weights.reshape(-1)
    start = 0
    # Taps before lag 0 are dropped first, because a periodic reference fits equally well at any lag.
    if is_delay_free and 0 < precursor_count < tap_count:
        count, _ = solve_best_prefix(gram, right_side, backward, reference_count, noise_variance, solution)
        start = min(tap_count - count, precursor_count)
    order = forward[start * reference_count :]
    count, log_evidence = solve_best_prefix(gram, right_side, order, reference_count, noise_variance, solution)
    stop = start + count
    if is_delay_free:
        order = backward[(tap_count - stop) * reference_count : (tap_count - start) * reference_count]
        count, log_evidence = solve_best_prefix(gram, right_side, order, reference_count, noise_variance, solution)
    return stop - count, stop, log_evidence


@kernel
def compute_drift_statistics(gradients: Array, hessian: Array, weights: Array) -> tuple[float, float]:
    """Return the log evidence that the gradients change slowly, and their variance inflation.

    `gradients` (weights, blocks) is overwritten. For a fixed path, they are white noise after whitening by `hessian`.
    The commonest drift is in the overall gain, so the direction of `weights` is also tested alone.
    """
    size, block_count = gradients.shape
    factor = np.empty_like(hessian)
    fill_cholesky_factor(hessian, np.arange(size), factor)
    gain_gradients, energy = np.zeros((1, block_count), gradients.dtype), _MIN_ENERGY
    for i in range(size):
        row = gradients[i]
        _add_scaled(gain_gradients[0], weights[i].conjugate(), row)
        for k in range(size):
            energy += (weights[i].conjugate() * hessian[i, k] * weights[k]).real
        for k in range(i):
            _add_scaled(row, -factor[i, k], gradients[k])
        scale = gradients.dtype.type(factor[i, i])
        for block in range(block_count):
            row[block] *= scale
    inflation = max(_compute_fast_variance(gradients), 1.0)
    gain_variance = max(_compute_fast_variance(gain_gradients), energy)
    return max(_test_groups(gradients, inflation), _test_groups(gain_gradients, gain_variance)), inflation


@vectorized
def _add_scaled(target: Array, factor: complex, source: Array) -> None:
    single_factor = target.dtype.type(factor)
    for index in range(len(target)):
        target[index] += single_factor * source[index]


@kernel
def _compute_fast_variance(rows: Array) -> float:
    """Return the variance of a row's sum, from the differences between adjacent blocks."""
    size, block_count = rows.shape
    energy = 0.0
    for i in range(size):
        for block in range(1, block_count):
            energy += abs_squared(rows[i, block] - rows[i, block - 1])
    return float(energy * block_count / (2 * size * max(block_count - 1, 1)))


@kernel
def _test_groups(rows: Array, variance: float) -> float:
    """Return the largest log evidence that the means of 2, 4, 8... groups of blocks differ by more than chance."""
    size, block_count = rows.shape
    sums = np.zeros((block_count + 1, size), type(rows[0, 0] * 1.0))
    for block in range(block_count):
        for i in range(size):
            sums[block + 1, i] = sums[block, i] + rows[i, block]
    log_evidence, group_count = 0.0, 2
    while group_count <= max(block_count // 2, 2):
        energy = 0.0
        for group in range(group_count):
            start, stop = group * block_count // group_count, (group + 1) * block_count // group_count
            fraction = (stop - start) / block_count
            for i in range(size):
                energy += abs_squared(sums[stop, i] - sums[start, i] - fraction * sums[block_count, i]) / fraction
        degrees_of_freedom = size * (group_count - 1)
        ratio = max(energy / (degrees_of_freedom * variance), 1.0)
        log_evidence = max(log_evidence, degrees_of_freedom / 2 * (ratio - 1 - math.log(ratio)))
        group_count *= 2
    return log_evidence

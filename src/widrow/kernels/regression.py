"""Small dense least-squares problems, at sizes where calling NumPy or LAPACK would cost more than the arithmetic."""

import math

import numpy as np

from widrow.kernels.jit import kernel
from widrow.validation import Array


@kernel
def fill_toeplitz_gram(correlations: Array, prefilter: Array, scale: float, gram: Array) -> None:
    """Set `gram[i, r, j, s]` to `scale` times the correlation of signals r and s at the lag `i - j`, after `prefilter`.

    `correlations` (lags, signals, signals) is centred on lag 0.
    """
    tap_count, signal_count = gram.shape[:2]
    autocorrelation = np.zeros(2 * len(prefilter) - 1, gram.dtype)
    for i in range(len(prefilter)):
        for j in range(len(prefilter)):
            autocorrelation[len(prefilter) - 1 + i - j] += scale * prefilter[i] * prefilter[j].conjugate()
    center = len(correlations) // 2 + len(prefilter) - 1
    for lag in range(tap_count):
        for r in range(signal_count):
            for s in range(signal_count):
                total = correlations[0, 0, 0] * 0
                for k in range(len(autocorrelation)):
                    total += autocorrelation[k] * correlations[center + lag - k, r, s]
                for j in range(tap_count - lag):
                    gram[j + lag, r, j, s] = total
                    gram[j, s, j + lag, r] = total.conjugate()


@kernel
def fill_cholesky_factor(gram: Array, order: Array, factor: Array) -> None:
    """Factorise the rows and columns `order` of `gram`. The diagonal of `factor` holds reciprocals.

    A regressor that the earlier ones span gets a zero there, which drops it.
    """
    for i in range(len(order)):
        for j in range(i + 1):
            value = gram[order[i], order[j]]
            for k in range(j):
                value -= factor[i, k] * factor[j, k].conjugate()
            factor[i, j] = value * factor[j, j].real if j < i else 1 / math.sqrt(value.real) if value.real > 0 else 0


@kernel
def solve_best_prefix(
    gram: Array, right_side: Array, order: Array, group_size: int, noise_variance: float, weights: Array
) -> tuple[int, float]:
    """Solve for as many leading groups of the unknowns in `order` as maximises the log evidence.

    Write the solution to `weights`, and return the number of groups and the log evidence. The Cholesky factor L
    orthogonalises the regressors in order, so each group's scores z = inv(L) b are independent. A group has a g-prior
    (Zellner 1986) with the best g, and costs one nat.
    """
    size = len(order)
    factor = np.empty((size, size), gram.dtype)
    fill_cholesky_factor(gram, order, factor)
    scores = np.empty(size, gram.dtype)
    energy = log_evidence = 0.0
    best_log_evidence, best_size = -math.inf, group_size
    for i in range(size):
        value = right_side[order[i]]
        for k in range(i):
            value -= factor[i, k] * scores[k]
        scores[i] = value * factor[i, i].real
        energy += (scores[i] * scores[i].conjugate()).real
        if (i + 1) % group_size == 0:
            variance_ratio = max(energy / (group_size * noise_variance), 1.0)
            log_evidence += group_size / 2 * (variance_ratio - 1 - math.log(variance_ratio)) - 1
            energy = 0.0
            if log_evidence > best_log_evidence:
                best_log_evidence, best_size = log_evidence, i + 1
    for i in range(len(weights)):
        weights[i] = 0
    for i in range(best_size - 1, -1, -1):
        weights[order[i]] = value = scores[i] * factor[i, i].real
        for k in range(i):
            scores[k] -= factor[i, k].conjugate() * value
    return best_size // group_size, best_log_evidence

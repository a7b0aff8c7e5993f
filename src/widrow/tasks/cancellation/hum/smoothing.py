"""The smoother of Whittaker (1923), with the penalty that maximises the marginal likelihood (Wahba, 1985)."""

import math
from typing import NamedTuple

import numpy as np

from widrow.kernels.jit import kernel
from widrow.validation import Array

_MAX_LOG_PENALTY = 9  # decimal logarithm, relative to the mean weight; this much gives nearly a constant
_SLOPE_PENALTY_RATIO = 1e-3  # over the penalty on curvature
_MIN_WEIGHT = 1e-4  # relative to the mean; keeps a piece with no valid samples solvable
_MIN_MEAN_WEIGHT = 1e-300
_KNOTS_PER_LOGARITHM = 16  # the product of this many pivots stays in range
_PIVOT, _FIRST, _SECOND = range(3)  # the diagonal of the factorisation, and the two bands of L


class Trajectory(NamedTuple):
    values: Array
    log_evidence: float  # relative to a constant in each piece


def fit_trajectory(observations: Array, weights: Array, is_connected: Array, min_log_penalty: int = -1) -> Trajectory:
    """Return the most likely smooth trajectory through `observations`, whose precisions are `weights`.

    It is complex, and may jump between two knots unless they are connected.
    """
    mean_weight = weights.mean() + _MIN_MEAN_WEIGHT
    penalties = 10.0 ** np.arange(_MAX_LOG_PENALTY, min_log_penalty - 1, -1)
    solutions = np.zeros((len(observations) + 2, 2, len(penalties)))
    misfits, log_determinants = np.zeros((2, len(penalties)))
    weights = np.maximum(weights / mean_weight, _MIN_WEIGHT)
    _solve(observations.astype(complex), weights, is_connected, penalties, solutions, misfits, log_determinants)
    costs = mean_weight * misfits + log_determinants
    best = costs.argmin()
    return Trajectory(solutions[:-2, :, best].copy().view(complex)[:, 0], costs[0] - costs[best])


def compute_constant_log_evidence(observations: Array, weights: Array, is_connected: Array, variance: float) -> float:
    """Return the evidence for a constant in each piece, with the prior `variance`, relative to zero."""
    piece_starts = np.flatnonzero(np.append(True, ~is_connected))
    sums, precisions = (np.add.reduceat(values, piece_starts) for values in (weights * observations, weights))
    return float(np.sum(np.abs(sums) ** 2 / (precisions + 1 / variance) - np.log1p(precisions * variance)))


@kernel
def _solve(
    observations: Array,
    weights: Array,
    is_connected: Array,
    penalties: Array,
    solutions: Array,
    misfits: Array,
    log_determinants: Array,
) -> None:
    """Solve (W + penalty D'D) solution = W observations as L diag(pivots) L', for all `penalties` side by side.

    `solutions` has the shape (knots + 2, real and imaginary, penalties). The last two rows are zero padding.
    """
    count, penalty_count = len(observations), len(penalties)
    # The relative penalties on the first difference from each knot, and on the second.
    slopes, curvatures = np.zeros(count + 2), np.zeros(count + 2)
    for n in range(count - 1):
        slopes[n] = _SLOPE_PENALTY_RATIO if is_connected[n] else 0.0
        curvatures[n] = 1.0 if n < count - 2 and is_connected[n] and is_connected[n + 1] else 0.0
    factors = np.zeros((count + 2, 3, penalty_count))
    products, inverse_penalties = np.ones(penalty_count), 1 / penalties
    for n in range(count):
        roughness = slopes[n] + slopes[n - 1] + curvatures[n] + 4 * curvatures[n - 1] + curvatures[n - 2]
        coupling = -slopes[n] - 2 * (curvatures[n] + curvatures[n - 1])
        weighted, weight, is_penalized = weights[n] * observations[n], weights[n], slopes[n] > 0
        curvature = curvatures[n]
        last, older = np.uint64(n - 1 if n > 0 else count), np.uint64(n - 2 if n > 1 else count)
        for k in range(penalty_count):
            first, second, last_pivot = factors[last, _FIRST, k], factors[older, _SECOND, k], factors[last, _PIVOT, k]
            pivot = weight + penalties[k] * roughness - first**2 * last_pivot - second**2 * factors[older, _PIVOT, k]
            factors[n, _PIVOT, k] = pivot
            factors[n, _FIRST, k] = (penalties[k] * coupling - factors[last, _SECOND, k] * first * last_pivot) / pivot
            factors[n, _SECOND, k] = penalties[k] * curvature / pivot
            solutions[n, 0, k] = weighted.real - first * solutions[last, 0, k] - second * solutions[older, 0, k]
            solutions[n, 1, k] = weighted.imag - first * solutions[last, 1, k] - second * solutions[older, 1, k]
            products[k] *= pivot * (inverse_penalties[k] if is_penalized else 1.0)
        if n % _KNOTS_PER_LOGARITHM == 0 or n == count - 1:
            for k in range(penalty_count):
                log_determinants[k] += math.log(products[k])
                products[k] = 1
    for index in range(count - 1, -1, -1):
        knot, following, farther = np.uint64(index), np.uint64(index + 1), np.uint64(index + 2)
        weight, slope, curvature = weights[knot], slopes[knot], curvatures[knot]
        for part in range(2):
            observation = observations[knot].imag if part else observations[knot].real
            for k in range(penalty_count):
                first, second = solutions[following, part, k], solutions[farther, part, k]
                value = solutions[knot, part, k] / factors[knot, _PIVOT, k]
                value -= factors[knot, _FIRST, k] * first + factors[knot, _SECOND, k] * second
                solutions[knot, part, k] = value
                roughness = slope * (first - value) ** 2 + curvature * (second - 2 * first + value) ** 2
                misfits[k] += weight * (observation - value) ** 2 + penalties[k] * roughness

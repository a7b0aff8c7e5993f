"""Forward selection of regressors by orthogonal least squares.

See Chen, Billings and Luo (1989), "Orthogonal least squares methods and their application to non-linear system
identification".
"""

import math

import numpy as np
from scipy import linalg

from widrow.validation import Array

_MIN_PIVOT_RATIO = 1e-10  # of a regressor's energy; less of it is new only by rounding error
_MIN_ERROR_RATIO = 1e-13  # of the target's energy
_MIN_SAMPLES_PER_WEIGHT = 5
_MAX_REJECTED_STEP_COUNT = 12  # correlated regressors may help only together, so the search goes on past its best


def solve_best_subset(gram: Array, cross_correlation: Array, energy: float, sample_count: int) -> Array:
    """Return least-squares weights, which are zero for the regressors that do not lower the error significantly.

    The penalty for each is that of the risk inflation criterion (Foster and George, 1994).
    """
    size = len(gram)
    penalty = math.log(size + 1) * (1 if gram.dtype.kind == "c" else 2)
    max_count = min(size, sample_count // _MIN_SAMPLES_PER_WEIGHT)
    pivots, correlations = gram.diagonal().real.copy(), cross_correlation.copy()
    min_pivots = _MIN_PIVOT_RATIO * pivots + np.finfo(float).tiny
    factor_rows, projections = np.zeros((max_count, size), gram.dtype), np.zeros(max_count, gram.dtype)
    order: list[int] = []
    error, best_count, best_score = energy, 0, 0.0
    while len(order) < min(max_count, best_count + _MAX_REJECTED_STEP_COUNT) and error > _MIN_ERROR_RATIO * energy:
        reductions = np.divide(np.abs(correlations) ** 2, pivots, out=np.zeros(size), where=pivots > min_pivots)
        index, step = int(reductions.argmax()), len(order)
        if not reductions[index]:
            break
        norm = math.sqrt(pivots[index])
        factor_rows[step] = row = (gram[index] - factor_rows[:step, index].conj() @ factor_rows[:step]) / norm
        projections[step] = correlations[index] / norm
        correlations -= row.conj() * projections[step]
        pivots -= np.abs(row) ** 2
        error = max(error - reductions[index], _MIN_ERROR_RATIO * energy)
        order.append(index)
        score = (sample_count - len(order)) * math.log(energy / error) - penalty * len(order)
        if score > best_score:
            best_count, best_score = len(order), score
    weights, selected = np.zeros(size, gram.dtype), order[:best_count]
    weights[selected] = linalg.solve_triangular(factor_rows[:best_count, selected], projections[:best_count])
    return weights

"""The expected error of an ellipsoid fit, over all directions."""

import math

import numpy as np

from widrow.tasks.calibration.geometry import EllipsoidProblem, make_fibonacci_sphere
from widrow.validation import Array

_DIRECTION_COUNT = 64
_MIN_CELL_DEGREES_OF_FREEDOM = 3
_BIAS_PER_NOISE_VARIANCE = 1.5  # noise moves points off a curved surface more outwards than inwards


def estimate_uncertainty(problem: EllipsoidProblem, design: Array, residuals: Array, cell_indices: Array) -> float:
    """Return the RMS error as a fraction of the radius; NaN if there are no residual degrees of freedom.

    Readings in one cell of directions share any systematic error, so the covariance is the larger of the classical one
    and the cluster-robust one of Liang and Zeger (1986), "Longitudinal data analysis using generalized linear models".
    """
    row_count, parameter_count = design.shape
    if row_count == parameter_count:
        return math.nan
    sensitivities = problem.compute_sensitivities(make_fibonacci_sphere(_DIRECTION_COUNT))
    error_weights = np.einsum("nik,nil->kl", sensitivities, sensitivities) / _DIRECTION_COUNT
    noise_variance = residuals @ residuals / (row_count - parameter_count)
    inverse_gram = np.linalg.inv(design.T @ design)
    variance = noise_variance * np.vdot(error_weights, inverse_gram)

    cell_sizes = np.bincount(cell_indices)
    cell_count = np.count_nonzero(cell_sizes)
    if cell_count >= parameter_count + _MIN_CELL_DEGREES_OF_FREEDOM:
        influences = inverse_gram @ [np.bincount(cell_indices, column * residuals) for column in design.T]
        clustered_variance = np.vdot(error_weights, influences @ influences.T)
        variance = max(variance, clustered_variance * cell_count / (cell_count - parameter_count))
    return math.hypot(math.sqrt(variance), _BIAS_PER_NOISE_VARIANCE * noise_variance)

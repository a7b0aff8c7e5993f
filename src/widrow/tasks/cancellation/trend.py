"""Removal of a slow trend that the primary shares with the references, on request.

Any two trends are correlated, so the data cannot show that one causes the other.
"""

import numpy as np

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import abs_squared, filter_circularly
from widrow.validation import Array

_SMOOTHING_DIVISOR = 100  # the references are smoothed over this fraction of the segment
_ITERATION_COUNT = 8
_CAUCHY_SCALE = 12  # times the median squared residual: 2.385 standard deviations of a Gaussian, squared


def fit_common_trend(primary: StandardizedSignal, references: Array, interference: Array) -> tuple[Array, Path]:
    """Return the output and the path of a robust regression of the residual on the smoothed `references`."""
    sample_count = primary.sample_count
    half_width = sample_count // (2 * _SMOOTHING_DIVISOR)
    taper = np.hanning(2 * half_width + 3)[1:-1, np.newaxis]
    taper /= taper.sum()
    extended = np.pad(references[:, :sample_count], ((0, 0), (half_width, half_width)), "symmetric")
    smoothed = [filter_circularly(row[np.newaxis], taper, -2 * half_width, len(row))[:sample_count] for row in extended]
    regressors = np.array([*smoothed, np.ones(sample_count)])
    residual, is_valid = (primary.samples - interference)[:sample_count], primary.is_valid[:sample_count]
    weights = is_valid.astype(float)
    for _ in range(_ITERATION_COUNT):
        adjoint = regressors.conj() * weights
        gains = np.linalg.lstsq(adjoint @ regressors.T, adjoint @ residual)[0]
        errors = abs_squared(residual - gains @ regressors)
        weights = is_valid / (errors + _CAUCHY_SCALE * np.median(errors[is_valid]) + np.finfo(float).eps)
    output = np.zeros_like(interference)
    output[:sample_count] = gains[:-1] @ regressors[:-1]
    return output, Path.from_response(taper * gains[:-1], -half_width)

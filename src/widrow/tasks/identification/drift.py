"""Identification of a system whose output drifts. Left in the residual, a drift makes spurious taps significant.

The remedy is a variant of Cochrane and Orcutt (1949), "Application of least squares regression to relationships
containing auto-correlated error terms": the same differencing of x and d removes the drift and preserves the response.
"""

import numpy as np

from widrow.filters.frozen import convolve_columns
from widrow.tasks.identification.fitting import ResponseEstimator
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.response import Response
from widrow.tasks.signals import copy_as_double
from widrow.validation import Array

# The test for drift is an analysis of variance of a subsample of the residual, in consecutive blocks.
_BLOCK_COUNT = 16
_MAX_TESTED_SAMPLE_COUNT = 512
_MIN_TESTED_SAMPLE_COUNT = 150
_MIN_DRIFT_FRACTION = 0.3  # of the residual's variance
_MIN_RESIDUAL_VARIANCE = 1e-10  # at the unit scale of d; less is rounding error
_DIFFERENCE_LAGS = (1, 3, 7, 13, 31, 61)  # samples; primes, which a periodic input is unlikely to repeat at
_MIN_SAMPLES_PER_LAG = 30
_MAX_VARIANCE_RATIO = 1.3  # of the differenced residual, relative to that at lag 1
_MAX_SHORT_TAP_COUNT = 16
_MIN_FIT_DB = 10
_MIN_IMPROVEMENT_RATIO = 0.9  # of the differenced residuals' variances


def estimate_response(
    x: NormalizedSignal, d: Array, taps: int | None, delay: int | None, bias: bool | None, at_rest: bool | None
) -> Response:
    """Return the filter for the output `d`. If its length is automatic and `d` drifts, it is fitted to differences."""
    dtype = x.dtype.type
    normalized = NormalizedSignal(d[:, None], dtype)
    response = ResponseEstimator(x, normalized, bias, at_rest).estimate_response(taps, delay)
    if taps is not None:
        return response
    has_drift = _has_drift(_sample_residual(x, normalized, response))
    # If the input drifts too, a long filter can imitate the drift of the output and leave none in the residual.
    if not (has_drift or (len(response.weights) > _MAX_SHORT_TAP_COUNT and _has_input_drift(x))):
        return response
    residual = _compute_residual(x.columns, d, response) / normalized.scales[0]
    lag = _select_difference_lag(residual)
    inputs, output = copy_as_double(x.columns), copy_as_double(d[:, None])
    inputs[lag:] -= inputs[:-lag]
    output[lag:] -= output[:-lag]
    output[:lag] = np.nan
    if np.sum(np.isfinite(output[:, 0]) & np.isfinite(inputs).all(axis=1)) < response.samples / 2:
        return response
    estimator = ResponseEstimator(NormalizedSignal(inputs, dtype), NormalizedSignal(output, dtype), None, at_rest)
    refitted = estimator.estimate_response(None, delay)
    new_residual = _compute_residual(x.columns, d, refitted) / normalized.scales[0]
    old_variance, new_variance = (
        _compute_difference_variance(values, lag) / max(1 - fit.weights.size / fit.samples, 1 / fit.samples)
        for values, fit in ((residual, response), (new_residual, refitted))
    )
    # A nonlinear system with a slow input also leaves a slow residual, but then the differences fit worse.
    if has_drift:
        is_better = refitted.fit_db > min(response.fit_db, _MIN_FIT_DB)
    else:
        is_better = refitted.fit_db > _MIN_FIT_DB and new_variance < _MIN_IMPROVEMENT_RATIO * old_variance
    if not is_better:
        return response
    offset = 0.0 if bias is False else np.nanmean(new_residual) * normalized.scales[0]
    note = f"d drifts, so the fit and its score are of differences at lag {lag}; the filter's output omits the drift."
    return refitted._replace(bias=offset, notes=(*refitted.notes, note))


def _select_rows(start: int, stop: int) -> Array:
    return np.linspace(start, stop - 1, min(max(stop - start, 0), _MAX_TESTED_SAMPLE_COUNT)).astype(int)


def _sample_residual(x: NormalizedSignal, d: NormalizedSignal, response: Response) -> Array:
    """Return evenly spaced samples of the residual, at the unit scale of `d`."""
    first_index = response.delay + len(response.weights) - 1
    rows = _select_rows(first_index, len(d.columns))
    windows = np.lib.stride_tricks.sliding_window_view(x.columns, len(response.weights), axis=0)
    with np.errstate(invalid="ignore"):
        outputs = np.einsum("nik,ki->n", windows[rows - first_index], response.weights[::-1])
        return np.asarray((d.columns[rows, 0] - outputs) / d.scales[0])


def _has_input_drift(x: NormalizedSignal) -> bool:
    return any(map(_has_drift, (x.columns[_select_rows(0, len(x.columns))] / x.scales).T))


def _has_drift(samples: Array) -> bool:
    samples = samples[np.isfinite(samples)]
    if len(samples) < _MIN_TESTED_SAMPLE_COUNT or samples.var() < _MIN_RESIDUAL_VARIANCE:
        return False
    block_means = [block.mean() for block in np.array_split(samples, _BLOCK_COUNT)]
    return bool(np.var(block_means) > _MIN_DRIFT_FRACTION * samples.var())


def _compute_residual(x: Array, d: Array, response: Response) -> Array:
    """Return `d` minus the output without its bias; NaN until the delay line is full."""
    weights = response.numerators[..., None]
    means = np.nanmean(inputs := copy_as_double(x), axis=0)
    residual: Array = copy_as_double(d) - convolve_columns(np.where(np.isnan(inputs), means, inputs), weights)[:, 0]
    residual[: len(weights) - 1] = np.nan
    return residual


def _select_difference_lag(residual: Array) -> int:
    """Return the longest lag over which the drift is below the noise. A longer lag keeps more low frequencies."""
    selected_lag, max_variance = 1, np.inf
    for lag in _DIFFERENCE_LAGS:
        variance = _compute_difference_variance(residual, lag)
        if len(residual) < _MIN_SAMPLES_PER_LAG * lag or variance >= max_variance:
            break
        selected_lag, max_variance = lag, min(max_variance, _MAX_VARIANCE_RATIO * variance)
    return selected_lag


def _compute_difference_variance(values: Array, lag: int) -> float:
    differences = values[lag:] - values[:-lag]
    differences = differences[~np.isnan(differences)]
    return float(differences.var()) if len(differences) else np.inf

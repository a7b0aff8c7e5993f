"""The test for instantaneous leakage: the references predict the primaries by another path while they are inactive."""

from typing import Literal, NamedTuple

import numpy as np

from widrow.tasks.cancellation.leakage.envelopes import ENVELOPE_SECONDS, MIN_DYNAMIC_RANGE_DB, smooth_samples
from widrow.validation import Array

# The thresholds were chosen on 80 EEG scenes with blinks, and 360 ECG and EEG scenes without leakage.
_INACTIVE_SECONDS = 1.0  # a heartbeat is never inactive for this long
_INACTIVE_QUANTILE = 0.4
_ACTIVE_QUANTILE = 0.97
_MIN_SPLIT_SECONDS = 40
_MAX_PART_COUNT = 3  # tested separately, so that a change of path is not taken for two paths
_MAX_TEST_ROWS = 4096
_MAX_TEST_WEIGHT_COUNT = 34
_MAX_TEST_LAG = 3
_FOLD_COUNT = 8
_MIN_ENERGY = 1e-12
_RIDGE_FRACTION = 1e-8
_MIN_INACTIVE_REDUCTION_DB = 0.3
_MIN_PATH_DIFFERENCE_DB = 3.5
# Ordinary interference is well predicted while inactive too, so the better that is, the more evidence is required.
_INACTIVE_REDUCTIONS_DB = (1.2, 1.8, 2.6)
_MIN_SAMPLING_ERROR_RATIOS = (2.5, 8, 25)
_DECISIVE_PATH_DIFFERENCE_DB = 14.0  # from which the lowest of those suffices

# "one path" is a path with delays that explains the active intervals too.
type Verdict = Literal["two paths", "one path", "inconclusive"]


class _PathErrors(NamedTuple):
    """Energies in one part of a recording, or an array of each for several parts."""

    inactive_energy: Array
    inactive_held_out: Array  # the error of the inactive rows' filter on those rows
    inactive_path: Array  # its error on the active rows
    sampling: Array  # the part of that which its own uncertainty explains
    active_gains: Array  # the error of one gain for each reference, fitted to the active rows


def count_paths(signals: Array, is_intermittent: Array, fs: float) -> Verdict:
    """Test high-passed `signals` of unit variance, with a row for each; the references are first."""
    from scipy import ndimage

    references = signals[: len(is_intermittent)][is_intermittent]
    power = smooth_samples(np.mean(references**2, axis=0, dtype=float), ENVELOPE_SECONDS * fs)
    span = max(int(_INACTIVE_SECONDS * fs), 1)
    peak_power = ndimage.maximum_filter1d(power, span)
    part_count = _MAX_PART_COUNT if len(power) >= _MIN_SPLIT_SECONDS * fs else 1
    parts = []
    for rows in np.array_split(np.arange(_MAX_TEST_LAG, len(power) - _MAX_TEST_LAG), part_count):
        sampled_rows = rows[:: 1 + len(rows) // _MAX_TEST_ROWS]
        floor, limit, peak = np.quantile(
            peak_power[sampled_rows], [_INACTIVE_QUANTILE / 2, _INACTIVE_QUANTILE, _ACTIVE_QUANTILE]
        )
        if peak > 10 ** (MIN_DYNAMIC_RANGE_DB / 10) * floor:
            inactive_rows = sampled_rows[peak_power[sampled_rows] <= limit]
            active_rows = rows[power[rows] >= np.quantile(power[sampled_rows], _ACTIVE_QUANTILE)]
            active_rows = active_rows[:: 1 + len(active_rows) // _MAX_TEST_ROWS]
            if len(inactive_rows) >= _FOLD_COUNT * _MAX_TEST_WEIGHT_COUNT:
                parts.append(_compare_paths(signals, len(is_intermittent), inactive_rows, active_rows))
    if not parts:
        return "inconclusive"
    errors = _PathErrors(*np.transpose(parts) + _MIN_ENERGY)
    differences_db = 10 * np.log10(errors.inactive_path / errors.active_gains)
    significance = np.sum((errors.inactive_path - errors.active_gains) / errors.sampling) / np.sqrt(len(parts))
    if differences_db.min() < -_MIN_PATH_DIFFERENCE_DB:
        return "one path"
    reduction_db = 10 * np.log10(errors.inactive_energy.sum() / errors.inactive_held_out.sum())
    min_significance = np.interp(reduction_db, _INACTIVE_REDUCTIONS_DB, _MIN_SAMPLING_ERROR_RATIOS)
    if np.median(differences_db) > _DECISIVE_PATH_DIFFERENCE_DB:
        min_significance = _MIN_SAMPLING_ERROR_RATIOS[0]
    has_leakage = (
        reduction_db > _MIN_INACTIVE_REDUCTION_DB
        and 2 * np.sum(differences_db > _MIN_PATH_DIFFERENCE_DB) > len(parts)
        and significance > min_significance
    )
    return "two paths" if has_leakage else "inconclusive"


def _compare_paths(signals: Array, reference_count: int, inactive_rows: Array, active_rows: Array) -> _PathErrors:
    """Fit a filter to the inactive rows, and test it on held-out ones and on the active rows."""
    max_lag = min(_MAX_TEST_LAG, _MAX_TEST_WEIGHT_COUNT // (2 * reference_count))
    lags = np.arange(-max_lag, max_lag + 1)[:, np.newaxis]

    def get_data(rows: Array) -> tuple[Array, Array]:
        regressors = signals[:reference_count].take(lags + rows, axis=1).reshape(-1, len(rows))
        return regressors.T.astype(float), signals[reference_count:].take(rows, axis=1).T.astype(float)

    folds = [get_data(rows) for rows in np.array_split(inactive_rows, _FOLD_COUNT)]
    grams, products = (np.array([fold[0].T @ fold[side] for fold in folds]) for side in (0, 1))
    ridge = (_RIDGE_FRACTION * grams.max() + np.finfo(float).tiny) * np.eye(grams.shape[1])
    weights = np.linalg.solve(grams.sum(axis=0) - grams + ridge, products.sum(axis=0) - products)
    inactive_energy = sum(np.sum(targets**2) for _, targets in folds)
    held_out_error = sum(np.sum((y - x @ w) ** 2) for (x, y), w in zip(folds, weights, strict=True))

    regressors, targets = get_data(active_rows)
    predictions = regressors @ weights
    inactive_path_error = np.sum((targets - predictions.mean(axis=0)) ** 2)
    sampling_error = (_FOLD_COUNT - 1) * predictions.var(axis=0).sum()  # the jackknife estimate
    simultaneous = regressors[:, max_lag :: len(lags)]
    active_path_error = np.sum((targets - simultaneous @ np.linalg.lstsq(simultaneous, targets)[0]) ** 2)
    return _PathErrors(
        *np.array([inactive_energy, held_out_error, inactive_path_error, sampling_error, active_path_error])
    )

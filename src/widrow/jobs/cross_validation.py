"""Cross-validation folds that keep dependent rows together, so that the score is what new data would get."""

import math
import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import fft
from sklearn.metrics import r2_score
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

import widrow
from widrow.validation import Array

type SplitMethod = Literal["shuffled", "contiguous", "grouped"]

_MAX_TESTED_CLASS_COUNT = 8
_MAX_LAG_ROWS = 64  # a table that interleaves several series is correlated at the number of series
_MIN_ROWS_PER_LAG = 10
_CORRELATION_SIGMAS = 3
_MIN_CORRELATION = 0.2
_MIN_TREND_CORRELATION = 0.95  # of an input; with less, a monotonic target means that the table was sorted by it
_MIN_ROWS_PER_INPUT = 2  # for the residuals of a linear fit to be informative


class Folds(NamedTuple):
    """The training and test indices of each fold; none if there are too few rows."""

    splits: list[tuple[Array, Array]]
    method: SplitMethod

    def compute_r_squared(self, y: Array, predicted: Array) -> float:
        """Return the R² of held-out predictions. A block of a series is scored about its own mean, as new data is."""
        means = np.zeros(y.shape)
        for _, test_indices in self.splits if self.method == "contiguous" else ():
            means[test_indices] = y[test_indices].mean(axis=0)
        return float(r2_score(y - means, predicted - means))


def make_folds(
    x: Array,
    y: Array,
    groups: Array | None,
    fold_count: int,
    seed: int,
    method: SplitMethod | None,
    *,
    is_classification: bool,
) -> Folds:
    """Return the folds. Unless `method` is given, it follows from `groups` and from the order of the rows."""
    is_stratified = is_classification and y.ndim == 1
    class_indices = np.unique(y, axis=0, return_inverse=True)[1].ravel() if is_classification else None
    if method is None and groups is not None:
        method = "grouped"
    elif method is None:
        targets = y.reshape(len(y), -1) if class_indices is None else _encode_common_classes(class_indices)
        method = "contiguous" if _has_serial_dependence(x, targets.astype(float)) else "shuffled"
    if method == "grouped" and groups is not None:
        fold_count = min(fold_count, int(groups.max()) + 1)
    else:
        fold_count = min(fold_count, int(np.unique(y, return_counts=True)[1].max()) if is_stratified else len(y))
    if fold_count < 2:
        return Folds([], method)

    splitter: Any
    if method == "grouped":
        splitter = GroupKFold(fold_count)
    elif method == "shuffled":
        splitter = (StratifiedKFold if is_stratified else KFold)(fold_count, shuffle=True, random_state=seed)
    else:
        splitter = (StratifiedKFold if is_stratified and _is_sorted_by_class(y) else KFold)(fold_count)
    with warnings.catch_warnings(action="ignore"):  # scikit-learn warns if a rare class is missing from some folds
        splits = list(splitter.split(y, y, groups))
    has_single_class = is_classification and any(len(np.unique(y[indices])) < 2 for indices, _ in splits)
    return Folds([] if has_single_class else splits, method)


def _encode_common_classes(class_indices: Array) -> Array:
    return np.asarray(class_indices[:, None] == np.argsort(-np.bincount(class_indices))[:_MAX_TESTED_CLASS_COUNT])


def _has_serial_dependence(x: Array, targets: Array) -> bool:
    """Return whether nearby rows share both their inputs and their errors, so that one predicts another."""
    max_lag = min(max(len(x) // _MIN_ROWS_PER_LAG, 1), _MAX_LAG_ROWS)
    fft_size = fft.next_fast_len(len(x) + max_lag, real=True)
    covariances = fft.irfft(np.abs(fft.rfft(_normalize_columns(targets), fft_size, axis=0)) ** 2, fft_size, axis=0)
    lag = 1 + int(covariances[1 : max_lag + 1].max(axis=1).argmax())
    if not _is_correlated(targets, lag, max_lag) or not _is_correlated(x, lag):
        return False
    steps = np.diff(targets, axis=0)
    is_sorted = np.all(steps >= 0) or np.all(steps <= 0)
    if is_sorted and _compute_max_correlation(x, lag) < _MIN_TREND_CORRELATION * _compute_max_correlation(targets, lag):
        return False
    if len(x) < _MIN_ROWS_PER_INPUT * x.shape[1]:
        return True
    residuals = targets - widrow.LinearNetwork().fit(x, targets).predict(x)
    return _is_correlated(residuals, lag) and bool(np.any(residuals.std(axis=0) > 1e-9 * targets.std(axis=0)))


def _is_correlated(columns: Array, lag: int, searched_lag_count: int = 1) -> bool:
    """Return whether any column is significantly correlated with itself at `lag`, allowing for multiple tests."""
    test_count = columns.shape[1] * searched_lag_count
    threshold = math.sqrt((_CORRELATION_SIGMAS**2 + 2 * math.log(test_count)) / len(columns))
    return _compute_max_correlation(columns, lag) > max(threshold, _MIN_CORRELATION)


def _compute_max_correlation(columns: Array, lag: int) -> float:
    normalized = _normalize_columns(columns)
    return float(np.einsum("nk,nk->k", normalized[lag:], normalized[:-lag]).max())


def _normalize_columns(columns: Array) -> Array:
    """Return `columns` with zero mean and unit norm; zero if constant."""
    centered = columns - columns.mean(axis=0)
    centered /= np.maximum(np.abs(centered).max(axis=0), 1e-300)
    return np.asarray(centered / np.maximum(np.linalg.norm(centered, axis=0), 1))


def _is_sorted_by_class(y: Array) -> bool:
    """Return whether each class is one run of rows, so that a contiguous fold could hold all of it."""
    return bool(np.count_nonzero(y[1:] != y[:-1]) < len(np.unique(y)))

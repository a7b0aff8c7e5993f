"""Nonlinear autoregression: ridge regression on random Fourier features of the recent samples.

The number of lags, the kernel width and the penalty are selected by the error on held-out samples. That the recent
samples determine a chaotic system's state is due to Takens (1981), "Detecting strange attractors in turbulence".
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import linalg

from widrow.basis.fourier import compute_fourier_features
from widrow.tasks.prediction.regressors import view_lags
from widrow.tasks.signals import compute_mean_and_scale
from widrow.validation import Array

MIN_ROW_COUNT = 48  # samples that have no gap in their lags
_MAX_WINDOW_SAMPLES = 4096  # the history to which a model is fitted
_WINDOW_SAMPLES_PER_MEMORY = 2  # a rectangular window of twice the memory has the variance of exponential forgetting
_MIN_ROWS_PER_LAG = 12
_MIN_COMPLETE_FRACTION = 0.4  # of the finite samples, whose lags must be finite too
_OUTLIER_THRESHOLD = 12  # mean absolute deviations from the mean
_RANGE_MARGIN = 0.05  # predictions may exceed the range of the fitted samples by this fraction of it

_FOLD_COUNT = 3
_MIN_COMPARED_COUNT = 12  # errors
_MIN_GAIN_SIGMAS = 2.5  # of the mean reduction in the absolute error
_MAX_ERROR_RATIO = 0.97  # the mean absolute error, relative to that of a linear predictor
_MIN_LINEAR_ERROR = 1e-6  # mean absolute deviations; the penalty allows no improvement on a smaller error

_LAG_COUNTS = (1, 2, 3, 6, 10, 13, 20)
_LAG_DECAY = 1.5  # nepers over all the lags: the kernel is less sensitive to older samples
_DEFAULT_WIDTH = 1.2  # the kernel's standard deviation, in mean absolute deviations
_OTHER_WIDTHS = (0.6, 1.8)
_PENALTIES = (1e-5, 1e-3, 0.03, 1.0)  # on the squared weights, for a series of unit mean absolute deviation
_MODEL_COUNT = 2  # their features differ, so that their average has smaller errors at rare states
_FEATURE_COUNT = 320
_SELECTION_FEATURE_COUNT = 128
_MIN_SELECTION_ROWS_PER_FEATURE = 2
# A small model first tests for any nonlinearity, so that a linear series costs little.
_SCREENING_LAG_COUNTS = (2, 8)
_SCREENING_FEATURE_COUNT = 32
_SCREENING_PENALTY = 0.03
_SCREENING_ROW_COUNT = 1024


class KernelModel(NamedTuple):
    """The settings of a nonlinear autoregression, and the standardisation of its series."""

    origin: complex
    scale: float
    lag_count: int
    width: float = _DEFAULT_WIDTH
    feature_count: int = _FEATURE_COUNT
    penalty: float = _PENALTIES[-1]

    def standardize(self, series: Array) -> Array:
        """Return `series` centred and scaled, with NaN for its outliers."""
        deviations = series - self.origin
        return np.where(np.abs(deviations) <= _OUTLIER_THRESHOLD * self.scale, deviations, np.nan) / self.scale

    def build_rows(self, series: Array, ahead: int) -> tuple[Array, Array, Array]:
        """Return the indices, the lags and the standardised values of the samples that have no gap in either."""
        values = self.standardize(series)
        lags = view_lags(values, self.lag_count, ahead, np.nan)
        indices = np.flatnonzero(~np.isnan(values + lags.sum(axis=1)))
        return indices, lags[indices], values[indices]

    def build_regressors(self, lags: Array) -> Array:
        """Return a constant, the standardised `lags` (newest first) and their features, for each row of `lags`."""
        lags = lags[:, : self.lag_count]
        gains = np.exp(-_LAG_DECAY * np.arange(self.lag_count) / self.lag_count)
        gains /= self.width * np.linalg.norm(gains)
        return np.hstack([np.ones((len(lags), 1)), lags, compute_fourier_features(gains * lags, self.feature_count)])


def get_window_length(memory: float | None) -> int:
    """Return the number of samples to which a model with this `memory` is fitted."""
    return int(min(_WINDOW_SAMPLES_PER_MEMORY * (memory or math.inf), _MAX_WINDOW_SAMPLES))


def factor_normal_equations(regressors: Array, targets: Array, penalty: float) -> tuple[Array, Array]:
    """Return an upper triangular R and a vector z, such that `R @ weights = z` is the penalised least-squares fit."""
    adjoint = regressors.T.conj()
    factor = linalg.cholesky(adjoint @ regressors + penalty * np.eye(len(adjoint)), check_finite=False)
    return factor, linalg.solve_triangular(factor, adjoint @ targets, trans="C", check_finite=False)


def clip_to_range(predictions: Array, targets: Array) -> Array:
    """Limit `predictions`, in each part if complex, to about the range of `targets`: the model is arbitrary beyond."""
    if targets.dtype.kind == "c":
        return clip_to_range(predictions.real, targets.real) + 1j * clip_to_range(predictions.imag, targets.imag)
    margin = _RANGE_MARGIN * np.ptp(targets)
    return predictions.clip(targets.min() - margin, targets.max() + margin)


class _Trial(NamedTuple):
    """A model and the absolute error of each row when it is held out."""

    model: KernelModel
    errors: Array

    @property
    def loss(self) -> float:
        """The mean absolute error. The squared error would be decided by a few rare states."""
        return float(self.errors.mean())


def _run_trial(model: KernelModel, lags: Array, targets: Array, penalties: tuple[float, ...] = _PENALTIES) -> _Trial:
    """Cross-validate `model` on consecutive blocks of rows, and select the penalty with the lowest error."""
    table = np.column_stack([model.build_regressors(lags), targets])
    folds = np.array_split(table, _FOLD_COUNT)
    grams = np.array([rows.T.conj() @ rows for rows in folds])
    training_grams = (grams.sum(axis=0) - grams)[:, np.newaxis, :-1]  # the last column is the right-hand side
    ridges = np.multiply.outer(penalties, np.eye(table.shape[1] - 1))
    weights = np.linalg.solve(training_grams[..., :-1] + ridges, training_grams[..., -1:])[..., 0]
    predictions = np.hstack([fold_weights @ rows[:, :-1].T for fold_weights, rows in zip(weights, folds, strict=True)])
    errors = np.abs(targets - clip_to_range(predictions, targets))
    best_index = errors.mean(axis=1).argmin()
    return _Trial(model._replace(penalty=penalties[best_index]), errors[best_index])


def _is_improvement(errors: Array, linear_errors: Array, ahead: int) -> bool:
    """Return whether the absolute `errors` are significantly below `linear_errors`."""
    reductions = linear_errors - errors
    standard_error = reductions.std() * math.sqrt(ahead / len(reductions))  # errors are correlated over `ahead` samples
    is_significant = reductions.mean() > _MIN_GAIN_SIGMAS * standard_error
    return bool(is_significant and errors.mean() < _MAX_ERROR_RATIO * linear_errors.mean())


def _has_nonlinearity(model: KernelModel, lags: Array, targets: Array, ahead: int) -> bool:
    """Return whether a few features improve on a linear autoregression with the same lags."""
    rows = lags[-_SCREENING_ROW_COUNT:], targets[-_SCREENING_ROW_COUNT:]
    for lag_count in {min(count, model.lag_count) for count in _SCREENING_LAG_COUNTS}:
        nonlinear, linear = (
            _run_trial(model._replace(lag_count=lag_count, feature_count=count), *rows, (_SCREENING_PENALTY,))
            for count in (_SCREENING_FEATURE_COUNT, 0)
        )
        if _is_improvement(nonlinear.errors, linear.errors, ahead):
            return True
    return False


def _search_settings(models: list[KernelModel], lags: Array, targets: Array) -> list[_Trial]:
    """Return the best of `models`, which differ in their lags, at the best width; best first."""

    def rank_models(candidates: list[KernelModel], *earlier_trials: _Trial) -> list[_Trial]:
        trials = [*earlier_trials, *(_run_trial(model, lags, targets) for model in candidates)]
        return sorted(trials, key=lambda trial: trial.loss)

    selection_count = min(_SELECTION_FEATURE_COUNT, len(targets) // _MIN_SELECTION_ROWS_PER_FEATURE)
    best_trials = rank_models([model._replace(feature_count=selection_count) for model in models])[:_MODEL_COUNT]
    other_models = [best_trials[0].model._replace(width=width) for width in _OTHER_WIDTHS]
    width = rank_models(other_models, best_trials[0])[0].model.width
    # The penalty is selected again, because more features need a larger one.
    feature_count = min(_FEATURE_COUNT, len(targets))
    return rank_models([trial.model._replace(width=width, feature_count=feature_count) for trial in best_trials])


def _is_constant(values: Array) -> bool:
    return bool((values == values[:1]).all())


def select_kernel_models(
    series: Array, linear_errors: Array, ahead: int, taps: int | None, *, is_forced: bool
) -> list[KernelModel]:
    """Return the models with the lowest held-out errors, best first, with at most `taps` lags.

    The list is empty if `series` is constant or has too few complete rows, or, unless `is_forced`, if the best model
    does not improve on those `linear_errors` that are not NaN.
    """
    if _is_constant(finite_values := series[~np.isnan(series)]):
        return []
    origin, scale = compute_mean_and_scale(finite_values)
    inliers = finite_values[np.abs(finite_values - origin) <= _OUTLIER_THRESHOLD * scale]
    if not _is_constant(inliers):
        origin, scale = compute_mean_and_scale(inliers)
    models = [KernelModel(origin, scale, count) for count in sorted({min(k, taps or k) for k in _LAG_COUNTS})]
    min_row_count = _MIN_COMPLETE_FRACTION * len(finite_values)
    while models:
        indices, lags, targets = models[-1].build_rows(series, ahead)
        is_supported = len(indices) >= max(min_row_count, _MIN_ROWS_PER_LAG * models[-1].lag_count)
        if len(indices) >= MIN_ROW_COUNT and (is_supported or len(models) == 1):
            break
        models.pop()
    else:
        return []
    # Only the last fold is predicted from earlier samples alone, as the linear predictors' samples are.
    is_compared = ~np.isnan(linear_errors[indices])
    is_compared[: -(len(indices) // _FOLD_COUNT)] = False
    baseline_errors = np.abs(linear_errors[indices[is_compared]]) / scale
    can_improve = len(baseline_errors) >= _MIN_COMPARED_COUNT and baseline_errors.mean() > _MIN_LINEAR_ERROR
    if not (is_forced or (can_improve and _has_nonlinearity(models[-1], lags, targets, ahead))):
        return []
    trials = _search_settings(models, lags, targets)
    if not (is_forced or _is_improvement(trials[0].errors[is_compared], baseline_errors, ahead)):
        return []
    return [trial.model for trial in trials]

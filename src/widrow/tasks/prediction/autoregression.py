"""Autoregressions with trends, unit roots and seasons, fitted by least squares and scored by their evidence.

The score is the Bayesian information criterion of Schwarz (1978), "Estimating the dimension of a model", with a
penalty that grows as the degrees of freedom run out.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg

from widrow.tasks.prediction.seasonality import Season, find_seasons
from widrow.tasks.signals import compute_mean_and_scale, find_gap_free_windows, forward_fill
from widrow.validation import Array

_SAMPLES_PER_LAG = 5
_SCREENING_ORDER = 6  # all forms are scored up to this order, and only the best ones beyond it
_FULL_ORDER_FORM_COUNT = 3
_MIN_LOG_RANGE_RATIO = 1.2  # largest / smallest value; over a narrower range the logarithm is nearly linear
_MIN_SEASONAL_DIFFERENCE_CYCLES = 3
_MIN_SEASONAL_ORDER = 2  # lags allowed after seasonal differencing
_MIN_COMPLETE_FRACTION = 0.4  # of the finite samples, whose lags must be finite too
_QR_BLOCK_COLUMN_COUNT = 32
_MIN_RESIDUAL_STD = 1e-11  # relative to the scale of the series; lower values are rounding error
# The number of first differences and of polynomial terms: a level or a trend, deterministic or stochastic.
_TREND_FORMS = ((0, 1), (0, 2), (1, 0), (1, 1), (1, 2), (2, 0))
_SEASONAL_TREND_FORMS = ((0, 1), (1, 0))  # the same, after a seasonal difference


class TransformedSeries(NamedTuple):
    """A series, or the logarithm of its magnitude, centred and scaled."""

    values: Array
    filled: Array  # the source of the lags: `values`, or if gaps leave no complete row, their forward fill
    origin: complex
    scale: float
    log_sign: int  # the sign of the series if it is logarithmic, and otherwise 0

    @classmethod
    def from_series(cls, series: Array, log_sign: int, *, fill_gaps: bool) -> TransformedSeries:
        values = np.log(log_sign * series) if log_sign else series
        origin, scale = compute_mean_and_scale(values)
        values = (values - origin) / scale
        return cls(values, forward_fill(values) if fill_gaps else values, origin, scale, log_sign)

    def restore_units(self, values: Array) -> Array:
        """Return transformed `values` in the units of the series."""
        values = self.origin + self.scale * values
        return self.log_sign * np.exp(values) if self.log_sign else values

    def find_complete_rows(self, lag_count: int) -> Array:
        """Return the indices of the finite samples that follow `lag_count` usable ones."""
        has_lags = find_gap_free_windows(np.isnan(self.filled)[None, :-1], lag_count) if lag_count else True
        return lag_count + np.flatnonzero(has_lags & ~np.isnan(self.values[lag_count:]))

    def compute_log_jacobian(self, rows: Array) -> float:
        """Return the sum over `rows` of the log derivative of `restore_units`, which makes likelihoods comparable."""
        log_magnitudes = self.origin + self.scale * self.values[rows] if self.log_sign else np.zeros(1)
        return len(rows) * math.log(self.scale) + float(log_magnitudes.real.sum())


class Autoregression(NamedTuple):
    """`series`, filtered by `difference`, is a polynomial, a season and an autoregression of this `order`."""

    series: TransformedSeries
    difference: Array  # coefficients, starting with the 1 at lag 0
    polynomial_term_count: int
    season: Season | None
    order: int

    @property
    def lag_count(self) -> int:
        return len(self.difference) - 1 + self.order

    def build_deterministic_terms(self, times: Array) -> Array:
        """Return the polynomial and seasonal regressors, with a row for each of `times`."""
        polynomial = np.vander(2 * times / len(self.series.values) - 1, self.polynomial_term_count)
        return np.hstack([polynomial, self.season.build_regressors(times)]) if self.season else polynomial

    def build_table(self, rows: Array) -> Array:
        """Return the deterministic terms, the lags and the target, as the columns of a table."""
        filled = self.series.filled
        differences = np.zeros_like(filled)
        for lag in np.flatnonzero(self.difference):
            differences[lag:] += self.difference[lag] * filled[: len(filled) - lag]
        lags = differences[rows[:, None] - np.arange(self.order + 1)]
        return np.hstack([self.build_deterministic_terms(rows), lags[:, 1:], lags[:, :1]])

    def select_order(self, rows: Array) -> ScoredModel:
        """Return this form with the order, up to `order`, that has the lowest criterion on `rows`."""
        table = self.build_table(rows)
        reductions = np.abs(_compute_r_factor(table)[:, -1]) ** 2
        residual_energies = np.cumsum(reductions[::-1])[::-1][-self.order - 1 :]
        parameter_counts = table.shape[1] - 1 - np.arange(self.order + 1)[::-1]
        degrees_of_freedom = len(rows) - parameter_counts - 1
        penalties = parameter_counts * math.log(len(rows)) * len(rows) / np.maximum(degrees_of_freedom, 1)
        if self.season or not self.difference.all():
            penalties += math.log(len(rows))  # the period is a parameter too
        scores = self.compute_deviance(residual_energies, rows) + penalties
        scores[(degrees_of_freedom <= 0) & (parameter_counts > 0)] = np.inf
        return ScoredModel(float(scores.min()), self._replace(order=int(scores.argmin())))

    def compute_deviance(self, residual_energy: Array, rows: Array) -> Array:
        """Return -2 times the Gaussian log likelihood of the series at `rows`, up to a constant."""
        variance = np.maximum(residual_energy / len(rows), _MIN_RESIDUAL_STD**2)
        deviance: Array = len(rows) * np.log(variance) + 2 * self.series.compute_log_jacobian(rows)
        return deviance

    def fit_coefficients(self) -> AutoregressionFit:
        """Fit to every complete row."""
        rows = self.series.find_complete_rows(self.lag_count)
        table = self.build_table(rows)
        factor = _compute_r_factor(table)
        coefficients = linalg.solve_triangular(factor[:-1, :-1], factor[:-1, -1])
        return AutoregressionFit(
            self, coefficients, factor[:-1, :-1], rows, table[:, -1] - table[:, :-1] @ coefficients
        )


class ScoredModel(NamedTuple):
    """A model and its information criterion; lower is better."""

    score: float
    model: Autoregression


class AutoregressionFit(NamedTuple):
    """The least-squares fit of a model."""

    model: Autoregression
    coefficients: Array  # of the deterministic terms, then of the lags
    r_factor: Array  # of the regressors
    rows: Array
    residuals: Array

    def compute_errors(self) -> Array:
        """Return the residuals in the units of the series."""
        series = self.model.series
        values = series.values[self.rows]
        errors: Array = series.restore_units(values) - series.restore_units(values - self.residuals)
        return errors


def _transform_series(series: Array) -> list[TransformedSeries]:
    """Return `series` itself, and its logarithm if its sign is constant."""
    finite_values = series[~np.isnan(series)]
    magnitudes = np.abs(finite_values)
    log_signs = []
    if series.dtype.kind == "f" and magnitudes.max() / _MIN_LOG_RANGE_RATIO > magnitudes.min():
        log_signs = [sign for sign in (1, -1) if (sign * finite_values > 0).all()]
    adjacent_count = int(np.sum(~np.isnan(np.diff(series))))
    fill_gaps = adjacent_count < max(_MIN_COMPLETE_FRACTION * len(finite_values), 2)
    return [TransformedSeries.from_series(series, sign, fill_gaps=fill_gaps) for sign in (0, *log_signs)]


def find_max_lag_count(series: TransformedSeries, limit: int) -> int:
    """Return the largest number of lags, from 1 to `limit`, that the length and the gaps of `series` allow."""
    is_finite = ~np.isnan(series.values)
    indices = np.arange(len(is_finite))
    run_lengths = indices - np.maximum.accumulate(np.where(np.isnan(series.filled), indices, -1)) - 1
    gap_limit = np.quantile(run_lengths[is_finite], 1 - _MIN_COMPLETE_FRACTION, method="lower")
    return max(min(int(gap_limit), limit), 1)


def score_models(series: Array, max_order: int) -> list[ScoredModel]:
    """Return the best order of every form of model, with its score on a common set of samples; best first."""
    transforms = _transform_series(series)
    finite_count = int(np.sum(~np.isnan(series)))
    lag_count = find_max_lag_count(transforms[0], min(max_order, finite_count // _SAMPLES_PER_LAG))
    seasons = list(dict.fromkeys(season for transform in transforms for season in find_seasons(transform.values)))
    max_period = find_max_lag_count(transforms[0], finite_count // _MIN_SEASONAL_DIFFERENCE_CYCLES)
    periods = sorted({season.period for season in seasons if season.period <= max_period})
    if periods:
        lag_count = find_max_lag_count(transforms[0], max(lag_count, periods[-1] + _MIN_SEASONAL_ORDER))
    rows = transforms[0].find_complete_rows(lag_count)
    forms = [
        Autoregression(transform, difference, term_count, season, min(lag_count + 1 - len(difference), max_order))
        for difference, term_count, season in _iter_forms(seasons, periods)
        for transform in transforms
        if len(difference) - 1 <= lag_count
    ]
    scored_models = [form._replace(order=min(form.order, _SCREENING_ORDER)).select_order(rows) for form in forms]
    ranking = np.argsort([scored_model.score for scored_model in scored_models])
    for index in {0, *ranking[:_FULL_ORDER_FORM_COUNT]}:  # form 0, a plain autoregression, approximates any other
        if forms[index].order > _SCREENING_ORDER:
            scored_models[index] = forms[index].select_order(rows)
    return sorted(scored_models, key=lambda scored_model: scored_model.score)


def _iter_forms(seasons: list[Season], periods: list[int]) -> Iterator[tuple[Array, int, Season | None]]:
    """Yield the differencing filter, the number of polynomial terms and the season of each form of model."""
    for difference_count, term_count in _TREND_FORMS:
        for season in (None, *seasons):
            yield np.atleast_1d(np.poly([1] * difference_count)), term_count, season
    for period in periods:
        for difference_count, term_count in _SEASONAL_TREND_FORMS:
            yield np.convolve(np.r_[1, np.zeros(period - 1), -1], np.poly([1] * difference_count)), term_count, None


def _compute_r_factor(table: Array) -> Array:
    """Return the square R factor of `table`. A small ridge makes it nonsingular if columns are collinear."""
    column_count = table.shape[1]
    rows = np.vstack([table, _MIN_RESIDUAL_STD * np.eye(column_count)])
    geqrt: Any = linalg.get_lapack_funcs("geqrt", [rows])
    factors: Array = geqrt(min(column_count, _QR_BLOCK_COLUMN_COUNT), rows)[0]
    return np.triu(factors[:column_count])

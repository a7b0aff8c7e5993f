"""Multi-step forecasts, with prediction intervals from simulated paths.

Each path draws a model by its evidence, that model's coefficients and noise variance from their posterior, and
innovations from its residuals. See Hyndman and Athanasopoulos, "Forecasting: Principles and Practice", on intervals
from bootstrapped residuals.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from widrow.errors import WidrowError
from widrow.tasks.prediction.autoregression import (
    Autoregression,
    AutoregressionFit,
    ScoredModel,
    find_max_lag_count,
    score_models,
)
from widrow.tasks.prediction.kernel_forecast import simulate_kernel_paths
from widrow.tasks.prediction.kernel_regression import get_window_length, select_kernel_models
from widrow.validation import Array

MAX_FORECAST_STEPS = 10_000

_DEFAULT_MAX_ORDER = 64
_MIN_WINDOW_SAMPLES = 24  # after a change in the dynamics or in the variance
_BREAK_TEST_LENGTH_RATIO = 0.65  # between successive segments tested
_BREAK_TEST_MAX_ORDER = 8
_BREAK_TEST_SAMPLES_PER_LAG = 6
_BREAK_THRESHOLD = 12  # reduction in the information criterion
_VARIANCE_CHANGE_SIGMAS = 3

_PATH_COUNT = 3000
_MAX_MODEL_COUNT = 10
_EVIDENCE_EXPONENT = 0.6  # below 1 because every model is approximate, so that the evidence is overconfident
_MIN_RELATIVE_EVIDENCE = 0.02
_MIN_STABLE_FRACTION = 0.05  # of a model's coefficient draws; with fewer, its growth is significant
_SMOOTHING_SAMPLES = 5  # the Gaussian fraction of the innovations' variance is this divided by the residual count
_BLOCK_STEPS = 64
_MAX_MAGNITUDE = 1e100  # relative to the scale of the series; prevents NaN from overflow


def compute_forecast(
    series: Array, steps: int, level: float, taps: int | None, memory: float | None, nonlinear: bool | None = None
) -> Array:
    """Return the forecast of one channel and its lower and upper bounds, as rows. `taps` limits the order."""
    finite_indices = np.flatnonzero(~np.isnan(series))
    gap_length = len(series) - 1 - int(finite_indices[-1])
    if gap_length > MAX_FORECAST_STEPS:
        raise WidrowError(f"series ends in {gap_length:,} missing samples, too many to forecast across; remove them")
    window = series[finite_indices[-get_window_length(memory) :][0] : finite_indices[-1] + 1]
    scored_models = score_models(window, taps or _DEFAULT_MAX_ORDER)
    best_fit = scored_models[0].model.fit_coefficients()
    start = 0
    while memory is None and (offset := _find_break(best_fit)):
        start += offset
        scored_models = score_models(window[start:], taps or _DEFAULT_MAX_ORDER)
        best_fit = scored_models[0].model.fit_coefficients()

    probabilities = [(1 - level) / 2, (1 + level) / 2]
    blocks = _iter_linear_forecast(scored_models, gap_length + steps, probabilities)
    if nonlinear is not False:
        # To a linear model, chaos can resemble a break, so the nonlinear one is fitted to the whole window.
        linear_errors = np.full_like(window, np.nan)
        linear_errors[start + best_fit.rows] = best_fit.compute_errors()
        if models := select_kernel_models(window, linear_errors, 1, taps, is_forced=bool(nonlinear)):
            blocks = (
                _compute_quantiles(paths, [0.5, *probabilities])
                for paths in simulate_kernel_paths(models, window, gap_length + steps)
            )
    return np.hstack(list(blocks))[:, gap_length:]


def _iter_linear_forecast(scored_models: list[ScoredModel], steps: int, probabilities: list[float]) -> Iterator[Array]:
    """Yield blocks of `steps` columns in all. Row 0 is the forecast, and the others are its quantiles."""
    scores = np.array([score for score, _ in scored_models[:_MAX_MODEL_COUNT]])
    evidence = np.exp(_EVIDENCE_EXPONENT * (scores[0] - scores) / 2)
    evidence = evidence[evidence >= _MIN_RELATIVE_EVIDENCE]
    path_counts = np.ceil(_PATH_COUNT * evidence / evidence.sum()).astype(int)
    rng = np.random.default_rng(0)
    simulations = [
        _simulate_paths(model.fit_coefficients(), steps, path_count, rng)
        for (_, model), path_count in zip(scored_models, path_counts.tolist(), strict=False)
    ]
    for model_blocks in zip(*simulations, strict=True):
        centers = np.column_stack([block[:, 0] for block in model_blocks])
        paths = np.hstack([block[:, 1:] for block in model_blocks])
        yield np.vstack([_compute_quantiles(centers, [0.5], evidence), _compute_quantiles(paths, probabilities)])


def _compute_quantiles(samples: Array, probabilities: list[float], weights: Array | None = None) -> Array:
    """Return a row for each probability: the quantile of each row of `samples`, for each of its parts if complex."""
    if samples.dtype.kind == "c":
        real, imaginary = (_compute_quantiles(part, probabilities, weights) for part in (samples.real, samples.imag))
        return real + 1j * imaginary
    return np.quantile(samples, probabilities, axis=1, method="inverted_cdf", weights=weights)


def _find_break(fit: AutoregressionFit) -> int:
    """Return the start of a final segment that a model of its own describes better than `fit` does, or 0."""
    series = fit.model.series
    best_gain, best_start = float(_BREAK_THRESHOLD), 0
    row_count = len(fit.rows)
    while (row_count := int(_BREAK_TEST_LENGTH_RATIO * row_count)) >= _MIN_WINDOW_SAMPLES:
        start = int(fit.rows[-row_count])
        order = find_max_lag_count(series, min(row_count // _BREAK_TEST_SAMPLES_PER_LAG, _BREAK_TEST_MAX_ORDER))
        complete_rows = series.find_complete_rows(order)
        is_tested = np.isin(fit.rows, complete_rows[complete_rows >= start + order])
        if is_tested.sum() > row_count // 2:
            rows = fit.rows[is_tested]
            deviance = fit.model.compute_deviance(np.sum(np.abs(fit.residuals[is_tested]) ** 2), rows)
            gain = float(deviance) - Autoregression(series, np.ones(1), 2, None, order).select_order(rows).score
            if gain > best_gain:
                best_gain, best_start = gain, start
    return best_start


def _select_recent_residuals(residuals: Array) -> Array:
    """Return the final part of `residuals` since the last significant change in their mean magnitude."""
    magnitudes = np.abs(residuals)
    start, count = 0, len(residuals) // 2
    while count >= _MIN_WINDOW_SAMPLES:
        earlier, recent = magnitudes[start:-count], magnitudes[-count:]
        variance = max(earlier.var(), recent.var()) * (1 / len(earlier) + 1 / count)
        if abs(recent.mean() - earlier.mean()) > _VARIANCE_CHANGE_SIGMAS * math.sqrt(variance) and recent.any():
            start = len(residuals) - count
        count //= 2
    return residuals[start:]


def _simulate_paths(fit: AutoregressionFit, steps: int, path_count: int, rng: np.random.Generator) -> Iterator[Array]:
    """Yield blocks of `steps` rows in all, in the series' units. Column 0 is noiseless, and the others are paths."""
    model, series = fit.model, fit.model.series
    residuals = _select_recent_residuals(fit.residuals)
    degrees_of_freedom = max(len(residuals) * (1 - len(fit.coefficients) / len(fit.rows)), 1)
    noise_std = float(np.linalg.norm(residuals)) / math.sqrt(degrees_of_freedom)
    std_ratios = np.append(0, np.sqrt(degrees_of_freedom / rng.chisquare(degrees_of_freedom, path_count)))
    term_weights, lag_weights = _draw_coefficients(fit, std_ratios, rng)

    # Start after the last complete set of lags. Finite samples after it replace their simulated values.
    lag_count, sample_count = model.lag_count, len(series.values)
    start = int(fit.rows[-1]) + 1
    recent_values = np.tile(series.filled[start - lag_count : start, None], path_count + 1)
    replayed_blocks = itertools.batched(range(start, sample_count), _BLOCK_STEPS, strict=False)
    future_blocks = itertools.batched(range(sample_count, sample_count + steps), _BLOCK_STEPS, strict=False)
    unit_roots = [(lag, model.difference[lag]) for lag in np.flatnonzero(model.difference)[1:]]
    for times in itertools.chain(replayed_blocks, future_blocks):
        block = model.build_deterministic_terms(np.array(times)) @ term_weights
        block += noise_std * std_ratios * _draw_innovations(residuals, block.size, rng).reshape(block.shape)
        paths = np.vstack([recent_values, block])
        for row, time in enumerate(times, lag_count):
            if time < sample_count and not np.isnan(series.values[time]):
                paths[row] = series.values[time]
                continue
            for lag, coefficient in unit_roots:
                lagged = paths[row - lag - model.order : row - lag + 1]
                paths[row] += coefficient * (np.einsum("kp,kp->p", lag_weights, lagged[:-1]) - lagged[-1])
            paths[row] += np.einsum("kp,kp->p", lag_weights, paths[row - model.order : row])
        paths = paths.view(float).clip(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).view(paths.dtype)
        recent_values = paths[len(times) :]
        if times[0] >= sample_count:
            yield series.restore_units(paths[lag_count:])


def _draw_coefficients(fit: AutoregressionFit, std_ratios: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the weights of the deterministic terms and of the lags, oldest first, with a column for each path."""
    term_count = len(fit.coefficients) - fit.model.order
    noise_std = np.linalg.norm(fit.residuals) / math.sqrt(max(len(fit.rows) - len(fit.coefficients), 1))
    noise = _draw_gaussian((len(fit.coefficients), len(std_ratios)), fit.residuals, rng)
    draws = fit.coefficients[:, None] + linalg.solve_triangular(fit.r_factor, noise_std * std_ratios * noise)
    # Growth faster than the length of the series supports is estimation error, unless nearly every draw has it.
    is_stable = _find_stable_draws(draws[term_count:], 1 + 1 / len(fit.rows))
    if is_stable.mean() >= _MIN_STABLE_FRACTION:
        stable_draws = draws[:, is_stable]
        draws[:, ~is_stable] = rng.choice(stable_draws, np.sum(~is_stable), axis=1)
        if not is_stable[0]:
            draws[:, 0] = stable_draws.mean(axis=1)
    return draws[:term_count], draws[term_count:][::-1].copy()


def _find_stable_draws(lag_weights: Array, max_radius: float) -> Array:
    """Return which columns have all their poles within `max_radius`, by the Schur-Cohn test."""
    polynomials = -lag_weights / max_radius ** np.arange(1, len(lag_weights) + 1)[:, None]
    is_stable = np.ones(lag_weights.shape[1], bool)
    while len(polynomials):
        is_stable &= np.abs(polynomials[-1]) < 1
        reflection = np.where(is_stable, polynomials[-1], 0)
        polynomials = (polynomials[:-1] - reflection * polynomials[-2::-1].conj()) / (1 - np.abs(reflection) ** 2)
    return is_stable


def _draw_innovations(residuals: Array, count: int, rng: np.random.Generator) -> Array:
    """Resample `residuals` at unit variance, which keeps their skew and tails; add Gaussian noise if they are few."""
    gaussian_fraction = min(_SMOOTHING_SAMPLES / len(residuals), 1) if residuals.std() else 1
    resampled = rng.choice((residuals - residuals.mean()) / (residuals.std() or 1), count)
    gaussian = _draw_gaussian(resampled.shape, residuals, rng)
    return math.sqrt(1 - gaussian_fraction) * resampled + math.sqrt(gaussian_fraction) * gaussian


def _draw_gaussian(shape: tuple[int, ...], template: Array, rng: np.random.Generator) -> Array:
    """Return noise of unit variance, which is complex if `template` is."""
    if template.dtype.kind == "c":
        return np.asarray(rng.standard_normal((*shape, 2)) @ [1, 1j] / math.sqrt(2))
    return rng.standard_normal(shape)

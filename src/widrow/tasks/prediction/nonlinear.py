"""The nonlinear member of the mixture: RLS on random Fourier features, run only where past samples favour it."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.filters.rls import RLS
from widrow.tasks.prediction.kernel_regression import (
    MIN_ROW_COUNT,
    KernelModel,
    clip_to_range,
    factor_normal_equations,
    get_window_length,
    select_kernel_models,
)
from widrow.tasks.prediction.mixing import DelayBuffer, PredictorMixer
from widrow.tasks.prediction.regressors import interleave_rows, view_lags
from widrow.validation import Array

# Each segment has its own models, selected on the samples before it. Segments double in length, up to a maximum.
_FIRST_SEGMENT_START = 64
_MAX_SEGMENT_SAMPLES = 2**14
_MIN_SEGMENT_LIMIT_SAMPLES = 1024  # a short `memory` lowers that maximum to no less than this
_MAX_UPDATE_COUNT = 2048  # RLS updates in a segment; in a longer one, they are evenly spaced
_MIN_SETTLED_WEIGHT = 0.9  # in the mixture
_CHUNK_SAMPLES = 1024
_MIXER_MEMORY_SAMPLES = 300
_MIXER_LEARNING_RATE = 0.5  # for one-step prediction; it is divided by sqrt(ahead)


class PredictorOptions(NamedTuple):
    """The arguments of `predict` that override its selections."""

    taps: int | None = None
    memory: float | None = None
    nonlinear: bool | None = None


class NonlinearMixture(NamedTuple):
    """The result of mixing the nonlinear predictor with the linear ones."""

    predictions: Array
    weights: Array  # of the nonlinear predictor, in each prediction
    lag_count: int  # of its best model in the last segment; 0 if it did not run there


def check_nonlinear_support(columns: Array, ahead: int, memory: float | None) -> None:
    """Raise `WidrowError` unless the nonlinear predictor can be fitted to the end of each of `columns`."""
    window_length = get_window_length(memory)
    for channel in columns.T:
        is_finite = np.trim_zeros(~np.isnan(channel))[-window_length:]
        row_count = np.count_nonzero(is_finite[ahead:] & is_finite[:-ahead])
        if row_count < MIN_ROW_COUNT:
            raise WidrowError(
                f"nonlinear=True needs {MIN_ROW_COUNT} pairs of finite samples that are ahead={ahead} apart, but the "
                f"last {len(is_finite):,} samples have {row_count}; use a longer series or memory, or omit nonlinear"
            )


def mix_nonlinear_predictor(
    values: Array, filled: Array, linear_predictions: Array, ahead: int, options: PredictorOptions
) -> NonlinearMixture:
    """Improve `linear_predictions`, of `values[n + ahead]` at each sample n. `filled` is `values` without gaps."""
    predictions, weights = linear_predictions.copy(), np.zeros(len(values))
    if options.nonlinear is False:
        return NonlinearMixture(predictions, weights, 0)
    linear_errors = values - view_lags(linear_predictions, 1, ahead, np.nan)[:, 0]
    models: list[KernelModel] = []
    is_window_full = False
    for segment in _iter_segments(len(values), options.memory):
        window = slice(max(segment.start - get_window_length(options.memory), 0), segment.start)
        # The search costs more than the fit, so its result is kept while it wins and the window no longer grows.
        is_settled = is_window_full and models and weights[window][-_MIXER_MEMORY_SAMPLES:].mean() > _MIN_SETTLED_WEIGHT
        if not (is_settled and all(_can_fit(model, values[window], ahead) for model in models)):
            models = select_kernel_models(
                values[window], linear_errors[window], ahead, options.taps, is_forced=bool(options.nonlinear)
            )
        is_window_full = window.start > 0
        if not models:
            continue
        span = slice(window.start, segment.stop)
        update_interval = math.ceil((segment.stop - segment.start) / _MAX_UPDATE_COUNT)
        outputs = [
            _predict_segment(model, values[span], filled[span], window.stop - window.start, ahead, update_interval)
            for model in models
        ]
        average = np.mean(outputs, axis=0)
        is_valid = ~np.isnan(average)
        candidates = np.stack([predictions[segment], np.where(is_valid, average, predictions[segment])])
        errors = values[segment] - DelayBuffer(np.full((2, ahead), np.nan))(candidates)
        mixer = PredictorMixer(_MIXER_MEMORY_SAMPLES, _MIXER_LEARNING_RATE / ahead**0.5)
        weights[segment] = np.where(is_valid, mixer.update_weights(errors)[1], 0)
        predictions[segment] += weights[segment] * (candidates[1] - candidates[0])
    return NonlinearMixture(predictions, weights, models[0].lag_count if models else 0)


def _can_fit(model: KernelModel, series: Array, ahead: int) -> bool:
    return len(model.build_rows(series, ahead)[0]) >= MIN_ROW_COUNT


def _iter_segments(sample_count: int, memory: float | None) -> Iterator[slice]:
    """Yield the segments. The last is not truncated, so that nothing in it depends on `sample_count`."""
    max_length = int(np.clip(memory or math.inf, _MIN_SEGMENT_LIMIT_SAMPLES, _MAX_SEGMENT_SAMPLES))
    start = _FIRST_SEGMENT_START
    while start < sample_count:
        stop = start + min(start, max_length)
        yield slice(start, stop)
        start = stop


def _predict_segment(
    model: KernelModel, series: Array, filled: Array, start: int, ahead: int, update_interval: int
) -> Array:
    """Fit `model` to `series[:start]`, and predict adaptively from there on; NaN where a lag is an outlier."""
    _, window_lags, window_targets = model.build_rows(series[:start], ahead)
    # The rows of the triangular factor give RLS the state that all the window's rows would, in far fewer updates.
    half_penalty = model.penalty / 2
    rls = RLS(1, 1, delta=half_penalty, safeguards=False)
    rls.adapt(*factor_normal_equations(model.build_regressors(window_lags), window_targets, half_penalty))

    values = model.standardize(series)
    training_lags = view_lags(values, model.lag_count, ahead, np.nan)
    prediction_lags = view_lags(model.standardize(filled), model.lag_count, 0, np.nan)
    targets = np.where(np.arange(len(values)) % update_interval, np.nan, values)
    outputs = []
    for chunk_start in range(start, len(values), _CHUNK_SAMPLES):
        chunk = slice(chunk_start, chunk_start + _CHUNK_SAMPLES)
        rows, desired = interleave_rows(training_lags[chunk], targets[chunk], prediction_lags[chunk])
        is_prediction = np.arange(len(rows)) % 2 == 1
        is_needed = is_prediction | ~np.isnan(desired)
        output = rls.adapt(model.build_regressors(rows[is_needed, 1:]), desired[is_needed])[0]
        outputs.append(output[is_prediction[is_needed]])
    predictions = model.origin + model.scale * clip_to_range(np.concatenate(outputs), window_targets)
    return np.where(np.isnan(prediction_lags[start:]).any(axis=1), np.nan, predictions)

"""A mixture of RLS predictors of several orders and memories, which `nonlinear` then extends.

A variant of Singer and Feder (1999), "Universal linear prediction by model order weighting".
"""

import math
from typing import NamedTuple

import numpy as np

from widrow.filters.rls import RLS
from widrow.tasks.prediction.mixing import DelayBuffer, LeakyIntegrator, PredictorMixer
from widrow.tasks.prediction.nonlinear import PredictorOptions, mix_nonlinear_predictor
from widrow.tasks.prediction.regressors import interleave_rows, view_lags
from widrow.tasks.signals import compute_mean_and_scale, forward_fill
from widrow.validation import Array

MIN_DEFAULT_TAP_COUNT = 3
_CHUNK_SAMPLES = 4096
_MEMORY_SAMPLES_BY_TAP_COUNT = {
    MIN_DEFAULT_TAP_COUNT: (40, 400, math.inf),
    7: (100, 1000, math.inf),
    16: (300, math.inf),
    32: (1500, math.inf),
    64: (math.inf,),
}
_MEMORY_SAMPLES_PER_TAP = (12, 120, math.inf)  # used if only `taps` is fixed
# Learning rates are for one-step prediction, and are divided by sqrt(ahead).
_SLOW_MIXER_MEMORY_SAMPLES = 1000
_SLOW_MIXER_LEARNING_RATE = 0.25
_FAST_MIXER_MEMORY_SAMPLES = 30
_FAST_MIXER_LEARNING_RATE = 0.5
_OUTPUT_MIXER_MEMORY_SAMPLES = 300
_OUTPUT_MIXER_LEARNING_RATE = 0.5
_DOMINANCE_MEMORY_SAMPLES = 200  # for averaging the mixture weights, to report the dominant candidate


class ChannelSummary(NamedTuple):
    """The scale of a channel, and the settings of the candidate with the largest recent mixture weight."""

    scale: float
    taps: int  # 0 for the persistence predictor
    memory: float
    is_nonlinear: bool
    nonlinear_weights: Array  # the nonlinear predictor's weight in the prediction of each sample


def _select_candidates(taps: int | None, memory: float | None) -> list[tuple[int, float]]:
    """Return (tap count, memory) for each candidate predictor. `taps` and `memory` override the defaults."""
    if taps and not memory:
        return [(taps, samples_per_tap * taps) for samples_per_tap in _MEMORY_SAMPLES_PER_TAP]
    candidates = dict.fromkeys(
        (taps or default_taps, memory or default_memory)
        for default_taps, default_memories in _MEMORY_SAMPLES_BY_TAP_COUNT.items()
        for default_memory in default_memories
    )
    return [
        (tap_count, memory_samples)
        for tap_count, memory_samples in candidates
        if taps or tap_count == MIN_DEFAULT_TAP_COUNT or memory_samples >= 2 * tap_count
    ]


def predict_channel(series: Array, ahead: int, options: PredictorOptions) -> tuple[Array, ChannelSummary]:
    """Predict a double-precision channel. Predictions are NaN until `ahead` samples after its first finite sample."""
    is_finite = ~np.isnan(series)
    first_index = int(is_finite.argmax())
    # Subtracting the first value, unlike the mean, is causal. Scaling by a power of two is exact.
    origin = series[first_index]
    scale = 2.0 ** round(math.log2(compute_mean_and_scale(series)[1]))
    values = (series[first_index:] - origin) / scale
    is_finite = is_finite[first_index:]
    filled = forward_fill(values)
    candidates = _select_candidates(options.taps, options.memory)
    for _ in range(1 if is_finite.all() else 2):  # second pass: predictions fill gaps better than forward filling
        linear_predictions, dominant = _run_ensemble(values, filled, ahead, candidates)
        predictions, weights, lag_count = mix_nonlinear_predictor(values, filled, linear_predictions, ahead, options)
        filled[ahead:] = np.where(is_finite[ahead:], values[ahead:], predictions[:-ahead])
    predicted = np.full(len(series), np.nan, series.dtype)
    predicted[first_index + ahead :] = origin + scale * predictions[:-ahead]
    nonlinear_weights = np.append(np.zeros(first_index + ahead), weights[:-ahead])
    is_nonlinear = bool(lag_count and weights[-_DOMINANCE_MEMORY_SAMPLES:].mean() > 0.5)
    if is_nonlinear:
        dominant = lag_count, options.memory or math.inf
    return predicted, ChannelSummary(scale, *dominant, is_nonlinear, nonlinear_weights)


def _run_ensemble(
    values: Array, filled: Array, ahead: int, candidates: list[tuple[int, float]]
) -> tuple[Array, tuple[int, float]]:
    """Return the prediction of `values[n + ahead]` made at each sample n, and the dominant candidate at the end."""
    max_taps = max(taps for taps, _ in candidates)
    filters = [RLS(1, 1 - 1 / memory) for _, memory in candidates]
    training_regressors = view_lags(values, max_taps, ahead)
    prediction_regressors = view_lags(filled, max_taps, 0)
    # Two mixers combine the candidates, and a third combines the outputs of those two.
    slow_mixer = PredictorMixer(_SLOW_MIXER_MEMORY_SAMPLES, _SLOW_MIXER_LEARNING_RATE / ahead**0.5)
    fast_mixer = PredictorMixer(_FAST_MIXER_MEMORY_SAMPLES, _FAST_MIXER_LEARNING_RATE / ahead**0.5)
    output_mixer = PredictorMixer(_OUTPUT_MIXER_MEMORY_SAMPLES, _OUTPUT_MIXER_LEARNING_RATE / ahead**0.5)
    candidate_delay = DelayBuffer(np.zeros((len(candidates) + 1, ahead)))
    mixture_delay = DelayBuffer(np.zeros((2, ahead)))
    predictions = np.empty_like(values)
    weight_integrator = LeakyIntegrator(_DOMINANCE_MEMORY_SAMPLES)
    for start in range(0, len(values), _CHUNK_SAMPLES):
        chunk = slice(start, start + _CHUNK_SAMPLES)
        rows, desired = interleave_rows(training_regressors[chunk], values[chunk], prediction_regressors[chunk])
        desired[: 2 * max(ahead - start, 0)] = np.nan
        filter_outputs = [
            rls.adapt(rows[:, : 1 + taps], desired)[0][1::2] for rls, (taps, _) in zip(filters, candidates, strict=True)
        ]
        candidate_outputs = np.stack([*filter_outputs, filled[chunk]])  # the last is the persistence predictor
        errors = values[chunk] - candidate_delay(candidate_outputs)
        inner_weights = np.stack([slow_mixer.update_weights(errors), fast_mixer.update_weights(errors)])
        mixture_outputs = np.einsum("mrn,rn->mn", inner_weights, candidate_outputs)
        outer_weights = output_mixer.update_weights(values[chunk] - mixture_delay(mixture_outputs))
        predictions[chunk] = np.sum(outer_weights * mixture_outputs, axis=0)
        mixture_weights = np.einsum("mn,mrn->rn", outer_weights, inner_weights)
        dominant_index = int(weight_integrator(mixture_weights)[:, -1].argmax())
    return predictions, candidates[dominant_index] if dominant_index < len(candidates) else (0, math.inf)

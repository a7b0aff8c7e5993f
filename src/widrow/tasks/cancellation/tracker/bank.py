"""The tracker's bank of Kalman filters, and their mixture.

This is a variant of multiple-model adaptive estimation (Magill, 1965), with tempered Student's t likelihoods that are
summed with exponential forgetting. Each filter models the path as a random walk. In the usual notation (Kalman, 1960;
Anderson and Moore, 1979), `weights` is the state x, `regressor` is the observation row H, `covariance` is P, and
`gain` is P H' before division by the innovation variance S = H P H' + R. The measurement noise R is the power of the
whitened clean signal. The null model, which has no path, is at index `filter_count`.
"""

import math
from typing import Any

from widrow.kernels.covariance import downdate_and_multiply, get_diagonal_index
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.stream import abs_squared, copy_elements, fill_elements
from widrow.tasks.cancellation.tracker.signals import MIN_SIGNAL_POWER, dot
from widrow.tasks.cancellation.tracker.state import (
    ERROR_POWER,
    LOG_LIKELIHOOD,
    LOG_NOISE_POWER,
    MIXTURE_WEIGHT,
    PEAK_POWER,
    PEAK_SAMPLE_POWER,
    PENDING_DOWNDATE,
    PRIOR_VARIANCE,
    UPDATE_COUNT,
    TrackerConfig,
    TrackerState,
    get_row,
    get_vector,
)

_PRIOR_POWER_FRACTION = 0.7  # of the primary's power, that a reference is expected to explain
_PRIOR_INCREASE_RATIO = 2  # the prior variance is raised once its estimate grows by this factor
_PRIOR_PROCESS_NOISE_RATIO = 0.4  # process noise shaped like the prior, relative to that shaped like the path

_ERROR_POWER_SMOOTHING_RATE = 0.45  # per sample
_NOISE_MEMORY_GROWTH_SAMPLES = 4  # updates for each sample added to the memory of LOG_NOISE_POWER, up to 1 s
_NOISE_FLOOR_FRACTION = 1e-12  # of the primary's peak sample power
_VARIANCE_ROUNDING_MARGIN = 1e-9  # relative; keeps P positive definite

_STUDENT_T_DEGREES_OF_FREEDOM = 5
_LIKELIHOOD_VARIANCE_DIVISOR = 4  # the likelihood uses the variance R + H P H' / this
_LIKELIHOOD_MEMORY_SECONDS = 5
_LIKELIHOOD_TEMPERING = 0.2  # exponent; 1 would give the Bayesian posterior
# In natural logarithms of a likelihood ratio.
# The noise model understates how long a clean signal stays correlated, so chance reaches far higher ratios than in
# theory. With ECGs and unrelated electrode motion, these odds keep the error 30 dB down in 97 of 100 recordings.
_NULL_PRIOR_LOG_ODDS = 30.0
_MAX_DEFICIT_TO_NULL = 4.0  # limit on how far a filter falls below the null model
_REINITIALIZATION_DEFICIT = 30.0  # a filter this far below the best is reinitialised from it
_MIXTURE_CUTOFF = 3  # after tempering; a model this far below the best has zero weight


@inline
def reset_filters(state: TrackerState, channel: int) -> None:
    filter_count = state.gains.shape[1]
    fill_elements(get_row(state.weights, channel, 0), 0, (filter_count + 1) * state.weights.shape[2])
    fill_elements(get_row(state.covariances, channel, 0), 0, filter_count * state.covariances.shape[2])
    for index in range(filter_count + 1):
        state.filter_scalars[channel, index, PENDING_DOWNDATE] = 0
        state.filter_scalars[channel, index, LOG_LIKELIHOOD] = 0
        state.filter_scalars[channel, index, MIXTURE_WEIGHT] = 0
    for signal in range(state.statistics.shape[1]):
        state.statistics[channel, signal, PRIOR_VARIANCE] = 0


@inline
def add_process_noise(
    config: TrackerConfig, state: TrackerState, channel: int, elapsed_samples: int, scratch: Pointer
) -> None:
    """Apply the time update P += Q, where Q has a diagonal term and a rank-one term along the mixture's weights."""
    filter_count, reference_count, tap_count = config.prior_envelopes.shape
    weight_count = state.weights.shape[2]
    mixture = get_row(state.weights, channel, filter_count)
    zero_vector = scratch + weight_count
    fill_elements(zero_vector, 0, weight_count)
    for index in range(filter_count):
        covariance = get_row(state.covariances, channel, index)
        gain = get_row(state.gains, channel, index)
        rate = elapsed_samples * config.process_noise_rates[index]
        # Apply the pending downdate. The rank-one term replaces it, as a negative downdate along `gain`.
        pending_downdate = state.filter_scalars[channel, index, PENDING_DOWNDATE]
        downdate_and_multiply(covariance, weight_count, pending_downdate, gain, scratch, zero_vector)
        state.filter_scalars[channel, index, PENDING_DOWNDATE] = -rate
        for signal in range(reference_count):
            reference_power = state.statistics[channel, signal, PEAK_POWER].real
            primary_power = state.statistics[channel, reference_count, PEAK_POWER].real
            applied_prior = state.statistics[channel, signal, PRIOR_VARIANCE].real
            prior = 0.0
            if reference_power > MIN_SIGNAL_POWER:
                prior = _PRIOR_POWER_FRACTION * primary_power / reference_power
            # Early power estimates are unreliable, so the prior may need to be raised.
            prior_increase = prior - applied_prior if prior > _PRIOR_INCREASE_RATIO * applied_prior else 0.0
            for k in range(signal * tap_count, (signal + 1) * tap_count):
                envelope = config.prior_envelopes[index, signal, k - signal * tap_count]
                weight_power = abs_squared(mixture[k])
                diagonal = get_diagonal_index(k)
                covariance[diagonal] += prior_increase * envelope
                # The limit prevents covariance windup while a reference is silent.
                if covariance[diagonal].real < prior * envelope + weight_power:
                    covariance[diagonal] += rate * (weight_power + _PRIOR_PROCESS_NOISE_RATIO * prior * envelope)
                    gain[k] = mixture[k].conjugate()
            if index == filter_count - 1:
                state.statistics[channel, signal, PRIOR_VARIANCE] += prior_increase


@inline
def _find_best_filter(state: TrackerState, channel: int) -> int:
    scalars = state.filter_scalars
    best = 0
    for index in range(state.gains.shape[1]):
        best = index if scalars[channel, index, LOG_LIKELIHOOD] > scalars[channel, best, LOG_LIKELIHOOD] else best
    return best


@inline
def get_log_likelihood_ratio(state: TrackerState, channel: int) -> float:
    """Return the log likelihood of the best filter minus that of the null model."""
    best_likelihood = state.filter_scalars[channel, _find_best_filter(state, channel), LOG_LIKELIHOOD]
    return float(best_likelihood - state.filter_scalars[channel, state.gains.shape[1], LOG_LIKELIHOOD])


@inline
def reinitialize_lagging_filters(state: TrackerState, channel: int) -> None:
    """Copy the best filter's state to filters that have lost track, as slow ones do after an abrupt path change."""
    best = _find_best_filter(state, channel)
    filter_count = state.gains.shape[1]
    scalars = state.filter_scalars
    threshold = scalars[channel, best, LOG_LIKELIHOOD] - _REINITIALIZATION_DEFICIT
    if threshold > scalars[channel, filter_count, LOG_LIKELIHOOD]:
        for index in range(filter_count):
            if scalars[channel, index, LOG_LIKELIHOOD] < threshold:
                for array in (state.weights, state.gains, state.covariances):
                    copy_elements(get_row(array, channel, index), get_row(array, channel, best), array.shape[2])
                # Copy the columns before MIXTURE_WEIGHT.
                copy_elements(get_row(scalars, channel, index), get_row(scalars, channel, best), MIXTURE_WEIGHT)
                scalars[channel, index, LOG_LIKELIHOOD] -= _REINITIALIZATION_DEFICIT / 2


@vectorized
def _add_scaled(target: Pointer, factor: Any, source: Pointer, count: int, conjugated: bool) -> None:
    for k in range(count):
        target[k] += factor * (source[k].conjugate() if conjugated else source[k])


@inline
def update_mixture(state: TrackerState, channel: int) -> None:
    """Compute each model's mixture weight from its likelihood, and the weighted mean of the filters."""
    filter_count, weight_count = state.gains.shape[1], state.weights.shape[2]
    scalars = state.filter_scalars
    best_margin = max(_NULL_PRIOR_LOG_ODDS, get_log_likelihood_ratio(state, channel))
    max_log_posterior = scalars[channel, filter_count, LOG_LIKELIHOOD] + best_margin
    total = 0.0
    for index in range(filter_count + 1):
        log_prior = _NULL_PRIOR_LOG_ODDS if index == filter_count else 0.0
        deficit = _LIKELIHOOD_TEMPERING * (max_log_posterior - scalars[channel, index, LOG_LIKELIHOOD] - log_prior)
        # The weight reaches exactly zero, so that the primary is unchanged if there is no path.
        weight = math.exp(-deficit) - math.exp(-_MIXTURE_CUTOFF) if deficit < _MIXTURE_CUTOFF else 0.0
        scalars[channel, index, MIXTURE_WEIGHT] = weight
        total += weight
    mixture = get_row(state.weights, channel, filter_count)
    fill_elements(mixture, 0, weight_count)
    for index in range(filter_count + 1):
        scalars[channel, index, MIXTURE_WEIGHT] /= total
        weight = scalars[channel, index, MIXTURE_WEIGHT]
        if weight and index < filter_count:
            _add_scaled(mixture, weight, get_row(state.weights, channel, index), weight_count, False)


@inline
def update_filters(
    config: TrackerConfig, state: TrackerState, channel: int, regressor: Pointer, desired: Any, scratch: Pointer
) -> float:
    """Apply the measurement update for one whitened sample. Return the sample's weight, 1 / (2 R)."""
    filter_count, weight_count = len(config.process_noise_rates), state.weights.shape[2]
    scalars = get_vector(state.scalars, channel)
    null_model = get_row(state.filter_scalars, channel, filter_count)
    noise_floor = _NOISE_FLOOR_FRACTION * scalars[PEAK_SAMPLE_POWER]
    scalars[UPDATE_COUNT] += 1
    # While the null model has weight, the mixture's error contains interference. Counting that as measurement noise
    # would delay detection, so the best filter's error is used.
    use_best = null_model[MIXTURE_WEIGHT] > 0 and get_log_likelihood_ratio(state, channel) > 0
    noise_source = _find_best_filter(state, channel) if use_best else filter_count
    squared_error = abs_squared(desired - dot(get_row(state.weights, channel, noise_source), regressor, weight_count))
    fast_rate = max(_ERROR_POWER_SMOOTHING_RATE, 1 / scalars[UPDATE_COUNT])
    null_model[ERROR_POWER] += fast_rate * (squared_error - null_model[ERROR_POWER])
    growth = _NOISE_MEMORY_GROWTH_SAMPLES
    slow_rate = 1 / min((growth - 1 + scalars[UPDATE_COUNT]) / growth, config.samples_per_second)
    scalars[LOG_NOISE_POWER] += slow_rate * (math.log(null_model[ERROR_POWER] + noise_floor) - scalars[LOG_NOISE_POWER])
    typical_noise = math.exp(scalars[LOG_NOISE_POWER]) + noise_floor
    measurement_noise: float = (null_model[ERROR_POWER] + typical_noise) / 2
    for index in range(filter_count, -1, -1):
        model = get_row(state.filter_scalars, channel, index)
        innovation = desired
        prediction_variance = 0.0  # H P H'
        if index < filter_count:
            weights = get_row(state.weights, channel, index)
            gain = get_row(state.gains, channel, index)
            covariance = get_row(state.covariances, channel, index)
            prediction_variance = abs(
                downdate_and_multiply(covariance, weight_count, model[PENDING_DOWNDATE], gain, scratch, regressor)
            )
            innovation -= dot(weights, regressor, weight_count)
            model[ERROR_POWER] += _ERROR_POWER_SMOOTHING_RATE * (abs_squared(innovation) - model[ERROR_POWER])
            model[PENDING_DOWNDATE] = 1 / (  # 1 / S
                prediction_variance * (1 + _VARIANCE_ROUNDING_MARGIN) + (model[ERROR_POWER] + typical_noise) / 2
            )
            _add_scaled(weights, model[PENDING_DOWNDATE] * innovation, gain, weight_count, True)
        # Student's t likelihood, so that one outlier cannot dominate. The exponent is the degrees of freedom plus 1,
        # as a literal so that Numba expands it into multiplications.
        variance = measurement_noise + prediction_variance / _LIKELIHOOD_VARIANCE_DIVISOR
        inverse_density = (1 + abs_squared(innovation) / (_STUDENT_T_DEGREES_OF_FREEDOM * variance)) ** 6
        loss = math.log(inverse_density * variance / measurement_noise) / 2
        forgetting = 1 - 1 / (_LIKELIHOOD_MEMORY_SECONDS * config.samples_per_second)
        log_likelihood = model[LOG_LIKELIHOOD] * forgetting - loss
        if index < filter_count:
            log_likelihood = max(log_likelihood, null_model[LOG_LIKELIHOOD] - _MAX_DEFICIT_TO_NULL)
        model[LOG_LIKELIHOOD] = log_likelihood
    return 1 / (2 * measurement_noise)

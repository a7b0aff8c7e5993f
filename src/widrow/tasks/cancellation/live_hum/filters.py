"""The Kalman filters of one channel. `phasors[lag]` has each line's cosine and sine, `lag` steps ago."""

import math

from widrow.kernels.jit import inline, vectorized
from widrow.tasks.cancellation.live_hum.state import (
    AGE,
    FAST_POWER,
    HISTORY_LENGTH,
    JUMP,
    JUMP_WEIGHT,
    LOG_TYPICAL_POWER,
    MAIN,
    UPDATE_COUNT,
    WHITENER_ORDER,
    HumConfig,
    HumState,
)
from widrow.validation import Array

MIN_POWER = 1e-280
_MAX_MEMORY_SECONDS = 20.0  # of the amplitude of an absent line, and of a line's peak power
_DRIFT_PER_ROOT_SECOND = 0.05  # of an amplitude, relative to it
_MIN_SNR = 16.0  # of a line's amplitude, for any of it to be subtracted
_SETTLING_SECONDS = 0.25  # after a jump, the lines cannot be told apart for this long

_FAST_RATE = 0.45  # per independent step
_TYPICAL_MEMORY_SECONDS = 2.0
_MEMORY_GROWTH_STEPS = 4  # for each step added to that memory at the start
_DEGREES_OF_FREEDOM = 5  # of the innovations' Student's t distribution
_MIN_POWER_RATIO = 1e-12  # of the noise over the hum
_ROUNDING_MARGIN = 1e-9  # keeps a covariance positive definite

_PREDICTOR_DRIFT_PER_SECOND = 1e-4
_EXPANSION_RADIANS_PER_SECOND = 200  # without it, the whitener would notch out hum that has not been found yet


@vectorized
def dot(first: Array, second: Array) -> float:
    """Sum over the length of `first`."""
    total = 0.0
    for k in range(len(first)):
        total += first[k] * second[k]
    return total


@vectorized
def _project(covariance: Array, regressor: Array, gain: Array) -> float:
    """Set `gain` to P h, and return h' P h."""
    variance = 0.0
    for row in range(len(covariance)):
        total = 0.0
        for k in range(len(covariance)):
            total += covariance[row, k] * regressor[k]
        gain[row] = total
        variance += total * regressor[row]
    return abs(variance)


@vectorized
def _correct(weights: Array, covariance: Array, gain: Array, innovation: float, variance: float) -> None:
    """Apply the measurement update, for an `innovation` of relative `variance`."""
    factor = 1 / math.sqrt(variance * (1 + _ROUNDING_MARGIN))  # scaling both factors keeps P symmetric
    for row in range(len(weights)):
        weights[row] += gain[row] * (innovation / variance)
        gain[row] *= factor
    for row in range(len(weights)):
        for k in range(len(weights)):
            covariance[row, k] -= gain[row] * gain[k]


@vectorized
def _scale(covariance: Array, factor: float) -> None:
    for row in range(len(covariance)):
        for k in range(len(covariance)):
            covariance[row, k] *= factor


@inline
def get_line_power(weights: Array, line: int) -> float:
    return float(weights[2 * line] ** 2 + weights[2 * line + 1] ** 2)


@inline
def get_line_variance(covariance: Array, line: int) -> float:
    return float(covariance[2 * line, 2 * line] + covariance[2 * line + 1, 2 * line + 1])


@inline
def get_typical_power(state: HumState, channel: int, index: int) -> float:
    return math.exp(state.filter_scalars[channel, index, LOG_TYPICAL_POWER])


@inline
def get_age_seconds(config: HumConfig, state: HumState, channel: int, index: int) -> float:
    return float(state.filter_scalars[channel, index, AGE] / config.steps_per_second)


@vectorized
def whiten(config: HumConfig, state: HumState, channel: int, index: int, phasors: Array, regressor: Array) -> float:
    """Fill the whitened `regressor` of filter `index`, and return its innovation."""
    radius = math.exp(-_EXPANSION_RADIANS_PER_SECOND / config.steps_per_second)
    for k in range(phasors.shape[1]):
        regressor[k] = phasors[0, k]
    observation, previous, expansion = state.histories[channel, index, 0], 1.0, 1.0
    for lag in range(1, HISTORY_LENGTH):
        expansion *= radius
        current = -state.predictors[channel, lag - 1] * expansion if lag <= WHITENER_ORDER else 0.0
        coefficient, previous = current - previous, current  # the predictor follows a first difference
        observation += coefficient * state.histories[channel, index, lag]
        if lag <= state.filter_scalars[channel, index, AGE]:
            for k in range(phasors.shape[1]):
                regressor[k] += coefficient * phasors[lag, k]
    return float(observation - dot(state.weights[channel, index], regressor))


@inline
def update_filter(
    config: HumConfig, state: HumState, channel: int, index: int, phasors: Array, scratch: Array
) -> float:
    """Update filter `index`, and return the log likelihood of its innovation."""
    scalars, weights, covariance = (
        state.filter_scalars[channel, index],
        state.weights[channel, index],
        state.covariances[channel, index],
    )
    innovation = whiten(config, state, channel, index, phasors, scratch[0])
    uncertainty = _project(covariance, scratch[0], scratch[1])
    noise_power = innovation**2 / (1 + uncertainty) + _MIN_POWER_RATIO * dot(weights, weights) + MIN_POWER
    update_count = state.scalars[channel, UPDATE_COUNT]
    if update_count == 1:
        scalars[FAST_POWER], scalars[LOG_TYPICAL_POWER] = noise_power, math.log(noise_power)
    typical_power = get_typical_power(state, channel, index)
    variance = (scalars[FAST_POWER] + typical_power) / 2 + uncertainty * typical_power
    scalars[FAST_POWER] += config.independence * _FAST_RATE * (noise_power - scalars[FAST_POWER])
    power_ratio = scalars[FAST_POWER] / typical_power
    _correct(weights, covariance, scratch[1], innovation, uncertainty + (power_ratio + 1) / 2)
    memory = min(1 + update_count / _MEMORY_GROWTH_STEPS, _TYPICAL_MEMORY_SECONDS * config.steps_per_second)
    log_change = (math.log(scalars[FAST_POWER]) - scalars[LOG_TYPICAL_POWER]) / memory
    scalars[LOG_TYPICAL_POWER] += log_change
    if update_count > _SETTLING_SECONDS * config.steps_per_second:  # until then, the noise includes unknown hum
        _scale(covariance, math.exp(-log_change))
    tail = (_DEGREES_OF_FREEDOM + 1) * math.log1p(innovation**2 / (_DEGREES_OF_FREEDOM * variance))
    return -config.independence * (math.log(variance) + tail) / 2


@inline
def add_drift(config: HumConfig, state: HumState, channel: int) -> None:
    """Apply the main filter's time update, and remember the power of each line that it is sure of."""
    weights, covariance = state.weights[channel, MAIN], state.covariances[channel, MAIN]
    typical_power = get_typical_power(state, channel, MAIN)
    forgetting_rate = 1 / (_MAX_MEMORY_SECONDS * config.steps_per_second)
    for line in range(len(config.orders)):
        power = get_line_power(weights, line) / typical_power - _MIN_SNR * get_line_variance(covariance, line)
        drift = _DRIFT_PER_ROOT_SECOND**2 * config.orders[line] * max(power, 0.0) / config.steps_per_second
        for k in range(2 * line, 2 * line + 2):
            covariance[k, k] += drift + config.noise_gains[line] * forgetting_rate**2
        peak_power = state.peak_powers[channel, line] * (1 - forgetting_rate)
        state.peak_powers[channel, line] = max(peak_power, power * typical_power)


@inline
def update_predictor(config: HumConfig, state: HumState, channel: int, scratch: Array) -> None:
    """Fit the whitener to the settled residual, by a Kalman filter on its coefficients."""
    elapsed_seconds = state.scalars[channel, UPDATE_COUNT] / config.steps_per_second
    if min(get_age_seconds(config, state, channel, MAIN), elapsed_seconds) <= _SETTLING_SECONDS:
        return
    residuals, predictor = state.residuals[channel], state.predictors[channel]
    covariance, regressor, gain = state.predictor_covariances[channel], scratch[0], scratch[1]
    scale = 1 / math.sqrt(state.filter_scalars[channel, MAIN, FAST_POWER] + get_typical_power(state, channel, MAIN))
    for lag in range(WHITENER_ORDER):
        regressor[lag] = (residuals[lag + 1] - residuals[lag + 2]) * scale
        covariance[lag, lag] += _PREDICTOR_DRIFT_PER_SECOND / config.steps_per_second
    innovation = (residuals[0] - residuals[1]) * scale - dot(predictor, regressor)
    _correct(predictor, covariance, gain, innovation, _project(covariance, regressor, gain) + 1)


@inline
def update_output_weights(config: HumConfig, state: HumState, channel: int) -> None:
    """Mix the filters. A line of the main filter is shrunk to zero unless it stands out from its uncertainty."""
    weights, jump_weight = state.weights[channel, MAIN], state.scalars[channel, JUMP_WEIGHT]
    is_settled = get_age_seconds(config, state, channel, MAIN) > _SETTLING_SECONDS
    threshold = _MIN_SNR * get_typical_power(state, channel, MAIN) if is_settled else 0.0
    for line in range(len(config.orders)):
        min_power = threshold * get_line_variance(state.covariances[channel, MAIN], line)
        gain = 1 - min(min_power / (get_line_power(weights, line) + MIN_POWER), 1.0) ** 2
        for k in range(2 * line, 2 * line + 2):
            weight = gain * weights[k]
            state.output_weights[channel, k] = weight + jump_weight * (state.weights[channel, JUMP, k] - weight)

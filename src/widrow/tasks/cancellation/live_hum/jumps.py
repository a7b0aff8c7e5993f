"""The test of whether the hum has jumped: starting the jump filter, weighting it, and accepting or rejecting it."""

import math

from widrow.kernels.jit import inline
from widrow.tasks.cancellation.live_hum.filters import MIN_POWER, dot, get_age_seconds, get_typical_power, whiten
from widrow.tasks.cancellation.live_hum.state import (
    AGE,
    FAST_POWER,
    HISTORY_LENGTH,
    IS_TESTING,
    JUMP,
    JUMP_ENERGY,
    JUMP_LOG_ODDS,
    JUMP_WEIGHT,
    MAIN,
    TEST_ENERGY,
    TRANSIENT_ENERGY,
    UPDATE_COUNT,
    HumConfig,
    HumState,
)
from widrow.validation import Array

# Powers and variances are relative to the typical noise power.
_SURPRISE_STDS = 3.5
_MISMATCH_POWER = 8.0  # of the main filter's recent innovations
_MAX_FIT_POWER = 6.0  # of the jump filter's
_JUMP_VARIANCE_FACTOR = 4.0  # over the surprising innovation's power
_MAX_JUMP_VARIANCE = 1e8
_HARMONIC_VARIANCE_FRACTION = 0.005  # of the fundamental's, times the squared order
_START_VARIANCE = 4.0
_START_HARMONIC_VARIANCE_FRACTION = 0.3

_PRIOR_LOG_ODDS = -2.0  # at these odds or lower, the jump filter has no weight
_ACCEPTED_LOG_ODDS = 5.0
_CONCLUSIVE_LOG_ODDS = 15.0
_MIN_CONCLUSIVE_SECONDS = 0.04
_TEST_SECONDS = 0.12  # longer than a QRS complex
_MAX_START_SECONDS = 0.4
_MIN_JUMP_INTERVAL_SECONDS = 0.5  # a note near the line looks like jumps in quick succession
_ENERGY_MEMORY_SECONDS = 60.0


@inline
def _copy_filter(state: HumState, channel: int, source: int, target: int) -> None:
    for column in range(state.filter_scalars.shape[2]):
        state.filter_scalars[channel, target, column] = state.filter_scalars[channel, source, column]
    for lag in range(HISTORY_LENGTH):
        state.histories[channel, target, lag] = state.histories[channel, source, lag]
    for row in range(state.weights.shape[2]):
        state.weights[channel, target, row] = state.weights[channel, source, row]
        for k in range(state.weights.shape[2]):
            state.covariances[channel, target, row, k] = state.covariances[channel, source, row, k]


@inline
def _is_start_test(state: HumState, channel: int) -> bool:
    return bool(state.scalars[channel, UPDATE_COUNT] <= state.filter_scalars[channel, JUMP, AGE] + 1)


@inline
def _estimate_jump_variance(config: HumConfig, state: HumState, channel: int, phasors: Array, scratch: Array) -> float:
    """Return the variance of a jump at this step, or 0 if there is no reason to test for one."""
    scalars = state.scalars[channel]
    if scalars[UPDATE_COUNT] == 1:
        return 0.0 if state.peak_powers[channel].any() else _START_VARIANCE  # a warm start needs no test
    if scalars[IS_TESTING] and (scalars[JUMP_LOG_ODDS] > 0 or _is_start_test(state, channel)):
        return 0.0
    typical_power = get_typical_power(state, channel, MAIN)
    power = whiten(config, state, channel, MAIN, phasors, scratch[0]) ** 2 / typical_power
    fast_power = state.filter_scalars[channel, MAIN, FAST_POWER] / typical_power
    if power > _SURPRISE_STDS**2 * (fast_power + 1) or (fast_power > _MISMATCH_POWER and not scalars[IS_TESTING]):
        return float(min(_JUMP_VARIANCE_FACTOR * max(power, fast_power), _MAX_JUMP_VARIANCE))
    return 0.0


@inline
def start_test_if_surprised(config: HumConfig, state: HumState, channel: int, phasors: Array, scratch: Array) -> None:
    """Make the jump filter a copy of the main one, whose amplitudes are unknown from this step on."""
    variance = _estimate_jump_variance(config, state, channel, phasors, scratch)
    if not variance:
        return
    scalars = state.scalars[channel]
    _copy_filter(state, channel, MAIN, JUMP)
    for lag in range(1, HISTORY_LENGTH):
        if lag <= state.filter_scalars[channel, MAIN, AGE]:
            state.histories[channel, JUMP, lag] -= dot(phasors[lag], state.weights[channel, MAIN])
    state.filter_scalars[channel, JUMP, AGE] = 0
    is_start = scalars[UPDATE_COUNT] == 1
    harmonic_fraction = _START_HARMONIC_VARIANCE_FRACTION if is_start else _HARMONIC_VARIANCE_FRACTION
    for k in range(state.weights.shape[2]):
        order = config.orders[k // 2]
        peak_power = state.peak_powers[channel, k // 2] / get_typical_power(state, channel, MAIN)
        line_variance = variance if order == 1 else variance * harmonic_fraction / order**2
        state.covariances[channel, JUMP, k, k] += line_variance + min(peak_power, _MAX_JUMP_VARIANCE)
    scalars[TRANSIENT_ENERGY] += scalars[TEST_ENERGY]  # of the previous test, unless it was accepted
    scalars[TEST_ENERGY], scalars[IS_TESTING], scalars[JUMP_LOG_ODDS] = 0, 1, _PRIOR_LOG_ODDS


@inline
def advance_test(config: HumConfig, state: HumState, channel: int, phasors: Array) -> None:
    """Weight the jump filter by its odds, and accept or reject it once it has run for long enough."""
    scalars = state.scalars[channel]
    for column in (JUMP_ENERGY, TRANSIENT_ENERGY):
        scalars[column] *= 1 - 1 / (_ENERGY_MEMORY_SECONDS * config.steps_per_second)
    if not scalars[IS_TESTING]:
        return
    log_odds, seconds = scalars[JUMP_LOG_ODDS], get_age_seconds(config, state, channel, JUMP)
    is_start = _is_start_test(state, channel)
    fit_power = state.filter_scalars[channel, JUMP, FAST_POWER] / get_typical_power(state, channel, MAIN)
    is_fit = is_start or fit_power < _MAX_FIT_POWER
    probability = 1.0 if is_start else 1 / (1 + math.exp(-log_odds))  # the user expects hum at the start
    scalars[JUMP_WEIGHT] = probability if log_odds > _PRIOR_LOG_ODDS else 0.0
    if not (is_start or (is_fit and seconds > _MIN_CONCLUSIVE_SECONDS and log_odds > _CONCLUSIVE_LOG_ODDS)):
        # The start of a heartbeat or a word looks like a jump too, so early odds count as far as they have been right.
        change = dot(phasors[0], state.weights[channel, JUMP]) - dot(phasors[0], state.weights[channel, MAIN])
        scalars[TEST_ENERGY] += (scalars[JUMP_WEIGHT] * change) ** 2
        scalars[JUMP_WEIGHT] *= scalars[JUMP_ENERGY] / (scalars[JUMP_ENERGY] + scalars[TRANSIENT_ENERGY] + MIN_POWER)
    is_accepted = is_fit and log_odds > _ACCEPTED_LOG_ODDS
    if seconds > (_MAX_START_SECONDS if is_start and not is_accepted else _TEST_SECONDS):
        scalars[IS_TESTING] = scalars[JUMP_WEIGHT] = 0
        if is_accepted:
            if get_age_seconds(config, state, channel, MAIN) > _MIN_JUMP_INTERVAL_SECONDS:
                scalars[JUMP_ENERGY] += scalars[TEST_ENERGY]
                scalars[TEST_ENERGY] = 0
            _copy_filter(state, channel, JUMP, MAIN)

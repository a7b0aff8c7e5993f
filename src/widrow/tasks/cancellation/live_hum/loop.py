"""The live hum kernel: the oscillators, the loop over samples, and the frequency-locked loop."""

import cmath
import math

import numpy as np

from widrow.kernels.jit import inline, kernel, subroutine
from widrow.tasks.cancellation.live_hum.filters import (
    add_drift,
    dot,
    get_line_power,
    get_line_variance,
    get_typical_power,
    update_filter,
    update_output_weights,
    update_predictor,
)
from widrow.tasks.cancellation.live_hum.jumps import advance_test, start_test_if_surprised
from widrow.tasks.cancellation.live_hum.state import (
    AGE,
    BLOCK_SUM,
    HISTORY_LENGTH,
    INITIAL_HISTORY_LENGTH,
    IS_CONSTANT,
    IS_TESTING,
    JUMP,
    JUMP_LOG_ODDS,
    MAIN,
    SKIP_COUNT,
    UPDATE_COUNT,
    HumConfig,
    HumState,
)
from widrow.tasks.cancellation.mains import MAX_FREQUENCY_DEVIATION_FRACTION
from widrow.validation import Array

_FREQUENCY_UPDATE_SECONDS = 0.1
_LOOP_GAIN_PER_SECOND = 2.0  # the rate at which an error in the frequency decays
_MIN_LOOP_SNR = 4.0  # of a line's amplitude
_SETTLING_UPDATE_COUNT = 3  # after a jump
_MAX_MAGNITUDE = 1e140  # the square of a larger sample could overflow


@inline
def get_update_interval(config: HumConfig) -> int:
    """Return the number of samples between updates of the frequency."""
    return config.block_size * max(round(_FREQUENCY_UPDATE_SECONDS * config.steps_per_second), 1)


@inline
def _update_frequencies(config: HumConfig, state: HumState, frozen: bool) -> None:
    """Correct each frequency by the rotation of its lines in all channels since the last update."""
    interval = get_update_interval(config)
    for source in range(len(state.frequencies)):
        state.phases[source] = (state.phases[source] + state.frequencies[source] * interval) % math.tau
        rotation_sum, weight_sum = 0.0, 1e-300
        for channel in range(len(state.scalars)):
            if state.filter_scalars[channel, MAIN, AGE] * config.block_size < _SETTLING_UPDATE_COUNT * interval:
                continue
            old, new = state.previous_weights[channel], state.weights[channel, MAIN]
            for line in range(len(config.orders)):
                variance = get_typical_power(state, channel, MAIN) * get_line_variance(
                    state.covariances[channel, MAIN], line
                )
                power = (get_line_power(old, line) + get_line_power(new, line)) / 2
                if config.sources[line] == source and power > _MIN_LOOP_SNR * variance:
                    cross = old[2 * line + 1] * new[2 * line] - old[2 * line] * new[2 * line + 1]
                    rotation_sum += config.orders[line] * cross / variance
                    weight_sum += config.orders[line] ** 2 * power / variance
        if not frozen:
            step = _LOOP_GAIN_PER_SECOND * _FREQUENCY_UPDATE_SECONDS * rotation_sum / (weight_sum * interval)
            nominal = config.nominal_frequencies[source]
            max_deviation = MAX_FREQUENCY_DEVIATION_FRACTION * nominal
            deviation = state.frequencies[source] + step - nominal
            state.frequencies[source] = nominal + min(max(deviation, -max_deviation), max_deviation)
    for channel in range(len(state.scalars)):
        for k in range(state.weights.shape[2]):
            state.previous_weights[channel, k] = state.weights[channel, MAIN, k]


@inline
def _start_oscillators(config: HumConfig, state: HumState, oscillators: Array, rotations: Array, lags: Array) -> None:
    """Set each line's phasor, its rotation in one sample, and the factors that give its mean over earlier blocks."""
    for line in range(len(config.orders)):
        source, order = config.sources[line], config.orders[line]
        frequency = order * state.frequencies[source]
        oscillators[line] = cmath.rect(1.0, order * state.phases[source] + frequency * state.position[0])
        rotations[line] = cmath.rect(1.0, frequency)
        mean_gain = math.sin(frequency * config.block_size / 2) / (config.block_size * math.sin(frequency / 2))
        lags[0, line] = cmath.rect(mean_gain, -frequency * (config.block_size - 1) / 2)
        block_rotation = cmath.rect(1.0, -frequency * config.block_size)
        for lag in range(1, HISTORY_LENGTH):
            lags[lag, line] = lags[lag - 1, line] * block_rotation


@inline
def _shift(history: Array, value: float) -> None:
    for lag in range(len(history) - 1, 0, -1):
        history[lag] = history[lag - 1]
    history[0] = value


@inline
def _push_value(state: HumState, channel: int, value: float, phasors: Array) -> None:
    """Append a block's mean to the histories. Nothing is learned until they are free of gaps and constant runs."""
    scalars, history = state.scalars[channel], state.histories[channel, MAIN]
    hum = dot(phasors[0], state.weights[channel, MAIN])
    is_missing = not abs(value) < _MAX_MAGNITUDE
    scalars[IS_CONSTANT] = value == history[0] and value == history[1]
    if is_missing or scalars[IS_CONSTANT]:
        scalars[SKIP_COUNT] = HISTORY_LENGTH if scalars[UPDATE_COUNT] else INITIAL_HISTORY_LENGTH + 1
    if is_missing:
        value = state.residuals[channel, 0] + hum
    for index in (MAIN, JUMP):
        _shift(state.histories[channel, index], value)
        state.filter_scalars[channel, index, AGE] += 1
    _shift(state.residuals[channel], value - hum)


@inline
def _adapt(config: HumConfig, state: HumState, channel: int, phasors: Array, scratch: Array) -> None:
    scalars = state.scalars[channel]
    scalars[UPDATE_COUNT] += 1
    start_test_if_surprised(config, state, channel, phasors, scratch)
    for index in range(2 if scalars[IS_TESTING] else 1):
        log_likelihood = update_filter(config, state, channel, index, phasors, scratch)
        if scalars[IS_TESTING]:
            scalars[JUMP_LOG_ODDS] += log_likelihood if index == JUMP else -log_likelihood
    if not scalars[IS_TESTING]:
        update_predictor(config, state, channel, scratch)
    advance_test(config, state, channel, phasors)
    add_drift(config, state, channel)
    update_output_weights(config, state, channel)


@subroutine
def _process_block(
    config: HumConfig, state: HumState, channel: int, frozen: bool, phasors: Array, scratch: Array
) -> None:
    scalars = state.scalars[channel]
    _push_value(state, channel, scalars[BLOCK_SUM] / config.block_size, phasors)
    scalars[BLOCK_SUM] = 0
    if not (frozen or scalars[SKIP_COUNT]):
        _adapt(config, state, channel, phasors, scratch)
    scalars[SKIP_COUNT] = max(scalars[SKIP_COUNT] - 1, 0)
    for line in range(len(config.orders)):
        state.energies[channel, line] += get_line_power(state.output_weights[channel], line) * config.block_size / 2


@kernel
def process_chunk(config: HumConfig, state: HumState, primary: Array, frozen: bool, cleaned: Array) -> None:
    line_count, interval = len(config.orders), get_update_interval(config)
    oscillators, rotations = np.empty(line_count, np.complex128), np.empty(line_count, np.complex128)
    lags, phasors = np.empty((HISTORY_LENGTH, line_count), np.complex128), np.empty((HISTORY_LENGTH, 2 * line_count))
    scratch = np.empty((2, max(2 * line_count, HISTORY_LENGTH)))
    for n in range(len(primary)):
        if n == 0 or state.position[0] == 0:
            _start_oscillators(config, state, oscillators, rotations, lags)
        state.position[0] += 1
        is_block_complete = state.position[0] % config.block_size == 0
        if is_block_complete:
            for lag in range(HISTORY_LENGTH):
                for line in range(line_count):
                    phasor = oscillators[line] * lags[lag, line]
                    phasors[lag, 2 * line], phasors[lag, 2 * line + 1] = phasor.real, phasor.imag
        for channel in range(primary.shape[1]):
            state.scalars[channel, BLOCK_SUM] += primary[n, channel]
            if is_block_complete:
                _process_block(config, state, channel, frozen, phasors, scratch)
            hum = 0.0
            for line in range(line_count):
                hum += state.output_weights[channel, 2 * line] * oscillators[line].real
                hum += state.output_weights[channel, 2 * line + 1] * oscillators[line].imag
            cleaned[n, channel] = primary[n, channel] - (0 if state.scalars[channel, IS_CONSTANT] else hum)
        for line in range(line_count):
            oscillators[line] *= rotations[line]
        if state.position[0] == interval:
            state.position[0] = 0
            _update_frequencies(config, state, frozen)

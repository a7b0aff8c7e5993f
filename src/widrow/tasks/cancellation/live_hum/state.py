"""The configuration and the state of the live hum kernel. A step is the mean of a block of samples."""

from typing import NamedTuple

import numpy as np

from widrow.validation import Array

WHITENER_ORDER = 6  # of the predictor of the first difference
HISTORY_LENGTH = WHITENER_ORDER + 2
INITIAL_PREDICTOR = 0.4  # the first coefficient, for a low-pass signal
INITIAL_HISTORY_LENGTH = 2  # what that predictor needs
_NO_JUMP_AGE = 1e9
_PREDICTOR_VARIANCE = 0.05
_INITIAL_VARIANCE = 0.02  # of an amplitude, relative to its noise gain

MAIN, JUMP = range(2)  # the filters
# The columns of HumState.filter_scalars. Checkpoints depend on the order of all columns and fields.
AGE, FAST_POWER, LOG_TYPICAL_POWER = range(3)  # the age is in steps since the filter assumed a jump
# The columns of HumState.scalars.
(
    UPDATE_COUNT,
    SKIP_COUNT,  # steps until the history has no gap
    BLOCK_SUM,
    IS_CONSTANT,  # whether the input is, as when a sensor is off
    JUMP_LOG_ODDS,
    JUMP_WEIGHT,  # in the output
    IS_TESTING,
    TEST_ENERGY,  # that the jump filter would have removed before its last test was conclusive
    JUMP_ENERGY,  # decaying sums of that energy, for the tests that were accepted and rejected
    TRANSIENT_ENERGY,
) = range(10)


class HumConfig(NamedTuple):
    sources: Array  # the source of each line
    orders: Array
    nominal_frequencies: Array  # of each source, in radians per sample
    block_size: int
    steps_per_second: float
    independence: float  # the fraction of the steps that count as independent
    noise_gains: Array  # of each line: the relative variance of its amplitude after one step


class HumState(NamedTuple):
    """A line's two weights multiply its cosine and its sine. Covariances are relative to the typical noise power."""

    position: Array  # samples since the last frequency update, as its only element
    phases: Array  # of each source at that update
    frequencies: Array  # of each source, in radians per sample
    # The first axis of the others is the channel.
    scalars: Array
    filter_scalars: Array  # (filters, columns)
    weights: Array  # (filters, 2 * lines)
    covariances: Array
    histories: Array  # (filters, steps), newest first; without the hum before a filter's jump
    residuals: Array  # (steps,), newest first
    predictors: Array
    predictor_covariances: Array
    previous_weights: Array  # the main filter's, at the last frequency update
    peak_powers: Array  # of each line
    output_weights: Array
    energies: Array  # removed at each line


def create_state(config: HumConfig, channel_count: int) -> HumState:
    line_count = len(config.orders)

    def allocate_zeros(*shape: int) -> Array:
        return np.zeros((channel_count, *shape))

    state = HumState(
        position=np.zeros(1),
        phases=np.zeros(len(config.nominal_frequencies)),
        frequencies=config.nominal_frequencies.copy(),
        scalars=allocate_zeros(TRANSIENT_ENERGY + 1),
        filter_scalars=allocate_zeros(2, LOG_TYPICAL_POWER + 1),
        weights=allocate_zeros(2, 2 * line_count),
        covariances=allocate_zeros(2, 1, 1) + np.diag(_INITIAL_VARIANCE * np.repeat(config.noise_gains, 2)),
        histories=allocate_zeros(2, HISTORY_LENGTH),
        residuals=allocate_zeros(HISTORY_LENGTH),
        predictors=allocate_zeros(WHITENER_ORDER),
        predictor_covariances=allocate_zeros(1, 1) + _PREDICTOR_VARIANCE * np.eye(WHITENER_ORDER),
        previous_weights=allocate_zeros(2 * line_count),
        peak_powers=allocate_zeros(line_count),
        output_weights=allocate_zeros(2 * line_count),
        energies=allocate_zeros(line_count),
    )
    state.predictors[:, 0] = INITIAL_PREDICTOR
    state.filter_scalars[:, :, AGE] = _NO_JUMP_AGE
    state.scalars[:, SKIP_COUNT] = INITIAL_HISTORY_LENGTH
    return state

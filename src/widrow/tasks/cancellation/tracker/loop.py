"""The tracker's kernel: the loop over samples."""

import functools
from collections.abc import Callable

import numba
import numpy as np

from widrow.kernels.jit import compile_entry_point
from widrow.kernels.simd.pointers import get_pointer
from widrow.kernels.stream import BURST_POWER_RATIO, abs_squared
from widrow.tasks.cancellation.tracker.bank import (
    add_process_noise,
    reinitialize_lagging_filters,
    reset_filters,
    update_filters,
    update_mixture,
)
from widrow.tasks.cancellation.tracker.signals import (
    MIN_SIGNAL_POWER,
    PEAK_MEMORY_SECONDS,
    WARMUP_SAMPLES,
    dot,
    estimate_delay,
    fill_regressor,
    push_sample,
    refit_whitener,
    update_correlations,
    update_residual_moments,
)
from widrow.tasks.cancellation.tracker.state import (
    DELAY,
    GAP_COUNTDOWN,
    GAP_LENGTH,
    MEAN,
    OFFSET,
    PEAK_SAMPLE_POWER,
    SAMPLE_COUNT,
    UPDATE_COUNT,
    WHITENER_ORDER,
    TrackerConfig,
    TrackerState,
    create_state,
    get_row,
    get_vector,
)
from widrow.validation import Array, DType

_LONG_GAP_SAMPLES = 64  # a reference that is missing for this long is treated as silent
_TIME_UPDATE_INTERVAL_SAMPLES = 16
_WHITENER_INTERVAL_SAMPLES = 64
_DELAY_SEARCH_INTERVAL_SAMPLES = 256


@functools.cache
def compile_tracker_kernel(
    dtype: DType,
) -> Callable[[TrackerConfig, TrackerState, Array, Array, bool, Array, Array], None]:
    """Compile `process_chunk(config, state, primary, reference, frozen, cleaned, workspace)` for C-order arrays."""

    zero = dtype.type(0)

    def process_chunk(
        config: TrackerConfig,
        state: TrackerState,
        primary: Array,
        reference: Array,
        frozen: bool,
        cleaned: Array,
        workspace: Array,
    ) -> None:
        filter_count, reference_count, tap_count = config.prior_envelopes.shape
        primary_index = reference_count
        weight_count = state.weights.shape[2]
        buffer_length = state.raw.shape[2] // 2
        raw_regressor = get_pointer(workspace)
        whitened_regressor = get_pointer(workspace) + weight_count
        scratch = get_pointer(workspace) + 2 * weight_count
        for channel in range(primary.shape[1]):
            scalars = get_vector(state.scalars, channel)
            mixture = get_row(state.weights, channel, filter_count)
            for n in range(len(primary)):
                scalars[SAMPLE_COUNT] += 1
                sample_count = int(scalars[SAMPLE_COUNT])
                delay = int(scalars[DELAY])
                head = buffer_length - 1 - sample_count % buffer_length
                whitener_dc_gain = zero
                for k in range(WHITENER_ORDER + 1):
                    whitener_dc_gain += state.whitener[channel, k]
                is_finite = True  # after the loop, this refers to the primary
                for signal in range(reference_count + 1):
                    value = reference[n, signal] if signal < reference_count else primary[n, channel]
                    is_finite = push_sample(config, state, channel, signal, head, value)
                    statistics = get_row(state.statistics, channel, signal)
                    # A long gap in one reference must not stop adaptation to the others.
                    if not is_finite and (signal == primary_index or statistics[GAP_LENGTH].real < _LONG_GAP_SAMPLES):
                        scalars[GAP_COUNTDOWN] = max(scalars[GAP_COUNTDOWN], WHITENER_ORDER + 2)
                    if signal < reference_count:
                        raw = get_row(state.raw, channel, signal) + (head + delay)
                        fill_regressor(config, raw, statistics[OFFSET], raw_regressor + signal * tap_count)
                        whitened = get_row(state.whitened, channel, signal) + (head + delay)
                        whitened_mean = whitener_dc_gain * statistics[MEAN]
                        fill_regressor(config, whitened, whitened_mean, whitened_regressor + signal * tap_count)
                centered = state.raw[channel, primary_index, head] - state.statistics[channel, primary_index, OFFSET]
                peak_decay = 1 - 1 / (PEAK_MEMORY_SECONDS * config.samples_per_second)
                scalars[PEAK_SAMPLE_POWER] = max(scalars[PEAK_SAMPLE_POWER] * peak_decay, abs_squared(centered))
                is_adapting = (
                    not frozen and scalars[PEAK_SAMPLE_POWER] > MIN_SIGNAL_POWER and sample_count > WARMUP_SAMPLES + 1
                )
                scalars[GAP_COUNTDOWN] = max(scalars[GAP_COUNTDOWN] - 1, 0)
                sample_weight = 0.0

                interval = _TIME_UPDATE_INTERVAL_SAMPLES
                if is_adapting and (sample_count % interval == 0 or scalars[UPDATE_COUNT] < interval):
                    reinitialize_lagging_filters(state, channel)
                    add_process_noise(config, state, channel, interval, scratch)
                if is_adapting and not scalars[GAP_COUNTDOWN]:
                    primary_mean = state.statistics[channel, primary_index, MEAN]
                    desired = state.whitened[channel, primary_index, head] - whitener_dc_gain * primary_mean
                    sample_weight = update_filters(config, state, channel, whitened_regressor, desired, scratch)
                    update_correlations(config, state, channel, head, sample_weight)
                    update_mixture(state, channel)

                estimate = zero
                for signal in range(reference_count):
                    component = dot(mixture + signal * tap_count, raw_regressor + signal * tap_count, tap_count)
                    state.energies[channel, signal] += abs_squared(component)
                    estimate += component
                max_power = BURST_POWER_RATIO * scalars[PEAK_SAMPLE_POWER]
                is_burst = is_finite and not abs_squared(centered - estimate) <= max_power
                # A burst is either a path fitted to noise at a much lower reference power, or a transient of the clean
                # signal that the interference masked. Only in the first case is the estimate itself too large.
                has_diverged = is_burst and not abs_squared(estimate) <= max_power
                if is_burst:
                    estimate = zero
                cleaned[n, channel] = primary[n, channel] - estimate

                if is_adapting:
                    update_residual_moments(state, channel, centered - estimate, sample_weight)
                    if sample_count % _WHITENER_INTERVAL_SAMPLES == 0:
                        refit_whitener(config, state, channel, head, _WHITENER_INTERVAL_SAMPLES, scratch)
                    if sample_count % _DELAY_SEARCH_INTERVAL_SAMPLES == 0 and sample_count > 2 * config.max_lag > 0:
                        scalars[DELAY] = estimate_delay(config, state, channel, _DELAY_SEARCH_INTERVAL_SAMPLES)
                    if scalars[DELAY] != delay or (has_diverged and scalars[UPDATE_COUNT] > interval):
                        reset_filters(state, channel)

    # Only the types of these arguments matter.
    config = TrackerConfig(np.arange(2), np.ones((1, 1, 1)), np.ones(1), 1.0, 0)
    signals = np.zeros((1, 1), dtype)
    arguments = config, create_state(config, 1, 0, dtype), signals, signals, False, signals, signals[0]
    return compile_entry_point(process_chunk, str(dtype), tuple(map(numba.typeof, arguments)))

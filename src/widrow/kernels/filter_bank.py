"""A bank of short, real LMS or NLMS filters, with one filter in each SIMD lane.

The update is w += mu * e * u for LMS (Widrow and Hoff, 1960), divided by energy_floor + ||u||**2 for NLMS (Nagumo and
Noda, 1967). Each filter has its own memory. For each segment up to the next periodic update, the weights are transposed
into lanes and adapted with no checks. The checks follow, and a filter that fails them repeats the segment alone, one
sample at a time.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from numba import from_dtype, types

from widrow.kernels.jit import compile_entry_point, inline
from widrow.kernels.simd.pointers import Pointer, allocate_stack, get_pointer, prefetch, view_record
from widrow.kernels.simd.split_complex import LANES, load_real, max_lanes, store_lanes
from widrow.kernels.stream import (
    BURST_POWER_RATIO,
    MIN_RUNNING_ENERGY_RATIO,
    StateRecord,
    UpdateRule,
    append_input,
    get_delay_line,
    get_error_limit,
    get_weights,
    make_header_dtype,
    make_sample_functions,
)
from widrow.validation import Array, DType

MAX_TAP_COUNT = 64  # above this, a single filter uses the lanes equally well
_MAX_SEGMENT_SAMPLES = 256
# Stack buffer sizes, in elements.
_WEIGHTS_CAPACITY = MAX_TAP_COUNT * LANES
_DELAY_LINE_CAPACITY = (MAX_TAP_COUNT + _MAX_SEGMENT_SAMPLES + 1) * LANES
_SCALARS_CAPACITY = 7 * LANES
# Offsets in `scalars`. The gain is error * _MU / (_FLOOR + _SLOPE * energy); the other four are inputs to the checks.
_MU, _FLOOR, _SLOPE, _MAX_SQUARED_ERROR, _PEAK_POWER, _MAX_ENERGY, _MIN_ENERGY = range(0, _SCALARS_CAPACITY, LANES)


@inline
def _update_weight(k: int, weights: Pointer, regressor: Pointer, gain: Any, partial_sum: Any) -> Any:
    """Update the weight at offset `k`, and return `partial_sum` plus its term of the next sample's output."""
    weight = load_real(weights + k) + gain * load_real(regressor + k)
    store_lanes(weights + k, 0, weight)
    return partial_sum + weight * load_real(regressor + (k + LANES))


@inline
def _adapt_segment(
    weights: Pointer, delay_line: Pointer, scalars: Pointer, signals: Any, tap_count: int, count: int, row_stride: int
) -> None:
    """Filter and adapt `count` samples in every lane, and store the extreme values for the checks in `scalars`."""
    _, d, output, error = signals
    size = tap_count * LANES
    zero_vector = load_real(scalars + _MU) * 0
    y = energy = max_squared_error = peak_power = max_energy = zero_vector
    for k in range(0, size, LANES):
        y += load_real(weights + k) * load_real(delay_line + k)
        energy += load_real(delay_line + k) * load_real(delay_line + k)
    negated_min_energy = zero_vector - energy
    for n in range(count):
        regressor = delay_line + n * LANES
        desired = load_real(d + n * row_stride)
        # The row stride is too large for the hardware prefetcher, so prefetch the next filters' columns.
        for signal in signals:
            prefetch(signal + (n * row_stride + 2 * LANES - 1))
        e = desired - y
        gain = e * (load_real(scalars + _MU) / (load_real(scalars + _FLOOR) + load_real(scalars + _SLOPE) * energy))
        store_lanes(output + n * row_stride, 0, y)
        store_lanes(error + n * row_stride, 0, e)
        max_squared_error = max_lanes(e * e, max_squared_error)
        peak_power = max_lanes(desired * desired, peak_power)
        max_energy = max_lanes(energy, max_energy)
        negated_min_energy = max_lanes(zero_vector - energy, negated_min_energy)
        energy += load_real(regressor + size) * load_real(regressor + size) - load_real(regressor) * load_real(
            regressor
        )
        sum_a = sum_b = sum_c = y = zero_vector  # four accumulators hide the latency
        for k in range(0, size - 3 * LANES, 4 * LANES):
            sum_a = _update_weight(k, weights, regressor, gain, sum_a)
            sum_b = _update_weight(k + LANES, weights, regressor, gain, sum_b)
            sum_c = _update_weight(k + 2 * LANES, weights, regressor, gain, sum_c)
            y = _update_weight(k + 3 * LANES, weights, regressor, gain, y)
        for k in range(size & -4 * LANES, size, LANES):
            sum_a = _update_weight(k, weights, regressor, gain, sum_a)
        y = (sum_a + sum_b) + (sum_c + y)
    store_lanes(scalars + _MAX_SQUARED_ERROR, 0, max_squared_error)
    store_lanes(scalars + _PEAK_POWER, 0, peak_power)
    store_lanes(scalars + _MAX_ENERGY, 0, max_energy)
    store_lanes(scalars + _MIN_ENERGY, 0, zero_vector - negated_min_energy)


@inline
def _pack_lane(
    state: StateRecord, weights: Pointer, delay_line: Pointer, scalars: Pointer, is_normalized: bool
) -> None:
    """Copy one filter's weights, input history and step size into its lane."""
    for k in range(state.size):
        weights[k * LANES] = get_weights(state)[k]
    for k in range(state.max_delay):
        delay_line[k * LANES] = get_delay_line(state)[state.position + k]
    scalars[_MU] = state.mu
    scalars[_FLOOR] = state.energy_floor if is_normalized else 1
    scalars[_SLOPE] = 1 if is_normalized else 0


@inline
def _unpack_lane(state: StateRecord, weights: Pointer, delay_line: Pointer, scalars: Pointer, count: int) -> bool:
    """Copy one lane back to `state` and return True, unless it had a gap, a burst or a steep drop in energy."""
    if not (
        state.energy_floor > 0
        and math.isfinite(weights[0])
        and scalars[_MAX_SQUARED_ERROR] <= BURST_POWER_RATIO * get_error_limit(state)
        and scalars[_MIN_ENERGY] + state.energy_floor > MIN_RUNNING_ENERGY_RATIO * scalars[_MAX_ENERGY]
    ):
        return False
    for k in range(state.size):
        get_weights(state)[k] = weights[k * LANES]
        get_delay_line(state)[k] = delay_line[(count - 1 + k) * LANES]
    state.peak_power = max(state.peak_power, scalars[_PEAK_POWER])
    state.max_energy = max(state.max_energy, scalars[_MAX_ENERGY])
    state.position = 1 - count
    state.running_sum_max_energy = -1
    return True


@functools.cache
def compile_bank_kernel(rule: UpdateRule, is_normalized: bool, dtype: DType) -> Callable[..., bool]:
    """Compile `adapt_bank(memories, x, d, output, error, row_stride, sample_count)`.

    The kernel returns whether all filters remained stable. The number of filters must be a multiple of LANES, and all
    must be at the same sample. Each signal starts at the first filter's column of a matrix whose rows are `row_stride`
    elements apart.
    """
    header_dtype = make_header_dtype(rule.fields, dtype)
    process_sample, advance_position = make_sample_functions(rule)

    def adapt_bank(
        memories: Array, x: Array, d: Array, output: Array, error: Array, row_stride: int, sample_count: int
    ) -> bool:
        weights = allocate_stack(get_pointer(d), _WEIGHTS_CAPACITY)
        delay_line = allocate_stack(get_pointer(d), _DELAY_LINE_CAPACITY)
        scalars = allocate_stack(get_pointer(d), _SCALARS_CAPACITY)
        first_state = view_record(memories[0], header_dtype)
        processed_count = 0
        while processed_count < sample_count:
            count = min(sample_count - processed_count, first_state.samples_until_update, _MAX_SEGMENT_SAMPLES)
            tap_count = first_state.size
            for first_filter in range(0, len(memories), LANES):
                offset = processed_count * row_stride + first_filter
                for lane in range(LANES):
                    _pack_lane(
                        view_record(memories[first_filter + lane], header_dtype),
                        weights + lane,
                        delay_line + lane,
                        scalars + lane,
                        is_normalized,
                    )
                for n in range(count + 1):  # the last row is read, but does not affect the results
                    store_lanes(
                        delay_line + (tap_count - 1 + n) * LANES,
                        0,
                        load_real(get_pointer(x) + offset + min(n, count - 1) * row_stride),
                    )
                signals = (
                    get_pointer(x) + offset,
                    get_pointer(d) + offset,
                    get_pointer(output) + offset,
                    get_pointer(error) + offset,
                )
                _adapt_segment(weights, delay_line, scalars, signals, tap_count, count, row_stride)
                for lane in range(LANES):
                    state = view_record(memories[first_filter + lane], header_dtype)
                    if _unpack_lane(state, weights + lane, delay_line + lane, scalars + lane, count):
                        advance_position(state, count)
                        continue
                    for k in range(offset + lane, offset + lane + count * row_stride, row_stride):
                        append_input(state, get_pointer(x) + k, 1)
                        y, is_stable = process_sample(state, d[k])
                        if not is_stable:
                            return False
                        output[k], error[k] = y, d[k] - y
                        advance_position(state, 1)
            processed_count += count
        return True

    array_type = from_dtype(dtype)[::1]
    readonly_array_type = array_type.copy(readonly=True)
    signature = (
        types.uint8[:, ::1],
        readonly_array_type,
        readonly_array_type,
        array_type,
        array_type,
        types.intp,
        types.intp,
    )
    return compile_entry_point(adapt_bank, f"bank {rule.name} {dtype}", signature)

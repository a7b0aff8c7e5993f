"""The streaming loop shared by all filters: delay line, gaps, error bursts and divergence detection.

Each algorithm supplies an `UpdateRule`. In the usual notation (Widrow and Stearns, 1985, "Adaptive Signal Processing"),
`regressor` is the input vector u, `weights` is w, `d` is the desired response, `output` is y = sum(w * u), `error` is e
= d - y, and `energy` is ||u||**2.

A filter's state is one block of memory: a header record (`make_header_dtype`), then the regions at the offsets that it
stores. The delay line has `plane_count` planes, each with `width` interleaved channels. The regressor consists of a few
contiguous runs of the delay line. A missing sample (a gap) is stored as NaN, which propagates to every result that
depends on it.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from widrow.kernels.jit import compile_entry_point, inline, vectorized
from widrow.kernels.simd.pointers import Pointer, allocate_stack, get_pointer, get_region_pointer, view_record
from widrow.validation import Array, DType

type StateRecord = Any

# A burst is a squared error above this multiple of the desired signal's peak power: worse than no filtering.
BURST_POWER_RATIO = 4
LEVEL_DECAY_SAMPLES = 2**15  # time constant (decay to 1/e) of the tracked power levels
# Periodic updates after a burst until the weights count as stable. Not 1: the next may be only one sample later.
RECOVERY_UPDATE_COUNT = 2
# Running sums retain the rounding error of their maximum, so they are valid only above this fraction of it.
MIN_RUNNING_ENERGY_RATIO = 1e-3
_BLOCK_RETRY_SAMPLES = 16  # samples processed individually before `process_block` is tried again

_INTEGER_FIELDS = (
    "sample_count",  # samples processed since the start
    "position",  # index of the current sample in the delay line
    "capacity",  # samples that fit in the delay line before its tail is moved to the front
    "max_delay",  # in samples
    "plane_count",
    "width",
    "plane_size",
    "run_count",
    "size",  # number of weights, including padding
    "is_contiguous",  # the regressor is a single run, and needs no gathering
    "update_interval",  # samples between calls of UpdateRule.run_periodic_update
    "samples_until_update",
    "record_every",
    "safeguards_enabled",
    "recovery_countdown",  # periodic updates until the weights count as stable again
    "runs_offset",
    "weights_offset",
    "last_stable_weights_offset",
    "regressor_offset",
    "delay_line_offset",
    "rule_state_offset",
)
_REAL_FIELDS = (
    "peak_power",  # of the desired signal
    "peak_decay",
    "max_energy",  # of the regressor
    "initial_weight_energy",  # squared norm of the user's initial weights
    "divergence_threshold",  # a squared error above this multiple of the error limit is divergence
    "max_muted_burst_ratio",  # up to this multiple of the error limit, a burst zeroes the output but not the weights
    "bias_input",
    "running_sum_max_energy",  # since the running sums of `lookahead` were recomputed; negative if they are invalid
)


class UpdateRule(NamedTuple):
    """An adaptive algorithm, defined by `inline` functions of the state."""

    name: str  # part of the disk cache key, so it must be unique to each variant
    fields: tuple[str, ...]  # names of the rule's real-valued header fields
    adapt_sample: Callable[..., None]  # (state, regressor, error, energy): updates the weights for one sample
    reset_state: Callable[..., None]  # (state): called after the weights are zeroed
    run_periodic_update: Callable[..., None]  # (state, regressor): called every state.update_interval samples
    process_block: Callable[..., int]  # (state, d, output, error, count): returns the number of samples processed


@functools.cache
def make_header_dtype(fields: tuple[str, ...], dtype: DType) -> DType:
    """Return the dtype of a filter's header record. Its `zero` field gives kernels the regions' element type."""
    real_dtype = np.finfo(dtype).dtype
    members = [(name, np.dtype(np.int64)) for name in _INTEGER_FIELDS] + [
        (name, real_dtype) for name in _REAL_FIELDS + fields
    ]
    return np.dtype([*members, ("zero", dtype)], align=True)


@inline
def get_weights(state: StateRecord) -> Pointer:
    return get_region_pointer(state, state.weights_offset, state.zero)


@inline
def get_delay_line(state: StateRecord) -> Pointer:
    return get_region_pointer(state, state.delay_line_offset, state.zero)


@inline
def get_rule_state(state: StateRecord) -> Pointer:
    """Return a pointer to the region reserved for the update rule."""
    return get_region_pointer(state, state.rule_state_offset, state.zero)


@inline
def get_run(state: StateRecord, index: int) -> tuple[int, int, int]:
    """Return run `index` as (offset in the delay line, offset in the weights, length)."""
    run = get_region_pointer(state, state.runs_offset, state.run_count) + 3 * index
    return run[0], run[1], run[2]


@inline
def abs_squared(number: Any) -> Any:
    return (number * number.conjugate()).real


@inline
def get_error_limit(state: StateRecord) -> Any:
    """Return the bound on a stable filter's squared error, to within a factor of BURST_POWER_RATIO."""
    return max(state.peak_power, state.initial_weight_energy * state.max_energy)


@vectorized
def fill_elements(target: Pointer, value: Any, count: int) -> None:
    for k in range(count):
        target[k] = value


@vectorized
def copy_elements(target: Pointer, source: Pointer, count: int) -> None:
    for k in range(count):
        target[k] = source[k]


@vectorized
def flush_denormals(values: Pointer, count: int) -> None:
    """Set denormal values to zero. Values that decay during silence become denormal, which slows arithmetic."""
    for k in range(count):
        if abs(values[k].real) + abs(values[k].imag) < np.finfo(values[k].real).tiny:
            values[k] = 0


@vectorized
def compute_output_and_energy(weights: Pointer, regressor: Pointer, count: int, zero: Any) -> tuple[Any, Any]:
    output = zero
    energy = zero.real
    for k in range(count):
        output += weights[k] * regressor[k]
        energy += abs_squared(regressor[k])
    return output, energy


@inline
def noop(*_: Any) -> None:
    pass


@inline
def skip_block_processing(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
    return 0


@inline
def append_input(state: StateRecord, x: Pointer, requested_count: int) -> int:
    """Append up to `requested_count` samples to the delay line, and return the number appended."""
    delay_line = get_delay_line(state)
    width = state.width
    plane_count = state.plane_count
    if state.position == state.capacity:
        for plane in range(plane_count):
            start = delay_line + plane * state.plane_size
            copy_elements(start, start + state.capacity * width, state.max_delay * width)
        state.position = 0
    count: int = min(requested_count, state.capacity - state.position)
    end = delay_line + (state.position + state.max_delay) * width
    if plane_count == 1:
        copy_elements(end, x, count * width)
    else:
        for plane in range(plane_count):
            for n in range(count):
                end[plane * state.plane_size + n] = x[n * plane_count + plane]
    state.running_sum_max_energy = -1
    return count


@inline
def gather_regressor(state: StateRecord, position: int) -> Pointer:
    """Return the regressor at `position` in the delay line, gathered into a buffer if it is not contiguous."""
    current_samples = get_delay_line(state) + position * state.width
    if state.is_contiguous:
        return current_samples + get_run(state, 0)[0]
    gathered = get_region_pointer(state, state.regressor_offset, state.zero)
    for index in range(state.run_count):
        input_offset, weight_offset, length = get_run(state, index)
        copy_elements(gathered + weight_offset, current_samples + input_offset, length)
    return gathered


@inline
def _compute_output_with_gaps(state: StateRecord, regressor: Pointer) -> tuple[Any, bool]:
    """Return the output with missing samples treated as zero, and whether any sample was missing."""
    weights = get_weights(state)
    output = state.zero
    has_gap = False
    for k in range(state.size):
        if math.isfinite(regressor[k].real) and math.isfinite(regressor[k].imag):
            output += weights[k] * regressor[k]
        else:
            has_gap = True
    return output, has_gap


def make_sample_functions(rule: UpdateRule) -> tuple[Callable[..., tuple[Any, bool]], Callable[..., None]]:
    """Return the `inline` functions `process_sample` and `advance_position` for `rule`."""
    adapt_sample = rule.adapt_sample
    reset_state = rule.reset_state
    run_periodic_update = rule.run_periodic_update

    @inline
    def process_sample(state: StateRecord, d: Any) -> tuple[Any, bool]:
        """Filter one sample and adapt. Return the output, and whether the filter is still stable."""
        weights = get_weights(state)
        regressor = gather_regressor(state, state.position)
        output, energy = compute_output_and_energy(weights, regressor, state.size, state.zero)
        if not math.isfinite(energy):
            return _compute_output_with_gaps(state, regressor)  # if no sample is missing, the energy overflowed
        state.max_energy = max(state.max_energy, energy)
        if not (math.isfinite(d.real) and math.isfinite(d.imag)):
            return output, True
        state.peak_power = max(state.peak_power, abs_squared(d))
        error = d - output
        squared_error = abs_squared(error)
        if not squared_error <= BURST_POWER_RATIO * get_error_limit(state):
            if state.safeguards_enabled:
                output = state.zero
                if not squared_error <= state.max_muted_burst_ratio * get_error_limit(state):
                    # The weights were fitted to noise at a much lower input level.
                    fill_elements(weights, state.zero, state.size)
                    reset_state(state)
                    error = d
            else:
                state.recovery_countdown = RECOVERY_UPDATE_COUNT
                if not math.isfinite(squared_error) or squared_error > state.divergence_threshold * get_error_limit(
                    state
                ):
                    return output, False
        adapt_sample(state, regressor, error, energy)
        return output, True

    @inline
    def advance_position(state: StateRecord, count: int) -> None:
        """Advance by `count` samples, and run the periodic update if it is due."""
        state.position += count
        state.sample_count += count
        state.samples_until_update -= count
        if state.samples_until_update == 0:
            state.samples_until_update = state.update_interval
            regressor = gather_regressor(state, state.position - 1)
            if regressor[0] != 0:  # digital silence does not predict later signal levels
                state.peak_power *= state.peak_decay
            state.recovery_countdown = max(state.recovery_countdown - 1, 0)
            if not (state.safeguards_enabled or state.recovery_countdown):
                copy_elements(
                    get_region_pointer(state, state.last_stable_weights_offset, state.zero),
                    get_weights(state),
                    state.size,
                )
            run_periodic_update(state, regressor)

    return process_sample, advance_position


@functools.cache
def compile_adapt_kernel(rule: UpdateRule, dtype: DType) -> Callable[[Array, Array, Array, Array, Array, Array], int]:
    """Compile `adapt_signal(memory, x, d, output, error, snapshots)`; all arrays are 1-D and contiguous.

    The kernel returns the number of samples processed, which is less than `len(d)` only if the filter diverged.
    """
    header_dtype = make_header_dtype(rule.fields, dtype)
    process_block = rule.process_block
    process_sample, advance_position = make_sample_functions(rule)

    def adapt_signal(memory: Array, x: Array, d: Array, output: Array, error: Array, snapshots: Array) -> int:
        state = view_record(memory, header_dtype)
        desired = get_pointer(d)
        outputs = get_pointer(output)
        errors = get_pointer(error)
        processed_count = appended_count = snapshot_count = retry_countdown = 0
        while processed_count < len(d):
            if processed_count == appended_count:
                appended_count += append_input(
                    state, get_pointer(x) + processed_count * state.plane_count * state.width, len(d) - processed_count
                )
            count = min(appended_count - processed_count, state.samples_until_update)
            if state.record_every:
                count = min(count, state.record_every - state.sample_count % state.record_every)
            step_count = (
                0
                if retry_countdown
                else process_block(
                    state, desired + processed_count, outputs + processed_count, errors + processed_count, count
                )
            )
            if step_count == 0:
                # A gap, burst or partial block. A failed block is expensive, so delay the next attempt.
                retry_countdown = (retry_countdown or min(count, _BLOCK_RETRY_SAMPLES)) - 1
                y, is_stable = process_sample(state, desired[processed_count])
                if not is_stable:
                    break
                outputs[processed_count], errors[processed_count] = y, desired[processed_count] - y
                state.running_sum_max_energy = -1
                step_count = 1
            advance_position(state, step_count)
            processed_count += step_count
            if state.record_every and state.sample_count % state.record_every == 0:
                snapshot = get_pointer(snapshots) + snapshot_count * state.size
                copy_elements(snapshot, get_weights(state), state.size)
                if state.bias_input:
                    snapshot[state.size - 1] *= state.bias_input
                snapshot_count += 1
        return processed_count

    array_type = from_dtype(dtype)[::1]
    return compile_entry_point(
        adapt_signal,
        f"{rule.name} {dtype}",
        (types.uint8[::1], array_type, array_type, array_type, array_type, array_type),
    )


@functools.cache
def compile_update_kernel(rule: UpdateRule, dtype: DType) -> Callable[[Array, complex, complex], Any]:
    """Compile `update_sample(memory, x, d)` for one input and one output. It returns the output and the error.

    On divergence the output is NaN, and the position does not advance.
    """
    header_dtype = make_header_dtype(rule.fields, dtype)
    scalar_type = dtype.type
    process_sample, advance_position = make_sample_functions(rule)
    # A rule with no adapt_sample handles every sample in process_block.
    process_block = rule.process_block if rule.adapt_sample is noop else skip_block_processing

    def update_sample(memory: Array, x: complex, d: complex) -> Any:
        state = view_record(memory, header_dtype)
        input_buffer = get_region_pointer(state, state.regressor_offset, state.zero)
        input_buffer[0] = x
        append_input(state, input_buffer, 1)
        signals = allocate_stack(input_buffer, 3)  # d, output, error
        signals[0] = d
        output, is_stable = (
            (signals[1], True)
            if process_block(state, signals, signals + 1, signals + 2, 1)
            else process_sample(state, d)
        )
        if not is_stable:
            return scalar_type(math.nan), d
        advance_position(state, 1)
        return output, d - output

    return compile_entry_point(
        update_sample, f"{rule.name} {dtype}", (types.uint8[::1], from_dtype(dtype), from_dtype(dtype))
    )

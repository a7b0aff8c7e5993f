"""An `UpdateRule` for partitioned-block frequency-domain adaptive filters, with no input-output delay.

This is a variant of the overlap-save multidelay filter (Soo and Pang, 1990, "Multidelay block frequency domain adaptive
filter"). The time-domain weights are the authoritative copy, so each sample can be filtered on arrival. Each run of
weights is split into partitions. The spectra of the partitions (WEIGHTS, W) and of their inputs (INPUTS, X) are cached
to filter many samples at once. The weights adapt once per block of `update_interval` samples. The delay line must
extend two blocks beyond the longest delay of the weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import inline, subroutine
from widrow.kernels.partitions import add_output
from widrow.kernels.simd.array_ops import copy_reals, dot, fill_zeros
from widrow.kernels.simd.pointers import Pointer, get_region_pointer
from widrow.kernels.simd.split_complex import LANES, load_real, reverse_lanes, store_lanes
from widrow.kernels.stream import (
    BURST_POWER_RATIO,
    StateRecord,
    UpdateRule,
    abs_squared,
    compute_output_and_energy,
    copy_elements,
    fill_elements,
    get_delay_line,
    get_error_limit,
    get_rule_state,
    get_run,
    get_weights,
)

# Offsets in the rule state, in units of `bin_count` real numbers, which is one block in the filter's dtype.
TWIDDLES = 0
ERRORS = 2
VALID_FLAGS = 3
ERROR_SPECTRUM = 4
SCRATCH = 6
TOTAL_POWER = 8
SMOOTHED_POWER = 9
SHARED_POWER = 10
PARTITIONS = 11
# Offsets within a partition, and its size, in the same units.
WEIGHTS = 0
VARIANCES = 2
INPUTS = 3
PARTITION_SIZE = 5
# Indices in VALID_FLAGS. Each flag is set while the corresponding cached spectra are up to date.
_WEIGHTS_VALID, _NEWEST_INPUTS_VALID, _OLDER_INPUTS_VALID = range(3)
_MIN_BLOCK_SAMPLES = 16  # fewer samples are filtered in the time domain


@inline
def get_bin_count(state: StateRecord) -> int:
    return int(state.bin_count)


@inline
def get_region(state: StateRecord, offset: int) -> Pointer:
    return get_region_pointer(state, state.rule_state_offset, state.bin_count) + offset * get_bin_count(state)


@inline
def get_partition_region(state: StateRecord, partition: int, offset: int) -> Pointer:
    """Return a partition's WEIGHTS, VARIANCES or INPUTS. Partitions are numbered consecutively across runs."""
    return get_region(state, PARTITIONS + partition * PARTITION_SIZE + offset)


@inline
def _get_real_sample(source: Pointer, k: int, bin_count: int) -> Any:
    return source[k]


@inline
def _get_complex_sample(source: Pointer, k: int, bin_count: int) -> Any:
    return complex(source[k], source[bin_count + k])


@subroutine
def _pack_real(target: Pointer, source: Pointer, step: int, count: int, bin_count: int) -> None:
    """Copy samples into the input layout of `forward_fft`, reading `source` forwards or backwards by `step`."""
    if step > 0:
        copy_reals(target, source, count)
        return
    vectorized_count = count & -LANES
    for k in range(0, vectorized_count, LANES):
        store_lanes(target + k, 0, reverse_lanes(load_real(source + (1 - LANES - k))))
    for k in range(vectorized_count, count):
        target[k] = source[-k]


@subroutine
def _pack_complex(target: Pointer, source: Pointer, step: int, count: int, bin_count: int) -> None:
    for k in range(count):
        target[k], target[bin_count + k] = source[k * step].real, source[k * step].imag


@subroutine
def _add_real_taps(newest_weight: Pointer, retention: Any, taps: Pointer, count: int, bin_count: int) -> None:
    """Multiply the weights by `retention` and add `taps`. The weights run backwards from `newest_weight`."""
    vectorized_count = count & -LANES
    for k in range(0, vectorized_count, LANES):
        weights = newest_weight + (1 - LANES - k)
        store_lanes(weights, 0, load_real(weights) * retention + reverse_lanes(load_real(taps + k)))
    for k in range(vectorized_count, count):
        newest_weight[-k] = newest_weight[-k] * retention + taps[k]


@subroutine
def _add_complex_taps(newest_weight: Pointer, retention: Any, taps: Pointer, count: int, bin_count: int) -> None:
    for k in range(count):
        newest_weight[-k] = newest_weight[-k] * retention + _get_complex_sample(taps, k, bin_count)


@subroutine
def _zero_gaps(samples: Pointer, bin_count: int) -> None:
    if not math.isfinite(dot(samples, samples, 2 * bin_count)):
        for k in range(2 * bin_count):
            if not math.isfinite(samples[k]):
                samples[k] = 0


@functools.cache
def _make_block_functions(is_complex: bool) -> tuple[Callable[..., Any], ...]:
    get_sample, add_taps = (
        (_get_complex_sample, _add_complex_taps) if is_complex else (_get_real_sample, _add_real_taps)
    )
    pack_samples = _pack_complex if is_complex else _pack_real

    @subroutine
    def refresh_spectra(state: StateRecord, processed_count: int, available_count: int) -> None:
        """Recompute the stale spectra, given how many samples of the current block are processed and available."""
        block_size = state.update_interval
        bin_count = get_bin_count(state)
        twiddles = get_region(state, TWIDDLES)
        partition = 0
        valid_flags = get_region(state, VALID_FLAGS)
        for run in range(state.run_count):
            input_offset, weight_offset, length = get_run(state, run)
            for first_tap in range(0, length, block_size):
                if not valid_flags[_OLDER_INPUTS_VALID if first_tap else _NEWEST_INPUTS_VALID]:
                    inputs = get_partition_region(state, partition, INPUTS)
                    samples = get_delay_line(state) + (
                        state.position - processed_count + input_offset + length - 1 - first_tap - block_size
                    )
                    fill_zeros(inputs, 2 * bin_count)
                    pack_samples(
                        inputs, samples, 1, block_size + (block_size if first_tap else available_count), bin_count
                    )
                    _zero_gaps(inputs, bin_count)
                    forward_fft(inputs, bin_count, twiddles)
                if not valid_flags[_WEIGHTS_VALID]:
                    weights = get_partition_region(state, partition, WEIGHTS)
                    newest_index = weight_offset + length - 1 - first_tap
                    fill_zeros(weights, 2 * bin_count)
                    pack_samples(
                        weights, get_weights(state) + newest_index, -1, min(block_size, length - first_tap), bin_count
                    )
                    forward_fft(weights, bin_count, twiddles)
                partition += 1
        valid_flags[_WEIGHTS_VALID] = valid_flags[_OLDER_INPUTS_VALID] = 1
        valid_flags[_NEWEST_INPUTS_VALID] = 1 if available_count == block_size else 0

    @subroutine
    def apply_weight_update(state: StateRecord, retention: Any) -> None:
        """Multiply the weights by `retention`, add each partition's taps, and shift the input spectra by a block."""
        block_size = state.update_interval
        bin_count = get_bin_count(state)
        partition = 0
        for run in range(state.run_count):
            _, weight_offset, length = get_run(state, run)
            for first_tap in range(0, length, block_size):
                taps = get_partition_region(state, partition, WEIGHTS)
                newest_weight = get_weights(state) + (weight_offset + length - 1 - first_tap)
                inverse_fft(taps, bin_count, get_region(state, TWIDDLES))
                add_taps(newest_weight, retention, taps, min(block_size, length - first_tap), bin_count)
                partition += 1
            for target_partition in range(partition - 1, partition - (length + block_size - 1) // block_size, -1):
                copy_reals(
                    get_partition_region(state, target_partition, INPUTS),
                    get_partition_region(state, target_partition - 1, INPUTS),
                    2 * bin_count,
                )
        get_region(state, VALID_FLAGS)[_WEIGHTS_VALID] = get_region(state, VALID_FLAGS)[_NEWEST_INPUTS_VALID] = 0

    @subroutine
    def process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
        if count < _MIN_BLOCK_SAMPLES or not math.isfinite(abs_squared(d[0])):
            return 0
        energy = 0.0
        block_offset = state.update_interval - state.samples_until_update
        bin_count = get_bin_count(state)
        for run in range(state.run_count):
            input_offset, _, length = get_run(state, run)
            samples = get_delay_line(state) + (state.position + input_offset)
            sample_count = length + count - 1
            energy += compute_output_and_energy(samples, samples, sample_count, state.zero)[1] * length / sample_count
        if not math.isfinite(energy):
            return 0
        state.max_energy = max(state.max_energy, energy)
        refresh_spectra(state, block_offset, block_offset + count)
        outputs = compute_output_spectrum(state)
        errors = _get_errors(state) + block_offset
        inverse_fft(outputs, bin_count, get_region(state, TWIDDLES))
        outputs += state.update_interval + block_offset
        peak_power = state.peak_power
        burst_limit = type(state.peak_power)(BURST_POWER_RATIO * get_error_limit(state))
        exceedance_count = 0
        for k in range(count):
            output[k] = y = get_sample(outputs, k, bin_count)
            error[k] = e = d[k] - y
            # Branch-free, so that the loop vectorises.
            exceedance_count += (abs_squared(d[k]) > peak_power) | (not abs_squared(e) <= burst_limit)
        if exceedance_count:
            for k in range(count):
                if not abs_squared(error[k]) <= BURST_POWER_RATIO * get_error_limit(state):  # a gap or a possible burst
                    count = k
                    break
                state.peak_power = max(state.peak_power, abs_squared(d[k]))
        copy_elements(errors, error, count)
        return count

    return pack_samples, refresh_spectra, apply_weight_update, process_block


@subroutine
def compute_output_spectrum(state: StateRecord) -> Pointer:
    """Return the output spectrum Y, the sum of W * X over all partitions."""
    output = get_region(state, SCRATCH)
    bin_count = get_bin_count(state)
    fill_zeros(output, 2 * bin_count)
    for partition in range(int(state.partition_count)):
        add_output(
            output,
            get_partition_region(state, partition, WEIGHTS),
            get_partition_region(state, partition, INPUTS),
            bin_count,
        )
    return output


@inline
def _get_errors(state: StateRecord) -> Pointer:
    return get_rule_state(state) + ERRORS * state.update_interval


@inline
def _record_error(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
    _get_errors(state)[state.update_interval - state.samples_until_update] = error


def make_block_rule(
    name: str,
    fields: tuple[str, ...],
    prepare_block: Callable[..., None],
    update_spectra: Callable[..., Any],
    reset_algorithm: Callable[..., None],
    is_complex: bool,
) -> UpdateRule:
    """Build the `UpdateRule` of the algorithm that these `inline` functions define.

    `prepare_block(state, regressor)` is called before each block's update. `update_spectra(state, energy)` reads the
    spectrum of the block's errors at ERROR_SPECTRUM; `energy` is their energy. It writes new weights or a weight
    increment to WEIGHTS, and returns the fraction of the old weights to retain. `reset_algorithm(state)` is called
    after a burst.
    """
    pack_samples, refresh_spectra, apply_weight_update, process_block = _make_block_functions(is_complex)

    @inline
    def reset_state(state: StateRecord) -> None:
        fill_elements(_get_errors(state), state.zero, state.update_interval)
        get_region(state, VALID_FLAGS)[_WEIGHTS_VALID] = 0
        reset_algorithm(state)

    @subroutine
    def run_periodic_update(state: StateRecord, regressor: Pointer) -> None:
        block_size = state.update_interval
        bin_count = get_bin_count(state)
        error = get_region(state, ERROR_SPECTRUM)
        bias_input = state.bias_input
        prepare_block(state, regressor)
        if state.bias_input != bias_input:
            fill_zeros(get_region(state, VALID_FLAGS), 3)
        refresh_spectra(state, block_size, block_size)
        fill_zeros(error, 2 * bin_count)
        pack_samples(error + block_size, _get_errors(state), 1, block_size, bin_count)
        fill_elements(_get_errors(state), state.zero, block_size)
        energy = dot(error, error, 2 * bin_count)
        forward_fft(error, bin_count, get_region(state, TWIDDLES))
        apply_weight_update(state, update_spectra(state, energy))

    return UpdateRule(
        name, ("bin_count", "partition_count", *fields), _record_error, reset_state, run_periodic_update, process_block
    )

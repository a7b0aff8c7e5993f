"""The memory layout of one microphone's echo canceller: a few records, and the float32 regions that they point to.

Every `..._offset` field is in bytes from the start of the header record, which kernels call `state`. The microphone and
the references (the far end) are stored in circular delay lines, scaled and pre-emphasised. Checkpoints depend on the
order of the fields.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils

from widrow.kernels.jit import inline, intrinsic
from widrow.kernels.simd.array_ops import copy_reals
from widrow.kernels.simd.pointers import Pointer, get_region_pointer
from widrow.kernels.stream import StateRecord
from widrow.validation import DType

POWER_FLOOR = 1e-18  # in scaled units; far below any significant power
TREND_COUNT = 4  # orthonormal polynomials over a block, which span sound below about 100 Hz
HOLD_BLOCKS = 16  # the longest hold of the main filter after a jump; a power of two
SEARCH_BIN_COUNT = 4096  # the delay search uses twice this many samples of each decimated signal


def _make_record_dtype(integers: tuple[str, ...], reals: tuple[str, ...], regions: tuple[str, ...]) -> DType:
    integer_fields = [*integers, *(f"{name}_offset" for name in regions)]
    return np.dtype([(name, np.int64) for name in integer_fields] + [(name, np.float64) for name in reals])


HEADER_DTYPE = _make_record_dtype(
    integers=(
        "size_bytes",  # including the regions
        "block_length",  # samples in a block, and bins in its spectrum
        "tap_count",
        "partition_count",
        "reference_count",
        "capacity",  # samples in each delay line; a power of two
        "block_index",
        "newest_partition",  # index of the current block's spectrum in each reference's circular buffer of spectra
        "min_delay",
        "max_delay",
        "frozen",
        # Only the live canceller uses the remaining integers.
        "buffered_count",  # samples of the next block received so far
        "decimation_factor",  # of the delay search
        "pre_peak_taps",  # taps before the peak of the impulse response
        "blocks_until_search",
        "max_replay_blocks",  # limit on the past blocks that one call adapts on again
        "adapted_block_count",  # blocks with positive ERLE since the last reset or change of delay
        "echo_detected",  # whether a stable correlation peak has ever been found
        "noncausal_lag",  # samples by which a reference appears to lag its echo
        "last_jump_sample",  # sample index of the last change of delay after the echo was detected
        "recovers_from_jumps",  # whether `recovery` runs
        "fitting_block_count",  # blocks in which the echo estimate fitted, since the last hold
        "held_block_count",  # blocks for which the main filter has been held; 0 while it adapts
    ),
    reals=(
        "relative_block_duration",  # block duration / 16 ms; all rates are specified per 16 ms
        "preemphasis",
        "microphone_power",  # recent peak, with clicks limited
        "clock_drift",  # samples per block
        "deemphasis_state",  # the last sample of the de-emphasised echo estimate
        "microphone_energy",  # smoothed energy of a block before cancellation
        "residual_energy",  # the same after cancellation; microphone_energy / residual_energy is the ERLE
        *("fit_microphone", "fit_echo", "fit_product"),  # recent inner products of the microphone and the estimate
    ),
    regions=(
        *("signals", "filters", "twiddles", "frequencies", "trend_basis", "trend_powers", "microphone_block"),
        *("scratch", "io_buffer", "mixing_sums", "search_scratch", "search_twiddles"),
        *("hold_samples", "hold_scratch", "hold_twiddles"),
    ),
)
SIGNAL_DTYPE = _make_record_dtype(
    integers=(
        "active_block_count",  # blocks in which the signal was not constant
        "delay",  # of the first tap, in samples
        "onset_lag",  # result of the last delay search, in samples
        "stable_lag_blocks",  # 16 ms blocks for which onset_lag has been stable
        "is_located",  # whether this reference's echo has been detected
    ),
    reals=(
        "mean",
        "previous_sample",  # state of the pre-emphasis filter
        "scale",
        "peak_rms",
        "path_gain",  # estimated power gain of the echo path
        "input_power_norm",  # the weight of that estimate; see `estimate_path_gain`
        "prior_path_gain",  # the path gain on which the prior variances are based
    ),
    regions=("delay_line", "spectra", "power_spectrum", "raw_block", "decimated", "cross_spectrum"),
)
FILTER_DTYPE = _make_record_dtype(
    integers=("partition_count", "update_count"),
    reals=(
        "fractional_delay",  # of the filter's output, in samples
        "error_energy",  # in the current block
        "log_error_energy",  # smoothed
        # From `KalmanTuning`.
        *("prior_variance_scale", "process_noise_fraction", "process_noise_floor", "weight_power_fraction"),
        *("noise_smoothing", "noise_overestimate", "information_weight", "gain_step", "delay_step"),
    ),
    regions=(
        *("weights", "variances", "prior_envelope", "shared_power", "measurement_noise"),
        *("echo_spectrum", "delay_phasor", "echo", "error", "precision"),
    ),
)
_SIGNAL_SIZE_BYTES = SIGNAL_DTYPE.itemsize
_FILTER_SIZE_BYTES = FILTER_DTYPE.itemsize
MAIN, SHADOW = range(2)  # filter indices


@intrinsic
def get_record(typing: Any, header: Any, offset: Any, dtype: Any) -> Any:
    """Return the record of the structured `dtype` at `offset` bytes from the start of the record `header`."""

    def emit_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pointer_add(builder, args[0], args[1], context.get_value_type(dtype.dtype))

    return dtype.dtype(header, types.intp, dtype), emit_code


@inline
def get_floats(state: StateRecord, offset: int) -> Pointer:
    """Return a float32 pointer to the region at `offset` bytes."""
    return get_region_pointer(state, offset, np.float32(0))


@inline
def get_signal(state: StateRecord, index: int) -> StateRecord:
    """Return the microphone's record for `index` 0, and a reference's from 1."""
    return get_record(state, state.signals_offset + index * _SIGNAL_SIZE_BYTES, SIGNAL_DTYPE)


@inline
def get_filter(state: StateRecord, index: int) -> StateRecord:
    """Return the record of the `MAIN` or the `SHADOW` filter."""
    return get_record(state, state.filters_offset + index * _FILTER_SIZE_BYTES, FILTER_DTYPE)


@inline
def get_input_spectrum(state: StateRecord, reference: StateRecord, partition: int) -> Pointer:
    """Return the spectrum of `reference` that multiplies `partition` in the current block."""
    index = state.newest_partition - partition
    wrapped_index = index + state.partition_count if index < 0 else index
    return get_floats(state, reference.spectra_offset) + wrapped_index * 2 * state.block_length


@inline
def get_partition(
    state: StateRecord, kalman: StateRecord, reference_index: int, partition: int
) -> tuple[Pointer, Pointer]:
    """Return the weights of one partition of the filter `kalman`, and their variances."""
    start = (reference_index * state.partition_count + partition) * state.block_length
    return get_floats(state, kalman.weights_offset) + 2 * start, get_floats(state, kalman.variances_offset) + start


@inline
def read_circular(target: Pointer, buffer: Pointer, capacity: int, start: int, count: int) -> None:
    """Copy `count` samples from a circular `buffer` whose `capacity` is a power of two."""
    start &= capacity - 1
    head_count = min(count, capacity - start)
    copy_reals(target, buffer + start, head_count)
    copy_reals(target + head_count, buffer, count - head_count)

"""The streaming echo canceller."""

import functools
import math
from collections.abc import Callable
from copy import replace
from typing import Any

import numpy as np
from numba import from_dtype, types

from widrow.kernels.jit import compile_entry_point, inline, subroutine
from widrow.kernels.simd.pointers import Pointer, allocate_aligned, get_pointer, get_region_pointer, view_record
from widrow.kernels.stream import StateRecord, copy_elements
from widrow.tasks.cancellation.channel_state import ChannelState, pad_or_trim_start
from widrow.tasks.cancellation.echo import warm_start
from widrow.tasks.cancellation.echo.blocks import preprocess_block, subtract_echo
from widrow.tasks.cancellation.echo.config import MAX_DELAY_SECONDS, EchoConfig, EchoState, get_block_length, set_fields
from widrow.tasks.cancellation.echo.recovery import recover_from_jump
from widrow.tasks.cancellation.echo.search import search_delays
from widrow.tasks.cancellation.echo.state import HEADER_DTYPE, SEARCH_BIN_COUNT, get_record, get_signal
from widrow.tasks.cancellation.echo.tracking import accumulate_reference_power, adapt_block
from widrow.tasks.cancellation.engine import MAX_SAMPLES_PER_CALL, EngineOptions, Path
from widrow.validation import Array, DType, get_working_dtype

_DEFAULT_PATH_SECONDS = 0.32

# Replay adapts again on past blocks (data reuse). Blocks here are of 16 ms.
_MAX_REPLAY_BLOCKS = 48  # after a change of delay
_MAX_REPLAY_TAPS = 500_000  # blocks times weights; limits the duration of one call
_STARTUP_BLOCKS = 50  # initial convergence, during which replay is periodic
_STARTUP_REPLAY_INTERVAL_BLOCKS = 6
_STARTUP_REPLAY_BLOCKS = 16
_MIN_ADAPTING_ERLE = 1.005  # power ratio above which a block counts towards _STARTUP_BLOCKS

# Residual energy as a fraction of the microphone's, which is 1 / ERLE.
_REPORT_PATH_BELOW_RESIDUAL = 0.8
_REPORT_NONCAUSAL_ABOVE_RESIDUAL = 0.6

# A reference is tonal if the strongest bins of its spectrum have nearly all of its power.
_TONAL_BIN_COUNT = 40  # of SEARCH_BIN_COUNT
_MIN_TONAL_POWER_FRACTION = 0.99


def get_latency(fs: float) -> int:
    """Return the delay of the output in samples: one block, of at most 16 ms."""
    return get_block_length(fs)


@subroutine
def _schedule_replay(state: StateRecord, delay_changed: bool) -> int:
    """Return the number of past blocks to adapt on again, or -1 for no replay.

    Many are replayed after a change of delay, and a few during initial convergence. The filters' diagonal covariance
    ignores correlation between weights, so one pass does not extract all the information in speech.
    """
    if delay_changed:
        state.adapted_block_count = 0
        return int(state.max_replay_blocks)
    if state.microphone_energy > _MIN_ADAPTING_ERLE * state.residual_energy:
        state.adapted_block_count += 1
        duration = state.relative_block_duration
        is_starting = state.adapted_block_count * duration <= _STARTUP_BLOCKS
        if is_starting and state.adapted_block_count % round(_STARTUP_REPLAY_INTERVAL_BLOCKS / duration) == 0:
            return int(min(state.max_replay_blocks, round(_STARTUP_REPLAY_BLOCKS / duration)))
    return -1


@inline
def _copy_strided(target: Pointer, samples: Array, start: int, step: int, count: int) -> None:
    if step == 1 and samples.strides[0] == samples.itemsize:
        copy_elements(target, get_pointer(samples) + start, count)
    else:
        for k in range(count):
            target[k] = samples[start + k * step]


@subroutine
def _process_block(state: StateRecord, samples: Pointer) -> None:
    """Cancel the echo in a complete block of microphone `samples`, in place."""
    current_block = state.block_index + 1
    adapt_block(state, current_block, preprocess_block(state, current_block))
    subtract_echo(state, samples)
    if state.frozen:
        return
    accumulate_reference_power(state)
    if state.recovers_from_jumps and recover_from_jump(state):
        adapt_block(state, current_block, True)
    elif not state.held_block_count:
        delay_changed = state.min_delay < state.max_delay and search_delays(state)
        first_block = max(current_block - _schedule_replay(state, delay_changed), 1)
        for block_index in range(first_block, current_block + 1):
            adapt_block(state, block_index, block_index == first_block)


@functools.cache
def _compile_process_kernel(dtype: DType) -> Callable[[Array, Array, Array, Array], None]:
    """Compile `process_chunk(memory, primary, reference, cleaned)`, for signals flattened in row-major order."""

    def process_chunk(memory: Array, primary: Array, reference: Array, cleaned: Array) -> None:
        first_state = view_record(memory, HEADER_DTYPE)
        channel_count = len(memory) // first_state.size_bytes
        reference_count = first_state.reference_count
        for channel in range(channel_count):
            state = get_record(first_state, channel * first_state.size_bytes, HEADER_DTYPE)
            processed_count = 0
            sample_count = len(primary) // channel_count
            while processed_count < sample_count:
                buffered_count = state.buffered_count
                count = min(sample_count - processed_count, state.block_length - state.buffered_count)
                io_buffer = get_region_pointer(state, state.io_buffer_offset, 0.0)
                start = processed_count * channel_count + channel
                # Each input sample replaces an output sample of the previous block.
                for k in range(count):
                    get_pointer(cleaned)[start + k * channel_count] = io_buffer[buffered_count + k]
                _copy_strided(io_buffer + buffered_count, primary, start, channel_count, count)
                raw = get_region_pointer(state, get_signal(state, 0).raw_block_offset, 0.0) + buffered_count
                copy_elements(raw, io_buffer + buffered_count, count)
                for index in range(reference_count):
                    raw = get_region_pointer(state, get_signal(state, 1 + index).raw_block_offset, 0.0) + buffered_count
                    _copy_strided(raw, reference, processed_count * reference_count + index, reference_count, count)
                processed_count += count
                state.buffered_count = (buffered_count + count) & (state.block_length - 1)
                if not state.buffered_count:
                    _process_block(state, io_buffer)

    sample_type = from_dtype(dtype)
    signature = types.uint8[::1], sample_type[:], sample_type[:], sample_type[::1]
    return compile_entry_point(process_chunk, str(dtype), signature)


class LiveEchoCanceller:
    """A `LiveEstimator` for acoustic paths. Each microphone has a separate canceller, delays and clock drift."""

    def __init__(self, channel_count: int, reference_count: int, options: EngineOptions) -> None:
        config = EchoConfig.from_options(options, _DEFAULT_PATH_SECONDS)
        if options.delay is None:
            min_delay, max_delay = 0, int(MAX_DELAY_SECONDS * config.fs)
        else:
            min_delay = max_delay = options.delay
        weight_count = config.partition_count * config.block_length * reference_count * channel_count
        replay_count = min(round(_MAX_REPLAY_BLOCKS / config.relative_block_duration), _MAX_REPLAY_TAPS // weight_count)
        history_length = max_delay + config.tap_count + (replay_count + 3) * config.block_length
        template = EchoState.from_config(config, reference_count, history_length, live=True)
        set_fields(template.header, min_delay=min_delay, max_delay=max_delay, max_replay_blocks=replay_count)
        template.header["recovers_from_jumps"] = options.delay is None and options.memory is None
        template.signals["delay"] = min_delay
        self._options = options
        self._memory = allocate_aligned(channel_count * len(template.memory))
        channel_memories = self._memory.reshape(channel_count, -1)
        channel_memories[:] = template.memory
        self._states = [EchoState(memory, template.region_sizes) for memory in channel_memories]

    @property
    def frozen(self) -> bool:
        return bool(self._states[0].header["frozen"])

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        for state in self._states:
            state.header["frozen"] = frozen

    def process(self, primary: Array, reference: Array) -> Array:
        dtype = get_working_dtype(primary.dtype, reference.dtype)
        cleaned = np.empty(primary.shape, dtype)
        kernel = self.get_flat_kernel(dtype)
        for start in range(0, len(primary), MAX_SAMPLES_PER_CALL):
            rows = slice(start, start + MAX_SAMPLES_PER_CALL)
            kernel(*(signal[rows].astype(dtype, copy=False).reshape(-1) for signal in (primary, reference, cleaned)))
        return cleaned.astype(primary.dtype, copy=False)

    def get_flat_kernel(self, dtype: DType) -> Callable[[Array, Array, Array], None]:
        """Return an unchecked `kernel(primary, reference, cleaned)` for 1-D arrays of `dtype`, float32 or float64."""
        return functools.partial(_compile_process_kernel(dtype), self._memory)

    def get_paths(self) -> list[Path]:
        return [self._build_path(state) for state in self._states]

    def _build_path(self, state: EchoState) -> Path:
        header, delays = state.header, state.delays
        residual_energy, microphone_energy = header["residual_energy"], header["microphone_energy"]
        path = Path.make_empty(len(delays))
        if header["echo_detected"] or residual_energy < _REPORT_PATH_BELOW_RESIDUAL * microphone_energy:
            path = Path(
                state.compute_impulse_response(delays.min(), delays.max() + header["tap_count"])[np.newaxis],
                np.array([header["block_index"] * header["block_length"]]),
                int(delays.min()),
                self._options.memory or math.nan,
                (int(header["last_jump_sample"]),) if header["last_jump_sample"] else (),
                state.estimate_echo_energies(),
            )
        lag_ms = header["noncausal_lag"] * 1000 / self._options.fs
        if (
            lag_ms
            and residual_energy > _REPORT_NONCAUSAL_ABOVE_RESIDUAL * microphone_energy
            and not self._has_tonal_references(state)
        ):
            note = (
                f"The reference comes about {lag_ms:.0f} ms after its echo, too late to cancel it live: "
                "delay the primary by more than that, or cancel offline."
            )
            return replace(path, notes=(note,))
        return path

    def _has_tonal_references(self, state: EchoState) -> bool:
        """Return whether the recent references are tones, which correlate at any lag and so cannot be noncausal."""
        factor = int(state.header["decimation_factor"])
        end = int((state.header["block_index"] + 1) * state.header["block_length"]) // factor
        regions = [state.get_region(record, "decimated", 2 * SEARCH_BIN_COUNT) for record in state.signals[1:]]
        windowed = np.roll(regions, -end, axis=1) * np.hanning(2 * SEARCH_BIN_COUNT)
        powers = np.sort(np.abs(np.fft.rfft(windowed)) ** 2)
        return bool(np.all(powers[:, -_TONAL_BIN_COUNT:].sum(axis=1) > _MIN_TONAL_POWER_FRACTION * powers.sum(axis=1)))

    def compute_tap_energies(self) -> list[Array]:
        """Return, for each channel, the interference that each tap of its `ChannelState` causes if inputs are white."""
        return [
            np.sum((warm_start.compute_impulse_response(state) * state.signals["peak_rms"][1:]) ** 2, axis=1)
            for state in self._states
        ]

    def get_channel_states(self) -> list[ChannelState]:
        return [warm_start.get_channel_state(state) for state in self._states]

    def warm_start(self, states: list[ChannelState]) -> None:
        was_frozen = self.frozen
        self.frozen = True
        for echo_state, state in zip(self._states, states, strict=True):
            warm_start.set_signal_statistics(echo_state, state)
            # Running frozen over the recent reference fills the delay lines and their spectra.
            block_length = int(echo_state.header["block_length"])
            block_count = -(-min(len(state.recent_reference), echo_state.header["capacity"]) // block_length)
            centered = pad_or_trim_start(state.recent_reference - state.reference_offsets, block_count * block_length)
            echo_state.header["block_index"] = max(state.sample_count // block_length - block_count, 0)
            primary = np.full(len(centered), np.nan)
            reference = (centered + state.reference_offsets).ravel()
            _compile_process_kernel(primary.dtype)(echo_state.memory, primary, reference.astype(float), primary.copy())
            warm_start.set_path(echo_state, state)
        self.frozen = was_frozen

    def export_checkpoint(self) -> list[Any]:
        return [state.export_checkpoint() for state in self._states]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        for state, records in zip(self._states, checkpoint, strict=True):
            state.restore_checkpoint(records)

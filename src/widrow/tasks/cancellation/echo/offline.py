"""Offline echo estimation: the live filters run forwards and backwards, and their estimates are combined."""

import functools
import itertools
import math
from collections.abc import Callable
from copy import replace
from typing import NamedTuple

import numpy as np
from numba import types

from widrow.kernels.jit import compile_entry_point, kernel
from widrow.kernels.simd.array_ops import copy_reals
from widrow.kernels.simd.pointers import get_pointer, view_record
from widrow.tasks.cancellation.echo.alignment import WINDOW_SECONDS, DelaySegment, find_delay_segments
from widrow.tasks.cancellation.echo.config import MAX_DELAY_SECONDS, EchoConfig, EchoState, set_fields
from widrow.tasks.cancellation.echo.mixing import ErrorMixer, compute_stft, invert_stft
from widrow.tasks.cancellation.echo.state import HEADER_DTYPE, MAIN, POWER_FLOOR, SHADOW, get_filter, get_floats
from widrow.tasks.cancellation.echo.tracking import accumulate_reference_power, adapt_block
from widrow.tasks.cancellation.engine import MAX_AUDIO_RATE_HZ, MIN_AUDIO_RATE_HZ, Path
from widrow.tasks.cancellation.estimator import ChannelEstimate, Segment
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import to_single
from widrow.validation import Array

_DEFAULT_PATH_SECONDS = 0.48
_EDGE_TAP_COUNT = 8
_MIN_EDGE_ENERGY_FRACTION = 0.5  # of the strongest tap's energy
_EDGE_SHIFT_SECONDS = 0.03
_SNAPSHOT_COUNT = 16  # impulse responses recorded per segment
_DELAY_HEADROOM_FACTOR = 1.2  # zero padding of the delay lines, as a multiple of MAX_DELAY_SECONDS

_MAIN_SHADOW_MIXER = ErrorMixer(prior_weight=0.05, smoothing_seconds=1.2, broadband_weight=0.2)
_BACKWARD_FORWARD_MIXER = ErrorMixer(prior_weight=0.5, smoothing_seconds=0.06, broadband_weight=0.5)
_BYPASS_MIXER = ErrorMixer(prior_weight=0, smoothing_seconds=0.06, broadband_weight=3, min_weight=-0.6)

# Echo detection.
_CORRELATION_COMPRESSION_EXPONENT = 0.25  # keeps a click from dominating the sum over blocks
_DETECTION_THRESHOLD_STDS = 3.5
_MAX_BIN_RESIDUAL_FRACTION = 0.8  # of the microphone's energy in a bin
_MIN_BIN_REDUCTION_FRACTION = 1e-6  # of the microphone's total energy


@functools.cache
def _compile_pass_kernel() -> Callable[[Array, int, int, int, Array], None]:
    def run_pass(memory: Array, start_block: int, stop_block: int, direction: int, echoes: Array) -> None:
        """Adapt on a range of blocks, and write each filter's echo estimate to its row of `echoes`."""
        state = view_record(memory, HEADER_DTYPE)
        for block_index in range(start_block, stop_block, direction):
            adapt_block(state, block_index, block_index == start_block)
            accumulate_reference_power(state)
            for filter_index in range(2):
                echo = get_floats(state, get_filter(state, filter_index).echo_offset) + state.block_length
                offset = filter_index * echoes.shape[1] + block_index * state.block_length
                copy_reals(get_pointer(echoes) + offset, echo, state.block_length)

    signature = types.uint8[::1], types.intp, types.intp, types.intp, types.float32[:, ::1]
    return compile_entry_point(run_pass, "", signature)


@kernel
def _apply_deemphasis(samples: Array, preemphasis: float) -> None:
    """Invert the pre-emphasis in place. Importing SciPy's `lfilter` would take longer than a short recording does."""
    output = 0.0
    for k in range(len(samples)):
        # The bool factor flushes denormals without a branch.
        samples[k] = output = preemphasis * output * (abs(output) > POWER_FLOOR) + samples[k]


def _apply_preemphasis(samples: Array, preemphasis: float) -> Array:
    emphasized = samples.copy()
    emphasized[..., 1:] -= preemphasis * samples[..., :-1]
    return emphasized


class _SegmentEstimate(NamedTuple):
    """The echo and path in one segment of constant delay, extended to overlap its neighbours."""

    start: int
    echo: Array  # scaled and pre-emphasised, like the microphone's delay line
    delay: int  # of the first tap
    snapshots: dict[int, Array]  # impulse responses, by sample index
    energies: Array

    def suggest_lags(self, config: EchoConfig, *, is_located: bool) -> list[int | None]:
        """Return a lag for each reference if the fitted response shows that the window is misplaced, or no lags."""
        if not self.snapshots:
            return []
        energies = np.square(list(self.snapshots.values())).sum(axis=0)
        if not is_located and (peaks := energies.argmax(axis=0)).max() > config.block_length:
            return list((self.delay + peaks).tolist())
        # A response that starts before the window accumulates in its first taps.
        is_cut = energies[:_EDGE_TAP_COUNT].max(axis=0) > _MIN_EDGE_ENERGY_FRACTION * energies.max(axis=0)
        if is_located and is_cut.all():
            return [self.delay - round(_EDGE_SHIFT_SECONDS * config.fs)] * len(is_cut)
        return []

    def compute_residual_energy(self, microphone: Array) -> float:
        samples = microphone[self.start : self.start + len(self.echo)]
        return float(np.nansum((samples - self.echo[: len(samples)]) ** 2))


def estimate_interference(
    segment: Segment, primary: StandardizedSignal, initial: Path | None = None
) -> ChannelEstimate:
    """Estimate a long real path. `initial` is not used: the first pass converges in less time than it would save."""
    # The tuning is in seconds. At other sampling rates, or an unknown one, it is that of the nearest audio rate.
    design_rate = min(max(segment.options.fs or 0, MIN_AUDIO_RATE_HZ), MAX_AUDIO_RATE_HZ)
    config = EchoConfig.from_options(segment.options._replace(fs=design_rate), _DEFAULT_PATH_SECONDS)
    sample_count, delay = primary.sample_count, segment.options.delay
    samples, signals = (
        to_single(primary.samples[:sample_count]),
        to_single(segment.references.signals[:, :sample_count]),
    )
    if delay is None:
        segments = find_delay_segments(samples, signals, config.fs)
    else:
        segments = [DelaySegment(0, sample_count, [delay + config.pre_peak_taps] * len(signals))]
    microphone = _apply_preemphasis(np.where(primary.is_valid[:sample_count], samples, np.nan), config.preemphasis)
    estimates = _estimate_segments(microphone, _apply_preemphasis(signals, config.preemphasis), segments, config, delay)
    result = ChannelEstimate.make_empty(segment, "the echo canceller")
    if not any(estimate.snapshots for estimate in estimates):
        return result
    echo, boundaries = _splice_segments(estimates, microphone)
    _apply_deemphasis(echo, config.preemphasis)
    result.interference[:sample_count] = echo
    return result._replace(path=_build_path(estimates, boundaries, float(echo @ echo), config))


def _estimate_segments(
    microphone: Array, references: Array, segments: list[DelaySegment], config: EchoConfig, delay: int | None
) -> list[_SegmentEstimate]:
    sample_count = len(microphone)
    estimates = []
    overlap = round(WINDOW_SECONDS * config.fs)
    for segment in segments:
        blocks = range(
            max(segment.start - overlap, 0) // config.block_length,
            -(-min(segment.stop + overlap, sample_count) // config.block_length),
        )
        is_located = any(lag is not None for lag in segment.lags)
        state = _create_state(microphone, references, config, segment.lags, delay)
        estimate = _estimate_segment(state, blocks, config, is_located=is_located)
        # In double talk, the fitted response can show a delay that the correlation does not.
        if delay is None and (lags := estimate.suggest_lags(config, is_located=is_located)):
            state = _create_state(microphone, references, config, lags, delay)
            realigned = _estimate_segment(state, blocks, config, is_located=True)
            estimate = min(estimate, realigned, key=lambda each: each.compute_residual_energy(microphone))
        estimates.append(estimate)
    return estimates


def _create_state(
    microphone: Array,
    references: Array,
    config: EchoConfig,
    lags: list[int | None],
    delay: int | None,
) -> EchoState:
    """Return a state whose delay lines hold the whole recording, with the filters aligned to `lags`."""
    sample_count = len(microphone)
    padding = round(_DELAY_HEADROOM_FACTOR * MAX_DELAY_SECONDS * config.fs) if delay is None else abs(delay)
    history_length = sample_count + config.tap_count + 4 * config.block_length + padding
    state = EchoState.from_config(config, len(references), history_length, live=False)
    for record, signal in zip(state.signals, [microphone, *references], strict=True):
        state.get_region(record, "delay_line", sample_count)[:] = signal
        record["scale"] = 1
    state.get_region(state.signals[0], "delay_line", sample_count + config.block_length)[sample_count:] = np.nan
    default_lag = next((lag for lag in lags if lag is not None), 0)
    state.signals["delay"][1:] = [(default_lag if lag is None else lag) - config.pre_peak_taps for lag in lags]
    set_fields(
        state.header,
        min_delay=-history_length if delay is None else delay,
        max_delay=history_length if delay is None else delay,
    )
    return state


def _run_first_pass(state: EchoState, blocks: range, block_length: int, echoes: Array, is_located: bool) -> bool:
    """Adapt forwards from zero weights. Return whether an echo is detected."""
    span = slice(blocks.start * block_length, blocks.stop * block_length)
    delay_line = state.get_region(state.signals[0], "delay_line", span.stop)[span]
    state.header["block_index"] = blocks.start
    _compile_pass_kernel()(state.memory, blocks.start, blocks.stop, 1, echoes)
    microphone, echo = (
        np.where(np.isnan(delay_line), np.float32(0), samples) for samples in (delay_line, echoes[MAIN, span])
    )
    return _detect_echo(microphone, echo, block_length, is_located)


def _estimate_segment(state: EchoState, blocks: range, config: EchoConfig, *, is_located: bool) -> _SegmentEstimate:
    """Run a forward pass to converge, then combine the estimates of a backward pass and a second forward pass."""
    run_pass = _compile_pass_kernel()
    block_length = config.block_length
    span = slice(blocks.start * block_length, blocks.stop * block_length)
    start_delay = int(state.delays.min())
    stop_delay = int(state.delays.max()) + config.tap_count
    delay_line = state.get_region(state.signals[0], "delay_line", span.stop)[span]
    echoes = np.empty((2, span.stop), np.float32)
    frame_rate = config.fs / block_length
    microphone = np.where(np.isnan(delay_line), np.float32(0), delay_line)
    if not _run_first_pass(state, blocks, block_length, echoes, is_located):
        return _SegmentEstimate(span.start, np.zeros_like(microphone), start_delay, {}, np.zeros(len(state.delays)))
    run_pass(state.memory, blocks.stop - 1, blocks.start - 1, -1, echoes)
    np.copyto(microphone, echoes[MAIN, span], where=np.isnan(delay_line))

    def mix_filter_errors() -> Array:
        return _MAIN_SHADOW_MIXER(
            compute_stft(microphone - echoes[MAIN, span], block_length),
            compute_stft(microphone - echoes[SHADOW, span], block_length),
            frame_rate,
        )

    backward_error = mix_filter_errors()
    snapshots = {}
    snapshot_blocks = np.unique(np.linspace(blocks.start, blocks.stop, _SNAPSHOT_COUNT + 1).astype(int)).tolist()
    for start_block, stop_block in itertools.pairwise(snapshot_blocks):
        run_pass(state.memory, start_block, stop_block, 1, echoes)
        snapshots[(stop_block - 1) * block_length] = state.compute_impulse_response(start_delay, stop_delay)
    error = _BACKWARD_FORWARD_MIXER(backward_error, mix_filter_errors(), frame_rate)
    error = _BYPASS_MIXER(error, compute_stft(microphone, block_length), frame_rate)
    echo = microphone - invert_stft(error)
    return _SegmentEstimate(span.start, echo, start_delay, snapshots, state.estimate_echo_energies())


def _detect_echo(microphone: Array, echo: Array, block_length: int, is_located: bool) -> bool:
    """Return whether the a priori estimate `echo` predicts `microphone` significantly better than chance."""
    correlations = np.einsum("tk,tk->t", microphone.reshape(-1, block_length), echo.reshape(-1, block_length))
    correlations = correlations.astype(float)
    correlations = np.sign(correlations) * np.abs(correlations) ** _CORRELATION_COMPRESSION_EXPONENT
    if is_located and correlations.sum() > _DETECTION_THRESHOLD_STDS * math.sqrt(correlations @ correlations):
        return True
    # Tones have no identifiable delay and may be a small fraction of the total energy, so test each bin too.
    input_energy, residual_energy = (
        (np.abs(compute_stft(samples, block_length)) ** 2).sum(axis=0) for samples in (microphone, microphone - echo)
    )
    threshold = _MAX_BIN_RESIDUAL_FRACTION * input_energy - _MIN_BIN_REDUCTION_FRACTION * input_energy.sum()
    return bool((residual_energy < threshold).any())


def _splice_segments(estimates: list[_SegmentEstimate], microphone: Array) -> tuple[Array, list[int]]:
    """Return the joined echo and each segment's first sample, chosen in the overlap to minimise the residual."""
    boundaries: list[int] = []
    echo = np.zeros(len(microphone), np.float32)
    end = 0
    for segment in estimates:
        segment_echo = segment.echo[: len(microphone) - segment.start]
        boundary = segment.start
        if boundaries:
            overlap = slice(max(segment.start, boundaries[-1]), end)
            next_echo = segment_echo[overlap.start - segment.start : end - segment.start]
            excess_loss = (microphone[overlap] - echo[overlap]) ** 2 - (microphone[overlap] - next_echo) ** 2
            boundary = overlap.start + int(np.nancumsum(excess_loss, dtype=float).argmin())
        end = segment.start + len(segment_echo)
        echo[boundary:end] = segment_echo[boundary - segment.start :]
        boundaries.append(boundary)
    return echo, boundaries


def _build_path(
    estimates: list[_SegmentEstimate], boundaries: list[int], echo_energy: float, config: EchoConfig
) -> Path:
    snapshots = [
        (time, segment.delay, weights)
        for segment, start, stop in zip(estimates, boundaries, [*boundaries[1:], math.inf], strict=True)
        for time, weights in segment.snapshots.items()
        if start <= time < stop or len(segment.snapshots) == 1
    ] or [(time, segment.delay, weights) for segment in estimates for time, weights in segment.snapshots.items()]
    energies = np.sum([segment.energies for segment in estimates], axis=0)
    return replace(
        Path.from_snapshots(snapshots[:: -(-len(snapshots) // (2 * _SNAPSHOT_COUNT))]),
        memory=math.nan if config.memory is None else config.memory,
        jumps=tuple(boundaries[1:]),
        energies=energies * (echo_energy / (energies.sum() or 1)),
    )

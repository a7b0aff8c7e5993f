"""Feed-forward estimation of the symbol clock and the carrier from their spectral lines, ahead of the equaliser."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import fft, signal

from widrow.tasks.equalization.carrier import (
    DETECTION_MARGIN_NATS,
    estimate_carrier_frequencies,
    estimate_phase_noise,
    interpolate_peak,
    resolve_frequency_alias,
)
from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.resampling import SyncTrack
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS
from widrow.tasks.signals import compute_mean_and_scale
from widrow.validation import Array

MAX_CLOCK_OFFSET = 0.01  # relative to the symbol rate
MAX_UNCORRECTED_FREQUENCY = 2 * math.pi * 0.015  # radians per symbol; the equaliser acquires a lower offset itself
MIN_TIMING_SAMPLES_PER_SYMBOL = 2
_LEVEL_SAMPLE_COUNT = 2**16  # for the mean and the scale
_MAX_AMPLITUDE = 16  # relative to the mean absolute deviation; larger samples are impulses
_OFFSET_THRESHOLD_SIGMAS = 3
_MIN_SYMBOL_COUNT = 64
_ALIAS_WINDOW_SYMBOLS = 4096

_ENVELOPE_SAMPLES_PER_SYMBOL = 3  # the lowest rate at which the symbol-rate line is not aliased
_TIMING_ZERO_PADDING_FACTOR = 4
_TIMING_FRAME_BLOCKS = 1024  # longer signals are averaged incoherently, and may have a wandering clock
_TIMING_SMOOTHING_BLOCKS = 512
_MIN_DRIFT_NATS = 6  # log likelihood ratio against the nominal clock
_MIN_DRIFT_SYMBOLS = 0.03


class Synchronization(NamedTuple):
    """The estimates for a range of samples, whose first sample starts symbol 0 of `track`."""

    track: SyncTrack
    has_correction: bool  # whether `track` departs from the nominal clock, or removes a carrier
    clock_offset: float | None  # relative to the nominal symbol rate; None if there is no timing line
    has_carrier_line: bool


def synchronize_samples(
    samples: Array, samples_per_symbol: float, constellation: Constellation, *, remove_phase_noise: bool = False
) -> Synchronization:
    """Estimate the clock and then the carrier. The track departs from the nominal one only on significant evidence.

    With `remove_phase_noise`, it also follows fast changes of phase, and so cannot be extrapolated.
    """
    track = create_nominal_track(samples, samples_per_symbol)
    has_correction = False
    symbol_count = track.count_symbols(len(samples))
    if symbol_count < _MIN_SYMBOL_COUNT:
        return Synchronization(track, has_correction, None, has_carrier_line=False)
    knots = np.arange(0, symbol_count + BLOCK_SYMBOLS, BLOCK_SYMBOLS, dtype=float)
    track = replace(track, positions=knots * samples_per_symbol, phases=np.zeros(len(knots)))
    clock_offset, peak_offset = None, 0.0
    if samples_per_symbol >= MIN_TIMING_SAMPLES_PER_SYMBOL and (
        timing := _estimate_timing(measure_timing_line(samples, track, 0, symbol_count))
    ):
        clock_offset, line_phases, is_drifting = timing
        peak_offset = -(line_phases[0] if is_drifting else line_phases.mean()) % 1 * samples_per_symbol
        if is_drifting:
            nominal_indices = BLOCK_SYMBOLS * np.arange(len(line_phases))
            actual_indices = nominal_indices + line_phases - line_phases[0]
            knots = np.arange(0, actual_indices[-1], BLOCK_SYMBOLS)
            positions = np.interp(knots, actual_indices, nominal_indices * samples_per_symbol)
            track, has_correction = replace(track, positions=positions, phases=np.zeros(len(knots))), True
    if samples.dtype.kind != "c":
        return Synchronization(track, has_correction, clock_offset, has_carrier_line=False)

    def sample_pulse_peaks(track: SyncTrack) -> Array:
        row_count = track.count_symbols(len(samples))
        return _resample_filtered(samples, track.translate(0, peak_offset), 0, row_count, 1)[:, 0]

    order, block_centers = constellation.carrier_order, track.knots[1:] - BLOCK_SYMBOLS / 2
    frequencies = estimate_carrier_frequencies(sample_pulse_peaks(track), order, block_centers)
    if frequencies is not None:
        derotating_track = _add_carrier(track, frequencies)
        if clock_offset is not None:
            stop = min(symbol_count, _ALIAS_WINDOW_SYMBOLS)
            rows = _resample_filtered(samples, derotating_track, 0, stop, _ENVELOPE_SAMPLES_PER_SYMBOL)
            frequencies += resolve_frequency_alias(rows, order)
            derotating_track = _add_carrier(track, frequencies)
        if np.ptp(frequencies) or abs(frequencies[0]) > MAX_UNCORRECTED_FREQUENCY:
            track, has_correction = derotating_track, True
        if remove_phase_noise:
            phase_noise = estimate_phase_noise(sample_pulse_peaks(derotating_track), order, track.knots)
            if phase_noise is not None:
                track, has_correction = replace(track, phases=derotating_track.phases + phase_noise), True
    return Synchronization(track, has_correction, clock_offset, frequencies is not None)


def _add_carrier(track: SyncTrack, frequencies: Array) -> SyncTrack:
    """Return `track` with a carrier that has `frequencies`, in radians per symbol, between its knots."""
    return replace(track, phases=np.append(0, BLOCK_SYMBOLS * np.cumsum(frequencies)))


def create_nominal_track(samples: Array, samples_per_symbol: float) -> SyncTrack:
    """Return a track at the nominal rate, which removes any offset of `samples` and normalises their level."""
    stride = len(samples) // _LEVEL_SAMPLE_COUNT | 1
    mean, scale = compute_mean_and_scale(samples[::stride])
    # The mean of the data alone must not be subtracted, because derotation would turn it into a tone.
    symbol_count = len(samples) / max(samples_per_symbol, stride)
    has_offset = abs(mean) * math.sqrt(symbol_count) > _OFFSET_THRESHOLD_SIGMAS * scale
    return SyncTrack.create_uniform(samples_per_symbol, complex(mean) if has_offset else 0, 1 / scale)


def measure_timing_line(samples: Array, track: SyncTrack, start: int, stop: int) -> Array:
    """Return, for each block of symbols from `start` to `stop`, the symbol-rate component of the squared envelope.

    Its phase is -2 pi times the delay of the pulses after the start of the symbol periods, in symbols.
    See Oerder and Meyr (1988), "Digital filter and square timing recovery".
    """
    stop -= (stop - start) % BLOCK_SYMBOLS
    rows = _resample_filtered(samples, track, start - 1, stop + 1, _ENVELOPE_SAMPLES_PER_SYMBOL)
    # The second difference keeps the band edges, which carry the line, and rejects most of the self-noise.
    edges = np.diff(rows, 2, axis=0)
    envelope = (edges * edges.conj()).real.reshape(-1, BLOCK_SYMBOLS * _ENVELOPE_SAMPLES_PER_SYMBOL)
    angles = np.arange(envelope.shape[1]) * (2 * np.pi / _ENVELOPE_SAMPLES_PER_SYMBOL)
    components = envelope @ np.array([np.cos(angles), -np.sin(angles)], np.float32).T
    return np.asarray(components @ np.array([1, 1j]))


def has_timing_line(line: Array) -> bool:
    """Return whether the mean of `line`, from `measure_timing_line`, differs significantly from zero."""
    return bool(abs(line.sum()) ** 2 > DETECTION_MARGIN_NATS * np.vdot(line, line).real)


def _resample_filtered(samples: Array, track: SyncTrack, start: int, stop: int, column_count: int) -> Array:
    """Resample after averaging over up to half a symbol, which rejects noise. Gaps and impulses become 0."""
    factor = int(track.get_rates(start)[0] * (1 + 2 * MAX_CLOCK_OFFSET) / 2)
    if factor > 1:
        sample_count = min(len(samples), max(int(track.get_position(stop + BLOCK_SYMBOLS)), 0))
        samples = samples[: sample_count // factor * factor]
        with np.errstate(invalid="ignore"):
            samples = samples.reshape(-1, factor) @ np.full(factor, 1 / factor, samples.dtype)
        track = replace(track, positions=(track.positions - (factor - 1) / 2) / factor)
    rows = track.resample(samples, start, stop, column_count)
    rows[~(np.abs(rows) < _MAX_AMPLITUDE)] = 0
    return rows


def _estimate_timing(line: Array) -> tuple[float, Array, bool] | None:
    """Return the clock offset, the phase of `line` in cycles at each block boundary, and whether it drifts."""
    frame_count = math.ceil(len(line) / _TIMING_FRAME_BLOCKS)
    frames = line[: len(line) // frame_count * frame_count].reshape(frame_count, -1)
    fft_size = fft.next_fast_len(_TIMING_ZERO_PADDING_FACTOR * frames.shape[1])
    power = np.sum(np.abs(fft.fft(frames, fft_size)) ** 2, axis=0)
    is_searched = np.abs(fft.fftfreq(fft_size)) <= MAX_CLOCK_OFFSET * BLOCK_SYMBOLS
    peak = int(np.argmax(power * is_searched))
    if not power[peak]:
        return None
    peak_bin = (peak + fft_size // 2) % fft_size - fft_size // 2
    frequency = (peak_bin + interpolate_peak(*power[np.arange(peak - 1, peak + 2) % fft_size])) / fft_size
    derotated = line * np.exp(-2j * np.pi * frequency * (np.arange(len(line)) + 0.5))
    if frame_count > 1:
        smoothed = signal.oaconvolve(derotated, np.hanning(_TIMING_SMOOTHING_BLOCKS), "same")
        residual_phases = np.unwrap(np.angle(smoothed))
    else:
        residual_phases = np.full(len(line), np.angle(derotated.sum()))
    aligned = derotated * np.exp(-1j * residual_phases)
    # The line's amplitude fluctuates with the data, so only the quadrature component measures the noise.
    noise_energy = 2 * np.sum(aligned.imag**2) * len(line) / (len(line) - 2) + 1e-6 * power.mean()
    threshold = math.log(is_searched.sum()) + DETECTION_MARGIN_NATS
    if power[peak] < (1 + threshold / math.sqrt(frame_count)) * max(noise_energy, power.mean() / 2):
        return None
    phases = frequency * np.arange(len(line) + 1) + np.append(residual_phases, residual_phases[-1]) / (2 * np.pi)
    drift_nats = (aligned.real.sum() ** 2 - abs(line.sum()) ** 2) / noise_energy
    is_drifting = drift_nats > _MIN_DRIFT_NATS * frame_count and np.ptp(phases) > _MIN_DRIFT_SYMBOLS
    return float(phases[-1] - phases[0]) / (BLOCK_SYMBOLS * len(line)), phases, bool(is_drifting)

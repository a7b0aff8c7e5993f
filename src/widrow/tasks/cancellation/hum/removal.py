"""Detecting each requested source in a segment, tracking it, and subtracting it from all channels."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.engine import Hum
from widrow.tasks.cancellation.faults import find_constant_runs, get_min_constant_length
from widrow.tasks.cancellation.hum.detection import Line, Spectrogram, get_frame_length, is_near_nominal
from widrow.tasks.cancellation.hum.gains import subtract_source
from widrow.tasks.cancellation.hum.harmonics import select_orders
from widrow.tasks.cancellation.hum.pilot import track_pilot
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.validation import Array

_KNOT_SECONDS = 0.055
_KNOT_PERIOD_RANGE = (2, 8)
_ORDINARY_STEP_QUANTILE = 0.97
_MAX_QUANTILE_SAMPLES = 4096
_MIN_SPIKE_RATIO = 8
_MAX_SPIKE_SAMPLES_PER_SECOND = 4  # a buzz has a spike in every period
_MAX_UNTESTED_ORDER = 7  # these are fitted in every channel, even if the channels' combination lacks them
_MAX_EXTRA_SOURCE_COUNT = 3  # at one frequency
_MIN_UNSTEADY_LOG_EVIDENCE = 100.0  # for a line that fluctuates, or that an earlier track did not explain


def estimate_hum(
    rows: Array, fs: float, nominal_frequencies: Sequence[float], discontinuities: Array
) -> list[list[Hum]]:
    """Replace each of `rows` by its hum, which is zero in gaps and constant runs. Return the sources in each."""
    signals = []
    groups: dict[bytes, list[int]] = {}
    for index, row in enumerate(rows):
        for run in find_constant_runs(row, get_min_constant_length(fs)):
            row[run] = np.nan
        signals.append(signal := StandardizedSignal(row, len(row)))
        if signal.scale:  # channels can share a track only if they have the same gaps
            groups.setdefault(signal.gap_indices.tobytes(), []).append(index)
    hums: list[list[Hum]] = [[] for _ in rows]
    for indices in groups.values():
        group = _ChannelGroup(rows[indices], signals[indices[0]].is_valid, fs, discontinuities)
        sources = group.remove_sources(nominal_frequencies)
        for position, index in enumerate(indices):
            row, signal = rows[index], signals[index]
            row -= group.rows[position]
            row *= signal.scale
            row[signal.gap_indices] = 0
            hums[index] = [hum for source in sources if (hum := source.get_channel_hum(position, signal.scale))]
    return hums


def _find_spikes(rows: Array, is_valid: Array, fs: float) -> Array:
    """Return the samples with a rare, very large step in any row. Weights alone would let them leak into the hum."""
    is_spike, is_usable = np.zeros(len(is_valid), bool), is_valid[1:] & is_valid[:-1]
    for row in rows:
        steps = np.abs(np.diff(row)) * is_usable
        ordinary_step = np.quantile(steps[:: 1 + len(steps) // _MAX_QUANTILE_SAMPLES], _ORDINARY_STEP_QUANTILE)
        is_large = steps > _MIN_SPIKE_RATIO * ordinary_step
        if np.count_nonzero(is_large) <= _MAX_SPIKE_SAMPLES_PER_SECOND * (1 + len(row) / fs):
            is_spike[1:] |= is_large
    return is_spike


class _Source(NamedTuple):
    hum: Hum  # with all the harmonics that were fitted
    energies: Array  # (harmonics, channels)

    def get_channel_hum(self, channel: int, scale: float) -> Hum | None:
        energies = self.energies[:, channel]
        harmonics = tuple(np.array(self.hum.harmonics)[energies > 0].tolist())
        energy = float(energies.sum()) * scale * scale
        return self.hum._replace(harmonics=harmonics, energy=energy) if harmonics else None


class _ChannelGroup:
    """Standardised channels with the same gaps. `rows` is what remains after the sources are subtracted."""

    def __init__(self, rows: Array, is_valid: Array, fs: float, discontinuities: Array) -> None:
        self.rows, self.is_valid, self.fs = rows, is_valid & ~_find_spikes(rows, is_valid, fs), fs
        self.edges = np.unique([0, *discontinuities, len(is_valid)])

    def remove_sources(self, nominal_frequencies: Sequence[float]) -> list[_Source]:
        lines = self._detect_lines(nominal_frequencies)
        waveforms = {}
        if len(lines) > 1:  # backfitting: each source is fitted with the others as noise, and then without them
            for nominal, line in lines.items():
                waveforms[nominal] = self.rows.copy()
                other_frequencies = [other.frequency * self.fs for other in lines.values() if other is not line]
                self._remove_source(nominal, line, other_frequencies)
                waveforms[nominal] -= self.rows
        sources = []
        for nominal, line in lines.items():
            if waveforms:
                self.rows += waveforms.pop(nominal)
                line = self._detect_lines([nominal]).get(nominal, line)
            if source := self._remove_source(nominal, line):
                sources.append(source)
        return sources + [extra for source in sources for extra in self._remove_extra_sources(source.hum.nominal)]

    def _remove_extra_sources(self, nominal: float) -> list[_Source]:
        """Remove hum that does not follow the first track, as when one electrode comes loose."""
        sources: list[_Source] = []
        while len(sources) < min(_MAX_EXTRA_SOURCE_COUNT, len(self.rows) - 1):
            line = self._detect_lines([nominal]).get(nominal)
            if not (line and line.log_evidence > _MIN_UNSTEADY_LOG_EVIDENCE):
                break
            if not (source := self._remove_source(nominal, line)):
                break
            sources.append(source._replace(hum=source.hum._replace(track=())))
        return sources

    def _detect_lines(self, nominal_frequencies: Sequence[float]) -> dict[float, Line]:
        """Return the line near each nominal frequency that has one, from the clearest."""
        get_spectrogram = functools.cache(functools.partial(Spectrogram, self.rows, self.is_valid, self.edges))
        lines = {
            nominal: line
            for nominal in nominal_frequencies
            if (line := get_spectrogram(get_frame_length(nominal, self.fs)).detect_line(nominal / self.fs))
        }
        return dict(sorted(lines.items(), key=lambda item: -item[1].log_evidence))

    def _remove_source(self, nominal: float, line: Line, other_frequencies: Sequence[float] = ()) -> _Source | None:
        """`other_frequencies` are those of sources that have not been subtracted."""
        combined = line.spatial_filter @ self.rows
        combined /= combined.std()
        # With whole periods, each harmonic is at a null of its neighbours' windows.
        spacing = np.clip(round(_KNOT_SECONDS * nominal), *_KNOT_PERIOD_RANGE) / line.frequency
        if not (pilot := track_pilot(combined, self.is_valid, self.edges, line.frequency, line.pilot_order, spacing)):
            return None
        track = pilot.track
        orders, is_aliased = select_orders(track, line.pilot_order, nominal, self.fs, other_frequencies)
        gains = np.where(orders == line.pilot_order, pilot.magnitude, 0j)
        weights = track.refine(combined, orders, gains, is_aliased)
        radians_to_hz = self.fs / math.tau
        frequency = track.mean_angular_frequency * radians_to_hz
        is_line = line.log_evidence > _MIN_UNSTEADY_LOG_EVIDENCE or track.is_steady_while_on
        if not (gains.any() and is_line and (is_near_nominal(frequency, nominal) or track.is_steady)):
            return None
        is_fitted = (gains != 0) | (~is_aliased & (orders <= _MAX_UNTESTED_ORDER))
        powers = subtract_source(self.rows, track, orders[is_fitted], is_aliased[is_fitted], weights[is_fitted])
        points = tuple((time, value * radians_to_hz) for time, value in track.list_angular_frequencies())
        hum = Hum(frequency, tuple(orders[is_fitted].tolist()), 0.0, nominal, points)
        return _Source(hum, powers * len(combined))

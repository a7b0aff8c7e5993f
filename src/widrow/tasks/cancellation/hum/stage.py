"""The hum stage of a recording: it estimates the hum in each segment, and keeps a record for the summary."""

import numpy as np

from widrow.tasks.cancellation.engine import EngineOptions, Hum
from widrow.tasks.cancellation.preprocess import copy_to_padded_rows
from widrow.tasks.cancellation.threads import limit_blas_threads
from widrow.validation import Array

_MAX_TRACK_POINT_COUNT = 512


class HumStage:
    def __init__(self, channel_count: int, nominal_frequencies: tuple[float, ...], options: EngineOptions) -> None:
        self._nominal_frequencies, self._options = nominal_frequencies, options
        self._hums: list[dict[float, Hum]] = [{} for _ in range(channel_count)]
        self._last_hums: list[list[Hum]] = []
        self._last_start = 0

    @property
    def hums(self) -> list[list[Hum]]:
        """The sources in each channel."""
        return [[hum for _, hum in sorted(hums.items())] for hums in self._hums]

    def estimate(self, signals: Array, start: int) -> Array:
        """Return a row with the hum in each column of `signals`, which begin at sample `start`."""
        from widrow.tasks.cancellation.hum.removal import estimate_hum  # SciPy's modules take time to import

        assert self._options.fs
        indices = np.array(self._options.discontinuities, np.int64) - start
        rows = copy_to_padded_rows(signals, len(signals), float)
        with limit_blas_threads():
            self._last_hums = estimate_hum(
                rows, self._options.fs, self._nominal_frequencies, indices[(indices > 0) & (indices < len(signals))]
            )
        self._last_start = start
        return rows

    def record_last_estimate(self, samples: range) -> None:
        """Add the last estimate, which must be the primary's, to `hums`. No other segment reports `samples`."""
        for totals, hums in zip(self._hums, self._last_hums, strict=False):
            for hum in hums:
                points = ((self._last_start + time, frequency) for time, frequency in hum.track)
                track = tuple(point for point in points if point[0] in samples)
                totals[hum.nominal] = _merge_hums(totals.get(hum.nominal), hum._replace(track=track))


def _merge_hums(first: Hum | None, second: Hum) -> Hum:
    """Combine two records of one source, with the frequency averaged by energy."""
    if not first:
        return second
    energy = first.energy + second.energy
    fraction = second.energy / energy if 0 < energy < np.inf else 0.5
    track = first.track + second.track
    if len(track) > _MAX_TRACK_POINT_COUNT:
        times = np.array([time for time, _ in track])
        _, indices = np.unique(times * _MAX_TRACK_POINT_COUNT // (2 * times.max() + 1), return_index=True)
        track = tuple(track[index] for index in indices)
    frequency = first.frequency + fraction * (second.frequency - first.frequency)
    return Hum(frequency, tuple(sorted({*first.harmonics, *second.harmonics})), energy, first.nominal, track)

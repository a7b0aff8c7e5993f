"""The stage that estimates the events' interference in each segment, in turn with that of references and hum."""

from collections.abc import Callable

import numpy as np

from widrow.tasks.cancellation.events.arguments import MIN_EVENT_COUNT, Events
from widrow.tasks.cancellation.events.excerpts import join_excerpts
from widrow.tasks.cancellation.events.fit import MAX_REGULAR_JITTER_SAMPLES, EventFit, fit_events, get_max_lag
from widrow.tasks.cancellation.events.heartbeats import detect_heartbeats
from widrow.tasks.cancellation.events.signals import Signals
from widrow.tasks.cancellation.events.summary import EventReport
from widrow.tasks.cancellation.sources import SampleSource
from widrow.tasks.cancellation.threads import limit_blas_threads
from widrow.validation import Array

_INTERVAL_PERCENTILE = 90
_MAX_BEAT_INTERVAL_RATIO = 1.5  # to the median; a longer interval is a pause
_MAX_EVENT_SECONDS = 2
_MAX_EVENT_SAMPLES = 2**12  # if that is longer
_MAX_PEAK_LAG_SECONDS = 0.1  # from a detection to the beat's peak
_MIN_BEAT_SECONDS = 0.2  # beats that two segments report within this time are the same
_MIN_REFERENCE_POWER_FRACTION = 0.05  # a smaller part of a reference is not worth subtracting


class EventStage:
    """Processes consecutive segments of `primary`. Blocks have shape (samples, channels)."""

    def __init__(self, events: Events, primary: SampleSource, fs: float | None, *, is_alone: bool) -> None:
        """`is_alone` is whether there is no reference and no hum."""
        self._given = None if isinstance(events, str) else _extend_regular_train(events, primary.shape[0])
        self._events = events
        self._primary, self._fs, self._is_alone = primary, fs or 0.0, is_alone
        self._max_length = max(round(_MAX_EVENT_SECONDS * self._fs), _MAX_EVENT_SAMPLES)
        self._beats = np.zeros(0, np.int64)
        # The reported template is that of the segment with the most events.
        self._template, self._first_lag, self._max_event_count = np.zeros((0, primary.shape[1])), 0, 0

    def build_report(self) -> EventReport:
        indices = self._beats if isinstance(self._events, str) else self._events
        return EventReport(indices, self._template, self._first_lag, self._given is None)

    def process[Result](
        self,
        estimate_others: Callable[[Array, Array], tuple[Array, list[Result]]],
        primary: Array,
        reference: Array,
        read_start: int,
        core: range,
    ) -> tuple[Array, list[Result]]:
        """Return what `estimate_others` does for the signals without the events, plus the events' interference.

        The interference has a row for each channel. The blocks begin at sample `read_start`, and `core` is the part
        of the recording that no other segment reports.
        """
        others, results = np.zeros(primary.shape[::-1], primary.dtype), list[Result]()
        with limit_blas_threads():
            # The primary is searched first: if a reference removed its heartbeat, a second heart would be found.
            beats = self._detect(primary)
            if not self._is_alone and self._given is None and beats is None:
                others, results = estimate_others(primary, reference)
                if (beats := self._detect(primary - others.T)) is None:
                    return others, results
                fit = self._fit(primary - others.T, read_start, beats, self._primary)
            else:
                fit = self._fit(primary, read_start, beats, self._primary)
            if not self._is_alone:
                reference = self._clean_reference(reference, read_start, beats)
                others, results = estimate_others(primary - fit.interference if fit else primary, reference)
                # Interference that is far stronger than the events spoils their first fit.
                if fit and others.any() and (fit := self._fit(primary - others.T, read_start, beats, self._primary)):
                    others, results = estimate_others(primary - fit.interference, reference)
        if not fit:
            return others, results
        self._record(fit, read_start, core)
        return others + fit.interference.T, results

    def _detect(self, block: Array) -> Array | None:
        if self._given is not None:
            return None
        beats = detect_heartbeats(Signals.from_block(block, self._max_length), self._fs)
        return beats if len(beats) else None

    def _fit(self, block: Array, read_start: int, beats: Array | None, source: SampleSource | None) -> EventFit | None:
        """Fit the `beats` or the given events in `block`. `source` has the samples before and after it."""
        if beats is not None:
            median, interval = np.percentile(np.diff(beats), [50, _INTERVAL_PERCENTILE])
            interval = round(min(interval, _MAX_BEAT_INTERVAL_RATIO * median))
            return fit_events(Signals.from_block(block, 2 * interval), beats, interval, 0)
        if self._given is None:
            return None
        nearby = _select_nearby(self._given, read_start, read_start + len(block))
        interval = min(round(np.percentile(np.diff(nearby), _INTERVAL_PERCENTILE)), self._max_length)
        max_lag = get_max_lag(interval, self._max_length)
        if not (joined := join_excerpts(block, read_start, source, self._given, interval, max_lag)):
            return None
        fit = fit_events(Signals.from_block(joined.samples, 2 * interval), joined.indices, interval, max_lag)
        return fit and fit._replace(interference=fit.interference[joined.block_rows])

    def _clean_reference(self, reference: Array, read_start: int, beats: Array | None) -> Array:
        """Return `reference` without the events, which its path would otherwise add to the primary again."""
        if not (reference.size and (fit := self._fit(reference, read_start, beats, None))):
            return reference
        min_fraction = max(_MIN_REFERENCE_POWER_FRACTION, 2 / len(fit.times))
        return np.asarray(reference - fit.interference * (fit.power_fractions > min_fraction))

    def _record(self, fit: EventFit, read_start: int, core: range) -> None:
        peak_lag = 0
        if self._given is None:
            lags = fit.first_lag + np.arange(len(fit.template))
            is_near = np.abs(lags) <= _MAX_PEAK_LAG_SECONDS * self._fs
            peak_lag = int(lags[is_near][np.abs(fit.template[is_near]).max(axis=1).argmax()])
            beats = np.rint(fit.times).astype(np.int64) + peak_lag + read_start
            # A beat on the boundary may be timed differently by the two segments.
            margin = _MIN_BEAT_SECONDS * self._fs
            start = max(core.start - margin, self._beats[-1] + margin if len(self._beats) else 0)
            self._beats = np.append(self._beats, beats[(beats >= start) & (beats < core.stop)])
        if len(fit.times) > self._max_event_count:
            self._template, self._first_lag = fit.template, fit.first_lag - peak_lag
            self._max_event_count = len(fit.times)


def _extend_regular_train(indices: Array, sample_count: int) -> Array:
    """Add the events before the start and after the end, if the recording was cut from a regular train."""
    for nearest in indices[:MIN_EVENT_COUNT][::-1], indices[-MIN_EVENT_COUNT:]:
        intervals = np.diff(nearest)
        following = np.rint(nearest + len(nearest) * intervals.mean()).astype(np.int64)
        if np.ptp(intervals) <= MAX_REGULAR_JITTER_SAMPLES and not 0 < following[0] < sample_count - 1:
            indices = np.union1d(indices, following)
    return indices


def _select_nearby(indices: Array, start: int, stop: int) -> Array:
    """Return the `indices` from `start` to `stop`, and a few on each side."""
    first, last = np.searchsorted(indices, [start, stop])
    return indices[max(first - MIN_EVENT_COUNT, 0) : last + MIN_EVENT_COUNT]

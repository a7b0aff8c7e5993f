"""Offline cancellation in overlapping, cross-faded segments, which bounds memory without causing discontinuities."""

import functools
import itertools
import math
from collections.abc import Iterator
from copy import replace

import numpy as np

from widrow.tasks.cancellation.engine import MAX_UNSHIFTED_DELAY_SAMPLES, EngineOptions, Finding, Hum, Path
from widrow.tasks.cancellation.events.arguments import Events
from widrow.tasks.cancellation.events.summary import EventReport
from widrow.tasks.cancellation.hum.stage import HumStage
from widrow.tasks.cancellation.model import FittedModel, Scaling
from widrow.tasks.cancellation.selection import MAX_SMOOTHER_WEIGHT_COUNT
from widrow.tasks.cancellation.sources import SampleSource, read_block
from widrow.tasks.cancellation.splices import remove_level_changes
from widrow.tasks.cancellation.stages import ChannelResult, SegmentStages
from widrow.validation import Array

_MAX_SNAPSHOT_COUNT = 128
_MAX_UNMERGED_PATH_COUNT = 8  # per channel

_SEGMENT_SECONDS = 30
_HUM_SEGMENT_SECONDS = 20
_MAX_SEGMENT_RATE_HZ = 48_000  # the number of samples in a segment stops growing at this sampling rate
_DEFAULT_SEGMENT_SAMPLES = 2**17
_MIN_SEGMENT_SAMPLES = 2**15
_MAX_SEGMENT_ELEMENT_COUNT = 2**24  # samples times channels
_MAX_SEGMENT_EXCESS_FRACTION = 0.25  # a remainder up to this fraction of a segment does not add a segment

_MARGIN_SECONDS = 3
_MIN_MARGIN_SAMPLES = 4096
_MARGIN_DIVISOR = 8  # a margin is at most 1/8 of a segment


class SegmentedEngine:
    """Yields the interference in blocks. Each segment is fitted independently and cross-faded with the next."""

    def __init__(
        self,
        primary: SampleSource,
        reference: SampleSource,
        scalings: tuple[Scaling, Scaling],
        options: EngineOptions,
        mains_frequencies: tuple[float, ...],
        model: FittedModel | None,
        signal_count: int,
        events: Events | None,
    ) -> None:
        """`scalings` are those of `primary` and `reference`. A `model` is applied instead of fitting one.

        `signal_count` is the number of signals that are in memory at once, in this engine and any others.
        """
        self._signal_count = signal_count
        self.primary = primary
        self.reference = reference
        self.mains_frequencies = mains_frequencies
        is_real = primary.dtype.kind != "c" and reference.dtype.kind != "c"
        options.check_size(reference.shape[1], None if is_real else MAX_SMOOTHER_WEIGHT_COUNT)
        self.bulk_delay = options.delay if options.delay and abs(options.delay) > MAX_UNSHIFTED_DELAY_SAMPLES else 0
        self.options = options._replace(delay=0) if self.bulk_delay else options
        self._reach = 0  # of the model's paths, in samples
        if model:
            self.bulk_delay, self._reach, model = _center_paths(model)
            self.options = options._replace(taps=self._reach, delay=None)  # which sets the padding
        self._stages = SegmentStages(self.options, scalings, model)
        self._hum_stage = HumStage(primary.shape[1], mains_frequencies, options)
        self._methods: set[str] = set()
        self._event_stage = None
        if events is not None:
            from widrow.tasks.cancellation.events.stage import EventStage  # imports scipy.signal, which is slow

            is_alone = not (reference.shape[1] or mains_frequencies)
            self._event_stage = EventStage(events, primary, options.fs, is_alone=is_alone)
        self._segment_paths: list[list[Path]] = [[] for _ in range(primary.shape[1])]
        self._fixed_paths = [Path.make_empty(reference.shape[1])] * primary.shape[1]
        self._findings: dict[tuple[str, int], Finding] = {}

    @property
    def model(self) -> FittedModel:
        stages = self._stages
        paths = [replace(path, delay=path.delay + self.bulk_delay) for path in self._fixed_paths]
        return FittedModel(paths, stages.leakage, stages.primary_scaling.scales, stages.reference_scaling.scales)

    @property
    def hums(self) -> list[list[Hum]]:
        return self._hum_stage.hums

    @property
    def findings(self) -> list[Finding]:
        leakage = [Finding("leakage", index) for index in self._stages.leakage.get_reference_indices()]
        return [*leakage, *self._findings.values()]

    @property
    def event_report(self) -> EventReport | None:
        return self._event_stage.build_report() if self._event_stage else None

    @property
    def name(self) -> str:
        event_method = self.event_report.method if self.event_report else ""
        methods = self._methods | {event_method, "the hum estimator" if any(self.hums) else ""}
        return " and ".join(sorted(methods - {""})) or "no estimator"

    @property
    def paths(self) -> list[Path]:
        return [_merge_paths(segment_paths, self.reference.shape[1]) for segment_paths in self._segment_paths]

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        """Yield consecutive blocks of the primary and of its interference."""
        sample_count = self.primary.shape[0]
        segment_length = self._select_segment_length()
        margin = min(
            max(_MIN_MARGIN_SAMPLES, int(_MARGIN_SECONDS * (self.options.fs or 0)), 2 * self._reach),
            segment_length // _MARGIN_DIVISOR,
        )
        half_margin = margin // 2  # estimates are worst at a segment's ends, so the outer half of a margin is discarded
        fade_out = np.cos(np.linspace(0, np.pi / 2, 2 * half_margin))[:, None] ** 2
        segment_count = max(math.ceil(sample_count / segment_length - _MAX_SEGMENT_EXCESS_FRACTION), 1)
        previous_overlap = None
        for start, stop in itertools.pairwise(np.linspace(0, sample_count, segment_count + 1).astype(int).tolist()):
            read_start = max(start - margin, 0)
            primary = read_block(self.primary, read_start, min(stop + margin, sample_count))
            interference = self._process_segment(primary, read_start, start, stop)
            output_start = max(start - half_margin, 0) - read_start
            output_stop = (stop - half_margin if stop < sample_count else sample_count) - read_start
            if previous_overlap is not None:
                overlap = interference[output_start : output_start + 2 * half_margin]
                overlap += fade_out * (previous_overlap - overlap)
            previous_overlap = interference[output_stop : output_stop + 2 * half_margin].copy()
            yield primary[output_start:output_stop], interference[output_start:output_stop]

    def _select_segment_length(self) -> int:
        """Return the segment length in samples: long enough to fit a path, within the memory limit for all channels."""
        seconds = _HUM_SEGMENT_SECONDS if self.mains_frequencies else _SEGMENT_SECONDS
        preferred_length = max(_DEFAULT_SEGMENT_SAMPLES, int(seconds * min(self.options.fs or 0, _MAX_SEGMENT_RATE_HZ)))
        max_length = max(_MAX_SEGMENT_ELEMENT_COUNT // self._signal_count, _MIN_SEGMENT_SAMPLES)
        return min(preferred_length, max_length)

    def _process_segment(self, primary: Array, read_start: int, start: int, stop: int) -> Array:
        """Return the interference in `primary`, and record its paths and hum.

        `primary` begins at sample `read_start`. Without its margins, the segment runs from `start` to `stop`.
        """
        reference_start = read_start - self.bulk_delay
        reference = read_block(self.reference, reference_start, reference_start + len(primary))
        if not self.bulk_delay:  # otherwise the two signals have their splices in different rows
            splices = [index - read_start for index in self.options.discontinuities]
            primary, reference = remove_level_changes([primary, reference], splices, self.options.fs)
        leaking_indices = self._stages.leakage.get_reference_indices()
        estimate = functools.partial(self._estimate_paths_and_hum, read_start)
        if self._event_stage:
            interference, results = self._event_stage.process(
                estimate, primary, reference, read_start, range(start, stop)
            )
        else:
            interference, results = estimate(primary, reference)
        self._hum_stage.record_last_estimate(range(start, stop))
        if self._stages.leakage.get_reference_indices() != leaking_indices:  # earlier paths are from other references
            self._fixed_paths = [Path.make_empty(reference.shape[1])] * len(results)
        for finding in sorted({finding for result in results for finding in result.findings}):
            has_position = finding.kind not in ("drift", "trend", "coupling", "average")
            sample = finding.sample + (read_start if has_position else 0)
            if start <= sample < stop or not has_position:
                first = self._findings.get(finding[:2], finding._replace(sample=sample, occurrence_count=0))
                self._findings[finding[:2]] = first._replace(occurrence_count=first.occurrence_count + 1)
        for channel_index, result in enumerate(results):
            self._fixed_paths[channel_index] = _average_paths(self._fixed_paths[channel_index], result.fixed_path)
            path = result.path
            jumps = tuple(read_start + jump for jump in path.jumps if start <= read_start + jump < stop)
            shifted_path = replace(path, times=path.times + read_start, delay=path.delay + self.bulk_delay, jumps=jumps)
            segment_paths = self._segment_paths[channel_index]
            segment_paths.append(shifted_path)
            if len(segment_paths) > _MAX_UNMERGED_PATH_COUNT:
                segment_paths[:] = [_merge_paths(segment_paths, reference.shape[1])]
            self._methods.add(result.method)
        return interference.T

    def _estimate_paths_and_hum(
        self, read_start: int, primary: Array, reference: Array
    ) -> tuple[Array, list[ChannelResult]]:
        """Return the interference with a row for each channel, and the results of the paths."""
        reference_start = read_start - self.bulk_delay
        splices = [index - reference_start for index in self.options.discontinuities]
        is_whole = len(primary) == self.primary.shape[0]
        if not self.mains_frequencies:
            return self._stages.process(primary, reference, splices, is_whole=is_whole)
        hum = self._hum_stage.estimate(primary, read_start)
        if not reference.size:
            return hum, []
        # The paths are fitted to signals without hum, and the hum is then fitted to what the paths leave.
        reference = reference - self._hum_stage.estimate(reference, reference_start).T
        interference, results = self._stages.process(primary - hum.T, reference, splices, is_whole=is_whole)
        interference += self._hum_stage.estimate(primary - interference.T, read_start)
        return interference, results


def _center_paths(model: FittedModel) -> tuple[int, int, FittedModel]:
    """Return the bulk delay of the model's paths, their largest delay about it, and the model without that delay."""
    delays = [delay for path in model.paths if path.taps for delay in (path.delay, path.delay + path.taps)] or [0]
    is_shifted = min(delays) > MAX_UNSHIFTED_DELAY_SAMPLES or max(delays) < -MAX_UNSHIFTED_DELAY_SAMPLES
    bulk_delay = min(delays) if is_shifted and not model.leakage.get_reference_indices() else 0
    paths = [replace(path, delay=path.delay - bulk_delay) for path in model.paths]
    return bulk_delay, max(abs(delay - bulk_delay) for delay in delays), model._replace(paths=paths)


def _average_paths(first: Path, second: Path) -> Path:
    """Return the mean of two fixed paths, weighted by the energy of their interference."""
    if not (first.taps and second.taps):
        return first if first.taps else second
    if first.transform or second.transform:  # paths from differently transformed references have no mean
        return _select_transformed_path([first, second])
    fraction = second.energies.sum() / (first.energies.sum() + second.energies.sum() or 1)
    return replace(first, weights=(1 - fraction) * first.weights).add_fixed(
        replace(second, weights=fraction * second.weights)
    )


def _select_transformed_path(paths: list[Path]) -> Path:
    """Return the path with the most interference, of those with a transform if there are any."""
    return max(paths, key=lambda path: (path.transform is not None, path.energies.sum()))


def _merge_paths(paths: list[Path], reference_count: int) -> Path:
    """Combine the paths of consecutive segments, over the union of their delays, with evenly subsampled snapshots."""
    if len(paths) == 1:
        return paths[0]
    notes = tuple(dict.fromkeys(note for path in paths for note in path.notes))
    nonempty_paths = [path for path in paths if path.taps]
    if not nonempty_paths:
        return replace(Path.make_empty(reference_count), notes=notes)
    snapshots = [
        (time, path.delay, weights)
        for path in nonempty_paths
        for time, weights in zip(path.times, path.weights, strict=True)
    ]
    snapshots.sort(key=lambda snapshot: snapshot[0])
    times = np.array([time for time, _, _ in snapshots])
    selected_indices = np.unique(np.searchsorted(times, np.linspace(times[0], times[-1], _MAX_SNAPSHOT_COUNT)))
    return replace(
        Path.from_snapshots([snapshots[index] for index in selected_indices]),
        memory=min(path.memory for path in nonempty_paths),
        jumps=tuple(jump for path in nonempty_paths for jump in path.jumps),
        energies=np.sum([path.energies for path in nonempty_paths], axis=0),
        notes=notes,
        transform=_select_transformed_path(nonempty_paths).transform,
    )

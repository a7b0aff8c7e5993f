"""Cancellation of a recording in which some intervals are marked bad, and must not affect the other samples."""

from collections.abc import Iterator, Sequence
from copy import replace

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.tasks.cancellation.breakdown import Breakdown
from widrow.tasks.cancellation.engine import MIN_SAMPLE_COUNT
from widrow.tasks.cancellation.model import FittedModel
from widrow.tasks.cancellation.offset.alignment import Alignment
from widrow.tasks.cancellation.options import CancelOptions
from widrow.tasks.cancellation.pipeline import CancellationPipeline, CleanedBlock
from widrow.tasks.cancellation.report import Report
from widrow.tasks.cancellation.sources import SampleSource, iter_block_ranges, read_block
from widrow.tasks.formatting import format_count
from widrow.tasks.signals import find_runs
from widrow.validation import Array, get_working_dtype

_MARGIN_SECONDS = 0.5  # of good samples on each side of an interval; at least 5 cycles of any mains frequency


def create_pipeline(
    primary: SampleSource,
    reference: SampleSource | None,
    bad_intervals: ArrayLike,
    options: CancelOptions,
    models: Sequence[FittedModel] = (),
) -> CancellationPipeline:
    """Return a pipeline that fits nothing to `bad_intervals`, whose rows are (start, stop) sample indices."""
    intervals = np.reshape(bad_intervals, (-1, 2))
    if not np.diff(intervals).any():
        return CancellationPipeline(primary, reference, **options, models=models)
    return _BadIntervalPipeline(primary, reference, intervals, options, models)


def mask_bad_samples(block: Array, bad_intervals: ArrayLike, start: int = 0) -> Array:
    """Return `block`, whose first row is sample `start`, or a copy with NaN where `bad_intervals` overlap it."""
    if (is_bad := _make_mask(np.reshape(bad_intervals, (-1, 2)), start, start + len(block))).any():
        block = block.copy(order="K")
        block[is_bad] = np.nan
    return block


def _make_mask(intervals: Array, start: int, stop: int) -> Array:
    """Return, for each sample from `start` to `stop`, whether it is in any of `intervals`."""
    mask = np.zeros(stop - start, bool)
    for first, last in intervals[(intervals[:, 0] < stop) & (intervals[:, 1] > start)].clip(start, stop) - start:
        mask[first:last] = True
    return mask


class _GappedSource:
    """`source` with NaN in `intervals`."""

    def __init__(self, source: SampleSource, intervals: Array) -> None:
        self._source, self._intervals = source, intervals
        self.shape, self.dtype = source.shape, get_working_dtype(source.dtype)

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        return mask_bad_samples(read_block(self._source, start, stop), self._intervals, start)


class _BadIntervalPipeline(CancellationPipeline):
    """Treats the intervals as gaps, and then cleans them with the model that the other samples gave."""

    def __init__(
        self,
        primary: SampleSource,
        reference: SampleSource | None,
        intervals: Array,
        options: CancelOptions,
        models: Sequence[FittedModel],
    ) -> None:
        self._sources = [primary] if reference is None else [primary, reference]
        self._intervals, self._options = intervals[intervals[:, 1] > intervals[:, 0]], options
        masks = (_make_mask(intervals, *rows) for rows in iter_block_ranges(primary.shape[0], 1))
        self._bad_count = sum(int(mask.sum()) for mask in masks)
        if primary.shape[0] - self._bad_count < MIN_SAMPLE_COUNT:
            raise WidrowError(
                f"{self._bad_count:,} of the {primary.shape[0]:,} samples are annotated as bad, which leaves fewer "
                f"than {MIN_SAMPLE_COUNT} to fit; remove or rename some of the BAD_ annotations"
            )
        gapped_reference = None if reference is None else _GappedSource(reference, self._intervals)
        gapped_primary = _GappedSource(primary, self._intervals)
        # The intervals apply to both signals, so these share one time axis.
        super().__init__(gapped_primary, gapped_reference, **options, models=models, alignment=Alignment())

    def __iter__(self) -> Iterator[CleanedBlock]:
        for block in super().__iter__():
            is_bad = _make_mask(self._intervals, block.start, block.start + len(block.cleaned))
            if is_bad.any():
                self._uncleaned_count -= int(np.count_nonzero(block.uncleaned & is_bad))
                self._fill_gaps(block, is_bad)
            yield block

    def build_report(self, breakdown: Breakdown | None = None) -> Report:
        report = super().build_report(breakdown)
        return replace(report, method=f"{report.method}, fitted without {format_count(self._bad_count, 'bad sample')}")

    def _fill_gaps(self, block: CleanedBlock, is_bad: Array) -> None:
        """Replace the bad samples of `block.cleaned`, which are NaN. One run of the model cleans all of them."""
        reach = max(abs(path.delay) + path.taps for path in self._engine.paths)
        margin = max(MIN_SAMPLE_COUNT, reach, round(_MARGIN_SECONDS * (self.options.fs or 0)))
        runs = find_runs(is_bad)
        start, stop = max(block.start - margin, 0), min(block.start + len(is_bad) + margin, self.sample_count)
        is_read = _make_mask(block.start + runs + [-margin, margin], start, stop)
        spans = start + find_runs(is_read)
        primary, *references = (
            np.concatenate([read_block(source, *span) for span in spans.tolist()]) for source in self._sources
        )
        cleaned, uncleaned = self._apply_model(primary, references, np.cumsum(np.diff(spans)))
        indices = (np.cumsum(is_read) - 1)[block.start - start :]  # in `cleaned`, of each sample of the block
        block.uncleaned[is_bad] = uncleaned[indices[: len(is_bad)][is_bad]]
        for first, last in runs.tolist():
            # The two runs differ by a slow offset. Matching it at both ends avoids a step, which filters would spread.
            sides = [slice(max(first - margin, 0), first), slice(last, min(last + margin, len(is_bad)))]
            before, after = (
                _compute_mean(block.cleaned[rows] - cleaned[indices[rows]], ~is_bad[rows]) for rows in sides
            )
            before, after = np.where(np.isnan(before), after, before), np.where(np.isnan(after), before, after)
            offsets = np.nan_to_num(np.linspace(before, after, last - first))
            rows = slice(indices[first], indices[first] + last - first)
            is_flat = (primary[rows] == primary[rows.start]).all(axis=0)  # as while acquisition was paused
            block.cleaned[first:last] = np.where(is_flat, primary[rows], cleaned[rows] + offsets)

    def _apply_model(self, primary: Array, references: list[Array], discontinuities: Array) -> tuple[Array, Array]:
        """Return the cleaned samples, and the mask of those that a gap in the reference affects."""
        if not (any(path.taps for path in self._engine.paths) or any(self._engine.hums)):
            return primary, np.zeros(len(primary), bool)
        options = self._options
        pipeline = CancellationPipeline(
            primary,
            references[0] if references else None,
            fs=options.get("fs"),
            hum=options.get("hum"),
            discontinuities=discontinuities,
            paired=options.get("paired", False),
            crosstalk=options.get("crosstalk", False),
            models=self.get_models(),
        )
        blocks = [(block.cleaned, block.uncleaned) for block in pipeline]
        cleaned, uncleaned = map(np.concatenate, zip(*blocks, strict=True))
        return cleaned, uncleaned


def _compute_mean(values: Array, is_used: Array) -> Array:
    """Return each column's mean over its finite values in the rows `is_used`, or NaN if it has none."""
    is_valid = np.isfinite(values) & is_used[:, np.newaxis]
    with np.errstate(invalid="ignore"):
        return np.asarray(values.sum(axis=0, where=is_valid) / is_valid.sum(axis=0))

"""Block-wise cancellation of a recording of any length, in bounded memory."""

import itertools
import math
from collections.abc import Iterator, Sequence
from copy import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.base import Filter
from widrow.kernels.moments import subtract_columns
from widrow.tasks.cancellation.breakdown import Breakdown
from widrow.tasks.cancellation.causal import CancellerAdapter, FilterAdapter
from widrow.tasks.cancellation.channelwise import ChannelwiseEngine, SharedColumns, SharedSource
from widrow.tasks.cancellation.engine import MIN_SAMPLE_COUNT, Engine, EngineOptions, Finding, check_reference
from widrow.tasks.cancellation.events.arguments import reject_live_events, resolve_events
from widrow.tasks.cancellation.fit_mask import MaskedSource, TimeRanges, resolve_fit_mask
from widrow.tasks.cancellation.leakage.model import Leakage
from widrow.tasks.cancellation.live import Canceller
from widrow.tasks.cancellation.mains import HumOption, check_hum_dtype, resolve_mains_frequencies
from widrow.tasks.cancellation.model import FittedModel, Scaling
from widrow.tasks.cancellation.offset.alignment import Alignment
from widrow.tasks.cancellation.offset.search import select_alignment
from widrow.tasks.cancellation.options import assign_references, check_length, check_method, validate_discontinuities
from widrow.tasks.cancellation.report import ChannelReport, Pairing, Report
from widrow.tasks.cancellation.segments import SegmentedEngine
from widrow.tasks.cancellation.sources import (
    InputMoments,
    RunningMoments,
    SampleSource,
    compute_input_moments,
    iter_block_ranges,
    read_block,
)
from widrow.tasks.cancellation.suppressor.offline import iter_suppressed_blocks
from widrow.tasks.cancellation.suppressor.stream import check_suppressed_signals, validate_suppression
from widrow.tasks.signals import compute_ratio_db
from widrow.validation import Array, get_working_dtype, promote_to_complex_like, validate_bool

_CACHE_BLOCK_ELEMENT_COUNT = 2**15


class CleanedBlock(NamedTuple):
    """Consecutive samples from `start`, before and after cancellation."""

    start: int
    primary: Array
    cleaned: Array
    uncleaned: Array  # for each sample, whether a gap in the reference affects it


class CancellationPipeline:
    """Validates its arguments on construction. Iterate over it for the blocks in order, then call `build_report`."""

    def __init__(
        self,
        primary: SampleSource,
        reference: SampleSource | None,
        *,
        fs: float | None = None,
        hum: HumOption = None,
        events: ArrayLike | None = None,
        discontinuities: ArrayLike | None = None,
        taps: int | None = None,
        delay: int | None = None,
        memory: float | None = None,
        method: Filter | None = None,
        live: bool = False,
        signal_leakage: bool | None = None,
        nonlinear: bool | None = None,
        fit_mask: ArrayLike | TimeRanges | None = None,
        common_trend: bool = False,
        paired: bool = False,
        crosstalk: bool = False,
        suppress_residual: bool = False,
        models: Sequence[FittedModel] = (),
        alignment: Alignment | None = None,
    ) -> None:
        """`models`, from `get_models` of a pipeline with the same channels, are applied instead of fitting any.

        A known `alignment` is not searched for. `reference` may have any length.
        """
        self.options = EngineOptions.from_arguments(fs, taps, delay, memory, signal_leakage, nonlinear)._replace(
            common_trend=validate_bool("common_trend", common_trend), crosstalk=validate_bool("crosstalk", crosstalk)
        )
        self._hum, self._method, self._is_live, self._is_paired = hum, method, live, validate_bool("paired", paired)
        self._mains_frequencies = resolve_mains_frequencies(hum, self.options.fs)
        self.sample_count, channel_count = primary.shape
        self.options = self.options._replace(
            discontinuities=validate_discontinuities(discontinuities, self.sample_count)
        )
        self._reference_indices = reference_indices = assign_references(channel_count, reference, paired, crosstalk)
        reference = primary if crosstalk and reference is None else reference
        reject_live_events(events if live else None)
        self._events = resolve_events(
            events, self.sample_count, self.options.fs, method=method is not None, paired=paired, crosstalk=crosstalk
        )
        check_reference(reference is not None or events is not None, bool(self._mains_frequencies))
        offline_options: dict[str, object] = {"fit_mask": fit_mask, "common_trend": common_trend or None}
        if method is not None:
            settings = {"hum": hum, "taps": taps, "delay": delay, "memory": memory, "signal_leakage": signal_leakage}
            check_method(method, settings | {"nonlinear": nonlinear} | offline_options)
        for name, value in offline_options.items():
            if value is not None and (live or reference is None):
                raise WidrowError(f"{name} requires a reference, and cannot be combined with live=True")
        reference = np.empty((self.sample_count, 0), np.float32) if reference is None else reference
        self.dtype = promote_to_complex_like(get_working_dtype(primary.dtype), reference.dtype)
        check_hum_dtype(self._mains_frequencies, self.dtype)
        self._is_suppressing = validate_suppression(suppress_residual, self.options.fs)
        if self._is_suppressing:
            check_suppressed_signals(reference.shape[1], self.dtype.kind == "c")
        check_length(self.sample_count, self.options, self._mains_frequencies)
        alignment = models[0].alignment if models else alignment
        is_searched = not live and method is None
        self.alignment = alignment or select_alignment(primary, reference, self.options, is_searched=is_searched)
        self.options = self.options._replace(is_unmatched=self.alignment.is_unmatched)
        if self.alignment.offset and delay:
            self.options = self.options._replace(delay=0)
        # Where a shifted track has not started or has ended, it is absent and not missing.
        fill_value = np.nan if self.alignment.is_identity else 0
        self._reference_with_gaps = self.alignment.align_reference(reference, self.sample_count, fill_value)
        self.reference = reference = self.alignment.align_reference(reference, self.sample_count)
        self._input_moments = compute_input_moments(primary, reference)
        self._cleaned_moments = RunningMoments(channel_count, self.dtype)
        self._uncleaned_count = 0
        self._mask_pipeline = None
        if fit_mask is not None:
            self._mask_pipeline = self._fit_masked(primary, resolve_fit_mask(fit_mask, self.sample_count, fs))
            models = self._mask_pipeline.get_models()
        self._engine: Engine
        if reference_indices is None:
            self._engine = self._create_engine(primary, reference, self._input_moments, *models)
            self._engines = [self._engine]
        else:
            self._engines = self._create_channel_engines(primary, reference_indices, models)
            self._engine = ChannelwiseEngine(self._engines, reference_indices)

    def _fit_masked(self, primary: SampleSource, intervals: Array) -> CancellationPipeline:
        """Return a pipeline that has run on `intervals` alone."""
        options = self.options
        pipeline = CancellationPipeline(
            MaskedSource(primary, intervals),
            None if self.reference is primary else MaskedSource(self.reference, intervals),
            fs=options.fs,
            taps=options.taps,
            delay=options.delay,
            memory=options.memory or math.inf,
            signal_leakage=options.signal_leakage,
            nonlinear=options.nonlinear,
            common_trend=options.common_trend,
            paired=self._is_paired,
            crosstalk=options.crosstalk,
            alignment=Alignment(),
        )
        for _ in pipeline:
            pass
        return pipeline

    def _create_engine(
        self, primary: SampleSource, reference: SampleSource, moments: InputMoments, model: FittedModel | None = None
    ) -> Engine:
        options = self.options
        if self._method is not None:
            return FilterAdapter(primary, reference, self._method, moments)
        if self._is_live:
            fs, taps, delay, memory, signal_leakage, nonlinear, *_ = options
            canceller = Canceller(
                fs,
                hum=self._hum,
                taps=taps,
                delay=delay,
                memory=memory,
                signal_leakage=signal_leakage,
                nonlinear=nonlinear,
                suppress_residual=self._is_suppressing,
            )
            return CancellerAdapter(primary, reference, canceller)
        scalings = Scaling.from_moments(moments.primary), Scaling.from_moments(moments.reference)
        if model and model.leakage.get_reference_indices():
            scalings = (
                scalings[0]._replace(scales=model.primary_scales),
                scalings[1]._replace(scales=model.reference_scales),
            )
        signal_count = sum(len(each.count) for each in self._input_moments)
        return SegmentedEngine(
            primary, reference, scalings, options, self._mains_frequencies, model, signal_count, self._events
        )

    def _create_channel_engines(
        self, primary: SampleSource, reference_indices: list[list[int]], models: Sequence[FittedModel]
    ) -> list[Engine]:
        shared_primary, moments = SharedSource(primary), self._input_moments
        shared_reference = shared_primary if self.reference is primary else SharedSource(self.reference)
        return [
            self._create_engine(
                SharedColumns(shared_primary, [channel]),
                SharedColumns(shared_reference, indices),
                InputMoments(moments.primary.select([channel]), moments.reference.select(indices)),
                *models[channel : channel + 1],
            )
            for channel, indices in enumerate(reference_indices)
        ]

    def get_models(self) -> list[FittedModel]:
        """Return what has been fitted. For a causal engine, that is its last path."""
        models = []
        for engine in self._engines:
            if isinstance(engine, SegmentedEngine):
                models.append(engine.model)
            else:
                paths = [replace(path, weights=path.weights[-1:], times=path.times[-1:]) for path in engine.paths]
                models.append(FittedModel(paths, Leakage.make_empty(), np.zeros(0), np.zeros(0)))
        return [model._replace(alignment=self.alignment) for model in models]

    @property
    def primary_scales(self) -> Array:
        return Scaling.from_moments(self._input_moments.primary).scales

    def __iter__(self) -> Iterator[CleanedBlock]:
        start = 0
        blocks = iter(self._engine)
        if self._is_suppressing and (self._method is not None or not self._is_live):  # a Canceller has its own
            blocks = iter_suppressed_blocks(self._engine, self.reference, self._reference_indices, self.options.fs or 0)
        for primary, interference in blocks:
            cleaned = np.empty(primary.shape, self.dtype)
            block_size = max(_CACHE_BLOCK_ELEMENT_COUNT // primary.shape[1], 1)
            for rows in itertools.starmap(slice, iter_block_ranges(len(primary), 1, block_size)):
                subtract_columns(primary[rows], interference[rows], cleaned[rows])
                self._cleaned_moments.add_block(cleaned[rows])
            uncleaned = self._compute_uncleaned_mask(start, start + len(cleaned))
            self._uncleaned_count += int(np.count_nonzero(uncleaned))
            yield CleanedBlock(start, primary, cleaned, uncleaned)
            start += len(cleaned)

    def build_report(self, breakdown: Breakdown | None = None) -> Report:
        input_stds, cleaned_stds = self._input_moments.primary.std, self._cleaned_moments.std
        units = np.maximum(input_stds, np.finfo(float).tiny)  # so that no square underflows
        removed_db = map(compute_ratio_db, (input_stds / units) ** 2, (cleaned_stds / units) ** 2, strict=True)
        paths = [self.alignment.restore_delay(path) for path in self._engine.paths]
        channel_results = zip(removed_db, paths, self._engine.hums, strict=True)
        events = self._engine.event_report if isinstance(self._engine, SegmentedEngine) else None
        has_events = [bool(events and events.is_in_channel(index)) for index in range(len(units))]
        channels = tuple(
            ChannelReport(db if path.taps or hums or has_event else 0.0, path, tuple(hums), has_event)
            for (db, path, hums), has_event in zip(channel_results, has_events, strict=True)
        )
        method = self._engine.name
        if self._mask_pipeline:
            method = f"{self._mask_pipeline._engine.name}, fitted to the selected samples"
        dead = {finding.signal_index: finding for finding in self._find_dead_references()}
        others = (each for each in self._engine.findings if each.is_about_primary or each.signal_index not in dead)
        findings = (*dead.values(), *others)
        pairing: Pairing | None = None
        if isinstance(self._engine, ChannelwiseEngine):
            pairing = "paired" if self._is_paired else "crosstalk"
        fs = self.options.fs
        notes = self.alignment.format_notes(fs, has_path=any(path.taps for path in paths))
        return Report(
            self.sample_count,
            fs,
            method,
            channels,
            self._uncleaned_count,
            findings,
            pairing,
            breakdown,
            bool(self._mains_frequencies),
            events,
            tuple(notes),
            self._is_suppressing,
        )

    def _find_dead_references(self) -> list[Finding]:
        """Return the references that are missing or constant; for a user's filter, a constant one is a bias input."""
        moments = self._input_moments.reference
        is_missing = moments.count < MIN_SAMPLE_COUNT
        is_flat = moments.is_flat & ~is_missing & (self._method is None)
        missing = [Finding("missing", index) for index in np.flatnonzero(is_missing).tolist()]
        return missing + [Finding("flat", index) for index in np.flatnonzero(is_flat).tolist()]

    def _compute_uncleaned_mask(self, start: int, stop: int) -> Array:
        """Return, for each sample from `start` to `stop`, whether a reference gap is within the path's delays."""
        finite_counts = self._input_moments.reference.count
        if (finite_counts == self.sample_count).all():
            return np.zeros(stop - start, bool)
        paths = [path for path in self._engine.paths if path.taps]
        min_delay = min((path.delay for path in paths), default=0)
        max_delay = max((path.delay + path.taps - 1 for path in paths), default=0)
        # A reference with too few finite samples is ignored, not treated as one long gap.
        is_used = finite_counts >= MIN_SAMPLE_COUNT
        used_columns = is_used if is_used.any() else slice(None)
        is_missing = ~np.isfinite(
            read_block(self._reference_with_gaps, start - max_delay, stop - min_delay, 0)[:, used_columns]
        ).all(axis=1)
        missing_counts = np.concatenate([[0], np.cumsum(is_missing)])
        is_uncleaned: Array = missing_counts[max_delay - min_delay + 1 :] > missing_counts[: stop - start]
        return is_uncleaned

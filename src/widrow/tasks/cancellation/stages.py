"""The stages of offline cancellation, run in order on one segment."""

import functools
from copy import replace
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.engine import EngineOptions, Finding, Path
from widrow.tasks.cancellation.estimator import ChannelEstimate, Segment
from widrow.tasks.cancellation.faults import (
    Fault,
    apply_repairs,
    find_constant_runs,
    fit_trend,
    get_min_constant_length,
    remove_drift,
    repair_events,
)
from widrow.tasks.cancellation.leakage.average import find_average_references, split_local_events
from widrow.tasks.cancellation.leakage.model import Leakage, find_suspect_references
from widrow.tasks.cancellation.model import FittedModel, Scaling
from widrow.tasks.cancellation.nonlinear.leakage import is_leakage_refuted
from widrow.tasks.cancellation.nonlinear.offline import NonlinearStage, PathFit, apply_transform
from widrow.tasks.cancellation.preprocess import (
    StandardizedReferences,
    StandardizedSignal,
    copy_to_padded_rows,
    get_segment_lengths,
)
from widrow.tasks.cancellation.selection import apply_path, select_estimate
from widrow.tasks.cancellation.threads import limit_blas_threads, map_on_threads
from widrow.tasks.cancellation.trend import fit_common_trend
from widrow.tasks.cancellation.validate import confirm_faults, is_offset_supported
from widrow.validation import Array


class ChannelResult(NamedTuple):
    """The result for one channel of one segment, in the signals' units."""

    path: Path  # for the summary
    fixed_path: Path  # from the leakage-free references, for other data
    method: str
    findings: list[Finding]


class SegmentStages:
    """Cancels the segments of one recording in turn. With a `model`, it applies that instead of fitting paths."""

    def __init__(
        self,
        options: EngineOptions,
        scalings: tuple[Scaling, Scaling],
        model: FittedModel | None,
    ) -> None:
        """`scalings` are those of the primary and of the reference, over the whole recording."""
        self.options, self.model = options, model
        self.primary_scaling, self.reference_scaling = scalings
        self.leakage = model.leakage if model else Leakage.make_empty()

    def process(
        self, primary: Array, reference: Array, splices: list[int], *, is_whole: bool
    ) -> tuple[Array, list[ChannelResult]]:
        """Return the interference with a row for each column of `primary`, and the results.

        `splices` are the discontinuities as rows of `reference`, and `is_whole` is whether it is the whole recording.
        """
        dtype = complex if "c" in (primary.dtype.kind, reference.dtype.kind) else float
        channels = copy_to_padded_rows(primary, get_segment_lengths(len(primary), self.options).padded, dtype)
        references = self.reference_scaling.normalize(copy_to_padded_rows(reference, len(reference), dtype))
        with limit_blas_threads():
            run = _SegmentRun(self, channels, references, splices, is_whole)
            return run.primaries, map_on_threads(run.process_channel, range(len(channels)))


class _SegmentRun:
    """The stages that all channels share, and then those of each. A row of `primaries` becomes its interference."""

    def __init__(
        self, stages: SegmentStages, channels: Array, references: Array, splices: list[int], is_whole: bool
    ) -> None:
        self.stages, self.options, self.channels, self.is_whole = stages, stages.options, channels, is_whole
        self.sample_count = references.shape[1]
        self.primaries = channels[:, : self.sample_count]
        self.unrepaired, self.references = references, references.copy()
        is_tested = self.options.signal_leakage is not False
        self.average_factors = find_average_references(references, self.primaries) if is_tested else {}
        if self.average_factors:
            self.averaged_primaries, events = split_local_events(self.primaries)
            for index, factor in self.average_factors.items():
                self.unrepaired[index] = self.references[index] = references[index] - factor * events.sum(axis=0)
        fs = self.options.fs
        self.faults = [
            fault for index, row in enumerate(self.references) for fault in repair_events(row, index, fs, splices)
        ]
        self.trends = {index: trend for index, row in enumerate(self.references) if (trend := fit_trend(row))}
        if not self.options.common_trend:
            self.faults += remove_drift(self.references, self.trends, self.primaries)
        self.constant_runs = [self._mask_constant_runs(row) for row in self.primaries]
        self.source_faults: list[Fault] = []  # in references that sources replace, so that no path can test them
        self.images = self._separate_leakage()
        self.segment = self._make_segment(self.references)
        has_leakage = self.average_factors or stages.leakage.get_reference_indices()
        self.nonlinear_stage = NonlinearStage(self.references, self.options, has_leakage=bool(has_leakage))

    def _make_segment(self, references: Array) -> Segment:
        scaling = self.stages.reference_scaling
        standardized = StandardizedReferences(references, -scaling.offsets / scaling.scales, self.channels.shape[1])
        return Segment(standardized, self.options)

    def _mask_constant_runs(self, primary: Array) -> list[slice]:
        """Make a gap wherever the primary is constant although a reference is not, since its sensor is then off."""
        runs = find_constant_runs(primary, get_min_constant_length(self.options.fs))
        if len(self.references):
            runs = [rows for rows in runs if np.nan_to_num(np.diff(self.references[:, rows])).any()]
        for rows in runs:
            primary[rows] = np.nan
        return runs

    def _separate_leakage(self) -> Array | None:
        """Update the model of leakage. If it is instantaneous, subtract and return each primary's part."""
        stages, reference_count = self.stages, len(self.references)

        @functools.cache
        def get_signals() -> Array:
            return np.concatenate([self.references, stages.primary_scaling.normalize(self.primaries.copy())])

        is_suspect = find_suspect_references(self.references, self.options)
        is_suspect[list(self.average_factors)] = False
        if is_suspect.any() and not stages.model:
            leakage = stages.leakage.refit(get_signals(), is_suspect, self.options)
            new_model = None if stages.leakage.instantaneous else leakage.instantaneous
            if not (new_model and is_leakage_refuted(get_signals(), new_model.is_explained, self.options)):
                stages.leakage = leakage
        if not (model := stages.leakage.instantaneous):
            return None
        reference_images, images = np.split(stages.leakage.estimate_images(get_signals()), [reference_count])
        self.references -= reference_images
        self.unrepaired -= reference_images
        self.references[model.is_explained] = self.unrepaired[model.is_explained] = 0
        self.source_faults = [fault for fault in self.faults if model.is_explained[fault.reference_index]]
        self.faults = [fault for fault in self.faults if not model.is_explained[fault.reference_index]]
        images *= stages.primary_scaling.scales[:, np.newaxis]
        self.primaries -= images
        return np.asarray(images)

    def process_channel(self, channel: int) -> ChannelResult:
        stages, segment, unrepaired = self.stages, self.segment, self.unrepaired
        if (references := self._remove_own_signal(channel)) is not self.references:
            unrepaired = unrepaired + np.nan_to_num(references - self.references)
            segment = self._make_segment(references)
        primary = StandardizedSignal(self.channels[channel], self.sample_count)
        faults, estimate = self.faults, self._estimate(segment, primary, channel)
        if faults and primary.scale:
            faults = confirm_faults(primary, segment.references, estimate, faults, unrepaired)
            if len(faults) < len(self.faults):
                references = apply_repairs(unrepaired, faults)
                segment, estimate, _ = self._fit_path(primary, channel, references)
        segment, estimate, transform = self._transform_references(
            PathFit(segment, estimate), primary, channel, references
        )
        if self.options.common_trend and primary.scale and len(segment.references) and not stages.model:
            output, path = fit_common_trend(primary, segment.references.signals, estimate.interference)
            estimate = estimate.add_correction(output, path)
        findings = self._collect_findings(primary, estimate, faults, channel)
        return self._restore_units(PathFit(segment, estimate, transform), primary, channel, findings)

    def _fit_path(self, primary: StandardizedSignal, channel: int, references: Array) -> PathFit:
        segment = self._make_segment(references)
        return PathFit(segment, self._estimate(segment, primary, channel))

    def _transform_references(
        self, linear: PathFit, primary: StandardizedSignal, channel: int, references: Array
    ) -> PathFit:
        """Return the fit with curves and a carrier offset, if the evidence or the model has them."""
        fit_path = functools.partial(self._fit_path, primary, channel)
        if not (model := self.stages.model):
            return self.nonlinear_stage.improve_fit(linear, primary, references, fit_path)
        if not (transform := model.paths[channel].transform):
            return linear
        offsets, scales = self.stages.reference_scaling
        return apply_transform(transform.convert_units(-offsets / scales, 1 / scales), primary, references, fit_path)

    def _remove_own_signal(self, channel: int) -> Array:
        """Return the references without what leaks into them from this channel; the shared array if nothing does."""
        stages, references = self.stages, self.references
        if self.average_factors:
            references = references.copy()
            for index, factor in self.average_factors.items():
                references[index] -= factor * self.averaged_primaries[channel]
        if any(key[0] == channel for key in stages.leakage.convolutive):
            normalized = stages.primary_scaling.select([channel]).normalize(self.primaries[[channel]])[0]
            references = stages.leakage.clean_references(channel, normalized, references)
        return references

    def _estimate(self, segment: Segment, primary: StandardizedSignal, channel: int) -> ChannelEstimate:
        if not (model := self.stages.model):
            return select_estimate(segment, primary)
        path, references = model.paths[channel], segment.references
        scales = self.stages.reference_scaling.scales[references.is_active] * references.scales
        weights = path.weights[..., references.is_active] * scales / (primary.scale or 1)
        return apply_path(segment, primary, replace(path, weights=weights))

    def _collect_findings(
        self, primary: StandardizedSignal, estimate: ChannelEstimate, faults: list[Fault], channel: int
    ) -> list[Finding]:
        findings = [Finding("constant", channel, rows.start) for rows in self.constant_runs[channel]]
        findings += [
            Finding(fault.kind, fault.reference_index, fault.rows.start) for fault in faults + self.source_faults
        ]
        findings += [Finding("average", index) for index in self.average_factors]
        if estimate.coupling_samples:
            findings.append(Finding("coupling", channel, round(estimate.coupling_samples)))
        if self.trends and primary.scale and not self.options.common_trend:
            residual = np.where(primary.is_valid, primary.samples - estimate.interference, np.nan)
            if fit_trend(residual[: self.sample_count]):
                findings.append(Finding("trend", min(self.trends)))
        return findings

    def _restore_units(
        self, fit: PathFit, primary: StandardizedSignal, channel: int, findings: list[Finding]
    ) -> ChannelResult:
        """Write the interference to the row of `primaries`, and convert `fit` to the signals' units."""
        segment, estimate, transform = fit
        transform = transform and transform.convert_units(*self.stages.reference_scaling)
        references, scales = segment.references, self.stages.reference_scaling.scales

        def convert_path(path: Path) -> Path:
            weights = np.zeros((*path.weights.shape[:2], len(scales)), segment.dtype)
            weights[..., references.is_active] = path.weights * primary.scale / references.scales
            energies = np.zeros(len(scales))
            energies[references.is_active] = path.energies * primary.scale**2
            return replace(path, weights=weights / scales, energies=energies, transform=transform)

        path = convert_path(estimate.path)
        fixed_path = convert_path(estimate.get_fixed_path()) if estimate.correction or len(path.times) > 1 else path
        offset = self._estimate_offset(primary, estimate, fixed_path, channel)
        output, method = self.primaries[channel], estimate.method
        np.multiply(estimate.interference[: self.sample_count], primary.scale, out=output)
        if offset:
            output += offset
        path = path if path.taps else fixed_path
        if self.images is not None and self.images[channel].any():
            output += self.images[channel]
            path = path.add_fixed(self._get_source_path(channel, self.images[channel]))
            method = method if estimate.path.taps else "source separation"
        for rows in self.constant_runs[channel]:
            output[rows] = 0
        return ChannelResult(path, fixed_path, method, findings)

    def _estimate_offset(
        self, primary: StandardizedSignal, estimate: ChannelEstimate, path: Path, channel: int
    ) -> complex:
        """Return the response to this segment's reference means less the overall ones, which the fit excludes."""
        if self.is_whole or not path.taps or self.stages.leakage.convolutive:
            return 0
        gains = path.weights[0].sum(axis=0) * (path.transform.linear_gains if path.transform else 1)
        offset = gains @ (self._reference_means * self.stages.reference_scaling.scales)
        deviation = primary.mean - self.stages.primary_scaling.offsets[channel]
        is_supported = is_offset_supported(
            primary, estimate.interference, deviation / primary.scale, offset / primary.scale
        )
        return offset.item() if is_supported else 0

    @functools.cached_property
    def _reference_means(self) -> Array:
        is_finite = ~np.isnan(self.unrepaired)
        return np.asarray(self.unrepaired.sum(axis=1, where=is_finite) / np.maximum(is_finite.sum(axis=1), 1))

    def _get_source_path(self, channel: int, image: Array) -> Path:
        model, stages = self.stages.leakage.instantaneous, self.stages
        assert model
        path = model.get_path(channel, float(image @ image))
        return replace(
            path, weights=path.weights * stages.primary_scaling.scales[channel] / stages.reference_scaling.scales
        )

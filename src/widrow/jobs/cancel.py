"""Cancelling from file to file, in bounded memory."""

import contextlib
from collections.abc import Iterator, Sequence
from copy import replace
from dataclasses import dataclass, field
from pathlib import Path

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions, iter_block_slices
from widrow.io.formats import open_recording, write_blocks
from widrow.io.reader import ProgressCallback, Reader, ignore_progress
from widrow.jobs.events import select_events
from widrow.jobs.flags import add_flag_to_errors
from widrow.jobs.outputs import JobSummary, OutputFiles
from widrow.jobs.selection import ChannelSelection, parse_reference_file
from widrow.jobs.sources import ColumnSource
from widrow.mne_metadata import select_hum
from widrow.plots.figures import save_figure
from widrow.plots.overview import CancellationOverview
from widrow.plots.report import AudioExcerpt, write_report
from widrow.tasks.cancellation.bad_intervals import create_pipeline, mask_bad_samples
from widrow.tasks.cancellation.breakdown import BreakdownAccumulator
from widrow.tasks.cancellation.model import FittedModel
from widrow.tasks.cancellation.options import CancelOptions, get_apply_options
from widrow.tasks.cancellation.pipeline import CancellationPipeline
from widrow.tasks.formatting import format_rate
from widrow.validation import Array


@dataclass(frozen=True)
class CancelRequest:
    """The channel selectors and options of a `widrow cancel` command."""

    primary: Sequence[str] = ()
    reference: Sequence[str] = ()
    options: CancelOptions = field(default_factory=CancelOptions)
    sample_format: str | None = None
    fit_file: Path | None = None  # a recording with the same channels, on which the model is fitted

    def validate(self) -> None:
        """Raise `WidrowError` if the request has no source of interference, or none that `fit_file` can have."""
        has_references = self.reference or self.options.get("crosstalk")
        if not has_references and self.options.get("hum") is None and self.options.get("events") is None:
            raise WidrowError(
                "no interference specified: use --reference with the channels or the file that measure it. "
                "Without one, --hum auto removes mains hum, --events auto removes a heartbeat, "
                "--crosstalk removes each track from the others, "
                "and `widrow enhance` separates tones from broadband noise"
            )
        if self.fit_file and (not has_references or any(map(parse_reference_file, self.reference))):
            raise WidrowError("--fit-file requires references that are channels of both recordings, not separate files")

    def get_specified_options(self) -> dict[str, object]:
        """Return the options that differ from their defaults."""
        is_set = {name: value is not None and value is not False for name, value in self.options.items()}
        is_set |= {name: self.options.get(name) is not None for name in ("signal_leakage", "nonlinear")}
        return {name: value for name, value in self.options.items() if is_set[name]}

    def add_other_tracks(self, recording: Path, recordings: Sequence[Path]) -> CancelRequest:
        """Return the request for one of `recordings`. With `crosstalk`, the others are its references."""
        if not self.options.get("crosstalk"):
            return self
        return replace(self, reference=[*self.reference, *(str(path) for path in recordings if path != recording)])

    def get_settings(self) -> dict[str, object]:
        """Return the settings that were specified, for the HTML report."""
        from importlib.metadata import version

        settings = {"primary": ", ".join(self.primary), "reference": ", ".join(self.reference)}
        others = {"sample format": self.sample_format, "fit file": self.fit_file, "widrow": version("widrow")}
        return {
            name: value
            for name, value in (settings | self.get_specified_options() | others).items()
            if value not in (None, "")
        }


@add_flag_to_errors()  # a batch reports each file's error from a worker process
def cancel_file(
    path: Path, request: CancelRequest, outputs: OutputFiles, progress: ProgressCallback = ignore_progress
) -> JobSummary:
    """Clean the primaries of the recording at `path`, and write all its channels."""
    request.validate()
    outputs.check_writable([path])
    with contextlib.ExitStack() as exit_stack:
        reader = exit_stack.enter_context(
            open_recording(
                path, [*request.primary, *request.reference], fs=request.options.get("fs"), progress=progress
            )
        )
        selection = ChannelSelection.from_reader(reader, request.primary, request.reference)
        metadata = reader.metadata
        events = select_events(request.options.get("events"), reader)
        selection = replace(selection, primaries=events.exclude_trigger(selection.primaries))
        input_paths = [path, *(file.path for file in selection.files), *events.paths]
        input_paths += [request.fit_file] if request.fit_file else []
        outputs.check_writable(input_paths)
        if request.options.get("hum") is not None and not metadata.fs:
            raise WidrowError(f"--hum requires the sampling rate, which {path} does not specify; add --fs")
        primary = ColumnSource(reader, selection.primaries)
        references = selection.open_references(reader, exit_stack, progress)
        reference_names, notes = references.names, references.notes
        options, models = request.options | CancelOptions(fs=metadata.fs, events=events.events), []
        if request.fit_file:
            options, models = get_apply_options(options), _fit_other_file(request.fit_file, request, reader, progress)
        options["discontinuities"] = metadata.discontinuities
        options["hum"] = select_hum(options.get("hum"), metadata.line_frequency, metadata.fs)
        pipeline = create_pipeline(primary, references.stack_sources(), metadata.bad_intervals, options, models)
        if pipeline.alignment.is_identity and not pipeline.alignment.is_unmatched:
            notes += references.length_notes
        breakdown = BreakdownAccumulator(
            primary.shape[0], metadata.fs, pipeline.primary_scales, resolves_lines=options.get("hum") is not None
        )
        overview = (
            CancellationOverview(primary.shape, primary.dtype, metadata.fs) if outputs.plot or outputs.report else None
        )
        excerpt = AudioExcerpt.from_overview(overview) if overview and outputs.report else None
        collectors = [collector for collector in (breakdown, overview, excerpt) if collector]
        blocks = _iter_cleaned_blocks(reader, selection.primaries, pipeline, collectors, progress)
        with outputs.write_atomically(input_paths) as temporary_files:
            if temporary_files.output:
                notes += write_blocks(
                    temporary_files.output, metadata, blocks, WriteOptions(request.sample_format, clip=True)
                )
            for _ in blocks:  # run the generator if no writer has consumed it
                pass
            report = pipeline.build_report(breakdown.build_breakdown())
            names, units = metadata.get_names_and_units(selection.primaries)
            summary_data = report.as_dict(names, reference_names) | {"references": reference_names}
            summary = outputs.build_summary(
                report.text(names, reference_names), summary_data, [*metadata.notes, *events.notes, *notes]
            )
            if overview:
                from widrow.plots.cancellation import ChannelLabels, draw_overview

                figure = draw_overview(overview, report, ChannelLabels(names, units, reference_names))
                if temporary_files.plot:
                    save_figure(figure, temporary_files.plot)
                if temporary_files.report:
                    write_report(
                        temporary_files.report, path.name, summary.text, request.get_settings(), figure, excerpt
                    )
    return summary


def _fit_other_file(
    path: Path, request: CancelRequest, target: Reader, progress: ProgressCallback
) -> list[FittedModel]:
    """Return the models fitted to the recording at `path`, whose selected channels must match those of `target`."""
    with contextlib.ExitStack() as exit_stack:
        reader = exit_stack.enter_context(
            open_recording(
                path, [*request.primary, *request.reference], fs=request.options.get("fs"), progress=progress
            )
        )
        selection = ChannelSelection.from_reader(reader, request.primary, request.reference)
        reference = selection.open_references(reader, exit_stack, progress).stack_sources()
        descriptions = [_describe_signals(each, request) for each in (reader, target)]
        if descriptions[0] != descriptions[1]:
            raise WidrowError(f"--fit-file {path} has {descriptions[0]}, but {target.path} has {descriptions[1]}")
        options = request.options | CancelOptions(fs=reader.metadata.fs, hum=None, events=None)
        pipeline = create_pipeline(
            ColumnSource(reader, selection.primaries), reference, reader.metadata.bad_intervals, options
        )
        for block in pipeline:
            progress("Fitting", (block.start + len(block.cleaned)) / reader.shape[0])
        return pipeline.get_models()


def _describe_signals(reader: Reader, request: CancelRequest) -> str:
    """Return the names and units of the selected channels, and the sampling rate."""
    selection = ChannelSelection.from_reader(reader, request.primary, request.reference)
    names, units = reader.metadata.get_names_and_units([*selection.primaries, *selection.references])
    labels = (f"{name} ({unit})" if unit else name for name, unit in zip(names, units, strict=True))
    rate = format_rate(reader.metadata.fs, digits=3) if reader.metadata.fs else "an unknown rate"
    return f"{', '.join(labels)} at {rate}"


def _iter_cleaned_blocks(
    reader: Reader,
    primary_indices: list[int],
    pipeline: CancellationPipeline,
    collectors: Sequence[BreakdownAccumulator | CancellationOverview | AudioExcerpt],
    progress: ProgressCallback,
) -> Iterator[Array]:
    """Yield blocks of all channels with the primaries cleaned, and pass each pipeline block to `collectors`."""
    progress("Cancelling", 0)
    for block in pipeline:
        for collector in collectors:
            collector.add_block(
                block.primary, mask_bad_samples(block.cleaned, reader.metadata.bad_intervals, block.start)
            )
        end = block.start + len(block.cleaned)
        # A pipeline block is an entire segment, and writers copy their input, so yield smaller slices.
        for rows in iter_block_slices(end, reader.shape[1], block.start):
            output_block = reader[rows]
            output_block[:, primary_indices] = block.cleaned[rows.start - block.start : rows.stop - block.start]
            yield output_block
        del block  # free its memory before the next segment is fitted
        progress("Cancelling", end / reader.shape[0])

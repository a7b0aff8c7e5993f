"""Jobs that load an entire recording, run a task on it, and write a summary, a table and a plot."""

import contextlib
import copy
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import widrow
from widrow.errors import WidrowError
from widrow.io.channels import ChannelRole, format_channel_list, select_channels
from widrow.io.formats import Format, get_format, open_recording, write_recording
from widrow.io.reader import ProgressCallback, Reader, ignore_progress
from widrow.io.recording import Recording, make_recording
from widrow.io.tables.chronology import write_time_series
from widrow.io.tables.containers import get_text_name
from widrow.io.tables.passthrough import PassthroughColumns
from widrow.io.tables.reader import TableMetadata
from widrow.jobs.outputs import JobSummary, OutputFiles
from widrow.jobs.selection import ChannelSelection
from widrow.jobs.sources import StackedSource
from widrow.plots.figures import save_figure
from widrow.validation import Array, validate_integer, validate_real

_MAX_COVERAGE_LEVEL = 0.999  # probability


@dataclasses.dataclass(frozen=True)
class AnalysisJob:
    """The input and output files of one command, and its accumulated notes."""

    path: Path
    primary: Sequence[str]
    fs: float | None
    outputs: OutputFiles
    progress: ProgressCallback = ignore_progress
    extra_inputs: list[Path] = dataclasses.field(default_factory=list)  # never overwritten
    notes: list[str] = dataclasses.field(default_factory=list)
    exit_stack: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)  # closed by the caller

    def check_outputs(self, *extra_inputs: Path, saves_model: bool = False) -> None:
        """Register `extra_inputs`, and raise `WidrowError` if an output is unwritable or would overwrite an input.

        With `saves_model`, the output is the serialised result, so its suffix need not be a recording format.
        """
        self.extra_inputs.extend(extra_inputs)
        self.outputs.check_writable([self.path, *self.extra_inputs])
        if self.outputs.output and not saves_model:
            get_format(self.outputs.output)

    def open_input(self, path: Path, selectors: Sequence[str] = (), fs: float | None = None) -> Reader:
        """Open a recording. A table is read in chronological order, and without its totals."""
        reader = open_recording(path, selectors, fs, self.progress)
        table = reader.metadata.format_metadata
        if not isinstance(table, TableMetadata):
            return reader
        copy_path = Path(self.exit_stack.enter_context(tempfile.TemporaryDirectory()), get_text_name(path))
        self.exit_stack.callback(reader.close)
        if not (notes := write_time_series(table, copy_path)):
            return reader
        self.notes.extend(note if path == self.path else f"{path.name}: {note}" for note in notes)
        reader = open_recording(copy_path, selectors, fs, self.progress)
        reader.path = path  # for messages
        return reader

    def read_primary(self) -> Recording:
        """Read the selected channels of the recording."""
        self.check_outputs()
        recording = self._read_signals(self.path, self.primary, self.fs)
        self.notes.extend(recording.origin.notes if recording.origin else ())
        return recording

    def read_extra_input(self, path: Path) -> Recording:
        """Read all signal channels of an additional input file."""
        self.check_outputs(path)
        return self._read_signals(path, (), None)

    def resolve_data_path(self, path: Path) -> Path:
        """Return the path from which `open_input` reads the samples of `path`: itself, or its sorted copy."""
        if get_format(path) is not Format.TABLE:
            return path
        with self.open_input(path) as reader:
            table = reader.metadata.format_metadata
        return table.text_file.path if isinstance(table, TableMetadata) else path

    def _read_signals(self, path: Path, selectors: Sequence[str], fs: float | None) -> Recording:
        """Read the channels that match `selectors`, or all signal channels if `selectors` is empty."""
        with self.open_input(path, selectors, fs) as reader:
            channels = reader.metadata.channels
            selected_indices = (
                select_channels(channels, selectors, path)
                or reader.metadata.signal_indices
                or list(range(len(channels)))
            )
            reader.select_channel_rate(selected_indices)
            return make_recording(reader[:], reader.metadata, selected_indices)

    def write_outputs(
        self, result: Any, table: Recording | None, plot_options: dict[str, Any] | None = None, **names: Sequence[str]
    ) -> JobSummary:
        """Write `table`, or `result` if `table` is None, and the plot. `names` are the result's channel names."""
        with self.outputs.write_atomically([self.path, *self.extra_inputs]) as temporary_files:
            if temporary_files.output and table:
                self.notes.extend(write_recording(temporary_files.output, table))
            elif temporary_files.output:
                widrow.save(result, temporary_files.output)
            if temporary_files.plot:
                save_figure(widrow.plot(result, managed=False, **names, **(plot_options or {})), temporary_files.plot)
        return self.outputs.build_summary(result.text(**names), result.as_dict(**names), self.notes)


def predict_file(job: AnalysisJob, steps: int | None, level: float, **options: Any) -> JobSummary:
    """Run `widrow.predict`, and forecast `steps` samples with intervals of coverage probability `level`."""
    steps = None if steps is None else validate_integer("--forecast", steps, 1)
    plot_options = {
        "steps": steps,
        "level": validate_real("--level", level, 0, _MAX_COVERAGE_LEVEL, exclusive_minimum=True),
    }
    series = job.read_primary()
    result = widrow.predict(series.data, fs=series.fs, **options)
    components = {"": series.data, "predicted": result.predicted, "surprise": result.surprise}
    if steps is None:
        return job.write_outputs(
            result, _build_component_table(series, components), plot_options, names=series.channels
        )
    forecast = result.forecast(steps, level)
    forecast_components = {"predicted": forecast.values, "lower": forecast.lower, "upper": forecast.upper}
    past_padding = np.full_like(series.data, np.nan)
    future_padding = np.full_like(forecast.values, np.nan)
    components = {
        name: np.vstack([components.get(name, past_padding), forecast_components.get(name, future_padding)])
        for name in components | forecast_components
    }
    for name, value, lower, upper in zip(
        series.channels, *(component[-1] for component in forecast_components.values()), strict=True
    ):
        job.notes.append(
            f"Forecast of {name} at step {steps}: {value:.6g}, {100 * level:g}% from {lower:.6g} to {upper:.6g}."
        )
    summary = job.write_outputs(result, _build_component_table(series, components), plot_options, names=series.channels)
    for index, channel in enumerate(summary.data["channels"]):
        forecast_data = {name: getattr(forecast, name)[:, index].tolist() for name in ("values", "lower", "upper")}
        channel["forecast"] = forecast_data | {"level": level}
    return summary


def enhance_file(job: AnalysisJob, **options: Any) -> JobSummary:
    """Run `widrow.enhance`."""
    series = job.read_primary()
    result = widrow.enhance(series.data, fs=series.fs, **options)
    table = _build_component_table(series, {"periodic": result.periodic, "broadband": result.broadband})
    return job.write_outputs(result, table, names=series.channels)


def identify_file(job: AnalysisJob, reference: Sequence[str], inverse: bool, **options: Any) -> JobSummary:
    """Run `widrow.identify` from the `reference` channels and files to the primaries. The table has one row per tap."""
    if inverse and options["nonlinear"]:
        raise WidrowError(
            "--inverse cannot invert a nonlinear model; omit --nonlinear, or fit from the output to the input"
        )
    job.check_outputs()
    with contextlib.ExitStack() as exit_stack:
        reader = exit_stack.enter_context(job.open_input(job.path, [*job.primary, *reference], job.fs))
        if not reference:
            channel_list = format_channel_list(reader.metadata.channels)
            raise WidrowError(
                f"--reference is required: specify the system's input as a file, or select from {channel_list}"
            )
        selection = ChannelSelection.from_reader(reader, job.primary, reference)
        job.check_outputs(*(file.path for file in selection.files))
        files = [file._replace(path=job.resolve_data_path(file.path)) for file in selection.files]
        selection = copy.replace(selection, files=files)
        sources, input_names, notes, length_notes = selection.open_references(reader, exit_stack, job.progress)
        x = StackedSource(sources, reader.shape[0])[:]
        d = make_recording(reader[:], reader.metadata, selection.primaries)
    job.notes.extend([*reader.metadata.notes, *notes, *length_notes])
    result = widrow.identify(x, d.data, fs=d.fs, **options)
    weights = result.weights
    if job.outputs.output and any(result.nonlinear):
        job.notes.append("The output has only the linear part of the model; --json gives the nonlinear part.")
    path_names = [f"{source} to {target}" for source in input_names for target in d.channels]
    if inverse:
        inverse_filter = result.inverse()
        weights = inverse_filter.weights
        path_names = [f"{source} to {target}" for source in d.channels for target in input_names]
        job.notes.append(repr(inverse_filter))
    table = Recording(weights.reshape(len(weights), -1), d.fs, path_names)
    summary = job.write_outputs(result, table, names=d.channels, references=input_names)
    if inverse:
        summary.data["inverse"] = {
            "taps": len(weights),
            "delay": inverse_filter.delay,
            "error_db": inverse_filter.error_db,
        }
    return summary


def equalize_file(job: AnalysisJob, constellation: str, training: Path | None, **options: Any) -> JobSummary:
    """Run `widrow.equalize`. `constellation` is a name, or the path of a file of constellation points."""
    received = job.read_primary()
    constellation_path = Path(constellation)
    result = widrow.equalize(
        _extract_signal(received, job.path),
        _extract_signal(job.read_extra_input(constellation_path), constellation_path)
        if constellation_path.suffix
        else constellation,
        _extract_signal(job.read_extra_input(training), training) if training else None,
        fs=received.fs,
        **options,
    )
    components = {"soft": result.soft, "symbol": result.symbols}
    if np.iscomplexobj(result.soft):
        iq_extractors = {"I": np.real, "Q": np.imag}
        components = {
            f"{name} {iq_name}": np.where(np.isnan(component), np.nan, extract_part(component))
            for name, component in components.items()
            for iq_name, extract_part in iq_extractors.items()
        }
    samples_per_symbol = result.samples_per_symbol
    table = Recording(
        np.column_stack(list(components.values())), received.fs and received.fs / samples_per_symbol, list(components)
    )
    if not result._is_resampled:  # otherwise no row of the input corresponds to a symbol
        row_step = int(samples_per_symbol)
        attach_passthrough_columns(table, received, max(result.delay or 0, 0) * row_step, row_step)
    return job.write_outputs(result, table)


def attach_passthrough_columns(
    table: Recording, source: Recording, first_row: int = 0, row_step: int = 1, *, appends_signals: bool = False
) -> Recording:
    """Attach the non-signal columns of the file of `source` to `table`, and return `table`.

    Row k of `table` corresponds to row `first_row + k * row_step` of that file. With `appends_signals`, the signals
    that are not in `source` are copied too, after the channels of `table`.
    """
    origin = source.origin
    if origin and isinstance(origin.format_metadata, TableMetadata):
        other_indices = [index for index, name in enumerate(origin.channels) if name not in source.channels]
        leading_indices = [index for index in other_indices if origin.roles[index] is not ChannelRole.SIGNAL]
        passthrough = PassthroughColumns.from_table(origin.format_metadata, leading_indices, first_row, row_step)
        if appends_signals:
            channel_columns = origin.format_metadata.channel_columns
            trailing = [channel_columns[index] for index in other_indices if index not in leading_indices]
            passthrough = passthrough._replace(columns=passthrough.columns + trailing, trailing_count=len(trailing))
        table.origin = copy.replace(origin, fs=table.fs, format_metadata=passthrough)
    return table


def _build_component_table(series: Recording, components: dict[str, Array]) -> Recording:
    """Return a recording with one column for each channel and component, grouped by channel."""
    names = [f"{channel} {component}".strip() for channel in series.channels for component in components]
    units = ["" if component == "surprise" else unit for unit in series.units for component in components]
    data = np.stack(list(components.values()), axis=-1)
    return attach_passthrough_columns(Recording(data.reshape(len(data), -1), series.fs, names, units), series)


def _extract_signal(recording: Recording, path: Path) -> Array:
    """Return one channel unchanged, or two channels combined as I + jQ."""
    if len(recording.channels) > 2:
        raise WidrowError(
            f"{path} must contain one channel, or I and Q; it has {format_channel_list(recording.channels)}"
        )
    data = recording.data
    return data[:, 0] if len(recording.channels) == 1 else data[:, 0] + 1j * data[:, 1]

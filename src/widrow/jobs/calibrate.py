"""Calibrating the sensor in a recording, or applying a saved calibration to it."""

import copy
from pathlib import Path

import numpy as np

import widrow
from widrow.errors import WidrowError
from widrow.io.channels import format_channel_list, make_default_channel_names, select_channels
from widrow.io.formats import Format, get_format
from widrow.io.reader import RecordingMetadata
from widrow.io.recording import Recording, make_recording
from widrow.io.tables.reader import TableMetadata
from widrow.jobs.analysis import AnalysisJob, attach_passthrough_columns
from widrow.jobs.headings import normalize_heading
from widrow.jobs.outputs import JobSummary
from widrow.labels import find_label_order
from widrow.tasks.calibration.result import Calibration
from widrow.validation import Array, validate_real

# The calibrated magnitude of some readings must be within this ratio of `norm`. The Earth's field varies more.
_MAX_MAGNITUDE_RATIO_BY_SENSOR = {"accelerometer": 1.25, "magnetometer": 3}
_MIN_PLAUSIBLE_FRACTION = 0.05  # of the readings; the others may be in motion


def calibrate_file(
    job: AnalysisJob, using: Path | None, poses: bool, sensor: str | None, norm: float | None
) -> JobSummary:
    """Run `widrow.calibrate`, or load the calibration from `using`. A .json output stores the calibration."""
    saves_model = bool(job.outputs.output and job.outputs.output.suffix.lower() == ".json")
    job.check_outputs(*[using] if using else [], saves_model=saves_model)
    calibration = _load_calibration(using, sensor, norm) if using else None
    with job.open_input(job.path, job.primary, job.fs) as reader:
        indices = _select_axes(reader.metadata, job, calibration)
        reader.select_channel_rate(indices)
        recording = make_recording(reader[:], reader.metadata)
    job.notes.extend(reader.metadata.notes)
    readings = recording.data[:, indices]
    names, units = reader.metadata.get_names_and_units(indices)
    if calibration:
        _check_units(calibration, readings, units, job.path)
        job.notes.append(f"These constants are from {using}.")
    else:
        fs = None if poses else recording.fs
        calibration = widrow.calibrate(readings, sensor or "accelerometer", fs, 1 if norm is None else norm)
        calibration.axes = names if _has_channel_names(reader.metadata) else None
        calibration.units = units
    if saves_model or not job.outputs.output:
        return job.write_outputs(calibration, None)
    return job.write_outputs(
        calibration, _build_output(recording, indices, calibration.apply(readings), job.outputs.output)
    )


def _load_calibration(path: Path, sensor: str | None, norm: float | None) -> Calibration:
    """Return the calibration saved at `path`, rescaled to `norm`."""
    model = widrow.load(path)
    calibration = model.calibration if isinstance(model, widrow.Calibrator) else model
    if not isinstance(calibration, Calibration):
        raise WidrowError(
            f"{path} contains a {type(model).__name__}; widrow calibrate -o NAME.json saves a calibration"
        )
    if sensor not in (None, calibration.sensor):
        raise WidrowError(f"--sensor is {sensor}, but {path} is for the {calibration.sensor}; omit --sensor")
    norm = calibration.norm if norm is None else validate_real("--norm", norm, exclusive_minimum=True)
    return copy.replace(calibration, matrix=calibration.matrix * (norm / calibration.norm), norm=norm)


def _has_channel_names(metadata: RecordingMetadata) -> bool:
    return metadata.channels != make_default_channel_names(len(metadata.channels))


def _select_axes(metadata: RecordingMetadata, job: AnalysisJob, calibration: Calibration | None) -> list[int]:
    """Return the indices of the three channels, in the order of the axes of any saved `calibration`."""
    channels = metadata.channels
    indices = select_channels(channels, job.primary, job.path) or metadata.signal_indices or list(range(len(channels)))
    if calibration and calibration.axes and _has_channel_names(metadata):
        indices = indices if job.primary else list(range(len(channels)))
        spellings = {normalize_heading(axis)[0]: axis for axis in calibration.axes}
        names = [spellings.get(normalize_heading(channels[index])[0], channels[index]) for index in indices]
        indices = [indices[index] for index in find_label_order(str(job.path), names, calibration.axes) or range(3)]
    if len(indices) != 3:
        selection = format_channel_list([channels[index] for index in indices])
        raise WidrowError(f"--primary must select the x, y and z channels of one sensor; got {selection}")
    return indices


def _check_units(calibration: Calibration, readings: Array, units: list[str], path: Path) -> None:
    """Raise `WidrowError` if the stated units or the magnitudes of `readings` differ from those of the calibration."""
    remedy = "convert the readings, or calibrate with a recording made with the same settings"
    for unit, expected_unit in zip(units, calibration.units or units, strict=True):
        if unit and expected_unit and normalize_heading(f"x [{unit}]") != normalize_heading(f"x [{expected_unit}]"):
            raise WidrowError(f"the calibration is for readings in {expected_unit}, but {path} has {unit}; {remedy}")
    magnitudes = np.linalg.norm(calibration.apply(readings), axis=1) / calibration.norm
    magnitudes = magnitudes[np.isfinite(magnitudes)]
    ratio = _MAX_MAGNITUDE_RATIO_BY_SENSOR[calibration.sensor]
    if len(magnitudes) and np.mean((1 / ratio < magnitudes) & (magnitudes < ratio)) < _MIN_PLAUSIBLE_FRACTION:
        raise WidrowError(
            f"the calibrated magnitude of {path} would be {np.median(magnitudes):.3g} times the norm, so its units or "
            f"its sensor's range differ from those of the calibration; {remedy}"
        )


def _build_output(recording: Recording, indices: list[int], calibrated: Array, output: Path) -> Recording:
    """Return the calibrated channels with all the others. Between tables, the others are copied as text."""
    recording.data[:, indices] = calibrated
    units = ["" if index in indices else unit for index, unit in enumerate(recording.units)]
    result = Recording(recording.data, recording.fs, recording.channels, units)
    origin = recording.origin
    if not (origin and isinstance(origin.format_metadata, TableMetadata) and get_format(output) is Format.TABLE):
        return attach_passthrough_columns(result, recording)
    axes = make_recording(recording.data, origin, sorted(indices))
    result = Recording(axes.data, axes.fs, axes.channels)
    return attach_passthrough_columns(result, axes, appends_signals=True)

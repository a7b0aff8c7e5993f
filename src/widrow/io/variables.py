"""The named arrays of a MATLAB or NumPy file, presented as one recording."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions, concatenate_blocks
from widrow.io.channels import fill_missing_names
from widrow.io.notes import Note
from widrow.io.pcm import DtypeConverter
from widrow.io.reader import MAX_CHANNEL_COUNT, Reader, RecordingMetadata
from widrow.io.signal_variables import VariableInfo, find_signal_variables, get_field_name, is_selected, is_time_vector
from widrow.validation import Array, get_working_dtype

_RATE_VARIABLE = re.compile(r"(?i)fs|sr|srate|sfreq|fsample|rate|samp(le|ling)?_?(rate|freq(uency)?)")
_NAMES_VARIABLE = re.compile(r"(?i)colheaders|labels?|names|channels|ch(annel)?_?(names|labels)")
_UNITS_VARIABLE = re.compile(r"(?i)units?")
_SUBSCRIPT = re.compile(r"[({]\d+[)}]")
_MAX_LISTED_VARIABLES = 20
_MAX_STEP_RATIO = 1.5  # largest over smallest step of a uniform time vector


class VariablesMetadata(NamedTuple):
    """The properties needed to write a file in the layout of the input."""

    suffix: str
    original: Any  # the format module's copy of the input, in which the variables are replaced
    arrays: Mapping[str, Array]
    channel_variables: list[VariableInfo]
    metadata: RecordingMetadata

    def build_replacements(self, blocks: Iterable[Array], options: WriteOptions) -> tuple[dict[str, Array], list[str]]:
        """Return the channel variables filled from `blocks`, in their original shapes and dtypes, and any notes."""
        data = concatenate_blocks(blocks, self.metadata.sample_count)
        variables = {}
        notes = []
        for variable in self.channel_variables:
            original = variable.to_columns(self.arrays[variable.name])
            converter = DtypeConverter(original.dtype, clip=options.clip)
            variables[variable.name] = variable.from_columns(converter(data[:, : variable.channel_count], original))
            data = data[:, variable.channel_count :]
            notes += converter.notes
        return variables, notes


def get_compatible_metadata(path: Path, metadata: RecordingMetadata, options: WriteOptions) -> VariablesMetadata | None:
    """Return the input's format metadata if the recording can be written in the same layout, or else None."""
    format_metadata = metadata.format_metadata
    if not isinstance(format_metadata, VariablesMetadata) or format_metadata.suffix != path.suffix.lower():
        return None
    original = format_metadata.metadata
    is_same_shape = (original.sample_count, original.channels) == (metadata.sample_count, metadata.channels)
    return format_metadata if is_same_shape and not options.rate_changed else None


def build_variables(
    metadata: RecordingMetadata, blocks: Iterable[Array], order: Literal["C", "F"] = "C"
) -> tuple[dict[str, Array], list[str]]:
    """Return the variables for a file in widrow's default layout, and notes on any information lost."""
    data = concatenate_blocks(blocks, metadata.sample_count, order=order)
    variables = {"data": data, "channels": np.array(metadata.channels)}
    if any(metadata.units):
        variables["units"] = np.array(metadata.units)
    if metadata.fs:
        variables["fs"] = np.array(metadata.fs)
    return variables, metadata.format_loss_notes("the new file")


class VariablesReader(Reader):
    """Reads the signal variables as channels. Other variables may give the rate, the names and the units."""

    def __init__(
        self, path: Path, arrays: Mapping[str, Array], description: str, selectors: Sequence[str], original: Any = None
    ) -> None:
        self.path = path
        self._variables = arrays
        all_labels = [label for labels in _group_strings(arrays, _NAMES_VARIABLE) for label in labels]
        selectors = [selector for selector in selectors if not is_selected(all_labels, [selector])]
        signals = self._channel_variables = find_signal_variables(path, arrays, selectors)
        self.dtype = get_working_dtype(*(arrays[variable.name].dtype for variable in signals))
        if (channel_count := sum(variable.channel_count for variable in signals)) > MAX_CHANNEL_COUNT:
            raise WidrowError(f"{path} has {channel_count:,} channels, over the limit of {MAX_CHANNEL_COUNT:,}")
        related_arrays = _find_related_arrays(signals[0], arrays)
        names = [name for variable in signals for name in variable.channel_names]
        if not is_selected(names, selectors):
            labels = _find_strings(related_arrays, _NAMES_VARIABLE, channel_count)
            names = labels or (names if len(signals) > 1 else [""] * channel_count)
        fs, rate_source, notes = _find_rate(related_arrays, signals)
        signal_names = {variable.name for variable in signals}
        unused_names = [name for name in arrays if name not in signal_names and arrays[name].dtype.kind != "U"]
        unused_names = [name for name in unused_names if not _RATE_VARIABLE.fullmatch(get_field_name(name))]
        other_names = dict.fromkeys(_SUBSCRIPT.split(name)[0] for name in unused_names)
        carried = [f"the variables {', '.join(list(other_names)[:_MAX_LISTED_VARIABLES])}"] if other_names else []
        carried += [f"the last digits of {name}" for name in sorted(signal_names) if _exceeds_float64(arrays[name])]
        if any(variable.time_axis and variable.channel_count > 1 for variable in signals):
            description += ", channels in rows"
        metadata = RecordingMetadata(
            signals[0].sample_count,
            fs,
            fill_missing_names(names),
            tuple(_find_strings(related_arrays, _UNITS_VARIABLE, channel_count) or [""] * channel_count),
            format_description=description,
            rate_source=rate_source,
            carried=tuple(carried),
            notes=notes,
        )
        self._format_metadata = VariablesMetadata(path.suffix.lower(), original, arrays, signals, metadata)
        self.metadata = copy.replace(metadata, format_metadata=self._format_metadata)

    def _read(self, start: int, stop: int) -> Array:
        parts = [signal.to_columns(self._variables[signal.name])[start:stop] for signal in self._channel_variables]
        return np.asarray(np.concatenate(parts, axis=1, dtype=self.dtype))

    def detach(self) -> tuple[Array, VariablesMetadata]:
        if len(self._channel_variables) > 1:
            return self[:], self._format_metadata
        (variable,) = self._channel_variables  # no copy is needed, since writing replaces this variable
        data = variable.to_columns(self._variables[variable.name])
        return np.require(data, self.dtype, ["W", "E"]), self._format_metadata


def _exceeds_float64(array: Array) -> bool:
    return array.dtype.kind in "iu" and array.itemsize == 8 and max(int(array.max()), -int(array.min())) > 2**53


def _find_related_arrays(signal: VariableInfo, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Return the arrays that may describe `signal`, starting with those in the same structure."""
    prefix = signal.name.removesuffix(get_field_name(signal.name))
    if signal.is_in_known_structure:  # nested fields, such as hdr.Fs, describe the unprocessed recording
        pattern = re.compile(re.escape(prefix) + r"(chanlocs[^.]*\.)?[^.]*")
        return {name: array for name, array in arrays.items() if pattern.fullmatch(name)}
    return dict(sorted(arrays.items(), key=lambda item: (not item[0].startswith(prefix), item[0].count("."))))


def _find_strings(arrays: Mapping[str, Array], name_pattern: re.Pattern[str], channel_count: int) -> list[str]:
    """Return the first text, cell or structure array with a matching name and one string per channel, or []."""
    return next((strings for strings in _group_strings(arrays, name_pattern) if len(strings) == channel_count), [])


def _group_strings(arrays: Mapping[str, Array], name_pattern: re.Pattern[str]) -> Iterable[list[str]]:
    strings_by_name: dict[str, list[str]] = {}
    for name, array in arrays.items():
        if array.dtype.kind == "U" and name_pattern.fullmatch(get_field_name(base_name := _SUBSCRIPT.sub("", name))):
            strings_by_name.setdefault(base_name, []).extend(str(text).strip().strip('"') for text in array.flat)
    return strings_by_name.values()


def _find_rate(arrays: Mapping[str, Array], signals: list[VariableInfo]) -> tuple[float | None, str, tuple[str, ...]]:
    """Return the sampling rate, its source, and any notes."""
    for name, array in arrays.items():
        is_rate = _RATE_VARIABLE.fullmatch(get_field_name(name)) and array.size == 1 and array.dtype.kind in "iuf"
        if is_rate and 0 < array.item() < np.inf:
            return float(array.item()), f"from the variable {name}", ()
    for name, array in arrays.items():
        if array.size == signals[0].sample_count and name != signals[0].name and is_time_vector(name, arrays):
            times = array.astype(float).ravel()
            with np.errstate(all="ignore"):
                steps = np.diff(times)
                if 0 < steps.max() < _MAX_STEP_RATIO * steps.min() and np.any(times != np.rint(times)):
                    return float(f"{1 / steps.mean():.7g}"), f"from the variable {name}", ()
            note = Note(f"The variable {name} is not evenly spaced in seconds, so the rate is unknown.", "fs")
            return None, "", (note,)
    return None, "", ()

"""Deciding which arrays of a MATLAB or NumPy file are the signals. An ambiguous file raises an error."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.channels import match_selector, split_selectors
from widrow.validation import Array

_MAX_LISTED_VARIABLES = 20
_TIME_FIELD = re.compile(r"(?i)t|tm|time(\{\d+\})?")
# The signal fields of a FieldTrip and an EEGLAB structure, by a field that identifies the structure.
_STRUCTURE_FIELDS = {"label{1}": re.compile(r"trial(\{\d+\})?|avg"), "nbchan": re.compile("data")}
# Another array could be the signal if it has this length, or this size and a tenth of the size of the longest arrays.
_MIN_RIVAL_LENGTH = 1000
_MIN_RIVAL_SIZE = 256


class VariableInfo(NamedTuple):
    """A vector or matrix of channels."""

    name: str
    shape: tuple[int, ...]
    is_in_known_structure: bool  # of FieldTrip or EEGLAB, which store channels in rows

    @property
    def time_axis(self) -> int:
        return 1 if self.is_in_known_structure else int(np.argmax(self.shape))

    @property
    def sample_count(self) -> int:
        return self.shape[self.time_axis]

    @property
    def channel_count(self) -> int:
        return math.prod(self.shape) // self.sample_count

    @property
    def channel_names(self) -> list[str]:
        if self.channel_count == 1:
            return [self.name]
        return [f"{self.name}_{index + 1}" for index in range(self.channel_count)]

    def to_columns(self, array: Array) -> Array:
        return np.moveaxis(array, self.time_axis, 0).reshape(-1, self.channel_count)

    def from_columns(self, columns: Array) -> Array:
        return (columns.T if self.time_axis else columns).reshape(self.shape)


def find_signal_variables(path: Path, arrays: Mapping[str, Array], selectors: Sequence[str]) -> list[VariableInfo]:
    """Return the variables that `selectors` name, or the signal field of a known structure, or the longest arrays."""
    structure_names = [name for name in arrays if _is_structure_signal(name, arrays)]
    candidates = [
        VariableInfo(name, array.shape, name in structure_names)
        for name, array in arrays.items()
        if array.dtype.kind in "biufc" and array.size > 1 and sum(size > 1 for size in array.shape) <= 2
    ]
    candidates = [variable for variable in candidates if not is_time_vector(variable.name, arrays)] or candidates
    named = [variable for variable in candidates if is_selected(variable.channel_names, selectors)]
    if structure_names and not named:
        signals = [variable for variable in candidates if [variable.name] == structure_names]
    else:
        # The members of a cell or structure array may be trials or channels, so they must be named.
        candidates = [variable for variable in candidates if variable in named or not re.search("[({]", variable.name)]
        sample_count = max((variable.sample_count for variable in named or candidates), default=0)
        signals = [variable for variable in candidates if variable.sample_count == sample_count]
    if signals and (named or structure_names or not _has_rival(signals, arrays)):
        return signals
    names = sorted(arrays, key=lambda name: (name not in structure_names, -arrays[name].size))[:_MAX_LISTED_VARIABLES]
    shapes = {name: "(not numeric)" if arrays[name].dtype.kind in "OU" else arrays[name].shape for name in names}
    listing = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "it has none"
    raise WidrowError(
        f"cannot tell which variable of {path} is the signal: {listing}. Select a vector as the channel NAME, or a "
        "matrix as the channels NAME_*; save epochs or a table as a numeric matrix of samples by channels"
    )


def is_selected(channels: Sequence[str], selectors: Sequence[str]) -> bool:
    """Return whether any of `selectors` matches one of `channels` by name, rather than by number."""
    parts = [part for selector in selectors for part in split_selectors([], selector)]
    return any(match_selector(channels, part) for part in parts if not re.fullmatch(r"[-\d ]+", part))


def _is_structure_signal(name: str, arrays: Mapping[str, Array]) -> bool:
    """Return whether `name` is the field with the samples of a FieldTrip or EEGLAB structure."""
    field = get_field_name(name)
    markers = [marker for marker, pattern in _STRUCTURE_FIELDS.items() if pattern.fullmatch(field)]
    return any(name.removesuffix(field) + marker in arrays for marker in markers)


def is_time_vector(name: str, arrays: Mapping[str, Array]) -> bool:
    """Return whether `name` is a real vector that is named as time and never decreases."""
    times = arrays[name]
    if not (_TIME_FIELD.fullmatch(get_field_name(name)) and times.dtype.kind in "iuf" and times.squeeze().ndim == 1):
        return False
    return not np.any(times.ravel()[1:] < times.ravel()[:-1])


def get_field_name(name: str) -> str:
    return name.rpartition(".")[2]


def _has_rival(signals: list[VariableInfo], arrays: Mapping[str, Array]) -> bool:
    signal_names = {variable.name for variable in signals}
    size = sum(arrays[name].size for name in signal_names)
    return any(
        array.size >= min(size, max(_MIN_RIVAL_SIZE, size / 10)) or max(array.shape, default=0) >= _MIN_RIVAL_LENGTH
        for name, array in arrays.items()
        if array.dtype.kind in "biufcO" and name not in signal_names and not is_time_vector(name, arrays)
    )

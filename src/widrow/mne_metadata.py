"""What MNE's objects and files say about their channels and samples. MNE itself is never imported here."""

import re
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from widrow.channel_selection import match_selector, select_channels, split_selectors
from widrow.errors import WidrowError
from widrow.validation import Array

STATUS_TYPES = {"stim", "chpi", "dipole", "exci", "gof", "ias", "syst"}

_TYPE_GROUPS = {"meg": "mag|grad", "fnirs": "fnirs_.*|hbo|hbr"}
_UNIT_SYMBOLS = {3: "s", 6: "M", 107: "V", 110: "S", 112: "T", 114: "°C", 201: "T/m"}  # by FIFF unit code
# BrainVision stores other annotations as comments. The duration of EEGLAB's boundary is that of the removed data.
_BAD_DESCRIPTION = re.compile(r"(?i)(comment/)?bad")
_BOUNDARY_DESCRIPTION = re.compile(r"(?i)(comment/)?(edge|bad.boundary|bad_acq_skip|boundary$|new segment/)")


def is_mne_object(values: object) -> bool:
    """Return whether `values` is a Raw, Epochs or Evoked."""
    mne = sys.modules.get("mne")  # no such object can exist unless MNE is already imported
    if mne is None or not hasattr(values, "ch_names"):  # MNE loads its classes on first use, which is slow
        return False
    return isinstance(values, mne.io.BaseRaw | mne.BaseEpochs | mne.Evoked)


def select_hum[Option](hum: Option, line_frequency: float | None, fs: float | None) -> Option | float:
    """Return the option `hum`, with "auto" replaced by the recording's line frequency unless that is aliased."""
    is_auto = isinstance(hum, str) and hum.lower() == "auto"
    return line_frequency if is_auto and line_frequency and fs and line_frequency < fs / 2 else hum


def get_unit_symbols(info: Any) -> tuple[str, ...]:
    """Return the unit of each channel. MNE gives triggers the unit V, although they are codes."""
    return tuple(
        "" if channel_type == "stim" else _UNIT_SYMBOLS.get(channel["unit"], "")
        for channel, channel_type in zip(info["chs"], info.get_channel_types(), strict=True)
    )


def get_unit_code(symbol: str) -> int:
    """Return the FIFF code of an SI unit, or the code for no unit."""
    return next((code for code, known_symbol in _UNIT_SYMBOLS.items() if known_symbol == symbol), -1)


class TypedChannels(NamedTuple):
    """The names of channels, with MNE's types and the names of those that are marked bad."""

    names: Sequence[str]
    types: Sequence[str]
    bad_names: Sequence[str]

    @classmethod
    def from_info(cls, info: Any) -> Self:
        return cls(tuple(info["ch_names"]), tuple(info.get_channel_types()), tuple(info["bads"]))

    def expand_selectors(self, selectors: Iterable[str], *, is_reference: bool) -> list[str]:
        """Replace each type or pattern by the names of its good channels. A selector with no match is kept.

        A bad channel is selected only by its name, and never as a reference.
        """
        expanded = []
        for selector in selectors:
            parts = split_selectors(self.names, selector)
            matches = [self.match_names(part) for part in parts]
            if not any(matches):  # it may be the path of a file
                expanded.append(selector)
                continue
            for part, names in zip(parts, matches, strict=True):
                is_explicit = not is_reference and [part.casefold()] == [name.casefold() for name in names]
                good_names = [name for name in names if is_explicit or name not in self.bad_names]
                if names and not good_names:
                    raise WidrowError(
                        f"{part!r} selects only channels that are marked bad ({', '.join(names)}); "
                        "select others, or remove them from info['bads']"
                    )
                expanded += good_names or [part]
        return expanded

    def select(self, selectors: Iterable[str], source_name: str, *, is_reference: bool) -> list[int]:
        """Return the indices of the channels that `selectors` give by type, name or pattern."""
        names = self.expand_selectors(selectors, is_reference=is_reference)
        if unknown := [name for name in names if name not in self.names]:
            type_list = ", ".join(dict.fromkeys(self.types))
            select_channels(self.names, unknown, f"{source_name}, with the channel types {type_list},")  # raises
        return [self.names.index(name) for name in dict.fromkeys(names)]

    def match_names(self, selector: str) -> list[str]:
        """Return the names that `selector` matches. An exact name precedes a type, and a type any other match."""
        if selector in self.names:
            return [selector]
        pattern = re.compile(_TYPE_GROUPS.get(selector.lower(), re.escape(selector.lower())))
        indices = [index for index, channel_type in enumerate(self.types) if pattern.fullmatch(channel_type)]
        return [self.names[index] for index in indices or match_selector(self.names, selector)]


def find_bad_intervals(raw: Any) -> Array:
    """Return the (start, stop) sample indices of the annotations that MNE rejects."""
    return _find_annotation_samples(raw, _BAD_DESCRIPTION)


def find_discontinuities(raw: Any) -> tuple[int, ...]:
    """Return the index of the first sample after each boundary annotation."""
    starts = _find_annotation_samples(raw, _BOUNDARY_DESCRIPTION)[:, 0]
    return tuple(sorted(set(starts.tolist()) - {0, raw.n_times}))


def _find_annotation_samples(raw: Any, pattern: re.Pattern[str]) -> Array:
    is_match = np.array([bool(pattern.match(text)) for text in raw.annotations.description], bool)
    seconds = np.column_stack(raw.get_annotation_spans())[is_match]
    # EEGLAB puts a boundary halfway between two samples, so a tie is rounded up even after rounding errors.
    return np.asarray(np.floor(seconds * raw.info["sfreq"] + 0.501).clip(0, raw.n_times), np.int64)


def find_bad_epoch_intervals(epochs: Any) -> Array:
    """Return the (start, stop) indices of the bad annotations in the concatenated epochs."""
    intervals = [np.empty((0, 2))]
    if epochs.annotations is not None and any(map(_BAD_DESCRIPTION.match, epochs.annotations.description)):
        length = len(epochs.times)
        for index, annotations in enumerate(epochs.get_annotations_per_epoch()):
            seconds = [
                (onset, onset + duration) for onset, duration, text in annotations if _BAD_DESCRIPTION.match(text)
            ]
            samples = np.rint((np.reshape(seconds, (-1, 2)) - epochs.tmin) * epochs.info["sfreq"])
            intervals.append(index * length + samples.clip(0, length))
    return np.concatenate(intervals).astype(np.int64)

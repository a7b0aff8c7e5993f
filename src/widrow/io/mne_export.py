"""Writing FIF, BrainVision and EEGLAB through MNE."""

import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions, concatenate_blocks
from widrow.io.channels import find_channel_indices
from widrow.io.dependencies import import_optional
from widrow.io.edf.records import EdfMetadata
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.reader import RecordingMetadata
from widrow.io.roles import has_status_name, is_integer_valued
from widrow.labels import format_labels
from widrow.mne_metadata import get_unit_code, get_unit_symbols
from widrow.validation import Array

_EXPORTERS = {".vhdr": "pybv", ".set": "eeglabio"}
_PREFIX_FACTORS = {"": 1.0, "m": 1e-3, "u": 1e-6, "µ": 1e-6, "μ": 1e-6, "n": 1e-9, "p": 1e-12, "f": 1e-15}
_PREFIXED_UNIT = re.compile(f"({'|'.join(_PREFIX_FACTORS)})([VT])")
_TYPE_IN_NAME = re.compile(r"(?i)e[cmo]g")


class MneMetadata(NamedTuple):
    """What a Raw has besides its samples."""

    info: Any
    annotations: Any  # with onsets from the first sample
    first_sample: int
    sample_count: int
    is_single_precision: bool  # whether 32-bit floats represent the stored samples

    @classmethod
    def from_raw(cls, raw: Any) -> Self:
        source = raw.annotations
        onsets = raw.get_annotation_spans()[0]
        annotations = type(source)(
            onsets, source.duration, source.description, None, source.ch_names, extras=source.extras
        )
        return cls(raw.info, annotations, raw.first_samp, raw.n_times, raw.orig_format in ("single", "short"))


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write a FIF, BrainVision or EEGLAB file, and return notes on any information lost."""
    if not path.name.endswith((".fif", ".fif.gz", *_EXPORTERS)):
        raise WidrowError(f"MNE writes only .fif, .fif.gz, .vhdr and .set, in lower case, not {path.name}")
    mne = import_optional("mne", f"writing {path.name}", "mne")
    if exporter := _EXPORTERS.get(path.suffix):
        import_optional(exporter, f"writing {path.name}", "mne")
    if not metadata.fs:
        raise WidrowError(f"{path.name} needs a sampling rate; set fs, or write a table (.csv)", parameter="fs")
    source = metadata.format_metadata if isinstance(metadata.format_metadata, MneMetadata) else None
    data = concatenate_blocks(blocks, metadata.sample_count, float, "F").T
    with (
        translate_parser_errors(f"MNE cannot write the recording as {path.name}"),
        mne.use_log_level("error"),
        warnings.catch_warnings(action="ignore"),  # about precision and units, which the notes and the manual cover
    ):
        raw, notes = _build_raw(mne, data, metadata, source)
        notes += _copy_annotations(mne, raw, metadata, source)
        if exporter:
            notes += _export_raw(raw, path)
        else:
            raw.save(path, fmt="single" if source and source.is_single_precision else "double")
    return notes


def _build_raw(mne: Any, data: Array, metadata: RecordingMetadata, source: MneMetadata | None) -> tuple[Any, list[str]]:
    """Return a Raw with the `info` of the source if that still applies. Otherwise `data` is scaled to SI units."""
    if source and source.info["sfreq"] == metadata.fs:
        source_pairs = list(zip(source.info["ch_names"], get_unit_symbols(source.info), strict=True))
        if indices := find_channel_indices(source_pairs, metadata.name_unit_pairs):
            return mne.io.RawArray(data, mne.pick_info(source.info, indices), source.first_sample), []
    source_types = dict(zip(source.info["ch_names"], source.info.get_channel_types(), strict=True)) if source else {}
    types, unit_codes = [], []
    for values, (name, unit) in zip(data, metadata.name_unit_pairs, strict=True):
        if match := _PREFIXED_UNIT.fullmatch(unit):
            values *= _PREFIX_FACTORS[match[1]]
            unit = match[2]
        types.append(source_types.get(name) or _guess_channel_type(name, unit, values))
        unit_codes.append(get_unit_code(unit))
    info = mne.create_info(list(metadata.channels), metadata.fs, types)
    for channel, unit_code in zip(info["chs"], unit_codes, strict=True):
        channel["unit"] = unit_code
    notes = []
    if source:
        info["bads"] = [name for name in source.info["bads"] if name in info["ch_names"]]
        notes.append("The rate or the channels no longer match the source file, so its measurement info was dropped.")
    if lost_units := {unit for unit, code in zip(metadata.units, unit_codes, strict=True) if unit and code < 0}:
        notes.append(f"The output omits the units {format_labels(sorted(lost_units))}, which MNE does not have.")
    return mne.io.RawArray(data, info), notes


def _guess_channel_type(name: str, unit: str, values: Array) -> str:
    if has_status_name(name) and is_integer_valued(values):
        return "stim"
    if unit != "V":
        return "misc"
    return match[0].lower() if (match := _TYPE_IN_NAME.search(name)) else "eeg"


def _copy_annotations(mne: Any, raw: Any, metadata: RecordingMetadata, source: MneMetadata | None) -> list[str]:
    """Give `raw` the annotations of the source file, if their samples are still known."""
    edf = metadata.format_metadata
    if source and source.sample_count == raw.n_times:
        annotations = source.annotations.copy()
        annotations.onset *= source.info["sfreq"] / metadata.fs
        annotations.duration *= source.info["sfreq"] / metadata.fs
    elif isinstance(edf, EdfMetadata) and (entries := edf.read_annotations(metadata.sample_count / raw.info["sfreq"])):
        annotations = mne.Annotations(*zip(*entries, strict=True))
    else:
        return metadata.format_loss_notes("the new file")
    raw.set_annotations(annotations, on_missing="ignore")
    return []


def _export_raw(raw: Any, path: Path) -> list[str]:
    notes = []
    if raw.info["bads"]:
        notes.append(f"Only .fif keeps the marks of the bad channels {format_labels(raw.info['bads'])}.")
    if set(raw.get_channel_types()) != {"eeg"}:
        notes.append("Only .fif keeps the channel types.")
    units = get_unit_symbols(raw.info)
    other_names = [name for name, unit in zip(raw.ch_names, units, strict=True) if unit != "V"]
    if path.suffix == ".set" and other_names:
        notes.append(f"EEGLAB stores every channel as microvolts, so it shows {format_labels(other_names)} times 1e6.")
    if path.suffix == ".vhdr":
        for channel, unit in zip(raw.info["chs"], units, strict=True):
            channel["unit"] = channel["unit"] if unit else get_unit_code("")  # so that triggers are not scaled
        _center_annotations(raw)
    raw.export(path)
    return notes


def _center_annotations(raw: Any) -> None:
    """Move the annotations a quarter sample past the nearest sample, because the export truncates their times."""
    fs = raw.info["sfreq"]
    starts, stops = np.rint(np.multiply(raw.get_annotation_spans(), fs))
    starts = starts.clip(0, raw.n_times - 1)
    raw.annotations.onset[:] = raw.first_time + (starts + 0.25) / fs
    raw.annotations.duration[:] = (stops.clip(starts, raw.n_times) - starts + 0.25) / fs

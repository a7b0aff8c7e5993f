"""PhysioNet WFDB records: a .hea header, the segments and signal files that it references, and annotation files."""

import contextlib
import glob
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions, concatenate_blocks
from widrow.io.channels import fill_missing_names, find_channel_indices
from widrow.io.dependencies import import_optional
from widrow.io.frames import FrameReader
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.reader import ReadOptions, RecordingMetadata
from widrow.validation import Array

# The formats that wfdb can write. The last three are FLAC.
_FORMAT_BITS = {"80": 8, "212": 12, "16": 16, "24": 24, "32": 32, "508": 8, "516": 16, "524": 24}
_DEFAULT_GAIN = 200
_OTHER_FILE_SUFFIX = re.compile(r"\.(dat|mat|wav|edf|bdf|np[yz]|zip|xlsx|csv|tsv|txt)", re.I)


class WfdbMetadata(NamedTuple):
    """The properties needed to write a record like the input."""

    source: Any  # the path of the header, or the result of `_load_record`
    name_unit_pairs: list[tuple[str, str]]
    lengths: tuple[int, ...]  # the samples per frame of each channel
    frame_count: int
    annotations: dict[str, bytes]  # by suffix


class WfdbReader(FrameReader):
    """Reader for a WFDB record, opened by the path of its header."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        with _use_wfdb(path) as wfdb:
            declared_count = wfdb.read_header(path.absolute()).n_frames
            # If the header has no length, wfdb can only read the entire record.
            record = wfdb.read_record(path.absolute(), layout="expanded", stop=1 if declared_count else None)
        self._entire_record = None if declared_count else record
        if not ((frame_count := declared_count or record.metadata.n_frames) and record.metadata.n_signals):
            raise WidrowError(f"{path} contains no samples")
        self._read_frames(frame_count - 1, frame_count)  # fail early if the header overstates the length
        names = fill_missing_names([signal.name for signal in record.metadata.signals])
        units = tuple(signal.units or "" for signal in record.metadata.signals)
        lengths = tuple(record.signals.samples_per_frame)
        annotations = {file.suffix: file.read_bytes() for file in _list_annotation_files(path)}
        self._source = WfdbMetadata(path, list(zip(names, units, strict=True)), lengths, frame_count, annotations)
        carried = (f"the annotations in {', '.join(annotations)}",) if annotations else ()
        self.metadata = RecordingMetadata(
            0, None, names, units, self._source, "WFDB", carried=carried, multirate_suffix=".hea"
        )
        self._set_frames(frame_count, lengths, [float(record.metadata.fs * length) for length in lengths])

    def _read_frames(self, start: int, stop: int) -> list[Array]:
        with _use_wfdb(self.path) as wfdb:
            if self._entire_record:
                record = self._entire_record.select(start=start, stop=stop)
            else:
                record = wfdb.read_record(self.path.absolute(), layout="expanded", start=start, stop=stop)
        return [values.reshape(stop - start, -1) for values in record.signals.values]

    def detach(self) -> tuple[Array, WfdbMetadata]:
        return self[:], self._source._replace(source=_load_record(self.path))


open_file = WfdbReader


def list_files(path: Path) -> list[Path]:
    """Return the segment headers, signal files and annotation files of the record whose header is `path`."""
    with _use_wfdb(path) as wfdb:
        headers = [wfdb.read_header(path.absolute())]
        segments = [segment for segment in getattr(headers[0], "segments", ()) if segment.name != "~"]
        paths = [path.parent / f"{segment.name}.hea" for segment in segments]
        headers += [wfdb.read_header(segment_path.absolute()) for segment_path in paths]
    names = [signal.file_name for header in headers for signal in getattr(header, "signals", ())]
    return [*paths, *(path.parent / name for name in names if name != "~"), *_list_annotation_files(path)]


@contextlib.contextmanager
def _use_wfdb(path: Path) -> Iterator[Any]:
    with translate_parser_errors(f"the WFDB record {path} is damaged, or shorter than the header declares"):
        yield import_optional("wfdb", f"{path}, a WFDB record,")


def _list_annotation_files(path: Path) -> list[Path]:
    """Return the files that have the record's name and end with an annotation file's end marker, a zero word."""
    annotation_paths = []
    for sibling in sorted(path.parent.glob(f"{glob.escape(path.stem)}.*")):
        if sibling.stem == path.stem and sibling.is_file() and not _OTHER_FILE_SUFFIX.fullmatch(sibling.suffix):
            with sibling.open("rb") as file:
                file.seek(max(0, sibling.stat().st_size - 2))
                if file.read() == b"\0\0" and sibling.name.encode() not in path.read_bytes().split():
                    annotation_paths.append(sibling)
    return annotation_paths


def _load_record(path: Path) -> Any:
    with _use_wfdb(path) as wfdb:
        is_segmented = isinstance(wfdb.read_header(path.absolute()), wfdb.MultiSegmentHeader)
        return (wfdb.read_segments if is_segmented else wfdb.read_record)(path.absolute(), layout="expanded")


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write a record, and return notes on any information lost."""
    wfdb = import_optional("wfdb", "writing a WFDB record")
    if not metadata.fs:
        raise WidrowError("a WFDB record needs a sampling rate; set fs, or write a table (.csv)", parameter="fs")
    if not re.fullmatch(r"[-\w]+\.hea", path.name, re.ASCII):
        raise WidrowError(f"a WFDB record cannot be named {path.name}; use letters, digits, - and _, then .hea")
    data = concatenate_blocks(blocks, metadata.sample_count, float)
    source = metadata.format_metadata
    notes = metadata.format_loss_notes("the new record")
    with translate_parser_errors("the recording cannot be written as a WFDB record; write a table (.csv)"):
        if isinstance(source, WfdbMetadata):
            indices = find_channel_indices(source.name_unit_pairs, metadata.name_unit_pairs) or []
            length = metadata.sample_count / source.frame_count
            pairs = zip(indices, data.T, strict=False)
            columns = {index: column for index, column in pairs if source.lengths[index] == length}
            if columns and not options.rate_changed:
                return _rewrite_record(path, source, columns)
            notes.append("The recording no longer matches its source record, so its gains and comments were dropped.")
        # With a power of ten as the gain, integers and short decimals are exact.
        peaks = np.nanmax(np.abs(data), axis=0, initial=0)
        gains = (10 ** np.floor(np.log10((2**31 - 1) / np.where(peaks, peaks, 1)))).tolist()
        units = [unit.replace(" ", "_").replace("\u00b5", "u") or "NU" for unit in metadata.units]
        fields = {"fmt": ["32"] * len(gains), "adc_gain": gains, "baseline": [0] * len(gains)}
        wfdb.wrsamp(path.stem, metadata.fs, units, list(metadata.channels), data, write_dir=str(path.parent), **fields)
    return notes


def _rewrite_record(path: Path, source: WfdbMetadata, columns: dict[int, Array]) -> list[str]:
    """Write the input with `columns` replaced. Other channels of their rate are dropped, and the rest are copied."""
    record = _load_record(source.source) if isinstance(source.source, Path) else source.source
    length = source.lengths[min(columns)]
    kept_indices = [index for index, other in enumerate(source.lengths) if index in columns or other != length]
    if not hasattr(record, "segments"):
        record = _replace_channels(record, itertools.count(), columns, slice(None)).select(channels=kept_indices)
    elif len(kept_indices) < len(source.lengths):
        raise WidrowError("a multi-segment record keeps all its channels; to select some, write Recording(data, fs)")
    for position, segment in enumerate(getattr(record, "segments", ())):
        if part := segment.data:
            names = [signal.name for signal in part.metadata.signals]
            indices = itertools.count() if record.layout == "fixed" else map(record.metadata.channel_names.index, names)
            rows = slice(segment.master_start * length, segment.master_stop * length)
            record = record.with_segment(position, _replace_channels(part, indices, columns, rows))
    parts = [segment.data for segment in record.segments if segment.data] if hasattr(record, "segments") else [record]
    output_format, notes = _select_format(parts)
    record.write(path.with_suffix(""), formats=output_format, signal_alignment="aligned")
    _load_record(path)  # wfdb does not report a failure of its final write to a signal file
    for suffix, content in source.annotations.items():
        path.with_suffix(suffix).write_bytes(content)
    return notes


def _replace_channels(part: Any, indices: Iterable[int], columns: dict[int, Array], rows: slice) -> Any:
    pairs = zip(indices, part.signals.values, strict=False)
    return part.with_values([columns[index][rows] if index in columns else values for index, values in pairs])


def _select_format(parts: list[Any]) -> tuple[str, list[str]]:
    """Return the input's widest signal format, or a wider one and a note if the samples need it."""
    source_bits, source_format, peak = 0, "", 0.0
    for part in parts:
        for channel, values in zip(part.metadata.channels, part.signals.values, strict=True):
            name = channel.storage.format
            source_bits, source_format = max((source_bits, source_format), (_FORMAT_BITS.get(name, 16), name))
            digital_values = np.rint(values * (channel.logical.adc_gain or _DEFAULT_GAIN) + channel.logical.baseline)
            peak = np.nanmax(np.abs(digital_values), initial=peak)
    for name in (source_format, *_FORMAT_BITS):
        if (bits := _FORMAT_BITS.get(name, 0)) >= source_bits and peak < 2 ** (bits - 1):
            return name, [f"The samples were written in format {name} to avoid clipping."] if bits > source_bits else []
    raise WidrowError("the samples are too large for this WFDB record's gains; write a table (.csv)")

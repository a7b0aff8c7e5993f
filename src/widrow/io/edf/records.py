"""The byte layout of the EDF header and data records."""

import dataclasses
import io
import math
import re
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from widrow.io.channels import fill_missing_names
from widrow.validation import Array

HEADER_BLOCK_BYTES = 256  # size of the fixed header, and of the header fields of each signal

_FIELD_BYTES = (16, 80, 8, 8, 8, 8, 8, 80, 8)  # size of each per-signal header field
PHYSICAL_RANGE_FIELDS = (3, 4)  # indices into `_FIELD_BYTES`
_RECORD_ONSET = re.compile(rb"([+-]\d+\.?\d*)\x14")
_MAX_ONSET_BYTES = 64


class SignalHeader(NamedTuple):
    """The header fields of one signal. Its digital values map linearly to physical values."""

    header_index: int  # among all signals in the header, including annotation signals
    label: str
    unit: str
    physical_range: tuple[float, float]
    digital_range: tuple[float, float]
    record_offset: int  # in samples from the start of a record
    samples_per_record: int

    @property
    def gain(self) -> float:
        physical_span = self.physical_range[1] - self.physical_range[0]
        digital_span = self.digital_range[1] - self.digital_range[0]
        return physical_span / digital_span if physical_span and digital_span else 1.0

    def get_bytes(self, records: Array) -> Array:
        """Return a view of this signal's part of `records`."""
        return records[:, self.record_offset : self.record_offset + self.samples_per_record]

    def decode(self, records: Array) -> Array:
        """Return this signal's physical values, with one row per record."""
        signal_bytes = self.get_bytes(records)
        digital_values = signal_bytes[..., -2:].view("<i2")[..., 0]
        if signal_bytes.shape[-1] == 3:
            digital_values = np.left_shift(digital_values, 8, dtype=np.int32) | signal_bytes[..., 0]
        values: Array = digital_values + (self.physical_range[0] / self.gain - self.digital_range[0])
        values *= self.gain
        return values

    def to_digital(self, values: Array) -> Array:
        digital_values: Array = np.rint((values - self.physical_range[0]) / self.gain + self.digital_range[0])
        return digital_values


@dataclasses.dataclass(frozen=True)
class EdfMetadata:
    """The record layout of an EDF or BDF file, with its path or a copy of its bytes."""

    source: Path | bytes
    sample_bytes: int  # 2 for EDF, 3 for BDF
    header_signal_count: int  # including annotation signals
    signals: tuple[SignalHeader, ...]
    record_count: int
    record_bytes: int
    annotation_offset: int | None = None  # of the first annotation signal, in samples from the start of a record

    @property
    def names(self) -> tuple[str, ...]:
        return fill_missing_names([signal.label for signal in self.signals])

    def open(self) -> BinaryIO:
        return io.BytesIO(self.source) if isinstance(self.source, bytes) else self.source.open("rb")

    def get_record_offset(self, record_index: int) -> int:
        return HEADER_BLOCK_BYTES * (self.header_signal_count + 1) + record_index * self.record_bytes

    def read_records(self, start: int, stop: int) -> Array:
        """Return the records from `start` to `stop`, of shape (records, samples of all signals, bytes per sample)."""
        byte_count = (stop - start) * self.record_bytes
        offset = self.get_record_offset(start)
        if isinstance(self.source, bytes):
            raw = np.frombuffer(self.source, np.uint8, byte_count, offset)
        else:
            raw = np.fromfile(self.source, np.uint8, byte_count, offset=offset)
        return raw.reshape(stop - start, self.record_bytes // self.sample_bytes, self.sample_bytes)

    def read_annotations(self, duration_seconds: float) -> list[tuple[float, float, str]]:
        """Return each onset, duration and text; none unless the file is continuous and lasts `duration_seconds`."""
        import edfio

        file = (edfio.read_bdf if self.sample_bytes == 3 else edfio.read_edf)(self.source)
        if not (math.isclose(file.duration, duration_seconds) and file.is_continuous):
            return []
        return [(entry.onset, entry.duration or 0, entry.text) for entry in file.annotations]

    def read_record_onsets(self) -> Array:
        """Return each record's start in seconds, from its first annotation; NaN where that is missing."""
        onsets = np.full(self.record_count, np.nan)
        if self.annotation_offset is not None:
            with self.open() as file:
                for index in range(self.record_count):
                    file.seek(self.get_record_offset(index) + self.annotation_offset * self.sample_bytes)
                    if match := _RECORD_ONSET.match(file.read(_MAX_ONSET_BYTES)):
                        onsets[index] = float(match[1])
        return onsets


def parse_header(path: Path, fixed_header: bytes, file: BinaryIO) -> EdfMetadata:
    """Parse the 256-byte fixed header, and the per-signal header fields that follow it in `file`."""
    signal_count = int(parse_number(fixed_header[252:]))
    sample_bytes = 3 if fixed_header[0] == 255 else 2
    if HEADER_BLOCK_BYTES * signal_count > path.stat().st_size:
        raise ValueError(f"it declares {signal_count:,} signals")
    fields = [[file.read(size) for _ in range(signal_count)] for size in _FIELD_BYTES]
    signals = []
    offset = 0
    annotation_offset = None
    for index, (raw_label, _, raw_unit, *limits, _, raw_length) in enumerate(zip(*fields, strict=True)):
        label, unit = (text.decode("latin_1").strip(" \0") for text in (raw_label, raw_unit))
        if (length := int(parse_number(raw_length))) < 0:
            raise ValueError(f"{label} has {length} samples in a record")
        if length and label not in ("EDF Annotations", "BDF Annotations"):
            low, high, digital_low, digital_high = map(parse_number, limits)
            signals.append(SignalHeader(index, label, unit, (low, high), (digital_low, digital_high), offset, length))
        elif length and annotation_offset is None:
            annotation_offset = offset
        offset += length
    record_count = (path.stat().st_size - HEADER_BLOCK_BYTES * (signal_count + 1)) // (offset * sample_bytes)
    return EdfMetadata(
        path, sample_bytes, signal_count, tuple(signals), record_count, offset * sample_bytes, annotation_offset
    )


def parse_number(field: bytes) -> float:
    """Parse a header field. Some recorders pad it with NUL instead of spaces, or use a decimal comma."""
    if not math.isfinite(value := float(field.strip(b"\0 ").replace(b",", b"."))):
        raise ValueError(f"a field is {value}")
    return value


def get_field_offset(signal_count: int, field: int, signal_index: int) -> int:
    """Return the byte offset of a signal's header field, relative to the end of the fixed header."""
    return signal_count * sum(_FIELD_BYTES[:field]) + signal_index * _FIELD_BYTES[field]

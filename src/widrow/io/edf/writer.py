"""Writing EDF and BDF: a copy of the input with the changed channels replaced, or else a new file."""

import contextlib
import decimal
import math
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions, concatenate_blocks, iter_block_slices
from widrow.io.channels import find_channel_indices
from widrow.io.edf.records import HEADER_BLOCK_BYTES, PHYSICAL_RANGE_FIELDS, EdfMetadata, SignalHeader, get_field_offset
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.reader import RecordingMetadata
from widrow.io.roles import has_status_name, is_integer_valued
from widrow.io.spool import Spool
from widrow.validation import Array

_TO_ASCII = str.maketrans({"\u00b5": "u", "\u03bc": "u", "\u00b0": "deg", "\u03a9": "Ohm"})
_MAX_SAMPLES_PER_RECORD = 2**15 - 1


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write an EDF or BDF file, and return notes on any information lost."""
    source = metadata.format_metadata
    sample_bytes = 3 if path.suffix.lower() == ".bdf" else 2
    blocks = map(_reject_gaps, blocks)
    if not isinstance(source, EdfMetadata):
        return _write_new_file(path, metadata, blocks, sample_bytes) + metadata.format_loss_notes("EDF")
    source_pairs = list(zip(source.names, [signal.unit for signal in source.signals], strict=True))
    indices = find_channel_indices(source_pairs, metadata.name_unit_pairs) or []
    # Signals of other rates are copied.
    length = metadata.sample_count / source.record_count
    same_rate_indices = {index for index, signal in enumerate(source.signals) if signal.samples_per_record == length}
    signals = {column: source.signals[index] for column, index in enumerate(indices) if index in same_rate_indices}
    if not signals or sample_bytes != source.sample_bytes or options.rate_changed:
        note = "The recording no longer matches its source file, so the header and annotations were dropped."
        return [*_write_new_file(path, metadata, blocks, sample_bytes), note]
    with contextlib.closing(Spool(len(indices))) as spool:
        for block in blocks:
            spool.append(block)
        notes = _rewrite_records(path, source, signals, spool)
    if dropped_indices := sorted(same_rate_indices.difference(indices)):
        import edfio

        file = (edfio.read_bdf if sample_bytes == 3 else edfio.read_edf)(path.read_bytes())
        file.drop_signals(dropped_indices)
        path.write_bytes(file.to_bytes())
    return notes


def _reject_gaps(block: Array) -> Array:
    if not np.isfinite(block).all():
        raise WidrowError("the recording has gaps, which EDF and BDF cannot store; write a table (.csv)")
    return block


def _rewrite_records(path: Path, source: EdfMetadata, signals: dict[int, SignalHeader], spool: Spool) -> list[str]:
    """Copy the input file, replacing each of the `signals` whose column in `spool`, its key, has changed."""
    changed_signals: dict[int, SignalHeader] = {}
    notes = []
    minima, maxima = np.full(spool.column_count, np.inf), np.full(spool.column_count, -np.inf)
    for _, records, channels in _iter_record_blocks(source, spool):
        minima, maxima = np.minimum(minima, channels.min(axis=(1, 2))), np.maximum(maxima, channels.max(axis=(1, 2)))
        for column, signal in signals.items():
            if column not in changed_signals and not np.array_equal(signal.decode(records), channels[column]):
                changed_signals[column] = signal
    with source.open() as source_file, path.open("wb") as file:
        shutil.copyfileobj(source_file, file)
        for column, signal in sorted(changed_signals.items()):
            digital_limits = signal.to_digital(np.array([minima[column], maxima[column]]))
            if digital_limits.min() < min(signal.digital_range) or digital_limits.max() > max(signal.digital_range):
                limits = (minima[column], maxima[column], *signal.physical_range)
                low, high = _round_range(min(limits), max(limits))
                _write_range(file, source.header_signal_count, signal.header_index, (low, high))
                changed_signals[column] = signal._replace(physical_range=(float(low), float(high)))
                notes.append(f"The range of {signal.label} was widened to fit its samples: {low} to {high}.")
        for offset, records, channels in _iter_record_blocks(source, spool) if changed_signals else ():
            records = records.copy()
            for column, signal in changed_signals.items():
                words = signal.to_digital(channels[column]).astype("<i4")[..., None].view(np.uint8)
                signal.get_bytes(records)[:] = words[..., : source.sample_bytes]
            file.seek(offset)
            file.write(records.data)
    return notes


def _iter_record_blocks(source: EdfMetadata, spool: Spool) -> Iterator[tuple[int, Array, Array]]:
    """Yield each block's byte offset, original records, and new values of shape (channels, records, samples)."""
    length = spool.row_count // source.record_count
    for rows in iter_block_slices(source.record_count, spool.column_count * length):
        values = spool.read(rows.start * length, rows.stop * length)
        channels = np.ascontiguousarray(values.T).reshape(spool.column_count, -1, length)
        yield source.get_record_offset(rows.start), source.read_records(rows.start, rows.stop), channels


def _write_range(file: BinaryIO, signal_count: int, signal_index: int, physical_range: tuple[str, str]) -> None:
    for field, text in zip(PHYSICAL_RANGE_FIELDS, physical_range, strict=True):
        file.seek(HEADER_BLOCK_BYTES + get_field_offset(signal_count, field, signal_index))
        file.write(text.ljust(8).encode())


def _round_range(low: float, high: float) -> tuple[str, str]:
    """Return the header fields of the narrowest range that contains `low` and `high`."""
    return _format_header_number(low, decimal.ROUND_FLOOR), _format_header_number(high, decimal.ROUND_CEILING)


def _format_header_number(value: float, rounding: str) -> str:
    for digits in range(8, 0, -1):
        rounded = decimal.Context(digits, rounding).create_decimal(repr(float(value)).removesuffix(".0"))
        for text in (f"{rounded:f}", f"{rounded:E}"):
            if len(text) <= 8:
                return text
    raise WidrowError(f"an EDF header cannot store {value:g}; scale the samples down")


def _write_new_file(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], sample_bytes: int) -> list[str]:
    import edfio

    if not (fs := metadata.fs):
        raise WidrowError("an EDF or BDF file needs a sampling rate; set fs, or write a table (.csv)", parameter="fs")
    samples_per_record, record_seconds = _select_record_length(metadata.sample_count, fs)
    padding = -metadata.sample_count % samples_per_record
    notes = []
    data = concatenate_blocks(blocks, metadata.sample_count + padding, float, "F")
    data[metadata.sample_count :] = data[metadata.sample_count - 1]
    if padding:
        notes.append(f"The last sample was repeated {padding} times, to fill the last record.")
    signals = []
    ranges = []
    file_class, signal_class = (edfio.Bdf, edfio.BdfSignal) if sample_bytes == 3 else (edfio.Edf, edfio.EdfSignal)
    with translate_parser_errors("the recording cannot be written as EDF or BDF; write a table (.csv)"):
        for values, name, unit in zip(data.T, metadata.channels, metadata.units, strict=True):
            label, unit = (text.translate(_TO_ASCII).encode("ascii", "replace").decode() for text in (name, unit))
            if label[:16] != name:
                notes.append(f"The name {name} was written as {label[:16]}: EDF allows 16 ASCII characters.")
            digital_values, digital_range, physical_range = _quantize_channel(values, name, 8 * sample_bytes)
            fields = {"label": label[:16], "physical_dimension": unit[:8], "digital_range": digital_range}
            signals.append(signal_class.from_digital(digital_values, fs, **fields))  # type: ignore[arg-type]
            ranges.append(physical_range)
            if np.ptp(values) >= 2 ** (8 * sample_bytes) and is_integer_valued(values):
                notes.append(f"The integers of {name} were rounded to {8 * sample_bytes} bits.")
        content = file_class(signals, data_record_duration=record_seconds).to_bytes()  # type: ignore[arg-type]
    with path.open("wb") as file:
        file.write(content)
        for index, physical_range in enumerate(ranges):  # edfio writes no exponents, so it would flatten teslas
            _write_range(file, len(signals), index, physical_range)
    return notes


def _quantize_channel(values: Array, name: str, bits: int) -> tuple[Array, tuple[int, int], tuple[str, str]]:
    """Return the digital values, and the digital and physical ranges. Integers are stored exactly if they fit."""
    low, high = values.min(), values.max()
    physical_range = _round_range(low, high if high > low else low + max(1, abs(low) // 1000))
    low, high = map(float, physical_range)
    digital_min, span = -(2 ** (bits - 1)), 2**bits - 1
    is_integer = is_integer_valued(values)
    if is_integer and high - low <= span:
        span = int(high - low)
        if digital_min <= low and high < -digital_min:  # some readers take trigger codes from the digital values
            digital_min = int(low)
    elif is_integer and has_status_name(name):
        raise WidrowError(f"the codes of {name} span more than {bits} bits; write BDF (24 bits), .mat or .csv")
    digital_values = np.rint((values - low) / (high - low) * span) + digital_min
    return digital_values.astype(f"i{2 if bits == 16 else 4}"), (digital_min, digital_min + span), physical_range


def _select_record_length(sample_count: int, fs: float) -> tuple[int, float]:
    """Return a record length that the header can represent, in samples and in seconds.

    The length with the least padding is selected; ties go to the length nearest to 1 s.
    """
    candidates = np.arange(1, _MAX_SAMPLES_PER_RECORD + 1)
    ranking = np.lexsort((np.abs(np.log(candidates / fs)), -sample_count % candidates))
    for samples_per_record in candidates[ranking].tolist():
        record_seconds = float(f"{samples_per_record / fs:f}"[:8])
        if math.isclose(record_seconds, samples_per_record / fs):
            return samples_per_record, record_seconds
    message = f"an EDF header cannot store the sampling rate {fs:.9g} Hz; write a table (.csv), or change fs"
    raise WidrowError(message, parameter="fs")

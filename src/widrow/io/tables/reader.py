"""Reading a table as a recording: its channels, its time column, and notes on irregularities."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import get_block_length, iter_block_slices
from widrow.io.channels import ChannelRole, fill_missing_names
from widrow.io.notes import Note, get_remedy_parameter
from widrow.io.reader import ProgressCallback, Reader, ReadOptions, RecordingMetadata
from widrow.io.tables.calendars import is_calendar_field
from widrow.io.tables.cells import MAX_PREVIEW_CHARACTERS, classify_cell, split_cells, unquote_cell
from widrow.io.tables.containers import open_table
from widrow.io.tables.layout import SEPARATOR_NAMES, TableLayout
from widrow.io.tables.scanner import TableScan
from widrow.io.tables.text import TextFile
from widrow.io.tables.time_column import RateEstimate, estimate_rate, find_time_column, is_named_time_column
from widrow.validation import Array

if TYPE_CHECKING:
    from widrow.io.tables.parquet import ParquetScan

type Scan = TableScan | ParquetScan

_NUMBER_WITH_AFFIX = re.compile(r"\W*\d[\d.,]*\W*[^\W\d]{0,4}\W*")
_INSPECTED_ROW_COUNT = 100
_RATE_MISMATCH_TOLERANCE = 0.02  # relative, between the stated rate and the time column
_MIN_CONCLUSIVE_ROW_COUNT = 50  # fractions of two or more digits would include one such as ,05
_MAX_CELLS_PER_NEAR_NUMBER = 3  # below this ratio, a text column was probably meant to be numeric
# A table with more channels than both limits is probably transposed.
_TRANSPOSED_CHANNEL_COUNT = 16
_TRANSPOSED_CHANNELS_PER_ROW = 10


class TableMetadata(NamedTuple):
    """The properties needed to write a table in the format of the input."""

    text_file: TextFile
    layout: TableLayout
    metadata: RecordingMetadata
    channel_columns: list[int]  # the column index of each channel
    text_columns: list[int]  # including timestamp columns
    time_column: int | None
    time_rate: float | None  # in Hz, estimated from the time column

    @property
    def has_titles(self) -> bool:
        """Whether any text other than the header precedes the first row."""
        lines = next(self.text_file.iter_blocks()).lines[: self.layout.start_line] if self.layout.start_line > 1 else []
        return sum(any(map(str.isalnum, line)) for line in lines) > len(self.layout.header.line_indices)


class TableReader(Reader):
    """Reader for a table. The numbers of a text table or a workbook are all parsed when it is opened."""

    dtype = np.dtype(np.float64)

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        self._scan = _scan_table(open_table(path), options.progress)
        with np.errstate(all="ignore"):  # a table may contain infinities, and numbers whose differences overflow
            self._table_metadata = _build_table_metadata(self._scan)
        self.metadata = copy.replace(self._table_metadata.metadata, format_metadata=self._table_metadata)

    def _read(self, start: int, stop: int) -> Array:
        return self._scan.read(start, stop, self._table_metadata.channel_columns)

    def close(self) -> None:
        self._scan.close()

    def detach(self) -> tuple[Array, TableMetadata]:
        return self[:], self._table_metadata._replace(text_file=self._table_metadata.text_file.detach())


def _scan_table(text_file: TextFile, progress: ProgressCallback) -> Scan:
    if text_file.path.suffix.lower() != ".parquet":
        return TableScan(text_file, progress)
    from widrow.io.tables.parquet import ParquetScan, ParquetTable  # imports pyarrow

    assert isinstance(text_file, ParquetTable)
    return ParquetScan(text_file)


def _build_table_metadata(scan: Scan) -> TableMetadata:
    layout = scan.layout
    column_count = len(layout.kinds)
    head_rows = scan.read(0, min(scan.sample_count, get_block_length(column_count)))
    time_column = find_time_column(head_rows, scan.numeric_columns, layout)
    channel_columns = [column for column in scan.numeric_columns if column != time_column]
    rate_estimate = RateEstimate(None)
    rate_source = ""
    carried = []
    if time_column is not None:
        block_slices = iter_block_slices(scan.sample_count, column_count)
        blocks = (scan.read(rows.start, rows.stop, [time_column])[:, 0] for rows in block_slices)
        rate_estimate = estimate_rate(head_rows[:, time_column].copy(), blocks, time_column, layout)
        rate_source = f"from {layout.format_column(time_column)}" if rate_estimate.fs else ""
        carried = [f"the time in {layout.format_column(time_column)}"]
    notes = [*scan.notes, *_iter_text_column_notes(scan), *_build_rate_notes(rate_estimate, layout.stated_rate)]
    is_detected_comma = layout.separator == "," and not scan.text_file.separator
    if is_detected_comma and not layout.header.names and _may_be_single_column(head_rows):
        scan.close()
        raise WidrowError(
            f"{scan.text_file.path} is ambiguous: a row such as {scan.head_lines[layout.start_line]} may be two "
            "columns, or one with a decimal comma; add a header line with a name for each column"
        )
    if len(channel_columns) > max(_TRANSPOSED_CHANNEL_COUNT, _TRANSPOSED_CHANNELS_PER_ROW * scan.sample_count):
        notes.append("There are far more columns than rows. If each row is a channel, transpose the table.")
    format_description = "text table"
    if layout.separator in SEPARATOR_NAMES:
        format_description += f" separated by {SEPARATOR_NAMES[layout.separator]}"
    if layout.decimal_mark == ",":
        format_description += ", with decimal commas"
    metadata = RecordingMetadata(
        scan.sample_count,
        layout.stated_rate or rate_estimate.fs,
        fill_missing_names([layout.get_name(column) for column in channel_columns]),
        tuple(map(layout.get_unit, channel_columns)),
        format_description=scan.text_file.description or format_description,
        rate_source="as stated in the file" if layout.stated_rate else rate_source,
        roles=tuple(_infer_role_from_heading(scan, head_rows[:, column], column) for column in channel_columns),
        carried=(
            *carried,
            *(f"the text in {layout.format_column(column)}" for column in scan.text_columns if column != time_column),
            *scan.text_file.other_parts,
        ),
        notes=tuple(notes),
        discontinuities=rate_estimate.jump_indices,
    )
    text_file, text_columns = scan.text_file, scan.text_columns
    return TableMetadata(text_file, layout, metadata, channel_columns, text_columns, time_column, rate_estimate.fs)


def _build_rate_notes(rate_estimate: RateEstimate, stated_rate: float | None) -> list[str]:
    if not stated_rate:
        return list(rate_estimate.notes)
    notes = [note for note in rate_estimate.notes if get_remedy_parameter(note) != "fs"]
    if rate_estimate.fs and abs(rate_estimate.fs / stated_rate - 1) > _RATE_MISMATCH_TOLERANCE:
        text = f"The stated rate of {stated_rate:g} Hz was used, but the times give {rate_estimate.fs:g} Hz."
        notes.append(Note(text, "fs"))
    return notes


def _infer_role_from_heading(scan: Scan, values: Array, column: int) -> ChannelRole:
    layout = scan.layout
    if not layout.get_unit(column) and is_calendar_field(values, layout.get_name(column), scan.is_integer[column]):
        return ChannelRole.CALENDAR
    return ChannelRole.TIMESTAMPS if is_named_time_column(values, column, layout) else ChannelRole.SIGNAL


def _may_be_single_column(head_rows: Array) -> bool:
    """Return whether two integer columns could be the integer and fractional parts of one."""
    if head_rows.shape[1] != 2 or np.any(head_rows != np.rint(head_rows)):
        return False
    integer_parts, fractions = head_rows.T
    if fractions.min() < 0 or fractions.max() <= 1 or np.all(np.diff(integer_parts) > 0):
        return False
    return bool(fractions.max() < 10 or len(fractions) < _MIN_CONCLUSIVE_ROW_COUNT or np.ptp(integer_parts) <= 1)


def _iter_text_column_notes(scan: Scan) -> Iterator[str]:
    """Yield a note for each text column that was probably meant to be numeric, since it is not read as a channel."""
    layout = scan.layout
    lines = scan.head_lines[layout.start_line :][:_INSPECTED_ROW_COUNT]
    table = [split_cells(line, layout.separator) for line in lines if line.strip()]
    for column in layout.get_columns("text"):
        cells = [unquote_cell(row[column]) for row in table if column < len(row)]
        text_cells = [cell for cell in cells if classify_cell(cell) == "text"]
        near_numbers = set(filter(_NUMBER_WITH_AFFIX.fullmatch, cells))
        if text_cells and _MAX_CELLS_PER_NEAR_NUMBER * len(near_numbers) > len(cells):
            preview, label = text_cells[0][:MAX_PREVIEW_CHARACTERS], layout.format_column(column)
            yield f"Text such as {preview!r} prevents reading {label} as a channel; keep only numbers in it."

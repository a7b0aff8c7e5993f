"""Excel workbooks: one sheet is read as CSV text, and its changed cells are replaced in a copy of the workbook."""

import contextlib
import csv
import datetime
import io
import itertools
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from widrow.errors import WidrowError
from widrow.io.blocks import concatenate_blocks
from widrow.io.dependencies import import_optional
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.tables.cells import classify_cell, detect_decimal_mark, is_ambiguous_number
from widrow.io.tables.layout import SINGLE_COLUMN_SEPARATOR
from widrow.io.tables.output import TableOutput
from widrow.io.tables.reader import TableMetadata
from widrow.io.tables.rows import find_row_indices, parse_rows
from widrow.io.tables.text import TextFile
from widrow.io.tables.typed_columns import build_dataframe
from widrow.validation import Array

_MAX_ROW_COUNT = 2**20  # of a sheet, with its header
_MAX_COLUMN_COUNT = 2**14
_MAX_CELL_CHARACTERS = 2**15 - 1
_MAX_EXACT_INTEGER = 10**15 - 1  # Excel keeps 15 digits
_MIN_CANDIDATE_ROW_COUNT = 16  # a sheet with fewer numeric rows holds settings or a summary, if another has more


@dataclass(frozen=True, kw_only=True)
class Sheet(TextFile):
    """One sheet as CSV text, with a line for each row."""

    name: str
    cells: Array  # (rows, columns) of Python objects; a formula's value is "" unless the file stores one
    workbook_bytes: bytes

    def detach(self) -> Self:
        return self


def open_table(path: Path) -> Sheet:
    import_optional("openpyxl", str(path), "tables")
    workbook_bytes = path.read_bytes()
    with _translate_errors(f"{path} cannot be read as a workbook"):
        frames = pd.read_excel(
            io.BytesIO(workbook_bytes), None, header=None, dtype=object, na_filter=False, engine="openpyxl"
        )
    sheets = {str(name): frame.to_numpy() for name, frame in frames.items() if frame.size}
    name = _select_sheet(path, sheets)
    text = io.StringIO()
    rows = (map(_format_cell, row) for row in sheets[name])
    if "," in map(detect_decimal_mark, {cell for cell in sheets[name].flat if isinstance(cell, str)}):
        rows = (map(_disambiguate_number, row) for row in rows)
    csv.writer(text).writerows(rows)
    return Sheet(
        path,
        content=np.frombuffer(text.getvalue().encode(), np.uint8),
        separator="," if sheets[name].shape[1] > 1 else SINGLE_COLUMN_SEPARATOR,
        description=f"Excel workbook, sheet {name!r}",
        other_parts=("the other sheets",) if len(sheets) > 1 else (),
        name=name,
        cells=sheets[name],
        workbook_bytes=workbook_bytes,
    )


@contextlib.contextmanager
def _translate_errors(message: str) -> Iterator[None]:
    with translate_parser_errors(message), warnings.catch_warnings(action="ignore"):  # about styles and extensions
        yield


def _select_sheet(path: Path, sheets: dict[str, Array]) -> str:
    """Return the name of the only sheet that may contain the table."""
    row_counts = {name: _count_numeric_rows(cells) for name, cells in sheets.items()}
    for min_row_count in (_MIN_CANDIDATE_ROW_COUNT, 1, 0):
        names = [name for name, row_count in row_counts.items() if row_count >= min_row_count]
        if len(names) > 1:
            listing = ", ".join(f"{name!r} ({len(sheets[name]):,} rows)" for name in names)
            raise WidrowError(f"{path} has several sheets with a table: {listing}; save one as a workbook of its own")
        if names:
            return names[0]
    raise WidrowError(f"every sheet of {path} is empty")


def _count_numeric_rows(cells: Array) -> int:
    """Return the number of rows that contain a number, up to `_MIN_CANDIDATE_ROW_COUNT`."""
    rows = (row for row in cells if any(classify_cell(str(cell)) == "number" for cell in row if cell != ""))
    return len(list(itertools.islice(rows, _MIN_CANDIDATE_ROW_COUNT)))


def _format_cell(value: object) -> object:
    return f"{value.total_seconds()} s" if isinstance(value, datetime.timedelta) else value


def _disambiguate_number(value: object) -> object:
    """Next to text with decimal commas, 1.234 could have a thousands separator, but 1.2340 cannot."""
    return f"{value}0" if isinstance(value, float) and is_ambiguous_number(str(value)) else value


def write_table(path: Path, output: TableOutput) -> list[str]:
    """Write a workbook, and return notes on any information lost."""
    openpyxl = import_optional("openpyxl", f"writing {path.name}", "tables")
    source = output.source
    if source and isinstance(source.text_file, Sheet) and output.columns == source.channel_columns:
        with _translate_errors(f"{source.text_file.path} cannot be copied; write .csv or .parquet"):
            workbook = openpyxl.load_workbook(io.BytesIO(source.text_file.workbook_bytes), rich_text=True)
        notes = _replace_cells(workbook[source.text_file.name], source, source.text_file, output.blocks)
        workbook.save(path)
        return notes
    _check_size(output.metadata.sample_count, len(output.metadata.channels))
    frame, notes = build_dataframe(output)
    _check_size(*frame.shape)
    frame = frame.apply(_convert_unsupported_values)
    message = "the table has a value that a workbook cannot store; write .csv or .parquet"
    with pd.ExcelWriter(path, engine="openpyxl") as writer, _translate_errors(message):
        frame.to_excel(writer, index=False)
        for cell in itertools.chain.from_iterable(writer.book.active):
            if isinstance(cell.value, str):
                cell.data_type = "s"  # openpyxl takes text such as "=A1" for a formula
    return notes


def _check_size(row_count: int, column_count: int) -> None:
    if row_count >= _MAX_ROW_COUNT or column_count > _MAX_COLUMN_COUNT:
        raise WidrowError(
            f"a sheet holds {_MAX_ROW_COUNT - 1:,} rows of {_MAX_COLUMN_COUNT:,} columns, but the table has "
            f"{row_count:,} of {column_count:,}; write .parquet or .csv"
        )


def _convert_unsupported_values(column: pd.Series[Any]) -> pd.Series[Any]:
    """Return `column`, as text if a workbook would round its integers or times, or drop their time zone."""
    values, kind = column.dropna(), column.dtype.kind
    if kind == "O" and any(len(str(value)) > _MAX_CELL_CHARACTERS for value in values):
        raise WidrowError(f"{column.name} has a cell of over {_MAX_CELL_CHARACTERS:,} characters; write .csv")
    if kind in "iu":
        is_supported = bool((values.abs() <= _MAX_EXACT_INTEGER).all())
    elif kind == "M":
        is_supported = not values.dt.tz and bool((values.dt.round("ms") == values).all())
    else:
        is_supported = kind != "m"  # pandas would write a duration as a plain number of days
    if is_supported:
        return column
    return column.astype(object).map(lambda value: str(_format_cell(value)), na_action="ignore")


def _replace_cells(worksheet: Any, source: TableMetadata, sheet: Sheet, blocks: Iterable[Array]) -> list[str]:
    """Put `blocks` into the channels' cells where they differ, and return notes on any information lost."""
    formula_count = 0
    # openpyxl saves a formula without its value, which only a spreadsheet program could compute again.
    for cell in itertools.chain.from_iterable(worksheet.iter_rows(1, len(sheet.cells), 1, sheet.cells.shape[1])):
        if cell.data_type == "f" and (value := sheet.cells[cell.row - 1, cell.column - 1]) != "":
            cell.value = value
            cell.data_type = "s" if isinstance(value, str) else cell.data_type
            formula_count += 1
    rows = {
        block.start_line + index: block.lines[index]
        for block in sheet.iter_blocks()
        for index in find_row_indices(block, source.layout)
    }
    data = concatenate_blocks(blocks, source.metadata.sample_count, float)
    original = parse_rows(list(rows.values())[: len(data)], source.layout).values[:, source.channel_columns]
    row_indices = list(rows)
    for sample, channel in np.argwhere((data != original) & (np.isfinite(data) | np.isfinite(original))).tolist():
        cell = worksheet.cell(row_indices[sample] + 1, source.channel_columns[channel] + 1)
        cell.value = data[sample, channel] if np.isfinite(data[sample, channel]) else None
    return [f"The formulas of the sheet {sheet.name!r} were replaced by their values."] if formula_count else []

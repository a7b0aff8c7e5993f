"""Parsing the lines of a table into numbers. An invalid or ambiguous cell raises an error."""

import contextlib
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from widrow.io.tables import timestamps
from widrow.io.tables.cells import classify_cell, is_ambiguous_number, parse_number, split_cells, unquote_cell
from widrow.io.tables.header import COMMENT_PREFIX
from widrow.io.tables.layout import SINGLE_COLUMN_SEPARATOR, TableLayout
from widrow.io.tables.text import LineBlock, TextFile
from widrow.validation import Array

_MIN_PANDAS_FILE_BYTES = 2**19  # for a smaller file, importing pandas takes longer than parsing without it
_UNUSED_CHARACTER = "\x1f"
_COMMON_MISSING_VALUES = ["", "NaN", "nan", "NA"]
_MAX_PREVIEW_CHARACTERS = 40  # of a cell quoted in a message


class RowParseError(Exception):
    """An invalid row, with its index among the rows passed to `parse_rows`."""

    def __init__(self, row: int, detail: str) -> None:
        self.row = row
        self.detail = detail


class ParsedRows(NamedTuple):
    """The result of `parse_rows`."""

    values: Array  # (rows, columns), with timestamps in seconds and NaN for text
    text_errors: dict[int, list[RowParseError]]  # the non-numeric cells in each column of kind "gap"


def find_row_indices(block: LineBlock, layout: TableLayout) -> list[int]:
    """Return the indices of the lines in `block` that are table rows, excluding titles, comments and blank lines."""
    lines = block.lines
    first_index = max(0, layout.start_line - block.start_line)
    blank_characters = " \xa0\x1a\0" + ("" if layout.keep_empty_rows else f'{layout.separator}"')
    blank_characters += "" if layout.separator == "\t" else "\t"
    allows_comments = layout.kinds[0] != "text"
    return [
        index
        for index, line in enumerate(lines[first_index:], first_index)
        if (line[-1:].isdigit() and line[0] in "-0123456789")
        or (line.strip(blank_characters) and not (allows_comments and COMMENT_PREFIX.match(line)))
    ]


def iter_rows(text_file: TextFile, layout: TableLayout) -> Iterator[str]:
    """Return an iterator over all rows of the file, followed by any footer lines."""
    return (block.lines[index] for block in text_file.iter_blocks() for index in find_row_indices(block, layout))


def parse_regular_block(block: LineBlock, layout: TableLayout, file_size: int) -> Array | None:
    """Parse the lines below the header with pandas. Return None if they are irregular or the file is small."""
    if file_size < _MIN_PANDAS_FILE_BYTES:
        return None
    preamble = block.lines[: layout.start_line - block.start_line] if block.start_line < layout.start_line else []
    content = block.utf8_bytes[sum(len(line.encode(errors="surrogateescape")) + 1 for line in preamble) :]
    try:
        columns = _read_columns_with_pandas(content, layout)
        row_count = block.line_count - len(preamble)
        if len(columns[0]) != row_count or not layout.min_cell_count <= len(columns) <= len(layout.kinds):
            return None
        values, text_errors = _parse_columns(columns, row_count, layout)
    except ValueError, RowParseError:
        return None
    if np.isnan(values[:, layout.min_cell_count - 1]).any():  # pandas pads a blank or short row with NaN
        is_padded = content.count(layout.separator.encode()) != row_count * (len(columns) - 1)
        if is_padded or np.isnan(values).all(axis=1).any():
            return None
    return None if text_errors else values


def _read_columns_with_pandas(content: bytes, layout: TableLayout) -> list[Array]:
    import pandas as pd

    dtypes = {"number": np.dtype(float), "text": np.dtype(object), "gap": np.dtype(object)}
    separator = {" ": r"\s+", SINGLE_COLUMN_SEPARATOR: _UNUSED_CHARACTER}.get(layout.separator, layout.separator)
    frame = pd.read_csv(
        io.BytesIO(content),
        sep=separator,
        decimal=layout.decimal_mark or _UNUSED_CHARACTER,
        header=None,
        dtype={column: dtypes[kind] for column, kind in enumerate(layout.kinds) if kind in dtypes},
        parse_dates=layout.get_columns("timestamp"),
        date_format="ISO8601",  # other forms are left as text
        keep_default_na=False,
        na_values=dict.fromkeys(layout.get_columns("number"), _COMMON_MISSING_VALUES),  # type: ignore[arg-type]
        skip_blank_lines=False,
        low_memory=False,
        encoding_errors="surrogateescape",
    )
    return [(cells.dt.tz_localize(None) if cells.dtype.kind == "M" else cells).to_numpy() for _, cells in frame.items()]


def parse_rows(rows: list[str], layout: TableLayout) -> ParsedRows:
    """Parse rows of any form, or raise `RowParseError` for the first invalid row."""
    return _parse_columns(split_columns(rows, layout), len(rows), layout)


def _parse_columns(columns: list[Any], row_count: int, layout: TableLayout) -> ParsedRows:
    values = np.full((row_count, len(layout.kinds)), np.nan, order="F")
    text_errors: dict[int, list[RowParseError]] = {}
    errors: list[RowParseError] = []
    for column, cells in enumerate(columns):
        kind = layout.kinds[column]
        if isinstance(cells, np.ndarray) and cells.dtype != object:  # already parsed by pandas
            values[:, column] = timestamps.convert_to_seconds(cells) if cells.dtype.kind == "M" else cells
        elif kind == "timestamp":
            values[:, column] = timestamps.parse_timestamps(cells, layout.day_first)
            unparsed_rows = np.flatnonzero(np.isnan(values[:, column])).tolist()
            text_rows = (row for row in unparsed_rows if classify_cell(cells[row]) == "text")
            errors += [_make_cell_error(row, column, cells[row], layout) for row in itertools.islice(text_rows, 1)]
        elif kind == "number" and (numbers := _parse_numbers_fast(cells, layout.decimal_mark)) is not None:
            values[:, column] = numbers
        elif kind in ("number", "gap"):
            value_by_cell = {cell: parse_number(cell, layout.decimal_mark) for cell in set(cells)}
            values[:, column] = np.array([value_by_cell[cell] for cell in cells], float)
            if None in value_by_cell.values():
                text_rows = (row for row, cell in enumerate(cells) if value_by_cell[cell] is None)
                column_errors = [_make_cell_error(row, column, cells[row], layout) for row in text_rows]
                if kind == "gap":
                    text_errors[column] = column_errors
                else:
                    errors.append(column_errors[0])
    if errors:
        raise min(errors, key=lambda error: error.row)
    return ParsedRows(values, text_errors)


def split_columns(rows: list[str], layout: TableLayout) -> list[Any]:
    """Return the unparsed cells of each column."""
    column_count = len(layout.kinds)
    table = [split_cells(row, layout.separator) for row in rows]
    min_cell_count = layout.min_cell_count
    for index, cells in enumerate(table):
        if len(cells) != column_count:
            nonempty_columns = [column for column, cell in enumerate(cells) if unquote_cell(cell)]
            if nonempty_columns and (len(cells) < min_cell_count or nonempty_columns[-1] >= column_count):
                expected_count = len(layout.kinds) if len(cells) > column_count else min_cell_count
                detail = f": found {len(cells)} cells where rows have {expected_count}; correct or delete the line"
                raise RowParseError(index, detail)
            table[index] = (cells + [""] * column_count)[:column_count]
    return list(zip(*table, strict=True))


def _parse_numbers_fast(cells: Sequence[str], decimal_mark: str) -> Array | None:
    """Parse one numeric column, which may have empty cells, with NumPy. Return None if it is irregular."""
    text = "\n".join(cells)
    if decimal_mark and "_" not in text and ("," if decimal_mark == "." else ".") not in text:
        with contextlib.suppress(ValueError):
            return np.array([cell or "nan" for cell in text.replace(",", ".").split("\n")], float)
    return None


def _make_cell_error(row: int, column: int, cell: str, layout: TableLayout) -> RowParseError:
    if layout.kinds[column] == "timestamp":
        detail = "is not a time; correct it, or leave the cell empty"
    elif is_ambiguous_number(cell):
        detail = "could be a fraction or thousands; save the table with one decimal mark and no thousands separators"
    else:
        detail = "is not a number; correct it, or write NaN for a missing sample"
    preview = unquote_cell(cell)[:_MAX_PREVIEW_CHARACTERS]
    return RowParseError(row, f", {layout.format_column(column)}: {preview!r} {detail}")

"""A table of records for the networks. Its cells stay text, and only the requested columns are parsed as numbers."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from widrow.errors import WidrowError
from widrow.io.atomic import PathLike, validate_input_file
from widrow.io.tables.cells import MAX_PREVIEW_CHARACTERS, WHITESPACE_SEPARATOR, CellKind, classify_cell, split_cells
from widrow.io.tables.containers import open_table
from widrow.io.tables.dataframe_layout import NUMERIC_COLUMN_RATIO, find_dataframe_layout
from widrow.io.tables.header import format_heading
from widrow.io.tables.rows import RowParseError, find_row_indices, parse_regular_block, parse_rows, split_columns
from widrow.io.tables.text import LineBlock
from widrow.io.tables.totals import describe_total_rows, find_total_rows
from widrow.validation import Array

_BATCH_CELL_COUNT = 2**19
_MIN_BATCH_ROW_COUNT = 256  # amortises the cost per column, so that the time is linear in the width


class DataTable:
    """The rows of a table, read by column.

    Attributes
    ----------
    headings
        The name and unit of each column, by its index in the file. Empty columns with no name are omitted.
    kinds
        The kind of each column in the file; "gap" if it is empty.
    is_record
        For each row, False if it is incomplete or a total. The `read_` methods skip those rows.
    notes
        A sentence on each kind of row that is skipped.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = validate_input_file(path)
        self.text_file = open_table(self.path)
        blocks = self.text_file.iter_blocks()
        first_block = next(blocks, LineBlock("", 0))
        layout = self.layout = find_dataframe_layout(self.path, first_block.lines, self.text_file.separator)
        self._rows = [
            block.lines[index]
            for block in itertools.chain([first_block], blocks)
            for index in find_row_indices(block, layout)
        ]
        self.notes: list[str] = []
        self.is_record = self._find_records()
        self._record_indices = np.flatnonzero(self.is_record)
        if not len(self._record_indices):
            raise WidrowError(f"{self.path} contains no complete row")
        self.kinds = list(layout.kinds)
        sparse_columns = layout.get_columns("gap")
        for column, cells in zip(sparse_columns, self.read_cells(sparse_columns), strict=True):
            self.kinds[column] = _classify_sparse_column(cells)
        columns = [column for column, kind in enumerate(self.kinds) if kind != "gap" or layout.get_name(column)]
        self.headings = {
            column: format_heading(layout.get_name(column) or f"column {index + 1}", layout.get_unit(column))
            for index, column in enumerate(columns)
        }

    def read_cells(self, columns: Sequence[int]) -> list[list[str]]:
        """Return the cells of each of `columns` as they are in the file, with any quotes and padding."""
        cells: list[list[str]] = [[] for _ in columns]
        for indices, rows in self._iter_batches() if columns else ():
            try:
                table = split_columns(rows, self.layout)
            except RowParseError as error:
                raise self._make_error(indices, error) from None
            for column_cells, column in zip(cells, columns, strict=True):
                column_cells += table[column]
        return cells

    def read_numbers(self, columns: Sequence[int]) -> Array:
        """Return an array with the values of `columns`; NaN for a missing or infinite value."""
        kinds: list[CellKind] = ["text"] * len(self.kinds)
        for column in columns:
            kinds[column] = "number"
        layout = copy.replace(self.layout, kinds=tuple(kinds))
        batches = [np.empty((0 if columns else len(self._record_indices), len(columns)))]
        for indices, rows in self._iter_batches() if columns else ():
            values = parse_regular_block(LineBlock("\n".join(rows), layout.start_line), layout, self.text_file.size)
            try:
                batches.append((parse_rows(rows, layout).values if values is None else values)[:, columns])
            except RowParseError as error:
                raise self._make_error(indices, error) from None
        numbers = np.concatenate(batches)
        numbers[np.isinf(numbers)] = np.nan
        return numbers

    def iter_row_cells(self, columns: Sequence[int]) -> Iterator[list[str]]:
        """Yield the cells of `columns` for every row, including those that are not records."""
        padding = [""] * len(self.kinds)
        for row in self._rows:
            cells = split_cells(row, self.layout.separator) + padding if columns else padding
            yield [cells[column] for column in columns]

    def _iter_batches(self) -> Iterator[tuple[Array, list[str]]]:
        batch_length = max(_BATCH_CELL_COUNT // len(self.layout.kinds), _MIN_BATCH_ROW_COUNT)
        for start in range(0, len(self._record_indices), batch_length):
            indices = self._record_indices[start : start + batch_length]
            yield indices, [self._rows[index] for index in indices.tolist()]

    def _find_records(self) -> Array:
        """Return the mask `is_record`, after deleting the totals and remarks at the end of the table."""
        layout, rows = self.layout, self._rows
        while rows and not rows[-1].strip(layout.separator + ' "'):  # spreadsheets export rows of empty cells
            rows.pop()
        end = len(rows)
        while end and self._is_remark(rows[end - 1]):
            end -= 1
        if end < len(rows):
            self.notes.append(f"The text below the table was not read: {rows[end][:MAX_PREVIEW_CHARACTERS]!r}.")
            del rows[end:]
        is_record = np.array([self._count_cells(row) >= layout.min_cell_count for row in rows], bool)
        total_indices = find_total_rows(rows, layout)
        if len(incomplete_indices := np.setdiff1d(np.flatnonzero(~is_record), total_indices)):
            line_number = self._find_line_number(int(incomplete_indices[0]))
            self.notes.append(
                f"Rows with too few cells were excluded: {len(incomplete_indices):,}, first line {line_number}."
            )
        if total_indices:
            self.notes.append(describe_total_rows(rows, total_indices))
            is_record[total_indices] = False
        while total_indices[-1:] == [len(rows) - 1]:
            del rows[total_indices.pop()]
        return is_record[: len(rows)]

    def _is_remark(self, row: str) -> bool:
        """Return whether `row` is a line of text, not a record whose numbers are missing."""
        kinds = list(map(classify_cell, split_cells(row, self.layout.separator)))
        if "number" in kinds or "number" not in self.layout.kinds:
            return False
        return len(kinds) < len(self.layout.kinds) or (kinds[0] == "text" and self.layout.kinds[0] != "text")

    def _count_cells(self, row: str) -> int:
        separator = self.layout.separator
        is_plain = separator != WHITESPACE_SEPARATOR and '"' not in row
        return row.count(separator) + 1 if is_plain else len(split_cells(row, separator))

    def _find_line_number(self, row_index: int) -> int:
        for block in self.text_file.iter_blocks():
            line_indices = find_row_indices(block, self.layout)
            if row_index < len(line_indices):
                return block.get_line_number(line_indices[row_index])
            row_index -= len(line_indices)
        raise WidrowError(f"{self.path} changed while it was being read; run again once it is complete")

    def _make_error(self, row_indices: Array, error: RowParseError) -> WidrowError:
        return WidrowError(f"{self.path}, line {self._find_line_number(int(row_indices[error.row]))}{error.detail}")


def _classify_sparse_column(cells: list[str]) -> CellKind:
    """Return the kind of a column that is mostly empty at the start of the table."""
    counts = Counter[CellKind]()
    for cell, count in Counter(cells).items():
        counts[classify_cell(cell)] += count
    if counts["gap"] == len(cells):
        return "gap"
    return "number" if counts["number"] > NUMERIC_COLUMN_RATIO * (counts["text"] + counts["timestamp"]) else "text"

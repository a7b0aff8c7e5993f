"""Writing a copy of the input table in which only the changed cells are replaced."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from widrow.errors import WidrowError
from widrow.io.compression import get_content_suffix
from widrow.io.tables.cells import WHITESPACE_SEPARATOR, escape_line, requote_cell, split_cells
from widrow.io.tables.header import COMMENT_PREFIX, format_heading
from widrow.io.tables.layout import SINGLE_COLUMN_SEPARATOR, TableLayout
from widrow.io.tables.number_format import NumberFormat
from widrow.io.tables.reader import TableMetadata
from widrow.io.tables.rows import find_row_indices, parse_regular_block, parse_rows
from widrow.io.tables.text import EMBEDDED_NEWLINE, LineBlock
from widrow.validation import Array


def rewrite_table(path: Path, table_metadata: TableMetadata, columns: list[int], blocks: Iterable[Array]) -> None:
    """Copy the input table to `path`, with `blocks` in `columns` and all other channels dropped."""
    # Timestamps are copied as text, so they need not be parsed.
    text_file = table_metadata.text_file
    kinds = tuple("text" if kind == "timestamp" else kind for kind in table_metadata.layout.kinds)
    layout = copy.replace(table_metadata.layout, kinds=kinds)
    separator = select_separator(path, table_metadata)
    dropped_columns = set(table_metadata.channel_columns) - set(columns)
    number_formats = {column: NumberFormat(layout) for column in columns}
    queue = _RowQueue(blocks)
    remaining_count = table_metadata.metadata.sample_count
    with text_file.open_output(path) as file:
        for block in text_file.iter_blocks():
            lines = block.lines
            row_indices = find_row_indices(block, table_metadata.layout)[:remaining_count]
            if rows := [lines[index] for index in row_indices]:
                old_values = parse_regular_block(LineBlock("\n".join(rows), layout.start_line), layout, text_file.size)
                old_values = parse_rows(rows, layout).values if old_values is None else old_values
                new_values = queue.take_rows(len(rows))
                table = _replace_changed_cells(rows, old_values, new_values, number_formats, layout.separator)
                if dropped_columns:
                    table = (_drop_columns(dropped_columns, cells) for cells in table)
                for index, line in zip(row_indices, _join_rows(table, layout.separator, separator), strict=True):
                    lines[index] = line
            if separator != layout.separator or dropped_columns:
                lines = [line if line.strip(layout.separator) else "" for line in lines]
                if not block.start_line:
                    _convert_header(lines, layout, dropped_columns, separator)
            header_indices = () if block.start_line else layout.header.line_indices
            for index in (*header_indices, *(row_indices if table_metadata.text_columns else ())):
                lines[index] = escape_line(lines[index], separator)
            file.write("\n".join(lines).replace(EMBEDDED_NEWLINE, "\n") + "\n")
            remaining_count -= len(row_indices)
    if remaining_count:
        raise WidrowError(f"{text_file.path} changed while it was being read; run again once it is complete")
    queue.drain_blocks()


def select_separator(path: Path, table_metadata: TableMetadata) -> str:
    """Return the input's separator, unless `path` has a different suffix that implies another."""
    suffix = get_content_suffix(path)
    source_separator = table_metadata.layout.separator
    if suffix == get_content_suffix(table_metadata.text_file.path) or source_separator == SINGLE_COLUMN_SEPARATOR:
        return source_separator
    if suffix == ".csv" and source_separator not in ",;":
        return ";" if table_metadata.layout.decimal_mark == "," else ","
    return "\t" if suffix == ".tsv" else source_separator


class _RowQueue:
    """A FIFO queue that regroups blocks of rows into other lengths."""

    def __init__(self, blocks: Iterable[Array]) -> None:
        self._blocks: Iterator[Array] = iter(blocks)
        self._buffer: list[Array] = []

    def take_rows(self, row_count: int) -> Array:
        while sum(map(len, self._buffer)) < row_count:
            self._buffer.append(next(self._blocks))
        rows = self._buffer[0] if len(self._buffer) == 1 else np.concatenate(self._buffer)
        self._buffer = [rows[row_count:]]
        return rows[:row_count]

    def drain_blocks(self) -> None:
        """Exhaust the iterator, so that the code that produces the blocks runs to completion."""
        for _ in self._blocks:
            pass


def _replace_changed_cells(
    rows: list[str], original_values: Array, values: Array, number_formats: dict[int, NumberFormat], separator: str
) -> Iterable[Sequence[str]]:
    """Return the cells of `rows`, reformatted where `values` differ from `original_values`.

    The keys of `number_formats` give the table column of each column of `values`.
    """
    table = [split_cells(row, separator) for row in rows]
    cell_counts = np.array(list(map(len, table)))
    columns: list[Sequence[str]] = list(itertools.zip_longest(*table, fillvalue=""))
    columns += [[""] * len(rows)] * (original_values.shape[1] - len(columns))
    for (column, number_format), new_values in zip(number_formats.items(), values.T, strict=True):
        old_values = original_values[:, column]
        if (is_changed := (new_values != old_values) & (np.isfinite(new_values) | np.isfinite(old_values))).any():
            cells = np.array(columns[column], object)
            original_cells = cells[is_changed].tolist()
            number_format.update_precision(original_cells, old_values)
            cells[is_changed] = number_format.format_cells(new_values[is_changed], original_cells)
            columns[column] = cells.tolist()
            cell_counts[is_changed] = np.maximum(cell_counts[is_changed], column + 1)
    padded_rows = zip(*columns, strict=True)
    if cell_counts.min() == len(columns):
        return padded_rows
    return (cells[:cell_count] for cells, cell_count in zip(padded_rows, cell_counts.tolist(), strict=True))


def _drop_columns(dropped_columns: set[int], cells: Sequence[str]) -> Sequence[str]:
    return [cell for column, cell in enumerate(cells) if column not in dropped_columns]


def _join_rows(table: Iterable[Sequence[str]], old_separator: str, new_separator: str) -> Iterator[str]:
    """Return lines joined with `new_separator`, from cells that were split at `old_separator`."""
    if old_separator == new_separator:
        return map(("" if old_separator == WHITESPACE_SEPARATOR else old_separator).join, table)
    return (new_separator.join([requote_cell(cell, new_separator) for cell in cells]) for cells in table)


def _convert_header(lines: list[str], layout: TableLayout, dropped_columns: set[int], separator: str) -> None:
    names, units, line_indices = layout.header
    if len(line_indices) == 1:
        names = tuple(map(format_heading, names, units, strict=True))
    for index, cells in zip(line_indices, (names, units), strict=False):
        comment = COMMENT_PREFIX.match(lines[index])
        output_cells = [requote_cell(cell, separator) for cell in _drop_columns(dropped_columns, cells)]
        lines[index] = (comment[0] if comment else "") + separator.join(output_cells)

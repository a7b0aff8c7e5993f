"""A single pass over a table that stores its values for random access."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np

from widrow.errors import WidrowError
from widrow.io.reader import ProgressCallback
from widrow.io.spool import Spool
from widrow.io.tables.cells import MAX_PREVIEW_CHARACTERS, classify_cell, split_cells
from widrow.io.tables.layout import SINGLE_COLUMN_SEPARATOR, find_layout
from widrow.io.tables.rows import ParsedRows, RowParseError, find_row_indices, parse_regular_block, parse_rows
from widrow.io.tables.text import LineBlock, TextFile
from widrow.validation import Array

_MAX_FOOTER_LINES = 30
_NUMERIC_COLUMN_RATIO = 10  # numeric cells per text cell above which the text is an error
_PRECHECK_ROW_COUNT = 8
_NON_CHANNEL_NAME = re.compile(r"(?i)|(?:comment|note|remark|x.value|time|start|increment).*")  # often left empty


class TableScan:
    """The values and summary statistics of every column. The caller must call `close`.

    Attributes
    ----------
    head_lines
        The first lines of the file.
    numeric_columns, text_columns
        The indices of the numeric columns, and of the text or timestamp columns. An empty column that is unnamed,
        or named as a comment or time, is in neither.
    value_counts, is_integer
        For each column: the number of non-missing values, and whether all are integers.
    """

    def __init__(self, text_file: TextFile, progress: ProgressCallback) -> None:
        self.text_file = text_file
        blocks = self.text_file.iter_blocks(size_factor=4)  # each call of pandas has a fixed cost
        first_block = next(blocks, LineBlock("", 0))
        self.head_lines = first_block.lines
        layout = self.layout = find_layout(text_file.path, first_block.lines, text_file.separator)
        column_count = len(layout.kinds)
        self._spool = Spool(column_count)
        self.read, self.close = self._spool.read, self._spool.close
        self.sample_count = 0
        self.notes: list[str] = []
        self.value_counts = np.zeros(column_count, int)
        self.is_integer = np.array([kind in ("number", "gap") for kind in layout.kinds])
        self._text_cell_counts = Counter[int]()
        self._first_text_errors: dict[int, str] = {}
        self._blank_count = 0
        try:
            self._parse_blocks(itertools.chain([first_block], blocks), progress)
        except BaseException:
            self.close()
            raise
        self.text_columns = sorted([*layout.get_columns("text", "timestamp"), *self._text_cell_counts])
        self.numeric_columns = [
            column
            for column in layout.get_columns("number", "gap")
            if column not in self._text_cell_counts
            and (self.value_counts[column] or not _NON_CHANNEL_NAME.fullmatch(layout.get_name(column)))
        ]

    def _parse_blocks(self, blocks: Iterator[LineBlock], progress: ProgressCallback) -> None:
        file_size = self.text_file.size
        for block in blocks:
            if (values := parse_regular_block(block, self.layout, file_size)) is None:
                values = self._parse_irregular_block(block, blocks)
            else:
                self.sample_count = self._spool.row_count + len(values)
            self._update_statistics(values)
            self._spool.append(values)
            progress("Reading", block.progress_fraction)
        if not self.sample_count:
            raise WidrowError(f"{self.text_file.path} contains no rows of numbers")
        for column, count in self._text_cell_counts.items():
            if self.value_counts[column] > _NUMERIC_COLUMN_RATIO * count:
                raise WidrowError(self._first_text_errors[column])
        if self._blank_count:
            self.notes.append(f"Blank lines were skipped ({self._blank_count:,}). For a missing sample, write NaN.")

    def _parse_irregular_block(self, block: LineBlock, blocks: Iterator[LineBlock]) -> Array:
        """Parse a block that may contain comments, blank lines, invalid rows, or the start of a footer."""
        row_indices = find_row_indices(block, self.layout)
        separator = self.layout.separator
        rows = [block.lines[index] for index in row_indices]
        values, text_errors = self._parse_up_to_footer(rows, block, row_indices, blocks)
        for column, errors in text_errors.items():
            self._text_cell_counts[column] += len(errors)
            self._first_text_errors.setdefault(column, self._format_error(errors[0], block, row_indices))
        # Spreadsheets export trailing rows of empty cells, which are not samples.
        nonempty_rows = (row for row in reversed(range(len(values))) if rows[row].strip(separator + " "))
        if (last_row := next(nonempty_rows, None)) is not None:
            self.sample_count = self._spool.row_count + last_row + 1
            if separator == SINGLE_COLUMN_SEPARATOR:
                self._blank_count += block.lines[row_indices[0] : row_indices[last_row]].count("")
        return values

    def _parse_up_to_footer(
        self, rows: list[str], block: LineBlock, row_indices: list[int], blocks: Iterator[LineBlock]
    ) -> ParsedRows:
        end = len(rows)
        first_error = None
        while True:  # a row of the wrong length is detected before an invalid cell in an earlier row
            try:
                parsed = parse_rows(rows[:end], self.layout)
                break
            except RowParseError as error:
                end = error.row
                first_error = error
        if first_error:
            later_rows = (rest.lines[index] for rest in blocks for index in find_row_indices(rest, self.layout))
            trailing_rows = list(itertools.islice(itertools.chain(rows[end:], later_rows), _MAX_FOOTER_LINES + 1))
            if not (end or self.sample_count) or not self._is_footer(trailing_rows):
                raise WidrowError(self._format_error(first_error, block, row_indices))
            self.notes.append(
                f"Line {block.get_line_number(row_indices[end])} and any below it are not complete numeric rows, "
                f"and were not read: {rows[end][:MAX_PREVIEW_CHARACTERS]!r}."
            )
        return parsed

    def _is_footer(self, lines: list[str]) -> bool:
        """Return whether the final `lines` are comments or totals, or a single truncated row."""
        rows = [split_cells(line, self.layout.separator) for line in lines]
        if len(rows) == 1 and len(rows[0]) <= max(self.layout.get_columns("number"), default=-1):
            return True
        if "number" not in self.layout.kinds or len(rows) > _MAX_FOOTER_LINES:
            return False
        if self.layout.kinds[0] == "text":
            return all("number" not in map(classify_cell, cells) for cells in rows)
        return not any(re.match(r"\W*\d", cells[0] or "0") for cells in rows)

    def _format_error(self, error: RowParseError, block: LineBlock, row_indices: list[int]) -> str:
        return f"{self.text_file.path}, line {block.get_line_number(row_indices[error.row])}{error.detail}"

    def _update_statistics(self, values: Array) -> None:
        is_missing = np.isnan(values)
        self.value_counts += len(values) - (is_missing.sum(axis=0) if is_missing.any() else 0)
        for row_count in (_PRECHECK_ROW_COUNT, len(values)):  # the first few rule out most columns
            columns = np.flatnonzero(self.is_integer)
            cells = values[:row_count, columns]
            self.is_integer[columns] = ((cells == np.rint(cells)) | is_missing[:row_count, columns]).all(axis=0)

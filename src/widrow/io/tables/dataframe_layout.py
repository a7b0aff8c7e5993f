"""The layout of a table of records. Unlike a recording, it may have no numeric column, or mix numbers with text."""

import copy
import re
from collections import Counter
from pathlib import Path

from widrow.io.tables.cells import WHITESPACE_SEPARATOR, CellKind, classify_cell, split_cells, unquote_cell
from widrow.io.tables.header import COMMENT_PREFIX, find_header
from widrow.io.tables.layout import SEPARATOR_NAMES, SINGLE_COLUMN_SEPARATOR, TableLayout, find_layout

_INSPECTED_ROW_COUNT = 2000
_MAX_CATEGORY_COUNT = 12
_MIN_MATCHING_ROW_FRACTION = 0.7  # of the lines, which must have the same cell count
NUMERIC_COLUMN_RATIO = 5  # numeric cells per text cell above which a column is numeric


def find_dataframe_layout(path: Path, lines: list[str], known_separator: str) -> TableLayout:
    """Return the layout of the table that begins with `lines`."""
    if text_layout := _find_text_layout(lines[:_INSPECTED_ROW_COUNT], known_separator):
        return text_layout
    layout = _include_leading_rows(find_layout(path, lines, known_separator), lines)
    if (
        layout.separator == WHITESPACE_SEPARATOR
        and layout.start_line == 1
        and layout.kinds[0] == "text"
        and not layout.header.names
    ):
        header = find_header(lines[:1], SINGLE_COLUMN_SEPARATOR, ["number"])
        if header.names:  # one heading over cells such as "shop 12"
            return copy.replace(layout, separator=SINGLE_COLUMN_SEPARATOR, kinds=("text",), header=header)
    rows = [split_cells(line, layout.separator) for line in lines[layout.start_line :][:_INSPECTED_ROW_COUNT]]
    kinds = list(layout.kinds)
    for column, cells in enumerate(zip(*(row for row in rows if len(row) == len(kinds)), strict=True)):
        # A repeated text value, as in "0", "1", "2", "3+", is a category; a single one among numbers is an error.
        counts = Counter(cells)
        if len(counts) <= _MAX_CATEGORY_COUNT and any(
            classify_cell(cell) == "text" and counts[cell] > 1 for cell in counts
        ):
            kinds[column] = "text"
    return copy.replace(layout, kinds=tuple(kinds))


def _include_leading_rows(layout: TableLayout, lines: list[str]) -> TableLayout:
    """Extend the table up to its header, across rows that were taken for titles because of text among their numbers."""
    numeric_columns = layout.get_columns("number")
    start = layout.start_line
    while start:
        kinds = list(map(classify_cell, split_cells(lines[start - 1], layout.separator)))
        if len(kinds) <= numeric_columns[-1] or COMMENT_PREFIX.match(lines[start - 1]):
            return layout
        if "number" not in kinds:
            break
        if 2 * sum(kinds[column] == "number" for column in numeric_columns) < len(numeric_columns):
            return layout
        start -= 1
    header = find_header(lines[:start], layout.separator, layout.kinds)
    is_extended = start < layout.start_line and len(header.names) == len(layout.kinds) and all(header.names)
    return copy.replace(layout, header=header, start_line=start) if is_extended else layout


def _find_text_layout(lines: list[str], known_separator: str) -> TableLayout | None:
    """Return the layout of a table with no numeric column, or None.

    Most lines must have the same cell count, and the first such line is the header.
    """
    line_indices = [
        index for index, line in enumerate(lines) if any(map(str.isalnum, line)) and not COMMENT_PREFIX.match(line)
    ]
    if not line_indices:
        return None
    separators = list(SEPARATOR_NAMES)
    if not any(re.search(r"\d", lines[index]) for index in line_indices[1:]):
        separators.append(SINGLE_COLUMN_SEPARATOR)
    for separator in [known_separator] if known_separator else separators:
        table = {index: split_cells(lines[index], separator) for index in line_indices}
        column_count, row_count = Counter(map(len, table.values())).most_common(1)[0]
        if (column_count == 1 and separator != SINGLE_COLUMN_SEPARATOR) or row_count < max(
            2, _MIN_MATCHING_ROW_FRACTION * len(line_indices)
        ):
            continue
        rows = {index: cells for index, cells in table.items() if len(cells) == column_count}
        second_half_columns = zip(*list(rows.values())[row_count // 2 :], strict=True)
        if any(
            kind_counts["number"] > NUMERIC_COLUMN_RATIO * kind_counts["text"]
            for kind_counts in (Counter(map(classify_cell, cells)) for cells in second_half_columns)
        ):
            return None
        kinds: list[CellKind] = [
            "text" if any(map(unquote_cell, cells)) else "gap" for cells in zip(*rows.values(), strict=True)
        ]
        text_columns = [column for column in range(1, column_count) if kinds[column] == "text"]  # empty in title lines
        start = 1 + next(
            (index for index, cells in rows.items() if all(unquote_cell(cells[column]) for column in text_columns)),
            min(rows),
        )
        header = find_header(lines[:start], separator, ["number" if kind == "text" else kind for kind in kinds])
        return TableLayout(separator, ".", tuple(kinds), header, start, None, day_first=False, keep_empty_rows=False)
    return None

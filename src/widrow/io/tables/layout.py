"""Locating the numeric block in a text file.

One heuristic, a variant of CSV dialect detection by row-pattern consistency, serves all vendors: the separator is the
first for which most lines have the same pattern of numeric and text cells. That pattern defines the columns, the block
starts at the first line that matches it, and the header is directly above.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from widrow.errors import WidrowError
from widrow.io.reader import MAX_CHANNEL_COUNT
from widrow.io.tables import timestamps
from widrow.io.tables.cells import (
    WHITESPACE_SEPARATOR,
    CellKind,
    classify_cell,
    detect_decimal_mark,
    is_ambiguous_number,
    parse_number,
    split_cells,
    unquote_cell,
)
from widrow.io.tables.header import COMMENT_PREFIX, TableHeader, find_header, join_stacked_values, parse_stated_rate
from widrow.io.tables.numeric_header import is_numeric_header

type Rows = list[list[str]]

SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "bars", ",": "commas", WHITESPACE_SEPARATOR: "spaces"}
SINGLE_COLUMN_SEPARATOR = "\uffff"  # a noncharacter, which occurs in no line
UNIX_TIME_RANGE = (3e8, 5e9)  # seconds, from 1979 to 2128

_MAX_SAMPLE_LINES = 200
_MAX_TITLE_LINES = 100
_MAX_SAMPLE_CHARACTERS = 2**16
_MIN_SAMPLE_LINES = 20
_RATE_ROW_WINDOW = 6  # lines that contain the start time, the rate and a sample, even with blank lines between
_OVERSAMPLING_FACTOR = 4  # lines inspected per sampled line
_MIN_INCREASING_FRACTION = 0.9  # of the steps of an index or time column
_MIN_INCREASING_DURATION_FRACTION = 0.85  # of the steps of a time column written with units
_CONCLUSIVE_MATCH_FRACTION = 0.95  # of the sampled lines; ends the search for a separator
_MIN_RELATIVE_SCORE = 0.7  # fraction of the best score at which an earlier separator is preferred
_TITLE_LINE = re.compile(rf"(?!{COMMENT_PREFIX.pattern}).*\w")
_DECIMAL_COMMA = re.compile(r"(?<!\S)[-+]?\d+,\d+(?:[eE][-+]?\d+)?(?!\S)")
# A cell that still contains several numbers, which indicates the wrong separator.
_UNSPLIT_NUMBERS = re.compile(r"""[-+.,;|\s]*\d[-+.,;|\s\deE]*|[^"]*(?:\d[;|\t]|[;|\t]-?\d).*""")


@dataclass(frozen=True)
class TableLayout:
    """The dialect and structure of a table. Column indices start at 0 and include columns that are not channels."""

    separator: str
    decimal_mark: str  # "" if undetermined
    kinds: tuple[CellKind, ...]  # "gap" for a column that is mostly empty at the start; numbers or text may follow
    header: TableHeader
    start_line: int  # index of the first line of the numeric block
    stated_rate: float | None  # in Hz, if a title line states one
    day_first: bool
    keep_empty_rows: bool  # without a time or label column, a row of empty cells is a missing sample

    @property
    def min_cell_count(self) -> int:
        """Trailing text cells may be omitted, but any other missing cell could shift the columns after it."""
        return max(self.get_columns("number", "timestamp"), default=len(self.kinds) - 1) + 1

    def get_columns(self, *kinds: CellKind) -> list[int]:
        return [index for index, kind in enumerate(self.kinds) if kind in kinds]

    def get_name(self, column: int) -> str:
        return self.header.names[column] if column < len(self.header.names) else ""

    def get_unit(self, column: int) -> str:
        return self.header.units[column] if column < len(self.header.units) else ""

    def format_column(self, column: int) -> str:
        """Format the column number and name for a message."""
        return f"column {column + 1}" + (f" ({self.get_name(column)})" if self.get_name(column) else "")


def find_layout(path: Path, lines: list[str], known_separator: str = "") -> TableLayout:
    """Return the layout of the table that begins with `lines`."""
    sampled_lines = _sample_lines(lines)
    candidates = [known_separator] if known_separator else [*SEPARATOR_NAMES, SINGLE_COLUMN_SEPARATOR]
    if not (detected := _detect_separator(sampled_lines, candidates)):
        raise WidrowError(f"{path} contains no table of numbers; save it with a row for each sample")
    separator, body_rows = detected
    if separator == "," and not known_separator and _has_decimal_commas(lines, sampled_lines, body_rows):
        candidates = [WHITESPACE_SEPARATOR, SINGLE_COLUMN_SEPARATOR]
        separator, body_rows = _detect_separator(sampled_lines, candidates) or detected
    if len(body_rows[0]) > MAX_CHANNEL_COUNT:
        raise WidrowError(f"{path} has over {MAX_CHANNEL_COUNT:,} columns; save it with a row for each sample")
    columns = list(zip(*body_rows, strict=True))
    kinds = [classify_column(cells) for cells in columns]
    if "number" not in kinds:
        raise WidrowError(f"{path} has no column that is mostly numbers")
    numeric_columns = [cells for cells, kind in zip(columns, kinds, strict=True) if kind == "number"]
    decimal_mark = _detect_table_decimal_mark(numeric_columns, separator)
    start_line = _find_first_row(lines, separator, kinds, body_rows)
    header = find_header(lines[:start_line], separator, kinds)
    if not header.names and is_numeric_header(lines[start_line:], separator, kinds, decimal_mark):
        start_line += 1
        header = find_header(lines[:start_line], separator, kinds)
    rate, start_line = _parse_rate_rows(lines, start_line, separator) or (None, start_line)
    first_values = np.array([parse_number(cell, decimal_mark) for cell in numeric_columns[0]], float)
    is_increasing = len(first_values) > 2 and np.mean(first_values[1:] > first_values[:-1]) > _MIN_INCREASING_FRACTION
    keep_empty_rows = not (is_increasing or "text" in kinds or "timestamp" in kinds)
    header_end = header.line_indices[-1] + 1 if header.line_indices else start_line
    while start_line > header_end and not lines[start_line - 1].strip(separator + ' "'):
        start_line -= 1
    titles = [line for index, line in enumerate(lines[:start_line]) if index not in header.line_indices]
    kinds += ["gap"] * (len(header.names) - len(kinds))
    day_first = "timestamp" in kinds and timestamps.is_day_first(columns[kinds.index("timestamp")])
    titles += join_stacked_values(lines[:start_line][-_MAX_TITLE_LINES:], separator)
    rate = rate or parse_stated_rate(titles, separator, decimal_mark)
    return TableLayout(separator, decimal_mark, tuple(kinds), header, start_line, rate, day_first, keep_empty_rows)


def _parse_rate_rows(lines: list[str], start_line: int, separator: str) -> tuple[float, int] | None:
    """Return the rate and first sample line, if each column starts with a Unix time and a rate, as Empatica's do."""
    rows = {}
    for index, line in enumerate(lines[start_line : start_line + _RATE_ROW_WINDOW], start_line):
        if cells := {cell for cell in split_cells(line, separator) if classify_cell(cell) == "number"}:
            rows[index] = {parse_number(cell, ".") or 0 for cell in cells}
    if len(rows) < 3 or [len(values) for values in rows.values()][:2] != [1, 1]:
        return None
    (start_time,), (rate,), samples, *_ = rows.values()
    is_start_time = UNIX_TIME_RANGE[0] < start_time < UNIX_TIME_RANGE[1] and max(rate, *samples) < start_time / 100
    return (rate, list(rows)[1] + 1) if is_start_time and rate > 0 else None


def _sample_lines(lines: list[str]) -> list[str]:
    """Return evenly spaced lines that contain digits, skipping some at the start, where titles are likely."""
    digit_lines = _filter_lines_with_digits(lines[:: 1 + len(lines) // (_OVERSAMPLING_FACTOR * _MAX_SAMPLE_LINES)])
    digit_lines = digit_lines if len(digit_lines) >= _MAX_SAMPLE_LINES else _filter_lines_with_digits(lines)
    fitting_count = _MAX_SAMPLE_CHARACTERS * len(digit_lines) // (1 + sum(map(len, digit_lines)))
    line_count = max(_MIN_SAMPLE_LINES, min(_MAX_SAMPLE_LINES, fitting_count))
    if len(digit_lines) <= line_count:
        return digit_lines
    indices = np.linspace((len(digit_lines) - line_count) // 4, len(digit_lines) - 1, line_count).astype(int)
    return [digit_lines[index] for index in indices]


def _filter_lines_with_digits(lines: list[str]) -> list[str]:
    """Return the lines that contain a digit, excluding comments unless all of them are comments."""
    digit_lines = list(filter(re.compile(r"\d").search, lines))
    return list(itertools.filterfalse(COMMENT_PREFIX.match, digit_lines)) or digit_lines


def _detect_separator(sampled_lines: list[str], candidates: list[str]) -> tuple[str, Rows] | None:
    """Return the separator and the rows with its most common cell pattern, or None."""
    scored_candidates = []
    for separator in candidates:
        is_single_column = separator == SINGLE_COLUMN_SEPARATOR
        groups: dict[tuple[bool, ...], Rows] = {}
        for cells in (split_cells(line, separator) for line in sampled_lines):
            kinds = list(map(classify_cell, cells)) if (len(cells) > 1) != is_single_column else []
            if "number" in kinds:
                groups.setdefault(tuple([kind in ("number", "gap") for kind in kinds]), []).append(cells)
        if groups:
            pattern, body_rows = max(groups.items(), key=lambda group: (len(group[1]), sum(group[0])))
            other_cells = [cell for cell, is_numeric in zip(body_rows[-1], pattern, strict=True) if not is_numeric]
            is_unsplit = any(_UNSPLIT_NUMBERS.fullmatch(cell) and classify_cell(cell) == "text" for cell in other_cells)
            scored_candidates.append((len(body_rows) / (2 if is_unsplit else 1), separator, body_rows))
            if scored_candidates[-1][0] >= _CONCLUSIVE_MATCH_FRACTION * len(sampled_lines):
                break
    best_score = max((score for score, _, _ in scored_candidates), default=0)
    min_score = _MIN_RELATIVE_SCORE * best_score
    return next(((separator, rows) for score, separator, rows in scored_candidates if score >= min_score), None)


def _has_decimal_commas(lines: list[str], sampled_lines: list[str], body_rows: Rows) -> bool:
    """Return whether rows such as 12,5 contain one number rather than two."""
    if not all(len(row) == 2 and _DECIMAL_COMMA.search(",".join(row)) for row in body_rows):
        return False
    if any(re.search(r"-0,|,0\d|,\d+[eE][-+]", line) for line in sampled_lines):
        return True
    if any(line.strip(" -").isdigit() for line in sampled_lines[1:]):
        return True
    preamble = list(filter(str.strip, itertools.takewhile(lambda line: not _DECIMAL_COMMA.search(line), lines)))
    heading = preamble[-1] if preamble else ""
    is_title = not heading or COMMENT_PREFIX.match(heading) or "," in heading or parse_stated_rate([heading], ",", ".")
    first_values = np.array([parse_number(row[0], ".") for row in body_rows], float)
    return not is_title and not np.all(first_values[1:] > first_values[:-1])


def classify_column(cells: Sequence[str]) -> CellKind:
    counts = Counter(map(classify_cell, cells))
    if counts["number"] or counts["gap"]:
        return "number" if counts["number"] >= counts["gap"] else "gap"
    if counts["timestamp"] > counts["text"]:
        return "timestamp" if np.isfinite(timestamps.parse_timestamps(cells, False)).any() else "text"
    steps = np.diff([timestamps.parse_duration(cell) for cell in cells])  # non-increasing durations are measurements
    return "timestamp" if len(steps) and np.mean(steps > 0) >= _MIN_INCREASING_DURATION_FRACTION else "text"


def _detect_table_decimal_mark(columns: list[tuple[str, ...]], separator: str) -> str:
    """Return the decimal mark used in these numeric columns, or "" if it is undetermined."""
    marked_cells = [cell for cells in columns for cell in cells if "." in cell or "," in cell]
    if "," not in "".join(marked_cells) and "." in map(detect_decimal_mark, marked_cells):
        return "."
    mark_counts = Counter(filter(None, map(detect_decimal_mark, marked_cells)))
    if mark_counts:
        return mark_counts.most_common(1)[0][0]
    for cells in columns:
        if ambiguous_cells := [cell for cell in cells if is_ambiguous_number(cell)]:
            mark = "," if "," in ambiguous_cells[0] else "."
            has_integers = any(unquote_cell(cell).lstrip("-").isdigit() for cell in cells)
            if mark == separator or (has_integers and (mark == "," or separator == ";")):
                return ""
            return mark
    return "" if separator == ";" else "."


def _find_first_row(lines: list[str], separator: str, kinds: list[CellKind], body_rows: Rows) -> int:
    """Return the index of the first line of the numeric block."""
    numeric_columns = [index for index, kind in enumerate(kinds) if kind == "number"]

    def is_data_row(line: str) -> bool:
        cells = split_cells(line, separator)
        cell_kinds = list(map(classify_cell, cells))
        return (
            len(cell_kinds) > numeric_columns[-1]
            and _is_title_key(cells[0]) == _is_title_key(body_rows[-1][0])
            and all(
                kind != "text"
                or column_kind == "text"
                or (column_kind == "timestamp" and timestamps.is_time_cell(cell))
                for cell, kind, column_kind in zip(cells, cell_kinds, kinds, strict=False)
            )
            and 2 * sum(cell_kinds[index] == "number" for index in numeric_columns) >= len(numeric_columns)
        )

    start = next((index for index, line in enumerate(lines) if is_data_row(line)), len(lines))
    if kinds[0] == "text":  # titles such as "Subject,12" also match, but a blank line and the header follow them
        for index in range(start + 1, min(len(lines) - 1, start + _MAX_TITLE_LINES)):
            if not lines[index - 1].strip() and _is_text_row(split_cells(lines[index], separator), len(kinds)):
                if not any(_is_text_row(split_cells(line, separator), len(kinds)) for line in lines[:start]):
                    return next((row for row in range(index + 1, len(lines)) if is_data_row(lines[row])), index + 1)
                break
    # Include malformed rows directly above the block, so that they are reported and not skipped as titles.
    preamble_indices = [index for index in range(start) if _TITLE_LINE.match(lines[index])]
    while preamble_indices and _is_malformed_row(lines, preamble_indices, separator, kinds):
        start = preamble_indices.pop()
    has_fractions = any(re.search("[.,]", row[column]) for row in body_rows for column in numeric_columns)
    if start < len(lines) and not preamble_indices and has_fractions and _is_index_header(lines[start], separator):
        return start + 1
    return start


def _is_malformed_row(lines: list[str], preamble_indices: list[int], separator: str, kinds: list[CellKind]) -> bool:
    """Return whether the last line in `preamble_indices` is a malformed data row rather than a title or header."""
    cells = split_cells(lines[preamble_indices[-1]], separator)
    numeric_cells = [unquote_cell(cell) for cell, kind in zip(cells, kinds, strict=False) if kind == "number"]
    timestamp_cells = [unquote_cell(cell) for cell, kind in zip(cells, kinds, strict=False) if kind == "timestamp"]
    kind_counts = Counter(map(classify_cell, numeric_cells))
    is_complete = len(cells) >= len(kinds) - kinds.count("gap")
    previous_cells = split_cells(lines[preamble_indices[-2]], separator) if len(preamble_indices) > 1 else []
    follows_header = _is_text_row(previous_cells, len(cells))
    if timestamp_cells:
        return is_complete and all(map(timestamps.is_time_cell, timestamp_cells))
    if not numeric_cells or kind_counts["timestamp"] or _is_title_key(cells[0]):
        return False
    if (kind_counts["text"] or not is_complete) and parse_stated_rate([lines[preamble_indices[-1]]], separator, "."):
        return False
    if not kind_counts["text"]:
        return kind_counts["number"] > 0 or (is_complete and (follows_header or any(numeric_cells)))
    has_typo = re.fullmatch(r"[-+.]?\d\S*", numeric_cells[0]) and kind_counts["number"] + 1 >= kind_counts["text"]
    has_fraction = any(classify_cell(cell) == "number" and not cell.isdigit() for cell in numeric_cells)
    is_measurement = follows_header or has_fraction
    return is_complete and bool(has_typo or (is_measurement and kind_counts["number"] >= kind_counts["text"]))


def _is_title_key(cell: str) -> bool:
    """Return whether `cell` is the key of a title such as "Channels: 3"."""
    return unquote_cell(cell).endswith((":", "="))


def _is_text_row(cells: list[str], column_count: int) -> bool:
    return len(cells) == column_count and all(classify_cell(cell) == "text" for cell in cells)


def _is_index_header(line: str, separator: str) -> bool:
    """Return whether the row is 0, 1, 2, ... or 1, 2, 3, ..., like the default header that pandas writes."""
    names = [name for cell in split_cells(line, separator) if (name := unquote_cell(cell))]
    return len(names) > 1 and any(names == [str(index + base) for index in range(len(names))] for base in (0, 1))

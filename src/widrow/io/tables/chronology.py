"""A copy of a table as a time series: in chronological order, and without rows of totals."""

import itertools
import re
from pathlib import Path

import numpy as np

from widrow.io.channels import ChannelRole
from widrow.io.tables.cells import unquote_cell
from widrow.io.tables.reader import TableMetadata
from widrow.io.tables.rows import iter_rows, parse_rows, split_columns
from widrow.io.tables.text import EMBEDDED_NEWLINE
from widrow.io.tables.timestamps import parse_timestamps
from widrow.io.tables.totals import describe_total_rows, find_total_rows
from widrow.validation import Array

_INSPECTED_CELL_COUNT = 50_000  # if the times increase in the rows of these, the rest are not parsed again
_MIN_INSPECTED_ROW_COUNT = 10
_MIN_DECREASING_FRACTION = 0.7  # of the nonzero steps; a field such as the quarter wraps around in the others
_MIN_DATE_SECONDS = 1e7  # from the epoch; a smaller timestamp is a time of day or a duration
_MIN_YEAR = 1500
# Periods that the reader treats as text: 2024-01, 2024Q1, 01/2024 and Q1 2024; Jan 2024 and 2024-Jan.
_NUMBERED_PERIOD = re.compile(r"(?i)(\d{4})\W?[qmw]?(\d\d?)|[qmw]?(\d\d?)\W(\d{4})")
_NAMED_MONTH = re.compile(r"(?i)[a-z]{3,9}\W{1,2}\d{4}|\d{4}\W[a-z]{3,9}")


def write_time_series(table: TableMetadata, path: Path) -> list[str]:
    """Write a copy of `table` to `path` if it has totals or is not in order. Return a note on each change."""
    layout, text_file = table.layout, table.text_file
    has_labels = set(table.text_columns) - {table.time_column} or ChannelRole.CALENDAR in table.metadata.roles
    if text_file.path.suffix.lower() == ".parquet" and not (has_labels or table.metadata.notes):
        return []  # times out of order cause a note, so its text, which is slow to generate, need not be inspected
    lines = list(iter_rows(text_file, layout))
    rows, footer = lines[: table.metadata.sample_count], lines[table.metadata.sample_count :]
    notes = []
    if total_indices := find_total_rows(rows, layout):
        notes.append(describe_total_rows(rows, total_indices))
        rows = np.delete(np.array(rows, object), total_indices).tolist()
    head_length = max(_INSPECTED_CELL_COUNT // len(layout.kinds), _MIN_INSPECTED_ROW_COUNT)
    if _find_time_order(rows[:head_length], table) and (order := _find_time_order(rows, table)):
        notes.append("The rows were not in chronological order, and were sorted by time.")
        rows = [rows[index] for index in order]
    if notes:
        all_lines = itertools.chain.from_iterable(block.lines for block in text_file.iter_blocks())
        preamble = list(itertools.islice(all_lines, layout.start_line))
        with text_file.open_output(path) as file:
            file.writelines(line.replace(EMBEDDED_NEWLINE, "\n") + "\n" for line in (*preamble, *rows, *footer))
    return notes


def _find_time_order(rows: list[str], table: TableMetadata) -> list[int] | None:
    """Return the indices that sort `rows`, or None if they are in order or their times do not determine one."""
    times, is_absolute = _parse_times(rows, table)
    steps = np.diff(times[np.isfinite(times)])
    if not np.any(steps < 0):
        return None
    # A clock or a counter can restart, and sorting would then interleave separate runs.
    if is_absolute and np.isfinite(times).all() and len(np.unique(times)) == len(times):
        return list(np.argsort(times))
    is_reversed = np.sum(steps < 0) >= _MIN_DECREASING_FRACTION * np.count_nonzero(steps)
    return list(reversed(range(len(rows)))) if is_reversed else None


def _parse_times(rows: list[str], table: TableMetadata) -> tuple[Array, bool]:
    """Return a number for the time of each row, or none; and whether these are dates and not readings of a clock."""
    layout = table.layout
    calendar_columns = [
        column
        for column, role in zip(table.channel_columns, table.metadata.roles, strict=True)
        if role is ChannelRole.CALENDAR
    ]
    if timestamp_columns := layout.get_columns("timestamp"):  # a date and a time of day add up
        times = parse_rows(rows, layout).values[:, timestamp_columns].sum(axis=1)
        return times, bool(np.any(np.abs(times) > _MIN_DATE_SECONDS))
    if table.time_column is not None:
        return parse_rows(rows, layout).values[:, table.time_column], False
    for column in layout.get_columns("text"):
        if len(_parse_periods(split_columns(rows[:1], layout)[column])):
            return _parse_periods(split_columns(rows, layout)[column]), True
    if calendar_columns:
        fields = parse_rows(rows, layout).values[:, calendar_columns]
        times = fields[:, np.count_nonzero(np.diff(fields, axis=0), axis=0).argmax()]
        return times, bool(np.all(times > _MIN_YEAR))
    return np.empty(0), False


def _parse_periods(cells: list[str]) -> Array:
    """Return an increasing number for each month, quarter or week; or none, unless all `cells` are such periods."""
    texts = list(map(unquote_cell, cells))
    if all(map(_NAMED_MONTH.fullmatch, texts)):
        return parse_timestamps(texts, day_first=False)
    matches = [match for text in texts if (match := _NUMBERED_PERIOD.fullmatch(text))]
    if len(matches) < len(texts):
        return np.empty(0)
    return np.array([100 * int(match[1] or match[4]) + int(match[2] or match[3]) for match in matches], float)

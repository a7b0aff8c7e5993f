"""Non-signal columns, such as dates and comments, copied from the input table into a new table."""

import contextlib
import itertools
import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from widrow.io.tables.calendars import extrapolate_calendar_field
from widrow.io.tables.cells import parse_number, split_cells, unquote_cell
from widrow.io.tables.header import format_heading
from widrow.io.tables.layout import TableLayout
from widrow.io.tables.number_format import NumberFormat
from widrow.io.tables.reader import TableMetadata
from widrow.io.tables.rows import iter_rows

_EXTRAPOLATION_HISTORY_ROWS = 100
_MIN_HISTORY_ROWS = 3
_MAX_STEP_RATIO = 2  # largest over smallest step of a column that is extrapolated linearly
_RATE_TOLERANCE = 1e-6  # relative


class PassthroughColumns(NamedTuple):
    """Format metadata for a new table whose row `k` corresponds to row `first_row + k * row_step` of the input."""

    table_metadata: TableMetadata
    columns: list[int]
    first_row: int = 0
    row_step: int = 1
    trailing_count: int = 0  # of `columns`, which follow the new channels instead of preceding them

    @classmethod
    def from_table(
        cls, table_metadata: TableMetadata, channels: Sequence[int] = (), first_row: int = 0, row_step: int = 1
    ) -> PassthroughColumns:
        """Select the time column, the text columns and the columns of `channels`."""
        time_columns = [] if table_metadata.time_column is None else [table_metadata.time_column]
        channel_columns = [table_metadata.channel_columns[index] for index in channels]
        columns = sorted({*time_columns, *table_metadata.text_columns, *channel_columns})
        return cls(table_metadata, columns, first_row, row_step)

    @property
    def headings(self) -> list[str]:
        layout = self.table_metadata.layout
        headings = []
        for column in self.columns:
            default_name = "time" if column == self.table_metadata.time_column else ""
            headings.append(format_heading(layout.get_name(column) or default_name, layout.get_unit(column)))
        return headings

    def has_sampling_rate(self, fs: float) -> bool:
        """Return whether a reader would infer the sampling rate `fs` from these columns alone."""
        return abs((self.table_metadata.time_rate or 0) / self.row_step / fs - 1) < _RATE_TOLERANCE

    def iter_cells(self, row_count: int) -> Iterator[Sequence[str]]:
        """Yield the cells of `row_count` rows. Past the input, only times and counters are extrapolated."""
        text_file = self.table_metadata.text_file
        layout = self.table_metadata.layout
        sample_count = self.table_metadata.metadata.sample_count
        recent_rows = deque[list[str]](maxlen=_EXTRAPOLATION_HISTORY_ROWS)
        padding = [""] * len(layout.kinds)
        for row in itertools.islice(iter_rows(text_file, layout), self.first_row, sample_count, self.row_step):
            cells = split_cells(row, layout.separator) + padding
            recent_rows.append([cells[column] for column in self.columns])
            yield recent_rows[-1]
        extra_count = row_count - len(range(self.first_row, sample_count, self.row_step))
        histories = ([row[index] for row in recent_rows] for index in range(len(self.columns)))
        columns = [_extrapolate_column(history, extra_count, layout) for history in histories]
        yield from zip(*(cells or [""] * extra_count for cells in columns), strict=True)


def _extrapolate_column(cells: list[str], count: int, layout: TableLayout) -> list[str]:
    """Return the next `count` cells of a uniformly increasing or calendar column, or else an empty list."""
    if len(cells) < _MIN_HISTORY_ROWS:
        return []
    values = np.array([parse_number(cell, layout.decimal_mark) for cell in cells], float)
    if not np.isfinite(values).all():
        return _extrapolate_dates(list(map(unquote_cell, cells)), count, layout.day_first)
    steps = np.diff(values)
    if 0 < steps.max() < _MAX_STEP_RATIO * steps.min():
        extrapolated = values[-1] + steps.mean() * np.arange(1, count + 1)
    elif (extrapolated := extrapolate_calendar_field(values, count)) is None:
        return []
    number_format = NumberFormat(layout)
    number_format.update_precision(cells, values)
    return number_format.format_cells(extrapolated, cells[-1:] * count)


def _extrapolate_dates(cells: list[str], count: int, day_first: bool) -> list[str]:
    import pandas as pd

    # pandas warns when it guesses a format, and raises ValueError if the dates have mixed formats.
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError):
        if date_format := pd.tseries.api.guess_datetime_format(cells[-1], dayfirst=day_first):
            dates = pd.to_datetime(cells, format=date_format)
            if frequency := pd.infer_freq(dates):
                return list(pd.date_range(dates[-1], periods=count + 1, freq=frequency)[1:].strftime(date_format))
    return []

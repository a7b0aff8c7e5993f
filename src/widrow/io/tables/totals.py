"""Detection of the rows that spreadsheets add to a table: totals, subtotals and averages."""

import re
from collections import Counter

import numpy as np

from widrow.io.tables.cells import MAX_PREVIEW_CHARACTERS, parse_number, split_cells, unquote_cell
from widrow.io.tables.layout import TableLayout
from widrow.validation import Array

_SUM_WORD = r"(?:grand |sub-?)?total[es]?|totaal|sum(?:me|a)?|gesamt(?:summe|ergebnis)?|insgesamt"
_SUM_LABEL = re.compile(rf"\b(?:{_SUM_WORD})\b")
_SUMMARY_LABEL = re.compile(rf"(?:{_SUM_WORD}|mean|average|avg|mittelwert|moyenne) ?:?")
_MAX_CHECKED_COLUMN_COUNT = 8
_MAX_SUMMARY_ROW_COUNT = 5  # at the end of the table
_SUM_TOLERANCE = 2e-3  # relative; allows for rounded cells
_MIN_MATCHING_FRACTION = 0.8  # of the rows labelled as sums; with fewer, the label is a category
_MIN_ROW_COUNT = 5
_RECENT_ROW_COUNT = 100
_MIN_UNLABELLED_RATIO = 2.5  # of an unlabelled total to the largest value above it; doubling growth has 2


def find_total_rows(rows: list[str], layout: TableLayout) -> list[int]:
    """Return the indices of the `rows` that summarise others, as their labels or their values show."""
    totals = set(_find_summary_labels(rows, layout))
    labelled_indices = [
        index
        for index, row in enumerate(map(str.lower, rows))
        if ("tota" in row or "sum" in row or "gesamt" in row) and _SUM_LABEL.search(row)  # the regex alone is slow
    ]
    if not totals.issuperset(labelled_indices):
        totals.update(_find_subtotals(_parse_values(rows, layout), labelled_indices))
    if not totals and _has_unlabelled_total(rows, layout):
        totals.add(len(rows) - 1)
    return sorted(totals) if len(totals) < len(rows) else []


def _find_summary_labels(rows: list[str], layout: TableLayout) -> list[int]:
    """Return the first or last rows whose first cell is a word such as Total, which no other row has there."""

    def get_label(row: str) -> str:
        return next(filter(None, map(unquote_cell, split_cells(row, layout.separator))), "").lower()

    indices = [0] if rows and _SUMMARY_LABEL.fullmatch(get_label(rows[0])) else []
    for index in range(len(rows))[: -_MAX_SUMMARY_ROW_COUNT - 1 : -1]:
        if not _SUMMARY_LABEL.fullmatch(get_label(rows[index])):
            break
        indices.append(index)
    label_counts = Counter(map(get_label, rows if indices else ()))
    return [index for index in indices if label_counts[get_label(rows[index])] == 1]


def _find_subtotals(values: Array, labelled_indices: list[int]) -> list[int]:
    """Return the labelled rows, if they are the sums of the rows above or below them, or of all rows."""
    addends = np.nan_to_num(values, posinf=0, neginf=0)
    addends[labelled_indices] = 0
    running_sums = addends.cumsum(axis=0)
    group_sums = np.diff(running_sums[[*labelled_indices, -1]], axis=0, prepend=0)
    totals = values[labelled_indices]
    is_sum = _match_sums(totals, group_sums[:-1]) | _match_sums(totals, group_sums[1:])
    is_sum |= _match_sums(totals, running_sums[-1])
    return np.compress(is_sum, labelled_indices).tolist() if is_sum.mean() >= _MIN_MATCHING_FRACTION else []


def _has_unlabelled_total(rows: list[str], layout: TableLayout) -> bool:
    """Return whether the last row is far larger than the rows above it, and is their sum."""
    if len(rows) < _MIN_ROW_COUNT:
        return False
    recent_values = np.abs(_parse_values(rows[-_RECENT_ROW_COUNT:], layout))
    is_large = recent_values[-1] > _MIN_UNLABELLED_RATIO * np.fmax.reduce(recent_values[:-1])
    if not is_large.any():
        return False
    values = _parse_values(rows, layout)
    sums = np.nan_to_num(values[:-1], posinf=0, neginf=0).sum(axis=0)
    return bool(_match_sums(values[-1:], np.where(is_large, sums, np.nan))[0])


def _match_sums(totals: Array, sums: Array) -> Array:
    """Return for each row whether at least half of its nonzero `totals` equal the `sums`."""
    is_nonzero = np.isfinite(totals) & (totals != 0)
    match_counts = np.sum(is_nonzero & np.isclose(totals, sums, rtol=_SUM_TOLERANCE, atol=0), axis=1)
    return np.asarray(2 * match_counts >= np.maximum(is_nonzero.sum(axis=1), 1))


def _parse_values(rows: list[str], layout: TableLayout) -> Array:
    """Return the values of the last few numeric columns, with NaN for any other cell."""
    columns = layout.get_columns("number")[-_MAX_CHECKED_COLUMN_COUNT:]
    padding = [""] * len(layout.kinds)
    table = (split_cells(row, layout.separator) + padding for row in rows)
    values = [[parse_number(cells[column], layout.decimal_mark) for column in columns] for cells in table]
    return np.array(values, float).reshape(len(rows), len(columns))


def describe_total_rows(rows: list[str], indices: list[int]) -> str:
    """Return a note that the `rows` at these `indices` were excluded."""
    subject = "A row of totals was" if len(indices) == 1 else f"{len(indices):,} rows of totals were"
    return f"{subject} excluded: {rows[indices[0]][:MAX_PREVIEW_CHARACTERS]!r}{', ...' if indices[1:] else '.'}"

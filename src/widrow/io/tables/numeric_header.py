"""Detection of a header whose names are numbers, such as years or wavelengths."""

from collections.abc import Sequence

import numpy as np

from widrow.io.tables.cells import CellKind, parse_number, split_cells
from widrow.validation import Array

_INSPECTED_ROW_COUNT = 50
_MIN_BODY_ROW_COUNT = 3
_YEARS = range(1900, 2101)
_MIN_STEP_COUNT = 3  # for numbers that are not years
_STEP_TOLERANCE = 1e-6  # relative


def is_numeric_header(lines: Sequence[str], separator: str, kinds: Sequence[CellKind], decimal_mark: str) -> bool:
    """Return whether the numbers in the first of `lines` are evenly spaced, and unlike the numbers below them."""
    columns = [column for column, kind in enumerate(kinds) if kind == "number"]
    table = (split_cells(line, separator) for line in lines[:_INSPECTED_ROW_COUNT])
    rows = (
        [parse_number(cells[column], decimal_mark) for column in columns] for cells in table if len(cells) > columns[-1]
    )
    names = np.array(next(rows, []), float)
    steps = np.diff(names[np.isfinite(names)])
    if not (len(steps) and steps[0] and np.allclose(steps, steps[0], rtol=_STEP_TOLERANCE, atol=0)):
        return False
    body = np.array(list(rows), float).reshape(-1, len(columns))
    is_years = _is_year(names).all() and not _is_year(body).all(axis=0).any()
    if len(body) < _MIN_BODY_ROW_COUNT or not (is_years or len(steps) >= _MIN_STEP_COUNT):
        return False
    if is_years and (kinds[0] == "text" or np.any(body[np.isfinite(body)] % 1)):
        return not np.array_equal(np.diff(body[0]), steps)
    low, high = np.fmin.reduce(body), np.fmax.reduce(body)
    is_outside = np.abs(names - (low + high) / 2) > high - low
    return bool(is_outside.mean() > 0.5)


def _is_year(values: Array) -> Array:
    return np.isin(values, _YEARS)

"""Detection of invalid readings: placeholders for lost samples, saturation, and signed integers read as unsigned."""

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.formatting import format_count
from widrow.validation import Array

_MAX_INSPECTED_ROW_COUNT = 4096
_MIN_CLIPPED_COUNT = 4  # distinct readings at an axis's limit
_PILE_UP_RATIO = 2  # readings at the limit / readings at the nearest other value
_MIN_CLIPPED_SPREAD_STEPS = 4  # the range of those readings on the other axes, in quantisation steps
# Wrapped values lie near 0 and near the maximum. These are fractions of the maximum, and of the distinct values.
_WRAP_GAP = (0.3, 0.7)
_MAX_FRACTION_IN_GAP = 0.01
_MIN_FRACTION_PER_SIDE = 0.05


def mask_invalid_readings(readings: Array) -> tuple[Array, list[str]]:
    """Return `readings` with NaN in the rows that are all zero or are clipped, and a note on each kind."""
    notes = []
    readings, zero_count = mask_zero_readings(readings)
    if zero_count:
        notes.append(f"Excluded {format_count(zero_count, 'reading')} of zero on all axes.")
    is_finite = np.isfinite(readings).all(axis=1)
    if not is_finite.any():
        return readings, notes
    finite_rows = readings if is_finite.all() else readings[is_finite]
    reject_wrapped_readings(finite_rows)
    is_clipped = np.zeros(len(readings), bool)
    for axis, column in enumerate(finite_rows.T):
        for limit in (column.min(), column.max()):
            if _is_saturation_limit(finite_rows, axis, limit):
                is_clipped |= readings[:, axis] == limit
    if is_clipped.any():
        notes.append(f"Excluded {format_count(int(is_clipped.sum()), 'reading')} clipped at the sensor's range.")
        readings = np.where(is_clipped[:, None], np.nan, readings)
    return readings, notes


def mask_zero_readings(readings: Array) -> tuple[Array, int]:
    """Return `readings` with NaN for the all-zero rows that loggers write after a failed read, and their count."""
    is_zero = (readings[:, 0] == 0) & (readings[:, 1] == 0) & (readings[:, 2] == 0)
    return (np.where(is_zero[:, None], np.nan, readings) if is_zero.any() else readings), int(is_zero.sum())


def reject_wrapped_readings(readings: Array) -> None:
    """Raise `WidrowError` if the finite `readings` are two's complement integers that were read as unsigned."""
    rows = readings[:: 1 + len(readings) // _MAX_INSPECTED_ROW_COUNT]
    if not len(rows) or rows.min() < 0 or not rows.any():
        return
    is_split = False
    for column in rows.T:
        values = np.unique(column) / rows.max()
        low_count, high_count = np.sum(values < _WRAP_GAP[0]), np.sum(values > _WRAP_GAP[1])
        if len(values) - low_count - high_count > _MAX_FRACTION_IN_GAP * len(values):
            return
        is_split |= bool(min(low_count, high_count) >= max(_MIN_FRACTION_PER_SIDE * len(values), 2))
    if is_split:
        raise WidrowError(
            f"samples look like signed integers logged as unsigned: they lie near 0 or near {rows.max():g}, never "
            "between; convert them to signed, as samples.astype('uint16').view('int16') does for 16 bits"
        )


def _is_saturation_limit(readings: Array, axis: int, limit: float) -> bool:
    """Return whether the readings pile up at `limit` over an area, unlike the repeated readings of one pose."""
    column = readings[:, axis]
    is_at_limit = column == limit
    if not _MIN_CLIPPED_COUNT <= (count := np.count_nonzero(is_at_limit)) < len(column):
        return False
    distances = np.abs(column[~is_at_limit] - float(limit))
    clipped_rows = np.unique(readings[is_at_limit][:: 1 + count // _MAX_INSPECTED_ROW_COUNT].astype(float), axis=0)
    if len(clipped_rows) < _MIN_CLIPPED_COUNT or count <= _PILE_UP_RATIO * np.sum(distances == distances.min()):
        return False
    step = np.diff(np.unique(clipped_rows)).min()
    return bool(np.ptp(clipped_rows, axis=0).max() >= _MIN_CLIPPED_SPREAD_STEPS * step)

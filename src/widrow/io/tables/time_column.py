"""Detecting the time column and estimating the sampling rate from it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from widrow.io.notes import Note
from widrow.io.roles import is_counter, is_integer_valued, split_words
from widrow.io.tables.calendars import is_calendar_field
from widrow.io.tables.header import guess_unit, parse_time_unit
from widrow.io.tables.layout import UNIX_TIME_RANGE, TableLayout
from widrow.validation import Array

_TIME_WORDS = {"time", "times", "timestamp", "date", "datetime", "elapsed", "epoch", "clock", "seconds", "millis"}
_TIME_WORDS |= {"micros", "milliseconds", "zeit", "temps", "tiempo", "tempo", "tijd", "tid", "czas"}
_DATE_WORDS = {"date", "dates", "datetime", "datum", "fecha", "day", "week", "month"}
_SERIAL_DATE_RANGE = (30_000, 60_000)  # spreadsheet serial days, from 1982 to 2064
_MIN_SERIAL_DATE = 3000  # 1908; smaller values in a date column are years, or days of the year
_SECONDS_PER_DAY = 86_400
_LONG_UNIT_DAYS = {"d": 1, "day": 1, "week": 7, "month": 365.25 / 12, "year": 365.25, "yr": 365.25}
_MAX_MIDNIGHT_STEP_SECONDS = 60

# A step is a jump if it exceeds `_JUMP_STEP_RATIO` times this quantile of the positive steps.
_TYPICAL_STEP_QUANTILE = 0.9
_JUMP_STEP_RATIO = 1.5
# In a linear column with more than one long step in this many, long steps are due to rounding.
_STEPS_PER_JUMP = 100
_ROUNDED_JUMP_STEP_RATIO = 1.1  # relative to the largest step
# Long steps separate packets if they recur this often, either regularly or for most of the duration.
_MAX_PACKET_SECONDS = 1.5
_MIN_PACKET_COUNT = 4
_MIN_PACKET_STEP_RATIO = 3  # relative to the median step
_PACKET_JUMP_STEP_RATIO = 20  # relative to the median step between packets
# Times are uneven if both their drift and the range of their steps exceed these multiples of the mean step.
_MAX_DRIFT_STEPS = 2
_MAX_JITTER_STEPS = 0.2
_RATE_TOLERANCE_RANGE = (1e-9, 0.01)  # relative, for rounding the estimated rate

# Minimum fractions of the steps of a column.
_MIN_MONOTONIC_FRACTION = 0.85  # in one direction, for a named time column
_MIN_INCREASING_FRACTION = 0.98  # positive, for an unnamed time column
_MIN_UNIFORM_FRACTION = 0.9  # within `_UNIFORM_STEP_TOLERANCE`, for an unnamed time column
_UNIFORM_STEP_TOLERANCE = 0.1  # relative to the median step
_LINEARITY_TEST_STEP_COUNT = 20  # the test for a linear ramp needs more steps than this


class RateEstimate(NamedTuple):
    """The sampling rate estimated from a time column, if any, and notes on irregularities."""

    fs: float | None
    notes: tuple[str, ...] = ()
    jump_indices: tuple[int, ...] = ()  # of the first row after each jump


def find_time_column(head_rows: Array, columns: list[int], layout: TableLayout) -> int | None:
    """Return the index of the time column, or None: a column named as time, or a first column that is a ramp."""
    candidates = [column for column in columns if is_named_time_column(head_rows[:, column], column, layout)]
    candidates += layout.get_columns("timestamp")
    if len(columns) > 1 and not _has_non_time_unit(columns[0], layout) and not candidates:
        first_values = head_rows[:, columns[0]]
        is_named_integer = layout.get_name(columns[0]) and is_integer_valued(first_values)
        if _is_uniform_ramp(first_values) and not is_counter(first_values) and not is_named_integer:
            return columns[0]
    if len(columns) == 1:
        candidates = layout.get_columns("timestamp")
    if len(candidates) == 1:
        return candidates[0]
    # Given both a date and a time of day, select the one that changes most often.
    change_counts = {column: np.count_nonzero(_compute_steps(head_rows[:, column])) for column in sorted(candidates)}
    return max(change_counts, key=change_counts.__getitem__, default=None)


def estimate_rate(head_times: Array, blocks: Iterable[Array], column: int, layout: TableLayout) -> RateEstimate:
    """Estimate the sampling rate from a time column: `head_times` is its start, and `blocks` yields all of it."""
    label = layout.format_column(column)
    steps = _compute_steps(head_times)
    if not steps.any():
        return RateEstimate(None)
    sign = 1 if np.sum(steps > 0) >= np.sum(steps < 0) else -1
    steps *= sign
    max_step = _JUMP_STEP_RATIO * np.quantile(steps[steps > 0], _TYPICAL_STEP_QUANTILE, method="lower")
    finite_indices = np.flatnonzero(np.isfinite(head_times))
    linear_fit = np.interp(finite_indices, finite_indices[[0, -1]], head_times[finite_indices[[0, -1]]])
    is_linear = np.abs(head_times[finite_indices] - linear_fit).max() <= np.abs(steps.mean())
    if is_linear and np.sum(steps > max_step) > max(2, len(steps) / _STEPS_PER_JUMP):  # rounding, not jumps
        max_step = _ROUNDED_JUMP_STEP_RATIO * steps.max()
    unit_seconds = _infer_seconds_per_unit(head_times[finite_indices], column, layout)
    min_step = 0.0
    is_long = steps > min(max_step, _MIN_PACKET_STEP_RATIO * np.median(steps))
    has_many_jumps = np.sum(steps > max_step) >= _MIN_PACKET_COUNT
    if unit_seconds and has_many_jumps and _arrives_in_packets(steps * unit_seconds, is_long):
        max_step = _PACKET_JUMP_STEP_RATIO * np.median(steps[is_long])
        min_step = -max_step / _PACKET_JUMP_STEP_RATIO  # consecutive packets may overlap
    step_sum, step_count, jump_indices, missing_count = _summarize_steps(blocks, sign, min_step, max_step)

    notes = []
    if sign < 0:
        notes.append(f"The times in {label} run backwards; the rows were read in file order.")
    if jump_count := len(jump_indices):
        count_text = "once," if jump_count == 1 else f"{jump_count:,} times, first"
        notes.append(
            f"The time in {label} jumps {count_text} after sample {jump_indices[0]:,}; "
            "the rows were treated as consecutive. For a missing sample, add a row of NaN."
        )
    if missing_count:
        notes.append(f"The time in {label} is missing from {missing_count:,} of the rows, which were kept.")
    regular_steps = steps[(steps >= min_step) & (steps <= max_step)]
    drift = np.ptp(np.cumsum(regular_steps - regular_steps.mean()))
    has_jitter = np.ptp(regular_steps) > _MAX_JITTER_STEPS * regular_steps.mean()
    if not is_linear and has_jitter and drift > _MAX_DRIFT_STEPS * regular_steps.mean():
        rate_name = "the stated rate" if layout.stated_rate else "the mean rate"
        notes.append(f"The times in {label} are uneven; the samples were treated as evenly spaced at {rate_name}.")
    if unit_seconds is None:
        has_date_name = not _DATE_WORDS.isdisjoint(split_words(layout.get_name(column)))
        if not is_counter(head_times) or _may_be_serial_dates(head_times) or has_date_name:
            notes.append(Note(f"The times in {label} have no unit, so the rate is unknown.", "fs"))
        return RateEstimate(None, tuple(notes), jump_indices)
    rate = step_count / step_sum / unit_seconds
    uncertainty = np.ptp(regular_steps) / step_sum
    return RateEstimate(_round_rate(rate, uncertainty) if 0 < rate < np.inf else None, tuple(notes), jump_indices)


def _arrives_in_packets(step_seconds: Array, is_long: Array) -> bool:
    """Return whether the long steps separate packets that were stamped on arrival, rather than mark lost samples."""
    long_indices = np.flatnonzero(is_long)
    duration = step_seconds.sum()
    if len(long_indices) < duration / _MAX_PACKET_SECONDS:
        return False
    lower_quartile, upper_quartile = np.quantile(np.diff(long_indices), [0.25, 0.75])
    is_periodic = upper_quartile <= (1 + 2 * _UNIFORM_STEP_TOLERANCE) * lower_quartile
    return bool(is_periodic or np.median(step_seconds[is_long]) * len(long_indices) > duration / 2)


def _summarize_steps(
    blocks: Iterable[Array], sign: int, min_step: float, max_step: float
) -> tuple[float, int, tuple[int, ...], int]:
    """Return the sum and count of regular steps, the indices of the jumps, and the missing count."""
    step_sum = 0.0
    step_count = missing_count = processed_count = 0
    jump_indices: list[int] = []
    previous_time = np.nan
    for times in blocks:
        steps = sign * _unwrap_midnight(np.diff(times, prepend=previous_time))
        is_regular = (steps >= min_step) & (steps <= max_step)
        jump_indices += (processed_count + np.flatnonzero(np.isfinite(steps) & ~is_regular)).tolist()
        step_sum += float(steps[is_regular].sum())
        step_count += int(is_regular.sum())
        missing_count += int(np.isnan(times).sum())
        processed_count += len(times)
        previous_time = times[-1]
    return step_sum, step_count, tuple(jump_indices), missing_count


def _infer_seconds_per_unit(times: Array, column: int, layout: TableLayout) -> float | None:
    if layout.kinds[column] == "timestamp":
        return 1.0
    if _is_serial_date_column(times, column, layout):
        return _SECONDS_PER_DAY
    for text in (layout.get_unit(column), *reversed(split_words(layout.get_name(column)))):
        if unit_seconds := parse_time_unit(text):
            return unit_seconds
    if unit_seconds := _parse_long_unit(layout.get_unit(column) or guess_unit(layout.get_name(column))):
        return unit_seconds
    if layout.get_name(column) and is_calendar_field(times, layout.get_name(column), is_integer=False):
        return _parse_long_unit("year")
    for unit_seconds in (1.0, 1e-3, 1e-6, 1e-9):
        if UNIX_TIME_RANGE[0] < times[0] * unit_seconds < UNIX_TIME_RANGE[1] and not is_counter(times):
            return unit_seconds
    # Integers may be milliseconds or sample indices rather than seconds, and spreadsheet dates are in days.
    is_date = "date" in layout.get_name(column).lower() or _may_be_serial_dates(times)
    is_date = is_date or is_calendar_field(times, "", is_integer=False)  # such as the years 1700.5, 1701.5
    return None if is_integer_valued(times) or layout.get_unit(column) or is_date else 1.0


def _parse_long_unit(unit: str) -> float | None:
    return _SECONDS_PER_DAY * _LONG_UNIT_DAYS.get(unit.lower().removesuffix("s"), 0) or None


def _has_non_time_unit(column: int, layout: TableLayout) -> bool:
    """Return whether the column heading has a unit that is not a time unit."""
    unit = layout.get_unit(column) or guess_unit(layout.get_name(column))
    return bool(unit) and not (parse_time_unit(unit) or _parse_long_unit(unit))


def _may_be_serial_dates(values: Array) -> bool:
    """Return whether the first value is in the range of spreadsheet serial dates, which count days."""
    return bool(_SERIAL_DATE_RANGE[0] < values[0] < _SERIAL_DATE_RANGE[1])


def _is_serial_date_column(values: Array, column: int, layout: TableLayout) -> bool:
    has_date_name = not _DATE_WORDS.isdisjoint(split_words(layout.get_name(column))) and not layout.get_unit(column)
    return has_date_name and bool(_MIN_SERIAL_DATE < values[0] < _SERIAL_DATE_RANGE[1])


def _round_rate(rate: float, uncertainty: float) -> float:
    """Round `rate` to the fewest significant digits within the relative `uncertainty` of rounded timestamps."""
    tolerance = rate * np.clip(uncertainty, *_RATE_TOLERANCE_RANGE)
    candidates = (float(f"{rate:.{digits}g}") for digits in range(1, 18))
    return next(candidate for candidate in candidates if abs(candidate - rate) <= tolerance)


def is_named_time_column(values: Array, column: int, layout: TableLayout) -> bool:
    words = split_words(layout.get_name(column))
    unit = layout.get_unit(column)
    is_symbol = words and not unit and all(word == "t" or parse_time_unit(word) for word in words)
    has_time_name = is_symbol or _TIME_WORDS.intersection(words) or unit == "Sequence"  # Rigol's sample index
    if not (has_time_name or parse_time_unit(unit) or _is_serial_date_column(values, column, layout)):
        return False
    steps = _compute_steps(values)
    # A calendar field that wraps around, such as the hour, is not a time column.
    if np.any(steps < 0) and is_calendar_field(values, layout.get_name(column), is_integer_valued(values)):
        return False
    is_monotonic = steps.any() and max(np.mean(steps >= 0), np.mean(steps <= 0)) >= _MIN_MONOTONIC_FRACTION
    return len(values) == 1 or bool(is_monotonic)


def _is_uniform_ramp(values: Array) -> bool:
    steps = _compute_steps(values)
    if len(steps) < 2 or np.mean(steps > 0) < _MIN_INCREASING_FRACTION:
        return False
    is_linear = np.ptp(np.cumsum(steps - steps.mean())) <= steps.mean() and len(steps) > _LINEARITY_TEST_STEP_COUNT
    uniform_fraction = np.mean(np.abs(steps / np.median(steps) - 1) < _UNIFORM_STEP_TOLERANCE)
    return bool(is_linear or uniform_fraction >= _MIN_UNIFORM_FRACTION)


def _compute_steps(values: Array) -> Array:
    steps = _unwrap_midnight(np.diff(values))
    return steps[np.isfinite(steps)]


def _unwrap_midnight(steps: Array) -> Array:
    steps[(steps > -_SECONDS_PER_DAY) & (steps <= _MAX_MIDNIGHT_STEP_SECONDS - _SECONDS_PER_DAY)] += _SECONDS_PER_DAY
    return steps

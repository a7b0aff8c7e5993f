"""Detection and extrapolation of calendar fields: columns such as year, month and day."""

import numpy as np

from widrow.validation import Array

# The maximum value of each field, by column name.
_FIELD_MAXIMA = dict.fromkeys(["year", "yr", "yyyy", "decimalyear", "jahr", "année", "año"], 9999)
_FIELD_MAXIMA |= dict.fromkeys(["month", "mon", "mo", "monat", "mois", "mes"], 12)
_FIELD_MAXIMA |= dict.fromkeys(["day", "dy", "doy", "dayofyear", "dayofmonth", "tag", "jour", "día"], 366)
_FIELD_MAXIMA |= {"quarter": 4, "qtr": 4, "week": 53, "weekofyear": 53, "weekday": 7, "dayofweek": 7}
_FIELD_MAXIMA |= {"hour": 24, "hourofday": 24, "stunde": 24, "heure": 24, "hora": 24, "minute": 59, "second": 60}
_YEAR_RANGE = (1500, 2200)
_ROWS_PER_YEAR = np.array([1, 4, 12, 52.18, 365.25])
_MAX_DEVIATION_YEARS = 1.01  # peak-to-peak, from a linear ramp
_PERIOD_ROWS = (4, 12, 24)  # quarters, months, hours


def is_calendar_field(values: Array, name: str, is_integer: bool) -> bool:
    """Return whether `name` and the range of `values` indicate a calendar field, or `values` alone if unnamed."""
    if not len(finite_values := values[np.isfinite(values)]):
        return False
    if not name:
        return _is_year_sequence(finite_values) or (is_integer and _is_month_sequence(finite_values))
    max_value = _FIELD_MAXIMA.get("".join(filter(str.isalnum, name.lower())))
    is_in_range = max_value is not None and finite_values.min() >= 0 and finite_values.max() <= max_value
    return bool(is_in_range and (is_integer or finite_values.min() > _YEAR_RANGE[0]))


def extrapolate_calendar_field(values: Array, count: int) -> Array | None:
    """Return the next `count` values of a quarter, month or hour column or of its year column; otherwise None."""
    for period in _PERIOD_ROWS:
        increments = np.unique(values[period:] - values[:-period]).tolist()
        expected_increment = 1 if values[0] > _YEAR_RANGE[0] else 0
        if len(values) >= 2 * period and np.ptp(values) and increments == [expected_increment] and values.max() > 1:
            extrapolated: Array = np.resize(values[-period:], count) + increments[0] * (1 + np.arange(count) // period)
            return extrapolated
    return None


def _is_year_sequence(values: Array) -> bool:
    if not _YEAR_RANGE[0] < values[0] < values[-1] - 1 < _YEAR_RANGE[1] or np.any(np.diff(values) < 0):
        return False
    ramps = (np.arange(len(values)) / rows_per_year for rows_per_year in _ROWS_PER_YEAR)
    return any(np.ptp(values - ramp) < _MAX_DEVIATION_YEARS for ramp in ramps)


def _is_month_sequence(values: Array) -> bool:
    return bool(values.min() == 1 and values.max() == 12 and set(np.diff(values).tolist()) - {0} == {1, -11})

"""Parsing dates, times of day and durations with a unit into seconds."""

import math
import re
import warnings
from collections.abc import Sequence

import numpy as np

from widrow.io.tables.cells import classify_cell, normalize_cell, unquote_cell
from widrow.io.tables.header import parse_time_unit
from widrow.validation import Array

_MINUTES_AND_SECONDS = re.compile(r":([0-5]\d)(?::([0-6]\d)(?:[.,](\d+)|:(\d{3}))?|(?![.,]\d))")
_HOURS_ONLY = re.compile(r"(\d{1,9}):00")
_FRACTIONAL_MINUTES_SECONDS = re.compile(r"(\d{1,9}):(\d\d)[.,](\d+)")
_DURATION = re.compile(r"([-+]?\d*[.,]?\d+(?:e[-+]?\d+)?) ?([^\W\d]+)")


def parse_timestamps(cells: Sequence[str], day_first: bool) -> Array:
    """Return the time of each cell in seconds from a fixed epoch, or NaN where it is not a time."""
    hour_texts = []
    seconds = np.zeros(len(cells))
    for index, cell in enumerate(cells):
        text = unquote_cell(cell).strip("[]")
        if match := _MINUTES_AND_SECONDS.search(text):
            seconds[index] = 60 * int(match[1]) + float(f"{match[2] or 0}.{match[3] or match[4] or 0}")
            text = f"{text[: match.start()]}:00{text[match.end() :]}"
        hour_texts.append(text)
    # Many rows have the same hour, so few distinct strings remain to be parsed.
    seconds_by_text = {text: _parse_time_without_date(text) for text in set(hour_texts)}
    if date_texts := [text for text, value in seconds_by_text.items() if math.isnan(value) and re.search(r"\d", text)]:
        seconds_by_text.update(zip(date_texts, _parse_dates(date_texts, day_first), strict=True))
    seconds += [seconds_by_text[text] for text in hour_texts]
    return seconds


def parse_duration(cell: str) -> float:
    """Return a duration such as "4 ms" in seconds, or NaN for any other cell."""
    match = _DURATION.fullmatch(normalize_cell(cell))
    return float(match[1].replace(",", ".")) * (parse_time_unit(match[2]) or math.nan) if match else math.nan


def is_time_cell(cell: str) -> bool:
    """Return whether `cell` is a timestamp or a duration."""
    return classify_cell(cell) == "timestamp" or not math.isnan(parse_duration(cell))


def is_day_first(cells: Sequence[str]) -> bool:
    """Return whether 01/02/2024 is in February, by which order gives more uniform steps, or else shorter steps."""
    if not any(re.match(r"\W*\d\d?[-/.]\d\d?[-/.]", cell) for cell in cells):
        return False
    has_dots = any(re.match(r"\W*\d\d?\.", cell) for cell in cells)
    return has_dots or _compute_step_irregularity(cells, True) <= _compute_step_irregularity(cells, False)


def _compute_step_irregularity(cells: Sequence[str], day_first: bool) -> tuple[int, float]:
    steps = np.nan_to_num(np.abs(np.diff(parse_timestamps(cells, day_first))))
    return round(steps.max() / steps.mean()) if steps.any() else 0, steps.sum()


def _parse_time_without_date(text: str) -> float:
    if match := _HOURS_ONLY.fullmatch(text):
        return 3600 * int(match[1])
    if match := _FRACTIONAL_MINUTES_SECONDS.fullmatch(text):
        return 60 * int(match[1]) + float(f"{match[2]}.{match[3]}")
    return parse_duration(text)


def _parse_dates(texts: list[str], day_first: bool) -> list[float]:
    import pandas as pd

    with warnings.catch_warnings(action="ignore"):  # about guessed formats; the times are validated later
        dates = pd.to_datetime(texts, format="mixed", dayfirst=day_first, utc=True, errors="coerce")
    return list(convert_to_seconds(dates.tz_localize(None).to_numpy()))


def convert_to_seconds(dates: Array) -> Array:
    """Convert `datetime64` values to Unix time."""
    return (dates - np.datetime64(0, "s")) / np.timedelta64(1, "s")

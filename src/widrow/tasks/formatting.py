"""Text formatting of counts, rates, durations and channel names, with automatic unit selection."""

from collections.abc import Sequence
from typing import NamedTuple

from widrow.errors import WidrowError


class DisplayUnit(NamedTuple):
    """A unit's name, and the factor that converts seconds or hertz to it."""

    name: str
    scale: float


_SECONDS_PER_UNIT = {"minute": 60, "hour": 3600, "day": 86_400, "week": 604_800, "month": 2_629_800, "year": 31_557_600}
_MIN_VALUE_BY_UNIT = {"year": 2, "day": 3, "hour": 3, "minute": 10}  # shorter durations use the next smaller unit
_HERTZ_THRESHOLD_PER_MINUTE = 1.001  # higher sampling rates are shown in Hz
_MIN_SAMPLES_PER_UNIT = 3  # for frequencies in cycles per hour or per day
_INTERVAL_TOLERANCE = 0.002  # relative; for a sampling interval to be shown as exactly one unit
_MONTH_TOLERANCE = 0.01  # relative; larger because months vary in length


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 tap" or "2,048 taps"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_extent(sample_count: int, fs: float | None) -> str:
    """Return text such as "500 samples at 250 Hz"."""
    return format_count(sample_count, "sample") + (f" at {format_rate(fs)}" if fs else "")


def format_rate(fs: float, digits: int = 6) -> str:
    """Return text such as "250 Hz", "one every 15 minutes" or "one a month"."""
    if fs * _SECONDS_PER_UNIT["minute"] > _HERTZ_THRESHOLD_PER_MINUTE:
        return f"{fs:.{digits}g} Hz"
    for name, seconds in _SECONDS_PER_UNIT.items():
        if abs(fs * seconds - 1) < (_MONTH_TOLERANCE if name == "month" else _INTERVAL_TOLERANCE):
            return f"one {'an' if name == 'hour' else 'a'} {name}"
    name = next(name for name in _MIN_VALUE_BY_UNIT if fs * _SECONDS_PER_UNIT[name] < 1)
    return f"one every {1 / fs / _SECONDS_PER_UNIT[name]:.4g} {name}s"


def select_time_unit(seconds: float) -> DisplayUnit:
    """Return the display unit for a duration of `seconds`."""
    candidates = (name for name, minimum in _MIN_VALUE_BY_UNIT.items() if seconds >= minimum * _SECONDS_PER_UNIT[name])
    return next((DisplayUnit(f"{name}s", 1 / _SECONDS_PER_UNIT[name]) for name in candidates), DisplayUnit("s", 1))


def format_duration(seconds: float) -> str:
    """Return text such as "2.5 s" or "9.993 years"."""
    name, scale = select_time_unit(seconds)
    return f"{seconds * scale:,.{6 if name == 's' else 4}g} {name}"


def select_frequency_unit(fs: float | None) -> DisplayUnit:
    """Return the display unit for frequencies at the sampling rate `fs or 1`."""
    if not fs or fs * _SECONDS_PER_UNIT["minute"] > _HERTZ_THRESHOLD_PER_MINUTE:
        return DisplayUnit("Hz" if fs else "cycles per sample", 1)
    name = next((name for name in ("hour", "day") if fs * _SECONDS_PER_UNIT[name] > _MIN_SAMPLES_PER_UNIT), "year")
    return DisplayUnit(f"cycles per {name}", _SECONDS_PER_UNIT[name])


def format_frequencies(frequencies: Sequence[float], fs: float | None, digits: int = 4) -> str:
    """Return text such as "50, 150 Hz" or "1, 2 cycles per year"."""
    name, scale = select_frequency_unit(fs)
    return f"{', '.join(f'{frequency * scale:.{digits}g}' for frequency in frequencies)} {name}"


def make_labels(names: Sequence[str], count: int, kind: str = "channel") -> list[str]:
    """Return `names` as a list of `count` labels, or labels numbered from 1 if `names` is empty."""
    names = [names] if isinstance(names, str) else list(names)
    if len(names) not in (0, count):
        raise WidrowError(f"expected one name for each of {format_count(count, kind)}, got {len(names)}")
    return names or [f"{kind} {index + 1}" for index in range(count)]


def replace_unprintable(text: str) -> str:
    """Return `text` with each unprintable character replaced by "?"."""
    return "".join(character if character.isprintable() else "?" for character in text)

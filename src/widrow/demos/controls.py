"""Slider controls: their valid values, and the mapping between a value and a slider position from 0 to 1."""

import math
from dataclasses import dataclass
from typing import Any

import widrow


@dataclass(frozen=True)
class RangeControl:
    """A number from `minimum` to `maximum`; an integer if `initial` is an int."""

    label: str
    minimum: float
    maximum: float
    initial: float
    is_logarithmic: bool = False

    def validate_value(self, name: str, raw_value: Any) -> float:
        is_integer = isinstance(self.initial, int)
        try:
            value = float(raw_value)
        except TypeError, ValueError:
            value = math.nan
        if not self.minimum <= value <= self.maximum or (is_integer and not value.is_integer()):
            expected_type = "an integer" if is_integer else "a number"
            raise widrow.WidrowError(
                f"{name} must be {expected_type} from {self.minimum:g} to {self.maximum:g}, not {raw_value!r}"
            )
        return int(value) if is_integer else value

    def compute_position(self, value: float) -> float:
        if self.is_logarithmic:
            return math.log(value / self.minimum) / math.log(self.maximum / self.minimum)
        return (value - self.minimum) / (self.maximum - self.minimum)

    def compute_value(self, position: float) -> float:
        value = (
            self.minimum * (self.maximum / self.minimum) ** position
            if self.is_logarithmic
            else self.minimum + position * (self.maximum - self.minimum)
        )
        if isinstance(self.initial, int):
            return round(value)
        decimal_count = (
            2 - math.floor(math.log10(value)) if self.is_logarithmic else 2 - math.floor(math.log10(self.maximum / 2))
        )
        return float(min(max(round(value, decimal_count), self.minimum), self.maximum))

    def format_value(self, value: float) -> str:
        return f"{value:.4g}"


@dataclass(frozen=True)
class ChoiceControl:
    """One of a fixed set of strings."""

    label: str
    options: tuple[str, ...]
    initial: str

    def validate_value(self, name: str, raw_value: Any) -> str:
        for option in self.options:
            if option.lower() == str(raw_value).lower():
                return option
        raise widrow.WidrowError(f"{name} must be one of {', '.join(self.options)}, not {raw_value!r}")

    def compute_position(self, value: str) -> float:
        return self.options.index(value) / (len(self.options) - 1)

    def compute_value(self, position: float) -> str:
        return self.options[round(position * (len(self.options) - 1))]

    def format_value(self, value: str) -> str:
        return value

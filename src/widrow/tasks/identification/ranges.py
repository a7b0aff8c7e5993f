"""The range of values on which a model was fitted, and the warning for a signal far outside it."""

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widrow.validation import Array

# The distance beyond the fitted range that is accepted, as a fraction of its width.
LINEAR_MARGIN = 1.0
NONLINEAR_MARGIN = 0.1


class SignalRange(NamedTuple):
    """The extremes of a real signal. For a complex one, they are plus and minus its peak magnitude."""

    low: float
    high: float

    @classmethod
    def from_signal(cls, signal: Array) -> SignalRange:
        values = np.abs(signal) if signal.dtype.kind == "c" else signal
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 0.0)
        if not (math.isfinite(low) and math.isfinite(high)):
            return cls.from_signal(signal[np.isfinite(values)])
        return cls(-high if signal.dtype.kind == "c" else low, high)

    def include_value(self, value: float) -> SignalRange:
        return SignalRange(min(self.low, value), max(self.high, value))

    def widen_range(self, margin: float) -> SignalRange:
        """Return this range, extended at each end by the fraction `margin` of its width."""
        extension = margin * (self.high - self.low)
        return SignalRange(self.low - extension, self.high + extension)

    def clip_signal(self, signal: Array) -> Array:
        if signal.dtype.kind == "c":
            return np.asarray(signal * (self.high / np.fmax(np.abs(signal), self.high or 1)))
        return np.asarray(np.clip(signal, self.low, self.high))


def warn_if_extrapolating(name: str, columns: Array, fitted_ranges: Sequence[SignalRange], margin: float) -> bool:
    """Warn the caller of `apply` if a column is more than `margin` outside its range, and return whether one is."""
    for index, (column, fitted) in enumerate(zip(columns.T, fitted_ranges, strict=True)):
        actual, limits = SignalRange.from_signal(column), fitted.widen_range(margin)
        if len(column) and fitted.low < fitted.high and (actual.low < limits.low or actual.high > limits.high):
            actual_text, fitted_text = (
                f"magnitudes up to {high:.4g}" if column.dtype.kind == "c" else f"values from {low:.4g} to {high:.4g}"
                for low, high in (actual, fitted)
            )
            subject = name if len(fitted_ranges) == 1 else f"channel {index + 1} of {name}"
            warnings.warn(
                f"{subject} has {actual_text}, but the model was fitted on {fitted_text}, so it is extrapolating; "
                "check the units of x, or fit on data that covers this range",
                stacklevel=3,
            )
            return True
    return False

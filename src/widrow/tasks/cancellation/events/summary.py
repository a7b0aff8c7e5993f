"""What the summary and the result say about events."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from widrow.tasks.formatting import format_count
from widrow.validation import Array


@dataclass(frozen=True)
class EventReport:
    """The events whose interference was removed."""

    indices: Array  # of samples, increasing; empty if no heartbeat was found
    template: Array  # (lags, channels), in the signal's units
    first_lag: int  # of the template, in samples after an event's index
    is_detected: bool  # whether the events are heartbeats that were searched for

    @property
    def method(self) -> str:
        return "event templates" if self.template.any() else ""

    @property
    def lags(self) -> Array:
        return self.first_lag + np.arange(len(self.template))

    @property
    def interval(self) -> float | None:
        """The typical interval in samples: the mean of those near the median, so that pauses do not count."""
        if len(self.indices) < 2:
            return None
        intervals = np.diff(self.indices)
        return float(intervals[intervals < 2 * np.median(intervals)].mean())

    def is_in_channel(self, channel: int) -> bool:
        return bool(self.template[:, channel].any())

    def format_summary(self, fs: float | None) -> str:
        if not self.interval:
            return "No heartbeat was found, so no beats were subtracted."
        if self.is_detected and fs:
            return f"Found {format_count(len(self.indices), 'heartbeat')}, {60 * fs / self.interval:.0f} per minute."
        rate = f"{fs / self.interval:.4g} per second" if fs else f"one every {self.interval:.4g} samples"
        return f"Given {format_count(len(self.indices), 'event')}, {rate}."

    def as_dict(self, fs: float | None) -> dict[str, Any]:
        rate = fs / self.interval if fs and self.interval else None
        return {"count": len(self.indices), "interval": self.interval, "rate": rate}

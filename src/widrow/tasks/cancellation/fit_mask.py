"""The samples on which the user lets the paths be fitted."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.tasks.cancellation.engine import MIN_SAMPLE_COUNT
from widrow.tasks.cancellation.sources import SampleSource, read_block
from widrow.tasks.signals import find_runs
from widrow.validation import Array, get_working_dtype


class TimeRanges(NamedTuple):
    """A mask as (start, stop) times in seconds, which takes no memory for each sample."""

    seconds: tuple[tuple[float, float], ...]

    @classmethod
    def from_text(cls, text: str) -> Self:
        """Parse text such as "0:60,120:", in which an omitted time is the start or the end."""
        try:
            pairs = [part.split(":") for part in text.split(",")]
            seconds = tuple((float(start.strip() or 0), float(stop.strip() or "inf")) for start, stop in pairs)
        except ValueError:
            seconds = ()
        if not (seconds and all(0 <= start < stop for start, stop in seconds)):
            raise WidrowError(f"--fit-range must be START:STOP in seconds, such as 0:60,120:180, got {text!r}")
        return cls(seconds)

    def __str__(self) -> str:
        return ",".join(f"{start:g}:{stop:g}" for start, stop in self.seconds)


def resolve_fit_mask(fit_mask: ArrayLike | TimeRanges, sample_count: int, fs: float | None) -> Array:
    """Validate `fit_mask`, and return the (start, stop) sample indices of its intervals."""
    if isinstance(fit_mask, TimeRanges):
        if not fs:
            raise WidrowError("--fit-range is in seconds, so it requires the sampling rate", parameter="fs")
        if max(start for start, _ in fit_mask.seconds) * fs >= sample_count:
            raise WidrowError(f"--fit-range {fit_mask} starts after the recording's end at {sample_count / fs:g} s")
        name, intervals = f"--fit-range {fit_mask}", np.minimum(np.multiply(fit_mask.seconds, fs), sample_count)
    else:
        mask = np.asarray(fit_mask)
        if mask.dtype != bool or mask.shape != (sample_count,):
            raise WidrowError(
                f"fit_mask must have one True or False for each of the {sample_count} samples, "
                f"but has shape {mask.shape} and dtype {mask.dtype}"
            )
        name, intervals = "fit_mask", find_runs(mask)
    intervals = np.round(intervals).astype(np.int64)
    longest = int(np.diff(intervals).max(initial=0))
    if longest < MIN_SAMPLE_COUNT:
        raise WidrowError(
            f"{name} selects at most {longest} consecutive samples, and at least {MIN_SAMPLE_COUNT} are required"
        )
    return np.asarray(intervals)


class MaskedSource:
    """The span of `source` from the first of `intervals` to the last, with NaN between them."""

    def __init__(self, source: SampleSource, intervals: Array) -> None:
        self._source, self._start = source, int(intervals.min())
        self._intervals = intervals - self._start
        self.shape, self.dtype = (int(self._intervals.max()), source.shape[1]), get_working_dtype(source.dtype)

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        changes = np.zeros(stop - start + 1, np.int64)
        np.add.at(changes, np.clip(self._intervals, start, stop) - start, [1, -1])
        is_selected = np.cumsum(changes)[:-1, np.newaxis] > 0
        return np.where(is_selected, read_block(self._source, self._start + start, self._start + stop), np.nan)

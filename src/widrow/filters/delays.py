"""The delays of a tapped delay line, and its data matrix."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.validation import Array, as_signal, get_working_dtype, validate_integer

MAX_DELAY_SAMPLES = 2**20 - 1


def as_delays(taps: int | None, delays: Sequence[int] | Array | None) -> Array:
    """Return the array of delays that `taps` or `delays` specifies."""
    if (taps is None) == (delays is None):
        raise WidrowError("pass either taps (taps=3 means the delays 0, 1 and 2) or delays, and not both")
    if delays is None:
        return np.arange(validate_integer("taps", taps, 1, MAX_DELAY_SAMPLES + 1), dtype=np.int64)
    delay_array = np.array(delays)
    if delay_array.ndim != 1 or not len(delay_array) or delay_array.dtype.kind not in "iu":
        raise WidrowError(f"delays must be a list of integers, such as [1, 2, 5], not {delays!r}")
    for extreme in (delay_array.min(), delay_array.max()):
        validate_integer("each of delays", int(extreme), 0, MAX_DELAY_SAMPLES)
    values, counts = np.unique(delay_array, return_counts=True)
    if counts.max() > 1:
        raise WidrowError(f"delays contains {values[counts.argmax()]} more than once; list each delay once")
    return delay_array.astype(np.int64)


def lag(series: ArrayLike, taps: int | None = None, *, delays: Sequence[int] | Array | None = None) -> Array:
    """Return the tapped delay line of `series`, one row per sample, with zeros before the start.

    Parameters
    ----------
    series
        Shape (samples,) or (samples, channels).
    taps
        Use the delays 0 to `taps - 1`.
    delays
        Explicit delays; an alternative to `taps`.

    Returns
    -------
    ndarray
        Shape (samples, delays), or (samples, delays, channels).

    Examples
    --------
    >>> lag([1, 2, 3], delays=[1, 2]).tolist()
    [[0.0, 0.0], [1.0, 0.0], [2.0, 1.0]]
    """
    samples = as_signal("series", series)
    delay_array = as_delays(taps, delays)
    max_lag = min(int(delay_array.max()), len(samples))  # every longer delay gives only zeros
    reversed_samples = np.zeros((1 + len(samples) + max_lag, *samples.shape[1:]), get_working_dtype(samples.dtype))
    reversed_samples[1 : 1 + len(samples)] = samples[::-1]  # so that each row is contiguous
    rows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(reversed_samples, max_lag + 1, axis=0)[:0:-1], -1, 1)
    if delay_array[-1] == max_lag and (np.diff(delay_array) == 1).all():
        return rows[:, delay_array[0] :].copy()
    return rows[:, np.minimum(delay_array, max_lag)]

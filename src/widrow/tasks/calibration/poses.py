"""Static pose detection. A pose is the mean of a window of readings during which the sensor was static."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.labels import find_label_order, get_channel_labels, is_pandas_object
from widrow.tasks.signals import SignalLayout, copy_as_double
from widrow.validation import Array, as_numeric_array, get_working_dtype, validate_integer, validate_sampling_rate

_WINDOWS_PER_SECOND = 2
_MIN_WINDOW_SAMPLES = 4
_STATIC_THRESHOLD_SIGMAS = 3  # of the sensor noise
_NOISE_RANK_DIVISOR = 20  # the sensor noise is the 5th percentile of the nonzero window standard deviations
_MIN_NONZERO_FRACTION = 0.8  # of the window standard deviations; otherwise the threshold is zero


def as_readings(name: str, values: ArrayLike, axis: int | None = None) -> tuple[Array, SignalLayout]:
    """Return `values` with shape (readings, 3), and their layout. `axis` is None if the caller has no such option."""
    array = as_numeric_array(name, values)
    layout = SignalLayout(False, validate_integer("axis", axis or 0, -2, 1) % 2, get_working_dtype(array.dtype), values)
    rows = array.T if layout.axis else array
    if rows.ndim not in (1, 2) or rows.shape[-1] != 3 or rows.dtype.kind == "c":
        hint = f"; pass axis={1 - layout.axis}" if axis is not None and rows.shape[:-1] == (3,) else ""
        raise WidrowError(
            f"{name} must be real, with a row of x, y and z for each reading, not {array.dtype} {array.shape}{hint}"
        )
    return rows.reshape(-1, 3), layout


def get_axis_names(values: Any, axis: int = 0) -> list[str] | None:
    """Return the labels of a DataFrame's channels, or of a Series that is one reading; None if they are unlabelled."""
    labels = list(values.index) if is_pandas_object(values) and values.ndim == 1 else get_channel_labels(values, axis)
    return None if labels is None or labels == list(range(len(labels))) else list(map(str, labels))


def find_axis_order(name: str, values: object, axes: Sequence[str] | None, axis: int = 0) -> list[int] | slice:
    """Return the index that puts the three channels of `values` in the order of the names in `axes`."""
    return find_label_order(name, get_axis_names(values, axis), axes) or slice(None)


def get_window_length(sensor: str, fs: float | None) -> int:
    """Return the number of samples per pose: 0.5 s for an accelerometer if `fs` is given, and otherwise 1."""
    if sensor not in ("accelerometer", "magnetometer"):
        raise WidrowError(f"sensor must be 'accelerometer' or 'magnetometer', not {sensor!r}")
    rate = validate_sampling_rate(fs)
    return max(round(rate / _WINDOWS_PER_SECOND), _MIN_WINDOW_SAMPLES) if rate and sensor == "accelerometer" else 1


def compute_window_statistics(readings: Array, window_length: int) -> tuple[Array, Array]:
    """Return the mean and standard deviation of each complete window in which most readings are finite."""
    if window_length == 1:
        poses = readings[np.isfinite(readings).all(axis=1)].astype(float, copy=False)
        return poses, np.zeros(len(poses))
    windows = readings[: len(readings) // window_length * window_length].reshape(-1, window_length, 3)
    with np.errstate(invalid="ignore"):
        means = np.einsum("bwk->bk", windows, dtype=float, casting="same_kind") / window_length
    if np.isfinite(means).all():
        deviations = windows - means[:, None]
        return means, np.sqrt(np.einsum("bwk,bwk->b", deviations, deviations) / window_length)
    windows = copy_as_double(windows[np.isfinite(windows).all(axis=2).sum(axis=1) > window_length / 2])
    return np.nanmean(windows, axis=1), np.sqrt(np.nanvar(windows, axis=1).sum(axis=1))


def compute_static_threshold(window_stds: Array) -> float:
    """Return the maximum standard deviation of a static window.

    A few constant windows, from a stuck or coarsely quantised sensor, do not lower the threshold.
    """
    nonzero_stds = window_stds[window_stds > 0]
    if len(nonzero_stds) > _MIN_NONZERO_FRACTION * len(window_stds):
        return _STATIC_THRESHOLD_SIGMAS * float(np.sort(nonzero_stds)[len(nonzero_stds) // _NOISE_RANK_DIVISOR])
    return 0.0

"""Signal utilities shared by the tasks: layout conversion, gap handling, scaling and spectra."""

import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.labels import get_channel_labels, is_pandas_object
from widrow.tasks.formatting import format_count
from widrow.validation import Array, DType, as_signal, get_working_dtype, validate_integer

_FRAMES_PER_BATCH = 256
_TRANSPOSE_CHECK_CHANNEL_COUNT = 16  # above this, more channels than samples indicates a wrong `axis`
_MIN_POWER_RATIO = 1e-15  # -150 dB


class SignalLayout(NamedTuple):
    """The dimensionality, time axis and dtype of the caller's signal, so that results can match it."""

    is_1d: bool
    axis: int
    dtype: DType
    pandas_template: object = None  # its index and names are copied to results of the same shape

    def restore_layout(self, columns: Array) -> Array:
        """Return `columns` in the caller's layout and dtype."""
        signal = (columns[:, 0] if self.is_1d else columns.swapaxes(0, self.axis)).astype(self.dtype, copy=False)
        restored: Array = _copy_pandas_labels(self.pandas_template, signal)
        return restored

    def restore_with_time_index(self, columns: Array, time_layout: SignalLayout) -> Array:
        """Return `columns` in this layout, with its channel names and the index of `time_layout`, if there is one."""
        signal = self._replace(pandas_template=None).restore_layout(columns)
        source: Any = time_layout.pandas_template
        if not is_pandas_object(source):
            return signal
        pandas = sys.modules["pandas"]
        times = source.axes[0 if source.ndim == 1 else time_layout.axis]
        if self.is_1d:
            labelled: Array = pandas.Series(signal, times, name=getattr(self.pandas_template, "name", None), copy=False)
        else:
            axes = [times, get_channel_labels(self.pandas_template, self.axis)]
            labelled = pandas.DataFrame(signal, axes[self.axis], axes[1 - self.axis], copy=False)
        return labelled

    def to_columns(self, signal: Array) -> Array:
        """Return `signal` with shape (samples, channels); the inverse of `restore_layout`."""
        return np.asarray(signal)[:, None] if self.is_1d else np.asarray(signal).swapaxes(0, self.axis)

    def pack_channel_values(self, values: Sequence[Any]) -> Any:
        """Return `values[0]` for a 1-D signal; otherwise an array if the values are scalars, or a list."""
        if self.is_1d:
            return values[0]
        return np.array(values) if np.isscalar(values[0]) else list(values)


def _copy_pandas_labels(template: object, values: Array) -> Any:
    """Return `values` with the index and names of `template`, if that is a Series or DataFrame of the same shape."""
    pandas = sys.modules.get("pandas")  # no pandas object can exist unless pandas is already imported
    if not pandas or getattr(template, "shape", None) != values.shape:
        return values
    if isinstance(template, pandas.Series):
        return pandas.Series(values, template.index, name=template.name, copy=False)
    if isinstance(template, pandas.DataFrame):
        return pandas.DataFrame(values, template.index, template.columns, copy=False)
    return values


def as_columns(name: str, values: ArrayLike, axis: int) -> tuple[Array, SignalLayout]:
    """Return a view of `values` with shape (samples, channels), and its original layout."""
    signal = as_signal(name, values)
    pandas_template = values if hasattr(values, "iloc") else None
    layout = SignalLayout(
        signal.ndim == 1, validate_integer("axis", axis, -2, 1) % 2, get_working_dtype(signal.dtype), pandas_template
    )
    columns = layout.to_columns(signal)
    if columns.shape[1] > max(len(columns), _TRANSPOSE_CHECK_CHANNEL_COUNT):
        raise WidrowError(
            f"{name} would be {format_count(len(columns), 'sample')} of {columns.shape[1]} channels; "
            f"if its channels are in {'columns' if layout.axis else 'rows'}, pass axis={1 - layout.axis}"
        )
    return columns, layout


def require_samples(name: str, columns: Array, min_sample_count: int) -> int:
    """Return the smallest number of finite samples in any channel; raise if it is below `min_sample_count`."""
    finite_count = int(np.isfinite(columns).sum(axis=0).min())
    if finite_count < min_sample_count:
        raise WidrowError(
            f"{name} needs at least {min_sample_count} finite samples in each channel, not {finite_count}"
        )
    return finite_count


def copy_as_double(signal: Array) -> Array:
    """Return a double-precision copy of `signal` with every non-finite sample set to NaN."""
    copy = signal.astype(complex if signal.dtype.kind == "c" else float)
    copy[~np.isfinite(copy)] = np.nan
    return copy


def forward_fill(channel: Array) -> Array:
    """Return `channel` with each NaN replaced by the last preceding finite sample."""
    filled: Array = channel[np.maximum.accumulate(np.where(np.isnan(channel), 0, np.arange(len(channel))))]
    return filled


def find_gap_free_windows(is_missing: Array, length: int) -> Array:
    """Return a mask of the windows of `length` consecutive samples in which no row of `is_missing` is True."""
    missing_counts = np.append(0, np.cumsum(is_missing.any(axis=0)))
    is_gap_free: Array = missing_counts[length:] == missing_counts[:-length]
    return is_gap_free


def compute_mean_and_scale(channel: Array) -> tuple[Any, float]:
    """Return the mean and mean absolute deviation of the finite samples; the scale is 1 if `channel` is constant.

    Unlike the standard deviation, this scale involves no square that could overflow.
    """
    is_finite = np.isfinite(channel)
    finite_values = channel if is_finite.all() else channel[is_finite]
    if not len(finite_values) or (finite_values == finite_values[0]).all():
        return (finite_values[0].item() if len(finite_values) else 0.0), 1.0
    mean = finite_values.mean(dtype=complex if channel.dtype.kind == "c" else float)
    return mean, float(np.abs(finite_values - mean).mean())


class FftFunctions(NamedTuple):
    """The FFT, its inverse and its bin frequencies: two-sided for complex signals, one-sided for real ones."""

    forward_fft: Callable[..., Array]
    inverse_fft: Callable[..., Array]
    compute_frequencies: Callable[..., Array]

    @classmethod
    def from_signal(cls, signal: Array) -> FftFunctions:
        from scipy import fft

        if signal.dtype.kind == "c":
            return cls(fft.fft, fft.ifft, fft.fftfreq)
        return cls(fft.rfft, fft.irfft, fft.rfftfreq)


def compute_frame_power(frames: Array, window: Array) -> Array:
    """Return the squared magnitude of the windowed FFT along axis 1, one-sided for real `frames`. NaN counts as 0."""
    transform = np.fft.fft if frames.dtype.kind == "c" else np.fft.rfft
    power: Array = np.abs(transform(np.where(np.isnan(frames), 0, frames) * window, axis=1)) ** 2
    return power


def compute_power_spectrum(channel: Array, frame_length: int) -> tuple[Array, Array]:
    """Return ascending frequencies in cycles per sample, and the power spectrum by the method of Welch (1967).

    `channel` is first normalised by `compute_mean_and_scale`, and gaps are set to the mean.
    """
    frame_length = min(frame_length, len(channel))
    mean, scale = compute_mean_and_scale(channel)
    frames = np.lib.stride_tricks.sliding_window_view(channel, frame_length)[:: max(frame_length // 2, 1)]
    window = np.hanning(frame_length + 2)[1:-1]
    frequencies = FftFunctions.from_signal(channel).compute_frequencies(frame_length)
    power = np.zeros(len(frequencies))
    for start in range(0, len(frames), _FRAMES_PER_BATCH):
        batch = (copy_as_double(frames[start : start + _FRAMES_PER_BATCH]) - mean) / scale
        power += compute_frame_power(batch, window).sum(axis=0)
    order = np.argsort(frequencies)
    return frequencies[order], power[order] / (len(frames) * window @ window)


def compute_ratio_db(power: float, reference_power: float) -> float:
    """Return `power / reference_power` in dB, limited to ±150 dB. The result is 0 if both are zero."""
    floor = _MIN_POWER_RATIO * max(power, reference_power)
    return 10 * math.log10(max(power, floor) / max(reference_power, floor)) if floor else 0.0


def find_runs(mask: Array) -> Array:
    """Return one row of (start, stop) indices for each run of True in `mask`."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)

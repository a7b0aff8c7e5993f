"""`enhance`: the component that is predictable across a decorrelation delay is periodic, and the rest is broadband.

This is the adaptive line enhancer of Widrow et al. (1975), "Adaptive noise cancelling: principles and applications",
with prewhitening, a mixture of filters, and both forward and backward prediction.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft, ndimage

from widrow.filters.base import Filter
from widrow.filters.nlms import NLMS
from widrow.filters.rls import RLS
from widrow.kernels.lpc import interpolate_gaps
from widrow.labels import sort_by_time
from widrow.tasks.formatting import format_extent, format_frequencies, make_labels
from widrow.tasks.prediction.drift import remove_trend, suppress_drift
from widrow.tasks.prediction.mixing import DelayBuffer, PredictorMixer
from widrow.tasks.signals import (
    FftFunctions,
    SignalLayout,
    as_columns,
    compute_mean_and_scale,
    compute_power_spectrum,
    copy_as_double,
    require_samples,
)
from widrow.tasks.summaries import Result
from widrow.validation import Array, validate_integer, validate_sampling_rate

_MIN_SAMPLE_COUNT = 64
_MAX_TAP_COUNT = 2**16
_MAX_DELAY_SAMPLES = 2**16
_DEFAULT_DELAY_SAMPLES = 2
_CHUNK_SAMPLES = 2**14
_PADDING_SAMPLES = 1024
_MIN_PERIODIC_FRACTION = 0.01  # of the variance; below it the channel is reported as broadband
_MIN_PERIODIC_FRACTION_WITH_LINES = 0.001  # the same, if spectral lines were detected
_CHANCE_FIT_SAMPLES = 8  # the filters explain up to this many samples' worth of variance in noise

# Candidate filters and their mixture.
_TAP_COUNTS = (32, 128, 512, 2048)
_MIN_SAMPLES_PER_TAP = 4
_NLMS_STEP_SIZES = (0.003, 0.015, 0.08, 0.4)
_MAX_RLS_TAP_COUNT = 64
_RLS_MEMORY_SAMPLES = 20_000
_MIXER_MEMORY_SAMPLES = 1000
_MIXER_LEARNING_RATE = 0.25
_DIRECTION_WINDOW_SAMPLES = 256  # for the local error power of the forward and backward predictions
_DIRECTION_EXPONENT = 8  # each direction's weight is proportional to its error power ** -_DIRECTION_EXPONENT
_MAX_LOG_ODDS = 50

# Spectral analysis.
_MIN_FRAME_COUNT = 4  # non-overlapping frames in the signal, unless the frame length is at its minimum
_MIN_LOG2_FRAME_LENGTH = 6
_MAX_LOG2_FRAME_LENGTH = 13
_MIN_POWER_RATIO = 1e-10  # relative to the spectral peak; keeps logarithms finite
_MIN_NOISE_FLOOR_RATIO = 1e-6  # relative to the spectral peak
_MEDIAN_WIDTH_DIVISOR = 32  # frame length / width of the median filter
_MIN_MEDIAN_WIDTH_BINS = 16
_MEDIAN_WIDTH_SIGMAS = 4  # width of the median filter / standard deviation of the Gaussian smoother
_LINE_THRESHOLD_SIGMAS = 12  # above the noise floor
_PEAK_WINDOW_BINS = 5
_MAX_LINE_COUNT = 12


class ChannelEnhancement(NamedTuple):
    """The selected settings and the results for one channel."""

    delay: int
    taps: int  # of the filter with the largest mixture weight; 0 if there is no periodic component
    periodic_fraction: float  # of the variance
    line_frequencies: list[float]  # strongest first


@dataclass(frozen=True, repr=False, eq=False)
class Enhancement(Result):
    """The result of `enhance`. Print it for a summary, or plot it with `widrow.plot`.

    Metrics are single values for a 1-D series, and otherwise have one value per channel.

    Attributes
    ----------
    periodic, broadband
        Two signals whose sum is the series. Its mean is in `periodic`, any drift in `broadband`, and its gaps in both.
    fs
        The sampling rate in Hz, or None if it is unknown.
    """

    periodic: Array
    broadband: Array
    fs: float | None
    _channels: tuple[ChannelEnhancement, ...]
    _layout: SignalLayout

    @property
    def lines(self) -> Any:
        """The frequencies of the spectral lines, strongest first; in Hz with `fs`."""
        return self._layout.pack_channel_values([channel.line_frequencies for channel in self._channels])

    @property
    def share(self) -> Any:
        """The fraction of the variance that is periodic."""
        return self._layout.pack_channel_values([channel.periodic_fraction for channel in self._channels])

    @property
    def taps(self) -> Any:
        """The length of the filter with the largest mixture weight; 0 if there is no periodic component."""
        return self._layout.pack_channel_values([channel.taps for channel in self._channels])

    @property
    def delay(self) -> Any:
        """The decorrelation delay, which is the delay of the first tap, in samples."""
        return self._layout.pack_channel_values([channel.delay for channel in self._channels])

    @property
    def _title(self) -> str:
        sample_count = len(self._layout.to_columns(self.periodic))
        return f"Split {format_extent(sample_count, self.fs)} into periodic and broadband parts."

    def text(self, names: Sequence[str] = ()) -> str:
        """Return a summary of the selected settings and the results; `print` shows the same text.

        Parameters
        ----------
        names
            One name per channel; by default the channels are numbered from 1.
        """
        lines = [self._title]
        for name, channel in zip(make_labels(names, len(self._channels)), self._channels, strict=True):
            details = f"{channel.periodic_fraction:.1%} periodic; {channel.taps} taps from delay {channel.delay}"
            if channel.line_frequencies:
                details += f"; lines at {format_frequencies(channel.line_frequencies, self.fs)}"
            lines.append(f"  {name}: {details if channel.taps else 'no periodic component'}")
        return "\n".join(lines)

    def as_dict(self, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return the summary as JSON-serialisable data. Non-finite values are None.

        Parameters
        ----------
        names
            One name per channel; by default the channels are numbered from 1.
        """
        channels = [
            {
                "name": name,
                "delay": channel.delay,
                "taps": channel.taps,
                "share": channel.periodic_fraction,
                "lines": channel.line_frequencies,
            }
            for name, channel in zip(make_labels(names, len(self._channels)), self._channels, strict=True)
        ]
        return {"samples": len(self._layout.to_columns(self.periodic)), "fs": self.fs, "channels": channels}


def enhance(
    series: ArrayLike, *, fs: float | None = None, taps: int | None = None, delay: int | None = None, axis: int = 0
) -> Enhancement:
    """Split a signal into periodic and broadband components with an adaptive line enhancer.

    No reference signal or tuning is required.

    Parameters
    ----------
    series
        Real or complex, of shape (samples,) or (samples, channels); each channel is processed independently.
    fs
        The sampling rate in Hz, for the report and the plot.
    taps
        Fix the filters' length. Longer filters have narrower passbands.
    delay
        Fix the decorrelation delay: the lag in samples at which the broadband component is uncorrelated.
    axis
        The time axis.

    Returns
    -------
    Enhancement
        `.periodic` and `.broadband` have the shape of the series, and sum to it.

    Examples
    --------
    >>> tone = np.sin(0.3 * np.arange(5000))
    >>> result = enhance(tone + np.random.default_rng(0).standard_normal(5000))
    >>> bool(np.std(result.periodic - tone) < 0.2)
    True
    """
    columns, layout = as_columns("series", sort_by_time(series, axis), axis)
    fs = validate_sampling_rate(fs)
    require_samples("series", columns, _MIN_SAMPLE_COUNT)
    taps = None if taps is None else validate_integer("taps", taps, 2, min(len(columns) // 2, _MAX_TAP_COUNT))
    delay = None if delay is None else validate_integer("delay", delay, 1, min(len(columns) // 2, _MAX_DELAY_SAMPLES))
    values = copy_as_double(columns)
    periodic_columns, channels = zip(*(_enhance_channel(channel, fs, taps, delay) for channel in values.T), strict=True)
    periodic = np.column_stack(periodic_columns)
    return Enhancement(layout.restore_layout(periodic), layout.restore_layout(values - periodic), fs, channels, layout)


def _enhance_channel(
    channel: Array, fs: float | None, taps: int | None, delay: int | None
) -> tuple[Array, ChannelEnhancement]:
    """Return the periodic component of `channel`, and its summary."""
    mean, scale = compute_mean_and_scale(channel)
    is_finite = ~np.isnan(channel)
    values = (channel - mean) / scale
    sample_count = len(channel)
    if not np.any(values, where=is_finite):
        return channel, ChannelEnhancement(delay or 1, 0, 0.0, [])
    # Prewhiten: at any delay, a filter with a large step size can predict coloured noise through its weight updates.
    extended = suppress_drift(_extend_circularly(remove_trend(values)), sample_count)
    frequencies, noise_floor, lines = _analyze_spectrum(extended[:sample_count])
    forward_fft, inverse_fft, compute_frequencies = FftFunctions.from_signal(values)
    noise_magnitude = np.sqrt(np.interp(compute_frequencies(len(extended)), frequencies, noise_floor))
    whitened = inverse_fft(forward_fft(extended) / noise_magnitude, len(extended))[:sample_count]
    enhanced, tap_count = _predict_bidirectionally(
        whitened, np.where(is_finite, whitened, np.nan), taps, delay or _DEFAULT_DELAY_SAMPLES
    )
    recolored = inverse_fft(forward_fft(_extend_circularly(enhanced)) * noise_magnitude, len(extended))[:sample_count]
    periodic = np.where(is_finite, recolored, np.nan)
    periodic_fraction = float(np.clip(1 - np.nanvar(values - periodic) / np.nanvar(values), 0, 1))
    if lines:  # a strong drift must not hide them
        is_periodic = bool(np.nanvar(periodic) >= _MIN_PERIODIC_FRACTION_WITH_LINES * np.var(extended[:sample_count]))
    else:
        is_periodic = periodic_fraction >= max(_MIN_PERIODIC_FRACTION, _CHANCE_FIT_SAMPLES / sample_count)
    if not is_periodic:
        periodic = values * 0  # keeps NaN in the gaps
        tap_count = 0
        periodic_fraction = 0.0
        lines = []
    return mean + scale * periodic, ChannelEnhancement(
        delay or _DEFAULT_DELAY_SAMPLES, tap_count, periodic_fraction, [line * (fs or 1) for line in lines]
    )


def _extend_circularly(values: Array) -> Array:
    """Pad `values`, and interpolate its gaps and from its end to its start, so that its FFT has no edge effects."""
    padded = np.pad(
        values, (0, fft.next_fast_len(len(values) + _PADDING_SAMPLES, real=True) - len(values)), constant_values=np.nan
    )
    is_finite = ~np.isnan(padded)
    return interpolate_gaps(np.nan_to_num(padded), is_finite)


def _predict_bidirectionally(filled: Array, values: Array, taps: int | None, delay: int) -> tuple[Array, int]:
    """Return a mixture of the forward and backward predictions, and the tap count with the largest mixture weight."""
    max_tap_count = max(len(values) / _MIN_SAMPLES_PER_TAP, _TAP_COUNTS[0])
    tap_counts = [taps] if taps else [tap_count for tap_count in _TAP_COUNTS if tap_count <= max_tap_count]
    forward, candidate_taps, forward_totals = _predict_forward(filled, values, tap_counts, delay)
    backward, _, backward_totals = _predict_forward(filled[::-1], values[::-1], tap_counts, delay)
    # Weight each direction by its local error. At each end of the signal, this selects the one that has converged.
    squared_errors = np.nan_to_num(np.abs(values - [forward, backward[::-1]]) ** 2)
    local_mse = np.abs(ndimage.uniform_filter1d(squared_errors, _DIRECTION_WINDOW_SAMPLES)) + 1e-30
    log_odds = np.clip(_DIRECTION_EXPONENT * np.log(local_mse[0] / local_mse[1]), -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    forward_weight = 1 / (1 + np.exp(log_odds))
    prediction = forward_weight * forward + (1 - forward_weight) * backward[::-1]
    return prediction, candidate_taps[int(np.argmax(forward_totals + backward_totals))]


def _predict_forward(filled: Array, values: Array, tap_counts: list[int], delay: int) -> tuple[Array, list[int], Array]:
    """Return the mixed prediction from past samples, and each candidate's tap count and total mixture weight."""
    filters: list[Filter] = [NLMS(tap_count, step_size) for tap_count in tap_counts for step_size in _NLMS_STEP_SIZES]
    if tap_counts[0] <= _MAX_RLS_TAP_COUNT:  # NLMS converges slowly on a weak line if a strong one is present
        filters.append(RLS(tap_counts[0] if len(tap_counts) == 1 else _MAX_RLS_TAP_COUNT, 1 - 1 / _RLS_MEMORY_SAMPLES))
    delayed = np.pad(filled, (delay, 0))[: len(filled)]
    mixer = PredictorMixer(_MIXER_MEMORY_SAMPLES, _MIXER_LEARNING_RATE)
    prediction = np.empty_like(filled)
    weight_totals = np.zeros(len(filters) + 1)
    # The last candidate predicts zero, and initially has weight 1.
    weight_delay = DelayBuffer(np.eye(len(weight_totals))[:, -1:].repeat(delay, axis=1))
    for start in range(0, len(values), _CHUNK_SAMPLES):
        chunk = slice(start, start + _CHUNK_SAMPLES)
        outputs = np.stack(
            [*(candidate.adapt(delayed[chunk], values[chunk])[0] for candidate in filters), filled[chunk] * 0]
        )
        mixture_weights = weight_delay(mixer.update_weights(values[chunk] - outputs))
        prediction[chunk] = np.einsum("rn,rn->n", mixture_weights, outputs)
        weight_totals += mixture_weights.sum(axis=1)
    return prediction, [candidate.taps for candidate in filters], weight_totals[:-1]


def _analyze_spectrum(values: Array) -> tuple[Array, Array, list[float]]:
    """Return the bin frequencies, the smoothed noise floor, and the frequencies of the lines above that floor."""
    frame_length = 2 ** min(
        max(int(math.log2(len(values) / _MIN_FRAME_COUNT)), _MIN_LOG2_FRAME_LENGTH), _MAX_LOG2_FRAME_LENGTH
    )
    frequencies, power = compute_power_spectrum(values, frame_length)
    power += _MIN_POWER_RATIO * power.max() + 1e-300
    median_width = max(frame_length // _MEDIAN_WIDTH_DIVISOR, _MIN_MEDIAN_WIDTH_BINS) + 1
    mode: Any = "wrap" if values.dtype.kind == "c" else "mirror"
    noise_floor = ndimage.median_filter(power, median_width, mode=mode)
    threshold = noise_floor * (1 + _LINE_THRESHOLD_SIGMAS * math.sqrt(frame_length / len(values)))
    is_significant = (power >= threshold) & (power > np.roll(power, 1))
    peaks = 1 + np.flatnonzero((is_significant & (power == ndimage.maximum_filter1d(power, _PEAK_WINDOW_BINS)))[1:-1])
    peaks = peaks[np.argsort(-power[peaks])][:_MAX_LINE_COUNT]
    left, middle, right = (np.log(power[peaks + offset]) for offset in (-1, 0, 1))  # for parabolic interpolation
    lines = frequencies[peaks] + (left - right) / (2 * (left - 2 * middle + right) - 1e-12) / frame_length
    noise_floor += _MIN_NOISE_FLOOR_RATIO * power.max()  # lower levels are spectral leakage, which must not be whitened
    smoothed_floor = np.exp(
        ndimage.gaussian_filter1d(np.log(noise_floor), median_width / _MEDIAN_WIDTH_SIGMAS, mode=mode)
    )
    return frequencies, smoothed_floor, lines.tolist()

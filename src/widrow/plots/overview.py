"""The data needed to plot a cancellation, accumulated block by block in bounded memory."""

import math

import numpy as np

from widrow.plots.figures import compute_bin_extremes
from widrow.tasks.signals import compute_frame_power
from widrow.validation import Array, DType

_STAGE_COUNT = 3
_TARGET_BIN_COUNT = 1500  # about one per pixel
_MAX_FRAME_COUNT = 600
_CLOSE_UP_SAMPLES = 2500  # if the sampling rate is unknown
_CLOSE_UP_SECONDS = 5
_MIN_CLOSE_UP_SAMPLES = 200
_MAX_CLOSE_UP_SAMPLES = 2 * _CLOSE_UP_SAMPLES
_MIN_AUDIO_RATE_HZ = 8000
_MAX_AUDIO_RATE_HZ = 384_000
_AUDIO_FRAME_SAMPLES = 1024
_DEFAULT_FRAME_SAMPLES = 2048
_MIN_FRAMES_PER_RECORDING = 6  # shortens the frame for a short recording
_MIN_FINITE_FRACTION = 0.9  # of a frame's samples, for the frame to be used
_MAX_SPECTROGRAM_CHANNEL_COUNT = 2


class CancellationOverview:
    """Envelopes, spectra and a close-up of the primary, the cleaned signal and the removed signal.

    The first axis of each array has those three in that order; the last axis is the channel.
    Spectra are averaged periodograms of Hann-windowed frames (Welch, 1967).

    Attributes
    ----------
    minima, maxima, energy
        For each bin of `bin_size` samples. The extremes are NaN in a gap, and use the real part of a complex signal.
    close_up
        The samples from `close_up_start`, in the middle of the recording.
    spectrogram
        For the first channels of audio, the power density of a frame every `hop_size` samples.
    """

    def __init__(self, shape: tuple[int, ...], dtype: DType, fs: float | None) -> None:
        self.sample_count, channel_count = shape
        self.fs = fs
        self.is_complex = dtype.kind == "c"
        self.is_audio = fs is not None and _MIN_AUDIO_RATE_HZ <= fs <= _MAX_AUDIO_RATE_HZ and not self.is_complex
        self.bin_size = (
            1 if self.sample_count <= 2 * _TARGET_BIN_COUNT else math.ceil(self.sample_count / _TARGET_BIN_COUNT)
        )
        binned_shape = (_STAGE_COUNT, math.ceil(self.sample_count / self.bin_size), channel_count)
        self.minima = np.full(binned_shape, np.nan)
        self.maxima = np.full(binned_shape, np.nan)
        self.energy = np.zeros(binned_shape)

        if fs:
            close_up_length = int(np.clip(_CLOSE_UP_SECONDS * fs, _MIN_CLOSE_UP_SAMPLES, _MAX_CLOSE_UP_SAMPLES))
        else:
            close_up_length = _CLOSE_UP_SAMPLES
        close_up_length = min(self.sample_count, close_up_length)
        self.close_up_start = (self.sample_count - close_up_length) // 2
        self.close_up = np.full((_STAGE_COUNT, close_up_length, channel_count), np.nan)

        frame_length = min(
            _AUDIO_FRAME_SAMPLES if self.is_audio else _DEFAULT_FRAME_SAMPLES,
            2 ** int(math.log2(max(self.sample_count / _MIN_FRAMES_PER_RECORDING, 2))),
            self.sample_count,
        )
        self._window = np.hanning(frame_length + 2)[1:-1, None]
        self.hop_size = max(frame_length // 2, math.ceil(self.sample_count / _MAX_FRAME_COUNT))
        sample_spacing = 1 / (fs or 1)
        self.frequencies = (
            np.fft.fftshift(np.fft.fftfreq(frame_length, sample_spacing))
            if self.is_complex
            else np.fft.rfftfreq(frame_length, sample_spacing)
        )
        self._power_sum = np.zeros((_STAGE_COUNT, len(self.frequencies), channel_count))
        self._frame_counts = np.zeros(channel_count)
        self.spectrogram: list[Array] = []
        self._buffer = np.empty((_STAGE_COUNT, 0, channel_count), dtype)
        self._next_frame_start = 0
        self._processed_count = 0

    @property
    def spectra(self) -> Array:
        """The mean power density at each of `frequencies`; NaN for a channel with no usable frame."""
        spectra: Array = self._power_sum / np.where(self._frame_counts, self._frame_counts, np.nan)
        return spectra

    def add_block(self, primary: Array, cleaned: Array) -> None:
        """Accumulate the next block, of shape (samples, channels)."""
        if len(primary):
            with np.errstate(invalid="ignore"):
                signals = np.stack([primary, cleaned, primary - cleaned])
            signals[~np.isfinite(signals)] = np.nan
            self._add_extremes(signals)
            self._add_close_up(signals.real)
            self._add_frames(signals)
            self._processed_count += len(primary)

    def _add_extremes(self, signals: Array) -> None:
        first_bin = self._processed_count // self.bin_size
        last_bin = (self._processed_count + signals.shape[1] - 1) // self.bin_size
        bin_starts = np.maximum(np.arange(first_bin, last_bin + 1) * self.bin_size - self._processed_count, 0)
        bins = slice(first_bin, last_bin + 1)
        minima, maxima = compute_bin_extremes(signals.real, bin_starts, axis=1)
        self.minima[:, bins] = np.fmin(self.minima[:, bins], minima)
        self.maxima[:, bins] = np.fmax(self.maxima[:, bins], maxima)
        if self.is_audio:
            self.energy[:, bins] += np.add.reduceat(np.square(np.nan_to_num(signals), dtype=float), bin_starts, axis=1)

    def _add_close_up(self, signals: Array) -> None:
        offset = self._processed_count - self.close_up_start
        start = max(0, offset)
        stop = min(self.close_up.shape[1], offset + signals.shape[1])
        if start < stop:
            self.close_up[:, start:stop] = signals[:, start - offset : stop - offset]

    def _add_frames(self, signals: Array) -> None:
        buffer = np.concatenate([self._buffer, signals], axis=1)
        frame_length = len(self._window)
        start = self._next_frame_start - (self._processed_count - self._buffer.shape[1])
        while start + frame_length <= buffer.shape[1]:
            self._add_frame(buffer[:, start : start + frame_length])
            start += self.hop_size
            self._next_frame_start += self.hop_size
        self._buffer = buffer[:, start:].copy()

    def _add_frame(self, frame: Array) -> None:
        finite_counts = np.maximum((~np.isnan(frame)).sum(axis=1, keepdims=True), 1)
        power = compute_frame_power(frame - np.nansum(frame, axis=1, keepdims=True) / finite_counts, self._window)
        power = np.fft.fftshift(power, 1) if self.is_complex else 2 * power
        power = power / (self.fs or 1) / np.sum(self._window**2)
        is_usable = finite_counts[0, 0] >= _MIN_FINITE_FRACTION * len(self._window)
        # The boolean array masks the channels without a branch.
        self._power_sum += power * is_usable
        self._frame_counts += is_usable
        if self.is_audio:
            self.spectrogram.append(np.where(is_usable, power, np.nan)[..., :_MAX_SPECTROGRAM_CHANNEL_COUNT])

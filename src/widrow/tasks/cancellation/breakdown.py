"""Where a cancellation changed the signal: by frequency band, and while the interference was inactive."""

import math
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.suppressor.advice import detect_residual_echo
from widrow.tasks.signals import compute_frame_power
from widrow.validation import Array

_MAX_FRAME_LENGTH = 2048
_LINE_FRAME_SECONDS = 4
_LINE_FRAME_LENGTH_RANGE = (256, 2**17)
_LINE_SIDE_BINS = 3
_MIN_LINE_RATIO = 3  # of a bin's power over the sum of those on both sides
_MIN_FRAME_COUNT = 8  # shortens the frames of a short recording
_MAX_FRAME_COUNT = 256
_MAX_EDGE_COUNT = 5
_MIN_BAND_BINS = 4
_MAX_EDGE_FRACTION = 0.4  # of the sampling rate
_BLOCK_SECONDS = 0.25
_MIN_BLOCK_SAMPLES = 32
_QUIET_FRACTION = 0.25  # of the blocks
_MAX_QUIET_ENERGY_FRACTION = 0.025  # of all that was removed; with more, the interference is never absent
_MAX_RATIO_DB = 150


class Breakdown(NamedTuple):
    """Ratios in dB, with the channels along the last axis. Frequencies are in Hz, or else in cycles per sample."""

    band_edges: Array  # between the bands
    band_db: Array  # input over output power in each band
    frequencies: Array
    spectra: Array  # the input's and the output's power at each of `frequencies`, in arbitrary units and not in dB
    line_fractions: Array  # of the frames in which the output has a line at each of `frequencies`
    quiet_db: Array  # output over removed power, while the interference is inactive; NaN if it never is
    has_residual_echo: Array  # whether the output's floor rises with the interference


class BreakdownAccumulator:
    """Accumulates evenly spaced frames of consecutive blocks, in bounded memory (Welch 1967)."""

    def __init__(self, sample_count: int, fs: float | None, scales: Array, *, resolves_lines: bool = False) -> None:
        """`scales` is the typical size of each channel. If `resolves_lines`, the frames are long enough for hum."""
        self._fs, self._scales = fs or 1.0, scales
        max_length = 2 ** round(math.log2(_LINE_FRAME_SECONDS * self._fs)) if resolves_lines else _MAX_FRAME_LENGTH
        self._frame_length = min(
            np.clip(max_length, *_LINE_FRAME_LENGTH_RANGE).item(), 2 ** int(math.log2(sample_count / _MIN_FRAME_COUNT))
        )
        self._hop = max(self._frame_length // 2, sample_count // _MAX_FRAME_COUNT)
        block_size = max(_BLOCK_SECONDS * (fs or 0), _MIN_BLOCK_SAMPLES)
        self._block_size = min(2 ** round(math.log2(block_size)), self._frame_length)
        self._pending: Array = np.zeros((2, 0, len(scales)), np.float32)  # from the start of the next frame
        self._skip_count = 0  # samples until the start of the next frame
        self._powers: Array = np.zeros(())
        self._line_counts: Array = np.zeros(())
        self._block_powers: list[Array] = []

    def add_block(self, primary: Array, cleaned: Array) -> None:
        """Accumulate the next block, of shape (samples, channels)."""
        start = self._skip_count
        while True:
            stop = start + self._frame_length - self._pending.shape[1]
            frame = np.concatenate([self._pending, [primary[start:stop], cleaned[start:stop]]], axis=1)
            if frame.shape[1] < self._frame_length:
                self._pending, self._skip_count = frame, max(start - len(primary), 0)
                return
            self._add_frame(frame)
            self._pending, start = frame[:, self._hop :], stop + max(self._hop - self._frame_length, 0)

    def _add_frame(self, frame: Array) -> None:
        frame = np.where(np.isfinite(frame), frame, np.nan) / self._scales
        counts = np.maximum((~np.isnan(frame)).sum(axis=1, keepdims=True), 1)
        frame -= np.nansum(frame, axis=1, keepdims=True) / counts
        powers = compute_frame_power(frame, np.hanning(self._frame_length + 2)[1:-1, np.newaxis])
        self._powers = self._powers + powers
        side_powers = np.roll(powers[1], _LINE_SIDE_BINS, axis=0) + np.roll(powers[1], -_LINE_SIDE_BINS, axis=0)
        self._line_counts = self._line_counts + (powers[1] > _MIN_LINE_RATIO * side_powers)
        blocks = np.array([frame[1], frame[0] - frame[1]]).reshape(2, -1, self._block_size, frame.shape[2])
        self._block_powers.append(blocks.var(axis=2))

    def build_breakdown(self) -> Breakdown:
        is_two_sided = self._powers.shape[1] == self._frame_length
        frequencies = (np.fft.fftfreq if is_two_sided else np.fft.rfftfreq)(self._frame_length) * self._fs
        low, high = _MIN_BAND_BINS * frequencies[1], _MAX_EDGE_FRACTION * self._fs
        decades = 10.0 ** np.arange(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
        edges = np.outer(decades, [1, 3]).ravel()
        edges = edges[(edges >= low) & (edges <= high)][-_MAX_EDGE_COUNT:]
        is_in_band = np.searchsorted(edges, np.abs(frequencies), "right") == np.arange(len(edges) + 1)[:, np.newaxis]

        block_powers = np.concatenate(self._block_powers, axis=1)
        ranks = np.argsort(np.argsort(block_powers[1], axis=0, kind="stable"), axis=0)  # NaN sorts last
        is_quiet = ranks < _QUIET_FRACTION * np.isfinite(block_powers[1]).sum(axis=0)
        quiet_energies = block_powers.sum(axis=1, where=is_quiet)
        is_intermittent = quiet_energies[1] < _MAX_QUIET_ENERGY_FRACTION * np.nansum(block_powers[1], axis=0)
        quiet_db = np.where(is_intermittent, divide_db(*quiet_energies), np.nan)
        band_db, line_fractions = divide_db(*is_in_band @ self._powers), self._line_counts / len(self._block_powers)
        has_residual_echo = np.array(list(map(detect_residual_echo, *block_powers.mT, strict=True)))
        return Breakdown(edges, band_db, frequencies, self._powers, line_fractions, quiet_db, has_residual_echo)


def divide_db(numerators: Array, denominators: Array) -> Array:
    tiny = np.finfo(float).tiny
    ratios_db = 10 * (np.log10(numerators + tiny) - np.log10(denominators + tiny))
    return np.asarray(np.clip(ratios_db, -_MAX_RATIO_DB, _MAX_RATIO_DB))

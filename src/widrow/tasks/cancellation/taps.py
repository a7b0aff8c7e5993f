"""Products with the tap matrix X of circular signals over a window of delays, computed without forming X.

The weights of a shape are a flat array with one element for each reference and tap, the longest delay first.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from widrow.kernels import correlation
from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.spectra import compute_spectrum, invert_spectrum, split_blocks, to_single
from widrow.validation import Array

WEIGHT_BLOCK_SIZE = 8  # samples that have the same least-squares weight
_GAUSSIAN_STD = 0.8  # of a Gaussian tap, in tap spacings
_GAUSSIAN_HALF_WIDTH = 3  # in tap spacings
_GAUSSIAN_DECIMATION = WEIGHT_BLOCK_SIZE // 2  # a Gaussian tap attenuates the bins beyond by 110 dB
_MAX_ATTENUATION_NEPERS = 50  # of a Gaussian tap's frequency response; avoids underflow
_GRAM_CHUNK_ROWS = 512


def sum_block_products(first: Array, second: Array) -> Array:
    """Return the sum of `conj(first) * second` over each weight block."""
    sums = np.empty(len(first) // WEIGHT_BLOCK_SIZE, np.result_type(first, second))
    _fill_block_products(first, second, sums)
    return sums


@kernel
def _fill_block_products(first: Array, second: Array, sums: Array) -> None:
    for block in range(len(sums)):
        total = sums.dtype.type(0)
        for offset in range(WEIGHT_BLOCK_SIZE):
            n = np.uint64(block * WEIGHT_BLOCK_SIZE + offset)
            total += first[n].conjugate() * second[n]
        sums[block] = total


class DelayWindow(NamedTuple):
    """The delays from `start` up to, but not including, `stop`, in samples.

    If `spacing` is nonzero, each tap is a Gaussian basis function over several delays. `spacing` and `start` are
    then multiples of WEIGHT_BLOCK_SIZE.
    """

    start: int
    stop: int
    spacing: int = 0

    @classmethod
    def from_gaussian_taps(cls, center: int, tap_count: int, spacing: int) -> DelayWindow:
        start = (center // spacing - tap_count // 2 - _GAUSSIAN_HALF_WIDTH) * spacing
        return cls(start, start + (tap_count + 2 * _GAUSSIAN_HALF_WIDTH - 1) * spacing + 1, spacing)

    @property
    def tap_delays(self) -> Array:
        """The delay at the centre of each tap, in decreasing order."""
        half_width = _GAUSSIAN_HALF_WIDTH * self.spacing
        return np.arange(self.start + half_width, self.stop - half_width, self.spacing or 1)[::-1]

    @property
    def tap_count(self) -> int:
        return len(self.tap_delays) if self.spacing else self.stop - self.start

    def to_impulse_response(self, weights: Array) -> Array:
        """Convert flat `weights` to an array of shape (delays, references) whose first row is at delay `start`."""
        tap_weights = weights.reshape(-1, self.tap_count).T
        if not self.spacing:
            return tap_weights[::-1]
        distances = (np.arange(self.start, self.stop)[:, None] - self.tap_delays) / (_GAUSSIAN_STD * self.spacing)
        response: Array = (
            np.exp(-(distances**2) / 2) / (np.sqrt(2 * np.pi) * _GAUSSIAN_STD * self.spacing) @ tap_weights
        )
        return response


def _sum_outer_products(columns: Array, row_weights: Array) -> Array:
    """Return X'WX, where the last axis of `columns` has the rows of X, and W has `row_weights`."""
    column_count = columns[..., 0].size
    total = np.zeros((column_count, column_count), columns.dtype)
    is_positive = row_weights.min() >= 0
    factors = np.sqrt(row_weights) if is_positive else row_weights
    for start in range(0, len(row_weights), _GRAM_CHUNK_ROWS):
        rows = slice(start, start + _GRAM_CHUNK_ROWS)
        left = np.multiply(columns[..., rows], factors[rows], order="C").reshape(column_count, -1)
        # BLAS takes half the time for the product of a matrix with its own transpose.
        right = left if is_positive else columns[..., rows].reshape(column_count, -1)
        total += left.conj() @ right.T
    return total


class GaussianTapMatrix:
    """A tap matrix of Gaussian basis functions, which represents a long low-pass path with few weights.

    The methods are equivalent to those of `TapMatrix`. They work at a reduced rate, which these signals allow.
    """

    def __init__(self, spectra: Array, fft_length: int, window: DelayWindow) -> None:
        self.window, self.tap_count, self.fft_length = window, window.tap_count, fft_length
        self._length, self._bin_count = fft_length // _GAUSSIAN_DECIMATION, spectra.shape[1]
        self._tap_indices = window.tap_delays // _GAUSSIAN_DECIMATION
        get_frequencies = np.fft.fftfreq if self._bin_count == fft_length else np.fft.rfftfreq
        self._bins = np.rint(self._length * get_frequencies(self._length)).astype(int)
        attenuation = (2 * np.pi * self._bins / fft_length * _GAUSSIAN_STD * window.spacing) ** 2 / 2
        self._spectra = spectra[:, self._bins] * np.exp(-np.minimum(attenuation, _MAX_ATTENUATION_NEPERS))

    def filter_each_reference(self, weights: Array) -> Array:
        return self._invert_at_full_rate(self._filter_spectra(weights))

    def compute_output(self, weights: Array) -> Array:
        return self._invert_at_full_rate(self._filter_spectra(weights).sum(axis=0))

    def correlate_signal(self, signal: Array) -> Array:
        cross_spectra = compute_spectrum(to_single(signal))[self._bins] * self._spectra.conj()
        return invert_spectrum(cross_spectra, self._length)[:, self._tap_indices].ravel() / _GAUSSIAN_DECIMATION

    def compute_gram(self, block_weights: Array, step: int = 1) -> Array:
        """Approximate X'WX from the middle sample of one weight block in each `step`."""
        tap_stride = self.window.spacing // WEIGHT_BLOCK_SIZE
        decimated = invert_spectrum(self._spectra, self._length)[:, 1::2] / _GAUSSIAN_DECIMATION
        max_lag = (self.tap_count - 1) * tap_stride
        indices = np.arange(len(block_weights) + max_lag) - self.window.tap_delays[0] // WEIGHT_BLOCK_SIZE
        columns = sliding_window_view(np.take(decimated, indices, axis=1, mode="wrap"), len(block_weights), axis=1)
        return _sum_outer_products(columns[:, ::tap_stride, ::step], step * WEIGHT_BLOCK_SIZE * block_weights[::step])

    def _filter_spectra(self, weights: Array) -> Array:
        impulses = np.zeros((len(self._spectra), self._length), weights.dtype)
        impulses[:, self._tap_indices] = weights.reshape(-1, self.tap_count)
        return np.asarray(self._spectra * compute_spectrum(impulses))

    def _invert_at_full_rate(self, low_bins: Array) -> Array:
        spectra = np.zeros((*low_bins.shape[:-1], self._bin_count), complex)
        spectra[..., self._bins] = low_bins
        return invert_spectrum(spectra, self.fft_length)


class TapMatrix:
    """A tap matrix with one tap at every delay, for signals of shape (references, samples)."""

    def __init__(self, signals: Array, window: DelayWindow) -> None:
        self.reference_count, self.fft_length = signals.shape
        self.window = window
        self.tap_count = window.tap_count
        self.column_count = len(signals) * window.tap_count
        self._overhang_block_count = -(-self.tap_count // WEIGHT_BLOCK_SIZE)
        first = (1 - window.stop) % self.fft_length
        overhang_length = self._overhang_block_count * WEIGHT_BLOCK_SIZE + correlation.LAG_TILE_SIZE
        overhang = signals.take(np.arange(overhang_length) + first, axis=1, mode="wrap")
        # A nearly singular Gram matrix must be accumulated in double precision.
        dtype = np.result_type(signals, float)
        self.delay_lines = np.concatenate([signals[:, first:], signals[:, :first], overhang], axis=1, dtype=dtype)

    def filter_each_reference(self, weights: Array) -> Array:
        """Return each reference filtered by its part of `weights`, with shape (references, samples)."""
        return correlation.correlate_rows(
            weights.reshape(-1, self.tap_count), self.delay_lines.ravel(), 0, self.fft_length, self.delay_lines.shape[1]
        )

    def compute_output(self, weights: Array) -> Array:
        """Return X @ `weights`."""
        return correlation.sum_correlations(weights.reshape(-1, self.tap_count), self.delay_lines, 0, self.fft_length)

    def correlate_blocks(self, signal: Array, block_size: int) -> Array:
        """Return, for each block of samples, the sum of `signal` times the conjugate of each column of X."""
        products = correlation.correlate_blocks(signal.reshape(-1, block_size), self.delay_lines, 0, self.tap_count)
        return products.swapaxes(0, 1).reshape(-1, self.column_count)

    def correlate_signal(self, signal: Array) -> Array:
        """Return X' @ `signal`, where X' is the conjugate transpose."""
        return self.correlate_blocks(signal, self.fft_length).ravel()

    def compute_gram(self, block_weights: Array) -> Array:
        """Return X'WX, where the diagonal of W has one of `block_weights` for every WEIGHT_BLOCK_SIZE samples.

        Consecutive elements of a diagonal are the same sum shifted by one sample, so they differ only by the terms
        at block boundaries, where the weight changes.
        """
        reference_count, tap_count = self.reference_count, self.tap_count
        gram = np.empty((reference_count, tap_count, reference_count, tap_count), self.delay_lines.dtype)
        increments = _sum_outer_products(self._boundary_columns, np.roll(block_weights, 1) - block_weights)
        increments = increments.reshape(2 * (reference_count, len(increments) // reference_count))
        gram[:, 1:, :, 1:] = increments[:, : tap_count - 1, :, : tap_count - 1]
        sample_weights = np.repeat(block_weights, WEIGHT_BLOCK_SIZE)
        for index, delay_line in enumerate(self.delay_lines):
            column = self.correlate_signal(sample_weights * delay_line[: self.fft_length]).reshape(
                reference_count, tap_count
            )
            gram[:, :, index, 0], gram[index, 0] = column, column.conj()
        correlation.sum_along_diagonals(gram)
        return gram.reshape(self.column_count, self.column_count)

    @functools.cached_property
    def _boundary_columns(self) -> Array:
        """The first row of X in each weight block, as a view of the polyphase components with the rows last.

        Its taps are rounded up to whole blocks, and have an axis for the block and one for the phase.
        """
        blocks = split_blocks(self.delay_lines, WEIGHT_BLOCK_SIZE)
        phases = np.ascontiguousarray(blocks.swapaxes(1, 2))
        columns = sliding_window_view(phases, self.fft_length // WEIGHT_BLOCK_SIZE, axis=2)
        return np.asarray(columns[:, :, : self._overhang_block_count].swapaxes(1, 2))

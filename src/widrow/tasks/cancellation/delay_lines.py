"""Products with the references that all channels share."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from widrow.kernels.correlation import LAG_TILE_SIZE, correlate_blocks, correlate_rows, sum_correlations
from widrow.kernels.regression import fill_toeplitz_gram
from widrow.tasks.cancellation.spectra import to_single
from widrow.tasks.cancellation.taps import DelayWindow
from widrow.validation import Array

_MIN_CORRELATION_LAG_COUNT = 32


class DelayLines:
    """The tap matrix X of circular references of shape (references, samples), at delays up to `max_delay` either way.

    Weights have the shape (taps, references), by increasing delay, and the columns of X are in that order.
    """

    def __init__(self, signals: Array, sample_count: int, max_delay: int) -> None:
        self._sample_count = sample_count  # excludes the gaps and the padding, where the references decay to zero
        self.reference_count, self.length = signals.shape
        self.max_delay = max_delay
        self._margin = max_delay + max(LAG_TILE_SIZE, _MIN_CORRELATION_LAG_COUNT)
        self._double_lines = np.pad(signals, ((0, 0), (self._margin, self._margin)), "wrap")
        self._single_lines = to_single(self._double_lines)
        self._correlations: dict[int, Array] = {}
        self._unfiltered_grams: dict[int, Array] = {}
        self._exact_grams: dict[tuple[DelayWindow, int, int], tuple[Array, Array]] = {}

    def filter_references(self, window: DelayWindow, weights: Array, *, is_single: bool) -> Array:
        """Return X @ `weights`, in single or double precision."""
        lines = self._single_lines if is_single else self._double_lines
        return sum_correlations(weights[::-1].T, lines, self._margin - (window.stop - 1), self.length)

    def correlate_blocks(self, blocks: Array, window: DelayWindow, first_row: int) -> Array:
        """Return X' @ block for consecutive `blocks` from `first_row`, with a column for each, in single precision."""
        start = self._margin + first_row - (window.stop - 1)
        products = correlate_blocks(blocks, self._single_lines, start, window.tap_count)
        return np.ascontiguousarray(products.transpose(2, 0, 1)[::-1]).reshape(-1, len(blocks))

    def get_exact_gram(self, window: DelayWindow, first_row: int, row_count: int, ridge: float) -> tuple[Array, Array]:
        """Return X'X over these rows, with `ridge` times its diagonal added, and its inverse."""
        key = window, first_row, row_count
        if key not in self._exact_grams:
            lines = self._double_lines[:, self._margin + first_row - (window.stop - 1) :]
            columns = sliding_window_view(lines, row_count, axis=1)[:, window.tap_count - 1 :: -1]
            columns = columns.swapaxes(0, 1).reshape(-1, row_count)
            gram = columns.conj() @ columns.T
            gram += np.diag(ridge * (gram.diagonal() + ridge * row_count))
            self._exact_grams[key] = gram, np.linalg.inv(gram)
        return self._exact_grams[key]

    def compute_gram(self, tap_count: int, prefilter: Array, scale: float) -> Array:
        """Return `scale` * X'X / samples, which is block Toeplitz, after the FIR filter `prefilter`."""
        lag_count = (
            _MIN_CORRELATION_LAG_COUNT << ((tap_count + len(prefilter) - 2) // _MIN_CORRELATION_LAG_COUNT).bit_length()
        )
        if lag_count not in self._correlations:
            self._correlations[lag_count] = self._compute_correlations(lag_count)
        gram = np.empty(2 * (tap_count, self.reference_count), self._double_lines.dtype)
        fill_toeplitz_gram(self._correlations[lag_count], prefilter, scale, gram)
        return gram.reshape(tap_count * self.reference_count, -1)

    def get_unfiltered_gram(self, tap_count: int) -> Array:
        if tap_count not in self._unfiltered_grams:
            self._unfiltered_grams[tap_count] = self.compute_gram(tap_count, np.ones(1, self._double_lines.dtype), 1.0)
        return self._unfiltered_grams[tap_count]

    def _compute_correlations(self, lag_count: int) -> Array:
        """Return the mean of `conj(x[r, n]) * x[s, n + lag]` at [lag, r, s], for lags of either sign."""
        conjugates = np.ascontiguousarray(self._double_lines[:, self._margin : self._margin + self.length].conj())
        products = [correlate_rows(conjugates, line, self._margin, lag_count) for line in self._double_lines]
        one_sided = np.array(products).T / self._sample_count
        return np.ascontiguousarray(np.concatenate([one_sided[:0:-1].conj().swapaxes(1, 2), one_sided]))

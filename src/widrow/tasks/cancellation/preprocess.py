"""The offline policy for gaps and scaling, applied once to each segment before any estimator.

Signals are scaled to zero mean and unit variance, and padded so that they can be treated as circular. A gap in a
reference is bridged by linear prediction, as is the padding. A gap in the primary gets no weight.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.kernels.lpc import interpolate_gaps
from widrow.kernels.moments import compute_moments, copy_to_rows, standardize
from widrow.tasks.cancellation.align import get_max_lag
from widrow.tasks.cancellation.engine import FLAT_TOLERANCE, MIN_SAMPLE_COUNT, EngineOptions
from widrow.validation import Array

LENGTH_MULTIPLE = 128  # samples; every block size of the estimators divides the padded length

_MIN_STD = np.finfo(float).tiny
_MIN_PADDING_SAMPLES = 256
_FLUSH_MAGNITUDE = 1e-15  # a decaying prediction would become a slow denormal in single precision
_ROW_STAGGER = 72  # elements
_BATCH_COUNT = 16  # for the standard error of a mean, by the method of batch means
_MAX_MEAN_STANDARD_ERRORS = 4


class SegmentLengths(NamedTuple):
    max_lag: int  # searched in each direction
    max_delay: int  # of a path
    padded: int


def get_segment_lengths(sample_count: int, options: EngineOptions) -> SegmentLengths:
    """With this much padding, a circular convolution does not wrap around."""
    max_lag = get_max_lag(sample_count, options.fs)
    max_delay = max_lag + abs(options.delay or 0) + (options.taps or 0)
    block_count = -(-(sample_count + _MIN_PADDING_SAMPLES + max_delay) // LENGTH_MULTIPLE)
    return SegmentLengths(max_lag, max_delay, LENGTH_MULTIPLE * fft.next_fast_len(block_count, real=True))


def copy_to_padded_rows(columns: Array, padded_length: int, dtype: type) -> Array:
    """Return a row for each column. The padding is not initialised."""
    # Rows that are a multiple of a large power of two apart would compete for the same cache sets.
    stagger = _ROW_STAGGER if padded_length > len(columns) else 0
    rows: Array = np.empty((columns.shape[1], padded_length + stagger), dtype)
    copy_to_rows(columns, rows)
    return rows[:, :padded_length]


class StandardizedSignal:
    """One channel of a segment. `scale` is its standard deviation, or 0 if it is constant or has too few samples."""

    def __init__(self, samples: Array, sample_count: int) -> None:
        """Standardise in place the first `sample_count` of the double-precision `samples`; the rest is padding."""
        self.samples, self.sample_count = samples, sample_count
        self.is_valid = np.zeros(len(samples), bool)
        values = samples[:sample_count]
        self.valid_count, self.mean, norm = compute_moments(values)
        std = norm / max(self.valid_count, 1) ** 0.5
        is_usable = self.valid_count >= MIN_SAMPLE_COUNT and std > max(FLAT_TOLERANCE * abs(self.mean), _MIN_STD)
        self.scale = std if is_usable else 0.0
        standardize(values, self.mean, 1 / std if is_usable else 0.0, self.is_valid)
        samples[sample_count:] = 0
        has_gaps = self.valid_count < sample_count
        self.gap_indices = np.flatnonzero(~self.is_valid[: sample_count if has_gaps else 0])

    def compute_residual(self, interference: Array) -> Array:
        """Return the signal less `interference`, with zeros in the gaps and the padding."""
        return np.asarray((self.samples - interference) * self.is_valid)

    @functools.cached_property
    def _gap_and_edge_indices(self) -> tuple[Array, Array]:
        gap_indices = np.flatnonzero(~self.is_valid)
        neighbors = np.concatenate([gap_indices - 1, gap_indices + 1]) % len(self.is_valid)
        return gap_indices, np.unique(neighbors[self.is_valid[neighbors]])

    def fill_gaps(self, residual: Array) -> Array:
        """Interpolate `residual` linearly across this signal's gaps and padding, in place, and return it."""
        gap_indices, edge_indices = self._gap_and_edge_indices
        positions = np.concatenate([edge_indices[-1:] - len(residual), edge_indices, edge_indices[:1] + len(residual)])
        residual[gap_indices] = np.interp(gap_indices, positions, residual[positions % len(residual)])
        return residual


class StandardizedReferences:
    """The references of one segment that are not constant, with a row for each. All channels share them."""

    def __init__(self, references: Array, zero_levels: Array, padded_length: int) -> None:
        """`references` have been shifted, so that each sensor's zero is at its element of `zero_levels`."""
        self.sample_count = references.shape[1]
        rows = np.pad(references, ((0, 0), (0, padded_length - self.sample_count)))
        signals = [StandardizedSignal(row, self.sample_count) for row in rows]
        self.is_active = np.array([signal.scale > 0 for signal in signals], bool)
        active_signals = [signal for signal in signals if signal.scale]
        self._zero_levels = zero_levels[self.is_active]
        self.valid_count = max((signal.valid_count for signal in active_signals), default=0)
        self.means = np.array([signal.mean for signal in active_signals])
        self.scales = np.array([signal.scale for signal in active_signals])
        self.signals: Array = np.empty((len(active_signals), padded_length), references.dtype)
        for row, signal in zip(self.signals, active_signals, strict=True):
            row[:] = interpolate_gaps(signal.samples, signal.is_valid)
            row[np.abs(row) < _FLUSH_MAGNITUDE] = 0

    def __len__(self) -> int:
        return len(self.signals)

    def modulate_means(self, response: Array, gain: Array) -> Array:
        """Return what a varying `gain` on `response` makes of the `signal_means`, which standardising removed."""
        return np.asarray((gain - gain[: self.sample_count].mean()) * (response.sum(axis=0) @ self.signal_means))

    @functools.cached_property
    def signal_means(self) -> Array:
        """The standardised means that sampling error explains, and zero for the others, which are sensor offsets."""
        batches = np.array_split(self.signals[:, : self.sample_count], _BATCH_COUNT, axis=1)
        standard_errors = np.std([batch.mean(axis=1) for batch in batches], axis=0, ddof=1) / _BATCH_COUNT**0.5
        means = (self.means - self._zero_levels) / self.scales
        return np.where(np.abs(means) < _MAX_MEAN_STANDARD_ERRORS * standard_errors, means, 0)

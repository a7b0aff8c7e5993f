"""Means and spreads of the finite samples of signals, at any scale, and copies between layouts."""

import math

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.kernels.stream import abs_squared
from widrow.validation import Array

_TILE_LENGTH = 256  # samples
_TILE_WIDTH = 8  # channels: a cache line, and few enough streams for the prefetcher
_CACHE_BLOCK_ELEMENT_COUNT = 2**15
_MIN_UNIT = 1e-300  # its reciprocal is finite


@inline
def _compute_magnitude(value: complex) -> float:
    """Return a magnitude that needs no square. It is not less than infinity for a missing sample."""
    return abs(value.real) + abs(value.imag)


@kernel
def copy_to_rows(columns: Array, rows: Array) -> None:
    """Copy `columns.T` to the leading columns of `rows`, in tiles that suit the cache."""
    sample_count, channel_count = columns.shape
    tiled_count = channel_count & -_TILE_WIDTH
    for start in range(0, sample_count, _TILE_LENGTH):
        indices = range(np.uint64(start), np.uint64(min(start + _TILE_LENGTH, sample_count)))
        for first in range(0, tiled_count, _TILE_WIDTH):
            for n in indices:
                for offset in range(_TILE_WIDTH):
                    rows[np.uint64(first + offset), n] = columns[n, np.uint64(first + offset)]
        for channel in range(tiled_count, channel_count):
            for n in indices:
                rows[channel, n] = columns[n, channel]


@kernel
def subtract_columns(first: Array, second: Array, out: Array) -> None:
    """Set `out` to `first - second`, in tiles, so that it is fast even if `second` is stored by channel."""
    sample_count, channel_count = out.shape
    tiled_count = channel_count & -_TILE_WIDTH
    for start in range(0, sample_count, _TILE_LENGTH):
        indices = range(np.uint64(start), np.uint64(min(start + _TILE_LENGTH, sample_count)))
        for tile in range(0, tiled_count, _TILE_WIDTH):
            for n in indices:
                for offset in range(_TILE_WIDTH):
                    channel = np.uint64(tile + offset)
                    out[n, channel] = first[n, channel] - second[n, channel]
        for index in range(tiled_count, channel_count):
            for n in indices:
                out[n, index] = first[n, index] - second[n, index]


@kernel
def compute_moments(values: Array) -> tuple[int, complex, float]:
    """Return the number of finite `values`, their mean, and the Euclidean norm of their deviations from it."""
    zero = total = values.dtype.type(0)
    count = magnitude_sum = 0.0
    for n in range(len(values)):
        value = values[n]
        is_finite = _compute_magnitude(value) < math.inf
        value = value if is_finite else zero
        count += 1.0 if is_finite else 0.0
        total += value
        magnitude_sum += _compute_magnitude(value)
    mean = total / max(count, 1)
    unit = max(magnitude_sum, _MIN_UNIT)  # so that no square overflows or underflows
    inverse_unit = 1 / unit
    energy = 0.0
    for n in range(len(values)):
        deviation = (values[n] - mean) * inverse_unit
        energy += abs_squared(deviation) if _compute_magnitude(deviation) < math.inf else 0.0
    return int(count), mean, unit * math.sqrt(energy)


@kernel
def accumulate_moments(block: Array, counts: Array, means: Array, norms: Array) -> None:
    """Merge each column of `block` into its running moments, by the update of Chan, Golub and LeVeque (1979)."""
    row_count = max(_CACHE_BLOCK_ELEMENT_COUNT // max(len(counts), 1), _TILE_LENGTH)
    channels = np.empty((len(counts), row_count + 8), means.dtype)  # the padding avoids cache conflicts
    for start in range(0, len(block), row_count):
        rows = block[start : start + row_count]
        copy_to_rows(rows, channels)
        for index in range(len(counts)):
            count, mean, norm = compute_moments(channels[index, : len(rows)])
            fraction = count / max(counts[index] + count, 1)
            mean_change = mean - means[index]
            norm = math.hypot(norm, abs(mean_change) * math.sqrt(counts[index] * fraction))
            norms[index] = math.hypot(norms[index], norm)
            counts[index] += count
            means[index] += fraction * mean_change


@kernel
def standardize(values: Array, mean: complex, factor: float, is_finite: Array) -> None:
    """Set `values` to `(values - mean) * factor`, and to zero where they are not finite."""
    for n in range(len(values)):
        is_finite[n] = _compute_magnitude(values[n]) < math.inf
        values[n] = (values[n] - mean) * factor if is_finite[n] else 0

"""Direct cross-correlation, for lengths short enough that it is faster than an FFT."""

from typing import Any

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.kernels.simd.pointers import Pointer, get_pointer
from widrow.kernels.simd.vectors import add, fma, load, store, zeros
from widrow.validation import Array

LAG_TILE_SIZE = 8  # lags computed together
_WIDE_TILE_SIZE = 32  # the same while that many remain, which needs fewer loads of the factors


@inline
def _correlate_tile(factors: Pointer, length: int, samples: Pointer, total: Any) -> Any:
    """Add to `total` the correlation of `factors` with `samples` at LAG_TILE_SIZE lags."""
    # Four independent sums hide the latency of a fused multiply-add.
    second = third = fourth = zeros(samples, LAG_TILE_SIZE)
    for j in range(0, length & -4, 4):
        total = fma(factors[j], load(samples + j, LAG_TILE_SIZE), total)
        second = fma(factors[j + 1], load(samples + (j + 1), LAG_TILE_SIZE), second)
        third = fma(factors[j + 2], load(samples + (j + 2), LAG_TILE_SIZE), third)
        fourth = fma(factors[j + 3], load(samples + (j + 3), LAG_TILE_SIZE), fourth)
    for j in range(length & -4, length):
        total = fma(factors[j], load(samples + j, LAG_TILE_SIZE), total)
    return add(add(total, second), add(third, fourth))


@kernel
def fill_correlations(factors: Array, samples: Array, start: int, step: int, out: Array) -> None:
    """Compute `correlate_rows` into `out`, adding up each `len(factors) // len(out)` consecutive rows."""
    length, group_size = factors.shape[1], len(factors) // len(out)
    wide_count = out.shape[1] & -_WIDE_TILE_SIZE
    for group in range(len(out)):
        first_factors = get_pointer(factors) + group * group_size * length
        first_window = get_pointer(samples) + (start + group * group_size * step)
        results = get_pointer(out) + group * out.shape[1]
        for i in range(0, wide_count, _WIDE_TILE_SIZE):
            wide_total = zeros(results, _WIDE_TILE_SIZE)
            for row in range(group_size):
                row_factors, window = first_factors + row * length, first_window + (row * step + i)
                for j in range(length):
                    wide_total = fma(row_factors[j], load(window + j, _WIDE_TILE_SIZE), wide_total)
            store(results + i, wide_total)
        for i in range(wide_count, out.shape[1], LAG_TILE_SIZE):
            total = zeros(results, LAG_TILE_SIZE)
            for row in range(group_size):
                total = _correlate_tile(first_factors + row * length, length, first_window + (row * step + i), total)
            store(results + i, total)


def correlate_rows(
    factors: Array, samples: Array, start: int, count: int, step: int = 0, *, is_summed: bool = False
) -> Array:
    """Return out[row, i] = sum over j of factors[row, j] * samples[start + row * step + i + j], for i < `count`.

    With `is_summed`, the result has one row, which is their sum. `samples` must be 1-D and contiguous, and extend to
    a multiple of LAG_TILE_SIZE lags.
    """
    factors = np.ascontiguousarray(factors, samples.dtype)
    out = np.empty((1 if is_summed else len(factors), -(-count // LAG_TILE_SIZE) * LAG_TILE_SIZE), samples.dtype)
    assert start >= 0 and start + (len(factors) - 1) * step + out.shape[1] + factors.shape[1] - 1 <= len(samples)
    fill_correlations(factors, samples, start, step, out)
    return out[:, :count]


def sum_correlations(factors: Array, signals: Array, start: int, count: int) -> Array:
    """Return the sum over rows of the correlation of `factors[row]` with `signals[row, start:]`, at `count` lags."""
    return np.asarray(correlate_rows(factors, signals.ravel(), start, count, signals.shape[1], is_summed=True)[0])


def correlate_blocks(blocks: Array, signals: Array, start: int, count: int) -> Array:
    """Return out[r, b, i] = sum over j of blocks[b, j] * conj(signals[r, start + b * block_size + i + j]).

    `signals` must extend as for `correlate_rows`.
    """
    factors = np.ascontiguousarray(blocks.conj(), signals.dtype)
    out = np.empty((len(signals), len(blocks), -(-count // LAG_TILE_SIZE) * LAG_TILE_SIZE), signals.dtype)
    assert start >= 0 and start + blocks.size + out.shape[2] - 1 <= signals.shape[1]
    for signal, products in zip(signals, out, strict=True):
        fill_correlations(factors, signal, start, blocks.shape[1], products)
    return out[..., :count].conj()


@kernel
def sum_along_diagonals(blocks: Array) -> None:
    """Accumulate `blocks[r, k, c, j] += blocks[r, k - 1, c, j - 1]` in place.

    `blocks` has the shape (rows, taps, columns, taps).
    """
    row_count, tap_count, column_count, _ = blocks.shape
    for r in range(row_count):
        for k in range(1, tap_count):
            for c in range(column_count):
                for j in range(1, tap_count):
                    blocks[r, k, c, j] += blocks[r, k - 1, c, j - 1]

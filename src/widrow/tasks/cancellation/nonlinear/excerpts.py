"""Bounded, standardised excerpts of signals in which NaN marks a gap."""

import numpy as np
from scipy import fft

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.spectra import abs_squared, filter_circularly, split_blocks
from widrow.validation import Array

_BLOCK_SAMPLES = 256


def standardize_rows(rows: Array) -> tuple[Array, Array, Array]:
    """Return `rows` with zero mean and unit power, and their means and scales. A constant row has the scale 1."""
    is_finite = np.isfinite(rows)
    counts = np.maximum(is_finite.sum(axis=-1, keepdims=True), 1)
    means = rows.sum(axis=-1, where=is_finite, keepdims=True) / counts
    centered = np.where(is_finite, rows, means) - means
    peaks = np.abs(centered).max(axis=-1, keepdims=True)  # so that no square overflows or underflows
    centered /= np.where(peaks > 0, peaks, 1)
    ratios = np.where(peaks > 0, np.sqrt(abs_squared(centered).sum(axis=-1, keepdims=True) / counts), 1)
    return np.where(is_finite, centered / ratios, np.nan), means[..., 0], np.where(peaks > 0, peaks * ratios, 1)[..., 0]


def select_excerpt(reference: Array, length: int) -> slice:
    """Return the `length` samples in which `reference` is largest, since distortion grows with amplitude."""
    if len(reference) < length + _BLOCK_SAMPLES:
        return slice(0, min(length, len(reference)))
    magnitudes = np.abs(split_blocks(reference, _BLOCK_SAMPLES))
    levels = np.nan_to_num(magnitudes.sum(axis=1), posinf=0)  # a block with a gap does not count
    start = _BLOCK_SAMPLES * int(np.convolve(levels, np.ones(length // _BLOCK_SAMPLES), "valid").argmax())
    return slice(start, start + length)


def read_excerpt(samples: Array, start: int, stop: int, fill_value: float = np.nan) -> Array:
    """Return a copy of `samples[start:stop]`, with `fill_value` beyond the ends of `samples`."""
    excerpt = np.full(stop - start, fill_value, samples.dtype)
    inside = samples[max(start, 0) : max(stop, 0)]
    excerpt[max(-start, 0) :][: len(inside)] = inside
    return excerpt


def filter_references(references: Array, path: Path) -> Array:
    """Return the output of the mean of `path` over time, with the references' means and gaps taken as zero."""
    if not path.taps:
        return np.zeros(references.shape[1], references.dtype)
    rows, _, scales = standardize_rows(references)
    fft_length = fft.next_fast_len(rows.shape[1] + 1, real=True)
    response = path.weights.mean(axis=0) * scales
    return filter_circularly(np.nan_to_num(rows), response, path.delay, fft_length)[: rows.shape[1]]

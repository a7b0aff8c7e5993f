"""Spectra of real or complex signals, and their smoothing."""

import functools

import numpy as np
from scipy import fft

from widrow.kernels.correlation import LAG_TILE_SIZE, sum_correlations
from widrow.validation import Array

_MAX_DIRECT_TAP_COUNT = 128  # a longer filter is faster by FFT
_RELATIVE_BANDWIDTH = 0.15  # width of a band over its lower edge: a fifth of an octave
_MIN_BAND_BINS = 6
_MIN_LAST_BAND_BINS = 4
_MIN_BAND_COUNT = 48  # limits the width of a band to 1/48 of the spectrum


def to_single(values: Array) -> Array:
    """Return `values` in single precision, in which transforms take half the time."""
    return values.astype(np.complex64 if values.dtype.kind == "c" else np.float32, copy=False)


def compute_spectrum(samples: Array, fft_length: int | None = None) -> Array:
    """Return the DFT along the last axis: two-sided for complex `samples`, one-sided for real."""
    return fft.fft(samples, fft_length) if samples.dtype.kind == "c" else fft.rfft(samples, fft_length)


def invert_spectrum(spectrum: Array, fft_length: int) -> Array:
    """Return the inverse of `compute_spectrum`."""
    return fft.ifft(spectrum) if spectrum.shape[-1] == fft_length else fft.irfft(spectrum, fft_length)


def abs_squared(values: Array) -> Array:
    return np.square(np.abs(values)) if values.dtype.kind == "c" else values * values


def split_blocks(values: Array, block_size: int) -> Array:
    """Return a view with an axis for the complete blocks, and one for their samples."""
    block_count = values.shape[-1] // block_size
    return values[..., : block_count * block_size].reshape(*values.shape[:-1], block_count, block_size)


def sum_blocks(values: Array, block_size: int) -> Array:
    return values.reshape(-1, block_size) @ np.ones(block_size, values.dtype)


@functools.lru_cache(8)
def _compute_bands(bin_count: int) -> tuple[Array, Array, Array, Array]:
    """Return each band's first bin and width; and for interpolation, the bins between centres and their fractions."""
    edges = [0]
    while True:
        edge = edges[-1] + max(_MIN_BAND_BINS, min(int(_RELATIVE_BANDWIDTH * edges[-1]), bin_count // _MIN_BAND_COUNT))
        if edge >= bin_count - _MIN_LAST_BAND_BINS:
            break
        edges.append(edge)
    widths = np.diff(edges, append=bin_count)
    positions = np.interp(np.arange(bin_count), edges + (widths - 1) / 2, np.arange(len(edges)))
    bin_counts = np.bincount(positions.astype(int), minlength=len(edges))
    return np.array(edges), widths, bin_counts, (positions % 1).astype(np.float32)


def smooth_periodogram(periodogram: Array, fft_length: int) -> Array:
    """Estimate the power spectral density (PSD) by averaging in bands and interpolating the logarithm.

    The bands are narrowest at low frequencies, where the spectra of biological signals are steepest.
    """
    if len(periodogram) == fft_length:  # complex signal: smooth the positive and negative frequencies separately
        positive, negative = periodogram[: fft_length // 2], periodogram[: fft_length // 2 - 1 : -1]
        return np.concatenate(
            [smooth_periodogram(positive, fft_length), smooth_periodogram(negative, fft_length)[::-1]]
        )
    edges, widths, bin_counts, fractions = _compute_bands(len(periodogram))
    log_powers = np.log(np.add.reduceat(periodogram, edges) / widths + 1e-30).astype(np.float32)
    slopes = np.diff(log_powers, append=log_powers[-1])
    return np.asarray(np.exp(np.repeat(log_powers, bin_counts) + fractions * np.repeat(slopes, bin_counts)))


def filter_circularly(signals: Array, response: Array, delay: int, fft_length: int) -> Array:
    """Return the sum of the rows of `signals`, each filtered by its column of `response`, which starts at `delay`."""
    dtype = np.result_type(signals, response)
    if len(response) <= _MAX_DIRECT_TAP_COUNT and signals.shape[1] == fft_length:
        first = (1 - delay - len(response)) % fft_length
        overhang = signals.take(first + np.arange(len(response) + LAG_TILE_SIZE), axis=1, mode="wrap")
        lines = np.concatenate([signals[:, first:], signals[:, :first], overhang], axis=1, dtype=dtype)
        return sum_correlations(response[::-1].T, lines, 0, fft_length)
    impulses = np.zeros((len(signals), fft_length), dtype)
    np.add.at(impulses.T, (delay + np.arange(len(response))) % fft_length, response)
    spectrum = (compute_spectrum(signals.astype(dtype, copy=False), fft_length) * compute_spectrum(impulses)).sum(
        axis=0
    )
    return invert_spectrum(spectrum, fft_length)


def convolve(samples: Array, response: Array) -> Array:
    """Return the full linear convolution."""
    length = len(samples) + len(response) - 1
    fft_length = fft.next_fast_len(length + 1, real=True)
    return filter_circularly(samples[np.newaxis], response[:, np.newaxis], 0, fft_length)[:length]

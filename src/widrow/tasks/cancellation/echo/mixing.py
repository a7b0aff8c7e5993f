"""Offline combination of echo estimates in the STFT domain, with local least-squares mixing weights.

This is a noncausal variant of the combination in `blocks`.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from widrow.validation import Array

_BINS_PER_BAND = 8  # bins that have one mixing weight
_NOISE_FLOOR_FRACTION = 0.01  # of the mean noise power; keeps empty bands from dominating the broadband average
_TIME_HALF_WIDTH_FACTOR = 1.2  # half-width of each moving average, as a multiple of `smoothing_seconds`
_BAND_SMOOTHING_KERNEL = (0.3, 0.4, 0.3)  # weights of adjacent bands
_PRIOR_PRECISION = 2  # of `prior_weight`, in units of the normalised power


def _make_sine_window(block_length: int) -> Array:
    return np.sin(np.pi * (np.arange(2 * block_length, dtype=np.float32) + 0.5) / (2 * block_length))


def compute_stft(samples: Array, block_length: int) -> Array:
    """Return the STFT with a hop of `block_length`, which must divide the length of `samples`."""
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(samples, block_length), 2 * block_length)[::block_length]
    return np.asarray(fft.rfft(frames * _make_sine_window(block_length), overwrite_x=True))


def invert_stft(spectra: Array) -> Array:
    """Invert `compute_stft` by weighted overlap-add."""
    block_length = spectra.shape[1] - 1
    frames = fft.irfft(spectra) * _make_sine_window(block_length)
    return np.asarray(frames[:-1, block_length:] + frames[1:, :block_length]).ravel()


def _compute_band_products(a: Array, b: Array) -> Array:
    """Return the real part of a * conj(b), summed over each band."""
    parts = (spectra[:, :-1].view(np.float32).reshape(len(a), -1, 2 * _BINS_PER_BAND) for spectra in (a, b))
    return np.asarray(np.einsum("tbk,tbk->tb", *parts))


class ErrorMixer(NamedTuple):
    """Combines two error STFTs as first + w * (second - first), where w minimises the local power."""

    prior_weight: float  # the value of w where the data is uninformative
    smoothing_seconds: float  # of the statistics; much shorter, and the mix would start to fit the near end
    broadband_weight: float  # weight of the average over bands in each band's statistics
    min_weight: float = 0  # lower limit of w

    def __call__(self, first: Array, second: Array, frame_rate: float) -> Array:
        difference = first - second
        frame_count = self.smoothing_seconds * frame_rate
        correlation = _compute_band_products(first, difference)
        power = _compute_band_products(difference, difference)
        noise = np.maximum(2 * _compute_band_products(first, first) - 2 * correlation + power, 0) / (4 * _BINS_PER_BAND)
        noise += noise.mean(axis=0) + (_NOISE_FLOOR_FRACTION * noise.mean() + 1e-20)

        def smooth_statistic(values: Array) -> Array:
            values = values / noise
            for _ in range(2):  # two moving averages make a triangular window in time
                values = ndimage.uniform_filter1d(values, int(_TIME_HALF_WIDTH_FACTOR * frame_count) * 2 + 1, axis=0)
            values = ndimage.correlate1d(values, np.array(_BAND_SMOOTHING_KERNEL) * frame_count)
            return np.asarray(values + self.broadband_weight * values.mean(axis=1, keepdims=True))

        numerator = smooth_statistic(correlation) + _PRIOR_PRECISION * self.prior_weight
        weights = np.clip(numerator / (smooth_statistic(power) + _PRIOR_PRECISION), self.min_weight, 1)
        difference[:, :-1] *= np.repeat(weights, _BINS_PER_BAND, axis=1)
        difference[:, -1] *= weights[:, -1]
        return np.asarray(np.subtract(first, difference, out=difference))

"""The model of the signal of interest: autoregressive, correlated across channels, and of varying power."""

import numpy as np
from scipy import linalg, ndimage, signal

from widrow.validation import Array

ORDER = 20  # of the prediction error filters
_MIN_POWER = 1e-10  # for signals of unit variance; float32 resolves no less
_SPECTRAL_FLOOR = 1e-5  # of the mean power; bounds the gain in an empty stopband
_SPATIAL_FLOOR = 1e-3  # of the mean eigenvalue; bounds the gain for channels that are linearly dependent
_BURST_POWER_RATIO = 3  # to the median power; a burst is attenuated to this before a model is fitted
_BURST_SAMPLES = 64
_DEGREES_OF_FREEDOM = 6  # of Student's t distribution
_MIN_LEVEL = 0.3  # of the typical power
_LEVEL_BLOCK_COUNT = 21
_MIN_LEVEL_SAMPLES = 128
_MODEL_ERROR_POWER = 2e4  # of a whitened template; above this, errors of the model exceed the signal of interest
_MAX_MODEL_ERROR_FRACTION = 1e-3  # of that power, so that an event without a trigger is still an outlier


def _attenuate_bursts(signals: Array) -> Array:
    """Return `signals` with a smooth gain that limits their power."""
    power = ndimage.uniform_filter1d(np.einsum("cn,cn->n", signals, signals), _BURST_SAMPLES)
    samples = power[:: _BURST_SAMPLES // 2]
    limit = _BURST_POWER_RATIO * np.median(samples[samples >= _MIN_POWER * samples.max()]) + _MIN_POWER
    return np.asarray(signals * ndimage.uniform_filter1d(np.sqrt(limit / np.maximum(power, limit)), _BURST_SAMPLES))


def find_whitened_samples(is_finite: Array) -> Array:
    """Return where the whitening filter reads no gap."""
    return np.asarray(ndimage.minimum_filter1d(is_finite, ORDER + 1, mode="constant", origin=ORDER // 2))


class Whitener:
    """A prediction error filter for each channel of `residual`, whose output has unit variance."""

    def __init__(self, residual: Array, is_finite: Array, decay_samples: float) -> None:
        """The inverse filters decay within `decay_samples`, so that an error in one event stays near it."""
        damping = np.exp(-np.arange(ORDER + 1) / decay_samples)
        self._filters = np.empty((len(residual), ORDER + 1))
        for taps, row, mask in zip(self._filters, _attenuate_bursts(residual), is_finite, strict=True):
            correlation = np.array([row[lag:] @ row[: len(row) - lag] for lag in range(ORDER + 1)])
            correlation /= max(np.count_nonzero(mask), 1)
            correlation[0] += _SPECTRAL_FLOOR * correlation[0] + _MIN_POWER
            taps[:] = damping * np.append(1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:]))
            taps /= np.sqrt(taps @ linalg.toeplitz(correlation) @ taps)

    def whiten(self, signals: Array) -> Array:
        rows = [np.convolve(row, taps)[: len(row)] for row, taps in zip(signals, self._filters, strict=True)]
        return np.array(rows, np.float32)

    def unwhiten(self, signals: Array) -> Array:
        return np.array([signal.lfilter([1], taps, row) for row, taps in zip(signals, self._filters, strict=True)])


def fit_spatial_whitener(residual: Array, is_valid: Array, template: Array) -> Array:
    """Return the matrix that makes the channels of `residual` uncorrelated, with unit variance.

    Its rows are the principal axes of `template`, so that the first few hold nearly all of the interference.
    """
    limited = _attenuate_bursts(residual).astype(float)
    powers, axes = np.linalg.eigh(limited @ limited.T / max(is_valid.sum() / len(is_valid), 1))
    matrix = (axes / np.sqrt(powers + _SPATIAL_FLOOR * powers.mean() + _MIN_POWER)).T
    whitened = matrix @ template
    return np.asarray(np.linalg.eigh(whitened @ whitened.T)[1].T[::-1] @ matrix, np.float32)


def compute_power(whitened: Array, is_valid: Array, block_samples: int) -> Array:
    """Return the mean power over `block_samples`, in which a gap counts as typical."""
    return np.abs(ndimage.uniform_filter1d(np.where(is_valid, whitened * whitened, 1), block_samples))


def compute_level(power: Array, block_samples: int) -> Array:
    """Return the running median of `power`, which follows a burst of muscle noise but not a beat."""
    block_count = max(_LEVEL_BLOCK_COUNT, _MIN_LEVEL_SAMPLES // block_samples)
    levels = np.array([ndimage.median_filter(row, block_count) for row in power[:, ::block_samples]])
    return np.repeat(np.maximum(levels, _MIN_LEVEL), block_samples, axis=1)[:, : power.shape[1]]


def compute_weights(residual: Array, is_valid: Array, template: Array, outlier_samples: int) -> Array:
    """Return the precision of each sample of a whitened `residual`.

    The innovations follow Student's t distribution about a local level (Lange, Little and Taylor, 1989). So a
    transient of `outlier_samples`, such as a fetal beat inside a maternal one, has little influence on the fit.
    For a very strong `template` the weights tend to 1, since an error that counts as an outlier is never corrected.
    """
    peak_power = np.square(template).max(axis=1, keepdims=True)
    model_error = np.minimum(np.square(peak_power / _MODEL_ERROR_POWER), _MAX_MODEL_ERROR_FRACTION * peak_power)
    power = (compute_power(residual, is_valid, outlier_samples) + model_error) / (1 + model_error)
    scale = _DEGREES_OF_FREEDOM * compute_level(power, outlier_samples) + power
    return np.asarray(is_valid * ((_DEGREES_OF_FREEDOM + 1) / scale))

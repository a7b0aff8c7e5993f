"""The statistics on which a live estimator is started and selected. Signals have the shape (samples, columns)."""

import numpy as np

from widrow.validation import Array

_MIN_COMPACT_ENERGY_FRACTION = 0.9  # within the window; a room's direct sound rarely has this much
_PRE_WINDOW_ENERGY_FRACTION = 0.02  # of the response, that may precede its onset
_PRE_ONSET_TAPS = 2
_LAG_BAND_SAMPLES = 128  # over which squared correlations are summed, since a long path has no single peak
_MIN_CAUSAL_ENERGY_RATIO = 1.8  # of the strongest causal band to the strongest noncausal one; ECGs stay under 1.5
_PHAT_FLOOR_FRACTION = 0.02  # of the mean magnitude of the cross-spectrum
_VARIANCE_BLOCK_SAMPLES = 128  # over which the clean signal's variance is taken to be constant
_TINY = np.finfo(float).tiny


def find_compact_onset(tap_energies: Array, window_taps: int) -> int | None:
    """Return the first index of a window of `window_taps` that holds nearly all the energy, or None."""
    total = tap_energies.sum()
    onset = int(np.argmax(tap_energies > _PRE_WINDOW_ENERGY_FRACTION * total))
    start = max(onset - _PRE_ONSET_TAPS, 0)
    return start if tap_energies[start : start + window_taps].sum() > _MIN_COMPACT_ENERGY_FRACTION * total else None


def has_unmodelled_correlation(residual: Array, reference: Array, modelled_lags: slice) -> bool:
    """Return whether a reference predicts the 1-D `residual` at lags other than `modelled_lags`.

    The statistic is the circular GCC-PHAT (Knapp and Carter, 1976), so both signals may be rotated alike. Its noncausal
    half calibrates the threshold: noise, tones and heartbeats correlate equally in both directions. Only the signs of
    the differences are used (Van Vleck and Middleton, 1966), so two bursts that coincide by chance prove nothing.
    """
    signs = np.sign(_compute_differences(np.column_stack([residual, reference])))
    spectra = np.fft.rfft(signs, axis=0)
    cross_spectrum = spectra[:, :1] * spectra[:, 1:].conj()
    magnitudes = np.abs(cross_spectrum)
    floors = _PHAT_FLOOR_FRACTION * magnitudes.mean(axis=0) + _TINY
    energies = np.fft.irfft(cross_spectrum / (magnitudes + floors), axis=0) ** 2
    energies[modelled_lags] = 0
    causal, noncausal = energies.reshape(2, -1, _LAG_BAND_SAMPLES, reference.shape[1]).sum(axis=2).max(axis=1)
    return bool(np.any(causal > _MIN_CAUSAL_ENERGY_RATIO * noncausal))


def compute_log_likelihood_ratios(residual: Array, other_residual: Array) -> Array:
    """Return each channel's log likelihood of `residual` minus that of `other_residual`.

    The model is a random walk with Gaussian steps, whose variance is fitted to each block.
    """
    steps = np.stack([_compute_differences(residual), _compute_differences(other_residual)])
    energies = (steps**2).reshape(2, -1, _VARIANCE_BLOCK_SAMPLES, residual.shape[1]).sum(axis=2)
    log_energies = np.log(energies + _TINY).sum(axis=1)
    return np.asarray(_VARIANCE_BLOCK_SAMPLES / 2 * (log_energies[1] - log_energies[0]))


def _compute_differences(samples: Array) -> Array:
    """Return the first differences, which have no offset, with zeros at gaps."""
    differences = np.diff(np.where(np.isfinite(samples), samples, np.nan), axis=0, prepend=np.nan)
    return np.asarray(np.nan_to_num(differences))

"""The noise model for generalised least squares: the spectrum and the time-varying variance of the clean signal.

Both are estimated from the residual, as in feasible generalised least squares.
"""

import numpy as np

from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import (
    abs_squared,
    compute_spectrum,
    invert_spectrum,
    smooth_periodogram,
    sum_blocks,
    to_single,
)
from widrow.tasks.cancellation.taps import WEIGHT_BLOCK_SIZE, sum_block_products
from widrow.validation import Array

_MIN_VALID_FRACTION = 0.6  # of a block's samples, for the block to have a nonzero weight
_REWEIGHTING_ITERATIONS = 2

_MISMATCH_FLOOR_FRACTION = 0.05  # spectral floor, relative to the smaller of the residual and interference powers
_PSD_FLOOR_FRACTION = 1e-6  # spectral floor, relative to the mean of the spectrum
_VARIANCE_FLOOR_FRACTION = 1e-3  # floor of the local variance, relative to its mean
_MIN_VARIANCE = 1e-14  # for signals scaled to unit variance
_MIN_WEIGHTED_POWER = 1e-6  # lower bound of the divisor that normalises the weights

# With path mismatch, the spectral floor is the mean of the spectrum, and the variance has this floor. On ECG in
# diaphragm EMG, either alone removes 6 dB, and both together 12 dB.
_TOLERANT_VARIANCE_FLOOR = 10.0
_PEAK_QUANTILE = 0.97  # of the interference's local power
_MIN_MISMATCH_RATIO = 4.0  # of the residual's variance at those peaks; under 2 where a path fits


class NoiseModel:
    """The residual of the primary, with the whitening filter and weights that make it stationary white noise.

    Signals are circular. Gaps and padding are interpolated linearly and have zero weight.
    """

    def __init__(self, primary: StandardizedSignal) -> None:
        self._primary = primary
        self.residual = primary.samples.copy()
        self.fft_length = len(primary.samples)
        self.valid_count = primary.valid_count
        # Set if the residual is largely path mismatch. Full whitening and weighting would then treat the strongest
        # interference as noise, and fit the path to the weakest.
        self.is_tolerant = False
        valid_counts = sum_blocks(primary.is_valid.astype(np.float32), WEIGHT_BLOCK_SIZE)
        self._is_valid_block = valid_counts >= min(
            _MIN_VALID_FRACTION * WEIGHT_BLOCK_SIZE, np.median(valid_counts[valid_counts > 0])
        )

    def fit(self, interference_power: float) -> None:
        """Fit the model to the current residual. `interference_power` is the power explained by the references."""
        spectrum = self._compute_spectrum(self.residual)
        psd = smooth_periodogram(abs_squared(spectrum), self.fft_length)
        # In bands far weaker than the interference the residual is mostly path mismatch, so whitening is limited there.
        mean_psd = float(np.mean(psd))
        mismatch_floor = _MISMATCH_FLOOR_FRACTION * min(mean_psd, interference_power * self.fft_length)
        psd_floor = (
            (mean_psd if self.is_tolerant else mismatch_floor)
            + _PSD_FLOOR_FRACTION * mean_psd
            + _MIN_VARIANCE * self.fft_length
        )
        psd += psd_floor
        self.prediction_gain_db = 10 * float(np.log10(psd.mean()) - np.log10(psd).mean())
        # Low-variance samples have the largest weights, so the PSD is re-estimated from the weighted residual.
        for _ in range(_REWEIGHTING_ITERATIONS):
            self.whitening_response = 1 / np.sqrt(psd)
            self.whitening_response[0] = 0  # DC offsets are excluded from the fit
            self.whitened_residual = invert_spectrum(spectrum * self.whitening_response, self.fft_length)
            self._update_weights(self.whitened_residual)
            weighted_spectrum = compute_spectrum(
                self.whitened_residual * np.sqrt(self.block_weights).repeat(WEIGHT_BLOCK_SIZE)
            )
            weighted_psd = smooth_periodogram(abs_squared(weighted_spectrum), self.fft_length)
            # The PSD after whitening and weighting; approximately 1.
            self.whitened_psd = weighted_psd / (WEIGHT_BLOCK_SIZE * int(self._is_valid_block.sum()))
            psd = np.maximum(psd * self.whitened_psd, psd_floor)

    def detect_mismatch(self, interference: Array) -> bool:
        """Return whether the residual is far stronger at the peaks of `interference` than elsewhere."""
        powers, variances = (
            _compute_local_variance(_compute_block_energies(whitened))[self._is_valid_block]
            for whitened in (self.whiten_signal(interference.copy()), self.whitened_residual)
        )
        median, peak = np.quantile(powers, [0.5, _PEAK_QUANTILE])
        return bool(np.median(variances[powers >= peak]) > _MIN_MISMATCH_RATIO * np.median(variances[powers <= median]))

    def compute_variance_inflation(self, regressor_psd: Array) -> float:
        """Return the number of samples per effectively independent sample, for a whitened regressor with this PSD.

        It exceeds 1 where the spectral floor has limited the whitening.
        """
        return max(float(regressor_psd @ self.whitened_psd / (regressor_psd.sum() + 1e-30)), 1)

    def whiten_signal(self, samples: Array) -> Array:
        return invert_spectrum(self._compute_spectrum(samples) * self.whitening_response, self.fft_length)

    def compute_energy(self, whitened: Array) -> float:
        """Return the weighted energy of a whitened signal."""
        return float((self.block_weights * _compute_block_energies(whitened)).sum(dtype=float))

    def subtract_signal(self, signal: Array, max_energy_increase: float) -> bool:
        """Subtract `signal` from the residual and return True.

        If the weighted energy would increase by more than `max_energy_increase`, change nothing and return False.
        """
        residual = self.residual - signal
        whitened = self.whiten_signal(residual)
        if self.compute_energy(whitened) - self.compute_energy(self.whitened_residual) > max_energy_increase:
            return False
        self.residual, self.whitened_residual = residual, whitened
        return True

    def _compute_spectrum(self, samples: Array) -> Array:
        return compute_spectrum(to_single(self._primary.fill_gaps(samples)))

    def _update_weights(self, whitened: Array) -> None:
        """Set the weights to the regularised inverse of the local variance of `whitened`."""
        block_power = _compute_block_energies(whitened) / WEIGHT_BLOCK_SIZE
        local_variance = _compute_local_variance(block_power)
        valid_variance = local_variance[self._is_valid_block]
        weights = self._is_valid_block / (
            local_variance
            + np.median(valid_variance)
            + (_TOLERANT_VARIANCE_FLOOR if self.is_tolerant else _VARIANCE_FLOOR_FRACTION) * np.mean(valid_variance)
            + _MIN_VARIANCE
        )
        self.block_weights = weights / max(np.mean((weights * block_power)[self._is_valid_block]), _MIN_WEIGHTED_POWER)


def _compute_block_energies(samples: Array) -> Array:
    return sum_block_products(samples, samples).real


def _compute_local_variance(block_power: Array) -> Array:
    return np.asarray(block_power / 2 + (np.roll(block_power, 1) + np.roll(block_power, -1)) / 4)

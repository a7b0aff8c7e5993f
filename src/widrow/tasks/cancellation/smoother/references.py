"""The references of one segment as tap matrices, before and after one channel's whitening filter."""

import functools
from collections.abc import Callable

from widrow.tasks.cancellation.estimator import Segment
from widrow.tasks.cancellation.smoother.noise_model import NoiseModel
from widrow.tasks.cancellation.spectra import invert_spectrum
from widrow.tasks.cancellation.taps import WEIGHT_BLOCK_SIZE, DelayWindow, GaussianTapMatrix, TapMatrix
from widrow.validation import Array

_TAP_MATRIX_CACHE_SIZE = 3  # delay windows


def cache_tap_matrices(signals: Array, spectra: Array) -> Callable[[DelayWindow], TapMatrix | GaussianTapMatrix]:
    """Return a function that gives the tap matrix of `signals`, which have these `spectra`, for a window."""

    @functools.lru_cache(_TAP_MATRIX_CACHE_SIZE)
    def get_tap_matrix(window: DelayWindow) -> TapMatrix | GaussianTapMatrix:
        return GaussianTapMatrix(spectra, signals.shape[1], window) if window.spacing else TapMatrix(signals, window)

    return get_tap_matrix


class WhitenedReferences:
    """Valid until `noise_model` is fitted again."""

    def __init__(self, segment: Segment, noise_model: NoiseModel) -> None:
        response = noise_model.whitening_response
        spectra = segment.reference_spectra * response
        self.get_tap_matrix = cache_tap_matrices(invert_spectrum(spectra, noise_model.fft_length), spectra)
        self.variance_inflation = noise_model.compute_variance_inflation(segment.reference_psd * response**2)
        self.block_weights = noise_model.block_weights.astype(float) / self.variance_inflation
        self.sample_weights = self.block_weights.repeat(WEIGHT_BLOCK_SIZE)
        self._grams: dict[DelayWindow, Array] = {}

    def get_gram(self, window: DelayWindow) -> Array:
        """Return X'WX for a fixed term over `window`."""
        if window not in self._grams:
            self._grams[window] = self.get_tap_matrix(window).compute_gram(self.block_weights)
        return self._grams[window]

"""Cross-correlations of long signals at a small number of lags, by the overlap-save method."""

import numpy as np
from scipy import fft

from widrow.tasks.signals import FftFunctions
from widrow.validation import Array

_FFT_SAMPLES_PER_TAP = 8
_MIN_FFT_SIZE = 1024
# With many inputs, the products of spectra are matrix products, and the inverse FFT of every pair must be short.
_MIN_MATRIX_INPUT_COUNT = 6
_MIN_MATRIX_FFT_SIZE = 64


def compute_correlations(signals: Array, inputs: Array, taps: int) -> Array:
    """Return the array whose [i, j, k] is the sum over n of conj(signals[i, n]) * inputs[j, n + taps - 1 - k]."""
    has_many_inputs = len(inputs) >= _MIN_MATRIX_INPUT_COUNT
    min_size = _MIN_MATRIX_FFT_SIZE if has_many_inputs else _MIN_FFT_SIZE
    fft_size = fft.next_fast_len(min(max(_FFT_SAMPLES_PER_TAP * taps, min_size), signals.shape[1] + taps), real=True)
    hop_length = fft_size - taps + 1
    padding = ((0, 0), (0, -signals.shape[1] % hop_length))
    forward_fft, inverse_fft, _ = FftFunctions.from_signal(inputs)
    signal_spectra = forward_fft(np.pad(signals, padding).reshape(len(signals), -1, hop_length), fft_size)
    input_spectra = forward_fft(
        np.lib.stride_tricks.sliding_window_view(np.pad(inputs, padding), fft_size, axis=1)[:, ::hop_length]
    )
    np.conjugate(signal_spectra, out=signal_spectra)
    if has_many_inputs:
        left, right = signal_spectra.transpose(2, 0, 1).copy(), input_spectra.transpose(2, 0, 1).copy()
        cross_spectra = (left @ right.mT).transpose(1, 2, 0)
    else:
        cross_spectra = np.einsum("ibf,jbf->ijf", signal_spectra, input_spectra)
    return inverse_fft(cross_spectra, fft_size)[..., taps - 1 :: -1]

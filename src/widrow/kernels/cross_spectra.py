"""The generalised cross-correlation of one signal with several references, in the spectral layout of `fft`."""

import numpy as np

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import kernel
from widrow.kernels.simd.array_ops import copy_reals, fill_zeros
from widrow.kernels.simd.pointers import get_pointer
from widrow.kernels.simd.split_complex import (
    LANES,
    abs_squared_lanes,
    conj,
    load_complex,
    load_real,
    sqrt_lanes,
    store_lanes,
    sum_lanes,
)
from widrow.validation import Array

_PSD_FLOOR_FRACTION = 1e-3  # of the mean PSD of a whitened reference
_MIN_POWER = 1e-30


@kernel
def transform_frames(frames: Array, twiddles: Array) -> None:
    """Transform each row of `frames` in place."""
    for frame in frames:
        forward_fft(get_pointer(frame), len(frame) // 2, get_pointer(twiddles))


@kernel
def add_cross_spectra(parts: Array, hop: int, reference_spectra: Array, twiddles: Array, totals: Array) -> None:
    """Add to `totals` the references' spectra times the conjugate spectra of consecutive frames of a signal."""
    frame_count, reference_count, size = reference_spectra.shape
    frame, bin_count = np.empty((len(parts), size // len(parts)), np.float32), size // 2
    for index in range(frame_count):
        count = max(min(hop, parts.shape[1] - index * hop), 0)
        for part in range(len(parts)):
            copy_reals(get_pointer(frame[part]), get_pointer(parts[part]) + index * hop, count)
            fill_zeros(get_pointer(frame[part]) + count, frame.shape[1] - count)
        forward_fft(get_pointer(frame), bin_count, get_pointer(twiddles))
        for row in range(reference_count):
            spectrum, total = get_pointer(reference_spectra[index, row]), get_pointer(totals[row])
            for k in range(0, bin_count, LANES):
                product = load_complex(spectrum + k, bin_count) * conj(load_complex(get_pointer(frame) + k, bin_count))
                store_lanes(total + k, bin_count, load_complex(total + k, bin_count) + product)


@kernel
def flatten_cross_spectra(cross_spectra: Array, psds: Array, response: Array, variances: Array) -> None:
    """Filter each reference by `response`, flatten its spectrum, and write its resulting variance to `variances`."""
    bin_count, gains = psds.shape[1], get_pointer(response)
    for row in range(len(psds)):
        psd, spectrum = get_pointer(psds[row]), get_pointer(cross_spectra[row])
        total = variance = load_real(psd) * 0
        for k in range(0, bin_count, LANES):
            total = total + load_real(psd + k) * abs_squared_lanes(load_complex(gains + k, bin_count))
        floor = _PSD_FLOOR_FRACTION * sum_lanes(total) / bin_count + _MIN_POWER
        for k in range(0, bin_count, LANES):
            gain = load_complex(gains + k, bin_count)
            power = load_real(psd + k) * abs_squared_lanes(gain)
            inverse_std = 1 / sqrt_lanes(power + floor)
            variance = variance + power * inverse_std * inverse_std
            store_lanes(spectrum + k, bin_count, load_complex(spectrum + k, bin_count) * (gain * inverse_std))
        variances[row] = sum_lanes(variance) / bin_count


@kernel
def fill_scores(cross_spectra: Array, variances: Array, twiddles: Array, is_complex: bool, scores: Array) -> None:
    """Raise `scores`, by decreasing lag, to each reference's squared correlation over its element of `variances`."""
    bin_count = cross_spectra.shape[1] // 2
    for row, correlation in enumerate(cross_spectra):
        inverse_fft(get_pointer(correlation), bin_count, get_pointer(twiddles))
        factor = np.float32(1 / (variances[row] + _MIN_POWER))
        real, imaginary = correlation, correlation[bin_count:]
        for index in range(len(scores)):
            power = real[index] ** 2 + imaginary[index] ** 2 if is_complex else real[index] ** 2
            scores[index] = max(scores[index], factor * power)

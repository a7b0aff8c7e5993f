"""An FFT specialised for convolution: in place, with no bit-reversal pass and no special case for real signals.

It exists for speed: it was measured at 3.7 to 4.4 times the speed of rocket-fft, for single float32 transforms of 256
to 8,192 points.

The algorithm is a radix-2 FFT (Cooley and Tukey, 1965) in polynomial-factorisation form, weighted for right-angle
convolution (Crandall and Fagin, 1994, "Discrete weighted transforms and large-integer arithmetic").

A buffer is `bin_count` real parts followed by `bin_count` imaginary parts. `forward_fft` treats them as the
coefficients of a polynomial, and evaluates it at the roots of z**bin_count = i. At those roots the imaginary parts act
as higher-order coefficients, so the same buffer can be read as 2 * bin_count real samples, and the result is their
complete spectrum. A product of spectra is a convolution whose wrapped terms are multiplied by i (negacyclic, for real
samples); overlap-save discards those terms, as it does for a circular convolution.

Each stage factors z**2n = w**2 into z**n = w and z**n = -w. The twiddle factors w are stored in binary heap order.
"""

import functools
from typing import Any

import numpy as np

from widrow.kernels.jit import inline, subroutine
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.split_complex import (
    LANES,
    conj,
    deinterleave,
    interleave,
    load_complex,
    load_repeated,
    store_lanes,
)
from widrow.validation import Array

MIN_BIN_COUNT = 2 * LANES
_ODD_POWER_MASK = 0xAAAAAAAA  # the bits 2**k with odd k


def _compute_level_angles(bin_count: int) -> list[Array]:
    """Return the angle of z**n in each factor, for each level from the root (n = bin_count) to single bins (n = 1)."""
    levels = [np.array([np.pi / 2])]
    while len(levels[-1]) < bin_count:
        levels.append((levels[-1][:, None] / 2 + [0, np.pi]).ravel())
    return levels


@functools.cache
def compute_twiddles(bin_count: int) -> Array:
    """Return the twiddle table for `forward_fft` and `inverse_fft`; `bin_count` is a power of 2 >= MIN_BIN_COUNT."""
    half_angles = np.concatenate([[0], *_compute_level_angles(bin_count)[:-1]]) / 2
    return np.concatenate([np.cos(half_angles), np.sin(half_angles)])


@functools.cache
def compute_bin_frequencies(bin_count: int) -> Array:
    """Return the angular frequency of each bin, in radians per sample between -pi and pi."""
    angles = _compute_level_angles(bin_count)[-1].reshape(-1, LANES, 2).swapaxes(1, 2).ravel()
    return np.where(angles > np.pi, angles - 2 * np.pi, angles)


@functools.cache
def _compute_bin_order(bin_count: int) -> Array:
    return np.argsort(compute_bin_frequencies(bin_count) % (2 * np.pi))


def invert_spectra(spectra: Array) -> Array:
    """Return the real part of `inverse_fft` of complex spectra along the last axis, computed in NumPy."""
    bin_count = spectra.shape[-1]
    sorted_spectra = spectra.take(_compute_bin_order(bin_count), axis=-1)
    return np.asarray(
        (np.fft.fft(sorted_spectra) * np.exp(-0.5j * np.pi * np.arange(bin_count) / bin_count)).real / bin_count
    )


def compute_spectra(samples: Array) -> Array:
    """Return `forward_fft` of real samples along the last axis, zero-padded to twice the length, using NumPy."""
    bin_count = samples.shape[-1]
    sorted_spectra = bin_count * np.fft.ifft(samples * np.exp(0.5j * np.pi * np.arange(bin_count) / bin_count))
    return np.asarray(sorted_spectra[..., np.argsort(_compute_bin_order(bin_count))])


@inline
def _apply_butterfly(a: Any, b: Any, twiddle: Any) -> tuple[Any, Any]:
    total = a + b * twiddle
    return total, a * 2 - total  # a - b * twiddle, written as a fused multiply-add


@inline
def _apply_inverse_butterfly(a: Any, b: Any, twiddle: Any) -> tuple[Any, Any]:
    return a + b, (a - b) * conj(twiddle)


@inline
def _load_node_twiddles(twiddles: Pointer, node: int, bin_count: int) -> tuple[Any, Any, Any]:
    """Load the twiddle factors of heap node `node` and of its two children."""
    return (
        load_repeated(twiddles + node, bin_count, 1),
        load_repeated(twiddles + 2 * node, bin_count, 1),
        load_repeated(twiddles + 2 * node + 1, bin_count, 1),
    )


@inline
def _store_four(
    pointer: Pointer, stride: int, bin_count: int, first_pair: tuple[Any, Any], second_pair: tuple[Any, Any]
) -> None:
    store_lanes(pointer, bin_count, first_pair[0])
    store_lanes(pointer + stride, bin_count, first_pair[1])
    store_lanes(pointer + 2 * stride, bin_count, second_pair[0])
    store_lanes(pointer + 3 * stride, bin_count, second_pair[1])


@subroutine
def forward_fft(data: Pointer, bin_count: int, twiddles: Pointer) -> None:
    """Transform the samples in `data` to their spectrum, in place."""
    span = bin_count // 2
    if bin_count & _ODD_POWER_MASK:  # an odd stage count: one radix-2 stage, then the rest in pairs
        twiddle = load_repeated(twiddles + 1, bin_count, 1)
        for step in range(span // LANES):
            pointer = data + step * LANES
            a, b = _apply_butterfly(load_complex(pointer, bin_count), load_complex(pointer + span, bin_count), twiddle)
            store_lanes(pointer, bin_count, a)
            store_lanes(pointer + span, bin_count, b)
        span //= 2
    while span > LANES:
        first_node = bin_count // (2 * span)
        half_span = span // 2
        for node in range(first_node, 2 * first_node):
            twiddle, left_twiddle, right_twiddle = _load_node_twiddles(twiddles, node, bin_count)
            pointer = data + (node - first_node) * 2 * span
            for _ in range(half_span // LANES):
                a, c = _apply_butterfly(
                    load_complex(pointer, bin_count), load_complex(pointer + span, bin_count), twiddle
                )
                b, d = _apply_butterfly(
                    load_complex(pointer + half_span, bin_count),
                    load_complex(pointer + span + half_span, bin_count),
                    twiddle,
                )
                _store_four(
                    pointer,
                    half_span,
                    bin_count,
                    _apply_butterfly(a, b, left_twiddle),
                    _apply_butterfly(c, d, right_twiddle),
                )
                pointer += LANES
        span //= 4
    node = bin_count // (2 * LANES)
    for group in range(0, bin_count, 2 * LANES):  # the last four stages stay in registers
        pointer = data + group
        a, b = _apply_butterfly(
            load_complex(pointer, bin_count),
            load_complex(pointer + LANES, bin_count),
            load_repeated(twiddles + node, bin_count, 1),
        )
        a, b = interleave(a, b)
        a, b = _apply_butterfly(a, b, load_repeated(twiddles + 2 * node, bin_count, 2))
        a, b = interleave(a, b)
        a, b = _apply_butterfly(a, b, load_repeated(twiddles + 4 * node, bin_count, 4))
        a, b = interleave(a, b)
        a, b = _apply_butterfly(a, b, load_complex(twiddles + 8 * node, bin_count))
        store_lanes(pointer, bin_count, a)
        store_lanes(pointer + LANES, bin_count, b)
        node += 1


@subroutine
def inverse_fft(data: Pointer, bin_count: int, twiddles: Pointer) -> None:
    """Transform the spectrum in `data` to samples, in place."""
    node = bin_count // (2 * LANES)
    scale = 1 / bin_count
    for group in range(0, bin_count, 2 * LANES):
        pointer = data + group
        a, b = _apply_inverse_butterfly(
            load_complex(pointer, bin_count),
            load_complex(pointer + LANES, bin_count),
            load_complex(twiddles + 8 * node, bin_count),
        )
        a, b = deinterleave(a, b)
        a, b = _apply_inverse_butterfly(a, b, load_repeated(twiddles + 4 * node, bin_count, 4))
        a, b = deinterleave(a, b)
        a, b = _apply_inverse_butterfly(a, b, load_repeated(twiddles + 2 * node, bin_count, 2))
        a, b = deinterleave(a, b)
        a, b = _apply_inverse_butterfly(a, b, load_repeated(twiddles + node, bin_count, 1))
        store_lanes(pointer, bin_count, a * scale)
        store_lanes(pointer + LANES, bin_count, b * scale)
        node += 1
    half_span = 2 * LANES
    while 2 * half_span < bin_count:
        first_node = bin_count // (4 * half_span)
        span = 2 * half_span
        for node in range(first_node, 2 * first_node):
            twiddle, left_twiddle, right_twiddle = _load_node_twiddles(twiddles, node, bin_count)
            pointer = data + (node - first_node) * 2 * span
            for _ in range(half_span // LANES):
                a, b = _apply_inverse_butterfly(
                    load_complex(pointer, bin_count), load_complex(pointer + half_span, bin_count), left_twiddle
                )
                c, d = _apply_inverse_butterfly(
                    load_complex(pointer + span, bin_count),
                    load_complex(pointer + span + half_span, bin_count),
                    right_twiddle,
                )
                a, c = _apply_inverse_butterfly(a, c, twiddle)
                b, d = _apply_inverse_butterfly(b, d, twiddle)
                _store_four(pointer, half_span, bin_count, (a, b), (c, d))
                pointer += LANES
        half_span *= 4
    if bin_count & _ODD_POWER_MASK:
        twiddle = load_repeated(twiddles + 1, bin_count, 1)
        for step in range(half_span // LANES):
            pointer = data + step * LANES
            a, b = _apply_inverse_butterfly(
                load_complex(pointer, bin_count), load_complex(pointer + half_span, bin_count), twiddle
            )
            store_lanes(pointer, bin_count, a)
            store_lanes(pointer + half_span, bin_count, b)

"""FIR filtering with fixed weights: direct convolution for short filters, overlap-save FFT convolution otherwise."""

import math

import numpy as np

from widrow.errors import WidrowError
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.workspace import get_layout
from widrow.kernels.convolution import compile_convolve_kernel
from widrow.kernels.fft import compute_twiddles
from widrow.kernels.tiles import make_frozen_rule
from widrow.validation import Array, DType, get_working_dtype

_MIN_FFT_TAPS = 128
_MAX_FFT_DELAY_PER_TAP = 8  # sparser filters are faster by direct convolution
_MIN_FFT_PRODUCTS = 2**21  # samples times taps
_MIN_FRAME_SAMPLES = 256
_FRAME_SAMPLES_PER_TAP = 4
_MAX_ELEMENTS_PER_CALL = 2**20
_MEDIAN_ESTIMATE_SAMPLES = 255  # the approximate size of the subsample that estimates the median magnitude
_MAX_RELATIVE_ROUNDING_ERROR = 1e-3  # the peak's rounding error, as a fraction of the median magnitude
_MAX_PEAK_FRACTION = 1e-12  # of the largest finite value of the dtype


def apply_weights(x: Array, delays: Array, weights: Array, bias: Array, dtype: DType) -> Array:
    """Filter `x` with zero initial conditions. `weights` has the shape (delays, *x.shape[1:], *output_shape)."""
    output_shape = weights.shape[x.ndim :]
    max_delay = int(delays.max())
    if (
        len(delays) >= max(_MIN_FFT_TAPS, max_delay // _MAX_FFT_DELAY_PER_TAP)
        and len(x) * len(delays) > _MIN_FFT_PRODUCTS
        and len(x) > max_delay
    ):
        response = np.zeros((max_delay + 1, math.prod(x.shape[1:]), math.prod(output_shape)), dtype)
        response[delays] = weights.reshape(-1, *response.shape[1:])
        output = convolve_columns(x.reshape(len(x), -1).astype(dtype, copy=False), response)
        if bias.any():
            output += bias.ravel()
        return output.reshape(len(x), *output_shape)
    return _convolve_direct(x, delays, weights, bias, dtype)


def _convolve_direct(x: Array, delays: Array, weights: Array, bias: Array, dtype: DType) -> Array:
    output_shape = weights.shape[x.ndim :]
    layout = get_layout(delays, math.prod(x.shape[1:]), bool(bias.any()), prefer_planar=True)
    rule = make_frozen_rule(layout.is_planar, dtype)
    runner = Runner(FilterDesign(layout, rule, dtype, 0), dtype, x.shape[1:], output_shape)
    runner.load_weights(weights, bias)
    output = np.empty((len(runner.workspaces), len(x)), dtype)
    missing_desired = np.broadcast_to(dtype.type(np.nan), output.T.shape)  # NaN disables adaptation
    if runner.run(x, missing_desired, output, None) >= 0:
        raise WidrowError(f"x is too large to be squared as {dtype}; scale it down")
    return output.T.reshape(len(x), *output_shape)


def convolve_columns(x: Array, response: Array) -> Array:
    """Convolve the columns of `x` with a `response` of shape (taps, inputs, outputs).

    Initial conditions are zero, and non-finite samples are treated as zeros.
    """
    dtype = get_working_dtype(x.dtype, response.dtype)
    x, response = np.ascontiguousarray(x, dtype), np.ascontiguousarray(response, dtype)
    if not _is_safe_for_fft(x.view(x.real.dtype).ravel()):
        return _convolve_direct(x, np.arange(len(response)), response, np.zeros(()), dtype)
    if dtype.kind != "c":
        return _convolve_fft(x, response)
    # Treat the real and imaginary parts as separate real channels.
    real_response = (
        np.stack([response, 1j * response], axis=2).view(x.real.dtype).reshape(len(response), 2 * x.shape[1], -1)
    )
    finite_x = x if np.isfinite(x.view(real_response.dtype)).all() else np.where(np.isfinite(x), x, 0)
    return _convolve_fft(finite_x.view(real_response.dtype), real_response).view(dtype)


def _is_safe_for_fft(values: Array) -> bool:
    """Return whether `values` is far from overflow, and has no spike whose rounding error would corrupt its frame."""
    peak = float(max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0)))
    magnitudes = np.abs(values[:: len(values) // _MEDIAN_ESTIMATE_SAMPLES | 1])
    limits = np.finfo(values.dtype)
    sorted_magnitudes = np.sort(magnitudes[magnitudes > 0])
    has_spike = (
        len(sorted_magnitudes)
        and peak * float(limits.eps) > _MAX_RELATIVE_ROUNDING_ERROR * sorted_magnitudes[len(sorted_magnitudes) // 2]
    )
    return not has_spike and peak < _MAX_PEAK_FRACTION * float(limits.max)


def _convolve_fft(x: Array, response: Array) -> Array:
    real_dtype = x.dtype
    taps, input_count, output_count = response.shape
    frame_size = 2 ** math.ceil(math.log2(max(min(_FRAME_SAMPLES_PER_TAP * taps, len(x) + taps), _MIN_FRAME_SAMPLES)))
    responses = np.zeros((output_count, input_count, frame_size), real_dtype)
    scratch = np.empty((input_count + 1, frame_size), real_dtype)
    responses[..., :taps] = response.T
    output = np.empty((len(x), output_count), real_dtype)
    twiddles = compute_twiddles(frame_size // 2).astype(real_dtype)
    hop_size = frame_size - taps + 1
    rows_per_call = hop_size * math.ceil(_MAX_ELEMENTS_PER_CALL / (hop_size * input_count * output_count))
    for start in range(0, len(x), rows_per_call):
        compile_convolve_kernel(real_dtype)(
            x, responses, output, scratch, twiddles, taps - 1, start, min(start + rows_per_call, len(x))
        )
    return output

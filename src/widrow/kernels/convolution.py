"""Overlap-save convolution of real signals with long fixed filters.

See Stockham (1966), "High-speed convolution and correlation".
"""

import functools
import math
from collections.abc import Callable

from numba import from_dtype, types

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import compile_entry_point
from widrow.kernels.partitions import add_output
from widrow.kernels.simd.array_ops import fill_zeros
from widrow.kernels.simd.pointers import get_pointer
from widrow.validation import Array, DType


@functools.cache
def compile_convolve_kernel(dtype: DType) -> Callable[[Array, Array, Array, Array, Array, int, int, int], None]:
    """Compile `convolve_rows(x, responses, output, scratch, twiddles, max_delay, start, stop)`.

    The kernel fills `output[start:stop]`. `responses` has the shape (outputs, inputs, frame size) and is zero after
    `max_delay`; the call with `start=0` replaces it with its spectra. `scratch` has one frame for each input, plus one.
    Non-finite samples of `x` are treated as zero.
    """

    def convolve_rows(
        x: Array,
        responses: Array,
        output: Array,
        scratch: Array,
        twiddles: Array,
        max_delay: int,
        start: int,
        stop: int,
    ) -> None:
        output_count, input_count, frame_size = responses.shape
        bin_count = frame_size // 2
        twiddle_table = get_pointer(twiddles)
        output_frame = get_pointer(scratch) + input_count * frame_size
        if start == 0:
            for index in range(output_count * input_count):
                forward_fft(get_pointer(responses) + index * frame_size, bin_count, twiddle_table)
        for row in range(start, stop, frame_size - max_delay):
            count = min(frame_size - max_delay, stop - row)
            padding_count = max(max_delay - row, 0)
            for channel in range(input_count):
                samples = get_pointer(scratch) + channel * frame_size
                column = get_pointer(x) + ((row - max_delay) * input_count + channel)
                fill_zeros(samples, padding_count)
                for k in range(padding_count, max_delay + count):
                    samples[k] = column[k * input_count] if abs(column[k * input_count]) < math.inf else 0
                fill_zeros(samples + (max_delay + count), frame_size - max_delay - count)
                forward_fft(samples, bin_count, twiddle_table)
            for channel in range(output_count):
                fill_zeros(output_frame, frame_size)
                for index in range(input_count):
                    response = get_pointer(responses) + (channel * input_count + index) * frame_size
                    add_output(output_frame, response, get_pointer(scratch) + index * frame_size, bin_count)
                inverse_fft(output_frame, bin_count, twiddle_table)
                column = get_pointer(output) + (row * output_count + channel)
                for k in range(count):
                    column[k * output_count] = output_frame[max_delay + k]

    scalar_type = from_dtype(dtype)
    array_types = (
        scalar_type[:, ::1].copy(readonly=True),
        scalar_type[:, :, ::1],
        scalar_type[:, ::1],
        scalar_type[:, ::1],
        scalar_type[::1],
    )
    return compile_entry_point(convolve_rows, str(dtype), (*array_types, types.intp, types.intp, types.intp))

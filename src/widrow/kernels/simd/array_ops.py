"""Array operations that keep the compile time of large kernels low.

Numba optimises a function again inside each caller, so every call level and every inlined loop adds compile time.
"""

from typing import Any

from numba import types
from numba.core import cgutils

from widrow.kernels.jit import intrinsic, subroutine
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.split_complex import LANES, load_real, sum_lanes


@intrinsic
def fill_zeros(typing_context: Any, target: Any, count: Any) -> Any:
    """Set `count` real elements of `target` to zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.memset(builder, args[0], builder.mul(args[1], args[1].type(target.dtype.bitwidth // 8)), 0)
        return context.get_dummy_value()

    return types.void(target, types.intp), generate_code


@intrinsic
def copy_reals(typing_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` real elements from `source` to `target`; `count` must not be negative."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cgutils.raw_memmove(builder, *args, target.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.void(target, target, types.intp), generate_code


@subroutine
def dot(a: Pointer, b: Pointer, count: int) -> Any:
    """Return the dot product of two real arrays; `count` must be a multiple of 2 * LANES."""
    even_sum = load_real(a) * load_real(b)
    odd_sum = load_real(a + LANES) * load_real(b + LANES)
    for k in range(2 * LANES, count, 2 * LANES):
        even_sum += load_real(a + k) * load_real(b + k)
        odd_sum += load_real(a + k + LANES) * load_real(b + k + LANES)
    return sum_lanes(even_sum + odd_sum)

"""Intrinsics for the network kernels that Numba does not provide."""

from typing import Any

from llvmlite import ir
from numba import types

from widrow.kernels.jit import intrinsic


@intrinsic
def two_product(typing_context: Any, a: Any, b: Any) -> Any:
    """Return a * b rounded to double precision, and its rounding error.

    This is TwoProductFMA in Ogita, Rump and Oishi (2005), "Accurate sum and dot product".
    """
    pair_type = types.UniTuple(types.float64, 2)

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # With no flags, the product would inherit the kernel's fast-math flags and be fused.
        product = builder.fmul(*args, flags=("nsz",))
        return context.make_tuple(builder, pair_type, [product, builder.fma(*args, builder.fneg(product))])

    return pair_type(types.float64, types.float64), generate_code


@intrinsic
def relu(typing_context: Any, vector: Any) -> Any:
    """Return a real vector with its negative lanes set to zero."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero = ir.Constant(vector.llvm_type, None)
        return builder.select(builder.fcmp_ordered(">", args[0], zero), args[0], zero)

    return vector(vector), generate_code


@intrinsic
def sign_lanes(typing_context: Any, vector: Any) -> Any:
    """Return 1 for each positive lane of a real vector, and -1 for the other lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        zero, plus_one, minus_one = (
            ir.Constant(vector.llvm_type, [value] * vector.lane_count) for value in (0.0, 1.0, -1.0)
        )
        return builder.select(builder.fcmp_ordered(">", args[0], zero), plus_one, minus_one)

    return vector(vector), generate_code

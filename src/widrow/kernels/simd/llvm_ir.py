"""LLVM IR helpers shared by `vectors` and `split_complex`."""

from collections.abc import Iterable
from typing import Any

from llvmlite import ir

INDEX_TYPE = ir.IntType(32)


def make_vector_type(real_type: Any, count: int) -> Any:
    """Return the LLVM vector type with `count` elements of the Numba float type `real_type`."""
    return ir.VectorType(ir.FloatType() if real_type.bitwidth == 32 else ir.DoubleType(), count)


def load_vector(builder: Any, pointer: Any, vector_type: Any) -> Any:
    """Emit an unaligned vector load."""
    return builder.load(builder.bitcast(pointer, vector_type.as_pointer()), typ=vector_type, align=4)


def store_vector(builder: Any, pointer: Any, value: Any) -> None:
    """Emit an unaligned vector store."""
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=4)


def shuffle_vector(builder: Any, value: Any, indices: Iterable[int], other: Any = None) -> Any:
    """Select the elements at `indices` from the concatenation of `value` and `other`."""
    index_list = list(indices)
    mask = ir.Constant(ir.VectorType(INDEX_TYPE, len(index_list)), index_list)
    return builder.shuffle_vector(value, value if other is None else other, mask)


def splat_scalar(builder: Any, scalar: Any, vector_type: Any) -> Any:
    """Broadcast `scalar` to every element of a vector."""
    return shuffle_vector(
        builder, builder.insert_element(ir.Constant(vector_type, None), scalar, INDEX_TYPE(0)), [0] * vector_type.count
    )

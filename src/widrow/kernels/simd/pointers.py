"""Raw pointers for kernels: no bounds checks, negative-index handling or reference counting in inner loops.

`pointer[i]` reads and writes as in C, and `pointer + n` advances by n elements.
"""

import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from widrow.kernels.jit import intrinsic
from widrow.validation import Array

type Pointer = Any
ALIGNMENT_BYTES = 64  # a cache line


def allocate_aligned(size: int) -> Array:
    """Return `size` zeroed bytes, aligned to a cache line."""
    buffer = np.zeros(size + ALIGNMENT_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % ALIGNMENT_BYTES :][:size]


@intrinsic
def get_pointer(typing_context: Any, array: Any) -> Any:
    """Return a pointer to the start of a contiguous array, valid while the kernel's caller references the array."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.make_array(array)(context, builder, args[0]).data

    return types.CPointer(array.dtype)(array), generate_code


@intrinsic
def view_record(typing_context: Any, memory: Any, dtype: Any) -> Any:
    """Return the start of the byte array `memory` as a record of the structured `dtype`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(memory)(context, builder, args[0]).data
        return builder.bitcast(data, context.get_value_type(dtype.dtype))

    return dtype.dtype(memory, dtype), generate_code


@intrinsic
def get_region_pointer(typing_context: Any, header: Any, offset: Any, prototype: Any) -> Any:
    """Return a pointer to elements of the type of `prototype`, `offset` bytes from the start of `header`."""
    pointer_type = types.CPointer(types.unliteral(prototype))

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.pointer_add(builder, args[0], args[1], context.get_value_type(pointer_type))

    return pointer_type(header, types.intp, prototype), generate_code


@intrinsic
def allocate_stack(typing_context: Any, prototype: Any, count: Any) -> Any:
    """Allocate a constant `count` of the elements that `prototype` points to, on the stack.

    The buffer is local to the calling function, and must not outlive it.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        with builder.goto_entry_block():
            buffer = builder.alloca(context.get_data_type(prototype.dtype), size=count.literal_value)
        buffer.align = ALIGNMENT_BYTES
        return buffer

    return prototype(prototype, count), generate_code


@intrinsic
def force_reload(typing_context: Any, pointer: Any) -> Any:
    """Force the values stored at `pointer` to be reloaded. Otherwise LLVM emits far slower lane shuffles."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.asm(ir.FunctionType(ir.VoidType(), [args[0].type]), "", "r,~{memory}", args, side_effect=True)
        return context.get_dummy_value()

    return types.void(pointer), generate_code


@intrinsic
def prefetch(typing_context: Any, pointer: Any) -> Any:
    """Prefetch the cache line at `pointer`. The address need not be valid."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        prefetch_function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        # The arguments select a read (0), maximum temporal locality (3) and the data cache (1).
        builder.call(prefetch_function, [builder.bitcast(args[0], cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))])
        return context.get_dummy_value()

    return types.void(pointer), generate_code


@intrinsic
def unroll_loop(typing_context: Any, count: Any, body: Any, arguments: Any) -> Any:
    """Emit straight-line code for `body(i, *arguments)`, for each i below the constant `count`."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    call_signature = typing_context.resolve_function_type(body, (types.intp, *arguments), {})

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function = context.get_function(body, call_signature)
        body_arguments = cgutils.unpack_tuple(builder, args[2])
        context.add_linking_libs(getattr(function, "libs", ()))
        for index in range(count.literal_value):
            function(builder, [context.get_constant(types.intp, index), *body_arguments])
        return context.get_dummy_value()

    return types.void(count, body, arguments), generate_code


def _type_pointer_add(context: Any) -> Any:
    return lambda pointer, count: pointer if isinstance(pointer, types.CPointer) else None


def _emit_pointer_add(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [args[1]])


for _operator in (operator.add, operator.iadd):
    type_callable(_operator)(_type_pointer_add)
    lower_builtin(_operator, types.CPointer, types.Integer)(_emit_pointer_add)

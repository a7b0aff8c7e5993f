"""SIMD vectors of eight real or complex frequency bins, with the arithmetic operators.

Unlike in `vectors`, real and imaginary parts are stored separately (split-complex layout), so a product needs no
shuffles. A scalar operand is cast to the precision of the lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from widrow.kernels.jit import intrinsic
from widrow.kernels.simd.llvm_ir import (
    INDEX_TYPE,
    load_vector,
    make_vector_type,
    shuffle_vector,
    splat_scalar,
    store_vector,
)

LANES = 8
_FASTMATH_FLAGS = ("contract", "nsz", "reassoc")


class Lanes(types.Type):  # type: ignore[misc]
    """The Numba type of LANES numbers, each with `part_count` (1 or 2) parts of the real type `dtype`."""

    def __init__(self, dtype: Any, part_count: int) -> None:
        self.dtype = dtype
        self.part_count = part_count
        self.vector_type = make_vector_type(dtype, LANES)
        super().__init__(name=f"Lanes({dtype}, {part_count})")


register_model(Lanes)(
    lambda manager, lanes_type: models.PrimitiveModel(
        manager, lanes_type, ir.ArrayType(lanes_type.vector_type, lanes_type.part_count)
    )
)


def _make_operation(result_type: Any, argument_types: tuple[Any, ...], emit_body: Callable[..., Any]) -> Any:
    """Return an intrinsic's (signature, code generator) for the function `emit_body(builder, *values)`.

    `emit_body` receives and returns each `Lanes` value as a list of its parts.
    """

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(argument_types, args, strict=True)
        parts = [
            cgutils.unpack_tuple(builder, arg) if isinstance(argument_type, Lanes) else arg
            for argument_type, arg in pairs
        ]
        value = emit_body(builder, *parts)
        if isinstance(result_type, Lanes):
            return cgutils.pack_array(builder, value)
        return context.get_dummy_value() if value is None else value

    return result_type(*argument_types), generate_code


def _load_part(builder: Any, pointer: Any, lanes_type: Lanes, count: int = LANES) -> Any:
    return shuffle_vector(
        builder,
        load_vector(builder, pointer, make_vector_type(lanes_type.dtype, count)),
        [lane % count for lane in range(LANES)],
    )


def _get_part_pointers(builder: Any, pointer: Any, imaginary_offset: Any) -> list[Any]:
    return [pointer, builder.gep(pointer, [imaginary_offset])]


@intrinsic
def load_real(typing_context: Any, pointer: Any) -> Any:
    """Load real lanes from `pointer`."""
    lanes_type = Lanes(pointer.dtype, 1)
    return _make_operation(lanes_type, (pointer,), lambda builder, address: [_load_part(builder, address, lanes_type)])


@intrinsic
def load_complex(typing_context: Any, pointer: Any, imaginary_offset: Any) -> Any:
    """Load complex lanes whose imaginary parts are `imaginary_offset` elements after the real parts."""
    lanes_type = Lanes(pointer.dtype, 2)
    return _make_operation(
        lanes_type,
        (pointer, types.intp),
        lambda builder, *location: [
            _load_part(builder, part_pointer, lanes_type) for part_pointer in _get_part_pointers(builder, *location)
        ],
    )


@intrinsic
def load_repeated(typing_context: Any, pointer: Any, imaginary_offset: Any, count: Any) -> Any:
    """Like `load_complex`, but repeat the first `count` values (a constant) across the lanes."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes_type = Lanes(pointer.dtype, 2)

    def emit_body(builder: Any, address: Any, offset: Any, _: Any) -> Any:
        return [
            _load_part(builder, part_pointer, lanes_type, count.literal_value)
            for part_pointer in _get_part_pointers(builder, address, offset)
        ]

    return _make_operation(lanes_type, (pointer, types.intp, count), emit_body)


@intrinsic
def store_lanes(typing_context: Any, pointer: Any, imaginary_offset: Any, lanes: Any) -> Any:
    """Store `lanes` in the layout that `load_complex` or `load_real` reads."""

    def emit_body(builder: Any, address: Any, offset: Any, parts: Any) -> None:
        for part_pointer, part in zip(_get_part_pointers(builder, address, offset), parts, strict=False):
            store_vector(builder, part_pointer, part)

    return (
        _make_operation(types.void, (pointer, types.intp, lanes), emit_body) if pointer.dtype == lanes.dtype else None
    )


@intrinsic
def make_complex(typing_context: Any, real: Any, imaginary: Any) -> Any:
    """Return real + i * imaginary."""
    return _make_operation(Lanes(real.dtype, 2), (real, real), lambda builder, a, b: a + b)


@intrinsic
def get_real_part(typing_context: Any, lanes: Any) -> Any:
    return _make_operation(Lanes(lanes.dtype, 1), (lanes,), lambda builder, parts: parts[:1])


@intrinsic
def get_imaginary_part(typing_context: Any, lanes: Any) -> Any:
    return _make_operation(Lanes(lanes.dtype, 1), (lanes,), lambda builder, parts: parts[1:])


@intrinsic
def conj(typing_context: Any, lanes: Any) -> Any:
    return _make_operation(
        lanes, (lanes,), lambda builder, parts: [parts[0], builder.fneg(parts[1], flags=_FASTMATH_FLAGS)]
    )


@intrinsic
def abs_squared_lanes(typing_context: Any, lanes: Any) -> Any:
    """Return the squared magnitude of complex lanes."""

    def emit_body(builder: Any, parts: Any) -> Any:
        return [
            builder.fadd(*(builder.fmul(part, part, flags=_FASTMATH_FLAGS) for part in parts), flags=_FASTMATH_FLAGS)
        ]

    return _make_operation(Lanes(lanes.dtype, 1), (lanes,), emit_body)


@intrinsic
def reverse_lanes(typing_context: Any, lanes: Any) -> Any:
    order = list(reversed(range(LANES)))
    return _make_operation(
        lanes, (lanes,), lambda builder, parts: [shuffle_vector(builder, part, order) for part in parts]
    )


@intrinsic
def sqrt_lanes(typing_context: Any, lanes: Any) -> Any:
    """Return the square root of real lanes."""

    def emit_body(builder: Any, parts: Any) -> Any:
        name = f"llvm.sqrt.v{LANES}f{lanes.dtype.bitwidth}"
        function_type = ir.FunctionType(lanes.vector_type, [lanes.vector_type])
        return [builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), parts)]

    return _make_operation(lanes, (lanes,), emit_body)


@intrinsic
def max_lanes(typing_context: Any, a: Any, b: Any) -> Any:
    """Return the lane-wise maximum of real lanes; the lane of `b` if either is NaN."""
    return _make_operation(a, (a, a), lambda builder, x, y: [builder.select(builder.fcmp_ordered(">", *x, *y), *x, *y)])


@intrinsic
def sum_lanes(typing_context: Any, lanes: Any) -> Any:
    """Return the sum of real lanes."""

    def emit_body(builder: Any, parts: Any) -> Any:
        value = parts[0]
        for distance in (4, 2, 1):
            value = builder.fadd(value, shuffle_vector(builder, value, [lane ^ distance for lane in range(LANES)]))
        return builder.extract_element(value, INDEX_TYPE(0))

    return _make_operation(lanes.dtype, (lanes,), emit_body)


def _make_permutation(order: list[int]) -> Callable[..., Any]:
    """Return an intrinsic that permutes the concatenated lanes of two vectors by `order`, giving two vectors."""

    def permute_lanes(typing_context: Any, a: Any, b: Any) -> Any:
        def emit_body(builder: Any, first: Any, second: Any) -> Any:
            halves = [
                cgutils.pack_array(
                    builder, [shuffle_vector(builder, x, half, y) for x, y in zip(first, second, strict=True)]
                )
                for half in (order[:LANES], order[LANES:])
            ]
            return cgutils.pack_array(builder, halves)

        return _make_operation(types.UniTuple(a, 2), (a, a), emit_body)

    return intrinsic(permute_lanes)


interleave = _make_permutation([lane + LANES * side for lane in range(LANES) for side in (0, 1)])
deinterleave = _make_permutation([*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)])


def _emit_arithmetic(builder: Any, opcode: str, a: list[Any], b: list[Any]) -> list[Any]:
    def emit_instruction(instruction: str, x: Any, y: Any) -> Any:
        return getattr(builder, instruction)(x, y, flags=_FASTMATH_FLAGS)

    if len(a) != len(b):  # a real factor or divisor
        a = (a * 2)[:2]
        b = (b * 2)[:2]
    elif len(a) == 2 and opcode == "fmul":
        real = emit_instruction("fsub", emit_instruction(opcode, a[0], b[0]), emit_instruction(opcode, a[1], b[1]))
        return [
            real,
            emit_instruction("fadd", emit_instruction(opcode, a[0], b[1]), emit_instruction(opcode, a[1], b[0])),
        ]
    return [emit_instruction(opcode, x, y) for x, y in zip(a, b, strict=True)]


def _register_operator(function: Callable[..., Any], opcode: str) -> None:
    """Register the operator `function` for `Lanes` operands, implemented by the LLVM instruction `opcode`."""

    def infer_result_type(a: Any, b: Any) -> Lanes | None:
        lanes_types = [lanes_type for lanes_type in (a, b) if isinstance(lanes_type, Lanes)]
        a_part_count, b_part_count = (getattr(lanes_type, "part_count", 1) for lanes_type in (a, b))
        is_defined = {"fmul": True, "fdiv": b_part_count == 1}.get(opcode, a_part_count == b_part_count)
        return Lanes(lanes_types[0].dtype, max(a_part_count, b_part_count)) if lanes_types and is_defined else None

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes_type = signature.return_type

        def get_parts(operand_type: Any, value: Any) -> Any:
            if isinstance(operand_type, Lanes):
                return cgutils.unpack_tuple(builder, value)
            return [
                splat_scalar(
                    builder, context.cast(builder, value, operand_type, lanes_type.dtype), lanes_type.vector_type
                )
            ]

        return cgutils.pack_array(
            builder, _emit_arithmetic(builder, opcode, *map(get_parts, signature.args, args, strict=False))
        )

    type_callable(function)(lambda context: infer_result_type)
    for operands in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(function, *operands)(generate_code)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operator(getattr(operator, _name), _instruction)
    _register_operator(getattr(operator, "i" + _name), _instruction)

"""Explicit SIMD vectors of real or complex numbers. LLVM splits each across as many registers as the host needs."""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from widrow.kernels.jit import intrinsic
from widrow.kernels.simd.llvm_ir import (
    INDEX_TYPE,
    load_vector,
    make_vector_type,
    shuffle_vector,
    splat_scalar,
    store_vector,
)

_HOST_FEATURES = binding.get_host_cpu_features()
REGISTER_BYTES = 32 if _HOST_FEATURES.get("avx") else 16
_ACCUMULATOR_REGISTERS = 12  # registers available for a tile's accumulators
_FASTMATH_FLAGS = ("contract", "nsz")


class Vector(types.Type):  # type: ignore[misc]
    """The Numba type of `lane_count` numbers of one dtype. Complex lanes are interleaved: real, imaginary, ..."""

    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        self.is_complex = isinstance(dtype, types.Complex)
        self.real_type = dtype.underlying_float if self.is_complex else dtype
        self.part_count = 2 if self.is_complex else 1  # floats per lane
        self.float_count = lane_count * self.part_count
        self.llvm_type = make_vector_type(self.real_type, self.float_count)
        super().__init__(name=f"Vector({dtype}, {lane_count})")


register_model(Vector)(lambda manager, vector: models.PrimitiveModel(manager, vector, vector.llvm_type))


class _VectorEmitter:
    """Emits LLVM instructions for one vector type."""

    def __init__(self, builder: Any, vector: Vector) -> None:
        self.builder = builder
        self.vector = vector
        self.float_indices = range(vector.float_count)
        self.zero = ir.Constant(vector.llvm_type, None)
        self.shuffle = partial(shuffle_vector, builder)
        self.splat_scalar = partial(splat_scalar, builder, vector_type=vector.llvm_type)

    def load(self, pointer: Any, offset: int = 0) -> Any:
        return load_vector(self.builder, self.builder.gep(pointer, [INDEX_TYPE(offset)]), self.vector.llvm_type)

    def broadcast_parts(self, value: Any) -> list[Any]:
        """Return the real part and any imaginary part of a scalar or of each lane, broadcast to all its floats."""
        if isinstance(value.type, ir.VectorType):
            if not self.vector.is_complex:
                return [value]
            return [self.shuffle(value, [i - i % 2 + part for i in self.float_indices]) for part in (0, 1)]
        scalars = cgutils.unpack_tuple(self.builder, value, 2) if self.vector.is_complex else [value]
        return [self.splat_scalar(number) for number in scalars]

    def conjugate(self, value: Any) -> Any:
        if not self.vector.is_complex:
            return value
        return self.shuffle(
            value, [i + i % 2 * len(self.float_indices) for i in self.float_indices], self.builder.fneg(value)
        )

    def multiply_by_i(self, value: Any) -> Any:
        return self.shuffle(self.conjugate(value), [i ^ 1 for i in self.float_indices])

    def add(self, a: Any, b: Any) -> Any:
        return self.builder.fadd(a, b, flags=("nsz",))

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.builder.fadd(self.builder.fmul(a, b, flags=_FASTMATH_FLAGS), c, flags=_FASTMATH_FLAGS)


def _make_operation(
    result_type: Any, argument_types: tuple[Any, ...], vector: Vector, emit_body: Callable[..., Any]
) -> Any:
    """Return an intrinsic's (signature, code generator) for the function `emit_body(emitter, *values)`."""
    return result_type(*argument_types), lambda context, builder, signature, args: emit_body(
        _VectorEmitter(builder, vector), *args
    )


@intrinsic
def load(typing_context: Any, pointer: Any, lane_count: Any) -> Any:
    """Load a constant `lane_count` of elements from `pointer`, which need not be aligned."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    vector = Vector(pointer.dtype, lane_count.literal_value)
    return _make_operation(vector, (pointer, lane_count), vector, lambda emitter, address, _: emitter.load(address))


@intrinsic
def store(typing_context: Any, pointer: Any, vector: Any) -> Any:
    """Store `vector` at `pointer`."""

    def emit_body(emitter: _VectorEmitter, address: Any, value: Any) -> None:
        store_vector(emitter.builder, address, value)

    return _make_operation(types.void, (pointer, vector), vector, emit_body) if pointer.dtype == vector.dtype else None


@intrinsic
def zeros(typing_context: Any, pointer: Any, lane_count: Any) -> Any:
    """Return a zero vector of the same type as `load(pointer, lane_count)`."""
    if not isinstance(lane_count, types.IntegerLiteral):
        return None
    vector = Vector(pointer.dtype, lane_count.literal_value)
    return _make_operation(vector, (pointer, lane_count), vector, lambda emitter, *_: emitter.zero)


@intrinsic
def add(typing_context: Any, a: Any, b: Any) -> Any:
    """Return a + b."""
    return _make_operation(a, (a, a), a, _VectorEmitter.add)


@intrinsic
def subtract(typing_context: Any, a: Any, b: Any) -> Any:
    """Return a - b."""
    return _make_operation(a, (a, a), a, lambda emitter, x, y: emitter.builder.fsub(x, y, flags=_FASTMATH_FLAGS))


@intrinsic
def conjugate(typing_context: Any, vector: Any) -> Any:
    """Return the complex conjugate; a no-op for real vectors."""
    return _make_operation(vector, (vector,), vector, _VectorEmitter.conjugate)


@intrinsic
def fma(typing_context: Any, factor: Any, vector: Any, addend: Any) -> Any:
    """Return factor * vector + addend, where `factor` is a scalar or a vector."""

    def emit_body(emitter: _VectorEmitter, a: Any, b: Any, c: Any) -> Any:
        real, *imaginary = emitter.broadcast_parts(a)
        c = emitter.fma(real, b, c)
        return emitter.fma(imaginary[0], emitter.multiply_by_i(b), c) if imaginary else c

    return _make_operation(
        vector, (vector if isinstance(factor, Vector) else vector.dtype, vector, vector), vector, emit_body
    )


@intrinsic
def multiply_by_real(typing_context: Any, number: Any, factor: Any) -> Any:
    """Return `number` times a real `factor`, in the precision of `number`. Numba would promote `factor` to complex."""
    vector = Vector(number, 1)

    def emit_body(emitter: _VectorEmitter, value: Any, real: Any) -> Any:
        parts = cgutils.unpack_tuple(emitter.builder, value, 2) if vector.is_complex else [value]
        parts = [emitter.builder.fmul(part, real, flags=_FASTMATH_FLAGS) for part in parts]
        return cgutils.pack_struct(emitter.builder, parts) if vector.is_complex else parts[0]

    return _make_operation(number, (number, vector.real_type), vector, emit_body)


@intrinsic
def reduce_sum(typing_context: Any, vector: Any) -> Any:
    """Return the sum of the lanes."""

    def emit_body(emitter: _VectorEmitter, value: Any) -> Any:
        count = vector.float_count
        while count > vector.part_count:
            count //= 2
            value = emitter.add(emitter.shuffle(value, range(count)), emitter.shuffle(value, range(count, 2 * count)))
        parts = [emitter.builder.extract_element(value, INDEX_TYPE(i)) for i in range(count)]
        return cgutils.pack_struct(emitter.builder, parts) if vector.is_complex else parts[0]

    return _make_operation(vector.dtype, (vector,), vector, emit_body)


@intrinsic
def reduce_sum_four(typing_context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return a vector whose lanes are the sums of the four 4-lane vectors `a`, `b`, `c` and `d`."""

    def emit_body(emitter: _VectorEmitter, *vectors: Any) -> Any:
        def add_shuffled(x: Any, y: Any, *selections: tuple[int, ...]) -> Any:
            part_count = a.part_count
            index_lists = (
                [part_count * lane + part for lane in lane_indices for part in range(part_count)]
                for lane_indices in selections
            )
            return emitter.add(*(emitter.shuffle(x, indices, y) for indices in index_lists))

        halves = (add_shuffled(x, y, (0, 4, 2, 6), (1, 5, 3, 7)) for x, y in (vectors[:2], vectors[2:]))
        return add_shuffled(next(halves), next(halves), (0, 1, 4, 5), (2, 3, 6, 7))

    return _make_operation(a, (a, a, a, a), a, emit_body) if a.lane_count == 4 else None


@intrinsic
def mask_tail(typing_context: Any, vector: Any, count: Any) -> Any:
    """Return `vector` with all lanes from index `count` set to zero, even those that are NaN."""

    def emit_body(emitter: _VectorEmitter, value: Any, valid_count: Any) -> Any:
        lane_indices = ir.Constant(
            vector.llvm_type, [float(i * vector.lane_count // vector.float_count) for i in emitter.float_indices]
        )
        limit = emitter.splat_scalar(emitter.builder.sitofp(valid_count, vector.llvm_type.element))
        return emitter.builder.select(emitter.builder.fcmp_ordered("<", lane_indices, limit), value, emitter.zero)

    return _make_operation(vector, (vector, types.intp), vector, emit_body)


@intrinsic
def is_within_power(typing_context: Any, vector: Any, max_power: Any) -> Any:
    """Return whether every lane's squared magnitude is at most `max_power`; False if any is NaN."""

    def emit_body(emitter: _VectorEmitter, value: Any, limit: Any) -> Any:
        builder = emitter.builder
        squares = builder.fmul(value, value)
        if vector.is_complex:
            squares = emitter.add(squares, emitter.shuffle(squares, [i ^ 1 for i in emitter.float_indices]))
        bits = builder.bitcast(
            builder.fcmp_unordered(">", squares, emitter.splat_scalar(limit)), ir.IntType(vector.float_count)
        )
        return builder.icmp_unsigned("==", bits, bits.type(0))

    return _make_operation(types.boolean, (vector, vector.real_type), vector, emit_body)


@intrinsic
def sliding_fma(typing_context: Any, factors: Any, count: Any, samples: Any, addend: Any) -> Any:
    """Return addend + the sum of factors[j] * load(samples + j), for each j below the constant `count`.

    This convolution tile dominates the run time of long filters.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None
    lanes_per_register = min(addend.lane_count, REGISTER_BYTES * 8 // addend.dtype.bitwidth)
    register_count = addend.lane_count // lanes_per_register * addend.part_count
    chain_count = max(
        1, min(lanes_per_register, _ACCUMULATOR_REGISTERS // register_count)
    )  # independent sums hide the FMA latency
    # Shifts that differ by the register width share all loads but one, so they are grouped.
    shifts = sorted(range(count.literal_value), key=lambda shift: shift % lanes_per_register)

    def emit_body(emitter: _VectorEmitter, factor_pointer: Any, _: Any, address: Any, result: Any) -> Any:
        sums = [[emitter.zero] * chain_count for _ in range(addend.part_count)]
        if chain_count == 1:
            sums[0][0] = result
            result = emitter.zero
        for iteration, shift in enumerate(shifts):
            shifted = emitter.load(address, shift)
            number = emitter.builder.load(emitter.builder.gep(factor_pointer, [INDEX_TYPE(shift)]))
            for chain, part in zip(sums, emitter.broadcast_parts(number), strict=True):
                chain[iteration % chain_count] = emitter.fma(part, shifted, chain[iteration % chain_count])
        for chain in sums:
            while len(chain) > 1:
                chain.append(emitter.add(chain.pop(0), chain.pop(0)))
        tile = emitter.add(sums[0][0], emitter.multiply_by_i(sums[1][0])) if addend.is_complex else sums[0][0]
        return emitter.add(result, tile)

    return _make_operation(addend, (factors, count, samples, addend), addend, emit_body)

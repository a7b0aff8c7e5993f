"""The data elements of a MAT-file of version 5 to 7, as in MathWorks' "MAT-File Format".

SciPy cannot write back objects, strings, tables or empty structures, and allocates whatever size a cell array declares.
So arrays are located here, and replaced in a copy of the file's bytes.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from widrow.io.pcm import DtypeConverter
from widrow.validation import Array

HEADER_BYTES = 128
_SUBSYSTEM_OFFSET = slice(116, 124)  # header field that locates the data of all objects
_MATRIX_TYPE, _COMPRESSED_TYPE = 14, 15
_ELEMENT_DTYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8", 12: "i8", 13: "u8"}
_TEXT_ENCODINGS = {1: "latin_1", 2: "latin_1", 4: "utf_16_{}", 16: "utf_8", 17: "utf_16_{}", 18: "utf_32_{}"}
_CELL_CLASS, _STRUCT_CLASS, _CHAR_CLASS, _OPAQUE_CLASS = 1, 2, 4, 17
_CLASS_DTYPES = dict(enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], 6))
_LOGICAL_FLAG = 0x200
_OBJECT_BYTES_PER_ELEMENT = 160  # generous, since small objects are mostly overhead


class _Element(NamedTuple):
    data_type: int
    data: memoryview
    encoded: memoryview  # with the tag and padding


class _Matrix:
    """A parsed array element. `byte_order` is "<" or ">"."""

    def __init__(self, element: _Element, byte_order: str, name: str | None = None) -> None:
        if element.data_type == _COMPRESSED_TYPE:
            element = next(_iter_elements(memoryview(zlib.decompress(element.data)), byte_order))
        self.byte_order = byte_order
        self.parts = list(_iter_elements(element.data, byte_order))
        self.flags = int(self._decode(self.parts[0])[0])
        self.array_class = self.flags & 0xFF
        is_opaque = self.array_class == _OPAQUE_CLASS  # which has no dimensions
        self.shape = () if is_opaque else tuple(self._decode(self.parts[1]).tolist())
        self.name = bytes(self.parts[1 if is_opaque else 2].data).decode("latin_1") if name is None else name

    def _decode(self, element: _Element) -> Array:
        return np.frombuffer(element.data, self.byte_order + _ELEMENT_DTYPES[element.data_type])

    def iter_members(self) -> Iterator[tuple[int, _Matrix]]:
        """Yield each member of a cell or structure array with its index in `parts`, named as in MATLAB."""
        fields = [""]
        if self.array_class == _STRUCT_CLASS:
            padded_names = np.frombuffer(self.parts[4].data, f"S{max(1, self._decode(self.parts[3])[0])}")
            fields = ["." + name.decode("latin_1").partition("\0")[0] for name in padded_names]
        first_index = 3 if self.array_class == _CELL_CLASS else 5
        if math.prod(self.shape) * len(fields) != len(self.parts) - first_index:
            raise ValueError(f"{self.name} declares the size {self.shape}, which differs from its content")
        subscript = "{{{}}}" if self.array_class == _CELL_CLASS else "({})" if math.prod(self.shape) > 1 else ""
        for index, element in enumerate(self.parts[first_index:]):
            if element.data:
                name = self.name + subscript.format(index // len(fields) + 1) + fields[index % len(fields)]
                yield first_index + index, _Matrix(element, self.byte_order, name)

    def iter_arrays(self) -> Iterator[tuple[str, Array]]:
        """Yield the arrays in this one by name. One that is neither numeric nor text has the dtype object."""
        if self.array_class in (_CELL_CLASS, _STRUCT_CLASS):
            for _, member in self.iter_members():
                yield from member.iter_arrays()
        elif self.array_class == _CHAR_CLASS:
            encoding = _TEXT_ENCODINGS[self.parts[3].data_type].format("le" if self.byte_order == "<" else "be")
            text = bytes(self.parts[3].data).decode(encoding, "replace")
            row_count = max(1, min(self.shape[0], len(text)))
            yield self.name, np.array([text[row::row_count] for row in range(row_count)])
        elif self.array_class not in _CLASS_DTYPES:
            yield self.name, np.array(None)
        elif not self.name:
            yield "object data", np.broadcast_to(np.array(None), math.prod(self.shape) // _OBJECT_BYTES_PER_ELEMENT)
        else:
            dtype = "?" if self.flags & _LOGICAL_FLAG else _CLASS_DTYPES[self.array_class]
            real, *imaginary = (self._decode(part).astype(dtype, copy=False) for part in self.parts[3:5])
            yield self.name, (real + 1j * imaginary[0] if imaginary else real).reshape(self.shape, order="F")

    def encode(self, replacements: Mapping[str, Array]) -> bytes | None:
        """Return this element with `replacements` applied, or None if it contains none of them."""
        parts: list[bytes | memoryview] = [part.encoded for part in self.parts]
        if (array := replacements.get(self.name)) is not None:
            dtype = np.dtype(self.byte_order + _CLASS_DTYPES[self.array_class])
            data_type = next(key for key, code in _ELEMENT_DTYPES.items() if code == dtype.str[1:])
            converter = DtypeConverter(dtype, clip=False)
            components = map(converter, [array.real, array.imag]) if np.iscomplexobj(array) else [array.astype(dtype)]
            parts[3:] = [_encode_element(data_type, values.tobytes("F"), self.byte_order) for values in components]
        elif any(name.startswith((f"{self.name}.", f"{self.name}{{", f"{self.name}(")) for name in replacements):
            for index, member in self.iter_members():
                parts[index] = member.encode(replacements) or parts[index]
        else:
            return None
        return _encode_element(_MATRIX_TYPE, b"".join(parts), self.byte_order)


def read_arrays(content: bytes) -> dict[str, Array]:
    """Return all arrays of a file, by names such as `x`, `run.x` and `trial{1}`."""
    byte_order = _get_byte_order(content)
    elements = _iter_elements(memoryview(content)[HEADER_BYTES:], byte_order)
    return {name: array for element in elements for name, array in _Matrix(element, byte_order).iter_arrays()}


def replace_arrays(content: bytes, replacements: Mapping[str, Array]) -> bytearray:
    """Return a copy of the file `content` with arrays of the same shapes in place of the named ones."""
    byte_order = _get_byte_order(content)
    output = bytearray(content[:HEADER_BYTES])
    offset = HEADER_BYTES
    for element in _iter_elements(memoryview(content)[HEADER_BYTES:], byte_order):
        if content[_SUBSYSTEM_OFFSET] == struct.pack(f"{byte_order}Q", offset):
            output[_SUBSYSTEM_OFFSET] = struct.pack(f"{byte_order}Q", len(output))
        offset += len(element.encoded)
        encoded = _Matrix(element, byte_order).encode(replacements)
        if encoded and element.data_type == _COMPRESSED_TYPE:
            encoded = _encode_element(_COMPRESSED_TYPE, zlib.compress(encoded, 1), byte_order)
        output += encoded or element.encoded
    return output


def _get_byte_order(content: bytes) -> str:
    return "<" if content[HEADER_BYTES - 2 : HEADER_BYTES] == b"IM" else ">"


def _iter_elements(buffer: memoryview, byte_order: str) -> Iterator[_Element]:
    offset = 0
    while offset < len(buffer):
        data_type, size = struct.unpack_from(f"{byte_order}II", buffer, offset)
        start = offset + 8
        if data_type >> 16:  # up to 4 bytes of data are packed into the tag
            size, data_type = divmod(data_type, 2**16)
            start = offset + 4
        if start + size > len(buffer):
            raise ValueError("an array declares more data than the file contains")
        stop = start + size + (0 if data_type == _COMPRESSED_TYPE else (offset - start - size) % 8)
        yield _Element(data_type, buffer[start : start + size], buffer[offset:stop])
        offset = stop


def _encode_element(data_type: int, data: bytes, byte_order: str) -> bytes:
    padding = bytes(0 if data_type == _COMPRESSED_TYPE else -len(data) % 8)
    return b"".join([struct.pack(f"{byte_order}II", data_type, len(data)), data, padding])

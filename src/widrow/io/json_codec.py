"""Lossless conversion between Python or NumPy data and JSON values. docs/saving.md describes the encoding."""

import math
from typing import Any

import numpy as np

from widrow.errors import WidrowError
from widrow.validation import Array


def encode_value(value: Any) -> Any:
    """Return `value` as JSON data. A type that JSON lacks becomes an object whose key names the type."""
    if isinstance(value, np.ndarray):
        return {"array": _get_dtype_name(value), "shape": list(value.shape), "values": _encode_elements(value)}
    if isinstance(value, np.generic):
        return {"scalar": _get_dtype_name(np.asarray(value)), "values": _encode_elements(np.asarray(value))}
    if isinstance(value, float):
        return value if math.isfinite(value) else {"float": str(value)}
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, complex):
        return {"complex": [encode_value(value.real), encode_value(value.imag)]}
    if isinstance(value, list):
        return [encode_value(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [encode_value(item) for item in value]}
    if isinstance(value, dict):
        return {"dict": [[encode_value(key), encode_value(item)] for key, item in value.items()]}
    if isinstance(value, np.random.RandomState):
        return {"random_state": encode_value(value.get_state())}
    raise WidrowError(f"a {type(value).__name__} cannot be saved; use numbers, text, arrays, lists and tuples")


def decode_value(value: Any) -> Any:
    """Invert `encode_value`."""
    match value:
        case list():
            return [decode_value(item) for item in value]
        case {"array": name, "shape": shape, "values": values}:
            return _decode_array(name, values).reshape(shape)
        case {"scalar": name, "values": values}:
            return _decode_array(name, values)[0]
        case {"float": text}:
            return float(text)
        case {"complex": parts}:
            return complex(*decode_value(parts))
        case {"tuple": items}:
            return tuple(decode_value(items))
        case {"dict": pairs}:
            return dict(decode_value(pairs))
        case {"random_state": state}:
            generator = np.random.RandomState()
            generator.set_state(decode_value(state))
            return generator
        case dict():
            raise ValueError(f"unknown value type with keys {list(value)}")
    return value


def _get_dtype_name(array: Array) -> str:
    if array.dtype.kind not in "biufcUO":
        raise WidrowError(f"an array of {array.dtype} cannot be saved; use numbers or text")
    return "str" if array.dtype.kind == "U" else array.dtype.name


def _encode_elements(array: Array) -> list[Any]:
    flat = array.ravel()
    if flat.dtype.kind == "O":
        return [encode_value(item) for item in flat]
    if flat.dtype.kind == "c":
        flat = flat.view(flat.real.dtype)
    if flat.dtype.kind == "f" and flat.itemsize > 8:  # JSON parsers keep only double precision
        return [str(number) for number in flat]
    values: list[Any] = flat.tolist()
    if flat.dtype.kind == "f":
        for index in np.flatnonzero(~np.isfinite(flat)):
            values[index] = str(values[index])
    return values


def _decode_array(name: str, values: list[Any]) -> Array:
    dtype = np.dtype(name)
    if name != "str" and dtype.kind not in "biufcO":  # a type such as U999999999 would allocate gigabytes
        raise ValueError(f"unknown array dtype {name}")
    if dtype.kind == "O":
        return np.fromiter(map(decode_value, values), object, len(values))
    if dtype.kind == "c":
        return np.array(values, np.finfo(dtype).dtype).view(dtype)
    return np.array(values, dtype)

"""Argument validation and conversion, shared by all public functions."""

import math
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widrow.errors import WidrowError

type Array = NDArray[Any]
type DType = np.dtype[Any]


class RecordingBase:
    """The base class of `Recording`, so that the layers below `io` can detect one without importing `io`."""


def as_numeric_array(name: str, values: ArrayLike) -> Array:
    """Return `values` as a numeric array, without copying if it is one. Masked, None and pd.NA become NaN."""
    try:
        if isinstance(values, np.ma.MaskedArray):
            values = np.ma.filled(values.astype(get_working_dtype(values.dtype)), np.nan)
        array = np.asarray(values)
        if array.dtype.kind == "O":
            if pandas := sys.modules.get("pandas"):
                array = np.where(pandas.isna(array), np.nan, array)
            array = array.astype(complex if any(isinstance(value, complex) for value in array.flat) else float)
    except (TypeError, ValueError) as error:
        reject_recording(name, values)
        raise WidrowError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biufc":
        raise WidrowError(f"{name} must contain numbers, not {array.dtype}; for a file, call widrow.read first")
    return array


def reject_recording(name: str, values: object) -> None:
    """Raise `WidrowError` if `values` is a `Recording` or an MNE object, which are not array-like."""
    if hasattr(values, "ch_names") and hasattr(values, "get_data"):
        raise WidrowError(
            f"{name} must be an array; pass its get_data().T, since only the primary of cancel may be an MNE object"
        ) from None
    if isinstance(values, RecordingBase):
        raise WidrowError(
            f'{name} must be an array, not a Recording; pass recording.data, or a channel as recording["name"]'
        ) from None


def as_signal(name: str, values: ArrayLike) -> Array:
    """Return `values` as an array of shape (samples,) or (samples, channels)."""
    array = as_numeric_array(name, values)
    if array.ndim not in (1, 2) or 0 in array.shape[1:]:
        raise WidrowError(f"{name} must have the shape (samples,) or (samples, channels), not {array.shape}")
    return array


def get_working_dtype(*dtypes: DType) -> DType:
    """Return the computation dtype: single precision only if all of `dtypes` are, complex if any is."""
    is_single_precision = all(dtype.char in "efF" for dtype in dtypes)
    if any(dtype.kind == "c" for dtype in dtypes):
        return np.dtype(np.complex64 if is_single_precision else np.complex128)
    return np.dtype(np.float32 if is_single_precision else np.float64)


def promote_to_complex_like(dtype: DType, other: DType) -> DType:
    """Return `dtype` with its precision unchanged, promoted to complex if `other` is complex."""
    return np.promote_types(dtype, np.complex64) if other.kind == "c" else dtype


def validate_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int; raise `WidrowError` unless it is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not minimum <= int(value) <= maximum:
        range_text = f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,}"
        raise WidrowError(f"{name} must be an integer {range_text}, not {value!r}")
    return int(value)


def validate_real(
    name: str, value: object, minimum: float = 0, maximum: float = math.inf, *, exclusive_minimum: bool = False
) -> float:
    """Return `value` as a float; raise `WidrowError` unless it is finite and from `minimum` to `maximum`.

    If `exclusive_minimum` is true, `minimum` itself is rejected.
    """
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum) or (exclusive_minimum and number == minimum):
        lower_bound_text = f"above {minimum:g}" if exclusive_minimum else f"of at least {minimum:g}"
        upper_bound_text = "" if maximum == math.inf else f" and at most {maximum:g}"
        raise WidrowError(f"{name} must be a number {lower_bound_text}{upper_bound_text}, not {value!r}")
    return number


def validate_choice(name: str, value: object, choices: Sequence[str]) -> str:
    """Return `value`; raise `WidrowError` unless it is in `choices`."""
    if not (isinstance(value, str) and value in choices):
        raise WidrowError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def validate_bool(name: str, value: object) -> bool:
    """Return `value` as a bool; raise `WidrowError` unless it is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise WidrowError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def validate_sampling_rate(fs: float | None) -> float | None:
    """Return `fs` as a positive float, or None if the sampling rate is unknown."""
    return None if fs is None else validate_real("fs", fs, exclusive_minimum=True)

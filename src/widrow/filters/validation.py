"""Validation of the weights, signal shapes and masks that users pass to a filter."""

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.validation import Array, as_numeric_array, get_working_dtype


def as_finite_array(name: str, values: ArrayLike) -> Array:
    """Return a floating-point copy of `values`, rejecting NaN and infinity."""
    array = as_numeric_array(name, values)
    if not np.isfinite(array).all():
        raise WidrowError(f"{name} must be finite, but contains NaN or infinity")
    return array.astype(get_working_dtype(array.dtype))


def validate_weights(weights: ArrayLike, taps: int) -> Array:
    """Return a copy of `weights` if it is finite and has `taps` rows."""
    array = as_finite_array("weights", weights)
    if array.shape[:1] != (taps,):
        raise WidrowError(f"weights has the shape {array.shape}, but must have a row for each of {taps} taps")
    return array


def validate_coefficient_shapes(
    weights: Array, bias: Array, weight_shape: tuple[int, ...], output_shape: tuple[int, ...]
) -> None:
    """Reject `weights` or a `bias` that does not match the `weight_shape` of one output and the `output_shape`."""
    expected_shape = (*weight_shape, *output_shape)
    if weights.shape != expected_shape:
        raise WidrowError(f"weights has the shape {weights.shape}, but these signals require {expected_shape}")
    if bias.shape not in ((), output_shape):
        raise WidrowError(f"bias has the shape {bias.shape}, but these signals require {output_shape}")


def validate_sample_shape(name: str, shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    """Reject a sample of the signal `name` whose `shape` differs from that of earlier samples."""
    if shape != expected_shape:
        raise WidrowError(
            f"a sample of {name} has the shape {shape}, but earlier samples had {expected_shape}; call reset()"
        )


def mask_desired(d: Array, learn: ArrayLike) -> Array:
    """Validate the mask `learn`, and return `d` with NaN where it is False, which disables adaptation there."""
    mask = as_numeric_array("learn", learn)
    if mask.shape not in ((), d.shape[:1], d.shape) or not ((mask == 0) | (mask == 1)).all():
        raise WidrowError(f"learn must contain only True or False, one for each of the {len(d)} samples of d")
    return np.where(mask.T, d.T, get_working_dtype(d.dtype).type(np.nan)).T

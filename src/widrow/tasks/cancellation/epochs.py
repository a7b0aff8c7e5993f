"""Epochs of shape (epochs, channels, times), which are cancelled as one recording with known discontinuities."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.validation import Array, as_numeric_array


def as_epochs(primary: ArrayLike, axis: int) -> Array | None:
    """Return `primary` as an array if it has three dimensions, and otherwise None."""
    if getattr(primary, "ndim", 3) != 3 or (epochs := as_numeric_array("primary", primary)).ndim != 3:
        return None
    if axis not in (-1, 2) or not epochs.size:
        raise WidrowError(
            f"primary has shape {epochs.shape} and axis={axis}; "
            "epochs must have the shape (epochs, channels, times), with axis=-1"
        )
    return epochs


def concatenate_epochs(epochs: Array) -> Array:
    """Return a row for each channel."""
    return epochs.swapaxes(0, 1).reshape(epochs.shape[1], -1)


def split_epochs(rows: Array, epoch_count: int) -> Array:
    """Invert `concatenate_epochs`."""
    return rows.reshape(len(rows), epoch_count, -1).swapaxes(0, 1)


def concatenate_references(reference: ArrayLike, primary_shape: tuple[int, ...]) -> Array:
    """Return a row for each reference. A single one may have the shape (epochs, times)."""
    array = as_numeric_array("reference", reference)
    epochs = array[:, np.newaxis] if array.ndim == 2 else array
    if epochs.shape[::2] != primary_shape[::2] or epochs.ndim != 3 or not epochs.size:
        epoch_count, _, epoch_length = primary_shape
        raise WidrowError(
            f"reference must have the shape ({epoch_count}, references, {epoch_length}), to match the primary's "
            f"epochs, not {array.shape}"
        )
    return concatenate_epochs(epochs)


def concatenate_masks(fit_mask: Any, primary_shape: tuple[int, ...]) -> Array:
    """Return one value for each concatenated sample, from a mask that broadcasts to (epochs, times)."""
    try:
        return np.broadcast_to(fit_mask, primary_shape[::2]).ravel()
    except ValueError:
        raise WidrowError(
            f"fit_mask has shape {np.shape(fit_mask)}, but must broadcast to (epochs, times) = {primary_shape[::2]}"
        ) from None

"""The contract between a model and a saved file, and validation of the values that a file supplies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from widrow.errors import WidrowError
from widrow.validation import Array

type Fields = dict[str, Any]

MAX_COUNT = 2**53  # counters are exact up to here, as integers and as doubles


class Checkpoint(NamedTuple):
    """An implementation's internal state. Any change to its order, sizes or meaning needs a new `layout` name."""

    layout: str
    state: Any


class ModelState(NamedTuple):
    """Everything that is saved of a model; docs/saving.md lists the fields."""

    params: Fields  # the constructor's arguments
    fitted_state: Fields  # what was learned, independent of the implementation
    checkpoint: Checkpoint | None = None

    def get_checkpoint_state(self, layout: str) -> Any:
        """Return the checkpoint's state if it has this `layout`, or None if the model must be warm-started."""
        return self.checkpoint.state if self.checkpoint and self.checkpoint.layout == layout else None


class Serializable(Protocol):
    """A model that `save` and `load` accept."""

    def _export_state(self) -> ModelState:
        """Return the model as numbers, text and arrays that share no mutable memory with it."""

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        """Construct a model, validating every size and index: the kernels do not check bounds."""


def validate_array(name: str, value: object, shape: Sequence[int | None], kinds: str = "f") -> Array:
    """Return `value` if it is an array of this `shape`, where None is any length, and of one of the dtype `kinds`."""
    if not isinstance(value, np.ndarray | np.generic):
        raise WidrowError(f"{name} must be an array, not {type(value).__name__}")
    if value.dtype.kind not in kinds:
        raise WidrowError(f"{name} must not have the dtype {value.dtype}")
    sizes = zip(value.shape, shape, strict=False)
    if value.ndim != len(shape) or any(expected not in (None, actual) for actual, expected in sizes):
        raise WidrowError(f"{name} must have the shape {tuple(shape)}, not {value.shape}".replace("None", "any"))
    return np.asarray(value)


def validate_finite_array(name: str, value: object, shape: Sequence[int | None], kinds: str = "f") -> Array:
    """Return `value` as `validate_array` does, and reject NaN and infinity too."""
    array = validate_array(name, value, shape, kinds)
    if not np.isfinite(array).all():
        raise WidrowError(f"{name} must be finite")
    return array


def restore_array(name: str, target: Array, value: object) -> None:
    """Copy `value` into `target`, whose shape it must have."""
    target[...] = validate_array(name, value, target.shape, "fc" if target.dtype.kind == "c" else "f")


def validate_index(name: str, value: Any, stop: float, start: float = 0) -> int:
    """Return `value` as an int in `range(start, stop)`. Kernels hold some indices as floating-point numbers."""
    if not (math.isfinite(value) and start <= value < stop and value == int(value)):
        raise WidrowError(f"{name} must be an integer from {start} to {stop - 1}, not {value}")
    return int(value)

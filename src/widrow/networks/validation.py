"""Validation of data and options for the networks: scikit-learn's checks, raising `WidrowError`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import assert_all_finite
from sklearn.utils.validation import check_is_fitted, validate_data

from widrow.errors import WidrowError
from widrow.labels import format_labels, get_channel_labels, is_pandas_object
from widrow.validation import Array, as_numeric_array, reject_recording, validate_integer

_FLOAT_DTYPES = (np.float64, np.float32)


class _ElementTypeError(WidrowError, TypeError):
    """An element has an unusable type. scikit-learn's estimator checks require this to be a `TypeError`."""


@contextlib.contextmanager
def translate_sklearn_errors() -> Iterator[None]:
    """Re-raise a `ValueError` or `TypeError` from scikit-learn's checks as `WidrowError`."""
    try:
        yield
    except ValueError as error:
        raise WidrowError(str(error)) from None
    except TypeError as error:
        raise _ElementTypeError(f"X must contain numbers, and y numbers or labels of one type: {error}") from None


@contextlib.contextmanager
def rollback_on_failure(network: Any, *, reset: bool) -> Iterator[None]:
    """Restore `network` if training fails or is interrupted. With `reset`, first delete its fitted attributes."""
    saved_attributes = vars(network).copy()
    if reset:
        for name in saved_attributes:
            if name.endswith("_"):
                delattr(network, name)
    try:
        yield
    except BaseException:
        network.__dict__ = saved_attributes
        raise


def validate_training_data(network: Any, x: ArrayLike, y: ArrayLike, **options: bool) -> tuple[Array, Array]:
    """Return inputs and targets as arrays. The caller must check that `x` is finite, which its own pass may do."""
    reject_recording("X", x)
    require_unmasked(x, y)
    if np.isscalar(y):
        raise WidrowError(f"y must contain a value for each row of X, not the scalar {y!r}")
    reset = not hasattr(network, "n_features_in_")
    _validate_columns(network, x, reset=reset)
    _reject_missing_labels(y)
    with translate_sklearn_errors():
        x, y = validate_data(network, x, y, reset=reset, dtype=_FLOAT_DTYPES, ensure_all_finite=False, **options)
    return np.asarray(x), np.asarray(y)


def validate_inputs(network: Any, x: ArrayLike, *, reset: bool = False) -> Array:
    """Return `x` as a finite array. It must match the fitted network, unless `reset` records its columns instead."""
    if not reset:
        check_is_fitted(network)
    reject_recording("X", x)
    require_unmasked(x)
    _validate_columns(network, x, reset=reset)
    with translate_sklearn_errors():
        rows = np.asarray(validate_data(network, x, reset=reset, dtype=_FLOAT_DTYPES, ensure_all_finite=False))
    require_finite(rows)
    return rows


def _validate_columns(network: Any, x: Any, *, reset: bool) -> None:
    """Reject times, which would become numbers in an arbitrary unit, and columns that differ from those in training."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "mM":
        raise WidrowError(f"X has the dtype {x.dtype}; convert the times to numbers, such as days since a fixed date")
    if (labels := get_channel_labels(x)) is None:
        return
    if any(dtype.kind in "mM" for dtype in set(x.dtypes)):
        name = next(label for label, dtype in x.dtypes.items() if dtype.kind in "mM")
        raise WidrowError(f"the column {name!r} of X contains times; drop it, or convert it to numbers such as days")
    expected_labels = labels if reset else list(getattr(network, "feature_names_in_", labels))
    if labels != expected_labels and set(labels) == set(expected_labels):
        raise WidrowError(
            "The feature names should match those that were passed during fit.\n"
            "Feature names must be in the same order as they were in fit.\n"  # the text that scikit-learn checks for
            f"X has {format_labels(labels)}, not {format_labels(expected_labels)}; pass X[network.feature_names_in_]"
        )


def _reject_missing_labels(y: Any) -> None:
    """Reject None, NaN and pd.NA among labels, which NumPy would convert to text or fail to sort."""
    if not (isinstance(y, list | tuple | np.ndarray) or is_pandas_object(y)):
        return
    labels = np.asarray(y, object if isinstance(y, list | tuple) else None)
    if labels.dtype.kind != "O":
        return
    import pandas as pd

    is_missing = pd.isna(labels)
    if is_missing.any():
        raise WidrowError(
            f"y is missing (None or NaN) in row {np.argwhere(is_missing)[0, 0]}; drop the rows with no target"
        )


def require_unmasked(*arrays: ArrayLike) -> None:
    """Reject masked entries, because scikit-learn would ignore the mask."""
    if any(isinstance(array, np.ma.MaskedArray) and np.ma.is_masked(array) for array in arrays):
        raise WidrowError("X or y has masked entries; drop those rows or fill them in")


def require_finite(x: Array) -> None:
    """Reject NaN and infinity, naming the first such element."""
    try:
        assert_all_finite(x)
    except ValueError:
        row, column = np.argwhere(~np.isfinite(x))[0]
        raise WidrowError(
            f"X[{row}, {column}] is {x[row, column]}; drop or fill in the rows that contain NaN or infinity"
        ) from None


def select_weighted_rows(x: Array, y: Array, sample_weight: ArrayLike | None) -> tuple[Array, Array, Array | None]:
    """Return the rows whose weight is not zero, and their weights."""
    if sample_weight is None:
        return x, y, None
    weights = as_numeric_array("sample_weight", sample_weight).astype(float)
    if weights.shape not in ((), (len(x),)):
        raise WidrowError(f"sample_weight has the shape {weights.shape}, but X has {len(x)} rows")
    if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
        raise WidrowError("sample_weight must be finite and not negative, and at least one weight must not be zero")
    weights = np.full(len(x), weights)
    if weights.all():
        return x, y, weights
    require_finite(x)  # before rows are dropped, so that the error has the caller's row index
    return x[weights > 0], y[weights > 0], weights[weights > 0]


def validate_count_or_auto(name: str, value: object) -> int | None:
    """Return a positive integer, or None for "auto"."""
    return None if isinstance(value, str) and value == "auto" else validate_integer(f'{name}, unless "auto",', value, 1)


def resolve_seed(random_state: Any) -> int:
    """Return a seed for NumPy's generators. None means 0, so that default results are reproducible."""
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    return 0 if random_state is None else validate_integer("random_state", random_state, 0, 2**32 - 1)


def get_input_names(network: Any) -> list[str]:
    """Return the column names, or x0, x1, ... if the columns were unnamed."""
    return list(getattr(network, "feature_names_in_", [f"x{k}" for k in range(network.n_features_in_)]))

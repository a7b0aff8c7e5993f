"""Matching pandas objects by label: columns by name, and rows by time. Other arguments pass through unchanged."""

import contextlib
import re
import sys
from collections.abc import Hashable, Sequence
from typing import Any, Literal

import numpy as np

from widrow.errors import WidrowError
from widrow.validation import as_signal, validate_integer

_TIME_INDEX_TYPES = {"date", "datetime", "datetime64", "period", "timedelta", "timedelta64"}
_TIME_INDEX_NAME = re.compile(r"(?i)t|year|time(stamp)?(?![a-z]).*")
_MIN_SHARED_FRACTION = 0.9  # of the sparser index, within the range of times that both cover
_MAX_LISTED_LABEL_COUNT = 8


def is_pandas_object(values: object) -> bool:
    """Return whether `values` is a Series or a DataFrame."""
    pandas = sys.modules.get("pandas")  # no pandas object can exist unless pandas is already imported
    return pandas is not None and isinstance(values, pandas.Series | pandas.DataFrame)


def format_labels(labels: Sequence[Hashable]) -> str:
    """Return text such as "[a, b]", or for many labels the first and last ones."""
    if len(labels) <= _MAX_LISTED_LABEL_COUNT:
        return f"[{', '.join(map(str, labels))}]"
    return f"[{labels[0]}, {labels[1]}, ..., {labels[-1]}] ({len(labels):,} labels)"


def find_label_order(
    name: str, labels: Sequence[Hashable] | None, expected_labels: Sequence[Hashable] | None
) -> list[int] | None:
    """Return the index in `labels` of each expected label, or None if the columns are to be matched by position.

    That is so if either side has no labels or only pandas' default numbers, or if there is a single column.
    """
    if labels is None or expected_labels is None:
        return None
    labels, expected_labels = list(labels), list(expected_labels)
    if labels == expected_labels or len(labels) == len(expected_labels) == 1:
        return None
    index_by_label = {label: index for index, label in enumerate(labels)}
    order = [index_by_label[label] for label in expected_labels if label in index_by_label]
    if len(set(order)) == len(expected_labels) and len(index_by_label) == len(labels):
        return order
    if list(range(len(expected_labels))) in (labels, expected_labels):
        return None
    raise WidrowError(
        f"{name} has the columns {format_labels(labels)}, but {format_labels(expected_labels)} are expected; "
        "rename or select the columns"
    )


def get_channel_labels(values: Any, axis: int = 0) -> list[Hashable] | None:
    """Return the labels of a DataFrame's channels, with time along `axis`; None for any other object."""
    return list(values.axes[1 - get_time_axis(values, axis)]) if is_pandas_object(values) and values.ndim == 2 else None


def select_channels_by_label(name: str, values: Any, labels: Sequence[Hashable] | None, axis: int = 0) -> Any:
    """Return the channels of a DataFrame that have these `labels`, in that order."""
    order = find_label_order(name, get_channel_labels(values, axis), labels)
    return values if order is None else values.take(order, axis=1 - get_time_axis(values, axis))


def sort_by_time(values: Any, axis: int = 0) -> Any:
    """Return a Series or DataFrame with a time index in chronological order."""
    order = _find_time_order(values, axis)
    return values if order is None else values.take(order, axis=get_time_axis(values, axis))


def _find_time_order(values: Any, axis: int) -> Any:
    """Return the indices that sort `values` by their time index, or None if there is none or they are in order."""
    times = _parse_time_index(values.axes[get_time_axis(values, axis)]) if is_pandas_object(values) else None
    if times is None or times.dropna().is_monotonic_increasing:
        return None
    if times.dropna().is_monotonic_decreasing:
        return np.arange(len(times))[::-1]
    # Sorting repeated times, as at the end of daylight saving time, would interleave two runs of samples.
    return times.argsort() if times.is_unique and not times.hasnans else None


def align_by_index(
    names: tuple[str, str], first: Any, second: Any, axis: int = 0, join: Literal["left", "outer"] = "outer"
) -> tuple[Any, Any]:
    """Return two signals in chronological order, with equal labels in equal rows. An absent time becomes a gap.

    With `join="left"` the rows are those of `first`. If only one signal is labelled, they are paired by position, and
    both are sorted by its times.
    """
    if not is_pandas_object(second):
        return sort_by_time(first, axis), _sort_like(names[1], second, first, axis)
    if not is_pandas_object(first):
        return _sort_like(names[0], first, second, axis), sort_by_time(second, axis)
    first_axis, second_axis = (get_time_axis(values, axis) for values in (first, second))
    first_index, second_index = first.axes[first_axis], second.axes[second_axis]
    if not first_index.equals(second_index):
        index = _join_indexes(first_index, second_index)
        if index is None:
            raise WidrowError(
                f"the index of {names[0]}, {format_labels(first_index)}, does not match that of {names[1]}, "
                f"{format_labels(second_index)}; give both the same index, or pass .to_numpy() to pair them by position"
            )
        index = first_index if join == "left" else index
        first, second = first.reindex(index, axis=first_axis), second.reindex(index, axis=second_axis)
    return sort_by_time(first, axis), sort_by_time(second, axis)


def _sort_like(name: str, values: Any, labelled: Any, axis: int) -> Any:
    """Return unlabelled `values` in the order that sorts `labelled`, if they have the same length."""
    if values is None or (order := _find_time_order(labelled, axis)) is None:
        return values
    signal = as_signal(name, values)
    time_axis = get_time_axis(signal, axis)
    return signal.take(order, time_axis) if signal.shape[time_axis] == len(order) else signal


def get_time_axis(values: Any, axis: int) -> int:
    return 0 if values.ndim == 1 else validate_integer("axis", axis, -2, 1) % 2


def _join_indexes(first: Any, second: Any) -> Any:
    """Return the union of two indexes, or None unless they are permutations or times on a common grid."""
    if not (first.is_unique and second.is_unique):
        return None
    shared = first.intersection(second)
    if len(shared) == len(first) == len(second):
        return first
    # Row numbers that differ may be an intended shift or the result of reset_index, so they are not aligned.
    if shared.empty or _parse_time_index(first) is None or _parse_time_index(second) is None:
        return None
    start, stop = max(first.min(), second.min()), min(first.max(), second.max())
    overlap_count = min(((index >= start) & (index <= stop)).sum() for index in (first, second))
    return first.union(second) if len(shared) >= _MIN_SHARED_FRACTION * overlap_count else None


def _parse_time_index(index: Any) -> Any:
    """Return `index` as sortable times, or None if it does not contain times."""
    if index.inferred_type in _TIME_INDEX_TYPES:
        return index
    if index.inferred_type == "string":
        with contextlib.suppress(ValueError):
            return sys.modules["pandas"].to_datetime(index, format="ISO8601", utc=True)
    is_numeric = index.inferred_type in ("integer", "floating")
    return index if is_numeric and _TIME_INDEX_NAME.fullmatch(str(index.name)) else None

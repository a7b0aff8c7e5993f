"""Validation of `events`."""

from typing import Literal

import numpy as np

from widrow.errors import WidrowError
from widrow.validation import Array

MIN_EVENT_COUNT = 8  # a template of n events takes 1 / n of the power of the signal of interest with it
_MIN_HEARTBEAT_RATE_HZ = 50
_MIN_INTERVAL_SAMPLES = 4
_MAX_LISTED_VALUE_COUNT = 3

# "auto", or increasing sample indices.
type Events = Literal["auto"] | Array


def resolve_events(events: object, sample_count: int, fs: float | None, **conflicting_options: object) -> Events | None:
    """Return "auto", or the distinct indices in increasing order. None of `conflicting_options` may be set."""
    if events is None:
        return None
    for name, value in conflicting_options.items():
        if value:
            raise WidrowError(f"events cannot be combined with {name}; remove the events in a separate call first")
    if isinstance(events, str):
        if events != "auto":
            raise WidrowError(f'events must be "auto" or an array of sample indices, got {events!r}')
        if not fs:
            raise WidrowError('events="auto" requires the sampling rate', parameter="fs")
        if fs < _MIN_HEARTBEAT_RATE_HZ:
            raise WidrowError(
                f'events="auto" requires fs of at least {_MIN_HEARTBEAT_RATE_HZ} Hz, got {fs:g}; '
                "pass the events' sample indices instead"
            )
        return "auto"
    values = _as_vector(events)
    if len(invalid := values[~np.isfinite(values) | (values != np.round(values))]):
        raise WidrowError(
            f"events must be integer sample indices, got {format_values(invalid)}; "
            "for times in seconds, pass np.round(times * fs)"
        )
    if len(invalid := values[(values < 0) | (values >= sample_count)]):
        raise WidrowError(
            f"events must be sample indices from 0 to {sample_count - 1}, got {format_values(invalid)}; "
            "count them from the primary's first sample, and omit those outside it"
        )
    indices = np.unique(values.astype(np.int64))
    if len(indices) < MIN_EVENT_COUNT:
        raise WidrowError(
            f"events must contain at least {MIN_EVENT_COUNT} distinct indices, got {indices.tolist()}; "
            "use a longer recording"
        )
    if np.median(np.diff(indices)) < _MIN_INTERVAL_SAMPLES:
        raise WidrowError(
            f"most events must be at least {_MIN_INTERVAL_SAMPLES} samples apart, got {format_values(indices)}; "
            "pass one index for each event, such as the first sample of each trigger pulse"
        )
    return indices


def reject_live_events(events: object) -> None:
    if events is not None:
        raise WidrowError(
            "events is offline only, since a template is fitted to later samples too; "
            "use widrow.cancel(recording, events=...) without live=True"
        )


def _as_vector(events: object) -> Array:
    try:
        values = np.asarray(events)
    except ValueError:  # a ragged sequence
        values = np.asarray(events, object)
    if values.ndim == 2 and 1 in values.shape:
        values = values.ravel()
    if values.ndim != 1 or values.dtype.kind not in "iuf":
        raise WidrowError(
            f'events must be "auto" or a 1-D array of integer sample indices, got shape {values.shape} and dtype '
            f"{values.dtype}; for a mask pass np.flatnonzero(mask), and for a table its column of indices"
        )
    return values


def format_values(values: Array) -> str:
    """List the first few of `values`."""
    text = ", ".join(f"{value:.12g}" for value in values[:_MAX_LISTED_VALUE_COUNT].tolist())
    omitted_count = len(values) - _MAX_LISTED_VALUE_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text

"""Exact least squares on a Dask array: workers reduce their chunks to sufficient statistics, which are then merged."""

import copy
import importlib
import itertools
from typing import Any

import numpy as np
from sklearn.base import clone

from widrow.errors import WidrowError

_MERGE_FAN_IN = 8  # fits merged by each task of the tree reduction


def is_dask_array(values: object) -> bool:
    return hasattr(values, "__dask_graph__") and hasattr(values, "rechunk")


def fit_chunks(network: Any, x: Any, y: Any, weights: Any) -> Any:
    """Return a copy of `network`, trained on all the rows."""
    dask = importlib.import_module("dask")
    dask_array = importlib.import_module("dask.array")
    if network.solver == "widrow-hoff":
        raise WidrowError("solver='widrow-hoff' processes rows sequentially; for a Dask array use solver='auto'")
    if x.ndim != 2:
        raise WidrowError(f"X must have the shape (rows, inputs), not {x.shape}")
    x = _resolve_chunk_sizes(x)
    if weights is None or np.ndim(weights) == 0:
        weights = dask_array.full(len(x), 1.0 if weights is None else weights, chunks=x.chunks[:1])
    delayed_chunks = []
    for name, values in (("X", x), ("y", y), ("sample_weight", weights)):
        values = _resolve_chunk_sizes(dask_array.asarray(values))
        if values.shape[:1] != x.shape[:1]:
            raise WidrowError(f"{name} has the shape {values.shape}, but X has {len(x)} rows")
        delayed_chunks.append(values.rechunk((x.chunks[0], *values.shape[1:])).to_delayed().ravel())
    chunk_fits = [dask.delayed(_fit_chunk)(clone(network), *chunk) for chunk in zip(*delayed_chunks, strict=True)]
    while len(chunk_fits) > 1:
        chunk_fits = [
            dask.delayed(_merge_fits)(*batch) for batch in itertools.batched(chunk_fits, _MERGE_FAN_IN, strict=False)
        ]
    merged_fit = chunk_fits[0].compute()
    if merged_fit is None:
        raise WidrowError("X has no rows with a positive sample_weight")
    return merged_fit


def _resolve_chunk_sizes(values: Any) -> Any:
    """Compute the chunk sizes if they are unknown, as they are after filtering or conversion from a DataFrame."""
    return values.copy().compute_chunk_sizes() if np.isnan(values.shape).any() else values


def _fit_chunk(network: Any, x: Any, y: Any, weights: Any) -> Any:
    if not weights.any():
        return None
    try:
        return clone(network).partial_fit(x, y, None if (weights == 1).all() else weights)
    except WidrowError as error:
        raise WidrowError(f"in one chunk of the Dask array, {error}") from None


def _merge_fits(*chunk_fits: Any) -> Any:
    """Merge the fits into a copy. The arguments are not modified, because Dask may reuse them."""
    merged_fit = None
    for chunk_fit in chunk_fits:
        if chunk_fit is not None:
            merged_fit = merged_fit.merge(chunk_fit) if merged_fit else copy.deepcopy(chunk_fit)
    return merged_fit

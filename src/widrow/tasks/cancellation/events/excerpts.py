"""Excerpts from the rest of the recording, for a segment that has too few events to give a template."""

from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.events.arguments import MIN_EVENT_COUNT
from widrow.tasks.cancellation.sources import SampleSource, read_block
from widrow.validation import Array

_PREFERRED_EVENT_COUNT = 32
_MAX_ELEMENT_COUNT = 2**23  # samples times channels of all excerpts


class JoinedExcerpts(NamedTuple):
    """Excerpts with gaps between them."""

    samples: Array
    indices: Array  # in `samples`, of every event that reaches an excerpt; the first and last may be outside
    block_rows: slice


def join_excerpts(
    block: Array, start: int, source: SampleSource | None, indices: Array, interval: int, max_lag: int
) -> JoinedExcerpts | None:
    """Join `block`, which begins at sample `start`, with the nearest of the events at `indices` in `source`.

    Return None if no event is within `max_lag` of the block, or if there are too few.
    """
    stop = start + len(block)
    distances = np.maximum(np.maximum(start - indices, indices - stop + 1), 0)
    if distances.min() >= max_lag:
        return None
    event_count = np.clip(_MAX_ELEMENT_COUNT // (4 * max_lag * block.shape[1]), MIN_EVENT_COUNT, _PREFERRED_EVENT_COUNT)
    nearest = np.argsort(distances, kind="stable")[:event_count]
    outside = indices[nearest[distances[nearest] > 0]].tolist()
    if source is None and np.count_nonzero(distances == 0) < MIN_EVENT_COUNT:
        return None
    spans = [(start, stop), *((index - interval, index + interval) for index in outside if source is not None)]
    pieces, joined_indices, block_rows, length = [], [], slice(0), 0
    for first, last in _merge_spans(spans, 2 * max_lag):
        is_block = (first, last) == (start, stop)
        piece = block if is_block or source is None else read_block(source, first, last).copy()
        if first <= start < last:
            block_rows = slice(length + start - first, length + stop - first)
            if not is_block:
                piece[start - first : stop - first] = block
        joined_indices.append(indices[(indices > first - max_lag) & (indices < last + max_lag)] + length - first)
        pieces += [piece, np.full((2 * max_lag, block.shape[1]), np.nan, block.dtype)]
        length += len(piece) + 2 * max_lag
    return JoinedExcerpts(np.concatenate(pieces[:-1]), np.concatenate(joined_indices), block_rows)


def _merge_spans(spans: list[tuple[int, int]], min_distance: int) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(spans):
        if merged and first < merged[-1][1] + min_distance:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return merged

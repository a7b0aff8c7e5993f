"""Slicing a recording into blocks of bounded size, and the options for writing them."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from widrow.validation import Array

_BLOCK_ELEMENT_COUNT = 2**19


class WriteOptions(NamedTuple):
    """Options for how a writer stores samples, where the format supports more than one way."""

    sample_format: str | None = None  # overrides the sample format of the input
    rate_changed: bool = False  # `fs` was changed after reading, so the input's time column is invalid
    clip: bool = False  # clip samples outside the range of the input's format and add a note, instead of raising


def get_block_length(channel_count: int) -> int:
    """Return the number of samples per block for `channel_count` channels."""
    return max(1, _BLOCK_ELEMENT_COUNT // max(1, channel_count))


def iter_block_slices(stop: int, channel_count: int, start: int = 0) -> Iterator[slice]:
    """Return an iterator of block slices that cover the samples from `start` to `stop`."""
    block_length = get_block_length(channel_count)
    return (slice(first, min(first + block_length, stop)) for first in range(start, stop, block_length))


def concatenate_blocks(
    blocks: Iterable[Array], sample_count: int, dtype: DTypeLike | None = None, order: Literal["C", "F"] = "C"
) -> Array:
    """Copy `blocks` into the first rows of an array of `sample_count` rows, for formats that cannot be streamed."""
    data = np.empty((0, 0))
    filled_count = 0
    for block in blocks:
        if not filled_count:
            data = np.empty((sample_count, block.shape[1]), dtype or block.dtype, order)
        data[filled_count : filled_count + len(block)] = block
        filled_count += len(block)
    return data

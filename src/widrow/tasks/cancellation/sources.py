"""Block-wise reading of sliceable signals, and their single-pass statistics."""

import copy
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from widrow.kernels.moments import accumulate_moments
from widrow.tasks.cancellation.engine import FLAT_TOLERANCE, make_identical_reference_error
from widrow.validation import Array, DType, get_working_dtype

_BLOCK_ELEMENT_COUNT = 2**20  # samples times channels


class SampleSource(Protocol):
    """An array or file whose samples can be read repeatedly, by slicing along the time axis."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(samples, channels)."""

    @property
    def dtype(self) -> DType: ...

    def __getitem__(self, rows: slice, /) -> Array: ...


def read_block(source: SampleSource, start: int, stop: int, fill_value: float = np.nan) -> Array:
    """Return rows `start` to `stop` in the working dtype, with `fill_value` for rows outside `source`."""
    sample_count = source.shape[0]
    dtype = get_working_dtype(source.dtype)
    if 0 <= start <= stop <= sample_count:
        return np.asarray(source[start:stop], dtype)
    block = np.full((stop - start, source.shape[1]), fill_value, dtype)
    clipped_start, clipped_stop = max(start, 0), min(stop, sample_count)
    if clipped_start < clipped_stop:
        block[clipped_start - start : clipped_stop - start] = source[clipped_start:clipped_stop]
    return block


def iter_block_ranges(
    sample_count: int, channel_count: int, max_block_size: int = _BLOCK_ELEMENT_COUNT
) -> Iterator[tuple[int, int]]:
    """Return the (start, stop) sample indices of consecutive blocks."""
    block_size = min(max(_BLOCK_ELEMENT_COUNT // channel_count, 1), max_block_size)
    return ((start, min(start + block_size, sample_count)) for start in range(0, sample_count, block_size))


class RunningMoments:
    """Each channel's mean and spread over its finite samples."""

    def __init__(self, channel_count: int, dtype: DType) -> None:
        self.count, self._deviation_norm = np.zeros((2, channel_count))
        self.mean: Array = np.zeros(channel_count, complex if dtype.kind == "c" else float)

    def add_block(self, block: Array) -> None:
        accumulate_moments(block, self.count, self.mean, self._deviation_norm)

    def select(self, indices: Sequence[int]) -> RunningMoments:
        """Return the moments of the channels at `indices`."""
        selected = copy.copy(self)
        vars(selected).update((name, values[indices]) for name, values in vars(self).items())
        return selected

    @property
    def std(self) -> Array:
        return np.asarray(self._deviation_norm / np.sqrt(np.maximum(self.count, 1)))

    @property
    def is_flat(self) -> Array:
        """For each channel, whether it is constant up to rounding error."""
        return np.asarray(self.std <= FLAT_TOLERANCE * np.abs(self.mean))


class InputMoments(NamedTuple):
    primary: RunningMoments
    reference: RunningMoments


def compute_input_moments(primary: SampleSource, reference: SampleSource) -> InputMoments:
    """Return the moments of both signals. Raise `WidrowError` if a reference equals a channel of `primary`.

    If `reference` is `primary` itself, each channel is a reference only for the others.
    """
    moments = InputMoments(*(RunningMoments(source.shape[1], source.dtype) for source in (primary, reference)))
    identical_pairs: list[list[int]] | None = None
    for start, stop in iter_block_ranges(primary.shape[0], primary.shape[1] + reference.shape[1]):
        d, x = read_block(primary, start, stop), read_block(reference, start, stop)
        moments.primary.add_block(d)
        moments.reference.add_block(x)
        if identical_pairs is None:
            is_equal = (d[0, :, None] == x[0]) | np.isnan(d[0, :, None])
            identical_pairs = np.argwhere(np.triu(is_equal, 1) if reference is primary else is_equal).tolist()
        identical_pairs = [
            [channel_index, reference_index]
            for channel_index, reference_index in identical_pairs
            if np.array_equal(d[:, channel_index], x[:, reference_index], equal_nan=True)
        ]
    for channel_index, reference_index in identical_pairs or ():
        if not moments.primary.is_flat[channel_index]:
            raise make_identical_reference_error(channel_index, reference_index)
    return moments

"""Suppression of the residual in the blocks of a complete recording, without latency."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from widrow.tasks.cancellation.engine import Engine
from widrow.tasks.cancellation.sources import SampleSource, read_block
from widrow.tasks.cancellation.suppressor.stream import ResidualSuppressor, get_suppressor_latency
from widrow.validation import Array

_PRIMING_SECONDS = 10  # processed twice, so that the model has converged at the first sample
_PAUSE_SECONDS = 1  # between those passes; empties the history of the far end
_MAX_UNSHIFTED_DELAY_SECONDS = 0.5


def iter_suppressed_blocks(
    engine: Engine, reference: SampleSource, reference_indices: Sequence[Sequence[int]] | None, fs: float
) -> Iterator[tuple[Array, Array]]:
    """Yield the blocks of `engine`, with the residual echo added to the interference.

    `reference_indices` lists the references of each channel, unless every channel uses all of them.
    """
    blocks, latency = iter(engine), get_suppressor_latency(fs)
    first_block = next(blocks)
    all_indices = [range(reference.shape[1])] * first_block[0].shape[1]
    channels = [
        _ChannelRun(reference, list(indices), path.delay, fs)
        for indices, path in zip(reference_indices or all_indices, engine.paths, strict=True)
    ]
    for channel, primary, interference in zip(channels, first_block[0].T, first_block[1].T, strict=True):
        channel.prime(primary[: int(_PRIMING_SECONDS * fs)], interference[: int(_PRIMING_SECONDS * fs)])
    flush_block = np.full((latency, len(channels)), np.nan, first_block[0].dtype)
    blocks = itertools.chain([first_block], blocks, [(flush_block, flush_block)])
    del first_block
    start, pending = 0, flush_block[:0]
    for primary, interference in blocks:
        cleaned = np.column_stack(
            [run.process(primary[:, k], interference[:, k], start) for k, run in enumerate(channels)]
        )
        cleaned = cleaned[max(latency - start, 0) :]
        start += len(primary)
        delayed, pending = np.split(np.concatenate([pending, primary]), [len(cleaned)])
        if len(delayed):
            with np.errstate(invalid="ignore"):  # an infinite sample is a gap
                cleaned = delayed - cleaned
            yield delayed, cleaned


class _ChannelRun:
    """One channel's suppressor, with its references shifted so that they lead the echo by under a second."""

    def __init__(self, reference: SampleSource, indices: list[int], path_delay: int, fs: float) -> None:
        self._reference, self._indices, self._fs = reference, indices, fs
        self._shift = 0 if 0 <= path_delay <= _MAX_UNSHIFTED_DELAY_SECONDS * fs else path_delay
        self._suppressor = ResidualSuppressor(fs, len(indices), is_live=False)

    def process(self, primary: Array, interference: Array, start: int) -> Array:
        reference = read_block(self._reference, start - self._shift, start - self._shift + len(primary))
        with np.errstate(invalid="ignore"):
            cleaned = np.subtract(primary, interference, dtype=float)
        return self._suppressor.process(primary, cleaned, reference[:, self._indices])

    def prime(self, primary: Array, interference: Array) -> None:
        self.process(primary, interference, 0)
        pause = np.full(int(_PAUSE_SECONDS * self._fs), np.nan)
        self._suppressor.process(pause, pause, pause)

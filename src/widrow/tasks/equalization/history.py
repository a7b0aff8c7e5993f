"""A buffer of the most recent received samples and training symbols."""

import math
from dataclasses import dataclass, replace

import numpy as np

from widrow.tasks.equalization.resampling import LOOKAHEAD_SAMPLES, SyncTrack
from widrow.validation import Array

_DISCARD_BATCH_SYMBOLS = 1024  # amortises the cost of the copy over many short chunks


@dataclass
class SymbolHistory:
    """Symbol indices count from the start of the stream. The arrays are replaced, never modified in place."""

    samples_per_symbol: int  # in the rows of `get_received`
    samples: Array
    first_symbol_index: int  # the index of `samples[0]` in the stream, divided by `samples_per_symbol`
    training_symbols: Array  # NaN where a symbol is unknown
    first_training_index: int
    track: SyncTrack | None = None  # if set, the symbols are resampled from `samples`

    @classmethod
    def create_empty(cls, samples_per_symbol: int, padding_symbols: int) -> SymbolHistory:
        """Return a history with `padding_symbols` symbols of NaN before index 0."""
        padding = np.full(padding_symbols * samples_per_symbol, np.nan, np.float32)
        return cls(samples_per_symbol, padding, -padding_symbols, np.empty(0, np.complex64), 0)

    @property
    def first_sample_index(self) -> int:
        """The index of `samples[0]` in the stream."""
        return self.first_symbol_index * self.samples_per_symbol

    @property
    def symbol_count(self) -> int:
        """The number of complete symbols received since the start of the stream."""
        if self.track:
            return max(self.track.count_symbols(self.first_sample_index + len(self.samples) - LOOKAHEAD_SAMPLES), 0)
        return self.first_symbol_index + len(self.samples) // self.samples_per_symbol

    def get_position(self, symbol_index: int) -> float:
        """Return the sample index in the stream at which a symbol starts."""
        return self.track.get_position(symbol_index) if self.track else symbol_index * self.samples_per_symbol

    def truncate(self, symbol_index: int) -> SymbolHistory:
        """Return a view with only the samples that have arrived, in any chunking, when that symbol starts."""
        stop = math.floor(self.get_position(symbol_index)) + (LOOKAHEAD_SAMPLES - 1 if self.track else 0)
        return replace(self, samples=self.samples[: max(stop - self.first_sample_index, 0)])

    def append_samples(self, samples: Array) -> None:
        """Append the next `samples` of the stream."""
        if len(samples):
            self.samples = np.concatenate([self.samples, samples])

    def set_training(self, start: int, training_symbols: Array) -> None:
        """Replace the training from symbol `start` onwards."""
        previous = self.training_symbols[: start - self.first_training_index]
        padding = np.full(start - self.first_training_index - len(previous), np.nan, np.complex64)
        self.training_symbols = np.concatenate([previous, padding, training_symbols])

    def discard_before(self, received_index: int, training_index: int) -> None:
        """Discard the samples before symbol `received_index`, and the training before symbol `training_index`."""
        margin = LOOKAHEAD_SAMPLES if self.track else 0
        first_kept = int(self.get_position(received_index) - margin) // self.samples_per_symbol
        stale_count = first_kept - self.first_symbol_index
        if stale_count > _DISCARD_BATCH_SYMBOLS:
            self.samples = self.samples[stale_count * self.samples_per_symbol :].copy()
            self.first_symbol_index = first_kept
        stale_count = training_index - self.first_training_index
        if stale_count > 0:
            self.training_symbols = self.training_symbols[stale_count:]
            self.first_training_index = training_index

    def get_received(self, start: int, stop: int) -> Array:
        """Return the samples of symbols `start` to `stop`, with one row per symbol."""
        if self.track:
            return self.track.resample(self.samples, start, stop, self.samples_per_symbol, self.first_sample_index)
        start_sample = (start - self.first_symbol_index) * self.samples_per_symbol
        stop_sample = (stop - self.first_symbol_index) * self.samples_per_symbol
        return self.samples[start_sample:stop_sample].reshape(-1, self.samples_per_symbol)

    def get_training(self, start: int, stop: int) -> Array:
        """Return the training symbols from `start` to `stop`; the result is shorter if the training ends earlier."""
        start, stop = start - self.first_training_index, stop - self.first_training_index
        symbols = self.training_symbols[max(start, 0) : max(stop, 0)]
        return np.append(np.full(-start, np.nan, np.complex64), symbols) if start < 0 and len(symbols) else symbols

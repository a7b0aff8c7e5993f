"""`SyncTrack`: the sampling instants and carrier phase of a signal's symbols, and resampling to them."""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from widrow.tasks.equalization.sync_kernels import (
    INTERPOLATOR_TAP_COUNT,
    POSITION_FRACTION_BITS,
    TABLE_INDEX_BITS,
    interpolate_blocks,
)
from widrow.tasks.equalization.tracking import MAX_SAMPLE_MAGNITUDE
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS, deinterleave_samples
from widrow.validation import Array

LOOKAHEAD_SAMPLES = INTERPOLATOR_TAP_COUNT // 2 + 1
_PASSBAND = 0.34  # cycles per sample: a roll-off of 0.35 at 2 samples per symbol


@dataclass(frozen=True)
class SyncTrack:
    """Two piecewise linear functions of the symbol index, with a knot every `BLOCK_SYMBOLS` symbols.

    Beyond the knots, both continue with their nearest slope. The arrays are never modified in place.
    """

    first_symbol: int  # the index of the first knot, a multiple of BLOCK_SYMBOLS
    positions: Array  # the sample index at which each knot's symbol period starts
    phases: Array  # of the carrier, in radians
    center: complex  # the resampler's input is `(sample - center) * gain`
    gain: float

    @classmethod
    def create_uniform(cls, period: float, center: complex = 0, gain: float = 1) -> SyncTrack:
        """Return a track with `period` samples per symbol from sample 0, and no carrier."""
        return cls(0, np.array([0.0, BLOCK_SYMBOLS * period]), np.zeros(2), center, gain)

    @property
    def knots(self) -> Array:
        """The symbol index of each knot."""
        return self.first_symbol + BLOCK_SYMBOLS * np.arange(len(self.positions), dtype=float)

    @property
    def last_symbol(self) -> int:
        """The index of the last knot."""
        return self.first_symbol + BLOCK_SYMBOLS * (len(self.positions) - 1)

    def get_position(self, symbol_index: float) -> float:
        """Return the sample index at which a symbol starts."""
        return _interpolate_scalar(self.positions, (symbol_index - self.first_symbol) / BLOCK_SYMBOLS)

    def get_phase(self, symbol_index: float) -> float:
        """Return the carrier phase in radians at a symbol."""
        return _interpolate_scalar(self.phases, (symbol_index - self.first_symbol) / BLOCK_SYMBOLS)

    def evaluate(self, symbol_indices: Array) -> tuple[Array, Array]:
        """Return the positions and the phases at `symbol_indices`."""
        offsets = (symbol_indices - self.first_symbol) / BLOCK_SYMBOLS
        knots = np.clip(offsets.astype(np.int64), 0, len(self.positions) - 2)
        positions, phases = (
            values[knots] + (offsets - knots) * (values[knots + 1] - values[knots])
            for values in (self.positions, self.phases)
        )
        return positions, phases

    def get_knots(self, start: int, stop: int) -> tuple[Array, Array]:
        """Return the positions and the phases of the blocks from symbol `start` until they reach symbol `stop`."""
        first, last = (start - self.first_symbol) // BLOCK_SYMBOLS, -((self.first_symbol - stop) // BLOCK_SYMBOLS)
        if first >= 0 and last < len(self.positions) - 1:
            return self.positions[first : last + 1], self.phases[first : last + 1]
        return self.evaluate(self.first_symbol + BLOCK_SYMBOLS * np.arange(first, last + 1))

    def get_symbol_index(self, position: float) -> float:
        """Return the fractional symbol index at the sample index `position`."""
        knot = min(max(int(self.positions.searchsorted(position)) - 1, 0), len(self.positions) - 2)
        before, after = self.positions[knot : knot + 2].tolist()
        return float(self.first_symbol + BLOCK_SYMBOLS * (knot + (position - before) / (after - before)))

    def count_symbols(self, sample_count: float) -> int:
        """Return the number of symbol periods that end within the first `sample_count` samples."""
        return math.floor(self.get_symbol_index(sample_count))

    def get_rates(self, symbol_index: int) -> tuple[float, float]:
        """Return the samples per symbol, and the carrier frequency in radians per symbol, at `symbol_index`."""
        knot = min(max((symbol_index - self.first_symbol) // BLOCK_SYMBOLS, 0), len(self.positions) - 2)
        period, frequency = (float(values[knot + 1] - values[knot]) for values in (self.positions, self.phases))
        return period / BLOCK_SYMBOLS, frequency / BLOCK_SYMBOLS

    def translate(self, symbol_count: int, sample_count: float) -> SyncTrack:
        """Return the track with these offsets added to its symbol indices and sample indices."""
        return replace(self, first_symbol=self.first_symbol + symbol_count, positions=self.positions + sample_count)

    def start_at(self, position: int) -> SyncTrack:
        """Return the track renumbered so that symbol 0 starts at the sample index `position`."""
        positions, phases = self.evaluate(
            np.arange(self.get_symbol_index(position), self.last_symbol + 1, BLOCK_SYMBOLS)
        )
        return replace(self, first_symbol=0, positions=positions, phases=phases)

    def extrapolate(self, symbols: range, pivot: int, period: float, frequency: float, sweep: float) -> SyncTrack:
        """Return a track for `symbols` that equals this one up to the knot `pivot`, and then has the given rates."""
        positions, phases = self.get_knots(symbols.start, pivot)
        elapsed = np.arange(BLOCK_SYMBOLS, symbols.stop - pivot + 2 * BLOCK_SYMBOLS, BLOCK_SYMBOLS, dtype=float)
        positions = np.concatenate([positions, positions[-1] + period * elapsed])
        phases = np.concatenate([phases, phases[-1] + (frequency + sweep / 2 * elapsed) * elapsed])
        return SyncTrack(symbols.start, positions, phases, self.center, self.gain)

    def resample(self, samples: Array, start: int, stop: int, column_count: int, first_sample: int = 0) -> Array:
        """Return a row of `column_count` derotated samples for each symbol from `start` to `stop`, in single precision.

        `samples[0]` has the index `first_sample`. The result is NaN where the nearest sample is missing.
        """
        first_knot = start // BLOCK_SYMBOLS * BLOCK_SYMBOLS
        positions, phases = self.get_knots(start, stop)
        origin = math.floor(positions[0])
        first_tap = origin - (INTERPOLATOR_TAP_COUNT // 2 - 1)
        sample_count = math.floor(positions[-1]) - origin + INTERPOLATOR_TAP_COUNT
        normalized, is_missing = self._normalize_range(samples, first_tap - first_sample, sample_count)
        fixed_positions = ((positions - origin) * 2.0**POSITION_FRACTION_BITS).astype(np.int64)
        output = np.empty((len(positions) - 1, BLOCK_SYMBOLS * column_count), np.complex64)
        interpolate_blocks(normalized, _design_interpolator(), fixed_positions, phases, output)
        if is_missing is not None:
            nearest = positions - first_tap + 0.5
            boundaries = np.minimum(nearest.astype(int), sample_count - 1)
            blocks = np.flatnonzero(np.logical_or.reduceat(is_missing, boundaries)[:-1] | is_missing[boundaries[1:]])
            offsets = np.diff(nearest)[blocks, None] * (np.arange(output.shape[1]) / output.shape[1])
            output[blocks] = np.where(is_missing[(nearest[blocks, None] + offsets).astype(int)], np.nan, output[blocks])
        rows = output.reshape(-1, column_count)[start - first_knot : stop - first_knot]
        return rows if samples.dtype.kind == "c" else rows.real

    def _normalize_range(self, samples: Array, start: int, count: int) -> tuple[Array, Array | None]:
        """Return `count` normalised samples from index `start`, with 0 for the missing ones, and their mask if any."""
        available = np.ascontiguousarray(samples[max(start, 0) : max(start + count, 0)])
        offset = min(max(-start, 0), count)
        normalized = np.zeros(count, np.complex64)
        target = normalized[offset : offset + len(available)]
        energy = deinterleave_samples(available.reshape(-1, 1), complex(self.center), float(self.gain), target[None])
        is_finite = energy < MAX_SAMPLE_MAGNITUDE**2
        if is_finite and len(available) == count:
            return normalized, None
        is_missing = np.ones(count, bool)
        is_missing[offset : offset + len(available)] = False if is_finite else ~(np.abs(target) < MAX_SAMPLE_MAGNITUDE)
        normalized[is_missing] = 0
        return normalized, is_missing


def _interpolate_scalar(values: Array, offset: float) -> float:
    """Return `values` at the fractional index `offset`, as `SyncTrack.evaluate` does without its overhead."""
    knot = min(max(int(offset), 0), len(values) - 2)
    before, after = values[knot : knot + 2].tolist()
    return float(before + (offset - knot) * (after - before))


@functools.cache
def _design_interpolator() -> Array:
    """Return the least-squares fractional delay filter for each table index; the first is a unit impulse."""
    tap_times = np.arange(INTERPOLATOR_TAP_COUNT) - (INTERPOLATOR_TAP_COUNT // 2 - 1)
    fractions = np.arange(2**TABLE_INDEX_BITS) / 2**TABLE_INDEX_BITS
    gram = np.sinc(2 * _PASSBAND * (tap_times[:, None] - tap_times))
    taps = np.linalg.solve(gram, np.sinc(2 * _PASSBAND * (tap_times[:, None] - fractions)))
    return np.ascontiguousarray(taps.T, np.complex64)

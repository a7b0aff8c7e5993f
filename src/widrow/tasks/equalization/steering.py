"""The live synchroniser: it estimates a `SyncTrack` from past samples, and extends it to the next lock check."""

import cmath
import math
from dataclasses import dataclass

from widrow.tasks.equalization.acquisition import WINDOW_SYMBOLS
from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.history import SymbolHistory
from widrow.tasks.equalization.resampling import LOOKAHEAD_SAMPLES, SyncTrack
from widrow.tasks.equalization.synchronization import (
    MAX_CLOCK_OFFSET,
    MAX_UNCORRECTED_FREQUENCY,
    MIN_TIMING_SAMPLES_PER_SYMBOL,
    Synchronization,
    create_nominal_track,
    has_timing_line,
    measure_timing_line,
    synchronize_samples,
)
from widrow.tasks.equalization.tracking import TrackingLoop
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS, CARRIER_FREQUENCY, CARRIER_PHASE, CARRIER_SWEEP

_NEGLIGIBLE_SWEEP = 1e-30  # selects the third-order PLL
_MIN_TRACK_SWEEP = 1e-8  # radians per symbol squared; less is rounding error
_MAX_FREQUENCY_CHANGE = math.tau * 0.004  # radians per symbol
_TIMING_WINDOW_SYMBOLS = 1024
_MIN_TIMING_INTERVAL_SYMBOLS = 8192
_MAX_TIMING_INTERVAL_SYMBOLS = 32_768  # while the timing error is small, or the samples are not resampled
_SETTLED_TIMING_ERROR_SYMBOLS = 0.01
_MAX_UNCORRECTED_DRIFT_SYMBOLS = 0.25
_TIMING_GAINS = 0.75, 0.5  # of the latest and the previous timing error; the loop's poles have a radius of 0.7


def estimate_track(
    history: SymbolHistory, start: int, samples_per_symbol: float, constellation: Constellation
) -> Synchronization:
    """Synchronise the stored samples from symbol `start`, which keeps its position in the stream."""
    position = history.get_position(start)
    samples = history.samples[max(math.floor(position) - history.first_sample_index, 0) :]
    estimate = synchronize_samples(samples, samples_per_symbol, constellation)
    return estimate._replace(track=estimate.track.translate(start, position))


def create_identity_track(history: SymbolHistory, loops: list[TrackingLoop], position: int) -> SyncTrack:
    """Return a track that only normalises the samples before `position`, and convert `loops` in place to it."""
    samples = history.get_received(max(position - WINDOW_SYMBOLS, 0), position).ravel()
    track = create_nominal_track(samples, history.samples_per_symbol)
    for loop in loops:
        loop.center, loop.gain = (loop.center - track.center) * track.gain, loop.gain / track.gain
    return track


def transfer_loop(loop: TrackingLoop, history: SymbolHistory, track: SyncTrack, symbol_index: int) -> TrackingLoop:
    """Return a copy of `loop` whose output with `track` at `symbol_index` is about that of `loop` on `history`."""
    loop = loop.copy()
    previous_track = history.track or SyncTrack.create_uniform(history.samples_per_symbol)
    loop.center = (loop.center - (0 if history.track else track.center)) * (track.gain / previous_track.gain)
    loop.gain *= previous_track.gain / track.gain
    center_index = symbol_index - loop.span // 2
    loop.scalars[CARRIER_PHASE] += previous_track.get_phase(center_index) - track.get_phase(center_index)
    loop.scalars[CARRIER_FREQUENCY] += previous_track.get_rates(symbol_index)[1] - track.get_rates(symbol_index)[1]
    return loop


def is_locked_to_alias(loop: TrackingLoop, track: SyncTrack, symbol_index: int, order: int) -> bool:
    """Return whether `loop`, transferred to a new `track`, undoes that track's choice between aliases of the carrier.

    The decisions of such a loop rotate by a symmetry of the constellation in each symbol period.
    """
    return min(abs(loop.scalars[CARRIER_FREQUENCY]), abs(track.get_rates(symbol_index)[1])) > math.pi / order


@dataclass
class TimingLoop:
    """A proportional-integral loop that holds the phase of the timing line at its value after the latest fit."""

    reference: complex = 0  # the line's phasor; 0 if it is not known yet
    error: float = 0  # in symbols, positive if the symbols are early
    next_update: int = 0  # a symbol index

    def compute_correction(self, history: SymbolHistory, loop: TrackingLoop, position: int) -> float:
        """Return the relative change in the symbol period at symbol `position`, which is usually 0."""
        if position < self.next_update or history.samples_per_symbol < MIN_TIMING_SAMPLES_PER_SYMBOL:
            return 0
        self.next_update = position + _MAX_TIMING_INTERVAL_SYMBOLS
        start = position - _TIMING_WINDOW_SYMBOLS
        first_sample = max(math.floor(history.get_position(start)) - LOOKAHEAD_SAMPLES, 0)
        samples = history.truncate(position).samples[max(first_sample - history.first_sample_index, 0) :]
        track = history.track or SyncTrack.create_uniform(history.samples_per_symbol, loop.center, loop.gain)
        line = measure_timing_line(samples, track.translate(0, -first_sample), start, position)
        if not has_timing_line(line):
            return 0
        phasor, previous_error, is_first = complex(line.sum()), self.error, not self.reference
        self.reference = self.reference or phasor
        self.error += math.remainder(cmath.phase(phasor / self.reference) / math.tau - previous_error, 1)
        if history.track:
            if is_first or max(abs(self.error), abs(previous_error)) > _SETTLED_TIMING_ERROR_SYMBOLS:
                self.next_update = position + _MIN_TIMING_INTERVAL_SYMBOLS
            return (_TIMING_GAINS[1] * previous_error - _TIMING_GAINS[0] * self.error) / (self.next_update - position)
        if abs(self.error) < _MAX_UNCORRECTED_DRIFT_SYMBOLS:
            return 0
        # The weights have followed the drift so far, so only its rate is corrected.
        drift_rate = (self.error - previous_error) / _MAX_TIMING_INTERVAL_SYMBOLS
        self.reference, self.error, self.next_update = phasor, 0, position + _MIN_TIMING_INTERVAL_SYMBOLS
        return -drift_rate


def has_carrier_moved(loop: TrackingLoop, initial_loop: TrackingLoop | None) -> bool:
    """Return whether the carrier has left the frequency at which the weights of `initial_loop` were fitted."""
    fitted_frequency = initial_loop.scalars[CARRIER_FREQUENCY] if initial_loop else 0
    limit = _MAX_FREQUENCY_CHANGE if initial_loop else 2 * MAX_UNCORRECTED_FREQUENCY
    return bool(abs(loop.scalars[CARRIER_FREQUENCY] - fitted_frequency) > limit)


def extend_track(
    track: SyncTrack, loop: TrackingLoop, position: int, period_correction: float, nominal_period: float
) -> SyncTrack:
    """Return `track`, extended beyond the symbol `position` that a locked `loop` has reached.

    A sweeping or distant carrier is moved from `loop`, in place, to the track. That keeps the signal's spectrum
    within the forward filter's passband.
    """
    loop_frequency, loop_sweep = loop.scalars[CARRIER_FREQUENCY], loop.scalars[CARRIER_SWEEP]
    center_index = position - loop.span // 2
    pivot = round(center_index / BLOCK_SYMBOLS) * BLOCK_SYMBOLS
    # An estimated track may end just before the pivot, so its rates are read from earlier blocks.
    period, frequency = track.get_rates(pivot - 2 * BLOCK_SYMBOLS)
    sweep = (frequency - track.get_rates(pivot - 3 * BLOCK_SYMBOLS)[1]) / BLOCK_SYMBOLS
    frequency += 1.5 * BLOCK_SYMBOLS * sweep
    stop = position + WINDOW_SYMBOLS
    if loop_sweep or abs(sweep) > _MIN_TRACK_SWEEP or abs(loop_frequency) > MAX_UNCORRECTED_FREQUENCY:
        frequency, sweep = frequency + loop_frequency, sweep + loop_sweep
        loop.scalars[CARRIER_PHASE] -= loop_frequency * (center_index - pivot)
        loop.scalars[[CARRIER_FREQUENCY, CARRIER_SWEEP]] = 0, _NEGLIGIBLE_SWEEP
    elif track.last_symbol >= stop and not period_correction:
        return track
    else:
        stop += _MAX_TIMING_INTERVAL_SYMBOLS
    period_limits = nominal_period * (1 - 2 * MAX_CLOCK_OFFSET), nominal_period * (1 + 2 * MAX_CLOCK_OFFSET)
    period = min(max(period * (1 + period_correction), period_limits[0]), period_limits[1])
    return track.extrapolate(range(position - WINDOW_SYMBOLS, stop), pivot, period, frequency, sweep)

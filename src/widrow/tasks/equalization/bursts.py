"""Detection of bursts from the signal's power: over a whole recording, and causally."""

import itertools

import numpy as np

from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.history import SymbolHistory
from widrow.tasks.equalization.levels import find_level_steps
from widrow.tasks.equalization.sync_kernels import find_power_step, measure_variances
from widrow.tasks.equalization.synchronization import synchronize_samples
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS
from widrow.tasks.signals import find_runs
from widrow.validation import Array

_STEP_HALF_WIDTH_BLOCKS = 8
_MIN_STEP_RATIO = 1.6  # of powers
_CERTAIN_STEP_RATIO = 2.5  # frequent bursts must not raise the threshold beyond this
_MIN_POWER = 1e-9  # relative to the maximum
_MAX_CLASSIFIED_SYMBOLS = 2048  # of each segment of constant power
_ACTIVE_POWER_FRACTION = 0.7  # of the weakest segment that has a spectral line
_MIN_LINE_FRACTION = 0.4  # of the samples at a similar power
_UNVERIFIED_POWER_FRACTION = 1 / 16  # of the strongest segment, if none has a line
_MIN_BURST_BLOCKS = 4
_MIN_IDLE_BLOCKS = 8

# The causal detector compares each of two recent windows with the four before them.
DETECTOR_WINDOW_SYMBOLS = 64
_REFERENCE_WINDOW_COUNT = 4
DETECTOR_MEMORY_SYMBOLS = (_REFERENCE_WINDOW_COUNT + 2) * DETECTOR_WINDOW_SYMBOLS
_WINDOW_BLOCKS = DETECTOR_WINDOW_SYMBOLS // BLOCK_SYMBOLS


def find_bursts(samples: Array, samples_per_symbol: float, constellation: Constellation) -> list[range]:
    """Return the sample ranges that contain a signal; at least one.

    The recording is cut at steps in its power. A segment is active if it has the spectral line of a symbol clock or a
    carrier, or is about as strong as one that has.
    """
    boundaries = np.arange(0, len(samples) + 0.5, BLOCK_SYMBOLS * samples_per_symbol).astype(np.int64)
    powers = _measure_powers(samples, boundaries)
    valid_blocks = np.flatnonzero(np.isfinite(powers))  # a gap belongs to the segment before it
    powers = powers[valid_blocks]
    if not powers.any():
        return [range(len(samples))]
    powers = powers / powers.max() + _MIN_POWER
    steps = find_level_steps(powers, _STEP_HALF_WIDTH_BLOCKS, (_MIN_STEP_RATIO, _CERTAIN_STEP_RATIO))
    if not steps:
        return [range(len(samples))]
    edges = np.array([0, *boundaries[valid_blocks[steps]], len(samples)])
    levels = np.array([np.median(segment) for segment in np.split(powers, steps)])
    is_active = _classify_segments(samples, edges, levels, samples_per_symbol, constellation)
    block_length = BLOCK_SYMBOLS * samples_per_symbol
    for start, stop in find_runs(~is_active):
        if start and stop < len(is_active) and edges[stop] - edges[start] < _MIN_IDLE_BLOCKS * block_length:
            is_active[start:stop] = True
    bursts = [range(edges[start], edges[stop]) for start, stop in find_runs(is_active)]
    return [burst for burst in bursts if len(burst) >= _MIN_BURST_BLOCKS * block_length] or [range(len(samples))]


def _classify_segments(
    samples: Array, edges: Array, levels: Array, samples_per_symbol: float, constellation: Constellation
) -> Array:
    """Return a mask of the segments between `edges`, with the powers `levels`, that contain a signal."""
    max_length = round(_MAX_CLASSIFIED_SYMBOLS * samples_per_symbol)
    margin = round(BLOCK_SYMBOLS * samples_per_symbol)  # the uncertainty of an edge
    estimates = [
        synchronize_samples(samples[start + margin : stop - margin][:max_length], samples_per_symbol, constellation)
        for start, stop in itertools.pairwise(edges)
    ]
    # The carrier's line is the second choice, because a spurious tone also has one.
    for has_line in (
        np.array([estimate.clock_offset is not None for estimate in estimates]),
        np.array([estimate.has_carrier_line for estimate in estimates]),
    ):
        signal_levels = _select_confirmed_levels(levels, np.diff(edges), has_line)
        if len(signal_levels):
            return np.asarray(levels >= _ACTIVE_POWER_FRACTION * signal_levels.min())
    is_long = np.diff(edges) >= _MIN_BURST_BLOCKS * margin
    return np.asarray(levels >= _UNVERIFIED_POWER_FRACTION * levels.max(where=is_long, initial=0))


def _select_confirmed_levels(levels: Array, lengths: Array, has_line: Array) -> Array:
    """Return the `levels` of the segments with a line, except false alarms among the many idle ones of that level."""
    order = np.argsort(levels)
    votes = np.append(0, np.cumsum(((has_line - _MIN_LINE_FRACTION) * lengths)[order]))
    candidates = levels[has_line]
    starts = np.searchsorted(levels[order], candidates * _ACTIVE_POWER_FRACTION)
    stops = np.searchsorted(levels[order], candidates / _ACTIVE_POWER_FRACTION)
    return np.asarray(candidates[votes[stops] > votes[starts]])


def _measure_powers(samples: Array, boundaries: Array, first_sample: int = 0) -> Array:
    powers = np.empty(len(boundaries) - 1)
    measure_variances(np.ascontiguousarray(samples), np.ascontiguousarray(boundaries, float), first_sample, powers)
    return powers


def detect_level_change(history: SymbolHistory, symbols: range) -> tuple[int, int] | None:
    """Return the symbol indices at which the power first changed, and at which that was detected; None if it did not.

    `symbols` covers whole detector windows. A detection depends only on the `DETECTOR_MEMORY_SYMBOLS` before it.
    """
    if history.track:
        boundaries = history.track.get_knots(symbols.start, symbols.stop)[0]
    else:
        boundaries = np.arange(symbols.start, symbols.stop + 1.0, BLOCK_SYMBOLS) * history.samples_per_symbol
    powers = _measure_powers(history.samples, boundaries[::_WINDOW_BLOCKS], history.first_sample_index)
    window = find_power_step(powers, _REFERENCE_WINDOW_COUNT, _MIN_STEP_RATIO)
    if window < 0:
        return None
    # The change is where the power of the blocks crosses the midpoint of the two levels.
    first_block = (window - 1) * _WINDOW_BLOCKS
    block_boundaries = boundaries[first_block : first_block + 2 * _WINDOW_BLOCKS + 1]
    block_powers = _measure_powers(history.samples, block_boundaries, history.first_sample_index)
    reference = powers[window - _REFERENCE_WINDOW_COUNT : window].mean()
    deviations = (block_powers - reference) / (powers[window + 1] - reference) - 0.5
    change_block = first_block + int(np.cumsum(np.append(0, deviations)).argmin())
    return symbols.start + BLOCK_SYMBOLS * change_block, symbols.start + DETECTOR_WINDOW_SYMBOLS * (window + 2)

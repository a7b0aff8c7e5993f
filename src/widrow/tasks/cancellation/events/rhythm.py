"""The intervals between heartbeats, as evidence of where the beats are."""

import math

import numpy as np
from scipy import ndimage

from widrow.kernels.jit import kernel
from widrow.validation import Array

MIN_INTERVAL_SECONDS = 0.25
_LOCAL_BEAT_COUNT = 15
_LOG_INTERVAL_STD = 0.15
_MAX_INTERVAL_COST = 5.0  # in nats; that of a premature beat or a pause, however long

_TYPICAL_INTERVAL_PERCENTILE = 35  # below the median, since up to half of the intervals may be pauses
_MIN_PAUSE_RATIO = 1.6  # to the typical interval
_MAX_ECTOPIC_RUN_COUNT = 3  # of consecutive beats
_MIN_ECTOPIC_FRACTION = 0.2  # of a typical beat's energy
_MIN_ECTOPIC_CONTRAST = 4  # to the energy between beats


def compute_local_median(values: Array) -> Array:
    return np.asarray(ndimage.median_filter(values.astype(float), _LOCAL_BEAT_COUNT))


def add_ectopic_beats(beats: Array, energy: Array, fs: float) -> Array:
    """Add the strongest peak of `energy` in each pause, where a beat of another shape would be."""
    margin = round(MIN_INTERVAL_SECONDS * fs)
    threshold = max(_MIN_ECTOPIC_FRACTION * np.median(energy[beats]), _MIN_ECTOPIC_CONTRAST * np.median(energy))
    for _ in range(_MAX_ECTOPIC_RUN_COUNT):
        intervals = np.diff(beats)
        typical_intervals = ndimage.percentile_filter(intervals, _TYPICAL_INTERVAL_PERCENTILE, 2 * _LOCAL_BEAT_COUNT)
        is_pause = (intervals > _MIN_PAUSE_RATIO * typical_intervals) & (intervals > 2 * margin)
        pauses = zip(beats[:-1][is_pause] + margin, beats[1:][is_pause] - margin, strict=True)
        peaks = np.array([start + energy[start:stop].argmax() for start, stop in pauses], np.int64)
        beats = np.union1d(beats, peaks[energy[peaks] > threshold])
    return beats


def select_beats(candidates: Array, log_odds: Array, expected_intervals: Array, fs: float) -> Array:
    """Return the `candidates`, which are sample indices, that maximise the sum of `log_odds` less interval costs.

    This is beat tracking by dynamic programming (Ellis, 2007), with a bounded cost.
    """
    is_selected = np.zeros(len(candidates), bool)
    if len(candidates):
        _trace_best_sequence(candidates, log_odds, expected_intervals, MIN_INTERVAL_SECONDS * fs, is_selected)
    return np.asarray(candidates[is_selected])


@kernel
def _trace_best_sequence(times: Array, log_odds: Array, intervals: Array, min_interval: float, out: Array) -> None:
    totals = np.zeros(len(times))  # of the best sequence that ends at each candidate
    predecessors = np.zeros(len(times), np.int64)
    leaders = np.zeros(len(times), np.int64)  # the index of the largest total so far
    for index, time in enumerate(times):
        best_total, best_index = -_MAX_INTERVAL_COST, -1
        for earlier in range(index - 1, -1, -1):
            interval = time - times[earlier]
            if interval < min_interval:
                continue
            is_pause = interval > 2 * intervals[index]
            other = leaders[earlier] if is_pause else earlier
            cost = min(0.5 * (math.log(interval / intervals[index]) / _LOG_INTERVAL_STD) ** 2, _MAX_INTERVAL_COST)
            if totals[other] - cost > best_total:
                best_total, best_index = totals[other] - cost, other
            if is_pause:
                break
        totals[index], predecessors[index] = best_total + log_odds[index], best_index
        leaders[index] = index if index == 0 or totals[index] > totals[leaders[index - 1]] else leaders[index - 1]
    last = leaders[-1]
    while last >= 0:
        out[last] = True
        last = predecessors[last]

"""The level of a recording over time: its steps, and gain control across steps and fades."""

import itertools

import numpy as np
from scipy import ndimage, signal

from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.signals import compute_mean_and_scale, copy_as_double
from widrow.validation import Array

_WINDOW_SYMBOLS_AT_UNIT_DISTANCE = 100  # a denser constellation needs a more precise gain, from a longer window
_MIN_WINDOW_SYMBOLS = 64
_STEP_THRESHOLD_SIGMAS = 5
_MAD_TO_STD = 1.48
_MIN_POWER = 1e-12  # relative to the mean


def normalize_level(rows: Array, constellation: Constellation) -> Array:
    """Return `rows` at a constant power. The gain follows fades smoothly, and changes at once at a step."""
    half_width = max(round(_WINDOW_SYMBOLS_AT_UNIT_DISTANCE / constellation.min_distance**2), _MIN_WINDOW_SYMBOLS)
    mean, scale = compute_mean_and_scale(rows.ravel())
    normalized = (copy_as_double(rows) - mean) / scale
    complete_indices = np.flatnonzero(~np.isnan(normalized).any(axis=1))
    values = normalized[complete_indices]
    steps = find_level_steps(np.mean(np.abs(values) ** 2, axis=1) + _MIN_POWER, half_width)
    for start, stop in itertools.pairwise([0, *steps, len(values)]):
        segment = values[start:stop]
        if constellation.center or stop - start > 2 * half_width:  # an offset may scale with the level
            segment -= segment.mean()
        power = np.mean(np.abs(segment) ** 2, axis=1)
        for _ in range(2):  # a triangular window
            power = ndimage.uniform_filter1d(power, half_width)
        segment /= np.sqrt(np.maximum(power, _MIN_POWER))[:, None]
    normalized[complete_indices] = values
    return np.asarray(normalized, rows.dtype)


def find_level_steps(power: Array, half_width: int, ratio_limits: tuple[float, float] = (1, np.inf)) -> list[int]:
    """Return the indices at which the mean of `power` changes abruptly, each by maximum likelihood.

    The smallest detected ratio of powers depends on their usual scatter, within `ratio_limits`.
    """
    if len(power) <= 2 * half_width:
        return []
    sums = np.append(0, np.cumsum(power))
    log_means = np.log(np.maximum(sums[half_width:] - sums[:-half_width], _MIN_POWER))
    changes = np.abs(log_means[half_width:] - log_means[:-half_width])
    threshold = np.clip(_STEP_THRESHOLD_SIGMAS * _MAD_TO_STD * np.median(changes), *np.log(ratio_limits))
    steps = set()
    counts = np.arange(1, 2 * half_width)
    for start in signal.find_peaks(changes, threshold, distance=half_width)[0]:
        partial_sums = np.cumsum(power[start : start + 2 * half_width])
        earlier, later = partial_sums[:-1] / counts, (partial_sums[-1] - partial_sums[:-1]) / counts[::-1]
        costs = counts * np.log(earlier) + counts[::-1] * np.log(np.maximum(later, _MIN_POWER))
        steps.add(int(start + counts[costs.argmin()]))
    return sorted(steps)

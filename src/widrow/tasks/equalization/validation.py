"""Tests of whether decisions with a low error are the transmitted symbols, and not an artefact of the fit."""

import math

import numpy as np
from scipy import special

from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.signals import compute_power_spectrum
from widrow.validation import Array

_WINDOW_SYMBOLS = 1024
_MIN_USED_FRACTION = 0.6  # of the distinct points that independent symbols would use
_SPECTRUM_FRAME_SYMBOLS = 32
_MIN_SPECTRAL_FLATNESS = 0.2  # geometric mean / arithmetic mean
_ERROR_RATE_SEGMENT_SYMBOLS = 256


def contains_data(decisions: Array, constellation: Constellation) -> bool:
    """Return whether some window of `decisions` is like independent symbols: it uses the points, and is aperiodic.

    A tone or a constant can be mapped exactly onto a few points, as can a smaller constellation.
    """
    point_count = len(constellation.points)
    for window in np.array_split(decisions, max(len(decisions) // _WINDOW_SYMBOLS, 1)):
        window = window[~np.isnan(window)]
        expected_count = point_count * (1 - (1 - 1 / point_count) ** len(window))
        if len(np.unique(window)) > max(_MIN_USED_FRACTION * expected_count, 1):
            power = compute_power_spectrum(window, _SPECTRUM_FRAME_SYMBOLS)[1]
            if np.exp(np.mean(np.log(power + 1e-30))) > _MIN_SPECTRAL_FLATNESS * power.mean():
                return True
    return False


def estimate_error_rate(squared_errors: Array, constellation: Constellation, *, is_complex: bool) -> float:
    """Return the symbol error rate that Gaussian noise of this power causes, by the nearest-neighbour approximation."""
    if not len(squared_errors):
        return math.nan
    starts = np.arange(0, max(len(squared_errors) - _ERROR_RATE_SEGMENT_SYMBOLS, 0) + 1, _ERROR_RATE_SEGMENT_SYMBOLS)
    powers = np.add.reduceat(squared_errors, starts) / np.diff(starts, append=len(squared_errors))
    axis_stds = np.sqrt(powers.astype(float) / (2 if is_complex else 1)) + 1e-30
    return constellation.mean_neighbor_count * float(special.ndtr(-constellation.min_distance / 2 / axis_stds).mean())

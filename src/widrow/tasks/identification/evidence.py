"""Comparison of models: the held-out samples, and the noise level that a correlated residual implies."""

import itertools
import math

import numpy as np
from scipy import fft, ndimage

from widrow.tasks.identification.normal_equations import SegmentSource
from widrow.tasks.signals import FftFunctions, compute_ratio_db
from widrow.validation import Array

SIGNIFICANCE_THRESHOLD = 25  # a reduction in the squared error, in units of the noise variance
HELD_OUT_SEGMENTS = slice(4, None, 5)
NO_HOLD_OUT_REASON = "not validated: too few samples for a hold-out set"
SINGLE_TRANSIENT_REASON = "not validated: the input is a single transient"

_SEGMENT_COUNT = 20
_MIN_ACTIVITY_FRACTION = 0.01  # of the input's first-difference energy, both in the held-out segments and outside them
_MIN_SMOOTHING_WIDTH_BINS = 17
_MAX_BAND_COUNT = 256


def split_segments(start: int, stop: int) -> list[tuple[int, int]]:
    """Return the (start, stop) of equal segments, of which `HELD_OUT_SEGMENTS` are kept for validation."""
    return list(itertools.pairwise(np.linspace(start, stop, _SEGMENT_COUNT + 1).astype(int).tolist()))


def make_held_out_mask(start: int, stop: int) -> Array:
    """Return a mask of `stop` samples that is True in the held-out segments from `start`."""
    mask = np.zeros(stop, bool)
    for segment in split_segments(start, stop)[HELD_OUT_SEGMENTS]:
        mask[slice(*segment)] = True
    return mask


def is_single_transient(x: SegmentSource, start: int, stop: int, delay: int) -> bool:
    """Return whether x varies only inside the held-out segments or only outside them, like an impulse or a step."""
    segments = (x.read_segment(first - delay - 1, last - delay) for first, last in split_segments(start, stop))
    activity = np.array([np.nansum(np.abs(np.diff(segment)) ** 2) for segment in segments])
    held_out_activity, total = activity[HELD_OUT_SEGMENTS].sum(), activity.sum()
    return not _MIN_ACTIVITY_FRACTION * total < held_out_activity < (1 - _MIN_ACTIVITY_FRACTION) * total


def compute_energy(values: Array) -> float:
    return float(np.vdot(values, values).real)


def compute_fit_db(d: Array, residual: Array) -> float:
    """Return the variance of `d` / the mean square of `residual`, or NaN for fewer than two samples."""
    return compute_ratio_db(compute_energy(d - d.mean()), compute_energy(residual)) if len(d) > 1 else math.nan


def compute_spectrum(signals: Array) -> Array:
    """Return the FFT along the last axis at a fast size; one-sided for real `signals`."""
    return FftFunctions.from_signal(signals).forward_fft(signals, fft.next_fast_len(signals.shape[-1], real=True))


def get_smoothing_width(bin_count: int) -> int:
    return max(bin_count // _MAX_BAND_COUNT, _MIN_SMOOTHING_WIDTH_BINS)


def smooth_spectrum(values: Array) -> Array:
    """Return a moving average along the last axis."""
    return np.asarray(ndimage.uniform_filter1d(values, get_smoothing_width(values.shape[-1])))


def compute_variance_inflation(residual: Array, change: Array) -> float:
    """Return the power density of `residual` at the frequencies of `change`, relative to its mean density.

    Noise explains a change in a model's output by this factor more easily than white noise of the same power would.
    Both signals are zero in gaps.
    """
    residual_power, change_power = np.abs(compute_spectrum(np.stack([residual, change]))) ** 2
    normalizer = residual_power.mean() * change_power.sum()
    return float(np.abs(smooth_spectrum(residual_power)) @ change_power / normalizer) if normalizer else 1.0

"""Power envelopes, and the test of whether a reference is intermittent. Time is the last axis."""

import numpy as np

from widrow.tasks.cancellation.spectra import split_blocks
from widrow.validation import Array

DEFAULT_FS_HZ = 250.0  # converts this package's durations to samples if the sampling rate is unknown

ENVELOPE_SECONDS = 0.05

_MAX_MEDIAN_SAMPLES = 2**15
_BLOCK_SECONDS = 0.5
_MIN_BLOCK_SAMPLES = 8
_MIN_BLOCK_COUNT = 16
_QUANTILES = (0.2, 0.97)
MIN_DYNAMIC_RANGE_DB = 8.0  # between those quantiles of the power


def smooth_samples(values: Array, std_samples: float) -> Array:
    """Return `values` after three moving averages, which approximate a Gaussian filter at a constant cost."""
    from scipy import ndimage  # most recordings never need it

    for _ in range(3):
        values = ndimage.uniform_filter1d(values, 2 * int(std_samples) + 1)
    return values


def compute_medians(signals: Array) -> Array:
    """Return each row's median from a subsample if it is long; zero if all are NaN."""
    rows = np.sort(signals[:, :: 1 + signals.shape[1] // _MAX_MEDIAN_SAMPLES])
    return np.asarray(np.nan_to_num(rows[np.arange(len(rows)), (~np.isnan(rows)).sum(axis=1) // 2]))


def find_intermittent_rows(signals: Array, fs: float) -> Array:
    """Return, for each row, whether it has active and inactive intervals. NaN marks a gap."""
    blocks = split_blocks(signals, max(int(_BLOCK_SECONDS * fs), _MIN_BLOCK_SAMPLES))
    is_intermittent = np.zeros(len(signals), bool)
    for index, powers in enumerate(blocks.var(axis=2) if blocks.size else ()):
        powers = np.sort(powers[np.isfinite(powers)])
        if len(powers) >= _MIN_BLOCK_COUNT:
            low, high = (powers[int(quantile * len(powers))] for quantile in _QUANTILES)
            is_intermittent[index] = high > 10 ** (MIN_DYNAMIC_RANGE_DB / 10) * low
    return is_intermittent

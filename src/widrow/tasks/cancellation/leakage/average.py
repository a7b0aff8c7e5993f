"""A reference that is the mean of the primaries, and so contains each one's own signal."""

import numpy as np

from widrow.tasks.cancellation.leakage.envelopes import compute_medians, smooth_samples
from widrow.validation import Array

_MIN_CHANNEL_COUNT = 4
_MAX_TEST_SAMPLES = 256
# Of the variance that the channels' own signals contribute to their mean. It is about 1 for any other reference.
_MAX_RESIDUAL_FRACTION = 0.01
_EVENT_SMOOTHING_SAMPLES = 2
_MIN_EVENT_POWER_RATIO = 4  # over the median of the smoothed power


def find_average_references(references: Array, primaries: Array) -> dict[int, float]:
    """Return, for each reference that is a multiple of the sum of the rows of `primaries`, that factor."""
    if len(primaries) < _MIN_CHANNEL_COUNT or primaries.dtype.kind == "c":
        return {}
    stride = 1 + primaries.shape[1] // _MAX_TEST_SAMPLES
    references, primaries = references[:, ::stride], primaries[:, ::stride]
    is_complete = np.isfinite(primaries).all(axis=0) & np.isfinite(references).all(axis=0)
    if is_complete.sum() < _MAX_TEST_SAMPLES // 8:
        return {}
    references, primaries = (
        rows[:, is_complete] - rows[:, is_complete].mean(axis=1, keepdims=True) for rows in (references, primaries)
    )
    scale = np.abs(primaries).max() or 1
    primaries /= scale
    total = primaries.sum(axis=0)
    energy = total @ total + np.finfo(float).tiny
    own_energy = np.sum((primaries - np.outer(primaries @ total / energy, total)) ** 2)
    factors = references @ total / energy
    residuals = np.sum((references - np.outer(factors, total)) ** 2, axis=1)
    indices = np.flatnonzero(residuals < _MAX_RESIDUAL_FRACTION * factors**2 * own_energy)
    return {int(index): float(factors[index] / scale) for index in indices}


def split_local_events(primaries: Array) -> tuple[Array, Array]:
    """Return the centred `primaries` without the events, such as spikes, that stand out in one of them; and the events.

    Subtracting a mean that contains them would copy them, inverted, to every other channel.
    """
    centered = np.where(np.isfinite(primaries), primaries, np.nan)
    centered = np.nan_to_num(centered - compute_medians(centered)[:, np.newaxis])
    scale = np.abs(centered).max()
    total = centered.sum(axis=0) / scale
    gains = centered @ total / (total @ total)
    deviations = (centered - np.outer(gains, total)) / scale
    powers = smooth_samples(deviations**2, _EVENT_SMOOTHING_SAMPLES)
    # A channel's share of the sum hides that much of its own deviation.
    factors = scale / np.maximum(1 - gains / scale, 0.5)
    events = (
        deviations * (powers > _MIN_EVENT_POWER_RATIO * compute_medians(powers)[:, np.newaxis]) * factors[:, np.newaxis]
    )
    return centered - events, events

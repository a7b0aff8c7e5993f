"""The level of a signal without its events.

A constant in the template of a regular train fits as well as an offset of the signal, so this needs an assumption.
"""

import numpy as np

from widrow.validation import Array

_MIN_DENSE_SPREAD_RATIO = 4  # of the signal during the train to that outside it
_IDLE_FRACTION = 0.25  # of the time
_MAX_IDLE_SPREAD = 0.2  # of the standard deviation; the narrowest quarter of a normal distribution spans 0.64
_MAX_ZERO_MEAN_FRACTION = 0.2


def estimate_baseline(samples: Array, interference: Array, is_outside: Array, zero_level: float) -> float:
    """Return the constant that `interference`, which is fitted to `samples` of zero mean, should not contain.

    `is_outside` marks the samples before and after the train, and `zero_level` is zero in the recording's units.
    """
    outside, inside = samples[is_outside], np.sort(interference[~is_outside])
    if not len(inside):
        return 0.0
    if len(outside) and inside.std() > _MIN_DENSE_SPREAD_RATIO * outside.std():
        return float(outside.mean())
    count = int(_IDLE_FRACTION * len(inside))
    spreads = inside[count:] - inside[: len(inside) - count]
    mean = float(inside.mean())
    if not count or spreads.min() > _MAX_IDLE_SPREAD * inside.std():
        return mean
    idle_level = float(inside[spreads.argmin() + count // 2])  # between events, as at an ECG's isoelectric line
    is_ac_coupled = abs(zero_level) < _MAX_ZERO_MEAN_FRACTION * abs(idle_level - mean)
    return mean if is_ac_coupled else idle_level

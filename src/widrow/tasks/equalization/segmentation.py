"""Segmentation of an equaliser's output into locked and unlocked runs, by the Viterbi algorithm with two states."""

import math

import numpy as np

from widrow.kernels.jit import kernel
from widrow.validation import Array

# Both are in units of the lock threshold.
_TRANSITION_COST = 12.0
_MAX_SQUARED_ERROR = 6.0  # limits the effect of one impulse


@kernel
def _decode_states(squared_errors: Array, threshold: float, margins: Array, is_locked: Array) -> None:
    """`margins[n]` is the score of the best path that is locked at symbol n, minus that of the best unlocked one."""
    margin = 0.0
    for n in range(len(squared_errors)):
        margin = min(max(margin, -_TRANSITION_COST), _TRANSITION_COST)
        if not math.isnan(squared_errors[n]):
            margin += 1 - min(squared_errors[n] / threshold, _MAX_SQUARED_ERROR)
        margins[n] = margin
    state = margin > 0
    for n in range(len(squared_errors) - 1, -1, -1):
        if abs(margins[n]) > _TRANSITION_COST:
            state = margins[n] > 0
        is_locked[n] = state


def find_locked_symbols(squared_errors: Array, threshold: float) -> Array:
    """Return a mask of the runs in which the mean of `squared_errors` is below `threshold`. NaN is neutral."""
    is_locked = np.empty(len(squared_errors), bool)
    margins = np.empty(len(squared_errors), np.float32)
    _decode_states(squared_errors.astype(np.float32, copy=False), float(threshold), margins, is_locked)
    return is_locked

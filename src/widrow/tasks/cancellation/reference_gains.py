"""Gains that keep a live reference's power within the range of float64.

A reference's gain is 0 while all its samples have been zero, `BOOST_GAIN` while they have all been tiny, and 1 from
then on. It changes at a given sample, so the result does not depend on the chunk sizes.
"""

import numpy as np

from widrow.model_state import Fields
from widrow.tasks.cancellation.channel_state import ChannelState
from widrow.validation import Array

BOOST_GAIN = 1e200
_MIN_UNBOOSTED_MAGNITUDE = 1e-100  # in the reference's units


def find_gain_change(gains: Array, reference: Array) -> tuple[int, Array]:
    """Return the index of the first sample that needs other `gains`, or the sample count, and the gains from there."""
    magnitudes = np.where(np.isfinite(reference), np.abs(reference), 0)
    is_normal = (magnitudes >= np.float64(_MIN_UNBOOSTED_MAGNITUDE)) | (gains == 1)
    required_gains = np.where(is_normal, 1, np.where(magnitudes > 0, BOOST_GAIN, gains))
    indices = np.flatnonzero((required_gains != gains).any(axis=1))
    return (int(indices[0]), required_gains[indices[0]]) if len(indices) else (len(reference), gains)


def apply_gains(gains: Array, reference: Array) -> Array:
    """Return the scaled `reference`, which is not copied unless a gain is `BOOST_GAIN`."""
    if BOOST_GAIN not in gains:
        return reference
    with np.errstate(invalid="ignore"):  # an infinite sample is a gap
        return np.asarray(reference * gains)


def discard_references(state: ChannelState, is_discarded: Array) -> ChannelState:
    """Return `state` as if the references that `is_discarded` marks had been silent."""
    names = ("impulse_response", "reference_offsets", "reference_powers", "recent_reference")
    changes: Fields = {name: np.where(is_discarded, 0, getattr(state, name)) for name in names}
    return state._replace(**changes, transform=None)

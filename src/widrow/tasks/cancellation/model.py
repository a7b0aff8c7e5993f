"""What a cancellation has fitted, in the form that cleans other data."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.leakage.model import Leakage
from widrow.tasks.cancellation.offset.alignment import Alignment
from widrow.tasks.cancellation.sources import RunningMoments
from widrow.validation import Array


class Scaling(NamedTuple):
    """The offset and scale of each channel."""

    offsets: Array
    scales: Array

    @classmethod
    def from_moments(cls, moments: RunningMoments) -> Self:
        """A constant channel gets the scale 1."""
        return cls(moments.mean, np.where(moments.is_flat, 1, moments.std))

    def select(self, indices: Sequence[int]) -> Scaling:
        return Scaling(self.offsets[indices], self.scales[indices])

    def normalize(self, rows: Array) -> Array:
        """Scale `rows` in place, with NaN for every sample that is not finite, and return them."""
        rows[~np.isfinite(rows)] = np.nan
        rows -= self.offsets[:, np.newaxis]
        rows /= self.scales[:, np.newaxis]
        return rows


class FittedModel(NamedTuple):
    """A fixed path to each channel, from the references after `leakage` is removed."""

    paths: Sequence[Path]
    leakage: Leakage
    primary_scales: Array  # the units of `leakage`
    reference_scales: Array
    alignment: Alignment = Alignment()  # of the references, before the paths

"""Rejecting a live reference that is a copy of the primary."""

import numpy as np

from widrow.tasks.cancellation.engine import MIN_SAMPLE_COUNT, make_identical_reference_error
from widrow.validation import Array


class IdentityCheck:
    """Follows the pairs of a channel and a reference that have been equal in every sample so far."""

    def __init__(self, channel_count: int, reference_count: int) -> None:
        self.pairs = np.argwhere(np.ones((channel_count, reference_count), bool))
        self._last_samples: Array = np.full((1, channel_count), np.nan)
        self._change_counts = np.zeros(channel_count, np.int64)

    def check_chunk(self, primary: Array, reference: Array) -> None:
        """Raise `WidrowError` if a pair is still equal after enough changes, since silence is equal too."""
        if not len(primary):
            return
        pairs = self.pairs[
            (primary[0, self.pairs[:, 0]] == reference[0, self.pairs[:, 1]]) | np.isnan(primary[0, self.pairs[:, 0]])
        ]
        is_equal = [
            np.array_equal(primary[:, channel], reference[:, index], equal_nan=True) for channel, index in pairs
        ]
        pairs = pairs[np.array(is_equal, bool)]
        with np.errstate(invalid="ignore"):
            is_changed = np.abs(np.diff(primary, axis=0, prepend=self._last_samples)) > 0
        change_counts = self._change_counts + is_changed.sum(axis=0)
        for channel, index in pairs.tolist():
            if change_counts[channel] >= MIN_SAMPLE_COUNT:
                raise make_identical_reference_error(channel, index)
        self.pairs, self._last_samples, self._change_counts = pairs, primary[-1:].copy(), change_counts

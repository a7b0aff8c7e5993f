"""A block of any units and dtype, as real rows of unit variance."""

from typing import NamedTuple, Self

import numpy as np

from widrow.tasks.cancellation.engine import FLAT_TOLERANCE, MIN_SAMPLE_COUNT
from widrow.tasks.cancellation.faults import find_constant_runs
from widrow.tasks.signals import compute_mean_and_scale, find_runs
from widrow.validation import Array


def bridge_gaps(rows: Array, is_finite: Array) -> Array:
    """Return `rows` with straight lines across the gaps, whose edges would otherwise be steps. The ends are kept."""
    rows = rows.copy()
    for row, mask in zip(rows, is_finite, strict=True):
        gap_indices = np.flatnonzero(~mask[1:-1]) + 1
        if len(gap_indices):
            edges = (find_runs(~mask[1:-1]) + np.array([0, 1])).ravel()
            row[gap_indices] = np.interp(gap_indices, edges, row[edges])
    return rows


class Signals(NamedTuple):
    """A row for each channel that varies, or for its real and imaginary parts. Gaps are interpolated."""

    rows: Array
    is_finite: Array  # False in a gap, and where the sensor is off
    scales: Array  # of each real channel of the block; 0 if it has no row
    zero_levels: Array  # the value of each row at which the channel is 0
    is_complex: bool

    @classmethod
    def from_block(cls, block: Array, min_constant_length: int) -> Self:
        """A sensor is off where it is constant for `min_constant_length` samples."""
        is_complex = block.dtype.kind == "c"
        columns = np.ascontiguousarray(block).view(block.real.dtype) if is_complex else block
        rows = columns.T.astype(float, order="C")
        is_finite, scales, zero_levels = np.isfinite(rows), np.zeros(len(rows)), []
        for index, (row, mask) in enumerate(zip(rows, is_finite, strict=True)):
            for run in find_constant_runs(row, max(min_constant_length, MIN_SAMPLE_COUNT)):
                mask[run] = False
            if np.count_nonzero(mask) < MIN_SAMPLE_COUNT:
                continue
            row[[0, -1]] = row[mask][[0, -1]]
            row[:] = bridge_gaps(row[np.newaxis], mask[np.newaxis])
            mean, scale = compute_mean_and_scale(row)  # whose square could underflow
            row[:] = (row - mean) / scale
            if (std := row.std()) * scale > FLAT_TOLERANCE * abs(mean):
                row /= std
                scales[index] = std * scale
                zero_levels.append(-mean / scales[index])
        return cls(rows[scales > 0], is_finite[scales > 0], scales, np.array(zero_levels), is_complex)

    def restore_block(self, rows: Array) -> Array:
        """Return `rows` with shape (samples, channels) in the block's units, and zero in channels that have none."""
        columns = np.zeros((rows.shape[1], len(self.scales)))
        columns[:, self.scales > 0] = rows.T * self.scales[self.scales > 0]
        return columns.view(complex) if self.is_complex else columns

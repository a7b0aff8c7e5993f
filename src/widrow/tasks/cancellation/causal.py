"""Running a causal canceller over a complete recording: a `Canceller`, or a user-supplied filter."""

import copy
import math
from collections.abc import Iterator

import numpy as np

from widrow.errors import DivergenceError
from widrow.filters.base import Filter
from widrow.tasks.cancellation.engine import Finding, Hum, Path
from widrow.tasks.cancellation.live import Canceller
from widrow.tasks.cancellation.sources import InputMoments, SampleSource, iter_block_ranges, read_block
from widrow.validation import Array

_SNAPSHOT_COUNT = 32
_MIN_OFFSET_POWER_FRACTION = 0.25  # a mean is subtracted if its square exceeds this fraction of the variance
_SAFE_MU_FRACTION = 0.9  # of 1 / (taps * peak input power)


class CancellerAdapter:
    """Yields blocks of the primary and of the interference estimated by a `Canceller`, compensated for its latency."""

    name = "the live canceller"

    def __init__(self, primary: SampleSource, reference: SampleSource, canceller: Canceller) -> None:
        self.primary = primary
        self.reference = reference
        self.canceller = canceller

    @property
    def paths(self) -> list[Path]:
        return self.canceller.paths

    @property
    def hums(self) -> list[list[Hum]]:
        return self.canceller._get_hums()

    @property
    def findings(self) -> list[Finding]:
        return self.canceller._get_findings()

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        sample_count, channel_count = self.primary.shape
        latency = self.canceller.latency
        for start, stop in iter_block_ranges(sample_count, channel_count + self.reference.shape[1]):
            primary, reference = (
                read_block(source, start, stop + latency) for source in (self.primary, self.reference)
            )
            new_rows = slice(latency if start else 0, None)
            cleaned = self.canceller.process(primary[new_rows], reference[new_rows] if reference.size else None)
            with np.errstate(invalid="ignore"):
                interference = primary[: stop - start] - cleaned[start - stop :]
            yield primary[: stop - start], interference


class FilterAdapter:
    """Yields blocks of the primary and of the output of a copy of the user's filter."""

    def __init__(
        self, primary: SampleSource, reference: SampleSource, method: Filter, input_moments: InputMoments
    ) -> None:
        self.primary = primary
        self.reference = reference
        self.filter = copy.deepcopy(method)
        self.name = repr(method)
        self.hums: list[list[Hum]] = [[]] * primary.shape[1]
        self.findings: list[Finding] = []
        # A large DC offset would dominate the adaptation. Signals with a small offset are passed unchanged.
        self._offsets = [
            np.where(abs(moments.mean) ** 2 > moments.std**2 * _MIN_OFFSET_POWER_FRACTION, moments.mean, 0)
            for moments in input_moments
        ]
        self._reference_energies = input_moments.reference.std**2 * input_moments.reference.count
        self._snapshots: dict[int, Array] = {}

    @property
    def paths(self) -> list[Path]:
        delay = int(self.filter.delays.min())
        times = np.array(list(self._snapshots))
        shape = (len(times), -1, self.reference.shape[1], self.primary.shape[1])
        channel_weights = np.moveaxis(np.array(list(self._snapshots.values())).reshape(shape)[:, delay:], -1, 0)
        return [
            Path(weights, times, delay, math.nan, (), (abs(weights[-1]) ** 2).sum(axis=0) * self._reference_energies)
            for weights in channel_weights
        ]

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        sample_count, channel_count = self.primary.shape
        # A single channel is passed as a 1-D array, unless the filter's initial weights have an axis for it.
        channel_axis_count = self.filter.weights.ndim - 1
        min_output_axis_count = 1 if channel_count > 1 else 0
        input_shape = (-1,) if self.reference.shape[1] > 1 or channel_axis_count > min_output_axis_count else ()
        output_shape = (-1,) if channel_count > 1 or channel_axis_count > len(input_shape) else ()
        for start, stop in iter_block_ranges(
            sample_count, channel_count + self.reference.shape[1], -(-sample_count // _SNAPSHOT_COUNT)
        ):
            primary = read_block(self.primary, start, stop)
            row_count = stop - start
            d, x = (
                block - offset.astype(block.dtype) if offset.any() else block
                for block, offset in zip((primary, read_block(self.reference, start, stop)), self._offsets, strict=True)
            )
            try:
                output = self.filter.adapt(x.reshape(row_count, *input_shape), d.reshape(row_count, *output_shape))[0]
            except DivergenceError as error:
                raise self._make_divergence_error(error, start) from None
            if not start or (stop * _SNAPSHOT_COUNT) // sample_count > (start * _SNAPSHOT_COUNT) // sample_count:
                self._snapshots[stop - 1] = self.filter.impulse_response
            yield primary, output.reshape(primary.shape)

    def _make_divergence_error(self, error: DivergenceError, block_start: int) -> DivergenceError:
        """Convert the `error` from one block to one whose sample index and `safe_mu` apply to the whole recording."""
        sample_index = block_start + (error.sample or 0)
        if error.safe_mu is None:
            return DivergenceError(f"{self.name} diverged at sample {sample_index}: {error.remedy}", sample_index)
        blocks = (
            read_block(self.reference, *block_range) - self._offsets[1]
            for block_range in iter_block_ranges(*self.reference.shape)
        )
        peak_power = max(float(np.nanmax((abs(block) ** 2).sum(axis=1), initial=0)) for block in blocks)
        safe_mu = float(f"{min(error.safe_mu, _SAFE_MU_FRACTION / (self.filter.taps * peak_power + 1e-300)):.2g}")
        message = f"{self.name} diverged at sample {sample_index}: use mu={safe_mu:g} or less, or omit method"
        return DivergenceError(message, sample_index, safe_mu)

"""Sample sources over open files: channel selection, resampling, and column-wise stacking to a common length."""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import iter_block_slices
from widrow.tasks.cancellation.sources import SampleSource
from widrow.validation import Array, DType

_MAX_PHASE_COUNT = 10_000  # polyphase branches; bounds the rational approximation of the rate ratio
_MAX_RATE_RATIO = 1000
_ZERO_CROSSING_COUNT = 48  # on each side of the resampling filter's centre
_KAISER_BETA = 10  # about 100 dB of stopband attenuation


class ColumnSource:
    """A subset of the channels of a source."""

    def __init__(self, source: SampleSource, columns: Sequence[int]) -> None:
        self._source = source
        self._columns = list(columns)
        self.shape = (source.shape[0], len(columns))
        self.dtype = source.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.empty((max(0, stop - start), self.shape[1]), self.dtype)
        for block_rows in iter_block_slices(
            stop, self._source.shape[1], start
        ):  # bounds the memory used by the unselected channels
            block = self._source[block_rows]
            selected = block.take(self._columns, axis=1) if block.flags.c_contiguous else block[:, self._columns]
            values[block_rows.start - start : block_rows.stop - start] = selected
        return values


class StackedSource:
    """The channels of several sources, each truncated or padded with NaN to `sample_count` samples."""

    def __init__(self, sources: Sequence[SampleSource], sample_count: int) -> None:
        self._sources = sources
        self.shape = (sample_count, sum(source.shape[1] for source in sources))
        self.dtype: DType = np.result_type(*(source.dtype for source in sources))

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        values = np.full((max(0, stop - start), self.shape[1]), np.nan, self.dtype)
        column_offset = 0
        for source in self._sources:
            if start < min(stop, source.shape[0]):
                block = source[start:stop]
                values[: len(block), column_offset : column_offset + block.shape[1]] = block
            column_offset += source.shape[1]
        return values


class ResampledSource:
    """A source resampled with zero delay; any slice equals the same rows of the fully resampled signal.

    This is rational polyphase resampling with a Kaiser-windowed sinc filter (Crochiere and Rabiner, 1983, Multirate
    Digital Signal Processing).
    """

    def __init__(self, source: SampleSource, old_rate: float, new_rate: float) -> None:
        if not 1 / _MAX_RATE_RATIO <= new_rate / old_rate <= _MAX_RATE_RATIO:
            raise WidrowError(
                f"the reference's sampling rate, {old_rate:g} Hz, must be within a factor of {_MAX_RATE_RATIO} "
                f"of the primary's, {new_rate:g} Hz"
            )
        lower_rate, higher_rate = sorted((old_rate, new_rate))
        smaller_factor, larger_factor = (
            Fraction(lower_rate / higher_rate).limit_denominator(_MAX_PHASE_COUNT).as_integer_ratio()
        )
        self._up, self._down = (
            (larger_factor, smaller_factor) if new_rate > old_rate else (smaller_factor, larger_factor)
        )
        self._source = source
        self.dtype = source.dtype
        self.shape = (-(-source.shape[0] * self._up // self._down), source.shape[1])
        offsets = np.arange(-_ZERO_CROSSING_COUNT * larger_factor, _ZERO_CROSSING_COUNT * larger_factor + 1)
        coefficients = np.sinc(offsets / larger_factor) * np.kaiser(len(offsets), _KAISER_BETA)
        # Normalise each phase to the same DC gain; otherwise a large DC offset would produce a tone.
        phases = offsets % self._up
        self._coefficients = coefficients / np.bincount(phases, coefficients)[phases] / self._up
        self._margin_periods = (
            _ZERO_CROSSING_COUNT * larger_factor // (self._up * self._down) + 1
        )  # in periods of `down` samples

    def __getitem__(self, rows: slice, /) -> Array:
        from scipy.signal import resample_poly

        start, stop, _ = rows.indices(self.shape[0])
        if stop <= start:
            return np.empty((0, self.shape[1]), self.dtype)
        first_period = start // self._up - self._margin_periods
        stop_period = -(-stop // self._up) + self._margin_periods
        source_start = first_period * self._down
        source_stop = stop_period * self._down
        source_length = self._source.shape[0]
        pad_widths = (max(0, -source_start), max(0, source_stop - source_length))
        padded = np.pad(
            self._source[max(0, source_start) : min(source_stop, source_length)], (pad_widths, (0, 0)), "edge"
        )
        resampled: Array = resample_poly(padded, self._up, self._down, window=self._coefficients)
        return resampled[start - first_period * self._up : stop - first_period * self._up].astype(
            self.dtype, copy=False
        )

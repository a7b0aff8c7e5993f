"""The mapping from the primary's time axis to the reference's, and the reference as seen through it."""

import functools
from copy import replace
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.engine import MIN_AUDIO_RATE_HZ, Path
from widrow.tasks.cancellation.sources import SampleSource, read_block
from widrow.tasks.formatting import format_duration
from widrow.validation import Array, get_working_dtype

_HALF_TAP_COUNT = 32  # of the interpolation filter, which is accurate up to 93 % of the Nyquist frequency
_PHASE_COUNT = 2048  # rounding to the nearest adds an error 67 dB below a tone at the Nyquist frequency
_KAISER_BETA = 7  # about 70 dB of stopband attenuation


class Alignment(NamedTuple):
    """Sample n of the primary coincides with sample n - offset - drift * n of the reference."""

    offset: int = 0
    drift: float = 0
    is_unmatched: bool = False  # whether a search found the reference nowhere in the primary
    is_assumed: bool = False  # whether there was neither a search nor a delay from the user

    @property
    def is_identity(self) -> bool:
        return not (self.offset or self.drift)

    def check_lengths(self, primary_length: int, reference_length: int) -> None:
        """Raise `WidrowError` if arrays of different lengths would be assumed to start together."""
        if self.is_assumed and primary_length != reference_length:
            raise WidrowError(
                f"the primary has {primary_length} samples and the reference has {reference_length}; trim them to the "
                "same time interval, at the same sampling rate, or specify delay. Only for offline audio, with fs "
                f"from {MIN_AUDIO_RATE_HZ} Hz, is the offset found"
            )

    def align_reference(self, reference: SampleSource, sample_count: int, fill_value: float = np.nan) -> SampleSource:
        """Return `reference` on the time axis of a primary with `sample_count` samples, padded with `fill_value`."""
        if self.is_identity and reference.shape[0] == sample_count:
            return reference
        return _AlignedSource(reference, self, sample_count, fill_value)

    def restore_delay(self, path: Path) -> Path:
        """Return a `path` from the aligned reference as one from the original, at the start of the primary."""
        return replace(path, delay=path.delay + self.offset) if path.taps else path

    def format_notes(self, fs: float | None, has_path: bool) -> list[str]:
        """Return the sentences for the summary. `has_path` is whether any interference was then detected."""
        if self.is_unmatched and not has_path:
            return ["No match was found between the reference and the primary at any offset; check the reference."]
        if self.is_identity or not (fs and has_path):
            return []
        later, earlier = ("reference", "primary") if self.offset > 0 else ("primary", "reference")
        note = f"The {later} starts {format_duration(round(abs(self.offset) / fs, 3))} into the {earlier}"
        if self.drift:
            speed = "slower" if self.drift > 0 else "faster"
            note += f"; the sound plays {1e6 * abs(self.drift):,.0f} ppm {speed} in the primary"
        return [note + "."]


class _AlignedSource:
    """A shifted and resampled `SampleSource`."""

    def __init__(self, source: SampleSource, alignment: Alignment, sample_count: int, fill_value: float) -> None:
        self._source, self._alignment, self._fill_value = source, alignment, fill_value
        self.shape, self.dtype = (sample_count, source.shape[1]), get_working_dtype(source.dtype)

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        offset, step = self._alignment.offset, 1 - self._alignment.drift
        if step == 1:
            return read_block(self._source, start - offset, stop - offset, self._fill_value)
        first, last = int(start * step) - _HALF_TAP_COUNT, int(stop * step) + _HALF_TAP_COUNT + 1
        block = np.array(read_block(self._source, first - offset, last - offset, self._fill_value).T, float, order="C")
        resampled = np.empty((stop - start, self.shape[1]))
        _interpolate(block, first, start, step, _design_interpolator(), resampled)
        return resampled.astype(self.dtype, copy=False)


@functools.cache
def _design_interpolator() -> Array:
    """Return a Kaiser-windowed sinc filter for each fraction of a sample from 0 to 1."""
    fractions = np.linspace(0, 1, _PHASE_COUNT + 1)[:, np.newaxis]
    distances = np.arange(1 - _HALF_TAP_COUNT, _HALF_TAP_COUNT + 1) - fractions
    filters = np.sinc(distances) * np.i0(_KAISER_BETA * np.sqrt(1 - (distances / _HALF_TAP_COUNT) ** 2))
    return np.asarray(filters / filters.sum(axis=1, keepdims=True))


@kernel
def _interpolate(rows: Array, first: int, start: int, step: float, filters: Array, out: Array) -> None:
    """Evaluate `rows`, which begin at index `first`, at the indices (`start` + n) * `step`."""
    for channel in range(len(rows)):
        for n in range(len(out)):
            position = (start + n) * step
            taps = filters[round((position - int(position)) * _PHASE_COUNT)]
            samples = rows[channel, int(position) - first + 1 - _HALF_TAP_COUNT :]
            total = 0.0
            for k in range(2 * _HALF_TAP_COUNT):
                total += taps[k] * samples[k]
            out[n, channel] = total

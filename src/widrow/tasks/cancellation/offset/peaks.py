"""Correlation peaks between excerpts of one signal and the whole of another, in bounded memory.

Both are reduced to about 2 kHz and whitened, as in GCC-PHAT (Knapp and Carter, 1976). Indices are at that rate.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.tasks.cancellation.echo.mixing import compute_stft, invert_stft
from widrow.tasks.cancellation.sources import SampleSource, iter_block_ranges, read_block
from widrow.validation import Array

SEARCH_RATE_HZ = 2000
EXCERPT_LENGTH = 4096
_LOWPASS_PHASE_COUNT = 4  # length of the anti-aliasing filter, in decimated samples
_WHITENING_HOP = 128
_WHITENING_FLOOR_FRACTION = 1e-3  # of a frame's mean magnitude
_MAX_BLOCK_LENGTH = 2**15  # lags for each transform
_CELL_LENGTH = 16  # lags, of which only the strongest can be a peak
_PEAK_COUNT = 16  # kept for each excerpt; repetitive music matches in many places
_END_EXCERPT_COUNT = 8  # at each end of a long signal


class WhitenedSignal:
    """The sum of a source's channels, decimated, with unit magnitude at every time and frequency."""

    def __init__(self, source: SampleSource, factor: int) -> None:
        self._source, self._factor = source, factor
        self.length = source.shape[0] // factor
        times = (np.arange(_LOWPASS_PHASE_COUNT * factor) + 0.5) / factor - _LOWPASS_PHASE_COUNT / 2
        lowpass = np.sinc(times) * np.cos(np.pi * times / _LOWPASS_PHASE_COUNT)
        self._phases = lowpass.reshape(_LOWPASS_PHASE_COUNT, factor)

    def read(self, start: int, length: int) -> Array:
        """Return `length` samples, with zeros in gaps and beyond the ends. `_WHITENING_HOP` must divide `length`."""
        samples = np.zeros((length, self._source.shape[1]))
        first, stop = max(start, 0), min(start + length, self.length)
        if first >= stop:
            return np.zeros(length, np.float32)
        for begin, end in iter_block_ranges(stop - first, self._factor * samples.shape[1]):
            samples[first - start :][begin:end] = self._decimate(first + begin, end - begin)
        # The differences have no offset, and less spectral leakage from the bass.
        samples[first - start : stop - start - 1] = np.diff(samples[first - start : stop - start], axis=0)
        samples[stop - start - 1] = samples[~np.isfinite(samples)] = 0
        samples /= np.abs(samples).mean(axis=0) + np.finfo(float).tiny
        spectra = compute_stft(samples.sum(axis=1).astype(np.float32), _WHITENING_HOP)
        magnitudes = np.abs(spectra)
        magnitudes += _WHITENING_FLOOR_FRACTION * magnitudes.mean(axis=1, keepdims=True) + np.float32(1e-20)
        return invert_stft(spectra / magnitudes)

    def _decimate(self, start: int, length: int) -> Array:
        block = read_block(self._source, start * self._factor, (start + length + len(self._phases)) * self._factor)
        with np.errstate(invalid="ignore", over="ignore"):  # an infinite sample is a gap
            sums = self._phases.astype(block.dtype) @ block.T.reshape(block.shape[1], -1, self._factor).mT
            return np.asarray(sum(sums[:, phase, phase : phase + length] for phase in range(len(self._phases)))).T


class Peaks(NamedTuple):
    """Arrays of shape (excerpts, peaks). The last peak of an excerpt is its best within the range of short lags."""

    times: Array  # of the excerpt's centre, in the primary
    lags: Array
    scores: Array  # in standard deviations


def place_excerpts(length: int, count: int) -> Array:
    """Return the starts of up to `count` evenly spaced excerpts."""
    count = max(min(count, length // EXCERPT_LENGTH), 1)
    return np.asarray(np.maximum((np.arange(count) + 0.5) * length / count - EXCERPT_LENGTH / 2, 0), int)


def add_end_excerpts(starts: Array, length: int) -> Array:
    """Return `starts` with more excerpts towards both ends, where two long signals may overlap only briefly."""
    if starts[0] < EXCERPT_LENGTH:
        return starts
    indices = np.geomspace(1, 3 * starts[0] / EXCERPT_LENGTH, _END_EXCERPT_COUNT).astype(int)
    distances = np.unique(indices) * EXCERPT_LENGTH
    return np.concatenate([distances - EXCERPT_LENGTH, starts, length - distances])


def find_peaks(
    primary: WhitenedSignal, reference: WhitenedSignal, starts: Array, stretches: tuple[int, ...], max_short_lag: int
) -> Peaks:
    """Correlate excerpts of the shorter signal, each lengthened by each of `stretches` samples, with the longer."""
    is_swapped = reference.length < primary.length
    shorter, longer = (reference, primary) if is_swapped else (primary, reference)
    min_hop = longer.length // (longer.length // _MAX_BLOCK_LENGTH + 1) + 1
    fft_length = _WHITENING_HOP * fft.next_fast_len((min_hop + EXCERPT_LENGTH) // _WHITENING_HOP + 1, real=True)
    templates = [_make_templates(shorter.read(start, EXCERPT_LENGTH), stretches, fft_length) for start in starts]
    positions, scores = np.zeros((2, len(starts), _PEAK_COUNT + 1))
    hop = fft_length - EXCERPT_LENGTH
    for block_start in range(-EXCERPT_LENGTH // 2, longer.length - EXCERPT_LENGTH // 2, hop):
        block = longer.read(block_start, fft_length)
        if not block.any():
            continue
        spectrum = fft.rfft(block / np.sqrt(block @ block / np.count_nonzero(block)).astype(np.float32))
        for index, start in enumerate(starts):
            cells = np.abs(fft.irfft(spectrum * templates[index])[:, :hop]).max(axis=0).reshape(-1, _CELL_LENGTH)
            indices = cells.argmax(axis=1) + _CELL_LENGTH * np.arange(len(cells))
            all_positions = np.concatenate([positions[index], block_start + indices])
            all_scores = np.concatenate([scores[index], cells.ravel()[indices]])
            best_short = np.where(np.abs(all_positions - start) <= max_short_lag, all_scores, -1).argmax()
            kept = np.append(np.argpartition(all_scores, -_PEAK_COUNT)[-_PEAK_COUNT:], best_short)
            positions[index], scores[index] = all_positions[kept], all_scores[kept]
            if best_short in kept[:-1]:  # a duplicate would displace another peak in the next block
                scores[index, :-1][kept[:-1] == best_short] = 0
    excerpt_starts = np.broadcast_to(starts[:, np.newaxis], positions.shape)
    primary_starts, reference_starts = (positions, excerpt_starts) if is_swapped else (excerpt_starts, positions)
    return Peaks(primary_starts + EXCERPT_LENGTH / 2, primary_starts - reference_starts, scores)


def _make_templates(excerpt: Array, stretches: tuple[int, ...], fft_length: int) -> Array:
    """Return the conjugate spectra of stretched copies of `excerpt`, with unit energy and a common centre."""
    spectrum = fft.rfft(excerpt / (np.linalg.norm(excerpt) or 1))
    copies = np.zeros((len(stretches), fft_length), np.float32)
    for copy, stretch in zip(copies, stretches, strict=True):
        copy[: len(excerpt) + stretch] = fft.irfft(spectrum, len(excerpt) + stretch)
        copy[:] = np.roll(copy, -stretch // 2)
    return np.asarray(fft.rfft(copies).conj())

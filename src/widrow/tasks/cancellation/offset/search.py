"""Selection of the offset and the clock drift: a straight line through the correlation peaks of many excerpts.

One correlation of the whole signals would fail, because drift smears its peak and music repeats itself.
"""

from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.errors import WidrowError
from widrow.tasks.cancellation.engine import MAX_UNSHIFTED_DELAY_SAMPLES, MIN_AUDIO_RATE_HZ, EngineOptions
from widrow.tasks.cancellation.offset.alignment import Alignment
from widrow.tasks.cancellation.offset.peaks import (
    EXCERPT_LENGTH,
    SEARCH_RATE_HZ,
    Peaks,
    WhitenedSignal,
    add_end_excerpts,
    find_peaks,
    place_excerpts,
)
from widrow.tasks.cancellation.sources import SampleSource
from widrow.validation import Array

# Lags and lengths are in samples at about SEARCH_RATE_HZ, and drifts in samples per sample.
_MAX_DRIFT = 1.2e-3
_MAX_SHORT_LAG = 1800  # the estimators find a lag up to this themselves,
_MAX_TRACKED_DRIFT = 1.5e-4  # and track a drift up to this
_MIN_SHORT_VOTE_FRACTION = 0.8  # of the best line's votes, for a line within those limits to be preferred

_QUICK_EXCERPT_COUNT = 3
_EXCERPT_COUNT = 32
_STRETCHES = (-3, 0, 3)  # samples per excerpt, which is 730 ppm
_LAG_TOLERANCE = 3  # between a peak and a line
_ANCHOR_COUNT = 3  # of each excerpt's best peaks, through which lines are drawn
_CHANCE_SCORE = 4.0  # in standard deviations; a peak's vote is its squared score in excess of this
_MIN_QUICK_VOTES = 30.0  # from every excerpt, since two can agree by chance under drift
_MIN_CONCLUSIVE_VOTES = 300.0  # or this many from at least two

_WINDOW_LENGTH = 1024  # for the refinement of a line
_WINDOW_COUNT = 48
_RESPONSE_HALF_LENGTH = 128
_MAX_SLIP = 24  # the largest correction of a line, over the span of the windows
_COARSE_SLIP_STEP = 0.5
_FINE_SLIPS = np.arange(-3, 4) / 8
_MIN_DRIFT_GAIN = 1.15  # of the score, over that without drift
_MIN_TONAL_FRACTION = 0.6  # of the peak, in each quarter of the response
_MIN_MATCH_SCORE = 8.0  # in standard deviations
_MIN_SINGLE_EXCERPT_SCORE = 16.0  # one excerpt can match by a click, such as a signal's abrupt end


class _Line(NamedTuple):
    """The lag as a function of time in the primary."""

    offset: float
    drift: float
    votes: float = 0
    span: tuple[float, float] = (0, 0)  # the times of the first and the last excerpt that agree with it
    min_votes: float = 0  # from the excerpt that agrees least


class _Match(NamedTuple):
    """A refined line, and the evidence for it."""

    offset: float
    drift: float
    score: float  # in standard deviations
    is_tonal: bool  # whether the peak recurs both before and after itself, as no room's response does


def select_alignment(
    primary: SampleSource, reference: SampleSource, options: EngineOptions, *, is_searched: bool
) -> Alignment:
    """Return the user's `delay` if the lengths differ, or else, if `is_searched`, the offset found in audio."""
    lengths, delay = (primary.shape[0], reference.shape[0]), options.delay
    if delay is not None:
        if not -lengths[1] < delay < lengths[0]:
            raise WidrowError(
                f"delay={delay} leaves no overlap between a primary of {lengths[0]:,} samples and a reference of "
                f"{lengths[1]:,}; it must be from {1 - lengths[1]} to {lengths[0] - 1}"
            )
        is_shifted = lengths[0] != lengths[1] and abs(delay) > MAX_UNSHIFTED_DELAY_SAMPLES
        return Alignment(delay if is_shifted else 0)
    is_audio = (options.fs or 0) >= MIN_AUDIO_RATE_HZ and "c" not in (primary.dtype.kind, reference.dtype.kind)
    if options.fs and is_audio and reference.shape[1] and reference is not primary and is_searched:
        return _find_alignment(primary, reference, options.fs)
    return Alignment(is_assumed=True)


def _find_alignment(primary: SampleSource, reference: SampleSource, fs: float) -> Alignment:
    """Return where `reference` occurs in `primary`, or the identity if the estimators need no help to find it."""
    factor = round(fs / SEARCH_RATE_HZ)
    signals = WhitenedSignal(primary, factor), WhitenedSignal(reference, factor)
    length = min(signal.length for signal in signals)
    if length < EXCERPT_LENGTH // 2:
        return Alignment()
    peaks = find_peaks(*signals, place_excerpts(length, _QUICK_EXCERPT_COUNT), (0,), _MAX_SHORT_LAG)
    # Only each excerpt's best peak counts, because the weaker ones of a room can line up under any drift.
    is_best = peaks.scores == peaks.scores.max(axis=1, keepdims=True)
    line = _fit_line(peaks._replace(scores=peaks.scores * is_best), length)
    if _is_conclusively_short(line, length):
        return Alignment()
    starts = add_end_excerpts(place_excerpts(length, _EXCERPT_COUNT), length)
    peaks = find_peaks(*signals, starts, _STRETCHES, _MAX_SHORT_LAG)
    line = _fit_line(peaks, length)
    if _is_conclusively_short(line, length):
        return Alignment()
    match = _refine_line(*signals, line)
    if match.score < (_MIN_MATCH_SCORE if line.span[0] < line.span[1] else _MIN_SINGLE_EXCERPT_SCORE):
        return Alignment(is_unmatched=True)
    # A periodic reference matches at short lags too, though each excerpt may select another cycle.
    short_votes = _compute_votes(peaks.scores[:, -1]).sum()
    is_ambiguous = abs(match.offset) > _MAX_SHORT_LAG and short_votes > _MIN_SHORT_VOTE_FRACTION * line.votes
    if is_ambiguous or match.is_tonal or _is_short(match.offset, match.drift, length):
        return Alignment()
    return Alignment(round(match.offset * factor), match.drift)


def _compute_votes(scores: Array) -> Array:
    return np.asarray(np.maximum(scores**2 - _CHANCE_SCORE**2, 0))


def _is_short(offset: Array | float, drift: Array | float, length: int) -> Array:
    """Return whether the estimators can follow a line over `length` samples."""
    max_lag = np.maximum(np.abs(offset), np.abs(offset + drift * length))
    return np.asarray((max_lag <= _MAX_SHORT_LAG) & (np.abs(drift) <= _MAX_TRACKED_DRIFT))


def _is_conclusively_short(line: _Line, length: int) -> bool:
    has_strong_peaks = line.votes > _MIN_CONCLUSIVE_VOTES and line.span[0] < line.span[1]
    return bool((has_strong_peaks or line.min_votes > _MIN_QUICK_VOTES) and _is_short(line.offset, line.drift, length))


def _fit_line(peaks: Peaks, length: int) -> _Line:
    """Return the line with the most votes, of those through two strong peaks or level through one."""
    columns = np.argsort(peaks.scores[:, :-1])[:, -_ANCHOR_COUNT:]
    columns = np.column_stack([columns, np.full(len(columns), -1)])
    times, lags = (np.take_along_axis(values, columns, axis=1).ravel() for values in (peaks.times, peaks.lags))
    intervals, changes = times - times[:, np.newaxis], lags - lags[:, np.newaxis]
    first, second = np.nonzero((intervals >= EXCERPT_LENGTH / 2) & (np.abs(changes) <= _MAX_DRIFT * intervals))
    drifts = np.concatenate([np.zeros(len(times)), changes[first, second] / intervals[first, second]])
    offsets = np.concatenate([lags, lags[first] - drifts[len(times) :] * times[first]])
    weights = _compute_votes(peaks.scores)

    def count_votes(index: int) -> Array:
        errors = (peaks.lags - offsets[index] - drifts[index] * peaks.times) / _LAG_TOLERANCE
        return np.asarray(weights * np.maximum(1 - errors**2, 0))

    totals = np.array([count_votes(index).max(axis=1).sum() for index in range(len(drifts))])
    best = int(np.argmax(totals / np.where(_is_short(offsets, drifts, length), _MIN_SHORT_VOTE_FRACTION, 1)))
    matched_times = peaks.times[count_votes(best) > 0]
    span = (matched_times.min(), matched_times.max()) if len(matched_times) else (0, 0)
    min_votes = count_votes(best).max(axis=1).min()
    return _Line(offsets[best], drifts[best], totals[best], span, min_votes)


def _refine_line(primary: WhitenedSignal, reference: WhitenedSignal, line: _Line) -> _Match:
    """Return the offset and drift at which the correlations of short windows along `line` add coherently."""
    start, stop = max(line.span[0] - EXCERPT_LENGTH, 0), min(line.span[1] + EXCERPT_LENGTH, primary.length)
    count = min(max(int(stop - start) // _WINDOW_LENGTH, 1), _WINDOW_COUNT)
    times = np.linspace(start, stop - _WINDOW_LENGTH, count).astype(int)
    lags = np.round(line.offset + line.drift * (times + _WINDOW_LENGTH / 2)).astype(int)
    windows = np.array([primary.read(time, _WINDOW_LENGTH) for time in times])
    sources = np.array([reference.read(time, _WINDOW_LENGTH) for time in times - lags])
    correlations = fft.irfft(fft.rfft(windows) * fft.rfft(sources).conj())
    responses = fft.rfft(np.roll(correlations, _RESPONSE_HALF_LENGTH, axis=1)[:, : 2 * _RESPONSE_HALF_LENGTH])
    noise_std = np.sqrt(np.vecdot(windows, windows) @ np.vecdot(sources, sources) / _WINDOW_LENGTH) + 1e-20
    centers = times + _WINDOW_LENGTH / 2
    frequencies = 2 * np.pi * fft.rfftfreq(2 * _RESPONSE_HALF_LENGTH)

    def sum_responses(drift: float) -> _Match:
        offset = line.offset + (line.drift - drift) * centers.mean()
        shifts = offset + drift * centers - lags
        is_inside = np.abs(shifts) < _RESPONSE_HALF_LENGTH
        spectrum = np.sum(responses * np.exp(1j * np.outer(shifts, frequencies)), axis=0, where=is_inside[:, None])
        # Interpolated fourfold, so that the height of the peak does not depend on its fractional lag.
        response = 4 * np.abs(fft.irfft(spectrum, 8 * _RESPONSE_HALF_LENGTH))
        quarter_peaks = response.reshape(4, -1).max(axis=1)
        is_tonal = quarter_peaks.min() > _MIN_TONAL_FRACTION * quarter_peaks.max()
        peak_lag = response.argmax() / 4 - _RESPONSE_HALF_LENGTH
        return _Match(offset + peak_lag, drift, float(response.max() / noise_std), is_tonal)

    def find_best_match(drifts: Array) -> _Match:
        return max(map(sum_responses, drifts[np.abs(drifts) <= _MAX_DRIFT].tolist()), key=lambda match: match.score)

    best = find_best_match(line.drift + np.arange(-_MAX_SLIP, _MAX_SLIP, _COARSE_SLIP_STEP) / (stop - start))
    best = find_best_match(best.drift + _FINE_SLIPS / (stop - start))
    level = sum_responses(0)
    return best if best.score > _MIN_DRIFT_GAIN * level.score else level

"""Offline estimation of the bulk delays, and of the times at which they change.

GCC-PHAT (Knapp and Carter, 1976) scores each lag in each window, and the Viterbi algorithm selects the lag sequence.
"""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import fft, ndimage

from widrow.tasks.cancellation.echo.config import MAX_DELAY_SECONDS, get_decimation_factor
from widrow.validation import Array

WINDOW_SECONDS = 1.5  # time resolution of a change of delay
_TAPER_LENGTH = 64  # decimated samples
_PHAT_FLOOR_FRACTION = 1e-3  # of the mean magnitude

# The lag sequence.
_LAG_RESOLUTION_SECONDS = 0.004  # closer lags are merged, since clocks drift
_MIN_DELAY_CHANGE_SECONDS = 0.006  # the filters track smaller changes without realignment
_NONCAUSAL_SCORE_FACTOR = 0.8
_LONG_LAG_PENALTY = 0.2  # a score at the maximum lag is divided by 1 + this
_SATURATION_PEAK_RATIO = 3  # a squared score saturates at the window's maximum over this,
_MIN_SATURATION_POWER = 150  # or at this many variances if that is larger
_EVIDENCE_GAIN = 9  # a saturated score has a log likelihood of log(1 + this), which is 2.3
_TRANSITION_PENALTY = 3.5  # log likelihood per change of delay

# The onset in each segment.
_PEAK_THRESHOLD_STDS = 7.0
_COHERENT_WINDOW_COUNT = 8  # windows over which a peak's phase is assumed constant
_INCOHERENT_SCORE_FACTOR = 1.3  # multiplies the RMS score over those windows
_MIN_CANDIDATE_FRACTION = 0.75  # of the maximum score
_MIN_ONSET_FRACTION = 0.3  # of the peak's score
_MAX_ONSET_LEAD_SECONDS = 0.1  # range before the peak that is searched for a weaker onset


class DelaySegment(NamedTuple):
    """A range of samples in which each reference's echo begins at a constant lag, or None if no peak is significant."""

    start: int
    stop: int
    lags: list[int | None]


def find_delay_segments(microphone: Array, references: Array, fs: float) -> list[DelaySegment]:
    """Segment finite, zero-mean signals of shapes (samples,) and (references, samples) by their delays."""
    factor = get_decimation_factor(fs)
    window_length, max_lag, resolution = (
        round(seconds * fs / factor) for seconds in (WINDOW_SECONDS, MAX_DELAY_SECONDS, _LAG_RESOLUTION_SECONDS)
    )
    scores = _compute_gcc_phat(_decimate(microphone, factor), _decimate(references, factor), window_length, max_lag)
    # Short lags are more probable. A negative lag is more often the near end's echo in the reference than a late one.
    lags = np.arange(-max_lag, max_lag + 1, dtype=np.float32)
    causality_weights = np.where(lags < -resolution, np.float32(_NONCAUSAL_SCORE_FACTOR), np.float32(1))
    scores *= causality_weights / (1 + _LONG_LAG_PENALTY * np.abs(lags) / max_lag)
    # Scores saturate, so that two simultaneous strong echoes do not cause transitions between them.
    power = ndimage.maximum_filter1d(scores**2, 2 * resolution + 1)[..., ::resolution]
    saturation = np.maximum(power.max(axis=2, keepdims=True) / _SATURATION_PEAK_RATIO, _MIN_SATURATION_POWER)
    log_likelihoods = np.log1p(_EVIDENCE_GAIN * np.minimum(power / saturation, 1))
    lag_indices = _decode_lag_sequence(log_likelihoods[log_likelihoods.max(axis=2).sum(axis=1).argmax()])
    changes = np.flatnonzero(np.abs(np.diff(lag_indices)) * resolution > _MIN_DELAY_CHANGE_SECONDS * fs / factor) + 1
    max_lead = round(_MAX_ONSET_LEAD_SECONDS * fs / factor)
    segments = []
    for start_window, stop_window in itertools.pairwise([0, *changes.tolist(), len(lag_indices)]):
        onsets = (_find_onset(windows[start_window:stop_window], max_lead) for windows in scores)
        onset_lags = [None if onset is None else (onset - max_lag) * factor for onset in onsets]
        stop = stop_window * window_length * factor if stop_window < len(lag_indices) else len(microphone)
        segments.append(DelaySegment(start_window * window_length * factor, stop, onset_lags))
    return segments


def _decimate(samples: Array, factor: int) -> Array:
    """Return the sum of each `factor` samples along the last axis."""
    count = samples.shape[-1] // factor
    return np.asarray(sum(samples[..., phase::factor][..., :count] for phase in range(factor)))


def _find_onset(scores: Array, max_lead: int) -> int | None:
    """Return the lag index at which the echo begins, from the first windows with a strong peak: it may drift later."""
    groups = np.array_split(scores, -(-len(scores) // _COHERENT_WINDOW_COUNT))
    # A stationary peak sums coherently, and a drifting one only in power.
    magnitudes = [np.abs(group.sum(axis=0)) / len(group) ** 0.5 for group in (*groups, scores)]
    incoherent_magnitudes = (_INCOHERENT_SCORE_FACTOR * np.sqrt((group**2).mean(axis=0)) for group in groups)
    magnitudes[:-1] = map(np.maximum, magnitudes, incoherent_magnitudes, strict=False)
    group_maximum = max(magnitude.max() for magnitude in magnitudes[:-1])
    if group_maximum > _PEAK_THRESHOLD_STDS:
        magnitude = next(candidate for candidate in magnitudes if candidate.max() >= group_maximum / 2)
    else:
        magnitude = magnitudes[-1]
        if magnitude.max() <= _PEAK_THRESHOLD_STDS:  # the talker may mask the echo in all windows but one
            magnitude = np.abs(scores).max(axis=0)
        if magnitude.max() <= _PEAK_THRESHOLD_STDS:
            return None
    candidates = np.flatnonzero(magnitude >= _MIN_CANDIDATE_FRACTION * magnitude.max())  # a periodic sound has many
    peak = int(candidates[np.abs(candidates - len(magnitude) // 2).argmin()])
    start = max(peak - max_lead, 0)
    threshold = min(max(_PEAK_THRESHOLD_STDS, _MIN_ONSET_FRACTION * magnitude[peak]), magnitude[peak])
    return start + int((magnitude[start:] >= threshold).argmax())


def _compute_gcc_phat(microphone: Array, references: Array, window_length: int, max_lag: int) -> Array:
    """Return GCC-PHAT in standard deviations, of shape (references, windows, lags from -max_lag to max_lag)."""
    window_count = max(1, -(-len(microphone) // window_length))
    fft_length = fft.next_fast_len(window_length + 2 * max_lag, real=True)
    padding = window_count * window_length - len(microphone)
    edge_distances = np.minimum(np.arange(window_length), np.arange(window_length)[::-1])
    taper = np.minimum(1, edge_distances / _TAPER_LENGTH).astype(microphone.dtype)
    microphone_windows = np.pad(microphone, (0, padding)).reshape(window_count, window_length) * taper
    padded = np.pad(references, ((0, 0), (max_lag, padding + max_lag)))
    reference_windows = np.lib.stride_tricks.sliding_window_view(padded, window_length + 2 * max_lag, axis=1)
    reference_windows = reference_windows[:, ::window_length]
    cross_spectra = fft.rfft(microphone_windows, fft_length).conj() * fft.rfft(reference_windows, fft_length)
    magnitudes = np.abs(cross_spectra)
    cross_spectra /= magnitudes + (_PHAT_FLOOR_FRACTION * magnitudes.mean(axis=-1, keepdims=True) + 1e-30)
    correlations = fft.irfft(cross_spectra, fft_length)[..., 2 * max_lag :: -1]
    # If one signal is mostly silent, the noise is concentrated at a few lags, so the variance is estimated locally.
    power = correlations**2
    variance = np.maximum(ndimage.uniform_filter1d(power, max_lag // 2), power.mean(axis=-1, keepdims=True))
    return np.asarray(correlations / np.sqrt(variance + 1e-30))


def _decode_lag_sequence(log_likelihoods: Array) -> Array:
    """Return the most likely lag index in each window, by the Viterbi algorithm with a constant transition penalty."""
    path_metrics = log_likelihoods.copy()
    for window in range(1, len(path_metrics)):
        previous = path_metrics[window - 1]
        path_metrics[window] += np.maximum(previous, previous.max() - _TRANSITION_PENALTY)
    indices = [int(path_metrics[-1].argmax())]
    for previous in path_metrics[-2::-1]:
        is_unchanged = previous[indices[-1]] >= previous.max() - _TRANSITION_PENALTY
        indices.append(indices[-1] if is_unchanged else int(previous.argmax()))
    return np.array(indices[::-1])

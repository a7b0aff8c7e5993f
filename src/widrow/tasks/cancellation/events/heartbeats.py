"""Detection of the dominant heartbeat: peaks of energy give a template, and its matched filter gives the beats."""

import numpy as np
from scipy import fft, ndimage, signal

from widrow.tasks.cancellation.events.arguments import MIN_EVENT_COUNT
from widrow.tasks.cancellation.events.epochs import EPSILON
from widrow.tasks.cancellation.events.matching import Match, MatchedFilter, cut_windows
from widrow.tasks.cancellation.events.rhythm import (
    MIN_INTERVAL_SECONDS,
    add_ectopic_beats,
    compute_local_median,
    select_beats,
)
from widrow.tasks.cancellation.events.signals import Signals
from widrow.validation import Array

_MIN_RATE_HZ = 200  # signals that are twice as fast or more are decimated
_MAX_BRIDGED_GAP_SECONDS = 0.04
_HIGHPASS_HZ = 3
_QRS_BAND_HZ = (5, 22)  # an adult's; a fetal complex is shorter, so it has less energy here
_ENERGY_SMOOTHING_SECONDS = 0.025
_QRS_PERCENTILE = 98  # of a channel's power
_MAX_POWER_RATIO = 9  # to that percentile, so that an artefact in one channel does not dominate
# The largest peaks at the first spacing belong to the stronger of two hearts. If they are ectopic beats, only the
# second gives the typical shape.
_SEED_SPACINGS_SECONDS = (1.0, 0.45)
_MIN_SEED_COUNT = 3
_MAX_ITERATION_COUNT = 5
_MAX_CHANGED_FRACTION = 0.2  # of the beats, at convergence
_CANDIDATE_SPACING_SECONDS = 0.03
_GAIN_STD = 0.2  # from beat to beat
_GAIN_RANGE = (0.6, 1.5)  # bounds a local gain relative to the median, and a candidate's relative to the local one
_MIN_FIRST_GAIN = 0.7  # of a beat, before the rhythm is known

# What distinguishes a heartbeat. EEG and EMG without one gave median z-scores up to 3, or 7.3 for eye movements.
_MIN_Z_SCORE = 4.5
_MIN_IRREGULAR_Z_SCORE = 10
_REGULAR_TOLERANCE = 0.12  # of the local median interval
_MIN_REGULAR_FRACTION = 0.75  # of the intervals; eye movements gave up to 0.69
_MAX_QUARTILE_RATIO = 2.2  # of irregular intervals
_MAX_INTERVAL_SECONDS = 2.0
_MIN_COVERAGE = 0.3  # of the time
_MIN_COHERENCE = 0.55  # rhythmic bursts of EMG gave up to 0.3, and heartbeats 0.75 or more
_SHARP_FREQUENCY_HZ = 8
_MIN_SHARP_FRACTION = 0.2  # of the power; blinks gave up to 0.14, and heartbeats 0.5 or more
_SHARP_HALF_WINDOW_SECONDS = 0.35


def detect_heartbeats(signals: Signals, fs: float) -> Array:
    """Return the sample index of each beat, or none."""
    row_count, sample_count = signals.rows.shape
    if not row_count or sample_count < MIN_EVENT_COUNT * MIN_INTERVAL_SECONDS * fs:
        return np.zeros(0, np.int64)
    is_finite, width = signals.is_finite, round(_MAX_BRIDGED_GAP_SECONDS * fs) | 1
    if not is_finite.all():
        is_finite = ndimage.minimum_filter1d(ndimage.maximum_filter1d(is_finite, width), width)
    factor = max(int(fs // _MIN_RATE_HZ), 1)
    rows, is_finite = (
        values[:, : sample_count // factor * factor].reshape(row_count, -1, factor)
        for values in (signals.rows, is_finite)
    )
    beats = _Detector(rows.mean(axis=2), is_finite.any(axis=2), fs / factor).detect()
    return np.asarray(beats * factor + factor // 2)


class _Detector:
    def __init__(self, rows: Array, is_finite: Array, fs: float) -> None:
        self._fs, self._duration = fs, np.count_nonzero(is_finite.any(axis=0))
        highpass = signal.butter(2, _HIGHPASS_HZ, "highpass", fs=fs, output="sos")
        self._rows = signal.sosfiltfilt(highpass, rows) * is_finite
        self._filter = MatchedFilter(self._rows, is_finite, fs)
        power = signal.sosfiltfilt(signal.butter(2, _QRS_BAND_HZ, "bandpass", fs=fs, output="sos"), self._rows) ** 2
        power /= np.percentile(power, _QRS_PERCENTILE, axis=1, keepdims=True) + EPSILON
        total_power = np.minimum(power, _MAX_POWER_RATIO).sum(axis=0)
        self._energy = ndimage.gaussian_filter1d(total_power, _ENERGY_SMOOTHING_SECONDS * fs)

    def detect(self) -> Array:
        for spacing_seconds in _SEED_SPACINGS_SECONDS:
            if len(beats := self._track_beats(self._energy, spacing_seconds)):
                return beats
        # A weak heartbeat stands out only after the stronger background is whitened.
        return self._track_beats(self._filter.compute_whitened_energy(), _SEED_SPACINGS_SECONDS[0])

    def _track_beats(self, energy: Array, spacing_seconds: float) -> Array:
        """Return the beats whose shape is that at the peaks of `energy`, if they are a heartbeat."""
        beats: Array = signal.find_peaks(energy, distance=spacing_seconds * self._fs)[0]
        for iteration in range(_MAX_ITERATION_COUNT):
            if len(beats) < _MIN_SEED_COUNT:
                return beats[:0]
            match = self._filter.match_beats(beats)
            previous, beats = beats, self._select_beats(match, beats, has_rhythm=iteration > 0)
            if iteration and len(np.setxor1d(previous, beats)) < _MAX_CHANGED_FRACTION * len(beats):
                break
        if len(beats) < _MIN_SEED_COUNT or match.coherence < _MIN_COHERENCE or not self._is_sharp(beats):
            return beats[:0]
        beats = add_ectopic_beats(beats, self._energy, self._fs)
        return beats if len(beats) >= MIN_EVENT_COUNT and self._is_rhythm(beats, match.z_score) else beats[:0]

    def _select_beats(self, match: Match, beats: Array, *, has_rhythm: bool) -> Array:
        """Return the peaks of `match` that are beats, given the previous `beats`."""
        candidates = signal.find_peaks(match.gains, 0, distance=_CANDIDATE_SPACING_SECONDS * self._fs)[0]
        peaks = cut_windows(match.gains, beats, self._filter.half_width).max(axis=1)
        local_gains = np.interp(candidates, beats, compute_local_median(peaks))
        local_gains = np.maximum(local_gains, max(_GAIN_RANGE[0] * np.median(peaks), EPSILON))
        gains = np.minimum(match.gains[candidates] / local_gains, _GAIN_RANGE[1])
        if not has_rhythm:
            heights = np.zeros(len(match.gains))
            heights[candidates] = match.gains[candidates] * (gains > _MIN_FIRST_GAIN)
            return np.asarray(signal.find_peaks(heights, distance=MIN_INTERVAL_SECONDS * self._fs)[0])
        variances = 1 / (match.precision[candidates] * local_gains**2 + EPSILON) + _GAIN_STD**2
        log_odds = (gains - 0.5) / variances  # of a gain of 1 against one of 0
        intervals = np.interp(candidates, beats[1:], compute_local_median(np.diff(beats)))
        return select_beats(candidates, log_odds, intervals, self._fs)

    def _is_sharp(self, beats: Array) -> bool:
        template = np.median(cut_windows(self._rows, beats, round(_SHARP_HALF_WINDOW_SECONDS * self._fs)), axis=1)
        power = np.square(np.abs(fft.rfft(template * np.hanning(template.shape[1])))).sum(axis=0)
        is_sharp = fft.rfftfreq(template.shape[1], 1 / self._fs) > _SHARP_FREQUENCY_HZ
        return bool(power[is_sharp].sum() > _MIN_SHARP_FRACTION * power.sum())

    def _is_rhythm(self, beats: Array, z_score: float) -> bool:
        """Return whether the intervals are those of a heart. Irregular ones, as in fibrillation, need clearer beats."""
        intervals = np.diff(beats)
        lower, median, upper = np.percentile(intervals, [25, 50, 75])
        deviations = np.abs(intervals / compute_local_median(intervals) - 1)
        is_regular = np.mean(deviations < _REGULAR_TOLERANCE) > _MIN_REGULAR_FRACTION
        is_irregular = upper < _MAX_QUARTILE_RATIO * lower and z_score > _MIN_IRREGULAR_Z_SCORE
        is_sustained = (
            median < _MAX_INTERVAL_SECONDS * self._fs and len(beats) * median > _MIN_COVERAGE * self._duration
        )
        return bool(is_sustained and (is_irregular or (is_regular and z_score > _MIN_Z_SCORE)))

"""Selecting the window of delays between the references and the primary.

This project's own greedy search over the marginal likelihood. Candidate delays come from `align`.
"""

from collections.abc import Iterator

import numpy as np

from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.estimator import Segment
from widrow.tasks.cancellation.smoother.noise_model import NoiseModel
from widrow.tasks.cancellation.smoother.references import WhitenedReferences
from widrow.tasks.cancellation.smoother.shapes import ShapePosterior, compute_overfit_penalty, fit_shape
from widrow.tasks.cancellation.taps import DelayWindow
from widrow.validation import Array

MIN_TAP_COUNT = 16
_MAX_SEARCH_WEIGHT_COUNT = 1024  # taps times references, unless the user sets `taps`
_MIN_SAMPLES_PER_WEIGHT = 4
_PRECURSOR_DIVISOR = 4  # 1/4 of a new window precedes the detected delay

_MAX_SEARCH_ITERATIONS = 16
_ARD_ITERATIONS = 3
_JUMP_FACTOR = 8  # by which a window is extended in one step, under path mismatch
_MAX_JUMP_TAP_COUNT = 256
_MIN_LOG_EVIDENCE = 30.0
_MOVE_PENALTY_FRACTION = 0.02  # of the current log evidence
_BASE_LENGTH_PENALTY = 10  # log evidence
_LENGTH_PENALTY_PER_SAMPLE = 0.02  # log evidence per independent sample, at _MAX_SEARCH_WEIGHT_COUNT weights

_ACTIVE_TAP_FRACTION = 0.3  # of the largest determined_fraction
_MIN_TRIM_MARGIN_TAPS = 2
_TRIM_MARGIN_DIVISOR = 8  # the margin grows by 1/8 of the range of active taps
_MAX_TRIMMED_FRACTION = 0.8  # a window is trimmed only to this fraction of its length or less
_MAX_TRIM_LOSS = 10  # log evidence


def make_initial_window(options: EngineOptions, peak_delay: int, tap_count: int) -> DelayWindow:
    """Return a window that starts slightly before `peak_delay`. `options.taps` and `options.delay` take precedence."""
    tap_count = options.taps or tap_count
    start = peak_delay - tap_count // _PRECURSOR_DIVISOR if options.delay is None else options.delay
    return DelayWindow(start, start + tap_count)


def get_max_tap_count(sample_count: int, reference_count: int) -> int:
    return max(min(_MAX_SEARCH_WEIGHT_COUNT, sample_count // _MIN_SAMPLES_PER_WEIGHT) // reference_count, 1)


def make_warm_start_window(segment: Segment, initial: Path | None, sample_count: int) -> DelayWindow:
    """Return the window of `initial` with a margin, or a default window if it has no taps."""
    options, reference_count = segment.options, len(segment.references)
    max_tap_count = get_max_tap_count(sample_count, reference_count)
    if not (initial and initial.taps):
        return make_initial_window(options, 0, min(MIN_TAP_COUNT, max_tap_count))
    min_tap_count = max(initial.taps + 2 * _MIN_TRIM_MARGIN_TAPS, MIN_TAP_COUNT // min(reference_count, 2))
    tap_count = options.taps or min(min_tap_count, max_tap_count)
    start = initial.delay - (tap_count - initial.taps) // 3 if options.delay is None else options.delay
    return DelayWindow(start, start + tap_count)


class WindowSearch:
    """Extends, moves and trims a delay window while the marginal likelihood of a fixed path increases."""

    def __init__(self, segment: Segment, whitened: WhitenedReferences, noise_model: NoiseModel) -> None:
        self.whitened = whitened
        self.options = segment.options
        self.lag_search = segment.lag_search
        self.reference_count = len(segment.references)
        self.is_tolerant = noise_model.is_tolerant
        self.valid_count = noise_model.valid_count
        self.max_tap_count = get_max_tap_count(noise_model.valid_count, self.reference_count)
        self.whitening_response = self.lag_search.resample_response(
            noise_model.whitening_response, noise_model.fft_length
        )

    def optimize_window(
        self, window: DelayWindow, shape: ShapePosterior, target: Array
    ) -> tuple[DelayWindow, ShapePosterior]:
        """Return the best window and its fit to the whitened `target`, starting from the fit `shape` over `window`."""
        log_evidence = shape.log_evidence - compute_overfit_penalty(shape, window.tap_count)
        for _ in range(_MAX_SEARCH_ITERATIONS):
            for candidate, min_improvement in self._iter_candidates(window, shape, target, log_evidence):
                is_allowed = candidate.tap_count == self.options.taps or (
                    not self.options.taps and candidate.tap_count <= self.max_tap_count
                )
                if is_allowed and candidate != window:
                    candidate_log_evidence, candidate_shape = self._fit_window(candidate, target)
                    if candidate_log_evidence > max(log_evidence, 0) + min_improvement:
                        window, log_evidence, shape = candidate, candidate_log_evidence, candidate_shape
                        break
            else:
                break
        trimmed = self._trim_window(window, shape)
        if trimmed != window:
            trimmed_log_evidence, trimmed_shape = self._fit_window(trimmed, target)
            if trimmed_log_evidence > log_evidence - _MAX_TRIM_LOSS:
                return trimmed, trimmed_shape
        return window, shape

    def _iter_candidates(
        self, window: DelayWindow, shape: ShapePosterior, target: Array, log_evidence: float
    ) -> Iterator[tuple[DelayWindow, float]]:
        """Yield candidate windows, each with the increase in log evidence required to accept it."""
        is_delay_free = self.options.delay is None
        log_evidence = max(log_evidence, 0)
        residual = target - self.whitened.get_tap_matrix(window).compute_output(shape.weights)
        if peak := self._find_correlation_peak(window, residual):
            if is_delay_free and (
                self.options.taps or max(peak.start - window.stop, window.start - peak.stop) > window.tap_count
            ):
                moved = make_initial_window(
                    self.options, peak.start, min(max(MIN_TAP_COUNT, 2 * peak.tap_count), self.max_tap_count)
                )
                yield moved, _MIN_LOG_EVIDENCE + _MOVE_PENALTY_FRACTION * log_evidence
            margin = window.tap_count // 2
            start = peak.start - margin // 2 if is_delay_free and peak.start < window.start else window.start
            merged = DelayWindow(start, peak.stop + margin if peak.stop > window.stop else window.stop)
            yield merged, 2 * self._compute_length_penalty(merged)
        relevance = window.to_impulse_response(shape.determined_fraction).max(axis=1)
        is_truncated = (
            max(relevance[-1], relevance[0] if is_delay_free else 0) >= _ACTIVE_TAP_FRACTION * relevance.max()
        )
        if log_evidence < _MIN_LOG_EVIDENCE or not is_truncated:
            return
        added_taps = min(window.tap_count, self.max_tap_count - window.tap_count)
        prepended_taps = added_taps // 2 if is_delay_free else 0
        extended = DelayWindow(window.start - prepended_taps, window.stop + added_taps - prepended_taps)
        yield extended, self._compute_length_penalty(extended)
        if self.is_tolerant and window.tap_count * _JUMP_FACTOR <= _MAX_JUMP_TAP_COUNT and is_delay_free:
            # Whitening penalises the cut ends of a smooth pulse, so the evidence rises only once the window holds it.
            added_taps = window.tap_count * (_JUMP_FACTOR - 1) // 2
            extended = DelayWindow(window.start - added_taps, window.stop + added_taps)
            yield extended, self._compute_length_penalty(extended)

    def _trim_window(self, window: DelayWindow, shape: ShapePosterior) -> DelayWindow:
        """Return `window` without the leading and trailing taps that the data do not determine."""
        relevance = window.to_impulse_response(shape.determined_fraction).max(axis=1)
        active_taps = np.flatnonzero(relevance >= _ACTIVE_TAP_FRACTION * relevance.max()).tolist()
        margin = _MIN_TRIM_MARGIN_TAPS + (active_taps[-1] - active_taps[0]) // _TRIM_MARGIN_DIVISOR
        first_tap = max(active_taps[0] - margin, 0) if self.options.delay is None else 0
        tap_count = max(min(active_taps[-1] + 1 + margin, window.tap_count) - first_tap, MIN_TAP_COUNT)
        if self.options.taps or tap_count > _MAX_TRIMMED_FRACTION * window.tap_count:
            return window
        start = window.start + min(first_tap, window.tap_count - tap_count)
        return DelayWindow(start, start + tap_count)

    def _compute_length_penalty(self, window: DelayWindow) -> float:
        """Return the log evidence required to accept `window`. Like the run time, it is quadratic in the length."""
        relative_size = window.tap_count * self.reference_count / _MAX_SEARCH_WEIGHT_COUNT
        return (
            _BASE_LENGTH_PENALTY
            + _LENGTH_PENALTY_PER_SAMPLE * relative_size**2 * self.valid_count / self.whitened.variance_inflation
        )

    def _find_correlation_peak(self, window: DelayWindow, residual: Array) -> DelayWindow | None:
        """Return the delays outside `window` where `residual` is most significantly correlated with a reference."""
        scores = self.lag_search.compute_scores(self.whitened.sample_weights * residual, self.whitening_response)
        return self.lag_search.find_peak(scores, window, self.max_tap_count)[0]

    def _fit_window(self, window: DelayWindow, target: Array) -> tuple[float, ShapePosterior]:
        """Fit a fixed path over `window`, and return its penalised log evidence and its posterior."""
        tap_matrix = self.whitened.get_tap_matrix(window)
        shape = fit_shape(
            self.whitened.get_gram(window),
            tap_matrix.correlate_signal(self.whitened.sample_weights * target),
            tap_matrix.tap_count,
            None,
            _ARD_ITERATIONS,
        )
        return shape.log_evidence - compute_overfit_penalty(shape, window.tap_count), shape

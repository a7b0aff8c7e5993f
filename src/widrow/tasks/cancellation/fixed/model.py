"""Fitting a fixed path to one channel, and testing whether that model is adequate."""

import math
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.estimator import STRONG_WHITENING_GAIN_DB, ChannelEstimate, Segment
from widrow.tasks.cancellation.fixed.noise_model import NoiseModel, fit_noise_model
from widrow.tasks.cancellation.fixed.statistics import compute_drift_statistics, select_taps
from widrow.tasks.cancellation.preprocess import LENGTH_MULTIPLE, StandardizedSignal
from widrow.tasks.cancellation.taps import DelayWindow
from widrow.validation import Array

MIN_DIFFUSE_RESPONSE_LENGTH = 2048  # lags; a diffuse response this long is reported, and not fitted
MAX_WEIGHT_COUNT = 256  # taps times references
_MIN_SAMPLES_PER_WEIGHT = 8
_INITIAL_WINDOW = DelayWindow(-4, 12)
_WINDOW_MARGIN_TAPS = 2  # tested on each side of the window in every iteration
_MAX_ITERATIONS = 8
_PILOT_SAMPLES = 8192
_DAMPING_FRACTION = 1e-7  # of the Hessian's diagonal (Marquardt 1963); smaller modes are single-precision noise

# Thresholds. They are strict: a fit that is wrongly called inadequate only costs the smoother's time.
_MIN_LOG_EVIDENCE = 8.0  # nats; below this there is no path, or no drift
DECISIVE_LOG_EVIDENCE = 100.0
_MAX_STEP_FRACTION = 0.02  # of the residual energy; a smaller step leaves the noise model valid
_UNIFORM_WEIGHTING_GAIN_DB = 0.3  # below this the Hessian is exact, so one step converges
MAX_WEIGHTING_GAIN_DB = 4.0  # above this the noise is impulsive, as an ECG is
_MAX_VARIANCE_INFLATION = 1.5
_MAX_MISADJUSTMENT = 0.003  # the expected error power over the residual power


class Fit(NamedTuple):
    window: DelayWindow
    weights: Array  # (taps, references), by increasing delay
    log_evidence: float = 0


class _Step(NamedTuple):
    fit: Fit
    chi_square: float  # of the change in the weights
    drift_log_evidence: float
    variance_inflation: float  # of the gradient, over what the noise model predicts
    hessian: Array  # whose leading rows and columns are those of `fit`, since it is block Toeplitz


def estimate_interference(
    segment: Segment, primary: StandardizedSignal, initial: Path | None = None, *, is_short: bool = False
) -> ChannelEstimate:
    """Fit a fixed path, starting near the delay of `initial`, or else near no delay.

    If `is_short`, the window may move but does not grow.
    """
    return FixedPathEstimator(segment, primary, initial.delay if initial else 0, is_short).estimate()


class FixedPathEstimator:
    def __init__(self, segment: Segment, primary: StandardizedSignal, initial_delay: int, is_short: bool) -> None:
        self.segment, self.primary, self.is_short = segment, primary, is_short
        self.lines, self.lag_search = segment.delay_lines, segment.lag_search
        self.gain: Array | None = None  # of the output at each sample, with a mean square of 1
        self.is_delay_free = segment.options.delay is None
        max_weight_count = min(MAX_WEIGHT_COUNT, primary.valid_count // _MIN_SAMPLES_PER_WEIGHT)
        self.max_tap_count = max(max_weight_count // len(segment.references), 1)
        tap_count = min(_INITIAL_WINDOW.tap_count, self.max_tap_count)
        if is_short:
            self.max_tap_count = tap_count
        start = initial_delay + _INITIAL_WINDOW.start * tap_count // _INITIAL_WINDOW.tap_count
        start = start if segment.options.delay is None else segment.options.delay
        self.initial_window = DelayWindow(start, start + tap_count)
        self.empty_fit = Fit(DelayWindow(0, 0), np.zeros((0, len(segment.references)), segment.dtype))

    def estimate(self) -> ChannelEstimate:
        fit = self._fit_pilot()
        for iteration in range(_MAX_ITERATIONS):
            noise = self.fit_noise_model(fit)
            peak, peak_log_evidence, scores = self.find_peak(fit, noise)
            is_measurable = peak and not self.is_short
            response_length, is_diffuse = self.lag_search.measure_response(scores) if is_measurable else (0, False)
            if is_diffuse and response_length >= MIN_DIFFUSE_RESPONSE_LENGTH:
                break
            step = self.take_step(fit, self.select_window(fit.window), noise)
            is_step_small = step.chi_square < _MAX_STEP_FRACTION * self.primary.valid_count
            is_peak_stronger = peak is not None and peak_log_evidence > step.fit.log_evidence
            if (is_step_small or iteration > 0) and not is_peak_stronger and self._needs_smoother(step, noise):
                fit = step.fit
                break
            # Until the steps are small, a peak may be a sidelobe of the error inside the window.
            if peak and (is_step_small or is_peak_stronger):
                is_far = max(peak.stop - fit.window.start, fit.window.stop - peak.start) > self.max_tap_count
                if is_far and is_peak_stronger and self.is_delay_free and fit.window.tap_count:
                    fit = self.empty_fit  # so that the next iteration starts at the peak
                    continue
                wider_fit = self.take_step(fit, self.select_window(fit.window, peak), noise).fit
                if wider_fit.log_evidence > step.fit.log_evidence + _MIN_LOG_EVIDENCE:
                    fit = wider_fit
                    continue
            fit = step.fit
            if self.is_converged(step, noise, is_step_small):
                estimate = self.make_estimate(fit, response_length, noise)
                return estimate._replace(is_adequate=peak is None and self.is_adequate(step, noise, estimate))
        return self.make_estimate(fit, response_length, noise)

    def find_peak(self, fit: Fit, noise: NoiseModel) -> tuple[DelayWindow | None, float, Array]:
        """Return the lags outside `fit` that the residual is correlated at, their log evidence, and all scores."""
        response = self.lag_search.transform_filter(noise.polynomial)
        scores = self.lag_search.compute_scores(noise.weighted_innovation, response)
        return *self.lag_search.find_peak(scores, fit.window, self.max_tap_count), scores

    def _fit_pilot(self) -> Fit:
        """Fit the middle of the segment by ordinary least squares, which no noise model can mislead."""
        row_count = min(_PILOT_SAMPLES, self.primary.sample_count)
        first_row = (self.primary.sample_count - row_count) // 2
        target, window = self.primary.samples[first_row : first_row + row_count], self.initial_window
        gram, inverse_gram = self.lines.get_exact_gram(window, first_row, row_count, _DAMPING_FRACTION)
        right_side = self.lines.correlate_blocks(target[np.newaxis], window, first_row)[:, 0].astype(gram.dtype)
        energy = float(np.vdot(target, target).real)
        residual_energy = max(energy - np.vdot(right_side, inverse_gram @ right_side).real, _DAMPING_FRACTION * energy)
        return self._select_taps(gram, right_side, window, residual_energy / row_count + 1e-300)

    def select_window(self, window: DelayWindow, peak: DelayWindow | None = None) -> DelayWindow:
        """Return the delays to test: `window` with a margin, extended towards `peak` as far as the limit allows."""
        if not window.tap_count:
            window = peak if peak and self.is_delay_free else self.initial_window
        start, stop, margin = window.start, window.stop, _WINDOW_MARGIN_TAPS
        if peak:
            margin += max(window.tap_count, _INITIAL_WINDOW.tap_count) // 2
            start, stop = min(start, peak.start), max(stop, peak.stop)
        spare_count = max(self.max_tap_count - window.tap_count, 0)
        start = max(start - margin, window.start - spare_count // 2) if self.is_delay_free else window.start
        stop = max(min(stop + margin, start + self.max_tap_count), window.stop)
        return DelayWindow(max(start, -self.lines.max_delay), min(stop, self.lines.max_delay))

    def fit_noise_model(self, fit: Fit) -> NoiseModel:
        output = self.lines.filter_references(fit.window, fit.weights, is_single=True)
        if self.gain is not None:
            output *= self.gain
        # The other rows depend on samples beyond the ends of the references.
        rows = range(max(fit.window.stop - 1, 0), max(self.primary.sample_count + min(fit.window.start, 0), 0))
        return fit_noise_model(self.primary.samples, output, rows, self.primary.gap_indices)

    def take_step(self, fit: Fit, window: DelayWindow, noise: NoiseModel) -> _Step:
        """Take a Newton step over `window`, which contains the window of `fit`."""
        residual = noise.weighted_residual if self.gain is None else noise.weighted_residual * self.gain
        gradients = self.lines.correlate_blocks(residual.reshape(-1, LENGTH_MULTIPLE), window, 0)
        hessian = self.lines.compute_gram(window.tap_count, noise.polynomial, noise.weight_sum)
        hessian.flat[:: len(hessian) + 1] *= 1 + _DAMPING_FRACTION
        weights = _pad_weights(fit, window)
        right_side = gradients.sum(axis=1) + hessian @ weights
        drift_log_evidence, variance_inflation = compute_drift_statistics(gradients, hessian, weights)
        new_fit = self._select_taps(hessian, right_side, window, variance_inflation)
        change = _pad_weights(new_fit, window) - weights
        chi_square = float(np.vdot(change, hessian @ change).real)
        return _Step(new_fit, chi_square, drift_log_evidence, variance_inflation, hessian)

    def _select_taps(self, gram: Array, right_side: Array, window: DelayWindow, noise_variance: float) -> Fit:
        """Solve the normal equations over the part of `window` that has the largest log evidence."""
        weights = np.empty((window.tap_count, len(self.segment.references)), gram.dtype)
        start, stop, log_evidence = select_taps(
            gram, right_side, noise_variance, -window.start, self.is_delay_free, weights
        )
        if log_evidence < _MIN_LOG_EVIDENCE:
            return self.empty_fit
        return Fit(DelayWindow(window.start + start, window.start + stop), weights[start:stop], log_evidence)

    def _needs_smoother(self, step: _Step, noise: NoiseModel, *, is_final: bool = False) -> bool:
        """Return whether the noise is impulsive or the path varies. Unless `is_final`, a step may pass for drift."""
        threshold = _MIN_LOG_EVIDENCE if is_final else max(_MIN_LOG_EVIDENCE, step.chi_square / 2)
        is_drifting = step.drift_log_evidence > threshold and self.segment.options.memory != math.inf
        return is_drifting or noise.weighting_gain_db > MAX_WEIGHTING_GAIN_DB

    def is_converged(self, step: _Step, noise: NoiseModel, is_step_small: bool) -> bool:
        if step.chi_square <= step.variance_inflation * max(step.fit.weights.size, 1):  # within the standard error
            return True
        is_hessian_exact = noise.weighting_gain_db < _UNIFORM_WEIGHTING_GAIN_DB
        return is_step_small and is_hessian_exact and step.drift_log_evidence < _MIN_LOG_EVIDENCE

    def is_adequate(self, step: _Step, noise: NoiseModel, estimate: ChannelEstimate) -> bool:
        """Return whether the evidence rules out any useful gain from a more general estimator."""
        if self._needs_smoother(step, noise, is_final=True) or step.variance_inflation > _MAX_VARIANCE_INFLATION:
            return False
        if size := step.fit.weights.size:
            gram = self.lines.get_unfiltered_gram(step.fit.window.tap_count)
            error_power = step.variance_inflation * np.linalg.solve(step.hessian[:size, :size], gram).trace().real
            if step.fit.log_evidence < DECISIVE_LOG_EVIDENCE or error_power > _MAX_MISADJUSTMENT * noise.residual_power:
                return False
        if noise.prediction_gain_db < STRONG_WHITENING_GAIN_DB:
            return True
        return self.lag_search.find_dominant_lag(self.primary.compute_residual(estimate.interference)) is None

    def make_estimate(self, fit: Fit, response_length: int, noise: NoiseModel) -> ChannelEstimate:
        sample_count, method = self.primary.sample_count, "the fixed-path estimator"
        if fit.window.tap_count:
            gram = self.lines.get_unfiltered_gram(fit.window.tap_count).reshape(2 * fit.weights.shape)
            energies = sample_count * np.einsum("ir,irjr,jr->r", fit.weights.conj(), gram, fit.weights).real
            path = Path(fit.weights[np.newaxis], np.array([sample_count // 2]), fit.window.start, energies=energies)
            interference = self.lines.filter_references(fit.window, fit.weights, is_single=False)
            estimate = ChannelEstimate(interference, path, method)
        else:
            estimate = ChannelEstimate.make_empty(self.segment, method)
        is_strong = noise.prediction_gain_db >= STRONG_WHITENING_GAIN_DB
        return estimate._replace(is_adequate=False, response_length=response_length, is_whitening_strong=is_strong)


def _pad_weights(fit: Fit, window: DelayWindow) -> Array:
    """Return the weights of `fit` over the larger `window`, flattened."""
    weights = np.zeros((window.tap_count, fit.weights.shape[1]), fit.weights.dtype)
    weights[fit.window.start - window.start :][: fit.window.tap_count] = fit.weights
    return weights.ravel()

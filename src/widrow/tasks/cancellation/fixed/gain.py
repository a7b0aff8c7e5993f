"""A fixed response times one slowly varying gain: the commonest drift, at a fraction of the smoother's cost.

The gain and the response are fitted alternately. The fixed-path estimator's tests then decide whether that is adequate.
"""

import math
from copy import replace

import numpy as np

from widrow.kernels.correlation import correlate_rows
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.estimator import ChannelEstimate, Segment
from widrow.tasks.cancellation.fixed.model import DECISIVE_LOG_EVIDENCE, MAX_WEIGHTING_GAIN_DB, Fit, FixedPathEstimator
from widrow.tasks.cancellation.fixed.noise_model import WEIGHT_BLOCK_SIZE, NoiseModel
from widrow.tasks.cancellation.gains.model import GainModel, GainSmoother, get_snapshot_times, interpolate_blocks
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import sum_blocks
from widrow.tasks.cancellation.taps import DelayWindow
from widrow.validation import Array

_MAX_ITERATIONS = 3
_MIN_MEMORY_BLOCKS = 3
_PRIOR_VARIANCE = 0.5  # of the gain's deviation from 1
_MIN_GAIN = 0.3  # of its RMS value; the tests assume that all samples carry similar information


def estimate_interference(segment: Segment, primary: StandardizedSignal, initial: Path) -> ChannelEstimate | None:
    """Return the estimate for real signals, starting from the fixed path `initial`; None unless it is adequate."""
    return _GainEstimator(segment, primary, initial.delay, is_short=False).estimate_with_gain(initial)


class _GainEstimator(FixedPathEstimator):
    def estimate_with_gain(self, initial: Path) -> ChannelEstimate | None:
        fit = Fit(DelayWindow(initial.delay, initial.delay + initial.taps), initial.weights[0])
        block_gains = np.ones(self.segment.padded_length // WEIGHT_BLOCK_SIZE)
        for iteration in range(_MAX_ITERATIONS):
            if not (update := self._refit_gain(fit, block_gains)):
                return None
            block_gains, model = update
            scale = math.sqrt(np.mean(block_gains[: self.primary.sample_count // WEIGHT_BLOCK_SIZE] ** 2))
            block_gains, fit = block_gains / scale, fit._replace(weights=scale * fit.weights)
            gain = interpolate_blocks(block_gains, WEIGHT_BLOCK_SIZE, self.segment.padded_length)
            if gain[: self.primary.sample_count].min() < _MIN_GAIN:
                return None
            self.gain = gain.astype(np.float32)
            noise = self.fit_noise_model(fit)
            step = self.take_step(fit, self.select_window(fit.window), noise)
            fit = step.fit
            if not fit.window.tap_count:
                return None
            if iteration and self.is_converged(step, noise, is_step_small=False):
                estimate = self._apply_gain(self.make_estimate(fit, 0, noise), gain, model)
                is_adequate = not self.find_peak(fit, noise)[0] and self.is_adequate(step, noise, estimate)
                return estimate if is_adequate else None
        return None

    def _refit_gain(self, fit: Fit, block_gains: Array) -> tuple[Array, GainModel] | None:
        """Return the gain in each block, or None unless it varies, smoothly, under noise that is not impulsive."""
        noise = self.fit_noise_model(fit)
        if noise.weighting_gain_db > MAX_WEIGHTING_GAIN_DB:
            return None
        regressor = self._whiten_output(fit, noise)
        precision = sum_blocks(regressor * regressor, WEIGHT_BLOCK_SIZE).astype(float) * noise.block_weights
        observation = sum_blocks(regressor * noise.weighted_innovation, WEIGHT_BLOCK_SIZE)
        smoother = GainSmoother(precision, observation + precision * (block_gains - 1), _PRIOR_VARIANCE)
        model = smoother.select_model(_MIN_MEMORY_BLOCKS, math.inf)
        posterior = smoother.compute_posterior(model)
        if model.jumps or posterior.log_evidence < DECISIVE_LOG_EVIDENCE:
            return None
        return 1 + posterior.mean, model

    def _whiten_output(self, fit: Fit, noise: NoiseModel) -> Array:
        output = self.lines.filter_references(fit.window, fit.weights, is_single=True)
        delay_line = np.pad(output, (len(noise.polynomial) - 1, 0))
        return np.asarray(correlate_rows(noise.polynomial[np.newaxis, ::-1], delay_line, 0, len(output))[0])

    def _apply_gain(self, estimate: ChannelEstimate, gain: Array, model: GainModel) -> ChannelEstimate:
        path, times = estimate.path, get_snapshot_times(self.primary.sample_count)
        interference = gain * estimate.interference + self.segment.references.modulate_means(path.weights[0], gain)
        weights = gain[times, np.newaxis, np.newaxis] * path.weights
        path = replace(path, weights=weights, times=times, memory=model.memory * WEIGHT_BLOCK_SIZE)
        return estimate._replace(interference=interference, path=path, method="the gain tracker", is_adequate=True)

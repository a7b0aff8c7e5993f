"""The events' interference and the signal of interest, each of which is refitted given the other."""

import numpy as np
from scipy import ndimage

from widrow.tasks.cancellation.events.ectopic import find_ectopic_events
from widrow.tasks.cancellation.events.noise import (
    Whitener,
    compute_weights,
    find_whitened_samples,
    fit_spatial_whitener,
)
from widrow.tasks.cancellation.events.signals import bridge_gaps
from widrow.tasks.cancellation.events.train import EventTrain, solve_template
from widrow.tasks.cancellation.events.variation import fit_variation
from widrow.tasks.cancellation.events.window import cover_interval, find_support
from widrow.validation import Array

_SHIFT_DIVISOR = 25  # an event may move by 1/25 of the interval, which is also the length of an outlier
_MIN_SHIFT_SAMPLES = 3
_MIN_DECAY_SAMPLES = 100
_DRIFT_INTERVALS = 2
_ECTOPIC_ITERATION_COUNT = 3  # the two trains overlap, so each is fitted in turn


class EventModel:
    """`trains` has the typical events and any ectopic ones. They are fitted to the signals after whitening."""

    def __init__(self, signals: Array, is_finite: Array, times: Array, interval: int, *, has_offset: bool) -> None:
        """If `has_offset`, the data decide how a constant is divided between the signals and the template."""
        self._signals, self._is_finite, self._is_valid = signals, is_finite, find_whitened_samples(is_finite)
        self._interval, self._outlier_samples = interval, max(interval // _SHIFT_DIVISOR, _MIN_SHIFT_SAMPLES) | 1
        self._has_offset = has_offset
        train = EventTrain(times, cover_interval(interval), signals.shape, self._outlier_samples)
        weights = is_finite.astype(np.float32)
        self._unit_template = solve_template(train.grid, train.gains, weights, weights)[0]  # its train is 1
        train.refit_template(signals, weights)
        self.trains, self.interference = [train], train.synthesize()
        self.templates = [train.template]  # not whitened, unlike those of the trains

    def subtract_baseline(self, levels: Array) -> None:
        """Move a constant for each channel from the interference to the signal of interest."""
        change = levels[:, np.newaxis] * self._unit_template
        self.templates = [template - change for template in self.templates]
        for train in self.trains:
            self.interference = self.interference - train.grid.superpose(train.gains[:, :, np.newaxis] * change)

    def _refit_noise(self) -> None:
        """Fit the whitening filters and the weights to the residual."""
        is_finite, is_valid = self._is_finite, self._is_valid
        offsets = np.mean(self._signals - self.interference, axis=1, keepdims=True, where=is_finite)
        self._signals = (self._signals - offsets) * is_finite
        residual = (self._signals - self.interference) * is_finite
        self._whitener = whitener = Whitener(
            bridge_gaps(residual, is_finite), is_finite, max(self._interval, _MIN_DECAY_SAMPLES)
        )
        self._whitened, residual = whitener.whiten(self._signals), whitener.whiten(residual) * is_valid
        if not self._has_offset:  # a strong drift gets through the damped filters
            drift = ndimage.uniform_filter1d(residual, _DRIFT_INTERVALS * self._interval) * is_valid
            self._whitened, residual = self._whitened - drift, residual - drift
        for train, template in zip(self.trains, self.templates, strict=True):
            train.template = whitener.whiten(template)
        template = self.trains[0].template
        self._rotation = rotation = fit_spatial_whitener(residual, is_valid, template)
        self._weights = compute_weights(residual, is_valid, template, self._outlier_samples)
        self._rotated_residual = rotation @ residual
        self._rotated_weights = compute_weights(
            self._rotated_residual, is_valid.any(axis=0), rotation @ template, self._outlier_samples
        )

    def select_window(self, limits: range) -> None:
        """Set the template's lags, within `limits`."""
        self._refit_noise()
        train = self.trains[0]
        self._refit_template(train, self._weights)
        support = find_support(train, self._get_whitened_residual(), self._is_valid, limits)
        train.set_lags(cover_interval(self._interval, support))
        self._refit_without_weights(is_exact=True)

    def separate_ectopic_events(self) -> None:
        """Move any events of another shape to a train of their own."""
        train = self.trains[0]
        is_ectopic = find_ectopic_events(train, self._get_whitened_residual(), self._rotation, self._interval)
        if is_ectopic.any():
            self.trains = [train.select(~is_ectopic), train.select(is_ectopic)]
            for _ in range(_ECTOPIC_ITERATION_COUNT):
                self._refit_without_weights(is_exact=False)
            self.refit(is_searching=True)

    def _refit_without_weights(self, *, is_exact: bool) -> None:
        """Refit the templates after a change of the model, whose earlier errors must not count as outliers."""
        for train in self.trains:
            self._refit_template(train, self._is_valid.astype(np.float32), is_exact=is_exact)
        self._update_interference()

    def _refit_template(self, train: EventTrain, weights: Array, *, is_exact: bool = False) -> Array:
        return train.refit_template(
            self._get_whitened_residual(), weights, is_exact=is_exact, has_offset=self._has_offset
        )

    def refit(self, *, is_searching: bool = False, has_variation: bool = False) -> None:
        """Update every parameter once. `is_searching` lets events move by more than a sample."""
        self._refit_noise()
        for train in self.trains:
            train.shrink_template(self._refit_template(train, self._weights), self._rotation)
            if is_searching:
                train.search_times(self._get_whitened_residual(), self._weights)
            train.refit_events(self._get_whitened_residual(), self._rotated_weights, self._rotation)
            if len(self._signals) > 1:
                train.refit_channel_gains(self._get_whitened_residual(), self._weights)
        self._update_interference(has_variation=has_variation)

    def _update_interference(self, *, has_variation: bool = False) -> None:
        estimate, rotation = self._synthesize(), self._rotation
        for train in self.trains if has_variation else ():
            residual = rotation @ ((self._whitened - estimate) * self._is_valid)
            estimate += np.linalg.inv(rotation) @ fit_variation(
                train.grid, residual, self._rotated_residual, self._rotated_weights, rotation @ train.template
            )
        self.interference = self._whitener.unwhiten(estimate)
        self.templates = [self._whitener.unwhiten(train.template) for train in self.trains]

    def _synthesize(self) -> Array:
        estimate = self.trains[0].synthesize()
        for train in self.trains[1:]:
            estimate += train.synthesize()
        return estimate

    def _get_whitened_residual(self) -> Array:
        return np.asarray((self._whitened - self._synthesize()) * self._is_valid)

"""The lags that an event lasts."""

import numpy as np
from scipy import ndimage

from widrow.tasks.cancellation.events.epochs import TAP_COUNT, EpochGrid
from widrow.tasks.cancellation.events.train import EventTrain, solve_template
from widrow.tasks.signals import find_runs
from widrow.validation import Array

_LEAD_FRACTION = 0.3  # of the interval; a heartbeat's P wave starts within it
_MIN_POWER_RATIO = 6  # of the template to its noise
_MODEL_ERROR_FRACTION = 3e-5  # of the template's peak power; errors of interpolation and gain add this to the noise
_MAX_IRREGULAR_NOISE_RATIO = 4  # of the template's noise to that of events that do not overlap
_TAIL_FACTOR = 1.5
_TESTED_AXIS_COUNT = 2  # the template's strongest spatial axes
_SMOOTHING_DIVISOR = 16  # power is averaged over 1/16 of the window
_NOISE_SMOOTHING_FACTOR = 8
_MARGIN_SAMPLES = TAP_COUNT // 2


def cover_interval(interval: int, support: range = range(0)) -> range:
    """Return lags that include `support` and span at least `interval`. Shrinkage zeroes those that are not needed."""
    start = min(support.start, max(-round(_LEAD_FRACTION * interval), support.stop - interval))
    return range(start - _MARGIN_SAMPLES, max(support.stop, start + interval) + _MARGIN_SAMPLES)


def find_support(train: EventTrain, residual: Array, is_valid: Array, limits: range) -> range:
    """Return the lags within `limits` at which the template is significant, given its whitened `residual`."""
    tested = train.grid.lags
    while True:
        tested = range(max(tested.start - len(tested) // 3, limits.start), min(tested.stop + len(tested), limits.stop))
        support = _test_lags(train, residual, is_valid, tested)
        if support.stop < tested.stop or tested.stop == limits.stop:
            return support


def _test_lags(train: EventTrain, residual: Array, is_valid: Array, tested: range) -> range:
    """Compare a template that spans `tested` with one that is fitted to white noise.

    The noise is far higher if the events are regular, since only the first and last tell their overlapping parts apart.
    """
    lags, grid = train.grid.lags, EpochGrid(train.grid.times, tested, residual.shape[1])
    axes = np.linalg.svd(train.template, full_matrices=False)[0].T[:_TESTED_AXIS_COUNT]
    noise = np.random.default_rng(0).standard_normal((1, residual.shape[1]), np.float32)
    signals = np.concatenate([axes @ residual, noise])
    weights = np.broadcast_to(is_valid.mean(axis=0, dtype=np.float32), signals.shape)
    gains = np.repeat(train.common_gains[:, np.newaxis], len(signals), axis=1)
    templates = solve_template(grid, gains, signals, weights, is_exact=True, has_offset=True)[0].astype(float)
    templates[:-1] += axes @ train.get_template(tested)
    width = max(len(lags) // _SMOOTHING_DIVISOR, _MARGIN_SAMPLES)
    power = ndimage.uniform_filter1d((templates[:-1] ** 2).mean(axis=0), width)
    noise_power = ndimage.uniform_filter1d(templates[-1] ** 2, _NOISE_SMOOTHING_FACTOR * width)
    is_significant = power > (_MIN_POWER_RATIO + _MODEL_ERROR_FRACTION * power.max()) * noise_power
    runs = find_runs(ndimage.maximum_filter1d(is_significant, 2 * width)) + tested.start
    runs = runs[(runs[:, 1] > lags.start) & (runs[:, 0] < lags.stop)]
    start, stop = int(runs.min(initial=0)), int(runs.max(initial=0))
    # The whitening filter hides a tail that has not been fitted. Allowing for one costs little if events are irregular.
    if np.median(noise_power) * len(gains) < _MAX_IRREGULAR_NOISE_RATIO:
        stop = min(round(stop * _TAIL_FACTOR), tested.stop)
    return range(start, stop)

"""Events whose shape is not a variation of the template, such as ventricular beats."""

import numpy as np

from widrow.tasks.cancellation.events.epochs import EPSILON, EpochGrid
from widrow.tasks.cancellation.events.train import EventTrain
from widrow.validation import Array

_AXIS_COUNT = 3
_HALF_WIDTH_DIVISOR = 8  # shapes are compared within 1/8 of the interval from the template's peak
_MIN_ERROR_FRACTION = 0.2  # of the template's energy
_BACKGROUND_PERCENTILE = 80  # of random windows; such a window has a fetal beat, if there are any
_MIN_BACKGROUND_RATIO = 2.5
_MIN_GAIN_CHANGE = 0.3
_MAX_PREMATURE_RATIO = 0.87  # of the preceding interval to the median


def find_ectopic_events(train: EventTrain, residual: Array, rotation: Array, interval: int) -> Array:
    """Return a mask of the events that the median one does not fit, given the whitened `residual` of `train`.

    Signal of interest on top of a typical event must not count. So the event must also be early or lack the
    template, and its error must exceed that just before it and that at random times.
    """
    axes, times = rotation[:_AXIS_COUNT], train.grid.times
    peak_lag = train.grid.lags[np.square(axes @ train.template).sum(axis=0).argmax()]
    half_width = max(interval // _HALF_WIDTH_DIVISOR, 1)
    lags = range(peak_lag - half_width, peak_lag + half_width + 1)
    grid, residual = EpochGrid(times, lags, residual.shape[1]), axes @ residual
    own_epochs = axes @ (train.gains[:, :, np.newaxis] * train.get_template(lags))
    epochs = (grid.interpolate(residual) + own_epochs).reshape(len(times), -1)
    template = np.median(epochs, axis=0)
    energy = template @ template + EPSILON
    gains = epochs @ template / energy
    errors = np.square(epochs - np.outer(gains, template)).sum(axis=1)
    random_offsets = np.random.default_rng(0).integers(-interval // 2, interval // 2, len(times))
    preceding, random = (
        np.square(grid.cut(residual, offsets)).sum(axis=(1, 2)) for offsets in (-len(lags), random_offsets)
    )
    background = np.maximum(np.percentile(random, _BACKGROUND_PERCENTILE), preceding)
    is_different = errors > np.maximum(_MIN_BACKGROUND_RATIO * background, _MIN_ERROR_FRACTION * energy)
    is_premature = np.diff(times, prepend=-np.inf) < _MAX_PREMATURE_RATIO * np.median(np.diff(times))
    is_ectopic: Array = is_different & (is_premature | (np.abs(gains - 1) > _MIN_GAIN_CHANGE))
    return is_ectopic & (is_ectopic.mean() <= 0.5)  # otherwise no shape is typical

"""The fit of the events' interference, alternating with that of the signal of interest."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from widrow.tasks.cancellation.events.baseline import estimate_baseline
from widrow.tasks.cancellation.events.epochs import TAP_COUNT
from widrow.tasks.cancellation.events.model import EventModel
from widrow.tasks.cancellation.events.signals import Signals
from widrow.tasks.cancellation.events.window import cover_interval
from widrow.validation import Array

_MAX_LEAD_INTERVALS = 2
_MAX_TAIL_INTERVALS = 8
_ALIGNMENT_ITERATION_COUNT = 3  # a longer window could fit timing errors, so these precede its selection
_MAX_WINDOW_ITERATION_COUNT = 4
_MIN_WINDOW_GROWTH = 1.15  # the window is selected again while it grows by this factor
_FINAL_ITERATION_COUNT = 2  # further ones remove more of the signal of interest
_MIN_GLITCH_RATIO = 10  # of a step between samples to the largest in a typical event
_MAX_VARIANCE_RATIO = 1.2  # after over before; beyond it, the data did not determine a channel's template
MAX_REGULAR_JITTER_SAMPLES = 2  # peak to peak, which allows for rounding


class EventFit(NamedTuple):
    """A fit in the block's units."""

    interference: Array  # (samples, channels)
    template: Array  # (lags, channels)
    first_lag: int
    times: Array  # of the events, in fractional samples
    power_fractions: Array  # of each channel


def get_max_lag(interval: int, max_length: int) -> int:
    """Return the longest time in samples that an event may last, which is at most `max_length`."""
    return min(_MAX_TAIL_INTERVALS * interval, max_length)


def fit_events(signals: Signals, indices: Array, interval: int, max_lag: int) -> EventFit | None:
    """Fit the events at `indices`, most of which are at most `interval` apart. Return None if no channel varies.

    An event lasts one interval if `max_lag` is 0, and otherwise as long as the data show, up to `max_lag`.
    """
    if not len(signals.rows):
        return None
    base = cover_interval(interval)
    limits = range(min(-min(_MAX_LEAD_INTERVALS * interval, max_lag), base.start), max(max_lag, base.stop))
    padding = max_lag + len(limits) + 2 * interval + 4 * TAP_COUNT
    glitches = [_find_glitches(*row, indices, interval) for row in zip(signals.rows, signals.is_finite, strict=True)]
    is_fitted = signals.is_finite & ~np.array(glitches)
    rows, is_finite = (np.pad(values, ((0, 0), (padding, padding))) for values in (signals.rows, is_fitted))
    model = EventModel(
        rows * is_finite, is_finite, _regularize_times(indices) + padding, interval, has_offset=max_lag > 0
    )
    is_outside = np.ones(rows.shape[1], bool)
    is_outside[padding + indices[0] - interval : padding + indices[-1] + 2 * interval] = False

    def subtract_baseline() -> None:
        channels = zip(rows, model.interference, is_finite, signals.zero_levels, strict=True)
        levels = [estimate_baseline(row[mask], fit[mask], is_outside[mask], zero) for row, fit, mask, zero in channels]
        model.subtract_baseline(np.array(levels))

    subtract_baseline()
    for _ in range(_ALIGNMENT_ITERATION_COUNT if max_lag else 1):
        model.refit(is_searching=True)
    model.separate_ectopic_events()
    for _ in range(_MAX_WINDOW_ITERATION_COUNT if max_lag else 0):
        lag_count = len(model.trains[0].grid.lags)
        model.select_window(limits)
        model.refit()
        if len(model.trains[0].grid.lags) < _MIN_WINDOW_GROWTH * lag_count:
            break
    if not max_lag:
        subtract_baseline()  # drift and ectopic beats bias the first estimate
    for iteration in range(_FINAL_ITERATION_COUNT):
        model.refit(is_searching=not iteration, has_variation=True)
    interference = model.interference[:, padding:-padding] * signals.is_finite
    before, after = (
        np.var(values, axis=1, where=signals.is_finite) for values in (signals.rows, signals.rows - interference)
    )
    is_kept = (after < _MAX_VARIANCE_RATIO * before)[:, np.newaxis]
    interference *= is_kept
    fractions = np.zeros(len(signals.scales))
    fractions[signals.scales > 0] = interference.var(axis=1)
    return EventFit(
        signals.restore_block(interference),
        signals.restore_block(model.templates[0] * is_kept),
        model.trains[0].grid.lags.start,
        np.sort(np.concatenate([train.grid.times for train in model.trains])) - padding,
        fractions.reshape(-1, 1 + signals.is_complex).mean(axis=1),
    )


def _regularize_times(indices: Array) -> Array:
    """Return the line through `indices` if they are its rounded values, and otherwise `indices`."""
    numbers = np.arange(len(indices))
    line = np.polyval(np.polyfit(numbers, indices, 1), numbers) if len(indices) > 1 else indices
    return line if np.ptp(indices - line) <= MAX_REGULAR_JITTER_SAMPLES else indices


def _find_glitches(samples: Array, is_finite: Array, indices: Array, interval: int) -> Array:
    """Return a mask of the samples near a jump, such as an electrode's pop, that would dominate a mean."""
    steps = np.abs(np.diff(samples, prepend=samples[0])) * is_finite
    peaks = np.maximum.reduceat(steps, np.unique(np.clip(indices - interval // 2, 0, len(samples) - 1)))
    is_jump = steps > _MIN_GLITCH_RATIO * np.median(peaks[peaks > 0] if peaks.any() else np.inf)
    if not 0 < 2 * TAP_COUNT * np.count_nonzero(is_jump) < np.count_nonzero(is_finite):  # many are the signal itself
        return np.zeros_like(is_jump)
    return np.asarray(ndimage.maximum_filter1d(is_jump, TAP_COUNT))

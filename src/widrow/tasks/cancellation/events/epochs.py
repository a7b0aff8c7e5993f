"""Windows of a signal at fractional event times, and least squares over their sum."""

from collections.abc import Callable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from widrow.kernels.jit import inline, kernel
from widrow.validation import Array

EPSILON = 1e-20  # prevents division by zero, for signals of unit variance
TAP_COUNT = 16  # of the interpolation filter
_TAP_OFFSETS = np.arange(TAP_COUNT) - (TAP_COUNT // 2 - 1)
_WINDOW_EXPONENT = 6.0  # trades the filter's accuracy in the passband against its bandwidth
_DERIVATIVE_STEP_SAMPLES = 0.01
_MAX_SOLVER_STEP_COUNT = 40


def _design_taps(fractions: Array) -> Array:
    """Return a windowed sinc filter for each fractional delay."""
    offsets = _TAP_OFFSETS - fractions[:, np.newaxis]
    window = np.exp(_WINDOW_EXPONENT * (np.sqrt(np.maximum(1 - (2 * offsets / TAP_COUNT) ** 2, 0)) - 1))
    taps = np.sinc(offsets) * window
    return np.asarray(taps / taps.sum(axis=1, keepdims=True), np.float32)


def differentiate(template: Array) -> Array:
    """Return the derivative of the interpolated `template` with respect to the lag."""
    earlier, later = _design_taps(np.array([-0.5, 0.5]) * _DERIVATIVE_STEP_SAMPLES)
    padded = np.pad(template, ((0, 0), (-_TAP_OFFSETS[0], _TAP_OFFSETS[-1])))
    return np.asarray(sliding_window_view(padded, TAP_COUNT, axis=1) @ (later - earlier) / _DERIVATIVE_STEP_SAMPLES)


class EpochGrid:
    """The `lags` about each of `times`, in a signal of `sample_count` samples that contains all of them."""

    def __init__(self, times: Array, lags: range, sample_count: int) -> None:
        self.times, self.lags, self.sample_count = times, lags, sample_count
        self._starts = np.floor(times).astype(np.int64) + lags.start + _TAP_OFFSETS[0]
        self._taps = _design_taps(times - np.floor(times))
        assert 0 <= self._starts.min() <= self._starts.max() <= sample_count - len(lags) - TAP_COUNT

    def cut(self, signals: Array, offsets: Array | int = 0) -> Array:
        """Return the epochs at the nearest samples, plus `offsets`."""
        windows = sliding_window_view(signals, len(self.lags), axis=1).swapaxes(0, 1)
        return np.asarray(windows[np.rint(self.times).astype(np.int64) + self.lags.start + offsets])

    def interpolate(self, signals: Array) -> Array:
        """Return the epochs at the exact times."""
        epochs = np.zeros((len(self.times), len(signals), len(self.lags)), np.float32)
        _interpolate_epochs(np.ascontiguousarray(signals, np.float32), self._starts, self._taps, epochs)
        return epochs

    def superpose(self, epochs: Array) -> Array:
        """Return the sum of `epochs` at their times. This is the adjoint of `interpolate`."""
        signals = np.zeros((epochs.shape[1], self.sample_count), np.float32)
        _superpose_epochs(np.ascontiguousarray(epochs, np.float32), self._starts, self._taps[:, ::-1].copy(), signals)
        return signals

    def solve(
        self,
        residual: Array,
        weights: Array,
        expand: Callable[[Array], Array],
        reduce: Callable[[Array], Array],
        precision: Array,
        tolerance: float,
        *,
        has_offset: bool = False,
    ) -> Array:
        """Return the parameters whose epochs add up to `residual`, by weighted least squares.

        `expand` maps parameters to epochs linearly, `reduce` is its adjoint, and `precision` is the diagonal of the
        normal matrix. Conjugate gradients (Hestenes and Stiefel, 1952) need more steps the more the epochs overlap.
        They stop when the mean squared step is below `tolerance` times the parameters' variance. If `has_offset`,
        a constant in each channel is fitted too, and not returned.
        """
        variance = 1 / np.maximum(precision, 1e-6 * precision.max() + EPSILON)
        solution, direction = np.zeros((2, *precision.shape), np.float32)

        def apply_weights(signals: Array) -> Array:
            if has_offset:
                signals = signals - np.vecdot(weights, signals)[:, np.newaxis] / (
                    weights.sum(axis=1, keepdims=True) + EPSILON
                )
            return np.asarray(weights * signals)

        weighted_residual, previous_norm = apply_weights(residual), np.inf
        for _ in range(_MAX_SOLVER_STEP_COUNT):
            gradient = reduce(self.interpolate(weighted_residual))
            norm = float(np.vdot(gradient, variance * gradient))
            if norm <= tolerance * gradient.size:
                break
            direction = variance * gradient + norm / previous_norm * direction
            change = self.superpose(expand(direction))
            weighted_change = apply_weights(change)
            step = norm / float(np.vdot(change, weighted_change))
            solution += step * direction
            weighted_residual -= step * weighted_change
            previous_norm = norm
        return np.asarray(solution)


@inline
def _add_correlation(samples: Array, taps: Array, out: Array) -> None:
    for n in range(len(out)):
        total = out[n]
        for tap in range(TAP_COUNT):
            total += taps[tap] * samples[np.uint64(n + tap)]
        out[n] = total


@kernel
def _interpolate_epochs(signals: Array, starts: Array, taps: Array, epochs: Array) -> None:
    for event, start in enumerate(starts):
        for channel in range(len(signals)):
            _add_correlation(signals[channel, start:], taps[event], epochs[event, channel])


@kernel
def _superpose_epochs(epochs: Array, starts: Array, reversed_taps: Array, signals: Array) -> None:
    lag_count = epochs.shape[2]
    padded = np.zeros(lag_count + 2 * TAP_COUNT, np.float32)
    for event, start in enumerate(starts):
        for channel in range(len(signals)):
            for lag in range(lag_count):
                padded[np.uint64(lag + TAP_COUNT - 1)] = epochs[event, channel, lag]
            _add_correlation(padded, reversed_taps[event], signals[channel, start : start + lag_count + TAP_COUNT - 1])

"""A train of one template, with a time for each event and a gain for each event and channel."""

import numpy as np

from widrow.tasks.cancellation.events.epochs import EpochGrid, differentiate
from widrow.tasks.cancellation.events.shrinkage import shrink
from widrow.validation import Array

_TOLERANCE = 0.03  # of the parameters' variance
_TEMPLATE_NOISE_FACTOR = 2.0
_EVENT_NOISE_FACTOR = 1.0
_CHANNEL_NOISE_FACTOR = 4.0  # each channel has its own gains, so together they could absorb more signal
_MIN_SHIFT_CHI_SQUARED = 25  # aligning to the noise would turn it into a template
_SEARCH_STEP_COUNT = 12  # in each direction
_MAX_STEP_SAMPLES = 1
_MIN_SQUARED_GAIN = 1e-3  # an absent event has no time


def solve_template(
    grid: EpochGrid, gains: Array, residual: Array, weights: Array, *, is_exact: bool = False, has_offset: bool = False
) -> tuple[Array, Array]:
    """Return the template whose train fits `residual`, and its precision if no events overlapped.

    If `is_exact`, what only one event determines converges too, such as the tail of the last one.
    """
    precision = np.einsum("kc,kcl->cl", gains**2, grid.cut(weights))
    template = grid.solve(
        residual,
        weights,
        lambda template: gains[:, :, np.newaxis] * template,
        lambda epochs: np.einsum("kc,kcl->cl", gains, epochs),
        precision,
        _TOLERANCE / len(gains) if is_exact else _TOLERANCE,
        has_offset=has_offset,
    )
    return template, precision


class EventTrain:
    """A method that takes a `residual`, which is whitened in time, updates some parameters to reduce it."""

    def __init__(self, times: Array, lags: range, shape: tuple[int, ...], max_shift: int) -> None:
        """`shape` is that of the signals. An event stays within `max_shift` samples of its entry in `times`."""
        self.grid = EpochGrid(times.astype(float), lags, shape[1])
        self.template: Array = np.zeros((shape[0], len(lags)), np.float32)
        self.common_gains: Array = np.ones(len(times), np.float32)
        self._gain_offsets: Array = np.zeros((len(times), shape[0]), np.float32)
        self._nominal_times, self._max_shift = times, max_shift

    @property
    def gains(self) -> Array:
        """For each event and channel."""
        return np.asarray(self.common_gains[:, np.newaxis] + self._gain_offsets)

    def select(self, is_selected: Array) -> EventTrain:
        """Return a train of some of the events, with this template and unit gains."""
        shape = len(self.template), self.grid.sample_count
        train = EventTrain(self._nominal_times[is_selected], self.grid.lags, shape, self._max_shift)
        train.template = self.template
        return train

    def synthesize(self) -> Array:
        return self.grid.superpose(self.gains[:, :, np.newaxis] * self.template)

    def get_template(self, lags: range) -> Array:
        """Return the template at `lags`, with zeros outside its window."""
        indices = np.array(lags) - self.grid.lags.start
        is_inside = (indices >= 0) & (indices < len(self.grid.lags))
        return np.asarray(self.template.take(indices, axis=1, mode="clip") * is_inside)

    def set_lags(self, lags: range) -> None:
        self.template = self.get_template(lags)
        self.grid = EpochGrid(self.grid.times, lags, self.grid.sample_count)

    def refit_template(self, residual: Array, weights: Array, **solver_options: bool) -> Array:
        """Return the precision of the template."""
        change, precision = solve_template(self.grid, self.gains, residual, weights, **solver_options)
        self.template = self.template + change
        return precision

    def shrink_template(self, precision: Array, rotation: Array) -> None:
        """Remove the template's noise, in the spatial basis `rotation`."""
        shrunk = shrink(rotation @ self.template, precision.mean(axis=0), _TEMPLATE_NOISE_FACTOR)
        self.template = np.linalg.solve(rotation, shrunk)

    def search_times(self, residual: Array, weights: Array) -> None:
        """Move events by whole samples where that fits significantly better, which a gradient step cannot find."""
        margin, lags = self._max_shift, self.grid.lags
        wide_grid = EpochGrid(self.grid.times, range(lags.start - margin, lags.stop + margin), self.grid.sample_count)
        epochs = wide_grid.interpolate(residual)
        epochs[:, :, margin:-margin] += self.gains[:, :, np.newaxis] * self.template
        epochs *= wide_grid.cut(weights).mean(axis=2, keepdims=True)
        sizes = np.unique(np.geomspace(1, margin, _SEARCH_STEP_COUNT).round().astype(int))
        shifts = np.concatenate([[0], sizes, -sizes])
        windows = (epochs[:, :, start : start + len(lags)] for start in margin + shifts)
        scores = np.array([np.einsum("kcl,cl->k", window, self.template) for window in windows])
        is_better = 2 * (scores.max(axis=0) - scores[0]) > _MIN_SHIFT_CHI_SQUARED
        self._set_shifts(self.grid.times - self._nominal_times + is_better * shifts[scores.argmax(axis=0)])

    def refit_events(self, residual: Array, rotated_weights: Array, rotation: Array) -> None:
        """Take a Gauss-Newton step in each event's gain and time, in the spatial basis `rotation`."""
        template, event_count = rotation @ self.template, len(self.common_gains)
        basis = np.stack([template, -differentiate(template)]).reshape(2, -1)
        precision = self.grid.cut(rotated_weights).reshape(event_count, -1) @ (basis**2).T
        gain_steps, scaled_time_steps = self.grid.solve(
            rotation @ residual,
            rotated_weights,
            lambda scores: (scores @ basis).reshape(event_count, *template.shape),
            lambda epochs: epochs.reshape(event_count, -1) @ basis.T,
            precision,
            _TOLERANCE,
        ).T
        gains = self.common_gains + gain_steps
        time_steps = scaled_time_steps * gains / (gains**2 + _MIN_SQUARED_GAIN)
        shifts = self.grid.times - self._nominal_times + np.clip(time_steps, -_MAX_STEP_SAMPLES, _MAX_STEP_SAMPLES)
        precision[:, 1] *= gains**2
        gain_changes, shifts = shrink(
            np.stack([gains - 1, shifts - np.median(shifts)]), precision.T, _EVENT_NOISE_FACTOR
        )
        self.common_gains = 1 + gain_changes
        self._set_shifts(shifts)

    def refit_channel_gains(self, residual: Array, weights: Array) -> None:
        precision = np.einsum("kcl,cl->kc", self.grid.cut(weights), self.template**2)
        steps = self.grid.solve(
            residual,
            weights,
            lambda gains: gains[:, :, np.newaxis] * self.template,
            lambda epochs: np.einsum("kcl,cl->kc", epochs, self.template),
            precision,
            _TOLERANCE,
        )
        self._gain_offsets = shrink((self._gain_offsets + steps).T, precision.T, _CHANNEL_NOISE_FACTOR).T

    def _set_shifts(self, shifts: Array) -> None:
        times = self._nominal_times + np.clip(shifts, -self._max_shift, self._max_shift).astype(float)
        self.grid = EpochGrid(times, self.grid.lags, self.grid.sample_count)

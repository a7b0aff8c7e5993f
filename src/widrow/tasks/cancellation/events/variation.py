"""Changes of shape from event to event, as a few components with a score for each event.

A component must be stronger than any in epochs that are cut at random times (parallel analysis; Horn, 1965). This
preserves rhythms and other trains of pulses, which a threshold for white noise would not.
"""

import numpy as np
from scipy import ndimage

from widrow.tasks.cancellation.events.epochs import EPSILON, EpochGrid
from widrow.tasks.cancellation.events.shrinkage import shrink
from widrow.validation import Array

_MAX_COMPONENT_COUNT = 10
_MIN_EVENTS_PER_COMPONENT = 3
_MIN_EIGENVALUE_RATIO = 1.1  # to the largest one of the random epochs
_POWER_ITERATION_COUNT = 3
_SWEEP_COUNT = 2
_SHAPE_NOISE_FACTOR = 3.0
_SCORE_NOISE_FACTOR = 1.5
_SMOOTHING_DIVISOR = 12  # the template's power is averaged over 1/12 of its length
_IDLE_POWER = 0.1  # relative to the noise; the prior power of a change where the template is zero


def fit_variation(grid: EpochGrid, residual: Array, unexplained: Array, weights: Array, template: Array) -> Array:
    """Return the part of the whitened `residual` that the components explain.

    `unexplained` is what an earlier fit left, and stands in for the signal of interest.
    """
    rng = np.random.default_rng(0)
    lag_count = len(grid.lags)
    power = np.abs(ndimage.uniform_filter1d(template**2, lag_count // _SMOOTHING_DIVISOR | 1))
    fractions = _divide_overlaps(grid, power.sum(axis=0))
    # A change that all events have at one lag is no outlier.
    epoch_weights = grid.cut(weights)
    lag_weights = epoch_weights.mean(axis=0) + EPSILON
    epoch_weights *= fractions * np.maximum(np.median(lag_weights, axis=1, keepdims=True) / lag_weights, 1)
    epochs = grid.interpolate(residual)
    random_epochs = grid.cut(unexplained * np.sqrt(weights), rng.integers(lag_count, size=len(epochs)) - lag_count // 2)
    prior = _IDLE_POWER + power / (power + 1)  # changes are most likely where the template exceeds the noise
    threshold = _compute_leading_scores(random_epochs * np.sqrt(fractions * prior), rng)[0][0]
    eigenvalues, scores = _compute_leading_scores(epochs * np.sqrt(epoch_weights * prior), rng)
    if not len(scores := scores[eigenvalues > _MIN_EIGENVALUE_RATIO * threshold]):
        return np.zeros_like(residual)
    return grid.superpose(fractions * _fit_components(epochs, epoch_weights, scores))


def _divide_overlaps(grid: EpochGrid, power: Array) -> Array:
    """Return each event's fraction of the residual at each lag, in proportion to the template's `power`."""
    envelope = ((power + _IDLE_POWER) * np.hanning(len(power) + 2)[1:-1]).astype(np.float32)
    totals = grid.cut(grid.superpose(np.broadcast_to(envelope, (len(grid.times), 1, len(power)))))
    return np.asarray(envelope / np.maximum(totals, envelope))


def _compute_leading_scores(epochs: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the largest eigenvalues and their vectors over events (Halko, Martinsson and Tropp, 2011)."""
    matrix = epochs.reshape(len(epochs), -1)
    count = max(min(_MAX_COMPONENT_COUNT, len(epochs) // _MIN_EVENTS_PER_COMPONENT), 1)
    basis = rng.standard_normal((len(epochs), count + 2), np.float32)
    for _ in range(_POWER_ITERATION_COUNT):
        basis = np.linalg.qr(matrix @ (matrix.T @ basis))[0]
    projection = (basis.T @ matrix).astype(float)
    eigenvalues, vectors = np.linalg.eigh(projection @ projection.T)
    return eigenvalues[::-1][:count], np.asarray((basis @ vectors).T[::-1][:count], np.float32)


def _fit_components(epochs: Array, weights: Array, scores: Array) -> Array:
    """Return the low-rank fit to `epochs`, by alternating least squares from `scores` with both factors shrunk."""
    shape = epochs.shape
    weights = weights.reshape(len(epochs), -1)
    weighted = weights * epochs.reshape(weights.shape)
    shapes = np.zeros((len(scores), weights.shape[1]), np.float32)
    for _ in range(_SWEEP_COUNT):
        _refit_factor(weighted, weights, scores, shapes, shape[1], _SHAPE_NOISE_FACTOR)
        _refit_factor(weighted.T, weights.T, shapes, scores, 1, _SCORE_NOISE_FACTOR)
    return np.asarray((scores.T @ shapes).reshape(shape))


def _refit_factor(
    weighted: Array, weights: Array, fixed: Array, free: Array, row_count: int, noise_factor: float
) -> None:
    """Update each row of `free` in turn, so that `fixed.T @ free` fits `weighted / weights`."""
    projections = fixed @ weighted
    for index, row in enumerate(fixed):
        gram = (fixed * row) @ weights
        precision = gram[index]
        values = free[index] + (projections[index] - (gram * free).sum(axis=0)) / (precision + EPSILON)
        free[index] = shrink(values.reshape(row_count, -1), precision.reshape(row_count, -1), noise_factor).ravel()

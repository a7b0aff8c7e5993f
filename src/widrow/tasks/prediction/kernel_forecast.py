"""Simulated future paths of a nonlinear autoregression, with innovations drawn from its leave-one-out residuals."""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy import linalg

from widrow.tasks.prediction.kernel_regression import KernelModel, clip_to_range, factor_normal_equations
from widrow.validation import Array

_PATHS_PER_MODEL = 400
_BLOCK_STEPS = 64


def simulate_kernel_paths(models: list[KernelModel], series: Array, steps: int) -> Iterator[Array]:
    """Yield blocks of `steps` rows in all, which continue `series`, with a column for each path of each model."""
    rng = np.random.default_rng(0)
    simulations = [_iter_steps(model, series, rng) for model in models]
    rows = (np.concatenate(samples) for samples in zip(*simulations, strict=True))
    for block in itertools.batched(itertools.islice(rows, steps), _BLOCK_STEPS, strict=False):
        yield np.array(block)


def _iter_steps(model: KernelModel, series: Array, rng: np.random.Generator) -> Iterator[Array]:
    """Fit `model` to `series`, and yield the value of every path at each later sample."""
    indices, lags, targets = model.build_rows(series, 1)
    regressors = model.build_regressors(lags)
    factor, projections = factor_normal_equations(regressors, targets, model.penalty)
    weights = linalg.solve_triangular(factor, projections)
    # A residual understates the error on a new sample by the factor 1 - leverage.
    leverages = np.sum(np.abs(linalg.solve_triangular(factor, regressors.T, trans="T")) ** 2, axis=0)
    residuals = targets - clip_to_range(targets - (targets - regressors @ weights) / (1 - leverages), targets)

    # Start after the last complete row. Finite samples after it replace their simulated values.
    values = model.standardize(series)
    recent_values = np.tile(np.append(targets[-1], lags[-1, :-1]), (_PATHS_PER_MODEL, 1))
    for time in itertools.count(indices[-1] + 1):
        if time < len(values) and not np.isnan(values[time]):
            samples = np.full(_PATHS_PER_MODEL, values[time])
        else:
            predictions = clip_to_range(model.build_regressors(recent_values) @ weights, targets)
            samples = clip_to_range(predictions + rng.choice(residuals, _PATHS_PER_MODEL), targets)
        recent_values = np.column_stack([samples, recent_values[:, :-1]])
        if time >= len(values):
            yield model.origin + model.scale * samples

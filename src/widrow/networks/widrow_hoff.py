"""The Widrow-Hoff (LMS) rule: stochastic gradient descent on the squared error, one row at a time.

Widrow and Hoff (1960), "Adaptive switching circuits". The automatic learning rate is this project's own heuristic: LMS
on standardised inputs, with an annealed rate that is capped at the step of normalised LMS.
"""

import copy
import math
from typing import NamedTuple

import numpy as np

from widrow.errors import DivergenceError
from widrow.kernels.jit import kernel, vectorized
from widrow.kernels.simd.pointers import Pointer, get_pointer, prefetch
from widrow.networks.training_state import TrainingState
from widrow.networks.validation import require_finite
from widrow.validation import Array

_PREFETCH_DISTANCE_ROWS = 6
_MAX_PREFETCH_ELEMENTS = 128  # per row
_CACHE_LINE_ELEMENTS = 8  # of float64
_CONSTANT_COLUMN_EPSILONS = 4  # a column is constant if its relative spread is at most this many machine epsilons
_INITIAL_NORMALIZED_RATE = 0.5  # the automatic rate times the trace of the input correlation matrix
_ANNEALING_ROWS_PER_WEIGHT = 10  # time constant of the automatic rate in `partial_fit`
_DIVERGENCE_LOSS_RATIO = 10  # relative to the loss of the untrained network
_SAFE_NORMALIZED_RATE = 0.9  # the suggested rate times the largest row energy
_MOMENTUM_SAFETY_FACTOR = 4  # the suggested rate is divided by 1 + this * momentum


class WidrowHoffConfig(NamedTuple):
    """Training options. `learning_rate=None` is automatic; `epochs=None` is one epoch of `partial_fit`."""

    learning_rate: float | None
    momentum: float
    epochs: int | None
    shuffle: bool
    fit_intercept: bool
    record_errors: bool


def train_network(
    state: TrainingState, x: Array, y: Array, weights: Array | None, config: WidrowHoffConfig
) -> tuple[TrainingState, list[float], Array]:
    """Return the updated state, the mean squared error of each epoch, and each row's error if `record_errors`."""
    if config.learning_rate is not None:
        rates = np.full((config.epochs or 1) + 1, config.learning_rate)
        return _run_epochs(state, np.ascontiguousarray(x), y, weights, rates, config)
    require_finite(x)
    state = _update_input_moments(state, x, weights)
    center = state.input_mean if config.fit_intercept else np.zeros_like(state.input_mean)
    scale = np.hypot(state.input_std, state.input_mean - center)
    is_varying = scale > _CONSTANT_COLUMN_EPSILONS * np.finfo(x.dtype).eps * np.abs(center)
    scale[~is_varying] = 1
    standardized_x = np.subtract(x, center, order="C")
    standardized_x *= np.where(is_varying, 1 / scale, 0)
    trace = is_varying.sum() + 1
    if config.epochs:  # annealing to zero removes the gradient noise from the final weights
        rates = np.linspace(_INITIAL_NORMALIZED_RATE / trace, 0, config.epochs + 1)
    else:
        row_counts = state.row_count + np.array([0, len(x)])
        rates = _INITIAL_NORMALIZED_RATE / trace / np.sqrt(1 + row_counts / (_ANNEALING_ROWS_PER_WEIGHT * trace))
    if weights is not None:
        weights = weights * ((state.row_count + len(x)) / state.total_weight)
    standardized_state = _transform_parameters(state, center, scale)
    standardized_state, losses, errors = _run_epochs(standardized_state, standardized_x, y, weights, rates, config)
    return _transform_parameters(standardized_state, -center / scale, 1 / scale), losses, errors


def _update_input_moments(state: TrainingState, x: Array, weights: Array | None) -> TrainingState:
    """Merge the mean and standard deviation of `x` into `state` (Chan, Golub and LeVeque, 1979)."""
    sample_weights = np.ones(len(x)) if weights is None else weights
    batch_weight = float(sample_weights.sum())
    deviations = np.subtract(x, x[0], dtype=float)  # exactly zero in a constant column
    offset = sample_weights @ deviations / batch_weight
    deviations -= offset
    peaks = np.abs(deviations, out=deviations).max(axis=0).clip(min=np.finfo(float).tiny)
    deviations /= peaks  # so that no square overflows or underflows
    batch_std = peaks * np.sqrt(sample_weights @ np.square(deviations, out=deviations) / batch_weight)
    batch_fraction = batch_weight / (state.total_weight + batch_weight)
    mean_shift = x[0] + offset - state.input_mean
    previous_term = math.sqrt(1 - batch_fraction) * np.hypot(state.input_std, math.sqrt(batch_fraction) * mean_shift)
    input_std = np.hypot(previous_term, math.sqrt(batch_fraction) * batch_std)
    return copy.replace(
        state,
        input_mean=state.input_mean + batch_fraction * mean_shift,
        input_std=input_std,
        total_weight=state.total_weight + batch_weight,
    )


def _transform_parameters(state: TrainingState, center: Array, scale: Array) -> TrainingState:
    """Return the state whose parameters give the same outputs for the inputs `(x - center) / scale`."""
    coef, bias = state.parameters[:, :-1], state.parameters[:, -1]
    return copy.replace(state, parameters=np.column_stack([coef * scale, bias + coef @ center]))


def _run_epochs(
    state: TrainingState, x: Array, y: Array, weights: Array | None, rates: Array, config: WidrowHoffConfig
) -> tuple[TrainingState, list[float], Array]:
    """Run `len(rates) - 1` epochs; `rates` has the learning rate at each epoch boundary."""
    parameters = state.parameters.copy()
    velocity = state.velocity.copy()
    y = np.array(y, float, order="C")
    sample_weights = np.ones(len(x)) if weights is None else weights
    inputs = x.view()
    inputs.flags.writeable = False  # so that writable and read-only arrays use one compiled specialisation
    rng = np.random.default_rng([state.seed, state.row_count])
    row_order = np.arange(len(x))
    errors = np.empty((len(rates) - 1, len(x) if config.record_errors else 0, y.shape[1]))
    loss_normalizer = sample_weights.sum() * y.shape[1]
    losses = []
    max_energy = 0.0
    bias_input = 1.0 if config.fit_intercept else 0.0
    is_rate_capped = config.learning_rate is None
    for epoch, epoch_errors in enumerate(errors):
        if config.shuffle:
            rng.shuffle(row_order)
        squared_error_sum, max_energy = _run_epoch(
            inputs,
            y,
            sample_weights,
            row_order,
            parameters,
            velocity,
            epoch_errors,
            rates[epoch:],
            config.momentum,
            bias_input,
            is_rate_capped,
        )
        losses.append(float(squared_error_sum / loss_normalizer))
        if not math.isfinite(squared_error_sum):
            require_finite(x)
            break
    # No update can increase its row's error while rate * |x|^2 <= 2, so the divergence check is then skipped.
    if config.learning_rate and (
        config.learning_rate * max_energy > 2 or config.momentum or not math.isfinite(losses[-1])
    ):
        untrained_loss = max(
            _compute_loss(baseline, x, y, sample_weights) for baseline in (state.parameters, 0 * state.parameters)
        )
        max_loss = np.max([*losses, _compute_loss(parameters, x, y, sample_weights)])
        if not max_loss <= _DIVERGENCE_LOSS_RATIO * untrained_loss:
            raise _make_divergence_error(
                config.learning_rate, max_energy * (1 + _MOMENTUM_SAFETY_FACTOR * config.momentum)
            )
    row_count = state.row_count + len(x)
    state = copy.replace(state, parameters=parameters, velocity=velocity, row_count=row_count)
    return state, losses, errors.reshape(-1, y.shape[1])


def _compute_loss(parameters: Array, x: Array, y: Array, sample_weights: Array) -> float:
    with np.errstate(all="ignore"):
        outputs = x @ parameters[:, :-1].T + parameters[:, -1] if parameters.any() else 0
        return float(np.average(np.mean((y - outputs) ** 2, axis=1), weights=sample_weights))


def _make_divergence_error(rate: float, energy: float) -> DivergenceError:
    safe_rate = float(f"{_SAFE_NORMALIZED_RATE / energy:.2g}")
    return DivergenceError(
        f'learning_rate={rate:g} diverges on these inputs; {safe_rate:g} is safe, and "auto" converges in any units',
        safe_mu=safe_rate,
    )


@vectorized
def _compute_output_and_energy(unit_weights: Pointer, row: Pointer, input_count: int) -> tuple[float, float]:
    output = energy = 0.0
    for j in range(input_count):
        output += unit_weights[j] * row[j]
        energy += np.float64(row[j]) * row[j]
    return output, energy


@kernel
def _run_epoch(
    x: Array,
    y: Array,
    sample_weights: Array,
    row_order: Array,
    parameters: Array,
    velocity: Array,
    recorded_errors: Array,
    rates: Array,
    momentum: float,
    bias_input: float,
    is_rate_capped: bool,
) -> tuple[float, float]:
    """Run one epoch, with the rate going linearly from `rates[0]` to `rates[1]`.

    For each row x and output, e = y - w . x, v = momentum * v + (1 - momentum) * rate * e * x and w += v, where w is
    `unit_weights` and v is `unit_velocity`. Return the weighted sum of e^2 and the maximum weighted row energy |x|^2.
    """
    row_count, input_count = x.shape
    squared_error_sum = max_energy = 0.0
    initial_rate = rates[0]
    rate_slope = (rates[1] - rates[0]) / row_count
    for iteration in range(row_count):
        future_row = get_pointer(x) + row_order[min(iteration + _PREFETCH_DISTANCE_ROWS, row_count - 1)] * input_count
        for j in range(0, min(input_count, _MAX_PREFETCH_ELEMENTS), _CACHE_LINE_ELEMENTS):
            prefetch(future_row + j)
        n = row_order[iteration]
        row = get_pointer(x) + n * input_count
        sample_weight = sample_weights[n]
        for k in range(len(parameters)):
            unit_weights = get_pointer(parameters) + k * (input_count + 1)
            unit_velocity = get_pointer(velocity) + k * (input_count + 1)
            output, energy = _compute_output_and_energy(unit_weights, row, input_count)
            error = y[n, k] - output - unit_weights[input_count]
            energy = energy + bias_input
            squared_error_sum = squared_error_sum + sample_weight * error * error
            max_energy = max(max_energy, sample_weight * energy)
            if len(recorded_errors):
                recorded_errors[iteration, k] = error
            rate = sample_weight * (initial_rate + rate_slope * iteration)
            if is_rate_capped and rate * energy > 1:  # the normalised LMS step, so that an outlier cannot overshoot
                rate = 1 / energy
            step = rate * error * (1 - momentum)
            if momentum:
                for j in range(input_count):
                    unit_velocity[j] = momentum * unit_velocity[j] + step * row[j]
                    unit_weights[j] += unit_velocity[j]
                unit_velocity[input_count] = momentum * unit_velocity[input_count] + step * bias_input
                unit_weights[input_count] += unit_velocity[input_count]
            else:
                for j in range(input_count):
                    unit_weights[j] += step * row[j]
                unit_weights[input_count] += step * bias_input
    return squared_error_sum, max_energy

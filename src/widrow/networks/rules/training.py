"""Automatic Madaline training: scale the inputs, restart from random weights within a budget, and keep the best result.

The first attempt anneals its learning rates to zero, and adds noise to the inputs for regularisation. If rows are still
misclassified and the problem resembles a Boolean function, constant-rate attempts follow, which stop at zero error.
This schedule is this project's own heuristic, a variant of random restarts.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from widrow.networks.rules import epochs, rule1, rule2, rule3
from widrow.networks.rules.layers import LANE_COUNT, PackedLayers
from widrow.validation import Array

_RULE_MODULES_AND_DTYPES = {"I": (rule1, np.float32), "II": (rule2, np.float32), "III": (rule3, np.float64)}
# With epochs="auto", an attempt presents about this many rows, within the epoch limits.
_ROWS_PER_ATTEMPT = 100_000
_MIN_AUTO_EPOCHS = 10
_MAX_AUTO_EPOCHS = 600
_TOTAL_ROW_BUDGET = 600_000  # over all attempts, for the smallest networks; larger ones cost more per row and get fewer
_HALF_BUDGET_WEIGHT_COUNT = 500  # the network size at which the budget is halved
_ANNEALED_ATTEMPT_INTERVAL = 4  # attempts 1, 5, 9, ... are always annealed
_CONSTANT_RATE_MIN_ERROR_RATE = 0.05  # continuous inputs get constant-rate attempts only above this error rate
_CONSTANT_RATE_IMPROVEMENT_FACTOR = 2  # a constant-rate attempt also fits noise, so it must divide the error by this
# Classes with continuous inputs may be close together or far apart, so the range of the noise is widened.
_CONTINUOUS_MIN_NOISE_DIVISOR = 4
_CONTINUOUS_MAX_NOISE_FACTOR = 2
_CONSTANT_COLUMN_EPSILONS = 4  # a column is constant if its relative range is at most this many machine epsilons
_STD_SCALING_EXPONENT = 0.3  # 0 scales a column by its range, and 1 by its standard deviation
_SCALED_VARIANCE_EXPONENT = 1.4  # 2 * (1 - _STD_SCALING_EXPONENT)


class TrainingConfig(NamedTuple):
    """Training options. If `max_epochs` or `max_attempts` is None, it is derived from the data."""

    rule: str
    hidden_widths: list[int]
    required_votes: int  # of the Rule I gate
    max_epochs: int | None
    max_attempts: int | None
    seed: int


class TrainingResult(NamedTuple):
    """`matrices` has each layer's weights for the unscaled inputs, with the biases as the last row."""

    matrices: list[Array]
    error_curve: Array
    epoch_count: int
    attempt_count: int


def train_layers(
    x: Array, targets: Array, weights: Array | None, is_multiclass: bool, config: TrainingConfig
) -> TrainingResult:
    """Train on `targets` of -1 and 1. If `is_multiclass`, the prediction is the largest output."""
    rule, dtype = _RULE_MODULES_AND_DTYPES[config.rule]
    x, targets, sample_weights = _deduplicate_rows(x, targets, weights)
    center, gain, is_binary = _compute_input_scaling(x, sample_weights)
    training_set = epochs.TrainingSet(
        _pad_columns((x - center) * gain, dtype), _pad_columns(targets, dtype), sample_weights, is_multiclass
    )
    rng = np.random.default_rng(config.seed)
    widths = [x.shape[1], *config.hidden_widths, targets.shape[1]]
    best_layers = PackedLayers.from_widths(widths, dtype)
    best_error_curve = np.array([math.inf])
    total_epoch_count = 0
    epoch_budget = _TOTAL_ROW_BUDGET / (1 + best_layers.weights.size / _HALF_BUDGET_WEIGHT_COUNT) / len(x)
    annealed_hyperparameters = rule.ANNEALED
    if rule is rule2 and (len(config.hidden_widths) > 1 or not is_binary):
        annealed_hyperparameters = rule2.ANNEALED_DEEP if len(config.hidden_widths) > 1 else rule2.ANNEALED_CONTINUOUS
    for attempt_count in itertools.count(1):
        is_constant_rate = attempt_count % _ANNEALED_ATTEMPT_INTERVAL != 1 and (
            is_binary or best_error_curve[-1] > _CONSTANT_RATE_MIN_ERROR_RATE
        )
        hyperparameters = rule.CONSTANT_RATE if is_constant_rate else annealed_hyperparameters
        if not is_binary:
            hyperparameters = hyperparameters._replace(
                min_noise_std=hyperparameters.min_noise_std / _CONTINUOUS_MIN_NOISE_DIVISOR,
                max_noise_std=hyperparameters.max_noise_std * _CONTINUOUS_MAX_NOISE_FACTOR,
            )
        max_epochs = config.max_epochs or min(max(_ROWS_PER_ATTEMPT // len(x), _MIN_AUTO_EPOCHS), _MAX_AUTO_EPOCHS)
        layers = _initialize_layers(widths, dtype, hyperparameters, config, rng)
        error_curve, epoch_count = epochs.run_attempt(
            rule.train_on_row, layers, training_set, hyperparameters, max_epochs, rng
        )
        total_epoch_count += epoch_count
        if error_curve[-1] < best_error_curve[-1] / (_CONSTANT_RATE_IMPROVEMENT_FACTOR if is_constant_rate else 1):
            best_layers, best_error_curve = layers, error_curve
        if best_error_curve[-1] == 0 or (
            attempt_count >= config.max_attempts if config.max_attempts else total_epoch_count >= epoch_budget
        ):
            break
    first_matrix, *other_matrices = (matrix.astype(float) for matrix in best_layers.get_matrices())
    first_matrix[:-1] *= gain[:, None]
    first_matrix[-1] -= center @ first_matrix[:-1]
    return TrainingResult([first_matrix, *other_matrices], best_error_curve, total_epoch_count, attempt_count)


def _deduplicate_rows(x: Array, targets: Array, weights: Array | None) -> tuple[Array, Array, Array]:
    """Return the unique rows in a canonical order, and their weights, so that repeating a row equals weighting it."""
    table = np.ascontiguousarray(np.hstack([x, targets], dtype=x.dtype))
    _, first_indices, group_indices = np.unique(
        table.view(f"V{table[0].nbytes}").ravel(), return_index=True, return_inverse=True
    )
    group_weights = np.bincount(group_indices, weights)
    return x[first_indices], targets[first_indices], group_weights / group_weights.mean()


def _compute_input_scaling(x: Array, sample_weights: Array) -> tuple[Array, Array, bool]:
    """Return the centre and gain that give the inputs a mean variance of 1, and whether all inputs are binary.

    Dividing by the standard deviation would amplify a sparse column, and dividing by the range would attenuate a column
    with an outlier. A weighted geometric mean of the two limits both effects.
    """
    minimum, maximum = x.min(axis=0).astype(float), x.max(axis=0).astype(float)
    is_varying = maximum - minimum > _CONSTANT_COLUMN_EPSILONS * np.finfo(x.dtype).eps * np.abs(maximum)
    value_range = np.where(is_varying, maximum - minimum, 1)
    normalized = (x - minimum) / value_range
    mean = sample_weights @ normalized / len(x)
    std = np.sqrt(sample_weights @ (normalized - mean) ** 2 / len(x))[is_varying]
    gain = np.zeros(len(value_range))
    if is_varying.any():
        gain[is_varying] = std**-_STD_SCALING_EXPONENT / math.sqrt(np.mean(std**_SCALED_VARIANCE_EXPONENT))
    return minimum + mean * value_range, gain / value_range, bool(((x == minimum) | (x == maximum)).all())


def _pad_columns(matrix: Array, dtype: type) -> Array:
    padded = np.zeros((len(matrix), matrix.shape[1] + -matrix.shape[1] % LANE_COUNT), dtype)
    padded[:, : matrix.shape[1]] = matrix
    return padded


def _initialize_layers(
    widths: list[int],
    dtype: type,
    hyperparameters: epochs.Hyperparameters,
    config: TrainingConfig,
    rng: np.random.Generator,
) -> PackedLayers:
    layers = PackedLayers.from_widths(widths, dtype)
    *hidden_matrices, output_matrix = layers.get_matrices()
    for matrix, std in [
        *((matrix, hyperparameters.hidden_init_std) for matrix in hidden_matrices),
        (output_matrix, hyperparameters.output_init_std),
    ]:
        matrix[:] = rng.standard_normal(matrix.shape) * std / math.sqrt(len(matrix))
    if config.rule == "I":  # the gate is a unit whose sum is odd, and positive from `required_votes` votes upwards
        output_matrix[:-1] = 1
        output_matrix[-1] = config.hidden_widths[0] - 2 * config.required_votes + 1
    return layers

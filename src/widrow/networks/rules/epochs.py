"""The compiled epoch loop of one training attempt, which calls a rule's `train_on_row` for each row."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.kernels.simd.pointers import Pointer, get_pointer
from widrow.networks.rules.layers import (
    LAYOUT_FIELD_COUNT,
    NetworkView,
    PackedLayers,
    add_scaled,
    compute_sums,
    get_layer,
    propagate_forward,
)
from widrow.validation import Array

_OPERATIONS_PER_CALL = 10**8  # rows times weights; bounds the Ctrl-C latency, since a kernel cannot be interrupted
_NOISE_OFFSET_COUNT = 4096  # possible start offsets of a row's noise in the noise table
_LOW_ERROR_RATE = (
    0.005  # the input noise increases at or below this fraction of misclassified rows, and decreases above
)
_NOISE_STD_SLEW = 2  # the change in the noise's standard deviation per epoch, times the number of epochs
_BEST_EPOCH_START_FRACTION = 0.75  # of the epochs; with annealing, weights from before this are always replaced
_SAMPLING_OFFSET_COUNT = 2**16  # resolution of the random offset in systematic resampling
_UNSET_ERROR_RATE = 2.0  # above any real error rate
_LCG_MULTIPLIER = 6364136223846793005
_LCG_INCREMENT = 1442695040888963407
_WORK_BUFFER_COUNT = 6  # the fields of `NetworkView` from `inputs` to `usage_counts`
# Indices into `AttemptState.epoch_indices`.
_NEXT_EPOCH = 0
_BEST_EPOCH = 1


class Hyperparameters(NamedTuple):
    """The hyperparameters of one attempt, for inputs of about unit variance and targets of -1 and 1."""

    hidden_init_std: float  # of the initial sums
    output_init_std: float
    hidden_rate: float  # the fraction of its error by which an update changes a unit's sum
    output_rate: float = 0.0
    margin: float = 0.0  # of the hinge loss
    dead_zone: float = 0.0  # a sum of smaller magnitude is moved away from zero, if its flip would increase the loss
    usage_penalty: float = 0.0  # lowers the trial priority of units that are adapted often
    trial_fraction: float = 1.0  # the fraction of a wide layer's units that get a trial flip
    final_slope: float = 1.0  # of the hidden sigmoids, relative to the initial slope
    weight_decay: float = 0.0  # of the hidden weights, per epoch
    min_noise_std: float = 0.0  # of the Gaussian noise added to the inputs
    max_noise_std: float = 0.0
    max_stalled_epochs: float = 0.0  # stop after this many without improvement; if zero, anneal the rates to zero


RowTrainer = Callable[[NetworkView, Pointer, Hyperparameters, float], None]


@inline
def _draw_integer(rng_state: Pointer, limit: int) -> int:
    """Return a random integer below `limit` < 2**32, from a linear congruential generator (Knuth's MMIX constants)."""
    rng_state[0] = rng_state[0] * np.uint64(_LCG_MULTIPLIER) + np.uint64(_LCG_INCREMENT)
    return int(np.int64((rng_state[0] >> np.uint64(32)) * np.uint64(limit) >> np.uint64(32)))


@inline
def _resample_rows(rng_state: Pointer, sample_weights: Pointer, row_order: Pointer, row_count: int) -> None:
    """Fill `row_order` by systematic resampling and a Fisher-Yates shuffle. `sample_weights` must have a mean of 1."""
    row = 0
    remaining_weight = (
        sample_weights[0] - (_draw_integer(rng_state, _SAMPLING_OFFSET_COUNT) + 0.5) / _SAMPLING_OFFSET_COUNT
    )
    for index in range(row_count):
        while remaining_weight <= 0 and row < row_count - 1:
            row += 1
            remaining_weight += sample_weights[row]
        remaining_weight -= 1
        swap_index = _draw_integer(rng_state, index + 1)
        row_order[index] = row_order[swap_index]
        row_order[swap_index] = row


@inline
def _is_misclassified(network: NetworkView, target: Pointer, is_multiclass: bool) -> bool:
    compute_sums(get_layer(network, 0, False))
    propagate_forward(network, 0, False)
    outputs = get_layer(network, network.output_index, False)
    max_index = 0
    error_count = 0
    for k in range(outputs.unit_count):
        max_index = k if outputs.sums[k] > outputs.sums[max_index] else max_index
        error_count += 1 if outputs.sums[k] * target[k] <= 0 else 0
    return bool(target[max_index] < 0 if is_multiclass else error_count > 0)


class TrainingSet(NamedTuple):
    """The training rows, with inputs and targets zero-padded to a multiple of the SIMD vector length."""

    inputs: Array
    targets: Array
    sample_weights: Array
    is_multiclass: bool  # whether the prediction is the largest output; otherwise each output is a binary label


class AttemptState(NamedTuple):
    """The state that persists between calls of the kernel."""

    layers: PackedLayers
    best_weights: Array
    error_curve: Array  # the fraction of rows misclassified after each epoch
    epoch_indices: Array  # the next epoch, and the epoch of `best_weights`
    noise_std: Array
    noise_table: Array
    rng_state: Array
    row_order: Array
    work_buffers: Array
    rank_keys: Array


def run_attempt(
    train_on_row: RowTrainer,
    layers: PackedLayers,
    training_set: TrainingSet,
    hyperparameters: Hyperparameters,
    max_epochs: int,
    rng: np.random.Generator,
) -> tuple[Array, int]:
    """Train `layers`, leaving the best weights in them. Return the error curve up to those, and the epoch count."""
    dtype = layers.weights.dtype
    capacity = max(layers.layouts[:, 3].max(), training_set.inputs.shape[1])
    state = AttemptState(
        layers=layers,
        best_weights=layers.weights.copy(),
        error_curve=np.full(max_epochs, _UNSET_ERROR_RATE),
        epoch_indices=np.zeros(2, np.int64),
        noise_std=np.array([hyperparameters.min_noise_std], float),
        noise_table=rng.standard_normal(_NOISE_OFFSET_COUNT + capacity, dtype),
        rng_state=rng.integers(2**64, size=1, dtype=np.uint64),
        row_order=np.zeros(len(training_set.inputs), np.int64),
        work_buffers=np.zeros((_WORK_BUFFER_COUNT, len(layers.layouts), capacity), dtype),
        rank_keys=np.zeros(2 * capacity, np.int32),
    )
    run_epochs = _make_epoch_kernel(train_on_row)
    hyperparameters = Hyperparameters(*map(float, hyperparameters))
    epochs_per_call = max(1, _OPERATIONS_PER_CALL // (len(training_set.inputs) * layers.weights.size))
    while run_epochs(state, training_set, hyperparameters, epochs_per_call):
        pass
    layers.weights[:] = state.best_weights
    return state.error_curve[: state.epoch_indices[_BEST_EPOCH] + 1], int(state.epoch_indices[_NEXT_EPOCH])


@inline
def _make_network_view(state: AttemptState) -> NetworkView:
    base = get_pointer(state.work_buffers)
    _, layer_count, capacity = state.work_buffers.shape
    size = layer_count * capacity
    weights = get_pointer(state.layers.weights)
    layouts = get_pointer(state.layers.layouts)
    buffers = base, base + size, base + 2 * size, base + 3 * size, base + 4 * size, base + 5 * size
    return NetworkView(weights, layouts, layer_count - 1, capacity, *buffers, get_pointer(state.rank_keys))


@inline
def _finish_epoch(state: AttemptState, hyperparameters: Hyperparameters, error_rate: float) -> bool:
    """Record `error_rate`, update the noise level and the best weights, and return whether to continue."""
    epoch, best_epoch = state.epoch_indices
    max_epochs = len(state.error_curve)
    state.error_curve[epoch] = error_rate
    state.epoch_indices[_NEXT_EPOCH] = epoch + 1
    noise_std = (
        state.noise_std[0] + (_NOISE_STD_SLEW if error_rate <= _LOW_ERROR_RATE else -_NOISE_STD_SLEW) / max_epochs
    )
    state.noise_std[0] = min(max(noise_std, hyperparameters.min_noise_std), hyperparameters.max_noise_std)
    # With annealing, later weights generalise better, so they replace early ones regardless of the error rate.
    is_superseded = not hyperparameters.max_stalled_epochs and (
        best_epoch < _BEST_EPOCH_START_FRACTION * max_epochs or error_rate == state.error_curve[best_epoch]
    )
    if epoch == 0 or error_rate < state.error_curve[best_epoch] or is_superseded:
        state.epoch_indices[_BEST_EPOCH] = best_epoch = epoch
        for k in range(len(state.best_weights)):
            state.best_weights[k] = state.layers.weights[k]
    return epoch + 1 < max_epochs and not (
        hyperparameters.max_stalled_epochs
        and (error_rate == 0 or epoch - best_epoch >= hyperparameters.max_stalled_epochs)
    )


@functools.cache
def _make_epoch_kernel(train_on_row: RowTrainer) -> Callable[[AttemptState, TrainingSet, Hyperparameters, int], bool]:
    def run_epochs(
        state: AttemptState, training_set: TrainingSet, hyperparameters: Hyperparameters, epoch_count: int
    ) -> bool:
        network = _make_network_view(state)
        rng_state = get_pointer(state.rng_state)
        noise_table = get_pointer(state.noise_table)
        inputs = get_pointer(training_set.inputs)
        targets = get_pointer(training_set.targets)
        row_count, input_stride = training_set.inputs.shape
        target_stride = training_set.targets.shape[1]
        hidden_weight_count = network.layouts[LAYOUT_FIELD_COUNT * network.output_index]  # the output layer's offset
        for _ in range(epoch_count):
            progress_fraction = (
                0.0 if hyperparameters.max_stalled_epochs else state.epoch_indices[_NEXT_EPOCH] / len(state.error_curve)
            )
            noise_std = state.noise_std[0]
            for k in range(hidden_weight_count):
                network.weights[k] *= 1 - hyperparameters.weight_decay * (1 - progress_fraction)
            _resample_rows(rng_state, get_pointer(training_set.sample_weights), get_pointer(state.row_order), row_count)
            for row in state.row_order:
                noise = noise_table + _draw_integer(rng_state, _NOISE_OFFSET_COUNT)
                add_scaled(noise_std, noise, inputs + row * input_stride, network.inputs, input_stride)
                train_on_row(network, targets + row * target_stride, hyperparameters, progress_fraction)
            misclassified_weight = 0.0
            for row in range(row_count):
                add_scaled(0, noise_table, inputs + row * input_stride, network.inputs, input_stride)
                if _is_misclassified(network, targets + row * target_stride, training_set.is_multiclass):
                    misclassified_weight += training_set.sample_weights[row]
            if not _finish_epoch(state, hyperparameters, misclassified_weight / row_count):
                return False
        return True

    return kernel(run_epochs, train_on_row.__module__)

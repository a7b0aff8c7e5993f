"""Madaline Rule II (MRII): trial-flip the least confident units, and adapt those whose flip reduces the loss.

Widrow and Lehr (1990), "30 years of adaptive neural networks". A unit's confidence is the magnitude of its sum. This
variant evaluates a trial by the hinge loss instead of the number of wrong outputs.
"""

import numpy as np

from widrow.kernels.jit import inline
from widrow.kernels.simd.intrinsics import relu
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import add, fma, load, reduce_sum, subtract, zeros
from widrow.networks.rules.epochs import Hyperparameters
from widrow.networks.rules.layers import (
    LANE_COUNT,
    NetworkView,
    add_scaled,
    apply_steps,
    clear_steps,
    compute_input_energy,
    compute_sums,
    get_layer,
    propagate_forward,
)

ANNEALED = Hyperparameters(
    hidden_init_std=0.2,
    output_init_std=0.05,
    hidden_rate=0.6,
    output_rate=0.17,
    margin=0.1,
    dead_zone=0.33,
    trial_fraction=0.5,
    weight_decay=0.005,
    min_noise_std=0.24,
    max_noise_std=0.26,
)
ANNEALED_CONTINUOUS = ANNEALED._replace(
    output_init_std=0.03, hidden_rate=0.5, output_rate=0.1, margin=0.15, dead_zone=0.5, weight_decay=0.015
)
ANNEALED_DEEP = ANNEALED._replace(hidden_rate=0.35, output_rate=0.07, margin=0.25, dead_zone=0.6, trial_fraction=0.35)
CONSTANT_RATE = Hyperparameters(
    hidden_init_std=0.9,
    output_init_std=0.4,
    hidden_rate=0.17,
    output_rate=0.85,
    margin=0.055,
    usage_penalty=5,
    weight_decay=0.002,
    min_noise_std=0.075,
    max_noise_std=0.075,
    max_stalled_epochs=150,
)

_MIN_TRIAL_UNIT_COUNT = 4
# Bit masks of the pairs and triples among the `_MIN_TRIAL_UNIT_COUNT` least confident units.
_GROUP_MASKS = (0b11, 0b101, 0b110, 0b1001, 0b1010, 0b1100, 0b111, 0b1011, 0b1101, 0b1110)
_UNIT_INDEX_BITS = 16  # the low bits of a rank key
_CONFIDENCE_LEVEL_COUNT = 32_000  # quantisation levels in the high bits; below 2**15, so that keys fit in int32
_MAX_RANK_KEY = 2**31 - 1


@inline
def _compute_hinge_loss(network: NetworkView, target: Pointer, margin: float, is_trial: bool) -> float:
    """Return the sum over the outputs of max(0, margin - d * s), for targets d and sums s."""
    outputs = get_layer(network, network.output_index, is_trial)
    zero_vector = zeros(target, LANE_COUNT)
    hinge_loss = zero_vector
    for k in range(0, outputs.stride, LANE_COUNT):
        targets = load(target + k, LANE_COUNT)
        margin_error = subtract(fma(margin, targets, zero_vector), load(outputs.sums + k, LANE_COUNT))
        hinge_loss = add(hinge_loss, relu(fma(targets, margin_error, zero_vector)))
    return float(reduce_sum(hinge_loss))


@inline
def _rank_units(network: NetworkView, index: int, usage_penalty: float) -> None:
    """Compute each unit's integer sort key: quantised confidence in the high bits, the unit index in the low bits."""
    layer = get_layer(network, index, False)
    usage_counts = network.usage_counts + index * network.capacity
    total_usage = 0.0
    if usage_penalty:
        for j in range(layer.unit_count):
            total_usage += usage_counts[j]
    penalty = np.float32(usage_penalty / (total_usage / layer.unit_count + 1))
    one = np.float32(1)
    for j in range(layer.unit_count):
        confidence = abs(layer.sums[j]) * (one + penalty * usage_counts[j])
        network.rank_keys[j] = (
            np.int32(np.float32(_CONFIDENCE_LEVEL_COUNT) * confidence / (one + confidence)) << _UNIT_INDEX_BITS | j
        )


@inline
def _pop_least_confident(rank_keys: Pointer, unit_count: int) -> int:
    """Return the index of the unit with the smallest key, and exclude it from later calls."""
    min_key = np.int32(_MAX_RANK_KEY)
    for j in range(unit_count):
        min_key = min(min_key, rank_keys[j])
    unit = int(min_key & (1 << _UNIT_INDEX_BITS) - 1)
    rank_keys[unit] = _MAX_RANK_KEY
    return unit


@inline
def _select_steps(
    network: NetworkView, index: int, target: Pointer, hyperparameters: Hyperparameters, step: float, hinge_loss: float
) -> None:
    """Set the steps of layer `index` by trial flips.

    Flip single units, least confident first. If none reduces the loss, flip pairs and triples until one group does.
    """
    layer = get_layer(network, index, False)
    next_layer = get_layer(network, index + 1, False)
    trial_layer = get_layer(network, index + 1, True)
    ranked_units = network.rank_keys + network.capacity
    initial_loss = hinge_loss
    single_trial_count = min(
        layer.unit_count, max(_MIN_TRIAL_UNIT_COUNT, int(hyperparameters.trial_fraction * layer.unit_count))
    )
    # If the layer feeds a single output, a group can reduce the loss only if one of its units does.
    is_additive = index + 1 == network.output_index and next_layer.unit_count == 1
    for trial_index in range(single_trial_count + (0 if is_additive else len(_GROUP_MASKS))):
        if hinge_loss <= 0 or (trial_index >= single_trial_count and hinge_loss < initial_loss):
            break
        if trial_index < single_trial_count:
            ranked_units[trial_index] = _pop_least_confident(network.rank_keys, layer.unit_count)
            group = ranked_units + trial_index
            member_mask = 1
            mask_width = 1
        else:
            group = ranked_units
            member_mask = _GROUP_MASKS[trial_index - single_trial_count]
            mask_width = min(single_trial_count, _MIN_TRIAL_UNIT_COUNT)
        sums = next_layer.sums
        for k in range(mask_width):
            if member_mask >> k & 1:
                output_change = -2 * next_layer.inputs[group[k]]
                add_scaled(
                    output_change,
                    next_layer.matrix + group[k] * next_layer.stride,
                    sums,
                    trial_layer.sums,
                    next_layer.stride,
                )
                sums = trial_layer.sums
        if member_mask >> mask_width:  # the layer has too few units for this group
            continue
        propagate_forward(network, index + 1, True)
        trial_loss = _compute_hinge_loss(network, target, hyperparameters.margin, True)
        if trial_loss < hinge_loss:
            hinge_loss = trial_loss
            add_scaled(0, trial_layer.sums, trial_layer.sums, next_layer.sums, next_layer.stride)
            for k in range(mask_width):
                if member_mask >> k & 1:
                    unit = group[k]
                    next_layer.inputs[unit] = -next_layer.inputs[unit]
                    layer.steps[unit] = step * (next_layer.inputs[unit] - layer.sums[unit])
                    network.usage_counts[index * network.capacity + unit] += 1
        elif (
            trial_loss > hinge_loss
            and trial_index < single_trial_count
            and abs(layer.sums[group[0]]) < hyperparameters.dead_zone
        ):
            layer.steps[group[0]] = step * (
                hyperparameters.dead_zone * next_layer.inputs[group[0]] - layer.sums[group[0]]
            )


@inline
def train_on_row(
    network: NetworkView, target: Pointer, hyperparameters: Hyperparameters, progress_fraction: float
) -> None:
    """While the loss is positive, adapt each hidden layer in order, then the output layer on its updated inputs.

    Updates are alpha-LMS, w += alpha * (d - s) * x / |x|^2, with alpha the annealed rate, s the unit's sum, and d its
    flipped output or, in the output layer, its target.
    """
    compute_sums(get_layer(network, 0, False))
    for index in range(network.output_index + 1):
        propagate_forward(network, max(index - 1, 0), False)
        hinge_loss = _compute_hinge_loss(network, target, hyperparameters.margin, False)
        if hinge_loss <= 0:
            return
        layer = get_layer(network, index, False)
        energy = compute_input_energy(layer)
        clear_steps(layer)
        if index < network.output_index:
            _rank_units(network, index, hyperparameters.usage_penalty)
            _select_steps(
                network,
                index,
                target,
                hyperparameters,
                (1 - progress_fraction) * hyperparameters.hidden_rate / energy,
                hinge_loss,
            )
        else:
            step = (1 - progress_fraction) * hyperparameters.output_rate / energy
            for k in range(layer.unit_count):
                # The comparison is a branch-free mask, so that the loop vectorises.
                layer.steps[k] = (
                    step * (target[k] - layer.sums[k]) * (target[k] * layer.sums[k] < hyperparameters.margin)
                )
        apply_steps(layer)
        add_scaled(energy, layer.steps, layer.sums, layer.sums, layer.stride)

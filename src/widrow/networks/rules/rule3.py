"""Madaline Rule III (MRIII): gradient descent on sigmoid units, with the gradient estimated by node perturbation.

Widrow and Lehr (1990), "30 years of adaptive neural networks". This variant normalises each step by the input energy.
"""

import math

from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer
from widrow.networks.rules.epochs import Hyperparameters
from widrow.networks.rules.layers import (
    NetworkView,
    add_scaled,
    apply_steps,
    compute_input_energy,
    compute_sums,
    get_layer,
)

# The slope of the hidden sigmoids increases during training, until sign functions can replace them.
ANNEALED = Hyperparameters(
    hidden_init_std=1,
    output_init_std=0.5,
    hidden_rate=1,
    output_rate=0.3,
    final_slope=20,
    min_noise_std=0.1,
    max_noise_std=0.2,
)
CONSTANT_RATE = ANNEALED._replace(hidden_init_std=3, final_slope=1, max_stalled_epochs=150)

_PERTURBATION = 1e-7  # added to a unit's sum for the finite difference


@inline
def _compute_squared_error(
    network: NetworkView, first_index: int, target: Pointer, slope: float, is_trial: bool
) -> float:
    """Propagate the sums of layer `first_index` through the sigmoids, and return the squared output error."""
    for index in range(first_index, network.output_index):
        layer, next_layer = get_layer(network, index, is_trial), get_layer(network, index + 1, is_trial)
        for j in range(layer.unit_count):
            next_layer.inputs[j] = math.tanh(slope * layer.sums[j])
        compute_sums(next_layer)
    outputs = get_layer(network, network.output_index, is_trial)
    squared_error = 0.0
    for k in range(outputs.unit_count):
        squared_error += (target[k] - math.tanh(outputs.sums[k])) ** 2
    return squared_error


@inline
def train_on_row(
    network: NetworkView, target: Pointer, hyperparameters: Hyperparameters, progress_fraction: float
) -> None:
    """Estimate every unit's gradient at the current weights, then update all layers.

    The update is w -= mu * (delta(e^2) / delta(s)) * x, with mu = `step`, delta(s) = `_PERTURBATION` and
    e^2 = `squared_error`.
    """
    slope = hyperparameters.final_slope**progress_fraction
    compute_sums(get_layer(network, 0, False))
    squared_error = _compute_squared_error(network, 0, target, slope, False)
    for index in range(network.output_index):
        layer, next_layer = get_layer(network, index, False), get_layer(network, index + 1, False)
        trial_layer = get_layer(network, index + 1, True)
        step = (1 - progress_fraction) * hyperparameters.hidden_rate / (compute_input_energy(layer) * slope)
        for j in range(layer.unit_count):
            output_change = math.tanh(slope * (layer.sums[j] + _PERTURBATION)) - next_layer.inputs[j]
            layer.steps[j] = 0
            if output_change:  # a saturated unit has zero gradient
                add_scaled(
                    output_change,
                    next_layer.matrix + j * next_layer.stride,
                    next_layer.sums,
                    trial_layer.sums,
                    next_layer.stride,
                )
                layer.steps[j] = (
                    -step
                    * (_compute_squared_error(network, index + 1, target, slope, True) - squared_error)
                    / _PERTURBATION
                )
    outputs = get_layer(network, network.output_index, False)
    step = (1 - progress_fraction) * hyperparameters.output_rate / compute_input_energy(outputs)
    for k in range(outputs.unit_count):
        output_error = target[k] - math.tanh(outputs.sums[k])
        perturbed_error = target[k] - math.tanh(outputs.sums[k] + _PERTURBATION)
        outputs.steps[k] = -step * (perturbed_error**2 - output_error**2) / _PERTURBATION
    for index in range(network.output_index + 1):
        apply_steps(get_layer(network, index, False))

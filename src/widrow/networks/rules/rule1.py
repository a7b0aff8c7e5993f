"""Madaline Rule I (MRI): one adaptive layer of sign units, followed by a fixed logic gate.

Widrow and Lehr (1990), "30 years of adaptive neural networks".
"""

from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer
from widrow.networks.rules.epochs import Hyperparameters
from widrow.networks.rules.layers import (
    NetworkView,
    apply_steps,
    clear_steps,
    compute_input_energy,
    compute_sums,
    get_layer,
    propagate_forward,
)

ANNEALED = Hyperparameters(
    hidden_init_std=0.5, output_init_std=0, hidden_rate=0.3, weight_decay=0.005, min_noise_std=0.1, max_noise_std=0.2
)
CONSTANT_RATE = Hyperparameters(hidden_init_std=0.5, output_init_std=0, hidden_rate=0.3, max_stalled_epochs=100)


@inline
def train_on_row(
    network: NetworkView, target: Pointer, hyperparameters: Hyperparameters, progress_fraction: float
) -> None:
    """If the gate's output is wrong, adapt the fewest incorrect units that correct it, those with sums nearest zero.

    Each gets an alpha-LMS update, w += alpha * (d - s) * x / |x|^2, with alpha the annealed `hidden_rate`, d the
    target and s the unit's sum.
    """
    hidden, gate = get_layer(network, 0, False), get_layer(network, 1, False)
    compute_sums(hidden)
    propagate_forward(network, 0, False)
    vote_deficit = -target[0] * gate.sums[0]  # odd; each flipped vote reduces it by 2
    if vote_deficit < 0:
        return
    clear_steps(hidden)
    step = (1 - progress_fraction) * hyperparameters.hidden_rate / compute_input_energy(hidden)
    for _ in range(int(vote_deficit + 1) // 2):
        nearest = -1
        for j in range(hidden.unit_count):
            if gate.inputs[j] != target[0] and (nearest < 0 or abs(hidden.sums[j]) < abs(hidden.sums[nearest])):
                nearest = j
        hidden.steps[nearest] = step * (target[0] - hidden.sums[nearest])
        gate.inputs[nearest] = target[0]
    apply_steps(hidden)

"""The base class of normalised filters: a step size below 2, and a regulariser that tracks the input level.

The regulariser, `energy_floor`, is this project's variant of the constant eps of regularised NLMS.
"""

import math
from typing import Any

import numpy as np

from widrow.errors import DivergenceError
from widrow.filters.base import Filter
from widrow.filters.settings import Setting
from widrow.filters.workspace import Workspace
from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.stream import StateRecord, compute_output_and_energy, fill_elements, get_delay_line, get_weights
from widrow.validation import validate_bool, validate_real

LEVEL_FIELDS = ("eps", "power_estimate", "input_count")
ENERGY_FLOOR_FRACTION = 0.01  # of the tracked input energy; the effective step size shrinks below this level
# The factor by which the tracked energy may rise while one sample crosses the delay line. Without a limit, a spike
# would stop adaptation.
_MAX_ENERGY_RISE = 16
_MAX_BIAS_INPUT_RATIO = 2  # the bias input is rescaled when the input RMS differs from it by this factor
_MIN_BIAS_INPUT_RATIO = 1 / _MAX_BIAS_INPUT_RATIO


@inline
def track_input_level(state: StateRecord, regressor: Pointer) -> None:
    """Keep `energy_floor` proportional to the tracked input energy, and `bias_input` near the input RMS."""
    signal_weight_count = state.size - 1 if state.bias_input > 0 else state.size
    energy = compute_output_and_energy(regressor, regressor, signal_weight_count, state.zero)[1]
    if not (state.safeguards_enabled and 0 < energy < math.inf):
        return
    peak_energy = max(state.power_estimate * state.peak_decay, energy)
    is_initialized = state.power_estimate > 0 and state.sample_count > state.max_delay + state.update_interval
    if is_initialized:
        max_rise = _MAX_ENERGY_RISE ** (state.update_interval / max(state.max_delay, state.update_interval))
        state.power_estimate = min(peak_energy, state.power_estimate * max_rise)
    else:
        state.power_estimate = peak_energy
    state.energy_floor = max(state.eps, ENERGY_FLOOR_FRACTION * state.power_estimate)
    input_rms = math.sqrt(state.power_estimate / state.input_count)
    if state.bias_input and not (
        is_initialized and _MIN_BIAS_INPUT_RATIO < input_rms / state.bias_input < _MAX_BIAS_INPUT_RATIO
    ):
        get_weights(state)[signal_weight_count] *= state.bias_input / input_rms
        state.bias_input = input_rms
        state.running_sum_max_energy = -1  # invalidates the running sums
        fill_elements(get_delay_line(state) + state.plane_count * state.plane_size, input_rms, state.plane_size)
        regressor[signal_weight_count] = input_rms


@inline
def initialize_input_level(state: StateRecord, regressor: Pointer, energy: float) -> Any:
    """Initialise the level from the first non-zero input, whose scale was unknown; return the regressor energy."""
    if state.energy_floor > 0:
        return energy
    track_input_level(state, regressor)
    energy = compute_output_and_energy(regressor, regressor, state.size, state.zero)[1]
    return max(energy, state.eps)


def _validate_normalized_mu(mu: float) -> float:
    if validate_real("mu", mu) >= 2:
        raise DivergenceError(f"a normalised filter diverges with mu={mu:g}; use mu=1 or less", safe_mu=1.0)
    return float(mu)


class NormalizedFilter(Filter):
    """A filter that divides its step size by the input energy.

    Its rule has the fields `mu`, `energy_floor` and LEVEL_FIELDS.
    """

    mu = Setting(_validate_normalized_mu, live=True)
    eps = Setting(lambda eps: validate_real("eps", eps))
    safeguards = Setting(lambda value: validate_bool("safeguards", value))

    def _configure_workspace(self, workspace: Workspace) -> None:
        limits = np.finfo(workspace.weights.dtype)
        eps = max(self.eps, float(limits.tiny / limits.eps))  # avoids division by zero on silent input
        workspace.configure_safeguards(self.safeguards)
        workspace.set_fields(mu=self.mu, eps=eps, input_count=workspace.layout.weight_indices.size)
        if not self.safeguards:
            workspace.set_fields(energy_floor=eps)

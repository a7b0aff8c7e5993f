"""Proportionate NLMS, for sparse impulse responses."""

import math
from typing import Any, Unpack

from widrow.filters.normalized import LEVEL_FIELDS, NormalizedFilter, initialize_input_level, track_input_level
from widrow.filters.runner import FilterDesign
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import Workspace, get_layout
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import StateRecord, UpdateRule, abs_squared, get_weights, noop, skip_block_processing
from widrow.validation import DType, validate_real

_MAX_PROPORTION = 0.999  # at 1, a zero weight would never adapt
_MIN_WEIGHT_NORM = 1e-30  # the L1 norm below which only the uniform gain applies


@inline
def _compute_magnitude(number: Any) -> Any:
    """Return abs(number), in a form that also vectorises for complex numbers."""
    return math.sqrt(abs_squared(number)) if number.imag else abs(number.real)


@vectorized
def _adapt_sample(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
    """Apply IPNLMS: w += mu e G conj(x) / (eps + x^H G x), where G = diag(uniform_gain + magnitude_gain |w|)."""
    weights = get_weights(state)
    energy = initialize_input_level(state, regressor, energy)
    l1_norm = weighted_energy = state.zero.real
    for k in range(state.size):
        l1_norm += _compute_magnitude(weights[k])
        weighted_energy += _compute_magnitude(weights[k]) * abs_squared(regressor[k])
    uniform_gain = state.uniform_gain
    magnitude_gain = state.proportional_gain / l1_norm if l1_norm > state.min_weight_norm else state.zero.real
    gain = multiply_by_real(
        error, state.mu / (state.energy_floor + uniform_gain * energy + magnitude_gain * weighted_energy)
    )
    for k in range(state.size):
        weights[k] += multiply_by_real(
            gain * regressor[k].conjugate(), uniform_gain + magnitude_gain * _compute_magnitude(weights[k])
        )


_FIELDS = ("mu", "energy_floor", *LEVEL_FIELDS, "uniform_gain", "proportional_gain", "min_weight_norm")
_PROPORTIONATE_RULE = UpdateRule(
    "proportionate", _FIELDS, _adapt_sample, noop, track_input_level, skip_block_processing
)


class ProportionateNLMS(NormalizedFilter):
    """Improved proportionate NLMS (IPNLMS; Benesty and Gay, 2002): larger weights have larger step sizes.

    It converges faster than NLMS on a sparse path, such as a network echo, and about as fast on a dense one.

    Parameters
    ----------
    taps, mu, eps, safeguards
        As for `NLMS`.
    proportion
        The fraction of the step size that is distributed by weight magnitude; the rest is uniform. 0 is NLMS.
    """

    proportion = Setting(lambda proportion: validate_real("proportion", proportion, 0, _MAX_PROPORTION), live=True)

    def __init__(
        self,
        taps: int | None = None,
        mu: float = 0.5,
        *,
        proportion: float = 0.5,
        eps: float = 0,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.mu = mu
        self.proportion = proportion
        self.eps = eps
        self.safeguards = safeguards

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        return FilterDesign(
            get_layout(self._delays, channel_count, self._has_bias, prefer_planar=False), _PROPORTIONATE_RULE, dtype, 0
        )

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        workspace.set_fields(
            uniform_gain=1 - self.proportion,
            proportional_gain=self.proportion * workspace.layout.size,
            min_weight_norm=_MIN_WEIGHT_NORM,
        )

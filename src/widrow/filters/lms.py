"""Least mean squares: the Widrow-Hoff rule."""

import copy
import math
from typing import Any, Unpack

import numpy as np

from widrow.errors import WidrowError
from widrow.filters.base import Filter
from widrow.filters.error_shapes import ErrorShapeFilter
from widrow.filters.runner import FilterDesign
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import Workspace, get_layout
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.lookahead import GRADIENT_FIELDS, GainRule
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import (
    StateRecord,
    UpdateRule,
    flush_denormals,
    get_rule_state,
    get_weights,
    noop,
    skip_block_processing,
)
from widrow.validation import Array, DType, validate_real

DIVERGENCE_POWER_RATIO = 1e6  # error power, relative to the desired signal's peak power, that counts as divergence
_MOMENTUM_STEP_FACTOR = 0.5  # the safe step size with momentum, as a fraction of that without


@inline
def _compute_lms_gain(state: StateRecord, error: Any, energy: float) -> Any:
    """Return mu e(n)."""
    return multiply_by_real(error, state.mu)


@vectorized
def _adapt_with_momentum(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
    """Apply momentum LMS: v = momentum v + (1 - momentum) mu e conj(x), then w = (1 - leak) w + v."""
    weights = get_weights(state)
    velocity = get_rule_state(state)
    momentum = state.momentum
    retention = state.retention
    gain = (state.mu - state.mu * momentum) * error
    for k in range(state.size):
        velocity[k] = multiply_by_real(velocity[k], momentum) + gain * regressor[k].conjugate()
        weights[k] = multiply_by_real(weights[k], retention) + velocity[k]


@inline
def _flush_momentum_denormals(state: StateRecord, regressor: Pointer) -> None:
    flush_denormals(get_weights(state), state.size)
    flush_denormals(get_rule_state(state), state.size)


_MOMENTUM_FIELDS = (*GRADIENT_FIELDS, "momentum")
_MOMENTUM_RULE = UpdateRule(
    "LMS with momentum", _MOMENTUM_FIELDS, _adapt_with_momentum, noop, _flush_momentum_denormals, skip_block_processing
)


class UnnormalizedFilter(Filter):
    """A filter whose step size depends on the input's units, and which reports a safe one on divergence."""

    mu = Setting(lambda mu: validate_real("mu", mu), live=True)

    def _configure_workspace(self, workspace: Workspace) -> None:
        energy_floor = min(1 / self.mu if self.mu else math.inf, float(np.finfo(workspace.weights.dtype).max))
        workspace.set_fields(mu=self.mu, energy_floor=energy_floor, divergence_threshold=DIVERGENCE_POWER_RATIO)

    def _compute_safe_step(self, energy: float) -> float | None:
        """Return the largest step size at which no update overshoots: mu * energy <= 1."""
        return 1 / energy

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        frozen_filter = copy.deepcopy(self)  # a run with mu=0 measures the maximum input energy
        frozen_filter.mu = 0
        runner = frozen_filter._runner
        assert runner is not None
        shape = (len(runner.workspaces), len(x))
        if runner.run(x, np.broadcast_to(np.nan, shape[::-1]), np.empty(shape, runner.dtype), None) >= 0:
            return super()._get_divergence_remedy(x)
        max_mu = self._compute_safe_step(float(runner.workspaces[0].header["max_energy"]))
        if max_mu is None:
            return f"use a smaller mu than {self.mu:g}, or NLMS", None
        # Round down to two significant digits.
        resolution = 10.0 ** math.floor(math.log10(max_mu) - 1)
        safe_mu = float(f"{max_mu // resolution * resolution:.2g}")
        return f"mu={self.mu:g} is too large for this input; use mu={safe_mu:g} or less, or NLMS", safe_mu


class LMS(ErrorShapeFilter, UnnormalizedFilter):
    """Least mean squares (Widrow and Hoff, 1960): `weights += mu * error * conj(x)`, exactly.

    A suitable `mu` depends on the input's units, unlike that of `NLMS`.

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    mu
        The step size. A value too large for the input raises `DivergenceError`, which reports a safe value.
    momentum
        The fraction of the last change that is repeated: `change = momentum * change + (1 - momentum) * update`.
    leak
        The leakage: the fraction by which the weights decay at each sample.
    shape
        A variant: "sign-error", "sign-data", "sign-sign", "least-mean-fourth", "log-cosh" or "correntropy".
    scale
        The typical error magnitude, for the shapes that apply a nonlinearity to the error.

    Examples
    --------
    >>> lms = LMS(1, mu=0.5)
    >>> lms.adapt([1, 1, 1], [8, 8, 8])[1].tolist()
    [8.0, 4.0, 2.0]
    """

    _base_gain_rule = GainRule("LMS", _compute_lms_gain, ("momentum",))
    momentum = Setting(lambda momentum: validate_real("momentum", momentum, 0, 1))

    def __init__(
        self,
        taps: int | None = None,
        mu: float | None = None,
        *,
        momentum: float = 0,
        leak: float = 0,
        shape: str | None = None,
        scale: float = 1,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        if mu is None:
            raise WidrowError("LMS needs mu, the step size, which depends on the input's units; pass mu, or use NLMS")
        self.mu = mu
        self.momentum = momentum
        self.leak = leak
        self._set_shape(shape, scale, default_scale=1)
        if momentum and shape:
            raise WidrowError(f"momentum={momentum!r} cannot be combined with shape={shape!r}; omit one of them")

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        if not self.momentum:
            return super()._make_design(channel_count, dtype)
        layout = get_layout(self._delays, channel_count, self._has_bias, prefer_planar=False)
        return FilterDesign(layout, _MOMENTUM_RULE, dtype, layout.size)

    def _configure_workspace(self, workspace: Workspace) -> None:
        UnnormalizedFilter._configure_workspace(self, workspace)
        ErrorShapeFilter._configure_workspace(self, workspace)
        workspace.set_fields(momentum=self.momentum)

    def _compute_safe_step(self, energy: float) -> float | None:
        if self.shape in ("least-mean-fourth", "sign-data"):  # no step size is safe for every error and input
            return None
        return (_MOMENTUM_STEP_FACTOR if self.momentum else 1) / energy

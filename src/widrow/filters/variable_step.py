"""LMS-type filters with a variable step size."""

import math
from typing import Any, Unpack

import numpy as np

from widrow.filters.error_shapes import sign, track_error_scale
from widrow.filters.gradient import GradientFilter
from widrow.filters.lms import UnnormalizedFilter
from widrow.filters.nlms import NLMS_GAIN_RULE
from widrow.filters.normalized import LEVEL_FIELDS, NormalizedFilter
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import Workspace
from widrow.kernels.jit import inline
from widrow.kernels.lookahead import GainRule
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import StateRecord
from widrow.validation import Array, validate_real

_RELATIVE_RHO = np.float32(0.1)  # the default rho, dimensionless
# The limit of the adaptive regulariser, as a multiple of the rest of the denominator, so that the step can recover.
_MAX_REGULARIZER_RATIO = np.float32(20)


@inline
def _adapt_regularizer(state: StateRecord, gradient_correlation: Any) -> None:
    """Apply eps -= rho mu e(n) e(n-1) x(n).x(n-1) / (|x(n-1)|^2 + eps)^2 (Mandic, 2004).

    `gradient_correlation` is e(n) e(n-1) x(n).x(n-1), and eps is `energy_floor + adaptive_offset`.
    """
    if not (gradient_correlation and state.last_energy):
        return
    if state.rho < 0:  # the default: the error and the denominator are each normalised by their own magnitude
        state.adaptive_offset -= (
            _RELATIVE_RHO * state.mu * gradient_correlation / (state.error_scale * state.error_scale)
        )
    else:
        denominator = state.energy_floor + state.adaptive_offset + state.last_energy
        state.adaptive_offset -= state.rho * state.mu / (denominator * denominator) * gradient_correlation
    if state.safeguards_enabled:
        state.adaptive_offset = min(
            max(state.adaptive_offset, state.zero.real),
            _MAX_REGULARIZER_RATIO * (state.energy_floor + state.last_energy),
        )


@inline
def _compute_gngd_gain(state: StateRecord, error: Any, energy: float) -> Any:
    track_error_scale(state, error)
    state.last_energy = energy
    return multiply_by_real(error, state.mu / (state.energy_floor + state.adaptive_offset + energy))


_GNGD_GAIN_RULE = NLMS_GAIN_RULE._replace(
    name="GNGD",
    compute_gain=_compute_gngd_gain,
    fields=(*LEVEL_FIELDS, "rho"),
    has_mutable_state=True,
    adapt_step_size=_adapt_regularizer,
)


class GNGD(NormalizedFilter, GradientFilter):
    """Generalised normalised gradient descent (Mandic, 2004): NLMS that adapts `eps` by gradient descent.

    The effective step size starts large, and decreases as the error approaches the noise floor.

    Parameters
    ----------
    taps, mu, safeguards
        As for `NLMS`.
    eps
        The regulariser's initial value. With safeguards, it is also the minimum.
    rho
        The regulariser's learning rate, which has units. By default it is scaled to the signals' levels.
    """

    rho = Setting(lambda rho: None if rho is None else validate_real("rho", rho))

    def __init__(
        self,
        taps: int | None = None,
        mu: float = 1,
        *,
        eps: float = 0,
        rho: float | None = None,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.mu = mu
        self.eps = eps
        self.rho = rho
        self.safeguards = safeguards

    def _get_gain_rule(self) -> GainRule:
        return _GNGD_GAIN_RULE

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        workspace.set_fields(rho=-1 if self.rho is None else self.rho)


@inline
def _adapt_step_size(state: StateRecord, gradient_correlation: Any) -> None:
    """Apply mu(n) = mu(n-1) + rho e(n) e(n-1) x(n).x(n-1), within bounds (Mathews and Xie, 1993).

    `gradient_correlation` is e(n) e(n-1) x(n).x(n-1), and mu(n) is `mu + adaptive_offset`.
    """
    state.adaptive_offset = min(
        max(state.adaptive_offset + state.rho * gradient_correlation, state.min_offset), state.max_offset
    )


@inline
def _compute_variable_step_gain(state: StateRecord, error: Any, energy: float) -> Any:
    return multiply_by_real(error, state.mu + state.adaptive_offset)


_VARIABLE_STEP_GAIN_RULE = GainRule(
    "variable step",
    _compute_variable_step_gain,
    ("rho", "min_offset", "max_offset"),
    has_mutable_state=True,
    adapt_step_size=_adapt_step_size,
)


class VariableStepLMS(UnnormalizedFilter, GradientFilter):
    """LMS with a gradient-adaptive step size (Mathews and Xie, 1993).

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    mu
        The initial step size.
    rho
        The step size's learning rate: `step += rho * error * last_error * (x . last_x)`.
    min_mu, max_mu
        The bounds of the step size. `widrow.max_step` gives a safe upper bound.
    """

    rho = Setting(lambda rho: validate_real("rho", rho))
    min_mu = Setting(lambda min_mu: validate_real("min_mu", min_mu))
    max_mu = Setting(lambda max_mu: None if max_mu is None else validate_real("max_mu", max_mu))

    def __init__(
        self,
        taps: int | None = None,
        *,
        mu: float,
        rho: float,
        min_mu: float = 0,
        max_mu: float | None = None,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.rho = rho
        self.min_mu = min_mu
        self.max_mu = max_mu
        self.mu = validate_real("mu", mu, self.min_mu, math.inf if self.max_mu is None else self.max_mu)

    def _get_gain_rule(self) -> GainRule:
        return _VARIABLE_STEP_GAIN_RULE

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        max_mu = math.inf if self.max_mu is None else self.max_mu
        workspace.set_fields(rho=self.rho, min_offset=self.min_mu - self.mu, max_offset=max_mu - self.mu)

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        remedy, safe_mu = super()._get_divergence_remedy(x)
        return (
            f"the step size became too large; keep mu and max_mu at {safe_mu:g} or less" if safe_mu else remedy
        ), safe_mu


@inline
def _compute_set_membership_gain(state: StateRecord, error: Any, energy: float) -> Any:
    """Return the NLMS gain for the part of |e(n)| that exceeds `bound` (gamma in Gollamudi et al., 1998)."""
    excess = multiply_by_real(sign(error), max(abs(error) - state.bound, state.zero.real))
    return multiply_by_real(excess, state.mu / (state.energy_floor + energy))


_SET_MEMBERSHIP_GAIN_RULE = NLMS_GAIN_RULE._replace(
    name="set membership", compute_gain=_compute_set_membership_gain, fields=(*LEVEL_FIELDS, "bound")
)


class SetMembershipNLMS(NormalizedFilter, GradientFilter):
    """Set-membership NLMS (Gollamudi et al., 1998).

    It adapts only when the error exceeds `bound`, and only enough to reduce the error to `bound`.

    Parameters
    ----------
    taps, eps, safeguards
        As for `NLMS`.
    mu
        The fraction of the error in excess of `bound` to correct.
    bound
        The largest error to ignore, in the units of `d`. About 2.2 times the noise's standard deviation is
        typical.
    """

    bound = Setting(lambda bound: validate_real("bound", bound), live=True)

    def __init__(
        self,
        taps: int | None = None,
        mu: float = 1,
        *,
        bound: float,
        eps: float = 0,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.mu = mu
        self.bound = bound
        self.eps = eps
        self.safeguards = safeguards

    def _get_gain_rule(self) -> GainRule:
        return _SET_MEMBERSHIP_GAIN_RULE

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        workspace.set_fields(bound=self.bound)

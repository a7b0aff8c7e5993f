"""Normalised least mean squares: the minimum-norm weight change that reduces the error by the fraction `mu`."""

from typing import Any, Unpack

from widrow.filters.error_shapes import ErrorShapeFilter
from widrow.filters.normalized import LEVEL_FIELDS, NormalizedFilter, initialize_input_level, track_input_level
from widrow.filters.settings import FilterOptions
from widrow.filters.workspace import Workspace
from widrow.kernels.jit import inline
from widrow.kernels.lookahead import GainRule
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import StateRecord


@inline
def _compute_nlms_gain(state: StateRecord, error: Any, energy: float) -> Any:
    """Return mu e(n) / (eps + |x(n)|^2), with `energy_floor` as eps and `energy` as |x(n)|^2."""
    return multiply_by_real(error, state.mu / (state.energy_floor + energy))


NLMS_GAIN_RULE = GainRule("NLMS", _compute_nlms_gain, LEVEL_FIELDS, track_input_level, initialize_input_level)


class NLMS(ErrorShapeFilter, NormalizedFilter):
    """Normalised least mean squares: `weights += mu * error * conj(x) / (eps + |x|^2)`.

    The recommended first choice: it is fast, and independent of the signals' units. See Nagumo and Noda (1967),
    "A learning method for system identification".

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    mu
        The step size: the fraction of each error to correct, below 2. A smaller value converges more slowly, with
        less misadjustment.
    eps
        The minimum regulariser added to the energy, in the input's units squared.
    leak
        The leakage: the fraction by which the weights decay at each sample.
    shape
        A variant: "sign-error", "sign-data", "sign-sign", "least-mean-fourth", "log-cosh" or "correntropy".
    scale
        The typical error magnitude, for the shapes that apply a nonlinearity to the error. By default it is
        estimated from the errors.
    safeguards
        Reduce the step size for input far below its typical level, and zero weights that cause an error burst.
        Without them this is the textbook recursion.

    Examples
    --------
    >>> import numpy as np
    >>> x = np.random.default_rng(0).standard_normal(500)
    >>> nlms = NLMS(3)
    >>> output, error = nlms.adapt(x, np.convolve(x, [1, 0.5, -0.2])[:500])
    >>> nlms.weights.round(3).tolist()
    [1.0, 0.5, -0.2]
    """

    _base_gain_rule = NLMS_GAIN_RULE
    _is_normalized = True

    def __init__(
        self,
        taps: int | None = None,
        mu: float = 0.5,
        *,
        eps: float = 0,
        leak: float = 0,
        shape: str | None = None,
        scale: float | None = None,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.mu = mu
        self.eps = eps
        self.leak = leak
        self.safeguards = safeguards
        self._set_shape(shape, scale, default_scale=None)

    def _configure_workspace(self, workspace: Workspace) -> None:
        NormalizedFilter._configure_workspace(self, workspace)
        ErrorShapeFilter._configure_workspace(self, workspace)

"""Recursive least squares."""

import math
from typing import Unpack

import numpy as np

from widrow.filters.base import Filter
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import DEFAULT_UPDATE_INTERVAL_SAMPLES, Workspace, get_layout
from widrow.kernels.covariance import get_padded_size
from widrow.kernels.least_squares import (
    PRIOR_WEIGHT_SAMPLES,
    get_inverse_correlation,
    get_next_checked_weight,
    get_rule_state_size,
    make_least_squares_rule,
    set_inverse_correlation,
)
from widrow.model_state import Fields, validate_finite_array, validate_index
from widrow.validation import Array, DType, validate_bool, validate_real

_MAX_SPECIALIZED_WEIGHT_COUNT = 16  # up to this size, a kernel is compiled for each padded size
_TILE_ELEMENTS = 4  # the covariance kernel reads the regressor in multiples of this
_MIN_DEFAULT_MEMORY_SAMPLES = 1000
_DEFAULT_MEMORY_SAMPLES_PER_TAP = 16


def _get_weight_order(workspace: Workspace) -> Array:
    """Return the position in memory of each entry of `weights.ravel()`, and then of the bias."""
    order = workspace.layout.weight_indices.ravel()
    return np.append(order, workspace.layout.size - 1) if workspace.layout.has_bias else order


def make_least_squares_design(delays: Array, channel_count: int, has_bias: bool, dtype: DType) -> FilterDesign:
    """Return the design of a filter that stores the covariance of its weights."""
    layout = get_layout(delays, channel_count, has_bias, prefer_planar=False)
    rule = make_least_squares_rule(get_padded_size(layout.size) if layout.size <= _MAX_SPECIALIZED_WEIGHT_COUNT else 0)
    return FilterDesign(layout, rule, np.promote_types(dtype, np.float64), get_rule_state_size(layout.size))


class LeastSquaresFilter(Filter):
    """A filter that stores the covariance of its weights, in double precision."""

    MOST_WEIGHTS = 4096
    safeguards = Setting(lambda value: validate_bool("safeguards", value))

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        return make_least_squares_design(self._delays, channel_count, self._has_bias, dtype)

    def _configure_workspace(self, workspace: Workspace) -> None:
        workspace.set_fields(prior_weight=workspace.header["prior_weight"] or PRIOR_WEIGHT_SAMPLES)
        if workspace.layout.size % _TILE_ELEMENTS:  # the tiles would read past the end of the regressor
            workspace.set_fields(is_contiguous=False)

    def _has_covariance(self, workspace: Workspace) -> bool:
        """Return whether the algorithm's state is the one of `make_least_squares_rule`."""
        return True

    def _validate_indices(self, workspace: Workspace) -> None:
        super()._validate_indices(workspace)
        if self._has_covariance(workspace):
            validate_index("next weight to check", get_next_checked_weight(workspace.rule_state), workspace.layout.size)

    def _get_fitted_state(self, runner: Runner) -> Fields:
        fitted_state = super()._get_fitted_state(runner)
        if self._has_covariance(runner.workspaces[0]):
            matrices = [
                get_inverse_correlation(workspace.rule_state, _get_weight_order(workspace))
                for workspace in runner.workspaces
            ]
            fitted_state["inverse_correlation"] = np.array(matrices)
        return fitted_state

    def _warm_start(self, runner: Runner, fitted_state: Fields) -> None:
        super()._warm_start(runner, fitted_state)
        if "inverse_correlation" in fitted_state and self._has_covariance(runner.workspaces[0]):
            size = runner.design.layout.size
            kind = runner.dtype.kind
            shape = (len(runner.workspaces), size, size)
            matrices = validate_finite_array("inverse_correlation", fitted_state["inverse_correlation"], shape, kind)
            for workspace, matrix in zip(runner.workspaces, matrices, strict=True):
                set_inverse_correlation(workspace.rule_state, _get_weight_order(workspace), matrix)

    @staticmethod
    def _get_default_memory(taps: int) -> int:
        return max(_MIN_DEFAULT_MEMORY_SAMPLES, _DEFAULT_MEMORY_SAMPLES_PER_TAP * taps)


class RLS(LeastSquaresFilter):
    """Recursive least squares: at every sample, the weights that best fit the exponentially weighted past.

    It converges in a few times `taps` samples however coloured the input, at a cost of `taps` squared per sample.
    It computes in double precision whatever the signals' dtype. See Haykin, "Adaptive Filter Theory".

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    forgetting
        The forgetting factor, lambda; the memory is `1 / (1 - forgetting)` samples.
        The default memory is 1,000 samples, or 16 for each tap if that is more.
    delta
        The initial ridge penalty, in the input's units squared. By default it is scaled to each input's level.
    safeguards
        Prevent covariance wind-up on silence or a pure tone, and zero weights that cause an error burst. Without
        them this is the textbook recursion.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal(50)
    >>> rls = RLS(3)
    >>> output, error = rls.adapt(x, np.convolve(x, [1, 0.5, -0.2])[:50])
    >>> rls.weights.round(3).tolist()
    [1.0, 0.5, -0.2]
    """

    forgetting = Setting(
        lambda forgetting: validate_real("forgetting", forgetting, 0, 1, exclusive_minimum=True), live=True
    )
    delta = Setting(lambda delta: None if delta is None else validate_real("delta", delta, exclusive_minimum=True))

    def __init__(
        self,
        taps: int | None = None,
        forgetting: float | None = None,
        *,
        delta: float | None = None,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.forgetting = 1 - 1 / self._get_default_memory(self.taps) if forgetting is None else forgetting
        self.delta = delta
        self.safeguards = safeguards

    def _configure_workspace(self, workspace: Workspace) -> None:
        half_life_samples = math.log(0.5) / math.log(self.forgetting) if self.forgetting < 1 else math.inf
        workspace.configure_safeguards(
            self.safeguards, update_interval=int(min(max(half_life_samples, 1), DEFAULT_UPDATE_INTERVAL_SAMPLES))
        )
        workspace.set_fields(forgetting=self.forgetting, inverse_forgetting=1 / self.forgetting, delta=self.delta or 0)
        super()._configure_workspace(workspace)

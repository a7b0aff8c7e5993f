"""Affine projection: the minimum-norm weight change that reduces the last `order` errors simultaneously."""

import functools
from typing import Any, Unpack

import numpy as np

from widrow.filters.normalized import LEVEL_FIELDS, NormalizedFilter, initialize_input_level, track_input_level
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import Workspace, get_layout
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.lookahead import vdot
from widrow.kernels.simd.pointers import Pointer, allocate_stack
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import (
    StateRecord,
    UpdateRule,
    copy_elements,
    fill_elements,
    get_rule_state,
    get_weights,
    skip_block_processing,
)
from widrow.model_state import validate_index
from widrow.validation import Array, DType, validate_integer

_MAX_ORDER = 32
_PIVOT_TOLERANCE_EPSILONS = 16  # in machine epsilons, relative to the diagonal entry
_ONE = np.float32(1)


@inline
def _get_rule_state_size(order: int, weight_count: int) -> int:
    """Return the element count of the last `order` errors, their Gram matrix and their regressors."""
    return order * (1 + order + weight_count)


@inline
def _solve_regularized(
    gram: Pointer, order: int, regularizer: Any, tolerance: Any, factors: Pointer, coefficients: Pointer
) -> None:
    """Solve (gram + regularizer I) c = coefficients in place, by Gaussian elimination.

    A row that depends linearly on the others, to within `tolerance`, is dropped.
    """
    copy_elements(factors, gram, order * order)
    for i in range(order):
        pivot = factors[i * order + i].real + regularizer
        inverse_pivot = _ONE / pivot if pivot > tolerance * gram[i * order + i].real else regularizer - regularizer
        factors[i * order + i] = inverse_pivot
        for j in range(i + 1, order):
            multiplier = multiply_by_real(factors[i * order + j].conjugate(), inverse_pivot)
            coefficients[j] -= multiplier * coefficients[i]
            for k in range(j, order):
                factors[j * order + k] -= multiplier * factors[i * order + k]
    for i in range(order - 1, -1, -1):
        for j in range(i + 1, order):
            coefficients[i] -= factors[i * order + j] * coefficients[j]
        coefficients[i] = multiply_by_real(coefficients[i], factors[i * order + i].real)


@functools.cache
def _make_affine_rule(order: int, dtype: DType) -> UpdateRule:
    gram_size = order * order
    tolerance = _PIVOT_TOLERANCE_EPSILONS * np.finfo(dtype).eps

    @inline
    def reset_state(state: StateRecord) -> None:
        fill_elements(get_rule_state(state), state.zero, _get_rule_state_size(order, state.size))

    @vectorized
    def adapt_sample(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
        """Apply w += X^H (X X^H + eps I)^-1 mu e, where X is `regressors`, X X^H is `gram` and e is `errors`."""
        if not state.energy_floor > 0:  # state from before the first non-zero input has a different scale
            reset_state(state)
        initialize_input_level(state, regressor, energy)
        weights = get_weights(state)
        errors = get_rule_state(state)
        weight_count = state.size
        gram = errors + order
        regressors = errors + (order + gram_size)
        newest_index = int(state.oldest_index)
        state.oldest_index = newest_index + 1 if newest_index + 1 < order else 0
        copy_elements(regressors + newest_index * weight_count, regressor, weight_count)
        errors[newest_index] = error
        coefficients = allocate_stack(errors, order)
        for i in range(order):
            product = vdot(regressors + i * weight_count, regressor, weight_count, state.zero)
            gram[newest_index * order + i], gram[i * order + newest_index] = product, product.conjugate()
            coefficients[i] = multiply_by_real(errors[i], state.mu)
        regularizer = max(state.energy_floor, state.eps)
        _solve_regularized(gram, order, regularizer, tolerance, allocate_stack(errors, gram_size), coefficients)
        for i in range(order):
            coefficient = coefficients[i]
            row = regressors + i * weight_count
            for k in range(weight_count):
                weights[k] += coefficient * row[k].conjugate()
            for j in range(order):  # update the stored errors, to avoid filtering the old regressors again
                errors[j] -= gram[j * order + i] * coefficient

    return UpdateRule(
        f"affine {order}",
        ("mu", "energy_floor", *LEVEL_FIELDS, "oldest_index"),
        adapt_sample,
        reset_state,
        track_input_level,
        skip_block_processing,
    )


class AffineProjection(NormalizedFilter):
    """Affine projection (Ozeki and Umeda, 1984): NLMS over the last `order` samples at once.

    On coloured input, such as speech, it converges much faster than NLMS, at about `order` times the cost.

    Parameters
    ----------
    taps, mu, eps, safeguards
        As for `NLMS`.
    order
        The projection order: the number of samples to fit at once, up to 32. 1 is NLMS. A higher order converges
        faster, with more misadjustment.
    """

    order = Setting(lambda order: validate_integer("order", order, 1, _MAX_ORDER))

    def __init__(
        self,
        taps: int | None = None,
        mu: float = 0.2,
        *,
        order: int = 4,
        eps: float = 0,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.mu = mu
        self.order = order
        self.eps = eps
        self.safeguards = safeguards

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        layout = get_layout(self._delays, channel_count, self._has_bias, prefer_planar=False)
        return FilterDesign(
            layout, _make_affine_rule(self.order, dtype), dtype, _get_rule_state_size(self.order, layout.size)
        )

    def _load_weights(self, runner: Runner, weights: Array, bias: Array) -> None:
        super()._load_weights(runner, weights, bias)
        for workspace in runner.workspaces:  # the stored errors belong to the previous weights
            workspace.rule_state[:] = 0

    def _validate_indices(self, workspace: Workspace) -> None:
        super()._validate_indices(workspace)
        validate_index("oldest regressor", workspace.header["oldest_index"], self.order)

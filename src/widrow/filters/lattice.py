"""The least-squares lattice filter: recursive least squares at a cost linear in the number of taps."""

import numpy as np

from widrow.errors import WidrowError
from widrow.filters.rls import RLS
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.workspace import Workspace, get_layout
from widrow.kernels.lattice import (
    INITIAL_WEIGHTS,
    LADDER,
    LATTICE_RULE,
    VECTOR_COUNT,
    compile_weights_kernel,
    get_vector_stride,
)
from widrow.validation import Array, DType


class LatticeRLS(RLS):
    """`RLS` as a least-squares lattice: the same options and fit, at a cost of `taps` per sample, not `taps` squared.

    Reading `weights` computes them from the lattice, at a cost of `taps` squared. The penalty `delta` is divided by
    `forgetting ** k` for the weight at the k-th delay, and a missing sample reduces the weights' estimated variance.
    See Haykin, "Adaptive Filter Theory", on order-recursive adaptive filters.

    A lattice needs one input, consecutive delays and no bias. Otherwise this runs as `RLS`, at the same cost.
    """

    MOST_WEIGHTS = 2**15

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        layout = get_layout(self._delays, channel_count, self._has_bias, prefer_planar=False)
        if channel_count == 1 and len(layout.runs) == 1:
            return FilterDesign(
                layout, LATTICE_RULE, np.promote_types(dtype, np.float64), VECTOR_COUNT * get_vector_stride(layout.size)
            )
        if layout.size > RLS.MOST_WEIGHTS:
            raise WidrowError(
                f"LatticeRLS takes {layout.size:,} weights only with one input, consecutive delays and no bias; "
                f"use at most {RLS.MOST_WEIGHTS:,}, and check that time runs along axis 0"
            )
        return super()._make_design(channel_count, dtype)

    def _has_covariance(self, workspace: Workspace) -> bool:
        return workspace.fields != LATTICE_RULE.fields

    def _load_weights(self, runner: Runner, weights: Array, bias: Array) -> None:
        super()._load_weights(runner, weights, bias)
        if runner.design.rule is LATTICE_RULE:
            for workspace in runner.workspaces:
                vectors = workspace.rule_state.reshape(VECTOR_COUNT, -1)
                vectors[INITIAL_WEIGHTS, : self.taps] = workspace.weights[: self.taps]
                vectors[LADDER] = 0

    def _refresh_weights(self, runner: Runner) -> None:
        if runner.design.rule is LATTICE_RULE:
            for workspace in runner.workspaces:
                compile_weights_kernel(runner.design.precision)(workspace.memory)

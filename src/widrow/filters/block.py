"""Block LMS: the weights are constant during a block, and the accumulated gradient is applied at its end."""

import functools
from typing import Any, Unpack

from widrow.filters.lms import UnnormalizedFilter
from widrow.filters.runner import FilterDesign
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import PADDING_ELEMENTS, Workspace, get_layout
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.simd.pointers import Pointer, allocate_stack
from widrow.kernels.simd.vectors import conjugate, is_within_power, load, multiply_by_real, store, subtract, zeros
from widrow.kernels.stream import (
    BURST_POWER_RATIO,
    StateRecord,
    UpdateRule,
    abs_squared,
    get_delay_line,
    get_error_limit,
    get_rule_state,
    get_run,
    get_weights,
    noop,
    skip_block_processing,
)
from widrow.kernels.tiles import make_block_passes
from widrow.validation import DType, validate_integer

_MAX_BLOCK_SAMPLES = 2**30


@vectorized
def _accumulate_gradient(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
    """Add e(n) conj(x(n)) to the block's gradient."""
    gradient = get_rule_state(state)
    for k in range(state.size):
        gradient[k] += error * regressor[k].conjugate()


@vectorized
def _apply_gradient(state: StateRecord, regressor: Pointer) -> None:
    """Apply w += mu * gradient, and zero the gradient."""
    weights = get_weights(state)
    gradient = get_rule_state(state)
    mu = state.mu
    for k in range(state.size):
        weights[k] += multiply_by_real(gradient[k], mu)
        gradient[k] = 0


@functools.cache
def _make_block_lms_rule(use_tiles: bool, dtype: DType) -> UpdateRule:
    tile_size, convolve, accumulate = make_block_passes(dtype)

    @inline
    def process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, sample_count: int) -> int:
        processed_count = 0
        conjugate_errors = allocate_stack(d, tile_size)
        while processed_count + tile_size <= sample_count:
            inputs = get_delay_line(state) + state.position + processed_count
            outputs = zeros(d, tile_size)
            desired = load(d + processed_count, tile_size)
            for run_index in range(state.run_count):
                input_offset, weight_offset, length = get_run(state, run_index)
                outputs = convolve(get_weights(state) + weight_offset, inputs + input_offset, length, outputs)
            errors = subtract(desired, outputs)
            if not is_within_power(errors, BURST_POWER_RATIO * get_error_limit(state)):
                break
            store(output + processed_count, outputs)
            store(error + processed_count, errors)
            store(conjugate_errors, conjugate(errors))
            for run_index in range(state.run_count):
                input_offset, weight_offset, length = get_run(state, run_index)
                accumulate(get_rule_state(state) + weight_offset, conjugate_errors, inputs + input_offset, length, None)
            if not is_within_power(desired, state.peak_power):
                for n in range(tile_size):
                    state.peak_power = max(state.peak_power, abs_squared(d[processed_count + n]))
            processed_count += tile_size
        return processed_count

    name = f"block LMS {use_tiles}"
    return UpdateRule(
        name,
        ("mu", "energy_floor"),
        _accumulate_gradient,
        noop,
        _apply_gradient,
        process_block if use_tiles else skip_block_processing,
    )


class BlockLMS(UnnormalizedFilter):
    """Block LMS (Clark, Mitra and Parker, 1981): `weights += mu * sum(error * conj(x))`, once per block.

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    mu
        The step size. It multiplies the block's sum, not its mean, so it has the same scale as for `LMS`.
    block
        The block length in samples; by default, `taps`. Chunks need not be aligned with blocks.
    """

    block = Setting(lambda block: validate_integer("block", block, 1, _MAX_BLOCK_SAMPLES))

    def __init__(
        self, taps: int | None = None, *, mu: float, block: int | None = None, **options: Unpack[FilterOptions]
    ) -> None:
        super().__init__(taps, **options)
        self.mu = mu
        self.block = self.taps if block is None else block

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        layout = get_layout(self._delays, channel_count, self._has_bias, prefer_planar=True)
        return FilterDesign(
            layout, _make_block_lms_rule(layout.is_planar, dtype), dtype, layout.size + PADDING_ELEMENTS
        )

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        workspace.set_fields(
            update_interval=self.block, samples_until_update=self.block - workspace.header["sample_count"] % self.block
        )

    def _compute_safe_step(self, energy: float) -> float | None:
        return 1 / (energy * self.block)

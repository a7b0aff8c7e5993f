"""Block processing for LMS-type rules, `weights = (1 - leak) * weights + gain * conj(regressor)`.

This is a variant of the fast exact LMS algorithm (Benesty and Duhamel, 1992, "A fast exact least mean square adaptive
algorithm"), for any gain function and with direct convolutions.

Sample by sample, such a rule is one serial dependency chain and stores every weight on every sample. Instead, a block
is filtered with the weights from its start. Each error is then corrected for the deferred updates: e[n] -= gain[m] *
r[m, n] for each earlier m in the block, where r[m, n] = vdot(u[m], u[n]) is the correlation of two regressors, kept as
a running sum at O(1) per entry. Finally, the block's updates are applied in one pass. The result equals that of the
sample-by-sample recursion, up to rounding.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from widrow.kernels.jit import inline, vectorized
from widrow.kernels.simd.pointers import Pointer, allocate_stack, force_reload, unroll_loop
from widrow.kernels.simd.vectors import (
    add,
    conjugate,
    fma,
    is_within_power,
    load,
    mask_tail,
    multiply_by_real,
    sliding_fma,
    store,
    subtract,
    zeros,
)
from widrow.kernels.stream import (
    BURST_POWER_RATIO,
    MIN_RUNNING_ENERGY_RATIO,
    StateRecord,
    UpdateRule,
    abs_squared,
    copy_elements,
    flush_denormals,
    get_delay_line,
    get_error_limit,
    get_rule_state,
    get_run,
    get_weights,
    noop,
    skip_block_processing,
)
from widrow.kernels.tiles import MAX_BLOCK_SIZE, make_block_passes
from widrow.validation import DType

# Header fields of every LMS-type rule. Below `energy_floor`, the gain is nearly independent of the energy.
GRADIENT_FIELDS = ("mu", "retention", "energy_floor")
# Fields that `compute_gain` may modify. They are restored when a block is rejected.
MUTABLE_FIELDS = ("error_scale", "adaptive_offset", "last_energy")


@inline
def _get_unmodified_energy(state: StateRecord, regressor: Pointer, energy: float) -> float:
    return energy


class GainRule(NamedTuple):
    """The `inline` functions that distinguish one LMS-type rule from another."""

    name: str
    compute_gain: Callable[..., Any]  # (state, error, energy)
    fields: tuple[str, ...] = ()
    run_periodic_update: Callable[..., None] = noop
    # (state, regressor, energy): returns the energy to use. Called for every sample while state.energy_floor is 0.
    observe_input: Callable[..., float] = _get_unmodified_energy
    has_mutable_state: bool = False  # whether the header includes MUTABLE_FIELDS
    # (state, gradient_correlation), called before each gain. The correlation of successive gradients is positive if a
    # larger previous step would have reduced the current error.
    adapt_step_size: Callable[..., None] | None = None

    @property
    def all_fields(self) -> tuple[str, ...]:
        return GRADIENT_FIELDS + self.fields + (MUTABLE_FIELDS if self.has_mutable_state else ())

    def get_rule_state_size(self, run_count: int, weight_count: int) -> int:
        """Return the element count: running sums, plus the last regressor and error if the step size adapts."""
        return run_count * MAX_BLOCK_SIZE + (weight_count + 1 if self.adapt_step_size else 0)


class KernelVariant(NamedTuple):
    """The compile-time options of a kernel."""

    uses_blocks: bool
    is_single_run: bool
    leaky: bool


@inline
def _get_last_regressor(state: StateRecord) -> Pointer:
    return get_rule_state(state) + state.run_count * MAX_BLOCK_SIZE


@vectorized
def vdot(earlier: Pointer, later: Pointer, count: int, initial: Any) -> Any:
    """Return `initial` plus the inner product of conj(`earlier`) and `later`.

    This is the change in the output for regressor `later` after a unit step along regressor `earlier`.
    """
    for k in range(count):
        initial += earlier[k].conjugate() * later[k]
    return initial


@inline
def _get_mutable_fields(state: StateRecord) -> tuple[Any, Any, Any]:
    return state.error_scale, state.adaptive_offset, state.last_energy


@inline
def _set_mutable_fields(state: StateRecord, values: Any) -> None:
    state.error_scale, state.adaptive_offset, state.last_energy = values


@inline
def _reset_mutable_fields(state: StateRecord) -> None:
    _set_mutable_fields(state, (0, 0, 0))


@functools.cache
def make_gradient_rule(gain_rule: GainRule, variant: KernelVariant, dtype: DType) -> UpdateRule:
    """Build the `UpdateRule` for `gain_rule`, with its per-sample and block implementations."""
    compute_gain = gain_rule.compute_gain
    observe_input = gain_rule.observe_input
    run_gain_update = gain_rule.run_periodic_update
    leaky = variant.leaky
    adapt_step_size = gain_rule.adapt_step_size or noop
    has_adaptive_step = gain_rule.adapt_step_size is not None

    @vectorized
    def adapt_sample(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
        weights = get_weights(state)
        retention = state.retention
        energy = observe_input(state, regressor, energy)
        if has_adaptive_step:
            last_regressor = _get_last_regressor(state)
            adapt_step_size(
                state,
                (
                    error.conjugate()
                    * last_regressor[state.size]
                    * vdot(last_regressor, regressor, state.size, state.zero)
                ).real,
            )
            copy_elements(last_regressor, regressor, state.size)
            last_regressor[state.size] = error
        gain = compute_gain(state, error, energy)
        for k in range(state.size):
            weights[k] = (retention * weights[k] if leaky else weights[k]) + gain * regressor[k].conjugate()

    @inline
    def run_periodic_update(state: StateRecord, regressor: Pointer) -> None:
        if leaky:
            flush_denormals(get_weights(state), state.size)
        run_gain_update(state, regressor)

    process_block = _make_block_processor(gain_rule, variant, dtype) if variant.uses_blocks else skip_block_processing
    reset_state = _reset_mutable_fields if gain_rule.has_mutable_state else noop
    return UpdateRule(
        f"{gain_rule.name} {variant}",
        gain_rule.all_fields,
        adapt_sample,
        reset_state,
        run_periodic_update,
        process_block,
    )


@functools.cache
def _make_running_sum_functions(block_size: int) -> tuple[Callable[..., None], Callable[..., None]]:
    @inline
    def recompute_sums(sums: Pointer, samples: Pointer, length: int) -> None:
        """Recompute sums[j], the inner product of the conjugate regressor with the regressor j samples later."""
        factors = allocate_stack(sums, block_size)
        exact_sums = zeros(sums, block_size)
        for k in range(0, length, block_size):
            store(factors, conjugate(mask_tail(load(samples + k, block_size), length - k)))
            exact_sums = sliding_fma(factors, block_size, samples + k, exact_sums)
        store(sums, exact_sums)

    @inline
    def accumulate_correlations(
        row: int, correlation_matrix: Pointer, sums: Pointer, samples: Pointer, length: int, is_first_run: bool
    ) -> None:
        """Add one run's running sums to a row of the correlation matrix, and advance them by one sample."""
        leaving, entering, current = samples + row, samples + row + length, load(sums, block_size)
        store(
            correlation_matrix + row * block_size,
            current if is_first_run else add(current, load(correlation_matrix + row * block_size, block_size)),
        )
        change = fma(leaving[0].conjugate(), load(leaving, block_size), zeros(sums, block_size))
        change = fma(-entering[0].conjugate(), load(entering, block_size), change)
        store(sums, subtract(current, change))

    return recompute_sums, accumulate_correlations


@inline
def _propagate_update(later_row: int, row: int, pending_errors: Pointer, gain: Any, correlations: Pointer) -> None:
    """Subtract the effect of the update at sample `row` from the pending error of `later_row`, if that is later."""
    if later_row > row:
        store(
            pending_errors + later_row, fma(-correlations[later_row - row], gain, load(pending_errors + later_row, 1))
        )


@inline
def _copy_element(k: int, target: Pointer, source: Pointer) -> None:
    store(target + k, load(source + k, 1))


@inline
def _correlate_with_last_regressor(state: StateRecord, current_samples: Pointer) -> Any:
    """Return the correlation of the saved regressor with the regressor at `current_samples`."""
    product = state.zero
    for run in range(state.run_count):
        input_offset, weight_offset, length = get_run(state, run)
        product = vdot(_get_last_regressor(state) + weight_offset, current_samples + input_offset, length, product)
    return product


@inline
def _save_last_regressor(state: StateRecord, current_samples: Pointer, error: Any) -> None:
    for run in range(state.run_count):
        input_offset, weight_offset, length = get_run(state, run)
        copy_elements(_get_last_regressor(state) + weight_offset, current_samples + input_offset, length)
    _get_last_regressor(state)[state.size] = error


def _make_block_processor(gain_rule: GainRule, variant: KernelVariant, dtype: DType) -> Callable[..., int]:
    """Build the `process_block` function for `gain_rule`.

    It stops before any block with a gap, a burst or a steep drop in energy, and applies no updates for that block.
    """
    _, is_single_run, leaky = variant
    block_size, convolve_block, accumulate_updates = make_block_passes(dtype)
    compute_gain = gain_rule.compute_gain
    adapt_step_size = gain_rule.adapt_step_size or noop
    has_adaptive_step = gain_rule.adapt_step_size is not None
    save_fields, restore_fields = (
        (_get_mutable_fields, _set_mutable_fields) if gain_rule.has_mutable_state else (noop, noop)
    )
    matrix_size = block_size * block_size
    real_type = np.finfo(dtype).dtype.type
    min_energy_ratio = real_type(MIN_RUNNING_ENERGY_RATIO)
    burst_ratio = real_type(BURST_POWER_RATIO)
    one = real_type(1)
    recompute_sums, accumulate_correlations = _make_running_sum_functions(block_size)

    @inline
    def correct_errors(
        row: int,
        state: StateRecord,
        correlation_matrix: Pointer,
        pending_errors: Pointer,
        errors: Pointer,
        gains: Pointer,
        carry: Pointer,
    ) -> None:
        """Finalise the error and gain of sample `row`, and correct the later errors for its update."""
        correlations = correlation_matrix + row * block_size
        error = pending_errors[row]
        if leaky:  # the outputs do not include the leakage since the start of the block
            error = errors[row] + multiply_by_real(error, carry[0].real)
            carry[0] *= state.retention
        if has_adaptive_step:  # carry[1] is the previous error times the correlation of its regressor with this one
            adapt_step_size(state, (error.conjugate() * carry[1]).real)
            carry[1] = error * correlations[1]
        gain = compute_gain(state, error, correlations[0].real)
        errors[row] = error
        if leaky:
            gain = multiply_by_real(gain, one / carry[0].real)
        gains[row], pending_errors[row] = gain.conjugate(), gain
        unroll_loop(block_size, _propagate_update, (row, pending_errors, load(pending_errors + row, 1), correlations))

    @inline
    def process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
        weights = get_weights(state)
        run_count = 1 if is_single_run else state.run_count
        correlation_matrix = allocate_stack(d, matrix_size)
        errors = allocate_stack(d, block_size)
        gains = allocate_stack(d, block_size)
        sums = allocate_stack(d, block_size)
        pending_errors = allocate_stack(d, block_size)
        carry = allocate_stack(d, 2)
        # carry[0] is the cumulative retention; carry[1] is the term for the step size adaptation.
        processed_count = 0
        while processed_count + block_size <= count and state.energy_floor > 0:
            current_samples = get_delay_line(state) + state.position + processed_count
            outputs = zeros(d, block_size)
            for run in range(run_count):
                input_offset, weight_offset, length = get_run(state, run)
                stored_sums = get_rule_state(state) + run * block_size
                if state.running_sum_max_energy < 0:
                    recompute_sums(stored_sums, current_samples + input_offset, length)
                store(sums, load(stored_sums, block_size))
                unroll_loop(
                    block_size,
                    accumulate_correlations,
                    (correlation_matrix, sums, current_samples + input_offset, length, run == 0),
                )
                store(stored_sums, load(sums, block_size))
                outputs = convolve_block(weights + weight_offset, current_samples + input_offset, length, outputs)
            saved_fields = save_fields(state)
            if has_adaptive_step:
                carry[1] = _get_last_regressor(state)[state.size] * _correlate_with_last_regressor(
                    state, current_samples
                )
            desired = load(d + processed_count, block_size)
            carry[0] = one
            store(gains, subtract(zeros(d, block_size) if leaky else desired, outputs))
            if leaky:
                store(errors, desired)
            force_reload(correlation_matrix)
            force_reload(gains)
            unroll_loop(block_size, _copy_element, (pending_errors, gains))
            unroll_loop(block_size, correct_errors, (state, correlation_matrix, pending_errors, errors, gains, carry))
            force_reload(errors)
            min_energy = max_energy = correlation_matrix[0].real
            for row in range(1, block_size):
                min_energy, max_energy = (
                    min(min_energy, correlation_matrix[row * block_size].real),
                    max(max_energy, correlation_matrix[row * block_size].real),
                )
            state.running_sum_max_energy = max(state.running_sum_max_energy, max_energy)
            final_errors = load(errors, block_size)
            if not (
                is_within_power(final_errors, burst_ratio * get_error_limit(state))
                and min_energy + state.energy_floor > min_energy_ratio * state.running_sum_max_energy
            ):
                state.running_sum_max_energy = -1  # the running sums advanced, but the position did not
                restore_fields(state, saved_fields)
                break
            if has_adaptive_step:
                _save_last_regressor(state, current_samples + (block_size - 1), errors[block_size - 1])

            for run in range(run_count):
                input_offset, weight_offset, length = get_run(state, run)
                if leaky:
                    accumulate_updates(weights + weight_offset, gains, current_samples + input_offset, length, carry[0])
                else:
                    accumulate_updates(weights + weight_offset, gains, current_samples + input_offset, length, None)
            store(error + processed_count, final_errors)
            store(output + processed_count, subtract(desired, final_errors))
            state.max_energy = max(state.max_energy, max_energy)
            if not is_within_power(desired, state.peak_power):
                for row in range(block_size):
                    state.peak_power = max(state.peak_power, abs_squared(d[processed_count + row]))
            processed_count += block_size
        return processed_count

    return process_block

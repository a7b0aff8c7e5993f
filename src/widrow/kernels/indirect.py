"""Block processing for rules whose output is not the inner product of the weights and the regressor."""

import math
from collections.abc import Callable
from typing import Any

from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.stream import (
    BURST_POWER_RATIO,
    RECOVERY_UPDATE_COUNT,
    StateRecord,
    abs_squared,
    fill_elements,
    gather_regressor,
    get_error_limit,
    get_weights,
)


@inline
def is_finite(number: Any) -> bool:
    return math.isfinite(number.real) and math.isfinite(number.imag)


def make_indirect_block_processor(
    compute_output: Callable[..., Any], adapt_sample: Callable[..., None], recover_from_burst: Callable[..., Any]
) -> Callable[..., int]:
    """Build an `UpdateRule.process_block` that processes fewer than `count` samples only on divergence.

    `compute_output(state, regressor)` consumes one sample, and returns the output and whether all its inputs are
    finite. `adapt_sample(state, regressor, error)` is called next, with an error of zero at a gap. After a burst,
    `recover_from_burst(state, regressor, output)` is called between the two, and returns the replacement output.
    """

    @inline
    def process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
        for n in range(count):
            regressor = gather_regressor(state, state.position + n)
            y, is_input_finite = compute_output(state, regressor)
            is_valid = is_input_finite and is_finite(d[n])
            if is_valid:
                state.peak_power = max(state.peak_power, abs_squared(d[n]))
            squared_error = abs_squared(d[n] - y) if is_valid else abs_squared(y - y)
            if not squared_error <= BURST_POWER_RATIO * get_error_limit(state) < math.inf:
                if state.safeguards_enabled:
                    y = recover_from_burst(state, regressor, y)
                else:
                    state.recovery_countdown = RECOVERY_UPDATE_COUNT
                if not (
                    is_finite(y) and state.peak_power < math.inf
                ) or squared_error > state.divergence_threshold * get_error_limit(state):
                    # The per-sample path runs next, detects the NaN weights and reports the divergence.
                    state.safeguards_enabled = 0
                    fill_elements(get_weights(state), math.nan, state.size)
                    return n
            output[n], error[n] = y, d[n] - y
            adapt_sample(state, regressor, error[n] if is_valid else state.zero)
        return count

    return process_block

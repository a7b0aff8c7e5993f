"""The least-squares lattice, with a priori errors and error feedback (Ling, Manolakis and Proakis, 1986).

Stage m is the forward and backward linear predictor of order m. The backward prediction errors are uncorrelated, so
each ladder (joint-process) coefficient is estimated independently. Only three running sums pass from stage to stage;
all other operations, including every division, are vectorised across stages.

In the notation of Haykin, "Adaptive Filter Theory", the forward and backward a priori errors are eta and beta, their
energies are F and B, the reflection coefficients are kappa_f and kappa_b, the conversion factor is gamma, the ladder
coefficients are h, and `forgetting` is lambda. `denominator` is lambda / gamma.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types

from widrow.kernels.indirect import is_finite, make_indirect_block_processor
from widrow.kernels.jit import compile_entry_point, inline, vectorized
from widrow.kernels.least_squares import MAX_POWER_RISE_RATIO, MAX_QUADRATIC_FORM, MIN_POWER, PRIOR_WEIGHT_SAMPLES
from widrow.kernels.simd.pointers import Pointer, view_record
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import (
    StateRecord,
    UpdateRule,
    abs_squared,
    compute_output_and_energy,
    fill_elements,
    flush_denormals,
    get_rule_state,
    get_weights,
    make_header_dtype,
    noop,
)
from widrow.validation import Array, DType

_MAX_INITIAL_ENERGY = 1e300  # prevents overflow in long lattices

# The rule state is these vectors, with one entry per stage. The ladder's output is added to that of INITIAL_WEIGHTS.
INITIAL_WEIGHTS, LADDER, _FORWARD_ERROR, _BACKWARD_ERROR, _FORWARD_REFLECTION, _BACKWARD_REFLECTION = range(6)
_FORWARD_ENERGY, _BACKWARD_ENERGY, _INVERSE_ENERGY, _DENOMINATOR, _CONVERSION, _GAIN, _OUTPUT = range(6, 13)
_FORWARD_PREDICTOR, _BACKWARD_PREDICTOR, _KALMAN_GAIN, VECTOR_COUNT = range(13, 17)  # scratch for the weights
_FIELDS = (
    "forgetting",
    "inverse_forgetting",
    "delta",
    "prior_weight",
    "power_estimate",
    "recent_energy",
    "energy_floor",
)


@inline
def get_vector_stride(tap_count: int) -> int:
    """Return a stride of an odd number of cache lines, so that the vectors map to different cache sets."""
    return (tap_count + 8) // 16 * 16 + 8


@inline
def _get_vector(state: StateRecord, vector_index: int) -> Pointer:
    return get_rule_state(state) + vector_index * get_vector_stride(state.size)


@inline
def _is_initialized(state: StateRecord) -> Any:
    return _get_vector(state, _CONVERSION)[0] != 0


@inline
def _initialize_priors(state: StateRecord, input_power: float) -> None:
    """Set the state that a single earlier impulse would produce, the only prior that a lattice can represent."""
    fill_elements(_get_vector(state, LADDER), 0, (VECTOR_COUNT - LADDER) * get_vector_stride(state.size))
    delta = (
        state.delta if state.delta and state.prior_weight < 1 else max(state.delta, state.prior_weight * input_power)
    )
    state.power_estimate = input_power
    state.energy_floor = 0
    energy = delta
    if not delta > MIN_POWER:
        return
    for m in range(state.size):
        _get_vector(state, _FORWARD_ENERGY)[m] = delta
        _get_vector(state, _BACKWARD_ENERGY)[m] = energy
        _get_vector(state, _INVERSE_ENERGY)[m] = 1 / energy
        _get_vector(state, _CONVERSION)[m] = 1
        energy = min(energy * state.inverse_forgetting, _MAX_INITIAL_ENERGY)


@inline
def _propagate_sample(state: StateRecord, sample: Any) -> Any:
    """Propagate `sample` through the stages, and return the ladder's output."""
    forward_errors = _get_vector(state, _FORWARD_ERROR)
    backward_errors = _get_vector(state, _BACKWARD_ERROR)
    ladder = _get_vector(state, LADDER)
    forward_reflections = _get_vector(state, _FORWARD_REFLECTION)
    backward_reflections = _get_vector(state, _BACKWARD_REFLECTION)
    inverse_energies = _get_vector(state, _INVERSE_ENERGY)
    denominators = _get_vector(state, _DENOMINATOR)
    outputs = _get_vector(state, _OUTPUT)
    forward_error = backward_error = sample
    output = state.zero
    denominator = state.forgetting
    for m in range(state.size):
        delayed_backward_error = backward_errors[m]
        output += ladder[m] * backward_error
        forward_errors[m], backward_errors[m] = forward_error, backward_error
        denominators[m] = denominator
        outputs[m] = output
        denominator += abs_squared(backward_error) * inverse_energies[m].real
        forward_error, backward_error = (
            forward_error + forward_reflections[m] * delayed_backward_error,
            delayed_backward_error + backward_reflections[m] * forward_error,
        )
    return output


@inline
def _compute_output(state: StateRecord, regressor: Pointer) -> tuple[Any, bool]:
    initial_weights = _get_vector(state, INITIAL_WEIGHTS)
    newest_sample = regressor[state.size - 1]
    output, energy = compute_output_and_energy(initial_weights, regressor, state.size, state.zero)
    is_input_finite = True
    if is_finite(energy):
        state.max_energy = max(state.max_energy, energy)
    else:
        output = state.zero
        newest_sample = newest_sample if is_finite(newest_sample) else state.zero
        for k in range(state.size):
            output += initial_weights[k] * regressor[k] if is_finite(regressor[k]) else state.zero
            is_input_finite &= is_finite(regressor[k])
    if not _is_initialized(state):
        _initialize_priors(state, abs_squared(newest_sample))
    state.recent_energy += abs_squared(newest_sample)
    output += _propagate_sample(state, newest_sample)
    if (
        state.safeguards_enabled
        and is_input_finite
        and not _get_vector(state, _DENOMINATOR)[state.size - 1].real < MAX_QUADRATIC_FORM
    ):
        output = _recover_from_burst(state, regressor, output)
    return output, is_input_finite


@inline
def _recover_from_burst(state: StateRecord, regressor: Pointer, output: Any) -> Any:
    max_power = 0.0
    for k in range(state.size):
        max_power = max(max_power, abs_squared(regressor[k]) if is_finite(regressor[k]) else 0.0)
    fill_elements(_get_vector(state, INITIAL_WEIGHTS), 0, state.size)
    state.prior_weight = 1  # a burst indicates noise, so use a stronger prior
    _initialize_priors(state, max_power)
    return _propagate_sample(state, regressor[state.size - 1] if is_finite(regressor[state.size - 1]) else state.zero)


@vectorized
def _update_coefficients(coefficients: Pointer, gains: Pointer, errors: Pointer, count: int) -> None:
    for m in range(count):
        coefficients[m] -= gains[m] * errors[m]


@vectorized
def _adapt_sample(state: StateRecord, regressor: Pointer, error: Any) -> None:
    if not _is_initialized(state):
        return
    size = state.size
    forgetting = state.forgetting
    energy_floor = state.energy_floor
    forward_errors = _get_vector(state, _FORWARD_ERROR)
    backward_errors = _get_vector(state, _BACKWARD_ERROR)
    conversions = _get_vector(state, _CONVERSION)
    gains = _get_vector(state, _GAIN)  # both are still from the previous sample
    _update_coefficients(_get_vector(state, _FORWARD_REFLECTION), gains, forward_errors + 1, size)

    energies = _get_vector(state, _FORWARD_ENERGY)
    reflections = _get_vector(state, _BACKWARD_REFLECTION)
    for m in range(size):
        posterior_error = multiply_by_real(forward_errors[m].conjugate(), conversions[m].real)
        energies[m] = energy = max(
            forgetting * energies[m].real + (posterior_error * forward_errors[m]).real, energy_floor
        )
        reflections[m] -= multiply_by_real(posterior_error * backward_errors[m + 1], 1 / energy)

    denominators = _get_vector(state, _DENOMINATOR)
    energies = _get_vector(state, _BACKWARD_ENERGY)
    for m in range(size):
        conversions[m] = conversion = forgetting / denominators[m].real
        energies[m] = max(forgetting * energies[m].real + conversion * abs_squared(backward_errors[m]), energy_floor)
    inverse_energies = _get_vector(state, _INVERSE_ENERGY)
    for m in range(size):
        inverse_energies[m] = inverse_energy = 1 / energies[m].real
        gains[m] = multiply_by_real(backward_errors[m].conjugate(), conversions[m].real * inverse_energy)

    ladder = _get_vector(state, LADDER)
    outputs = _get_vector(state, _OUTPUT)
    desired = outputs[size - 1] + error  # at a gap this equals the output, so the weights do not change
    for m in range(size):
        ladder[m] += gains[m] * (desired - outputs[m])


@inline
def _run_periodic_update(state: StateRecord, regressor: Pointer) -> None:
    """Update the energy floor from the input's typical power, to prevent wind-up of the gains."""
    recent_power = state.recent_energy / state.update_interval
    previous_power = state.power_estimate
    state.recent_energy = 0
    if state.safeguards_enabled:
        if recent_power > 0:
            state.power_estimate = min(
                max(previous_power * state.peak_decay, recent_power),
                MAX_POWER_RISE_RATIO * previous_power if previous_power else recent_power,
            )
        state.energy_floor = PRIOR_WEIGHT_SAMPLES * state.power_estimate or state.delta
    flush_denormals(_get_vector(state, LADDER), (_FORWARD_ENERGY - LADDER) * get_vector_stride(state.size))


@inline
def _write_weights(state: StateRecord) -> None:
    """Compute the equivalent transversal weights by order recursion on both predictors."""
    size = state.size
    weights = get_weights(state)
    forward_predictor = _get_vector(state, _FORWARD_PREDICTOR)
    kalman_gain = _get_vector(state, _KALMAN_GAIN)
    fill_elements(forward_predictor, 0, (VECTOR_COUNT - _FORWARD_PREDICTOR) * get_vector_stride(size))
    for k in range(size):
        weights[k] = _get_vector(state, INITIAL_WEIGHTS)[k]
    forward_predictor[0] = _get_vector(state, _BACKWARD_PREDICTOR)[size] = 1
    for m in range(size):
        backward_predictor = _get_vector(state, _BACKWARD_PREDICTOR) + (size - m)  # each delay lowers the address by 1
        ladder_coefficient = _get_vector(state, LADDER)[m]
        backward_error = _get_vector(state, _BACKWARD_ERROR)[m]
        stage_gain = _get_vector(state, _GAIN)[m]
        for k in range(m + 1):
            coefficient = backward_predictor[k]
            weights[size - 1 - k] += ladder_coefficient * coefficient
            backward_predictor[k] += kalman_gain[k] * backward_error  # the predictor of the previous sample
            kalman_gain[k] += stage_gain * coefficient
        forward_reflection = _get_vector(state, _FORWARD_REFLECTION)[m]
        backward_reflection = _get_vector(state, _BACKWARD_REFLECTION)[m]
        for k in range(m + 2):
            forward_predictor[k], backward_predictor[k - 1] = (
                forward_predictor[k] + forward_reflection * backward_predictor[k - 1],
                backward_predictor[k - 1] + backward_reflection * forward_predictor[k],
            )


_process_samples = make_indirect_block_processor(_compute_output, _adapt_sample, _recover_from_burst)


@inline
def _process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
    processed_count = _process_samples(state, d, output, error, count)
    if (
        processed_count == count
        and state.record_every
        and (state.sample_count + processed_count) % state.record_every == 0
    ):
        _write_weights(state)
    return processed_count


LATTICE_RULE = UpdateRule("lattice", _FIELDS, noop, noop, _run_periodic_update, _process_block)


@functools.cache
def compile_weights_kernel(dtype: DType) -> Callable[[Array], None]:
    """Compile `write_weights(memory)`, which updates the transversal weights from the lattice coefficients."""
    header_dtype = make_header_dtype(_FIELDS, dtype)

    def write_weights(memory: Array) -> None:
        _write_weights(view_record(memory, header_dtype))

    return compile_entry_point(write_weights, f"lattice {dtype}", (types.uint8[::1],))

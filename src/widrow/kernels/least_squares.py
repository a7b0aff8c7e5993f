"""The recursion shared by RLS (exponential forgetting) and the random-walk Kalman filter (process noise).

See Haykin, "Adaptive Filter Theory", on the RLS algorithm, and Kalman (1960). With regressor u, a priori error e,
forgetting factor lambda and process noise variances q, the gain is k = P conj(u) / (lambda + u' P conj(u)), and the
updates are w += k e and P = (P - k u' P) / lambda + diag(q).

The inverse correlation matrix P is stored as `scale * Q`, so that forgetting updates a single scalar.
"""

import functools
from typing import Any

import numpy as np

from widrow.kernels.covariance import (
    compute_tile_offsets,
    downdate_and_multiply,
    get_diagonal_index,
    get_padded_size,
    get_storage_size,
    symmetrize_diagonal_tiles,
)
from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer, get_region_pointer
from widrow.kernels.simd.vectors import conjugate, fma, load, mask_tail, multiply_by_real, reduce_sum, store, zeros
from widrow.kernels.stream import (
    BURST_POWER_RATIO,
    StateRecord,
    UpdateRule,
    abs_squared,
    fill_elements,
    gather_regressor,
    get_delay_line,
    get_error_limit,
    get_rule_state,
    get_run,
    get_weights,
)
from widrow.validation import Array

PRIOR_WEIGHT_SAMPLES = 0.01  # weight of the initial estimate, in samples at the input's typical power
MAX_POWER_RISE_RATIO = 4  # limit per periodic update on the typical power, so that a spike cannot stop adaptation
MAX_QUADRATIC_FORM = 1e10  # a larger u' P conj(u) is ill-conditioned, and restarts the recursion
MIN_POWER = 1e-290  # a smaller power is treated as zero, so that its reciprocal cannot overflow
_MAX_SCALE = 1e8  # a larger `scale` is multiplied into Q and reset to 1
_WINDUP_VARIANCE_RATIO = 2  # a variance above this multiple of the prior variance is wind-up

# The rule state is these scalars, then these vectors, then Q. It is all zeros before the first sample.
_SCALARS_SIZE = 8  # elements, including padding
_SCALE, _DOWNDATE_FACTOR, _INITIALIZED_COUNT, _NEXT_CHECK_INDEX = range(4)
_GAIN, _SCRATCH, _TYPICAL_POWER, _RECENT_ENERGY, _PROCESS_NOISE, _VECTOR_COUNT = range(6)
_MATRIX = _VECTOR_COUNT  # Q follows the last vector


@inline
def _get_vector(state: StateRecord, vector_index: int) -> Pointer:
    return get_rule_state(state) + _SCALARS_SIZE + vector_index * get_padded_size(state.size)


@inline
def _get_buffers(state: StateRecord, size: int) -> tuple[Any, ...]:
    """Return the padded `size` and pointers to the scalars, the gain vector, the scratch vector and Q."""
    vectors = _get_vector(state, 0)
    return size, get_rule_state(state), vectors + _GAIN * size, vectors + _SCRATCH * size, vectors + _MATRIX * size


@inline
def _get_channel(state: StateRecord, k: int) -> int:
    """Return the input channel of weight `k`; the bias is an additional channel."""
    width: int = state.width
    return width if state.bias_input and k == state.size - 1 else k % width


@inline
def _downdate_and_multiply(buffers: tuple[Any, ...], regressor: Pointer) -> Any:
    size, scalars, gain, scratch, matrix = buffers
    return downdate_and_multiply(matrix, size, scalars[_DOWNDATE_FACTOR].real, gain, scratch, regressor)


@inline
def _initialize_priors(state: StateRecord, regressor: Pointer, prior_weight: float) -> None:
    """Set each input's prior from `delta`, or otherwise from its power as soon as it is nonzero."""
    scalars = get_rule_state(state)
    typical_powers = _get_vector(state, _TYPICAL_POWER)
    peak_powers = _get_vector(state, _SCRATCH)
    if scalars[_SCALE] == 0:
        scalars[_SCALE] = 1
    fill_elements(peak_powers, 0, state.size)
    for k in range(state.size):
        peak_powers[_get_channel(state, k)] = max(peak_powers[_get_channel(state, k)].real, abs_squared(regressor[k]))
    for k in range(state.size):
        entry = _get_vector(state, _MATRIX) + get_diagonal_index(k)
        peak_power = peak_powers[_get_channel(state, k)].real
        if entry[0] == 0 and (peak_power > MIN_POWER or state.delta):
            delta = state.delta if state.delta and prior_weight < 1 else max(state.delta, prior_weight * peak_power)
            entry[0] = 1 / (delta * scalars[_SCALE].real)
            typical_powers[_get_channel(state, k)] = peak_power
            _get_vector(state, _PROCESS_NOISE)[k] = state.process_noise
            scalars[_INITIALIZED_COUNT] += 1


@inline
def get_rule_state_size(weight_count: int) -> int:
    size = get_padded_size(weight_count)
    return _SCALARS_SIZE + size * _VECTOR_COUNT + get_storage_size(size)


def get_next_checked_weight(rule_state: Array) -> float:
    """Return the index of the weight whose variance is next checked for wind-up."""
    return float(rule_state[_NEXT_CHECK_INDEX].real)


def get_inverse_correlation(rule_state: Array, order: Array) -> Array:
    """Return P = scale * Q, with the pending downdate applied, for the weights at the positions `order`."""
    size = get_padded_size(len(order))
    offsets, is_stored = compute_tile_offsets(order)
    gain = rule_state[_SCALARS_SIZE + _GAIN * size :][order]
    matrix = rule_state[_SCALARS_SIZE + _MATRIX * size :][np.where(is_stored, offsets, offsets.T)]
    matrix = np.where(is_stored, matrix, matrix.conj()) - rule_state[_DOWNDATE_FACTOR].real * np.outer(
        gain.conj(), gain
    )
    return np.asarray(rule_state[_SCALE].real * matrix)


def set_inverse_correlation(rule_state: Array, order: Array, matrix: Array) -> None:
    """Replace the state by one in which `get_inverse_correlation` returns `matrix`."""
    offsets, is_stored = compute_tile_offsets(order)
    rule_state[:] = 0
    rule_state[_SCALARS_SIZE + _MATRIX * get_padded_size(len(order)) :][offsets[is_stored]] = matrix[is_stored]
    rule_state[_SCALE] = 1
    rule_state[_INITIALIZED_COUNT] = np.count_nonzero(matrix.diagonal())


@inline
def _reset_state(state: StateRecord) -> None:
    fill_elements(get_rule_state(state), 0, get_rule_state_size(state.size))
    state.prior_weight = 1  # a burst indicates noise, so use a stronger prior


@inline
def _update_estimate(
    state: StateRecord, buffers: tuple[Any, ...], weights: Pointer, regressor: Pointer, error: Any
) -> bool:
    """Run one update. Return False if it is ill-conditioned and the recursion was reset instead."""
    size, scalars, gain = buffers[:3]
    scale = scalars[_SCALE].real
    quadratic_form = scale * _downdate_and_multiply(buffers, regressor)  # u' P conj(u)
    if state.safeguards_enabled and not 0 <= quadratic_form < MAX_QUADRATIC_FORM:
        _reset_state(state)
        return False
    gain_factor = scale / (state.forgetting + quadratic_form)  # k = gain_factor * conj(gain)
    scalars[_DOWNDATE_FACTOR] = gain_factor
    scalars[_SCALE] = scale * state.inverse_forgetting
    recent_energies = gain + size * (_RECENT_ENERGY - _GAIN)
    for k in range(0, size, 4):
        store(
            weights + k, fma(multiply_by_real(error, gain_factor), conjugate(load(gain + k, 4)), load(weights + k, 4))
        )
        samples = load(regressor + k, 4)
        store(recent_energies + k, fma(samples, conjugate(samples), load(recent_energies + k, 4)))
    if state.has_process_noise:
        matrix = buffers[4]
        process_noise = gain + size * (_PROCESS_NOISE - _GAIN)
        for k in range(size):
            matrix[get_diagonal_index(k)] += process_noise[k]
    return True


@inline
def _adapt_sample(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
    if get_rule_state(state)[_INITIALIZED_COUNT].real < state.size:
        _initialize_priors(state, regressor, state.prior_weight)
    _update_estimate(state, _get_buffers(state, get_padded_size(state.size)), get_weights(state), regressor, error)


@inline
def _process_block(
    state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int, padded_size: int
) -> int:
    """Process samples one at a time, with the set-up hoisted out of the loop, which matters for short filters."""
    buffers = _get_buffers(state, padded_size)
    weights = get_weights(state)
    size = state.size
    if buffers[1][_INITIALIZED_COUNT].real < size:
        return 0
    first_regressor = get_delay_line(state) + state.position * state.width + get_run(state, 0)[0]
    width = state.width
    for n in range(count):
        # Samples past the end of a run have zero weights; a missing one makes the error NaN.
        regressor = first_regressor + n * width if state.run_count == 1 else gather_regressor(state, state.position + n)
        products = squares = zeros(d, 4)
        for k in range(0, padded_size, 4):
            samples = load(regressor + k, 4)
            products = fma(load(weights + k, 4), samples, products)
            if state.initial_weight_energy:
                squares = fma(conjugate(samples), mask_tail(samples, size - k), squares)
        y = reduce_sum(products)
        if not abs_squared(d[n] - y) <= BURST_POWER_RATIO * get_error_limit(state):
            return n
        if state.initial_weight_energy:
            state.max_energy = max(state.max_energy, reduce_sum(squares).real)
        state.peak_power = max(state.peak_power, abs_squared(d[n]))
        output[n], error[n] = y, d[n] - y
        if not _update_estimate(state, buffers, weights, regressor, error[n]):
            return n + 1
    return count


@inline
def _compute_variance(state: StateRecord, k: int) -> Any:
    """Return Q[k, k] with the pending downdate applied."""
    downdate = get_rule_state(state)[_DOWNDATE_FACTOR].real * abs_squared(_get_vector(state, _GAIN)[k])
    return _get_vector(state, _MATRIX)[get_diagonal_index(k)].real - downdate


@inline
def _update_process_noise(state: StateRecord) -> None:
    """Set each weight's process noise variance to `process_noise + relative_process_noise / input_power`.

    With safeguards enabled, it is zero while the weight's variance exceeds 1 / input_power.
    """
    typical_powers = _get_vector(state, _TYPICAL_POWER)
    recent_energies = _get_vector(state, _RECENT_ENERGY)
    for k in range(state.size):
        input_power = max(typical_powers[_get_channel(state, k)].real, recent_energies[k].real / state.update_interval)
        variance = _compute_variance(state, k)
        noise_variance = state.process_noise + (
            state.relative_process_noise / input_power if input_power > MIN_POWER else 0
        )
        _get_vector(state, _PROCESS_NOISE)[k] = (
            0 if variance == 0 or (state.safeguards_enabled and variance * input_power > 1) else noise_variance
        )
    if not state.safeguards_enabled:
        fill_elements(recent_energies, 0, get_padded_size(state.size))


@inline
def _limit_windup(state: StateRecord) -> None:
    """Reapply the prior to each weight whose variance has grown beyond its initial value (covariance wind-up).

    Unlike suspending forgetting, this lets the filter continue tracking in the excited directions.
    """
    scalars = get_rule_state(state)
    typical_powers = _get_vector(state, _TYPICAL_POWER)
    recent_energies = _get_vector(state, _RECENT_ENERGY)
    for channel in range(state.width):
        newest_index = state.size - (1 if state.bias_input > 0 else 0) - state.width + channel
        previous_power = typical_powers[channel].real
        recent_power = recent_energies[newest_index].real / state.update_interval
        if recent_power > 0:
            typical_powers[channel] = min(
                max(previous_power * state.peak_decay, recent_power),
                MAX_POWER_RISE_RATIO * previous_power if previous_power else recent_power,
            )
    fill_elements(recent_energies, 0, get_padded_size(state.size))
    unit_vector = get_region_pointer(state, state.regressor_offset, state.zero)
    if not state.inverse_forgetting > 1:
        return
    for _ in range(min(state.size, state.update_interval)):
        k = int(scalars[_NEXT_CHECK_INDEX].real)
        scalars[_NEXT_CHECK_INDEX] = k + 1 if k + 1 < state.size else 0
        prior_precision = (PRIOR_WEIGHT_SAMPLES * typical_powers[_get_channel(state, k)].real or state.delta) * scalars[
            _SCALE
        ].real
        if _compute_variance(state, k) * prior_precision > _WINDUP_VARIANCE_RATIO:
            fill_elements(unit_vector, 0, state.size)
            unit_vector[k] = 1
            scalars[_DOWNDATE_FACTOR] = prior_precision / (
                1
                + prior_precision
                * _downdate_and_multiply(_get_buffers(state, get_padded_size(state.size)), unit_vector)
            )


@inline
def _run_periodic_update(state: StateRecord, regressor: Pointer) -> None:
    scalars = get_rule_state(state)
    size = get_padded_size(state.size)
    symmetrize_diagonal_tiles(_get_vector(state, _MATRIX), size)
    if state.has_process_noise:
        _update_process_noise(state)
    if state.safeguards_enabled:
        _limit_windup(state)
    scale = scalars[_SCALE].real
    if scale > _MAX_SCALE:
        matrix = _get_vector(state, _MATRIX)
        gain = _get_vector(state, _GAIN)
        for k in range(get_storage_size(size)):
            matrix[k] *= scale
        for k in range(size):
            gain[k] *= scale
        scalars[_DOWNDATE_FACTOR] = scalars[_DOWNDATE_FACTOR] / scale
        scalars[_SCALE] = 1


@functools.cache
def make_least_squares_rule(fixed_size: int) -> UpdateRule:
    """Return the rule unrolled for a small padded size `fixed_size`, or for any size if `fixed_size` is 0."""

    @inline
    def process_block(state: StateRecord, d: Pointer, output: Pointer, error: Pointer, count: int) -> int:
        return _process_block(state, d, output, error, count, fixed_size or get_padded_size(state.size))

    fields = (
        "forgetting",
        "inverse_forgetting",
        "delta",
        "prior_weight",
        "has_process_noise",
        "process_noise",
        "relative_process_noise",
    )
    return UpdateRule(f"RLS {fixed_size}", fields, _adapt_sample, _reset_state, _run_periodic_update, process_block)

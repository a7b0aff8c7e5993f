"""The tracking loop: a decision-directed decision feedback equaliser with a phase-locked loop (PLL).

The structure is a variant of Falconer (1976), "Jointly adaptive equalization and carrier recovery in two-dimensional
digital communication systems". The weights adapt by block NLMS, with a step size rule that is a variant of Mathews
and Xie (1993), "A stochastic gradient adaptive filter with gradient adaptive step size".

The PLL is of second order, until a persistent phase error shows that the carrier frequency is sweeping.

The weights and the carrier are updated once per block. This removes their symbol-to-symbol dependency, so that both
the output and the gradient are vectorised convolutions.
"""

import cmath
import math
from typing import Any

import numpy as np

from widrow.kernels.jit import inline, kernel, vectorized
from widrow.kernels.simd.pointers import Pointer, allocate_stack, get_pointer
from widrow.kernels.simd.vectors import (
    conjugate,
    fma,
    load,
    mask_tail,
    multiply_by_real,
    reduce_sum,
    sliding_fma,
    store,
    subtract,
    zeros,
)
from widrow.kernels.stream import abs_squared
from widrow.validation import Array

BLOCK_SYMBOLS = 16
# Indices into `TrackingLoop.scalars`. The phase is in radians, and the frequency in radians per symbol.
# The sweep is in radians per symbol squared, and is exactly 0 while the PLL is of second order.
CARRIER_PHASE, CARRIER_FREQUENCY, _STEP_SIZE, _INPUT_POWER, CARRIER_SWEEP, _MEAN_PHASE_ERROR = range(6)
# Loop gains per block: the proportional and integral terms of the PLL, and the automatic gain control.
_PHASE_GAIN = 0.3
_FREQUENCY_GAIN = 0.02
_AGC_GAIN = 0.02
_THIRD_ORDER_GAINS = 0.5, 0.09, 0.006  # of the phase, the frequency and the sweep
_PHASE_ERROR_MEMORY_BLOCKS = 8
_SWEEP_DETECTION_RATIO = 0.06  # squared mean phase error / MSE; noise alone gives about 0.002
_MIN_SWEEP_PHASE_ERROR = 0.02  # radians
_MIN_STEP_SIZE = 0.005
_MAX_STEP_SIZE = 0.5
_STEP_LIMIT_DIVISOR = 64  # the step size is also at most the weight count divided by this
_STEP_ADAPTATION_RATE = 0.08  # maximum relative change per block
_POWER_MEMORY_BLOCKS = 32
_MAX_POWER_RATIO = 4  # limit on a block's power in the update of the running estimate, relative to that estimate
_MIN_FORWARD_POWER = 0.2  # of the forward filter's output, relative to the constellation's power


@inline
def _quantize_axis(value: Any, grid: Pointer) -> Any:
    """Return the level nearest to `value`; `grid` is (lowest level, step, step count)."""
    level_index = np.rint((value - grid[0]) / grid[1])
    return grid[0] + grid[1] * min(max(level_index, np.float32(0)), grid[2])


@inline
def _find_nearest_point(value: Any, points: Array, grid: Array) -> Any:
    if len(grid):
        return complex(_quantize_axis(value.real, get_pointer(grid)), _quantize_axis(value.imag, get_pointer(grid) + 3))
    nearest, min_distance = points[0], abs_squared(value - points[0])
    for point in points:
        distance = abs_squared(value - point)
        nearest, min_distance = point if distance < min_distance else nearest, min(distance, min_distance)
    return nearest


@vectorized
def _decide_on_grid(soft: Pointer, decisions: Pointer, grid: Pointer) -> None:
    local_grid = allocate_stack(grid, 6)
    for k in range(6):
        local_grid[k] = grid[k]
    for i in range(BLOCK_SYMBOLS):
        decisions[i] = complex(_quantize_axis(soft[i].real, local_grid), _quantize_axis(soft[i].imag, local_grid + 3))


@inline
def _compute_inner_product(a: Any, b: Any, zero_vector: Any) -> Any:
    return reduce_sum(fma(a, conjugate(b), zero_vector))


@inline
def _update_carrier(scalars: Array, phase_error: float, mse: float, lock_threshold: float) -> None:
    """Advance the PLL by one block, whose mean squared decision error is `mse`."""
    phase_gain, frequency_gain, sweep_gain = _PHASE_GAIN, _FREQUENCY_GAIN, 0.0
    if 0 < mse < 2 * lock_threshold:  # noise must not drive the sweep
        scalars[_MEAN_PHASE_ERROR] += (phase_error - scalars[_MEAN_PHASE_ERROR]) / _PHASE_ERROR_MEMORY_BLOCKS
        threshold = _SWEEP_DETECTION_RATIO * mse + _MIN_SWEEP_PHASE_ERROR**2
        if scalars[CARRIER_SWEEP] or scalars[_MEAN_PHASE_ERROR] ** 2 > threshold:
            phase_gain, frequency_gain, sweep_gain = _THIRD_ORDER_GAINS
    scalars[CARRIER_PHASE] += BLOCK_SYMBOLS * scalars[CARRIER_FREQUENCY] + phase_gain * phase_error
    scalars[CARRIER_FREQUENCY] += BLOCK_SYMBOLS * scalars[CARRIER_SWEEP] + frequency_gain / BLOCK_SYMBOLS * phase_error
    scalars[CARRIER_SWEEP] += sweep_gain / BLOCK_SYMBOLS**2 * phase_error


@kernel
def track_blocks(
    state: tuple[Array, ...], signals: tuple[Array, ...], constellation: tuple[Array, Array, float], options: Array
) -> float:
    """Equalise a segment, and return the sum of the squared decision errors of its valid symbols.

    The result is infinite if the forward filter's output is negligible, because the bias or the feedback alone can
    produce constellation points.

    With input x, forward weights w, decisions d, carrier phase theta and errors e = d - y, the soft output is
    y[n] = exp(-1j * theta[n]) * (w . x[n] + bias) + sum over j of feedback[j] * d[n - 1 - j].
    """
    weights, gradients, feedback, bias, scalars = state
    planes, valid_mask, training_symbols, soft, decisions, phasors = signals
    points, grid, lock_threshold = constellation
    span, adapt_weights, track_carrier, update_stop = options
    feedback_count = len(feedback)
    squared_error_sum = 0.0
    excess_forward_energy = 0.0
    weight_count = len(planes) * span + feedback_count + 1
    phasor_pointer = get_pointer(phasors)
    scratch = allocate_stack(get_pointer(soft), BLOCK_SYMBOLS)  # holds the bias, then e, then conj(e) * phasor
    zero_vector = zeros(get_pointer(soft), BLOCK_SYMBOLS)
    for start in range(0, len(soft), BLOCK_SYMBOLS):
        # Filter and derotate.
        y, d = get_pointer(soft) + start, get_pointer(decisions) + (start + feedback_count)
        phasor = np.complex64(cmath.rect(1.0, -scalars[CARRIER_PHASE]))
        phasor_step = np.complex64(cmath.rect(1.0, -scalars[CARRIER_FREQUENCY]))
        for i in range(BLOCK_SYMBOLS):
            phasor_pointer[start + i] = phasor
            scratch[i] = bias[0]
            phasor = phasor * phasor_step
        output = load(scratch, BLOCK_SYMBOLS)
        input_energy = 0.0
        block_phasors = load(phasor_pointer + start, BLOCK_SYMBOLS)
        for plane in range(len(planes)):
            x = get_pointer(planes) + (plane * planes.shape[1] + start)
            w = get_pointer(weights) + plane * weights.shape[1]
            for k in range(0, span, BLOCK_SYMBOLS):
                output = sliding_fma(w + k, BLOCK_SYMBOLS, x + k, output)
            newest_samples = load(x + (span - 1), BLOCK_SYMBOLS)
            input_energy += _compute_inner_product(newest_samples, newest_samples, zero_vector).real
        store(y, fma(block_phasors, output, zero_vector))
        forward_output = subtract(output, load(scratch, BLOCK_SYMBOLS))

        # Decide. This is vectorised unless there is feedback or training, or the points are not on a grid.
        if len(grid) and not (feedback_count or len(training_symbols)):
            _decide_on_grid(y, d, get_pointer(grid))
        else:
            for i in range(BLOCK_SYMBOLS):
                value = y[i]
                for j in range(feedback_count - 1, -1, -1):
                    value += feedback[j] * d[i - 1 - j]
                is_training = len(training_symbols) > 0 and not math.isnan(training_symbols[start + i].real)
                y[i] = value
                d[i] = training_symbols[start + i] if is_training else _find_nearest_point(value, points, grid)

        if start >= update_stop:
            break

        # Update the PLL. The mean of e * conj(d) has the gain error as its real part, and minus the phase error as
        # its imaginary part.
        forward_energy = _compute_inner_product(forward_output, forward_output, zero_vector).real
        excess_forward_energy += forward_energy - _MIN_FORWARD_POWER * BLOCK_SYMBOLS * valid_mask[start]
        for i in range(BLOCK_SYMBOLS):
            scratch[i] = multiply_by_real(d[i] - y[i], valid_mask[start + i])
        errors = load(scratch, BLOCK_SYMBOLS)
        error_energy = _compute_inner_product(errors, errors, zero_vector).real
        squared_error_sum += error_energy
        damping = 1 / max(1.0, error_energy / BLOCK_SYMBOLS)  # limits the update during impulsive noise
        error_correlation = _compute_inner_product(errors, load(d, BLOCK_SYMBOLS), zero_vector) * (
            damping / BLOCK_SYMBOLS
        )
        if track_carrier:
            _update_carrier(scalars, -error_correlation.imag, error_energy / BLOCK_SYMBOLS, lock_threshold)
        if not adapt_weights or not error_energy:
            continue

        # Block NLMS update of the feedback weights, the bias and the forward weights.
        block_power = input_energy / (BLOCK_SYMBOLS * len(planes))
        limited_power = min(block_power, _MAX_POWER_RATIO * scalars[_INPUT_POWER])
        scalars[_INPUT_POWER] += (limited_power - scalars[_INPUT_POWER]) / _POWER_MEMORY_BLOCKS + 1e-12
        mu = damping * scalars[_STEP_SIZE] / weight_count
        for j in range(feedback_count):
            feedback[j] += mu * _compute_inner_product(errors, load(d + (-1 - j), BLOCK_SYMBOLS), zero_vector)
        store(scratch, fma(block_phasors, conjugate(errors), zero_vector))
        bias[0] += mu * reduce_sum(load(scratch, BLOCK_SYMBOLS)).conjugate()
        normalized_mu = np.complex64(mu / max(scalars[_INPUT_POWER], block_power / 2))
        gain_correction = np.complex64(_AGC_GAIN * error_correlation.real)
        gradient_product = gradient_energy = zero_vector
        for plane in range(len(planes)):
            x = get_pointer(planes) + (plane * planes.shape[1] + start)
            for k in range(0, span, BLOCK_SYMBOLS):
                offset = plane * weights.shape[1] + k
                w, previous_gradient = get_pointer(weights) + offset, get_pointer(gradients) + offset
                gradient = mask_tail(sliding_fma(scratch, BLOCK_SYMBOLS, x + k, zero_vector), span - k)
                descent_direction = conjugate(gradient)
                previous_weights = load(w, BLOCK_SYMBOLS)
                store(
                    w, fma(normalized_mu, descent_direction, fma(gain_correction, previous_weights, previous_weights))
                )
                gradient_product = fma(load(previous_gradient, BLOCK_SYMBOLS), descent_direction, gradient_product)
                gradient_energy = fma(gradient, descent_direction, gradient_energy)
                store(previous_gradient, gradient)
        # Correlation between successive gradients indicates a time-varying channel, and increases the step size.
        correlation = min(
            max(reduce_sum(gradient_product).real / (reduce_sum(gradient_energy).real + 1e-30), -1.0), 1.0
        )
        step_size = max(scalars[_STEP_SIZE] * (1 + _STEP_ADAPTATION_RATE * correlation), _MIN_STEP_SIZE)
        scalars[_STEP_SIZE] = min(step_size, min(_MAX_STEP_SIZE, weight_count / _STEP_LIMIT_DIVISOR))
    return squared_error_sum if excess_forward_energy >= 0 else math.inf


@kernel
def deinterleave_samples(rows: Array, center: complex, gain: float, planes: Array) -> float:
    """Write `(rows.T - center) * gain` to `planes`, and return its energy."""
    symbol_count, samples_per_symbol = rows.shape
    energy = 0.0
    for plane in range(samples_per_symbol):
        source, target = get_pointer(rows) + plane, get_pointer(planes) + plane * planes.shape[1]
        for k in range(symbol_count):
            target[k] = value = multiply_by_real(source[k * samples_per_symbol] - center, gain)
            energy += value.real * value.real + value.imag * value.imag
    return energy

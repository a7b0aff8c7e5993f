"""The live echo canceller's preprocessing of each block, and its combination of the two filters' estimates.

The combination is a per-bin variant of the affine combination of adaptive filters (Bershad, Bermudez and Tourneret,
2008), with the mixing weight fitted by recursive least squares.
"""

import math

import numpy as np

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import subroutine
from widrow.kernels.simd.array_ops import copy_reals, dot, fill_zeros
from widrow.kernels.simd.pointers import Pointer, get_region_pointer
from widrow.kernels.simd.split_complex import (
    LANES,
    abs_squared_lanes,
    conj,
    get_real_part,
    load_complex,
    load_real,
    make_complex,
    store_lanes,
    sum_lanes,
)
from widrow.kernels.stream import StateRecord
from widrow.tasks.cancellation.echo.state import (
    MAIN,
    POWER_FLOOR,
    SEARCH_BIN_COUNT,
    SHADOW,
    TREND_COUNT,
    get_filter,
    get_floats,
    get_signal,
)

# RMS values after scaling, whose squares and products are within the range of float32.
_MIN_SCALED_RMS = 1e-7
_TARGET_SCALED_RMS = 1e-2
_MAX_SCALED_RMS = 1e5

_MEAN_MEMORY_BLOCKS = 256  # of 16 ms; long enough that low frequencies are not removed with the mean
_PEAK_MEMORY_BLOCKS = 64  # of 16 ms
_ENERGY_SMOOTHING_RATE = 0.02  # per 16 ms

_MIX_FORGETTING_RATE = 0.1  # per 16 ms
_MIX_NOISE_FLOOR_FRACTION = 0.1  # of the residual energy
_MIX_REGULARIZATION = 0.25  # in units of the measurement noise
# The weight of the average over bins in each bin's statistics, and the minimum mixing weight (both dimensionless).
_SHADOW_MIX_BROADBAND_WEIGHT = 0.5
_SHADOW_MIX_MIN_WEIGHT = -0.3
_BYPASS_MIX_BROADBAND_WEIGHT = 1.0
_BYPASS_MIX_MIN_WEIGHT = -0.5


@subroutine
def _reset_adaptation(state: StateRecord) -> None:
    for index in range(state.reference_count):
        reference = get_signal(state, 1 + index)
        reference.path_gain = reference.input_power_norm = reference.prior_path_gain = 0
        fill_zeros(get_floats(state, reference.cross_spectrum_offset), 2 * SEARCH_BIN_COUNT)
        fill_zeros(get_floats(state, reference.power_spectrum_offset), state.block_length)
    weight_count = state.reference_count * state.partition_count * state.block_length
    for filter_index in range(2):
        kalman = get_filter(state, filter_index)
        fill_zeros(get_floats(state, kalman.weights_offset), 2 * weight_count)
        fill_zeros(get_floats(state, kalman.variances_offset), weight_count)
        fill_zeros(get_floats(state, kalman.measurement_noise_offset), state.block_length)
        kalman.update_count = 0
    fill_zeros(get_floats(state, state.trend_powers_offset), 2 * TREND_COUNT + 1)
    fill_zeros(get_floats(state, state.mixing_sums_offset), 4 * state.block_length)
    state.deemphasis_state = state.microphone_power = state.microphone_energy = state.residual_energy = 0
    state.adapted_block_count = 0


@subroutine
def _preprocess_signal(state: StateRecord, signal_index: int, block_index: int) -> bool:
    """Centre, scale, pre-emphasise and decimate one signal's block. Return whether its scale changed.

    A gap becomes NaN in the microphone's delay line, and zero in a reference's.
    """
    signal = get_signal(state, signal_index)
    length, duration = state.block_length, state.relative_block_duration
    gap_value = 0.0 if signal_index else math.nan
    raw = get_region_pointer(state, signal.raw_block_offset, 0.0)
    total, finite_count = 0.0, 0
    for k in range(length):
        total += raw[k] if abs(raw[k]) < math.inf else 0.0
        finite_count += abs(raw[k]) < math.inf  # branch-free, so that the loop is vectorised
    is_active = False
    for k in range(1, length):
        is_active |= 0 < abs(raw[k] - raw[k - 1]) < math.inf
    if is_active:
        signal.active_block_count += 1
        rate = max(1 / signal.active_block_count, duration / _MEAN_MEMORY_BLOCKS)
        signal.mean += (total / finite_count - signal.mean) * rate
    mean = signal.mean
    energy = 0.0
    for k in range(length):
        raw[k] = raw[k] - mean if abs(raw[k]) < math.inf else gap_value
        energy += raw[k] * raw[k] if raw[k] == raw[k] else 0.0
    rms = math.sqrt(energy / length) if is_active else 0.0
    if is_active and not state.frozen:
        signal.peak_rms = max(rms, signal.peak_rms * (1 - duration / _PEAK_MEMORY_BLOCKS))
    rescaled = 0 < signal.peak_rms < math.inf and not _MIN_SCALED_RMS < signal.peak_rms * signal.scale < _MAX_SCALED_RMS
    if rescaled:
        if signal.scale:  # estimates made at such a different level are invalid
            fill_zeros(get_floats(state, signal.delay_line_offset), state.capacity)
            fill_zeros(get_floats(state, signal.decimated_offset), 2 * SEARCH_BIN_COUNT)
            _reset_adaptation(state)
        signal.scale = _TARGET_SCALED_RMS / signal.peak_rms
        signal.previous_sample = 0
    scale = signal.scale if 0 < rms * signal.scale < _MAX_SCALED_RMS else 0.0
    preemphasis = state.preemphasis
    delay_line = get_floats(state, signal.delay_line_offset) + (block_index * length & state.capacity - 1)
    delay_line[0] = (raw[0] - preemphasis * signal.previous_sample) * scale
    for k in range(1, length):
        delay_line[k] = (raw[k] - preemphasis * raw[k - 1]) * scale
    signal.previous_sample = raw[length - 1] if scale else 0.0
    count = length
    while count > length // state.decimation_factor:
        count //= 2
        for k in range(count):
            raw[k] = raw[2 * k] + raw[2 * k + 1]
    decimated = get_floats(state, signal.decimated_offset) + (block_index * count & 2 * SEARCH_BIN_COUNT - 1)
    for k in range(count):
        decimated[k] = raw[k] * scale if raw[k] == raw[k] else 0.0
    return bool(rescaled)


@subroutine
def preprocess_block(state: StateRecord, block_index: int) -> bool:
    """Store the buffered samples as block `block_index`. Return whether the input spectra became invalid."""
    rescaled = False
    for signal_index in range(1 + state.reference_count):
        rescaled |= _preprocess_signal(state, signal_index, block_index)
    return rescaled


@subroutine
def _mix_errors(
    state: StateRecord, error: Pointer, other_error: Pointer, sums: Pointer, broadband_weight: float, min_weight: float
) -> None:
    """Add w * (`other_error` - `error`) to the spectrum `error`, where w minimises each bin's recent power.

    `sums` holds the numerators and then the denominators of w. `broadband_weight` times their averages over all bins
    is added to each. w is limited to the range from `min_weight` to 1.
    """
    bin_count = state.block_length
    noise = get_floats(state, get_filter(state, MAIN).measurement_noise_offset)
    forgetting = 1 - _MIX_FORGETTING_RATE * state.relative_block_duration
    noise_floor = POWER_FLOOR + _MIX_NOISE_FLOOR_FRACTION * state.residual_energy
    correlation_sum = power_sum = load_real(noise) * 0
    for k in range(0, bin_count, LANES):
        if not state.frozen:
            value = load_complex(error + k, bin_count)
            difference = value - load_complex(other_error + k, bin_count)
            precision = 1 / (load_real(noise + k) + noise_floor)
            increment = make_complex(  # the floor prevents denormals
                get_real_part(value * conj(difference)) * precision + POWER_FLOOR,
                abs_squared_lanes(difference) * precision + POWER_FLOOR,
            )
            store_lanes(sums + k, bin_count, load_complex(sums + k, bin_count) * forgetting + increment)
        correlation_sum += load_real(sums + k)
        power_sum += load_real(sums + bin_count + k)
    broadband_correlation = np.float32(broadband_weight / bin_count * sum_lanes(correlation_sum))
    broadband_power = np.float32(broadband_weight / bin_count * sum_lanes(power_sum) + _MIX_REGULARIZATION)
    for k in range(bin_count):
        optimal_weight = (sums[k] + broadband_correlation) / (sums[bin_count + k] + broadband_power)
        weight = min(max(optimal_weight, np.float32(min_weight)), np.float32(1))
        error[k] += weight * (other_error[k] - error[k])
        error[bin_count + k] += weight * (other_error[bin_count + k] - error[bin_count + k])


@subroutine
def subtract_echo(state: StateRecord, samples: Pointer) -> None:
    """Subtract the combined echo estimate from the unscaled microphone `samples`, attenuated where it adds power."""
    length = state.block_length
    main, shadow = get_filter(state, MAIN), get_filter(state, SHADOW)
    microphone = get_floats(state, state.microphone_block_offset)
    bypass_error = get_floats(state, state.scratch_offset)  # the error with no cancellation
    twiddles = get_floats(state, state.twiddles_offset)
    fill_zeros(bypass_error, length)
    for k in range(length):
        bypass_error[length + k] = microphone[k] if microphone[k] == microphone[k] else bypass_error[k]
    energy = dot(bypass_error + length, bypass_error + length, length)
    if not energy > POWER_FLOOR:  # a muted microphone contains no echo
        state.deemphasis_state = 0
        return
    if not state.frozen:
        rate = _ENERGY_SMOOTHING_RATE * state.relative_block_duration
        state.microphone_energy += rate * (energy - state.microphone_energy)
        state.residual_energy += rate * (min(main.error_energy, shadow.error_energy) - state.residual_energy)
    forward_fft(bypass_error, length, twiddles)
    error = bypass_error + 2 * length
    shadow_error = get_floats(state, shadow.error_offset)
    sums = get_floats(state, state.mixing_sums_offset)
    copy_reals(error, get_floats(state, main.error_offset), 2 * length)
    _mix_errors(state, error, shadow_error, sums, _SHADOW_MIX_BROADBAND_WEIGHT, _SHADOW_MIX_MIN_WEIGHT)
    _mix_errors(state, error, bypass_error, sums + 2 * length, _BYPASS_MIX_BROADBAND_WEIGHT, _BYPASS_MIX_MIN_WEIGHT)
    for k in range(0, 2 * length, LANES):
        store_lanes(error + k, 0, load_real(bypass_error + k) - load_real(error + k))
    inverse_fft(error, length, twiddles)
    echo = error + length
    main_echo = get_floats(state, main.echo_offset) + length  # used at gaps
    deemphasized = state.deemphasis_state
    preemphasis = state.preemphasis
    inverse_scale = 1 / get_signal(state, 0).scale
    for k in range(length):
        deemphasized = preemphasis * deemphasized + (echo[k] if microphone[k] == microphone[k] else main_echo[k])
        samples[k] -= deemphasized * inverse_scale
    state.deemphasis_state = deemphasized if abs(deemphasized) > POWER_FLOOR else 0

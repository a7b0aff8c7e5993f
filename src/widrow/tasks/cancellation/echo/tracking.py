"""One block of echo cancellation: a main and a shadow Kalman filter, with clock drift compensation.

Each is a partitioned-block frequency-domain Kalman filter with a diagonal covariance (Enzner and Vary, 2006; Kuech,
Mabande and Enzner, 2014). In their notation `inputs` is X, `weights` is W, `variances` is P, `error` is the innovation
E, `measurement_noise` is the near end's spectrum Psi_s, and `precision` is 1 / (sum of P |X|^2 + Psi_s).

The main filter has low process noise, so it is accurate and robust to double talk. The shadow filter tracks path
changes, and its weights replace the main filter's when its error is clearly lower: a variant of the two-path method of
Ochiai, Araseki and Ogihara (1977). Each filter's output is delayed by its `fractional_delay`; whole samples of clock
drift are moved into the references' delays.
"""

import math

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import inline, subroutine
from widrow.kernels.partitions import (
    add_innovation_variance,
    add_output,
    add_power,
    apply_gain_hysteresis,
    apply_kalman_update,
    estimate_path_gain,
    normalize_innovation,
    update_prior_variance,
)
from widrow.kernels.simd.array_ops import copy_reals, dot, fill_zeros
from widrow.kernels.simd.pointers import Pointer, allocate_stack
from widrow.kernels.simd.split_complex import (
    LANES,
    abs_squared_lanes,
    conj,
    get_imaginary_part,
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
    SHADOW,
    TREND_COUNT,
    get_filter,
    get_floats,
    get_input_spectrum,
    get_partition,
    get_signal,
    read_circular,
)

# The Kalman update. Intervals must be powers of two.
_STEP_COMPENSATION = 1.35  # factor; partly restores what the window and the gradient constraint remove from an update
_SPECTRAL_LEAKAGE = 1e-4  # fraction of the error energy that is added to each bin's measurement noise
_SHARED_POWER_INTERVAL_BLOCKS = 4
_EARLY_PARTITION_COUNT = 2  # early, middle and late partitions are constrained at these intervals
_EARLY_AND_MIDDLE_PARTITION_COUNT = 6
_EARLY_CONSTRAINT_INTERVAL_BLOCKS = 2
_MIDDLE_CONSTRAINT_INTERVAL_BLOCKS = 4
_LATE_CONSTRAINT_INTERVAL_BLOCKS = 8

# The path gain, which scales the prior.
_PATH_GAIN_WINDOW_BLOCKS = 6  # of 16 ms
_PATH_GAIN_FORGETTING_RATE = 3e-4  # per 16 ms
_PATH_GAIN_ACTIVE_POWER_RATIO = 30  # forgetting slows when the reference power is this far below its norm
_MAX_MICROPHONE_POWER_RISE = 100  # power ratio per block; limits clicks
_MICROPHONE_POWER_DECAY = 0.9  # power ratio per block

# Low-frequency near-end sound.
_MAX_TREND_POWER_FRACTION = 0.02  # of the error's remaining power, for each trend
_TREND_SMOOTHING_RATE = 0.1  # per block

# Broadband gain, fractional delay and clock drift.
_GAIN_ERROR_REGULARIZATION = 30  # added to the Fisher information (dimensionless)
_DELAY_ERROR_REGULARIZATION = 50  # the same, in 1 / samples^2 at 16 kHz
_MAX_GAIN_ERROR = 0.5  # relative amplitude
_MAX_DELAY_ERROR_SAMPLES = 0.3
_MAX_FRACTIONAL_DELAY_SAMPLES = 0.6  # above 0.5, for hysteresis
_DRIFT_STEP = 0.033  # fraction of a delay correction that is attributed to clock drift, per 16 ms
_DRIFT_LEAK = 1e-4  # per block
_MAX_CLOCK_DRIFT = 2e-3  # samples per sample
_SHADOW_DELAY_DECAY = 0.98  # per block, of the shadow filter's fractional delay relative to the main filter's
_MAX_SHADOW_DELAY_SAMPLES = 1.0  # limit on that difference

# Weight transfer. Margins are natural logarithms of a ratio of error energies.
_LOG_ERROR_SMOOTHING_RATE = 0.07  # per 16 ms
_SHADOW_TO_MAIN_MARGIN = 0.5
_MAIN_TO_SHADOW_MARGIN = 3.0
_TAIL_SHRINKAGE = 0.9  # amplitude factor for the main filter's weights beyond the shadow filter's length


@subroutine
def set_reference_delay(state: StateRecord, reference_index: int, delay: int, path_shift: int) -> None:
    """Set a reference's `delay`, and shift the weights so that the modelled path moves by only `path_shift` samples.

    This invalidates the input spectra.
    """
    reference = get_signal(state, 1 + reference_index)
    response = get_floats(state, state.scratch_offset)
    twiddles = get_floats(state, state.twiddles_offset)
    block_length = state.block_length
    shift = delay - reference.delay - path_shift
    reference.delay = delay
    if not shift:
        return
    for filter_index in range(2):
        kalman = get_filter(state, filter_index)
        for partition in range(kalman.partition_count):
            weights = get_partition(state, kalman, reference_index, partition)[0]
            copy_reals(response + partition * block_length, weights, 2 * block_length)
            inverse_fft(response + partition * block_length, block_length, twiddles)
        for partition in range(kalman.partition_count):
            weights = get_partition(state, kalman, reference_index, partition)[0]
            source_start = partition * block_length + shift
            first_tap = max(0, -source_start)
            stop_tap = min(block_length, kalman.partition_count * block_length - source_start)
            fill_zeros(weights, 2 * block_length)
            copy_reals(weights + first_tap, response + (source_start + first_tap), max(stop_tap - first_tap, 0))
            forward_fft(weights, block_length, twiddles)


@subroutine
def _apply_clock_drift(state: StateRecord, shift: float) -> bool:
    """Delay both filters' output by `shift` samples. Return whether the input spectra became invalid."""
    main, shadow = get_filter(state, MAIN), get_filter(state, SHADOW)
    exceeds_limit = abs(main.fractional_delay + shift) > _MAX_FRACTIONAL_DELAY_SAMPLES
    integer_shift = round(main.fractional_delay + shift) if exceeds_limit else 0
    main.fractional_delay += shift - integer_shift
    shadow.fractional_delay += shift - integer_shift
    if integer_shift:
        for index in range(state.reference_count):
            delay = get_signal(state, 1 + index).delay + integer_shift
            set_reference_delay(state, index, min(max(delay, state.min_delay), state.max_delay), integer_shift)
    return integer_shift != 0


@subroutine
def _compute_input_spectra(state: StateRecord, start_partition: int, stop_partition: int) -> None:
    """Compute each reference's spectra for the partitions in `range(start_partition, stop_partition)`."""
    for index in range(state.reference_count):
        reference = get_signal(state, 1 + index)
        delay_line = get_floats(state, reference.delay_line_offset)
        for partition in range(start_partition, stop_partition):
            spectrum = get_input_spectrum(state, reference, partition)
            start = (state.block_index - partition - 1) * state.block_length - reference.delay
            read_circular(spectrum, delay_line, state.capacity, start, 2 * state.block_length)
            forward_fft(spectrum, state.block_length, get_floats(state, state.twiddles_offset))


@subroutine
def _update_path_gain(state: StateRecord, reference_index: int, microphone_power: float) -> None:
    """Update the estimated power gain of the path, and keep the prior variances proportional to it."""
    reference = get_signal(state, 1 + reference_index)
    bin_count, duration = state.block_length, state.relative_block_duration
    input_power = 0.0
    for partition in range(min(state.partition_count, int(_PATH_GAIN_WINDOW_BLOCKS / duration))):
        spectrum = get_input_spectrum(state, reference, partition)
        envelope = get_floats(state, get_filter(state, MAIN).prior_envelope_offset)[partition]
        input_power += envelope * dot(spectrum, spectrum, 2 * bin_count) / (2 * bin_count * bin_count)
    if input_power < POWER_FLOOR:
        return
    # Old data is forgotten only while the reference is near its typical power.
    active_norm = min(reference.input_power_norm, _PATH_GAIN_ACTIVE_POWER_RATIO * input_power)
    decayed_norm = reference.input_power_norm - _PATH_GAIN_FORGETTING_RATE * duration * active_norm
    reference.path_gain, reference.input_power_norm = estimate_path_gain(
        reference.path_gain, decayed_norm, input_power, microphone_power
    )
    old_gain = reference.prior_path_gain
    new_gain = apply_gain_hysteresis(reference.prior_path_gain, reference.path_gain + POWER_FLOOR)
    if new_gain != old_gain:
        reference.prior_path_gain = new_gain
        for filter_index in range(2):
            kalman = get_filter(state, filter_index)
            for partition in range(kalman.partition_count):
                weights, variances = get_partition(state, kalman, reference_index, partition)
                scale = kalman.prior_variance_scale * get_floats(state, kalman.prior_envelope_offset)[partition]
                update_prior_variance(weights, variances, bin_count, old_gain * scale, new_gain * scale)


@subroutine
def _predict_echo(state: StateRecord, kalman: StateRecord) -> None:
    """Compute the echo estimate's spectrum and variance, and its samples in the second half of the `echo` region."""
    bin_count = state.block_length
    spectrum = get_floats(state, kalman.echo_spectrum_offset)
    innovation_variance = get_floats(state, kalman.precision_offset)  # `normalize_innovation` inverts it in place
    fill_zeros(spectrum, 2 * bin_count)
    fill_zeros(innovation_variance, bin_count)
    for index in range(state.reference_count):
        for partition in range(kalman.partition_count):
            inputs = get_input_spectrum(state, get_signal(state, 1 + index), partition)
            weights, variances = get_partition(state, kalman, index, partition)
            add_output(spectrum, weights, inputs, bin_count)
            add_innovation_variance(innovation_variance, variances, inputs, bin_count)
    echo = get_floats(state, kalman.echo_offset)
    phasors = get_floats(state, kalman.delay_phasor_offset)
    frequencies = get_floats(state, state.frequencies_offset)
    # An eighth of the angle is small enough for a short Taylor series. Squaring three times restores it.
    eighth_delay = kalman.fractional_delay / 8
    for k in range(0, bin_count, LANES):
        angle = load_real(frequencies + k) * eighth_delay
        square = angle * angle
        phasor = make_complex(
            1 - square * (1 / 2 - square * (1 / 24)), angle * (1 - square * (1 / 6 - square * (1 / 120)))
        )
        for _ in range(3):
            phasor *= phasor
        store_lanes(phasors + k, bin_count, phasor)
        store_lanes(echo + k, bin_count, load_complex(spectrum + k, bin_count) * phasor)
    inverse_fft(echo, bin_count, get_floats(state, state.twiddles_offset))


@subroutine
def _compute_error(state: StateRecord, kalman: StateRecord) -> Pointer:
    """Return the microphone block minus the echo estimate, with zeros at gaps. A block of zeros precedes it."""
    length = state.block_length
    microphone = get_floats(state, state.microphone_block_offset)
    error = get_floats(state, kalman.error_offset)
    echo = get_floats(state, kalman.echo_offset)
    fill_zeros(error, length)
    for k in range(length):
        error[length + k] = microphone[k] - echo[length + k] if microphone[k] == microphone[k] else error[k]
    kalman.error_energy = dot(error + length, error + length, length)
    return error + length


@subroutine
def _remove_near_end_trends(state: StateRecord, main: StateRecord) -> None:
    """Detrend the microphone block: strong low-frequency near-end sound would leak into every bin."""
    error = _compute_error(state, main)
    length = state.block_length
    microphone = get_floats(state, state.microphone_block_offset)
    echo = get_floats(state, main.echo_offset) + length
    # The error's power in each trend and outside them all, then the echo's power in each trend.
    error_powers = get_floats(state, state.trend_powers_offset)
    echo_powers = error_powers + TREND_COUNT + 1
    detrended_energy = main.error_energy
    coefficients = allocate_stack(microphone, TREND_COUNT)
    rate = _TREND_SMOOTHING_RATE
    for order in range(TREND_COUNT):
        trend = get_floats(state, state.trend_basis_offset) + order * length
        coefficients[order] = dot(error, trend, length)
        error_powers[order] += rate * (coefficients[order] ** 2 + POWER_FLOOR - error_powers[order])
        echo_powers[order] += rate * (dot(echo, trend, length) ** 2 + POWER_FLOOR - echo_powers[order])
        detrended_energy -= coefficients[order] ** 2
    error_powers[TREND_COUNT] += rate * (max(detrended_energy, POWER_FLOOR) - error_powers[TREND_COUNT])
    for order in range(TREND_COUNT):
        # A trend that is no stronger than the echo estimate's may be echo, and is kept.
        allowed_power = _MAX_TREND_POWER_FRACTION * error_powers[TREND_COUNT] + echo_powers[order]
        excess = coefficients[order] * max(1 - allowed_power / error_powers[order], 0)
        trend = get_floats(state, state.trend_basis_offset) + order * length
        if excess:
            for k in range(0, length, LANES):
                store_lanes(microphone + k, 0, load_real(microphone + k) - load_real(trend + k) * excess)


@subroutine
def _estimate_gain_and_delay_errors(state: StateRecord, kalman: StateRecord) -> tuple[float, float]:
    """Return the echo's relative gain and its delay in samples, compared with the estimate, by weighted regression.

    Also remove the fractional delay from the normalised innovation, and apply `_STEP_COMPENSATION` to it.
    """
    bin_count = state.block_length
    innovation = get_floats(state, state.scratch_offset)
    precision = get_floats(state, kalman.precision_offset)
    phasors = get_floats(state, kalman.delay_phasor_offset)
    spectrum = get_floats(state, kalman.echo_spectrum_offset)
    frequencies = get_floats(state, state.frequencies_offset)
    gain_gradient = delay_gradient = gain_information = delay_information = load_real(frequencies) * 0
    for k in range(0, bin_count, LANES):
        derotated = load_complex(innovation + k, bin_count) * conj(load_complex(phasors + k, bin_count))
        store_lanes(innovation + k, bin_count, derotated * _STEP_COMPENSATION)
        echo = load_complex(spectrum + k, bin_count)
        frequency = load_real(frequencies + k)
        correlation = derotated * conj(echo)
        weighted_power = abs_squared_lanes(echo) * load_real(precision + k)
        gain_gradient += get_real_part(correlation)
        gain_information += weighted_power
        delay_gradient += get_imaginary_part(correlation) * frequency
        delay_information += weighted_power * frequency * frequency
    rate_ratio = bin_count / (256 * state.relative_block_duration)  # fs / 16 kHz
    gain_error = sum_lanes(gain_gradient) / (sum_lanes(gain_information) / 2 + _GAIN_ERROR_REGULARIZATION)
    delay_error = sum_lanes(delay_gradient) / (
        sum_lanes(delay_information) / 2 + _DELAY_ERROR_REGULARIZATION / rate_ratio**2
    )
    return (
        min(max(gain_error, -_MAX_GAIN_ERROR), _MAX_GAIN_ERROR),
        min(max(delay_error, -_MAX_DELAY_ERROR_SAMPLES), _MAX_DELAY_ERROR_SAMPLES),
    )


@subroutine
def _update_filter(state: StateRecord, kalman: StateRecord) -> float:
    """Update one filter from its error spectrum. Return the correction to its fractional delay, in samples."""
    bin_count = state.block_length
    twiddles = get_floats(state, state.twiddles_offset)
    envelope = get_floats(state, kalman.prior_envelope_offset)
    innovation = get_floats(state, state.scratch_offset)
    precision = get_floats(state, kalman.precision_offset)
    rate = _LOG_ERROR_SMOOTHING_RATE * state.relative_block_duration
    kalman.log_error_energy += rate * (math.log(kalman.error_energy + POWER_FLOOR) - kalman.log_error_energy)
    copy_reals(innovation, get_floats(state, kalman.error_offset), 2 * bin_count)
    noise_floor = POWER_FLOOR + _SPECTRAL_LEAKAGE * kalman.error_energy
    noise = get_floats(state, kalman.measurement_noise_offset)
    normalize_innovation(
        innovation, precision, noise, bin_count, kalman.noise_smoothing, kalman.noise_overestimate, noise_floor
    )
    gain_error, delay_error = _estimate_gain_and_delay_errors(state, kalman)
    gain = 1 + kalman.gain_step * gain_error
    fraction = kalman.process_noise_fraction
    for index in range(state.reference_count):
        reference = get_signal(state, 1 + index)
        shared_power = get_floats(state, kalman.shared_power_offset) + index * bin_count
        if kalman.update_count & (_SHARED_POWER_INTERVAL_BLOCKS - 1) == 0:
            min_power = 2 * kalman.process_noise_floor * reference.prior_path_gain
            for k in range(bin_count):
                shared_power[k] = min_power
            for partition in range(kalman.partition_count):
                add_power(shared_power, get_partition(state, kalman, index, partition)[0], bin_count)
        for partition in range(kalman.partition_count):
            weights, variances = get_partition(state, kalman, index, partition)
            inputs = get_input_spectrum(state, reference, partition)
            process_noise = (
                fraction,
                fraction * kalman.weight_power_fraction,
                shared_power,
                fraction * envelope[partition] / 2,
            )
            measurement = innovation, precision
            apply_kalman_update(
                weights, variances, inputs, measurement, process_noise, bin_count, gain, kalman.information_weight
            )
            # The gradient constraint costs two FFTs, so the later, weaker partitions are constrained in rotation.
            tap_count = min(bin_count, state.tap_count - partition * bin_count)
            if partition == 0 or tap_count < bin_count:
                interval = 1
            elif partition < _EARLY_PARTITION_COUNT:
                interval = _EARLY_CONSTRAINT_INTERVAL_BLOCKS
            elif partition < _EARLY_AND_MIDDLE_PARTITION_COUNT:
                interval = _MIDDLE_CONSTRAINT_INTERVAL_BLOCKS
            else:
                interval = _LATE_CONSTRAINT_INTERVAL_BLOCKS
            if (kalman.update_count + partition) & (interval - 1) == 0:
                inverse_fft(weights, bin_count, twiddles)
                fill_zeros(weights + tap_count, 2 * bin_count - tap_count)
                forward_fft(weights, bin_count, twiddles)
    kalman.update_count += 1
    return float(kalman.delay_step * delay_error)


@subroutine
def _transfer_weights(state: StateRecord, main: StateRecord, shadow: StateRecord) -> None:
    """Copy one filter's weights to the other if its error is lower by the margin."""
    shadow_is_better = shadow.log_error_energy < main.log_error_energy - _SHADOW_TO_MAIN_MARGIN
    common_weight_count = shadow.partition_count * state.block_length
    if not (shadow_is_better or shadow.log_error_energy > main.log_error_energy + _MAIN_TO_SHADOW_MARGIN):
        return
    source, target = (shadow, main) if shadow_is_better else (main, shadow)
    target.log_error_energy = source.log_error_energy
    target.fractional_delay = source.fractional_delay
    for index in range(state.reference_count):
        weights, variances = get_partition(state, target, index, 0)
        source_weights, source_variances = get_partition(state, source, index, 0)
        copy_reals(weights, source_weights, 2 * common_weight_count)
        if shadow_is_better:
            copy_reals(variances, source_variances, common_weight_count)
            # The path has changed, so the tail is uncertain too.
            for partition in range(shadow.partition_count, main.partition_count):
                weights, variances = get_partition(state, main, index, partition)
                add_power(variances, weights, state.block_length)
                for k in range(0, 2 * state.block_length, LANES):
                    store_lanes(weights + k, 0, load_real(weights + k) * _TAIL_SHRINKAGE)


@subroutine
def adapt_block(state: StateRecord, block_index: int, spectra_invalid: bool) -> None:
    """Predict the echo in block `block_index`, and update both filters. Blocks may be processed in any order.

    `spectra_invalid` means that the input spectra of the previous call cannot be reused.
    """
    main, shadow = get_filter(state, MAIN), get_filter(state, SHADOW)
    microphone = get_floats(state, state.microphone_block_offset)
    length = state.block_length
    block_step = block_index - state.block_index
    state.block_index = block_index
    state.newest_partition = block_index % state.partition_count
    delays_changed = _apply_clock_drift(state, block_step * state.clock_drift)
    spectra_invalid = delays_changed or spectra_invalid or abs(block_step) != 1
    first_stale = 0 if spectra_invalid or block_step > 0 else state.partition_count - 1
    _compute_input_spectra(state, first_stale, state.partition_count if spectra_invalid else first_stale + 1)
    delay_line = get_floats(state, get_signal(state, 0).delay_line_offset)
    read_circular(microphone, delay_line, state.capacity, block_index * length, length)
    valid_count, energy = 0, 0.0
    for k in range(length):
        valid_count += microphone[k] == microphone[k]  # false for NaN; branch-free, so that the loop is vectorised
        energy += microphone[k] * microphone[k] if microphone[k] == microphone[k] else 0.0
    is_adapting = not state.frozen and energy > POWER_FLOOR and 2 * valid_count > length
    if is_adapting:
        power = energy / valid_count
        if state.microphone_power:
            power = min(power, _MAX_MICROPHONE_POWER_RISE * state.microphone_power)
        state.microphone_power = max(power, _MICROPHONE_POWER_DECAY * state.microphone_power)
        for index in range(state.reference_count):
            _update_path_gain(state, index, power)
    _predict_echo(state, main)
    _predict_echo(state, shadow)
    _remove_near_end_trends(state, main)
    for filter_index in range(2):
        padded_error = _compute_error(state, get_filter(state, filter_index)) + -length
        forward_fft(padded_error, length, get_floats(state, state.twiddles_offset))
    if is_adapting:
        correction = 0.0 if state.held_block_count else _update_filter(state, main)
        drift = (1 - _DRIFT_LEAK) * state.clock_drift
        direction = -1 if block_step == -1 else 1
        drift += direction * _DRIFT_STEP * state.relative_block_duration * correction
        state.clock_drift = min(max(drift, -_MAX_CLOCK_DRIFT * length), _MAX_CLOCK_DRIFT * length)
        main.fractional_delay += correction
        difference = shadow.fractional_delay + _update_filter(state, shadow) - main.fractional_delay
        limit = _MAX_SHADOW_DELAY_SAMPLES
        shadow.fractional_delay = main.fractional_delay + min(max(_SHADOW_DELAY_DECAY * difference, -limit), limit)
        if not state.held_block_count:
            _transfer_weights(state, main, shadow)


@inline
def accumulate_reference_power(state: StateRecord) -> None:
    """Add the current block to each reference's long-term power spectrum."""
    for index in range(state.reference_count):
        reference = get_signal(state, 1 + index)
        power_spectrum = get_floats(state, reference.power_spectrum_offset)
        add_power(power_spectrum, get_input_spectrum(state, reference, 0), state.block_length)

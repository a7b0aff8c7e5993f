"""Live recovery from a jump in the delay or the gain of an otherwise unchanged path.

A dropped chunk shifts the echo, and a change of volume scales it; adapting to either would take seconds. So when the
echo estimate suddenly stops fitting, the main filter is held, and its output is correlated with the microphone. If a
shifted and scaled copy fits, the path is shifted and scaled. The shadow filter adapts meanwhile, in case none does.
"""

import numpy as np

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import subroutine
from widrow.kernels.simd.array_ops import copy_reals, dot, fill_zeros
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.stream import StateRecord
from widrow.tasks.cancellation.echo.search import postpone_search, whiten_cross_spectrum
from widrow.tasks.cancellation.echo.state import (
    HOLD_BLOCKS,
    MAIN,
    POWER_FLOOR,
    SHADOW,
    get_filter,
    get_floats,
    get_partition,
    get_signal,
)
from widrow.tasks.cancellation.echo.tracking import set_reference_delay

# The gain error is the regression coefficient of the main filter's error on its output.
_FIT_SMOOTHING_RATE = 0.5  # per block
_MAX_FITTING_GAIN_ERROR = 0.2
_MIN_FITTING_BLOCKS = 40  # since the last hold, before another can start
_MIN_JUMP_GAIN_ERROR = 0.35
_MIN_JUMP_COHERENCE = 0.25  # squared correlation of that error and output; near-end speech lowers it

_TEST_INTERVAL_BLOCKS = 2
_MIN_OVERLAP_BLOCKS = 4  # of the microphone and the shifted estimate
_MIN_MATCH_COHERENCE = 0.4  # their squared correlation
_MAX_ERROR_RATIO = 0.5  # of the energies after and before the correction
_MIN_GAIN = 0.05  # a loudspeaker that is muted may be switched on again


@subroutine
def _detect_jump(state: StateRecord, microphone: Pointer, echo: Pointer) -> bool:
    """Return whether an `echo` estimate that has been fitting has just stopped doing so."""
    length, rate = state.block_length, _FIT_SMOOTHING_RATE
    state.fit_microphone += rate * (dot(microphone, microphone, length) + POWER_FLOOR - state.fit_microphone)
    state.fit_echo += rate * (dot(echo, echo, length) + POWER_FLOOR - state.fit_echo)
    state.fit_product += rate * (dot(microphone, echo, length) + POWER_FLOOR - state.fit_product)
    error_energy = state.fit_microphone - 2 * state.fit_product + state.fit_echo
    gain_error = abs(state.fit_product / state.fit_echo - 1)
    state.fitting_block_count += gain_error < _MAX_FITTING_GAIN_ERROR and error_energy < state.fit_echo
    is_coherent = gain_error**2 * state.fit_echo > _MIN_JUMP_COHERENCE * error_energy
    return bool(state.fitting_block_count > _MIN_FITTING_BLOCKS and gain_error > _MIN_JUMP_GAIN_ERROR and is_coherent)


@subroutine
def _find_shift(state: StateRecord, microphone: Pointer, echo: Pointer, count: int) -> int:
    """Return how far the first `count` samples of `microphone` lag those of `echo`, by GCC-PHAT."""
    bin_count = HOLD_BLOCKS * state.block_length
    twiddles, correlation = get_floats(state, state.hold_twiddles_offset), get_floats(state, state.hold_scratch_offset)
    echo_spectrum, cross_spectrum = correlation + 2 * bin_count, correlation + 4 * bin_count
    fill_zeros(correlation, 6 * bin_count)
    copy_reals(correlation, microphone, count)
    copy_reals(echo_spectrum, echo, count)
    forward_fft(correlation, bin_count, twiddles)
    forward_fft(echo_spectrum, bin_count, twiddles)
    whiten_cross_spectrum(correlation, echo_spectrum, cross_spectrum, 0.0, bin_count)
    inverse_fft(echo_spectrum, bin_count, twiddles)
    max_shift = count - _MIN_OVERLAP_BLOCKS * state.block_length
    best_shift, best_value = 0, np.float32(0)
    for shift in range(-max_shift, max_shift + 1):
        value = echo_spectrum[shift] if shift >= 0 else -echo_spectrum[2 * bin_count + shift]  # negacyclic
        if value > best_value:
            best_shift, best_value = shift, value
    return best_shift


@subroutine
def _move_path(state: StateRecord, shift: int, gain: float) -> None:
    """Delay the main filter's path by `shift` samples, multiply it by `gain`, and copy it to the shadow filter."""
    main, shadow, length = get_filter(state, MAIN), get_filter(state, SHADOW), state.block_length
    shadow.fractional_delay, shadow.log_error_energy = main.fractional_delay, main.log_error_energy
    for index in range(state.reference_count):
        reference = get_signal(state, 1 + index)
        set_reference_delay(state, index, min(max(reference.delay + shift, state.min_delay), state.max_delay), shift)
        reference.path_gain *= gain**2
        reference.prior_path_gain *= gain**2
        weights, variances = get_partition(state, main, index, 0)
        for k in range(main.partition_count * length):
            weights[2 * k] *= gain
            weights[2 * k + 1] *= gain
            variances[k] *= gain**2
        copy_reals(get_partition(state, shadow, index, 0)[0], weights, 2 * shadow.partition_count * length)


@subroutine
def _try_correction(state: StateRecord, microphone: Pointer, echo: Pointer, count: int) -> bool:
    """Correct the path if a shifted and scaled `echo` fits the `count` samples. Return whether it did."""
    shift = _find_shift(state, microphone, echo, count)
    microphone_energy = echo_energy = product = error_energy = POWER_FLOOR
    for k in range(max(shift, 0), count + min(shift, 0)):
        microphone_energy += microphone[k] ** 2
        echo_energy += echo[k - shift] ** 2
        product += microphone[k] * echo[k - shift]
        error_energy += (microphone[k] - echo[k]) ** 2
    gain = product / echo_energy
    residual_fraction = 1 - gain * product / microphone_energy
    max_fraction = min(1 - _MIN_MATCH_COHERENCE, _MAX_ERROR_RATIO * error_energy / microphone_energy)
    if not (gain > _MIN_GAIN and residual_fraction < max_fraction):
        return False
    if abs(shift) > state.pre_peak_taps:
        state.last_jump_sample = (state.block_index - state.held_block_count) * state.block_length
    # A shift is far more probable alone than with a change of gain.
    _move_path(state, shift, 1.0 if shift and abs(gain - 1) < _MIN_JUMP_GAIN_ERROR else gain)
    state.residual_energy = min(state.residual_energy, max(residual_fraction, 0) * state.microphone_energy)
    postpone_search(state)
    return True


@subroutine
def recover_from_jump(state: StateRecord) -> bool:
    """Start, continue or end a hold after the current block. Return whether the input spectra became invalid."""
    length, main = state.block_length, get_filter(state, MAIN)
    microphones = get_floats(state, state.hold_samples_offset)
    echoes = microphones + HOLD_BLOCKS * length
    microphone, echo = microphones + state.held_block_count * length, echoes + state.held_block_count * length
    block = get_floats(state, state.microphone_block_offset)
    copy_reals(echo, get_floats(state, main.echo_offset) + length, length)
    for k in range(length):
        microphone[k] = block[k] if block[k] == block[k] else echo[k]
    if not (_detect_jump(state, microphone, echo) or state.held_block_count):
        return False
    state.held_block_count += 1
    is_due = state.held_block_count >= _MIN_OVERLAP_BLOCKS and state.held_block_count % _TEST_INTERVAL_BLOCKS == 0
    is_corrected = is_due and _try_correction(state, microphones, echoes, state.held_block_count * length)
    if is_corrected or state.held_block_count == HOLD_BLOCKS:
        state.held_block_count = state.fitting_block_count = 0
    return bool(is_corrected)

"""Streaming estimation of the bulk delay, by GCC-PHAT (Knapp and Carter, 1976) of the decimated signals.

`residual_fraction` is the residual energy over the microphone energy, which is 1 / ERLE.
"""

import math

import numpy as np

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import inline, subroutine
from widrow.kernels.simd.array_ops import dot, fill_zeros
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.split_complex import (
    LANES,
    abs_squared_lanes,
    conj,
    load_complex,
    sqrt_lanes,
    store_lanes,
    sum_lanes,
)
from widrow.kernels.stream import StateRecord
from widrow.tasks.cancellation.echo.state import (
    POWER_FLOOR,
    SEARCH_BIN_COUNT,
    get_filter,
    get_floats,
    get_partition,
    get_signal,
    read_circular,
)
from widrow.tasks.cancellation.echo.tracking import set_reference_delay

# In decimated samples.
_FFT_LENGTH = 2 * SEARCH_BIN_COUNT
_WINDOW_LENGTH = _FFT_LENGTH // 4  # of the microphone; the other three quarters are the range of lags
_TAPER_LENGTH = 64
_MAX_NONCAUSAL_LAG = _WINDOW_LENGTH * 3 // 4

_CROSS_SPECTRUM_FORGETTING = 0.985  # per 16 ms
_CROSS_SPECTRUM_SCALE = 1e-3  # factor that keeps squared magnitudes within the range of float32
_PHAT_FLOOR_FRACTION = 0.02  # of the mean magnitude

# Peak selection.
_PEAK_THRESHOLD_STDS = 7.5
_UNLOCATED_THRESHOLD_FACTOR = 1.5  # once another reference's echo is detected, since it may explain everything
_CURRENT_DELAY_BONUS = 1.6  # factor for a peak that the filters already cover (hysteresis)
_LONG_LAG_PENALTY = 0.3  # a peak at the maximum lag is divided by 1 + this
_MIN_ONSET_FRACTION = 0.3  # of the peak's magnitude
_ONSET_RANGE_DIVISOR = 10  # an onset precedes its peak by at most the maximum lag over this
_ALIGNMENT_SLACK_SAMPLES = 4

# Thresholds on `residual_fraction`.
_KEEP_PATH_GAIN_RESIDUAL = 0.2  # above this, a change of delay resets the path gain
_CONVERGED_RESIDUAL = 0.25
_CONVERGING_RESIDUAL = 0.5
_KEEP_WEIGHTS_RESIDUAL = 0.8  # above this, the weights are noise and a change of delay resets them
_UNCONVERGED_RESIDUAL = 0.9

# In blocks of 16 ms.
_SLOW_SEARCH_INTERVAL_BLOCKS = 32
_MEDIUM_SEARCH_INTERVAL_BLOCKS = 16
_FAST_SEARCH_INTERVAL_BLOCKS = 4
_DETECTION_BLOCKS = 150  # for which a lag must be stable before it is reported
_CONVERGED_CONFIRMATION_BLOCKS = 100  # for which a lag must be stable before the delay changes
_CONVERGING_CONFIRMATION_BLOCKS = 16
_CONVERGED_RETRY_BLOCKS = 32  # until the next search, while a lag is unconfirmed
_CONVERGING_RETRY_BLOCKS = 8

_NO_LAG = -(2**40)  # sentinel


@subroutine
def whiten_cross_spectrum(
    microphone: Pointer, reference: Pointer, cross_spectrum: Pointer, forgetting: float, bin_count: int
) -> None:
    """Update `cross_spectrum` from two spectra, and replace `reference` by its phase transform."""
    magnitude_sum = abs_squared_lanes(load_complex(reference, bin_count)) * 0
    for k in range(0, bin_count, LANES):
        product = load_complex(microphone + k, bin_count) * conj(load_complex(reference + k, bin_count))
        store_lanes(cross_spectrum + k, bin_count, load_complex(cross_spectrum + k, bin_count) * forgetting + product)
        value = load_complex(cross_spectrum + k, bin_count) * _CROSS_SPECTRUM_SCALE
        magnitude_sum += sqrt_lanes(abs_squared_lanes(value))
    floor = _PHAT_FLOOR_FRACTION * sum_lanes(magnitude_sum) / bin_count + POWER_FLOOR
    for k in range(0, bin_count, LANES):
        value = load_complex(cross_spectrum + k, bin_count) * _CROSS_SPECTRUM_SCALE
        store_lanes(reference + k, bin_count, value * (1 / (sqrt_lanes(abs_squared_lanes(value)) + floor)))


@subroutine
def postpone_search(state: StateRecord) -> None:
    """Discard the evidence for the earlier delays, and wait until the microphone's window has none either."""
    for index in range(state.reference_count):
        fill_zeros(get_floats(state, get_signal(state, 1 + index).cross_spectrum_offset), _FFT_LENGTH)
    state.blocks_until_search = _WINDOW_LENGTH * state.decimation_factor // state.block_length


@subroutine
def _compute_gcc_phat(state: StateRecord, reference: StateRecord, end: int, forgetting: float) -> Pointer:
    """Update the cross-spectrum with the decimated samples before `end`, and return the correlation at each lag."""
    bin_count = SEARCH_BIN_COUNT
    microphone = get_floats(state, state.search_scratch_offset)
    scratch = microphone + _FFT_LENGTH
    twiddles = get_floats(state, state.search_twiddles_offset)
    cross_spectrum = get_floats(state, reference.cross_spectrum_offset)
    read_circular(scratch, get_floats(state, reference.decimated_offset), _FFT_LENGTH, end, _FFT_LENGTH)
    forward_fft(scratch, bin_count, twiddles)
    whiten_cross_spectrum(microphone, scratch, cross_spectrum, forgetting, bin_count)
    inverse_fft(scratch, bin_count, twiddles)
    return scratch


@inline
def _is_aligned(state: StateRecord, reference: StateRecord, lag: int) -> bool:
    """Return whether a peak at `lag` is about 1/3 to 7/3 of `pre_peak_taps` after the reference's current delay."""
    min_tap = state.pre_peak_taps // 3 if reference.delay > 0 else 0
    return bool(min_tap <= lag - reference.delay < state.pre_peak_taps * 7 // 3 + _ALIGNMENT_SLACK_SAMPLES)


@subroutine
def _find_onset(state: StateRecord, reference: StateRecord, correlation: Pointer, residual_fraction: float) -> int:
    """Return the lag in samples at which the echo begins, or `_NO_LAG`. Short lags are preferred."""
    factor = state.decimation_factor
    threshold = _PEAK_THRESHOLD_STDS * math.sqrt(dot(correlation, correlation, _FFT_LENGTH) / _FFT_LENGTH + POWER_FLOOR)
    best_score = threshold * (_UNLOCATED_THRESHOLD_FACTOR if state.echo_detected and not reference.is_located else 1)
    best_lag = _NO_LAG
    min_magnitude = np.float32(best_score / _CURRENT_DELAY_BONUS)
    max_lag = state.max_delay // factor
    for lag in range(-_MAX_NONCAUSAL_LAG, max_lag):  # in decimated samples
        magnitude = abs(correlation[lag & (_FFT_LENGTH - 1)])
        if magnitude > min_magnitude:
            bonus = _CURRENT_DELAY_BONUS if _is_aligned(state, reference, lag * factor) else 1
            score = magnitude * bonus / (1 + _LONG_LAG_PENALTY * abs(lag) / max_lag)
            if score > best_score:
                best_lag, best_score = lag, score
    if best_lag == _NO_LAG:
        return _NO_LAG
    onset_threshold = max(threshold, _MIN_ONSET_FRACTION * abs(correlation[best_lag & (_FFT_LENGTH - 1)]))
    earliest_lag = best_lag  # before convergence, earlier peaks are side lobes
    if state.echo_detected or residual_fraction < _CONVERGING_RESIDUAL:
        earliest_lag = max(best_lag - max_lag // _ONSET_RANGE_DIVISOR, 0)
    for lag in range(earliest_lag, best_lag - state.pre_peak_taps // factor):
        if abs(correlation[lag]) > onset_threshold:
            return int(lag * factor)
    return int(best_lag * factor)


@subroutine
def _update_delay(state: StateRecord, reference_index: int, lag: int, residual_fraction: float) -> bool:
    """Align the filters to an echo at `lag` once it is confirmed. Return whether the delay changed."""
    reference = get_signal(state, 1 + reference_index)
    delay = max(lag - state.pre_peak_taps, 0)
    if lag < -state.decimation_factor:
        if reference.stable_lag_blocks > _DETECTION_BLOCKS:
            state.noncausal_lag = -lag
        return False
    if reference.stable_lag_blocks > _DETECTION_BLOCKS:
        state.noncausal_lag = 0
        state.echo_detected = reference.is_located = 1
    if _is_aligned(state, reference, lag) or delay == reference.delay:
        return False
    # The higher the ERLE, the more a false change of delay costs.
    if residual_fraction < _CONVERGED_RESIDUAL:
        confirmation_blocks = _CONVERGED_CONFIRMATION_BLOCKS
    elif residual_fraction < _CONVERGING_RESIDUAL or state.echo_detected:
        confirmation_blocks = _CONVERGING_CONFIRMATION_BLOCKS
    else:
        confirmation_blocks = 0
    if reference.stable_lag_blocks < confirmation_blocks:
        retry_blocks = _CONVERGED_RETRY_BLOCKS if residual_fraction < _CONVERGED_RESIDUAL else _CONVERGING_RETRY_BLOCKS
        state.blocks_until_search = min(state.blocks_until_search, round(retry_blocks / state.relative_block_duration))
        return False
    if state.echo_detected:
        state.last_jump_sample = state.block_index * state.block_length
    set_reference_delay(state, reference_index, delay, 0)
    if residual_fraction > _KEEP_PATH_GAIN_RESIDUAL:
        reference.path_gain = reference.input_power_norm = reference.prior_path_gain = 0
    if residual_fraction > _KEEP_WEIGHTS_RESIDUAL:
        state.clock_drift = 0
        for filter_index in range(2):
            weights = get_partition(state, get_filter(state, filter_index), reference_index, 0)[0]
            fill_zeros(weights, 2 * state.partition_count * state.block_length)
    return True


@subroutine
def search_delays(state: StateRecord) -> bool:
    """Estimate each reference's delay if a search is due. Return whether any delay changed."""
    state.blocks_until_search -= 1
    if state.blocks_until_search > 0:
        return False
    residual_fraction = state.residual_energy / (state.microphone_energy + POWER_FLOOR)
    if residual_fraction < _CONVERGING_RESIDUAL:
        interval = _SLOW_SEARCH_INTERVAL_BLOCKS
    elif residual_fraction < _UNCONVERGED_RESIDUAL or state.echo_detected:
        interval = _MEDIUM_SEARCH_INTERVAL_BLOCKS
    else:
        interval = _FAST_SEARCH_INTERVAL_BLOCKS
    state.blocks_until_search = round(interval / state.relative_block_duration)
    microphone = get_floats(state, state.search_scratch_offset)
    decimated = get_floats(state, get_signal(state, 0).decimated_offset)
    end = (state.block_index + 1) * state.block_length // state.decimation_factor
    padding = _FFT_LENGTH - _WINDOW_LENGTH
    fill_zeros(microphone, padding)
    read_circular(microphone + padding, decimated, _FFT_LENGTH, end - _WINDOW_LENGTH, _WINDOW_LENGTH)
    for k in range(_TAPER_LENGTH):
        microphone[padding + k] *= k / _TAPER_LENGTH
        microphone[_FFT_LENGTH - 1 - k] *= k / _TAPER_LENGTH
    forward_fft(microphone, SEARCH_BIN_COUNT, get_floats(state, state.search_twiddles_offset))
    delay_changed = False
    for index in range(state.reference_count):
        reference = get_signal(state, 1 + index)
        correlation = _compute_gcc_phat(state, reference, end, _CROSS_SPECTRUM_FORGETTING**interval)
        lag = _find_onset(state, reference, correlation, residual_fraction)
        if lag != _NO_LAG:
            is_stable = abs(lag - reference.onset_lag) <= state.pre_peak_taps
            reference.stable_lag_blocks = reference.stable_lag_blocks + interval if is_stable else 0
            reference.onset_lag = lag
            delay_changed |= _update_delay(state, index, lag, residual_fraction)
    return delay_changed

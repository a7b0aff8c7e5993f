"""The tracker's signal statistics: offsets, powers, the whitening filter and the delay estimate.

The whitening filter is a linear predictor fitted by the weighted covariance method (Makhoul, 1975).
`head` is the index of the newest sample in the circular buffers.
"""

import math
from typing import Any

from widrow.kernels.jit import inline, vectorized
from widrow.kernels.simd.pointers import Pointer, get_pointer
from widrow.kernels.stream import abs_squared
from widrow.tasks.cancellation.tracker.state import (
    DELAY,
    DIFFERENCE_POWER,
    GAP_LENGTH,
    MEAN,
    NONCAUSAL_LAG,
    OFFSET,
    ORIGIN,
    PEAK_POWER,
    POWER,
    SMOOTHED_MEAN,
    VALID_COUNT,
    WHITENER_ORDER,
    TrackerConfig,
    TrackerState,
    get_row,
    get_vector,
)

PEAK_MEMORY_SECONDS = 300
_MEAN_MEMORY_SECONDS = 120
_POWER_MEMORY_SECONDS = 2
_SPECTRUM_MEMORY_SECONDS = 8
_CORRELATION_MEMORY_SECONDS = 20
WARMUP_SAMPLES = 6  # not used for adaptation, since the samples before them are unknown

# The offset approaches the mean faster for a broadband signal, whose mean is estimated sooner.
_OFFSET_SMOOTHING_SECONDS = 1.5
_BROADBAND_SMOOTHING_RATE = 0.3  # per sample, times the squared ratio of DIFFERENCE_POWER to POWER
_BROADBAND_MIN_SAMPLES = 8
_MAX_SMOOTHING_RATE = 0.5  # per sample

# A missing sample is replaced by this combination of the previous sample and the mean.
_GAP_PREVIOUS_WEIGHT = 0.99
_GAP_MEAN_WEIGHT = 0.01

_DIAGONAL_LOADING = 1e-4  # fraction of the residual power

# The delay search. A peak ratio is a correlation's magnitude over the mean magnitude.
_MIN_PEAK_RATIO = 10.0
_DELAY_CHANGE_FACTOR = 2.5  # by which a peak must exceed the one that the taps cover
_NONCAUSAL_FACTOR = 2  # the same, to report a lagging reference
_COVERED_LAG_SAMPLES = 12  # the taps that are one sample wide
_PRE_PEAK_SAMPLES = 4

# In the signals' units, squared.
POWER_FLOOR = 1e-280  # decaying sums are flushed to zero here, to avoid slow denormals
MIN_SIGNAL_POWER = 1e-250  # below this, a signal counts as silent
_MIN_WEIGHTED_SUM = 1e-200  # dimensionless; below this, moments and correlations count as zero


@vectorized
def dot(a: Pointer, b: Pointer, count: int) -> Any:
    total = a[0] * b[0]
    for k in range(1, count):
        total += a[k] * b[k]
    return total


@inline
def push_sample(config: TrackerConfig, state: TrackerState, channel: int, signal: int, head: int, value: Any) -> bool:
    """Append `value` to a signal's buffers, and return whether it is finite. In a gap the signal decays to its mean."""
    is_finite = math.isfinite(value.real) and math.isfinite(value.imag)
    buffer_length = state.raw.shape[2] // 2
    statistics = get_row(state.statistics, channel, signal)
    raw = get_row(state.raw, channel, signal) + head
    whitened = get_row(state.whitened, channel, signal) + head
    statistics[GAP_LENGTH] = 0 if is_finite else statistics[GAP_LENGTH] + 1
    if not is_finite:
        if abs_squared(raw[1] - statistics[MEAN]) > POWER_FLOOR:
            value = _GAP_PREVIOUS_WEIGHT * raw[1] + _GAP_MEAN_WEIGHT * statistics[MEAN]
        else:
            value = statistics[MEAN]
    else:
        if statistics[VALID_COUNT] == 0:
            statistics[ORIGIN] = value
        value -= statistics[ORIGIN]
        _update_statistics(statistics, value, raw[1], config.samples_per_second)
    raw[0] = raw[buffer_length] = value
    whitened[0] = whitened[buffer_length] = dot(get_vector(state.whitener, channel), raw, WHITENER_ORDER + 1)
    return is_finite


@inline
def _update_statistics(statistics: Pointer, value: Any, previous: Any, samples_per_second: float) -> None:
    statistics[VALID_COUNT] += 1
    count = max(statistics[VALID_COUNT].real - WARMUP_SAMPLES, 1)
    statistics[MEAN] += (value - statistics[MEAN]) * (1 / min(count, _MEAN_MEMORY_SECONDS * samples_per_second))
    power = statistics[POWER].real
    difference_power = statistics[DIFFERENCE_POWER].real
    rate = 1 / min(count, _POWER_MEMORY_SECONDS * samples_per_second)
    power += rate * (abs_squared(value - statistics[MEAN]) - power)
    difference_power += rate * (abs_squared(value - previous) - difference_power)
    statistics[POWER] = 0.0 if power <= POWER_FLOOR else power
    statistics[DIFFERENCE_POWER] = 0.0 if difference_power <= POWER_FLOOR else difference_power
    peak_decay = 1 - 1 / (PEAK_MEMORY_SECONDS * samples_per_second)
    # A difference has at most 4 times a signal's power. The bound matters during warm-up, when `power` is only rounding
    # error and the prior is divided by it.
    statistics[PEAK_POWER] = max(statistics[PEAK_POWER].real * peak_decay, power, difference_power / 4)
    # The early mean of a low-frequency signal fluctuates, which would appear in the output, so it is smoothed twice.
    broadband_rate = 0.0
    if count > _BROADBAND_MIN_SAMPLES:
        broadband_rate = _BROADBAND_SMOOTHING_RATE * min(difference_power / (power + POWER_FLOOR), 2) ** 2
    smoothing_rate = min(1 / (_OFFSET_SMOOTHING_SECONDS * samples_per_second) + broadband_rate, _MAX_SMOOTHING_RATE)
    statistics[SMOOTHED_MEAN] += (statistics[MEAN] - statistics[SMOOTHED_MEAN]) * smoothing_rate
    statistics[OFFSET] += (statistics[SMOOTHED_MEAN] - statistics[OFFSET]) * smoothing_rate


@vectorized
def fill_regressor(config: TrackerConfig, samples: Pointer, offset: Any, regressor: Pointer) -> None:
    """Write each tap's mean of `samples`, minus `offset`, to `regressor`."""
    edges = get_pointer(config.tap_edges)
    for k in range(len(config.tap_edges) - 1):
        total = samples[edges[k]]
        if edges[k + 1] - edges[k] > 1:
            for delay in range(edges[k] + 1, edges[k + 1]):
                total += samples[delay]
            total *= 1 / (edges[k + 1] - edges[k])
        regressor[k] = total - offset


@vectorized
def update_residual_moments(state: TrackerState, channel: int, residual: Any, sample_weight: float) -> None:
    """Accumulate the moments from which the whitener is fitted. High-power intervals have a low `sample_weight`."""
    history = get_vector(state.residuals, channel)
    moments = get_row(state.residual_moments, channel, 0)
    for k in range(WHITENER_ORDER, 0, -1):
        history[k] = history[k - 1]
    history[0] = residual
    for i in range(WHITENER_ORDER + 1):
        factor = sample_weight * history[i].conjugate()
        for j in range(WHITENER_ORDER + 1):
            moments[i * (WHITENER_ORDER + 1) + j] += factor * history[j]


@inline
def refit_whitener(
    config: TrackerConfig, state: TrackerState, channel: int, head: int, elapsed_samples: int, scratch: Pointer
) -> None:
    """Solve the predictor's normal equations, and whiten the buffered reference samples again."""
    size = WHITENER_ORDER + 1
    moments = get_row(state.residual_moments, channel, 0)
    whitener = get_vector(state.whitener, channel)
    if not moments[0].real > _MIN_WEIGHTED_SUM:
        return
    for k in range(size * size):
        scratch[k] = moments[k]
        moments[k] *= 1 - elapsed_samples / (elapsed_samples + _SPECTRUM_MEMORY_SECONDS * config.samples_per_second)
    for k in range(size):
        scratch[k * size + k] += _DIAGONAL_LOADING * max(moments[0].real, moments[k * size + k].real)
    for k in range(1, size):  # Gauss-Jordan; the matrix is positive definite, so it needs no pivoting
        for i in range(1, size):
            if i != k:
                factor = scratch[i * size + k] * (1 / scratch[k * size + k].real)
                for j in range(size):
                    scratch[i * size + j] -= factor * scratch[k * size + j]
    for k in range(1, size):
        whitener[k] = -scratch[k * size] * (1 / scratch[k * size + k].real)
    buffer_length = state.raw.shape[2] // 2
    first_delay = int(state.scalars[channel, DELAY])
    for signal in range(state.raw.shape[1] - 1):
        raw = get_row(state.raw, channel, signal)
        whitened = get_row(state.whitened, channel, signal)
        for delay in range(first_delay + config.tap_edges[-1]):
            index = head + delay - buffer_length if head + delay >= buffer_length else head + delay
            whitened[index] = whitened[index + buffer_length] = dot(whitener, raw + index, size)


@vectorized
def update_correlations(
    config: TrackerConfig, state: TrackerState, channel: int, head: int, sample_weight: float
) -> None:
    """Add one sample to the whitened primary's cross-correlation with each reference, at lags of both signs."""
    reference_count, max_lag = state.correlations.shape[1], config.max_lag
    primary = get_row(state.whitened, channel, reference_count) + head
    for signal in range(reference_count):
        reference = get_row(state.whitened, channel, signal) + head
        correlation = get_row(state.correlations, channel, signal)
        # First differences have no offset, and sharpen the peak.
        primary_difference = sample_weight * (primary[0] - primary[1])
        reference_difference = sample_weight * (reference[0] - reference[1]).conjugate()
        for k in range(max_lag):
            correlation[k] += primary_difference * (reference[k] - reference[k + 1]).conjugate()
            correlation[max_lag + k] += reference_difference * (primary[k] - primary[k + 1])


@inline
def estimate_delay(config: TrackerConfig, state: TrackerState, channel: int, elapsed_samples: int) -> int:
    """Return a delay that puts a significant correlation peak within the single-sample taps, or the current delay."""
    reference_count, max_lag = state.correlations.shape[1], config.max_lag
    delay = int(state.scalars[channel, DELAY])
    forgetting = 1 - elapsed_samples / (elapsed_samples + _CORRELATION_MEMORY_SECONDS * config.samples_per_second)
    covered_peak = uncovered_peak = noncausal_peak = 0.0
    uncovered_lag = noncausal_lag = 0
    for signal in range(reference_count):
        correlation = get_row(state.correlations, channel, signal)
        magnitude_sum = 1e-300
        for k in range(2 * max_lag):
            magnitude_sum += abs(correlation[k].real) + abs(correlation[k].imag)
        for k in range(2 * max_lag):
            peak_ratio = (abs(correlation[k].real) + abs(correlation[k].imag)) * 2 * max_lag / magnitude_sum
            if delay <= k < delay + _COVERED_LAG_SAMPLES or k == max_lag:
                covered_peak = max(covered_peak, peak_ratio if k < max_lag else 0.0)
            elif k < max_lag and peak_ratio > uncovered_peak:
                uncovered_peak, uncovered_lag = peak_ratio, k
            elif k > max_lag and peak_ratio > noncausal_peak:
                noncausal_peak, noncausal_lag = peak_ratio, k - max_lag
            correlation[k] *= forgetting if magnitude_sum > _MIN_WEIGHTED_SUM else 0.0
    is_noncausal = noncausal_peak > max(_MIN_PEAK_RATIO, _NONCAUSAL_FACTOR * covered_peak, uncovered_peak)
    state.scalars[channel, NONCAUSAL_LAG] = noncausal_lag if is_noncausal else 0
    if uncovered_peak > max(_MIN_PEAK_RATIO, _DELAY_CHANGE_FACTOR * covered_peak, noncausal_peak):
        return max(uncovered_lag - _PRE_PEAK_SAMPLES, 0)
    return delay

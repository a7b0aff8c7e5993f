"""Suppression of drift before line enhancement, which would otherwise treat it as a line at 0 Hz."""

import numpy as np

from widrow.tasks.signals import FftFunctions, compute_frame_power
from widrow.validation import Array

_MAX_DRIFT_FREQUENCY = 1 / 16  # cycles per sample
# Frequencies below are in cycles over the length of the signal.
_MIN_DRIFT_BANDWIDTH_CYCLES = 24  # a short signal's noise floor is estimated too coarsely below this
_MIN_LINE_CYCLES = 4
_MIN_HALF_WIDTH_CYCLES = 6  # of the median filter that estimates the noise floor
_KNOTS_PER_OCTAVE = 3
_LINE_POWER_RATIO = 100  # relative to the noise floor
_WINDOW_POWER = 3 / 8  # the mean square of the Hann window


def remove_trend(values: Array) -> Array:
    """Return `values` without their slope. The fit is tapered, so that a slow sinusoid does not affect it."""
    times = np.flatnonzero(~np.isnan(values))
    weights = np.hanning(len(times) + 2)[1:-1]
    center = np.average(times, weights=weights)
    slope = np.sum(weights * (times - center) * values[times]) / np.sum(weights * (times - center) ** 2)
    detrended: Array = values - slope * (np.arange(len(values)) - center)
    return detrended


def suppress_drift(extended: Array, sample_count: int) -> Array:
    """Return `extended` with its spectrum flattened where it rises towards 0 Hz, up to half of the lowest line.

    `extended` is a circular signal without gaps, whose first `sample_count` samples are measured.
    """
    power = compute_frame_power(extended[None, :sample_count], np.hanning(sample_count + 2)[1:-1])[0]
    if extended.dtype.kind == "c":
        power = np.maximum(power, np.roll(power[::-1], 1))
    cutoff = max(_MAX_DRIFT_FREQUENCY * sample_count, min(_MIN_DRIFT_BANDWIDTH_CYCLES, sample_count / 4))
    knots = np.unique(np.geomspace(1, cutoff, round(_KNOTS_PER_OCTAVE * np.log2(cutoff))).round().astype(int))
    half_widths = np.maximum(knots // 2, _MIN_HALF_WIDTH_CYCLES)
    medians = [np.median(power[max(k - width, 1) : k + width + 1]) for k, width in zip(knots, half_widths, strict=True)]
    log_floor = np.log(np.maximum(medians, 1e-300))

    cycles = np.arange(_MIN_LINE_CYCLES, knots[-1] + 1)
    is_peak = (power[cycles] >= power[cycles + 1]) & (power[cycles] > np.maximum(power[cycles - 1], power[cycles - 2]))
    is_line = is_peak & (power[cycles] > _LINE_POWER_RATIO * np.exp(np.interp(cycles, knots, log_floor)))
    if is_line.any():
        cutoff = cycles[is_line.argmax()] / 2
    reference = np.interp(cutoff, knots, log_floor)

    forward_fft, inverse_fft, compute_frequencies = FftFunctions.from_signal(extended)
    spectrum = forward_fft(extended)
    bin_cycles = np.abs(compute_frequencies(len(extended))) * sample_count
    is_low = bin_cycles < cutoff
    log_power = np.interp(bin_cycles[is_low], knots, log_floor)
    # The median is far below a steep spectrum in the lowest bins, so they are limited by their own power.
    own_log_power = np.log(_WINDOW_POWER * np.abs(spectrum[is_low]) ** 2 + 1e-300)
    log_power = np.where(bin_cycles[is_low] < _MIN_LINE_CYCLES, np.maximum(log_power, own_log_power), log_power)
    spectrum[is_low] *= np.exp(-np.maximum(log_power - reference, 0) / 2)
    return inverse_fft(spectrum, len(extended))

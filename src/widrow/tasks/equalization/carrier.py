"""Feed-forward estimation of the carrier from the Mth power of one sample per symbol.

If E[s^M] is nonzero for the symbols s, that power has a spectral line at M times the carrier frequency.
See Viterbi and Viterbi (1983).
"""

import math

import numpy as np
from scipy import fft, signal

from widrow.tasks.equalization.sync_kernels import RIDGE_MAX_STEP_BINS, find_ridge
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS
from widrow.validation import Array

DETECTION_MARGIN_NATS = 7  # the false alarm probability of a line is about exp(-margin)
_MAX_AMPLITUDE = 2  # relative to the mean in a frame; limits the effect of impulses
_CARRIER_FRAME_SYMBOLS = 256
_MIN_CARRIER_FRAME_SYMBOLS = 64
_MIN_CARRIER_FRAME_COUNT = 4  # shortens the frames of a short signal
_CARRIER_ZERO_PADDING_FACTOR = 2
_RIDGE_NOISE_POWER = 4  # of the best path through noise, relative to the mean power
_CARRIER_SMOOTHING_FRAMES = 13
_MIN_SWEEP_BINS = 1.5
_MAX_SWEEP_SCATTER_RATIO = 0.2  # RMS deviation from the smoothed frequency / range of the smoothed frequency

_ALIAS_GROUP_COUNT = 8  # their scatter measures the uncertainty
_ALIAS_THRESHOLD_SIGMAS = 4

# Phase noise is removed if the adjacent blocks predict a block's phase clearly better than a long average does.
_LONG_AVERAGE_BLOCKS = 17
_MIN_PREDICTION_GAIN = 0.05  # relative
_MIN_PREDICTION_SIGMAS = 4


def estimate_carrier_frequencies(symbols: Array, order: int, symbol_indices: Array) -> Array | None:
    """Return the carrier frequency in radians per symbol at `symbol_indices`, or None if it has no significant line.

    The line is followed through the spectrogram of `symbols**order`.
    """
    frame_length = min(
        max(len(symbols) // _MIN_CARRIER_FRAME_COUNT, _MIN_CARRIER_FRAME_SYMBOLS), _CARRIER_FRAME_SYMBOLS
    )
    frame_count = len(symbols) // frame_length
    if not frame_count:
        return None
    powered = _raise_to_power(symbols[: frame_count * frame_length].reshape(frame_count, -1), order)
    bin_count = fft.next_fast_len(_CARRIER_ZERO_PADDING_FACTOR * frame_length)
    power = np.abs(fft.fft(powered, bin_count)) ** 2
    power /= power.mean(axis=1, keepdims=True) + np.float32(1e-30)
    path = np.zeros(frame_count, np.int64)
    find_ridge(power.copy(), path, np.empty((2, bin_count + 2 * RIDGE_MAX_STEP_BINS), np.float32))
    neighbors = power[np.arange(frame_count), (path + np.arange(-1, 2)[:, None]) % bin_count]
    if np.sum(neighbors[1] - _RIDGE_NOISE_POWER) < math.log(bin_count) + DETECTION_MARGIN_NATS:
        return None
    bins = path + interpolate_peak(*neighbors)
    bins -= bin_count * round(np.median(bins) / bin_count)
    frequencies = np.full(len(symbol_indices), np.median(bins))
    if frame_count >= _MIN_CARRIER_FRAME_COUNT:
        degree = 2 if frame_count > 2 * _MIN_CARRIER_FRAME_COUNT else 1
        smoothed = signal.savgol_filter(bins, min(_CARRIER_SMOOTHING_FRAMES, (frame_count - 1) | 1), degree)
        if np.ptp(smoothed) > max(_MIN_SWEEP_BINS, np.std(bins - smoothed) / _MAX_SWEEP_SCATTER_RATIO):
            extended = np.pad(smoothed, 2, "reflect", reflect_type="odd")
            frequencies = np.interp(symbol_indices, frame_length * (np.arange(len(extended)) - 1.5), extended)
    return frequencies * (2 * np.pi / (order * bin_count))


def resolve_frequency_alias(rows: Array, order: int) -> float:
    """Return the multiple of 2 pi / `order` radians per symbol that remains in `rows`, of 3 samples per symbol.

    The Mth power cannot show it. It is accepted only if both the spectrum's centroid, which multipath biases, and the
    midpoint of the band edges show it. The edges are correlated with each other, one symbol rate apart.
    """
    samples = rows.ravel()
    lag = 1 if order == 2 else 2  # in samples; a longer one is more precise, but has a smaller range
    products = samples[lag:] * samples[:-lag].conj()
    group_length = len(products) // (_ALIAS_GROUP_COUNT * rows.shape[1]) * rows.shape[1]
    phase_sums = (
        products[: _ALIAS_GROUP_COUNT * group_length].reshape(_ALIAS_GROUP_COUNT, -1, rows.shape[1]).sum(axis=1)
    )
    lag_symbols = lag / rows.shape[1]
    mean, upper_line, lower_line = fft.fft(phase_sums).T
    centroid = np.angle(mean.sum()) / lag_symbols
    midpoint = np.angle(upper_line.sum() * lower_line.sum()) / (2 * lag_symbols)
    deviations = np.angle(upper_line * lower_line * np.exp(-2j * lag_symbols * midpoint)) / (2 * lag_symbols)
    alias = round(midpoint * order / math.tau) * math.tau / order
    is_significant = abs(midpoint) > _ALIAS_THRESHOLD_SIGMAS * np.sqrt(np.mean(deviations**2) / _ALIAS_GROUP_COUNT)
    return alias if is_significant and centroid * alias > alias**2 / 4 else 0.0


def estimate_phase_noise(symbols: Array, order: int, symbol_indices: Array) -> Array | None:
    """Return the phase of the derotated `symbols` at `symbol_indices`, or None unless it changes too fast for a PLL."""
    block_count = len(symbols) // BLOCK_SYMBOLS
    if block_count < 2 * _LONG_AVERAGE_BLOCKS:
        return None
    powered = _raise_to_power(symbols[: block_count * BLOCK_SYMBOLS].reshape(1, -1), order)
    phasors = powered.reshape(block_count, -1) @ np.ones(BLOCK_SYMBOLS, powered.dtype)

    def score_prediction(width: int) -> Array:
        neighbors = np.convolve(phasors, np.ones(width), "same") - phasors
        return np.asarray((phasors * neighbors.conj()).real / (np.abs(neighbors) + 1e-30))

    long_scores = score_prediction(_LONG_AVERAGE_BLOCKS)
    gains = score_prediction(3) - long_scores
    min_gain = max(_MIN_PREDICTION_GAIN * long_scores.mean(), _MIN_PREDICTION_SIGMAS * gains.std() / block_count**0.5)
    if gains.mean() <= min_gain:
        return None
    phases = np.unwrap(np.angle(np.convolve(phasors, [1, 4, 1], "same"))) / order
    return np.asarray(np.interp(symbol_indices, BLOCK_SYMBOLS * (np.arange(block_count) + 0.5), phases))


def _raise_to_power(frames: Array, order: int) -> Array:
    """Return `frames**order`, with the amplitude in each row first limited and scaled to at most 1."""
    magnitudes = np.abs(frames)
    limits = magnitudes.mean(axis=1, keepdims=True) * np.float32(_MAX_AMPLITUDE) + np.float32(1e-12)
    powered = limited = frames * (1 / np.maximum(magnitudes, limits))
    for _ in range(order - 1):  # faster than a complex power
        powered = powered * limited
    return np.asarray(powered)


def interpolate_peak(before: Array, peak: Array, after: Array) -> Array:
    """Return the offset in bins of the vertex of the parabola through the magnitudes of three adjacent powers."""
    before, peak, after = np.sqrt([before, peak, after])
    return np.asarray(np.clip((after - before) / (2 * np.maximum(2 * peak - before - after, 1e-12)), -1, 1))

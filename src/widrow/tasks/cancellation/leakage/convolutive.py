"""Crosstalk between two sensors whose sources take turns, such as the microphones of two talkers.

With sources a and b, the primary is `a + h * b` and the reference is `b + g * a`. Where a is louder, the reference
lags the primary, which no interference can do. The path g is fitted there, and `reference - g * primary` contains
only b: the feed-forward form of the canceller of Al-Kindi and Dunlop (1989). An estimator then fits the path from that.

Signals are 1-D, have zero mean and are near unit scale. A gap is zero.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.tasks.cancellation.spectra import abs_squared, filter_circularly, smooth_periodogram, split_blocks
from widrow.validation import Array

_BLOCK_SECONDS = 0.064
_MIN_BLOCK_SAMPLES = 64
_MAX_BLOCK_SAMPLES = 4096
_SMOOTHING_TAPER = np.array([1, 2, 1]) / 4  # over blocks
_MIN_ACTIVE_FRACTION = 0.03  # of a signal's mean power
_RATIO_QUANTILES = (0.1, 0.9)  # of the level difference, taken as typical of each source
_MIN_RATIO_RANGE_DB = 6.0
_TRANSITION_FRACTION = 0.35  # of that range from either end; beyond it both sources may be active

_FRAME_BLOCKS = 4
_MIN_FRAME_COUNT = 4
_MAX_FRAME_COUNT = 24
_MIN_PEAK_STDS = 10.0  # of the generalised cross-correlation
_MIN_LOOP_DELAY_SAMPLES = 32  # if the recordings are not synchronised

_PATH_BLOCKS = 6
_PRECURSOR_TAPS = 32
_ITERATION_COUNT = 10
_PSD_FLOOR_FRACTION = 1e-3  # of the mean
_MAX_RESIDUAL_FRACTION = 0.25
_MAX_LOOP_GAIN = 0.25  # in power; it is 1 if both sensors record a single source
_GATE_FACTOR = 4  # times the typical power of the leakage that the path leaves


class ConvolutiveLeakage(NamedTuple):
    """The path from the primary into one reference."""

    response: Array
    delay: int  # of the first tap
    residual_fraction: float  # of the leakage's power that the path does not predict
    block_size: int

    def remove_leakage(self, primary: Array, reference: Array) -> Array:
        """Return `reference` less the leakage, and attenuated where it contains little else."""
        leakage = _filter_signal(primary, self.response, self.delay)
        residual = reference - leakage
        power, leakage_power = (_compute_block_powers(each, self.block_size) for each in (residual, leakage))
        if not len(power):
            return np.asarray(residual)
        threshold = _GATE_FACTOR * self.residual_fraction * leakage_power + np.finfo(float).tiny
        gates = 1 - threshold / np.maximum(power, threshold)
        centers = (np.arange(len(gates)) + 0.5) * self.block_size
        return np.asarray(residual * np.interp(np.arange(len(residual)), centers, gates))


def fit_convolutive_leakage(
    primary: Array, reference: Array, fs: float, *, is_forced: bool
) -> ConvolutiveLeakage | None:
    """Return the model if each signal leads while it is the louder; if `is_forced`, only the primary need do so."""
    block_size = 2 ** round(math.log2(np.clip(_BLOCK_SECONDS * fs, _MIN_BLOCK_SAMPLES, _MAX_BLOCK_SAMPLES)))
    if len(primary) < 4 * _MIN_FRAME_COUNT * _FRAME_BLOCKS * block_size:
        return None
    powers = np.array([_compute_block_powers(each, block_size) for each in (primary, reference)])
    floors = _MIN_ACTIVE_FRACTION * powers.mean(axis=1, keepdims=True)
    is_active = (powers > floors).any(axis=0) & powers.all(axis=0)
    if not is_active.any():
        return None
    ratios_db = 10 * np.log10(np.divide(*(powers + np.finfo(float).tiny)))
    low, high = np.quantile(ratios_db[is_active], _RATIO_QUANTILES)
    if high - low < _MIN_RATIO_RANGE_DB and not is_forced:
        return None
    margin = _TRANSITION_FRACTION * (high - low)
    is_dominant = is_active & (ratios_db >= high - margin)
    lag = find_lag(primary, reference, is_dominant, block_size)
    if lag is None:
        return None
    is_other_dominant = is_active & (ratios_db <= low + margin)
    other_lag = find_lag(primary, reference, is_other_dominant, block_size)
    # A path that changes can move its strongest tap by a few samples.
    has_loop_delay = other_lag is not None and (other_lag < 0 < lag or lag - other_lag >= _MIN_LOOP_DELAY_SAMPLES)
    if not has_loop_delay:
        if not (is_forced and lag > 0):
            return None
        if other_lag is not None:  # the other source is silent throughout
            is_dominant = is_active
    delay = lag - _PRECURSOR_TAPS
    block_weights = np.where(is_dominant, 1 / (powers[1] + powers[1].mean()), 0)
    response = _fit_response(primary, reference, np.repeat(block_weights, block_size), delay, _PATH_BLOCKS * block_size)
    leakage = _filter_signal(primary, response, delay)
    residual_power, leakage_power = (_compute_block_powers(each, block_size) for each in (reference - leakage, leakage))
    residual_fraction = np.median(residual_power[is_dominant] / (leakage_power[is_dominant] + np.finfo(float).tiny))
    loop_gain = leakage_power[is_other_dominant].sum() / powers[1, is_other_dominant].sum()
    if (residual_fraction > _MAX_RESIDUAL_FRACTION or loop_gain > _MAX_LOOP_GAIN) and not is_forced:
        return None
    return ConvolutiveLeakage(response, delay, float(residual_fraction), block_size)


def _compute_block_powers(samples: Array, block_size: int) -> Array:
    blocks = split_blocks(samples, block_size)
    if len(blocks) < len(_SMOOTHING_TAPER):
        return np.zeros(0)
    return np.convolve(np.vecdot(blocks, blocks) / block_size, _SMOOTHING_TAPER, "same")


def _filter_signal(samples: Array, response: Array, delay: int) -> Array:
    fft_length = fft.next_fast_len(len(samples) + len(response) + abs(delay), real=True)
    return filter_circularly(samples[np.newaxis], response[:, np.newaxis], delay, fft_length)[: len(samples)]


def find_lag(primary: Array, reference: Array, is_selected: Array, block_size: int) -> int | None:
    """Return how far the reference lags in the selected blocks, by GCC-PHAT (Knapp and Carter 1976), if significant."""
    is_frame_selected = split_blocks(is_selected, _FRAME_BLOCKS).mean(axis=1) > 0.5
    indices = np.flatnonzero(is_frame_selected)
    if len(indices) < _MIN_FRAME_COUNT:
        return None
    indices, frame_length = indices[:: -(-len(indices) // _MAX_FRAME_COUNT)], _FRAME_BLOCKS * block_size
    frames = np.array([split_blocks(each, frame_length)[indices] for each in (primary, reference)], np.float32)
    spectra = fft.rfft(frames * np.hanning(frame_length).astype(np.float32))
    cross_spectra = spectra[1] * spectra[0].conj()
    phases = cross_spectra / (np.abs(cross_spectra) + np.finfo(np.float32).tiny)
    correlation = np.abs(fft.irfft(phases.sum(axis=0)))
    if correlation.max() <= _MIN_PEAK_STDS * np.sqrt(np.mean(correlation**2)):
        return None
    return (int(correlation.argmax()) + frame_length // 2) % frame_length - frame_length // 2


def _fit_response(source: Array, target: Array, weights: Array, delay: int, tap_count: int) -> Array:
    """Solve weighted least squares by conjugate gradients, preconditioned by the spectrum of `source`."""
    fft_length = fft.next_fast_len(len(source) + tap_count + abs(delay), real=True)
    weights = np.pad(weights, (0, fft_length - len(weights))).astype(np.float32)
    source = np.roll(np.pad(source, (0, fft_length - len(source))), delay).astype(np.float32)
    spectrum = fft.rfft(source)
    frames = split_blocks(source * np.sqrt(weights), 2 * tap_count) * np.hanning(2 * tap_count)
    psd = smooth_periodogram(abs_squared(fft.rfft(frames)).sum(axis=0), 2 * tap_count)
    psd += _PSD_FLOOR_FRACTION * psd.mean()

    def correlate_source(samples: Array) -> Array:
        return np.asarray(fft.irfft(fft.rfft(weights * samples) * spectrum.conj(), fft_length)[:tap_count], float)

    response, direction, previous_product = np.zeros(tap_count), np.zeros(tap_count), np.inf
    gradient = correlate_source(np.pad(target, (0, fft_length - len(target))).astype(np.float32))
    for _ in range(_ITERATION_COUNT):
        preconditioned = fft.irfft(fft.rfft(gradient, 2 * tap_count) / psd)[:tap_count]
        product = float(gradient @ preconditioned)
        if not product > 0:
            break
        direction = preconditioned + product / previous_product * direction
        curvature = correlate_source(
            fft.irfft(spectrum * fft.rfft(direction.astype(np.float32), fft_length), fft_length)
        )
        step = product / (direction @ curvature)
        response, gradient, previous_product = response + step * direction, gradient - step * curvature, product
    return response

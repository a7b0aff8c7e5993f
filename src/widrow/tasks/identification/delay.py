"""Estimation of the bulk delay from x to d."""

import numpy as np
from scipy import fft, ndimage

from widrow.filters.frozen import convolve_columns
from widrow.tasks.identification.normal_equations import LeastSquaresSolution, NormalizedSignal
from widrow.tasks.identification.regression import factorize_rows, get_lagged_rows
from widrow.tasks.signals import FftFunctions

type WindowSolution = tuple[int, LeastSquaresSolution]  # the delay of the first tap, and the weights

_MAX_CORRELATION_SAMPLES = 2**18
_LEVEL_STRIDE_SAMPLES = 16
_SMOOTHING_WIDTH_DIVISOR = 512  # FFT size / width of the spectral smoother
_MIN_SMOOTHING_WIDTH_BINS = 16
_WHITENING_FLOOR_FRACTION = 1e-4  # of the mean power
_NOISE_LAG_COUNT = 4096
_DETECTION_POWER_RATIO = 100  # relative to the median squared correlation
_NONCAUSAL_POWER_RATIO = 4  # peak at negative lags / peak at non-negative lags

_ONSET_POLE_COUNT = 8
_ONSET_LAGS_BEFORE_PEAK = 32
_ONSET_LAGS_AFTER_PEAK = 8
_ONSET_TAP_PENALTY = 5  # in units of the noise variance
_MIN_ONSET_SAMPLES_PER_WEIGHT = 3


def find_peak_lag(x: NormalizedSignal, d: NormalizedSignal, notes: list[str], fit: WindowSolution | None = None) -> int:
    """Return the lag of the correlation peak between x and d, or the residual of `fit`; 0 if none is significant.

    This is generalised cross-correlation with the smoothed coherence transform (Knapp and Carter, 1976). A peak at a
    negative lag is reported in `notes`.
    """
    length = min(len(x.columns), _MAX_CORRELATION_SAMPLES)
    starts = range(0, len(x.columns) - length + 1, length)
    # Use the segment with the highest input level.
    start = max(
        starts,
        key=lambda index: np.nansum(np.abs(x.read_segment(index, index + length)[:, ::_LEVEL_STRIDE_SAMPLES])),
    )
    inputs = np.nan_to_num(x.read_segment(start, start + length))
    desired = d.read_segment(start, start + length)
    if fit:
        delay, solution = fit
        weights = np.pad(solution.weights.reshape(len(inputs), -1).T[..., None], ((delay, 0), (0, 0), (0, 0)))
        desired -= convolve_columns(inputs.T, weights).T + solution.bias
        desired[:, : len(weights)] = 0
    fft_size = fft.next_fast_len(length + length // 2, real=True)
    forward_fft, inverse_fft, _ = FftFunctions.from_signal(inputs)
    spectra = forward_fft(
        np.nan_to_num(np.vstack([inputs, desired])).astype("F" if x.dtype.kind == "c" else "f"), fft_size
    )
    powers = ndimage.uniform_filter1d(
        np.abs(spectra) ** 2, max(fft_size // _SMOOTHING_WIDTH_DIVISOR, _MIN_SMOOTHING_WIDTH_BINS)
    )
    spectra /= np.sqrt(np.abs(powers) + _WHITENING_FLOOR_FRACTION * powers.mean(axis=1, keepdims=True) + 1e-20)
    squared_correlation = (np.abs(inverse_fft(spectra[-1] * spectra[:-1].conj(), fft_size)) ** 2).max(axis=0)
    causal = squared_correlation[: length // 2 + 1]
    noncausal = squared_correlation[: -(length // 2) - 1 : -1]
    # Estimate the noise floor at negative lags, because a residual is orthogonal to x at the fitted lags.
    threshold = _DETECTION_POWER_RATIO * np.median(noncausal[:_NOISE_LAG_COUNT]) + 1e-12
    if not fit and noncausal.max(initial=0) > max(threshold, _NONCAUSAL_POWER_RATIO * causal.max()):
        lead = noncausal.argmax() + 1
        note = f"d leads x by {lead:,} samples, so the response is not causal; swap or shift them."
        if note not in notes:
            notes.append(note)
    return int(np.argmax(causal > 0.5 * causal.max())) if causal.max() > threshold else 0


def find_onset_lag(x: NormalizedSignal, d: NormalizedSignal, peak_lag: int) -> int:
    """Return the first lag near `peak_lag` at which x helps to predict d from its own past, as in an ARX model."""
    sample_count, input_count = x.columns.shape
    low, high = max(peak_lag - _ONSET_LAGS_BEFORE_PEAK, 0), peak_lag + _ONSET_LAGS_AFTER_PEAK + 1
    if not peak_lag:
        return 0
    inputs, desired = np.nan_to_num(x.read_segment(0, sample_count)), d.read_segment(0, sample_count)[0]
    past = get_lagged_rows(np.nan_to_num(desired), 1, _ONSET_POLE_COUNT)
    windows = [get_lagged_rows(row, low, high - low) for row in inputs]
    taps = [window[index : index + 1] for index in reversed(range(high - low)) for window in windows]
    is_valid = ~np.isnan(desired) & (np.arange(sample_count) >= high)
    if is_valid.sum() < _MIN_ONSET_SAMPLES_PER_WEIGHT * (len(taps) + len(past)):
        return peak_lag
    factor = factorize_rows([np.ones((1, sample_count)), past, *taps, np.nan_to_num(desired)[None]], is_valid)
    reductions = np.abs(factor[1 + len(past) :, -1]) ** 2
    penalty = _ONSET_TAP_PENALTY * input_count * (reductions[-1] / is_valid.sum() + 1e-20)
    scores = np.cumsum(reductions[:-1].reshape(-1, input_count).sum(axis=1) - penalty)
    return min(high - 1 - int(scores.argmax()), peak_lag)

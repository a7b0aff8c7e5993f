"""The offline search for the lags at which the references reach the primary.

The generalised cross-correlation (Knapp and Carter 1976) is computed by overlap-save, from block spectra of the
references that all channels and estimators share.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from widrow.kernels.cross_spectra import add_cross_spectra, fill_scores, flatten_cross_spectra, transform_frames
from widrow.kernels.fft import MIN_BIN_COUNT, compute_bin_frequencies, compute_twiddles
from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.spectra import smooth_periodogram, sum_blocks, to_single
from widrow.tasks.cancellation.taps import DelayWindow
from widrow.validation import Array

# The lags searched: the larger of the first two limits, but at most 1/4 of the samples.
_MAX_LAG_SECONDS = 2
_DEFAULT_MAX_LAG_SAMPLES = 2048
_MIN_SAMPLES_PER_LAG = 4

_FRAME_TO_LAG_RATIO = 4  # at least; a longer frame wastes less on overlap, but costs more for each inverse transform
_DELAY_PENALTY_FRACTION = 0.03  # of a score, per unit of log(1 + |lag|); a periodic reference fits at many lags
_PEAK_WIDTHS = (1, 4, 16, 64, 256)  # samples
_PEAK_WIDTH_EXPONENT = 0.75  # less than 1 because neighbouring lags are correlated
_MIN_PEAK_LOG_EVIDENCE = 30.0
_MIN_SQUARED_CORRELATION = 0.1  # for a correlation to count without whitening

_RESPONSE_BLOCK_SIZE = 128  # lags
_MIN_RESPONSE_BLOCK_COUNT = 8
_STD_PER_MEDIAN_DEVIATION = 1.48  # for a Gaussian
_FLOOR_UNCERTAINTY_BLOCKS = 8  # a floor estimated from this many blocks may be out by its own size
_RESPONSE_THRESHOLD_STDS = 2.0  # above the floor, for a block to count as part of a response
_MIN_RESPONSE_STDS = 12.0  # the sum over its blocks
_DIFFUSE_PEAK_FRACTION = 0.6  # of that sum, in the strongest block


def get_max_lag(sample_count: int, fs: float | None) -> int:
    """Return the largest absolute lag to search, in samples."""
    return min(sample_count // _MIN_SAMPLES_PER_LAG, max(int(_MAX_LAG_SECONDS * (fs or 0)), _DEFAULT_MAX_LAG_SAMPLES))


def _compute_median(values: Array) -> float:
    """Return the upper median; `np.median` takes ten times as long on short arrays."""
    return float(np.sort(values)[len(values) // 2])


@kernel
def _find_best_interval(scores: Array, max_width: int, noise_floor: float) -> tuple[int, int, float]:
    """Return the first index, the width and the log evidence of the most significant interval; width 0 if none."""
    cumulative_scores = np.zeros(len(scores) + 1)
    total = 0.0
    for index, score in enumerate(scores):
        total += score
        cumulative_scores[index + 1] = total
    best = 0, 0, _MIN_PEAK_LOG_EVIDENCE
    for width in _PEAK_WIDTHS:
        if width > min(len(scores), max_width):
            break
        start, best_sum = 0, 0.0
        for index in range(len(scores) + 1 - width):
            interval_sum = cumulative_scores[np.uint64(index + width)] - cumulative_scores[index]
            if interval_sum > best_sum:
                start, best_sum = index, interval_sum
        variance_ratio = max(best_sum / width / noise_floor, 1.0)
        log_evidence = width**_PEAK_WIDTH_EXPONENT * (variance_ratio - 1 - math.log(variance_ratio))
        if log_evidence > best[2]:
            best = start, width, log_evidence
    return best


def _split_parts(samples: Array) -> Array:
    """Return single-precision `samples` with an axis for the real and any imaginary part, before the last axis."""
    samples = to_single(samples)
    return np.stack([samples.real, samples.imag], -2) if samples.dtype.kind == "c" else samples[..., np.newaxis, :]


class LagSearch:
    """Correlates signals with circular references of shape (references, samples), at lags up to `max_lag`."""

    def __init__(self, references: Array, max_lag: int) -> None:
        reference_count, length = references.shape
        self.max_lag = max_lag
        self._is_complex = references.dtype.kind == "c"
        min_frame_length = min(length + 2 * max_lag, _FRAME_TO_LAG_RATIO * max_lag)
        self._frame_length = max(1 << (min_frame_length - 1).bit_length(), 2 * MIN_BIN_COUNT)
        self._hop = self._frame_length - 2 * max_lag
        bin_count = self._frame_length if self._is_complex else self._frame_length // 2
        self._twiddles = compute_twiddles(bin_count).astype(np.float32)
        frequencies = -compute_bin_frequencies(bin_count) / (2 * np.pi)  # in cycles per sample, as in a DFT
        self._frequencies = frequencies % 1 if self._is_complex else np.abs(frequencies)

        frame_count = -(-length // self._hop)
        # A reference's frame starts `max_lag` early, so index 0 of a correlation is at that lag.
        lines = np.pad(to_single(references), ((0, 0), (max_lag, max_lag)), "wrap")
        lines = np.pad(lines, ((0, 0), (0, frame_count * self._hop - length)))
        frames = sliding_window_view(lines, self._frame_length, axis=1)[:, :: self._hop].swapaxes(0, 1)
        self._spectra = np.array(_split_parts(frames), order="C").reshape(frame_count, reference_count, -1)
        transform_frames(self._spectra.reshape(-1, 2 * bin_count), self._twiddles)
        powers = np.square(self._spectra).sum(axis=0).reshape(reference_count, 2, -1).sum(axis=1)
        periodograms = powers / (length + frame_count * 2 * max_lag)
        self._psds = np.empty_like(periodograms)
        order = np.argsort(self._frequencies)
        for psd, periodogram in zip(self._psds, periodograms, strict=True):
            psd[order] = smooth_periodogram(periodogram[order], self._frame_length)
        lags = np.arange(-max_lag, max_lag + 1, dtype=np.float32)
        self._lag_weights = 1 - _DELAY_PENALTY_FRACTION * np.log1p(np.abs(lags))

    def compute_scores(self, weighted_innovation: Array, whitening_response: Array) -> Array:
        """Return the squared correlation at each lag in units of its variance, maximised over the references.

        `whitening_response` is the filter that produced the innovation, from one of the two methods below. Each
        reference is filtered by it and then flattened, which gives sharp peaks whatever its spectrum.
        """
        cross_spectra, energy = self._compute_cross_spectra(weighted_innovation)
        variances = np.empty(len(cross_spectra))
        flatten_cross_spectra(cross_spectra, self._psds, whitening_response, variances)
        return self._invert_cross_spectra(cross_spectra, energy * variances)

    def transform_filter(self, coefficients: Array) -> Array:
        """Return the response of an FIR filter, at the bins of a frame."""
        frame = np.zeros((1, self._spectra.shape[2]), np.float32)
        frame.reshape(-1, self._frame_length)[:, : len(coefficients)] = _split_parts(coefficients)
        transform_frames(frame, self._twiddles)
        return frame.ravel()

    def resample_response(self, response: Array, fft_length: int) -> Array:
        """Return a smooth zero-phase response at the bins of a frame, from those of a DFT of `fft_length`."""
        magnitudes = response[(self._frequencies * fft_length).astype(int)]
        return np.concatenate([magnitudes, 0 * magnitudes], dtype=np.float32)

    def find_peak(self, scores: Array, excluded: DelayWindow, max_width: int) -> tuple[DelayWindow | None, float]:
        """Return the interval of lags outside `excluded` with the most significant `scores`, and its log evidence."""
        scores = scores * self._lag_weights
        scores[max(excluded.start + self.max_lag, 0) : max(excluded.stop + self.max_lag, 0)] = 0
        # The mean score of an uncorrelated lag is about the largest of one chi-square for each reference.
        index, width, log_evidence = _find_best_interval(scores, max_width, 1 + math.log(len(self._psds)))
        return DelayWindow(index - self.max_lag, index - self.max_lag + width) if width else None, log_evidence

    def measure_response(self, scores: Array) -> tuple[int, bool]:
        """Return the number of consecutive lags with significant `scores`, and whether no short interval dominates.

        The noise floor is measured, since a periodic reference or a bursty signal raises it everywhere.
        """
        block_scores = scores[: len(scores) // _RESPONSE_BLOCK_SIZE * _RESPONSE_BLOCK_SIZE]
        block_scores = sum_blocks(block_scores, _RESPONSE_BLOCK_SIZE)
        if len(block_scores) < _MIN_RESPONSE_BLOCK_COUNT:
            return 0, False
        # A response is causal, so the lags before its peak show the noise floor, if there are enough of them.
        peak_index = int(block_scores.argmax())
        noise = block_scores[:peak_index] if peak_index >= len(block_scores) // 3 else block_scores
        floor = _compute_median(noise)
        min_std = floor * (math.sqrt(2 / _RESPONSE_BLOCK_SIZE) + _FLOOR_UNCERTAINTY_BLOCKS / len(noise))
        std = max(_STD_PER_MEDIAN_DEVIATION * _compute_median(np.abs(noise - floor)), min_std, 1e-30)
        excess = (block_scores - floor) / std - _RESPONSE_THRESHOLD_STDS
        # The interval with the largest sum (Kadane's algorithm).
        sums = np.concatenate([[0], np.cumsum(excess)])
        stop = int((sums - np.minimum.accumulate(sums)).argmax())
        start = int(sums[: stop + 1].argmin())
        total = sums[stop] - sums[start]
        if total < _MIN_RESPONSE_STDS:
            return 0, False
        return (stop - start) * _RESPONSE_BLOCK_SIZE, bool(excess[start:stop].max() < _DIFFUSE_PEAK_FRACTION * total)

    def find_dominant_lag(self, signal: Array) -> int | None:
        """Return the lag at which `signal` is strongly correlated with a reference before whitening, if there is one.

        Narrowband interference, such as respiration or a tone, is absorbed by a noise model and so hidden by whitening.
        """
        cross_spectra, energy = self._compute_cross_spectra(signal)
        squared_correlations = self._invert_cross_spectra(cross_spectra, np.full(len(self._psds), energy * len(signal)))
        if squared_correlations.max() < _MIN_SQUARED_CORRELATION:
            return None
        return int((squared_correlations * self._lag_weights).argmax()) - self.max_lag

    def _compute_cross_spectra(self, signal: Array) -> tuple[Array, float]:
        """Return the cross-spectrum of `signal` with each reference, and its energy."""
        parts = _split_parts(signal)
        cross_spectra = np.zeros(self._spectra.shape[1:], np.float32)
        add_cross_spectra(parts, self._hop, self._spectra, self._twiddles, cross_spectra)
        return cross_spectra, float(np.vdot(parts, parts))

    def _invert_cross_spectra(self, cross_spectra: Array, variances: Array) -> Array:
        """Return the largest of the references' squared correlations over their `variances`, by increasing lag."""
        scores = np.zeros(2 * self.max_lag + 1, np.float32)
        fill_scores(cross_spectra, variances, self._twiddles, self._is_complex, scores)
        return scores[::-1]

"""Finding a line near a nominal frequency, and the combination of channels in which it is clearest."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg

from widrow.tasks.cancellation.mains import MAX_FREQUENCY_DEVIATION_FRACTION, fold_frequency
from widrow.tasks.cancellation.spectra import abs_squared
from widrow.validation import Array

_FRAME_SECONDS = 2.0
_FRAME_PERIOD_RANGE = (50, 200)
_MIN_FRAMES_PER_SIGNAL = 3
_MAX_FRAME_COUNT = 64
_MIN_USABLE_FRACTION = 0.25  # of a frame's samples
_OVERSAMPLING = 2  # bins for each resolution cell, which is the reciprocal of a frame's duration

_FLOOR_HALF_WIDTH_CELLS = 10
_LINE_HALF_WIDTH_CELLS = 2  # the main lobe of the Hann window
_CANDIDATES_PER_CELL = 16
_MAX_ORDER = 4
_MAX_HARMONIC_CYCLES_PER_SAMPLE = 0.49
_MAX_LONE_ORDER = 3  # a single line of a higher order is not hum
_NARROW_DEVIATION_FRACTION = 0.005  # of the nominal frequency
_STEADY_QUANTILE = 0.25
_QUANTILES = (_STEADY_QUANTILE, 0.5, 0.88)  # of the power over time
_MIN_LOG_EVIDENCE = 14.0
_MIN_ORDER_LOG_EVIDENCE = 6.0
_PILOT_LOG_EVIDENCE = 100.0  # from which the fundamental, whose phase is unambiguous, is the pilot
_MIN_POWER = 1e-16  # for signals of unit variance
_SHRINKAGE_PER_DIMENSION = 0.5  # of a covariance towards its diagonal, over the number of observations


class Line(NamedTuple):
    """A detected source."""

    frequency: float  # of the fundamental, in cycles per sample
    pilot_order: int  # the harmonic from which tracking starts
    log_evidence: float
    spatial_filter: Array  # a weight for each channel


def is_near_nominal(frequency: Any, nominal: float) -> Any:
    """Return whether a line that is not steady may be hum. No equal-tempered note is so near to 50 or 60 Hz."""
    return abs(frequency - nominal) <= _NARROW_DEVIATION_FRACTION * nominal


def get_frame_length(nominal: float, fs: float) -> int:
    """Return the number of samples that resolves a line near `nominal` Hz from its neighbourhood."""
    min_periods, max_periods = _FRAME_PERIOD_RANGE
    return round(fs * min(max(_FRAME_SECONDS, min_periods / nominal), max_periods / nominal))


class Spectrogram:
    """The spectra of evenly spaced frames of the first difference of each channel."""

    def __init__(self, rows: Array, is_valid: Array, edges: Array, frame_length: int) -> None:
        """No frame spans one of `edges`, which include 0 and the sample count."""
        lengths = np.diff(edges)
        typical_length = int(np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf"))
        self.frame_length = length = min(frame_length, typical_length, int(edges[-1]) // _MIN_FRAMES_PER_SIGNAL)
        self.fft_length = _OVERSAMPLING * fft.next_fast_len(length, real=True)
        pieces = itertools.pairwise(edges)
        starts = np.concatenate([np.arange(start, stop - length + 1, length // 2) for start, stop in pieces])
        is_usable = is_valid & np.roll(is_valid, 1)
        usable_counts = np.append(0, np.cumsum(is_usable))
        starts = starts[usable_counts[starts + length] - usable_counts[starts] >= _MIN_USABLE_FRACTION * length]
        starts = starts[:: max(-(-len(starts) // _MAX_FRAME_COUNT), 1)]
        window = np.hanning(length + 1)[1:-1]
        self.spectra = np.empty((len(rows), len(starts), self.fft_length // 2 + 1), np.complex64)
        for index, start in enumerate(starts):
            frame = np.diff(rows[:, start : start + length]) * (window * is_usable[start + 1 : start + length])
            self.spectra[:, index] = fft.rfft(frame.astype(np.float32), self.fft_length)

    def _get_bins(self, frequency: float, half_width_cells: float) -> Array:
        """Return the unfolded indices of the bins around `frequency`, which is in cycles per sample."""
        half_width = round(half_width_cells * self.fft_length / self.frame_length)
        return round(frequency * self.fft_length) + np.arange(-half_width, half_width + 1)

    def _compute_log_evidence(self, candidates: Array) -> Array:
        """Return the evidence for a line at each of `candidates`, of shape (quantiles, channels, candidates).

        It is the Chernoff bound on the probability that noise at the local floor gives such a quantile of power.
        """
        half_width = _OVERSAMPLING * _FLOOR_HALF_WIDTH_CELLS  # in bins
        half_width_cells = np.ptp(candidates) / 2 * self.frame_length + _FLOOR_HALF_WIDTH_CELLS + 2
        bins = self._get_bins(candidates.mean(), half_width_cells)
        powers = abs_squared(self.spectra[..., fold_frequency(bins, self.fft_length)]) + _MIN_POWER
        ranks = np.rint(np.multiply(_QUANTILES, powers.shape[1] - 1)).astype(int)
        log_powers = np.log(np.sort(powers, axis=1)[:, ranks].swapaxes(0, 1), dtype=float)
        floors = np.sort(sliding_window_view(log_powers, 2 * half_width + 1, axis=2))[..., half_width]
        log_ratios = log_powers[..., half_width:-half_width] - floors
        positions = candidates * self.fft_length - bins[half_width]
        # A parabola through three bins locates a peak between them.
        indices = np.rint(positions).astype(int)
        below, center, above = (log_ratios[..., indices + offset] for offset in (-1, 0, 1))
        offsets = positions - indices
        ratios = np.exp(center + offsets * (above - below + offsets * (above + below - 2 * center)) / 2).clip(1)
        tails = (1 - (ranks + 0.5) / powers.shape[1])[:, np.newaxis, np.newaxis]
        divergences = tails * np.log(tails) * (1 - ratios) + (1 - tails) * np.log((1 - tails) / (1 - tails**ratios))
        return np.asarray(powers.shape[1] * divergences.clip(0))

    def detect_line(self, nominal: float) -> Line | None:
        """Return the source whose fundamental is near `nominal` cycles per sample, or None."""
        if not self.spectra.size:
            return None
        cell = 1 / self.frame_length
        # In a short frame, noise alone can move a peak by a fraction of a cell.
        max_deviation = max(MAX_FREQUENCY_DEVIATION_FRACTION * nominal, cell / 4)
        half_count = int(np.ceil(_CANDIDATES_PER_CELL * max_deviation / cell)) + 1
        deviations = np.arange(-half_count, half_count + 1) * max_deviation / (half_count - 1)
        orders = [
            order
            for order in range(1, _MAX_ORDER + 1)
            if order == 1 or order * nominal < _MAX_HARMONIC_CYCLES_PER_SAMPLE
        ]
        evidence = np.stack([self._compute_log_evidence(order * (nominal + deviations)) for order in orders], axis=-1)

        is_narrow = is_near_nominal(nominal + deviations, nominal) | (np.abs(deviations) <= cell / 4)
        is_present = evidence > _MIN_ORDER_LOG_EVIDENCE
        is_steady = (np.array(_QUANTILES) == _STEADY_QUANTILE)[:, np.newaxis, np.newaxis]
        is_series = is_present[..., 0] | (is_present.sum(axis=-1) > 1)
        is_hum = (is_narrow & is_present[..., :_MAX_LONE_ORDER].any(axis=-1)) | (is_series & (is_steady | is_narrow))
        scores = np.log1p(evidence).sum(axis=-1)
        # The flank of a line that is outside the range has no peak within it.
        is_hum &= (scores >= np.roll(scores, 1, -1)) & (scores >= np.roll(scores, -1, -1))
        is_hum[..., [0, -1]] = False
        is_hum &= evidence.sum(axis=-1) > _MIN_LOG_EVIDENCE + np.log(len(self.spectra))
        if not is_hum.any():
            return None
        best = np.unravel_index(np.argmax(scores * is_hum), scores.shape)
        order_evidence = evidence[best]
        pilot_order = 1 if order_evidence[0] > _PILOT_LOG_EVIDENCE else orders[order_evidence.argmax()]
        is_near = np.abs(deviations - deviations[best[2]]) <= cell / pilot_order
        frequency = nominal + deviations[np.argmax(evidence[best[:2]][:, pilot_order - 1] * is_near)]
        return Line(frequency, pilot_order, order_evidence.sum(), self._fit_spatial_filter(pilot_order * frequency))

    def _fit_spatial_filter(self, frequency: float) -> Array:
        """Maximise the ratio of the line's power to that beside it (de Cheveigne and Parra, 2014)."""
        line_bins, all_bins = (
            self._get_bins(frequency, cells) for cells in (_LINE_HALF_WIDTH_CELLS / 2, _FLOOR_HALF_WIDTH_CELLS)
        )
        side_bins = np.setdiff1d(all_bins, self._get_bins(frequency, _LINE_HALF_WIDTH_CELLS))
        line, side = (
            self.spectra[..., fold_frequency(bins, self.fft_length)].astype(complex).reshape(len(self.spectra), -1)
            for bins in (line_bins, side_bins)
        )
        noise_covariance = shrink_covariance((side @ side.conj().T).real, side.shape[1] / _OVERSAMPLING)
        return np.asarray(linalg.eigh((line @ line.conj().T).real, noise_covariance)[1][:, -1])


def shrink_covariance(covariance: Array, observation_count: float) -> Array:
    """Return `covariance` with its diagonal raised, so that its inverse is stable with few observations."""
    variances = np.diag(covariance).real
    loading = _SHRINKAGE_PER_DIMENSION * len(covariance) / observation_count
    return np.asarray(covariance + np.diag(loading * variances + 1e-12 * variances.mean() + 1e-100))

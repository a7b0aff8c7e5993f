"""A matched filter for the QRS complex, after whitening in time and across channels."""

from typing import NamedTuple

import numpy as np
from scipy import signal

from widrow.tasks.cancellation.events.epochs import EPSILON
from widrow.tasks.cancellation.events.noise import Whitener, compute_level, compute_power, fit_spatial_whitener
from widrow.validation import Array

_HALF_WINDOW_SECONDS = 0.09
_BLOCK_SECONDS = 0.03
_AXIS_COUNT = 3  # the heart is nearly a dipole


class Match(NamedTuple):
    """The output of the filter, and the evidence that the beats share a shape."""

    gains: Array  # of the template at each sample
    precision: Array  # of each gain
    z_score: float  # of the median beat, tested against the template of the others
    coherence: float  # the fraction of the beats' excess energy that the template explains


def cut_windows(rows: Array, beats: Array, half_width: int) -> Array:
    """Return the samples about each of `beats`, with shape (..., beats, lags)."""
    return np.asarray(rows.take(beats[:, np.newaxis] + np.arange(-half_width, half_width + 1), axis=-1, mode="clip"))


class MatchedFilter:
    """Filters `rows`, which are high-pass filtered and zero where `is_finite` is False."""

    def __init__(self, rows: Array, is_finite: Array, fs: float) -> None:
        self._rows, self._is_finite, self._has_data, self._fs = rows, is_finite, is_finite.any(axis=0), fs
        self.half_width, self._block_samples = round(_HALF_WINDOW_SECONDS * fs), max(round(_BLOCK_SECONDS * fs), 2)

    def compute_whitened_energy(self) -> Array:
        """Return the energy of the whitened signals relative to their local level, which needs no template."""
        whitened = Whitener(self._rows, self._is_finite, self._fs).whiten(self._rows)
        whitened = fit_spatial_whitener(whitened, self._is_finite, whitened[:, :0]) @ whitened
        power = compute_power(whitened, self._has_data, self._block_samples)
        return np.asarray((power / compute_level(power, self._block_samples)).sum(axis=0))

    def match_beats(self, beats: Array) -> Match:
        """Filter with the median of the windows at `beats`."""
        windows = cut_windows(np.arange(len(self._has_data)), beats, self.half_width)
        whitened = self._whiten_background(windows)
        power = compute_power(whitened, self._has_data, self._block_samples)
        weights = self._has_data / compute_level(power, self._block_samples)
        template = np.median(whitened[:, windows], axis=1)
        sums = np.sum([np.correlate(*rows, "same") for rows in zip(weights * whitened, template, strict=True)], axis=0)
        precision = np.square(template).sum(axis=1, dtype=float) @ weights + EPSILON
        sums, powers = sums * self._has_data, (weights * whitened**2).sum(axis=0)
        explained_energies, beat_energies = sums**2 / precision, powers[windows].sum(axis=1)
        is_background = self._has_data.copy()
        is_background[windows] = False
        background_count = max(np.count_nonzero(is_background), 1)
        variance = explained_energies[is_background].sum() / background_count or 1
        # Each beat is part of the template, which adds its own energy to its output.
        z_scores = (sums[beats] - beat_energies / len(beats)) / np.sqrt(precision[beats] * variance)
        excess_energy = np.median(beat_energies) - windows.shape[1] * powers[is_background].sum() / background_count
        coherence = np.median(explained_energies[beats]) / max(excess_energy, 1)
        return Match(sums / precision, precision / variance, float(np.median(z_scores)), float(coherence))

    def _whiten_background(self, windows: Array) -> Array:
        """Return the beats' principal axes, after whitening what remains without their median."""
        residual = self._rows.copy()
        residual[:, windows] -= np.median(residual[:, windows], axis=1, keepdims=True) * signal.windows.tukey(
            windows.shape[1]
        )
        whitener = Whitener(residual * self._is_finite, self._is_finite, self._fs)
        whitened, residual = (whitener.whiten(rows) * self._is_finite for rows in (self._rows, residual))
        rotation = fit_spatial_whitener(residual, self._is_finite, np.median(whitened[:, windows], axis=1))
        return np.asarray(rotation[:_AXIS_COUNT] @ whitened)

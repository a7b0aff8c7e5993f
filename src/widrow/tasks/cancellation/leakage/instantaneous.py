"""Intermittent interference in sensors that mix their sources without delay, as electrodes do.

Each source is the combination of all channels that has the least power in its own inactive intervals. This is
independent vector extraction with a time-varying Gaussian source model (Scheibler and Ono 2019), started from the
references' envelope. What remains of a source in those intervals is leakage, so only its power above that is removed.

Signals have a row for each channel, the references first. They are near unit scale, and NaN marks a gap.
"""

from copy import replace
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.leakage.envelopes import ENVELOPE_SECONDS, compute_medians, smooth_samples
from widrow.tasks.cancellation.leakage.two_paths import Verdict, count_paths
from widrow.validation import Array

_HIGHPASS_SECONDS = 0.2  # the standard deviation of the moving average that is subtracted
_MIN_GROUP_CORRELATION = 0.1  # with an intermittent reference, for a steady one to be the same kind of sensor
_MAX_MISSING_FRACTION = 0.01  # of a primary's samples, for it to contribute to the sources
_MIN_SAMPLES_PER_CHANNEL = 50
_MAX_FIT_SAMPLES = 2**15
_MIN_EIGENVALUE_FRACTION = 1e-6  # of the largest; an average reference leaves the channels linearly dependent
_ITERATION_COUNT = 12
_WEIGHT_FLOOR_QUANTILE = 0.25
_WEIGHT_FLOOR_FRACTION = 1e-3  # of the mean power
_GATE_QUANTILE = 0.3
_GATE_FACTOR = 3  # times that quantile of a source's power


class InstantaneousLeakage(NamedTuple):
    """The interfering sources `unmixing @ (signals - offsets)`, and their gains to each signal."""

    is_explained: Array  # for each reference, whether the sources replace it
    offsets: Array  # (signals,)
    unmixing: Array  # (sources, signals)
    mixing: Array  # (signals, sources)
    thresholds: Array  # the power of each source below which it is leakage
    fs: float

    @property
    def envelope_samples(self) -> float:
        return ENVELOPE_SECONDS * self.fs

    def get_path(self, channel: int, energy: float) -> Path:
        """Return the gains from the references that give a primary's part of the sources, which has this `energy`."""
        reference_mixing = self.mixing[: len(self.is_explained)] * self.is_explained[:, np.newaxis]
        norms = np.abs(reference_mixing).max(axis=1) + np.finfo(float).tiny
        gains = self.mixing[len(self.is_explained) + channel] @ np.linalg.pinv(reference_mixing / norms[:, np.newaxis])
        shares = (gains / (np.abs(gains).max() or 1)) ** 2
        path = Path.from_response((gains * self.is_explained / norms)[np.newaxis], 0)
        return replace(path, energies=energy * shares / (shares.sum() or 1))

    def extract_sources(self, signals: Array) -> Array:
        """Return the sources before gating. They are zero where a signal that they need is missing."""
        is_used = self.unmixing.any(axis=0)
        unmixing = self.unmixing[:, is_used]
        sources = unmixing @ signals[is_used] - (unmixing @ self.offsets[is_used])[:, np.newaxis]
        return np.asarray(np.nan_to_num(sources))

    def compute_gates(self, powers: Array) -> Array:
        """Return the fraction of each source that is interference, from its local power."""
        thresholds = self.thresholds[:, np.newaxis]
        return np.asarray(1 - thresholds / np.maximum(powers, thresholds))

    def estimate_sources(self, signals: Array) -> Array:
        """Return the interfering part of each source."""
        sources = self.extract_sources(signals)
        return np.asarray(sources * self.compute_gates(smooth_samples(sources**2, self.envelope_samples)))


class InstantaneousFit:
    """Tests and fits the samples at which most signals are present. `is_intermittent` is for each reference."""

    def __init__(self, signals: Array, is_intermittent: Array, fs: float) -> None:
        self._is_intermittent, self._fs, self._reference_count = is_intermittent, fs, len(is_intermittent)
        is_missing = np.isnan(signals)
        references_missing, primaries_missing = np.split(is_missing, [self._reference_count])
        primaries_missing = primaries_missing[~primaries_missing.all(axis=1)]
        is_complete = 2 * primaries_missing.sum(axis=0) < len(primaries_missing)
        is_complete &= ~references_missing[is_intermittent].any(axis=0)
        self.is_feasible = bool(is_complete.sum() >= _MIN_SAMPLES_PER_CHANNEL * (self._reference_count + 1))
        if not self.is_feasible:
            return
        if not is_complete.all():
            signals, is_missing = signals[:, is_complete], is_missing[:, is_complete]
        self._is_missing, self._offsets = is_missing, compute_medians(signals)
        self._centered = np.where(is_missing, 0, signals - self._offsets[:, np.newaxis])
        self._highpassed = self._centered.astype(np.float32)
        self._highpassed -= smooth_samples(self._highpassed, max(_HIGHPASS_SECONDS * fs, 2))
        self._highpassed /= self._highpassed.std(axis=1, keepdims=True) + np.finfo(np.float32).tiny

    def test(self) -> Verdict:
        return count_paths(self._highpassed, self._is_intermittent, self._fs) if self.is_feasible else "inconclusive"

    def fit(self) -> InstantaneousLeakage | None:
        """Return the model, or None if there are too few samples."""
        if not self.is_feasible:
            return None
        centered, envelope_samples = self._centered, ENVELOPE_SECONDS * self._fs
        is_explained = _group_references(self._highpassed[: self._reference_count], self._is_intermittent)
        if not (source_count := int(is_explained.sum())):
            return None
        is_used = centered.any(axis=1) & (self._is_missing.mean(axis=1) <= _MAX_MISSING_FRACTION)
        is_used[: self._reference_count] = is_explained
        # Few samples would let the combination fit the signal of interest.
        is_used &= np.cumsum(is_used) <= centered.shape[1] // _MIN_SAMPLES_PER_CHANNEL
        unmixing = np.zeros((source_count, len(centered)))
        unmixing[:, is_used] = _fit_unmixing(centered[is_used], source_count, envelope_samples)
        unmixing = unmixing[unmixing.any(axis=1)]
        sources = unmixing @ centered
        mixing = (centered @ sources.T) / np.maximum(~self._is_missing @ (sources**2).T, np.finfo(float).tiny)
        powers = smooth_samples(sources**2, envelope_samples)
        thresholds = _GATE_FACTOR * np.quantile(powers, _GATE_QUANTILE, axis=1) + np.finfo(float).eps
        return InstantaneousLeakage(is_explained, self._offsets, unmixing, mixing, thresholds, self._fs)


def _group_references(references: Array, is_intermittent: Array) -> Array:
    """Add to the intermittent references those that share their background, as an inactive eye channel does."""
    signs = np.sign(references)  # so that the active intervals do not dominate
    is_correlated = np.abs(signs @ signs.T) > _MIN_GROUP_CORRELATION * signs.shape[1]
    return np.asarray(is_correlated[:, is_intermittent].any(axis=1))


def _fit_unmixing(signals: Array, reference_count: int, envelope_samples: float) -> Array:
    """Return a row for each reference: the combination of `signals` that gives the next source, by deflation."""
    stride = min(-(-signals.shape[1] // _MAX_FIT_SAMPLES), max(int(envelope_samples), 1))
    signals, envelope_samples = signals[:, ::stride], envelope_samples / stride
    covariance = signals @ signals.T / signals.shape[1]
    scales = np.sqrt(covariance.diagonal())
    variances, axes = np.linalg.eigh(covariance / np.outer(scales, scales))
    is_significant = variances > _MIN_EIGENVALUE_FRACTION * variances[-1]
    whitening = (axes[:, is_significant] / np.sqrt(variances[is_significant])).T / scales
    whitened = (whitening @ signals).astype(np.float32)
    basis = np.eye(len(whitened))  # of the subspace from which no source has been extracted
    unmixing = np.zeros((reference_count, len(signals)))
    for row in unmixing[: len(whitened)]:
        references = (covariance[:reference_count] @ whitening.T @ basis @ basis.T) @ whitened
        power = (references**2 / (references.var(axis=1, keepdims=True) + np.finfo(float).tiny)).mean(axis=0)
        for _ in range(_ITERATION_COUNT):
            envelope = smooth_samples(power.astype(float), envelope_samples)
            floor = np.quantile(envelope, _WEIGHT_FLOOR_QUANTILE) + _WEIGHT_FLOOR_FRACTION * envelope.mean()
            weighted = whitened / np.sqrt(envelope + floor).astype(np.float32)
            directions = basis @ np.linalg.eigh(basis.T @ (weighted @ weighted.T) @ basis)[1]
            power = (directions[:, 0].astype(np.float32) @ whitened) ** 2
        row[:], basis = directions[:, 0] @ whitening, directions[:, 1:]
    return unmixing

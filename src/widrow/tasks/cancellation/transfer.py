"""A correction to an estimate, from the transfer functions between the references and its residual.

The estimators whiten the residual, which leaves their paths poorly determined where it is strong, usually at the lowest
frequencies, and their paths are too short to resolve those. This stage regresses the residual on the references in each
bin of a short-time Fourier transform (Bendat and Piersol, "Random Data", chapter 7), with frames that double in length.
A band is corrected only as far as the fit to the other folds predicts each fold of the recording.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import abs_squared, sum_blocks
from widrow.validation import Array

_DECIMATION_FACTORS = (2, 4, 8, 16, 32, 64, 128)  # each divides a padded length
_FRAME_LENGTH = 256  # decimated samples
_HOP_LENGTH = _FRAME_LENGTH // 4
_BAND_EDGES = np.array([0, 2, 4, 8, 16, 32, 64])  # bins; the anti-aliasing filter attenuates only higher ones
_MIN_VALID_FRACTION = 0.8  # of a frame's samples
_MIN_FRAME_COUNT = 12
_MIN_FRAMES_PER_REFERENCE = 6
_FOLD_COUNT = 8
_INDEPENDENT_FRAME_COUNT = 3  # overlapping frames that count as one observation
_RIDGE_FRACTION = 1e-6
# Of the held-out correlation. About 40 bands are tested, and one that needs correcting makes others more likely to.
_MIN_FIRST_T_STATISTIC = 4.0
_MIN_FIRST_ENERGY_FRACTION = 0.55  # of the band; unrelated rhythms of similar rates have reached 0.42
_MIN_T_STATISTIC = 3.0


def _transform_frames(spectra: Array, padded_length: int, sample_count: int, factor: int) -> Array:
    """Return the low bins of the frames of decimated circular signals, with shape (bins, frames, signals)."""
    length = padded_length // factor
    taper = np.sin(np.pi * np.minimum(np.linspace(1, 0, length // 2 + 1), 0.5)) ** 2
    decimated = fft.irfft((spectra[:, : len(taper)] * taper).astype(np.complex64), length)[:, : sample_count // factor]
    frames = sliding_window_view(decimated, _FRAME_LENGTH, axis=1)[:, ::_HOP_LENGTH]
    window = np.hanning(_FRAME_LENGTH + 1)[:-1].astype(np.float32)
    return np.array(fft.rfft(frames * window)[..., : _BAND_EDGES[-1]].T, complex, order="C")


class TransferFunctions:
    """Fits corrections from real circular references of shape (references, padded length)."""

    def __init__(self, references: Array, sample_count: int) -> None:
        self._lengths = references.shape[1], sample_count
        self._spectra = fft.rfft(references)
        self._get_frames = functools.cache(functools.partial(_transform_frames, self._spectra, *self._lengths))

    def fit_correction(self, primary: StandardizedSignal, interference: Array) -> Path | None:
        """Return the fixed path that explains more of the residual of `interference`, or None."""
        padded_length, sample_count = self._lengths
        spectrum = fft.rfft(primary.fill_gaps(primary.samples - interference))
        correction = None
        for factor in _DECIMATION_FACTORS:
            if sample_count < 2 * _FRAME_LENGTH * factor:
                break
            valid_counts = sum_blocks(primary.is_valid.astype(np.float32), factor)[: sample_count // factor]
            valid_counts = sliding_window_view(valid_counts, _FRAME_LENGTH)[::_HOP_LENGTH].sum(axis=1)
            is_valid = valid_counts >= _MIN_VALID_FRACTION * _FRAME_LENGTH * factor
            if is_valid.sum() < max(_MIN_FRAME_COUNT, _MIN_FRAMES_PER_REFERENCE * len(self._spectra)):
                break
            residual = _transform_frames(spectrum[np.newaxis], *self._lengths, factor)[:, is_valid, 0]
            gains = _fit_gains(self._get_frames(factor)[:, is_valid], residual, is_first=correction is None)
            if gains.any():
                path = _make_path(gains, _FRAME_LENGTH * factor)
                impulses = np.roll(np.pad(path.weights[0].T, ((0, 0), (0, padded_length - path.taps))), path.delay, 1)
                spectrum -= (self._spectra * fft.rfft(impulses)).sum(axis=0)
                correction = correction.add_fixed(path) if correction else path
        return correction


def _fit_gains(references: Array, residual: Array, *, is_first: bool) -> Array:
    """Return the gains (bins, references) from `references` (bins, frames, references) to `residual` (bins, frames)."""
    frame_count, band_widths = residual.shape[1], np.diff(_BAND_EDGES)
    powers = abs_squared(residual) + np.finfo(np.float32).tiny
    band_powers = np.add.reduceat(powers / powers.mean(axis=1, keepdims=True), _BAND_EDGES[:-1])
    # Frames with the primary's own events have little weight.
    local_powers = sliding_window_view(np.pad(band_powers, ((0, 0), (2, 2)), "reflect"), 5, axis=1).mean(axis=2)
    weights = np.repeat(1 / (local_powers + np.median(local_powers, axis=1, keepdims=True)), band_widths, axis=0)

    fold_count = min(_FOLD_COUNT, frame_count // 4)
    folds = [
        slice(fold * frame_count // fold_count, (fold + 1) * frame_count // fold_count) for fold in range(fold_count)
    ]
    adjoints = (references.conj() * weights[..., np.newaxis]).mT
    grams = np.array([adjoints[..., rows] @ references[:, rows] for rows in folds])
    products = np.array([adjoints[..., rows] @ residual[:, rows, np.newaxis] for rows in folds])
    gram, product = grams.sum(axis=0), products.sum(axis=0)
    gram += (_RIDGE_FRACTION * gram + np.finfo(np.float32).tiny) * np.eye(references.shape[2])
    held_out_gains = np.linalg.solve(gram - grams, product - products)
    predictions = np.hstack([references[:, rows] @ gains for rows, gains in zip(folds, held_out_gains, strict=True)])

    weights /= np.vecdot(weights, powers)[:, np.newaxis]
    correlations = np.add.reduceat(weights * (predictions[..., 0].conj() * residual).real, _BAND_EDGES[:-1])
    energies = np.add.reduceat(np.vecdot(weights, abs_squared(predictions[..., 0])), _BAND_EDGES[:-1])
    correlations = np.add.reduceat(correlations, np.arange(0, frame_count, _INDEPENDENT_FRAME_COUNT), axis=1)
    totals = correlations.sum(axis=1)
    t_statistics = totals / (np.linalg.norm(correlations, axis=1) + np.finfo(float).tiny)
    is_significant = t_statistics > _MIN_T_STATISTIC
    shrinkage = np.minimum(np.divide(totals, energies, out=np.zeros_like(totals), where=is_significant), 1)
    is_large = shrinkage * totals > _MIN_FIRST_ENERGY_FRACTION * band_widths
    if is_first and not np.any(is_large & (t_statistics > _MIN_FIRST_T_STATISTIC)):
        shrinkage[:] = 0
    return np.asarray(np.repeat(shrinkage, band_widths)[:, np.newaxis] * np.linalg.solve(gram, product)[..., 0])


def _make_path(gains: Array, tap_count: int) -> Path:
    """Return the two-sided filter whose lowest bins are `gains`, tapered over its outer quarters."""
    taper = np.sin(np.pi * np.minimum(1 - np.abs(np.arange(tap_count) * 2 / tap_count - 1), 0.5)) ** 2
    response = np.roll(fft.irfft(gains, tap_count, axis=0), tap_count // 2, axis=0) * taper[:, np.newaxis]
    return Path.from_response(response, -(tap_count // 2))

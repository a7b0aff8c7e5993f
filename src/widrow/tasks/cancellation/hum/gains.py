"""The gain of each harmonic in each channel, given the source's track."""

import numpy as np
from scipy import linalg, ndimage

from widrow.tasks.cancellation.hum.detection import shrink_covariance
from widrow.tasks.cancellation.hum.smoothing import Trajectory, compute_constant_log_evidence, fit_trajectory
from widrow.tasks.cancellation.hum.track import Track
from widrow.tasks.cancellation.spectra import abs_squared
from widrow.validation import Array

_OVERLAP_ITERATIONS = 4
_MAX_ITERATIONS = 4
_CONVERGED_POWER_RATIO = 0.98  # of the noise after an iteration over that before it
_SLOW_NOISE_RATIO = 1.5  # of the noise's density near a line over its mean, since neighbouring knots share samples
# A gain is shrunk to zero if its chi-squared is within this many standard deviations of that of noise.
_NOISE_STDS = 2.5
_ALIASED_NOISE_STDS = 12
_MAX_SLOW_FRACTION = 0.3  # of a gain; a larger slow residual is a note or an oscillation, and counts as noise
_MAX_VARIATION_POWER_FRACTION = 0.1  # of a harmonic's power
_MIN_LOG_PENALTY = 3
_MIN_VARIATION_LOG_EVIDENCE = 6.0
_LOG_EVIDENCE_PER_CHANNEL = 3.0  # the cost of choosing a direction
_DIRECTION_KNOT_COUNT = 15  # over which the residual is averaged to find the directions of slow variation
_MIN_ENVELOPE_POWER = 1e-4


def subtract_source(rows: Array, track: Track, orders: Array, is_aliased: Array, weights: Array) -> Array:
    """Subtract the source from `rows`. Return each harmonic's power, of shape (orders, rows).

    `weights` are a first estimate of the knots' precisions. An aliased harmonic has constant gains.
    """
    envelope = track.envelope
    # A line beats with its image, so its own weights would favour the nulls, and one step does not converge.
    is_overlapped = track.find_image_overlaps(orders)
    weights = np.where(is_overlapped[:, np.newaxis], track.knots.supports, weights)
    weights = weights * envelope / (weights @ envelope**2 + 1e-300)[:, np.newaxis]
    gains = np.zeros((len(orders), 1, len(rows)), complex)
    # In turn, since an aliased harmonic may overlap a stronger one.
    for indices in (~is_aliased, is_aliased, *[is_overlapped] * _OVERLAP_ITERATIONS):
        if indices.any():
            steps = weights[indices, np.newaxis] @ track.demodulate(rows, orders[indices])
            track.subtract(rows, orders[indices], steps * envelope[:, np.newaxis])
            gains[indices] += steps
    residuals = track.demodulate(rows, orders)
    max_slow_magnitudes = _MAX_SLOW_FRACTION * np.abs(gains)
    noise = track.knots.compute_noise(residuals, max_slow_magnitudes)
    channel_precisions = 1 / (abs_squared(noise).mean(axis=1, keepdims=True) + 1e-300)
    noise_powers = np.vecdot(abs_squared(noise), channel_precisions)
    corrections, powers = np.empty_like(residuals), np.empty((len(orders), len(rows)))
    pending_indices = list(range(len(orders)))
    # Where a gain changes fast, the change is first taken for noise, so such a harmonic is fitted again.
    for _ in range(_MAX_ITERATIONS):
        weights = track.knots.compute_weights(noise_powers)
        for index in pending_indices.copy():
            initial = gains[index] * envelope[:, np.newaxis]
            fitted, is_varying = _fit_harmonic(
                initial + residuals[index], noise[index], weights[index], track, is_aliased[index]
            )
            corrections[index], powers[index] = fitted - initial, abs_squared(fitted).mean(axis=0) / 2
            previous_powers = noise_powers[index].copy()
            if is_varying:
                remainder = residuals[index] - corrections[index]
                noise[index] = track.knots.compute_noise(remainder[np.newaxis], max_slow_magnitudes[index])
                noise_powers[index] = abs_squared(noise[index]) @ channel_precisions[index, 0]
            if noise_powers[index].sum() > _CONVERGED_POWER_RATIO * previous_powers.sum():
                pending_indices.remove(index)
    track.subtract(rows, orders, corrections)
    return powers


def _fit_harmonic(
    observations: Array, noise: Array, weights: Array, track: Track, is_aliased: bool
) -> tuple[Array, bool]:
    """Return the amplitudes, of shape (knots, channels), by generalised least squares, and whether a gain varies."""
    envelope, (knot_count, channel_count) = track.envelope, observations.shape
    covariance = _SLOW_NOISE_RATIO * (noise.T * weights) @ noise.conj() / knot_count
    root = linalg.cholesky(shrink_covariance(covariance, knot_count), lower=True)
    whitened = observations @ linalg.inv(root).T
    precision = weights @ envelope**2 + 1e-300
    gains = (weights * envelope) @ whitened / precision
    power = np.vdot(gains, gains).real
    std_count = _ALIASED_NOISE_STDS if is_aliased else _NOISE_STDS
    noise_power = (channel_count + std_count * channel_count**0.5) / precision
    if power <= noise_power:
        return np.zeros_like(observations), False
    gains *= 1 - noise_power / power
    amplitudes = np.outer(envelope, root @ gains)
    if is_aliased:
        return amplitudes, False
    whitened -= np.outer(envelope, gains)
    variations, directions = _fit_variations(whitened, weights, track, _MAX_VARIATION_POWER_FRACTION * power)
    return amplitudes + variations @ (root @ directions).T, bool(variations.size)


def _fit_variations(residuals: Array, weights: Array, track: Track, max_power: float) -> tuple[Array, Array]:
    """Return the slow components of the spatially white `residuals` that have evidence, and their directions."""
    envelope, (knot_count, channel_count) = track.envelope, residuals.shape
    slow = ndimage.uniform_filter1d(residuals * (weights * envelope)[:, np.newaxis], _DIRECTION_KNOT_COUNT, axis=0)
    slow = slow[:: _DIRECTION_KNOT_COUNT // 3]
    directions = linalg.eigh(slow.T @ slow.conj())[1][:, ::-1]
    min_log_evidence = _MIN_VARIATION_LOG_EVIDENCE + _LOG_EVIDENCE_PER_CHANNEL * channel_count
    variations: dict[int, Array] = {}
    for index, direction in enumerate(directions.T):
        if index > 2 * len(variations):  # the directions are only roughly in order of evidence
            break
        ratios = residuals @ direction.conj() * envelope / (envelope**2 + _MIN_ENVELOPE_POWER)
        values, log_evidence = _fit_variation(ratios, weights * envelope**2, track, max_power)
        if log_evidence > min_log_evidence:
            variations[index] = envelope * values
    return np.reshape(list(variations.values()), (-1, knot_count)).T, directions[:, list(variations)]


def _fit_variation(ratios: Array, weights: Array, track: Track, max_power: float) -> Trajectory:
    """Return the variation of one gain, which may or may not jump at the source's change points."""
    masks = [track.knots.is_connected]
    if not masks[0].all():
        masks.append(np.ones_like(masks[0]))
    candidates = []
    for is_connected in masks:
        values, log_evidence = fit_trajectory(ratios, weights, is_connected, _MIN_LOG_PENALTY)
        if np.var(track.envelope * values) < max_power:
            log_evidence += compute_constant_log_evidence(ratios, weights, is_connected, max_power)
            candidates.append(Trajectory(values, log_evidence))
    return max(candidates, key=lambda trajectory: trajectory.log_evidence, default=Trajectory(ratios, 0))

"""The delay and rotation of a run of decisions, which a low error does not determine.

They are measured against the training symbols, or against the previous run through the channel that both share.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.signals import compute_mean_and_scale
from widrow.validation import Array

# Costs are squared errors, in units of the constellation's squared minimum distance.
_MAX_COMPARED_SYMBOLS = 512
_TIE_COST = 0.1
_MIN_UNAMBIGUOUS_COST = 1.5  # between the two best alignments: more than one symbol differs
_MAX_MISMATCH_FRACTION = 0.25  # of the constellation's power, per training symbol

_CHANNEL_HALF_WIDTH_SYMBOLS = 15
_MIN_CHANNEL_SYMBOLS = 96
MIN_ALIGNED_RUN_SYMBOLS = _MIN_CHANNEL_SYMBOLS + 2 * _CHANNEL_HALF_WIDTH_SYMBOLS
_CHANNEL_WINDOW_RANGE = (256, 2048)  # symbols; within it, twice the length of the interruption
_ZERO_PADDING_FACTOR = 4
_MIN_CHANNEL_CORRELATION = 0.9
_PHASE_TOLERANCE_SIGMAS = 4
# Allowances for phase noise, in radians. After a long interruption, a new burst with a random phase must not pass.
_SHORT_PHASE_TOLERANCE = 0.15
_LONG_PHASE_TOLERANCE = 0.02
_MAX_SHORT_INTERRUPTION_SYMBOLS = 128


class Alignment(NamedTuple):
    """Symbol `k` is `rotation * outputs[k + lag]`."""

    lag: int
    rotation: complex


class _ChannelEstimate(NamedTuple):
    response: Array  # shape (lags, samples per symbol), at the carrier phase of the symbol `center`
    center: float
    frequency: float  # radians per symbol
    frequency_std: float


def align_to_training(soft: Array, training: Array, constellation: Constellation) -> tuple[Alignment | None, bool]:
    """Return the alignment of `soft` that matches `training`, if any, and whether another matches about as well.

    Both are normalised. `training` starts at `soft[lag]`, and of equally good lags the lowest is returned.
    """
    first_index = int(np.isnan(training).argmin())
    template = training[first_index : first_index + _MAX_COMPARED_SYMBOLS]
    is_known = ~np.isnan(template)
    outputs = np.nan_to_num(soft[first_index : first_index + 2 * _MAX_COMPARED_SYMBOLS]).astype(complex)
    outputs = np.pad(outputs, (0, max(len(template) - len(outputs), 0)))
    template = np.nan_to_num(template).astype(complex)
    energies = np.correlate(np.abs(outputs) ** 2, is_known) + np.vdot(template, template).real
    rotations = constellation.symmetries
    costs = energies[:, None] - 2 * (np.correlate(outputs, template)[:, None] * rotations).real
    if costs.min() > _MAX_MISMATCH_FRACTION * is_known.sum():
        return None, False
    costs /= constellation.min_distance**2
    # The training is the first symbols sent, so a later frame with the same preamble is no alternative.
    first_lag = int(np.argmax(costs.min(axis=1) < costs.min() + _MIN_UNAMBIGUOUS_COST))
    costs = costs[: first_lag + len(template) // 2 + 1]
    lag, rotation_index = np.argwhere(costs <= costs.min() + _TIE_COST)[0]
    is_ambiguous = np.count_nonzero(costs < costs.min() + _MIN_UNAMBIGUOUS_COST) > 1
    return Alignment(int(lag), rotations[rotation_index]), bool(is_ambiguous)


def align_to_previous_run(
    rows: Array, decisions: Array, previous_run: range, run: range, constellation: Constellation
) -> Alignment | None:
    """Return the alignment of `run` that gives it the channel of `previous_run`; None if that channel has changed.

    `rows[k]` has the samples of about symbol `decisions[k]`. The carrier is extrapolated across the interruption.
    """
    interruption_length = run.start - previous_run.stop
    window_length = int(np.clip(2 * interruption_length, *_CHANNEL_WINDOW_RANGE))
    before = _estimate_channel(rows, decisions, previous_run[-window_length:])
    after = _estimate_channel(rows, decisions, run[:window_length])
    if not (before and after):
        return None
    correlations = np.sum(
        [np.correlate(*pair, "full") for pair in zip(before.response.T, after.response.T, strict=True)], axis=0
    )
    peak_index = int(np.abs(correlations).argmax())
    peak = complex(correlations[peak_index])
    if abs(peak) <= _MIN_CHANNEL_CORRELATION * np.linalg.norm(before.response) * np.linalg.norm(after.response):
        return None
    distance = after.center - before.center
    precisions = np.array([before.frequency_std, after.frequency_std]).clip(min=1e-12) ** -2
    frequency = np.average([before.frequency, after.frequency], weights=precisions)
    phase_errors = np.abs(np.angle(constellation.symmetries * peak * cmath.exp(1j * frequency * distance)))
    is_short = interruption_length <= _MAX_SHORT_INTERRUPTION_SYMBOLS
    statistical_tolerance = _PHASE_TOLERANCE_SIGMAS * distance / math.sqrt(precisions.sum())
    tolerance = statistical_tolerance + (_SHORT_PHASE_TOLERANCE if is_short else _LONG_PHASE_TOLERANCE)
    # The estimate must be precise enough to tell the rotations apart.
    if phase_errors.min() > tolerance or 2 * statistical_tolerance > math.pi / len(constellation.symmetries):
        return None
    return Alignment(len(after.response) - 1 - peak_index, constellation.symmetries[phase_errors.argmin()])


def _estimate_channel(rows: Array, decisions: Array, window: range) -> _ChannelEstimate | None:
    """Fit the response from the decisions to the samples, and the carrier frequency; None if there are too few."""
    half_width = _CHANNEL_HALF_WIDTH_SYMBOLS
    times = np.arange(window.start + half_width, min(window.stop - half_width, len(rows)))
    regressors = decisions[times[:, None] + np.arange(-half_width, half_width + 1)].astype(complex)
    is_complete = np.isfinite(regressors).all(axis=1) & np.isfinite(rows[times]).all(axis=1)
    if is_complete.sum() < _MIN_CHANNEL_SYMBOLS:
        return None
    times, regressors = times[is_complete], regressors[is_complete]
    mean, scale = compute_mean_and_scale(rows[times].ravel())
    samples = (rows[times] - mean) / scale
    center = float(times.mean())
    frequency = 0.0
    if rows.dtype.kind == "c":
        products = np.zeros((_ZERO_PADDING_FACTOR * len(window), regressors.shape[1]), np.complex64)
        products[times - times[0]] = samples[:, np.abs(samples).sum(axis=0).argmax(), None] * regressors.conj()
        power = np.sum(np.abs(fft.fft(products, axis=0)) ** 2, axis=1)
        frequency = 2 * np.pi * fft.fftfreq(len(power))[power.argmax()]
    derotated = samples * np.exp(-1j * frequency * (times - center))[:, None]
    response = np.linalg.lstsq(regressors, derotated)[0]
    if rows.dtype.kind != "c":
        return _ChannelEstimate(response, center, 0.0, 0.0)
    # One Gauss-Newton step in the frequency.
    fitted = regressors @ response
    gradient = 1j * (times - center)[:, None] * fitted
    gradient -= regressors @ np.linalg.lstsq(regressors, gradient)[0]
    gradient_energy = np.vdot(gradient, gradient).real + 1e-30
    step = np.vdot(gradient, derotated - fitted).real / gradient_energy
    noise_power = np.sum(np.abs(derotated - fitted - step * gradient) ** 2) / (len(times) - regressors.shape[1])
    return _ChannelEstimate(response, center, frequency + step, math.sqrt(noise_power / 2 / gradient_energy))

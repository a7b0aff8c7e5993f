"""Sensor faults: finding them in a segment, and repairing a reference so that a path can be fitted to it.

A suspected fault may be real interference that reaches the primary too. `validate` decides that for each channel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Legendre

from widrow.kernels.lpc import fit_predictor
from widrow.tasks.cancellation.engine import FaultKind
from widrow.tasks.cancellation.spectra import abs_squared, split_blocks
from widrow.tasks.signals import find_runs
from widrow.validation import Array

_MIN_CONSTANT_SAMPLES = 64
_MIN_CONSTANT_SECONDS = 0.1
_MIN_VARYING_FRACTION = 0.1  # of a reference's samples; with fewer, it is a trigger or a square wave
_MIN_SATURATION_STDS = 2  # from the mean of the other samples; a constant nearer to it is silence

_MIN_ORDINARY_RANK = 32  # a difference that this many reach, or 1 in _SAMPLES_PER_JUMP, is ordinary
_SAMPLES_PER_JUMP = 1000
_MIN_JUMP_RATIO = 4  # over the largest ordinary difference
_MIN_JUMP_STDS = 8  # of the differences; a quick test that passes most references
_MAX_GLITCH_SAMPLES = 16  # jumps closer than this are one event
_MAX_STEP_COUNT = 16
_LEVEL_SAMPLES = 4096  # on each side of a splice; several times as long as a blink or a gaze shift

_TREND_BLOCK_COUNT = 64
_MAX_TREND_DEGREE = 3
_MAX_TREND_CHANNEL_COUNT = 8  # primaries examined
_MIN_DRIFT_PROMINENCE = 10  # a reference's `variance_ratio` over that of the primaries
_MIN_NET_DRIFT_FRACTION = 0.8  # of the total variation of a trend
_MIN_PRIMARY_RATIO = 0.3  # assumed for a primary with no trend of its own
_MIN_TREND_VARIANCE_FRACTION = 0.5
_MAX_HIGHER_DEGREE_FRACTION = 0.03  # of a trend's variance; the lowest degree that omits no more is used


class Fault(NamedTuple):
    """A suspected fault. `excess` was subtracted from the reference, or else `rows` were made a gap."""

    kind: FaultKind
    reference_index: int
    rows: slice
    excess: Array | None = None  # for all samples


def get_min_constant_length(fs: float | None) -> int:
    return max(_MIN_CONSTANT_SAMPLES, int(_MIN_CONSTANT_SECONDS * (fs or 0)))


def find_constant_runs(samples: Array, min_length: int) -> list[slice]:
    """Return the runs of at least `min_length` equal samples."""
    subsample = samples[:: min_length // 2]
    if not (subsample[1:] == subsample[:-1]).any():
        return []
    runs = find_runs(samples[1:] == samples[:-1]) + np.array([0, 1])
    return [slice(start, stop) for start, stop in runs[runs[:, 1] - runs[:, 0] >= min_length].tolist()]


class Trend(NamedTuple):
    polynomial: Legendre  # of the sample index
    variance_ratio: float  # of the polynomial over the rest of the signal

    def evaluate(self, sample_count: int) -> Array:
        """Return the trend at each sample, less its mean."""
        values = self.polynomial(np.arange(sample_count))
        return np.asarray(values - values.mean())


def fit_trend(samples: Array) -> Trend | None:
    """Return the polynomial that has most of the variance of `samples`, or None if there is none."""
    if len(samples) < 2 * _TREND_BLOCK_COUNT:
        return None
    blocks = split_blocks(samples, len(samples) // _TREND_BLOCK_COUNT)[:_TREND_BLOCK_COUNT]
    is_finite = np.isfinite(blocks)
    counts = is_finite.sum(axis=1)
    indices = np.flatnonzero(counts > blocks.shape[1] // 2)
    if len(indices) < _TREND_BLOCK_COUNT // 2:
        return None
    values = blocks if is_finite.all() else np.where(is_finite, blocks, 0)
    times, means = (indices + 0.5) * blocks.shape[1], values.sum(axis=1)[indices] / counts[indices]
    variance = np.vdot(values, values).real / counts.sum() - abs(values.sum() / counts.sum()) ** 2
    if means.var() <= _MIN_TREND_VARIANCE_FRACTION * variance:
        return None
    fits = [Legendre.fit(times, means, degree) for degree in range(1, _MAX_TREND_DEGREE + 1)]
    variances = np.array([fit(times).var() for fit in fits])
    if variances[-1] <= _MIN_TREND_VARIANCE_FRACTION * variance:
        return None
    index = int(np.argmax(variances >= (1 - _MAX_HIGHER_DEGREE_FRACTION) * variances[-1]))
    return Trend(fits[index], variances[index] / max(variance - variances[index], np.finfo(float).eps))


def repair_events(samples: Array, index: int, fs: float | None, discontinuities: Sequence[int] = ()) -> list[Fault]:
    """Repair reference `index` in place. `samples` must be near unit scale, with NaN in the gaps."""
    faults = [Fault("saturation", index, rows) for rows in _find_saturation(samples, get_min_constant_length(fs))]
    for fault in faults:
        samples[fault.rows] = np.nan
    return faults + _repair_jumps(samples, index, discontinuities)


def remove_drift(references: Array, trends: dict[int, Trend], primaries: Array) -> list[Fault]:
    """Subtract in place each of the references' `trends` that is far more prominent than the primaries' are."""
    if not trends:
        return []
    sampled = primaries[:: -(-len(primaries) // _MAX_TREND_CHANNEL_COUNT)]
    finite = [np.where(np.isfinite(row), row, np.nan) for row in sampled]
    scaled = [row / np.nanmax(np.abs(row)) for row in finite if np.nan_to_num(row).any()]
    ratios = [trend.variance_ratio if (trend := fit_trend(row)) else 0 for row in scaled]
    faults = []
    for index, trend in trends.items():
        if ratios and trend.variance_ratio > _MIN_DRIFT_PROMINENCE * max(float(np.median(ratios)), _MIN_PRIMARY_RATIO):
            excess = trend.evaluate(references.shape[1])
            if abs(excess[-1] - excess[0]) < _MIN_NET_DRIFT_FRACTION * np.abs(np.diff(excess)).sum():
                continue  # a slow wave
            references[index] -= excess
            faults.append(Fault("drift", index, slice(0, len(excess)), excess))
    return faults


def apply_repairs(references: Array, faults: list[Fault]) -> Array:
    """Return a copy of `references` with only `faults` repaired. A drift must follow its reference's steps."""
    repaired = references.copy()
    for fault in faults:
        if fault.excess is None:
            repaired[fault.reference_index, fault.rows] = np.nan
        elif fault.kind == "step":
            repaired[fault.reference_index] -= fault.excess
        elif trend := fit_trend(repaired[fault.reference_index]):  # the first fit assumed that all steps were faults
            repaired[fault.reference_index] -= trend.evaluate(references.shape[1])
    return repaired


def _find_saturation(samples: Array, min_length: int) -> list[slice]:
    runs = find_constant_runs(samples, min_length)
    if not runs:
        return []
    is_varying = np.isfinite(samples)
    for rows in runs:
        is_varying[rows] = False
    if is_varying.mean() < _MIN_VARYING_FRACTION:
        return []
    mean, std = samples[is_varying].mean(), samples[is_varying].std()
    return [rows for rows in runs if abs(samples[rows.start] - mean) > _MIN_SATURATION_STDS * std]


def _repair_jumps(samples: Array, index: int, discontinuities: Sequence[int]) -> list[Fault]:
    """Remove the few differences that are far larger than all others: glitches return to the level, steps do not."""
    powers = abs_squared(np.diff(samples))
    powers[np.isnan(powers)] = 0
    rank = max(_MIN_ORDINARY_RANK, len(samples) // _SAMPLES_PER_JUMP)
    if len(powers) < 2 * rank or powers.max() <= _MIN_JUMP_STDS**2 * powers.mean():
        return []
    threshold = _MIN_JUMP_RATIO**2 * np.partition(powers, -rank)[-rank]
    jump_indices = np.flatnonzero(powers > threshold)
    splices = np.intersect1d(jump_indices + 1, discontinuities).astype(int).tolist()
    jump_indices = np.setdiff1d(jump_indices, [each - 1 for each in splices if not _is_level_change(samples, each)])
    if not len(jump_indices):
        return []
    faults, step_indices = [], []
    for event in np.split(jump_indices, 1 + np.flatnonzero(np.diff(jump_indices) > _MAX_GLITCH_SAMPLES)):
        # A glitch in the first or last sample has only one jump.
        start = 0 if event[0] < _MAX_GLITCH_SAMPLES else int(event[0]) + 1
        stop = len(samples) if event[-1] >= len(powers) - _MAX_GLITCH_SAMPLES else int(event[-1]) + 1
        if start > 0 and stop < len(samples) and abs(samples[stop] - samples[start - 1]) ** 2 > threshold:
            step_indices.append((start - 1, stop))
        if start < stop:
            faults.append(Fault("glitch", index, slice(start, stop)))
    if len(step_indices) > _MAX_STEP_COUNT:
        return []
    for fault in faults:
        samples[fault.rows] = np.nan
    return _remove_steps(samples, index, step_indices) + faults


def _is_level_change(samples: Array, index: int) -> bool:
    """Return whether the jump before `index` lasts. At a splice it may only be a transient that was cut off."""
    before = np.nanmedian(samples[max(index - _LEVEL_SAMPLES, 0) : index].real)
    after = np.nanmedian(samples[index : index + _LEVEL_SAMPLES].real)
    return bool(2 * abs(after - before) > abs((samples[index] - samples[index - 1]).real))


def _remove_steps(samples: Array, index: int, step_indices: list[tuple[int, int]]) -> list[Fault]:
    """Subtract a step between each pair of samples. Its size is fitted after whitening, which suits any spectrum."""
    if not step_indices:
        return []
    steps = np.arange(len(samples)) >= np.array(step_indices)[:, 1:]
    sizes = np.array([samples[after] - samples[before] for before, after in step_indices])
    samples -= sizes @ steps
    is_finite = np.isfinite(samples)
    polynomial = fit_predictor(samples - samples[is_finite].mean(), is_finite)
    innovation, *whitened = (np.convolve(row, polynomial, "valid") for row in (samples, *steps, np.ones(len(samples))))
    is_complete = np.isfinite(innovation)
    corrections = np.linalg.lstsq(np.transpose(whitened)[is_complete], innovation[is_complete])[0][:-1]
    # Without the samples around a step, only the means would determine it.
    corrections *= [is_complete[max(after - len(polynomial), 0) : after].all() for _, after in step_indices]
    samples -= corrections @ steps
    return [
        Fault("step", index, slice(before, after), size * step)
        for (before, after), size, step in zip(step_indices, sizes + corrections, steps, strict=True)
    ]

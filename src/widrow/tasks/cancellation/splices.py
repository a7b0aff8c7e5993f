"""Offsets that change at a known discontinuity, as those of electrodes do between concatenated recordings."""

import warnings

import numpy as np

from widrow.validation import Array

_WINDOW_SECONDS = 8  # on each side of a splice; the mean of a shorter run, such as an epoch, may be interference
_MIN_WINDOW_SAMPLES = 256
_JUMP_SAMPLES = 16  # on each side, to tell a jump from a drift


def remove_level_changes(signals: list[Array], splices: list[int], fs: float | None) -> list[Array]:
    """Return `signals`, each of shape (samples, channels), without the offset changes at `splices`.

    Each sensor's offset changes independently, so a path cannot explain it. All channels are shifted by means over
    the same windows, which keeps any linear relation between them. The mean of each channel is unchanged.
    """
    sample_count = len(signals[0])
    length = max(round(_WINDOW_SECONDS * (fs or 0)), _MIN_WINDOW_SAMPLES)
    edges = np.array([0, *(index for index in splices if 0 < index < sample_count), sample_count])
    is_long = np.diff(edges) >= length
    corrected = signals
    for index in edges[1:-1][is_long[:-1] & is_long[1:]].tolist():
        changes = [_measure_change(signal[index - length : index + length]) for signal in signals]
        if any(is_step for _, is_step in changes):
            corrected = [signal.copy() for signal in signals] if corrected is signals else corrected
            for signal, (sizes, _) in zip(corrected, changes, strict=True):
                signal[:index] += sizes * (1 - index / sample_count)
                signal[index:] -= sizes * (index / sample_count)
    return corrected


def _measure_change(window: Array) -> tuple[Array, bool]:
    """Return each channel's change of mean between the halves of `window`, and whether any is a step at its centre."""
    before, after = np.split(np.where(np.isfinite(window), window, np.nan), 2)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a half may be all gaps
        sizes = np.nan_to_num(np.nanmean(after, axis=0) - np.nanmean(before, axis=0))
        jumps = np.nanmean(after[:_JUMP_SAMPLES], axis=0) - np.nanmean(before[-_JUMP_SAMPLES:], axis=0)
        spreads = np.maximum(np.nanstd(before, axis=0), np.nanstd(after, axis=0))
    is_drift = 2 * np.abs(jumps) < np.abs(sizes)  # False if a gap hides the jump
    return sizes, bool(np.any((np.abs(sizes) > spreads) & ~is_drift))

"""A signal of one-sided events that leaks into a continuous reference, as a cell's calcium transients do.

The path from the interference is one gain. The events have their own spectrum, so a longer or time-varying filter
separates them in the reference and subtracts them. What it adds to one gain then grows with the events that remain: a
third-order cross-cumulant, which is zero for independent sources (Comon 1994).
"""

import numpy as np

from widrow.tasks.cancellation.spectra import split_blocks
from widrow.validation import Array

_BLOCK_COUNT = 32
_MIN_BLOCK_SAMPLES = 16
_MIN_SKEWNESS = 0.5  # of the primary
_MIN_IMPULSIVE_KURTOSIS = 8.0  # of a reference's differences: 3 for noise, and 16 to 22 for an ECG
_MIN_KURTOSIS_FRACTION = 0.7  # of the primary's; under 0.5 where a cell's transients dominate its neuropil
_MIN_EXCESS_CORRELATION = 0.2  # between the outputs of the gain and of the rest of the filter; a delay lowers it
_MIN_CUMULANT = 0.25  # normalised; 0.37 to 2.8 on two-photon traces
_MIN_POSITIVE_BLOCK_FRACTION = 0.6


def fit_gains(primary: Array, references: Array) -> Array:
    """Return each reference's gain, fitted to first differences so that slow events have little weight."""
    return np.linalg.lstsq(np.diff(references).T, np.diff(primary))[0]


def detect_fitted_transients(primary: Array, references: Array, interference: Array) -> bool:
    """Return whether the fitted `interference` contains the primary's own events. Signals are real and zero-mean."""
    if len(primary) < _BLOCK_COUNT * _MIN_BLOCK_SAMPLES or abs(skewness := _compute_skewness(primary)) < _MIN_SKEWNESS:
        return False
    if _has_impulsive_reference(primary, references):
        return False
    gain_output = fit_gains(primary, references) @ references
    excess, residual = interference - gain_output, primary - interference
    if not (excess.any() and gain_output.any()) or abs(_compute_skewness(gain_output)) > abs(skewness):
        return False
    if excess @ gain_output < _MIN_EXCESS_CORRELATION * np.linalg.norm(excess) * np.linalg.norm(gain_output):
        return False
    products = np.sign(skewness) * (residual**2 - residual.var()) * excess
    block_sums = split_blocks(products, len(products) // _BLOCK_COUNT).sum(axis=1)
    is_large = products.mean() > _MIN_CUMULANT * residual.var() * excess.std()
    return bool(is_large and np.mean(block_sums > 0) >= _MIN_POSITIVE_BLOCK_FRACTION)


def _has_impulsive_reference(primary: Array, references: Array) -> bool:
    """Return whether events dominate a reference, as beats do a chest lead. They are then the interference."""
    primary_kurtosis, *kurtoses = (_compute_kurtosis(np.diff(row)) for row in (primary, *references))
    return max(kurtoses) > max(_MIN_IMPULSIVE_KURTOSIS, _MIN_KURTOSIS_FRACTION * primary_kurtosis)


def _compute_kurtosis(samples: Array) -> float:
    squares = samples * samples
    return float(squares @ squares / len(samples) / (squares.mean() ** 2 or 1))


def _compute_skewness(samples: Array) -> float:
    squares = samples * samples
    return float(squares @ samples / len(samples) / squares.mean() ** 1.5)

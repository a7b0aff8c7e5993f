"""Bayesian linear regression for a term's FIR weights (its shape), with automatic relevance determination (ARD).

See MacKay (1992), "Bayesian interpolation", and Tipping (2001), "Sparse Bayesian learning and the relevance vector
machine". In their notation `prior_variance` is 1 / alpha and `determined_fraction` is gamma.
"""

import functools
from typing import Any, NamedTuple, cast

import numpy as np
from scipy.linalg import get_lapack_funcs

from widrow.tasks.cancellation.spectra import abs_squared
from widrow.validation import Array

_MAX_PRIOR_SNR = 1e11  # prior variance times regressor energy; keeps the system numerically positive definite
_TAPS_PER_SMOOTHING_LAG = 24  # the half-width of the prior's smoothing window grows by one for this many taps


class ShapePosterior(NamedTuple):
    """The Gaussian posterior of a shape. Log likelihoods are in half nats for real signals, in nats for complex."""

    weights: Array  # the posterior mean
    prior_variance: Array  # of each weight
    determined_fraction: Array  # 1 - posterior variance / prior variance, for each weight
    log_evidence: float  # relative to all-zero weights
    kl_divergence: float  # of the posterior from the prior
    relative_error: float  # the expected power of the output error over the power of the output


def compute_posterior(gram: Array, cross_correlation: Array, prior_variance: Array) -> ShapePosterior:
    """Solve the regularised normal equations, where `gram` is X'WX and `cross_correlation` is X'Wy."""
    prior_variance = np.minimum(prior_variance, _MAX_PRIOR_SNR / (gram.diagonal().real.max() + 1e-300))
    prior_std = np.sqrt(prior_variance)
    # The posterior precision matrix of weights / prior_std.
    precision = gram * prior_std * prior_std[:, None]
    precision.flat[:: len(precision) + 1] += 1
    potrf, trtri = cast(Any, get_lapack_funcs(("potrf", "trtri"), (precision,)))
    cholesky_factor = potrf(precision, lower=True)[0]
    log_determinant = 2 * np.log(cholesky_factor.diagonal().real).sum()
    inverse_factor = trtri(cholesky_factor, lower=True)[0]
    whitened_correlation = inverse_factor @ (prior_std * cross_correlation)
    standardized_weights = whitened_correlation @ inverse_factor.conj()
    determined_fraction = np.maximum(1 - abs_squared(inverse_factor).sum(axis=0), 0)
    kl_divergence = abs_squared(standardized_weights).sum() - determined_fraction.sum() + log_determinant
    explained_energy = abs_squared(whitened_correlation).sum()
    relative_error = determined_fraction.sum() / (explained_energy - abs_squared(standardized_weights).sum() + 1e-9)
    return ShapePosterior(
        prior_std * standardized_weights,
        prior_variance,
        determined_fraction,
        float(explained_energy - log_determinant),
        float(kl_divergence),
        float(relative_error),
    )


def _get_smoothing_half_width(tap_count: int) -> int:
    return 1 + tap_count // _TAPS_PER_SMOOTHING_LAG


@functools.cache
def _make_taper(half_width: int) -> Array:
    return np.bartlett(2 * half_width + 3)[1:-1]


def _smooth_over_delays(values: Array, tap_count: int) -> Array:
    half_width = _get_smoothing_half_width(tap_count)
    taper = _make_taper(half_width)
    return np.concatenate([np.convolve(row, taper)[half_width:-half_width] for row in values.reshape(-1, tap_count)])


def fit_shape(
    gram: Array, cross_correlation: Array, tap_count: int, prior_variance: Array | None, iteration_count: int
) -> ShapePosterior:
    """Alternate between the posterior and MacKay's update of the prior, pooled over neighbouring delays."""
    if prior_variance is None:
        reference_energies = gram.diagonal().real.reshape(-1, tap_count).mean(axis=1) + 1e-300
        peak_snr = np.maximum(abs_squared(cross_correlation).reshape(-1, tap_count).max(axis=1) / reference_energies, 1)
        prior_variance = np.repeat(peak_snr / reference_energies, tap_count)
    shape = compute_posterior(gram, cross_correlation, prior_variance)
    for _ in range(iteration_count):
        prior_variance = _smooth_over_delays(abs_squared(shape.weights), tap_count) / (
            _smooth_over_delays(shape.determined_fraction, tap_count) + 1e-9
        )
        shape = compute_posterior(gram, cross_correlation, prior_variance)
    return shape


def compute_overfit_penalty(shape: ShapePosterior, tap_count: int) -> float:
    """Return the approximate upward bias of `shape.log_evidence` from fitting the prior to the same data."""
    return 0.5 * len(shape.weights) / (_get_smoothing_half_width(tap_count) + 1)

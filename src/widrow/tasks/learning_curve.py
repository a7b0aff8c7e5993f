"""The learning curve of LMS and NLMS, predicted from the signals' moments.

This is mean-square analysis under the independence assumption (Widrow et al., 1976, "Stationary and nonstationary
learning characteristics of the LMS adaptive filter"), with measured fourth moments instead of Gaussian ones.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import DivergenceError, WidrowError
from widrow.filters.lms import LMS
from widrow.filters.nlms import NLMS
from widrow.filters.normalized import ENERGY_FLOOR_FRACTION
from widrow.tasks.input_statistics import (
    MAX_ELEMENT_COUNT,
    MAX_WEIGHT_COUNT,
    MIN_EIGENVALUE_RATIO,
    as_input_columns,
    build_regressors,
    max_step,
)
from widrow.tasks.signals import copy_as_double
from widrow.validation import Array, as_signal

_MIN_PEAK_MAGNITUDE = 1e-140  # outside these limits, sums of squares may underflow or overflow
_MAX_PEAK_MAGNITUDE = 1e140
_TRANSIENT_TIME_CONSTANTS = 100  # each mode's transient is truncated after this
_MIN_TRIAL_COUNT = 32  # Monte Carlo trials of the start-up
_MAX_TRIAL_COUNT = 2000


@dataclass(frozen=True, eq=False)
class LearningCurve:
    """The result of `learning_curve`: a filter's predicted convergence.

    Attributes
    ----------
    error_power
        The expected squared error at each sample.
    least_error_power
        The minimum mean squared error, which the Wiener solution attains.
    misadjustment
        The steady-state excess mean squared error, as a fraction of `least_error_power`.
    """

    error_power: Array = field(repr=False)
    least_error_power: float
    misadjustment: float


def learning_curve(filter: LMS | NLMS, x: ArrayLike, d: ArrayLike) -> LearningCurve:
    """Predict the mean learning curve of `LMS` or `NLMS`, from its current weights, on signals like `x` and `d`.

    The signals are assumed to be stationary, and successive regressors to be independent. Their moments are measured,
    so they need not be Gaussian.

    Parameters
    ----------
    filter
        An `LMS` or `NLMS` with no leak, momentum or shape. It is not modified.
    x, d
        Typical input, and the corresponding single-channel desired signal.

    Returns
    -------
    LearningCurve
        `.error_power` has the same length as the signals.

    Raises
    ------
    DivergenceError
        If the filter is expected to diverge.
    """
    if not isinstance(filter, LMS | NLMS) or filter.shape or filter.leak or getattr(filter, "momentum", 0):
        raise WidrowError(
            f"filter is {filter!r}, but only plain LMS and NLMS (no leak, momentum or shape) can be predicted; "
            "use widrow.compare to measure other filters"
        )
    columns, d = as_input_columns(x), as_signal("d", d)
    if d.shape not in ((len(columns),), (len(columns), 1)):
        raise WidrowError(f"d must be one channel with the length of x, {len(columns)} samples; got shape {d.shape}")
    regressors, targets = build_regressors(columns, copy_as_double(d).ravel(), filter.delays, filter._has_bias)
    peak = np.abs(regressors).max()
    if not _MIN_PEAK_MAGNITUDE < peak < _MAX_PEAK_MAGNITUDE:
        raise WidrowError(f"x has a peak magnitude of {peak:.3g}, too large or small to be squared; rescale it")
    if isinstance(filter, NLMS) and filter.safeguards and filter._has_bias:
        regressors[:, -1] = np.sqrt(np.mean(np.abs(regressors[:, :-1]) ** 2))  # NLMS scales its bias input this way
    eigenvalues, eigenvectors = np.linalg.eigh(regressors.conj().T @ regressors / len(regressors))
    is_excited = eigenvalues > MIN_EIGENVALUE_RATIO * eigenvalues[-1]
    eigenvalues, eigenvectors = eigenvalues[is_excited], eigenvectors[:, is_excited]
    rotated = regressors @ eigenvectors
    wiener_weights = targets @ rotated.conj() / len(regressors) / eigenvalues
    min_mse = float(np.sum(np.abs(targets - rotated @ wiener_weights) ** 2) / (len(regressors) - len(eigenvalues)))

    # The vector k of mean-square weight deviations along the eigenvectors follows k <- k - A @ k + min_mse * b,
    # where g = mode_gains, A = 2 diag(E[g]) - E[g g'] and b = E[step_size * g].
    step_sizes = _compute_step_sizes(filter, regressors)
    mode_gains = np.abs(rotated) ** 2 * step_sizes[:, np.newaxis]
    decay_rates, modes = np.linalg.eigh(
        np.diag(2 * mode_gains.mean(axis=0)) - mode_gains.T @ mode_gains / len(regressors)
    )
    if filter.mu and (decay_rates[0] <= 0 or decay_rates[-1] >= 2):
        safe_mu = 1.0 if isinstance(filter, NLMS) else max_step(x, delays=filter.delays, bias=filter._has_bias)
        raise DivergenceError(f"{filter!r} is expected to diverge; use mu={safe_mu:.2g} or less", safe_mu=safe_mu)
    decay_rates = np.maximum(decay_rates, 1e-300)
    mode_powers = eigenvalues @ modes
    steady_state = step_sizes @ mode_gains / len(regressors) @ modes / decay_rates
    misadjustment = float(mode_powers @ steady_state)

    startup_curve, weights = _simulate_startup(
        filter, columns, eigenvectors @ wiener_weights, min_mse, regressors[0, -1]
    )
    deviations = np.mean(np.abs(weights @ eigenvectors.conj() - wiener_weights) ** 2, axis=0)
    curve = np.full(len(d) - len(startup_curve), min_mse * (1 + misadjustment))
    for amplitude, rate in zip(mode_powers * (deviations @ modes - min_mse * steady_state), decay_rates, strict=True):
        transient_length = int(min(len(curve), _TRANSIENT_TIME_CONSTANTS / min(rate, 2 - rate)))
        curve[:transient_length] += amplitude * (1 - rate) ** np.arange(transient_length)
    return LearningCurve(np.append(startup_curve, np.maximum(curve, min_mse)), min_mse, misadjustment)


def _compute_step_sizes(filter: LMS | NLMS, regressors: Array) -> Array:
    """Return the effective step size for each row of `regressors`."""
    if isinstance(filter, LMS):
        return np.full(len(regressors), filter.mu)
    energies = (np.abs(regressors) ** 2).sum(axis=1)
    energy_floor = max(filter.eps, ENERGY_FLOOR_FRACTION * energies.mean() if filter.safeguards else 0.0, 1e-300)
    return np.asarray(filter.mu / (energy_floor + energies))


def _simulate_startup(
    filter: LMS | NLMS, columns: Array, wiener_weights: Array, min_mse: float, bias_input: Any
) -> tuple[Array, Array]:
    """Return the mean squared errors while a new filter's delay line fills, and each trial's final weights.

    The theory assumes a full delay line, and NLMS has a larger effective step size until then.
    """
    delays = filter.delays
    input_weight_count = filter.taps * columns.shape[1]
    initial_weights = np.zeros_like(wiener_weights, np.result_type(wiener_weights, filter.weights))
    if filter.weights.any():
        if filter.weights.size != input_weight_count:
            raise WidrowError(
                f"filter.weights has shape {filter.weights.shape}, which does not match the channels of x; "
                "call filter.reset()"
            )
        initial_weights[:input_weight_count] = filter.weights.ravel()
    if filter._has_bias:
        initial_weights[-1] = filter.bias / bias_input
    startup_length = 0 if filter._runner else min(int(delays.max()), 2 * MAX_WEIGHT_COUNT)
    rng = np.random.default_rng(0)
    trial_count = int(
        np.clip(MAX_ELEMENT_COUNT // (len(wiener_weights) * startup_length + 1), _MIN_TRIAL_COUNT, _MAX_TRIAL_COUNT)
    )
    start_indices = rng.integers(len(columns) - startup_length, size=(trial_count, 1))
    weights = np.tile(initial_weights, (trial_count, 1))
    regressors = np.full(weights.shape, bias_input)
    error_powers = np.empty(startup_length)
    for n in range(startup_length):
        samples = columns[start_indices + np.maximum(n - delays, 0)]
        is_available = np.isfinite(samples) & (delays <= n)[:, None]
        regressors[:, :input_weight_count] = np.where(is_available, samples, 0).reshape(trial_count, -1)
        excess_errors = np.sum(regressors * (wiener_weights - weights), axis=1)
        error_powers[n] = min_mse + np.mean(np.abs(excess_errors) ** 2)
        errors = excess_errors + np.sqrt(min_mse) * rng.standard_normal(trial_count)
        weights += (_compute_step_sizes(filter, regressors) * errors)[:, np.newaxis] * regressors.conj()
    return error_powers, weights

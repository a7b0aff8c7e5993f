"""`cancel` compared with dense Bayesian estimators that are given the true model of each scene."""

import numpy as np
import pytest
from cancellation.mixtures import AUDIO_RATE, IMPULSE_RESPONSE
from scipy import linalg, signal

import widrow
from widrow.tasks.cancellation.fixed import gain


def compute_excess_error_db(actual, expected, truth):
    return 10 * np.log10(np.var(actual - truth) / np.var(expected - truth))


def smooth_gain_densely(primary, reference, filtered_reference, gain_covariance, noise_covariance):
    """Return the posterior mean of an unknown fixed path's output plus `gain * filtered_reference`."""
    tap_matrix = widrow.lag(reference, len(IMPULSE_RESPONSE))
    covariance = tap_matrix @ tap_matrix.T + np.outer(filtered_reference, filtered_reference) * gain_covariance
    return covariance @ linalg.solve(covariance + noise_covariance, primary, assume_a="pos")


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["the gain tracker", "the path smoother"])
def test_estimator_approaches_dense_posterior_of_random_walk_gain(method, seed, monkeypatch):
    if method == "the path smoother":
        monkeypatch.setattr(gain, "estimate_interference", lambda *args: None)
    rng, times = np.random.default_rng(seed), np.arange(2000)
    step_std, noise_std, pole = 0.01, 0.3, 0.7
    reference = rng.standard_normal(len(times))
    filtered_reference = signal.lfilter(IMPULSE_RESPONSE, 1, reference)
    interference = (1 + step_std * rng.standard_normal(len(times)).cumsum()) * filtered_reference
    primary = interference + signal.lfilter([noise_std], [1, -pole], rng.standard_normal(len(times)))
    gain_covariance = step_std**2 * np.minimum.outer(times, times)
    noise_covariance = linalg.toeplitz(noise_std**2 * pole**times / (1 - pole**2))
    expected = smooth_gain_densely(primary, reference, filtered_reference, gain_covariance, noise_covariance)

    result = widrow.cancel(primary, reference)
    assert result.report.method == method
    # The reference knows the shape, the number of taps and both covariances.
    assert compute_excess_error_db(result.interference, expected, interference) < 4


def solve_wiener_hopf(primary, reference, prior_variances, noise_variance):
    """Return the posterior mean of a fixed response with independent Gaussian taps. `reference` ends in silence."""
    autocorrelation, cross_correlation = (
        signal.correlate(each, reference)[len(reference) - 1 :][: len(prior_variances)] for each in (reference, primary)
    )
    precision = linalg.toeplitz(autocorrelation) + np.diag(noise_variance / prior_variances)
    return linalg.solve(precision, cross_correlation, assume_a="pos")


@pytest.mark.parametrize("seed", range(3))
def test_echo_canceller_approaches_dense_posterior_of_room_response(seed):
    rng, sample_count, noise_std = np.random.default_rng(seed), 5 * AUDIO_RATE, 0.1
    prior_variances = np.exp(-np.arange(1500) / 250) / 250
    response = np.sqrt(prior_variances) * rng.standard_normal(len(prior_variances))
    reference = np.pad(rng.standard_normal(sample_count - len(response)), (0, len(response)))
    echo = signal.fftconvolve(reference, response)[:sample_count]
    primary = echo + noise_std * rng.standard_normal(sample_count)
    expected = signal.fftconvolve(reference, solve_wiener_hopf(primary, reference, prior_variances, noise_std**2))

    result = widrow.cancel(primary, reference, fs=AUDIO_RATE)
    assert result.report.method == "the echo canceller"
    # The error is proportional to the number of taps, which only the reference knows.
    max_excess_db = 2 + 10 * np.log10(result.taps / len(response))
    assert compute_excess_error_db(result.interference, expected[:sample_count], echo) < max_excess_db

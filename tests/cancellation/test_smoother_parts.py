"""The smoother's fast algorithms, compared with the equivalent dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from widrow.kernels.lpc import interpolate_gaps
from widrow.tasks.cancellation.gains.model import GainModel, GainSmoother
from widrow.tasks.cancellation.smoother.references import cache_tap_matrices
from widrow.tasks.cancellation.smoother.shapes import compute_posterior
from widrow.tasks.cancellation.spectra import compute_spectrum
from widrow.tasks.cancellation.taps import DelayWindow


@pytest.mark.parametrize(
    ("window", "tolerance"), [(DelayWindow(-3, 8), 1e-12), (DelayWindow.from_gaussian_taps(20, 5, 16), 0.01)]
)
@pytest.mark.parametrize("complex_basis", [[1, 0], [1, 1j]])
def test_tap_matrix_products_match_dense_matrix(window, tolerance, complex_basis, rng):
    signals = rng.standard_normal((2, 1024, 2)) @ complex_basis
    target = rng.standard_normal((1024, 2)) @ complex_basis
    delayed = np.array([np.roll(signals, delay, axis=1) for delay in range(window.start, window.stop)])
    dense_matrix = np.column_stack(
        [
            np.einsum("kr,krn->n", window.to_impulse_response(unit_vector), delayed)
            for unit_vector in np.eye(2 * window.tap_count)
        ]
    )
    tap_matrix = cache_tap_matrices(signals, compute_spectrum(signals))(window)
    block_weights = 1 + rng.random(128) / 4
    weights = target[: dense_matrix.shape[1]]
    for actual, expected in [
        (tap_matrix.compute_output(weights), dense_matrix @ weights),
        (tap_matrix.correlate_signal(target), dense_matrix.conj().T @ target),
        (tap_matrix.compute_gram(block_weights), dense_matrix.conj().T * np.repeat(block_weights, 8) @ dense_matrix),
    ]:
        assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())


def compute_gaussian_log_evidence(covariance, target):
    return target @ target - target @ np.linalg.solve(covariance, target) - np.linalg.slogdet(covariance)[1]


def test_shape_posterior_matches_dense_gaussian_posterior(rng):
    regressors = rng.standard_normal((30, 4))
    target = rng.standard_normal(30)
    prior_variance = rng.random(4)
    shape = compute_posterior(regressors.T @ regressors, regressors.T @ target, prior_variance)
    covariance = np.eye(30) + regressors * prior_variance @ regressors.T
    assert_allclose(shape.weights, prior_variance * (regressors.T @ np.linalg.solve(covariance, target)))
    assert shape.log_evidence == pytest.approx(compute_gaussian_log_evidence(covariance, target))


def test_kalman_smoother_matches_dense_gaussian_posterior(rng):
    regressor = 1 + rng.random(40)
    target = rng.standard_normal(40)
    times = np.arange(40)
    smoother = GainSmoother(regressor**2, regressor * target, 3.0)
    process_noise = 1 / (25 * np.mean(regressor**2))
    prior_covariance = 3 + process_noise * (1 + np.minimum.outer(times, times))
    covariance = np.eye(40) + regressor * prior_covariance * regressor[:, None]
    posterior = smoother.compute_posterior(GainModel(1, 5))
    smoothing_matrix = prior_covariance * regressor @ np.linalg.inv(covariance)
    assert_allclose(posterior.mean, smoothing_matrix @ target)
    assert_allclose(posterior.variance, np.diag(prior_covariance - smoothing_matrix * regressor @ prior_covariance))
    assert posterior.log_evidence == pytest.approx(compute_gaussian_log_evidence(covariance, target))


def test_interpolate_gaps_reconstructs_tone():
    tone = np.sin(0.7 * np.arange(4000))
    is_valid = np.ones(4000, bool)
    is_valid[2000:2003] = is_valid[3700:] = False
    assert_allclose(interpolate_gaps(tone * is_valid, is_valid)[1990:2010], tone[1990:2010], atol=0.05)
    assert_allclose(interpolate_gaps(tone * is_valid, is_valid)[3700:3710], tone[3700:3710], atol=0.05)


def test_interpolate_gaps_extrapolates_exactly_periodic_signal():
    pattern = np.tile([-1.75, -0.75, 2.25, 0.25], 650)
    is_valid = np.arange(2600) < 1600
    assert_allclose(interpolate_gaps(pattern * is_valid, is_valid), pattern, atol=0.02)

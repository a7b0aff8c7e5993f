"""The fixed-path estimator and the lag search, compared with dense linear algebra."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, signal

import widrow
from widrow.kernels.regression import solve_best_prefix
from widrow.tasks.cancellation.align import LagSearch
from widrow.tasks.cancellation.delay_lines import DelayLines
from widrow.tasks.cancellation.taps import DelayWindow

real_and_complex = pytest.mark.parametrize("basis", [[1, 0], [1, 1j]], ids=["real", "complex"])


def build_tap_matrix(signals, delays):
    return np.concatenate([np.roll(signals, delay, axis=1) for delay in delays]).T


@real_and_complex
@pytest.mark.parametrize("seed", range(3))
def test_cancel_matches_generalized_least_squares_with_true_noise_model(basis, seed):
    rng = np.random.default_rng(seed)
    polynomial = np.array([1, -0.6 * basis[1] or -0.6])
    noise = signal.lfilter([1], polynomial, rng.standard_normal((40_000, 2)) @ basis)
    references = signal.lfilter([1, 0.5], 1, rng.standard_normal((2, 40_000, 2)) @ basis)
    tap_matrix = build_tap_matrix(references, range(300, 304))
    true_weights = rng.uniform(1, 2, (8, 2)) @ basis
    primary = noise + tap_matrix @ true_weights
    whitened_taps, whitened_primary = (signal.lfilter(polynomial, 1, each, axis=0) for each in (tap_matrix, primary))
    expected = np.linalg.lstsq(whitened_taps[400:], whitened_primary[400:])[0]

    result = widrow.cancel(primary, references.T)
    assert result.report.method == "the fixed-path estimator"
    actual = result.path.weights[0, 300 - result.delay :][:4].ravel()
    assert np.linalg.norm(actual - expected) < np.linalg.norm(expected - true_weights)


@real_and_complex
def test_delay_line_products_match_dense_matrix(basis, rng):
    signals, target = rng.standard_normal((2, 1024, 2)) @ basis, rng.standard_normal((1024, 2)) @ basis
    window, prefilter, weights = DelayWindow(-3, 18), target[:3], target[:42]
    lines, dense = DelayLines(signals, 1024, 100), build_tap_matrix(signals, range(-3, 18))
    filtered = sum(coefficient * np.roll(dense, lag, axis=0) for lag, coefficient in enumerate(prefilter))
    blocks = target.reshape(4, -1).astype(np.result_type(1j if basis[1] else 1.0, np.float32))
    for actual, expected in [
        (lines.filter_references(window, weights.reshape(21, 2), is_single=False), dense @ weights),
        (lines.correlate_blocks(blocks, window, 0).sum(axis=1), dense.conj().T @ target),
        (lines.compute_gram(21, prefilter, 1.0), filtered.conj().T @ filtered / 1024),
        (lines.get_exact_gram(window, 100, 500, 0)[0], dense[100:600].conj().T @ dense[100:600]),
    ]:
        assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


@real_and_complex
def test_best_prefix_is_least_squares_fit_of_true_regressors(basis, rng):
    regressors = rng.standard_normal((500, 12, 2)) @ basis
    order = np.arange(12)[::-1].copy()
    target = regressors[:, order[:6]] @ np.arange(1, 7) + 0.5 * rng.standard_normal(500)
    weights = np.empty(12, regressors.dtype)
    gram, right_side = regressors.conj().T @ regressors, regressors.conj().T @ target
    group_count, log_evidence = solve_best_prefix(gram, right_side, order, 2, 1.0, weights)
    assert group_count == 3 and log_evidence > 1000
    assert_allclose(weights[order], np.pad(linalg.lstsq(regressors[:, order[:6]], target)[0], (0, 6)))


@real_and_complex
@pytest.mark.parametrize("lag", [-200, -1, 0, 37, 200])
def test_lag_search_scores_match_direct_correlation(basis, lag, rng):
    reference = rng.standard_normal((1, 8192, 2)) @ basis
    target = 0.5 * np.roll(reference[0], lag) + rng.standard_normal((8192, 2)) @ basis
    search = LagSearch(reference / reference.std(), 200)
    scores = search.compute_scores(target, search.resample_response(np.ones(8192, np.float32), 8192))
    correlations = build_tap_matrix(reference, range(-200, 201)).conj().T @ target
    expected = np.abs(correlations / reference.std() / np.linalg.norm(target)) ** 2
    assert_allclose(np.sqrt(scores), np.sqrt(expected), rtol=0.05, atol=1.5)  # the reference is flattened first
    assert search.find_peak(scores, DelayWindow(0, 0), 256)[0] == DelayWindow(lag, lag + 1)
    assert search.find_dominant_lag(target) == lag

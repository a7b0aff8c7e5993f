"""Algorithm-specific tests for LMS, NLMS and RLS, and tests of `lag`."""

import pickle

import numpy as np
import padasip
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow
from widrow.filters.runner import Runner


def test_lag_returns_zero_padded_delay_line():
    assert_array_equal(widrow.lag([1, 2, 3], taps=2), [[1, 0], [2, 1], [3, 2]])
    assert_array_equal(widrow.lag([[1, 2], [3, 4]], delays=[5, 1])[1], [[0, 0], [1, 2]])


@pytest.mark.parametrize("delays", [[0, 1, 2], [2, 3, 4], [3, 4, 5, 6], [7, 0, 5], [9]])
def test_lag_shifts_series_by_each_delay(delays, rng):
    series = rng.standard_normal((5, 2))
    expected = np.stack([np.pad(series, ((delay, 0), (0, 0)))[:5] for delay in delays], axis=1)
    assert_array_equal(widrow.lag(series, delays=delays), expected)
    assert_array_equal(widrow.lag(series[:, 0], delays=delays), expected[..., 0])
    assert widrow.lag(series[:0], delays=delays).shape == (0, len(delays), 2)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_apply_with_long_filter_matches_direct_convolution(dtype, rng):
    weights, x = (rng.standard_normal((*shape, 2)) @ [1, 1j] for shape in ((300, 2, 3), (9000, 2)))
    weights, x = ((values if dtype[0] == "c" else values.real).astype(dtype) for values in (weights, x))
    x[4000, 1] = np.nan
    fixed_filter = widrow.NLMS(delays=np.arange(5, 605, 2), weights=weights, bias=True)
    fixed_filter.bias = [1, 2, 3]
    expected = (
        np.einsum("nkc,kco->no", np.nan_to_num(widrow.lag(x, delays=fixed_filter.delays)), weights) + fixed_filter.bias
    )
    assert fixed_filter.apply(x).dtype == dtype
    assert_allclose(fixed_filter.apply(x), expected, atol=3e3 * np.finfo(dtype).eps)


def test_core_filters_match_padasip(rng):
    x, d = rng.standard_normal((2, 400))
    for widrow_filter, padasip_filter in [
        (widrow.LMS(9, mu=0.01), padasip.filters.FilterLMS(9, mu=0.01, w="zeros")),
        (widrow.NLMS(9, 0.3, eps=0.01, safeguards=False), padasip.filters.FilterNLMS(9, 0.3, 0.01, w="zeros")),
        (widrow.RLS(9, 0.98, delta=0.1, safeguards=False), padasip.filters.FilterRLS(9, 0.98, 0.1, w="zeros")),
    ]:
        assert_allclose(widrow_filter.adapt(x, d)[1], padasip_filter.run(d, widrow.lag(x, 9))[1], atol=1e-9)


def test_rls_matches_weighted_ridge_regression(rng):
    x, d = rng.standard_normal((2, 3000))
    rls = widrow.RLS(20, 0.97, delta=2, safeguards=False, record_every=1)
    rows = widrow.lag(x, 20)
    rls.adapt(x, d)
    for n in (1, 10, 100, 3000):
        weighted = rows[:n].T * 0.97 ** np.arange(n)[::-1]
        expected = np.linalg.solve(weighted @ rows[:n] + 2 * 0.97**n * np.eye(20), weighted @ d[:n])
        assert_allclose(rls.recorded_weights[n - 1], expected, atol=1e-9)


def test_rls_tracks_phase_drift_of_a_long_tone(rng):
    phase, phase_drift = 0.3 * np.arange(200_000), np.linspace(0, 30, 200_000)
    error = widrow.RLS(21, 0.99).adapt(np.sin(phase), np.sin(phase + phase_drift))[1]
    assert error[-5000:].std() < 0.02


def test_rls_is_invariant_to_per_channel_scaling(rng):
    x = rng.standard_normal((3000, 2))
    d = x @ [1, -2] + 0.1 * rng.standard_normal(3000)
    assert_allclose(widrow.RLS(10).adapt(x * [1e-6, 1e5], d)[1], widrow.RLS(10).adapt(x, d)[1], atol=1e-8)


def test_float32_running_sums_stay_accurate_after_level_drop(rng):
    x = (rng.standard_normal(4000) * np.repeat([1e4, 1e-2], [1234, 2766])).astype("f4")
    d = lfilter([1, 0.5], 1, x).astype("f4") + np.float32(1e-3) * rng.standard_normal(4000, "f4")
    float32_error, float64_error = (
        widrow.NLMS(37, safeguards=False).adapt(x.astype(dtype), d.astype(dtype))[1] for dtype in ("f4", "f8")
    )
    assert_allclose(float32_error[2000:], float64_error[2000:], atol=1e-4)


@pytest.mark.parametrize("momentum", [0, 0.7])
def test_lms_divergence_rolls_back_and_reports_a_stable_step_size(momentum, rng):
    x = rng.standard_normal(6000) * np.repeat([1, 100, 3000], 2000)
    lms = widrow.LMS(16, mu=0.01, momentum=momentum)
    lms.adapt(x[:1000], 0.5 * x[:1000])
    weights_before = lms.weights
    with pytest.raises(widrow.DivergenceError, match=r"sample 10\d\d.*use mu=") as error_info:
        lms.adapt(x[1000:], 0.5 * x[1000:] + rng.standard_normal(5000))
    assert_array_equal(lms.weights, weights_before)
    lms.mu = pickle.loads(pickle.dumps(error_info.value)).safe_mu
    assert np.abs(lms.adapt(x, -x)[1][-100:]).max() < 1


def test_divergence_in_update_restores_last_stable_weights(rng):
    x = rng.standard_normal(20_000)
    lms = widrow.LMS(16, mu=0.01)
    d = 0.5 * x + 0.01 * rng.standard_normal(len(x))
    lms.adapt(x[:2000], d[:2000])
    lms.mu = 0.15
    with pytest.raises(widrow.DivergenceError):
        list(map(lms.update, x, d, strict=True))
    assert np.abs(lms.weights).max() < 2


def test_initial_weights_decay_to_zero_for_zero_desired_signal(rng):
    lms = widrow.LMS(2, mu=0.05, weights=[0, -2])
    lms.adapt(rng.standard_normal(2000), np.zeros(2000))
    assert_allclose(lms.weights, 0, atol=1e-9)


def test_interrupted_adapt_rolls_back(rng, monkeypatch):
    x = rng.standard_normal(200_000)
    nlms = widrow.NLMS(16, weights=np.ones(16))
    run_chunk = Runner._run_chunk

    def run_chunk_then_interrupt(*arguments):
        run_chunk(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(Runner, "_run_chunk", run_chunk_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        nlms.adapt(x, x)
    assert_array_equal(nlms.weights, 1)


def test_adapt_promotes_real_state_to_complex(rng):
    x, d = rng.standard_normal((2, 1000)) + 1j * rng.standard_normal((2, 1000)) * (np.arange(1000) >= 500)
    nlms = widrow.NLMS(16)
    nlms.adapt(x[:500].real, d[:500].real)
    assert_allclose(nlms.adapt(x[500:], d[500:])[1], widrow.NLMS(16).adapt(x, d)[1][500:], atol=1e-9)


def test_apply_uses_initial_weights_before_adaptation(rng):
    x = rng.standard_normal((300, 2))
    fixed_filter = widrow.LMS(delays=[3, 1], mu=0, bias=True, weights=[[1, 2], [3, 4]])
    fixed_filter.bias = 5
    assert_allclose(fixed_filter.apply(x), np.einsum("nkc,kc->n", widrow.lag(x, delays=[3, 1]), [[1, 2], [3, 4]]) + 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: widrow.NLMS(), "either taps"),
        (lambda: widrow.NLMS(0), "taps must be an integer from 1"),
        (lambda: widrow.NLMS(2.5), "not 2.5"),
        (lambda: widrow.NLMS(delays=[1, 1]), "more than once"),
        (lambda: widrow.NLMS(delays=[-1]), "delays"),
        (lambda: widrow.NLMS(4, mu=2), "mu=1 or less"),
        (lambda: widrow.NLMS(4, mu=np.nan), "mu must be"),
        (lambda: widrow.LMS(4), "needs mu"),
        (lambda: widrow.RLS(4, forgetting=0), "forgetting must be a number above 0"),
        (lambda: widrow.RLS(10**5), "at most 4,096 weights"),
        (lambda: widrow.RLS(4).adapt(np.ones((2, 5000)), np.ones(2)), "axis 0"),
        (lambda: widrow.NLMS(4, weights=[1, 2]), "each of 4 taps"),
        (lambda: widrow.NLMS(4).adapt([1, 2], [1]), "2 samples and d has 1"),
        (lambda: widrow.NLMS(4).adapt("a.wav", [1]), "widrow.read"),
        (lambda: widrow.NLMS(4).adapt(*np.full((2, 9), 1e200)), "range of their type"),
        (lambda: widrow.NLMS(4).recorded_weights, "record_every"),
    ],
)
def test_invalid_core_filter_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(widrow.WidrowError, match=message):
        call()


def test_filter_converges_on_float32_input_whose_squares_underflow(rng):
    x = (1e-30 * rng.standard_normal(500)).astype("f4")
    for adaptive_filter in (widrow.NLMS(2), widrow.Bank([widrow.NLMS(2)] * 8)):
        error = adaptive_filter.adapt(x, lfilter(np.float32([1, 0.5]), np.float32([1]), x))[1]
        assert error.dtype == np.float32
        assert_allclose(adaptive_filter.weights.T.reshape(-1, 2)[-1], [1, 0.5], atol=1e-5)


@pytest.mark.parametrize("taps", [16, 256])
@pytest.mark.parametrize("spike", [1e15, np.inf])
def test_spike_affects_only_outputs_within_filter_length(taps, spike):
    x = np.ones(9000, "f4")
    x[5000] = spike
    output = widrow.NLMS(taps, weights=np.ones(taps, "f4")).apply(x)
    assert_allclose(np.delete(output, np.r_[:taps, 5000 : 5000 + taps]), taps, rtol=1e-5)
    assert_allclose(output[5000], spike if spike < np.inf else taps - 1, rtol=1e-5)


def test_lattice_update_rolls_back_on_divergence(rng):
    lattice = widrow.LatticeRLS(4)
    x = rng.standard_normal(200)
    lattice.adapt(x, x)
    lattice.update(0.1, 0.1)
    with pytest.raises(widrow.DivergenceError):
        lattice.update(1.0, 1e200)
    assert_allclose(lattice.update(1.0, 1.0), (1, 0), atol=1e-3)


def test_adapt_rejects_transposed_signals_before_allocating():
    with pytest.raises(widrow.WidrowError, match="time runs along axis 0"):
        widrow.NLMS(8).adapt(np.ones((2, 3000)), np.ones((2, 3000)))

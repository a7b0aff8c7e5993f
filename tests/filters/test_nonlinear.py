"""`Volterra` and `KernelRLS`. test_conformance.py covers the parts of the protocol that do not depend on the terms."""

import itertools
from functools import partial

import numpy as np
import pytest
from filters.family import NONLINEAR_FILTER_FACTORIES, expand_fourier, expand_volterra
from filters.references import make_rls_update, run_reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow
from widrow.basis.fourier import compute_fourier_features

DELAYS = [3, 0, 1]
RLS_SETTINGS = {"forgetting": 0.99, "delta": 0.5}
parametrize_classes = pytest.mark.parametrize("filter_class", [widrow.Volterra, widrow.KernelRLS])
parametrize_factories = pytest.mark.parametrize(
    "make_filter", NONLINEAR_FILTER_FACTORIES.values(), ids=NONLINEAR_FILTER_FACTORIES
)


def simulate_saturating_path(x):
    return np.tanh(lfilter([1, 0.5, -0.2], 1, x))


def compute_residual_db(error, d):
    return 10 * np.log10(np.mean(np.abs(error[-2000:]) ** 2) / np.mean(np.abs(d[-2000:]) ** 2))


@pytest.mark.parametrize("dtype", ["float64", "complex64"])
@pytest.mark.parametrize("kind", ["Volterra", "baseband Volterra", "KernelRLS"])
def test_filter_matches_reference_with_columns_bias_and_gaps(kind, dtype, rng):
    parts = rng.standard_normal((2, 2, 300, 2))
    x, d = (parts[0] + 1j * parts[1] if dtype == "complex64" else parts[0]).astype(dtype)
    x[100, 1] = d[200, 0] = np.nan
    options = RLS_SETTINGS | {"delays": DELAYS, "bias": True, "safeguards": False, "record_every": 50}
    double_x = x.astype(np.promote_types(dtype, float))
    if kind == "KernelRLS":
        adaptive_filter = widrow.KernelRLS(features=20, width=[1, 3], **options)
        error = adaptive_filter.adapt(x, d)[1]
        terms = expand_fourier(double_x, DELAYS, np.array([1, 3]), 20)
    else:
        adaptive_filter = widrow.Volterra(spread=1, baseband="baseband" in kind, **options)
        error = adaptive_filter.adapt(x, d)[1]
        terms = expand_volterra(double_x, adaptive_filter.terms, adaptive_filter.baseband)
    assert error.dtype == adaptive_filter.weights.dtype == dtype
    tolerance = 1e-4 if dtype == "complex64" else 1e-8
    output = adaptive_filter.apply(x)
    for column in range(2):
        errors, weights = run_reference(partial(make_rls_update, **RLS_SETTINGS), terms, d[:, column], [0], bias=True)
        assert_allclose(error[:, column], errors, atol=tolerance)
        assert_allclose(adaptive_filter.recorded_weights[..., column], weights[49::50, :-1], atol=tolerance)
        assert_allclose(output[:, column], np.nan_to_num(terms) @ weights[-1, :-1] + weights[-1, -1], atol=tolerance)
    assert_array_equal(adaptive_filter.impulse_response[DELAYS].reshape(6, 2), adaptive_filter.weights[:6])


@pytest.mark.parametrize("spread", [0, 1, 3])
def test_volterra_has_each_product_within_spread_once(spread):
    expected = [
        term
        for degree in (1, 2, 3)
        for term in itertools.combinations_with_replacement(sorted(DELAYS), degree)
        if max(term) - min(term) <= spread
    ]
    assert sorted(widrow.Volterra(delays=DELAYS, spread=spread).terms) == sorted(expected)


def test_volterra_default_spread_bounds_term_count():
    assert [len(widrow.Volterra(taps).weights) for taps in (8, 21, 100)] == [164, 199, 300]


def test_baseband_volterra_identifies_amplifier(rng):
    x = rng.standard_normal((1000, 2)) @ [1, 1j]
    previous = np.append(0, x[:-1])
    volterra = widrow.Volterra(3, baseband=True)
    volterra.adapt(x, x + 0.3j * previous - 0.1 * x * abs(x) ** 2 + 0.05 * previous * abs(x) ** 2)
    expected = {(0,): 1, (1,): 0.3j, (0, 0, 0): -0.1, (0, 1, 0): 0.05}
    assert_allclose(volterra.weights, [expected.get(term, 0) for term in volterra.terms], atol=1e-3)


def test_fourier_features_approximate_gaussian_kernel(rng):
    points = rng.standard_normal((20, 2, 2)) @ [0.5, 0.5j]
    features = compute_fourier_features(points, 20_000)
    expected = np.exp(-np.sum(np.abs(points[:, None] - points) ** 2, axis=2) / 2)
    assert_allclose(features @ features.T / 10_000, expected, atol=0.04)


@parametrize_classes
@pytest.mark.parametrize("seed", range(3))
def test_default_filter_outperforms_rls_in_any_units(filter_class, seed):
    x, unrelated = np.random.default_rng(seed).uniform(-1, 1, (2, 4000))
    d = simulate_saturating_path(x)
    columns = np.column_stack([x, unrelated])
    error = filter_class(3).adapt(columns, d)[1]
    assert compute_residual_db(error, d) < compute_residual_db(widrow.RLS(3).adapt(x, d)[1], d) - 6
    assert_allclose(filter_class(3).adapt(columns * [1e-9, 1e5], d * 3e4)[1] / 3e4, error, atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_volterra_keeps_weights_after_extrapolation_error(seed):
    x = np.random.default_rng(seed).standard_normal(6000)
    d = simulate_saturating_path(x)
    error = widrow.Volterra(21).adapt(x, d)[1]
    assert np.abs(error).max() <= 2 * np.abs(d).max()
    assert compute_residual_db(error, d) < -14


@parametrize_classes
@pytest.mark.parametrize("disturbance", ["silence", "quiet segment", "quiet start", "fade-in", "tone"])
def test_default_filter_reconverges_without_burst_after_disturbance(filter_class, disturbance, rng):
    white = rng.uniform(-1, 1, 4000)
    prefix = {
        "silence": [white, np.zeros(30_000)],
        "quiet segment": [white, 1e-4 * rng.standard_normal(30_000)],
        "quiet start": [1e-4 * white],
        "fade-in": [white * np.geomspace(1e-12, 1, len(white))],
        "tone": [white, np.sin(0.3 * np.arange(30_000))],
    }[disturbance]
    x = np.concatenate([*prefix, white, white])
    d = simulate_saturating_path(x) + 0.01 * rng.standard_normal(len(x))
    error = filter_class(3).adapt(x, d)[1]
    assert np.abs(error).max() <= 2 * np.abs(d).max()
    assert compute_residual_db(error, d) < -28


def test_kernel_rls_width_ignores_offset_and_spikes_and_follows_rise(rng):
    x = 100 + rng.standard_normal(1000)
    x[[5, 500]] = 1e4
    kernel_rls = widrow.KernelRLS(4, 16)
    kernel_rls.adapt(x, x)
    assert kernel_rls.current_width == pytest.approx(2, rel=0.25)
    kernel_rls.adapt(100 + 10 * rng.standard_normal(300), x[:300])
    assert kernel_rls.current_width == pytest.approx(20, rel=0.5)
    filter_copy = widrow.KernelRLS(4, 16, width=kernel_rls.current_width, weights=kernel_rls.weights)
    assert_allclose(filter_copy.apply(x), kernel_rls.apply(x))


@parametrize_factories
def test_failed_call_is_rolled_back(make_filter, rng):
    x, d = rng.standard_normal((2, 500))
    adaptive_filter = make_filter(21)
    with pytest.raises(widrow.DivergenceError):
        adaptive_filter.adapt(np.append(50 * x, 1e200), np.append(d, 0))
    assert_array_equal(adaptive_filter.adapt(x, d), make_filter(21).adapt(x, d))


@parametrize_factories
def test_filter_resumes_from_fitted_state_and_rejects_wrong_shape(make_filter, rng):
    x = rng.standard_normal(1000)
    d = simulate_saturating_path(x)
    adaptive_filter = make_filter(21, record_every=100)
    adaptive_filter.adapt(x[:700], d[:700])
    state = adaptive_filter._export_state()._replace(checkpoint=None)
    restored_filter = type(adaptive_filter)._from_state(state)
    assert_allclose(restored_filter.adapt(x[700:], d[700:]), adaptive_filter.adapt(x[700:], d[700:]), atol=1e-6)
    assert_allclose(restored_filter.recorded_weights, adaptive_filter.recorded_weights, atol=1e-6)
    with pytest.raises(widrow.WidrowError, match="shape"):
        type(adaptive_filter)._from_state(state._replace(params=state.params | {"taps": 22}))


@parametrize_factories
def test_filter_works_in_bank_cancel_and_plot(make_filter, rng):
    x = rng.uniform(-1, 1, 3000)
    d = simulate_saturating_path(x)
    adaptive_filter = make_filter(21)
    error = adaptive_filter.adapt(x, d)[1]
    bank = widrow.Bank([make_filter(21), widrow.RLS(21)])
    assert_allclose(bank.adapt(x, d)[1][:, 0], error, atol=1e-9)
    assert_allclose(bank.weights[:, 0], adaptive_filter.weights, atol=1e-9)
    assert_allclose(widrow.cancel(d, x, method=make_filter(21)).cleaned, error, atol=1e-6)
    nonlinear_panel = widrow.plot(adaptive_filter, managed=False).axes[2]
    assert_array_equal(nonlinear_panel.lines[0].get_ydata(), adaptive_filter.weights[21:])


@pytest.mark.parametrize(
    ("create_filter", "message"),
    [
        (lambda: widrow.Volterra(4, 0), "order"),
        (lambda: widrow.Volterra(4, spread=-1), "spread"),
        (lambda: widrow.Volterra(64, spread=63), "at most 4,096 terms"),
        (lambda: widrow.Volterra(4, weights=np.ones(4)), r"require \(34,\)"),
        (lambda: widrow.KernelRLS(4, 0), "features"),
        (lambda: widrow.KernelRLS(4, 5000), "at most 4,096 weights"),
        (lambda: widrow.KernelRLS(4, width=0), "width"),
        (lambda: widrow.KernelRLS(4, width=[1, 2]), "width has 2 values"),
    ],
)
def test_filter_rejects_invalid_options(create_filter, message):
    with pytest.raises(widrow.WidrowError, match=message):
        create_filter().adapt([1.0], [1.0])

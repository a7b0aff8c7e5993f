"""Algorithm-specific tests for the filters other than LMS, NLMS and RLS."""

import math

import numpy as np
import padasip
import pytest
from filters.family import SHAPE_CASES, run_filtered_x
from filters.references import run_reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow


def generate_complex_noise(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def compute_power_db(error):
    return 10 * np.log10(np.mean(np.abs(error) ** 2))


@pytest.mark.parametrize(("shape", "imaginary_scale"), [*((shape, 0) for shape in SHAPE_CASES), ("sign-data", 1j)])
def test_error_shape_matches_reference(shape, imaginary_scale, rng):
    case = SHAPE_CASES[shape]
    x, d = rng.standard_normal((2, 700)) + imaginary_scale * rng.standard_normal((2, 700))
    x[300] = d[500] = np.nan
    x[600:630] = 0
    assert_allclose(case.make_filter(21).adapt(x, d)[1], run_reference(case.make_update, x, d, range(21))[0], atol=1e-9)


@pytest.mark.parametrize(
    ("widrow_filter", "padasip_filter"),
    [
        (widrow.LMS(9, 0.01, shape="sign-sign"), padasip.filters.FilterSSLMS(9, 0.01, w="zeros")),
        (widrow.LMS(9, 0.001, shape="least-mean-fourth"), padasip.filters.FilterLMF(9, 0.001, w="zeros")),
        (
            widrow.LMS(9, 0.03, shape="log-cosh", scale=1 / 3),
            padasip.filters.FilterLlncosh(9, 0.01, lambd=3, w="zeros"),
        ),
        (widrow.LMS(9, 0.01, shape="correntropy"), padasip.filters.FilterGMCC(9, 0.01, lambd=0.5, w="zeros")),
        (widrow.GNGD(9, 0.5, eps=2, rho=0.1, safeguards=False), padasip.filters.FilterGNGD(9, 0.5, 2, 0.1, w="zeros")),
        (widrow.VariableStepLMS(9, mu=0.02, rho=1e-5), padasip.filters.FilterVSLMS_Mathews(9, 0.02, 1e-5, w="zeros")),
        (
            widrow.AffineProjection(9, 0.3, eps=0.1, safeguards=False),
            padasip.filters.FilterAP(9, mu=0.3, order=4, ifc=0.1, w="zeros"),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_filter_matches_padasip(widrow_filter, padasip_filter, rng):
    x, d = rng.standard_normal((2, 400))
    assert_allclose(widrow_filter.adapt(x, d)[1], padasip_filter.run(d, widrow.lag(x, 9))[1], atol=1e-9)


def test_automatic_error_scale_rejects_outliers_for_any_units_and_chunking(rng):
    x = rng.standard_normal(8000)
    d = lfilter([1, 0.5], 1, x) + 0.01 * rng.standard_normal(8000) + 30 * (rng.random(8000) < 0.01)
    d[rng.integers(8000, size=20)] = np.nan  # each NaN forces the block kernel to fall back to single samples
    standard_filter = widrow.NLMS(16)
    robust_filter, chunked_filter = (widrow.NLMS(16, shape="correntropy") for _ in range(2))
    standard_filter.adapt(x, d)
    error = robust_filter.adapt(x, d)[1]
    true_weights = np.pad([1, 0.5], (0, 14))
    assert compute_power_db(robust_filter.weights - true_weights) < min(
        -45, compute_power_db(standard_filter.weights - true_weights) - 20
    )
    chunk_errors = [chunked_filter.adapt(1e-6 * x[k : k + 5], 3e4 * d[k : k + 5])[1] for k in range(0, 8000, 5)]
    assert_allclose(np.concatenate(chunk_errors) / 3e4, error, atol=1e-7)


def test_learn_mask_freezes_weights_and_keeps_error_finite(rng):
    x, d = rng.standard_normal((2, 900))
    nlms = widrow.NLMS(16, record_every=100)
    learn = np.arange(900) // 300 != 1
    output, error = nlms.adapt(x, d, learn=learn)
    assert_array_equal(nlms.recorded_weights[2], nlms.recorded_weights[5])
    assert_allclose(output[300:600], lfilter(nlms.recorded_weights[2], 1, x)[300:600], atol=1e-12)
    assert_allclose(output + error, d, atol=1e-12)
    assert np.abs(nlms.weights - nlms.recorded_weights[5]).max() > 0.01


def test_lattice_weights_reproduce_its_output_after_a_tone(rng):
    x = np.append(rng.standard_normal(3000), np.sin(0.3 * np.arange(60_000)))
    lattice = widrow.LatticeRLS(21)
    output = lattice.adapt(x, lfilter([1, 0.5], 1, x) + 0.03 * rng.standard_normal(len(x)))[0]
    assert_allclose(lattice.apply(x)[-100:], output[-100:], atol=0.02)


def test_specialized_filters_outperform_nlms_on_their_target_signals(rng):
    white, noise = rng.standard_normal((2, 3000))
    sparse_path = np.zeros(256)
    colored = lfilter([1], [1, -0.95], white)
    sparse_path[[40, 41, 200]] = 1, -0.5, 0.3
    for specialized_filter, x in ((widrow.ProportionateNLMS(256), white), (widrow.AffineProjection(256), colored)):
        d = lfilter(sparse_path, 1, x) + 1e-4 * noise
        assert (
            compute_power_db(specialized_filter.adapt(x, d)[1][1500:])
            < compute_power_db(widrow.NLMS(256).adapt(x, d)[1][1500:]) - 6
        )
    x, d = np.tile(white, 10), lfilter([1, 0.5], 1, np.tile(white, 10)) + 0.1 * rng.standard_normal(30_000)
    assert (
        compute_power_db(widrow.GNGD(16).adapt(x, d)[1][-5000:])
        < compute_power_db(widrow.NLMS(16, 1).adapt(x, d)[1][-5000:]) - 2
    )


def test_lattice_matches_weighted_ridge_regression(rng):
    x, d = generate_complex_noise(rng, 2, 3000)
    initial_weights = generate_complex_noise(rng, 20)
    lattice = widrow.LatticeRLS(20, 0.97, delta=2, safeguards=False, weights=initial_weights, record_every=1)
    error = lattice.adapt(x, d)[1]
    rows = widrow.lag(x, 20)
    for n in (1, 10, 100, 2999):
        weighted = rows[:n].conj().T * 0.97 ** np.arange(n)[::-1]
        penalty = np.diag(2 * 0.97 ** (n - np.arange(20)))
        expected = np.linalg.solve(weighted @ rows[:n] + penalty, weighted @ d[:n] + penalty @ initial_weights)
        assert_allclose(lattice.recorded_weights[n - 1], expected, atol=1e-9)
        assert_allclose(error[n], d[n] - rows[n] @ expected, atol=1e-9)


def test_lattice_does_not_drift_from_rls(rng):
    x = lfilter([1], [1, -0.99], rng.standard_normal(500_000))
    d = lfilter([1, -0.5], 1, x) + rng.standard_normal(len(x))
    lattice, rls = (
        filter_class(21, 0.99, delta=1, safeguards=False) for filter_class in (widrow.LatticeRLS, widrow.RLS)
    )
    assert_allclose(lattice.adapt(x, d)[1][5000:], rls.adapt(x, d)[1][5000:], atol=1e-8)
    assert_allclose(lattice.weights, rls.weights, atol=1e-8)


def test_lattice_preserves_weights_during_gaps_and_accepts_assignment(rng):
    x, d = rng.standard_normal((2, 600))
    x[300], d[321:400] = np.nan, np.nan
    lattice = widrow.LatticeRLS(21, record_every=100)
    lattice.adapt(x, d)
    assert_allclose(lattice.recorded_weights[3], lattice.recorded_weights[2], atol=1e-10)
    lattice.weights = np.eye(21)[1]
    assert lattice.update(3, np.nan)[0] == pytest.approx(x[-1])


@pytest.mark.parametrize("block", [16, 512])
def test_block_lms_matches_unnormalized_frequency_domain_lms(block, rng):
    x, d = rng.standard_normal((2, 3000))
    time_domain_filter, frequency_domain_filter = (
        widrow.BlockLMS(70, mu=1e-4, block=block),
        widrow.FrequencyDomainLMS(70, 1e-4, block=block, normalize=False),
    )
    assert_allclose(time_domain_filter.adapt(x, d), frequency_domain_filter.adapt(x, d), atol=1e-10)
    assert_allclose(time_domain_filter.weights, frequency_domain_filter.weights, atol=1e-10)


@pytest.mark.parametrize(("delays", "input_shape", "eps"), [(range(12), (), None), ([2, 3, 9], (2,), 0.5)])
def test_filtered_x_matches_reference(delays, input_shape, eps, rng):
    x, d = rng.standard_normal((1500, *input_shape)), rng.standard_normal(1500)
    settings = {"mu": 0.005, "secondary": [0, 1j, 0.3, 0.1], "estimate": [0, 0.9j, 0.2]}
    adaptive_filter = widrow.FilteredXLMS(
        delays=delays, normalize=bool(eps), eps=eps or 0, safeguards=False, **settings
    )
    errors, weights = run_filtered_x(x, d, delays, eps=eps, **settings)
    assert_allclose(adaptive_filter.adapt(x, d)[1], errors, atol=1e-10)
    assert_allclose(adaptive_filter.weights.ravel(), weights, atol=1e-10)


def test_filtered_x_converges_where_standard_lms_diverges(rng):
    x = rng.standard_normal(20_000)
    d = lfilter([0, 0, 0, 1, 0.5], 1, x)
    x[5000] = np.nan
    adaptive_filter = widrow.FilteredXLMS(8, secondary=[0, 0, -1])
    assert compute_power_db(adaptive_filter.adapt(x, d)[1][-1000:]) < -100
    assert_allclose(adaptive_filter.weights[:4], [0, -1, -0.5, 0], atol=1e-6)
    tone = np.sin(0.2 * np.arange(20_000))
    with pytest.raises(widrow.DivergenceError, match="90 degrees"):  # with this estimate it is standard LMS
        widrow.FilteredXLMS(8, 0.01, secondary=[0, 0, -1], estimate=[1], normalize=False).adapt(tone, tone)
    assert np.abs(widrow.FilteredXLMS(8, secondary=[0, 0, -1], estimate=[1]).adapt(tone, tone)[1]).max() < 4


def test_custom_lms_matches_reference_for_closures_with_identical_code(rng):
    def make_clipped_gain(limit):
        return lambda error, energy, mu: mu * min(max(error, -limit), limit) / math.sqrt(1 + energy)

    def make_update(weights, gain):
        return lambda regressor, error: np.add(
            weights, gain(error, regressor @ regressor, 0.05) * regressor, out=weights
        )

    x, d = rng.standard_normal((2, 600), "f4")
    for gain in map(make_clipped_gain, (0.5, 2.0)):
        expected = run_reference(lambda weights, gain=gain: make_update(weights, gain), x, d, range(21))[0]
        assert_allclose(widrow.CustomLMS(21, gain=gain, mu=0.05).adapt(x, d)[1], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: widrow.NLMS(4, shape="sign"), "one of sign-error"),
        (lambda: widrow.NLMS(4, scale=2), "has no effect"),
        (lambda: widrow.LMS(4, 0.1, shape="log-cosh", momentum=0.5), "cannot be combined"),
        (lambda: widrow.NLMS(4).adapt([1, 2], [1, 2], learn=[True]), "each of the 2 samples"),
        (lambda: widrow.NLMS(4).adapt([1, 2], [1, 2], learn=[0.5, 1]), "True or False"),
        (lambda: widrow.AffineProjection(4, order=33), "from 1 to 32"),
        (lambda: widrow.VariableStepLMS(4, mu=1, rho=0, max_mu=0.5), "at most 0.5"),
        (lambda: widrow.LatticeRLS(5000, bias=True).adapt([1], [1]), "one input"),
        (lambda: widrow.LatticeRLS(4).adapt(*np.full((2, 9), 1e200)), "range of their type"),
        (lambda: widrow.FilteredXLMS(4, secondary=[0, 0]), "not all zeros"),
        (lambda: widrow.CustomLMS(4, gain=abs), "Python function"),
        (lambda: widrow.CustomLMS(4, gain=lambda error, energy, mu: "e").adapt([1], [1]), "cannot be compiled"),
    ],
)
def test_invalid_filter_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(widrow.WidrowError, match=message):
        call()

"""`max_step`, `eigenvalue_spread`, `learning_curve` and `compare`, checked against theory and simulation."""

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose
from scipy.linalg import toeplitz
from scipy.signal import lfilter

import widrow

SAMPLE_INDICES = np.arange(20_000)


@pytest.mark.parametrize(
    ("x", "taps", "limit"),
    [
        (1.2 * np.sin(2 * np.pi * SAMPLE_INDICES / 3), 2, 1.389),
        (1.2 * np.sin(2 * np.pi * SAMPLE_INDICES / 3.33) + 0.6 * np.sin(4 * np.pi * SAMPLE_INDICES / 3.33), 11, 0.202),
    ],
)
def test_max_step_is_below_and_within_factor_4_of_stability_limit(x, taps, limit):
    assert limit / 4 < widrow.max_step(x, taps) < limit
    with pytest.raises(widrow.DivergenceError):
        widrow.LMS(taps, 1.1 * limit).adapt(x, np.roll(x, 1))


def test_max_step_is_inverse_peak_energy_and_stable_on_heavy_tailed_input(rng):
    x = lfilter([1], [1, -0.9], rng.standard_t(2, (20_000, 2)), axis=0)
    delays = [0, 1, 2, 9, 7]
    mu = widrow.max_step(x, delays=delays, bias=True)
    assert 1 / mu == pytest.approx(1 + (widrow.lag(x, delays=delays) ** 2).sum(axis=(1, 2)).max())
    lms = widrow.LMS(delays=delays, mu=mu, bias=True, record_every=1)
    lms.adapt(x, x[:, 0])
    distances = ((lms.recorded_weights - np.eye(10)[0].reshape(5, 2)) ** 2).sum(axis=(1, 2)) + lms.recorded_bias**2
    assert (np.diff(distances) <= 1e-12).all()


def test_eigenvalue_spread_matches_autocorrelation_condition_number(rng):
    x = lfilter([1], [1, -0.8], rng.standard_normal(200_000))
    x[50] = np.nan
    assert widrow.eigenvalue_spread(x, 8) == pytest.approx(np.linalg.cond(toeplitz(0.8 ** np.arange(8))), rel=0.05)
    assert widrow.eigenvalue_spread(np.sin(0.3 * SAMPLE_INDICES), 3) == np.inf


@pytest.mark.parametrize("imaginary_scale", [0, 1j])
@pytest.mark.parametrize("pole", [0, 0.7])
@pytest.mark.parametrize(
    "adaptive_filter", [widrow.LMS(16, 0.004), widrow.LMS(16, 0.012), widrow.NLMS(16, 0.2)], ids=repr
)
def test_learning_curve_is_within_1_db_of_simulation(adaptive_filter, pole, imaginary_scale, rng):
    white, noise = rng.standard_normal((2, 6000, 200)) + imaginary_scale * rng.standard_normal((2, 6000, 200))
    x = lfilter([np.sqrt((1 - pole**2) / (1 + abs(imaginary_scale)))], [1, -pole], white, axis=0)
    d = lfilter([1, 0.5, -0.2, 0.1], 1, x, axis=0) + 0.1 * noise
    squared_errors = np.abs(widrow.Bank([adaptive_filter] * 200).adapt(x, d)[1]) ** 2
    concatenated_x = x.T.ravel()[:100_000]
    predicted = widrow.learning_curve(
        adaptive_filter, concatenated_x, lfilter([1, 0.5, -0.2, 0.1], 1, concatenated_x) + 0.1 * noise.ravel()[:100_000]
    )
    ratios = predicted.error_power[:6000].reshape(120, -1).mean(axis=1) / squared_errors.reshape(120, -1).mean(axis=1)
    assert np.abs(10 * np.log10(ratios)).max() < 1
    misadjustment = squared_errors[5000:].mean() / np.mean(np.abs(0.1 * noise[5000:]) ** 2) - 1
    assert abs(10 * np.log10(predicted.misadjustment / misadjustment)) < 1


def test_compare_measures_each_filter_without_modifying_it(rng):
    x = rng.standard_normal(5000)
    d = lfilter([1, 0.5], 1, x) + 0.01 * rng.standard_normal(5000)
    d[100] = np.nan
    filters = [widrow.NLMS(21, 0.1), widrow.NLMS(21, 1), widrow.RLS(21), widrow.LMS(21, 1)]
    result = widrow.compare(filters, x, d)
    assert not filters[0].weights.any()
    assert [trial.name for trial in result] == ["NLMS(mu=0.1)", "NLMS(mu=1)", "RLS", "LMS"]
    assert result.best is result["RLS"]
    assert result[2].settled < 200 < result[0].settled
    assert_allclose(
        result[1].final_db, 10 * np.log10(np.mean(filters[1].adapt(x, d)[1][4000:] ** 2) / np.nanmean(d**2))
    )
    assert "diverged at sample" in str(result).splitlines()[-1]
    figure = widrow.plot(result)
    assert_allclose(figure.axes[0].lines[2].get_ydata(), result[2].curve_db)
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: widrow.max_step(np.zeros(9), 2), "silent"),
        (lambda: widrow.eigenvalue_spread([1, 2, 3], 8), "at least 23 samples"),
        (lambda: widrow.eigenvalue_spread(SAMPLE_INDICES, 2000), "at most 1,024"),
        (lambda: widrow.learning_curve(widrow.RLS(4), SAMPLE_INDICES, SAMPLE_INDICES), "only plain LMS"),
        (lambda: widrow.learning_curve(widrow.LMS(4, 1), SAMPLE_INDICES, SAMPLE_INDICES), "expected to diverge"),
        (lambda: widrow.compare(widrow.RLS(4), SAMPLE_INDICES, SAMPLE_INDICES), "list or a dictionary"),
        (lambda: widrow.compare([widrow.RLS(4)], SAMPLE_INDICES, 0 * SAMPLE_INDICES), "silent"),
    ],
)
def test_invalid_analysis_arguments_raise_descriptive_errors(call, message):
    with pytest.raises(widrow.WidrowError, match=message):
        call()


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_input_whose_squares_overflow_or_underflow_is_handled_or_rejected(rng, scale):
    x = lfilter([1], [1, -0.5], rng.standard_normal(500))
    assert widrow.eigenvalue_spread(scale * x, 4) == pytest.approx(widrow.eigenvalue_spread(x, 4))
    assert widrow.compare([widrow.NLMS(4, mu=0)], x, scale * x).best.name == "NLMS"
    with pytest.raises(widrow.WidrowError, match="to be squared"):
        widrow.max_step(scale * x, 4)
    with pytest.raises(widrow.WidrowError, match="to be squared"):
        widrow.learning_curve(widrow.NLMS(4), scale * x, x)

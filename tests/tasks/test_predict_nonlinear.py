import json

import numpy as np
import pytest
from scipy import signal

import widrow
from widrow.tasks.prediction.forecasting import compute_forecast

NOISE_STD = 0.01


def simulate_henon(rng, sample_count):
    """Return the Henon map with observation noise."""
    values = [*rng.uniform(0, 0.1, 2)]
    for _ in range(sample_count + 100):
        values.append(1 - 1.4 * values[-1] ** 2 + 0.3 * values[-2])
    return values[-sample_count:] + NOISE_STD * rng.standard_normal(sample_count)


def compute_rms(values):
    return np.sqrt(np.nanmean(np.abs(values) ** 2))


@pytest.mark.parametrize(("seed", "ahead"), [(0, 1), (2, 3)])
def test_predict_matches_true_map_applied_to_noisy_samples(seed, ahead):
    series = simulate_henon(np.random.default_rng(seed), 1000)
    previous, current = series[: -ahead - 1], series[1:-ahead]
    for _ in range(ahead):
        previous, current = current, 1 - 1.4 * current**2 + 0.3 * previous
    result = widrow.predict(series, ahead)
    assert compute_rms(result.error[-400:]) < 1.1 * compute_rms((series[ahead + 1 :] - current)[-400:])
    assert result.nonlinear
    assert "nonlinear" in str(result)
    assert result.as_dict()["channels"][0]["nonlinear_share"] > 0.7


@pytest.mark.parametrize("ahead", [1, 2])
def test_nonlinear_predictions_are_causal_and_scale_invariant(rng, ahead):
    series = simulate_henon(rng, 300)
    series[200] = np.nan
    result = widrow.predict(series, ahead)
    assert result.nonlinear
    for change_index, future_value in ((256, 1e9), (257, np.nan)):
        modified = np.append(series[:change_index], np.full(300 - change_index, future_value))
        actual = widrow.predict(modified, ahead).predicted
        np.testing.assert_allclose(actual[: change_index + ahead], result.predicted[: change_index + ahead], atol=1e-9)
    transformed = widrow.predict(1e-170 * (series + 50), ahead).predicted
    np.testing.assert_allclose(1e170 * transformed - 50, result.predicted, atol=1e-5)


def test_predict_learns_complex_map_despite_gaps_and_spike(rng):
    values = [0j]
    for _ in range(999):  # the Ikeda map
        values.append(1 + 0.9 * values[-1] * np.exp(1j * (0.4 - 6 / (1 + abs(values[-1]) ** 2))))
    series = np.array(values)
    series[[100, 400]] = np.nan, 1000
    assert compute_rms(widrow.predict(series).error[600:]) < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_nonlinear_predictor_does_not_run_on_linear_series(seed):
    series = signal.lfilter([1], [1, -1.5, 0.8], np.random.default_rng(seed).standard_t(4, 3000))
    result, linear_result = widrow.predict(series), widrow.predict(series, nonlinear=False)
    np.testing.assert_array_equal(result.predicted, linear_result.predicted)
    np.testing.assert_array_equal(result.forecast(3).upper, linear_result.forecast(3).upper)
    assert "nonlinear" not in str(result)


def test_nonlinear_option_overrides_selection(rng):
    linear_result = widrow.predict(simulate_henon(rng, 300), nonlinear=False)
    assert not linear_result.nonlinear
    assert compute_rms(linear_result.error) > 0.4
    forced_result = widrow.predict(rng.standard_normal(300), nonlinear=True)
    assert forced_result.as_dict()["channels"][0]["nonlinear_share"] > 0.01
    assert compute_rms(forced_result.error[100:]) < 1.2


@pytest.mark.parametrize(("sample_count", "memory"), [(40, None), (300, 20)])
def test_nonlinear_option_names_minimum_length(rng, sample_count, memory):
    with pytest.raises(widrow.WidrowError, match="nonlinear=True needs 48 pairs"):
        widrow.predict(rng.standard_normal(sample_count), memory=memory, nonlinear=True)


def test_plot_shows_nonlinear_weight(rng):
    figure = widrow.plot(widrow.predict(simulate_henon(rng, 200), taps=3), managed=False)
    weights = figure.axes[-1].lines[0].get_ydata()
    assert not weights[:64].any()
    assert weights[-1] > 0.9


@pytest.mark.parametrize(("flags", "expected"), [("", True), ("--no-nonlinear", False)])
def test_predict_command_reports_nonlinear_predictor(run_cli, rng, tmp_path, flags, expected):
    np.save(tmp_path / "series.npy", simulate_henon(rng, 200))
    stdout = run_cli(f"predict series.npy --taps 3 --json {flags}").out
    assert json.loads(stdout)["channels"][0]["nonlinear"] is expected


def test_nonlinear_forecast_is_accurate_and_has_nominal_coverage():
    errors, is_covered = [], []
    for seed in range(10):
        series = simulate_henon(np.random.default_rng(seed), 210)
        history = series[:200].copy()
        history[-1] = np.nan if seed % 2 else history[-1]
        values, lower, upper = compute_forecast(history, 10, 0.9, taps=3, memory=None)
        errors.append(values[:2] - series[200:202])
        is_covered.append((lower <= series[200:]) & (series[200:] <= upper))
    assert compute_rms(errors) < 0.1
    assert np.mean(is_covered) == pytest.approx(0.9, abs=0.08)


def test_predict_gain_on_laser_exceeds_linear_by_15_db(recordings):
    series = np.loadtxt(recordings / "timeseries/santafe.dat")[:4000]
    errors = [widrow.predict(series, nonlinear=nonlinear).error[2000:] for nonlinear in (None, False)]
    assert 20 * np.log10(compute_rms(errors[1]) / compute_rms(errors[0])) > 15

import numpy as np
import pandas as pd
import pytest
from scipy import signal, stats

import widrow
from widrow.tasks.prediction.forecasting import compute_forecast


def simulate_ar2(rng, sample_count):
    """Return a resonant AR(2) series whose minimum one-step prediction error variance is 1."""
    return signal.lfilter([1], [1, -1.5, 0.8], rng.standard_normal(sample_count + 100))[100:]


@pytest.mark.parametrize("ahead", [1, 4])
def test_predict_approaches_minimum_mse(rng, ahead):
    result = widrow.predict(simulate_ar2(rng, 10_000), ahead)
    min_mse = np.sum(signal.lfilter([1], [1, -1.5, 0.8], np.eye(1, ahead)[0]) ** 2)
    assert np.mean(result.error[1000:] ** 2) == pytest.approx(min_mse, rel=0.06)
    assert result.gain_db > 3
    assert np.isnan(result.predicted).sum() == ahead


@pytest.mark.parametrize("ahead", [1, 3])
@pytest.mark.parametrize("future_value", [0, 1e9, np.nan])
def test_predict_is_causal(rng, ahead, future_value):
    series = simulate_ar2(rng, 700)
    series[100:300] *= 1e-6  # the jump in level at sample 300 triggers the filters' safeguards
    expected = widrow.predict(series, ahead).predicted
    for change_index in (5, 300, 301, 500):
        modified = np.append(series[:change_index], np.full(700 - change_index, future_value))
        actual = widrow.predict(modified, ahead).predicted
        np.testing.assert_allclose(
            actual[: change_index + ahead], expected[: change_index + ahead], rtol=1e-9, atol=1e-12
        )


def test_predict_is_invariant_to_scale_offset_and_layout(rng):
    series = simulate_ar2(rng, 1000)
    expected = widrow.predict(series).predicted
    transformed = widrow.predict([1e-170 * series, 60_000 + 3 * series], axis=1).predicted
    np.testing.assert_allclose([transformed[0] * 1e170, (transformed[1] - 60_000) / 3], [expected, expected], atol=1e-5)
    assert widrow.predict(series.astype(np.float32)).predicted.dtype == np.float32


def test_predict_continues_through_gaps(rng):
    tone = np.sin(0.4 * np.arange(2000))
    series = tone + 0.01 * rng.standard_normal(2000)
    series[:3] = series[1500] = series[1700:1702] = series[-1] = np.nan
    result = widrow.predict(series)
    assert np.array_equal(np.isnan(result.error[4:]), np.isnan(series[4:]))
    assert np.abs(result.predicted - tone)[1000:].max() < 0.1
    np.testing.assert_allclose(result.forecast(5).values, np.sin(0.4 * np.arange(2000, 2005)), atol=0.1)


def test_forecast_extrapolates_complex_tone(rng):
    tone = np.exp(0.7j * np.arange(1010))
    result = widrow.predict(tone[:1000] + 0.01 * rng.standard_normal((1000, 2)) @ [1, 1j])
    forecast = result.forecast(10)
    np.testing.assert_allclose(forecast.values, tone[1000:], atol=0.03)
    assert np.all(forecast.lower.imag < forecast.upper.imag)


TIMES = np.arange(90)
SERIES_MODELS = {
    "resonance": lambda rng: simulate_ar2(rng, 90),
    "heavy tails": lambda rng: signal.lfilter([1], [1, -0.7], rng.standard_t(3, 90)),
    "random walk": lambda rng: rng.standard_normal(90).cumsum(),
    "trend": lambda rng: 0.5 * TIMES + rng.standard_normal(90),
    "growth": lambda rng: 100 * 1.04**TIMES * (1 + 0.01 * rng.standard_normal(90)),
    "season": lambda rng: rng.normal(0, 5, 12)[TIMES % 12] + 0.2 * TIMES + rng.standard_normal(90),
    "trailing gap": lambda rng: np.where((TIMES >= 65) & (TIMES < 80), np.nan, rng.standard_normal(90).cumsum()),
    "scattered gaps": lambda rng: np.where((rng.random(90) < 0.2) & (TIMES < 80), np.nan, simulate_ar2(rng, 90)),
}


@pytest.mark.parametrize(("kind", "level"), [*((kind, 0.9) for kind in SERIES_MODELS), ("random walk", 0.5)])
def test_forecast_intervals_have_nominal_coverage(kind, level):
    is_covered = []
    for seed in range(30):
        series = SERIES_MODELS[kind](np.random.default_rng(seed))
        _, lower, upper = compute_forecast(series[:80], 10, level, taps=None, memory=None)
        is_covered.append((lower <= series[80:]) & (series[80:] <= upper))
    assert np.mean(is_covered) == pytest.approx(level, abs=0.08)


def test_forecast_interval_has_quantiles_of_heavy_tailed_noise(rng):
    noise = rng.standard_t(3, 2000)
    for level in (0.5, 0.95):
        _, lower, upper = compute_forecast(noise, 1, level, taps=1, memory=np.inf)
        assert (upper - lower) / 2 == pytest.approx(stats.t.ppf((1 + level) / 2, 3), rel=0.12)


@pytest.mark.parametrize(("sign", "offset"), [(1, 0), (-1, 0), (1, -500)])
def test_forecast_extrapolates_exponential_growth(sign, offset):
    series = sign * 100 * 1.08 ** np.arange(41) + offset
    np.testing.assert_allclose(widrow.predict(series[:36].round(1)).forecast(5).values, series[36:], rtol=1e-3)


def test_forecast_interval_widens_across_trailing_gap(rng):
    series = np.append(rng.standard_normal(300).cumsum(), np.full(30, np.nan))
    forecast = widrow.predict(series).forecast(1)
    assert forecast.upper - forecast.lower == pytest.approx(2 * 1.96 * 31**0.5, rel=0.25)


def test_forecast_extrapolates_season_longer_than_its_taps(rng):
    season = 10 * np.sin(2 * np.pi * np.arange(1300) / 365)
    forecast = widrow.predict(season[:1100] + rng.standard_normal(1100)).forecast(200)
    np.testing.assert_allclose(forecast.values, season[1100:], atol=1)


def test_forecast_follows_change_of_dynamics(rng):
    tone = np.sin(np.cumsum(np.repeat([0.2, 0.5], [540, 72])))
    forecast = widrow.predict(tone[:600] + 0.02 * rng.standard_normal(600)).forecast(12)
    np.testing.assert_allclose(forecast.values, tone[600:], atol=0.1)


@pytest.mark.parametrize("index_type", ["dates", "periods", "text", "years"])
@pytest.mark.parametrize("is_shuffled", [False, True])
def test_predict_sorts_time_index(rng, index_type, is_shuffled):
    dates = pd.date_range("1990", periods=30, freq="YS")
    indexes = {
        "dates": dates,
        "periods": dates.to_period(),
        "text": dates.astype(str),
        "years": dates.year.rename("year"),
    }
    series = pd.Series(np.arange(30.0), indexes[index_type])
    result = widrow.predict(series.iloc[rng.permutation(30)] if is_shuffled else series[::-1], taps=3)
    np.testing.assert_allclose(result.forecast(2).values, [30, 31])
    assert result.predicted.index.equals(series.index)


def test_predict_keeps_order_of_reversed_row_numbers():
    assert widrow.predict(pd.Series(np.arange(30.0))[::-1], taps=3).forecast(1).values == pytest.approx(-1)


def test_surprise_detects_change_and_predictor_reconverges(rng):
    series = np.sin(np.cumsum(np.repeat([0.3, 0.9], 1000))) + 0.01 * rng.standard_normal(2000)
    result = widrow.predict(series)
    assert 1000 <= np.nanargmax(result.surprise) <= 1002
    assert result.surprise[200:1000].max() < 5 < np.nanmax(result.surprise)
    assert np.std(result.error[1300:]) < 0.02


@pytest.mark.parametrize("series", [np.full(50, 3.0), np.arange(300.0), [1, 2, 3]])
def test_predict_handles_constant_linear_and_short_series(series):
    result = widrow.predict(series)
    assert "than repeating the last value" in str(result)
    assert result.forecast(1).values == pytest.approx(2 * series[-1] - series[-2], abs=1.5 if len(series) < 4 else 0.01)


@pytest.mark.parametrize("options", [{"ahead": 0}, {"ahead": 99}, {"taps": 0}, {"memory": 1}, {"fs": -1}])
def test_predict_rejects_invalid_options(options):
    with pytest.raises(widrow.WidrowError, match=next(iter(options))):
        widrow.predict(np.arange(20), **options)


def test_predict_matches_best_fixed_predictor_on_sunspots(recordings):
    series = np.loadtxt(recordings / "timeseries/SN_m_tot_V2.0.csv", delimiter=";", usecols=3)
    split_index, errors = len(series) // 2, []
    for taps in (4, 16, 32, 64):
        rows = np.column_stack([widrow.lag(series, delays=range(1, taps + 1)), np.ones(len(series))])
        errors.append(series - rows @ np.linalg.lstsq(rows[taps:split_index], series[taps:split_index])[0])
    assert (
        np.mean(widrow.predict(series).error[split_index:] ** 2)
        < 1.01 * np.mean(np.square(errors)[:, split_index:], axis=1).min()
    )


@pytest.mark.parametrize("pole", [0, 0.8])
def test_enhance_separates_tones_from_white_or_colored_noise(rng, pole):
    times = np.arange(10_000) / 1000
    tones = np.sin(2 * np.pi * 60 * times) + 0.5 * np.sin(2 * np.pi * 173 * times)
    noise = signal.lfilter([np.sqrt(1 - pole**2)], [1, -pole], rng.standard_normal(10_000))
    series = 500 + tones + noise
    series[5000:5005] = np.nan
    result = widrow.enhance(series, fs=1000)
    np.testing.assert_allclose(result.periodic + result.broadband, series)
    assert np.nanstd(result.broadband - noise) < 0.25
    assert result.lines == pytest.approx([60, 173], abs=0.2)


def test_enhance_tracks_drifting_complex_tone(rng):
    tone = np.exp(1j * np.cumsum(np.linspace(-0.5, -0.45, 10_000)))
    result = widrow.enhance((tone + 0.5 * rng.standard_normal((10_000, 2)) @ [1, 1j]).astype(np.complex64))
    assert result.periodic.dtype == np.complex64
    assert np.std(result.periodic - tone) < 0.25


def test_enhance_finds_no_periodic_component_in_noise_or_constant(rng):
    result = widrow.enhance(np.column_stack([rng.standard_normal(5000), np.ones(5000)]))
    assert str(result).count("no periodic component") == 2
    assert np.ptp(result.periodic, axis=0).max() == 0


@pytest.mark.parametrize("sample_count", [200, 3000])
def test_enhance_finds_no_periodic_component_in_drift(rng, sample_count):
    noise = rng.standard_normal((sample_count, 6))
    trend = np.linspace(0, 20, sample_count) + noise[:, 5]
    result = widrow.enhance(np.column_stack([noise[:, :4].cumsum(axis=0), noise[:, 4].cumsum().cumsum(), trend]))
    assert result.lines == [[]] * 6
    assert not result.share.any()


@pytest.mark.parametrize("frequency", [0.08, 0.007])
def test_enhance_assigns_drift_to_broadband_and_keeps_tone(rng, frequency):
    tone = np.sin(2 * np.pi * frequency * np.arange(3000))
    series = tone + np.linspace(0, 20, 3000) + (0.03 * rng.standard_normal(3000)).cumsum()
    assert np.std(widrow.enhance(series).periodic - tone) < 0.15


def test_enhance_preserves_exactly_periodic_signal():
    series = np.tile([1.0, 2, 5, 3], 400)
    assert np.std(widrow.enhance(series).broadband) < 0.05 * series.std()

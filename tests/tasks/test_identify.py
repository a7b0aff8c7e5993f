import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import widrow


def draw_noise(rng, shape, dtype=float):
    return rng.standard_normal(shape) + (1j * rng.standard_normal(shape) if dtype is complex else 0)


@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize(("taps", "delay"), [(1, 0), (7, 0), (5, 3)])
def test_identify_matches_least_squares_on_gap_free_rows(rng, dtype, bias, taps, delay):
    x, d = draw_noise(rng, (400, 2), dtype) * [1, 1e3] + 2, draw_noise(rng, (400, 3), dtype) - 1
    x[[50, 200], [0, 1]], d[100:110, 0], d[399, 2] = np.nan, np.inf, np.nan
    system = widrow.identify(x, d, taps, delay=delay, bias=bias, at_rest=True)
    rows = widrow.lag(x, delays=range(delay, delay + taps)).reshape(400, -1)
    rows = np.column_stack([rows, np.full(400, bias)])
    for output in range(3):
        is_valid = np.isfinite(rows).all(axis=1) & np.isfinite(d[:, output])
        expected = np.linalg.lstsq(rows[is_valid], d[is_valid, output])[0]
        np.testing.assert_allclose(system.weights[delay:, :, output].ravel(), expected[:-1], atol=1e-10)
        np.testing.assert_allclose(system.bias[output], expected[-1], atol=1e-9)


def test_identify_matches_least_squares_on_long_recording_with_many_gaps(rng):
    x, d = draw_noise(rng, (2, 300_000))
    d[::100] = np.nan
    is_valid = np.isfinite(d)
    expected = np.linalg.lstsq(widrow.lag(x, 4)[is_valid], d[is_valid])[0]
    np.testing.assert_allclose(widrow.identify(x, d, 4).weights, expected, atol=1e-12)


@pytest.mark.parametrize("taps", [None, 40])
def test_identify_estimates_delay_and_length(rng, taps):
    x, impulse_response = draw_noise(rng, 20_000), np.append(np.zeros(3000), rng.choice([-1, 1], 20))
    system = widrow.identify(x, signal.fftconvolve(x, impulse_response)[:20_000] + 0.1 * draw_noise(rng, 20_000), taps)
    assert 2990 <= system.delay <= 3000
    assert 3020 <= system.delay + system.taps <= 3045
    np.testing.assert_allclose(system.weights[:3020], impulse_response, atol=0.005)
    assert system.fit_db == pytest.approx(10 * np.log10(20 / 0.01), abs=1)


def test_identify_finds_weak_delayed_echo(rng):
    x, impulse_response = draw_noise(rng, 20_000), np.zeros(901)
    impulse_response[[2, 900]] = 1, 0.05
    system = widrow.identify(x, np.convolve(x, impulse_response)[:20_000] + 0.01 * draw_noise(rng, 20_000))
    np.testing.assert_allclose(system.weights[:901], impulse_response, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-160, 1, 1e160])
def test_identify_handles_nonzero_initial_state_and_offsets_at_any_scale(rng, scale):
    x = 60_000 + draw_noise(rng, 3000)
    d = np.convolve(x, [1, 0.5, -0.2])[:3000] + 7
    system = widrow.identify(scale * x[500:], scale * d[500:])
    np.testing.assert_allclose(system.weights, [1, 0.5, -0.2], atol=1e-7)
    np.testing.assert_allclose(system.apply(scale * x)[2:] / scale, d[2:], atol=1e-5)
    assert "not at rest" in str(system)


@pytest.mark.parametrize("x", [np.eye(1, 200)[0], np.ones(200)], ids=["impulse", "step"])
def test_identify_recovers_response_from_impulse_or_step(x):
    system = widrow.identify(x, np.convolve(x, [1, 0.5, -0.2])[:200])
    np.testing.assert_allclose(system.weights, [1, 0.5, -0.2], atol=1e-5)


def test_identify_reports_unexcited_band(rng):
    x = signal.sosfilt(signal.ellip(10, 0.5, 90, 1000, fs=8000, output="sos"), draw_noise(rng, 20_000))
    system = widrow.identify(x, x + 0.01 * draw_noise(rng, 20_000), 16, fs=8000)
    ((low, high),) = system.unexcited
    assert 1000 < low < 1200
    assert high == 4000
    assert widrow.identify(*draw_noise(rng, (2, 5000))).unexcited == []


def test_held_out_fit_detects_overfitting(rng):
    system = widrow.identify(*draw_noise(rng, (2, 400)), taps=100)
    assert system.fit_db < 0
    assert "explains none" in str(system)


def test_identify_reports_swapped_signals(rng):
    x = draw_noise(rng, 5000)
    assert "d leads x by 9 samples" in str(widrow.identify(np.roll(x, 9), x))


@pytest.mark.parametrize("dtype", [float, complex])
def test_inverse_selects_optimal_delay(rng, dtype):
    x = draw_noise(rng, 2000, dtype)
    d = np.convolve(x, [0, 0, 0.5j if dtype is complex else 0.5, 1, 0.3])[:2000]
    system = widrow.identify(x, d)
    inverse = system.inverse(24)
    assert inverse.error_db == pytest.approx(min(system.inverse(24, delay=k).error_db for k in range(2, 27)), abs=0.1)
    inverse = system.inverse()
    np.testing.assert_allclose(inverse.apply(d)[inverse.delay :], x[: -inverse.delay], atol=1e-3)


def test_inverse_recovers_multichannel_input(rng):
    x = draw_noise(rng, (2000, 2)) * [1, 100]
    d = np.einsum("nki,kio->no", widrow.lag(x, 3), rng.standard_normal((3, 2, 3)) / [[1], [100]])
    inverse = widrow.identify(x.T, d.T, axis=1).inverse()
    delayed = np.roll(x, inverse.delay, axis=0)
    np.testing.assert_allclose(inverse.apply(d.T).T[100:] / [1, 100], delayed[100:] / [1, 100], atol=1e-3)


def test_identify_preserves_float32_and_bounds_memory(rng):
    x = draw_noise(rng, 400_000).astype(np.float32)
    widrow.identify(x[:100], x[:100], 2)
    tracemalloc.start()
    system = widrow.identify(x, x, 256)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 60e6
    assert system.weights.dtype == system.apply(x).dtype == np.float32


def test_identify_recovers_g168_echo_paths(rng, recordings):
    x = signal.lfilter([1], [1, -0.8], draw_noise(rng, 20_000))
    for model in json.loads((recordings / "comms/g168_echo_paths.json").read_text()).values():
        impulse_response = model["gain"] * np.array(model["taps"])
        estimated = widrow.identify(x, signal.lfilter(impulse_response, 1, x) + 1e-3 * draw_noise(rng, 20_000)).weights
        assert np.sum(np.polysub(estimated[::-1], impulse_response[::-1]) ** 2) < 1e-6 * np.sum(impulse_response**2)


@pytest.mark.parametrize(
    ("x", "d", "options", "message"),
    [
        ([1, 2, 3], [1, 2], {}, "same length"),
        ([0, 0, 0], [1, 2, 3], {}, "silent"),
        ([1, 2, 3], [np.nan] * 3, {}, "finite"),
        ([1, 2, 3], [1, 2, 3], {"taps": 4}, "taps"),
        ([1, np.nan, 3, np.nan], [1, 2, 3, 4], {"taps": 3}, "gaps"),
        (np.ones((2, 50)), np.ones((2, 50)), {}, "axis=1"),
    ],
)
def test_identify_rejects_invalid_arguments(x, d, options, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.identify(x, d, **options)


def test_identify_selects_shortest_delay_for_periodic_input(rng):
    x = np.tile(draw_noise(rng, 400), 10)
    system = widrow.identify(x, np.roll(x, 70) + 0.01 * draw_noise(rng, 4000))
    assert system.delay == 70


@pytest.mark.parametrize("kind", ["linear", "warm-up", "random walk"])
def test_identify_is_unaffected_by_drift_in_output(kind):
    for seed in range(10):
        x, noise, steps = draw_noise(np.random.default_rng(seed), (3, 500))
        times = np.linspace(0, 1, 500)
        drift = {"linear": 50 * times, "warm-up": 5 * np.exp(-8 * times), "random walk": 0.1 * steps.cumsum()}[kind]
        system = widrow.identify(x, signal.lfilter([0.5, 1, -0.3], 1, x) + drift + 0.05 * noise)
        assert system.weights.sum() == pytest.approx(1.2, abs=0.05)
        assert system.bias == pytest.approx(drift.mean(), abs=0.2)
        assert "d drifts" in str(system)


def test_identify_matches_dataframe_columns_by_name(rng):
    x = pd.DataFrame(draw_noise(rng, (300, 2)), pd.date_range("2024", periods=300), ["u", "v"])
    d = pd.DataFrame({"p": 2 * x.u - x.v, "q": x.v + x.u.shift(1, fill_value=0)})
    system = widrow.identify(x, d)
    pd.testing.assert_frame_equal(system.apply(x[["v", "u"]].assign(other=1)[::-1]), d, check_freq=False)
    inverse = system.inverse()
    pd.testing.assert_frame_equal(inverse.apply(d[["q", "p"]]), inverse.apply(d))
    with pytest.raises(widrow.WidrowError, match=r"\[u, w\], but \[u, v\]"):
        system.apply(x.rename(columns={"v": "w"}))


def test_identify_aligns_time_indexes(rng):
    x = pd.Series(draw_noise(rng, 400), pd.date_range("2024", periods=400, freq="s"))
    d = x.shift(5)
    for pair in (
        (x[:-3], d[3:]),
        (x[::-1], d[::-1]),
        (x[::-1], d[::-1].to_numpy()),
        (x, d.sample(frac=1, random_state=0)),
        (x, d.drop(d.index[50:60])),
    ):
        np.testing.assert_allclose(widrow.identify(*pair).weights, np.eye(6)[5], atol=1e-9)


def test_identify_rejects_indexes_that_cannot_be_aligned(rng):
    x = pd.Series(draw_noise(rng, 400), pd.date_range("2024", periods=400, freq="s"))
    numbered = x.reset_index(drop=True)
    for pair in ((x, x.shift(freq="500ms")), (x, numbered), (numbered[:-3], numbered[3:])):
        with pytest.raises(widrow.WidrowError, match=r"index of x, \[.*that of d, \[.*to_numpy"):
            widrow.identify(*pair)


def test_identify_accepts_long_double(rng):
    x = rng.standard_normal(500).astype(np.longdouble)
    np.testing.assert_allclose(widrow.identify(x, 2 * x).apply(x), 2 * x, atol=1e-9)

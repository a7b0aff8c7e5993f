import json

import numpy as np
import pytest
from scipy import signal

import widrow

PATH = [0, 0, 1, 0.6, -0.4, 0.2]
LONG_PATH = np.append(np.zeros(50), np.cos(np.arange(60) ** 2) * np.exp(-np.arange(60) / 20))


def filter_signal(b, x, a=1):
    return signal.lfilter(b, a, x, axis=0)


def compress_envelope(x):
    return x * np.exp(0.1j * np.abs(x) ** 2) / np.sqrt(1 + 0.3 * np.abs(x) ** 2)


def draw_input(seed, kind="real"):
    """Return a uniform input, so that one for testing stays within the range of one for fitting."""
    values = np.random.default_rng(seed).uniform(-2, 2, (3000, 2))
    return {"real": values[:, 0], "complex": values @ [0.7, 0.7j], "pair": values}[kind]


def add_noise(seed, d):
    return d + 0.01 * d.std() * np.random.default_rng([seed, 1]).standard_normal(len(d))


def compute_snr_db(output, expected):
    return 10 * np.log10(np.var(expected) / np.mean(np.abs(output - expected)[:-10] ** 2))


SYSTEMS = {
    "clipped input": ("real", "Hammerstein", lambda x: filter_signal(LONG_PATH, np.clip(x, -0.7, 1))),
    "squared input": ("real", "Hammerstein", lambda x: filter_signal(LONG_PATH, x**2)),
    "saturating output": ("real", "Wiener", lambda x: 5 + np.tanh(filter_signal(PATH, x))),
    "volterra": ("real", "polynomial", lambda x: filter_signal(PATH, x + 0.3 * x * filter_signal([0, 1], x))),
    "two curves": ("pair", "Hammerstein", lambda x: filter_signal(PATH, np.tanh(2 * x[:, 0])) + np.abs(x[:, 1])),
    "mixer": ("pair", "polynomial", lambda x: x[:, 0] * (1 + x[:, 1])),
    "amplifier": ("complex", "polynomial", lambda x: filter_signal(PATH, compress_envelope(x) + 0.05 * x.conj())),
    "amplifier and channel": ("complex", "Hammerstein", lambda x: filter_signal(LONG_PATH, compress_envelope(x))),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", SYSTEMS)
def test_nonlinear_system_is_modelled_below_the_noise(name, seed):
    input_kind, expected_kind, run_system = SYSTEMS[name]
    x, x_test = draw_input(seed, input_kind), draw_input(seed + 10, input_kind)
    system = widrow.identify(x, add_noise(seed, run_system(x)), nonlinear=True)
    assert system.nonlinear.kind == expected_kind
    assert system.fit_db == pytest.approx(40, abs=1.5)
    assert compute_snr_db(system.apply(x_test, at_rest=True), run_system(x_test)) > 45


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("input_kind", ["real", "complex"])
def test_linear_system_gets_the_linear_model(input_kind, seed):
    x = draw_input(seed, input_kind)
    d = add_noise(seed, filter_signal(PATH, x))
    system = widrow.identify(x, d, nonlinear=True)
    assert system.nonlinear is None
    assert "the model is linear" in str(system)
    np.testing.assert_array_equal(system.apply(x), widrow.identify(x, d).apply(x))


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_curve_and_poles_are_recovered_across_gaps_at_any_scale(scale):
    x = draw_input(0)
    d = add_noise(0, filter_signal([1], np.clip(x, -1, 1), [1, -1.2, 0.7]))
    x[[500, 1500]] = d[2000:2100] = np.nan
    system = widrow.identify(scale * x, scale * d, poles=2, nonlinear=True)
    np.testing.assert_allclose(system.a, [1, -1.2, 0.7], atol=0.002)
    values = system.nonlinear.curves[0](scale * np.array([0, 0.5, 1.2, 1.9])) / scale
    np.testing.assert_allclose((values - values[0]) / (values[-1] - values[0]), [0, 0.5, 1, 1], atol=0.01)


def test_extrapolated_polynomial_warns_and_stays_bounded():
    x = draw_input(0, "complex")
    system = widrow.identify(x, compress_envelope(x), nonlinear=True)
    with pytest.warns(UserWarning, match="x has magnitudes up to"):
        output = system.apply(10 * x)
    assert np.abs(output).max() < np.abs(10 * x).max()


def test_unsupported_requests_are_rejected():
    x = draw_input(0)
    system = widrow.identify(x, np.tanh(x), nonlinear=True)
    with pytest.raises(widrow.WidrowError, match="no inverse filter"):
        system.inverse()
    with pytest.raises(widrow.WidrowError, match="fitted on real signals"):
        system.apply(1j * x)
    with pytest.raises(widrow.WidrowError, match="at least 200 usable samples"):
        widrow.identify(x[:100], x[:100], nonlinear=True)


def test_measured_amplifier_is_modelled_to_35_db(recordings):
    x, d, x_test, d_test = (
        np.loadtxt(recordings / f"amplifiers/{name}.csv", delimiter=",", skiprows=1) @ [1, 1j]
        for name in ("train_input", "train_output", "test_input", "test_output")
    )
    assert compute_snr_db(widrow.identify(x, d, nonlinear=True).apply(x_test)[100:], d_test[100:]) > 35


def test_json_describes_the_whole_polynomial(run_cli):
    x = draw_input(0)
    d = x + 0.3 * x * filter_signal([0, 1], x)
    widrow.write("rig.csv", widrow.Recording(np.column_stack([x, d]), None, ["drive", "sensor"]))
    (output,) = json.loads(run_cli("identify rig.csv -r drive --nonlinear --json").out)["outputs"]
    model = output["nonlinear"]
    u = (x - model["centers"][0]) / model["scales"][0]
    predicted = filter_signal(output["b"][0], x) + output["bias"] + model["bias"]
    for text, weights in model["terms"].items():
        term = eval(text, {"u1": u, "n": np.arange(len(u))})
        predicted += filter_signal(np.append(np.zeros(model["delay"]), weights), term)
    np.testing.assert_allclose(predicted[50:], d[50:], atol=1e-4)
    assert "omit --nonlinear" in run_cli("identify rig.csv -r drive --nonlinear --inverse", expected_status=1).err


def test_plot_shows_the_compression_of_an_amplifier():
    x = draw_input(0, "complex")
    d = compress_envelope(x)
    amplitude_axes, phase_axes = widrow.plot(widrow.identify(x, d, nonlinear=True), managed=False).axes[2:]
    assert (amplitude_axes.get_title(), phase_axes.get_title()) == ("AM/AM", "AM/PM")
    assert amplitude_axes.lines[1].get_ydata().max() == pytest.approx(np.abs(d).max(), rel=0.02)

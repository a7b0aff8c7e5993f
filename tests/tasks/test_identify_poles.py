import json

import numpy as np
import pytest
from scipy import optimize, signal

import widrow

RESONANCE = [0, 1, 0.5], [1, -1.6, 0.9]


def compute_snr_db(output, expected):
    return 10 * np.log10(np.var(expected) / (np.mean(np.abs(output - expected) ** 2) + 1e-30))


def simulate_system(rng, b, a, sample_count=1500, noise_level=0.03):
    x = rng.standard_normal(sample_count)
    d = signal.lfilter(b, a, x)
    return x, d + noise_level * d.std() * rng.standard_normal(sample_count)


def simulate_plant(seed):
    """Return a slow input about an operating point, and the output of a slow plant, from the middle of a run."""
    rng = np.random.default_rng(seed)
    x = 3 + 5 * signal.sosfilt(signal.butter(6, 0.04, output="sos"), rng.standard_normal(4000))
    d = signal.lfilter([0, 0.005], np.poly([0.95, 0.95]), x) - 1 + 0.02 * rng.standard_normal(4000)
    return x[1000:2000], d[1000:2000], x[3000:], d[3000:]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise_pole", [0, 0.9])
def test_automatic_order_recovers_two_resonances(seed, noise_pole):
    rng = np.random.default_rng(seed)
    poles = np.array([0.99, 0.95]) * np.exp(1j * rng.uniform([0.1, 0.8], [0.3, 1.5]))
    x, d = simulate_system(rng, [1, -0.5, 0.3], np.poly([*poles, *poles.conj()]), noise_level=0)
    noise = signal.lfilter([1], [1, -noise_pole], rng.standard_normal(len(x)))
    system = widrow.identify(x, d + 0.03 * d.std() / noise.std() * noise, poles="auto")
    np.testing.assert_allclose(np.sort_complex(system.poles), np.sort_complex([*poles, *poles.conj()]), atol=0.01)
    assert compute_snr_db(system.apply(x), d) > 40


def test_fit_reaches_the_output_error_optimum_of_scipy(rng):
    x, d = simulate_system(rng, *RESONANCE, noise_level=0.3)
    system = widrow.identify(x, d, 2, delay=1, poles=2, bias=False, at_rest=True)
    expected = optimize.least_squares(lambda p: signal.lfilter([0, *p[:2]], [1, *p[2:]], x) - d, [1, 0.5, -1.6, 0.9])
    assert np.sum((system.apply(x) - d) ** 2) == pytest.approx(2 * expected.cost, rel=1e-3)


@pytest.mark.parametrize(
    ("b", "a"),
    [
        RESONANCE,
        ([0] * 41 + [1], [1, -0.9]),
        ([0, 0, 1, 0.5j], np.poly([0.9j, -0.8, 0.7 + 0.5j])),
        signal.butter(5, 0.05),
    ],
    ids=["resonance", "dead time", "complex", "clustered poles"],
)
def test_every_form_of_the_model_equals_the_true_system(rng, b, a):
    x, d = simulate_system(rng, b, a, noise_level=0)
    system = widrow.identify(x, d, poles=len(a) - 1)
    for output in (
        system.apply(x),
        signal.lfilter(system.b, system.a, x),
        signal.sosfilt(system.sos, x),
        np.convolve(system.weights, x)[: len(x)],
    ):
        assert compute_snr_db(output, d) > 90


@pytest.mark.parametrize("scale", [1e-150, 1e150])
def test_fit_estimates_initial_state_and_offset_across_gaps(rng, scale):
    x, d = simulate_system(rng, *RESONANCE, 2500, 0.001)
    x, d = x + 100, d + 7
    gapped_x, gapped_d = x.copy(), d.copy()
    gapped_x[1000:1200] = gapped_x[1800] = gapped_d[::7] = np.nan
    system = widrow.identify(scale * gapped_x[500:], scale * gapped_d[500:], poles=2)
    np.testing.assert_allclose(system.a, RESONANCE[1], atol=1e-4)
    assert compute_snr_db(system.apply(scale * x) / scale, d) > 35
    assert system.fit_db == pytest.approx(60, abs=2)
    assert "not at rest" in str(system)


def test_several_inputs_and_outputs_have_their_own_orders(rng):
    x = rng.standard_normal((1500, 2))
    first = signal.lfilter(*RESONANCE, x[:, 0]) + signal.lfilter([2], RESONANCE[1], x[:, 1])
    d = np.column_stack([first, signal.lfilter([1], [1, -0.8], x[:, 1] - x[:, 0])])
    system = widrow.identify(x, d + 0.001 * rng.standard_normal(d.shape), poles="auto")
    assert [len(poles) for poles in system.poles] == [2, 1]
    np.testing.assert_allclose(system.zeros[0][0][-1], -0.5, atol=0.01)
    for output in range(2):
        paths = [signal.sosfilt(system.sos[..., index, output].copy(), x[:, index]) for index in range(2)]
        assert compute_snr_db(sum(paths), d[:, output]) > 70
    assert compute_snr_db(system.apply(x), d) > 70


@pytest.mark.parametrize("x", [np.eye(1, 300)[0], np.ones(300)], ids=["impulse", "step"])
def test_poles_are_recovered_from_impulse_or_step(x):
    system = widrow.identify(x, signal.lfilter(*RESONANCE, x), poles=2)
    np.testing.assert_allclose(system.a, RESONANCE[1], atol=1e-6)


def test_model_of_unstable_system_is_stable(rng):
    system = widrow.identify(*simulate_system(rng, [1], [1, -1.01], 300), poles=2)
    assert np.abs(system.poles).max() < 1


@pytest.mark.parametrize("seed", range(2))
def test_tone_in_output_is_not_fitted_as_a_resonance(seed):
    x, d = simulate_system(np.random.default_rng(seed), *RESONANCE)
    system = widrow.identify(x, d + 2 * np.sin(1.5 * np.arange(len(d))), poles="auto")
    np.testing.assert_allclose(system.a, RESONANCE[1], atol=0.005)


def test_inverse_of_pole_zero_model_recovers_input(rng):
    x, d = simulate_system(rng, *RESONANCE, noise_level=0)
    inverse = widrow.identify(x, d, poles=2).inverse(32)
    np.testing.assert_allclose(inverse.apply(d)[inverse.delay :], x[: -inverse.delay], atol=1e-3)


@pytest.mark.parametrize(
    ("x", "poles", "message"),
    [
        (np.random.default_rng(0).standard_normal(40), 8, "40 usable samples, so the limit is 3 poles"),
        (np.sin(np.arange(500)) + np.sin(0.3 * np.arange(500)), 2, "only 4 coefficients, so the limit is 1 pole"),
        (np.arange(500), 33, "from 0 to 32"),
        (np.arange(500), "many", '"auto" or an integer'),
    ],
)
def test_unsupported_order_is_rejected_with_its_limit(x, poles, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.identify(x, x, poles=poles)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("poles", [None, 2])
def test_plant_at_an_operating_point_is_simulated_from_its_mean(seed, poles):
    x, d, x_test, d_test = simulate_plant(seed)
    system = widrow.identify(x, d, poles=poles)
    output = system.apply(x_test)
    assert np.abs(system.weights).max() < 0.2  # the true peak is 0.038
    assert np.abs(output - d_test).max() < np.ptp(d)
    assert compute_snr_db(output[200:], d_test[200:]) > 25
    assert system.apply(x_test, at_rest=False) == pytest.approx(output)


def test_apply_warns_only_far_outside_the_fitted_range(rng, recwarn):
    x, d = simulate_system(rng, [1, 0.5], [1])
    system = widrow.identify(x, d)
    system.apply(2 * x)
    assert not recwarn.list
    with pytest.warns(UserWarning, match="x has values from .* extrapolating"):
        system.apply(10 * x)


def test_apply_warns_if_only_the_output_is_out_of_range(rng):
    system = widrow.identify(*simulate_system(rng, [1], [1, -0.99]), poles=1)
    with pytest.warns(UserWarning, match="the output has values"):
        system.apply(np.full(1000, 2.0))


def test_cascaded_tanks_are_simulated_within_a_volt(recordings):
    path = recordings / "tanks/dataBenchmark.csv"
    x, x_test, d, d_test = np.genfromtxt(path, delimiter=",", skip_header=1, usecols=range(4)).T
    for poles in (None, "auto", 2):
        assert np.sqrt(np.mean((widrow.identify(x, d, poles=poles).apply(x_test) - d_test) ** 2)) < 0.7


def test_command_reports_coefficients_and_plots_roots(run_cli, rng):
    x, d = simulate_system(rng, *RESONANCE, 500, 0)
    widrow.write("rig.csv", widrow.Recording(np.column_stack([x, d]), None, ["drive", "sensor"]))
    (output,) = json.loads(run_cli("identify rig.csv -r drive --poles auto --json").out)["outputs"]
    np.testing.assert_allclose(signal.lfilter(output["b"][0], output["a"], x), d, atol=1e-4)
    np.testing.assert_allclose(signal.sosfilt(output["sos"][0], x), d, atol=1e-4)
    _, poles, zeros = widrow.plot(widrow.identify(x, d, poles=2), managed=False).axes[2].lines
    np.testing.assert_allclose([*poles.get_xdata(), *zeros.get_xdata()], [0.8, 0.8, -0.5], atol=1e-6)

"""The data that each demonstration plots: reference values at the defaults, and the behaviour at other settings.

The reference values are recomputed from a course chapter on linear neural networks. Its filter examples are `applin1`
and `applin2` of MATLAB's Neural Network Toolbox, and `nnd10nc` and `nnd10eeg` of Hagan, Demuth and Beale, "Neural
Network Design" (the textbook, below).
"""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import widrow
from widrow.demos import adaptive_predictor, ecg_simulation, eeg, invariance, make, two_weights, xor
from widrow.demos.common import compute_adaptation_errors, compute_rms


def get_line_data(demo, label, panel_index=None):
    """Return the x and y of the first line with this label."""
    panels = demo.figure.axes if panel_index is None else [demo.figure.axes[len(demo.sliders) + 1 + panel_index]]
    return next(line for axes in panels for line in axes.lines if line.get_label() == label).get_xydata().T


def fit_slope_and_intercept(demo, label):
    return np.polyfit(*get_line_data(demo, label), 1)


def test_four_points_converges_to_least_squares_boundary():
    demo = make("four-points")
    assert_allclose(fit_slope_and_intercept(demo, "least squares"), [-0.3, 0.75])
    assert demo.status.startswith("4 of 4") and demo.status.endswith("y = -0.3 x + 0.75.")
    assert_allclose(fit_slope_and_intercept(demo, "Widrow-Hoff"), [-0.3, 0.75], atol=0.03)
    points, targets = np.array([[2, 2, 1], [1, -2, 1], [-2, 2, 1], [-1, 1, 1]]), np.array([-1, 1, -1, 1])
    min_mse = np.mean((targets - points @ np.array([-30, -100, 75]) / 197) ** 2)
    assert_allclose(get_line_data(demo, "least squares", 1)[1], min_mse)

    weights = np.zeros(3)
    for point, target in [*zip(points, targets, strict=True)] * 2:
        weights += 0.1 * (target - weights @ point) * point
    assert_allclose(fit_slope_and_intercept(demo.set(rate=0.1, epochs=2), "Widrow-Hoff"), -weights[::2] / weights[1])
    assert_allclose(get_line_data(demo, "Widrow-Hoff", 1)[:, -1], [2, np.mean((targets - points @ weights) ** 2)])


def test_two_clusters_outputs_share_one_boundary():
    demo = make("two-clusters")
    assert_allclose(get_line_data(demo, "A").mean(axis=1), [2, 2], atol=0.1)
    assert_allclose(get_line_data(demo, "B").std(axis=1), 0.6, atol=0.05)
    outputs = np.hstack([get_line_data(demo, "A", 1), get_line_data(demo, "B", 1)])
    assert_allclose(outputs.sum(axis=0), 1)
    assert np.mean(outputs.min(axis=0) < 0) == pytest.approx(0.39, abs=0.03)  # the chapter uses other random points
    balanced_boundary = fit_slope_and_intercept(demo, "output A = 0.5")
    assert_allclose(fit_slope_and_intercept(demo, "output B = 0.5"), balanced_boundary)
    imbalanced_boundary = fit_slope_and_intercept(demo.set(size=30), "output A = 0.5")
    assert_allclose(fit_slope_and_intercept(demo, "output B = 0.5"), imbalanced_boundary)
    assert (
        np.polyval(imbalanced_boundary, 1.5) < np.polyval(balanced_boundary, 1.5) - 0.3
    )  # it shifts towards the smaller class


def test_fixed_predictor_matches_reference_weights():
    demo = make("fixed-predictor")
    weights = [1.8970587915, -0.9954405032, -0.0004947443, 0.0046987081, -0.0052296577]
    assert_allclose(get_line_data(demo, "weights"), [[1, 2, 3, 4, 5], weights], rtol=0, atol=1e-9)
    assert get_line_data(demo, "prediction")[1, 0] == pytest.approx(
        0.0015618464, abs=1e-9
    )  # empty delay line: the bias

    def compute_rms_error(**settings):
        return compute_rms(get_line_data(demo.set(**settings), "error")[1, 20:])

    assert compute_rms_error(delays=2) < 0.01 < 0.1 < compute_rms_error(delays=1)
    assert compute_rms_error(delays=20, noise=0.3) < 0.8 * compute_rms_error(delays=2, noise=0.3)


def test_adaptive_predictor_tracks_frequency_change():
    demo = make("adaptive-predictor")
    assert compute_rms(get_line_data(demo, "adaptive")[1, -40:]) == pytest.approx(0.0007, abs=0.00005)
    assert compute_rms(get_line_data(demo, "frozen: least squares on the first tone")[1, -40:]) == pytest.approx(
        0.7, abs=0.01
    )
    errors = get_line_data(demo.set(ratio=0.96), "adaptive")[1, [2, 10, 81, 162]]
    assert_allclose(errors, [0.8922779911, 0.0006538507, 0.3632622527, 0.0000098501], rtol=0, atol=1e-9)
    tone, lms = get_line_data(demo, "signal")[1], widrow.LMS(delays=adaptive_predictor.DELAYS, mu=0.1, bias=True)
    lms.adapt(tone, tone)
    assert_allclose(lms.weights, [0.4193569292, 0.1398545620, -0.1272595448, -0.3013471588, -0.3526947989], atol=1e-9)


def test_two_weights_converges_below_stability_limit():
    demo = make("two-weights")
    assert_allclose(two_weights.CORRELATION, [[0.72, -0.36], [-0.36, 0.72]])
    optimum = get_line_data(demo, "optimum")[:, 0]
    assert_allclose(optimum, [-0.0577350, -0.1154701], rtol=0, atol=1e-7)
    trajectory = get_line_data(demo, "weights")
    assert trajectory.shape == (2, 92) and trajectory[:, 0].tolist() == [0, -2]
    assert_allclose(trajectory[:, -1], optimum, atol=0.1)
    momentum_trajectory = get_line_data(demo.set(momentum=0.8), "weights")
    assert np.abs(np.diff(momentum_trajectory, 2)).sum() < np.abs(np.diff(trajectory, 2)).sum() / 2
    assert np.ptp(get_line_data(demo.set(momentum=1), "weights"), axis=1).tolist() == [0, 0]
    assert "Diverging" not in demo.set(momentum=0, rate=1.38).status
    assert demo.set(rate=1.4).status.startswith("Diverging") and "1.389" in demo.status


def test_eeg_matches_reference_errors_on_textbook_recording(recordings):
    recording = widrow.read(recordings / "eeg/hagan/eegdata.mat", fs=eeg.SAMPLING_RATE_HZ)
    trace = 1e-5 * recording.data[:101, 0]
    reference, hum = eeg.generate_mains(101, eeg.SAMPLING_RATE_HZ / 60)
    errors = compute_adaptation_errors(widrow.LMS(11, 0.02), reference, trace + hum)
    assert_allclose(errors[:3], [1.8533254323, -0.4752307509, -0.8942370096], rtol=0, atol=1e-9)
    assert 20 * np.log10(compute_rms(hum[-50:]) / compute_rms((errors - trace)[-50:])) == pytest.approx(16.4, abs=0.05)
    assert "16.5 dB weaker" in make("eeg", primary=recording).status  # centred, with the hum scaled to the trace


def test_eeg_diverges_only_above_stability_limit():
    demo = make("eeg")
    assert len(get_line_data(demo, "restored")[1]) == 101
    assert "Diverged" not in demo.set(seconds=5, rate=0.2).status
    assert demo.set(rate=0.205).status.startswith("Diverged") and "0.202" in demo.status


@pytest.mark.parametrize(("fs", "frequency"), [(128, 50), (250, 60), (1000, 50), (2048, 60)])
def test_eeg_adds_and_cancels_hum_at_recording_sampling_rate(fs, frequency):
    trace = 3e-2 + 1e-5 * np.sin(2 * np.pi * 7 * np.arange(3 * fs) / fs)
    demo = make("eeg", primary=widrow.Recording(trace, fs)).set(seconds=2, frequency=frequency)
    hum, residual = (
        (get_line_data(demo, label)[1] - get_line_data(demo, "original")[1])[-fs:]
        for label in ("with hum added", "restored")
    )
    assert np.abs(np.fft.rfft(hum)).argmax() == frequency
    assert compute_rms(residual) < compute_rms(hum) / 10


def test_fetal_ecg_output_correlates_with_fetal_signal():
    demo = make("fetal-ecg").set(lead=2, start=10)
    fetal_ecg = ecg_simulation.simulate_fetal_ecg()[3][2500:3501, 1]

    def compute_correlation(label):
        return np.corrcoef(get_line_data(demo, label)[1], fetal_ecg)[0, 1]

    assert compute_correlation("as recorded") < 0.3
    assert compute_correlation("widrow.cancel, with default settings") > 0.9
    tuned_correlation = compute_correlation("NLMS, tuned by the sliders")
    demo.set(step=1)
    assert (
        compute_correlation("NLMS, tuned by the sliders") < 0.5 < tuned_correlation
    )  # a large step distorts the fetal ECG
    small_step_output, large_step_output = (
        get_line_data(demo.set(lead=1, start=12, step=step), "NLMS, tuned by the sliders")[1] for step in (0.01, 1)
    )
    assert compute_rms(large_step_output) > 1.2 * compute_rms(small_step_output)


@pytest.mark.parametrize(("name", "slider"), [("eeg", "channel"), ("fetal-ecg", "lead")])
def test_demo_handles_gaps_constant_channels_and_mathtext_names(name, slider):
    _, abdomen, chest, _ = (array[:600] for array in ecg_simulation.simulate_fetal_ecg())
    abdomen[40:60, 0], abdomen[:, 1], abdomen[:, 2] = np.nan, 7, np.nan
    recordings = {"primary": widrow.Recording(abdomen, 250, ["$\\oops$\n", "flat", "missing"])}
    demo = make(name, **recordings, **({"reference": widrow.Recording(chest, 250)} if name == "fetal-ecg" else {}))
    demo.figure.canvas.draw()
    assert "nan" not in demo.status and "missing" not in demo.status
    assert all("flat or missing" in demo.set(**{slider: number}).status for number in (2, 3))


def test_equalizer_eye_opens_with_training():
    demo = make("equalizer")

    def compute_eye_opening(label):
        times, amplitudes = get_line_data(demo, label)
        return np.abs(amplitudes[times == 0]).min()

    assert compute_eye_opening("received") < 0.3 and compute_eye_opening("equalised") > 0.7
    assert "was closed (16 errors)" in demo.status
    assert_allclose(get_line_data(demo.set(training=0), "equalised"), get_line_data(demo, "received"))
    demo.set(echo=0, noise=0)
    assert compute_eye_opening("received") == pytest.approx(1)


def test_calibration_tracks_offset_drift():
    demo = make("calibration")

    def compute_errors():
        return [
            compute_rms(get_line_data(demo, label)[1, -100:] - 1)
            for label in ("raw", "fitted once, to 70 poses", "minimal disturbance")
        ]

    raw, fitted_once, tracked = compute_errors()
    assert raw > fitted_once > 5 * tracked
    demo.set(drift=0, noise=0)
    assert_allclose(compute_errors()[1:], 0, atol=1e-6)
    assert get_line_data(demo.set(poses=123), "raw").shape == (2, 123)


def test_xor_requires_two_hidden_units():
    demo = make("xor")
    input_axes = demo.figure.axes[-2]

    def get_corner_predictions():
        rows, columns = np.round((xor.CORNERS[:, ::-1] + 2) / 4 * 199).astype(int).T
        return input_axes.images[0].get_array()[rows, columns].tolist()

    for rule in ("I", "II", "III"):
        assert demo.set(rule=rule).status.startswith("All 4") and get_corner_predictions() == [-1, 1, 1, -1]
        assert get_line_data(demo, "best attempt")[1, -1] == 0
    assert "one line cannot" in demo.set(units=1).status and get_corner_predictions() != [-1, 1, 1, -1]
    assert sum(len(line.get_xdata()) > 0 and line.get_linestyle() == "--" for line in input_axes.lines) == 1


def test_invariance_code_is_invariant_to_shifts_and_rotations():
    demo = make("invariance")

    def get_images(**settings):
        return [np.array(axes.collections[0].get_array()) for axes in demo.set(**settings).figure.axes[-3:]]

    for letter, standard in zip(invariance.LETTER_NAMES, invariance.LETTERS, strict=True):
        unshifted, shifted = get_images(letter=letter, right=0, down=0, turns=0), get_images(right=5, down=2, turns=3)
        assert np.array_equal(shifted[0], np.roll(np.rot90(standard, 3), (2, 5), (0, 1)))
        assert np.array_equal(shifted[1], unshifted[1]) and np.array_equal(shifted[2], standard)
    assert "have 4 different codes" in demo.set(slabs=2).status

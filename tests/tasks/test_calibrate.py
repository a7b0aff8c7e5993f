import re

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime

import widrow
from widrow.tasks.calibration.disturbance import update_affine
from widrow.tasks.calibration.geometry import EllipsoidProblem

MATRIX = np.array([[1.04, 0.02, -0.01], [0, 0.96, 0.015], [0, 0, 1.02]])
FACES = np.vstack([np.eye(3), -np.eye(3)])


def draw_directions(rng, count):
    vectors = rng.standard_normal((count, 3))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def simulate_readings(ground_truth, rng=None, noise_std=0.005, matrix=MATRIX):
    noisy = ground_truth + (noise_std * rng.standard_normal(ground_truth.shape) if rng else 0)
    return 32768 + 4096 * (noisy - [0.08, -0.05, 0.1]) @ np.linalg.inv(matrix).T


def compute_rms_error_mg(calibration, matrix=MATRIX):
    ground_truth = draw_directions(np.random.default_rng(9), 500)
    calibrated = calibration.apply(simulate_readings(ground_truth, matrix=matrix)) / calibration.norm
    return 1000 * np.sqrt(np.mean(np.sum((calibrated - ground_truth) ** 2, axis=1)))


def calibrate_online(samples, **options):
    calibrator = widrow.Calibrator(**options)
    calibrator.process(samples)
    return calibrator.calibration


parametrize_batch_and_online = pytest.mark.parametrize("fit", [widrow.calibrate, calibrate_online])


def test_update_affine_matches_reference_values():
    affine = np.eye(3, 4)
    update_affine(affine, np.array([0.1, -0.2, 1.05]), 1.0, False, np.empty((3, 4)))
    expected_matrix = [
        [0.9996744454, 0.0006511092, -0.0034183234],
        [0, 0.9986977816, 0.0068366468],
        [0, 0, 0.9641076045],
    ]
    np.testing.assert_allclose(affine[:, :3], expected_matrix, atol=1e-10)
    np.testing.assert_allclose(affine[:, 3], [-0.00325555, 0.00651109, -0.03418323], atol=1e-8)


@pytest.mark.parametrize(("fit", "max_error_mg"), [(widrow.calibrate, 1), (calibrate_online, 2)])
def test_calibration_error_is_within_limit(rng, fit, max_error_mg):
    assert (
        np.median(
            [compute_rms_error_mg(fit(simulate_readings(draw_directions(rng, 1000), rng), norm=9.81)) for _ in range(9)]
        )
        < max_error_mg
    )


@parametrize_batch_and_online
def test_magnetometer_calibration_is_symmetric(rng, fit):
    matrix = np.array([[1.3, 0.1, -0.2], [0.1, 0.8, 0.05], [-0.2, 0.05, 1]])
    calibration = fit(simulate_readings(draw_directions(rng, 1000), rng, matrix=matrix), sensor="magnetometer")
    np.testing.assert_array_equal(calibration.matrix, calibration.matrix.T)
    assert compute_rms_error_mg(calibration, matrix) < 2.5


@parametrize_batch_and_online
def test_calibration_is_robust_to_scale_gaps_outliers_and_long_poses(rng, fit):
    log = simulate_readings(
        np.vstack([np.tile([0, 0, 1], (3000, 1)), draw_directions(rng, 1000), np.tile([1, 0, 0], (3000, 1))]), rng
    )
    log[3100], log[3200:3900:50], log[3333, 1] = 0, simulate_readings(1.5 * draw_directions(rng, 14)), np.nan
    calibration = fit(log)
    assert compute_rms_error_mg(calibration) < 3
    np.testing.assert_allclose(fit(log * 2.0**-40).matrix * 2.0**-40, calibration.matrix, atol=1e-9)


@parametrize_batch_and_online
def test_calibration_detects_static_poses_between_motion(rng, fit):
    poses = np.repeat(draw_directions(rng, 40), 300, axis=0)
    is_moving = (np.arange(len(poses)) % 300 >= 170)[:, None]
    motion = np.where(is_moving, 0.3 + 0.2 * rng.standard_normal(poses.shape), 0)
    assert compute_rms_error_mg(fit(simulate_readings(poses + motion, rng), fs=100)) < 2


@parametrize_batch_and_online
@pytest.mark.parametrize("noise_std", [0.001, 0.03])
def test_calibration_from_six_faces_uses_scale_and_offset_model(rng, fit, noise_std):
    calibration = fit(simulate_readings(np.repeat(FACES, 200, axis=0), rng, noise_std))
    assert calibration.model == "scale and offset"
    assert "add poses that read along +x+y" in str(calibration)
    assert compute_rms_error_mg(calibration) < 40


@parametrize_batch_and_online
@pytest.mark.parametrize("poses", ["cap", "ring", "one", "cloud", "none", "constant"])
def test_calibration_rejects_degenerate_poses(rng, fit, poses):
    sphere, angles = draw_directions(rng, 2000), np.linspace(0, 7, 300)
    ground_truth = {
        "cap": sphere[sphere[:, 2] > 0.7],
        "ring": np.column_stack([np.cos(angles), np.sin(angles), 0 * angles]),
        "cloud": rng.uniform(-1, 1, (300, 3)),
        "none": np.empty((0, 3)),
    }.get(poses, np.tile([0.0, 0, 1], (300, 1)))
    message = {"cap": "add poses .*-z", "ring": r"add poses .*\+z, -z"}.get(poses, "pose")
    with pytest.raises(widrow.WidrowError, match=message):
        fit(simulate_readings(ground_truth, None if poses == "constant" else rng))


def simulate_faulty_log(rng, fault):
    """Return readings with this `fault`, and the `fs` to calibrate them with."""
    readings = simulate_readings(draw_directions(rng, 600), rng)
    static_log = simulate_readings(np.repeat(draw_directions(rng, 40), 40, axis=0), rng)
    pose_errors = np.repeat(0.005 * rng.standard_normal((40, 3)), 40, axis=0)
    return {
        "none": (readings, None),
        "zero rows": (readings * (np.arange(600) % 4 > 0)[:, None], None),
        "zero rows in a log": (static_log * (rng.random((1600, 1)) > 0.25), 40),
        "stuck rows": (np.where(np.arange(600)[:, None] < 200, [33000, 32000, 32767], readings), None),
        "clipped": (readings.round().clip(29200, 36200), None),
        "error in each pose": (static_log + 4096 * pose_errors, None),
        "six faces": (simulate_readings(np.repeat(FACES, 50, axis=0), rng), None),
    }[fault]


@pytest.mark.parametrize(
    "fault", ["none", "zero rows", "zero rows in a log", "stuck rows", "clipped", "error in each pose", "six faces"]
)
def test_uncertainty_matches_true_error(fault):
    ratios = []
    for seed in range(8):
        samples, fs = simulate_faulty_log(np.random.default_rng(seed), fault)
        calibration = widrow.calibrate(samples, fs=fs)
        ratios.append(compute_rms_error_mg(calibration) / 1000 / calibration.uncertainty)
    assert max(ratios) < 2.5
    assert 0.5 < np.median(ratios) < 1.5
    assert ("Excluded" in str(calibration)) == ("rows" in fault or fault == "clipped")


@pytest.mark.parametrize("fault", ["zero rows in a log", "clipped"])
def test_calibrator_excludes_invalid_readings(rng, fault):
    samples, fs = simulate_faulty_log(rng, fault)
    assert compute_rms_error_mg(calibrate_online(samples, fs=fs)) < 4


@parametrize_batch_and_online
@pytest.mark.parametrize("gain", [1, 4])
def test_calibration_rejects_signed_integers_logged_as_unsigned(rng, fit, gain):
    signed = (gain * (simulate_readings(draw_directions(rng, 300), rng) - 32768)).astype(np.int16)
    with pytest.raises(widrow.WidrowError, match="signed integers logged as unsigned"):
        fit(signed.view(np.uint16))


def simulate_continuous_rotation(rng, radians_per_second):
    azimuths = radians_per_second * np.arange(2400) / 20
    elevations = 0.113 * azimuths
    directions = [np.cos(azimuths) * np.cos(elevations), np.sin(azimuths) * np.cos(elevations), np.sin(elevations)]
    return simulate_readings(np.transpose(directions), rng, 0.002)


@parametrize_batch_and_online
def test_calibration_rejects_sensor_that_is_never_static(rng, fit):
    with pytest.raises(widrow.WidrowError, match="never static"):
        fit(simulate_continuous_rotation(rng, 2), fs=20)


def test_uncertainty_includes_slow_rotation(rng):
    calibration = widrow.calibrate(simulate_continuous_rotation(rng, 0.8), fs=20)
    assert compute_rms_error_mg(calibration) / 1000 == pytest.approx(calibration.uncertainty, rel=0.5)


def test_calibration_matches_axes_by_name_after_saving(rng, tmp_path):
    frame = pd.DataFrame(simulate_readings(draw_directions(rng, 200), rng), columns=list("xyz"))
    reordered = frame[list("zxy")]
    calibrator = widrow.Calibrator()
    calibrator.process(frame[:100])
    widrow.save(calibrator, tmp_path / "model.json")
    calibrator = widrow.load(tmp_path / "model.json")
    calibrator.process(reordered[100:])
    np.testing.assert_array_equal(calibrator.calibration.matrix, calibrate_online(frame).matrix)
    widrow.save(widrow.calibrate(frame), tmp_path / "model.json")
    calibration = widrow.load(tmp_path / "model.json")
    pd.testing.assert_frame_equal(calibration.apply(reordered), calibration.apply(frame)[list("zxy")])
    pd.testing.assert_series_equal(calibration.apply(reordered.iloc[0]), calibration.apply(reordered).iloc[0])
    with pytest.raises(widrow.WidrowError, match=r"\[gx, gy, gz\], but \[x, y, z\]"):
        calibration.apply(frame.add_prefix("g"))


def test_calibrator_is_invariant_to_chunking_and_saving(rng, tmp_path):
    log, calibrator = simulate_readings(np.repeat(draw_directions(rng, 100), 10, axis=0), rng), widrow.Calibrator(fs=10)
    for chunk in np.split(log, [1, 2, 77, 77, 600]):
        calibrator.process(chunk)
        widrow.save(calibrator, tmp_path / "calibrator.json")
        calibrator = widrow.load(tmp_path / "calibrator.json")
    widrow.save(calibrator.calibration, tmp_path / "calibration.json")
    np.testing.assert_array_equal(
        widrow.load(tmp_path / "calibration.json").apply(log), calibrate_online(log, fs=10).apply(log)
    )


def test_printed_c_constants_match_calibration(rng):
    calibration = widrow.calibrate(simulate_readings(draw_directions(rng, 100), rng))
    printed = [float(number) for number in re.findall(r"(-?\d+\.\d*(?:e[-+]\d+)?)f", str(calibration))]
    np.testing.assert_allclose(printed, [*calibration.offset, *calibration.matrix.flat], rtol=1e-8)


def test_batch_and_online_calibration_agree_on_xsens_log(recordings):
    log = np.loadtxt(recordings / "calibration/xsens/xsens_acc.mat")[:, 1:]
    batch = widrow.calibrate(log, fs=100)
    assert batch.lengths[1].std() < 5e-4
    assert np.abs(calibrate_online(log, fs=100).apply(batch.poses) - batch.apply(batch.poses)).max() < 3e-3


def test_calibration_apply_preserves_input_layout(rng):
    raw = simulate_readings(draw_directions(rng, 100), rng)
    calibration = widrow.calibrate(raw.T, axis=1)
    expected = (raw - calibration.offset) @ calibration.matrix.T
    frame = pd.DataFrame(raw, range(100, 200), list("xyz"))
    pd.testing.assert_frame_equal(calibration.apply(frame), pd.DataFrame(expected, frame.index, frame.columns))
    np.testing.assert_allclose(calibration.apply(raw.T, axis=1), expected.T)
    np.testing.assert_allclose(calibration.apply(raw[0]), expected[0])
    assert np.isnan(calibration.apply([np.inf, 0, 0])).all()
    with pytest.raises(widrow.WidrowError, match="pass axis=1"):
        widrow.calibrate(raw.T)


def test_frozen_calibrator_does_not_adapt(rng):
    raw, calibrator = simulate_readings(draw_directions(rng, 200), rng), widrow.Calibrator()
    calibrator.process(raw)
    calibrator.frozen, expected = True, calibrator.calibration.as_dict()
    calibrator.process(raw + 20)
    assert calibrator.calibration.as_dict() == expected


def test_ellipsoid_jacobian_matches_finite_differences(rng):
    problem = EllipsoidProblem(rng.standard_normal((20, 3)), rng.standard_normal((6, 3, 3)))
    parameters = rng.standard_normal(9)
    numerical = approx_fprime(parameters, problem.compute_distances)
    np.testing.assert_allclose(problem.compute_jacobian(parameters), numerical, rtol=1e-3, atol=1e-5)

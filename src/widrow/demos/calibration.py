"""An accelerometer calibrated online while it is rotated and its offset drifts."""

import functools

import numpy as np

import widrow
from widrow.demos.common import BLUE, GRAY, ORANGE, Array, add_legend, add_line, compute_rms
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

POSE_COUNT = 800
INITIAL_POSE_COUNT = 70
CHUNK_POSE_COUNT = 10
SCALE_AND_SKEW = np.array([[1.15, 0.1, -0.04], [0, 0.88, 0.06], [0, 0, 1.05]])
OFFSET_G = np.array([0.12, -0.1, 0.05])
ANGLES = np.linspace(0, 2 * np.pi, 100)
UNIT_CIRCLE = np.column_stack([np.cos(ANGLES), np.sin(ANGLES), 0 * ANGLES])  # a full rotation about the z axis


def simulate_readings(gravity: Array, drift: float | Array) -> Array:
    """Return the sensor's readings in g, with `drift` added to the offset of its x axis."""
    return np.asarray(gravity @ SCALE_AND_SKEW.T + OFFSET_G + np.multiply.outer(drift, [1, 0, 0]))


def build_demo() -> Demo:
    demo = Demo(
        "Calibration by minimal disturbance",
        "At rest, gravity must read 1 g; each pose applies a fraction of the minimum-norm update that achieves this.",
        poses=RangeControl("Poses", minimum=INITIAL_POSE_COUNT, maximum=POSE_COUNT, initial=POSE_COUNT),
        drift=RangeControl("Drift of x (g)", minimum=0, maximum=0.4, initial=0.2),
        noise=RangeControl("Noise (g)", minimum=0, maximum=0.02, initial=0.005),
    )
    gravity, unit_noise = np.random.default_rng(0).standard_normal((2, POSE_COUNT, 3))
    gravity /= np.linalg.norm(gravity, axis=1, keepdims=True)

    circle_axes, magnitude_axes = demo.create_panels("AB", widths=(2, 3))
    circle_axes.plot(*UNIT_CIRCLE.T[:2], ":", color="black", linewidth=1.5, label="1 g", zorder=3)
    circle_axes.set(
        xlabel="x (g), rotating about z", ylabel="y (g)", xlim=(-1.4, 1.8), ylim=(-1.4, 1.4), aspect="equal"
    )
    styles = [(GRAY, "raw"), (ORANGE, f"fitted once, to {INITIAL_POSE_COUNT} poses"), (BLUE, "minimal disturbance")]
    circle_lines = [add_line(circle_axes, "-", color, linewidth=2) for color, _ in styles]
    magnitude_lines = [add_line(magnitude_axes, ".", *style, markersize=4) for style in styles]
    magnitude_axes.set(xlabel="Pose", ylabel="Magnitude of the reading (g)", xlim=(0, POSE_COUNT), ylim=(0.55, 1.7))
    add_legend(circle_axes)
    add_legend(magnitude_axes, markerscale=2.5)

    @functools.lru_cache(maxsize=1)
    def run_calibrator(drift: float, noise: float) -> tuple[Array, list[widrow.Calibration]]:
        """Return the readings, and the calibration after the initial poses and after each further chunk."""
        readings = simulate_readings(gravity, np.linspace(0, drift, POSE_COUNT)) + noise * unit_noise
        calibrator = widrow.Calibrator()
        calibrations = []
        for chunk in np.split(readings, range(INITIAL_POSE_COUNT, POSE_COUNT, CHUNK_POSE_COUNT)):
            calibrator.process(chunk)
            calibrations.append(calibrator.calibration)
        return readings, calibrations

    def redraw_panels(poses: int, drift: float, noise: float) -> str:
        readings, calibrations = run_calibrator(drift, noise)
        chunks = np.split(readings, range(INITIAL_POSE_COUNT, POSE_COUNT, CHUNK_POSE_COUNT))
        # Each chunk but the first is corrected with the calibration from before that chunk.
        corrected = np.vstack(
            [
                calibration.apply(chunk)
                for calibration, chunk in zip([calibrations[0], *calibrations], chunks, strict=False)
            ]
        )
        for curve, values in zip(magnitude_lines, (readings, calibrations[0].apply(readings), corrected), strict=True):
            curve.set_data(np.arange(poses), np.linalg.norm(values[:poses], axis=1))
        raw_circle = simulate_readings(UNIT_CIRCLE, drift * poses / POSE_COUNT)
        circles = (
            raw_circle,
            calibrations[0].apply(raw_circle),
            calibrations[(poses - INITIAL_POSE_COUNT) // CHUNK_POSE_COUNT].apply(raw_circle),
        )
        for curve, values in zip(circle_lines, circles, strict=True):
            curve.set_data(*values.T[:2])
        errors = [compute_rms(np.linalg.norm(values, axis=1) - 1) for values in circles]
        return "Magnitude error: {:.1%} raw, {:.1%} fitted once, and {:.1%} by minimal disturbance.".format(*errors)

    return demo.connect_redraw(redraw_panels)

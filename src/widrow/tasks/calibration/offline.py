"""`calibrate`: batch calibration from a complete log."""

import math

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.tasks.calibration.ellipsoid_fit import EllipsoidFit, fit_ellipsoid
from widrow.tasks.calibration.geometry import make_fibonacci_sphere
from widrow.tasks.calibration.poses import (
    as_readings,
    compute_static_threshold,
    compute_window_statistics,
    get_axis_names,
    get_window_length,
)
from widrow.tasks.calibration.result import Calibration, build_calibration
from widrow.tasks.calibration.screening import mask_invalid_readings
from widrow.validation import Array, validate_real

_MAX_FITTED_POSE_COUNT = 50_000
# Both are fractions of the radius.
_MIN_TESTED_SHRINKAGE = 1e-4
_MAX_MOTION_ERROR = 0.01
_TEST_DIRECTION_COUNT = 64


def calibrate(
    samples: ArrayLike, sensor: str = "accelerometer", fs: float | None = None, norm: float = 1.0, *, axis: int = 0
) -> Calibration:
    """Estimate the scale, skew and offset that give raw readings the same magnitude in every orientation.

    If the poses determine only a simpler model, that model is fitted and noted in the result. If they determine
    none, the error names the poses to add.

    Parameters
    ----------
    samples
        A row of x, y and z for each reading, in any units. Rows that are not finite, all zero or clipped are
        excluded. The column names of a DataFrame are stored as `.axes`.
    sensor
        "accelerometer", whose matrix is upper triangular, or "magnetometer", whose matrix is symmetric.
    fs
        The sampling rate in Hz. With it, an accelerometer's samples are a time series, in which static poses
        are detected. Without it, each row is a pose.
    norm
        The target magnitude of calibrated readings, such as 9.81.
    axis
        The time axis.

    Returns
    -------
    Calibration
        `.apply(raw)` is `matrix @ (raw - offset)` for each reading.

    Examples
    --------
    >>> import numpy as np
    >>> faces = 512 + 100 * np.vstack([np.eye(3), -np.eye(3)])
    >>> calibrate(faces).apply([562, 487, 612]).round(6).tolist()
    [0.5, -0.25, 1.0]
    """
    window_length = get_window_length(sensor, fs)
    norm = validate_real("norm", norm, exclusive_minimum=True)
    readings, exclusion_notes = mask_invalid_readings(as_readings("samples", samples, axis)[0])
    poses, window_stds = compute_window_statistics(readings, window_length)
    notes = list(exclusion_notes)
    if window_length > 1 and len(poses):
        is_static = window_stds <= compute_static_threshold(window_stds)
        poses, window_stds = poses[is_static], window_stds[is_static]
        notes.append(
            f"Each reading is the mean of {window_length} static samples; "
            f"the sensor was static {is_static.mean():.0%} of the time."
        )
    stride = max(-(-len(poses) // _MAX_FITTED_POSE_COUNT), 1)
    poses, window_stds = poses[::stride], window_stds[::stride]
    try:
        fit = fit_ellipsoid(poses, sensor == "magnetometer")
        fit = fit._replace(uncertainty=math.hypot(fit.uncertainty, _estimate_motion_error(fit, poses, window_stds)))
    except WidrowError as error:
        remedy = "; hold each pose for a second, or omit fs if each row is a pose" if window_length > 1 else ""
        exclusions = "".join(f". {note.removesuffix('.')}" for note in exclusion_notes)
        raise WidrowError(f"{error}{remedy}{exclusions}") from None
    return build_calibration(fit, poses, sensor, norm, notes, get_axis_names(samples, axis))


def _estimate_motion_error(fit: EllipsoidFit, poses: Array, window_stds: Array) -> float:
    """Return the error of an accelerometer's `fit` if the variation within its windows is rotation, or raise if large.

    The mean of unit vectors whose variance is v has a length of about 1 - v / 2.
    """
    shrinkages = (window_stds * np.trace(fit.matrix) / 3) ** 2 / 2
    if shrinkages.max() < _MIN_TESTED_SHRINKAGE:
        return 0.0
    corrected = fit_ellipsoid(poses + shrinkages[:, None] * (poses - fit.offset), symmetric=False)
    directions = make_fibonacci_sphere(_TEST_DIRECTION_COUNT)
    readings = corrected.offset + np.linalg.solve(corrected.matrix, directions.T).T
    error = float(np.linalg.norm((readings - fit.offset) @ fit.matrix.T - directions)) / math.sqrt(len(directions))
    if error > _MAX_MOTION_ERROR:
        raise WidrowError(f"the sensor is never static, and its motion would cause an error of {error:.1%}")
    return error

"""`Calibrator`: a batch fit to the first poses, followed by minimal disturbance updates."""

import contextlib
import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.model_state import (
    MAX_COUNT,
    Checkpoint,
    Fields,
    ModelState,
    restore_array,
    validate_array,
    validate_finite_array,
    validate_index,
)
from widrow.tasks.calibration import disturbance
from widrow.tasks.calibration.ellipsoid_fit import FULL_MODEL, EllipsoidFit, fit_ellipsoid
from widrow.tasks.calibration.poses import (
    as_readings,
    compute_static_threshold,
    compute_window_statistics,
    find_axis_order,
    get_axis_names,
    get_window_length,
)
from widrow.tasks.calibration.result import Calibration, build_calibration, validate_axis_names
from widrow.tasks.calibration.screening import mask_invalid_readings, mask_zero_readings
from widrow.validation import Array, validate_bool, validate_real, validate_sampling_rate

_MAX_INITIAL_POSE_COUNT = 96  # widely spaced poses stored until they determine the full model
_MAX_STORED_POSE_COUNT = 512
_MAX_STORED_WINDOW_COUNT = 600
_MIN_FIT_INTERVAL_POSES = 32
_MAX_FIT_INTERVAL_POSES = 4096
_FIT_INTERVAL_DIVISOR = 8  # poses received / poses until the next attempt at the batch fit
_MIN_INLIER_COUNT = 18
_MAX_STATIC_STD = 0.05  # as a fraction of `norm`; a window that varies more is in motion
_INITIAL_MEAN_ERROR = 0.02  # as a fraction of `norm`
_CHECKPOINT_LAYOUT = "calibrator/1"


class Calibrator:
    """Calibrate online in bounded memory, by the minimum-norm update that fits each new pose.

    The first poses are stored and fitted as by `calibrate`, until they determine the full model; that fit sets the
    scale and the initial state of the updates. The result is independent of the chunk sizes, and `widrow.save`
    stores the complete state.

    Parameters
    ----------
    sensor
        "accelerometer" or "magnetometer".
    fs
        The sampling rate in Hz. With it, an accelerometer's static poses are detected. Without it, each row is a pose.
    norm
        The target magnitude of calibrated readings, such as 9.81.

    Attributes
    ----------
    frozen
        If True, adaptation is disabled and the calibration stays fixed.

    Examples
    --------
    >>> calibrator = Calibrator()
    >>> for face in 512 + 100 * np.vstack([np.eye(3), -np.eye(3)]):
    ...     calibrator.process(face)
    >>> calibrator.calibration.offset.round(6).tolist()
    [512.0, 512.0, 512.0]
    """

    def __init__(self, sensor: str = "accelerometer", fs: float | None = None, norm: float = 1.0) -> None:
        self._window_length = get_window_length(sensor, fs)
        self.sensor = sensor
        self.fs = validate_sampling_rate(fs)
        self.norm = validate_real("norm", norm, exclusive_minimum=True)
        self.reset()

    def reset(self) -> None:
        """Restore the initial state."""
        self.frozen = False
        self._pending_samples = np.empty((0, 3))
        self._poses = np.empty((0, 3))
        self._window_stds = np.empty(0)
        self._axes: list[str] | None = None
        self._limits = np.array([[math.inf] * 3, [-math.inf] * 3])  # the minimum and maximum since adaptation began
        self._pose_count = 0
        self._next_fit_pose_count = _MIN_FIT_INTERVAL_POSES
        # `_affine` is applied to `(pose - _origin) * _scale`. It is empty until the batch fit succeeds.
        self._affine = np.empty((0, 4))
        self._origin = np.zeros(3)
        self._scale = 1.0
        self._scalars, self._visit_counts = disturbance.make_initial_state()

    def process(self, samples: ArrayLike) -> None:
        """Update the calibration with new readings.

        Parameters
        ----------
        samples
            One reading of x, y and z, or a row for each. Rows that are not finite, all zero or clipped are excluded.
            The columns of a DataFrame are matched by name to those of the first one.
        """
        readings = as_readings("samples", samples)[0][:, find_axis_order("samples", samples, self._axes)]
        readings = np.vstack([self._pending_samples, mask_zero_readings(readings)[0]])
        self._axes = self._axes or get_axis_names(samples)
        if self.frozen:
            self._pending_samples = self._pending_samples[:0]
            return
        poses, window_stds = compute_window_statistics(readings, self._window_length)
        self._pending_samples = readings[len(readings) // self._window_length * self._window_length :].copy()
        if self._window_length > 1:
            is_static = np.array([self._detect_static_window(window_std) for window_std in window_stds], bool)
            poses, window_stds = poses[is_static], window_stds[is_static]
        while len(poses) and not len(self._affine):
            batch, poses = np.split(poses, [self._next_fit_pose_count - self._pose_count])
            self._poses = np.vstack([self._poses, batch])
            self._pose_count += len(batch)
            if self._pose_count == self._next_fit_pose_count:
                self._try_batch_fit()
        if len(poses):
            poses = self._drop_clipped_poses(poses[window_stds[-len(poses) :] * self._scale <= _MAX_STATIC_STD])
            is_accepted = np.zeros(len(poses), bool)
            points = np.ascontiguousarray((poses - self._origin) * self._scale)
            disturbance.process_poses(
                self._affine, points, self._is_symmetric, self._scalars, self._visit_counts, is_accepted
            )
            self._poses = np.vstack([self._poses, poses[is_accepted]])[-_MAX_STORED_POSE_COUNT:]

    @property
    def calibration(self) -> Calibration:
        """The current calibration. Until the poses determine one, raises a WidrowError that names the poses to add."""
        if not len(self._affine):
            fit, poses, notes = self._fit_stored_poses()
            return build_calibration(fit, poses, self.sensor, self.norm, notes, self._axes)
        matrix, translation = self._affine[:, :3], self._affine[:, 3]
        offset = self._origin - np.linalg.solve(matrix, translation) / self._scale
        count = int(self._scalars[disturbance.STEP_COUNT])
        scaled_matrix = self.norm * self._scale * matrix
        return Calibration(
            scaled_matrix,
            offset,
            self.sensor,
            self.norm,
            FULL_MODEL,
            self._poses.copy(),
            count,
            math.nan,
            [],
            self._axes,
        )

    @property
    def _is_symmetric(self) -> bool:
        return self.sensor == "magnetometer"

    def _detect_static_window(self, window_std: float) -> bool:
        """Add `window_std` to the history, and return whether its window is static."""
        self._window_stds = np.append(self._window_stds[-_MAX_STORED_WINDOW_COUNT:], window_std)
        return window_std <= compute_static_threshold(self._window_stds)

    def _drop_clipped_poses(self, poses: Array) -> Array:
        """Return the poses that do not repeat the minimum or maximum of an axis, as those of a saturated sensor do."""
        minima = np.minimum.accumulate(np.vstack([self._limits[0], poses]))
        maxima = np.maximum.accumulate(np.vstack([self._limits[1], poses]))
        self._limits = np.array([minima[-1], maxima[-1]])
        is_at_limit = (poses == minima[:-1]) | (poses == maxima[:-1])
        return np.compress(~is_at_limit.any(axis=1), poses, axis=0)

    def _fit_stored_poses(self) -> tuple[EllipsoidFit, Array, list[str]]:
        """Return the batch fit, the valid poses that it is of, and notes on the others."""
        poses, notes = mask_invalid_readings(self._poses)
        poses = poses[~np.isnan(poses[:, 0])]
        fit = fit_ellipsoid(poses, self._is_symmetric)
        static_stds = self._window_stds[self._window_stds <= compute_static_threshold(self._window_stds)]
        if len(static_stds) and np.median(static_stds) * np.trace(fit.matrix) / 3 > _MAX_STATIC_STD:
            raise WidrowError("the sensor is never static; hold each pose for a second")
        return fit, poses, notes

    def _try_batch_fit(self) -> None:
        self._poses = _select_farthest_points(self._poses, _MAX_INITIAL_POSE_COUNT)
        self._next_fit_pose_count += min(
            max(_MIN_FIT_INTERVAL_POSES, self._pose_count // _FIT_INTERVAL_DIVISOR), _MAX_FIT_INTERVAL_POSES
        )
        with contextlib.suppress(WidrowError):  # retried when there are more poses
            fit, poses, _ = self._fit_stored_poses()
            if fit.model == FULL_MODEL and fit.inlier_mask.sum() >= _MIN_INLIER_COUNT:
                self._poses = poses[fit.inlier_mask]
                self._start_adaptation(fit.matrix, fit.offset, len(self._poses))

    def _start_adaptation(self, matrix: Array, offset: Array, pose_count: int) -> None:
        self._origin, self._scale = offset, float(np.trace(matrix) / 3)
        self._affine = np.column_stack([matrix / self._scale, np.zeros(3)])
        self._scalars[[disturbance.STEP_COUNT, disturbance.MEAN_ERROR]] = pose_count, _INITIAL_MEAN_ERROR

    def _export_state(self) -> ModelState:
        fitted_state = {"frozen": bool(self.frozen), "poses": self._poses.copy(), "matrix": None}
        fitted_state |= {"axes": self._axes, "limits": self._limits.copy()}
        if len(self._affine):
            calibration = self.calibration
            fitted_state |= {"matrix": calibration.matrix, "offset": calibration.offset, "count": calibration.count}
        arrays = (
            self._pending_samples,
            self._window_stds,
            self._affine,
            self._origin,
            self._scalars,
            self._visit_counts,
        )
        checkpoint = [self._pose_count, self._next_fit_pose_count, self._scale, *(array.copy() for array in arrays)]
        params = {"sensor": self.sensor, "fs": self.fs, "norm": self.norm}
        return ModelState(params, fitted_state, Checkpoint(_CHECKPOINT_LAYOUT, checkpoint))

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        calibrator = cls(**state.params)
        calibrator.frozen = validate_bool("frozen", state.fitted_state["frozen"])
        calibrator._poses = validate_finite_array("poses", state.fitted_state["poses"], (None, 3)).astype(float)
        calibrator._axes = validate_axis_names("axes", state.fitted_state["axes"])
        restore_array("limits", calibrator._limits, state.fitted_state["limits"])
        if (checkpoint := state.get_checkpoint_state(_CHECKPOINT_LAYOUT)) is None:
            calibrator._warm_start(state.fitted_state)
        else:
            calibrator._restore_checkpoint(checkpoint)
        return calibrator

    def _warm_start(self, fitted_state: Fields) -> None:
        self._pose_count = len(self._poses)
        self._next_fit_pose_count += self._pose_count
        if fitted_state["matrix"] is not None:
            matrix = validate_finite_array("matrix", fitted_state["matrix"], (3, 3)).astype(float) / self.norm
            offset = validate_finite_array("offset", fitted_state["offset"], (3,)).astype(float)
            self._start_adaptation(matrix, offset, validate_index("count", fitted_state["count"], MAX_COUNT))

    def _restore_checkpoint(self, checkpoint: list[Any]) -> None:
        pose_count, next_fit_count, scale, pending, window_stds, affine, origin, scalars, visit_counts = checkpoint
        self._next_fit_pose_count = validate_index("pose count of the next fit", next_fit_count, MAX_COUNT)
        self._pose_count = validate_index("pose count", pose_count, self._next_fit_pose_count)
        self._scale = validate_real("scale", scale, -math.inf)
        self._pending_samples = validate_array("pending readings", pending, (None, 3)).astype(float)
        self._window_stds = validate_array("window deviations", window_stds, (None,)).astype(float)
        affine = validate_finite_array("affine map", affine, (3 if len(affine) else 0, 4))
        self._affine = np.array(affine, float, order="C")
        restore_array("origin", self._origin, origin)
        restore_array("rule state", self._scalars, scalars)
        restore_array("cell counts", self._visit_counts, visit_counts)
        validate_index("step count", self._scalars[disturbance.STEP_COUNT], MAX_COUNT)

    def __repr__(self) -> str:
        return f"Calibrator({self.sensor!r}, fs={self.fs!r}, norm={self.norm!r})"


def _select_farthest_points(poses: Array, max_count: int) -> Array:
    """Return up to `max_count` poses by farthest-point sampling (Gonzalez, 1985) in the L1 norm."""
    selected_indices = [0]
    distances = np.abs(poses - poses[0]).sum(axis=1)
    while len(selected_indices) < max_count and distances.any():
        selected_indices.append(int(distances.argmax()))
        distances = np.minimum(distances, np.abs(poses - poses[selected_indices[-1]]).sum(axis=1))
    return poses[selected_indices]

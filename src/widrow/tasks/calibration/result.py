"""`Calibration`: the fitted parameters and their summary."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.model_state import ModelState, validate_array
from widrow.tasks.calibration.ellipsoid_fit import FULL_MODEL, EllipsoidFit, describe_missing_poses
from widrow.tasks.calibration.geometry import make_fibonacci_sphere, normalize_rows
from widrow.tasks.calibration.poses import as_readings, find_axis_order
from widrow.tasks.formatting import format_count
from widrow.tasks.summaries import Result, as_finite_or_none
from widrow.validation import Array

_MAX_STORED_POSE_COUNT = 2000
_COVERAGE_DIRECTION_COUNT = 500
_COVERAGE_ANGLE_DEGREES = 25


@dataclass(repr=False, eq=False)
class Calibration(Result):
    """The result of `calibrate`. Print it for a summary, plot it with `widrow.plot`, store it with `widrow.save`.

    Attributes
    ----------
    matrix, offset
        A calibrated reading is `matrix @ (raw - offset)`, whose magnitude at rest is `norm`.
    sensor, norm
        As given to `calibrate`.
    model
        The fitted model: "scale, skew and offset", or a simpler one if the poses do not determine that.
    poses, count
        Up to 2,000 of the raw readings fitted, and their total number.
    uncertainty
        The expected RMS error over all directions, as a fraction of `norm`; NaN if unknown.
    notes
        Additional messages for the summary, one sentence each.
    axes, units
        The names and the units of the three raw channels, in the order of `offset`; None if unknown.
    """

    matrix: Array
    offset: Array
    sensor: str
    norm: float
    model: str
    poses: Array
    count: int
    uncertainty: float
    notes: list[str]
    axes: list[str] | None = None
    units: list[str] | None = None

    def apply(self, raw: ArrayLike, *, axis: int = 0) -> Array:
        """Calibrate readings.

        Parameters
        ----------
        raw
            One reading of x, y and z, or a row for each. A reading with a non-finite value gives NaN. The
            columns of a DataFrame are matched to `axes` by name.
        axis
            The time axis.

        Returns
        -------
        ndarray
            In the shape of `raw`. A DataFrame gives a DataFrame with the same index and names.
        """
        readings, layout = as_readings("raw", raw, axis)
        order = find_axis_order("raw", raw, self.axes, axis)
        calibrated = np.empty(readings.shape)
        with np.errstate(invalid="ignore"):
            calibrated[:, order] = (readings[:, order] - self.offset) @ self.matrix.T
        if not np.isfinite(readings).all():
            calibrated[~np.isfinite(readings).all(axis=1)] = np.nan
        if np.ndim(raw) == 1:
            return layout._replace(is_1d=True).restore_layout(calibrated.T)
        return layout.restore_layout(calibrated)

    @property
    def lengths(self) -> tuple[Array, Array]:
        """The magnitudes of `poses` before calibration, divided by their mean, and after it, divided by `norm`."""
        raw_norms = np.linalg.norm(self.poses / np.abs(self.poses).max(), axis=1)
        return raw_norms / raw_norms.mean(), np.linalg.norm(self.apply(self.poses) / self.norm, axis=1)

    @property
    def coverage(self) -> float:
        """The fraction of all directions that lie within 25 degrees of a pose."""
        directions = make_fibonacci_sphere(_COVERAGE_DIRECTION_COUNT)
        max_cosines = np.max(directions @ normalize_rows(self.apply(self.poses) / self.norm).T, axis=1)
        return float(np.mean(max_cosines > math.cos(math.radians(_COVERAGE_ANGLE_DEGREES))))

    def as_c(self) -> str:
        """Return the parameters as C declarations."""

        def format_row(values: Array) -> str:
            return "{" + ", ".join(f"{value + 0:#.9g}f" for value in values) + "}"

        return "\n".join(
            [
                "/* calibrated[i] = sum over j of matrix[i][j] * (raw[j] - offset[j]) */",
                f"static const float {self.sensor}_offset[3] = {format_row(self.offset)};",
                f"static const float {self.sensor}_matrix[3][3] = {{",
                *(f"    {format_row(values)}," for values in self.matrix),
                "};",
            ]
        )

    @property
    def _title(self) -> str:
        return f"Calibrated the {self.sensor}'s {self.model} from {format_count(self.count, 'reading')}."

    def text(self) -> str:
        """Return a summary of the model, its accuracy and its parameters; `print` shows the same text."""
        std_before, std_after = map(np.std, self.lengths)
        details = (
            f"  standard deviation of magnitude {std_before:.2%} before and {std_after:.3%} after; "
            f"{self.coverage:.0%} of directions covered"
        )
        if math.isfinite(self.uncertainty):
            details += f"; expected error {self.uncertainty:.3%}"
        return "\n".join([self._title, details, *self.notes, self.as_c()])

    def as_dict(self) -> dict[str, Any]:
        """Return the summary as JSON-serialisable data. Non-finite values are None."""
        std_before, std_after = (float(lengths.std()) for lengths in self.lengths)
        return {
            "sensor": self.sensor,
            "model": self.model,
            "norm": self.norm,
            "axes": self.axes,
            "count": self.count,
            "coverage": self.coverage,
            "uncertainty": as_finite_or_none(self.uncertainty),
            "matrix": self.matrix.tolist(),
            "offset": self.offset.tolist(),
            "spread_before": std_before,
            "spread_after": std_after,
            "notes": list(self.notes),
        }

    def _export_state(self) -> ModelState:
        fitted_state = dict(vars(self))
        params = {name: fitted_state.pop(name) for name in ("sensor", "norm")}
        return ModelState(params, fitted_state)

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        calibration = cls(**state.params, **state.fitted_state)
        validate_array("matrix", calibration.matrix, (3, 3), "fiu")
        validate_array("offset", calibration.offset, (3,), "fiu")
        validate_array("poses", calibration.poses, (None, 3), "fiu")
        validate_axis_names("axes", calibration.axes)
        validate_axis_names("units", calibration.units)
        return calibration


def validate_axis_names(name: str, value: Any) -> list[str] | None:
    """Return `value` from a saved file if it is None or a list of three strings."""
    if value is not None and not (isinstance(value, list) and list(map(type, value)) == [str] * 3):
        raise WidrowError(f"{name} must be three strings")
    return value


def build_calibration(
    fit: EllipsoidFit, poses: Array, sensor: str, norm: float, notes: list[str], axes: list[str] | None
) -> Calibration:
    """Return `fit` scaled to the magnitude `norm`, with its limitations appended to a copy of `notes`."""
    inliers = poses[fit.inlier_mask]
    notes = list(notes)
    if outlier_count := len(poses) - len(inliers):
        notes.append(f"Excluded {format_count(outlier_count, 'outlier')}.")
    if fit.model != FULL_MODEL:
        advice = describe_missing_poses((inliers - fit.offset) @ fit.matrix.T)
        notes.append(f"The poses do not determine a more general model; {advice}.")
    if math.isnan(fit.uncertainty):
        notes.append("There are only as many poses as parameters, so the error cannot be estimated.")
    stored_poses = inliers[:: -(-len(inliers) // _MAX_STORED_POSE_COUNT)]
    return Calibration(
        norm * fit.matrix, fit.offset, sensor, norm, fit.model, stored_poses, len(inliers), fit.uncertainty, notes, axes
    )

"""Robust ellipsoid fitting, with the most general model that the poses determine.

An algebraic sphere fit initialises nonlinear least squares on geometric distances, with a Cauchy loss. The final
fit is to the inliers alone.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.calibration.geometry import EllipsoidProblem, normalize_rows
from widrow.tasks.calibration.uncertainty import estimate_uncertainty
from widrow.validation import Array

FULL_MODEL = "scale, skew and offset"

# The largest acceptable condition number of each model's design matrix, most general model first.
# For the full model, a sphere of poses gives 2, a hemisphere 17, and a cap of 60 degrees 130.
_MAX_CONDITION_BY_MODEL = {FULL_MODEL: 45, "scale and offset": 25, "one scale and offset": 5}
_INITIAL_CONDITION_MARGIN = 4  # allows for the error of directions from the sphere fit
# The RMS error from the terms that a model omits, for typical sensors: cross-axis gains of 2 %, and scales within 5 %.
_OMITTED_ERROR_BY_MODEL = {FULL_MODEL: 0, "scale and offset": 0.02, "one scale and offset": 0.05}

# Distances and standard deviations below are fractions of the radius.
_MIN_POSE_COUNT = 4
_RANGE_QUANTILES = (0.01, 0.99)
_MAX_INITIAL_COORDINATE = 2.5  # points beyond it are excluded from the sphere fit
_CELLS_PER_RADIUS = 4  # of the grid that measures pose density
_MAX_CELL_INDEX = 50
_MAX_ROBUST_POINTS_PER_CELL = 4
_SPHERE_ITERATION_COUNT = 5
_SPHERE_LOSS_SCALE = 0.2
_SPHERE_RCOND = 1e-6
_INITIAL_RESIDUAL_STD = 0.05
_MIN_RESIDUAL_STD = 1e-6
_MAX_RESIDUAL_STD = 0.08  # above it, the readings do not lie on an ellipsoid
_SCALE_ITERATION_COUNT = 3
_MAX_EVALUATION_COUNT = 25  # per call to least_squares
_LOSS_SCALE_SIGMAS = 4
_MAD_TO_STD = 1.48  # for Gaussian residuals
_OUTLIER_THRESHOLD_SIGMAS = 5
_MIN_OUTLIER_DISTANCE = 0.02
_MIN_INLIER_FRACTION = 2 / 3  # of the total sample weight
_MIN_AXIS_RATIO = 0.1  # smallest gain / largest gain
_MIN_SINGULAR_VALUE_SIGMAS = 0.8
_MAX_UNCERTAINTY = 0.03  # expected RMS error over all directions
# A direction is covered if its cosine with some pose reaches this: 1 for the axes, 2 for the diagonals of two axes.
_MIN_COSINE_BY_AXIS_COUNT = {1: 0.7, 2: 0.9}


class EllipsoidFit(NamedTuple):
    """A fit for which `matrix @ (raw - offset)` has unit norm."""

    matrix: Array
    offset: Array
    model: str
    uncertainty: float  # expected RMS error over all directions; NaN if there are no residual degrees of freedom
    inlier_mask: Array


def _make_basis(model: str, symmetric: bool) -> Array:
    """Return an orthonormal basis of the matrices that `model` allows."""
    standard_basis = np.eye(9).reshape(9, 3, 3)
    diagonal, upper = standard_basis[[0, 4, 8]], standard_basis[[1, 2, 5]]
    if model == FULL_MODEL:
        return np.concatenate([diagonal, (upper + upper.swapaxes(1, 2)) / np.sqrt(2) if symmetric else upper])
    return diagonal if model == "scale and offset" else np.eye(3)[None] / np.sqrt(3)


def fit_ellipsoid(poses: Array, symmetric: bool) -> EllipsoidFit:
    """Fit the most general model that `poses` determine. If there is none, raise a WidrowError naming poses to add."""
    if len(poses) < _MIN_POSE_COUNT:
        raise WidrowError(
            f"samples must contain at least {_MIN_POSE_COUNT} poses, got {len(poses)}; "
            "record the sensor on each of its six faces"
        )
    # Normalise the points to about the unit sphere: first by their range, then by a sphere fit.
    low, high = np.quantile(poses, _RANGE_QUANTILES, axis=0, method="nearest")
    scale = np.max(high - low) / 2 or np.ptp(poses, axis=0).max() / 2 or 1
    points = (poses - (low + high) / 2) / scale
    cell_indices = _assign_cells(points)
    is_near = np.abs(points).max(axis=1) < _MAX_INITIAL_COORDINATE
    sample_weights = np.where(is_near, _compute_sample_weights(cell_indices), 0)
    if np.sum(sample_weights) < _MIN_POSE_COUNT:  # one pose dominates the quantiles, so the others are not outliers
        scale = np.ptp(poses, axis=0).max() / 2 or 1
        points = (poses - (low + high) / 2) / scale
        cell_indices = _assign_cells(points)
        sample_weights = _compute_sample_weights(cell_indices)
    center, radius = _fit_sphere(points, sample_weights)
    points = (points - center) / radius
    origin = (low + high) / 2 + scale * center
    scale = scale * radius
    residual_stds = []
    for model in _MAX_CONDITION_BY_MODEL:
        fit, residual_std = _fit_model(points, sample_weights, cell_indices, model, symmetric)
        if fit:
            return fit._replace(matrix=fit.matrix / scale, offset=origin + scale * fit.offset)
        residual_stds.append(residual_std)
        if _MAX_RESIDUAL_STD < residual_std < np.inf:  # a simpler model would fit no better
            break
    if min(residual_stds) > _MAX_RESIDUAL_STD:
        raise WidrowError(
            "samples do not lie on an ellipsoid: they cover only one pose, or contain motion, interference or integer "
            "overflow; rotate the sensor through all orientations, and pass fs for an accelerometer log that "
            "contains motion"
        )
    raise WidrowError(f"the poses do not determine a calibration; {describe_missing_poses(points)}")


def describe_missing_poses(directions: Array) -> str:
    """Return a message that names the orientations that `directions` do not cover."""
    unit_vectors = normalize_rows(directions)
    for axis_count, min_cosine in _MIN_COSINE_BY_AXIS_COUNT.items():
        missing_poses = [
            (signs, axes)
            for axes in itertools.combinations(range(3), axis_count)
            for signs in itertools.product((1, -1), repeat=axis_count)
            if np.max(unit_vectors[:, axes] @ signs) / np.sqrt(axis_count) < min_cosine
        ]
        names = [
            "".join(f"{'-' if sign < 0 else '+'}{'xyz'[axis]}" for sign, axis in zip(*pose, strict=True))
            for pose in missing_poses
        ]
        if names:
            return f"add poses that read along {', '.join(names)}"
    return "add more poses in all directions, with less motion during each"


def _assign_cells(points: Array) -> Array:
    """Return the index of each point's cell in a regular grid. Only occupied cells are numbered."""
    grid_size = 2 * _MAX_CELL_INDEX + 1
    cell_keys = np.clip(np.round(_CELLS_PER_RADIUS * points), -_MAX_CELL_INDEX, _MAX_CELL_INDEX) @ [
        1,
        grid_size,
        grid_size**2,
    ]
    return np.unique(cell_keys, return_inverse=True)[1]


def _compute_sample_weights(cell_indices: Array) -> Array:
    """Return inverse-density weights, so that each pose has a total weight of about 1 regardless of its duration."""
    sample_weights: Array = 1 / np.bincount(cell_indices)[cell_indices]
    return sample_weights


def _thin_cells(cell_indices: Array) -> Array:
    """Return the indices of a few evenly spaced points of each cell, so that no repeated reading dominates a fit."""
    order = np.argsort(cell_indices, kind="stable")
    counts = np.bincount(cell_indices)
    offsets = np.outer(counts, np.arange(_MAX_ROBUST_POINTS_PER_CELL) + 0.5) / _MAX_ROBUST_POINTS_PER_CELL
    return np.unique(order[(np.cumsum(counts) - counts)[:, None] + offsets.astype(int)])


def _compute_weighted_median(values: Array, sample_weights: Array) -> float:
    return float(np.quantile(values, 0.5, weights=sample_weights, method="inverted_cdf"))


def _fit_sphere(points: Array, sample_weights: Array) -> tuple[Array, float]:
    """Return a centre and radius from an algebraic fit, made robust by iteratively reweighted least squares."""
    design = np.column_stack([2 * points, np.ones(len(points))])
    row_weights = np.sqrt(sample_weights)
    for _ in range(_SPHERE_ITERATION_COUNT):
        targets = np.sum(points**2, axis=1) * row_weights
        center = np.linalg.lstsq(design * row_weights[:, None], targets, rcond=_SPHERE_RCOND)[0][:3]
        distances = np.linalg.norm(points - center, axis=1)
        radius = _compute_weighted_median(distances, sample_weights) or 1
        row_weights = np.sqrt(sample_weights) / (1 + ((distances / radius - 1) / _SPHERE_LOSS_SCALE) ** 2)
    return center, radius


def _minimize_distances(problem: EllipsoidProblem, parameters: Array, residual_std: float) -> Array:
    from scipy.optimize import least_squares  # deferred: applying a saved calibration does not need it

    return least_squares(
        problem.compute_distances,
        parameters,
        problem.compute_jacobian,
        loss="cauchy",
        f_scale=_LOSS_SCALE_SIGMAS * residual_std,
        max_nfev=_MAX_EVALUATION_COUNT,
    ).x


def _fit_model(
    points: Array, sample_weights: Array, cell_indices: Array, model: str, symmetric: bool
) -> tuple[EllipsoidFit | None, float]:
    """Return the fit, or None if `points` do not determine `model`, and the residual standard deviation."""
    basis = _make_basis(model, symmetric)
    parameter_count = len(basis) + 3
    if len(points) < parameter_count:
        return None, np.inf

    problem = EllipsoidProblem(points, basis)
    parameters = np.append(np.zeros(3), np.trace(basis, axis1=1, axis2=2))
    residual_std = _INITIAL_RESIDUAL_STD
    fitted_rows = _thin_cells(cell_indices)
    if model == FULL_MODEL:  # the optimiser is slow where the poses do not determine the model, so test them first
        condition = np.linalg.cond(_build_design(problem, normalize_rows(points[fitted_rows])))
        if condition > _INITIAL_CONDITION_MARGIN * _MAX_CONDITION_BY_MODEL[model]:
            return None, np.inf
    for iteration in range(_SCALE_ITERATION_COUNT):
        if iteration == _SCALE_ITERATION_COUNT - 1:
            fitted_rows = np.flatnonzero(_find_inliers(problem.compute_distances(parameters), residual_std))
        parameters = _minimize_distances(EllipsoidProblem(points[fitted_rows], basis), parameters, residual_std)
        median_distance = _compute_weighted_median(np.abs(problem.compute_distances(parameters)), sample_weights)
        residual_std = max(_MAD_TO_STD * median_distance, _MIN_RESIDUAL_STD)
        if residual_std > 2 * _MAX_RESIDUAL_STD:
            break
    residuals, matrix = problem.compute_distances(parameters), problem.build_matrix(parameters)
    inlier_mask = _find_inliers(residuals, residual_std)
    gains = np.linalg.eigvalsh(matrix + matrix.T)
    # This rejects, for example, the few quantisation levels of a low-resolution sensor at rest.
    if sample_weights[inlier_mask].sum() < _MIN_INLIER_FRACTION * sample_weights.sum():
        return None, 1.0
    if (
        residual_std > _MAX_RESIDUAL_STD
        or inlier_mask.sum() < parameter_count
        or gains[0] < _MIN_AXIS_RATIO * gains[-1]
    ):
        return None, residual_std
    directions = normalize_rows((points[inlier_mask] - parameters[:3]) @ matrix.T)
    design = _build_design(problem, directions)
    row_weights = np.sqrt(sample_weights / sample_weights[inlier_mask].sum())[inlier_mask, None]
    singular_values = np.linalg.svd(design * row_weights, compute_uv=False)
    # Noise also spreads the directions, so the smallest singular value must exceed the noise level.
    if singular_values[-1] < max(
        singular_values[0] / _MAX_CONDITION_BY_MODEL[model], _MIN_SINGULAR_VALUE_SIGMAS * residual_std
    ):
        return None, residual_std
    uncertainty = estimate_uncertainty(problem, design, residuals[inlier_mask], _assign_cells(directions))
    if uncertainty > _MAX_UNCERTAINTY:
        return None, residual_std
    uncertainty = math.hypot(uncertainty, _OMITTED_ERROR_BY_MODEL[model])
    return EllipsoidFit(matrix, parameters[:3], model, uncertainty, inlier_mask), residual_std


def _build_design(problem: EllipsoidProblem, directions: Array) -> Array:
    """Return the sensitivity of the calibrated magnitude in each direction to each parameter."""
    return np.asarray(np.einsum("ni,nik->nk", directions, problem.compute_sensitivities(directions)))


def _find_inliers(residuals: Array, residual_std: float) -> Array:
    return np.abs(residuals) < max(_OUTLIER_THRESHOLD_SIGMAS * residual_std, _MIN_OUTLIER_DISTANCE)

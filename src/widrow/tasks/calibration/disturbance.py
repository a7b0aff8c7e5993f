"""Online calibration by the minimum-norm update that gives each new pose unit magnitude.

This applies the minimal disturbance principle (Widrow and Lehr, 1990, "30 years of adaptive neural networks") to the
constraint |S x + b| = 1.
"""

import math
from typing import Any

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.validation import Array

_MIN_STEP_SIZE = 0.01  # nonzero, to track sensor drift
_STEP_DECAY_COUNT = 30  # updates after which the step size is 0.5
# Distances and errors are fractions of the radius.
_MIN_POSE_DISTANCE = 0.1  # from the last accepted pose
_OUTLIER_ERROR_RATIO = 5  # outlier threshold / mean absolute error
_MIN_OUTLIER_THRESHOLD = 0.02
_MAX_OUTLIER_THRESHOLD = 0.3
_ERROR_MEMORY_POSES = 20
# A grid limits the updates per direction to _VISIT_MARGIN + _MAX_VISIT_RATIO * (mean visits per visited cell).
_CELLS_PER_AXIS = 7
_CELLS_PER_RADIUS = 2.5
_VISIT_MARGIN = 3
_MAX_VISIT_RATIO = 2.5
_MIN_VISITED_CELL_COUNT = 20.0  # lower bound on the denominator of that mean
# Indices into `scalars`. _LAST_POSE is the first of three coordinates.
STEP_COUNT, MEAN_ERROR, _VISITED_CELL_COUNT, _TOTAL_VISIT_COUNT, _LAST_POSE = range(5)


def make_initial_state() -> tuple[Array, Array]:
    """Return the initial `scalars` and `visit_counts` for `process_poses`."""
    return np.zeros(_LAST_POSE + 3), np.zeros(_CELLS_PER_AXIS**3)


@inline
def _apply_affine_row(affine: Array, x: Array, row: int) -> Any:
    return affine[row, 0] * x[0] + affine[row, 1] * x[1] + affine[row, 2] * x[2] + affine[row, 3]


@kernel
def update_affine(affine: Array, x: Array, step_size: float, symmetric: bool, gradient: Array) -> None:
    """Apply the fraction `step_size` of the gradient step that makes |S x + b| = 1, where `affine` is [S b].

    S is symmetric or upper triangular. `gradient` is scratch space for the gradient of |S x + b|^2 / 2.
    """
    for i in range(3):
        gradient[i, 3] = _apply_affine_row(affine, x, i)
    for i in range(3):
        for j in range(3):
            if symmetric:
                gradient[i, j] = (gradient[i, 3] * x[j] + gradient[j, 3] * x[i]) / 2
            else:
                gradient[i, j] = gradient[i, 3] * x[j] if j >= i else 0.0
    # With u = S x + b and v = gradient @ [x 1], solve |u - root * v|^2 = 1 for the root nearer zero.
    uu = uv = vv = 0.0
    for i in range(3):
        u, v = gradient[i, 3], _apply_affine_row(gradient, x, i)
        uu, uv, vv = uu + u * u, uv + u * v, vv + v * v
    root = (uu - 1) / (uv + math.sqrt(max(uv * uv - vv * (uu - 1), 0.0)))
    for i in range(3):
        for j in range(4):
            affine[i, j] -= step_size * root * gradient[i, j]


@kernel
def process_poses(
    affine: Array, points: Array, symmetric: bool, scalars: Array, visit_counts: Array, is_accepted: Array
) -> None:
    """Update `affine` with each point x, skipping repeated poses, outliers and over-represented directions."""
    gradient = np.empty((3, 4))
    for n in range(len(points)):
        x = points[n]
        squared_distance = 0.0
        squared_norm = 0.0
        cell = 0
        for i in range(3):
            u = _apply_affine_row(affine, x, i)  # component i of S x + b
            squared_distance += (x[i] - scalars[_LAST_POSE + i]) ** 2
            squared_norm += u * u
            coordinate = min(max(_CELLS_PER_RADIUS * u + _CELLS_PER_AXIS / 2, 0.0), _CELLS_PER_AXIS - 1.0)
            cell = _CELLS_PER_AXIS * cell + int(coordinate)
        if math.isnan(squared_norm):  # after an overflow, `cell` is not a valid index
            continue
        visited_cell_count = max(scalars[_VISITED_CELL_COUNT], _MIN_VISITED_CELL_COUNT)
        max_visit_count = _VISIT_MARGIN + _MAX_VISIT_RATIO * scalars[_TOTAL_VISIT_COUNT] / visited_cell_count
        if squared_distance < _MIN_POSE_DISTANCE**2 or visit_counts[cell] > max_visit_count:
            continue
        error = abs(math.sqrt(squared_norm) - 1)
        threshold = min(max(_OUTLIER_ERROR_RATIO * scalars[MEAN_ERROR], _MIN_OUTLIER_THRESHOLD), _MAX_OUTLIER_THRESHOLD)
        scalars[MEAN_ERROR] += (min(error, threshold) - scalars[MEAN_ERROR]) / _ERROR_MEMORY_POSES
        if error < threshold:
            step_size = max(1 / (1 + scalars[STEP_COUNT] / _STEP_DECAY_COUNT), _MIN_STEP_SIZE)
            update_affine(affine, x, step_size, symmetric, gradient)
            scalars[STEP_COUNT] += 1
            scalars[_TOTAL_VISIT_COUNT] += 1
            if visit_counts[cell] == 0:
                scalars[_VISITED_CELL_COUNT] += 1
            visit_counts[cell] += 1
            is_accepted[n] = True
            for i in range(3):
                scalars[_LAST_POSE + i] = x[i]

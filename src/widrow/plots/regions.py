"""Plot of a classifier's decision regions, with the decision boundary of each unit in its first layer."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from sklearn.pipeline import Pipeline

from widrow.networks.validation import get_input_names
from widrow.plots.figures import sanitize_label
from widrow.validation import Array

_GRID_SIZE = 300  # points per axis
_MAX_BOUNDARY_COUNT = 32
_MAX_POINT_COUNT = 5000
_MAX_LEGEND_CLASS_COUNT = 20
_INPUTS_PER_CHUNK = 16  # the grid is split into one more chunk for each this many inputs, to bound memory
_INPUT_WEIGHT_FRACTION = 1e-4  # of the largest weight; the scale of the inputs in the projection
_MARKERS = "os^vDP<>Xp"


class ProjectionPlane(NamedTuple):
    """The inputs `origin + coordinates @ directions`, and the matrix that takes inputs back to coordinates."""

    origin: Array
    directions: Array
    inverse: Array
    names: list[str]


def get_first_layer(network: Any) -> tuple[Array, Array]:
    """Return the first layer's weights, of shape (inputs, units), and its biases."""
    if hasattr(network, "coefs_"):
        return network.coefs_[0], network.intercepts_[0]
    return np.atleast_2d(network.coef_).T, np.atleast_1d(network.intercept_)


def can_draw_regions(network: Any, estimator: Any, x: Any) -> bool:
    """Return whether each row has one label and a plane can be plotted.

    `estimator` is `network`, or its last step if it is a pipeline.
    """
    if getattr(estimator, "multilabel_", False):
        return False
    if network is estimator:
        return bool(x is not None or network.n_features_in_ <= 2)
    return x is not None and np.shape(x)[1:] in ((1,), (2,)) and np.asarray(x).dtype.kind in "biuf"


def draw_regions(network: Any, x: Any, y: Array | None, axes: Axes) -> None:
    """Draw the decision regions.

    With more than two inputs, draw the plane through the mean of `x` in which the first layer's activations vary most.
    """
    rows = network.extent_ if x is None else np.asarray(x, float)
    plane = _compute_projection_plane(network, rows)
    points = (rows - plane.origin) @ plane.inverse
    minima = points.min(axis=0)
    maxima = points.max(axis=0)
    margins = np.where(maxima > minima, 0.12 * (maxima - minima), 1)
    grid_x, grid_y = np.linspace(minima - margins, maxima + margins, _GRID_SIZE).T
    chunks = np.array_split(
        np.stack(np.meshgrid(grid_x, grid_y), axis=-1).reshape(-1, 2), 1 + rows.shape[1] // _INPUTS_PER_CHUNK
    )
    decisions, chunk_activations = zip(*(_evaluate_plane(network, plane, chunk) for chunk in chunks), strict=True)
    labels = np.concatenate(decisions).reshape(_GRID_SIZE, _GRID_SIZE)
    activations = np.concatenate(chunk_activations)
    classes = network.classes_
    colors = colormaps["tab10" if len(classes) <= 10 else "tab20"](np.arange(len(classes)) % 20)
    extent = grid_x[0], grid_x[-1], grid_y[0], grid_y[-1]
    axes.imshow(colors[np.searchsorted(classes, labels)], alpha=0.25, extent=extent, origin="lower", aspect="auto")
    for unit_activations in activations.T.reshape(-1, _GRID_SIZE, _GRID_SIZE):
        if unit_activations.min() < 0 < unit_activations.max():
            axes.contour(grid_x, grid_y, unit_activations, [0], colors="0.3", linewidths=0.8, linestyles="dashed")
    handles = []
    plotted_rows = slice(None, None, 1 + len(points) // _MAX_POINT_COUNT)
    for index, label in enumerate(classes):
        style: dict[str, Any] = {"color": colors[index], "marker": _MARKERS[index % len(_MARKERS)], "linestyle": ""}
        handles.append(Line2D([], [], **style))
        if y is not None:
            class_points = points[plotted_rows][y.ravel()[plotted_rows] == label]
            axes.plot(*class_points.T, markersize=8 if len(points) < 50 else 3, **style)
    if len(classes) <= _MAX_LEGEND_CLASS_COUNT:
        names = [sanitize_label(str(label), 20) for label in classes]
        axes.legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.set_title("Decision regions" + (", in a slice through the mean" if rows.shape[1] > 2 else ""))
    axes.set(xlabel=sanitize_label(plane.names[0]), ylabel=sanitize_label(plane.names[1]))
    axes.yaxis.set_visible(rows.shape[1] > 1)


def _compute_projection_plane(network: Any, rows: Array) -> ProjectionPlane:
    """Return the plane to plot.

    With more than two inputs, its coordinates are the first two principal components of the first layer's activations.
    """
    input_count = rows.shape[1]
    if input_count <= 2:
        return ProjectionPlane(
            np.zeros(input_count), np.eye(2, input_count), np.eye(input_count, 2), [*get_input_names(network), ""]
        )
    mean = rows.mean(axis=0)
    scale = np.where(np.ptp(rows, axis=0) > 0, rows.std(axis=0), 1)
    standardized = (rows - mean) / scale
    weights = get_first_layer(network)[0] * scale[:, None]
    # The inputs, with a small weight, supply the second axis if the activations have rank one.
    features = np.hstack([standardized @ weights, _INPUT_WEIGHT_FRACTION * np.abs(weights).max() * standardized])
    feature_weights = np.hstack([weights, _INPUT_WEIGHT_FRACTION * np.abs(weights).max() * np.eye(input_count)])
    inverse = feature_weights @ np.linalg.eigh(features.T @ features)[1][:, :-3:-1]
    coordinate_std = (standardized @ inverse).std(axis=0)
    inverse /= np.where(coordinate_std > 0, coordinate_std, 1)
    directions = np.linalg.lstsq(standardized @ inverse, standardized)[0]
    return ProjectionPlane(mean, directions * scale, inverse / scale[:, None], ["first direction", "second direction"])


def _evaluate_plane(network: Any, plane: ProjectionPlane, coordinates: Array) -> tuple[Array, Array]:
    """Return the predicted classes, and the activations of the plotted units, at `coordinates` in `plane`."""
    inputs: Any = plane.origin + coordinates @ plane.directions
    if hasattr(network, "feature_names_in_"):
        inputs = pd.DataFrame(inputs, columns=network.feature_names_in_)
    if isinstance(network, Pipeline):
        if len(network) > 1:
            inputs = network[:-1].transform(inputs)
        network = network[-1]
    weights, biases = get_first_layer(network)
    if hasattr(network, "coef_") and len(biases) > 1:  # one-hot units have a threshold of 0.5
        biases = biases - 0.5
    plotted_units = slice(len(biases) if len(biases) <= _MAX_BOUNDARY_COUNT else 0)  # more would hide the regions
    return network.predict(inputs), np.asarray(inputs) @ weights[:, plotted_units] + biases[plotted_units]

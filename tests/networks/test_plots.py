import io

import numpy as np
import pandas as pd
import pytest
from matplotlib.contour import ContourSet
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

import widrow
from widrow.plots import regions
from widrow.plots.networks import draw_figure

CORNERS, XOR = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]), [0, 1, 1, 0]
X, Y = load_iris(return_X_y=True)


def get_contour_vertices(figure):
    contours = (item for item in figure.axes[0].collections if isinstance(item, ContourSet))
    return [contour.get_paths()[0].vertices for contour in contours]


@pytest.mark.parametrize("rows", [(), (CORNERS, XOR)])
def test_madaline_plot_shows_unit_boundaries_and_learning_curve(rows):
    network = widrow.Madaline(2).fit(CORNERS, XOR)
    figure = widrow.plot(network, *rows, managed=False)
    for line, weights, bias in zip(
        get_contour_vertices(figure), network.coefs_[0].T, network.intercepts_[0], strict=True
    ):
        np.testing.assert_allclose(line @ weights + bias, 0, atol=1e-9)
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), network.error_curve_)


def test_pipeline_boundary_is_plotted_in_input_space():
    pipeline = make_pipeline(PolynomialFeatures(2), widrow.Adaline()).fit(CORNERS, XOR)
    (curve,) = get_contour_vertices(draw_figure(pipeline, CORNERS, XOR, managed=False))
    np.testing.assert_allclose(pipeline.decision_function(curve), 0, atol=1e-3)


@pytest.mark.parametrize("class_count", [2, 3])
def test_projection_plane_preserves_adaline_outputs(class_count):
    adaline = widrow.Adaline().fit(X, Y % class_count)
    plane = regions._compute_projection_plane(adaline, X)
    in_plane = plane.origin + (X - plane.origin) @ plane.inverse @ plane.directions
    np.testing.assert_allclose(adaline.decision_function(in_plane), adaline.decision_function(X), atol=1e-5)


@pytest.mark.parametrize(
    ("network", "x", "y", "titles_with_data", "titles_without_data"),
    [
        (widrow.LinearNetwork(), X[:, :1], Y, ["The fit"], ["Weights"]),
        (widrow.LinearNetwork(rank=2), X, X[:, :2], ["The fit", "Singular"], ["Weights", "Singular"]),
        (widrow.Adaline("widrow-hoff", epochs=9), X, Y, ["Decision", "Learning"], ["Weights", "Learning"]),
        (widrow.Adaline(), X[:, :1], Y, ["Decision"], ["Decision"]),
        (widrow.Madaline(epochs=1, attempts=1), X, X[:, :2] > 3, ["Weights", "Learning"], ["Weights", "Learning"]),
        (widrow.InvarianceNetwork(slabs=30), X[::30], None, ["Weight images", "Codes"], ["Weight images"]),
    ],
)
def test_panel_titles_match_network_type(network, x, y, titles_with_data, titles_without_data):
    for rows, expected in (((x, y), titles_with_data), ((), titles_without_data)):
        titles = filter(None, (axes.get_title() for axes in draw_figure(network.fit(x, y), *rows, managed=False).axes))
        assert all(title.startswith(prefix) for title, prefix in zip(titles, expected, strict=True))


def test_plot_escapes_mathtext_in_names():
    x, y = pd.DataFrame(CORNERS, columns=[r"$\nope$", "b"]), ["_low", "_low", "$^$", "$^$"]
    figure = draw_figure(widrow.Adaline().fit(x, y), x, y, managed=False)
    figure.savefig(io.BytesIO(), dpi=30)
    assert len(figure.axes[0].get_legend().get_texts()) == 2


def test_plot_rejects_unfitted_network():
    with pytest.raises(widrow.WidrowError, match="call fit"):
        widrow.plot(widrow.Madaline())

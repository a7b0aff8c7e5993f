import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures

from widrow import Adaline, InvarianceNetwork, LinearNetwork, WidrowError

IRIS = load_iris(return_X_y=True)


def test_boundary_matches_four_point_example():
    points = pd.DataFrame([[2, 2], [1, -2], [-2, 2], [-1, 1]], columns=["x", "y"])
    boundary = Adaline().fit(points, [-1, 1, -1, 1]).boundary()
    assert str(boundary) == "-0.152284 x - 0.507614 y + 0.380711 = 0"
    assert np.append(*boundary.solved_for()) == pytest.approx([-0.3, 0.75])


def test_multiclass_fit_uses_one_hot_targets():
    x, y = IRIS
    adaline, augmented = Adaline().fit(x, y), np.column_stack([x, np.ones(len(x))])
    outputs = augmented @ np.linalg.lstsq(augmented, np.eye(3)[y])[0]
    np.testing.assert_allclose(adaline.decision_function(x), outputs, atol=1e-12)
    boundary = adaline.boundary(2, 1)
    np.testing.assert_allclose(x @ boundary.weights + boundary.bias, outputs[:, 1] - outputs[:, 2], atol=1e-12)
    with pytest.raises(WidrowError, match="must be two of the classes"):
        adaline.boundary()


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_predict_proba_is_normalized_for_distant_inputs(rng, class_count, fit_intercept):
    x, y = IRIS
    adaline, distant_inputs = (
        Adaline(fit_intercept=fit_intercept).fit(x, y % class_count),
        50 * rng.standard_normal((500, 4)),
    )
    probabilities = adaline.predict_proba(distant_inputs)
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(probabilities.argmax(axis=1), adaline.predict(distant_inputs))


def test_polynomial_inputs_solve_xor():
    corners, xor = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert make_pipeline(PolynomialFeatures(2), Adaline()).fit(corners, xor).predict(corners).tolist() == xor


def test_widrow_hoff_fits_unscaled_inputs():
    x, y = load_breast_cancer(return_X_y=True)
    assert Adaline("widrow-hoff").fit(x, y).score(x, y) > 0.96


def test_partial_fit_accepts_single_class_batches():
    x, y = IRIS
    adaline = Adaline()
    for label in range(3):
        adaline.partial_fit(x[y == label], y[y == label], classes=[0, 1, 2])
    np.testing.assert_allclose(adaline.coef_, Adaline().fit(x, y).coef_, atol=1e-12)
    with pytest.raises(WidrowError, match="contains 7"):
        adaline.partial_fit(x[:1], [7])


def test_networks_reject_masked_or_nan_inputs_and_scalar_targets(rng):
    x = rng.standard_normal((20, 4))
    for method in (Adaline().fit(x, x[:, 0] > 0).predict, InvarianceNetwork().fit):
        with pytest.raises(WidrowError, match="masked"):
            method(np.ma.masked_greater(x, 0))
        with pytest.raises(WidrowError, match=r"X\[0, 1\] is nan"):
            method([[0, np.nan, 0, 0]])
    with pytest.raises(WidrowError, match="a value for each row"):
        LinearNetwork().fit(x, 1.0)


def test_merge_combines_extents():
    first, second = (Adaline().fit([[start], [start + 1]], [0, 1]) for start in (0, 5))
    assert first.merge(second).extent_.tolist() == [[0], [6]]

import numpy as np
import pytest
from sklearn.datasets import load_breast_cancer, load_iris
from sklearn.linear_model import SGDRegressor

from widrow import Adaline, DivergenceError, LinearNetwork


def make_widrow_hoff_network(**options):
    return LinearNetwork("widrow-hoff", **options)


def run_reference_implementation(x, y, weights, rate, momentum, epochs):
    """Run the rule of Widrow and Hoff (1960), with momentum, in plain NumPy."""
    x = np.column_stack([x, np.ones(len(x))])
    matrix = np.zeros((y.shape[1], x.shape[1]))
    step = 0
    errors = []
    for row, target, weight in list(zip(x, y, weights, strict=True)) * epochs:
        errors.append(target - matrix @ row)
        step = momentum * step + (1 - momentum) * rate * weight * np.outer(errors[-1], row)
        matrix = matrix + step
    return matrix, np.array(errors)


@pytest.mark.parametrize("momentum", [0, 0.7, 1])
@pytest.mark.parametrize("input_count", [1, 37])
def test_widrow_hoff_matches_reference_implementation(rng, momentum, input_count):
    x, y, weights = rng.standard_normal((30, input_count)), rng.standard_normal((30, 2)), rng.uniform(0.5, 2, 30)
    options = {"learning_rate": 0.01, "momentum": momentum, "shuffle": False, "record_errors": True}
    full_fit, incremental_fit = (
        make_widrow_hoff_network(epochs=3, **options).fit(x, y, weights),
        make_widrow_hoff_network(**options),
    )
    for rows in [slice(7), slice(7, None)] * 3:
        incremental_fit.partial_fit(x[rows], y[rows], weights[rows])
    matrix, errors = run_reference_implementation(x, y, weights, 0.01, momentum, 3)
    for network in (full_fit, incremental_fit):
        np.testing.assert_allclose(np.column_stack([network.coef_, network.intercept_]), matrix, atol=1e-13)
        np.testing.assert_allclose(network.errors_, errors, atol=1e-13)
    losses = np.average((errors**2).mean(axis=1).reshape(3, -1), axis=1, weights=weights)
    np.testing.assert_allclose(full_fit.loss_curve_, losses)


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_widrow_hoff_matches_sgd_regressor(rng, fit_intercept):
    x, y = rng.standard_normal((200, 9)), rng.standard_normal(200) + 1
    common_options = {"shuffle": False, "fit_intercept": fit_intercept}
    baseline = SGDRegressor(
        penalty=None, learning_rate="constant", eta0=0.01, max_iter=4, tol=None, **common_options
    ).fit(x, y)
    for dtype, tolerance in ((np.float64, 1e-13), (np.float32, 1e-6)):
        network = make_widrow_hoff_network(learning_rate=0.01, epochs=4, **common_options).fit(x.astype(dtype), y)
        np.testing.assert_allclose(network.predict(x), baseline.predict(x), atol=tolerance)


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_auto_rate_converges_to_least_squares_at_any_scale(rng, momentum):
    x = rng.standard_normal((300, 4)) * [1e-170, 1, 1e170, 0] + [0, 1e4, 0, 0.1]
    x[5, 1] += 40
    y, weights = x @ [1e170, 2, 3e-170, 0] + rng.standard_normal(300), rng.uniform(10, 30, 300)
    exact = LinearNetwork().fit(x, y, weights)
    network = make_widrow_hoff_network(momentum=momentum).fit(x, y, weights)
    np.testing.assert_allclose(network.coef_, exact.coef_, rtol=0.02)
    assert network.loss_curve_[-1] < 1.1


def test_auto_rate_converges_with_partial_fit(rng):
    network = make_widrow_hoff_network()
    for batch_size in [1] * 20 + [50] * 100:
        x = rng.standard_normal((batch_size, 2)) * [1000, 0.01] + [5000, 1]
        network.partial_fit(x, x @ [0.001, 200] + 0.1 * rng.standard_normal(batch_size))
    np.testing.assert_allclose(network.coef_, [0.001, 200], rtol=0.05)


@pytest.mark.parametrize("load_dataset", [load_iris, load_breast_cancer])
@pytest.mark.parametrize("options", [{"epochs": 1}, {"epochs": 30}, {"epochs": 30, "momentum": 0.9, "shuffle": False}])
def test_divergence_error_suggests_stable_rate(load_dataset, options):
    x, y = load_dataset(return_X_y=True)
    with pytest.raises(DivergenceError, match="is safe") as error_info:
        Adaline("widrow-hoff", learning_rate=1, **options).fit(x, y)
    stable_network = Adaline("widrow-hoff", learning_rate=error_info.value.safe_mu, **options).fit(x, y)
    assert max(stable_network.loss_curve_) < 1.5


def test_divergence_on_last_row_is_detected():
    with pytest.raises(DivergenceError):
        make_widrow_hoff_network(learning_rate=0.1, epochs=1, shuffle=False).fit([[1], [1], [1000]], [1, 1, 1])


def test_random_state_determines_shuffle_order(rng):
    x, y = rng.standard_normal((20, 2)), rng.standard_normal(20)
    first, same, other = (
        make_widrow_hoff_network(epochs=2, random_state=seed).fit(x, y).coef_ for seed in (None, 0, 1)
    )
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)

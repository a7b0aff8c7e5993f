import re

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

from widrow import LinearNetwork, WidrowError

EXACT_SOLVERS = ["auto", "qr", "pinv", "svd"]
POINTS, TARGETS = [[2, 2], [1, -2], [-2, 2], [-1, 1]], [-1, 1, -1, 1]


def solve_minimum_norm(x, y, weights, fit_intercept):
    def compute_center(values):
        return np.average(values, axis=0, weights=weights) if fit_intercept else 0 * values[0]

    sqrt_weights = np.sqrt(weights)[:, None]
    coef = np.linalg.pinv(sqrt_weights * (x - compute_center(x)), rcond=1e-11) @ (
        sqrt_weights * (y - compute_center(y))
    )
    return coef.T, compute_center(y) - compute_center(x) @ coef


def make_degenerate_problem(rng, row_count, input_count, degeneracy):
    x = rng.standard_normal((row_count, input_count)) + 3
    if degeneracy == "constant":
        x[:, 1] = 0.1
    elif degeneracy == "dependent":
        x[:, 2] = x[:, 0] - 2 * x[:, 1]
    elif degeneracy == "repeated rows":
        x[-1] = x[0]
    elif degeneracy == "correlated":
        x[:, 1] = x[:, 0] + 1e-3 * x[:, 1]
    return x, rng.standard_normal((row_count, 2))


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
def test_exact_solvers_match_four_point_example(solver):
    network = LinearNetwork(solver).fit(POINTS, TARGETS)
    np.testing.assert_allclose([*network.coef_, network.intercept_], np.array([-30, -100, 75]) / 197, atol=1e-14)


@pytest.mark.parametrize("degeneracy", [None, "constant", "dependent", "repeated rows", "correlated"])
@pytest.mark.parametrize("shape", [(1, 3), (6, 15), (5, 5), (40, 5), (9000, 4)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_exact_solvers_return_minimum_norm_solution(rng, degeneracy, shape, fit_intercept):
    x, y = make_degenerate_problem(rng, *shape, degeneracy)
    for weights in (None, rng.uniform(0.1, 3, len(x))):
        coef, bias = solve_minimum_norm(x, y, np.ones(len(x)) if weights is None else weights, fit_intercept)
        for solver, inputs in [*((solver, x) for solver in EXACT_SOLVERS), ("auto", np.asfortranarray(x))]:
            network = LinearNetwork(solver, fit_intercept=fit_intercept).fit(inputs, y, weights)
            np.testing.assert_allclose(network.coef_, coef, rtol=1e-8, atol=1e-9)
            np.testing.assert_allclose(network.intercept_, bias, rtol=1e-8, atol=1e-9)


def test_fit_matches_nist_certified_values(recordings):
    paths = sorted(recordings.glob("nist_strd/*.dat"))
    assert len(paths) == 11
    for path in paths:
        certified = dict(re.findall(r"(?m)^\s+B(\d+)\s+(\S+)", path.read_text()))
        y, *columns = np.loadtxt(path, skiprows=60).T
        if len(columns) == 1:
            columns = [columns[0] ** int(power) for power in certified if power != "0"]
        network = LinearNetwork(fit_intercept="0" in certified).fit(np.column_stack(columns), y)
        actual = [network.intercept_, *network.coef_][-len(certified) :]
        tolerance = 1e-7 if path.stem == "Filip" else 1e-10
        np.testing.assert_allclose(actual, np.array([*certified.values()], float), rtol=tolerance, err_msg=path.stem)


@pytest.mark.parametrize("degree", [4, 6, 9])
def test_refinement_recovers_a_polynomial_under_a_large_residual(degree):
    x = np.arange(21.0)[:, None] ** np.arange(1, degree + 1)
    residual = np.diff(np.eye(21), degree + 1)[:, 3]  # integers, orthogonal to every such polynomial
    network = LinearNetwork().fit(x, 1 + x.sum(axis=1) + 1000 * residual)
    np.testing.assert_allclose([*network.coef_, network.intercept_], 1, rtol=1e-12)


@pytest.mark.parametrize("scales", [[1e-9, 1, 1e9], [1e-170] * 3, [1e170] * 3, [1e-170, 1, 1]])
@pytest.mark.parametrize("solver", EXACT_SOLVERS)
def test_fit_is_invariant_to_column_scale(rng, scales, solver):
    x, y = rng.standard_normal((50, 3)), rng.standard_normal(50)
    np.testing.assert_allclose(
        LinearNetwork(solver).fit(x * scales, y).coef_ * scales, LinearRegression().fit(x, y).coef_
    )


@pytest.mark.parametrize("scales", [[1e-9, 1, 1e9], [1e9, 1, 1e-9], [1e-170, 1, 1e170]])
@pytest.mark.parametrize("solver", EXACT_SOLVERS)
def test_rank_deficient_fit_is_invariant_to_column_scale(rng, scales, solver):
    x, y = rng.standard_normal((50, 3)), rng.standard_normal(50)
    a, b, c = LinearRegression().fit(x, y).coef_ / scales
    padded = np.column_stack([x * scales, x[:, 2] * scales[2], np.full(50, 0.1)])
    np.testing.assert_allclose(LinearNetwork(solver).fit(padded, y).coef_, [a, b, c / 2, c / 2, 0])


def test_constant_inputs_give_target_mean_as_intercept():
    network = LinearNetwork().fit(np.full((3, 2), 0.1), [1, 2, 6])
    assert (network.coef_.tolist(), network.intercept_, network.rank_) == ([0, 0], pytest.approx(3), 0)


def test_rank_counts_timestamp_column_but_not_rounding_noise(rng):
    seconds = np.arange(100.0)
    x = np.column_stack([1.7e9 + seconds, rng.choice([0.3, 0.1 + 0.2], 100)])
    network = LinearNetwork().fit(x, 2 * seconds + rng.normal(0, 1e-3, 100))
    assert network.rank_ == 1
    np.testing.assert_allclose(network.coef_, [2, 0], atol=1e-4)


def test_rank_detects_linear_dependence_in_float32(rng):
    x = rng.standard_normal((200, 3), np.float32)
    x[:, 2] = x[:, 0] + x[:, 1]
    network = LinearNetwork().fit(x, rng.standard_normal(200))
    assert network.rank_ == 2
    assert network.predict(x).dtype == np.float32


@pytest.mark.parametrize("solver", ["auto", "svd"])
def test_rank_option_truncates_svd(rng, solver):
    x, y = rng.standard_normal((30, 5)) * [5, 4, 1, 0.1, 0.01], rng.standard_normal(30)
    u, values, vt = np.linalg.svd(x - x.mean(axis=0), full_matrices=False)
    np.testing.assert_allclose(LinearNetwork(solver).fit(x, y).singular_values_, values)
    network = LinearNetwork(solver, rank=2).fit(x, y)
    assert network.rank_ == 2
    np.testing.assert_allclose(network.coef_, vt[:2].T @ (u[:, :2].T @ y / values[:2]))


@pytest.mark.parametrize("solver", EXACT_SOLVERS)
@pytest.mark.parametrize("degeneracy", [None, "constant", "dependent"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_partial_fit_and_merge_equal_full_fit(rng, solver, degeneracy, fit_intercept):
    x, y = make_degenerate_problem(rng, 300, 6, degeneracy)
    weights = rng.uniform(0.5, 2, 300)
    incremental, merged = (LinearNetwork(solver, fit_intercept=fit_intercept) for _ in range(2))
    merged.fit(x[:2], y[:2], weights[:2])
    for rows in np.split(np.arange(300), [2, 3, 7, 100]):
        incremental.partial_fit(x[rows], y[rows], weights[rows])
        if rows[0]:
            merged.merge(LinearNetwork(solver, fit_intercept=fit_intercept).fit(x[rows], y[rows], weights[rows]))
    coef, bias = solve_minimum_norm(x, y, weights, fit_intercept)
    for network in (incremental, merged):
        np.testing.assert_allclose(network.coef_, coef, atol=1e-10)
        np.testing.assert_allclose(network.intercept_, bias, atol=1e-10)
        assert network._get_statistics().factor.shape == (6, 6)


def test_merge_rejects_different_columns():
    dataframe = pd.DataFrame(POINTS, columns=["a", "b"])
    with pytest.raises(WidrowError, match=r"\[xa, xb\], but \[a, b\]"):
        LinearNetwork().fit(dataframe, TARGETS).merge(LinearNetwork().fit(dataframe.add_prefix("x"), TARGETS))


def test_from_layers_equals_layer_composition(rng):
    x = rng.standard_normal((20, 4))
    first = LinearNetwork().fit(x, rng.standard_normal((20, 3)))
    weights, bias, output_weights = rng.standard_normal((5, 3)), rng.standard_normal(5), rng.standard_normal(5)
    network = LinearNetwork.from_layers([first, (weights, bias), (output_weights, 2)])
    np.testing.assert_allclose(network.predict(x), (first.predict(x) @ weights.T + bias) @ output_weights + 2)
    with pytest.raises(WidrowError, match=r"layers\[1\] takes 5 inputs"):
        LinearNetwork.from_layers([first, (weights.T, 0)])


@pytest.mark.parametrize("options", [{}, {"solver": "qr"}, {"solver": "widrow-hoff", "learning_rate": 0.01}])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
def test_non_finite_input_error_names_index_and_keeps_fit(rng, options, invalid_value):
    x, y = rng.standard_normal((500, 3)), rng.standard_normal(500)
    network = LinearNetwork(epochs=1, **options).fit(x, y)
    expected_coef = network.coef_.copy()
    x[301, 2] = invalid_value
    for fit_method in (network.fit, network.partial_fit):
        with pytest.raises(WidrowError, match=r"X\[301, 2\]"):
            fit_method(x, y)
    np.testing.assert_array_equal(network.coef_, expected_coef)


@pytest.mark.parametrize("options", [{"solver": "lu"}, {"rank": 3}, {"solver": "qr", "rank": 1}, {"fit_intercept": 2}])
def test_invalid_option_error_names_parameter(options):
    with pytest.raises(WidrowError, match=list(options)[-1]):
        LinearNetwork(**options).fit(POINTS, TARGETS)


def test_fit_rejects_masked_entries():
    with pytest.raises(WidrowError, match="masked"):
        LinearNetwork().fit(np.ma.masked_equal(POINTS, 1), TARGETS)


def test_exact_solver_warns_of_ignored_learning_rate():
    with pytest.warns(UserWarning, match="widrow-hoff"):
        LinearNetwork(learning_rate=0.1).fit(POINTS, TARGETS)

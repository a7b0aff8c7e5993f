import itertools

import numpy as np
import pytest
from sklearn.datasets import load_digits, make_circles
from sklearn.model_selection import train_test_split

from widrow import Madaline, WidrowError
from widrow.networks.rules import epochs, rule1, rule2, rule3
from widrow.networks.rules.layers import PackedLayers

UNIT_RATES = epochs.Hyperparameters(hidden_init_std=0, output_init_std=0, hidden_rate=1, output_rate=1)


def make_bipolar_patterns(bit_count):
    return np.array(list(itertools.product([-1.0, 1.0], repeat=bit_count)))


def compute_single_row_update(rule, matrices, row, target, hyperparameters, dtype=np.float32):
    """Return the change in each layer's weights after `rule` trains on one row once."""
    layers = PackedLayers.from_widths([len(row), *(np.shape(matrix)[1] for matrix in matrices)], dtype)
    for view, matrix in zip(layers.get_matrices(), matrices, strict=True):
        view[:] = matrix
    initial_matrices = [matrix.copy() for matrix in layers.get_matrices()]
    padded = (np.pad(np.array([values], dtype), ((0, 0), (0, -len(values) % 8))) for values in (row, target))
    epochs.run_attempt(
        rule.train_on_row,
        layers,
        epochs.TrainingSet(*padded, np.ones(1), False),
        hyperparameters,
        1,
        np.random.default_rng(0),
    )
    return [updated - initial for updated, initial in zip(layers.get_matrices(), initial_matrices, strict=True)]


@pytest.fixture(scope="module")
def digits():
    x, y = load_digits(return_X_y=True)
    return train_test_split(x, y, test_size=0.3, stratify=y, random_state=0)


@pytest.mark.parametrize(("gate_bias", "expected_units"), [(0, [1, 3]), (4, []), (2, [3]), (-4, [0, 1, 3, 4])])
def test_rule1_adapts_fewest_incorrect_units_nearest_zero(gate_bias, expected_units):
    hidden_weights, gate = [[-0.9, -0.3, 0.1, -0.2, -0.7], [0] * 5], [[1]] * 5 + [[gate_bias]]
    hidden, gate_update = compute_single_row_update(
        rule1,
        [hidden_weights, gate],
        [1],
        [1],
        epochs.Hyperparameters(hidden_init_std=0, output_init_std=0, hidden_rate=1),
    )
    assert np.flatnonzero(hidden[0]).tolist() == expected_units
    np.testing.assert_allclose((hidden.sum(axis=0) + hidden_weights[0])[expected_units], 1, rtol=1e-6)
    assert not gate_update.any()


@pytest.mark.parametrize(
    ("gate", "gate_function"), [("and", np.all), ("or", np.any), ("majority", lambda votes, _: votes.sum(1) > 1)]
)
def test_rule1_solves_xor_with_each_gate(gate, gate_function):
    x, xor = make_bipolar_patterns(2), [False, True, True, False]
    network = Madaline(3, "I", gate=gate).fit(x, xor)
    assert network.predict(x).tolist() == xor
    assert gate_function(x @ network.coefs_[0] + network.intercepts_[0] > 0, 1).tolist() == xor


def test_rule2_adapts_least_confident_unit_whose_flip_reduces_loss():
    hidden_weights, output = [[0.1, -0.2, -0.5], [0, 0, 0]], [[1], [1], [1], [0]]
    hidden, outputs = compute_single_row_update(
        rule2, [hidden_weights, output], [1], [1], UNIT_RATES._replace(margin=0.5)
    )
    np.testing.assert_allclose(hidden, [[0, 0.6, 0]] * 2, rtol=1e-6)
    assert not outputs.any()


def test_rule2_flips_pair_when_no_single_flip_reduces_loss():
    hidden_weights, and_weights, output = [[-0.1, -0.2], [0, 0]], [[1], [1], [-1]], [[1], [0]]
    changes = compute_single_row_update(
        rule2, [hidden_weights, and_weights, output], [1], [1], UNIT_RATES._replace(margin=0.5)
    )
    np.testing.assert_allclose(changes[0], [[0.55, 0.6]] * 2, rtol=1e-6)
    assert not changes[1].any()


@pytest.mark.parametrize("widths", [(3, 4, 1), (5, 41, 3, 2)])
def test_rule3_update_matches_backpropagation_gradient(rng, widths):
    matrices = [
        rng.standard_normal((fan_in + 1, unit_count)) / np.sqrt(fan_in)
        for fan_in, unit_count in itertools.pairwise(widths)
    ]
    row, target = rng.standard_normal(widths[0]), rng.choice([-1, 1], widths[-1])
    activations = [row]
    for matrix in matrices:
        activations.append(np.tanh(np.append(activations[-1], 1) @ matrix))
    changes = compute_single_row_update(rule3, matrices, row, target, UNIT_RATES, np.float64)
    gradient = 2 * (activations[-1] - target)
    for index in reversed(range(len(matrices))):
        delta, inputs = gradient * (1 - activations[index + 1] ** 2), np.append(activations[index], 1)
        np.testing.assert_allclose(-changes[index] * (inputs @ inputs), np.outer(inputs, delta), atol=1e-6)
        gradient = matrices[index][:-1] @ delta


@pytest.mark.parametrize("bit_count", range(2, 7))
def test_rule2_solves_parity_with_one_unit_per_bit(bit_count):
    x = make_bipolar_patterns(bit_count)
    for seed in range(10):
        network = Madaline(bit_count, random_state=seed).fit(x, x.prod(axis=1))
        assert network.converged_
        assert network.error_curve_[-1] == 0


def test_rule2_solves_symmetry_with_two_units():
    x = make_bipolar_patterns(6)
    y = (x == x[:, ::-1]).all(axis=1)
    assert all(Madaline(2, random_state=seed).fit(x, y).score(x, y) == 1 for seed in range(10))


@pytest.mark.parametrize(("problem", "min_accuracy"), [(1, 0.98), (2, 0.98), (3, 0.91)])
def test_rule2_reaches_accuracy_on_monks_problems(recordings, problem, min_accuracy):
    def load_split(split):
        table = np.loadtxt(recordings / f"monks/monks-{problem}.{split}", usecols=range(7))
        return (table[:, 1:, None] == np.arange(1, 5)).reshape(len(table), -1), table[:, 0]

    scores = [Madaline(4, random_state=seed).fit(*load_split("train")).score(*load_split("test")) for seed in range(15)]
    assert np.median(scores) >= min_accuracy


@pytest.mark.parametrize(
    ("network", "min_accuracy"),
    [(Madaline(64), 0.963), (Madaline((64, 32)), 0.95), (Madaline(32, "III", epochs=20), 0.94)],
)
def test_sign_activations_reach_accuracy_on_digits(digits, network, min_accuracy):
    x, test_inputs, y, test_labels = digits
    activations = test_inputs
    for coef, intercept in zip(network.fit(x, y).coefs_, network.intercepts_, strict=True):
        sums = activations @ coef + intercept
        activations = np.sign(sums)
    np.testing.assert_array_equal(network.predict(test_inputs), sums.argmax(axis=1))
    assert network.score(test_inputs, test_labels) >= min_accuracy
    assert network.error_curve_[-1] == pytest.approx(1 - network.score(x, y))


@pytest.mark.parametrize("rule", ["II", "III"])
@pytest.mark.parametrize("values", [(0, 1), (-1, 1), (False, True)])
def test_multilabel_fit_learns_full_adder(rule, values):
    x = make_bipolar_patterns(3)
    y = np.array(values)[np.column_stack(np.divmod((x > 0).sum(axis=1), 2))]
    np.testing.assert_array_equal(Madaline(6, rule).fit(x, y).predict(x), y, strict=True)


def test_fit_is_invariant_to_input_scale_and_offset():
    x, y = make_circles(200, noise=0.05, factor=0.5, random_state=0)
    x = np.column_stack([x * [1e-8, 1e8] + [1e-3, 0], np.full(200, 0.1)])
    assert Madaline().fit(x, y).score(x, y) > 0.99


def test_sample_weight_resolves_conflicting_labels():
    for weights, expected_label in (([5, 1, 1], "a"), ([1, 5, 1], "b")):
        network = Madaline(attempts=1).fit([[0], [0], [1]], ["a", "b", "a"], weights)
        assert network.predict([[0]]) == [expected_label]
        assert not network.converged_


def test_random_state_determines_weights():
    x = make_bipolar_patterns(3)
    first, same, other = (Madaline(random_state=seed).fit(x, x.prod(axis=1)).coefs_[0] for seed in (None, 0, 1))
    assert np.array_equal(first, same)
    assert not np.array_equal(first, other)


def test_epochs_and_attempts_limit_iteration_count():
    x = make_bipolar_patterns(4)
    network = Madaline(1, epochs=7, attempts=3).fit(x, x.prod(axis=1))
    assert (network.n_iter_, network.n_attempts_, network.converged_) == (21, 3, False)


@pytest.mark.parametrize(
    "options",
    [{"hidden": ()}, {"hidden": (4, 0)}, {"hidden": (10**4,) * 2}, {"rule": 2}, {"gate": "xor"}, {"epochs": 0}],
)
def test_invalid_option_error_names_parameter(options):
    with pytest.raises(WidrowError, match=next(iter(options))):
        Madaline(**options).fit(make_bipolar_patterns(2), [0, 1, 1, 0])

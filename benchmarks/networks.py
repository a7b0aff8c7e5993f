"""Compare the speed and accuracy of the networks' `fit` with scikit-learn."""

import itertools
import warnings
from functools import partial

from timing import measure_min_times, measure_speedup, print_row

# isort: split
import numpy as np
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import widrow

SHAPES = ((100, 4), (5000, 16), (200_000, 64), (5000, 500), (200, 5000))  # (row count, input count)


def print_linear_table() -> None:
    print_row(
        "Rows x inputs", "auto compared with LinearRegression", "Widrow-Hoff compared with SGDRegressor", is_header=True
    )
    rng = np.random.default_rng(0)
    for row_count, input_count in SHAPES:
        x = rng.standard_normal((row_count, input_count))
        learning_rate = 0.05 / input_count
        y = x @ rng.standard_normal(input_count) + rng.standard_normal(row_count)
        online_network = widrow.LinearNetwork("widrow-hoff", learning_rate=learning_rate, epochs=5, shuffle=False)
        sgd = SGDRegressor(
            penalty=None, learning_rate="constant", eta0=learning_rate, max_iter=5, tol=None, shuffle=False
        )
        ratios = []
        for network, competitor in ((widrow.LinearNetwork(), LinearRegression()), (online_network, sgd)):
            ratios.append(measure_speedup(partial(network.fit, x, y), partial(competitor.fit, x, y), rounds=3))
            np.testing.assert_allclose(network.coef_, competitor.coef_, atol=1e-8)
        print_row(f"{row_count:,} x {input_count:,}", *(f"{ratio:.1f}" for ratio in ratios))
    print()


def print_logic_table() -> None:
    print_row("Rule II", "units", "runs solved of 50", "slowest run, ms", is_header=True)
    input_patterns = {
        bit_count: np.array(list(itertools.product([-1, 1], repeat=bit_count))) for bit_count in range(2, 7)
    }
    tasks = [(f"parity of {bit_count}", bit_count, x, x.prod(axis=1)) for bit_count, x in input_patterns.items()]
    for name, unit_count, x, y in [
        *tasks,
        ("symmetry of 6", 2, input_patterns[6], (input_patterns[6] == input_patterns[6][:, ::-1]).all(axis=1)),
    ]:
        networks = [widrow.Madaline(unit_count, random_state=seed) for seed in range(50)]
        seconds = measure_min_times(*(partial(network.fit, x, y) for network in networks), rounds=1)
        print_row(name, unit_count, sum(network.converged_ for network in networks), f"{1000 * max(seconds):.0f}")
    print()


def print_digits_table() -> None:
    print_row("Digits, 10 splits", "test accuracy, %", "fit, ms", is_header=True)
    x, y = load_digits(return_X_y=True)
    splits = [train_test_split(x / 16, y, test_size=0.3, stratify=y, random_state=seed) for seed in range(10)]
    for name, model in {
        "Rule II, 64 units": widrow.Madaline(64),
        "Rule II, 64 and 32 units": widrow.Madaline((64, 32)),
        "Rule III, 64 units": widrow.Madaline(64, "III"),
        "MLPClassifier, 64 units": MLPClassifier((64,), random_state=0),
    }.items():
        accuracy = np.mean([model.fit(x, y).score(x_test, y_test) for x, x_test, y, y_test in splits])
        (seconds,) = measure_min_times(partial(model.fit, *splits[0][::2]), rounds=2)
        print_row(name, f"{100 * accuracy:.1f}", f"{1000 * seconds:.0f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    print_linear_table()
    print_logic_table()
    print_digits_table()

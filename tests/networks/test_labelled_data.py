"""The networks match DataFrame columns by name, and reject what is not a number or a label."""

import numpy as np
import pandas as pd
import pytest

import widrow


@pytest.fixture
def inputs_and_targets(rng):
    x = pd.DataFrame(rng.standard_normal((60, 3)), columns=list("abc"))
    return x, pd.DataFrame({"p": 2 * x.a - x.b + 1, "q": x.b - 2 * x.a + x.c})


def test_merge_partial_fit_and_score_match_columns_by_name(inputs_and_targets):
    x, y = inputs_and_targets
    reordered = widrow.LinearNetwork().fit(x[list("cab")][30:], y[["q", "p"]][30:])
    merged = widrow.LinearNetwork().fit(x[:30], y[:30]).merge(reordered)
    continued = widrow.LinearNetwork().fit(x[:30], y[:30]).partial_fit(x[30:], y[["q", "p"]][30:])
    for network in (merged, continued):
        np.testing.assert_allclose(network.coef_, [[2, -1, 0], [-2, 1, 1]], atol=1e-12)
        assert network.score(x, y[["q", "p"]]) == pytest.approx(1)


def test_stacked_layers_match_outputs_to_inputs_by_name(inputs_and_targets):
    x, y = inputs_and_targets
    layers = widrow.LinearNetwork().fit(x, y), widrow.LinearNetwork().fit(y[["q", "p"]], y.p)
    np.testing.assert_allclose(widrow.LinearNetwork.from_layers(layers).predict(x), y.p)


def test_mismatched_columns_are_rejected_with_both_lists(inputs_and_targets):
    x, y = inputs_and_targets
    network = widrow.LinearNetwork().fit(x, y)
    with pytest.raises(widrow.WidrowError, match=r"\[c, a, b\], not \[a, b, c\]"):
        network.predict(x[list("cab")])
    with pytest.raises(widrow.WidrowError, match=r"\[p, r\], but \[p, q\]"):
        network.merge(widrow.LinearNetwork().fit(x, y.rename(columns={"q": "r"})))


@pytest.mark.parametrize("network_class", [widrow.Adaline, widrow.Madaline])
@pytest.mark.parametrize(
    "labels",
    [["p", "q", None, "p"], ["p", "q", np.nan, "p"], pd.Series(["p", "q", pd.NA, "p"], dtype="string")],
)
def test_missing_label_is_rejected(network_class, labels):
    with pytest.raises(widrow.WidrowError, match=r"missing .* in row 2"):
        network_class().fit(np.eye(4), labels)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pd.date_range("2024", periods=3), "'b' of X contains times"),
        (pd.to_timedelta([1, 2, 3], "s"), "'b' of X contains times"),
        (pd.period_range("2024", periods=3, freq="M"), "must contain numbers"),
        (pd.array([1, pd.NA, 3], "Int64"), r"X\[1, 1\] is nan"),
    ],
)
def test_time_or_missing_input_is_rejected(column, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.LinearNetwork().fit(pd.DataFrame({"a": [1.5, 2, 4], "b": column}), [1, 2, 3])

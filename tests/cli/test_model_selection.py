"""`widrow train` selects a suitable network, and its cross-validated score is what new data would get."""

import json

import numpy as np
import pandas as pd
import pytest

import widrow


@pytest.fixture
def train(run_cli):
    """Return a function that trains on a table whose target is y, and returns the summary."""

    def train_on_columns(columns, flags=""):
        pd.DataFrame(columns).to_csv("in.csv", index=False)
        return json.loads(run_cli(f"train in.csv -t y -o model.json --force --json {flags}").out)

    return train_on_columns


@pytest.mark.parametrize("classes", [["low", "medium", "high"], [5, 1, 9]])
def test_default_model_predicts_middle_class(train, rng, classes):
    x = rng.standard_normal(150)
    summary = train({"x": x, "y": np.take(classes, np.digitize(x, [-0.4, 0.4]))})
    assert summary["model"] == "Madaline"
    assert min(summary["recall"][str(label)] for label in classes) > 0.85
    assert widrow.load("model.json").predict(pd.DataFrame({"x": [-1.5, 0, 1.5]})).tolist() == classes


def test_recall_reveals_masked_class(train, run_cli, rng):
    x = rng.standard_normal(300)
    summary = train({"x": x, "y": np.take(["a", "b", "c"], np.digitize(x, [-0.4, 0.4]))}, "--model adaline")
    assert summary["recall"]["b"] < 0.3 < 0.95 < summary["recall"]["a"]
    assert f"Recall per class: a {summary['recall']['a']:.1%}, b " in run_cli("train in.csv -t y --model adaline").out


def test_default_model_is_linear_where_that_suffices(train, rng):
    x = rng.standard_normal(100)
    assert train({"x": x, "y": np.where(x + rng.standard_normal(100) > 0, "p", "q")}, "--folds 2")["model"] == "Adaline"
    assert train({"x": x, "y": np.rint(x + 0.7 * rng.standard_normal(100))}, "--folds 2")["model"] == "LinearNetwork"


@pytest.mark.parametrize("name", ["sample_id", "SampleID", "Record no.", "position"])
def test_identifier_of_sorted_table_is_not_input(train, rng, name):
    identifiers = np.arange(1, 201) if name == "position" else np.sort(rng.choice(10**6, 200, replace=False))
    summary = train({name: identifiers, "x": rng.random(200), "y": np.repeat(["p", "q"], 100)}, "--model adaline")
    assert summary["inputs"] == ["x"]
    assert summary["cross_validated_score"] < 0.62
    assert name in summary["notes"][0]


def test_measurement_or_category_with_name_of_identifier_is_input(train, rng):
    columns = {"id": rng.random(50), "store_id": rng.choice(["a", "b"], 50), "room number": rng.integers(5, size=50)}
    assert train(columns | {"y": rng.random(50)})["inputs"] == list(columns)


def test_rows_of_one_subject_share_fold(train, rng):
    subjects = rng.permutation(np.arange(20).repeat(10))
    columns = dict(zip("abcdefghijklmnopy", rng.standard_normal((17, 20))[:, subjects], strict=True))
    summary = train(columns | {"subject": subjects})
    assert (summary["split"], summary["training_score"] > 0.5) == ("grouped", True)
    assert summary["cross_validated_score"] < 0


@pytest.mark.parametrize("seed", range(8))
def test_unrelated_random_walks_score_no_better_than_chance(train, seed):
    walks = dict(zip("abcdy", np.random.default_rng(seed).standard_normal((5, 300)).cumsum(axis=1), strict=True))
    summary = train(walks)
    assert summary["split"] == "contiguous"
    assert summary["cross_validated_score"] < 0.1
    assert train(walks, "--split shuffled")["split"] == "shuffled"


@pytest.mark.parametrize("sort_column", ["x", "y"])
def test_sorted_table_of_independent_rows_keeps_its_score(train, rng, sort_column):
    x, noise = rng.standard_normal((2, 300))
    summary = train(pd.DataFrame({"x": x, "y": 2 * x + noise}).sort_values(sort_column))
    assert summary["cross_validated_score"] == pytest.approx(0.8, abs=0.05)

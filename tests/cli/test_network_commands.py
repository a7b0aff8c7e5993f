import io
import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, cross_val_predict

import widrow


@pytest.fixture
def training_table(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame({"id": [f"r{k}" for k in range(60)], "colour": rng.choice(["red", "blue"], 60)})
    frame["width"], frame["height"] = rng.uniform(1, 2, (2, 60)).round(3)
    frame["price"] = 3 * frame.width - frame.height + 2 * (frame.colour == "red") + rng.normal(0, 0.1, 60)
    frame["shape"] = np.where(frame.width > frame.height, "wide", "=tall")
    frame.to_csv("table.csv", index=False)
    return frame


def parse_predictions(captured):
    return pd.read_csv(io.StringIO(captured.out))


def test_train_reports_cross_validated_score(training_table, run_cli):
    summary = json.loads(run_cli("train table.csv --target price --inputs width,height --json").out)
    x = training_table[["width", "height"]]
    folds = KFold(5, shuffle=True, random_state=0)
    held_out = cross_val_predict(LinearRegression(), x, training_table.price, cv=folds)
    assert summary["cross_validated_score"] == pytest.approx(r2_score(training_table.price, held_out))
    assert summary["cross_validated_score"] < summary["training_score"]


def test_apply_matches_columns_by_name_across_csv_dialects(training_table, run_cli):
    run_cli("train table.csv --target price --ignore id,shape --model linear -o model.json")
    training_table[["height", "id", "colour", "width"]].rename(columns=str.upper).to_csv(
        "new.csv", index=False, sep=";", decimal=",", encoding="utf-8-sig"
    )
    predicted = parse_predictions(run_cli("apply model.json new.csv --keep id"))
    x = training_table[["width", "height"]].assign(red=training_table.colour == "red")
    np.testing.assert_allclose(predicted["predicted price"], LinearRegression().fit(x, training_table.price).predict(x))
    assert predicted.ID.tolist() == training_table.id.tolist()


@pytest.mark.parametrize("model_flags", ["", "--model adaline --epochs 50", "--model madaline --hidden 4 --epochs 30"])
def test_classifier_predictions_are_written_as_text_labels(training_table, run_cli, model_flags):
    assert (
        "Cross-validated accuracy" in run_cli(f"train table.csv -t shape --inputs 3-4 {model_flags} -o model.json").out
    )
    assert not run_cli("apply model.json table.csv -o out.tsv").out
    predicted = pd.read_csv("out.tsv", sep="\t")["predicted shape"]
    assert np.mean(predicted == training_table["shape"].replace("=tall", "'=tall")) > 0.9


def test_invalid_rows_are_counted_and_keep_their_index(training_table, run_cli):
    training_table.loc[3, "width"] = np.nan
    training_table.to_csv("table.csv", index=False)
    assert "59, and 1 skipped" in run_cli("train table.csv -t price --ignore id -o model.json").out
    training_table.loc[7, "colour"] = "green"
    training_table.to_csv("new.csv", index=False)
    captured = run_cli("apply model.json new.csv")
    assert np.flatnonzero(parse_predictions(captured)["predicted price"].isna()).tolist() == [3, 7]
    assert "2 of the rows, first row 4" in captured.err


def test_train_excludes_row_index_unless_selected(training_table, run_cli):
    training_table[["width", "price"]].to_csv("table.csv")
    assert json.loads(run_cli("train table.csv -t price --json").out)["inputs"] == ["width"]
    assert len(json.loads(run_cli("train table.csv -t price --inputs 1-2 --json").out)["inputs"]) == 2


def test_column_selectors_accept_units(training_table, run_cli):
    frame = training_table[["width", "height"]].add_suffix("(cm)")
    frame.to_csv("table.csv", index=False)
    assert "predicts height [cm] from width [cm]" in run_cli("train table.csv -t height(cm)").out
    widrow.save(widrow.LinearNetwork().fit(frame, 2 * training_table.width), "model.json")
    np.testing.assert_allclose(
        parse_predictions(run_cli("apply model.json table.csv")).squeeze(), 2 * training_table.width
    )


@pytest.mark.parametrize(("model_unit", "other_unit"), [("cm", "mm"), ("in", "cm"), ("mV", "MV")])
def test_apply_rejects_different_unit_and_reports_missing_unit(training_table, run_cli, model_unit, other_unit):
    for name, heading in (
        ("a", f"width ({model_unit})"),
        ("b", f"width ({other_unit})"),
        ("c", "Width"),
        ("d", f"width[{model_unit}]"),
    ):
        training_table[["width", "price"]].rename(columns={"width": heading}).to_csv(f"{name}.csv", index=False)
    run_cli("train a.csv -t price --inputs width -o model.json")
    assert "has no channel" in run_cli(f"train a.csv -t price --inputs width({other_unit})", expected_status=1).err
    assert "convert that column" in run_cli("apply model.json b.csv", expected_status=1).err
    without_unit = run_cli("apply model.json c.csv")
    with_same_unit = run_cli("apply model.json d.csv")
    assert "assumed to have the unit" in without_unit.err
    assert (with_same_unit.out, with_same_unit.err) == (without_unit.out, "")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("has_numeric_column", [False, True])
def test_train_accepts_categorical_only_table(training_table, run_cli, rng, separator, has_numeric_column):
    frame = training_table[["colour", "width"] if has_numeric_column else ["colour"]].assign(
        doors=np.tile(["2", "3", "4", "5more"], 15)
    )
    frame["verdict"] = np.where((frame.colour == "red") & (frame.doors != "2"), "very good", "poor")
    frame.to_csv("cars.csv", index=False, sep=separator)
    assert json.loads(run_cli("train cars.csv -t verdict -o model.json --json").out)["rows"] == 60
    assert parse_predictions(run_cli("apply model.json cars.csv")).squeeze().tolist() == frame.verdict.tolist()


def test_train_normalizes_unicode_categories_and_merges_spellings(training_table, run_cli, tmp_path):
    rows = "sky blue,good,\nsky\xa0blue,good,\ngru\u0308n,bad,\ngrün,bad,\nred,Bad,\n"
    (tmp_path / "typed.csv").write_text("colour,verdict,\n" + rows * 4, encoding="utf-8")
    assert "'bad' and 'Bad' were treated as one" in run_cli("train typed.csv -t verdict -o model.json").out
    assert widrow.load("model.json").table_columns_["inputs"] == {"colour": ["grün", "red", "sky blue"]}
    (tmp_path / "new.csv").write_text("colour\nsky blue\ngrün\n", encoding="utf-8")
    assert run_cli("apply model.json new.csv").out == "predicted verdict\ngood\nbad\n"


def test_madaline_learns_truth_table_with_two_targets(training_table, run_cli, tmp_path):
    (tmp_path / "adder.csv").write_text("a,b,sum,carry\n0,0,0,0\n0,1,1,0\n1,0,1,0\n1,1,0,1\n")
    run_cli("train adder.csv -t sum,carry --model madaline -o model.json --plot model.png")
    assert run_cli("apply model.json adder.csv").out == "predicted sum,predicted carry\n0,0\n1,0\n1,0\n0,1\n"
    assert (tmp_path / "model.png").read_bytes().startswith(b"\x89PNG")


def test_apply_accepts_network_trained_in_python(training_table, run_cli):
    x = training_table[["width", "height"]]
    x.to_csv("two.csv", index=False)
    for inputs, name in ((x, "table.csv"), (x.to_numpy(), "two.csv")):
        network = widrow.LinearNetwork().fit(inputs, training_table.price)
        widrow.save(network, "model.json")
        np.testing.assert_allclose(
            parse_predictions(run_cli(f"apply model.json {name}")).squeeze(), network.predict(inputs)
        )
    assert "have no names" in run_cli("apply model.json table.csv", expected_status=1).err


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("train table.csv -t cost", "5 price"),
        ("train table.csv -t price --inputs id", "--ignore 'id'"),
        ("train table.csv -t price --ignore id --model adaline", "--model linear"),
        ("train table.csv -t shape --ignore id --model linear", "--model adaline"),
        ("train table.csv -t shape --model adaline --hidden 4", "--hidden does not apply"),
        ("train table.csv -t shape --ignore id --learning-rate 5", "is safe"),
        ("train table.csv -t shape --ignore id --seed -1", "from 0"),
        ("train table.csv -t price --ignore id -o table.csv --force", "never overwritten"),
        ("train table.csv -t shape --ignore id -o model.json", "--force"),
        ("train table.csv -t shape --ignore id --solver qr --momentum 0.5", "is exact"),
        ("apply model.json narrow.csv", "no column named 'height'"),
        ("apply model.json table.csv -o model.json --force", "never overwritten"),
        ("apply table.csv model.json", "widrow apply model.json table.csv"),
        ("apply table.csv table.csv", "table.csv is not a model"),
    ],
)
def test_train_and_apply_report_invalid_arguments(training_table, run_cli, command_line, expected_message):
    run_cli("train table.csv -t price --ignore id -o model.json")
    training_table.drop(columns="height").to_csv("narrow.csv", index=False)
    assert expected_message in run_cli(command_line, expected_status=1).err

"""The table commands keep users' text, exclude totals, sort dates and match columns by name."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import widrow

MONTHS = pd.period_range("2020-01", periods=36, freq="M")
SALES = 100 + np.arange(36)


def read_cells(path, **options):
    return pd.read_csv(path, dtype=str, keep_default_na=False, **options)


def forecast_next_value(run_cli, text):
    """Return the one-step forecast of the table `text`, and the notes as one string."""
    Path("in.csv").write_text(text)
    summary = json.loads(run_cli("predict in.csv -p sales --taps 3 --forecast 1 -o out.csv --force --json").out)
    return summary["channels"][0]["forecast"]["values"][0], " ".join(summary["notes"])


@pytest.fixture
def linear_model(run_cli, rng):
    """Save a model of y = 2 a - b as model.json."""
    frame = pd.DataFrame(rng.standard_normal((30, 2)), columns=["a", "b"])
    widrow.save(widrow.LinearNetwork().fit(frame, 2 * frame.a - frame.b), "model.json")


@pytest.fixture
def poses(rng):
    directions = rng.standard_normal((100, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return pd.DataFrame((directions * [4000, 4200, 3800] + [300, -200, 150]).round(), columns=["ax", "ay", "az"])


@pytest.mark.parametrize("date_format", ["%Y-%m-%d", "%d.%m.%Y", "%Y-%m", "%b %Y", "%m/%Y"])
def test_predict_sorts_rows_by_date(run_cli, rng, date_format):
    frame = pd.DataFrame({"date": MONTHS.to_timestamp().strftime(date_format), "sales": SALES})
    for order in (np.arange(36)[::-1], rng.permutation(36)):
        value, notes = forecast_next_value(run_cli, frame.iloc[order].to_csv(index=False))
        assert value == pytest.approx(136)
        assert "sorted by time" in notes
        pd.testing.assert_frame_equal(pd.read_csv("out.csv")[["date", "sales"]][:36], frame, check_dtype=False)


@pytest.mark.parametrize("columns", [{"year": range(1990, 2026)}, {"year": MONTHS.year, "month": MONTHS.month}])
def test_predict_reverses_descending_calendar_fields(run_cli, columns):
    text = pd.DataFrame(columns | {"sales": SALES})[::-1].to_csv(index=False)
    assert forecast_next_value(run_cli, text)[0] == pytest.approx(136)


def test_predict_keeps_order_where_clock_restarts(run_cli):
    text = pd.DataFrame({"time [s]": np.r_[0:18, 0.5:18], "sales": SALES}).to_csv(index=False)
    assert forecast_next_value(run_cli, text)[0] == pytest.approx(136)


def test_identify_sorts_reference_file_too(run_cli, rng):
    x = pd.Series(rng.standard_normal(100), pd.date_range("2020", periods=100, name="date"), name="x")
    x[::-1].to_csv("x.csv")
    x.shift(2, fill_value=0)[::-1].to_csv("d.csv")
    assert json.loads(run_cli("identify d.csv -r x.csv --json").out)["outputs"][0]["delay"] == 2


@pytest.mark.parametrize(
    "total_rows",
    [
        {36: "Total,4230"},
        {36: ",4230"},
        {36: "Sum:,4230", 37: "Average,117.5"},
        {0: "Grand Total,4230"},
        {12: "2020 total,1266", 25: "2021 total,1410", 38: "2022 total,1554"},
    ],
)
def test_predict_excludes_totals(run_cli, total_rows):
    rows = [f"{month},{sales}" for month, sales in zip(MONTHS, SALES, strict=True)]
    for index, row in total_rows.items():
        rows.insert(index, row)
    value, notes = forecast_next_value(run_cli, "\n".join(["month,sales", *rows]))
    assert value == pytest.approx(136)
    assert "of totals" in notes


def test_train_excludes_totals_and_incomplete_rows(run_cli, rng):
    values = rng.uniform(10, 20, (30, 2)).round(1) * [1, 0] + [0, 5]
    values[:, 1] += 2 * values[:, 0]
    rows = [f"shop {index},{a:.1f},{b:.1f}" for index, (a, b) in enumerate(values)]
    rows += ["shop 30,12", "Total,{:.1f},{:.1f}".format(*values.sum(axis=0))]
    Path("in.csv").write_text("\n".join(["shop,2021,2022", *rows]))
    summary = json.loads(run_cli("train in.csv -t 2022 --inputs 2021 -o model.json --json").out)
    assert (summary["rows"], summary["inputs"]) == (30, ["2021"])
    assert widrow.load("model.json").coef_ == pytest.approx([2])
    assert "first line 32" in summary["notes"][0]
    assert "Total," in summary["notes"][1]


def test_category_named_total_is_kept(run_cli, rng):
    kinds = np.tile(["Partial", "Total"], 15)
    pd.DataFrame({"kind": kinds, "minutes": rng.integers(1, 4, 30) + 0.5}).to_csv("in.csv", index=False)
    assert json.loads(run_cli("train in.csv -t minutes --json").out)["rows"] == 30


@pytest.mark.parametrize("header", ["2021,2022", "400,410,420,430"])
def test_numeric_header_is_not_data(run_cli, rng, header):
    np.savetxt("in.csv", rng.random((20, header.count(",") + 1)), "%.4f", ",", header=header, comments="")
    recording = widrow.read("in.csv")
    assert (len(recording.data), recording.channels) == (20, header.split(","))


@pytest.mark.parametrize(
    "keys", [["00123", "2D3", "1234567890123456789", "1234567890123456790", "1.50", "-7"], ["A1", "B2", "3", "4", "5"]]
)
def test_apply_copies_kept_cells_verbatim(run_cli, linear_model, keys):
    Path("new.csv").write_text("key,a,b\n" + "".join(f"{key},1,3\n" for key in keys))
    run_cli("apply model.json new.csv --keep key -o out.csv")
    output = read_cells("out.csv")
    assert output.key.tolist() == keys
    np.testing.assert_allclose(output.iloc[:, 1].astype(float), -1)


def test_apply_preserves_bytes_of_other_code_page(run_cli, linear_model):
    Path("new.csv").write_text("name,a,b\nЛидия,1.25,3.75\nЮлия,2.25,1.75\n", "cp1251")
    run_cli("apply model.json new.csv --keep name -o out.csv")
    assert read_cells("out.csv", encoding="cp1251").name.tolist() == ["Лидия", "Юлия"]


def test_apply_ignores_text_in_unused_column_and_reports_short_row(run_cli, linear_model):
    rows = [f"{'9B' if index == 9 else index},1,1\n" for index in range(30)]
    Path("new.csv").write_text("".join(["flat,a,b\n", *rows, "30,1"]))
    assert "too few cells were excluded: 1, first line 32" in run_cli("apply model.json new.csv -o out.csv").err
    np.testing.assert_allclose(pd.read_csv("out.csv").squeeze(), [1] * 30 + [np.nan])
    assert "line 11, column 1 (flat): '9B'" in run_cli("train new.csv -t a", expected_status=1).err


@pytest.mark.parametrize(
    "labels", [["01", "02"], ["-1", "+1"], ["0.5", "1.50"], ["None", "-"], ["9" * 19, "9" * 18 + "8"]]
)
def test_class_labels_are_verbatim_and_na_is_missing(run_cli, labels):
    Path("in.csv").write_text("x,y\n" + f"0.1,{labels[0]}\n0.9,{labels[1]}\n" * 10 + "5.5,NA\n" * 5)
    assert "20, and 5 skipped" in run_cli("train in.csv -t y -o model.json").out
    run_cli("apply model.json in.csv -o out.csv")
    assert read_cells("out.csv").squeeze().tolist() == labels * 10 + labels[1:] * 5


@pytest.mark.parametrize(
    ("categories", "new_cells"), [(["Red", "dark blue"], ["RED", "Dark  Blue"]), (["Aa", "aa"], ["Aa", "aa"])]
)
def test_apply_matches_category_in_any_letter_case_unless_case_is_significant(run_cli, categories, new_cells):
    Path("in.csv").write_text("kind,y\n" + f"{categories[0]},yes\n{categories[1]},no\n" * 10)
    Path("new.csv").write_text("\n".join(["kind", *new_cells]))
    run_cli("train in.csv -t y -o model.json")
    assert run_cli("apply model.json new.csv").out == "predicted y\nyes\nno\n"


@pytest.mark.parametrize(
    "command",
    [
        "predict in.csv -p ax --taps 3",
        "enhance in.csv -p ax",
        "calibrate in.csv -p a*",
        "cancel in.csv -p ax -r ay --method nlms --taps 2",
        "apply model.json in.csv --keep *",
    ],
)
def test_every_command_escapes_formulas_and_no_other_text(run_cli, poses, command):
    widrow.save(widrow.LinearNetwork().fit(poses, poses.ax), "model.json")
    cells = ["=2+2", "@A1", "+1+cmd", "=SUM(1,2)", "-5 mV", "-", "a,=b", "x-ray", "ok", "fine"]
    poses.assign(**{"=note": cells * 10}).to_csv("in.csv", index=False)
    run_cli(f"{command} -o out.csv")
    assert read_cells("out.csv")["'=note"].tolist() == ([f"'{cell}" for cell in cells[:4]] + cells[4:]) * 10


def test_apply_memory_does_not_grow_with_category_count(run_cli, rng):
    categories = np.array([f"kind {index}" for index in range(300)])
    pd.DataFrame({"kind": categories.repeat(3), "y": np.arange(300).repeat(3) / 4}).to_csv("in.csv", index=False)
    run_cli("train in.csv -t y --folds 2 -o model.json")
    indices = rng.integers(300, size=20_000)
    pd.DataFrame({"kind": categories[indices]}).to_csv("new.csv", index=False)
    tracemalloc.start()
    run_cli("apply model.json new.csv -o out.csv")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 0.5 * 20_000 * 300 * 8
    np.testing.assert_allclose(pd.read_csv("out.csv").squeeze(), indices / 4, atol=1e-9)


def test_apply_normalizes_each_heading_of_wide_table_a_constant_number_of_times(run_cli, rng, monkeypatch):
    frame = pd.DataFrame(rng.integers(9, size=(4, 300))).add_prefix("x")
    widrow.save(network := widrow.LinearNetwork().fit(frame, [1, 2, 3, 4]), "model.json")
    frame.iloc[:, ::-1].rename(columns=str.upper).to_csv("new.csv", index=False)
    headings = []
    monkeypatch.setattr("widrow.jobs.headings.split_heading", lambda text: (headings.append(text) or text, ""))
    run_cli("apply model.json new.csv -o out.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").squeeze(), network.predict(frame))
    assert len(headings) < 10 * 300


def test_calibrate_using_matches_axes_by_name_and_keeps_other_columns(run_cli, poses):
    poses.to_csv("poses.csv", index=False)
    run_cli("calibrate poses.csv -o sensor.json")
    codes = [f"{7919 * index % 1000:05}" for index in range(100)]
    poses[["az", "ay", "ax"]].rename(columns=str.upper).assign(code=codes).to_csv("log.csv", index=False)
    run_cli("calibrate log.csv --using sensor.json --norm 9.81 -o out.csv")
    output = read_cells("out.csv")
    assert (list(output), output.code.tolist()) == (["AZ", "AY", "AX", "code"], codes)
    expected = 9.81 * (poses - [300, -200, 150]) / [4000, 4200, 3800]
    np.testing.assert_allclose(output[["AX", "AY", "AZ"]].astype(float), expected, atol=0.005)
    run_cli("calibrate log.csv --using sensor.json -o out.npz")
    assert widrow.read("out.npz").channels == ["AZ", "AY", "AX", "code"]


def test_calibrate_using_rejects_other_axes_units_and_sensor(run_cli, poses):
    poses.add_suffix(" [counts]").to_csv("poses.csv", index=False)
    run_cli("calibrate poses.csv -o sensor.json")
    for frame, flags, message in (
        (poses.add_prefix("g"), "", "[gax, gay, gaz], but [ax, ay, az]"),
        (poses.add_suffix(" [mV]"), "", "in counts, but log.csv has mV"),
        (poses / 4000, "", "times the norm"),
        (poses, "--sensor magnetometer", "is for the accelerometer"),
    ):
        frame.to_csv("log.csv", index=False)
        assert message in run_cli(f"calibrate log.csv --using sensor.json {flags}", expected_status=1).err

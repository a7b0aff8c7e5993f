"""Workbooks, Parquet files and compressed tables."""

import datetime
import decimal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import widrow

openpyxl = pytest.importorskip("openpyxl")
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

pytestmark = pytest.mark.usefixtures("change_to_tmp_path")

ROW_COUNT = 200
SUFFIXES = ["csv", "csv.gz", "xlsx", "parquet"]


@pytest.fixture
def table(rng):
    signal, noise = rng.standard_normal((2, ROW_COUNT))
    remarks = np.resize(["a, b", 'say "hi"', "two\nlines"], ROW_COUNT)
    times = np.arange(ROW_COUNT) / 250
    return pd.DataFrame({"time": times, "lead [mV]": signal + 3 * noise, "remark": remarks, "noise": noise})


def write_table(table, name):
    getattr(table, {".xlsx": "to_excel", ".parquet": "to_parquet"}.get(Path(name).suffix, "to_csv"))(name, index=False)


def read_table(name):
    return {".xlsx": pd.read_excel, ".parquet": pd.read_parquet}.get(Path(name).suffix, pd.read_csv)(name)


def write_workbook(name, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        worksheet = workbook.create_sheet(title)
        for row in rows:
            worksheet.append(row)
    workbook.save(name)


def copy_with_negated_channel(source, target, channel):
    recording = widrow.read(source)
    recording[channel] *= -1
    widrow.write(target, recording)


@pytest.mark.parametrize("output_suffix", SUFFIXES)
@pytest.mark.parametrize("input_suffix", SUFFIXES)
def test_conversion_keeps_other_columns_in_order(table, input_suffix, output_suffix):
    write_table(table, f"in.{input_suffix}")
    copy_with_negated_channel(f"in.{input_suffix}", f"out.{output_suffix}", "lead")
    table["lead [mV]"] *= -1
    pd.testing.assert_frame_equal(read_table(f"out.{output_suffix}"), table, rtol=1e-12)


@pytest.mark.parametrize(
    "name", ["a.csv.gz", "a.CSV.GZ", "a.tsv.bz2", "a.txt.xz", "a.csv.zst", "a.csv.zip", "a.XLSX", "a.parquet"]
)
def test_new_file_round_trips(rng, name):
    recording = widrow.Recording(rng.standard_normal((50, 2)), 360, ["x", "y"], ["mV", ""])
    recording.data[7, 1] = np.nan
    widrow.write(name, recording)
    restored = widrow.read(name)
    assert (restored.fs, restored.channels, restored.units) == (360, ["x", "y"], ["mV", ""])
    np.testing.assert_allclose(restored.data, recording.data, rtol=1e-15)


@pytest.mark.parametrize("suffix", ["csv.gz", "csv.zip", "xlsx", "parquet"])
def test_truncated_file_is_rejected(table, suffix):
    write_table(table, path := Path(f"in.{suffix}"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(widrow.WidrowError, match=f"in.{suffix} cannot be"):
        widrow.read(path)


@pytest.mark.parametrize("suffix", ["xlsx", "parquet"])
def test_commands_read_and_write_container(table, suffix, run_cli):
    table["time"] = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="4ms")
    write_table(table, f"in.{suffix}")
    write_table(table[::-1], f"reversed.{suffix}")
    run_cli(f"cancel in.{suffix} --reference noise -o out.{suffix}")
    cleaned = read_table(f"out.{suffix}")
    assert cleaned["lead [mV]"].std() < 1.2 and (cleaned["time"] == table["time"]).all()
    assert "sorted by time" in run_cli(f"predict reversed.{suffix} --primary lead -o predicted.{suffix}").out
    assert (read_table(f"predicted.{suffix}")["time"][:ROW_COUNT] == table["time"]).all()
    run_cli(f"train in.{suffix} --target lead --inputs noise -o model.json")
    assert len(run_cli(f"apply model.json in.{suffix}").out.splitlines()) == ROW_COUNT + 1


def test_workbook_keeps_titles_styles_and_other_sheets(rng):
    values = rng.standard_normal((30, 2))
    rows = [
        [],
        [None, "Trial 3; left\nleg"],
        [None, "Sample rate: 500 Hz"],
        [],
        [None, "EMG", "force"],
        [None, "mV", "N"],
    ]
    rows += [[None, *row] for row in values.tolist()]
    write_workbook("in.xlsx", notes=[["subject", 12], ["mean", "=AVERAGE(data!B:B)"]], data=rows)
    workbook = openpyxl.load_workbook("in.xlsx")
    workbook["data"]["B7"].number_format = "0.00"
    workbook.save("in.xlsx")
    recording = widrow.read("in.xlsx")
    assert (recording.fs, recording.channels, recording.units) == (500, ["EMG", "force"], ["mV", "N"])
    copy_with_negated_channel("in.xlsx", "out.xlsx", "EMG")
    written = openpyxl.load_workbook("out.xlsx")
    assert written["notes"]["B2"].value == "=AVERAGE(data!B:B)"
    assert (written["data"]["B2"].value, written["data"]["B7"].number_format) == ("Trial 3; left\nleg", "0.00")
    np.testing.assert_allclose(widrow.read("out.xlsx").data, values * [-1, 1])
    with pytest.warns(UserWarning) as caught:
        widrow.write("out.parquet", recording)
    assert ["other sheets" in str(caught[0].message), "above the header" in str(caught[1].message)] == [True, True]


@pytest.mark.parametrize("rows", [[[1.5], [None], [2.5], [0.5]], [[12, 5], [11, 7], [13, 2], [9, 4]]])
def test_workbook_without_header_is_not_ambiguous(rows):
    write_workbook("in.xlsx", data=rows)
    np.testing.assert_array_equal(widrow.read("in.xlsx").data, np.array(rows, float))


def test_workbook_may_mix_numbers_and_text_with_decimal_commas():
    write_workbook("in.xlsx", data=[["a", "b"], [1.304, "0,5"], [2, "1,25"], [3, "2,5"]])
    assert widrow.read("in.xlsx").data.tolist() == [[1.304, 0.5], [2, 1.25], [3, 2.5]]


def test_workbook_with_several_tables_lists_them(rng):
    rows = rng.standard_normal((20, 2)).tolist()
    write_workbook("in.xlsx", first=rows, empty=[], second=rows)
    with pytest.raises(widrow.WidrowError, match=r"'first' \(20 rows\), 'second' \(20 rows\)"):
        widrow.read("in.xlsx")


@pytest.mark.parametrize("source", ["in.csv", "in.parquet", "copy.xlsx"])
def test_text_never_becomes_formula(table, source):
    table = table.assign(remark="=2+2").rename(columns={"noise": "=noise"})
    write_table(table, "in.csv")
    write_table(table, "in.parquet")
    widrow.write("copy.xlsx", widrow.read("in.csv"))
    copy_with_negated_channel(source, "out.xlsx", "lead")
    worksheet = openpyxl.load_workbook("out.xlsx").active
    assert [(cell.value, cell.data_type) for cell in (worksheet["D1"], worksheet["C2"])] == [
        ("=noise", "s"),
        ("=2+2", "s"),
    ]


def test_workbook_keeps_long_identifiers_and_time_zones_as_text(table):
    table["time"] = pd.date_range("2024-01-01", periods=ROW_COUNT, freq="4ms", tz="Europe/Paris")
    write_table(table.assign(device=2**60 + 1), "in.parquet")
    widrow.write("out.xlsx", widrow.read("in.parquet"))
    worksheet = openpyxl.load_workbook("out.xlsx").active
    assert (worksheet["A2"].value, worksheet["E2"].value) == ("2024-01-01 00:00:00+01:00", str(2**60 + 1))
    assert widrow.read("out.xlsx").fs == 250


def test_workbook_rejects_too_many_rows_and_control_characters(table):
    with pytest.raises(widrow.WidrowError, match="1,048,575 rows"):
        widrow.write("out.xlsx", widrow.Recording(np.zeros(2**20)))
    write_table(table.assign(remark="bell\a"), "in.parquet")
    with pytest.raises(widrow.WidrowError, match="cannot store"):
        widrow.write("out.xlsx", widrow.read("in.parquet"))
    assert not Path("out.xlsx").exists()


def test_parquet_keeps_types_nulls_and_metadata(rng):
    columns = {
        "single": pa.array(rng.standard_normal(4), pa.float32()),
        "counts": pa.array([5, None, -7, 100], pa.int16()),
        "price": [decimal.Decimal(text) for text in ("1.50", "0.25", "3.00", "2.75")],
        "serial": [2**60 + 1, None, 2**60 + 7, 5],
        "code": ["007", "010", None, "2"],
        "tags": [[1], [], [2, 3], None],
        "elapsed": [datetime.timedelta(milliseconds=4 * index) for index in range(4)],
    }
    original = pa.table(columns, metadata={"device": "rig 2"})
    pq.write_table(original, "in.parquet", row_group_size=3)
    recording = widrow.read("in.parquet")
    assert (recording.fs, recording.channels) == (250, ["single", "counts", "price", "serial"])
    recording["1-3"] *= -1
    widrow.write("out.parquet", recording)
    written = pq.read_table("out.parquet")
    assert written.schema.equals(pq.read_schema("in.parquet"), check_metadata=True)
    assert written["counts"].to_pylist() == [-5, None, 7, -100]
    assert written["price"][1].as_py() == decimal.Decimal("-0.25")
    assert written.select([3, 4, 5, 6]).to_pylist() == original.select([3, 4, 5, 6]).to_pylist()


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2024", periods=ROW_COUNT, freq="4ms"),
        pd.Index(np.arange(ROW_COUNT) / 250),
        pd.RangeIndex(0, 4 * ROW_COUNT, 4, name="time_ms"),
    ],
)
def test_parquet_index_is_time_column(table, index):
    table = table.drop(columns="time").set_index(index)
    table.to_parquet("in.parquet")
    recording = widrow.read("in.parquet")
    assert (recording.fs, recording.channels) == (250, ["lead", "noise"])
    widrow.write("out.parquet", recording)
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), table, check_freq=False)


@pytest.mark.parametrize(
    ("name", "library", "extra"),
    [
        ("a.xlsx", "openpyxl", "tables"),
        ("a.parquet", "pyarrow", "tables"),
        ("a.fif", "mne", "mne"),
        ("a.vhdr", "pybv", "mne"),
    ],
)
def test_missing_library_is_reported_with_install_command(name, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, "widrow.io.tables.parquet", raising=False)
    with pytest.raises(widrow.WidrowError, match=rf'^.*{library}.*pip install "\.\[{extra}\]"$'):
        widrow.write(name, widrow.Recording(np.ones(9), 10))


def test_optional_libraries_are_not_imported_until_needed():
    code = "import sys, widrow; widrow.cancel, widrow.read\n"
    code += "print({'mne', 'openpyxl', 'pandas', 'pyarrow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_recorded_workbook_and_compressed_table(recordings):
    assert widrow.read(recordings / "devices/vicon.xlsx").fs == 2000
    with pytest.warns(UserWarning, match="jumps once"):
        assert widrow.read(recordings / "devices/shimmer_ecg.csv.gz").fs == 512

"""Exported tables parse to the same values as the baseline table, or raise an error that names the cause."""

import importlib.util
import json
import re
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import widrow
from widrow.io.tables import rows, text
from widrow.io.tables.dataframe import DataTable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
property_settings = settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))

VALUES = np.round(np.random.default_rng(0).normal(size=(40, 2)) * [1, 2000], 2)
HEADER = "time [s],left [µV],right [µV]\n"
BODY = "".join(f"{n / 250:.3f},{left},{right}\n" for n, (left, right) in enumerate(VALUES))
BASELINE_TABLE = HEADER + BODY
DECIMAL_COMMA_TABLE = BASELINE_TABLE.replace(",", ";").replace(".", ",")


@pytest.fixture
def save_table(tmp_path):
    def write_content(content, name="table.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write_content


@pytest.fixture
def read_table(save_table):
    return lambda content, **options: widrow.read(save_table(content), **options)


def make_timed_table(heading, timestamps):
    return f"{heading},value\n" + "".join(
        f"{timestamp},{np.sin(n * n):.3f}\n" for n, timestamp in enumerate(timestamps)
    )


VARIANTS = {
    "baseline": BASELINE_TABLE,
    "tabs": BASELINE_TABLE.replace(",", "\t"),
    "bars": BASELINE_TABLE.replace(",", " | "),
    "spaces": BASELINE_TABLE.replace(",", "   "),
    "single spaces": BASELINE_TABLE.replace(",", " "),
    "padded": BASELINE_TABLE.replace(",", ", "),
    "commas and tabs": BASELINE_TABLE.replace(",", ",\t"),
    "decimal commas": DECIMAL_COMMA_TABLE,
    "decimal commas and spaces": DECIMAL_COMMA_TABLE.replace(";", "  "),
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', BASELINE_TABLE),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', DECIMAL_COMMA_TABLE).replace(";", ","),
    "thousands": re.sub(r"(\d)(\d{3},\d)", r"\1.\2", DECIMAL_COMMA_TABLE),
    "negatives in parentheses": re.sub(r"-([\d.]+)", r"(\1)", BASELINE_TABLE),
    "trailing minus": re.sub(r"-([\d,]+)", r"\1-", DECIMAL_COMMA_TABLE),
    "typographic minus": BASELINE_TABLE.replace("-", "\u2212"),
    "windows": BASELINE_TABLE.replace("\n", "\r\n").encode("cp1252"),
    "old mac": BASELINE_TABLE.replace("\n", "\r"),
    "doubled line ends": BASELINE_TABLE.replace("\n", "\r\r\n"),
    **{name: BASELINE_TABLE.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")},
    "titles": 'Recorded 12 March\nSubject,7\n5" electrodes,,\n,,\n' + BASELINE_TABLE,
    "separator hint": "sep=;\n" + DECIMAL_COMMA_TABLE,
    "comments": "# by savetxt\n# " + HEADER + BODY.replace("0.020,", "# moved\n0.020,"),
    "units row": "time,left,right\ns,µV,µV\n" + BODY,
    "ruled": HEADER + "-----,-----,-----\n" + BODY,
    "blank lines": BASELINE_TABLE.replace("\n", "\n\n") + ",,\n,,\n",
    "trailing separators": BASELINE_TABLE.replace("\n", ",\n"),
    "trailing separators below the header": HEADER + BODY.replace("\n", ",\n"),
    "no last line end": BASELINE_TABLE[:-1],
    "padded with zero bytes": BASELINE_TABLE + "\0" * 20,
    "text column": "state," + HEADER + "".join(f'"at rest, 2\nlines",{row}\n' for row in BODY.split()),
    "a few notes": HEADER.replace("\n", ",note\n") + BODY.replace("\n0.020", ",coughed\n0.020"),
}


@pytest.fixture(params=["small file", "large file"])
def either_parser(request, monkeypatch):
    """Run a test twice: as for a small file, and with pandas as for a large one."""
    if request.param == "large file":
        monkeypatch.setattr(rows, "_MIN_PANDAS_FILE_BYTES", 0)


@pytest.mark.usefixtures("either_parser")
@pytest.mark.parametrize("content", VARIANTS.values(), ids=VARIANTS)
def test_dialect_variants_match_baseline_and_round_trip(content, save_table, tmp_path):
    recording = widrow.read(save_table(content))
    assert (recording.fs, recording.channels, recording.units) == (250, ["left", "right"], ["µV", "µV"])
    np.testing.assert_array_equal(recording.data, VALUES)

    recording["left"] = VALUES[::-1, 1]
    for name in ("copy.csv", "copy.tsv"):
        widrow.write(tmp_path / name, recording)
        loaded = widrow.read(tmp_path / name)
        assert (loaded.fs, loaded.channels, loaded.units) == (250, recording.channels, recording.units)
        np.testing.assert_array_equal(loaded.data, recording.data)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1.5\n2.5\n-3\n", [[1.5], [2.5], [-3]]),
        ("1,05\n2,5\n-3,25\n", [[1.05], [2.5], [-3.25]]),
        ("Spannung\n12,5\n11,7\n13,1\n", [[12.5], [11.7], [13.1]]),
        ("a,b\n12,5\n11,7\n", [[12, 5], [11, 7]]),
        ("512,498,505\n300,100,200\n", [[512, 498, 505], [300, 100, 200]]),
        ("512,498\n300,100\n" * 40, [[512, 498], [300, 100]] * 40),
        ("1,234;5,678\n-2,345;0,100\n", [[1.234, 5.678], [-2.345, 0.1]]),
        ("0,1\n0.5,0.25\n0.125,4.0\n", [[0.5, 0.25], [0.125, 4]]),
        ("state level\nrest 12,5\nwalk 11,7\nrest 13,1\n", [[12.5], [11.7], [13.1]]),
        ("Subject,12\n\nstate,level\nrest,4.5\nwalk,1.5\n", [[4.5], [1.5]]),
        ("x 1\t7.5\nx 2\t1.5\n", [[7.5], [1.5]]),
        ("1.0D+02 0.00000000000000000001234\n-inf 3\n", [[100, 1.234e-20], [-np.inf, 3]]),
        ("a,b\n,\n5,NA\n,\n2,3\n1,1\n,\n", [[np.nan, np.nan], [5, np.nan], [np.nan, np.nan], [2, 3], [1, 1]]),
        ("date,b\n2024-03-01,\n2024-03-02,4\n2024-03-03,2\n", [[np.nan], [4], [2]]),
        ("a,dead,b\n5,,1\n2,,4\n", [[5, np.nan, 1], [2, np.nan, 4]]),
    ],
)
@pytest.mark.usefixtures("either_parser")
def test_small_tables_parse_to_expected_values(content, expected, read_table):
    np.testing.assert_array_equal(read_table(content).data, expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            BASELINE_TABLE.replace(f",{VALUES[20, 0]},", ",1.2.3,"),
            r"line 22, column 2 \(left\): '1.2.3' is not a number",
        ),
        (BASELINE_TABLE.replace(f",{VALUES[0, 0]},", ",oops,", 1), "line 2, column 2"),
        (BASELINE_TABLE.replace(f",{VALUES[-1, 1]}", ",oops"), "line 41, column 3"),
        ("#DIV/0!" + BODY[5:], "line 1, column 1"),
        (BASELINE_TABLE + BASELINE_TABLE, "line 42"),
        (BASELINE_TABLE.replace("0.020,", ""), "line 7: found 2 cells where rows have 3"),
        (BASELINE_TABLE.replace("0.020,", "0,020,"), "line 7: found 4 cells"),
        (DECIMAL_COMMA_TABLE.replace("0,020;", "1.020;"), "line 7.*fraction or thousands"),
        ('a,b\n987,5\n"1,234",6\n12,3\n', "line 3.*fraction or thousands"),
        ("a;b\n987;5\n1.234;6\n12;3\n", "line 3.*fraction or thousands"),
        (HEADER, "no table of numbers"),
        ("", "empty"),
        (bytes(range(256)) * 4, "table of numbers"),
        ("1," * 2**21, "a line of over"),
        ("1," * 30_000 + "\n", "over 20,000 columns"),
        ("12,5\n11,7\n" * 40, "12,5 may be two columns, or one with a decimal comma"),
        ("36,55\n36,61\n" * 40, "ambiguous"),
        ("12,51\n9,75\n11,25\n", "ambiguous"),
    ],
    ids=range(18),
)
@pytest.mark.usefixtures("either_parser")
def test_invalid_table_error_names_cause_and_location(content, message, read_table):
    with pytest.raises(widrow.WidrowError, match=message):
        read_table(content)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASELINE_TABLE + "Total,1.5,2.5\n", "Line 42"),
        (BASELINE_TABLE + "0.160,1.", "Line 42"),
        (re.sub(r"(?m)(?<=\d)$", " mV", BASELINE_TABLE), r"column 3 \(right\) as a channel"),
        (make_timed_table("time", np.r_[0:20, 21:41] / 100), "jumps once, after sample 20"),
        (make_timed_table("time", ["" if n == 7 else f"{n / 100}" for n in range(40)]), "missing from 1"),
        (make_timed_table("time", np.arange(40)[::-1] / 100), "backwards"),
        (make_timed_table("time", np.cumsum(np.linspace(1, 2, 40))), "uneven"),
        (make_timed_table("time", np.arange(40) * 4), "no unit.*fs="),
        (make_timed_table("time", 45356.5 + np.arange(40) / 86400), "no unit.*fs="),
        (make_timed_table("time", range(45292, 45332)), "no unit.*fs="),
        (make_timed_table("pause", [f"{800 + n * n % 97} ms" for n in range(40)]), "as a channel"),
        ("# fs = 500\n" + BASELINE_TABLE, "times give 250 Hz"),
        ("1.5\n\n" + "2.5\n" * 39, "Blank lines"),
        (make_timed_table("t", 1700.5 + np.arange(40)), "no unit.*fs="),
        ("".join(f"{1700.5 + n},{n * n % 7}.5\n" for n in range(40)), "no unit.*fs="),
    ],
    ids=range(15),
)
@pytest.mark.usefixtures("either_parser")
def test_irregular_table_is_read_with_warning(content, message, read_table):
    with pytest.warns(UserWarning, match=message):
        assert len(read_table(content).data) == 40


DATETIMES = pd.date_range("2024-03-01 23:59:59", periods=200, freq="10ms")


@pytest.mark.parametrize(
    ("heading", "timestamps", "fs"),
    [
        ("t", np.round(np.arange(2000) / 360, 3), 360),
        ("Time (ms)", np.round(np.arange(2000) / 0.96), 960),
        ("time_us", np.arange(50) * 125, 8000),
        ("Time [s]", range(50), 1),
        ("timestamp", 1_557_936_053_329 + 4 * np.arange(50), 250),
        ("timestamp", 1_557_936_053.5 + np.arange(500) / 500, 500),
        ("when", [timestamp.to_pydatetime() for timestamp in DATETIMES], 100),
        ("when", DATETIMES.strftime("%Y-%m-%dT%H:%M:%S.%f+01:00"), 100),
        ("when", DATETIMES.strftime("%d.%m.%Y %H:%M:%S.%f"), 100),
        ("when", DATETIMES.strftime("%m/%d/%Y %I:%M:%S.%f %p"), 100),
        ("when", DATETIMES.strftime("%H:%M:%S.%f"), 100),
        ("when", [f"'0:{n / 100:06.3f}'" for n in range(200)], 100),
        ("day", pd.date_range("2024-01-01", periods=10).strftime("%d/%m/%Y"), 1 / 86400),
        ("time", range(50), None),
        ("Date", range(45292, 45342), 1 / 86400),
        ("week", range(25569, 25869, 7), 1 / 86400 / 7),
        ("Datum", 45356.5 + np.arange(50) / 24, 1 / 3600),
        ("time", [f"{n / 250:g} s" for n in range(-3, 50)], 250),
        ("t", [f"{4 * n}ms" if n < 250 else f"{n / 250}s" for n in range(300)], 250),
    ],
    ids=range(19),
)
@pytest.mark.usefixtures("either_parser")
def test_time_column_sets_rate_and_is_not_a_channel(heading, timestamps, fs, read_table):
    recording = read_table(make_timed_table(heading, timestamps))
    assert (recording.fs, recording.channels) == (fs and pytest.approx(fs, rel=1e-8), ["value"])


@pytest.mark.parametrize("date_format", ["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y"])
def test_monthly_dates_resolve_day_month_order(date_format, read_table):
    months = pd.date_range("1990-01-01", periods=30, freq="MS").strftime(date_format)
    assert 1 / read_table(make_timed_table("month", months)).fs / 86400 == pytest.approx(30.4, abs=0.3)


def test_counter_column_is_neither_time_nor_signal(read_table):
    recording = read_table("".join(f"{n % 16},{n // 20},{value}\n" for n, value in enumerate(VALUES[:, 0])))
    assert (recording.fs, recording.data.shape[1], recording.origin.signal_indices) == (None, 3, [2])


@pytest.mark.parametrize(
    ("title", "fs"),
    [
        ("%Sample Rate = 250 Hz", 250),
        ('# {"sampling rate": 1000, "label": 3}', 1000),
        ("Sampling frequency (kHz),44.1", 44100),
        ("Sampled at 1,000 Hz", 1000),
        ("Sample interval: 4 ms", 250),
        ("# fs = 128", 128),
        ("Sample rate: 8 ms", 125),
        ("Heart rate: 72", None),
        ("Sample rate divider: 4", None),
        ("FSR = 16", None),
        ("dt = 4", None),
    ],
)
def test_stated_rate_is_used_unless_fs_is_passed(title, fs, read_table):
    content = f"{title}\n1.5,2\n0.5,3\n4.5,1\n"
    assert (read_table(content).fs, len(read_table(content).data), read_table(content, fs=7).fs) == (fs, 3, 7)


def test_later_blocks_are_parsed_and_validated_like_first_block(read_table, monkeypatch, tmp_path):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 300)
    content = "a;b;late\n" + "5;1;\n3;2;\n" * 200 + "0,6;2.5;7\n"
    recording = read_table(content)
    assert recording.data[-1].tolist() == [0.6, 2.5, 7]
    recording["a"] *= 2
    widrow.write(tmp_path / "copy.csv", recording)
    np.testing.assert_array_equal(widrow.read(tmp_path / "copy.csv").data, recording.data)
    with pytest.raises(widrow.WidrowError, match="line 403, column 2"):
        read_table(content + "1;x;\n1;1;\n")


def test_only_changed_cells_are_rewritten_in_column_format(save_table):
    path = save_table(
        "Titel ä\r\nZeit;a;b;c;d\r\n0,0;1,50;1,00E-03;+7;x\r\n0,5;2,50;2,00E-03;+9;y\r\n".encode("cp1252")
    )
    recording = widrow.read(path)
    recording["a"], recording["b"] = [1 / 3, np.nan], [1e-3, 1 / 7]
    for _ in range(2):  # the recording does not depend on the file that it replaces
        widrow.write(path, recording)
    expected = "Titel ä\r\nZeit;a;b;c;d\r\n0,0;0,33;1,00E-03;+7;x\r\n0,5;NaN;1,429E-01;+9;y\r\n"
    assert path.read_bytes() == expected.encode("cp1252")


def test_changed_rate_or_length_regenerates_time_column(read_table, tmp_path):
    faster, shorter = read_table(BASELINE_TABLE), read_table(BASELINE_TABLE)
    faster.fs = 1000
    shorter.data = shorter.data[:10]
    for recording in (faster, shorter):
        widrow.write(tmp_path / "copy.csv", recording)
        loaded = widrow.read(tmp_path / "copy.csv")
        assert (loaded.fs, loaded.data.tolist()) == (recording.fs, recording.data.tolist())


def test_selected_channels_are_written_with_time_column(read_table, tmp_path):
    widrow.write(tmp_path / "copy.csv", read_table("t;a;b\n7,5;4;1\n8,0;2;9\n", channels="b"))
    assert (tmp_path / "copy.csv").read_text() == "t;b\n7,5;1\n8,0;9\n"


def test_renamed_channels_are_written_with_time_and_text_columns(read_table, tmp_path):
    recording = read_table("t;a;note\n7,5;4;x\n8,0;2;y\n")
    recording.channels = ["b"]
    recording.data = recording.data / 8
    widrow.write(tmp_path / "copy.csv", recording)
    assert (tmp_path / "copy.csv").read_text() == "t;note;b\n7,5;x;0,5\n8,0;y;0,25\n"


@pytest.mark.parametrize(("name", "encoding"), [("Höhe", "cp1252"), ("Ωmega", "utf-8")])
def test_new_table_keeps_encoding_if_names_are_encodable(name, encoding, read_table, tmp_path):
    recording = read_table("Ort,a\r\nKöln,4.5\r\nBonn,2.5\r\n".encode("cp1252"))
    recording.channels = [name]
    widrow.write(tmp_path / "copy.csv", recording)
    assert (tmp_path / "copy.csv").read_text(encoding) == f"Ort,{name}\nKöln,4.5\nBonn,2.5\n"


def test_formula_like_names_are_escaped_and_round_trip(tmp_path):
    names = ["=1+1", 'a,"b"', "@c"]
    widrow.write(tmp_path / "new.csv", widrow.Recording([[5, 3, 9], [2, 8, 1]], channels=names))
    assert (tmp_path / "new.csv").read_text().startswith("'=1+1,")
    assert widrow.read(tmp_path / "new.csv").channels == names


def test_data_table_reads_numbers_and_verbatim_cells(save_table):
    table = DataTable(save_table('size;count;kind\n1,5;03;"a;b"\n2,5;4;\n0,5;1;None\n'))
    assert table.headings == {0: "size", 1: "count", 2: "kind"}
    assert table.read_numbers([0, 1]).tolist() == [[1.5, 3], [2.5, 4], [0.5, 1]]
    assert table.read_cells([1, 2]) == [["03", "4", "1"], ['"a;b"', "", "None"]]


@property_settings
@given(
    data=st.integers(1, 4).flatmap(
        lambda column_count: st.lists(
            st.lists(st.floats(), min_size=column_count, max_size=column_count), min_size=3, max_size=8
        )
    ),
    fs=st.sampled_from([0.5, 250, 360, 44100]),
)
def test_table_round_trip_is_exact(data, fs, tmp_path):
    widrow.write(tmp_path / "new.csv", widrow.Recording(data, fs))
    loaded = widrow.read(tmp_path / "new.csv")
    np.testing.assert_array_equal(loaded.data, data)
    assert loaded.fs == fs


FRAGMENTS = [
    *',,;\t  \n\n\n"#.-',
    "1",
    "0",
    "2.5",
    "3,5",
    "1e400",
    "nan",
    "time",
    "12:30",
    "2024-01-02",
    "fs=0",
    "[s]",
    "é",
]


@settings(property_settings, max_examples=600)
@given(
    fragments=st.lists(st.sampled_from(FRAGMENTS), max_size=30),
    base=st.sampled_from(["", BASELINE_TABLE[:130]]),
    offset=st.integers(0, 130),
)
def test_arbitrary_text_returns_recording_or_error_with_path(fragments, base, offset, save_table, tmp_path):
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            recording = widrow.read(save_table(base[:offset] + "".join(fragments) + base[offset:]))
    except widrow.WidrowError as error:
        assert "table.csv" in str(error)
    else:
        assert recording.data.size
        recording.data = np.nan_to_num(recording.data) / 2
        widrow.write(tmp_path / "copy.tsv", recording)


def test_instrument_exports_match_expected_values(recordings):
    for name, expected in json.loads((recordings / "expected.json").read_text()).items():
        if not name.endswith(".hea") or importlib.util.find_spec("wfdb"):
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                recording = widrow.read(recordings / name)
            assert len(recording.data) == expected["samples"], name
            assert np.isclose(recording.data[[0, -1]].T, expected["ends"], atol=1e-9).all(axis=1).any(), name
            assert recording.fs == expected.get("fs", recording.fs) != 1, name


@pytest.mark.parametrize("heading", ["Temp (C)", "Temp (deg F)", "temp_C", "depth_mm", "Bias/V", "Speed (rpm)"])
def test_ramp_with_non_time_unit_is_a_channel(read_table, heading):
    recording = read_table(make_timed_table(heading, 20 + 0.008 * np.arange(40)))
    assert recording.fs is None and len(recording.channels) == 2


@pytest.mark.parametrize(("heading", "seconds"), [("x_ms", 1e-3), ("x (days)", 86_400), ("year", 365.25 * 86_400)])
def test_ramp_with_time_unit_sets_rate(read_table, heading, seconds):
    assert read_table(make_timed_table(heading, 2000 + 0.25 * np.arange(40))).fs == pytest.approx(4 / seconds)


@pytest.mark.parametrize(
    ("preamble", "row_format", "fs", "channels"),
    [
        ("1600000000.0, 1600000000.0\n32.0, 32.0\n", "{left},{right}", 32, ["channel 1", "channel 2"]),
        ("sep=,\n1600000000,1600000000,\n\n32,32,\n", "{left},{right},", 32, ["channel 1", "channel 2"]),
        ("X,CH1,CH2,Start,Increment,\nSequence,Volt,Volt,-1e-05,2e-09\n", "{n},{left},{right},", 5e8, ["CH1", "CH2"]),
        ("Devices\n2000\n,,EMG,\nFrame,Sub Frame,L,R\n,,V,V\n", "1,{n},{left},{right}", 2000, ["L", "R"]),
    ],
    ids=["Empatica", "Empatica from a spreadsheet", "Rigol", "Vicon"],
)
def test_rate_in_first_rows_is_found_and_written_back(preamble, row_format, fs, channels, read_table, tmp_path):
    body = "".join(row_format.format(n=n, left=left, right=right) + "\n" for n, (left, right) in enumerate(VALUES))
    recording = read_table(preamble + body)
    assert (recording.fs, recording[channels].tolist()) == (fs, VALUES.tolist())
    assert [recording.channels[index] for index in recording.origin.signal_indices] == channels
    recording[channels] *= -1
    widrow.write(tmp_path / "copy.csv", recording)
    assert (tmp_path / "copy.csv").read_text().startswith(preamble)
    assert widrow.read(tmp_path / "copy.csv")[channels].tolist() == (-VALUES).tolist()


@pytest.mark.parametrize("step_seconds", [0, 1e-4, 1e-3])
@pytest.mark.parametrize("packet_length", [5, 12, 128, None])
def test_timestamps_in_packets_give_the_mean_rate(packet_length, step_seconds, read_table, rng):
    index = np.arange(20_000 if packet_length == 128 else 4000)
    is_first = (index % packet_length if packet_length else rng.integers(0, 12, len(index))) == 0
    first_index = np.maximum.accumulate(index * is_first)
    times = first_index / 256 + (index - first_index) * step_seconds
    with pytest.warns(UserWarning, match="mean rate"):
        assert read_table(make_timed_table("time [s]", times.round(4))).fs == pytest.approx(256, rel=0.007)


@pytest.mark.parametrize("kind", ["lost samples", "pauses between trials"])
def test_jumps_are_not_taken_for_packets(kind, read_table, rng):
    index = np.arange(4000)
    index = index[rng.random(4000) > 0.03] if kind == "lost samples" else index + 500 * (index // 500)
    with pytest.warns(UserWarning, match="jumps"):
        assert read_table(make_timed_table("time [s]", index / 250)).fs == 250


@pytest.mark.parametrize(("separator", "decimal_mark"), [(",", "."), (";", ","), ("  ", ".")])
def test_large_table_is_parsed_exactly_and_validated(separator, decimal_mark, rng, read_table, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_CHARACTERS", 2000)
    monkeypatch.setattr(rows, "_MIN_PANDAS_FILE_BYTES", 0)
    data = rng.standard_normal((1000, 2)) * 10.0 ** rng.integers(-300, 300, (1000, 2))
    data[500, 1] = np.nan
    lines = [separator.join(["a", "b"]), *(separator.join(map(str, row)).replace(".", decimal_mark) for row in data)]
    lines.insert(300, "# a remark")
    lines.insert(700, "")
    np.testing.assert_array_equal(read_table("\n".join(lines)).data, data)
    for line, expected in [(f"1{separator}2x", "column 2"), ("1", "1 cells"), (separator.join("123"), "3 cells")]:
        with pytest.raises(widrow.WidrowError, match=f"line 901.* {expected}"):
            read_table("\n".join([*lines[:900], line, *lines[900:]]))

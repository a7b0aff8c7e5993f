"""WFDB records, checked against the wfdb package."""

import sys
from pathlib import Path

import numpy as np
import pytest

import widrow

wfdb = pytest.importorskip("wfdb")
pytestmark = pytest.mark.usefixtures("change_to_tmp_path")
NLMS_FLAGS = "--method nlms --taps 4 --mu 0.1"


def read_digital_values(name):
    return [values.tolist() for values in wfdb.read_record(name, layout="expanded", kind="digital").signals.values]


def test_wfdb_keeps_gains_comments_and_gaps(rng, tmp_path, monkeypatch):
    digital_values = rng.integers(-900, 900, (501, 2))
    header = {"fmt": ["212"] * 2, "adc_gain": [200, 100], "baseline": [5, 0], "comments": ["age: 69"]}
    wfdb.wrsamp("in", 360, ["mV", "mV"], ["MLII", "V5"], d_signal=digital_values, **header)
    recording = widrow.read("in.dat")
    np.testing.assert_allclose(recording.data, (digital_values - [5, 0]) / [200, 100])
    widrow.write("out.hea", recording)
    assert (tmp_path / "out.dat").read_bytes() == (tmp_path / "in.dat").read_bytes()
    recording.data[:2, 0] = np.nan, 100
    with pytest.warns(UserWarning, match="format 16"):
        widrow.write("out.hea", recording)
    np.testing.assert_allclose(wfdb.read_record("out", layout="uniform").signals.values, recording.data)
    assert wfdb.rdheader("out").comments == ["age: 69"]
    (tmp_path / "in.hea").write_text((tmp_path / "in.hea").read_text().replace("360 501", "360 9000000000"))
    with pytest.raises(widrow.WidrowError, match="shorter than the header declares"):
        widrow.read("in.hea")
    monkeypatch.setitem(sys.modules, "wfdb", None)
    with pytest.raises(widrow.WidrowError, match=r"wfdb.*\[formats\]"):
        widrow.read("in.hea")


@pytest.mark.parametrize("seed", range(4))
def test_each_signal_keeps_its_rate_and_gain_and_annotations_are_copied(seed, run_cli):
    rng = np.random.default_rng(seed)
    ecg_length, pressure_length, _ = rng.permutation([1, 2, 4]).tolist()
    lengths = [ecg_length, pressure_length, pressure_length]
    ecg, noise = (rng.integers(-900, 900, 400 * length) for length in lengths[:2])
    gains = rng.integers(10, 300, 3).tolist()
    fields = {
        "fmt": [["16", "516"][seed % 2]] * 3,
        "adc_gain": gains,
        "baseline": [7, 0, 0],
        "samps_per_frame": lengths,
    }
    wfdb.wrsamp("in", 50, ["mV"] * 3, ["ECG", "ABP", "noise"], e_d_signal=[ecg, 2 * noise, noise], **fields)
    wfdb.wrann("in", "atr", np.array([10, 90]), ["N", "V"])
    Path("in.png").write_text("not an annotation")
    recording = widrow.read("in.hea", channels="ECG")
    assert recording.fs == 50 * ecg_length
    np.testing.assert_allclose(recording.data[:, 0], (ecg - 7) / gains[0])
    widrow.write("copy.hea", recording)
    assert read_digital_values("copy") == read_digital_values("in")

    run_cli(f"cancel in.hea -p ABP -r noise -o out.hea {NLMS_FLAGS}")
    written_ecg, pressure, written_noise = read_digital_values("out")
    assert (written_ecg, written_noise) == (ecg.tolist(), noise.tolist()) and np.std(pressure[300:]) < 5
    assert [signal.adc_gain for signal in wfdb.read_header("out").signals] == gains
    assert Path("out.atr").read_bytes() == Path("in.atr").read_bytes() and not Path("out.png").exists()


def test_segments_keep_their_gains_channels_and_gaps(rng):
    first, second = rng.integers(-99, 99, (30, 2)), rng.integers(-99, 99, (20, 1))
    wfdb.wrsamp("a", 100, ["mV"] * 2, ["I", "II"], d_signal=first, fmt=["80"] * 2, adc_gain=[11, 3], baseline=[0, 0])
    wfdb.wrsamp("b", 100, ["mV"], ["II"], d_signal=second, fmt=["80"], adc_gain=[256], baseline=[0])
    Path("layout.hea").write_text("layout 2 100 0\n~ 0 11/mV 8 0 0 0 0 I\n~ 0 256/mV 8 0 0 0 0 II\n")
    Path("in.hea").write_text("in/4 2 100 60\nlayout 0\na 30\n~ 10\nb 20\n")
    recording = widrow.read("in.hea")
    np.testing.assert_allclose(recording["II"], np.r_[first[:, 1] / 3, np.full(10, np.nan), second[:, 0] / 256])
    recording["II"] *= -1
    widrow.write("out.hea", recording)
    np.testing.assert_array_equal(wfdb.read_record("out", layout="uniform").signals.values, recording.data)


def test_new_record_stores_integers_exactly(rng):
    data = np.c_[rng.integers(0, 70_000, 50), 1e-13 * rng.standard_normal(50)]
    widrow.write("new.hea", widrow.Recording(data, 100, ["Status", "MEG"]))
    written = wfdb.read_record("new", layout="uniform").signals.values
    assert written[:, 0].tolist() == data[:, 0].tolist()
    np.testing.assert_allclose(written[:, 1], data[:, 1], rtol=0, atol=1e-21)


@pytest.mark.parametrize(("signal_name", "output_name"), [("in.mat", "in.mat"), ("out.dat", "out.hea")])
def test_signal_file_of_any_name_is_never_overwritten(signal_name, output_name, run_cli, rng):
    Path(signal_name).write_bytes(content := rng.integers(-99, 99, 200, "<i2").tobytes())
    Path("in.hea").write_text(
        f"in 2 100 100\n{signal_name} 16 10/mV 16 0 0 0 0 I\n{signal_name} 16 10/mV 16 0 0 0 0 II\n"
    )
    stderr = run_cli(f"cancel in.hea -r II -o {output_name} --force {NLMS_FLAGS}", expected_status=1).err
    assert f"{signal_name} is an input" in stderr and Path(signal_name).read_bytes() == content

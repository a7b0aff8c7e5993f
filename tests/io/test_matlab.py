"""MATLAB files, checked against SciPy and h5py."""

import json
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import widrow

pytestmark = pytest.mark.usefixtures("change_to_tmp_path")
NLMS_FLAGS = "--method nlms --taps 4 --mu 0.1"


def make_cell_array(*members):
    cells = np.empty((1, len(members)), object)
    for index, member in enumerate(members):
        cells[0, index] = member
    return cells


def load_variables(name):
    return scipy.io.loadmat(name, simplify_cells=True, spmatrix=False)


def encode_element(data_type, *parts):
    data = b"".join(parts)
    return struct.pack("<II", data_type, len(data)) + data + bytes(-len(data) % 8)


def encode_matrix(array_class, shape, name, *parts):
    flags = encode_element(6, struct.pack("<II", array_class, 0))
    dimensions = encode_element(5, struct.pack("<ii", *shape)) if shape else b""
    return encode_element(14, flags, dimensions, encode_element(1, name), *parts)


@pytest.mark.parametrize("version", ["4", "5"])
def test_matlab_keeps_its_layout_and_other_variables(version, rng):
    rows = rng.standard_normal((3, 50))
    scipy.io.savemat("in.mat", {"sig": rows, "Fs": 125.0, "gain": [[2.0, 3.0]]}, format=version)
    recording = widrow.read("in.mat")
    assert recording.fs == 125
    recording[2] = 0
    widrow.write("out.mat", recording)
    saved = scipy.io.loadmat("out.mat")
    assert np.array_equal(saved["sig"], rows * [[1], [0], [1]])
    assert saved["gain"].tolist() == [[2, 3]]


def test_matlab_struct_vectors_except_time_are_channels(rng):
    x = rng.standard_normal(40) + 1j
    scipy.io.savemat("in.mat", {"run": {"t": np.arange(40) / 8, "x": x, "d": x.real}})
    recording = widrow.read("in.mat")
    assert (recording.channels, recording.fs) == (["run.x", "run.d"], 8)
    recording.data *= 2
    widrow.write("out.mat", recording)
    assert np.array_equal(scipy.io.loadmat("out.mat", simplify_cells=True)["run"]["x"], 2 * x)


def test_matlab_7_3_round_trip_updates_hdf5_dataset(rng, tmp_path):
    h5py = pytest.importorskip("h5py")
    data = rng.standard_normal((60, 2))
    with h5py.File("in.mat", "w", userblock_size=512) as file:
        for name, values in {"s/data": data.T, "fs": [[500.0]]}.items():
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_("double")
    with (tmp_path / "in.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    recording = widrow.read("in.mat")
    assert recording.fs == 500
    recording.data *= 2
    widrow.write("out.mat", recording)
    with h5py.File("out.mat") as file:
        assert np.array_equal(file["s/data"], 2 * data.T)


def test_matlab_7_3_without_h5py_names_the_remedy_for_this_python(tmp_path, monkeypatch):
    (tmp_path / "in.mat").write_bytes(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + bytes(512))
    monkeypatch.setitem(sys.modules, "h5py", None)
    expected = r"h5py.*\[formats\]" if sys.version_info < (3, 15) else "h5py has no build.*Python 3.14.*-v7"
    with pytest.raises(widrow.WidrowError, match=expected):
        widrow.read("in.mat")


@pytest.mark.parametrize("seed", range(16))
def test_round_trip_of_random_layouts_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    dtype = ["f8", "f4", "i1", "i2", "u4", "i8", "c8", "c16"][seed % 8]
    signal = rng.integers(0, 99, rng.permutation([rng.integers(20, 60), rng.integers(1, 4)])).astype(dtype)
    others = {"note": "été", "empty": {}, "cells": make_cell_array("a", [[1.5]]), "sparse": scipy.sparse.eye_array(3)}
    variables = {"run": {"signal": signal} | others} if rng.random() < 0.5 else {"signal": signal} | others
    scipy.io.savemat("in.mat", variables, do_compression=rng.random() < 0.5)
    recording = widrow.read("in.mat")
    np.testing.assert_array_equal(recording.data, signal if len(signal) >= 20 else signal.T)
    recording.data += 1
    widrow.write("out.mat", recording)
    before, after = load_variables("in.mat"), load_variables("out.mat")
    before, after = before.get("run", before), after.get("run", after)
    before["signal"] += 1
    assert repr(after) == repr(before)
    assert np.array_equal(after["signal"], before["signal"]) and after["signal"].dtype == dtype


def test_objects_are_copied_and_doubles_stored_as_integers_are_widened():
    signal = encode_matrix(6, (5, 1), b"x", encode_element(2, bytes([3, 1, 4, 1, 5])))
    reference = encode_matrix(13, (1, 1), b"", encode_element(6, struct.pack("<I", 1)))
    string = encode_matrix(17, None, b"title", encode_element(1, b"MCOS"), encode_element(1, b"string"), reference)
    object_data = encode_matrix(9, (1, 16), b"", encode_element(2, bytes(range(16))))
    header = b"MATLAB 5.0".ljust(116) + struct.pack("<Q", 128 + len(signal + string)) + b"\0\1IM"
    Path("in.mat").write_bytes(header + signal + string + object_data)
    recording = widrow.read("in.mat")
    recording.data /= 2
    widrow.write("out.mat", recording)
    assert load_variables("out.mat")["x"].tolist() == [1.5, 0.5, 2, 0.5, 2.5]
    content = Path("out.mat").read_bytes()
    assert content.endswith(string + object_data)
    assert content[int.from_bytes(content[116:124], "little") :] == object_data


@pytest.mark.parametrize("name", ["in.mat", "in.npz"])
def test_cancel_keeps_timestamps_and_masks_and_names_them(name, run_cli, rng):
    noise = rng.standard_normal(1000)
    others = {"clock": 1_700_000_000_000_000_000 + np.cumsum(rng.integers(10**6, 10**7, 1000)), "bad": noise > 1}
    variables = {"d": noise / 2, "x": noise, **others}
    scipy.io.savemat(name, variables) if name == "in.mat" else np.savez(name, **variables)
    summary = json.loads(run_cli(f"cancel {name} -r x -o out{name[2:]} --json {NLMS_FLAGS}").out)
    assert "clock (time stamps), bad (status)" in summary["notes"][-1]
    written = load_variables("out.mat") if name == "in.mat" else dict(np.load("out.npz"))
    assert written["d"][500:].std() < 1e-3
    assert all(written[key].tolist() == values.tolist() for key, values in others.items())
    assert name != "in.mat" or ("bad", (1, 1000), "logical") in scipy.io.whosmat("out.mat")


def make_fieldtrip_structure(*trials):
    times = [np.arange(trial.shape[1]) / 250 for trial in trials]
    structure = {"hdr": {"Fs": 1000.0, "label": make_cell_array("A1", "A2")}, "grad": {"tra": np.eye(60)}}
    fields = {"trial": make_cell_array(*trials), "time": make_cell_array(*times), "label": make_cell_array("Cz", "EOG")}
    return structure | fields


def test_fieldtrip_structure_is_read_and_rewritten(rng):
    scipy.io.savemat("in.mat", {"data": make_fieldtrip_structure(trial := rng.standard_normal((2, 50)))})
    recording = widrow.read("in.mat")
    assert (recording.fs, recording.channels, recording.data.tolist()) == (250, ["Cz", "EOG"], trial.T.tolist())
    recording["Cz"] *= 2
    widrow.write("out.mat", recording)
    np.testing.assert_array_equal(load_variables("out.mat")["data"]["trial"], trial * [[2], [1]])


@pytest.mark.parametrize("is_nested", [True, False])
def test_eeglab_structure_is_read_without_its_times_and_components(is_nested, rng):
    data = rng.standard_normal((2, 50)).astype(np.float32)
    locations = np.array([("Cz", 0.0), ("Pz", 180.0)], [("labels", object), ("theta", object)])
    fields = {"times": np.arange(50) * 7.8125, "data": data, "icaact": data * 2, "nbchan": 2.0, "srate": 128.0}
    fields["chanlocs"] = locations
    scipy.io.savemat("in.mat", {"EEG": fields} if is_nested else fields)
    recording = widrow.read("in.mat")
    assert (recording.fs, recording.channels, recording.data.tolist()) == (128, ["Cz", "Pz"], data.T.tolist())


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"data": np.ones((4, 500, 30)), "events": np.arange(30.0)}, "data (4, 500, 30), events (1, 30)"),
        ({"EEG": {"data": np.ones((4, 50, 3)), "nbchan": 4, "times": np.arange(50.0)}}, "EEG.data (4, 50, 3)"),
        ({"EEG": {"data": "in.fdt", "nbchan": 4, "times": np.arange(50.0)}}, "EEG.data (not numeric)"),
        ({"ft": make_fieldtrip_structure(np.ones((2, 50)), np.ones((2, 50)))}, "ft.trial{2} (2, 50)"),
        ({"runs": make_cell_array(np.ones(90), np.ones(90)), "gains": np.ones(3)}, "runs{1} (1, 90)"),
        ({"noise": np.ones(900), "received": np.ones(400)}, "noise (1, 900), received (1, 400)"),
    ],
    ids=range(6),
)
def test_ambiguous_file_is_rejected_with_its_variables(variables, expected):
    scipy.io.savemat("in.mat", variables)
    with pytest.raises(widrow.WidrowError, match="Select a vector") as error:
        widrow.read("in.mat")
    assert expected in str(error.value)


def test_variables_of_an_ambiguous_file_are_selected_by_name(run_cli, rng):
    sent, noise = rng.standard_normal((1000, 2)), rng.standard_normal(3000)
    scipy.io.savemat("in.mat", {"noise": noise, "sent": sent, "received": sent[:, 0] / 2})
    assert widrow.read("in.mat", channels="noise").data[:, 0].tolist() == noise.tolist()
    assert widrow.read("in.mat", channels="sent_*").data.tolist() == sent.tolist()
    run_cli(f"cancel in.mat -p received -r sent_1 -o out.mat {NLMS_FLAGS}")
    written = load_variables("out.mat")
    assert written["received"][800:].std() < 0.01 and written["noise"].tolist() == noise.tolist()


def test_channel_label_takes_precedence_over_variable_name(rng):
    data = rng.standard_normal((50, 2))
    scipy.io.savemat("in.mat", {"data": data, "labels": make_cell_array("arm", "chest"), "calibration": [1.0, 2.0]})
    assert widrow.read("in.mat", channels="c*").data[:, 0].tolist() == data[:, 1].tolist()


def test_octave_text_is_rejected_by_name():
    Path("in.mat").write_text("# Created by Octave 9\n# name: x\n# type: matrix\n# rows: 2\n# columns: 1\n 1.5\n 2.5\n")
    with pytest.raises(widrow.WidrowError, match=r"Octave.*-v7"):
        widrow.read("in.mat")


def test_matlab_7_3_fieldtrip_structure_follows_references(rng):
    h5py = pytest.importorskip("h5py")
    trial = rng.standard_normal((2, 50)) + 1j
    with h5py.File("in.mat", "w", userblock_size=512) as file:

        def create_dataset(name, matlab_class, values):
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_(matlab_class)
            return file[name].ref

        pairs = np.rec.fromarrays([trial.T.real, trial.T.imag], names="real,imag")
        labels = [create_dataset(f"#refs#/{name}", "char", np.c_[list(name.encode())]) for name in ("Cz", "EOG")]
        create_dataset("ft/trial", "cell", np.array([[create_dataset("#refs#/a", "double", pairs)]], h5py.ref_dtype))
        create_dataset("ft/label", "cell", np.array([labels], h5py.ref_dtype))
    with Path("in.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")
    recording = widrow.read("in.mat")
    assert (recording.channels, recording.data.tolist()) == (["Cz", "EOG"], trial.T.tolist())
    recording.data *= 1j
    widrow.write("out.mat", recording)
    with h5py.File("out.mat") as file:
        np.testing.assert_array_equal(file["#refs#/a"]["imag"], trial.T.real)

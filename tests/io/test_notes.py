"""Notes and errors name flags on the command line only."""

import copy
import pickle

import numpy as np
import pytest

import widrow
from widrow.cli import main
from widrow.io.notes import Note


@pytest.fixture
def table_path(tmp_path):
    path = tmp_path / "no_unit.csv"
    path.write_text("time,a\n" + "".join(f"{4 * row},{row % 3}.5\n" for row in range(30)))
    return path


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_parameter_survives_copying(clone):
    note = clone(Note("No rate.", "fs"))
    assert (note, note.parameter) == ("No rate.", "fs")
    error = clone(widrow.WidrowError("no rate", parameter="fs"))
    assert (str(error), error.parameter) == ("no rate", "fs")


def test_rate_note_names_parameter_in_python_and_flag_in_cli(table_path, capsys):
    with pytest.warns(UserWarning, match=r"rate is unknown\. To set the sampling rate, pass fs=\.$"):
        widrow.read(table_path)
    assert main(["info", str(table_path)]) == 0
    assert "rate is unknown. To set the sampling rate, use --fs." in capsys.readouterr().out
    assert widrow.read(table_path, fs=250).origin.notes == ()


def test_fs_keeps_unrelated_note_that_quotes_flag(tmp_path):
    (path := tmp_path / "jump.csv").write_text("time --fs [s],a\n" + "".join(f"{t},1.5\n" for t in [*range(30), 90]))
    with pytest.warns(UserWarning, match="jumps"):
        widrow.read(path, fs=1)


@pytest.mark.parametrize("name", ["out.wav", "out.edf"])
def test_missing_rate_error_names_flag_in_cli_only(name, tmp_path, capsys, rng):
    recording = widrow.Recording(rng.standard_normal((200, 2)) / 10)
    with pytest.raises(widrow.WidrowError, match="set fs") as error:
        widrow.write(tmp_path / name, recording)
    assert "--" not in str(error.value)
    np.save(tmp_path / "in.npy", recording.data)
    arguments = ["cancel", str(tmp_path / "in.npy"), "-r", "2", "--method", "nlms", "--taps", "2"]
    assert main([*arguments, "-o", str(tmp_path / name)]) == 1
    assert capsys.readouterr().err.count("--fs") == 1

import numpy as np
import pytest

import widrow

SUFFIXES = [".csv", ".npz", ".mat", ".edf", ".hea"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def get_roles(path, columns, names):
    if path.suffix == ".hea":
        pytest.importorskip("wfdb")
    widrow.write(path, widrow.Recording(np.column_stack(columns), 100, names))
    return list(widrow.read(path).origin.roles)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_status_names_are_the_same_in_every_format(suffix, tmp_path, rng):
    status_names = ["flag", "label", "Trigger", "STI 014", "TRIG1", "sampleIndex", "event_code"]
    signal_names = ["estimate", "chest", "Trigno 1", "glabella", "EMG index finger", "seventh"]
    roles = get_roles(tmp_path / f"in{suffix}", rng.integers(100, 900, (13, 200)), status_names + signal_names)
    assert roles == ["status"] * 7 + ["signal"] * 6


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_binary_channels_counters_and_clocks_are_the_same_in_every_format(suffix, tmp_path, rng):
    index = np.arange(2000)
    late_signal = np.where(index < 1500, 0, rng.standard_normal(2000))
    columns = [late_signal, 3.3 * (index % 90 < 9), index % 256, 4 * index]
    assert get_roles(tmp_path / f"in{suffix}", columns, list("abcd")) == ["signal", "status", "counter", "time stamps"]


def test_status_name_needs_integer_samples(tmp_path, rng):
    np.savez(tmp_path / "in.npz", a=rng.random((50, 2)), stimulus=rng.random(50), flag=np.arange(50.0) % 3)
    assert widrow.read(tmp_path / "in.npz").origin.signal_indices == [0, 1, 2]


def test_binary_channels_are_signals_if_no_other_is(tmp_path, rng):
    columns = [*rng.choice([-1, 1], (2, 50)), np.arange(50)]
    assert get_roles(tmp_path / "in.npz", columns, ["I", "Q", "n"]) == ["signal", "signal", "counter"]

"""Oversized input is rejected before memory is allocated, and invalid saved models raise `WidrowError`."""

import contextlib
import hashlib
import json
import subprocess
import sys

import numpy as np
import pytest
import scipy.io
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import widrow

MEMORY_LIMITED_SCRIPT = """
import resource, sys, warnings
import edfio, numpy as np, scipy.io, soundfile, widrow
widrow.NLMS, widrow.RLS, widrow.cancel, widrow.read("good.csv")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
warnings.simplefilter("ignore")
for code in sys.argv[1:]:
    try:
        print(eval(code))
    except widrow.WidrowError as error:
        print(str(error).replace("\\n", " "))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory limit requires Linux")
def test_oversized_input_is_handled_within_memory_limit(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "good.csv").write_text("a,b\n1.5,2\n2.5,1\n")
    (tmp_path / "wide.csv").write_text(("1.5," * 20_001 + "1.5\n") * 3)
    (tmp_path / "line.csv").write_text("1.5," * 2**20)
    with (tmp_path / "huge.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**10, 2)})
    scipy.io.savemat("huge.mat", {"x": np.ones((9, 2))}, format="4")
    scipy.io.savemat("cells.mat", {"c": np.array([[1.0, 2.0]], object), "x": np.ones(10_000)})
    with (tmp_path / "cells.mat").open("r+b") as file:
        file.seek(160)  # the dimensions of the first variable
        file.write(np.array([20_000, 10_000], "<i4").tobytes())
    recording = widrow.Recording(np.zeros((100, 1)), 100)
    widrow.write("huge.wav", recording, sample_format="s16")
    widrow.write("huge.edf", recording)
    for name, offset, oversized_length in [
        ("mat", 4, b"\0\0\0\x70"),
        ("wav", 40, b"\0\0\0\x70"),
        ("edf", 236, b"99999999"),
    ]:
        with (tmp_path / f"huge.{name}").open("r+b") as file:
            file.seek(offset)
            file.write(oversized_length)
    expected = {
        "widrow.NLMS(10**10)": "1,048,576",
        "widrow.NLMS(10**6).adapt(np.ones((9, 500)), np.ones(9))": "4,194,304",
        "widrow.RLS(10**5)": "4,096",
        "widrow.cancel(np.ones(999), np.arange(999), taps=10**9)": "taps",
        "widrow.cancel(np.ones(999), np.ones((999, 300)))": "256",
        "widrow.read('wide.csv')": "20,000",
        "widrow.read('line.csv')": "1,048,576",
        "widrow.read('huge.npy')": "truncated",
        "widrow.read('huge.mat')": "damaged",
        "widrow.read('cells.mat')": "declares the size",
        "widrow.read('huge.wav')": "shorter than its header",
        "widrow.read('huge.edf')": "declares 99,999,999 records",
    }
    process = subprocess.run([sys.executable, "-c", MEMORY_LIMITED_SCRIPT, *expected], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    for line, expected_text in zip(process.stdout.splitlines(), expected.values(), strict=True):
        assert expected_text in line


KEYS = st.sampled_from(["array", "shape", "values", "scalar", "float", "complex", "tuple", "dict", "random_state"])
LEAVES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["float64", "str", "O", "V9999999999"])
)
VALUES = st.recursive(
    LEAVES, lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children), max_leaves=6
)
property_settings = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))


def make_models():
    return [widrow.NLMS(3), widrow.RLS(2), widrow.LinearNetwork().fit([[0], [1], [3]], [1, 2, 3])]


@property_settings
@given(
    model_index=st.integers(0, 2),
    position=st.floats(0, 1),
    deleted_count=st.integers(0, 9),
    inserted=st.binary(max_size=4),
)
def test_corrupted_model_is_rejected_or_unchanged(model_index, position, deleted_count, inserted, tmp_path):
    (path := tmp_path / "model.json").unlink(missing_ok=True)  # corrupted by the previous example
    widrow.save(make_models()[model_index], path)
    content = path.read_bytes()
    offset = int(position * len(content))
    path.write_bytes(content[:offset] + inserted + content[offset + deleted_count :])
    with contextlib.suppress(widrow.WidrowError):
        widrow.save(widrow.load(path), path)
        assert path.read_bytes() == content


@settings(property_settings, max_examples=200)
@given(model_index=st.integers(0, 2), key_indices=st.lists(st.integers(0, 99), min_size=1, max_size=7), value=VALUES)
def test_edited_model_with_valid_checksum_loads_or_raises_widrow_error(model_index, key_indices, value, tmp_path):
    widrow.save(model := make_models()[model_index], path := tmp_path / "model.json")
    content = json.loads(path.read_text())
    del content["sha256"]
    parent, key = content, ("params", "fitted_state", "checkpoint")[key_indices[0] % 3]
    for key_index in key_indices[1:]:
        if (child := parent[key]) and isinstance(child, dict | list):
            parent, key = child, (list(child) if isinstance(child, dict) else range(len(child)))[key_index % len(child)]
    parent[key] = value
    digest = hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(content | {"sha256": digest}))
    try:
        assert type(widrow.load(path)) is type(model)
    except widrow.WidrowError as error:
        assert "model.json" in str(error)

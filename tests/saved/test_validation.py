"""An edited file with a valid checksum is rejected with a WidrowError, or gives a model that runs without crashing."""

import contextlib
import copy
import json
import warnings

import numpy as np
import pytest
from saved.cases import CASES

import widrow

EDITS_PER_CASE = 40
REPLACEMENTS = [-1, 0, 3, 10**6, -(10**6), 2**62, 1e300, 0.5, {"float": "nan"}, {"float": "inf"}, None, "text", []]


def list_locations(node, location=()):
    """Yield the keys that lead to each scalar and each array of a document."""
    if isinstance(node, dict) and "array" not in node:
        for key, child in node.items():
            yield from list_locations(child, (*location, key))
    elif isinstance(node, list):
        for index, child in enumerate(node):
            yield from list_locations(child, (*location, index))
    else:
        yield location


def replace_at(node, location, value):
    """Return a copy of `node` with `value` at `location`."""
    if not location:
        return value
    edited = copy.copy(node)
    edited[location[0]] = replace_at(node[location[0]], location[1:], value)
    return edited


def get_at(node, location):
    return get_at(node[location[0]], location[1:]) if location else node


def corrupt_value(value, rng):
    if not (isinstance(value, dict) and value["values"]):
        return REPLACEMENTS[rng.integers(len(REPLACEMENTS))]
    if rng.random() < 0.3:
        return value | {"shape": [-1], "values": value["values"][: len(value["values"]) // 4 * 2]}
    values = list(value["values"])
    values[rng.integers(min(len(values), 8))] = [-1, 10**6, 1e30, "nan"][rng.integers(4)]
    return value | {"values": values}


@pytest.fixture
def read_document(extract_format_1):
    def read(name, version=2):
        path, _ = extract_format_1(name)
        if version == 2:
            widrow.save(widrow.load(path), path)
        return json.loads(path.read_text())

    return read


@pytest.mark.parametrize("variant", ["format 1", "checkpoint", "warm start"])
@pytest.mark.parametrize("name", [name for name in CASES if name not in ("Canceller-echo", "Canceller-complex")])
def test_random_edits_are_rejected_or_harmless(name, variant, read_document, write_document, rng):
    document = read_document(name, 1 if variant == "format 1" else 2)
    if variant == "warm start":
        document["checkpoint"] = None
    # Other options are valid, and would only compile other kernels.
    locations = [keys for keys in list_locations(document) if keys[0] in ("state", "fitted_state", "checkpoint")]
    rejected_count = 0
    for index in rng.integers(len(locations), size=EDITS_PER_CASE) if locations else ():
        edited = replace_at(document, locations[index], corrupt_value(get_at(document, locations[index]), rng))
        try:
            model = widrow.load(write_document(edited))
        except widrow.WidrowError as error:
            assert "edited.json" in str(error)
            rejected_count += 1
            continue
        # Arithmetic on meaningless values may overflow, diverge or be singular.
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(ValueError, ArithmeticError):
            CASES[name].resume(model)
    assert rejected_count or not locations


@pytest.mark.parametrize(
    ("name", "location", "value", "expected"),
    [
        ("NLMS-complex64", (0, 0, 0), -1, "sample_count"),
        ("NLMS-complex64", (0, 0, 1), 0, "next update"),
        ("NLMS-complex64", (0, 0, 6), 1.0, "bias input"),
        ("NLMS-complex64", (0, 1, "shape"), [2, 3], "weights must have the shape"),
        ("AffineProjection", (0, 0, -1), 4, "oldest regressor"),
        ("FilteredXLMS", (0, 0, -4), 3, "path buffer index"),
        ("FilteredXLMS", (0, 0, -3), -1, "filtered input index"),
        ("Kalman", (0, 4, "values", 3), 6, "next weight"),
        ("Canceller-delayed", (0, 0, 0, 0, 0, "values", 1), 201, "delay"),
        ("Canceller-delayed", (0, 0, 0, 2, 0), -1, "sample count"),
        ("Canceller-delayed", (0, 0, 0, 2, 1), 0, "countdown"),
        ("Canceller-delayed", (0, 0, 0, 2, 2), -1, "candidate delay"),
        ("Canceller-delayed", (0, 0, 0, 2, 0), 5, "recent samples must have the shape"),
        ("Canceller-delayed", (0, 1), -1, "sample count"),
        ("Canceller-hum", (0, 0, "values", 0), 25, "position in the period"),
        ("Canceller-echo-hum", (0, 0, 0, 0, 0, 0, 0, 3), 128, "buffered sample count"),
        ("Canceller-echo-hum", (0, 0, 0, 0, 0, 2, 0, 1), 1, "delay"),
        ("Equalizer", (0, 0), 593, "multiples of 16"),
        ("Equalizer", (1, 1), 100, "first stored symbol"),
        ("Calibrator", (8, "shape"), [7, 49], "cell counts"),
    ],
)
def test_an_index_out_of_range_is_named(name, location, value, expected, read_document, write_document):
    edited = replace_at(read_document(name), ("checkpoint", "state", *location), value)
    with pytest.raises(widrow.WidrowError, match=expected):
        widrow.load(write_document(edited))


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [("NLMS", "taps", 7), ("Kalman", "bias", True), ("Canceller", "taps", 60), ("Equalizer", "feedback", 3)],
)
def test_params_that_contradict_the_state_are_rejected(name, option, value, read_document, write_document):
    with pytest.raises(widrow.WidrowError, match="shape"):
        widrow.load(write_document(replace_at(read_document(name), ("params", option), value)))


def test_an_option_that_a_file_lacks_takes_its_default(read_document, write_document):
    document = read_document("LinearNetwork")
    del document["params"]["shuffle"]
    assert widrow.load(write_document(document)).get_params() == widrow.LinearNetwork().get_params()


def test_a_step_assigned_beyond_the_constructors_limit_is_restored(tmp_path):
    model = widrow.VariableStepLMS(3, mu=0.01, rho=0, max_mu=0.02)
    model.mu = 0.05
    widrow.save(model, tmp_path / "model.json")
    assert widrow.load(tmp_path / "model.json").mu == 0.05


def test_recorded_weights_and_starting_weights_are_restored(extract_format_1):
    recorded = widrow.load(extract_format_1("NLMS")[0]).recorded_weights
    np.testing.assert_allclose(recorded, CASES["NLMS"].train().recorded_weights, atol=1e-9)
    model = widrow.load(extract_format_1("NLMS-untrained")[0])
    model.reset()
    assert model.weights.tolist() == [1, 0, 0]

"""Files of every released format resume exactly while their layout is current, and closely after it changes."""

import json

import numpy as np
import pytest
from saved.cases import CASES

import widrow
from widrow.io import format1, json_codec
from widrow.model_state import ModelState

CANCELLER_NAMES = [name for name in CASES if name.startswith("Canceller")]  # their layout has changed since format 1
SAME_LAYOUT_NAMES = [name for name in CASES if name not in CANCELLER_NAMES]


def assert_nested_close(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_nested_close(actual[name], expected[name])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_nested_close(actual_item, expected_item)
    elif np.asarray(expected).dtype.kind in "fc":
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9)
    else:
        np.testing.assert_array_equal(actual, expected)


def get_tolerance(name):
    """Single-precision kernels round differently on different processors."""
    return 1e-4 if any(word in name for word in ("complex64", "echo", "Equalizer")) else 1e-8


@pytest.mark.parametrize("name", SAME_LAYOUT_NAMES)
def test_format_1_resumes_with_the_output_of_the_release_that_saved_it(name, extract_format_1):
    path, expected = extract_format_1(name)
    np.testing.assert_allclose(CASES[name].resume(widrow.load(path)), expected, rtol=0, atol=get_tolerance(name))


@pytest.mark.parametrize("name", CANCELLER_NAMES)
def test_format_1_canceller_resumes_without_reconverging(name, extract_format_1):
    path, expected = extract_format_1(name)
    actual = CASES[name].resume(widrow.load(path))
    assert abs(10 * np.log10(np.var(actual) / np.var(expected))) < 1


@pytest.mark.parametrize("name", CASES)
def test_format_1_saved_again_as_format_2_resumes_with_the_same_output(name, extract_format_1):
    path, _ = extract_format_1(name)
    model = widrow.load(path)
    widrow.save(model, path)
    assert json.loads(path.read_text())["version"] == 2
    np.testing.assert_array_equal(CASES[name].resume(widrow.load(path)), CASES[name].resume(model))


@pytest.mark.parametrize("name", CANCELLER_NAMES)
@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_format_2_canceller_resumes_exactly_or_from_its_public_state(name, has_checkpoint, tmp_path, write_document):
    model, path = CASES[name].train(), tmp_path / "canceller.json"
    widrow.save(model, path)
    if not has_checkpoint:
        path = write_document(json.loads(path.read_text()) | {"checkpoint": None})
    actual, expected = CASES[name].resume(widrow.load(path)), CASES[name].resume(model)
    assert np.std(actual - expected) <= (0 if has_checkpoint else 0.5 * np.std(expected))


@pytest.mark.parametrize("name", [name for name in SAME_LAYOUT_NAMES if name != "Bank"])
def test_migration_computes_the_same_public_state_as_the_model(name, extract_format_1):
    path, _ = extract_format_1(name)
    document = json.loads(path.read_text())
    _, migrated = format1.migrate_state(document["class"], json_codec.decode_value(document["state"]))
    exported = widrow.load(path)._export_state()
    assert_nested_close(migrated.params, exported.params)
    assert_nested_close(migrated.fitted_state, exported.fitted_state)


@pytest.mark.parametrize("name", CASES)
def test_a_changed_layout_resumes_from_the_public_state(name, extract_format_1, monkeypatch):
    path, expected = extract_format_1(name)
    monkeypatch.setattr(ModelState, "get_checkpoint_state", lambda self, layout: None)
    actual = CASES[name].resume(widrow.load(path))
    # A filter's or a canceller's output is its noise floor, which a cold start exceeds by 20 dB or more.
    # FrequencyDomainKalman saves no variances, so its first blocks take large steps.
    limit = 2 if name == "FrequencyDomainKalman" else 0.5
    assert np.std(actual - expected) < limit * np.std(expected)

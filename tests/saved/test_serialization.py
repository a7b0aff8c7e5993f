import hashlib
import json

import numpy as np
import pandas as pd
import pytest

import widrow
from widrow import WidrowError
from widrow.io import json_codec

FIRST_FORMAT = """
{"format": "widrow-model", "version": 1, "class": "LinearNetwork", "state": {"dict": [["solver", "auto"],
["rank", null], ["fit_intercept", true], ["learning_rate", "auto"], ["momentum", 0], ["epochs", "auto"],
["shuffle", true], ["record_errors", false], ["random_state", null], ["n_features_in_", 2], ["coef_",
{"array": "float64", "shape": [2], "values": [1.0, 2.0]}], ["intercept_", {"scalar": "float64",
"values": [0.5]}]]}, "sha256": "90f8e4eb1b5ddaec9ea68c1b7b7b11cfd8c36931422365c3ad6861af620853e1"}
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.json"


def reloaded(model, path):
    widrow.save(model, path)
    return widrow.load(path)


def through_text(value):
    return json_codec.decode_value(json.loads(json.dumps(json_codec.encode_value(value), allow_nan=False)))


@pytest.mark.parametrize("code", "?bBhilLefdgFDG")
def test_arrays_of_every_numeric_type_come_back_exactly(rng, code):
    array = rng.integers(256, size=48 * np.dtype(code).itemsize, dtype=np.uint8).view(code)
    if code in "?gG":  # not every pattern of bits is one of these
        array = (np.arange(48).astype(code) / 3).astype(code)
    if code in "efdgFDG":
        array[:4] = np.nan, np.inf, -np.inf, -0.0
    for value in (array.reshape(6, 8).T, array[:0].reshape(0, 3), array[5:6].reshape(()), array[7]):
        with np.errstate(invalid="ignore"):
            back = through_text(value)
            np.testing.assert_array_equal(back, value, strict=True)
        assert type(back) is type(value)


def test_containers_and_odd_values_come_back_exactly():
    value = {"tuple": (1, [2.0, None], ()), 3: [-np.inf, np.nan, complex(np.inf, -0.0), True, 2**80], (1,): "é\udc80"}
    assert repr(through_text(value)) == repr(value)


@pytest.mark.parametrize(
    "network",
    [
        widrow.LinearNetwork(),
        widrow.LinearNetwork("widrow-hoff", epochs=3, momentum=0.5, record_errors=True),
        widrow.Adaline(),
        widrow.Madaline((4, 3), epochs=5, attempts=1, random_state=np.random.RandomState(1)),
        widrow.InvarianceNetwork(),
    ],
    ids=lambda network: type(network).__name__,
)
def test_networks_come_back_exactly_and_go_on_learning(rng, path, network):
    x = pd.DataFrame(rng.standard_normal((30, 4)), columns=list("abcé"))
    y = x["a"] if isinstance(network, widrow.LinearNetwork) else pd.Series(rng.choice(["x", "yy", "z"], 30))
    assert type(reloaded(network, path)) is type(network)
    copy = reloaded(network.fit(x, y), path)
    assert vars(copy).keys() == vars(network).keys()
    for name, value in network._export_state().fitted_state.items():
        assert json_codec.encode_value(copy._export_state().fitted_state[name]) == json_codec.encode_value(value)
    for model in (network, copy) if hasattr(network, "partial_fit") else ():
        model.partial_fit(x[:9], y[:9])
    use = "predict" if hasattr(network, "predict") else "transform"
    np.testing.assert_array_equal(getattr(copy, use)(x), getattr(network, use)(x), strict=True)


@pytest.mark.parametrize("kind", [widrow.LMS, widrow.NLMS, widrow.RLS])
def test_a_filter_goes_on_where_it_stopped(rng, path, kind):
    x, d = rng.standard_normal((2, 400))
    adaptive = reloaded(kind(16, **({"mu": 0.01} if kind is widrow.LMS else {})), path)
    adaptive.adapt(x[:203], d[:203])
    copy = reloaded(adaptive, path)
    np.testing.assert_array_equal(copy.weights, adaptive.weights)
    np.testing.assert_allclose(copy.adapt(x[203:], d[203:]), adaptive.adapt(x[203:], d[203:]), atol=1e-12)


def test_a_file_of_the_first_format_opens(path):
    path.write_text(FIRST_FORMAT)
    assert widrow.load(path).predict([[1, 1]]).tolist() == [3.5]


def test_other_spacing_and_line_ends_do_no_harm(path):
    path.write_text(json.dumps(json.loads(FIRST_FORMAT), indent=1), encoding="utf-8-sig", newline="\r\n")
    assert widrow.load(path).coef_.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (FIRST_FORMAT[:200], "damaged"),
        (FIRST_FORMAT.replace("0.5", "0.6"), "checksum"),
        (FIRST_FORMAT.replace('"version": 1', '"version": 3'), "newer .* upgrade"),
        ("[1, 2]", "not a model"),
        ("[" * 100_000, "damaged"),
        ("", "empty"),
    ],
    ids=lambda text: text[:10],
)
def test_a_bad_file_is_explained(path, text, complaint):
    path.write_text(text)
    with pytest.raises(WidrowError, match=complaint):
        widrow.load(path)


@pytest.mark.parametrize("name", ["os.system", "WidrowError", "Filter", "save", "__class__"])
def test_only_listed_classes_are_made(path, name):
    content = {"format": "widrow-model", "version": 1, "class": name, "state": {"dict": []}}
    checksum = hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()
    path.write_text(json.dumps(content | {"sha256": checksum}))
    with pytest.raises(WidrowError, match="lacks"):
        widrow.load(path)


def test_what_cannot_be_saved_leaves_the_old_file(path):
    path.write_text("precious")
    for model in (np.eye(2), type("Adaline", (widrow.Adaline,), {})(), widrow.Madaline(hidden=print)):
        with pytest.raises(WidrowError):
            widrow.save(model, path)
    assert path.read_text() == "precious"

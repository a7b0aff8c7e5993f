"""`save` destroys no other file, and stores a network's training rows only on request."""

import json

import numpy as np
import pytest

import widrow


@pytest.mark.parametrize("content", ["a,b\n1,2\n", '{"format": "other"}', "[1, 2]", '{"sha256": "0"', "\n"])
def test_save_does_not_replace_other_file(tmp_path, content):
    (path := tmp_path / "data.csv").write_text(content)
    with pytest.raises(widrow.WidrowError, match="not a saved model"):
        widrow.save(widrow.NLMS(2), path)
    assert path.read_text() == content


def test_save_replaces_intact_truncated_reformatted_or_empty_model_file(tmp_path):
    widrow.save(widrow.NLMS(2), path := tmp_path / "model.json")
    text = path.read_text()
    for content in (text, text[:120], json.dumps(json.loads(text), indent=2, sort_keys=True), ""):
        path.write_text(content)
        widrow.save(widrow.NLMS(3), path)
        assert widrow.load(path).taps == 3


@pytest.mark.parametrize("kind", ["wide", "wide and weighted", "repeated rows", "category of one row"])
def test_revealing_statistics_are_saved_only_on_request(rng, tmp_path, kind):
    x = rng.standard_normal((10 if "wide" in kind else 200, 30))
    if kind == "repeated rows":
        x = np.tile(x[:10], (20, 1))
    elif kind == "category of one row":
        x[:, 3] = np.arange(200) == 7
    y = rng.standard_normal(len(x))
    network = widrow.LinearNetwork().fit(x, y, 100 if "weighted" in kind else None)
    widrow.save(network, path := tmp_path / "model.json")
    assert "sufficient_statistics" not in json.loads(path.read_text())["fitted_state"]
    loaded = widrow.load(path)
    np.testing.assert_array_equal(loaded.predict(x), network.predict(x))
    assert widrow.plot(loaded, managed=False).axes
    for update in (lambda: loaded.partial_fit(x, y), lambda: loaded.merge(network)):
        with pytest.raises(widrow.WidrowError, match="include_statistics=True"):
            update()
    widrow.save(network, path, include_statistics=True)
    np.testing.assert_allclose(widrow.load(path).partial_fit(x, -y).coef_, network.partial_fit(x, -y).coef_)


def test_last_widrow_hoff_update_is_not_saved(rng, tmp_path):
    x, y = rng.standard_normal((50, 3)), rng.standard_normal(50)
    network = widrow.LinearNetwork("widrow-hoff", epochs=2).fit(x, y)
    widrow.save(network, path := tmp_path / "model.json")
    progress = dict(json.loads(path.read_text())["fitted_state"]["training_progress"]["dict"])
    assert not any(progress["velocity"]["values"])
    np.testing.assert_array_equal(widrow.load(path).partial_fit(x, y).coef_, network.partial_fit(x, y).coef_)

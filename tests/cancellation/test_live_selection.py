"""`Canceller` selects its estimator from the signals, and its results hardly depend on the declared sampling rate."""

import json
import pickle

import numpy as np
import pytest
from cancellation.mixtures import IMPULSE_RESPONSE, make_ecg, make_lowpass_noise, make_mains_hum, make_mixture
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import fftconvolve

import widrow
from widrow.model_state import ModelState
from widrow.tasks.cancellation import live_selection as selection

SAMPLE_COUNT = 40_000
LAST_SECOND = slice(-8000, None)
# The rate and the path for which the estimator that starts on evidence is the better one.
with_candidate = pytest.mark.parametrize(("fs", "path_name"), [(7999, "room"), (8000, "short")])


@pytest.fixture(params=range(3))
def seed(request):
    return request.param


def make_scene(seed, path_name, delay=0):
    """Return the primary, the reference and the clean signal."""
    rng = np.random.default_rng(seed)
    reference = make_lowpass_noise(rng, SAMPLE_COUNT)
    clean_signal = 0.1 * rng.standard_normal(SAMPLE_COUNT)
    room_response = rng.standard_normal(1000) * np.exp(-np.arange(1000) / 200) / 10
    response = np.pad(room_response if path_name == "room" else 3 * IMPULSE_RESPONSE, (delay, 0))
    return clean_signal + fftconvolve(reference, response)[:SAMPLE_COUNT], reference, clean_signal


def compute_error(canceller, primary, reference, clean_signal):
    cleaned = canceller.process(primary, reference)[canceller.latency :]
    return cleaned - clean_signal[: len(cleaned)]


def compute_attenuation_db(canceller, primary, reference, clean_signal):
    error = compute_error(canceller, primary, reference, clean_signal)
    return 10 * np.log10(np.var(primary - clean_signal, axis=0) / np.var(error[LAST_SECOND], axis=0))


@pytest.mark.parametrize("fs", [None, 7999, 8000, 16_000])
@pytest.mark.parametrize(
    ("path_name", "delay", "min_attenuation_db"), [("short", 0, 35), ("short", 500, 32), ("room", 3000, 22)]
)
def test_attenuation_is_reached_at_every_rate(fs, path_name, delay, min_attenuation_db, seed):
    canceller = widrow.Canceller(fs)
    assert compute_attenuation_db(canceller, *make_scene(seed, path_name, delay)) > min_attenuation_db
    assert canceller.latency == {8000: 128, 16_000: 256}.get(fs, 0)


@pytest.mark.parametrize("fs", [7999, 8000])
def test_each_channel_selects_its_own_estimator(fs, seed):
    (short_primary, reference, clean_signal), (room_primary, _, _) = make_scene(seed, "short"), make_scene(seed, "room")
    primary = np.column_stack([short_primary, room_primary])
    canceller = widrow.Canceller(fs)
    assert np.all(compute_attenuation_db(canceller, primary, reference, clean_signal[:, np.newaxis]) > [35, 22])
    assert canceller.paths[0].taps < 1000 < canceller.paths[1].taps


@pytest.mark.parametrize("fs", [7999, 8000])
@pytest.mark.parametrize("path_names", [("short", "room"), ("room", "short")])
def test_selection_follows_a_change_of_path(fs, path_names, seed):
    canceller = widrow.Canceller(fs)
    for path_name in path_names:
        assert compute_attenuation_db(canceller, *make_scene(seed, path_name)) > 22
        assert (canceller.paths[0].taps > 1000) == (path_name == "room")


@with_candidate
def test_switch_adds_no_click(fs, path_name, seed):
    error = compute_error(widrow.Canceller(fs), *make_scene(seed, path_name))
    peak_steps = np.abs(np.diff(error))[: 19 * 2048].reshape(-1, 2048).max(axis=1)
    assert np.all(peak_steps[1:] < 2 * peak_steps[:-1] + 0.02)


@with_candidate
def test_click_in_the_reference_causes_no_burst(fs, path_name):
    primary, reference, _ = make_scene(0, path_name)
    reference[30_000] = 1e4
    assert np.abs(widrow.Canceller(fs).process(primary, reference)).max() < 2 * np.abs(primary).max()


@with_candidate
def test_chunking_and_saving_do_not_change_the_output(fs, path_name, tmp_path):
    primary, reference, _ = (samples[:16_000] for samples in make_scene(0, path_name))
    primary[9000:9010], reference[1500], reference[11_000] = np.nan, np.nan, np.inf
    split_indices = np.sort([2048, 4096, 4096, *np.random.default_rng(0).integers(16_000, size=30)])
    canceller, outputs = widrow.Canceller(fs), []
    for index, chunk in enumerate(zip(*(np.split(x, split_indices) for x in (primary, reference)), strict=True)):
        outputs.append(canceller.process(*chunk))
        if index % 8 == 0:
            widrow.save(canceller, tmp_path / "canceller.json")
            canceller = widrow.load(tmp_path / "canceller.json")
        elif index % 2:
            canceller = pickle.loads(pickle.dumps(canceller))
    expected = widrow.Canceller(fs).process(primary, reference)
    assert_allclose(np.concatenate(outputs), expected, rtol=0, atol=1e-9)
    assert_array_equal(np.flatnonzero(~np.isfinite(expected)), np.arange(9000, 9010) + canceller.latency)


@with_candidate
def test_frozen_canceller_keeps_the_selected_path(fs, path_name):
    primary, reference, clean_signal = make_scene(0, path_name)
    canceller = widrow.Canceller(fs)
    canceller.process(primary, reference)
    canceller.frozen = True
    expected = canceller.paths[0].weights
    canceller.process(-primary, reference)
    assert_allclose(canceller.paths[0].weights, expected, atol=0.05)  # the clock drift still applies
    assert compute_attenuation_db(canceller, primary, reference, clean_signal) > 18


@with_candidate
def test_warm_start_keeps_the_selected_path(fs, path_name, monkeypatch, tmp_path):
    primary, reference, clean_signal = make_scene(0, path_name)
    canceller, path = widrow.Canceller(fs), tmp_path / "canceller.json"
    canceller.process(primary[:-2001], reference[:-2001])
    widrow.save(canceller, path)
    assert json.loads(path.read_text())["checkpoint"]["layout"] == "canceller/6"
    monkeypatch.setattr(ModelState, "get_checkpoint_state", lambda self, layout: None)
    scene = (samples[-2001:] for samples in (primary, reference, clean_signal))
    assert compute_attenuation_db(widrow.load(path), *scene) > 20


def test_more_taps_than_the_tracker_takes_need_no_latency(seed):
    assert compute_attenuation_db(widrow.Canceller(1000, taps=1000), *make_scene(seed, "room")) > 22


def test_ecg_streams_never_start_the_echo_canceller(seed, monkeypatch):
    monkeypatch.delattr(selection, "ZeroLatencyEchoCanceller")
    rng = np.random.default_rng(seed)
    primary, reference, clean_signal = make_mixture(rng, 20_000)
    hum, maternal_ecg = make_mains_hum(20_000, 360, 50, {1: 2, 3: 0.5}), make_ecg(rng, 20_000, 500)
    widrow.Canceller(360).process(primary, reference)
    widrow.Canceller(360).process(clean_signal, reference)
    widrow.Canceller(360).process(clean_signal + np.roll(hum, 2), hum)
    widrow.Canceller(360).process(clean_signal + 3 * maternal_ecg, maternal_ecg)


@pytest.mark.parametrize(("fs", "path_name"), [(16_000, "room"), (384_000, "short")])
def test_tracker_does_not_start_for_a_room_or_at_excessive_cost(fs, path_name, monkeypatch):
    monkeypatch.delattr(selection, "PathTracker")
    primary, reference, _ = make_scene(0, path_name)
    widrow.Canceller(fs).process(np.tile(primary, 4), np.tile(reference, 4))

"""Cancelling heartbeats and triggered artefacts without a reference."""

import json

import numpy as np
import pytest
from event_scenes import (
    ECTOPIC_WAVES,
    FETAL_WAVES,
    FS,
    NORMAL_WAVES,
    compute_ringing,
    compute_snr_db,
    draw_background,
    draw_beat_times,
    draw_ecg,
    make_beat_shape,
    make_train,
)

import widrow
from widrow.tasks.cancellation import segments
from widrow.tasks.cancellation.events.epochs import EpochGrid

SAMPLE_COUNT = 60 * FS


@pytest.fixture(params=range(2))
def rng(request):
    return np.random.default_rng(request.param)


@pytest.fixture
def scene(rng):
    """Return a primary, its clean signal and the beats' times."""
    ecg, times = draw_ecg(rng, SAMPLE_COUNT)
    clean = draw_background(rng, SAMPLE_COUNT)
    return clean + 20 * ecg, clean, times


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(segments.SegmentedEngine, "_select_segment_length", lambda _: 2**13)


def test_superposition_is_adjoint_of_interpolation(rng):
    grid = EpochGrid(rng.uniform(50, 400, 12), range(-10, 40), 500)
    signals, epochs = rng.standard_normal((2, 500)), rng.standard_normal((12, 2, 50))
    expected = np.vdot(signals, grid.superpose(epochs))
    assert np.vdot(grid.interpolate(signals), epochs) == pytest.approx(expected, abs=1e-3)


def test_auto_reports_beats_template_and_rate(scene):
    primary, clean, times = scene
    result = widrow.cancel(primary, events="auto", fs=FS)
    assert compute_snr_db(result.cleaned, clean) > 12
    np.testing.assert_allclose(result.events, times, atol=1.5)
    assert np.corrcoef(result.template, make_beat_shape(NORMAL_WAVES)(result.template_lags))[0, 1] > 0.97
    assert f"Found {len(times)} heartbeats" in str(result)
    summary = json.loads(json.dumps(result.as_dict()))["events"]
    assert (summary["count"], summary["rate"]) == (len(times), pytest.approx(1 / 0.85, rel=0.02))
    assert compute_snr_db(result.apply(primary[:8000]), clean[:8000]) > 10


def test_auto_finds_heartbeat_12_db_below_eight_channels(rng):
    clean = draw_background(rng, SAMPLE_COUNT, 8) @ rng.standard_normal((8, 8))
    interference = np.outer(draw_ecg(rng, SAMPLE_COUNT)[0], rng.standard_normal(8))
    interference *= 10 ** (-12 / 20) * clean.std() / interference.std()
    result = widrow.cancel(clean + interference, events="auto", fs=FS)
    assert compute_snr_db(result.cleaned, clean) > 21
    assert result.template.shape == (len(result.template_lags), 8)


@pytest.mark.parametrize("kind", ["noise", "blinks", "bursts", "hum", "silence"])
def test_auto_leaves_signal_without_heartbeat_unchanged(rng, kind):
    times = draw_beat_times(rng, SAMPLE_COUNT, 1.1)
    envelope = make_train(SAMPLE_COUNT, times, make_beat_shape([(1, 0, 0.05)]))
    primary = draw_background(rng, SAMPLE_COUNT)
    primary += {
        "noise": 0,
        "blinks": 20 * envelope,
        "bursts": 10 * envelope * rng.standard_normal(SAMPLE_COUNT),
        "hum": 5 * np.sin(2 * np.pi * 50 / FS * np.arange(SAMPLE_COUNT)),
        "silence": -primary,
    }[kind]
    result = widrow.cancel(primary, events="auto", fs=FS)
    np.testing.assert_array_equal(result.cleaned, primary)
    assert len(result.events) == 0
    assert "No heartbeat was found" in str(result)


def test_fetal_beats_are_preserved_inside_maternal_beats(rng):
    ecg, times = draw_ecg(rng, SAMPLE_COUNT)
    fetal_times = draw_beat_times(rng, SAMPLE_COUNT, 0.43)
    fetal = np.outer(make_train(SAMPLE_COUNT, fetal_times, make_beat_shape(FETAL_WAVES)), [4, -5, 3])
    noise = draw_background(rng, SAMPLE_COUNT, 3)
    result = widrow.cancel(np.outer(ecg, [30, 20, -25]) + fetal + noise, events="auto", fs=FS)
    assert len(result.events) == len(times)
    is_inside = make_train(SAMPLE_COUNT, times, lambda lags: np.abs(lags) < 0.04 * FS) > 0
    for rows, min_gain in (slice(None), 0.98), (is_inside, 0.92):
        assert np.vdot((result.cleaned - noise)[rows], fetal[rows]) > min_gain * np.vdot(fetal[rows], fetal[rows])


@pytest.mark.parametrize("is_given", [False, True])
def test_ectopic_beats_are_removed(rng, is_given):
    times = draw_beat_times(rng, SAMPLE_COUNT)
    is_ectopic = np.arange(len(times)) % 9 == 4
    times -= 0.2 * FS * is_ectopic
    ecg = make_train(SAMPLE_COUNT, times[~is_ectopic], make_beat_shape(NORMAL_WAVES))
    ecg += make_train(SAMPLE_COUNT, times[is_ectopic], make_beat_shape(ECTOPIC_WAVES))
    clean = rng.standard_normal(SAMPLE_COUNT)
    result = widrow.cancel(clean + 30 * ecg, events=np.rint(times) if is_given else "auto", fs=FS)
    assert len(result.events) == len(times)
    assert compute_snr_db(result.cleaned, clean) > 12


def test_overlapping_events_are_summed(rng):
    times = np.cumsum(rng.uniform(30, 130, 170))
    clean = rng.standard_normal(SAMPLE_COUNT)
    artefact = 30 * make_train(SAMPLE_COUNT, times, compute_ringing, rng.normal(1, 0.1, len(times)))
    result = widrow.cancel(clean + artefact, events=np.rint(times))
    assert compute_snr_db(result.cleaned, clean) > 10
    assert result.template_lags[-1] > 200
    assert "Given 170 events, one every" in str(result)


@pytest.mark.parametrize("rows", [slice(None), slice(2000, 12_000)], ids=["whole", "cut"])
def test_regular_train_is_cleaned_to_its_ends(rng, rows):
    times = np.arange(500 + rng.random(), SAMPLE_COUNT - 900, 77.3)
    clean = draw_background(rng, SAMPLE_COUNT)
    primary = (clean + 30 * make_train(SAMPLE_COUNT, times, compute_ringing))[rows]
    indices = np.ceil(times).astype(int) - (rows.start or 0)
    indices = indices[(indices >= 0) & (indices < len(primary))]
    error = widrow.cancel(primary, events=indices).cleaned - clean[rows]
    assert np.std(error) < 0.25
    for index in indices[[0, -1]]:
        assert np.std(error[index : index + 150]) < 1.5  # the artefact's is 9


def test_events_combine_with_reference_and_hum(rng, scene):
    primary, clean, times = scene
    reference = rng.standard_normal(SAMPLE_COUNT)
    primary = primary + 30 * np.convolve(reference, [0, 3, -2, 1])[:SAMPLE_COUNT]
    primary += 30 * np.sin(2 * np.pi * 50.02 / FS * np.arange(SAMPLE_COUNT))
    result = widrow.cancel(primary, reference, events="auto", hum=50, fs=FS)
    assert compute_snr_db(result.cleaned, clean) > 11
    assert len(result.events) == len(times)


def test_reference_does_not_add_its_events_to_primary(rng, scene):
    primary, clean, times = scene
    noise = rng.standard_normal(SAMPLE_COUNT)
    result = widrow.cancel(primary + 3 * noise, noise - (primary - clean), events=np.rint(times))
    assert compute_snr_db(result.cleaned, clean) > 5


def test_gaps_dtype_and_units_are_kept(scene):
    primary, clean, _ = scene
    primary = np.column_stack([primary, np.full(SAMPLE_COUNT, 7)])
    primary[3000:4000, 0] = np.nan
    cleaned = widrow.cancel(primary.astype(np.float32), events="auto", fs=FS).cleaned
    assert cleaned.dtype == np.float32
    np.testing.assert_array_equal(np.isnan(cleaned), np.isnan(primary))
    np.testing.assert_array_equal(cleaned[:, 1], 7)
    assert compute_snr_db(cleaned[:, 0], clean) > 10
    np.testing.assert_allclose(
        widrow.cancel(1e-200 * primary, events="auto", fs=FS).cleaned * 1e200, cleaned, atol=0.05
    )


def test_complex_signal_is_cleaned(scene):
    primary, clean, times = scene
    cleaned = widrow.cancel(primary * (1 + 2j), events=np.rint(times)).cleaned
    assert compute_snr_db(cleaned, clean * (1 + 2j)) > 12


def test_glitch_is_kept_and_does_not_enter_template(scene):
    primary, clean, times = scene
    glitch = 2000.0 * (np.arange(SAMPLE_COUNT) == round(times[9]) + 80)
    assert compute_snr_db(widrow.cancel(primary + glitch, events=np.rint(times)).cleaned - glitch, clean) > 12


@pytest.mark.usefixtures("short_segments")
def test_segments_report_each_beat_once(rng):
    ecg, times = draw_ecg(rng, 40_000)
    clean = draw_background(rng, 40_000)
    result = widrow.cancel(clean + 20 * ecg, events="auto", fs=FS)
    np.testing.assert_allclose(result.events, times, atol=1.5)
    assert compute_snr_db(result.cleaned, clean) > 11


@pytest.mark.usefixtures("short_segments")
def test_segment_with_one_event_uses_those_of_others(rng):
    times = np.append(np.cumsum(rng.uniform(300, 500, 30)), 30_000)
    clean = rng.standard_normal(32_000)
    error = (
        widrow.cancel(clean + 30 * make_train(32_000, times, compute_ringing), events=np.rint(times)).cleaned - clean
    )
    assert np.std(error[30_000:30_300]) < 0.6  # the artefact's is 7


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"events": [5, 9.5, *range(100, 900, 100)]}, r"integer sample indices, got 9\.5"),
        ({"events": [-3, 1000, *range(100, 900, 100)]}, "from 0 to 999, got -3, 1000"),
        ({"events": [300, 100, 100]}, r"at least 8 distinct indices, got \[100, 300\]"),
        ({"events": range(100, 140)}, "at least 4 samples apart"),
        ({"events": np.zeros(1000, bool)}, "flatnonzero"),
        ({"events": "heart"}, "got 'heart'"),
        ({"events": "auto"}, "requires the sampling rate"),
        ({"events": "auto", "fs": 10}, "at least 50 Hz, got 10"),
        ({"events": "auto", "fs": FS, "live": True}, "offline only"),
        ({"events": "auto", "fs": FS, "method": widrow.NLMS(4)}, "cannot be combined with method"),
    ],
)
def test_invalid_events_are_named(options, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(np.sin(np.arange(1000.0)), **options)


def test_canceller_rejects_events():
    with pytest.raises(widrow.WidrowError, match="offline only"):
        widrow.Canceller(fs=FS, events="auto")


def test_apply_rejects_model_of_given_events():
    primary = np.random.default_rng(0).standard_normal(1000)
    with pytest.raises(widrow.WidrowError, match="events of other data"):
        widrow.cancel(primary, events=range(50, 1000, 100)).apply(primary)


def test_maternal_beats_are_found_in_abdominal_leads(recordings):
    leads = widrow.read(recordings / "daisy/foetal_ecg.dat").data
    cleaned = widrow.cancel(leads[:, :5], events="auto", fs=250).cleaned
    expected = widrow.cancel(leads[:, :5], leads[:, 5:], fs=250).cleaned
    assert np.corrcoef(cleaned[:, 0], expected[:, 0])[0, 1] > 0.9


def test_eye_movements_are_not_beats(recordings):
    frontal = np.fromfile(recordings / "eeg/eeglab_data.fdt", "<f4").reshape(-1, 32)[:, :3]
    for start in 800, 12_000, 13_600:
        assert len(widrow.cancel(frontal[start : start + 7680], events="auto", fs=128).events) == 0

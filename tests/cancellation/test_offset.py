"""A known track that is found and removed at any offset, with drifting clocks and files of different lengths."""

import io
import tracemalloc

import numpy as np
import pytest
import soundfile
from cancellation.mixtures import make_impulse_response, make_speech_like, simulate_echo
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import widrow
from widrow.jobs.cancel import CancelRequest
from widrow.jobs.stream import cancel_stream
from widrow.tasks.cancellation.engine import EngineOptions
from widrow.tasks.cancellation.offset.alignment import Alignment
from widrow.tasks.cancellation.offset.search import select_alignment

FS = 8000


@pytest.fixture(params=range(2), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def make_track(rng, seconds=30):
    """Return a loop of 2 s under a part that never repeats, with no power near the Nyquist frequency."""
    track = np.tile(make_speech_like(rng, 2, FS), seconds // 2) + make_speech_like(rng, seconds, FS)
    return signal.sosfilt(signal.butter(8, 0.7, output="sos"), track)


def record_track(rng, track, offset_seconds, ppm=0, seconds=12):
    """Return a recording into which `track` starts at `offset_seconds`, and the talker in it."""
    played = signal.resample(track, round(len(track) * (1 + 1e-6 * ppm)))
    music = np.pad(simulate_echo(played, make_impulse_response(rng, FS)), (0, seconds * FS))
    talker = 0.3 * make_speech_like(rng, seconds, FS)
    return talker + simulate_echo(music, [1], round(offset_seconds * FS))[: len(talker)], talker


def compute_attenuation_db(cleaned, recording, talker):
    return 10 * np.log10(np.var(recording - talker) / np.var(cleaned - talker))


def find_alignment(primary, reference):
    return select_alignment(primary.reshape(-1, 1), reference.reshape(-1, 1), EngineOptions(FS), is_searched=True)


@pytest.mark.parametrize(("offset_seconds", "ppm"), [(-14, 0), (-4.1, 1000), (3.5, -1000), (0, 900)])
def test_cancel_removes_track_at_any_offset_and_drift(offset_seconds, ppm, rng):
    track = make_track(rng)
    recording, talker = record_track(rng, track, offset_seconds, ppm)
    result = widrow.cancel(recording, track, fs=FS)
    assert compute_attenuation_db(result.cleaned, recording, talker) > 22
    assert result.delay == pytest.approx(offset_seconds * FS, abs=100)
    assert ("ppm" in str(result)) == bool(ppm) and not result.uncleaned.any()
    assert compute_attenuation_db(result.apply(recording, track), recording, talker) > 10


def test_short_track_is_found_in_long_recording_in_any_units(rng):
    track = make_track(rng, 6)
    recording = record_track(rng, track, 71.25, seconds=90)[0]
    recording[:1000] = np.nan
    assert find_alignment(recording, track).offset == pytest.approx(71.25 * FS, abs=4)
    assert find_alignment(1e-150 * (recording + 100), 1e150 * track) == find_alignment(recording, track)


def test_aligned_signals_are_not_shifted(rng):
    track = make_track(rng)
    assert find_alignment(record_track(rng, track, 0.3, ppm=50)[0], track) == Alignment()


@pytest.mark.parametrize("period", [8, 160, 3000])
def test_periodic_reference_is_not_shifted(period, rng):
    reference = np.resize(rng.standard_normal(period), 12 * FS) + 0.01 * rng.standard_normal(12 * FS)
    primary = np.resize(np.roll(reference[:period], 3), 12 * FS) + rng.standard_normal(12 * FS)
    assert find_alignment(primary, reference).is_identity


def test_wrong_track_changes_nothing_and_is_reported(rng):
    recording = record_track(rng, make_track(rng), -5, seconds=6)[0]
    result = widrow.cancel(recording, make_track(rng), fs=FS)
    assert_array_equal(result.cleaned, recording)
    assert "No match was found" in str(result)


def test_search_memory_does_not_grow_with_length():
    rng = np.random.default_rng(0)
    peak_bytes = []
    for seconds in (60, 240):
        track = rng.standard_normal(seconds * FS, np.float32)
        tracemalloc.start()
        assert find_alignment(track[-9 * FS : -FS], track).offset == (9 - seconds) * FS
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


def test_resampled_reference_matches_analytic_tone_in_any_slice():
    source = Alignment(-300, 7e-4).align_reference(np.sin(2.5 * np.arange(9000))[:, None], 8000)
    assert_allclose(source[:][:, 0], np.sin(2.5 * (300 + (1 - 7e-4) * np.arange(8000))), atol=2e-3)
    assert_array_equal(source[1234:5678], source[:][1234:5678])


@pytest.mark.parametrize("flags", ["", "--delay -160000"])
def test_command_finds_or_applies_offset_before_truncation(flags, run_cli):
    rng = np.random.default_rng(0)
    track = make_track(rng)
    recording, talker = record_track(rng, track, -19.995, seconds=8)
    soundfile.write("room.wav", recording / 20, FS, "FLOAT")
    soundfile.write("track.wav", signal.resample_poly(track, 441, 160) / 20, 22_050, "FLOAT")
    summary = run_cli(f"cancel room.wav -r track.wav -o talker.wav {flags}").out
    assert compute_attenuation_db(20 * soundfile.read("talker.wav")[0], recording, talker) > 22
    assert "into the reference" in summary and "was not used" not in summary


def test_stream_applies_negative_delay_to_reference_file(tmp_path):
    track = 0.1 * np.random.default_rng(0).standard_normal(8 * FS)
    soundfile.write(tmp_path / "track.wav", track, FS, "FLOAT")
    source, sink = io.BytesIO((0.5 * track[6 * FS :]).astype("<f4").tobytes()), io.BytesIO()
    cancel_stream(
        source, sink, 1, CancelRequest((), [str(tmp_path / "track.wav")], {"fs": FS, "delay": -6 * FS}, "f32")
    )
    assert 0 < np.frombuffer(sink.getvalue(), "<f4")[FS:-500].std() < 0.005


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fs": 250}, "reference has 3000"),
        ({"fs": FS, "live": True}, "offline audio"),
        ({"delay": -3000}, "no overlap"),
    ],
)
def test_unequal_lengths_are_rejected_without_usable_offset(options, message):
    primary, reference = np.split(np.random.default_rng(0).standard_normal(5000), [2000])
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(primary, reference, **options)

"""Long paths, through `cancel` and `Canceller`, on simulated impulse responses with a known echo."""

import pickle

import numpy as np
import pytest
import soundfile
from cancellation.mixtures import compute_erle_db, make_impulse_response, make_speech_like, simulate_echo
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import widrow
from widrow import Canceller, WidrowError
from widrow.tasks.cancellation.echo.live import get_latency

FS = 16_000


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def cancel_live(primary, reference, fs=FS, **options):
    result = widrow.cancel(primary, reference, fs=fs, live=True, **options)
    return result.cleaned, result.report.channels[0].path


def cancel_offline(primary, reference, fs=FS, **options):
    result = widrow.cancel(primary, reference, fs=fs, **options)
    return result.cleaned, result.report.channels[0].path


live_and_offline = pytest.mark.parametrize("cancel_echo", [cancel_live, cancel_offline])


@live_and_offline
@pytest.mark.parametrize("fs", [8000, 16_000, 44_100, 48_000])
def test_echo_canceller_identifies_long_delay_during_double_talk(cancel_echo, fs, rng):
    x = make_speech_like(rng, fs=fs)
    near_end = 0.5 * make_speech_like(rng, fs=fs)
    path = make_impulse_response(rng, fs)
    lag = int(0.9 * fs)
    echo = simulate_echo(x, path, lag)
    cleaned, estimated_path = cancel_echo(echo + near_end, x, fs)
    assert get_latency(fs) <= 0.016 * fs
    assert compute_erle_db(cleaned, echo, near_end) > 17
    assert cleaned @ near_end / (near_end @ near_end) > 0.96
    assert estimated_path.delay + np.abs(estimated_path.weights[-1, :, 0]).argmax() == lag
    assert_allclose(estimated_path.weights[-1, lag - estimated_path.delay :, 0][: len(path)], path, atol=0.05)


@live_and_offline
@pytest.mark.parametrize("drift_samples", [-20, 20])
def test_echo_canceller_tracks_clock_drift(cancel_echo, drift_samples, rng):
    x = signal.resample_poly(make_speech_like(rng, fs=FS // 2), 2, 1)
    echo = signal.resample(simulate_echo(x, make_impulse_response(rng), 600), len(x) + drift_samples)[:120_000]
    assert compute_erle_db(cancel_echo(echo, x[:120_000])[0], echo) > 25


@live_and_offline
@pytest.mark.parametrize("lag", [1000, 500, 7000])
def test_echo_canceller_reconverges_after_path_and_delay_change(cancel_echo, lag, rng):
    x = make_speech_like(rng, 12)
    echo = np.where(
        np.arange(len(x)) < 5 * FS,
        simulate_echo(x, make_impulse_response(rng), 1000),
        simulate_echo(x, make_impulse_response(rng), lag),
    )
    cleaned, path = cancel_echo(echo, x)
    assert compute_erle_db(cleaned, echo) > 20
    assert [round(jump / FS) in (5, 6, 7) for jump in path.jumps] == ([] if lag == 1000 else [True])


@pytest.mark.parametrize(("shift", "gain"), [(160, 1), (1024, 1), (-320, 1), (0, 3), (0, 0.3)])
def test_live_echo_canceller_recovers_from_dropped_chunk_or_volume_change_in_half_a_second(shift, gain, rng):
    x, path = make_speech_like(rng, 4), make_impulse_response(rng)
    is_before = np.arange(len(x)) < 2.5 * FS
    echo = np.where(is_before, simulate_echo(x, path, 800), gain * simulate_echo(x, path, 800 + shift))
    near_end = 0.01 * rng.standard_normal(len(x))
    cleaned, estimated_path = cancel_live(echo + near_end, x)
    assert compute_erle_db(cleaned, echo, near_end) > 22
    assert len(estimated_path.jumps) == bool(shift)


def test_offline_echo_canceller_matches_live_on_cut_double_talk(recordings):
    microphone, far_end = (
        soundfile.read(recordings / f"echo/doubletalk/QG4Pp_moving_{name}.flac")[0][: 6 * FS] for name in ("mic", "lpb")
    )
    live_db, offline_db = (
        10
        * np.log10(microphone.reshape(12, -1).var(axis=1) / cancel(microphone, far_end)[0].reshape(12, -1).var(axis=1))
        for cancel in (cancel_live, cancel_offline)
    )
    assert offline_db.max() > 6
    assert np.all(offline_db > live_db - 1)


@live_and_offline
def test_echo_canceller_supports_multiple_references_and_microphones(cancel_echo, rng):
    left, right, unrelated = (make_speech_like(rng) for _ in range(3))
    echoes = np.column_stack(
        [
            simulate_echo(left, make_impulse_response(rng), lag)
            + simulate_echo(right, make_impulse_response(rng), 4000)
            for lag in (100, 2000)
        ]
    )
    cleaned, path = cancel_echo(echoes, np.column_stack([left, 1e4 * right + 5, unrelated, 0 * left]))
    assert min(compute_erle_db(cleaned[:, k], echoes[:, k]) for k in range(2)) > 20
    assert_allclose(path.energies / np.sum(echoes[:, 0] ** 2), [0.5, 0.5, 0, 0], atol=0.15)


@live_and_offline
def test_echo_canceller_preserves_near_end_bass_and_offset_at_any_scale(cancel_echo, rng):
    x = signal.sosfilt(signal.butter(2, 100, "high", fs=FS, output="sos"), make_speech_like(rng))
    echo = simulate_echo(x, make_impulse_response(rng))
    near_end = 500 + 2 * np.sin(2 * np.pi * 25 * np.arange(len(x)) / FS)
    cleaned = cancel_echo(1e-9 * (echo + near_end), 3e4 * (x - 70))[0] * 1e9
    assert compute_erle_db(cleaned, echo, near_end) > 15
    assert cleaned.mean() == pytest.approx(500, abs=0.05)


@live_and_offline
def test_echo_canceller_preserves_gaps_and_recovers_from_click(cancel_echo, rng):
    x = make_speech_like(rng)
    echo = simulate_echo(x, make_impulse_response(rng), 300).astype(np.float32)
    echo[::7001] = echo[9000:20_000] = np.nan
    x[30_000:30_200] = np.inf
    echo[40_000] = 1000
    cleaned = cancel_echo(echo, x)[0]
    assert cleaned.dtype == np.float32
    assert_array_equal(np.isfinite(cleaned), np.isfinite(echo))
    assert compute_erle_db(cleaned, echo) > 20


@live_and_offline
@pytest.mark.parametrize("initial_gain", [0, 1e-4, 1e-12])
def test_echo_canceller_output_is_bounded_after_quiet_reference_start(cancel_echo, initial_gain, rng):
    x = make_speech_like(rng)
    noise = 0.01 * rng.standard_normal(8 * FS)
    x[: 2 * FS] *= initial_gain
    echo = simulate_echo(x, make_impulse_response(rng))
    cleaned = cancel_echo(echo + noise, x)[0]
    assert np.abs(cleaned).max() < 1.5 * np.abs(echo).max()
    assert compute_erle_db(cleaned, echo, noise) > 25


@live_and_offline
def test_echo_canceller_preserves_primary_without_echo(cancel_echo, rng):
    near_end, unrelated = make_speech_like(rng), make_speech_like(rng)
    assert_array_equal(cancel_echo(near_end, 0 * unrelated)[0], near_end)
    cleaned, path = cancel_echo(near_end, unrelated)
    assert path.taps == 0
    assert np.std(cleaned - near_end) <= (0.1 if cancel_echo is cancel_live else 0)


@live_and_offline
@pytest.mark.parametrize("sample_count", [32, 255, 257, 3000])
def test_echo_canceller_does_not_amplify_short_recordings(cancel_echo, sample_count, rng):
    x = rng.standard_normal(sample_count)
    assert np.linalg.norm(cancel_echo(0.5 * x, x)[0]) <= 0.51 * np.linalg.norm(x)


@live_and_offline
def test_echo_canceller_applies_taps_delay_and_memory_options(cancel_echo, rng):
    x = make_speech_like(rng)
    echo = simulate_echo(x, make_impulse_response(rng), 20_000)
    cleaned, path = cancel_echo(echo, x, taps=2100, delay=19_990, memory=np.inf)
    assert (path.taps, path.delay, path.memory) == (2100, 19_990, np.inf)
    assert compute_erle_db(cleaned, echo) > 25
    assert compute_erle_db(cancel_echo(echo, x, taps=100, delay=19_990)[0], echo) < 10


def test_lagging_reference_is_aligned_offline_and_reported_live(rng):
    x = make_speech_like(rng)
    echo = simulate_echo(x, make_impulse_response(rng), -2400)
    assert compute_erle_db(cancel_offline(echo, x)[0][:-3000], echo[:-3000]) > 25
    assert "150 ms after" in cancel_live(echo, x)[1].notes[0]
    with pytest.raises(WidrowError, match="offline"):
        cancel_live(echo, x, delay=-5)


def test_chunked_and_pickled_echo_canceller_matches_single_call(rng):
    x = make_speech_like(rng, 3)
    d = simulate_echo(x, make_impulse_response(rng), 5000)
    canceller = widrow.Canceller(FS)
    outputs = []
    split_indices = np.sort(rng.integers(len(x), size=60)).repeat(2)
    for primary_chunk, reference_chunk in zip(np.split(d, split_indices), np.split(x, split_indices), strict=True):
        outputs.append(canceller.process(primary_chunk, reference_chunk))
        canceller = pickle.loads(pickle.dumps(canceller))
    assert_array_equal(np.concatenate(outputs), Canceller(FS).process(d, x))


def test_frozen_echo_canceller_cancels_without_adapting(rng):
    x = make_speech_like(rng)
    canceller = Canceller(FS)
    echo = simulate_echo(x, make_impulse_response(rng))
    canceller.process(echo, x)
    canceller.frozen = True
    frozen_weights = canceller.paths[0].weights
    canceller.process(-echo, x)
    assert compute_erle_db(canceller.process(echo, x), echo) > 20
    assert_allclose(canceller.paths[0].weights, frozen_weights, atol=0.02)


@pytest.mark.parametrize(("cancel_echo", "min_erle_db"), [(cancel_live, 14), (cancel_offline, 22)])
def test_echo_canceller_reaches_min_erle_on_speech_with_measured_response(cancel_echo, min_erle_db, recordings):
    far_end, near_end = (soundfile.read(path)[0][:200_000] for path in sorted(recordings.glob("echo/speech/*"))[:2])
    echo = simulate_echo(far_end, soundfile.read(recordings / "echo/rooms/office_a.wav")[0], 3000)
    near_end *= echo.std() / near_end.std()
    assert compute_erle_db(cancel_echo(echo + near_end, far_end)[0], echo, near_end) > min_erle_db


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_strided_chunks_match_single_call(dtype, rng):
    stereo = rng.standard_normal((4000, 2)).astype(dtype)
    stereo[9:, 0] += 4 * stereo[:-9, 1]
    stereo.flags.writeable = False
    canceller = Canceller(16_000)
    outputs = [canceller.process(*chunk.T) for chunk in np.split(stereo, 25)]
    assert outputs[-1].dtype == dtype
    assert np.array_equal(np.concatenate(outputs), Canceller(16_000).process(*stereo.T.copy()))
    with pytest.raises(WidrowError, match="must match"):
        canceller.process(stereo[:5, 0], stereo[:6, 1])

"""Residual echo suppression, on the echo of a distorting loudspeaker that no linear filter can remove."""

import json
import pickle

import numpy as np
import pytest
import soundfile
from cancellation.mixtures import compute_snr_db, make_impulse_response, make_speech_like, simulate_echo
from cancellation.reference_suppressor import suppress_residual
from numpy.testing import assert_allclose, assert_array_equal

import widrow
from widrow import Canceller
from widrow.tasks.cancellation.suppressor.stream import ResidualSuppressor, get_suppressor_latency

FS = 8000


@pytest.fixture(params=range(2), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def make_phrases(rng, seconds, fs=FS):
    """Return speech-like noise with a pause of 0.4 s in every 1.5 s."""
    return make_speech_like(rng, seconds, fs) * (np.arange(seconds * fs) / fs % 1.5 > 0.4)


def make_call(rng, fs=FS, seconds=6):
    """Return the microphone, the far end, and the near end, which speaks in the last quarter."""
    far_end = make_phrases(rng, seconds, fs)
    echo = simulate_echo(far_end + 0.2 * np.tanh(3 * far_end), make_impulse_response(rng, fs), fs // 25)
    near_end = make_speech_like(rng, seconds, fs) * (np.arange(len(echo)) >= 0.75 * len(echo))
    return echo + 2 * near_end + 1e-3 * rng.standard_normal(len(echo)), far_end, 2 * near_end


def assert_suppresses_echo_and_keeps_talker(cleaned, linear, near_end):
    single_talk = slice(len(cleaned) // 3, 3 * len(cleaned) // 4 - 500)
    assert np.nanvar(cleaned[single_talk]) < 0.2 * np.nanvar(linear[single_talk])
    assert np.nansum(cleaned * near_end) > 0.75 * (near_end @ near_end)


def test_kernel_matches_reference_implementation(rng):
    microphone, far_end, near_end = make_call(rng, seconds=3)
    far_end += 1e-3 * rng.standard_normal(len(far_end))
    cleaned = near_end + 0.1 * (microphone - near_end) + 1e-3 * rng.standard_normal(len(far_end))
    actual = ResidualSuppressor(FS, 1, is_live=True).process(microphone, cleaned, far_end)[get_suppressor_latency(FS) :]
    expected = suppress_residual(microphone, cleaned, far_end, FS, presumption_frames=190)
    assert np.std(actual - cleaned[: len(actual)]) > 0.02
    assert_allclose(actual, expected[: len(actual)], atol=1e-6)


@pytest.mark.parametrize(("fs", "live"), [(8000, False), (8000, True), (16_000, False), (44_100, True), (48_000, True)])
def test_suppressor_removes_distortion_and_keeps_talker(fs, live, rng):
    microphone, far_end, near_end = make_call(rng, fs)
    linear, suppressed = (
        widrow.cancel(microphone, far_end, fs=fs, live=live, nonlinear=False, suppress_residual=on)
        for on in (False, True)
    )
    assert_suppresses_echo_and_keeps_talker(suppressed.cleaned, linear.cleaned, near_end)
    assert "suppress_residual=True" in str(linear) and "suppress_residual=True" not in str(suppressed)
    assert 0 < Canceller(fs, suppress_residual=True).latency - Canceller(fs).latency <= 0.016 * fs


def test_suppressor_follows_user_filter_across_blocks(rng):
    microphone, far_end, near_end = make_call(rng)
    options = {"fs": FS, "method": widrow.FrequencyDomainKalman(1536)}
    linear, suppressed = (widrow.cancel(microphone, far_end, suppress_residual=on, **options) for on in (False, True))
    assert_suppresses_echo_and_keeps_talker(suppressed.cleaned, linear.cleaned, near_end)


@pytest.mark.parametrize("live", [False, True])
def test_suppressor_keeps_gaps_offset_and_dtype_in_each_channel(live, rng):
    microphone, far_end, near_end = make_call(rng)
    primary = np.column_stack([microphone + 50, -microphone]).astype(np.float32)
    primary[20_000:20_100, 0] = primary[30_000, 1] = np.nan
    references = np.column_stack([1e3 * make_phrases(rng, 6), far_end])
    references[2000:2010] = np.inf
    linear, cleaned = (
        widrow.cancel(primary, references, fs=FS, live=live, nonlinear=False, suppress_residual=on).cleaned
        for on in (False, True)
    )
    assert cleaned.dtype == np.float32
    assert_array_equal(np.isfinite(cleaned), np.isfinite(primary))
    assert np.nanmean(cleaned[:, 0]) == pytest.approx(50, abs=0.05)
    assert_suppresses_echo_and_keeps_talker(-cleaned[:, 1], linear[:, 1], near_end)


def test_talker_is_untouched_without_echo(rng):
    near_end, unrelated = make_speech_like(rng, 6, FS), make_phrases(rng, 6)
    assert_array_equal(widrow.cancel(near_end, unrelated, fs=FS, suppress_residual=True).cleaned, near_end)
    assert_array_equal(
        widrow.cancel(near_end, 0 * unrelated, fs=FS, live=True, suppress_residual=True).cleaned, near_end
    )
    linear, cleaned = (
        widrow.cancel(near_end, unrelated, fs=FS, live=True, suppress_residual=on).cleaned for on in (False, True)
    )
    assert_array_equal(cleaned[3 * FS :], linear[3 * FS :])


def test_summary_does_not_suggest_suppression_for_linear_echo(rng):
    far_end = make_phrases(rng, 6)
    microphone = simulate_echo(far_end, make_impulse_response(rng, FS)) + 0.1 * rng.standard_normal(len(far_end))
    result = widrow.cancel(microphone, far_end, fs=FS)
    assert result.removed_db > 15 and "suppress" not in str(result)


@pytest.mark.parametrize(("gain", "reference_gain"), [(3e4, 1e-3), (1e-140, 1e140)])
def test_suppressor_output_is_independent_of_levels(gain, reference_gain, rng):
    microphone, far_end, near_end = make_call(rng, seconds=3)
    cleaned = near_end + 0.1 * (microphone - near_end)
    expected, actual = (
        ResidualSuppressor(FS, 1, is_live=True).process(a * microphone, a * cleaned, b * far_end) / a
        for a, b in ((1, 1), (gain, reference_gain))
    )
    assert compute_snr_db(actual, expected) > 100


def test_chunked_pickled_and_saved_canceller_matches_single_call(rng, tmp_path):
    microphone, far_end, _ = make_call(rng, seconds=3)
    canceller, outputs = Canceller(FS, suppress_residual=True), []
    split_indices = np.sort(rng.integers(len(far_end), size=20)).repeat(2)
    for index, chunks in enumerate(
        zip(np.split(microphone, split_indices), np.split(far_end, split_indices), strict=True)
    ):
        outputs.append(canceller.process(*chunks))
        if index == 10:
            canceller = pickle.loads(pickle.dumps(canceller))
        elif index == 25:
            widrow.save(canceller, tmp_path / "canceller.json")
            canceller = widrow.load(tmp_path / "canceller.json")
    assert json.loads((tmp_path / "canceller.json").read_text())["params"]["suppress_residual"] is True
    assert_array_equal(np.concatenate(outputs), Canceller(FS, suppress_residual=True).process(microphone, far_end))


@pytest.mark.parametrize("live", [False, True])
@pytest.mark.parametrize(
    ("factor", "options", "message"),
    [
        (1, {"fs": 250}, "fs=250"),
        (1, {}, "fs=None"),
        (1j, {"fs": FS}, "complex"),
        (None, {"fs": FS, "hum": 50}, "reference is None"),
        (1, {"fs": FS, "suppress_residual": "yes"}, "yes"),
    ],
)
def test_suppression_rejects_signals_that_are_not_audio_with_reference(factor, options, message, live):
    primary, reference = np.random.default_rng(0).standard_normal((2, 2000))
    signals, options = (primary, factor and factor * reference), {"suppress_residual": True} | options
    with pytest.raises(widrow.WidrowError, match=f"suppress_residual.*{message}"):
        Canceller(**options).process(*signals) if live else widrow.cancel(*signals, **options)


def test_command_suppresses_residual(run_cli):
    microphone, far_end, near_end = make_call(np.random.default_rng(0))
    soundfile.write("call.wav", np.column_stack([microphone, far_end]) / 20, FS, "FLOAT")
    command = "cancel call.wav -r 2 --no-nonlinear"
    assert "--suppress-residual" in run_cli(f"{command} -o linear.wav").out
    assert "suppressed the residual echo" in run_cli(f"{command} -o out.wav --suppress-residual").out
    cleaned, linear = (20 * soundfile.read(name)[0][:, 0] for name in ("out.wav", "linear.wav"))
    assert_suppresses_echo_and_keeps_talker(cleaned, linear, near_end)


@pytest.mark.parametrize("live", [False, True])
def test_suppressor_attenuates_real_device_echo_and_keeps_added_talker(live, recordings):
    echo, far_end = (
        soundfile.read(recordings / f"echo/clips/st_9mkQh_{name}.flac")[0][:160_000] for name in ("mic", "lpb")
    )
    near_end = np.pad(soundfile.read(min(recordings.glob("echo/speech/*")))[0][:40_000], (120_000, 0))
    near_end *= echo.std() / near_end[120_000:].std()
    linear, cleaned = (
        widrow.cancel(echo + near_end, far_end, fs=16_000, live=live, suppress_residual=on).cleaned
        for on in (False, True)
    )
    assert cleaned[:120_000].var() < 0.5 * linear[:120_000].var()
    assert cleaned @ near_end > 0.9 * (near_end @ near_end)

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cancellation.mixtures import (
    IMPULSE_RESPONSE,
    compute_snr_db,
    make_ecg,
    make_lowpass_noise,
    make_mains_hum,
    make_mixture,
)
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow

STEADY_STATE = slice(4000, None)


@pytest.fixture(params=range(3))
def rng(request):
    return np.random.default_rng(request.param)


def test_canceller_outperforms_best_rls_and_nlms_across_gain_jump(rng):
    clean_signal, reference = make_ecg(rng, 12_000), make_lowpass_noise(rng, 12_000)
    primary = clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, reference) * np.where(np.arange(12_000) < 8000, 1, 0.3)
    baselines = [widrow.RLS(5, 1 - 1 / n) for n in (50, 200, 1000)] + [widrow.NLMS(5, mu) for mu in (0.01, 0.03, 0.1)]
    best_baseline_snr = max(
        compute_snr_db(baseline.adapt(reference, primary)[1][STEADY_STATE], clean_signal[STEADY_STATE])
        for baseline in baselines
    )
    cleaned = widrow.Canceller(360).process(primary, reference)
    assert compute_snr_db(cleaned[STEADY_STATE], clean_signal[STEADY_STATE]) > best_baseline_snr + 3


@pytest.mark.parametrize("fs", [360, 16_000])
def test_chunked_and_saved_canceller_matches_single_call(fs, rng, tmp_path):
    primary, reference, _ = make_mixture(rng)
    primary += make_mains_hum(8000, fs, 50, {1: 1})
    primary[2000:2010] = reference[2500] = np.nan
    canceller = widrow.Canceller(fs, hum=50)
    outputs = []
    split_indices = [0, 1, 1, 9, 700, 3001, 6000]
    for chunk in zip(np.split(primary, split_indices), np.split(reference, split_indices), strict=True):
        path = tmp_path / f"{len(outputs)}.json"
        widrow.save(canceller, path)
        canceller = pickle.loads(pickle.dumps(widrow.load(path)))
        outputs.append(canceller.process(*chunk))
    expected = widrow.Canceller(fs, hum=50).process(primary, reference)
    assert_allclose(np.concatenate(outputs), expected, atol=1e-9)
    assert_array_equal(np.flatnonzero(np.isnan(expected)), np.arange(2000, 2010) + canceller.latency)


def test_live_cancel_compensates_latency(rng):
    clean_signal, reference = rng.standard_normal((2, 6000, 2)) @ [1, 1j]
    primary = clean_signal + 5 * lfilter([1, 0.4 + 0.3j], 1, reference)
    result = widrow.cancel(primary, reference, fs=48_000, live=True)
    assert widrow.Canceller(48_000).latency > 0
    assert compute_snr_db(result.cleaned[STEADY_STATE], clean_signal[STEADY_STATE]) > 18
    assert_allclose(result.path.weights[0, :2, 0], [5, 2 + 1.5j], atol=0.1)


def test_frozen_canceller_keeps_weights_and_reset_restores_initial_state(rng):
    primary, reference, clean_signal = make_mixture(rng)
    canceller = widrow.Canceller(360)
    first_output = canceller.process(primary[:4000], reference[:4000])
    canceller.frozen = True
    frozen_weights = canceller.paths[0].weights
    assert compute_snr_db(canceller.process(primary[4000:], reference[4000:]), clean_signal[4000:]) > 20
    assert_array_equal(canceller.paths[0].weights, frozen_weights)
    canceller.reset()
    assert_array_equal(canceller.process(primary[:4000], reference[:4000]), first_output)


def test_live_cancel_finds_long_delay_and_reports_lagging_reference(rng):
    clean_signal, noise = make_ecg(rng, 8000), make_lowpass_noise(rng, 8300)
    primary = clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, noise)[150:-150]
    leading_result, lagging_result = (
        widrow.cancel(primary, reference, fs=360, live=True) for reference in (noise[300:], noise[135:-165])
    )
    assert compute_snr_db(leading_result.cleaned[5000:], clean_signal[5000:]) > 20
    assert "lags by 14 samples" in str(lagging_result)


@pytest.mark.parametrize("quiet_gain", [0, 1e-5])
def test_canceller_output_is_bounded_after_quiet_reference_intervals(quiet_gain, rng):
    envelope = np.repeat([quiet_gain, 1, quiet_gain, 1], [3000, 5000, 150_000, 8000])
    clean_signal, reference = make_ecg(rng, len(envelope)), envelope * make_lowpass_noise(rng, len(envelope))
    primary = clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, reference)
    cleaned = widrow.Canceller(100).process(primary, reference)
    assert np.abs(cleaned).max() < 1.2 * np.abs(primary).max()
    assert compute_snr_db(cleaned[-7000:], clean_signal[-7000:]) > 20


def test_canceller_preserves_primary_with_constant_or_unrelated_reference(rng):
    clean_signal = make_ecg(rng, 20_000).astype("f4")
    cleaned = widrow.Canceller(360).process(clean_signal, np.full(20_000, 3.0))
    assert cleaned.dtype == np.float32
    assert_array_equal(cleaned, clean_signal)
    cleaned = widrow.Canceller(360).process(clean_signal, make_lowpass_noise(rng, 20_000))
    assert np.var(cleaned - clean_signal) < 1e-3 * np.var(clean_signal)


@pytest.mark.parametrize("seed", range(20))
def test_canceller_adapts_when_one_reference_is_missing(seed):
    rng = np.random.default_rng(seed)
    primary, reference, clean_signal = make_mixture(rng)
    missing_reference = np.where(np.arange(8000) < 5, make_lowpass_noise(rng, 8000), np.nan)
    cleaned = widrow.Canceller(360).process(primary, np.column_stack([missing_reference, reference]))
    assert compute_snr_db(cleaned[STEADY_STATE], clean_signal[STEADY_STATE]) > 20


@pytest.mark.parametrize(("fs", "frequency"), [(250, 50), (360, 59.5), (1000, 50.4), (8000, 60)])
def test_live_cancel_tracks_hum_frequency(fs, frequency, rng):
    clean_signal = make_ecg(rng, 20 * fs, fs)
    steady_state = slice(12 * fs, None)
    primary = clean_signal + make_mains_hum(len(clean_signal), fs, frequency, {1: 2, 2: 0.4})
    result = widrow.cancel(primary, hum="auto", fs=fs, live=True)
    assert compute_snr_db(result.cleaned[steady_state], clean_signal[steady_state]) > 20
    assert result.hum.frequency == pytest.approx(frequency, abs=0.1)


def test_canceller_rejects_changed_reference_count():
    canceller = widrow.Canceller(360)
    canceller.process([1.0], [2.0])
    with pytest.raises(widrow.WidrowError, match="are 1 and 2, but were 1 and 1"):
        canceller.process([1.0], [[2.0, 3.0]])


def test_spurious_startup_correlation_rarely_changes_the_primary():
    is_changed = []
    for rng in map(np.random.default_rng, range(20)):
        primary = make_ecg(rng, 890)[170:]  # starts at a QRS complex
        cleaned = widrow.Canceller(360).process(primary, rng.standard_normal(720).cumsum().cumsum())
        is_changed.append(np.any(cleaned != primary))
    assert sum(is_changed) <= 2  # a spurious correlation can also have a high likelihood


@pytest.mark.parametrize("fs", [360, 8000])
@pytest.mark.parametrize("silent_value", [0, 7, np.nan])
def test_canceller_adapts_to_a_reference_that_is_mostly_silent(fs, silent_value, rng):
    clean_signal, noise = make_ecg(rng, 80_000), make_lowpass_noise(rng, 80_000)
    noise[:64_000] = 0
    interference = 3 * lfilter(IMPULSE_RESPONSE, 1, noise)
    reference = np.where(noise == 0, silent_value, noise + np.nan_to_num(silent_value))
    canceller = widrow.Canceller(fs)
    cleaned = canceller.process(clean_signal + interference, reference)[canceller.latency :]
    error = cleaned - clean_signal[: len(cleaned)]
    assert_array_equal(error[:63_000], 0)
    assert error[-4000:].var() < 0.01 * interference[-4000:].var()


@pytest.mark.parametrize("fs", [360, 8000])
def test_tiny_reference_gives_the_same_output_and_survives_saving(fs, rng, tmp_path):
    primary, reference, _ = make_mixture(rng)
    unscaled, canceller = widrow.Canceller(fs), widrow.Canceller(fs)
    first_half = canceller.process(primary[:4000], 1e-200 * reference[:4000])
    widrow.save(canceller, tmp_path / "canceller.json")
    canceller = widrow.load(tmp_path / "canceller.json")
    second_half = canceller.process(primary[4000:], 1e-200 * reference[4000:])
    assert_allclose(np.concatenate([first_half, second_half]), unscaled.process(primary, reference), atol=1e-3)
    assert_allclose(1e-200 * canceller.paths[0].weights, unscaled.paths[0].weights, atol=1e-3)


@pytest.mark.parametrize("fs", [360, 8000])
def test_canceller_restarts_when_a_tiny_reference_grows(fs, rng):
    clean_signal, reference = make_ecg(rng, 16_000), make_lowpass_noise(rng, 16_000)
    reference[:1001] *= 1e-200
    primary = clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, reference)
    canceller = widrow.Canceller(fs)
    chunks = zip(np.split(primary, 20), np.split(reference, 20), strict=True)
    cleaned = np.concatenate([canceller.process(*chunk) for chunk in chunks])
    assert_allclose(cleaned, widrow.Canceller(fs).process(primary, reference), atol=1e-9)
    assert compute_snr_db(cleaned[-4000:], np.roll(clean_signal, canceller.latency)[-4000:]) > 15


@pytest.mark.parametrize("fs", [360, 16_000])
def test_threads_take_turns_on_one_canceller(fs):
    primary, reference, _ = make_mixture(np.random.default_rng(0), 700)
    shared, sequential = widrow.Canceller(fs), widrow.Canceller(fs)
    with ThreadPoolExecutor(4) as executor:
        outputs = list(executor.map(shared.process, [primary] * 40, [reference] * 40))
    expected = [sequential.process(primary, reference) for _ in outputs]
    assert sorted(output.tobytes() for output in outputs) == sorted(output.tobytes() for output in expected)


def test_live_cancel_removes_hum_and_preserves_bass_at_audio_rate(rng):
    phase = 2 * np.pi * np.arange(2 * 44_100) / 44_100
    tone = np.sin(440 * phase)
    bass = lfilter([1], [1, -1.98, 0.9802], rng.standard_normal(len(phase)))
    for clean_signal, hum in ((tone, np.sin(50 * phase)), (bass, 0)):
        error = widrow.cancel(clean_signal + hum, hum="auto", fs=44_100, live=True).cleaned - clean_signal
        assert error[44_100:].var() < 0.01 * clean_signal.var()

import json
import math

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
from scipy.signal import butter, fftconvolve, iirnotch, lfilter, sosfiltfilt

import widrow
from widrow.tasks.cancellation.pipeline import CancellationPipeline
from widrow.tasks.cancellation.smoother import model as smoother


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def cancel_by_least_squares(primary, reference, taps):
    tap_matrix = widrow.lag(reference, taps).reshape(len(primary), -1)
    return primary - tap_matrix @ np.linalg.lstsq(tap_matrix, primary)[0]


def get_path_weights(path, delays, time_index=0, reference_index=0):
    return path.weights[time_index, np.asarray(delays) - path.delay, reference_index]


@pytest.mark.parametrize("fs", [360, None])
def test_cancel_outperforms_least_squares_with_true_tap_count(fs, rng):
    primary, reference, clean_signal = make_mixture(rng)
    result = widrow.cancel(primary, reference, fs=fs)
    assert (
        compute_snr_db(result.cleaned, clean_signal)
        > compute_snr_db(cancel_by_least_squares(primary, reference, 5), clean_signal) + 3
    )
    assert_allclose(get_path_weights(result.path, range(5)), 3 * IMPULSE_RESPONSE, atol=0.02)
    assert_allclose(result.cleaned + result.interference, primary)
    assert result.removed_db == pytest.approx(10 * np.log10(primary.var() / result.cleaned.var()))
    assert "fixed path" in str(result)
    assert json.loads(json.dumps(result.as_dict()))["channels"][0]["taps"] == result.taps


@pytest.mark.parametrize("delay", [-700, -40, 25, 900])
def test_cancel_finds_positive_and_negative_delays(delay, rng):
    clean_signal, noise = make_ecg(rng, 8000), make_lowpass_noise(rng, 10_000)
    primary = clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, noise)[1000 - delay : 9000 - delay]
    result = widrow.cancel(primary, noise[1000:9000], fs=360)
    assert_allclose(get_path_weights(result.path, delay + np.arange(5)), 3 * IMPULSE_RESPONSE, atol=0.05)
    assert compute_snr_db(result.cleaned[1000:-1000], clean_signal[1000:-1000]) > 30
    assert (
        compute_snr_db(
            widrow.cancel(primary, noise[1000:9000], delay=delay, taps=5).cleaned[1000:-1000], clean_signal[1000:-1000]
        )
        > 30
    )


def test_cancel_locates_path_jump_at_exact_sample(rng):
    clean_signal, reference = make_ecg(rng, 8000), make_lowpass_noise(rng, 8000)
    reference -= reference.mean()  # a time-varying path is applied to the zero-mean reference
    interference = np.where(
        np.arange(8000) < 4321, lfilter(IMPULSE_RESPONSE, 1, reference), lfilter(-IMPULSE_RESPONSE[::-1], 1, reference)
    )
    result = widrow.cancel(clean_signal + 3 * interference, reference, fs=360)
    assert result.path.jumps == (4321,)
    assert compute_snr_db(result.cleaned, clean_signal) > 27


def test_cancel_tracks_time_varying_gain(rng):
    clean_signal, reference = make_ecg(rng, 8000), make_lowpass_noise(rng, 8000)
    reference -= reference.mean()
    gain = np.sin(np.arange(8000) / 500)
    result = widrow.cancel(clean_signal + 3 * gain * lfilter(IMPULSE_RESPONSE, 1, reference), reference, fs=360)
    assert compute_snr_db(result.cleaned, clean_signal) > 27
    assert_allclose(get_path_weights(result.path, 1, slice(None)), 3 * gain[result.path.times], atol=0.15)
    assert widrow.cancel(clean_signal + 3 * gain * reference, reference, memory=math.inf).path.memory == math.inf


def test_cancel_outperforms_least_squares_on_long_resonant_path(rng):
    clean_signal, reference = make_ecg(rng, 20_000, 2000), make_lowpass_noise(rng, 20_000)
    delays = np.arange(300)
    primary = clean_signal + lfilter(np.exp(-delays / 60) * np.sin(0.3 * delays), 1, reference)
    assert compute_snr_db(widrow.cancel(primary, reference, fs=2000).cleaned, clean_signal) > compute_snr_db(
        cancel_by_least_squares(primary, reference, 300), clean_signal
    )


def test_cancel_tracks_complex_path_with_rotating_phase(rng):
    clean_signal, reference = rng.standard_normal((2, 8000, 2)) @ [1, 1j]
    interference = lfilter([1, 0.4 + 0.3j], 1, reference) * np.exp(1j * np.arange(8000) / 700)
    result = widrow.cancel((clean_signal + 5 * interference).astype("c8"), reference.astype("c8"), fs=48_000)
    assert result.cleaned.dtype == np.complex64
    assert compute_snr_db(result.cleaned, clean_signal) > 19


def test_cancel_accepts_scaled_offset_and_uninformative_references(rng):
    primary, reference, clean_signal = make_mixture(rng)
    uninformative_references = [
        np.zeros(8000),
        make_lowpass_noise(rng, 8000),
        np.full(8000, np.nan),
        np.full(8000, 0.1),
    ]
    references = np.column_stack([1e-9 * reference, 3e4 * reference + 6e7, *uninformative_references])
    result = widrow.cancel(primary + 6e4, references, fs=360)
    assert compute_snr_db(result.cleaned, clean_signal) > 30
    assert result.cleaned.mean() == pytest.approx(6e4, abs=0.2)
    assert result.shares[:2].sum() > 0.999
    assert not result.uncleaned.any()


def test_cancel_preserves_channels_without_interference(rng):
    primary, reference, clean_signal = make_mixture(rng)
    channels = np.stack([clean_signal, primary, np.full(8000, 7.0), np.full(8000, np.nan)])
    result = widrow.cancel(channels, reference, axis=1)
    assert_array_equal(result.cleaned[[0, 2, 3]], channels[[0, 2, 3]])
    assert_array_equal(result.cleaned[1], widrow.cancel(primary, reference).cleaned)
    assert str(result).count("nothing to remove") == 3


def test_cancel_removes_noiseless_interference_completely(rng):
    reference = make_lowpass_noise(rng, 2000)
    assert widrow.cancel(lfilter(IMPULSE_RESPONSE, 1, reference), reference).cleaned[16:].std() < 1e-3


@pytest.mark.parametrize("sample_count", [32, 100, 500])
def test_cancel_removes_interference_from_short_recordings(sample_count, rng):
    clean_signal, reference = rng.standard_normal((2, sample_count))
    assert compute_snr_db(widrow.cancel(clean_signal + 10 * reference, reference).cleaned, clean_signal) > 3


def test_cancel_preserves_gaps_and_cleans_remaining_samples(rng):
    primary, reference, clean_signal = make_mixture(rng)
    primary[rng.random(8000) < 0.1] = primary[:50] = primary[3000:3500] = np.nan
    reference[6000:6100] = np.inf
    result = widrow.cancel(primary, reference, fs=360)
    assert_array_equal(np.isnan(result.cleaned), np.isnan(primary))
    assert result.uncleaned[6000:6104].all()
    assert result.uncleaned.sum() < 150
    assert compute_snr_db(result.cleaned[~result.uncleaned], clean_signal[~result.uncleaned]) > 28


@pytest.mark.parametrize("fs", [360, 16_000])
def test_cancel_treats_reference_only_spike_as_gap(fs, rng):
    primary, reference, clean_signal = make_mixture(rng, 40_000)
    reference[12_345] = 1e5
    assert (
        compute_snr_db(widrow.cancel(primary, reference, fs=fs).cleaned, clean_signal)
        > compute_snr_db(primary, clean_signal) + 15
    )


def test_cancel_adds_no_transient_at_reference_dropout(rng):
    clean_signal, reference = make_ecg(rng, 8000), lfilter([1], [1, -0.999], rng.standard_normal(8000))
    gate = np.arange(8000) // 2000 % 2
    primary = clean_signal + gate * lfilter([3, -3], 1, reference)
    cleaned = widrow.cancel(primary, gate * reference, fs=360).cleaned
    assert np.abs(cleaned).max() < 1.5 * np.abs(primary).max()


def test_pipeline_segments_long_recording_without_discontinuities(rng):
    primary, reference, clean_signal = make_mixture(rng, 400_000)
    reference += np.linspace(0, 20, len(reference))
    primary += 3 * IMPULSE_RESPONSE.sum() * np.linspace(0, 20, len(reference))
    pipeline = CancellationPipeline(primary[:, None], reference[:, None], fs=360)
    blocks = [block.cleaned for block in pipeline]
    error = np.concatenate(blocks)[:, 0] - clean_signal
    assert max(map(len, blocks)) < 170_000
    assert np.abs(error - error.mean())[10:-10].max() < 0.15
    assert len(pipeline.build_report().channels[0].path.times) == len(blocks)


@pytest.mark.parametrize(
    ("fs", "frequency", "harmonics"),
    [
        (360, 60.3, {1: 2, 2: 0.3}),
        (250, 49.6, {1: 2, 3: 0.5}),
        (2000, 50, {1: 0.05, 3: 1, 11: 0.2}),
        (100, 60.3, {1: 2}),
    ],
)
def test_hum_removal_outperforms_best_notch_filter(fs, frequency, harmonics, rng):
    clean_signal = make_ecg(rng, 30 * fs, fs)
    primary = clean_signal + make_mains_hum(len(clean_signal), fs, frequency, harmonics)
    result = widrow.cancel(primary, hum="auto", fs=fs)
    line_frequencies = [abs(k * frequency - round(k * frequency / fs) * fs) for k in harmonics]
    notches = ([np.concatenate(iirnotch(f, f / width, fs)) for f in line_frequencies] for width in (0.3, 0.6, 1, 2, 4))
    assert (
        compute_snr_db(result.cleaned, clean_signal)
        > max(compute_snr_db(sosfiltfilt(sections, primary), clean_signal) for sections in notches) + 3
    )
    assert result.hum.frequency == pytest.approx(frequency, abs=0.03)
    assert set(harmonics) <= set(result.hum.harmonics)


@pytest.mark.parametrize(
    ("fs", "frequency", "seconds", "harmonics"),
    [(100, 50, 30, {1: 2}), (200, 50, 30, {1: 2, 2: 0.4}), (128, 60, 30, {1: 2, 2: 0.4}), (250, 50, 2, {1: 2})],
)
def test_hum_removal_handles_nyquist_aliasing_and_short_recordings(fs, frequency, seconds, harmonics, rng):
    clean_signal = make_ecg(rng, seconds * fs, fs)
    result = widrow.cancel(
        clean_signal + make_mains_hum(len(clean_signal), fs, frequency, harmonics), hum="auto", fs=fs
    )
    assert compute_snr_db(result.cleaned, clean_signal) > 20


def test_hum_removal_preserves_signal_without_hum(rng):
    clean_signal = sosfiltfilt(butter(1, 5, fs=500, output="sos"), rng.standard_normal((6, 10_000))).T
    assert_array_equal(widrow.cancel(clean_signal, hum="auto", fs=500).cleaned, clean_signal)


def test_cancel_removes_hum_and_reference_interference_together(rng):
    primary, reference, clean_signal = make_mixture(rng)
    result = widrow.cancel(primary + make_mains_hum(8000, 360, 50, {1: 2}), reference, hum=50, fs=360)
    assert compute_snr_db(result.cleaned, clean_signal) > 27


def test_cancel_runs_copy_of_method_filter(rng):
    primary, reference, clean_signal = make_mixture(rng)
    method = widrow.NLMS(8, mu=0.01)
    result = widrow.cancel(primary, reference, method=method)
    assert not method.weights.any()
    assert_allclose(result.cleaned, method.adapt(reference, primary)[1], atol=1e-9)
    shifted = widrow.cancel(np.column_stack([primary + 6e4] * 2), reference - 2e4, method=widrow.RLS(8, 1))
    assert compute_snr_db(shifted.cleaned[500:, 1], clean_signal[500:]) > 15
    assert_allclose(shifted.path[1].weights[-1, :5, 0], 3 * IMPULSE_RESPONSE, atol=0.2)


def test_divergence_error_reports_mu_stable_for_entire_recording(rng):
    reference = rng.standard_normal(8000) * np.geomspace(1, 100, 8000)
    with pytest.raises(widrow.DivergenceError) as exc_info:
        widrow.cancel(2 * reference, reference, method=widrow.LMS(8, mu=0.1))
    assert widrow.cancel(2 * reference, reference, method=widrow.LMS(8, mu=exc_info.value.safe_mu)).removed_db > 1


def test_cancel_removes_maternal_ecg_from_daisy_recording(recordings):
    table = np.loadtxt(recordings / "daisy/foetal_ecg.dat")
    result = widrow.cancel(table[:, 2], table[:, 6:], fs=250)
    is_maternal_qrs = np.abs(table[:, 6]) > 0.5 * np.abs(table[:, 6]).max()
    assert (
        result.cleaned[is_maternal_qrs].std()
        < 0.02 * np.abs(table[:, 2]).max() + result.cleaned[~is_maternal_qrs].std() * 1.5
    )
    assert result.removed_db > 11


SINE = np.sin(np.arange(200.0))


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((SINE, SINE[1:]), {}, "200 samples and the reference has 199"),
        ((np.stack([SINE, SINE]), SINE), {}, "axis=1"),
        ((SINE,), {}, "hum="),
        ((SINE, np.column_stack([-SINE, SINE])), {}, "reference 2 is identical"),
        ((SINE[:5], -SINE[:5]), {}, "at least 32"),
        ((SINE,), {"hum": 50}, "pass fs"),
        ((SINE,), {"hum": "mains", "fs": 250}, "50 or 60"),
        ((SINE,), {"hum": 50, "fs": 50}, "aliases to 0 Hz"),
        ((SINE,), {"hum": 50, "fs": 5000}, "fewer than 5 cycles"),
        ((1j * SINE,), {"hum": 50, "fs": 250}, "real signals"),
        ((SINE, -SINE), {"fs": 0}, "fs must be"),
        ((SINE, -SINE), {"taps": 150}, "half the length"),
        ((SINE, -SINE), {"method": "nlms"}, "widrow.NLMS"),
        ((SINE, -SINE), {"method": widrow.NLMS(4), "taps": 3}, "taps cannot be combined"),
        ((SINE, -SINE), {"live": True, "delay": -3}, "requires future samples"),
    ],
)
def test_cancel_rejects_invalid_arguments_with_specific_message(arguments, options, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(*arguments, **options)


@pytest.mark.parametrize("lag", [150, -200])
def test_cancel_finds_delay_of_narrowband_respiration(lag, rng):
    respiration = sosfiltfilt(butter(2, [0.2, 0.35], "band", fs=250, output="sos"), rng.standard_normal(23_000))
    respiration = respiration[4000:] / respiration[4000:19_000].std()
    clean_signal = 0.3 * make_ecg(rng, 15_000, 250)
    result = widrow.cancel(clean_signal + respiration[1000:16_000], respiration[1000 + lag : 16_000 + lag], fs=250)
    assert compute_snr_db(result.cleaned, clean_signal) > 12


@pytest.mark.parametrize("seed", range(20))
def test_cancel_removes_phase_shifted_low_frequency_sine(seed):
    rng = np.random.default_rng(seed)
    phase = 2 * np.pi * 0.25 * np.arange(15_000) / 250
    clean_signal = 0.1 * rng.standard_normal(15_000)
    assert (
        compute_snr_db(widrow.cancel(clean_signal + np.sin(phase - 1), np.sin(phase), fs=250).cleaned, clean_signal)
        > 15
    )


def test_cancel_preserves_spike_larger_than_primary_peak(rng):
    reference = np.sin(np.arange(8000) / 40) + 0.1 * make_lowpass_noise(rng, 8000)
    clean_signal = 0.05 * rng.standard_normal(8000)
    spike_index = 1000 + reference[1000:-1000].argmin()
    clean_signal[spike_index] = 2.4  # against the interference, so the primary has no peak there
    primary = clean_signal + reference
    assert clean_signal.max() > 1.5 * np.abs(primary).max()
    assert widrow.cancel(primary, reference, fs=360).cleaned[spike_index] == pytest.approx(2.4, abs=0.05)


@pytest.mark.parametrize(("primary_scale", "reference_scale"), [(1, 1e-200), (1e-200, 1e-200), (1e-100, 1e200)])
def test_cancel_is_invariant_to_extreme_scales(primary_scale, reference_scale, rng):
    primary, reference, _ = make_mixture(rng)
    expected = widrow.cancel(primary, reference, fs=360)
    actual = widrow.cancel(primary_scale * primary, reference_scale * reference, fs=360)
    assert_allclose(actual.cleaned / primary_scale, expected.cleaned, atol=1e-4)
    assert actual.removed_db == pytest.approx(expected.removed_db, abs=0.01)
    assert actual.report.get_notes() == []


@pytest.mark.parametrize("tap_count", [5, 1500])
def test_cancel_handles_reference_that_is_silent_for_most_segments(tap_count, rng):
    clean_signal, reference = rng.standard_normal((2, 500_000))
    reference[:400_000] = 0
    response = rng.standard_normal(tap_count) * np.exp(-5 * np.arange(tap_count) / tap_count)
    interference = 10 * fftconvolve(reference, response / np.linalg.norm(response))[:500_000]
    error = widrow.cancel(clean_signal + interference, reference, fs=4000).cleaned - clean_signal
    assert error[400_000:].var() < 0.01 * interference[400_000:].var()
    assert error[:390_000].var() < 1e-3


@pytest.mark.parametrize("tap_count", [5, 1500])
def test_cancel_selects_same_estimator_at_any_sampling_rate(tap_count, rng):
    clean_signal, reference = rng.standard_normal((2, 64_000))
    interference = 10 * fftconvolve(reference, rng.standard_normal(tap_count) / tap_count**0.5)[:64_000]
    results = [widrow.cancel(clean_signal + interference, reference, fs=fs) for fs in (None, 250, 7999, 8000)]
    snrs = [compute_snr_db(result.cleaned, clean_signal) for result in results]
    assert len({result.report.method for result in results}) == 1
    assert min(snrs) > max(max(snrs) - 3, 7)


def test_cancel_runs_smoother_only_on_channels_whose_response_drifts(rng, monkeypatch):
    clean_signal = lfilter([1], [1, -0.9], rng.standard_normal((30_000, 6)), axis=0)
    reference = make_lowpass_noise(rng, 30_000)
    interference = widrow.lag(reference, 4) @ rng.uniform(1, 4, (4, 6))
    interference[:, 2] *= 1 + 0.3 * np.sin(np.arange(30_000) / 2000)
    interference[:, 4] += np.diff(reference, prepend=0) * 2 * np.sin(np.arange(30_000) / 3000)
    calls, estimate = [], smoother.estimate_interference
    monkeypatch.setattr(smoother, "estimate_interference", lambda *args: calls.append(args) or estimate(*args))
    result = widrow.cancel(clean_signal + interference, reference, fs=500)
    assert [math.isfinite(path.memory) for path in result.path] == [False, False, True, False, True, False]
    assert len(calls) == 1
    assert (np.var(result.cleaned - clean_signal, axis=0) < 0.01 * clean_signal.var(axis=0)).all()


def test_drifting_path_applies_to_sample_mean_of_zero_mean_reference(rng):
    clean_signal, reference = rng.standard_normal((2, 40_000))
    clean_signal *= 0.001
    reference += 0.01 - reference.mean()  # two standard errors
    interference = reference * (1 + 0.5 * np.sin(np.arange(40_000) / 4000))
    error = widrow.cancel(clean_signal + interference, reference).cleaned - clean_signal
    assert error[100:-100].std() < 0.001


@pytest.mark.parametrize("seed", range(6))
def test_cancel_tracks_modulated_tone_without_selecting_long_path(seed):
    rng, times = np.random.default_rng(seed), np.linspace(0, 1, 21_600)
    clean_signal = make_ecg(rng, len(times), 360)
    phase = 2 * np.pi * np.cumsum(50 + 0.05 * np.sin(9 * times + rng.uniform(0, 6))) / 360
    hum = 3 * (1 + 0.2 * np.cos(7 * times)) * np.sin(phase + rng.uniform(0, 6))
    result = widrow.cancel(clean_signal + hum, np.sin(phase) + 3e-4 * rng.standard_normal(len(times)), fs=360)
    assert result.report.method == "the path smoother"
    assert compute_snr_db(result.cleaned, clean_signal) > 35


@pytest.mark.parametrize("seed", range(3))
def test_cancel_fits_varying_gain_before_long_path_on_tonal_reference(seed):
    rng, times = np.random.default_rng(seed), np.linspace(0, 1, 21_600)
    clean_signal = make_ecg(rng, len(times), 360)
    phase = 2 * np.pi * np.cumsum(50 + 0.05 * np.sin(9 * times + rng.uniform(0, 6))) / 360
    reference = np.sin(phase) + 0.3 * np.sin(3 * phase) + 0.01 * rng.standard_normal(len(times))
    hum = 6 * (1 + 0.3 * np.cos(9 * times)) * (np.sin(phase + 1) + 0.3 * np.sin(3 * phase + 2))
    result = widrow.cancel(clean_signal + hum, reference, fs=360)
    assert result.taps < 200
    assert compute_snr_db(result.cleaned, clean_signal) > 35


@pytest.mark.parametrize("fs", [None, 16_000])
def test_cancel_keeps_long_path_of_reference_with_strong_bass(fs, rng):
    reference = lfilter([1], [1, -0.98], rng.standard_normal(100_000))
    echo = fftconvolve(reference, rng.standard_normal(3000) * np.exp(-np.arange(3000) / 500))[:100_000]
    clean_signal = 0.1 * echo.std() * rng.standard_normal(100_000) * (np.sin(np.arange(100_000) / 3000) > 0)
    result = widrow.cancel(clean_signal + echo, reference, fs=fs)
    assert np.var(result.cleaned - clean_signal) < 0.003 * echo.var()

"""Short paths and tones at the sampling rates of audio."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

from widrow import cancel
from widrow.tasks.cancellation.smoother import model as smoother


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def make_tone(frequency, fs=8000, seconds=10, phase=0):
    return np.sin(2 * np.pi * frequency * np.arange(seconds * fs) / fs + phase)


def compute_residual_db(cleaned, clean_signal, interference):
    """Return the residual interference power relative to the original, in dB, over all samples."""
    return 10 * np.log10(np.nanvar(cleaned - clean_signal) / np.var(interference))


@pytest.mark.parametrize(
    ("frequency", "fs", "seconds"), [(50, 8000, 10), (50, 8000, 1), (60, 44_100, 10), (7, 16_000, 10), (1000, 8000, 12)]
)
def test_cancel_removes_tone_without_startup_transient(frequency, fs, seconds, rng):
    hum, clean_signal = make_tone(frequency, fs, seconds, phase=1), 0.1 * rng.standard_normal(seconds * fs)
    result = cancel(hum + clean_signal, make_tone(frequency, fs, seconds), fs=fs)
    assert compute_residual_db(result.cleaned, clean_signal, hum) < -40
    assert result.report.channels[0].path.delay in range(-4, 12)


def test_cancel_removes_harmonics_with_noisy_reference_and_preserves_gaps(rng):
    x, hum = (
        sum(make_tone(50 * k, phase=phase_factor * k * k) / k for k in (1, 2, 3, 5, 7)) for phase_factor in (0, 1)
    )
    clean_signal = 0.1 * signal.lfilter([1], [1, -0.9], rng.standard_normal(len(x)))
    primary = (hum + clean_signal).astype(np.float32)
    primary[5000:6000] = np.nan
    cleaned = cancel(primary, 1e4 * (x + 0.003 * rng.standard_normal(len(x))) + 7, fs=8000).cleaned
    assert compute_residual_db(cleaned, clean_signal, hum) < -30
    assert_array_equal(np.isnan(cleaned), np.isnan(primary))


def test_cancel_tracks_frequency_offset_without_spurious_delay(rng):
    hum, clean_signal = make_tone(50.02), 0.1 * rng.standard_normal(80_000)
    result = cancel(hum + clean_signal, make_tone(50), fs=8000)
    assert compute_residual_db(result.cleaned, clean_signal, hum) < -18
    assert abs(result.report.channels[0].path.delay) < 100


def test_cancel_preserves_primary_without_reference_tone(rng):
    clean_signal = rng.standard_normal(80_000)
    assert_array_equal(cancel(clean_signal, make_tone(50), fs=8000).cleaned, clean_signal)


@pytest.mark.parametrize("frequency", [50, 440])
def test_live_cancel_reports_no_late_reference_for_tone(frequency, rng):
    result = cancel(
        make_tone(frequency, phase=1) + 2 * rng.standard_normal(80_000), make_tone(frequency), fs=8000, live=True
    )
    assert result.report.get_notes() == []


@pytest.mark.parametrize("options", [{}, {"taps": 8}, {"delay": 0}])
def test_cancel_removes_scalar_gain_at_audio_rate(options, rng):
    x, clean_signal = rng.standard_normal(80_000), make_tone(440)
    result = cancel(clean_signal + 0.8 * x, x, fs=8000, **options)
    assert compute_residual_db(result.cleaned, clean_signal, 0.8 * x) < -65
    assert "echo" not in result.report.method
    assert all(getattr(result.report.channels[0].path, name) == value for name, value in options.items())


@pytest.mark.parametrize(("gain", "sample_count"), [(0.2, 80_000), (0.8, 8000)])
def test_cancel_removes_leakage_with_low_gain_or_short_recording(gain, sample_count, rng):
    x, clean_signal = rng.standard_normal((2, sample_count))
    assert compute_residual_db(cancel(clean_signal + gain * x, x, fs=8000).cleaned, clean_signal, gain * x) < -17


def test_cancel_selects_estimator_per_channel(rng):
    x, clean_signal = rng.standard_normal(80_000), rng.standard_normal((80_000, 1))
    short_response = np.pad([0.9, -0.5, 0.3], (3000, 0))
    room_response = 0.1 * rng.standard_normal(1000) * np.exp(-np.arange(1000) / 200)
    echoes = np.column_stack([signal.fftconvolve(x, path)[: len(x)] for path in (short_response, room_response)])
    primary = echoes + clean_signal
    primary[40_000:40_100] = np.nan
    result = cancel(primary, x, fs=8000)
    assert result.report.method == "the echo canceller and the fixed-path estimator"
    assert compute_residual_db(result.cleaned[:, 0], clean_signal[:, 0], echoes[:, 0]) < -30
    assert compute_residual_db(result.cleaned[:, 1], clean_signal[:, 0], echoes[:, 1]) < -10
    path = result.report.channels[0].path
    assert_allclose(path.weights[0, 3000 - path.delay :, 0][:3], short_response[3000:], atol=0.02)


def test_cancel_models_weak_reverberation_tail_without_running_smoother(rng, monkeypatch):
    monkeypatch.delattr(smoother, "estimate_interference")
    x, clean_signal = rng.standard_normal(80_000), 0.1 * rng.standard_normal(80_000)
    room_response = np.r_[1, 0.005 * rng.standard_normal(1500) * np.exp(-np.arange(1500) / 400)]
    echo = signal.fftconvolve(x, room_response)[: len(x)]
    assert compute_residual_db(cancel(echo + clean_signal, x, fs=8000).cleaned, clean_signal, echo) < -28

"""Synthetic signals with a known ground truth."""

import numpy as np
from scipy.signal import fftconvolve, lfilter

AUDIO_RATE = 16_000  # Hz
IMPULSE_RESPONSE = np.array([0.3, 1, -0.6, 0.2, 0.1])


def make_ecg(rng, sample_count, fs=360):
    """Return a synthetic ECG with unit variance: QRS complexes, T waves and low-level noise."""
    phase = (np.arange(sample_count) / fs * 1.17 + 0.6) % 1
    ecg = np.exp(-(((phase - 0.2) / 0.012) ** 2)) + 0.25 * np.exp(-(((phase - 0.5) / 0.06) ** 2))
    ecg += 0.01 * rng.standard_normal(sample_count)
    return (ecg - ecg.mean()) / ecg.std()


def make_lowpass_noise(rng, sample_count):
    """Return low-pass AR(1) noise."""
    return lfilter([0.5], [1, -0.85], rng.standard_normal(sample_count))


def make_mains_hum(sample_count, fs, frequency, harmonics):
    """Return mains hum with slowly varying frequency and amplitude; `harmonics` maps each order to its amplitude."""
    seconds = np.arange(sample_count) / fs
    phase = 2 * np.pi * np.cumsum(frequency + 0.04 * np.sin(0.3 * seconds)) / fs
    return (1 + 0.2 * np.sin(0.2 * seconds)) * sum(
        amplitude * np.sin(order * phase + order) for order, amplitude in harmonics.items()
    )


def make_mixture(rng, sample_count=8000):
    """Return the primary, the reference and the clean signal."""
    clean_signal, reference = make_ecg(rng, sample_count), make_lowpass_noise(rng, sample_count)
    return clean_signal + 3 * lfilter(IMPULSE_RESPONSE, 1, reference), reference, clean_signal


def compute_snr_db(cleaned, clean_signal):
    return 10 * np.log10(np.nanvar(clean_signal) / np.nanvar(cleaned - clean_signal))


def make_eeg_with_blinks(rng, seconds=60, channel_count=8, fs=128):
    """Return the primaries, two eye channels that record the brain too, and the clean primaries."""
    sample_count = seconds * fs
    brain = lfilter([1], [1, -1.6, 0.8], rng.standard_normal((sample_count, 4)), axis=0)
    eeg = brain @ rng.uniform(0.2, 1, (4, channel_count + 2)) + rng.standard_normal((sample_count, channel_count + 2))
    onsets = np.zeros(sample_count)
    onsets[rng.choice(sample_count, seconds // 4)] = rng.uniform(100, 200, seconds // 4)
    blinks = np.convolve(onsets, np.hanning(fs // 3), "same")
    channels = eeg + np.outer(blinks, [-0.6, 0.3, *np.linspace(1, 0.1, channel_count)])
    return channels[:, 2:], channels[:, :2], eeg[:, 2:]


def make_crosstalk(rng, seconds=12, fs=8000):
    """Return two microphones of talkers who take turns, and each talker alone; both have shape (samples, 2)."""
    sample_count = seconds * fs
    is_first = np.arange(sample_count) // (3 * fs // 2) % 2 == 0
    talkers = lfilter([1], [1, -0.7], rng.standard_normal((2, sample_count))) * [is_first, ~is_first]
    responses = np.pad(0.03 * rng.standard_normal((2, 600)) * np.exp(-np.arange(600) / 120), ((0, 0), (30, 0)))
    responses[:, 29] = 0.25
    bleed = [fftconvolve(talker, response)[:sample_count] for talker, response in zip(talkers, responses, strict=True)]
    clean = talkers + 1e-3 * rng.standard_normal(talkers.shape)
    return (clean + bleed[::-1]).T, clean.T


def compute_total_snr_db(cleaned, clean_signal):
    """Return the ratio over all channels, ignoring each one's offset."""
    return 10 * np.log10(np.var(clean_signal, axis=0).sum() / np.var(cleaned - clean_signal, axis=0).sum())


def make_speech_like(rng, seconds=8, fs=AUDIO_RATE):
    """Return coloured noise, amplitude-modulated at a syllabic rate."""
    sample_count = int(seconds * fs)
    envelope = np.interp(
        np.arange(sample_count) / fs, np.arange(0, seconds + 1, 0.125), rng.random(8 * seconds + 8) ** 3
    )
    samples = envelope * lfilter([1], [1, -0.9], rng.standard_normal(sample_count))
    return samples / samples.std()


def make_impulse_response(rng, fs=AUDIO_RATE):
    path = rng.standard_normal(fs // 8) * np.exp(-50 * np.arange(fs // 8) / fs)
    path[0] = 8
    return path / np.linalg.norm(path)


def simulate_echo(x, path, lag=0):
    return np.roll(np.pad(fftconvolve(x, path), (0, abs(lag))), lag)[: len(x)]


def compute_erle_db(cleaned, echo, near_end=0):
    """Return the echo return loss enhancement over the final quarter."""
    last_quarter = slice(-len(echo) // 4, None)
    return 10 * np.log10(np.nanmean(echo[last_quarter] ** 2) / np.nanvar((cleaned - near_end)[last_quarter]))

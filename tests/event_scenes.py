"""Simulated heartbeats and triggered artefacts, with their ground truth."""

import numpy as np
from scipy import signal

FS = 250
# The (amplitude, delay, width) of each wave, with times in seconds.
NORMAL_WAVES = ((0.12, -0.17, 0.025), (-0.2, -0.025, 0.008), (1, 0, 0.01), (-0.3, 0.03, 0.01), (0.3, 0.27, 0.05))
ECTOPIC_WAVES = ((-1.3, 0, 0.03), (0.5, 0.07, 0.03), (0.4, 0.25, 0.06))
FETAL_WAVES = ((-0.5, -0.01, 0.005), (1, 0, 0.005), (-0.5, 0.01, 0.005))


def make_train(sample_count, times, shape, gains=None, half_width=500):
    """Return the sum of `shape`, a function of the lag in samples, at the fractional `times`."""
    train = np.zeros(sample_count)
    for time, gain in zip(times, np.ones(len(times)) if gains is None else gains, strict=True):
        indices = np.arange(max(int(time) - half_width, 0), min(int(time) + half_width, sample_count))
        train[indices] += gain * shape(indices - time)
    return train


def make_beat_shape(waves):
    return lambda lags: sum(size * np.exp(-0.5 * ((lags / FS - delay) / width) ** 2) for size, delay, width in waves)


def compute_ringing(lags):
    return np.exp(-np.maximum(lags, 0) / 60) * np.sin(0.5 * lags) * (1 + np.tanh(lags / 3)) / 2


def draw_beat_times(rng, sample_count, interval_seconds=0.85):
    intervals = interval_seconds * FS * (1 + 0.04 * rng.standard_normal(sample_count // 50))
    times = np.cumsum(intervals) - intervals[0] / 2
    return times[times < sample_count - 25]


def draw_ecg(rng, sample_count):
    """Return an ECG with unit R waves that vary by 10 %, and their times."""
    times = draw_beat_times(rng, sample_count)
    return make_train(sample_count, times, make_beat_shape(NORMAL_WAVES), rng.normal(1, 0.1, len(times)), FS), times


def draw_background(rng, *shape):
    """Return low-pass noise of unit variance."""
    noise = signal.lfilter([1], [1, -0.9], rng.standard_normal(shape), axis=0)
    return noise / noise.std()


def compute_snr_db(cleaned, clean):
    """Return the SNR over the finite samples, ignoring an offset. It is 0 dB for silence."""
    return 10 * np.log10(np.var(clean, axis=0).sum() / np.nanvar(cleaned - clean, axis=0).sum())

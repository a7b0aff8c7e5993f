"""A row of the table, and the measures that several rows share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import signal

type Method = Callable[[np.ndarray], np.ndarray]  # from the recording to the result


class Job(NamedTuple):
    name: str
    baseline_name: str
    samples: np.ndarray
    run_widrow: Method
    run_baseline: Method
    format_removal: Callable[[np.ndarray], str]  # of a method's result
    format_preservation: Callable[[Method], str] | None = None


def get_path(name: str) -> Path:
    return Path(os.environ["WIDROW_RECORDINGS"], name)


def filter_band(samples: np.ndarray, low_hz: float, high_hz: float, fs: float) -> np.ndarray:
    return signal.sosfiltfilt(signal.butter(3, (low_hz, high_hz), "bandpass", fs=fs, output="sos"), samples, axis=0)


def format_power_ratio(before: np.ndarray, after: np.ndarray) -> str:
    """Return the median over the columns of the ratio of variances."""
    return f"{np.median(10 * np.log10(before.var(axis=0) / after.var(axis=0))):.1f} dB"


def format_probe_gain(samples: np.ndarray, probe: np.ndarray, run: Method) -> str:
    """Return how much of a known signal, added to every channel, is in the output of the median channel."""
    probe = probe - probe.mean()
    change = run((samples.T + probe).T) - run(samples)
    return f"{np.median(np.real(probe.conj() @ change / np.vdot(probe, probe))):.0%}"


def make_pulse_train(sample_count: int, pulse: np.ndarray, mean_interval: float) -> np.ndarray:
    """Return copies of `pulse` at seeded intervals that vary by 20 %."""
    onsets = np.cumsum(np.random.default_rng(0).uniform(0.8, 1.2, sample_count) * mean_interval).astype(int)
    impulses = np.bincount(onsets[onsets < sample_count], minlength=sample_count)
    return signal.fftconvolve(impulses, pulse)[:sample_count]


def get_window_indices(centers: np.ndarray, half_width: int, sample_count: int) -> np.ndarray:
    """Return the indices of each complete window, with shape (windows, samples)."""
    centers = centers[(centers >= half_width) & (centers < sample_count - half_width)]
    return centers[:, np.newaxis] + np.arange(-half_width, half_width)

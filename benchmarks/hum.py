"""Benchmark hum removal against the best notch filter for each scene, and its speed against ZapLine.

The signal of interest is the EEGLAB tutorial recording, eeg/eeglab_data.fdt in the directory WIDROW_RECORDINGS. It is
low-pass filtered, which removes its own hum, and played 1.5 times as fast, so that it covers 50 and 60 Hz.
It needs meegkit.
"""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import numpy as np
from meegkit import dss
from scipy import signal

import widrow
from widrow.cpu import get_available_cpu_count

FS = 500  # Hz
SAMPLE_COUNT = 60 * FS
SCENE_COUNT = 10
NOTCH_WIDTHS_HZ = (0.2, 0.5, 1, 2, 4, 8, 12)

type Scene = tuple[np.ndarray, np.ndarray, list[float]]  # the signal of interest, the hum and its lines in Hz


def load_eeg() -> np.ndarray:
    path = Path(os.environ["WIDROW_RECORDINGS"], "eeg/eeglab_data.fdt")
    eeg = signal.sosfiltfilt(signal.cheby2(8, 40, 56, fs=128, output="sos"), np.fromfile(path, "<f4").reshape(-1, 32).T)
    eeg = signal.resample_poly(eeg.T - eeg.mean(axis=1), FS, 192)
    return eeg / eeg.std(axis=0) + 0.1 * np.random.default_rng(0).standard_normal(eeg.shape)


def make_hum(rng: np.random.Generator, sample_count: int, nominal: float) -> np.ndarray:
    """Return a fundamental and a third harmonic, which drift by 0.03 Hz and 15 %."""
    seconds = np.arange(sample_count) / FS
    drift, modulation = np.sin(np.outer(rng.uniform(0.2, 0.5, 2), seconds) + rng.uniform(0, 6, (2, 1)))
    phase = 2 * np.pi * np.cumsum(nominal + 0.03 * drift) / FS + rng.uniform(0, 6)
    return 2 * (1 + 0.15 * modulation) * (np.sin(phase) + 0.2 * np.sin(3 * phase + 1))


def make_scene(name: str, eeg: np.ndarray, rng: np.random.Generator) -> Scene:
    clean_signal = eeg[rng.integers(len(eeg) - SAMPLE_COUNT) :, rng.integers(32)][:SAMPLE_COUNT]
    hum, lines = make_hum(rng, SAMPLE_COUNT, 50), [50.0, 150.0]
    if name == "on and off":
        hum *= np.searchsorted(np.cumsum(rng.uniform(2, 8, 30)), np.arange(SAMPLE_COUNT) / FS) % 2
    elif name == "lost packets":
        lost_indices = rng.integers(SAMPLE_COUNT - 3, size=(20, 1)) + np.arange(3)
        clean_signal, hum = np.delete(clean_signal, lost_indices), np.delete(hum, lost_indices)
    elif name == "50 and 60 Hz":
        hum, lines = hum + make_hum(rng, SAMPLE_COUNT, 60), [*lines, 60.0, 180.0]
    return clean_signal, hum, lines


def measure_margin_db(scene: Scene, apply_notch: Callable[..., np.ndarray], *, live: bool) -> float:
    clean_signal, hum, lines = scene
    primary = clean_signal + hum
    cascades = ([np.concatenate(signal.iirnotch(f, f / width, FS)) for f in lines] for width in NOTCH_WIDTHS_HZ)
    notch_error = min(np.var(apply_notch(sections, primary) - clean_signal) for sections in cascades)
    error = np.var(widrow.cancel(primary, hum="auto", fs=FS, live=live).cleaned - clean_signal)
    return 10 * np.log10(notch_error / error)


def print_speed(eeg: np.ndarray) -> None:
    rng = np.random.default_rng(1)
    clean_signal = np.resize(np.hstack([eeg, eeg[::-1]]), (300 * FS, 64))
    primary = clean_signal + np.outer(make_hum(rng, len(clean_signal), 50), rng.normal(0.5, 0.2, 64))

    def run_zapline() -> np.ndarray:
        with contextlib.redirect_stdout(io.StringIO()):
            return dss.dss_line(primary, 50, FS, nremove=4, nfft=FS)[0]

    widrow_time, zapline_time = measure_min_times(
        lambda: widrow.cancel(primary, hum="auto", fs=FS), run_zapline, rounds=2
    )
    print(f"\n64 channels of 5 minutes: {widrow_time:.2f} s, {zapline_time / widrow_time:.2f} times as fast as ZapLine")
    canceller, chunks = widrow.Canceller(FS, hum="auto"), np.split(primary[:SAMPLE_COUNT], SAMPLE_COUNT // 10)
    (live_time,) = measure_min_times(lambda: [canceller.process(chunk) for chunk in chunks], rounds=1)
    print(f"live, in chunks of 20 ms: {live_time / 60:.1%} of one core")


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    get_available_cpu_count.cache_clear()
    eeg = load_eeg()
    print_row("dB less error: median (worst)", "offline", "live", is_header=True)
    for name in ("steady", "on and off", "lost packets", "50 and 60 Hz"):
        scenes = [make_scene(name, eeg, np.random.default_rng(seed)) for seed in range(SCENE_COUNT)]
        offline = [measure_margin_db(scene, signal.sosfiltfilt, live=False) for scene in scenes]
        live = [measure_margin_db(scene, signal.sosfilt, live=True) for scene in scenes]
        print_row(name, *(f"{np.median(margins):.1f} ({min(margins):.1f})" for margins in (offline, live)))
    print_speed(eeg)


if __name__ == "__main__":
    main()

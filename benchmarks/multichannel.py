"""Benchmark `cancel` on many channels against time-shift regression, and the command on an hour of stereo audio.

The EEG rows read eeg/eeglab_data.fdt, the EEGLAB tutorial data, from the directory WIDROW_RECORDINGS, if that is set.
It needs meegkit, and Linux.
"""

import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import numpy as np
import soundfile
from meegkit import tspca
from scipy import signal
from sklearn.decomposition import FastICA
from sklearn.exceptions import ConvergenceWarning

import widrow
from widrow.cpu import get_available_cpu_count

CHANNEL_COUNT = 64
SAMPLE_COUNT = 60_000
REFERENCE_COUNT = 3
TAP_COUNT = 4
EYE_CHANNELS = [1, 5]
AUDIO_FS = 48_000  # Hz
AUDIO_SECONDS = 3600


def make_colored_noise(rng: np.random.Generator, sample_count: int, channel_count: int) -> np.ndarray:
    return signal.lfilter([1], [1, -0.9], rng.standard_normal((sample_count, channel_count)), axis=0)


def add_interference(clean_signal: np.ndarray, drifting_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the primary and the references. The first `drifting_count` paths vary by 30 %."""
    rng = np.random.default_rng(1)
    references = make_colored_noise(rng, len(clean_signal), REFERENCE_COUNT)
    regressors = widrow.lag(references, TAP_COUNT).reshape(len(references), -1)
    interference = regressors @ rng.standard_normal((regressors.shape[1], clean_signal.shape[1]))
    interference[:, :drifting_count] *= 1 + 0.3 * np.sin(np.arange(len(references)) / 3000)[:, np.newaxis]
    return clean_signal + interference, references


def print_tsr_comparison(name: str, clean_signal: np.ndarray, drifting_count: int) -> None:
    primary, references = add_interference(clean_signal, drifting_count)
    calls = (
        lambda: widrow.cancel(primary, references, fs=500).cleaned,
        lambda: np.squeeze(tspca.tsr(primary.copy(), references.copy(), shifts=np.arange(-8, 9))[0]),
    )
    widrow_error, tsr_error = ((call() - clean_signal)[20:-20].var(axis=0).sum() for call in calls)
    widrow_time, tsr_time = measure_min_times(*calls, rounds=3)
    error_db = 10 * np.log10(tsr_error / widrow_error)
    print_row(name, f"{widrow_time:.2f} s", f"{tsr_time / widrow_time:.2f}x", f"{error_db:.1f} dB")


def print_ica_comparison(eeg: np.ndarray) -> None:
    """Time the removal of blinks from the unprocessed recording, whose channels 2 and 6 are beside the eyes."""
    primary, references = np.delete(eeg, EYE_CHANNELS, axis=1), eeg[:, EYE_CHANNELS]
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        widrow_time, ica_time = measure_min_times(
            lambda: widrow.cancel(primary, references, fs=128), lambda: FastICA(random_state=0).fit(eeg), rounds=2
        )
    print(f"\nEEG with eye channels: {widrow_time:.2f} s, {ica_time / widrow_time:.1f} times as fast as FastICA")


def print_scaling(clean_signal: np.ndarray, cpus: set[int]) -> None:
    """Print the wall time on one core divided by that on two."""
    call = partial(widrow.cancel, *add_interference(clean_signal, 6), fs=500)
    times = []
    for cpu_count in (1, 2):
        os.sched_setaffinity(0, sorted(cpus)[:cpu_count])
        get_available_cpu_count.cache_clear()
        times += measure_min_times(call, rounds=2, clock=time.perf_counter)
    print(f"\nsix paths drifting, two cores compared with one: {times[0] / times[1]:.2f}x")


def print_audio_comparison(directory: Path) -> None:
    rng = np.random.default_rng(0)
    input_path, output_path = directory / "input.wav", directory / "output.wav"
    with soundfile.SoundFile(input_path, "w", AUDIO_FS, 2) as file:
        for _ in range(AUDIO_SECONDS // 10):
            clean_signal, reference = 0.05 * rng.standard_normal((2, 10 * AUDIO_FS))
            file.write(np.column_stack([clean_signal + signal.lfilter([0.9, -0.5, 0.3], 1, reference), reference]))

    start = time.process_time()
    with soundfile.SoundFile(directory / "copy.wav", "w", AUDIO_FS, 2) as file:
        for block in soundfile.blocks(input_path, 2**16):
            file.write(block)
    copy_time = time.process_time() - start

    arguments = ["cancel", input_path, "--primary", "1", "--reference", "2", "-o", output_path]
    process = subprocess.Popen([sys.executable, "-m", "widrow", *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("widrow cancel failed")
    command_time = usage.ru_utime + usage.ru_stime
    print(
        f"an hour of 48 kHz stereo: {command_time:.0f} s, {command_time / copy_time:.1f} times a block copy, "
        f"in {usage.ru_maxrss / 1024:.0f} MB"
    )


def main() -> None:
    # First, while this process is small: a child's peak resident size starts at its parent's.
    with tempfile.TemporaryDirectory() as directory:
        print_audio_comparison(Path(directory))
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    noise = make_colored_noise(np.random.default_rng(0), SAMPLE_COUNT, CHANNEL_COUNT)
    print_row("64 channels", "time", "speed relative to tsr", "less error", is_header=True)
    print_tsr_comparison("fixed paths", noise, 0)
    print_tsr_comparison("six paths drifting", noise, 6)
    if recordings_directory := os.environ.get("WIDROW_RECORDINGS"):
        eeg = np.fromfile(Path(recordings_directory, "eeg/eeglab_data.fdt"), "<f4").reshape(-1, 32).astype(float)
        doubled = np.hstack([eeg, eeg[::-1]])
        print_tsr_comparison("real EEG", 2.3 * (doubled - doubled.mean(axis=0)) / doubled.std(axis=0), 0)
        print_ica_comparison(eeg)
    print_scaling(noise, cpus)


if __name__ == "__main__":
    main()

"""Time and peak memory of MNE objects and Parquet, over the same job on arrays: python benchmarks/interop.py [SECONDS]

Each job cancels two references from 32 channels. Memory is the growth of the peak resident set in a new process, in
copies of the data, and is measured on Linux only.
"""

import contextlib
import io
import multiprocessing
import re
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import mne
import numpy as np
import pandas as pd

import widrow
from widrow.cli import main

FS = 500
CHANNEL_COUNT = 32
EPOCH_LENGTH = 500
NAMES = [*(f"E{index}" for index in range(CHANNEL_COUNT)), "VEOG", "HEOG"]
CASES = ["Raw", "Raw, 5 % bad", "Epochs", "Parquet, widrow.read", "Parquet, widrow cancel"]

type Job = Callable[[], object]


def make_samples(seconds: int) -> np.ndarray:
    """Return a row for each of `NAMES`."""
    rng = np.random.default_rng(0)
    samples = 1e-5 * rng.standard_normal((len(NAMES), seconds * FS))
    samples[:CHANNEL_COUNT] += rng.uniform(-3, 3, (CHANNEL_COUNT, 2)) @ samples[CHANNEL_COUNT:]
    return samples


def make_object_jobs(case: str, samples: np.ndarray) -> tuple[Job, Job]:
    mne.set_log_level("error")
    info = mne.create_info(NAMES, FS, ["eeg"] * CHANNEL_COUNT + ["eog"] * 2)
    if case == "Epochs":
        samples = samples.reshape(len(NAMES), -1, EPOCH_LENGTH).swapaxes(0, 1).copy()
    instance = (mne.EpochsArray if case == "Epochs" else mne.io.RawArray)(samples, info)
    options = {"fs": FS, "axis": -1}
    if "bad" in case:
        instance.set_annotations(mne.Annotations(np.arange(10, instance.duration, 20), 1, "BAD_movement"))
    primary, reference = np.split(samples, [CHANNEL_COUNT], axis=-2)
    return lambda: widrow.cancel(instance, "eog"), lambda: widrow.cancel(primary, reference, **options)


def make_file_jobs(case: str, samples: np.ndarray, directory: Path) -> tuple[Job, Job]:
    """The job on arrays reads and writes a .npy file."""
    pd.DataFrame(samples.T, columns=NAMES).to_parquet(directory / "in.parquet")
    np.save(directory / "in.npy", np.ascontiguousarray(samples.T))

    def cancel_file(suffix: str) -> None:
        source, target = directory / f"in.{suffix}", directory / f"out.{suffix}"
        primary, reference = f"1-{CHANNEL_COUNT}", f"{CHANNEL_COUNT + 1}-{len(NAMES)}"
        if "read" in case:
            recording = widrow.read(source, fs=FS)
            recording[primary] = widrow.cancel(recording[primary], recording[reference], fs=FS).cleaned
            widrow.write(target, recording)
        else:
            with contextlib.redirect_stdout(io.StringIO()):
                assert not main(["cancel", str(source), "-r", reference, "--fs", str(FS), "-o", str(target), "--force"])

    return lambda: cancel_file("parquet"), lambda: cancel_file("npy")


def make_jobs(case: str, seconds: int, directory: Path) -> tuple[Job, Job]:
    """Return the job of `case`, and the same job on arrays."""
    samples = make_samples(seconds)
    return make_file_jobs(case, samples, directory) if "Parquet" in case else make_object_jobs(case, samples)


def read_memory_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure_copy_count(case: str, seconds: int, directory: Path, job_index: int) -> float:
    make_jobs(case, 30, directory)[job_index]()  # loads the libraries and the kernels
    job = make_jobs(case, seconds, directory)[job_index]
    if "pyarrow" in sys.modules:
        sys.modules["pyarrow"].default_memory_pool().release_unused()
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    initial_bytes = read_memory_bytes("VmRSS")
    job()
    return (read_memory_bytes("VmHWM") - initial_bytes) / (8 * len(NAMES) * seconds * FS)


def run_benchmark(seconds: int) -> None:
    print_row("Through", "Time (s)", "On arrays (s)", "Added time", "Copies", "On arrays", is_header=True)
    for case in CASES:
        with tempfile.TemporaryDirectory() as name:
            time, array_time = measure_min_times(*make_jobs(case, seconds, Path(name)), rounds=3)
            copy_counts = ["", ""]
            for index in range(2) if sys.platform == "linux" else ():
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    copy_counts[index] = f"{pool.apply(measure_copy_count, (case, seconds, Path(name), index)):.1f}"
        print_row(case, f"{time:.2f}", f"{array_time:.2f}", f"{time / array_time - 1:.0%}", *copy_counts)


if __name__ == "__main__":
    run_benchmark(int(sys.argv[1]) if len(sys.argv) > 1 else 1200)

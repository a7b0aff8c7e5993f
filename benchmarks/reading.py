"""Compare file I/O speed with each format's usual library: python benchmarks/reading.py [ROWS ...]"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import edfio
import numpy as np
import pandas as pd
import scipy.io
import soundfile

import widrow
from widrow.io.blocks import iter_block_slices
from widrow.io.formats import open_recording

COMPETITORS = {
    "wav": ("soundfile.read", soundfile.read),
    "edf": ("edfio.read_edf", lambda path: [signal.data for signal in edfio.read_edf(path).signals]),
    "npy": ("numpy.load", np.load),
    "npz": ("numpy.load", lambda path: dict(np.load(path))),
    "mat": ("scipy.io.loadmat", scipy.io.loadmat),
}


def print_comparison(operation: str, path: Path, widrow_call, competitor_name: str, competitor_call) -> None:
    widrow_time, baseline_time = measure_min_times(widrow_call, competitor_call, rounds=3)
    size_mb = path.stat().st_size / 1e6
    print_row(
        operation,
        f"{size_mb:.0f}",
        f"{widrow_time:.3f}",
        f"`{competitor_name}`",
        f"{baseline_time:.3f}",
        f"{widrow_time / baseline_time:.2f}",
    )


def read_blocks(path: Path) -> None:
    """Read in bounded memory, as the commands do."""
    with open_recording(path) as reader:
        for rows in iter_block_slices(*reader.shape):
            reader[rows]


def benchmark_csv(path: Path, recording: widrow.Recording) -> None:
    dataframe = pd.DataFrame(recording.data * 500, columns=list("abcdef"))
    dataframe.insert(0, "time", np.arange(len(dataframe)) / recording.fs)
    dated_dataframe = dataframe.assign(time=pd.date_range("2024", periods=len(dataframe), freq="4ms"), site="north")
    for name, table, float_format in (
        ("dates and text", dated_dataframe, "%.4f"),
        ("17 digits", dataframe, "%.17g"),
        ("4 decimals", dataframe, "%.4f"),
    ):
        table.to_csv(path, index=False, float_format=float_format)
        pandas_call = partial(pd.read_csv, path, parse_dates=["time"] if table is dated_dataframe else None)
        print_comparison(f"Read CSV, {name}", path, partial(widrow.read, path), "pandas.read_csv", pandas_call)
        print_comparison(
            f"Read CSV in blocks, {name}", path, partial(read_blocks, path), "pandas.read_csv", pandas_call
        )
    modified_recording = widrow.read(path)
    modified_recording.data *= 0.9
    for name, widrow_data, competitor_data in (
        ("4 decimals", modified_recording, dataframe.round(4)),
        ("17 digits", recording, dataframe),
    ):
        competitor_call = partial(competitor_data.to_csv, path, index=False)
        print_comparison(
            f"Write CSV, {name}", path, partial(widrow.write, path, widrow_data), "DataFrame.to_csv", competitor_call
        )


def main(row_counts: list[int]) -> None:
    print_row("Six channels", "MB", "widrow, s", "Competitor", "Competitor, s", "Ratio", is_header=True)
    with tempfile.TemporaryDirectory() as directory:
        for row_count in row_counts:
            recording = widrow.Recording(0.1 * np.random.default_rng(0).standard_normal((row_count, 6)), 250)
            benchmark_csv(Path(directory, "table.csv"), recording)
            for suffix, (name, competitor_call) in COMPETITORS.items():
                path = Path(directory, f"recording.{suffix}")
                # .npy files store no sampling rate.
                output_recording = widrow.Recording(recording.data) if suffix == "npy" else recording
                widrow.write(path, output_recording, sample_format="s16" if suffix == "wav" else None)
                print_comparison(
                    f"Read .{suffix}", path, partial(widrow.read, path), name, partial(competitor_call, path)
                )


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [400_000])

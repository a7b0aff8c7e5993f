"""Measure how the time and memory of `widrow apply` grow with the number of columns and of categories."""

import contextlib
import io
import tempfile
import tracemalloc
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import numpy as np
import pandas as pd

import widrow
from widrow.cli import main


def run_command(command_line: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert main(command_line.split()) == 0


def prepare_columns(column_count: int, row_count: int = 400) -> None:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.random((row_count, column_count)).round(3)).add_prefix("x")
    widrow.save(widrow.LinearNetwork().fit(frame, rng.random(row_count)), "model.json")
    frame.iloc[:, ::-1].to_csv("new.csv", index=False)


def prepare_categories(category_count: int, row_count: int = 500_000) -> None:
    rng = np.random.default_rng(0)
    categories = np.array([f"kind{index}" for index in range(category_count)])
    frame = pd.DataFrame({"kind": np.resize(categories, row_count), "x": rng.random(row_count).round(3)})
    frame[: 5 * category_count].assign(y=frame.x).to_csv("train.csv", index=False)
    run_command("train train.csv --target y -o model.json --force")
    frame.to_csv("new.csv", index=False)


def print_measurement(name: str) -> None:
    def apply_model() -> None:
        run_command("apply model.json new.csv -o out.csv --force")

    (seconds,) = measure_min_times(apply_model, rounds=2)
    tracemalloc.start()
    apply_model()
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print_row(name, f"{Path('new.csv').stat().st_size / 1e6:.1f}", f"{seconds:.2f}", f"{peak_bytes / 1e6:.0f}")


if __name__ == "__main__":
    print_row("widrow apply", "file (MB)", "CPU time (s)", "peak allocation (MB)", is_header=True)
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for count in (500, 5000):
            prepare_columns(count)
            print_measurement(f"{count:,} columns")
        for count in (30, 300):
            prepare_categories(count)
            print_measurement(f"{count} categories")

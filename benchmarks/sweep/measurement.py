"""Time warm calls in this process, and first calls in subprocesses that run this file."""

import contextlib
import io
import json
import os
import pickle
import re
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from case import BenchmarkCase, Call

SMALL_INPUT_BUDGET_DIVISOR = 20  # the small input's time budget is the large input's divided by this
MAX_RETIMED_BASELINE_RATIO = 3  # a baseline this many times slower than widrow is timed only once


class Measurement(NamedTuple):
    """The results for one case at one input size."""

    case: BenchmarkCase
    size: int
    warm_seconds: float
    time_ratio: float
    first_call_seconds: float | None = None
    peak_mib: float | None = None
    cold_call_seconds: float | None = None

    @property
    def is_largest(self) -> bool:
        return self.size == self.case.sizes[-1]

    @property
    def ratio_to_limit(self) -> float:
        return self.time_ratio / (self.case.baseline.max_time_ratio or 1)


def measure_case(
    case: BenchmarkCase, directory: Path, budget_seconds: float, *, quick: bool, cold: bool
) -> list[Measurement]:
    """Return a measurement for each size. Warm calls run first, which fills the kernel cache for the subprocesses."""
    rows = []
    size_directories = []
    for size in case.sizes[: 1 if quick else None]:
        size_directories.append(directory / str(size))
        with enter_quiet_directory(size_directories[-1]):
            arguments = case.make_inputs(size)
            if not quick:
                save_arguments(arguments)
            rows.append(
                measure_warm_calls(
                    case, size, arguments, budget_seconds if rows else budget_seconds / SMALL_INPUT_BUDGET_DIVISOR
                )
            )
    if quick:
        return rows
    rows = [
        row._replace(**metrics) for row, metrics in zip(rows, measure_first_calls(case, size_directories), strict=True)
    ]
    if cold:
        cold_metrics = measure_first_calls(case, size_directories, cold=True)
        rows = [
            row._replace(cold_call_seconds=metrics["first_call_seconds"])
            for row, metrics in zip(rows, cold_metrics, strict=True)
        ]
    return rows


@contextlib.contextmanager
def enter_quiet_directory(directory: Path) -> Iterator[None]:
    """Change to `directory`, because cases use relative paths, and suppress stdout and warnings."""
    directory.mkdir(exist_ok=True)
    with contextlib.chdir(directory), contextlib.redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def time_call(call: Call, arguments: tuple[Any, ...]) -> float:
    """Return the wall-clock time in seconds, because some cases use threads or the disk."""
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure_warm_calls(
    case: BenchmarkCase, size: int, arguments: tuple[Any, ...], budget_seconds: float
) -> Measurement:
    """Measure the minimum times of widrow and the baseline, interleaved: twice, then until `budget_seconds` elapse."""
    baseline_size = min(size, case.baseline.max_size or size)
    baseline_arguments = arguments if baseline_size == size else case.make_inputs(baseline_size)
    if size == case.sizes[0]:  # warm up imports and compilation, which the large input mostly reuses
        case.call(*arguments)
        case.baseline.call(*baseline_arguments)
    deadline = time.perf_counter() + budget_seconds
    widrow_time = time_call(case.call, arguments)
    baseline_time = time_call(case.baseline.call, baseline_arguments)
    while True:
        widrow_time = min(widrow_time, time_call(case.call, arguments))
        if (
            case.baseline.max_time_ratio
            and baseline_time * size / baseline_size < MAX_RETIMED_BASELINE_RATIO * widrow_time
        ):
            baseline_time = min(baseline_time, time_call(case.baseline.call, baseline_arguments))
        if time.perf_counter() > deadline:
            break
    return Measurement(case, size, widrow_time, widrow_time / (baseline_time * size / baseline_size))


def measure_first_calls(
    case: BenchmarkCase, size_directories: list[Path], *, cold: bool = False
) -> list[dict[str, float]]:
    """Run one subprocess per input size, concurrently, and return their metrics."""
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, case.name, size_directory],
            stdout=subprocess.PIPE,
            env=os.environ | ({"NUMBA_CACHE_DIR": str(size_directory / "kernels")} if cold else {}),
        )
        for size_directory in size_directories
    ]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise RuntimeError(f"{case.name} failed in a new process")
    return [json.loads(output) for output in outputs]


def save_arguments(arguments: tuple[Any, ...]) -> None:
    """Pickle the arrays out of band, so that reading them is not timed but the objects' imports are."""
    arrays: list[pickle.PickleBuffer] = []
    objects = pickle.dumps(arguments, protocol=5, buffer_callback=arrays.append)
    with Path("arguments.pickle").open("wb") as file:
        pickle.dump((objects, [pickle.PickleBuffer(array.raw()) for array in arrays]), file, protocol=5)


def read_memory_mib(field: str) -> float:
    """Return `field` of /proc/self/status in MiB. `ru_maxrss` is unsuitable: it is inherited from the parent."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_first_call(name: str, directory: str) -> dict[str, float]:
    from cases import CASES

    (case,) = (case for case in CASES if case.name == name)
    with enter_quiet_directory(Path(directory)), Path("arguments.pickle").open("rb") as file:
        objects, arrays = pickle.load(file)
        initial_rss_mib = read_memory_mib("VmRSS")
        seconds = time_call(lambda: case.call(*pickle.loads(objects, buffers=arrays)), ())
    return {"first_call_seconds": seconds, "peak_mib": read_memory_mib("VmHWM") - initial_rss_mib}


if __name__ == "__main__":
    print(json.dumps(measure_first_call(*sys.argv[1:])))

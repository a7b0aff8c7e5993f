"""Timing and table helpers. Import this module before NumPy, so that BLAS uses one thread."""

import os
import time
from collections.abc import Callable

for _variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ[_variable] = "1"


def measure_min_times(
    *calls: Callable[[], object], rounds: int = 7, clock: Callable[[], float] = time.process_time
) -> list[float]:
    """Return each call's minimum time in seconds (CPU time by default) over interleaved rounds, after a warm-up."""
    min_times = [float("inf")] * len(calls)
    for round_index in range(rounds + 1):
        for index, call in enumerate(calls):
            start = clock()
            call()
            if round_index > 0:
                min_times[index] = min(min_times[index], clock() - start)
    return min_times


def measure_speedup(widrow_call: Callable[[], object], baseline_call: Callable[[], object], rounds: int = 7) -> float:
    """Return the baseline's time divided by widrow's time."""
    widrow_time, baseline_time = measure_min_times(widrow_call, baseline_call, rounds=rounds)
    return baseline_time / widrow_time


def print_row(*cells: object, is_header: bool = False) -> None:
    """Print one row of a Markdown table, followed by the separator row if `is_header`."""
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
    if is_header:
        print("|---" * len(cells) + "|", flush=True)

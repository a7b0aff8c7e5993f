"""Compare widrow's defaults with each field's method on public recordings, on one core.

WIDROW_RECORDINGS names their directory; docs/results.md lists the files. It needs Linux, the `test` extra, meegkit, and
the packages that benchmarks/calls.py needs.
"""

import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the other benchmarks

from timing import print_row

# isort: split
import audio
import brain
import heart
import numpy as np
import radio
from job import Method

MAX_REPEATED_SECONDS = 15
JOB_FACTORIES = (
    brain.make_eye_job,
    brain.make_neuropil_job,
    heart.make_emg_job,
    brain.make_meg_job,
    brain.make_fnirs_job,
    heart.make_chest_lead_job,
    heart.make_abdominal_job,
    brain.make_hum_job,
    audio.make_call_job,
    radio.make_full_duplex_job,
    radio.make_amplifier_job,
    radio.make_satellite_job,
)


def run_timed(run: Method, samples: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the output and the best CPU time of three calls. A slow call, which the probes have warmed, runs once."""
    times = []
    while len(times) < 3 and min(times, default=0) < MAX_REPEATED_SECONDS:
        start = time.process_time()
        output = run(samples)
        times.append(time.process_time() - start)
    return output, min(times)


def format_seconds(seconds: float) -> str:
    return f"{seconds:.2g} s" if seconds >= 0.1 else f"{1000 * seconds:.2g} ms"


def main() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print_row("Job", "Field's method", "Interference removed", "Signal preserved", "Time", is_header=True)
    for make_job in JOB_FACTORIES:
        job = make_job()
        methods = job.run_widrow, job.run_baseline
        preservations = list(map(job.format_preservation, methods)) if job.format_preservation else ["n/a"]
        outputs, times = zip(*(run_timed(run, job.samples) for run in methods), strict=True)
        columns = map(job.format_removal, outputs), preservations, map(format_seconds, times)
        print_row(job.name, job.baseline_name, *(" / ".join(column) for column in columns))


if __name__ == "__main__":
    main()

"""Benchmark the test for a nonlinear path on linear signals, and the cancellation of a clipped path."""

from functools import partial

from timing import measure_min_times, print_row

# isort: split
import numpy as np
from scipy import signal

import widrow

# (name, samples, channels, fs, live)
CASES = [
    ("64 channels", 60_000, 64, 1000, False),
    ("one channel", 21_600, 1, 360, False),
    ("one channel, live", 21_600, 1, 360, True),
    ("30 s of audio, live", 480_000, 1, 16_000, True),
]


def main() -> None:
    rng = np.random.default_rng(0)
    print_row("ms", "linear, `nonlinear=False`", "linear, default", "clipped, default", is_header=True)
    for name, sample_count, channel_count, fs, is_live in CASES:
        reference = signal.lfilter([0.5], [1, -0.85], rng.standard_normal(sample_count))
        clean_signals = 0.1 * rng.standard_normal((sample_count, channel_count))
        responses = rng.standard_normal((channel_count, 8))
        linear, clipped = (
            clean_signals + np.column_stack([signal.lfilter(taps, 1, source) for taps in responses])
            for source in (reference, reference.clip(-1, 1))
        )
        cancel = partial(widrow.cancel, reference=reference, fs=fs, live=is_live)
        times = measure_min_times(partial(cancel, linear, nonlinear=False), partial(cancel, linear))
        times += measure_min_times(partial(cancel, clipped), rounds=1)
        print_row(name, *(f"{1000 * seconds:.1f}" for seconds in times))


if __name__ == "__main__":
    main()

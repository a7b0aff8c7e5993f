"""Benchmark the default canceller's speed, and its error against textbook filters tuned on the ground truth.

The scenarios mix the MIT-BIH Arrhythmia and Noise Stress Test databases, read from the directory WIDROW_RECORDINGS
as mitdb/*.dat and nstdb/{EM,MA,BW}.mat.
"""

import itertools
import os
import resource
import time
from collections.abc import Iterator
from pathlib import Path

from timing import measure_min_times, measure_speedup, print_row

# isort: split
import numpy as np
import padasip
from scipy import io, signal

import widrow

FS = 360  # Hz
SAMPLE_COUNT = 21_600
SEED_COUNT = 10
WARMUP_SAMPLE_COUNT = 100  # discarded, to remove the start-up transient
LIVE_SETTLING_SECONDS = 2
LIVE_HIGHPASS_HZ = 0.5
SCENARIOS = "electrode motion", "baseline wander", "two references", "drift", "jump", "late reference", "mains"


def extract_random_segment(rng: np.random.Generator, samples: np.ndarray) -> np.ndarray:
    segment = samples[rng.integers(len(samples) - SAMPLE_COUNT - WARMUP_SAMPLE_COUNT) :][
        : SAMPLE_COUNT + WARMUP_SAMPLE_COUNT
    ].astype(float)
    return (segment - segment.mean()) / segment.std()


def make_scenario(scenario: str, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the primary, the references and the clean ECG. The interference is 6 dB above the ECG."""
    rng = np.random.default_rng(seed)
    directory = Path(os.environ["WIDROW_RECORDINGS"])
    normalized_time = np.linspace(0, 1, SAMPLE_COUNT + WARMUP_SAMPLE_COUNT)
    packed_bytes = np.fromfile(rng.choice(sorted(directory.glob("mitdb/*.dat"))), np.uint8).astype(int)
    ecg = signal.filtfilt(
        *signal.iirnotch(60, 20, FS), extract_random_segment(rng, packed_bytes[::3] + 256 * (packed_bytes[1::3] & 15))
    )
    record_names = {"electrode motion": ["EM"], "baseline wander": ["BW"], "two references": ["EM", "MA"]}.get(
        scenario, ["MA"]
    )
    noises = [
        extract_random_segment(rng, io.loadmat(directory / f"nstdb/{name}.mat")[name][:, 0]) for name in record_names
    ]

    def simulate_interference() -> np.ndarray:
        filtered_noises = [signal.lfilter(rng.standard_normal(10) * 0.7 ** np.arange(10), 1, noise) for noise in noises]
        return sum(segment / segment.std() for segment in filtered_noises)

    modulation = np.sin(9 * normalized_time + rng.uniform(0, 6))
    interference = simulate_interference()
    if scenario == "drift":
        interference += 0.3 * modulation * simulate_interference()
    elif scenario == "jump":
        interference = np.where(normalized_time < rng.uniform(0.3, 0.7), interference, simulate_interference())
    elif scenario == "late reference":
        noises = [np.roll(noises[0], 5)]
    elif scenario == "mains":
        phase = 2 * np.pi * np.cumsum(50 + 0.05 * modulation) / FS
        noises = [np.sin(phase)]
        interference = (1 + 0.2 * np.cos(7 * normalized_time)) * np.sin(phase + rng.uniform(0, 6))
    references = np.column_stack(noises) + 3e-4 * rng.standard_normal((len(ecg), len(noises)))
    return (
        (ecg + 2 * interference / interference.std())[WARMUP_SAMPLE_COUNT:],
        references[WARMUP_SAMPLE_COUNT:],
        ecg[WARMUP_SAMPLE_COUNT:],
    )


def compute_error_db(cleaned: np.ndarray, ecg: np.ndarray, *, live: bool) -> float:
    """Return the error variance in dB.

    If `live`, exclude the settling time and errors below LIVE_HIGHPASS_HZ: a causal filter cannot know the DC offsets.
    """
    error = cleaned - ecg
    if live:
        highpass = signal.butter(2, LIVE_HIGHPASS_HZ, "high", fs=FS, output="sos")
        error = signal.sosfiltfilt(highpass, error[LIVE_SETTLING_SECONDS * FS :])
    return 10 * np.log10(error.var())


def run_textbook_filters(primary: np.ndarray, references: np.ndarray, *, live: bool) -> Iterator[np.ndarray]:
    taps_and_ahead = [(taps, 0) for taps in (1, 2, 4, 8, 16)]
    if not live:
        taps_and_ahead.append((16, 8))
    for taps, ahead in taps_and_ahead:
        x = np.roll(references, -ahead, axis=0)
        for mu in (3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3):
            yield widrow.NLMS(taps, mu, eps=taps, bias=True, safeguards=False).adapt(x, primary)[1]
        for forgetting, delta in itertools.product((0.99, 0.997, 0.999, 0.9997, 1), (1, 100)):
            yield widrow.RLS(taps, forgetting, delta=delta, bias=live).adapt(x, primary)[1]
        if not live:
            regressors = widrow.lag(x, taps).reshape(len(x), -1)
            yield primary - regressors @ np.linalg.lstsq(regressors, primary)[0]


def compute_margin_db(scenario: str, seed: int, *, live: bool) -> float:
    primary, references, ecg = make_scenario(scenario, seed)
    result = widrow.cancel(primary, references, fs=FS, live=live)
    baseline_outputs = run_textbook_filters(primary, references, live=live)
    return min(compute_error_db(output, ecg, live=live) for output in baseline_outputs) - compute_error_db(
        result.cleaned, ecg, live=live
    )


def print_quality_table() -> None:
    def format_margins(scenario: str, **options: bool) -> str:
        margins_db = [compute_margin_db(scenario, seed, **options) for seed in range(SEED_COUNT)]
        return f"{np.median(margins_db):.1f} ({min(margins_db):.1f})"

    print_row("dB less error: median (worst)", "offline", "live", is_header=True)
    for scenario in SCENARIOS:
        print_row(
            scenario,
            format_margins(scenario, live=False),
            "" if scenario == "late reference" else format_margins(scenario, live=True),
        )


def print_speed_table() -> None:
    print_row("job", "measured", is_header=True)
    for scenario in ("electrode motion", "drift"):
        primary, references, _ = make_scenario(scenario, 0)
        regressors = widrow.lag(references[:, 0], 16)
        ratio = measure_speedup(
            lambda primary=primary, references=references: widrow.cancel(primary, references, fs=FS),
            lambda primary=primary, regressors=regressors: padasip.filters.FilterRLS(16, mu=0.999, w="zeros").run(
                primary, regressors
            ),
            rounds=3,
        )
        print_row(
            f"a minute of ECG ({scenario}), compared with one 16-tap RLS pass of padasip", f"{ratio:.1f}x as fast"
        )

    rng = np.random.default_rng(0)
    eog = signal.lfilter([1], [1, -0.98], rng.standard_normal((300_000, 3)), axis=0)
    eeg = signal.lfilter([1], [1, -0.9], rng.standard_normal((300_000, 64)), axis=0)
    eeg += eog @ rng.standard_normal((3, 64)) + np.roll(eog, 2, axis=0) @ rng.standard_normal((3, 64))
    start = time.perf_counter()
    widrow.cancel(eeg, eog, fs=500)
    wall_seconds = time.perf_counter() - start
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_row(
        "ten minutes of 64 channels at 500 Hz, 3 references", f"{wall_seconds:.0f} s, {peak_gib:.1f} GB peak memory"
    )
    canceller = widrow.Canceller(500)
    [elapsed_seconds] = measure_min_times(
        lambda: [canceller.process(eeg[k : k + 10], eog[k : k + 10]) for k in range(0, 5000, 10)], rounds=2
    )
    print_row("the same live, in chunks of 20 ms", f"{elapsed_seconds / 10:.0%} of one core")


if __name__ == "__main__":
    print_speed_table()
    print()
    print_quality_table()

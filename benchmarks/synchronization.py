"""Measure what synchronisation adds to the equaliser's time, on a 16-QAM link.

Each figure is the time with synchronisation divided by that of `synchronize=False` on a link without offsets.
"""

import copy
import math

import numpy as np
from scipy import interpolate, signal
from timing import measure_min_times, print_row

import widrow

SYMBOL_COUNT = 400_000
ACQUISITION_SYMBOLS = 20_000
OVERSAMPLING = 8
# Samples per symbol, clock offset in ppm, and total carrier sweep in cycles per symbol.
LINKS = (2, 0, 0), (2, 3000, 0), (2, 3000, 0.1), (3.3, 0, 0), (4, 3000, 0.1)


def simulate_link(samples_per_symbol: float, ppm: float, sweep: float) -> np.ndarray:
    """Return band-limited pulses with the given offsets, and noise."""
    rng = np.random.default_rng(0)
    symbols = rng.choice([-3, -1, 1, 3], (SYMBOL_COUNT, 2)) @ [1, 1j]
    waveform = signal.upfirdn(OVERSAMPLING * signal.firwin(65, 1.1 / OVERSAMPLING), symbols, OVERSAMPLING)
    times = np.arange(0, SYMBOL_COUNT, (1 + 1e-6 * ppm) / samples_per_symbol)
    samples = interpolate.CubicSpline(np.arange(len(waveform)) / OVERSAMPLING, waveform)(times)
    samples *= np.exp(1j * np.pi * sweep * times**2 / SYMBOL_COUNT)
    return (samples + 0.1 * rng.standard_normal((len(samples), 2)) @ [1, 1j]).astype(np.complex64)


def make_calls(received: np.ndarray, samples_per_symbol: float, *, synchronize: bool) -> list:
    """Return calls of `equalize`, of a new `Equalizer`, and of one that is already locked."""
    options = {"samples_per_symbol": samples_per_symbol, "synchronize": synchronize}
    split_index = round(ACQUISITION_SYMBOLS * samples_per_symbol)
    locked_equalizer = widrow.Equalizer("16qam", **options)
    locked_equalizer.process(received[:split_index])

    def run_offline() -> None:
        assert widrow.equalize(received, "16qam", **options).locked

    def run_live(equalizer: widrow.Equalizer, samples: np.ndarray) -> None:
        equalizer.process(samples)
        assert len(equalizer.bursts) == 1

    return [
        run_offline,
        lambda: run_live(widrow.Equalizer("16qam", **options), received),
        lambda: run_live(copy.deepcopy(locked_equalizer), received[split_index:]),
    ]


if __name__ == "__main__":
    print_row("Samples per symbol", "ppm", "Sweep", "`equalize`", "`Equalizer`", "once locked", is_header=True)
    for link in LINKS:
        integer_rate = math.ceil(link[0])
        calls = make_calls(simulate_link(*link), link[0], synchronize=True)
        baselines = make_calls(simulate_link(integer_rate, 0, 0), integer_rate, synchronize=False)
        ratios = (np.divide(*measure_min_times(*pair, rounds=3)) for pair in zip(calls, baselines, strict=True))
        print_row(*link, *(f"{ratio:.2f}" for ratio in ratios))

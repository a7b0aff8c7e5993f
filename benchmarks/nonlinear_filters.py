"""Time `Volterra` and `KernelRLS` against the same recursion in NumPy, and `predict` with and without `nonlinear`."""

from functools import partial

from timing import measure_min_times, print_row

# isort: split
import numpy as np
from scipy.signal import lfilter

import widrow
from widrow.basis.fourier import draw_fourier_parameters

SAMPLE_COUNT = 10_000
FORGETTING = 0.9995
DELTA = 0.1
WIDTH = 3.0


def run_numpy_rls(terms: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Return the errors of RLS, one sample at a time, with the matrix updated in place."""
    weights = np.zeros(terms.shape[1])
    inverse_correlation = np.eye(len(weights)) / DELTA
    errors = np.empty(len(d))
    for n, row in enumerate(terms):
        gain = inverse_correlation @ row
        denominator = FORGETTING + row @ gain
        errors[n] = d[n] - weights @ row
        weights += gain * (errors[n] / denominator)
        gain /= denominator**0.5  # so that the update is exactly symmetric
        inverse_correlation -= np.outer(gain, gain)
        inverse_correlation *= 1 / FORGETTING
    return errors


def run_numpy_filter(prototype: widrow.Filter, x: np.ndarray, d: np.ndarray) -> np.ndarray:
    """Expand the whole signal at once, which is NumPy's fastest way, and run the recursion."""
    rows = widrow.lag(x, prototype.taps)
    if isinstance(prototype, widrow.Volterra):
        return run_numpy_rls(np.column_stack([rows[:, term].prod(axis=1) for term in prototype.terms]), d)
    frequencies, phases = draw_fourier_parameters(prototype.taps, prototype.features)
    return run_numpy_rls(np.hstack([rows, np.cos(2 * np.pi * (rows / WIDTH @ frequencies[0] + phases))]), d)


def run_widrow_filter(adaptive_filter: widrow.Filter, x: np.ndarray, d: np.ndarray) -> np.ndarray:
    adaptive_filter.reset()
    return adaptive_filter.adapt(x, d)[1]


def print_filter_times() -> None:
    rng = np.random.default_rng(0)
    x = rng.standard_normal(SAMPLE_COUNT)
    d = np.tanh(lfilter([1, 0.5, -0.2], 1, x)) + 0.01 * rng.standard_normal(SAMPLE_COUNT)
    settings = {"forgetting": FORGETTING, "delta": DELTA, "safeguards": False}
    filters = [widrow.Volterra(taps, **settings) for taps in (3, 5, 8, 32)]
    filters += [widrow.KernelRLS(10, features, width=WIDTH, **settings) for features in (32, 128, 300)]
    print_row("Filter", "Taps", "Weights", "µs per sample", "NumPy", "Speed-up", is_header=True)
    for adaptive_filter in filters:
        calls = [partial(run, adaptive_filter, x, d) for run in (run_widrow_filter, run_numpy_filter)]
        np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-6)
        widrow_time, numpy_time = measure_min_times(*calls, rounds=3)
        sizes = adaptive_filter.taps, len(adaptive_filter.weights)
        times = (f"{1e6 * time / SAMPLE_COUNT:.2f}" for time in (widrow_time, numpy_time))
        print_row(type(adaptive_filter).__name__, *sizes, *times, f"{numpy_time / widrow_time:.1f}")


def simulate_logistic_map(sample_count: int) -> np.ndarray:
    values = [0.3]
    for _ in range(sample_count - 1):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    return np.array(values)


def print_prediction_times() -> None:
    print_row("`predict`", "Samples", "Default (ms)", "`nonlinear=False` (ms)", "Ratio", is_header=True)
    for sample_count in (4000, 100_000):
        noise = np.random.default_rng(0).standard_normal(sample_count)
        linear, chaotic = lfilter([1], [1, -1.5, 0.8], noise), simulate_logistic_map(sample_count) + 0.003 * noise
        for name, series in (("linear", linear), ("chaotic", chaotic)):
            calls = [partial(widrow.predict, series, nonlinear=nonlinear) for nonlinear in (None, False)]
            times = measure_min_times(*calls, rounds=2)
            print_row(name, f"{sample_count:,}", *(f"{1e3 * time:.0f}" for time in times), f"{times[0] / times[1]:.2f}")


if __name__ == "__main__":
    print_filter_times()
    print()
    print_prediction_times()

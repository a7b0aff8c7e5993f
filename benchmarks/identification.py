"""Compare `identify` with a least-squares memory polynomial and with an output-error fit by SciPy."""

from timing import measure_speedup, print_row  # isort: skip

import numpy as np
from scipy import optimize, signal

import widrow

NOISE_LEVEL = 0.1  # relative to the output of the resonant system
MAX_SEARCHED_POLE_COUNT = 6
MAX_EVALUATION_COUNT = 100  # of the residual; SciPy converges slowly when the order is too high


def compute_snr_db(output: np.ndarray, expected: np.ndarray) -> float:
    """Return the SNR without the ends, where the baselines' shifted signals wrap around."""
    return 10 * np.log10(expected.var() / np.mean(np.abs(output - expected)[50:-50] ** 2))


def simulate_amplifier(rng: np.random.Generator, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a band-limited input, and its output after a filter, a compressing curve and another filter."""
    x = signal.lfilter(signal.firwin(101, 0.3), 1, rng.standard_normal((sample_count, 2)) @ [1, 1j])
    filtered = signal.lfilter([1, 0.2j, -0.05], 1, x)
    power = np.abs(filtered) ** 2
    return x, signal.lfilter([1, -0.1 + 0.1j], 1, filtered * np.exp(0.1j * power) / np.sqrt(1 + 0.3 * power))


def build_memory_polynomial(x: np.ndarray) -> np.ndarray:
    """Return the 112 regressors of a generalised memory polynomial (Morgan et al., 2006)."""
    envelope = np.abs(x)
    terms = [(x, range(-8, 24))]
    terms += [(x * envelope**power, range(-2, 6)) for power in range(1, 5)]
    terms += [(x * np.roll(envelope, lag) ** power, range(-1, 3)) for lag in (-2, -1, 1, 2) for power in (1, 2, 3)]
    return np.column_stack([np.roll(term, delay) for term, delays in terms for delay in delays])


def benchmark_amplifier(sample_count: int) -> None:
    rng = np.random.default_rng(0)
    (x, d), (x_test, d_test) = simulate_amplifier(rng, sample_count), simulate_amplifier(rng, 10_000)
    d += 0.005 * d.std() * (rng.standard_normal((sample_count, 2)) @ [1, 1j])

    def fit_baseline() -> np.ndarray:
        return np.linalg.lstsq(build_memory_polynomial(x)[50:-50], d[50:-50])[0]

    speedup = measure_speedup(lambda: widrow.identify(x, d, nonlinear=True), fit_baseline, rounds=3)
    outputs = widrow.identify(x, d, nonlinear=True).apply(x_test), build_memory_polynomial(x_test) @ fit_baseline()
    snr_texts = (f"{compute_snr_db(output, d_test):.1f}" for output in outputs)
    print_row("nonlinear=True", f"{sample_count:,}", f"{speedup:.1f}", *snr_texts)


def fit_output_error(x: np.ndarray, d: np.ndarray, pole_count: int) -> tuple[np.ndarray, np.ndarray, float]:
    """Return b, a and the BIC, from `scipy.optimize.least_squares` started at the equation-error solution."""
    regressors = np.hstack([widrow.lag(x, pole_count + 1), -widrow.lag(d, delays=range(1, pole_count + 1))])

    def split_parameters(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return parameters[: pole_count + 1], np.append(1, parameters[pole_count + 1 :])

    with np.errstate(all="ignore"):
        fit = optimize.least_squares(
            lambda parameters: signal.lfilter(*split_parameters(parameters), x) - d,
            np.linalg.lstsq(regressors, d)[0],
            method="lm",
            max_nfev=MAX_EVALUATION_COUNT,
        )
    return *split_parameters(fit.x), len(x) * np.log(fit.cost) + len(fit.x) * np.log(len(x))


def benchmark_poles(sample_count: int, poles: int | str) -> None:
    """Time five systems with two resonances together, and report the median SNR."""
    records = []
    for rng in map(np.random.default_rng, range(5)):
        roots = rng.uniform([0.99, 0.9], [0.997, 0.97]) * np.exp(1j * rng.uniform([0.05, 0.5], [0.3, 1.5]))
        system = rng.standard_normal(3), np.poly([*roots, *roots.conj()]).real
        x, noise = rng.standard_normal((2, sample_count))
        clean = signal.lfilter(*system, x)
        records.append((x, clean + NOISE_LEVEL * clean.std() * noise, clean))
    orders = range(1, MAX_SEARCHED_POLE_COUNT + 1) if poles == "auto" else [poles]

    def fit_widrow() -> list[tuple[np.ndarray, np.ndarray]]:
        return [(model.b, model.a) for model in (widrow.identify(x, d, poles=poles) for x, d, _ in records)]

    def fit_baseline() -> list[tuple[np.ndarray, np.ndarray]]:
        return [
            min((fit_output_error(x, d, order) for order in orders), key=lambda fit: fit[2])[:2] for x, d, _ in records
        ]

    speedup = measure_speedup(fit_widrow, fit_baseline, rounds=2)
    snrs = (
        [compute_snr_db(signal.lfilter(*model, x), clean) for model, (x, _, clean) in zip(fit(), records, strict=True)]
        for fit in (fit_widrow, fit_baseline)
    )
    print_row(f"poles={poles}", f"{sample_count:,}", f"{speedup:.1f}", *(f"{np.median(each):.1f}" for each in snrs))


if __name__ == "__main__":
    print_row("identify", "Samples", "x baseline", "SNR, dB", "Baseline's SNR, dB", is_header=True)
    for count in (20_000, 100_000):
        benchmark_amplifier(count)
    for count in (2000, 10_000):
        benchmark_poles(count, 4)
        benchmark_poles(count, "auto")

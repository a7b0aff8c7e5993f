"""Measure each filter's convergence time and steady-state error with default settings, for docs/choosing.md."""

from timing import print_row

# isort: split
import numpy as np
from scipy.signal import lfilter

import widrow

TAP_COUNT = 128
SAMPLE_COUNT = 40_000
TRIAL_COUNT = 8
WINDOW_SAMPLES = 50
COLORED_INPUT_POLE = 0.95
SPARSE_TAP_COUNT = 4
DRIFT_PERIOD_SAMPLES = 100_000
OUTLIER_PROBABILITY = 0.01
OUTLIER_STD = 3
NOISE_STD = 10**-1.5
CONVERGED_MSE = 0.01  # relative to the power of the clean output
SCENARIOS = ("white", "coloured", "sparse", "drifting", "outliers")
FILTERS = {
    "NLMS": widrow.NLMS(TAP_COUNT),
    "NLMS(mu=0.1)": widrow.NLMS(TAP_COUNT, 0.1),
    'NLMS(shape="sign-error")': widrow.NLMS(TAP_COUNT, shape="sign-error"),
    'NLMS(shape="log-cosh")': widrow.NLMS(TAP_COUNT, shape="log-cosh"),
    'NLMS(shape="correntropy")': widrow.NLMS(TAP_COUNT, shape="correntropy"),
    "SetMembershipNLMS(bound=0.07)": widrow.SetMembershipNLMS(TAP_COUNT, bound=0.07),
}
CLASS_NAMES = ("GNGD", "ProportionateNLMS", "AffineProjection", "RLS", "LatticeRLS", "Kalman")
CLASS_NAMES += ("FrequencyDomainLMS", "FrequencyDomainKalman")
FILTERS |= {name: getattr(widrow, name)(TAP_COUNT) for name in CLASS_NAMES}


def simulate_trial(scenario: str, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the input, the path's output (unit power), and the noise (30 dB lower, except for outliers)."""
    rng = np.random.default_rng(seed)
    pole = COLORED_INPUT_POLE if scenario == "coloured" else 0.0
    x = lfilter([1], [1, -pole], rng.standard_normal(SAMPLE_COUNT))
    paths = rng.standard_normal((2, TAP_COUNT))
    if scenario == "sparse":
        paths[:, rng.permutation(TAP_COUNT)[SPARSE_TAP_COUNT:]] = 0
    angle = (
        2 * np.pi * np.arange(SAMPLE_COUNT) / DRIFT_PERIOD_SAMPLES if scenario == "drifting" else np.zeros(SAMPLE_COUNT)
    )
    clean = np.cos(angle) * lfilter(paths[0], 1, x) + np.sin(angle) * lfilter(paths[1], 1, x)
    noise_std = np.where(
        (rng.random(SAMPLE_COUNT) < OUTLIER_PROBABILITY) & (scenario == "outliers"), OUTLIER_STD, NOISE_STD
    )
    return x, clean / clean.std(), noise_std * rng.standard_normal(SAMPLE_COUNT)


def format_convergence(adaptive_filter: widrow.Filter, x: np.ndarray, clean: np.ndarray, noise: np.ndarray) -> str:
    output = widrow.Bank([adaptive_filter] * TRIAL_COUNT).adapt(x, clean + noise)[0]
    learning_curve = ((output - clean) ** 2).reshape(-1, WINDOW_SAMPLES * TRIAL_COUNT).mean(axis=1)
    is_converged = learning_curve < CONVERGED_MSE
    convergence_text = f"{WINDOW_SAMPLES * (np.argmax(is_converged) + 1):,}" if is_converged.any() else "never"
    return f"{convergence_text} / {10 * np.log10(learning_curve[-len(learning_curve) // 4 :].mean()):.0f}"


if __name__ == "__main__":
    signals = [
        np.stack([simulate_trial(scenario, seed) for seed in range(TRIAL_COUNT)], axis=-1) for scenario in SCENARIOS
    ]
    print_row("Filter", *(scenario.capitalize() for scenario in SCENARIOS), is_header=True)
    for name, adaptive_filter in FILTERS.items():
        print_row(f"`{name}`", *(format_convergence(adaptive_filter, *trials) for trials in signals))

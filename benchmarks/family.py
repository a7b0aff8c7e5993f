"""Compare the speed of every filter with NLMS and padasip, of banks and the lattice with C, and with liquid-dsp.

Needs gcc and libliquid-dev.
"""

import functools
import time
from collections.abc import Callable

from timing import measure_min_times, measure_speedup, print_row

# isort: split
import numpy as np
from filters import SETTINGS, generate_noise, run_c_filter
from padasip import filters as padasip_filters

import widrow

MU = 1e-4  # stable at every length here
TAP_COUNTS = (16, 256, 1024)


def make_shaped_lms_factory(shape: str) -> Callable[[int], widrow.Filter]:
    return functools.partial(widrow.LMS, mu=MU / 10, shape=shape)


def compute_custom_gain(error: float, energy: float, mu: float) -> float:
    return mu * error / (1 + energy)


FILTER_FACTORIES = {
    "NLMS": (widrow.NLMS, padasip_filters.FilterNLMS),
    "LMS": (functools.partial(widrow.LMS, mu=MU), padasip_filters.FilterLMS),
    "LMS, momentum": (functools.partial(widrow.LMS, mu=MU, momentum=0.5), None),
    "NLMS, leak": (functools.partial(widrow.NLMS, leak=1e-4), None),
    "sign-error": (make_shaped_lms_factory("sign-error"), None),
    "sign-data": (make_shaped_lms_factory("sign-data"), None),
    "sign-sign": (make_shaped_lms_factory("sign-sign"), padasip_filters.FilterSSLMS),
    "least-mean-fourth": (make_shaped_lms_factory("least-mean-fourth"), padasip_filters.FilterLMF),
    "log-cosh": (make_shaped_lms_factory("log-cosh"), padasip_filters.FilterLlncosh),
    "correntropy": (make_shaped_lms_factory("correntropy"), padasip_filters.FilterGMCC),
    "GNGD": (widrow.GNGD, padasip_filters.FilterGNGD),
    "VariableStepLMS": (
        functools.partial(widrow.VariableStepLMS, mu=MU, rho=1e-10),
        functools.partial(padasip_filters.FilterVSLMS_Mathews, ro=1e-10),
    ),
    "SetMembershipNLMS": (functools.partial(widrow.SetMembershipNLMS, bound=1), None),
    "CustomLMS": (functools.partial(widrow.CustomLMS, gain=compute_custom_gain, mu=0.5), None),
    "BlockLMS": (functools.partial(widrow.BlockLMS, mu=MU), None),
    "ProportionateNLMS": (widrow.ProportionateNLMS, None),
    "AffineProjection": (widrow.AffineProjection, functools.partial(padasip_filters.FilterAP, order=4)),
    "FilteredXLMS": (functools.partial(widrow.FilteredXLMS, secondary=[0, 0, 1, 0.5]), None),
    "RLS": (widrow.RLS, lambda taps, mu, w: padasip_filters.FilterRLS(taps, mu=0.999, w=w)),
    "LatticeRLS": (widrow.LatticeRLS, None),
    "Kalman": (widrow.Kalman, None),
    "FrequencyDomainLMS": (widrow.FrequencyDomainLMS, None),
    "FrequencyDomainKalman": (widrow.FrequencyDomainKalman, None),
}


def measure_seconds_per_sample(make_filter: Callable[[int], widrow.Filter], taps: int) -> float:
    cost_per_sample = taps**2 // 4 if make_filter in (widrow.RLS, widrow.Kalman) else taps
    x, d = generate_noise(min(200_000, 30_000_000 // cost_per_sample + 300))
    return measure_min_times(lambda: make_filter(taps).adapt(x, d))[0] / len(x)


def measure_padasip_seconds_per_sample(make_filter: Callable[..., padasip_filters.FilterLMS], taps: int) -> float:
    x, d = generate_noise(2000)
    regressors = widrow.lag(x, taps)
    return measure_min_times(lambda: make_filter(taps, mu=MU / 10, w="zeros").run(d, regressors), rounds=3)[0] / len(x)


def print_filter_table() -> None:
    headers = [f"time relative to NLMS, {taps} taps" for taps in TAP_COUNTS]
    print_row("filter", "ns per sample, 16 taps", *headers, "speedup over padasip, 16 taps", is_header=True)
    for name, (make_filter, make_competitor) in FILTER_FACTORIES.items():
        times = [measure_seconds_per_sample(make_filter, taps) for taps in TAP_COUNTS]
        ratios = [
            f"{seconds / measure_seconds_per_sample(widrow.NLMS, taps):.1f}"
            for seconds, taps in zip(times, TAP_COUNTS, strict=True)
        ]
        speedup_text = (
            f"{measure_padasip_seconds_per_sample(make_competitor, 16) / times[0]:.0f}" if make_competitor else ""
        )
        print_row(name, f"{times[0] * 1e9:.1f}", *ratios, speedup_text)
    print()


def measure_bank_speedup(dtype: str, threads: int) -> float:
    """Return the speedup over C in wall-clock time, because CPU time is summed over threads."""
    x, d = generate_noise(64 * 20_000, dtype).reshape(2, -1, 64)
    columns = list(zip(x.T.copy(), d.T.copy(), strict=True))
    filter_bank = widrow.Bank([widrow.NLMS(16, **SETTINGS["NLMS"])] * 64, threads=threads)
    calls = lambda: filter_bank.adapt(x, d), lambda: [run_c_filter("NLMS", 16, *pair) for pair in columns]
    widrow_time, baseline_time = measure_min_times(*calls, clock=time.perf_counter)
    return baseline_time / widrow_time


def measure_lattice_speedup(taps: int) -> float:
    x, d = generate_noise(8000)
    return measure_speedup(lambda: widrow.LatticeRLS(taps, 0.999).adapt(x, d), lambda: run_c_filter("RLS", taps, x, d))


def measure_liquid_speedup(name: str, taps: int, sample_count: int) -> float:
    x, _ = generate_noise(sample_count, "complex64")
    d = np.roll(x, 1) / 2
    assert np.abs(run_c_filter(name, taps, x, d, "liquid")[-50:]).max() < 0.1, "liquid-dsp did not converge"
    make_filter = functools.partial(getattr(widrow, name), taps, **SETTINGS[name])
    return measure_speedup(
        lambda: make_filter().adapt(x, d), lambda: run_c_filter(name, taps, x, d, "liquid"), rounds=3
    )


def print_c_comparison_table() -> None:
    print_row("compared with C", "ratio", is_header=True)
    for dtype in ("float32", "float64"):
        for threads in (1, 2):
            print_row(
                f"a bank of 64 NLMS, 16 taps, {dtype}, threads={threads}", f"{measure_bank_speedup(dtype, threads):.1f}"
            )
    for taps in (32, 128):
        print_row(f"LatticeRLS compared with RLS, {taps} taps", f"{measure_lattice_speedup(taps):.1f}")
    for name, taps, sample_count in (
        ("NLMS", 16, 200_000),
        ("NLMS", 256, 30_000),
        ("RLS", 8, 20_000),
        ("RLS", 32, 2000),
    ):
        print_row(
            f"complex64 {name} compared with liquid-dsp, {taps} taps",
            f"{measure_liquid_speedup(name, taps, sample_count):.1f}",
        )


if __name__ == "__main__":
    print_filter_table()
    print_c_comparison_table()

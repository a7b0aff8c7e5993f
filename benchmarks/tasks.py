"""Compare `identify` with NumPy's least squares, and `Equalizer` with liquid-dsp. Needs gcc and libliquid-dev."""

import ctypes
import functools
import resource
import subprocess
import tempfile
import time

from timing import measure_min_times, measure_speedup, print_row

# isort: split
import numpy as np

import widrow

# The entire loop is in C, with a minimal QPSK slicer. Unlike widrow, it has no carrier recovery loop.
LIQUID_C_SOURCE = """
#include <complex.h>
#include <math.h>
#include <liquid/liquid.h>

void equalize(float complex *x, float complex *transmitted, float complex *soft, long symbol_count, long taps) {
    eqlms_cccf equalizer = eqlms_cccf_create(0, taps);
    eqlms_cccf_set_bw(equalizer, 0.1f);
    for (long n = 0; n < symbol_count; n++) {
        eqlms_cccf_push(equalizer, x[n]);
        eqlms_cccf_execute(equalizer, soft + n);
        float complex d = CMPLXF(copysignf(M_SQRT1_2, crealf(soft[n])), copysignf(M_SQRT1_2, cimagf(soft[n])));
        eqlms_cccf_step(equalizer, n >= taps && n < 3000 ? transmitted[n - taps / 2] : d, soft[n]);
    }
    eqlms_cccf_destroy(equalizer);
}
"""


@functools.cache
def compile_liquid_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as directory:
        command = ["gcc", "-w", "-O3", "-march=native", "-fPIC", "-shared", "-xc", "-", "-lliquid"]
        subprocess.run([*command, "-o", f"{directory}/loop.so"], input=LIQUID_C_SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{directory}/loop.so")


def measure_liquid_speedups(taps: int, sample_count: int = 2**20) -> list[float]:
    """Return the speedup when locked, and from a cold start including acquisition."""
    rng = np.random.default_rng(0)
    transmitted = (rng.choice([-1, 1], (sample_count, 2)) @ [1, 1j] / np.sqrt(2)).astype(np.complex64)
    x = np.convolve(transmitted, [1, 0.3j, -0.1])[:sample_count] + 0.03 * rng.standard_normal((sample_count, 2)) @ [
        1,
        1j,
    ]
    x = x.astype(np.complex64)
    soft_symbols = np.empty(sample_count, np.complex64)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (x, transmitted, soft_symbols)]
    equalizer = widrow.Equalizer("qpsk", taps=taps)
    equalizer.process(x, transmitted[:300])
    locked_time, cold_start_time, baseline_time = measure_min_times(
        lambda: equalizer.process(x),
        lambda: widrow.Equalizer("qpsk", taps=taps).process(x, transmitted[:300]),
        lambda: compile_liquid_library().equalize(*pointers, ctypes.c_long(sample_count), ctypes.c_long(taps)),
        rounds=3,
    )
    assert equalizer.locked
    np.testing.assert_allclose(np.abs(soft_symbols[-1000:]), 1, atol=0.4)
    return [baseline_time / locked_time, baseline_time / cold_start_time]


def measure_lstsq_speedup(taps: int, sample_count: int = 100_000) -> float:
    x, d = np.random.default_rng(0).standard_normal((2, sample_count))
    calls = (lambda: widrow.identify(x, d, taps).weights, lambda: np.linalg.lstsq(widrow.lag(x, taps), d)[0])
    np.testing.assert_allclose(calls[0](), calls[1](), atol=1e-10)
    return measure_speedup(*calls, rounds=2)


def benchmark_long_identification() -> None:
    x, d = np.random.default_rng(0).standard_normal((2, 10_000_000))
    d += x
    widrow.identify(x[:100], d[:100], 2)
    start = time.process_time()
    widrow.identify(x, d, 4096)
    seconds = time.process_time() - start
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"identify, ten million samples, 4,096 taps: {seconds:.1f} s, {peak_mib:,.0f} MiB for the whole process\n")


if __name__ == "__main__":
    benchmark_long_identification()  # runs first, so that the process's peak memory measures only this call
    print_row("identify, taps", "x numpy.linalg.lstsq", is_header=True)
    for taps in (32, 256):
        print_row(taps, f"{measure_lstsq_speedup(taps):.0f}")
    print()
    print_row("Equalizer, taps", "x eqlms_cccf, locked", "from a cold start", is_header=True)
    for taps in (7, 15, 31, 63):
        print_row(taps, *(f"{ratio:.1f}" for ratio in measure_liquid_speedups(taps)))

"""Compare the filters' speed (public methods, safeguards enabled) with C and padasip. Needs gcc."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

from timing import measure_speedup, print_row

# isort: split
import numpy as np
import padasip

import widrow

C_TYPES = {"float32": "float", "float64": "double", "complex64": "float complex", "complex128": "double complex"}
SETTINGS = {"NLMS": {"mu": 0.5, "eps": 1.0}, "RLS": {"forgetting": 0.999, "delta": 1.0}}


@functools.cache
def compile_c_library(source_name: str, dtype: str) -> ctypes.CDLL:
    c_type = C_TYPES[dtype]
    flags = ["-O3", "-march=native", "-ffast-math", "-funroll-loops", "-fPIC"]
    flags += [f"-DSCALAR={c_type}", f"-DREAL={c_type.split()[0]}"]
    libraries = ["-lliquid"] if source_name == "liquid" else []
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(
            ["gcc", *flags, "-c", Path(__file__).resolve().with_name(f"{source_name}.c")], cwd=directory, check=True
        )
        # Linking with -ffast-math would disable denormals for the entire process, including widrow.
        subprocess.run(
            ["gcc", "-shared", f"{source_name}.o", "-o", f"{dtype}.so", *libraries], cwd=directory, check=True
        )
        return ctypes.CDLL(f"{directory}/{dtype}.so")


def run_c_filter(name: str, taps: int, x: np.ndarray, d: np.ndarray, source_name: str = "textbook") -> np.ndarray:
    arrays = np.pad(x, (taps - 1, 0)), d, np.zeros(taps, x.dtype), np.empty_like(d)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
    c_function = getattr(compile_c_library(source_name, x.dtype.name), name.lower())
    c_function(*pointers, ctypes.c_long(len(d)), ctypes.c_long(taps), *map(ctypes.c_double, SETTINGS[name].values()))
    return arrays[-1]


def generate_noise(sample_count: int, dtype: str = "float64") -> np.ndarray:
    real, imaginary = np.random.default_rng(0).standard_normal((2, 2, sample_count))
    return (real + 1j * imaginary if dtype.startswith("complex") else real).astype(dtype)


def measure_speedup_over_c(name: str, taps: int, dtype: str, sample_count: int) -> float:
    x, d = generate_noise(sample_count, dtype)
    make_filter = functools.partial(getattr(widrow, name), taps, **SETTINGS[name])
    widrow_errors = make_filter(safeguards=False).adapt(x[:1000], d[:1000])[1]
    np.testing.assert_allclose(widrow_errors, run_c_filter(name, taps, x[:1000], d[:1000]), atol=0.05)
    return measure_speedup(lambda: make_filter().adapt(x, d), lambda: run_c_filter(name, taps, x, d))


def print_full_array_table(name: str, tap_counts: tuple[int, ...], cost_exponent: int) -> None:
    print_row(f"{name} compared with C, taps", *tap_counts, "geometric mean", is_header=True)
    for dtype in C_TYPES:
        ratios = [
            measure_speedup_over_c(name, taps, dtype, min(400_000, 50_000_000 // taps**cost_exponent))
            for taps in tap_counts
        ]
        print_row(dtype, *(f"{ratio:.1f}" for ratio in [*ratios, np.exp(np.log(ratios).mean())]))
    print()


def print_small_call_table() -> None:
    x, d = generate_noise(160_000)
    nlms = widrow.NLMS(256)
    print_row("NLMS, small calls", "ratio", is_header=True)
    for chunk_size in (160, 441):
        ratio = measure_speedup(
            lambda chunk_size=chunk_size: [
                nlms.adapt(x[k : k + chunk_size], d[k : k + chunk_size]) for k in range(0, len(x), chunk_size)
            ],
            lambda: run_c_filter("NLMS", 256, x, d),
        )
        print_row(f"256 taps in chunks of {chunk_size}, compared with C in one call", f"{ratio:.1f}")
    widrow_filter = widrow.NLMS(16)
    competitor = padasip.filters.FilterNLMS(16, w="zeros")
    inputs, targets, regressors = x[:5000].tolist(), d[:5000].tolist(), widrow.lag(x[:5000], 16)
    ratio = measure_speedup(
        lambda: list(map(widrow_filter.update, inputs, targets, strict=True)),
        lambda: [
            (competitor.predict(regressor), competitor.adapt(target, regressor))
            for regressor, target in zip(regressors, targets, strict=True)
        ],
    )
    print_row("16 taps by `update`, compared with padasip", f"{ratio:.1f}")


if __name__ == "__main__":
    print_full_array_table("NLMS", (16, 23, 50, 128, 256, 1000, 4096), cost_exponent=1)
    print_full_array_table("RLS", (8, 13, 32, 128), cost_exponent=2)
    print_small_call_table()

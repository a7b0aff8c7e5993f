"""Conformance tests for every filter. To include a new class, add an entry to family.py."""

import copy
import pickle
import tracemalloc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pytest
from filters import references
from filters.family import (
    FAMILY_CASES,
    FAMILY_SCALE_INVARIANT_CLASSES,
    INDIRECT_FILTER_FACTORIES,
    NONLINEAR_FILTER_FACTORIES,
)
from filters.references import run_reference
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow

DTYPES = ["float32", "float64", "complex64", "complex128"]


class LayoutCase(NamedTuple):
    delays: Sequence[int]
    input_shape: tuple[int, ...]
    bias: bool


LAYOUTS = [
    LayoutCase(delays=[0], input_shape=(), bias=False),
    LayoutCase(delays=[0], input_shape=(19,), bias=True),
    LayoutCase(delays=range(1, 24), input_shape=(), bias=True),
    LayoutCase(delays=[7, 0, 3, 4], input_shape=(2,), bias=False),
    LayoutCase(delays=[*range(20), *range(300, 309)], input_shape=(3,), bias=True),
]
IMPULSE_RESPONSE = np.array([1, 0.5, -0.2, 0.1])
ALL_CASES = references.CORE_CASES | FAMILY_CASES
# Each variant takes seconds to compile, so only the plain algorithms run in all four types.
ALL_DTYPE_CASES = ["LMS", "NLMS", "RLS"]
TWO_DTYPE_CASES = [name for name in ALL_CASES if name not in ALL_DTYPE_CASES]
SCALE_INVARIANT_CLASSES = references.SCALE_INVARIANT_CLASSES + FAMILY_SCALE_INVARIANT_CLASSES
parametrize_reference_cases = pytest.mark.parametrize("case", ALL_CASES.values(), ids=ALL_CASES)
parametrize_default_filters = pytest.mark.parametrize("filter_class", SCALE_INVARIANT_CLASSES)
FILTER_FACTORIES = {name: case.make_filter for name, case in ALL_CASES.items()} | {
    f"default {filter_class.__name__}": filter_class for filter_class in SCALE_INVARIANT_CLASSES
}
FILTER_FACTORIES |= INDIRECT_FILTER_FACTORIES
parametrize_linear_filters = pytest.mark.parametrize(
    "make_filter", [*FILTER_FACTORIES.values()], ids=[*FILTER_FACTORIES]
)
FILTER_FACTORIES |= NONLINEAR_FILTER_FACTORIES
parametrize_all_filters = pytest.mark.parametrize("make_filter", FILTER_FACTORIES.values(), ids=FILTER_FACTORIES)


def parametrize_core_and_family(argument, core, family, values, family_values):
    """Parametrise `core` with all `values`, and `family` with `family_values` only.

    Each dtype and layout compiles a separate kernel, so the full product would be slow.
    """
    cases = [(name, value) for name in core for value in values] + [
        (name, value) for name in family for value in family_values
    ]
    return pytest.mark.parametrize(argument, cases)


def generate_noise(rng, shape, dtype="float64"):
    real, imaginary = rng.standard_normal((2, *np.atleast_1d(shape)))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def simulate_desired(rng, x):
    return lfilter(IMPULSE_RESPONSE, 1, x) + 0.036 * rng.standard_normal(len(x))


def compute_residual_db(error):
    return 10 * np.log10(np.mean(np.abs(error[-3000:]) ** 2) / (IMPULSE_RESPONSE @ IMPULSE_RESPONSE))


@parametrize_core_and_family("name, dtype", ALL_DTYPE_CASES, TWO_DTYPE_CASES, DTYPES, DTYPES[1:3])
def test_filter_matches_reference_for_each_dtype(name, dtype, rng):
    case = ALL_CASES[name]
    x, d = generate_noise(rng, (2, 1300), dtype)
    adaptive_filter = case.make_filter(37)
    output, error = adaptive_filter.adapt(x, d)
    reference_errors, weights = run_reference(case.make_update, x, d, range(37))
    tolerance = 3000 * np.finfo(dtype).eps * (1 if np.finfo(dtype).bits == 32 else 100)
    assert output.dtype == error.dtype == adaptive_filter.weights.dtype == dtype
    assert_allclose(error, reference_errors, atol=tolerance)
    assert_allclose(output, d - reference_errors, atol=tolerance)
    assert_allclose(adaptive_filter.weights, weights[-1], atol=tolerance)


@parametrize_core_and_family("name, layout", references.CORE_CASES, FAMILY_CASES, LAYOUTS, LAYOUTS[-1:])
def test_filter_matches_reference_for_each_layout(name, layout, rng):
    case = ALL_CASES[name]
    delays, input_shape, bias = layout
    x = generate_noise(rng, (1200, *input_shape))
    d = generate_noise(rng, (1200, 2))
    initial_weights = generate_noise(rng, (len(delays), *input_shape, 2))
    adaptive_filter = case.make_filter(delays=list(delays), bias=bias, weights=initial_weights, record_every=50)
    error = adaptive_filter.adapt(x, d)[1]
    assert adaptive_filter.weights.shape == initial_weights.shape
    for column in range(2):
        initial_column = np.append(initial_weights[..., column], [0] if bias else [])
        reference_errors, weights = run_reference(case.make_update, x, d[:, column], delays, bias, initial_column)
        recorded = adaptive_filter.recorded_weights[..., column].reshape(24, -1)
        assert_allclose(error[:, column], reference_errors, atol=1e-7)
        assert_allclose(recorded, weights[49::50, : recorded.shape[1]], atol=1e-7)
        assert_allclose(adaptive_filter.recorded_bias[:, column], weights[49::50, -1] if bias else 0, atol=1e-7)
        assert_allclose(adaptive_filter.bias[column], weights[-1, -1] if bias else 0, atol=1e-7)


@parametrize_reference_cases
def test_filter_skips_adaptation_on_non_finite_samples(case, rng):
    x, d = generate_noise(rng, (2, 1500))
    x[[100, 1020]] = np.nan
    x[400:450] = np.inf
    d[[0, 700]] = np.nan
    d[900:940] = np.nan
    assert_allclose(case.make_filter(21).adapt(x, d)[1], run_reference(case.make_update, x, d, range(21))[0], atol=1e-9)


@parametrize_all_filters
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(split_indices=st.lists(st.integers(0, 3000), max_size=8), seed=st.integers(0, 99))
def test_chunked_and_pickled_filter_matches_single_call(make_filter, split_indices, seed):
    rng = np.random.default_rng(seed)
    x = generate_noise(rng, 3000) * np.repeat([1e-3, 1, 0, 1, 0.01, 1], 500)
    d = simulate_desired(rng, x)
    x[rng.integers(3000)] = d[rng.integers(3000)] = np.nan
    single_call_filter, chunked_filter = make_filter(21), make_filter(21)
    chunk_errors = []
    for x_chunk, d_chunk in zip(np.split(x, sorted(split_indices)), np.split(d, sorted(split_indices)), strict=True):
        chunk_errors.append(chunked_filter.adapt(x_chunk, d_chunk)[1])
        chunked_filter = pickle.loads(pickle.dumps(chunked_filter)) if len(x_chunk) % 2 else chunked_filter
    assert_allclose(np.concatenate(chunk_errors), single_call_filter.adapt(x, d)[1], atol=1e-8)
    assert_allclose(chunked_filter.weights, single_call_filter.weights, atol=1e-8)


@parametrize_all_filters
@pytest.mark.parametrize("shape", [(), (2,)])
def test_update_matches_adapt(make_filter, shape, rng):
    x, d = generate_noise(rng, (2, 1100, *shape))
    per_sample_filter = make_filter(21)
    results = np.array(
        [
            per_sample_filter.update(x_sample, d_sample)
            for x_sample, d_sample in zip(x.tolist(), d.tolist(), strict=True)
        ]
    )
    assert_allclose(results.swapaxes(0, 1), make_filter(21).adapt(x, d), atol=1e-9)


@parametrize_linear_filters
def test_apply_convolves_with_impulse_response_and_preserves_state(make_filter, rng):
    x, d = generate_noise(rng, (2, 700))
    adaptive_filter = make_filter(21)
    adaptive_filter.adapt(x, d)
    filter_copy = copy.deepcopy(adaptive_filter)
    assert_allclose(adaptive_filter.apply(x), lfilter(adaptive_filter.impulse_response, 1, x), atol=1e-12)
    assert_allclose(adaptive_filter.adapt(x, d), filter_copy.adapt(x, d), atol=1e-9)


@parametrize_all_filters
def test_loaded_filter_resumes_with_same_output(make_filter, rng, tmp_path):
    x, d = generate_noise(rng, (2, 700))
    adaptive_filter = make_filter(21)
    adaptive_filter.adapt(x, d)
    widrow.save(adaptive_filter, tmp_path / "filter.json")
    assert_allclose(widrow.load(tmp_path / "filter.json").adapt(x, d), adaptive_filter.adapt(x, d), atol=1e-9)


@parametrize_all_filters
def test_reset_restores_initial_state(make_filter, rng):
    x, d = generate_noise(rng, (2, 700))
    adaptive_filter = make_filter(21, weights=generate_noise(rng, len(make_filter(21).weights)))
    expected = adaptive_filter.adapt(x, d)
    adaptive_filter.reset()
    assert_array_equal(adaptive_filter.adapt(x, d), expected)


@parametrize_all_filters
def test_adapt_accepts_read_only_integer_list_and_big_endian_input(make_filter, rng):
    counts = rng.integers(-3, 3, (700, 2)).astype(np.int16)
    counts.flags.writeable = False
    x, d = counts.T
    expected = make_filter(21).adapt(x.astype(float), d.astype(float))
    assert_array_equal(make_filter(21).adapt(x, d), expected)
    assert_array_equal(make_filter(21).adapt(x.tolist(), d.astype(">f8")), expected)


@parametrize_all_filters
def test_adapt_memory_overhead_is_independent_of_signal_length(make_filter, rng):
    x = rng.integers(-1, 2, 1_000_000, np.int8)
    make_filter(21).adapt(x[:10], x[:10])
    tracemalloc.start()
    make_filter(21).adapt(x, x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak - 2 * 8 * len(x) < 3e6


@parametrize_default_filters
@pytest.mark.parametrize("bias", [False, True])
def test_default_filter_is_scale_invariant(filter_class, bias, rng):
    x = generate_noise(rng, 8000)
    d = simulate_desired(rng, x) + (3 if bias else 0)
    expected = filter_class(21, bias=bias).adapt(x, d)[1]
    assert compute_residual_db(expected) < -25
    assert_allclose(filter_class(21, bias=bias).adapt(x * 1e-9, d * 3e4)[1] / 3e4, expected, atol=1e-7)


@pytest.mark.parametrize("filter_class", SCALE_INVARIANT_CLASSES)
def test_default_filter_identifies_complex_channel(filter_class, rng):
    symbols = rng.choice([1, -1, 1j, -1j], 8000).astype("complex64")
    adaptive_filter = filter_class(21)
    adaptive_filter.adapt(symbols, lfilter([1, 0.4 + 0.3j], 1, symbols).astype("complex64"))
    assert_allclose(adaptive_filter.weights[:3], [1, 0.4 + 0.3j, 0], atol=1e-3)


@parametrize_core_and_family(
    "filter_class, dtype", references.SCALE_INVARIANT_CLASSES, FAMILY_SCALE_INVARIANT_CLASSES, DTYPES[:2], ["float64"]
)
@pytest.mark.parametrize("disturbance", ["silence", "quiet segment", "quiet start", "fade-in", "tone", "spike"])
def test_default_filter_reconverges_without_burst_after_disturbance(filter_class, disturbance, dtype, rng):
    white = generate_noise(rng, 12_000)
    prefix = {
        "silence": [white, np.zeros(1_000_000)],
        "quiet segment": [white, 1e-4 * generate_noise(rng, 600_000)],
        "quiet start": [1e-4 * white],
        "fade-in": [white * np.geomspace(1e-12, 1, len(white))],
        "tone": [white, np.sin(0.3 * np.arange(300_000))],
        "spike": [white, [1e5], white[:30]],
    }[disturbance]
    x = np.concatenate([*prefix, white, white, white])
    d = simulate_desired(rng, x)
    d[-3 * len(white) :] *= -1
    error = filter_class(21).adapt(x.astype(dtype), d.astype(dtype))[1]
    assert np.abs(error).max() <= 2 * np.abs(d).max()
    assert compute_residual_db(error) < -25


@parametrize_all_filters
def test_adapt_rejects_changed_sample_shape(make_filter):
    adaptive_filter = make_filter(21)
    adaptive_filter.adapt([1.0], [1.0])
    with pytest.raises(widrow.WidrowError, match=r"shape \(2,\).*reset"):
        adaptive_filter.adapt([[1, 2]], [1])

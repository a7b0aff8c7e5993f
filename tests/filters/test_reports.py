"""Regression tests on inputs that users reported as failures in other libraries; see also test_conformance.py."""

from functools import partial

import numpy as np
import pytest
from filters.family import FAMILY_SCALE_INVARIANT_CLASSES
from filters.references import SCALE_INVARIANT_CLASSES
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow

IMPULSE_RESPONSE = [1, 0.5, -0.2]
parametrize_default_filters = pytest.mark.parametrize(
    "filter_class", SCALE_INVARIANT_CLASSES + FAMILY_SCALE_INVARIANT_CLASSES
)


def compute_attenuation_db(d, error):
    return 10 * np.log10(np.var(d[-4000:]) / np.var(error[-4000:]))


@parametrize_default_filters
def test_weights_match_impulse_response_in_delay_order(filter_class, rng):
    x = rng.standard_normal(8000)
    adaptive_filter = filter_class(21)
    adaptive_filter.adapt(x, lfilter(IMPULSE_RESPONSE, 1, x))
    assert_allclose(adaptive_filter.weights[:4], [*IMPULSE_RESPONSE, 0], atol=1e-3)


@parametrize_default_filters
def test_zero_reference_gives_error_equal_to_desired(filter_class):
    tone = np.sin(2 * np.pi * 700 / 48_000 * np.arange(5000))
    assert_array_equal(filter_class(21).adapt(np.zeros(5000), tone)[1], tone)


@parametrize_default_filters
def test_attenuation_is_equal_for_int16_and_scaled_input(filter_class, rng):
    x = np.round(3000 * rng.standard_normal(8000))
    d = np.round(lfilter(IMPULSE_RESPONSE, 1, x) + 100 * rng.standard_normal(8000))
    pairs = (x.astype(np.int16), d.astype(np.int16)), (1e-6 * x, 1e-6 * d), (3e4 * x, 3e4 * d)
    attenuations_db = [
        compute_attenuation_db(scaled_d, filter_class(21).adapt(scaled_x, scaled_d)[1]) for scaled_x, scaled_d in pairs
    ]
    assert min(attenuations_db) > 25
    assert np.ptp(attenuations_db) < 1e-3


@parametrize_default_filters
def test_filter_converges_on_speech_after_full_scale_tone_and_silence(filter_class, rng):
    envelope = 0.02 * np.abs(np.sin(np.pi * np.arange(48_000) / 3000))
    speech = envelope * lfilter([1], [1, -1.3, 0.6], rng.standard_normal(48_000))
    x = np.concatenate([np.sin(0.4 * np.arange(16_000)), np.zeros(16_000), speech])
    d = lfilter(IMPULSE_RESPONSE, 1, x) + 1e-4 * rng.standard_normal(len(x))
    error = filter_class(21).adapt(x, d)[1]
    assert np.abs(error[17_000:]).max() < 2 * np.abs(d[17_000:]).max()
    assert compute_attenuation_db(d, error) > 25


@parametrize_default_filters
def test_single_nan_does_not_propagate_to_later_errors(filter_class, rng):
    x = rng.standard_normal(12_000)
    d = lfilter(IMPULSE_RESPONSE, 1, x) + 0.01 * rng.standard_normal(len(x))
    x[2000], d[4000] = np.nan, np.nan
    error = filter_class(21).adapt(x, d)[1]
    assert np.flatnonzero(~np.isfinite(error)).tolist() == [4000]
    assert compute_attenuation_db(d, error) > 35


@pytest.mark.parametrize("filter_class", [widrow.FrequencyDomainLMS, widrow.FrequencyDomainKalman])
def test_4096_tap_filter_output_is_independent_of_chunking(filter_class, rng):
    x = rng.standard_normal(20_000)
    d = np.roll(x, 3000)
    split_indices = [1, 2, 162, 4096, 4097, 13_001]
    adaptive_filter = filter_class(4096)
    chunk_errors = [
        adaptive_filter.adapt(x_chunk, d_chunk)[1]
        for x_chunk, d_chunk in zip(np.split(x, split_indices), np.split(d, split_indices), strict=True)
    ]
    assert_allclose(np.concatenate(chunk_errors), filter_class(4096).adapt(x, d)[1], atol=1e-9)


@pytest.mark.parametrize(
    "make_filter",
    [
        partial(widrow.LMS, mu=0.01),
        partial(widrow.BlockLMS, mu=0.005),
        partial(widrow.VariableStepLMS, mu=0.01, rho=1e-6),
        partial(widrow.SetMembershipNLMS, bound=1e-4),
        partial(widrow.FilteredXLMS, secondary=[1]),
        partial(widrow.NLMS, shape="sign-error"),
    ],
    ids=lambda make_filter: make_filter.func.__name__,
)
def test_configured_filter_identifies_complex_channel_from_qpsk(make_filter, rng):
    symbols = rng.choice([1, -1, 1j, -1j], 8000)
    adaptive_filter = make_filter(21)
    adaptive_filter.adapt(*np.array([symbols, lfilter([1, 0.4 + 0.3j], 1, symbols)], "complex64"))
    assert_allclose(adaptive_filter.weights[:3], [1, 0.4 + 0.3j, 0], atol=1e-3)

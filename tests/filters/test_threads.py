"""Calls on one filter or bank from several threads take turns."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import widrow

FILTER_FACTORIES = {
    "NLMS": lambda: widrow.NLMS(64, mu=0.001),
    "RLS": lambda: widrow.RLS(16),
    "FrequencyDomainLMS": lambda: widrow.FrequencyDomainLMS(64, mu=0.001),
    "Bank": lambda: widrow.Bank([widrow.NLMS(16, mu=0.001)] * 8),
}


@pytest.mark.parametrize("name", FILTER_FACTORIES)
@pytest.mark.parametrize("sample_count", [100, 20_000])
def test_concurrent_calls_match_sequential_calls(name, sample_count):
    x, d = np.random.default_rng(0).standard_normal((2, sample_count))
    shared_filter, expected_filter = FILTER_FACTORIES[name](), FILTER_FACTORIES[name]()

    def adapt_repeatedly(adaptive_filter):
        for _ in range(20):
            adaptive_filter.adapt(x, d)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(adapt_repeatedly, [shared_filter] * 3))
    for _ in range(3):
        adapt_repeatedly(expected_filter)
    assert_allclose(shared_filter.weights, expected_filter.weights, atol=1e-12)

"""A bank gives the same results as its filters run separately."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import widrow


def run_separately(filters, x, d):
    x, d = (np.broadcast_to(signal.T, (len(filters), len(signal))) for signal in (x, d))
    return np.transpose(
        [member.adapt(x_column, d_column)[1] for member, x_column, d_column in zip(filters, x, d, strict=True)]
    )


@pytest.mark.parametrize(("taps", "dtype", "tolerance"), [(1, "f8", 1e-9), (19, "f8", 1e-9), (16, "f4", 2e-3)])
def test_bank_matches_separate_filters_with_gaps_bursts_and_chunks(taps, dtype, tolerance, rng):
    x = rng.standard_normal((6000, 19))
    x[:1000, 1] = 0
    x[:2000, 2] *= 1e-4
    x[3000:4000, 9] *= 1e-4
    d = lfilter([1, 0.5], 1, x, axis=0) + 0.03 * rng.standard_normal(x.shape)
    x[[700, 1023, 1024], [3, 4, 5]] = np.nan
    d[2500, 10] = np.nan
    x[4000, 11] = np.inf
    x, d = x.astype(dtype), d.astype(dtype)
    filters = [widrow.NLMS(taps, mu) for mu in np.linspace(0.05, 0.9, 19)]
    bank = widrow.Bank(filters, threads=2)
    output, error = np.concatenate(
        [bank.adapt(x[start:stop], d[start:stop]) for start, stop in [(0, 0), (0, 1), (1, 901), (901, 6000)]], 1
    )
    assert error.dtype == dtype
    assert_allclose(error, run_separately(filters, x, d), atol=tolerance)
    assert_allclose(d - output, error, atol=tolerance)
    assert_allclose(bank.weights.T, [member.weights for member in filters], atol=tolerance)


def test_mixed_bank_with_shared_signal_resumes_after_save(rng, tmp_path):
    x, d = rng.standard_normal((2, 800))
    filters = [widrow.NLMS(21), widrow.RLS(21), widrow.LMS(9, 0.01)]
    bank = widrow.Bank(filters)
    first_errors = bank.adapt(x[:400], d[:400])[1]
    widrow.save(bank, tmp_path / "bank.json")
    bank = widrow.load(tmp_path / "bank.json")
    errors = [first_errors, [bank.update(x[400], d[400])[1]], bank.adapt(x[401:], d[401:])[1]]
    assert_allclose(np.concatenate(errors), run_separately(filters, x, d), atol=1e-9)
    assert_allclose(bank.apply(x)[:, 2], lfilter(bank.weights[:, 2], 1, x), atol=1e-9)


def test_bank_divergence_reports_filter_index_and_rolls_back(rng):
    x, d = rng.standard_normal((2, 3000))
    filters = [widrow.LMS(16, 0.01 + 0.001 * k) for k in range(8)]
    bank = widrow.Bank(filters)
    assert_allclose(bank.adapt(x, d)[1], run_separately(filters, x, d), atol=1e-9)
    weights_before = bank.weights
    bank[5].mu = 1
    with pytest.raises(widrow.DivergenceError, match=r"filter 5 of the bank.*use mu="):
        bank.adapt(x, d)
    assert_array_equal(bank.weights, weights_before)


def test_bank_rejects_invalid_arguments():
    with pytest.raises(widrow.WidrowError, match="list of filters"):
        widrow.Bank(widrow.NLMS(4))
    with pytest.raises(widrow.WidrowError, match=r"3 columns.*2 filters"):
        widrow.Bank([widrow.NLMS(4)] * 2).adapt(np.ones((5, 3)), np.ones(5))


def test_bank_update_matches_adapt_and_rolls_back_on_divergence(rng):
    x, d = rng.standard_normal((2, 50, 2)).astype("f4")
    bank, batch_bank = (widrow.Bank([widrow.NLMS(3), widrow.LMS(3, mu=0.1)]) for _ in range(2))
    errors = np.array([bank.update(*rows)[1] for rows in zip(x, d, strict=True)])
    assert errors.dtype == np.float32
    assert_allclose(errors, batch_bank.adapt(x, d)[1], atol=1e-5)
    weights_before = bank[0].weights
    with pytest.raises(widrow.DivergenceError, match="filter 1"):
        bank.update([1, 1e9], [1, 1])
    assert_allclose(bank[0].weights, weights_before)

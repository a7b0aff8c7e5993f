"""The partitioned frequency-domain filters: comparison with a NumPy reference, and algorithm-specific tests."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.signal import lfilter

import widrow
from widrow.kernels.fft import compute_bin_frequencies, invert_spectra

parametrize_partitioned_filters = pytest.mark.parametrize(
    "filter_class", [widrow.FrequencyDomainLMS, widrow.FrequencyDomainKalman]
)


def compute_power_db(signal):
    return 10 * np.log10(np.mean(np.abs(signal) ** 2))


def generate_impulse_response(rng, taps):
    impulse_response = rng.standard_normal(taps) * np.exp(-4 * np.arange(taps) / taps)
    return impulse_response / np.linalg.norm(impulse_response)


def run_multidelay_reference(x, d, taps, block, mu):
    """Run the normalised multidelay filter with a dense DFT matrix; return the errors and the final weights.

    This is valid for white input, for which the power floor is 1/400 of the peak energy.
    """
    transform = np.exp(1j * np.outer((np.arange(block) + 0.25) * 2 * np.pi / block, np.arange(2 * block)))
    padded_x = np.pad(x, (taps + block, 0))
    weights = np.zeros(taps)
    errors = []
    smoothed_power = peak_energy = 0
    for start in range(0, len(x), block):
        position = taps + block + start
        errors.append(
            d[start : start + block] - np.convolve(padded_x[position - taps + 1 : position + block], weights, "valid")
        )
        peak_energy = max(
            peak_energy * np.exp(-block / 2**15), np.sum(padded_x[position + block - taps : position + block] ** 2)
        )
        inputs = np.array(
            [transform @ padded_x[position - k - block : position - k + block] for k in range(0, taps, block)]
        )
        power = (np.abs(inputs) ** 2).sum(axis=0) / 2 + peak_energy / 400
        smoothed_power = 0.9 * smoothed_power + 0.1 * power
        gradients = inputs.conj() * (transform[:, block:] @ errors[-1]) * mu / np.maximum(power, smoothed_power)
        weights += (gradients @ transform[:, :block].conj()).real.ravel() / block
    return np.concatenate(errors), weights


def test_normalized_frequency_domain_lms_matches_reference(rng):
    x, d = rng.standard_normal((2, 64 * 30))
    adaptive_filter = widrow.FrequencyDomainLMS(192, mu=0.3, block=64)
    errors, weights = run_multidelay_reference(x, d, 192, 64, 0.3)
    assert_allclose(adaptive_filter.adapt(x, d)[1], errors, atol=1e-9)
    assert_allclose(adaptive_filter.weights, weights, atol=1e-9)


@pytest.mark.parametrize("block", [32, 64, 128, 512, 1024])
def test_output_matches_convolution_for_each_block_length(block, rng):
    x = rng.standard_normal(5000)
    impulse_response = generate_impulse_response(rng, 1500)
    adaptive_filter = widrow.FrequencyDomainLMS(1500, mu=0, block=block, weights=impulse_response)
    outputs = [adaptive_filter.adapt(chunk, 0 * chunk + 100)[0] for chunk in np.split(x, [5, 700, 900, 3000])]
    assert_allclose(np.concatenate(outputs), lfilter(impulse_response, 1, x), atol=1e-10)


def test_invert_spectra_recovers_taps(rng):
    taps = rng.standard_normal(64)
    assert_allclose(
        invert_spectra(np.exp(1j * np.outer(compute_bin_frequencies(64), np.arange(64))) @ taps), taps, atol=1e-12
    )


@parametrize_partitioned_filters
def test_partitioned_filter_converges_faster_than_nlms_on_colored_input(filter_class, rng):
    x = lfilter([1], [1, -0.95], rng.standard_normal(40_000))
    d = lfilter(generate_impulse_response(rng, 1000), 1, x) + 0.003 * rng.standard_normal(len(x))
    error_db, nlms_error_db = (
        compute_power_db(make_filter(1000).adapt(x, d)[1][-5000:]) for make_filter in (filter_class, widrow.NLMS)
    )
    assert error_db < nlms_error_db - 6


def test_kalman_with_infinite_memory_is_within_3_db_of_least_squares(rng):
    x, noise = rng.standard_normal((2, 30_000))
    impulse_response = generate_impulse_response(rng, 128)
    d = lfilter(impulse_response, 1, x) + 0.3 * noise
    kalman = widrow.FrequencyDomainKalman(128, memory=np.inf)
    kalman.adapt(x, d)
    least_squares_weights = np.linalg.lstsq(widrow.lag(x, 128), d)[0]
    assert (
        compute_power_db(kalman.weights - impulse_response)
        < compute_power_db(least_squares_weights - impulse_response) + 3
    )


def test_kalman_stays_converged_during_double_talk(rng):
    x, near_end = rng.standard_normal((2, 40_000))
    near_end[:30_000] *= 0.01
    error = widrow.FrequencyDomainKalman(500).adapt(x, lfilter(generate_impulse_response(rng, 500), 1, x) + near_end)[1]
    assert compute_power_db((error - near_end)[30_000:]) < -17


@parametrize_partitioned_filters
def test_weights_assigned_mid_block_take_effect_immediately(filter_class, rng):
    x = rng.standard_normal(700)
    impulse_response = generate_impulse_response(rng, 300)
    adaptive_filter = filter_class(300, block=256)
    adaptive_filter.adapt(x[:600], x[:600])
    adaptive_filter.weights = impulse_response
    assert_allclose(adaptive_filter.adapt(x[600:], x[600:])[0], lfilter(impulse_response, 1, x)[600:], atol=1e-10)


@parametrize_partitioned_filters
def test_partitioned_filter_stays_converged_after_promotion_to_complex(filter_class, rng):
    x = rng.standard_normal(9001)
    adaptive_filter = filter_class(40)
    adaptive_filter.adapt(x, x)
    assert compute_power_db(adaptive_filter.adapt(x * 1j, x * 1j)[1][100:]) < -60


def test_divergence_error_reports_a_stable_step_size(rng):
    x = 30 * rng.standard_normal(8000)
    lms = widrow.FrequencyDomainLMS(32, mu=0.01, normalize=False)
    with pytest.raises(widrow.DivergenceError, match="too large") as error_info:
        lms.adapt(x, x)
    lms.mu = error_info.value.safe_mu
    assert compute_power_db(lms.adapt(x, x)[1][-500:]) < compute_power_db(x) - 30


@pytest.mark.parametrize(
    ("options", "remedy"), [({"block": 100}, "128"), ({"normalize": False}, "pass mu"), ({"mu": 3}, "mu=1")]
)
def test_frequency_domain_lms_rejects_invalid_options(options, remedy):
    with pytest.raises(widrow.WidrowError, match=remedy):
        widrow.FrequencyDomainLMS(64, **options)

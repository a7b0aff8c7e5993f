"""Each live estimator's kernel, compared with a plain NumPy implementation of its Kalman recursion."""

import numpy as np
import pytest
from cancellation.mixtures import make_lowpass_noise, make_mixture
from numpy.testing import assert_allclose

from widrow.kernels.covariance import compute_tile_offsets
from widrow.kernels.fft import compute_bin_frequencies
from widrow.tasks.cancellation.echo import tracking
from widrow.tasks.cancellation.echo.config import MAIN_TUNING
from widrow.tasks.cancellation.echo.live import LiveEchoCanceller
from widrow.tasks.cancellation.echo.state import MAIN
from widrow.tasks.cancellation.engine import EngineOptions
from widrow.tasks.cancellation.tracker import bank
from widrow.tasks.cancellation.tracker import state as columns
from widrow.tasks.cancellation.tracker.path import PathTracker

BLOCK_LENGTH = 128  # at 8 kHz
# The transform of two blocks of real samples, at the frequencies and in the order of the kernels' bins.
DFT = np.exp(1j * np.outer(np.arange(2 * BLOCK_LENGTH), compute_bin_frequencies(BLOCK_LENGTH)))


def update_kalman_filter(weights, covariance, regressor, desired, noise_power):
    """Return the weights and their covariance after one measurement (Kalman, 1960)."""
    gain = covariance @ regressor / (regressor @ covariance @ regressor + noise_power)
    return weights + gain * (desired - regressor @ weights), covariance - np.outer(gain, regressor @ covariance)


def unpack_covariance(state):
    """Return the first filter's covariance matrix, with its pending downdate applied."""
    offsets, is_stored = compute_tile_offsets(np.arange(state.weights.shape[2]))
    matrix = state.covariances[0, 0][np.where(is_stored, offsets, offsets.T)]
    gain = state.gains[0, 0]
    return matrix - state.filter_scalars[0, 0, columns.PENDING_DOWNDATE] * np.outer(gain, gain)


@pytest.mark.parametrize("seed", range(3))
def test_tracker_matches_a_kalman_filter(seed):
    """The whitener, the means and the noise power are read from the tracker; the weights and covariance are not."""
    tap_count, memory, start = 8, 300, 1000
    primary, reference, _ = make_mixture(np.random.default_rng(seed), start + 300)
    tracker = PathTracker(1, 1, EngineOptions(360, tap_count, 0, memory), np.dtype(float))
    tracker.process(primary[:start, np.newaxis], reference[:start, np.newaxis])
    state = tracker._state
    weights, covariance = state.weights[0, 0].copy(), unpack_covariance(state)
    for n in range(start, len(primary)):
        whitener = state.whitener[0].copy()
        tracker.process(primary[[n], np.newaxis], reference[[n], np.newaxis])
        reference_mean, primary_mean = state.statistics[0, :, columns.ORIGIN] + state.statistics[0, :, columns.MEAN]
        if (n + 1) % 16 == 0:  # the time update
            reference_power, primary_power = state.statistics[0, :, columns.PEAK_POWER]
            prior = bank._PRIOR_POWER_FRACTION * primary_power / reference_power / tap_count
            diagonal = np.diag(weights**2 + bank._PRIOR_PROCESS_NOISE_RATIO * prior)
            covariance = covariance + 16 / memory**2 * (diagonal + np.outer(weights, weights))
        regressor = np.convolve(reference - reference_mean, whitener)[n - np.arange(tap_count)]
        desired = np.convolve(primary - primary_mean, whitener)[n]
        typical_noise_power = np.exp(state.scalars[0, columns.LOG_NOISE_POWER])
        noise_power = (state.filter_scalars[0, 0, columns.ERROR_POWER] + typical_noise_power) / 2
        weights, covariance = update_kalman_filter(weights, covariance, regressor, desired, noise_power)
        assert_allclose(tracker.weights[0, 0], weights, rtol=0, atol=1e-7)
    assert_allclose(unpack_covariance(state), covariance, rtol=0, atol=1e-6 * covariance.max())


def invert_dft(spectra):
    return (spectra @ DFT.conj().T).real / BLOCK_LENGTH


def update_partitioned_kalman_filter(weights, variances, noise_power, inputs, microphone):
    """Return the weights, their variances and the noise power after one block (Kuech, Mabande and Enzner, 2014).

    `weights`, `variances` and `inputs` have the shape (partitions, bins).
    """
    error_samples = microphone - invert_dft(np.sum(weights * inputs, axis=0))[BLOCK_LENGTH:]
    error = error_samples @ DFT[BLOCK_LENGTH:]
    smoothing = MAIN_TUNING.noise_smoothing
    noise_power = smoothing * noise_power + (1 - smoothing) * np.abs(error) ** 2
    noise_power += tracking._SPECTRAL_LEAKAGE * np.sum(error_samples**2)
    gains = variances * inputs.conj() / (np.sum(variances * np.abs(inputs) ** 2, axis=0) + noise_power)
    weights = weights + tracking._STEP_COMPENSATION * gains * error
    variances = variances * (1 - MAIN_TUNING.information_weight * (gains * inputs).real)
    return weights, variances, noise_power


def read_main_filter(state):
    """Return copies of the weights, their variances and the noise power of a filter with two partitions."""
    weights, variances, noise_power = (
        state.get_region(state.filters[MAIN], name, row_count * BLOCK_LENGTH).reshape(row_count, -1).astype(float)
        for name, row_count in (("weights", 4), ("variances", 2), ("measurement_noise", 1))
    )
    return weights[0::2] + 1j * weights[1::2], variances, noise_power[0]


@pytest.mark.parametrize("seed", range(3))
def test_echo_canceller_matches_a_partitioned_kalman_filter(seed):
    """The preprocessed signals are read from the canceller. With `memory=inf` there is no time update."""
    rng = np.random.default_rng(seed)
    reference = make_lowpass_noise(rng, 80 * BLOCK_LENGTH)
    primary = np.convolve(reference, rng.standard_normal(200))[: len(reference)] + rng.standard_normal(len(reference))
    canceller = LiveEchoCanceller(1, 1, EngineOptions(8000, 2 * BLOCK_LENGTH, 0, np.inf))
    primary_blocks, reference_blocks = (samples.reshape(-1, BLOCK_LENGTH, 1) for samples in (primary, reference))
    canceller.process(np.concatenate(primary_blocks[:70]), np.concatenate(reference_blocks[:70]))
    state = canceller._states[0]
    weights, variances, noise_power = read_main_filter(state)
    for blocks in zip(primary_blocks[70:], reference_blocks[70:], strict=True):
        canceller.process(*blocks)
        delay_line = state.get_region(state.signals[1], "delay_line", state.header["capacity"])
        recent = np.roll(delay_line, -(state.header["block_index"] + 1) * BLOCK_LENGTH)[-3 * BLOCK_LENGTH :]
        inputs = np.array([recent[BLOCK_LENGTH:], recent[:-BLOCK_LENGTH]]) @ DFT
        microphone = state.get_region(state.header, "microphone_block", BLOCK_LENGTH)
        weights, variances, noise_power = update_partitioned_kalman_filter(
            weights, variances, noise_power, inputs, microphone
        )
        # The gradient constraint applies to the second partition in every other block.
        constrained = slice(1 if state.filters[MAIN]["update_count"] % 2 else 2)
        weights[constrained] = invert_dft(weights[constrained])[:, :BLOCK_LENGTH] @ DFT[:BLOCK_LENGTH]
        for actual, expected in zip(read_main_filter(state), (weights, variances, noise_power), strict=True):
            assert_allclose(actual, expected, rtol=0, atol=1e-4 * np.abs(expected).max())

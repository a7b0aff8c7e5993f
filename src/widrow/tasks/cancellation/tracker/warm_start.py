"""Conversion between the tracker's arrays and `ChannelState`."""

import math

import numpy as np
from scipy import linalg

from widrow.kernels.covariance import get_diagonal_index
from widrow.tasks.cancellation.channel_state import ChannelState, pad_or_trim_start
from widrow.tasks.cancellation.tracker.state import (
    DELAY,
    ERROR_POWER,
    LOG_LIKELIHOOD,
    LOG_NOISE_POWER,
    MIXTURE_WEIGHT,
    OFFSET,
    ORIGIN,
    PEAK_POWER,
    PEAK_SAMPLE_POWER,
    POWER,
    PRIOR_VARIANCE,
    SAMPLE_COUNT,
    UPDATE_COUNT,
    VALID_COUNT,
    WHITENER_ORDER,
    TrackerConfig,
    TrackerState,
)
from widrow.validation import Array

_MAX_EQUIVALENT_SECONDS = 8  # a warm start has at most the weight of this much data
_LOG_LIKELIHOOD_RATIO = 100.0  # initial value for each filter, relative to the null model
_PEAK_TO_MEAN_POWER = 10  # power ratio
_SPECTRUM_BIN_COUNT = 256
_WHITENER_POWER_FLOOR = 1e-6  # power gain; bounds the inverse of the whitening filter


def get_channel_state(tracker_state: TrackerState, channel: int, impulse_response: Array) -> ChannelState:
    """Return the state of one channel, whose mixture of filters has this `impulse_response`."""
    scalars, statistics = tracker_state.scalars[channel], tracker_state.statistics[channel]
    sample_count = int(scalars[SAMPLE_COUNT])
    delay = int(scalars[DELAY])
    buffer_length = tracker_state.raw.shape[2] // 2
    newest_index = buffer_length - 1 - sample_count % buffer_length
    history_length = delay + len(impulse_response) + WHITENER_ORDER
    newest_first = tracker_state.raw[channel, :-1, newest_index : newest_index + history_length]
    offsets = statistics[:, ORIGIN] + statistics[:, OFFSET]
    return ChannelState(
        sample_count=sample_count,
        impulse_response=impulse_response,
        delay=delay,
        clock_drift=0.0,
        primary_offset=offsets[-1].item(),
        reference_offsets=offsets[:-1],
        primary_power=float(statistics[-1, PEAK_POWER].real),
        reference_powers=statistics[:-1, PEAK_POWER].real.copy(),
        noise_ar=tracker_state.whitener[channel].copy(),
        innovation_power=math.exp(scalars[LOG_NOISE_POWER]) if scalars[UPDATE_COUNT] else 0.0,
        interference_energies=tracker_state.energies[channel].copy(),
        recent_reference=newest_first.T[::-1] + statistics[:-1, ORIGIN],
        pending_residual=np.zeros(0),
    )


def set_signal_statistics(config: TrackerConfig, tracker_state: TrackerState, state: ChannelState) -> None:
    """Set the offsets, powers, delay and noise model of a new tracker with one channel."""
    scalars, statistics = tracker_state.scalars[0], tracker_state.statistics[0]
    statistics[:, ORIGIN] = *state.reference_offsets, state.primary_offset
    statistics[:, POWER] = statistics[:, PEAK_POWER] = *state.reference_powers, state.primary_power
    statistics[:, VALID_COUNT] = state.sample_count
    scalars[PEAK_SAMPLE_POWER] = _PEAK_TO_MEAN_POWER * state.primary_power
    scalars[DELAY] = min(state.delay, max(scalars[DELAY], config.max_lag))  # the delay line is no longer than this
    if state.innovation_power:
        tracker_state.whitener[0] = pad_or_trim_start(state.noise_ar[::-1], WHITENER_ORDER + 1)[::-1]
        scalars[UPDATE_COUNT] = state.sample_count
        scalars[LOG_NOISE_POWER] = math.log(state.innovation_power)
        tracker_state.filter_scalars[0, :, ERROR_POWER] = state.innovation_power
        # The residual moments that this noise model implies, so that the next refit keeps it.
        spectrum = 1 / (np.abs(np.fft.fft(tracker_state.whitener[0], _SPECTRUM_BIN_COUNT)) ** 2 + _WHITENER_POWER_FLOOR)
        autocorrelation = np.fft.ifft(spectrum)[: WHITENER_ORDER + 1]
        moments = min(state.sample_count, config.samples_per_second) * linalg.toeplitz(autocorrelation)
        tracker_state.residual_moments[0] = moments if np.iscomplexobj(tracker_state.residual_moments) else moments.real


def set_path(config: TrackerConfig, tracker_state: TrackerState, state: ChannelState) -> None:
    """Set every filter to the impulse response, with the variance of a least-squares fit to the data seen."""
    tracker_state.energies[0] = state.interference_energies
    response = state.get_response(int(tracker_state.scalars[0, DELAY]), int(config.tap_edges[-1]))
    if not response.any():
        return
    weights = np.add.reduceat(response, config.tap_edges[:-1]).T.ravel()
    tracker_state.weights[0, :, : len(weights)] = weights
    tracker_state.filter_scalars[0, :-1, LOG_LIKELIHOOD] = _LOG_LIKELIHOOD_RATIO
    tracker_state.filter_scalars[0, :-1, MIXTURE_WEIGHT] = 1 / len(config.process_noise_rates)
    inverse_powers = np.divide(
        1, state.reference_powers, out=np.zeros(response.shape[1]), where=state.reference_powers > 0
    )
    tracker_state.statistics[0, :-1, PRIOR_VARIANCE] = state.primary_power * inverse_powers
    equivalent_sample_count = max(min(state.sample_count, _MAX_EQUIVALENT_SECONDS * config.samples_per_second), 1)
    variances = np.repeat(state.innovation_power * inverse_powers / equivalent_sample_count, len(config.tap_edges) - 1)
    tracker_state.covariances[0][:, [get_diagonal_index(k) for k in range(len(weights))]] = variances

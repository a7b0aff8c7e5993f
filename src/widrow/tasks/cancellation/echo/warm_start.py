"""Conversion between one microphone's echo canceller and `ChannelState`."""

import math

import numpy as np

from widrow.kernels.fft import compute_spectra
from widrow.tasks.cancellation.channel_state import ChannelState, pad_or_trim_start
from widrow.tasks.cancellation.echo.config import EchoState, set_fields
from widrow.tasks.cancellation.echo.state import POWER_FLOOR
from widrow.validation import Array

_SCALED_RMS = 1e-2  # the RMS to which the canceller scales each signal
_MISADJUSTMENT = 0.1  # fraction of the residual power that a warm start attributes to error in the path
_PATH_GAIN_WEIGHT_BLOCKS = 10  # weight of the restored path gain, as a multiple of the scaled power
_CONVERGED_BLOCK_COUNT = 10**6  # past every start-up phase
_DEEMPHASIS_TRUNCATION = 1e-9  # relative amplitude at which the inverse filter is truncated


def get_channel_state(echo_state: EchoState) -> ChannelState:
    """Return the state of one microphone's canceller."""
    header, signals, delays = echo_state.header, echo_state.signals, echo_state.delays
    block_length, buffered_count = int(header["block_length"]), int(header["buffered_count"])
    history_length = int(delays.max() + header["tap_count"]) + block_length
    primary_scale = float(signals[0]["scale"]) or math.inf
    state = ChannelState(
        sample_count=int(header["block_index"]) * block_length + buffered_count,
        impulse_response=compute_impulse_response(echo_state),
        delay=int(delays.min()),
        clock_drift=float(header["clock_drift"]) / block_length,
        primary_offset=float(signals[0]["mean"]),
        reference_offsets=signals["mean"][1:].copy(),
        primary_power=float(signals[0]["peak_rms"]) ** 2,
        reference_powers=signals["peak_rms"][1:] ** 2,
        noise_ar=np.array([1, -header["preemphasis"]]),
        innovation_power=float(header["residual_energy"]) / block_length / primary_scale**2,
        interference_energies=echo_state.estimate_echo_energies() if signals[0]["scale"] else np.zeros(len(delays)),
        recent_reference=np.column_stack(
            [_get_recent_samples(echo_state, index, history_length) for index in range(1, len(signals))]
        ),
        pending_residual=np.zeros(0),
    )
    # The first `buffered_count` samples of the buffer are input; the others are output that has not been returned.
    buffer = echo_state.get_region(header, "io_buffer", 2 * block_length).view(float)
    residual = buffer[:buffered_count] - state.predict_recent_interference(buffered_count)
    return state._replace(pending_residual=np.concatenate([buffer[buffered_count:], residual]))


def compute_impulse_response(echo_state: EchoState) -> Array:
    """Return the path from the shortest of the references' delays, of shape (taps, references)."""
    start_delay = echo_state.delays.min()
    stop_delay = echo_state.delays.max() + echo_state.header["tap_count"]
    if not echo_state.signals[0]["scale"]:
        return np.zeros((stop_delay - start_delay, len(echo_state.delays)))
    return np.nan_to_num(echo_state.compute_impulse_response(start_delay, stop_delay))


def _get_recent_samples(echo_state: EchoState, index: int, sample_count: int) -> Array:
    """Return a signal's last samples in its own units, with the scaling and the pre-emphasis undone."""
    header, signal = echo_state.header, echo_state.signals[index]
    block_length, preemphasis = header["block_length"], header["preemphasis"]
    delay_line = echo_state.get_region(signal, "delay_line", header["capacity"])
    oldest_first = np.roll(delay_line, -(header["block_index"] + 1) * block_length)
    inverse_filter = preemphasis ** np.arange(math.ceil(math.log(_DEEMPHASIS_TRUNCATION, preemphasis)))
    deemphasized = np.convolve(oldest_first, inverse_filter)[: len(oldest_first)]
    samples = deemphasized / (signal["scale"] or math.inf) + signal["mean"]
    raw_block = echo_state.get_region(signal, "raw_block", 2 * block_length).view(float)
    incomplete_block = raw_block[: header["buffered_count"]]
    incomplete_block = np.where(np.isfinite(incomplete_block), incomplete_block, signal["mean"])
    return np.concatenate([samples, incomplete_block])[-sample_count:]


def set_signal_statistics(echo_state: EchoState, state: ChannelState) -> None:
    """Set the offsets, scales and delays of a new canceller."""
    header, signals = echo_state.header, echo_state.signals
    signals["mean"] = state.primary_offset, *state.reference_offsets
    signals["peak_rms"] = np.sqrt([state.primary_power, *state.reference_powers])
    signals["scale"] = _SCALED_RMS / np.where(signals["peak_rms"] > 0, signals["peak_rms"], math.inf)
    signals["active_block_count"] = state.sample_count // header["block_length"]
    for reference, taps in zip(signals[1:], state.impulse_response.T, strict=True):
        first_tap = state.delay + (int(taps.nonzero()[0][0]) if taps.any() else 0)
        reference["delay"] = min(max(first_tap, header["min_delay"]), header["max_delay"])


def set_path(echo_state: EchoState, state: ChannelState) -> None:
    """Set both filters to the impulse response, and queue the pending output."""
    header, signals = echo_state.header, echo_state.signals
    block_length = int(header["block_length"])
    io_buffer = echo_state.get_region(header, "io_buffer", 2 * block_length).view(float)
    io_buffer[:] = pad_or_trim_start(state.pending_residual, block_length)
    primary_scale = signals[0]["scale"]
    if not (primary_scale and state.impulse_response.any()):
        return
    power = _SCALED_RMS**2
    noise_power = state.innovation_power * primary_scale**2 + POWER_FLOOR
    last_echo = state.predict_recent_interference(1)[0]
    set_fields(
        header,
        clock_drift=state.clock_drift * block_length,
        deemphasis_state=last_echo * primary_scale,
        adapted_block_count=_CONVERGED_BLOCK_COUNT,
        microphone_power=power,
        microphone_energy=block_length * power,
        residual_energy=block_length * noise_power,
        echo_detected=noise_power < power / 2,
    )
    signals[0]["previous_sample"] = last_echo
    spectra = np.array(
        [_compute_partition_spectra(echo_state, index, state) for index in range(len(echo_state.delays))]
    )
    for kalman in echo_state.filters:
        kalman["log_error_energy"] = math.log(block_length * noise_power)
        echo_state.get_region(kalman, "measurement_noise", block_length)[:] = block_length * noise_power
        echo_state.get_region(kalman, "weights", spectra.size)[:] = spectra.ravel()
        envelope = echo_state.get_region(kalman, "prior_envelope", header["partition_count"])
        variances = echo_state.get_region(kalman, "variances", spectra.size // 2)
        partition_variances = _MISADJUSTMENT * noise_power / power * envelope
        variances.reshape(len(spectra), -1, block_length)[:] = partition_variances[:, None]
    for reference in signals[1:]:
        set_fields(
            reference,
            path_gain=1,
            prior_path_gain=1,
            input_power_norm=_PATH_GAIN_WEIGHT_BLOCKS * power,
            is_located=header["echo_detected"],
        )
        echo_state.get_region(reference, "power_spectrum", block_length)[:] = 1
    # A flat long-term spectrum that accounts for the energy removed so far.
    unit_energies = echo_state.estimate_echo_energies()
    for reference, energy, unit_energy in zip(signals[1:], state.interference_energies, unit_energies, strict=True):
        echo_state.get_region(reference, "power_spectrum", block_length)[:] = energy / unit_energy if unit_energy else 0


def _compute_partition_spectra(echo_state: EchoState, index: int, state: ChannelState) -> Array:
    """Return the weights of reference `index` as the kernels hold them: (partitions, real and imaginary, bins)."""
    header, reference = echo_state.header, echo_state.signals[1 + index]
    partition_count, block_length = int(header["partition_count"]), int(header["block_length"])
    taps = np.zeros(partition_count * block_length)
    taps[: header["tap_count"]] = state.get_response(int(reference["delay"]), int(header["tap_count"]))[:, index]
    taps *= echo_state.signals[0]["scale"] / (reference["scale"] or math.inf)
    spectra = compute_spectra(taps.reshape(partition_count, block_length))
    return np.stack([spectra.real, spectra.imag], axis=1)

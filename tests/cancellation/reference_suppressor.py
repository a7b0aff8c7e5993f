"""A slow NumPy implementation of the residual echo suppressor, for one reference and signals without gaps."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter

from widrow.kernels.fft import compute_bin_frequencies
from widrow.tasks.cancellation.suppressor import gains, model, state


def smooth_frames(values, rate):
    return lfilter([rate], [1, rate - 1], values, axis=0)


def delay_frames(values, count):
    return np.pad(values, ((count, 0), (0, 0)))[: len(values)]


def compute_minimum(values, first_frame):
    """Valid within one window of the minimum statistics."""
    return np.concatenate([values[:first_frame], np.minimum.accumulate(values[first_frame:])])


def compute_far_end_terms(far_end, echo, microphone):
    """Return the regressors from the far end, of shape (frames, regressors, bands), and its active frame counts."""
    smoothed = smooth_frames(far_end, model._FAR_END_RATE)
    envelope = np.maximum(smoothed - model._FAR_END_NOISE_BIAS * compute_minimum(smoothed, 25), 0)
    peak = active_count = echo_sum = power_sum = 0
    couplings, active_counts = np.zeros((2, len(envelope)))
    for t, total in enumerate(envelope.sum(axis=1)):
        peak = max(total, model._FAR_END_PEAK_DECAY * peak)
        if total > smoothed[t].sum() / 2:
            activity = peak / (peak + model._WEAK_FAR_END_FRACTION * model._COUPLING_RATE * power_sum)
            active_count += activity
            power = echo[t].sum() + np.exp(-active_count / model._COUPLING_STARTUP_FRAMES) * microphone[t].sum()
            echo_sum += activity * (power - model._COUPLING_RATE * echo_sum)
            power_sum += activity * (total - model._COUPLING_RATE * power_sum)
        couplings[t], active_counts[t] = echo_sum / (power_sum or 1), active_count
    lags = np.array([delay_frames(envelope, lag * state.LAG_STEP_FRAMES) for lag in range(state.LAG_COUNT)])
    distortion = lags[: model._DISTORTION_LAG_COUNT].mean(axis=(0, 2))[:, None] + 0 * envelope
    return couplings[:, None, None] * np.stack([distortion, *lags], axis=1), active_counts


def track_residual(regressors, power, noise, is_present, speech_weights):
    """Return the residual's power in each frame and band, and the probability of near-end speech."""
    lag_weights = model._INITIAL_WEIGHTS[-1] * model._INITIAL_LAG_DECAY ** np.arange(state.LAG_COUNT)
    weights = np.outer([*model._INITIAL_WEIGHTS[:-1], *lag_weights], np.ones(state.BAND_COUNT))
    residuals, probabilities, evidence = np.zeros_like(power), np.zeros((len(power), 1)), 0
    for t in range(len(power)):
        residuals[t] = (weights * regressors[t]).sum(axis=0)
        ratios = power[t] / (model._RESIDUAL_MARGIN * residuals[t] + model._NOISE_MARGIN * noise[t])
        excess = speech_weights @ np.log(np.maximum(ratios, 1))
        change = min((excess / model._CERTAIN_EXCESS) ** 2, model._MAX_EVIDENCE) - evidence
        evidence += change * (model._EVIDENCE_ATTACK_RATE if change > 0 else model._EVIDENCE_RELEASE_RATE)
        probabilities[t] = min(evidence, 1)
        if is_present[t]:
            step_size, max_rise = model._STEP_SIZE, np.inf
            if evidence >= 1:
                step_size, max_rise = model._DOUBLE_TALK_STEP_SIZE, model._MAX_DOUBLE_TALK_RISE
            errors = np.log(power[t] / (residuals[t] + noise[t]))
            errors = np.clip(np.minimum(errors, model._RISE_FACTOR * errors), -model._MAX_FALL, max_rise)
            fractions = weights * regressors[t] / (residuals[t] + noise[t])
            steps = step_size * errors * fractions / (np.sum(fractions**2, axis=0) + model._STEP_REGULARIZATION)
            weights = np.clip(weights * (1 + abs(steps)) ** np.sign(steps), model._MIN_WEIGHT, model._MAX_WEIGHT)
    return residuals, probabilities


def suppress_residual(primary, cleaned, reference, fs, presumption_frames):
    """Return the output without latency, up to the last complete frame. `fs` must need no zero padding."""
    hop, tables = state.make_frame_config(fs)
    length, bin_count = 4 * hop, 2 * hop
    dft = np.exp(1j * np.outer(np.arange(length), compute_bin_frequencies(bin_count)))
    frames = sliding_window_view(np.pad([primary, cleaned, reference], ((0, 0), (3 * hop, 0))), length, axis=1)[
        :, ::hop
    ]
    microphone, spectra, far_end = (frames - frames.mean(axis=2, keepdims=True)) * tables[state.ANALYSIS_WINDOW] @ dft
    to_bins = np.maximum(1 - abs(tables[state.BAND_POSITIONS, :bin_count] - np.arange(state.BAND_COUNT)[:, None]), 0)
    echo_bins = abs(microphone - spectra) ** 2
    microphone, power, far_end, echo = (
        bins @ to_bins.T / to_bins.sum(axis=1)
        for bins in (*abs(np.array([microphone, spectra, far_end])) ** 2, echo_bins)
    )
    speech_weights, tilts = tables[[state.SPEECH_WEIGHTS, state.BAND_TILTS], : state.BAND_COUNT]

    noise = model._NOISE_BIAS * compute_minimum(smooth_frames(power, model._SLOW_RATE), model._SETTLING_FRAMES)
    far_end_terms, active_counts = compute_far_end_terms(far_end, echo, microphone)
    distortion = smooth_frames(echo.mean(axis=1, keepdims=True), model._BROADBAND_RATE) + 0 * echo
    regressors = np.hstack([np.stack([echo, smooth_frames(echo, model._TAIL_RATE), distortion], 1), far_end_terms])
    ratios = smooth_frames(microphone, model._REDUCTION_RATE) / smooth_frames(power, model._REDUCTION_RATE)
    is_present = np.maximum.accumulate(np.log(ratios) @ speech_weights > model._MIN_REDUCTION)
    is_present |= (active_counts > 0) & (active_counts < presumption_frames)
    fast_power = smooth_frames(power, model._FAST_RATE)
    residual, probability = track_residual(regressors, fast_power, noise, is_present, speech_weights)

    padded = np.pad(residual, ((0, 0), (1, 1)), "edge")
    residual += gains._NEIGHBOR_FRACTION * (padded[:, :-2] + padded[:, 2:])
    residual = tilts * (residual + gains._MIN_ECHO_FRACTION * smooth_frames(echo, model.ECHO_RATE))
    gates = noise / (noise + gains._GATE_OVERESTIMATE * residual)
    gates = np.maximum(gates, 1 - gains._OPEN_GATE_RATIO * residual / fast_power) @ to_bins
    noise = gains._COMFORT_NOISE_FRACTION * noise
    masking = gains._WIENER_OVERESTIMATE * residual @ to_bins
    smoothed_bands = smooth_frames(echo, model.ECHO_RATE) @ to_bins
    output, echo_power, previous_snr, seed = np.pad(cleaned, (hop, hop)), 0, 0, 0
    for t in np.flatnonzero(is_present):
        echo_power += model.ECHO_RATE * (echo_bins[t] - echo_power)
        posterior = abs(spectra[t]) ** 2 / masking[t] / (echo_power / smoothed_bands[t] + gains._FLAT_FRACTION)
        snr = previous_snr + gains._NEW_SNR_WEIGHT * (np.maximum(posterior - 1, 0) - previous_snr)
        previous_snr = (snr / (1 + snr)) ** 2 * posterior
        wiener = np.maximum(snr / (gains._HALF_GAIN_SNR + snr), gains._MIN_WIENER_GAIN)
        gain = np.maximum(probability[t] ** gains._PROBABILITY_EXPONENT * wiener, gates[t])
        uniform = np.array([seed := (1_664_525 * seed + 1_013_904_223) % 2**32 for _ in range(length)]) / 2**32 - 0.5
        comfort_noise = np.sqrt(6 * noise[t] @ to_bins * np.maximum(1 - gain**2, 0)) * uniform.view(complex)
        removed = (dft.conj() @ ((1 - gain) * spectra[t] - comfort_noise)).real / bin_count
        output[t * hop : (t + 2) * hop] -= removed[2 * hop :] * tables[state.SYNTHESIS_WINDOW, : 2 * hop]
    return output[hop : len(spectra) * hop]

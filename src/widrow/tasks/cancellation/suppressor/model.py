"""The power of the residual echo and of the noise in each band, and the evidence of near-end speech.

The residual is a non-negative sum of regressors. Its weights follow the exponentiated gradient (Kivinen and Warmuth,
1997) of the error in log power. They fall faster than they rise, so near-end speech has little effect on them.
Every quantity is a ratio of powers or is proportional to the microphone's power, so no level is assumed.

The constants were tuned on recordings of real devices, as docs/echo.md describes.
"""

import math

from widrow.kernels.jit import inline, subroutine
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.stream import StateRecord
from widrow.tasks.cancellation.suppressor.state import (
    BAND_COUNT,
    ECHO,
    ECHO_DISTORTION,
    ECHO_TAIL,
    FAR_END_DISTORTION,
    FIRST_LAG,
    HISTORY_FRAMES,
    LAG_COUNT,
    LAG_STEP_FRAMES,
    POWER_FLOOR,
    REGRESSOR_COUNT,
)
from widrow.validation import Array

# Smoothing rates, per frame.
ECHO_RATE = 0.58
_FAST_RATE = 0.8
_SLOW_RATE = 0.5
_TAIL_RATE = 0.067
_BROADBAND_RATE = 0.6
_FAR_END_RATE = 0.49

# Noise floors, by minimum statistics (Martin, 2001) over one to two windows.
_MINIMUM_WINDOW_FRAMES = 750
_SETTLING_FRAMES = 12
_NOISE_BIAS = 1.3  # power ratio of the noise to its minimum
_FAR_END_NOISE_BIAS = 3.7
_NO_MINIMUM = 1e200

# The coupling: the power of the echo over that of the far end.
_FAR_END_PEAK_DECAY = 0.97  # per frame
_COUPLING_RATE = 0.0034  # per active frame
_WEAK_FAR_END_FRACTION = 0.1  # of its typical power; a weaker frame counts as only partly active
_COUPLING_STARTUP_FRAMES = 33.0  # time constant with which the microphone stops standing in for the echo estimate

# The weights, which are power ratios.
_INITIAL_WEIGHTS = (2.5, 0.0021, 0.0011, 1.7, 0.39)  # in the order of the regressors
_INITIAL_LAG_DECAY = 0.46  # per lag; a long delay is less probable
_MIN_WEIGHT = 1e-6
_MAX_WEIGHT = 100.0
_DISTORTION_LAG_COUNT = 6
_STEP_SIZE = 0.059
_DOUBLE_TALK_STEP_SIZE = 0.015
_STEP_REGULARIZATION = 0.024  # added to the sum of the terms' squared fractions
_RISE_FACTOR = 0.1  # multiplies a positive error
_MAX_FALL = 3.0  # errors are natural logarithms of power ratios
_MAX_DOUBLE_TALK_RISE = 0.027

# Near-end speech: power that exceeds both predictions by these ratios.
_RESIDUAL_MARGIN = 27.0
_NOISE_MARGIN = 2.3
_CERTAIN_EXCESS = 0.25  # mean over the speech bands of the logarithm of that excess
_MAX_EVIDENCE = 13.0
_EVIDENCE_ATTACK_RATE = 0.0079
_EVIDENCE_RELEASE_RATE = 0.012

# Echo is present if the linear estimator removes some.
_REDUCTION_RATE = 0.03
_MIN_REDUCTION = 0.2  # mean over the speech bands of the logarithm of a power ratio; 0.9 dB
_CONFIRMATION_FRAMES = 2500.0  # of far-end activity


@subroutine
def reset_model(model: StateRecord) -> None:
    """Forget what was learned at another scale."""
    model.near_end_evidence = 0
    for band in range(BAND_COUNT):
        model.minima[0, band] = model.minima[1, band] = _NO_MINIMUM
        for index in range(REGRESSOR_COUNT):
            decay = _INITIAL_LAG_DECAY ** max(index - FIRST_LAG, 0)
            model.weights[index, band] = _INITIAL_WEIGHTS[min(index, FIRST_LAG)] * decay


@subroutine
def reset_far_end(far_end: StateRecord) -> None:
    """Forget the coupling, after a change of either scale."""
    far_end.active_frames = far_end.echo_sum = far_end.power_sum = 0


@inline
def _track_minimum(minima: Array, band: int, power: float, frame_index: int, is_settled: bool) -> float:
    """Return the minimum of `power` over the current and the previous window."""
    if frame_index % _MINIMUM_WINDOW_FRAMES == 0:
        minima[1, band] = minima[0, band] if frame_index else _NO_MINIMUM
        minima[0, band] = _NO_MINIMUM
    if is_settled:
        minima[0, band] = min(minima[0, band], power)
    return float(min(power, minima[0, band], minima[1, band]))


@subroutine
def update_powers(model: StateRecord, frame_index: int) -> None:
    """Smooth the frame's powers, estimate the noise, and set the regressors that depend on the echo estimate."""
    model.broadband_echo += _BROADBAND_RATE * (model.echo_power.mean() - model.broadband_echo)
    is_settled = model.intact_frames > _SETTLING_FRAMES
    for band in range(BAND_COUNT):
        power, echo = model.power[band], model.echo_power[band]
        model.fast_power[band] += _FAST_RATE * (power - model.fast_power[band])
        model.slow_power[band] += _SLOW_RATE * (power - model.slow_power[band])
        model.smoothed_echo[band] += ECHO_RATE * (echo - model.smoothed_echo[band])
        model.echo_tail[band] += _TAIL_RATE * (echo - model.echo_tail[band])
        minimum = _track_minimum(model.minima, band, model.slow_power[band], frame_index, is_settled)
        model.noise[band] = _NOISE_BIAS * minimum
        model.terms[ECHO, band] = echo
        model.terms[ECHO_TAIL, band] = model.echo_tail[band]
        model.terms[ECHO_DISTORTION, band] = model.broadband_echo  # distortion spreads power over all bands
    for index in range(FAR_END_DISTORTION, REGRESSOR_COUNT):
        for band in range(BAND_COUNT):
            model.terms[index, band] = 0


@subroutine
def update_far_end(model: StateRecord, far_end: StateRecord, frame_index: int, is_adapting: bool) -> float:
    """Record the far end's power above its noise, and update its coupling. Return its activity, from 0 to 1."""
    row = far_end.history[frame_index % HISTORY_FRAMES]
    for band in range(BAND_COUNT):
        far_end.smoothed_power[band] += _FAR_END_RATE * (far_end.power[band] - far_end.smoothed_power[band])
        power = far_end.smoothed_power[band]
        minimum = _track_minimum(far_end.minima, band, power, frame_index, frame_index > 2 * _SETTLING_FRAMES)
        row[band] = max(power - _FAR_END_NOISE_BIAS * minimum, 0)
    total = row.sum()
    far_end.peak_power = max(total, _FAR_END_PEAK_DECAY * far_end.peak_power, POWER_FLOOR)
    if not is_adapting or 2 * total <= far_end.smoothed_power.sum():
        return 0.0
    weak_power = _WEAK_FAR_END_FRACTION * _COUPLING_RATE * far_end.power_sum
    activity = far_end.peak_power / (far_end.peak_power + weak_power)
    far_end.active_frames += activity
    startup_weight = math.exp(-far_end.active_frames / _COUPLING_STARTUP_FRAMES)
    echo = model.echo_power.sum() + startup_weight * model.microphone_power.sum()
    far_end.echo_sum += activity * (echo - _COUPLING_RATE * far_end.echo_sum)
    far_end.power_sum += activity * (total - _COUPLING_RATE * far_end.power_sum)
    return float(activity)


@subroutine
def add_far_end_terms(model: StateRecord, far_end: StateRecord, frame_index: int, far_end_count: int) -> None:
    """Add one far end's envelope at each lag to the regressors, in the units of the echo."""
    coupling = far_end.echo_sum / (far_end.power_sum + POWER_FLOOR) / far_end_count
    recent_power = 0.0
    for lag in range(LAG_COUNT):
        row = far_end.history[(frame_index - lag * LAG_STEP_FRAMES) % HISTORY_FRAMES]
        recent_power += row.sum() if lag < _DISTORTION_LAG_COUNT else 0.0
        for band in range(BAND_COUNT):
            model.terms[FIRST_LAG + lag, band] += coupling * row[band]
    for band in range(BAND_COUNT):
        model.terms[FAR_END_DISTORTION, band] += coupling * recent_power / (_DISTORTION_LAG_COUNT * BAND_COUNT)


@subroutine
def confirm_echo(model: StateRecord, activity: float, speech_weights: Pointer) -> bool:
    """Return whether the linear estimator has recently removed echo."""
    reduction = 0.0
    for band in range(BAND_COUNT):
        model.mean_input[band] += _REDUCTION_RATE * (model.microphone_power[band] - model.mean_input[band])
        model.mean_output[band] += _REDUCTION_RATE * (model.power[band] - model.mean_output[band])
        reduction += speech_weights[band] * math.log(model.mean_input[band] / model.mean_output[band])
    is_confirmed = reduction > _MIN_REDUCTION
    model.confirmed_frames = _CONFIRMATION_FRAMES if is_confirmed else max(model.confirmed_frames - activity, 0)
    return bool(model.confirmed_frames > 0)


@subroutine
def predict_residual(model: StateRecord, speech_weights: Pointer) -> None:
    """Weight and sum the regressors, and update the evidence of near-end speech from the power that they leave."""
    for band in range(BAND_COUNT):
        model.residual[band] = POWER_FLOOR**2
    for index in range(REGRESSOR_COUNT):
        for band in range(BAND_COUNT):
            model.terms[index, band] *= model.weights[index, band]
            model.residual[band] += model.terms[index, band]
    excess = 0.0
    for band in range(BAND_COUNT):
        threshold = _RESIDUAL_MARGIN * model.residual[band] + _NOISE_MARGIN * model.noise[band]
        if model.fast_power[band] > threshold:
            excess += speech_weights[band] * math.log(model.fast_power[band] / threshold)
    change = min((excess / _CERTAIN_EXCESS) ** 2, _MAX_EVIDENCE) + POWER_FLOOR - model.near_end_evidence
    model.near_end_evidence += (_EVIDENCE_ATTACK_RATE if change > 0 else _EVIDENCE_RELEASE_RATE) * change


@subroutine
def adapt_weights(model: StateRecord) -> None:
    """Take one normalised step on the logarithms of the weights."""
    is_double_talk = model.near_end_evidence >= 1
    step_size = _DOUBLE_TALK_STEP_SIZE if is_double_talk else _STEP_SIZE
    max_rise = _MAX_DOUBLE_TALK_RISE if is_double_talk else math.inf
    for band in range(BAND_COUNT):
        predicted = model.residual[band] + model.noise[band]
        error = math.log(model.fast_power[band] / predicted)
        error = min(_RISE_FACTOR * error, max_rise) if error > 0 else max(error, -_MAX_FALL)
        norm = _STEP_REGULARIZATION * predicted**2
        for index in range(REGRESSOR_COUNT):
            norm += model.terms[index, band] ** 2
        model.steps[band] = step_size * error * predicted / norm
    for index in range(REGRESSOR_COUNT):
        for band in range(BAND_COUNT):
            change = model.steps[band] * model.terms[index, band]
            factor = (1 + max(change, 0.0)) / (1 - min(change, 0.0))  # about exp(change), and cheaper
            model.weights[index, band] = min(max(model.weights[index, band] * factor, _MIN_WEIGHT), _MAX_WEIGHT)

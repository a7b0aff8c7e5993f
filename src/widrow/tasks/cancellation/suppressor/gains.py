"""The gain at each frequency, and the comfort noise that replaces the background where the gain is low.

Without near-end speech, everything above the noise floor is gated. With it, a decision-directed Wiener gain (Ephraim
and Malah, 1984) attenuates only the frequencies at which the echo estimate is strong.
"""

import math

from widrow.kernels.jit import inline, subroutine
from widrow.kernels.simd.pointers import Pointer, get_pointer
from widrow.kernels.stream import StateRecord
from widrow.tasks.cancellation.suppressor.model import ECHO_RATE
from widrow.tasks.cancellation.suppressor.state import (
    BAND_COUNT,
    BAND_POSITIONS,
    BAND_TILTS,
    ECHO_BIN_POWER,
    ECHO_SPECTRUM,
    POWER_FLOOR,
    PREVIOUS_SNR,
    SPECTRUM,
)
from widrow.validation import Array

# Power ratios that widen the predicted residual.
_MIN_ECHO_FRACTION = 0.013  # of the echo estimate
_NEIGHBOR_FRACTION = 0.26  # of the adjacent bands
_WIENER_OVERESTIMATE = 5.0
_GATE_OVERESTIMATE = 16.0
_OPEN_GATE_RATIO = 200.0  # a band this far above it passes at once, so that the talker's first syllable is kept
_FLAT_FRACTION = 0.01  # of a band's residual, which is not at the echo estimate's harmonics

_NEW_SNR_WEIGHT = 0.031  # of the current frame in the a priori SNR
_PROBABILITY_EXPONENT = 3.9  # of the probability of near-end speech, which multiplies the Wiener gain
_HALF_GAIN_SNR = 0.28
_MIN_WIENER_GAIN = 0.0049
_COMFORT_NOISE_FRACTION = 0.6  # of the power of the noise that a gain removes

# A linear congruential generator modulo 2**32, from Numerical Recipes.
_RANDOM_MULTIPLIER = 1_664_525
_RANDOM_INCREMENT = 1_013_904_223
_RANDOM_MASK = 2**32 - 1


@inline
def _interpolate_bands(values: Array, position: float) -> float:
    band = int(position)
    return float(values[band] + (position - band) * (values[band + 1] - values[band]))


@subroutine
def _set_band_gains(model: StateRecord, tilts: Pointer) -> None:
    """Set each band's `gate`, and the `masking_power` with which the near end is compared."""
    for band in range(BAND_COUNT):
        neighbors = model.residual[max(band - 1, 0)] + model.residual[min(band + 1, BAND_COUNT - 1)]
        residual = model.residual[band] + _NEIGHBOR_FRACTION * neighbors
        residual = tilts[band] * (residual + _MIN_ECHO_FRACTION * model.smoothed_echo[band])
        noise_gain = model.noise[band] / (model.noise[band] + _GATE_OVERESTIMATE * residual)
        model.gate[band] = max(noise_gain, 1 - _OPEN_GATE_RATIO * residual / model.fast_power[band])
        model.masking_power[band] = _WIENER_OVERESTIMATE * residual


@subroutine
def compute_removed_spectrum(model: StateRecord, buffers: Array, tables: Array, comfort_gain: float) -> None:
    """Replace the row `SPECTRUM` by the part of it to remove, less the comfort noise.

    `comfort_gain` is the power ratio that compensates for zero padding.
    """
    bin_count = tables.shape[1] // 2
    spectrum, echo = get_pointer(buffers[SPECTRUM]), get_pointer(buffers[ECHO_SPECTRUM])
    echo_powers, previous_snrs = get_pointer(buffers[ECHO_BIN_POWER]), get_pointer(buffers[PREVIOUS_SNR])
    positions = get_pointer(tables[BAND_POSITIONS])
    _set_band_gains(model, get_pointer(tables[BAND_TILTS]))
    speech_gain = min(model.near_end_evidence, 1.0) ** _PROBABILITY_EXPONENT
    # The real and the imaginary part are each uniform over a unit range, and so have the variance 1 / 12.
    noise_scale = 6 * _COMFORT_NOISE_FRACTION * comfort_gain
    random_state = int(model.random_state)
    for k in range(bin_count):
        position = positions[k]
        echo_powers[k] += ECHO_RATE * (echo[k] ** 2 + echo[bin_count + k] ** 2 + POWER_FLOOR - echo_powers[k])
        shape = echo_powers[k] / _interpolate_bands(model.smoothed_echo, position) + _FLAT_FRACTION
        power = spectrum[k] ** 2 + spectrum[bin_count + k] ** 2
        posterior_snr = power / (shape * _interpolate_bands(model.masking_power, position))
        snr = previous_snrs[k] + _NEW_SNR_WEIGHT * (max(posterior_snr - 1, 0.0) - previous_snrs[k])
        previous_snrs[k] = (snr / (1 + snr)) ** 2 * posterior_snr + POWER_FLOOR
        wiener_gain = max(snr / (_HALF_GAIN_SNR + snr), _MIN_WIENER_GAIN)
        gain = max(speech_gain * wiener_gain, _interpolate_bands(model.gate, position))
        amplitude = math.sqrt(noise_scale * _interpolate_bands(model.noise, position) * max(1 - gain**2, 0.0))
        for index in (k, bin_count + k):
            random_state = (random_state * _RANDOM_MULTIPLIER + _RANDOM_INCREMENT) & _RANDOM_MASK
            spectrum[index] = (1 - gain) * spectrum[index] - amplitude * (random_state * 2.0**-32 - 0.5)
    model.random_state = random_state

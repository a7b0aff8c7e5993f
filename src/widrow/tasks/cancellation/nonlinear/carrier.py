"""Finding a carrier offset between a complex reference and the primary, from the peak of their ambiguity function."""

from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.nonlinear.excerpts import select_excerpt, standardize_rows
from widrow.tasks.cancellation.nonlinear.regression import PathRegression
from widrow.tasks.cancellation.nonlinear.screening import MIN_SAMPLE_COUNT, select_strongest_references
from widrow.tasks.cancellation.nonlinear.transform import make_phasor
from widrow.tasks.cancellation.spectra import abs_squared, filter_circularly, to_single
from widrow.validation import Array

_EXCERPT_SAMPLES = 16_384
_MAX_LAG_FRACTION = 0.25  # of the excerpt
_SHORT_LAGS = (0, 2, 4)  # tested besides the peak of the lag search, which misses weak interference
_NEWTON_STEP_COUNT = 4
_MIN_PEAK_RATIO = 30.0  # of the peak's power, less that with no offset, to the power that chance gives
_UNRELATED_LAG_FRACTIONS = (0.29, 0.47)  # of the excerpt
_MIN_LAG_CONTRAST = 3.0  # of the peak's power to that at an unrelated lag; two tones match at every lag
_MIN_CYCLE_COUNT = 0.02  # in the excerpt; a slower rotation is left to the estimators


class Carrier(NamedTuple):
    offset: float  # in cycles per sample
    path: Path  # fixed, to the derotated primary


class _Peak(NamedTuple):
    power: float
    frequency: float
    lag: int
    reference_index: int


def find_carrier(primary: Array, references: Array, path: Path, *, is_causal: bool) -> Carrier | None:
    """Return the frequency shift of the strongest copy of a reference in `primary`, if it has one.

    `path` is the estimate with no shift. NaN marks a gap.
    """
    rows = select_excerpt(np.where(np.isnan(primary), np.nan, references[path.energies.argmax()]), _EXCERPT_SAMPLES)
    excerpt, offsets, scales = standardize_rows(references[:, rows])
    target, target_offset, target_scale = standardize_rows(primary[rows])
    d, x = to_single(np.nan_to_num(target)), to_single(np.nan_to_num(excerpt))
    peak = max(_find_peak(d, x[index], index, is_causal) for index in select_strongest_references(path))
    if not _is_peak_significant(d, x[peak.reference_index], peak):
        return None
    # Multipath is noise in the estimate from one lag, so it is refined on the output of the whole path.
    excerpt[np.isfinite(excerpt).sum(axis=1) < MIN_SAMPLE_COUNT // 2] = 0
    frequency = estimate_frequency(d * np.roll(x[peak.reference_index], peak.lag).conj())
    impulse = Path.from_response(np.eye(len(references))[[peak.reference_index]], peak.lag)
    derotated = target * make_phasor(-frequency, len(target))
    regression = PathRegression(derotated, excerpt, 0, impulse, 0 if is_causal else None)
    if regression.valid_count < MIN_SAMPLE_COUNT // 2:
        return None
    regression.refit(regression.transform(np.nan_to_num(excerpt)))
    signals = np.nan_to_num(references - offsets[:, np.newaxis]) / scales[:, np.newaxis]
    output = filter_circularly(signals, regression.response, regression.delay, len(primary))
    frequency = estimate_frequency(np.nan_to_num(primary - target_offset) / target_scale * output.conj())
    shifted_path = Path.from_response(regression.response * target_scale / scales, regression.delay)
    shifted_path.energies[:] = abs_squared(regression.response).sum(axis=0)
    return Carrier(frequency, shifted_path) if abs(frequency) * len(d) > _MIN_CYCLE_COUNT else None


def _find_peak(d: Array, x: Array, reference_index: int, is_causal: bool) -> _Peak:
    """Search in frequency at a few lags. A shift does not affect the correlation of `x[n] * conj(x[n - 1])`."""
    products = np.array([each * np.roll(each, 1).conj() for each in (d, x)])
    spectra = fft.fft(products - products.mean(axis=1, keepdims=True), fft.next_fast_len(len(d)))
    correlation = np.abs(fft.ifft(spectra[0] * spectra[1].conj()))
    max_lag = int(_MAX_LAG_FRACTION * len(d))
    searched_lags = np.arange(0 if is_causal else -max_lag, max_lag)
    lags = [int(searched_lags[correlation[searched_lags].argmax()]), *_SHORT_LAGS]
    return max(_Peak(*_measure_peak(d, x, lag), lag, reference_index) for lag in lags)


def _measure_peak(d: Array, x: Array, lag: int) -> tuple[float, float]:
    """Return the power and the frequency of the strongest line in `d[n] * conj(x[n - lag])`."""
    powers = abs_squared(fft.fft(d * np.roll(x, lag).conj(), fft.next_fast_len(2 * len(d))))
    index = int(powers.argmax())
    return float(powers[index]), (index / len(powers) + 0.5) % 1 - 0.5


def _is_peak_significant(d: Array, x: Array, peak: _Peak) -> bool:
    products = d * np.roll(x, peak.lag).conj()
    chance_power = np.vdot(products, products).real
    if peak.power <= _MIN_PEAK_RATIO * chance_power:
        return False
    power = abs(products @ make_phasor(-estimate_frequency(products), len(d))) ** 2
    if power - abs(products.sum(dtype=complex)) ** 2 <= _MIN_PEAK_RATIO * chance_power:
        return False
    unrelated_powers = [_measure_peak(d, x, peak.lag + int(each * len(d)))[0] for each in _UNRELATED_LAG_FRACTIONS]
    return peak.power > _MIN_LAG_CONTRAST * min(unrelated_powers)


def estimate_frequency(samples: Array) -> float:
    """Return the frequency of the periodogram's maximum in cycles per sample, by Newton's method from the DFT's."""
    powers = abs_squared(fft.fft(samples, fft.next_fast_len(4 * len(samples))))
    frequency = int(powers.argmax()) / len(powers)
    angles = 2 * np.pi * (np.arange(len(samples)) - len(samples) / 2)
    for _ in range(_NEWTON_STEP_COUNT):
        rotated = samples * np.exp(-1j * frequency * angles)
        value, slope, curvature = rotated.sum(), -1j * (rotated @ angles), -(rotated @ angles**2)
        second_derivative = (curvature * value.conjugate()).real + abs(slope) ** 2
        if second_derivative < 0:
            step = -(slope * value.conjugate()).real / second_derivative
            frequency += float(np.clip(step, -1 / len(powers), 1 / len(powers)))
    return (frequency + 0.5) % 1 - 0.5

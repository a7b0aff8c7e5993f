"""Jumps in the amplitude or phase of a line, by the generalised likelihood ratio (Willsky and Jones, 1976)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, linalg, ndimage

from widrow.kernels.lpc import interpolate_gaps
from widrow.tasks.cancellation.mains import fold_frequency
from widrow.tasks.signals import compute_frame_power
from widrow.validation import Array

_MIN_SAMPLES_PER_PERIOD = 12  # after decimation
_WHITENER_ORDER = 8
_SPECTRUM_PERIODS = 40  # the length of a frame
_KAISER_BETA = 12
_LINE_HALF_WIDTH_BINS = 5
_MIN_FLOOR_FRACTION = 1e-9  # of the mean power
_HALF_WIDTH_PERIODS = 3  # of the shortest window
_MIN_HALF_WIDTH_SAMPLES = 14
_WIDTH_FACTORS = (1, 2, 6)  # a short window separates close jumps, and a long one detects small jumps
_FRAME_HALF_WIDTHS = 16
_NUISANCE_ORDERS = (0, 2, 3)
_MAX_DEGREES_OF_FREEDOM = 150  # the noise of a real signal is not white or stationary over more samples
_MIN_LOG_LIKELIHOOD_RATIO = 15.0
_MIN_LARGE_STEP_FRACTION = 0.01  # of the line's energy in a window

_MIN_BURST_POWER_RATIO = 4  # over the power of the signal of interest
_MIN_BURST_HUM_FRACTION = 0.02
_MAX_BURST_HUM_RATIO = 5  # a reversal of the phase leaves 4 times the hum's power
_MIN_PIECE_PERIODS = 0.9


def find_change_points(samples: Array, is_valid: Array, frequency: float, known: Array) -> Array:
    """Return `known` and the indices at which the line at `frequency`, in cycles per sample, jumps."""
    factor = max(int(1 / (frequency * _MIN_SAMPLES_PER_PERIOD)), 1)
    samples = samples if is_valid.all() else interpolate_gaps(samples, is_valid)
    if factor > 1:
        for _ in range(2):
            samples = ndimage.uniform_filter1d(samples, factor | 1)
    samples, frequency = samples[::factor], frequency * factor
    min_half_width = _get_min_half_width(frequency)
    half_widths = [min_half_width * each for each in _WIDTH_FACTORS if 8 * min_half_width * each < len(samples)]
    if not half_widths:
        return known
    whitener = _fit_floor_whitener(samples, frequency)
    whitened = np.convolve(samples - samples.mean(), whitener)[: len(samples)]
    change_points = known
    for half_width in half_widths:
        peaks = factor * _find_steps(whitened, whitener, 2 * np.pi * frequency, half_width)
        following = np.searchsorted(change_points, peaks)
        distances = np.minimum(change_points[following] - peaks, peaks - change_points[following - 1])
        change_points = np.union1d(change_points, peaks[distances > factor * half_width])
    return change_points


def revise_change_points(residual: Array, edges: Array, known: Array, end_amplitudes: Array, frequency: float) -> Array:
    """Return `edges`, each moved to the sample that fits best, or else with a neighbour if a burst of hum remains.

    `end_amplitudes` has a row for each piece, with the line's complex amplitude at its start and at its stop.
    """
    reach = 2 * _get_min_half_width(frequency)
    steps = np.concatenate([[0], end_amplitudes[1:, 0] - end_amplitudes[:-1, 1], [0]])
    revised = []
    for index, edge in enumerate(edges.tolist()):
        start, stop = edges[max(index - 1, 0)], edges[min(index + 1, len(edges) - 1)]
        times = np.arange(max((start + edge) // 2 + 1, edge - reach), min((stop + edge) // 2, edge + reach))
        if edge not in known and len(times):
            step = (steps[index] * np.exp(2j * np.pi * frequency * (times - edge))).real
            baseline = ndimage.median_filter(residual[times], 2 * round(1 / frequency) + 1, mode="mirror")
            values = residual[times] - baseline + step * (times >= edge)
            costs = np.append(0, np.cumsum(values**2 - (values - step) ** 2))
            if (best := times[0] + int(costs.argmin())) != edge:
                revised.append(best)
                continue
        hum_power = np.abs(end_amplitudes[max(index - 1, 0) : index + 1]).max() ** 2 / 2
        before = _measure_burst(residual[start:edge][::-1], reach, frequency, hum_power)
        revised += [edge - before, edge, edge + _measure_burst(residual[edge:stop], reach, frequency, hum_power)]
    return np.unique(revised)


def _get_min_half_width(frequency: float) -> int:
    return max(round(_HALF_WIDTH_PERIODS / frequency), _MIN_HALF_WIDTH_SAMPLES)


def _measure_burst(residual: Array, max_length: int, frequency: float, hum_power: float) -> int:
    """Return the length of the sinusoid with which `residual` starts, or 0 unless a jump of the hum explains it."""
    if len(residual) < 2 * max_length:
        return 0
    lengths = np.arange(1, max_length + 1)
    values = residual[:max_length] - np.median(residual[: 2 * max_length])
    energies = 2 * np.abs(np.cumsum(values * np.exp(-2j * np.pi * frequency * lengths))) ** 2 / lengths
    noise_power = residual[max_length : 3 * max_length].var()
    min_power = max(_MIN_BURST_POWER_RATIO * noise_power, _MIN_BURST_HUM_FRACTION * hum_power)
    length = int(np.argmax(energies - min_power / 2 * lengths)) + 1
    is_hum = min_power < energies[length - 1] / length < _MAX_BURST_HUM_RATIO * hum_power
    return length if is_hum and length * frequency >= _MIN_PIECE_PERIODS else 0


def _fit_floor_whitener(samples: Array, frequency: float) -> Array:
    """Return the prediction error filter of the spectrum without the line."""
    length = min(2 * round(_SPECTRUM_PERIODS / frequency / 2), len(samples) // 2 * 2)
    frames = samples[: len(samples) // length * length].reshape(-1, length)
    frames = frames - frames.mean(axis=1, keepdims=True)
    powers = np.median(compute_frame_power(frames, np.kaiser(length, _KAISER_BETA)), axis=0)  # most have no jump
    bins = np.arange(len(powers))
    is_floor = np.abs(bins - fold_frequency(frequency * length, length)) > _LINE_HALF_WIDTH_BINS
    log_floor = np.interp(bins, bins[is_floor], np.log(powers[is_floor] + 1e-100))
    floor = np.exp(log_floor) + _MIN_FLOOR_FRACTION * powers.mean()
    autocorrelation = fft.irfft(floor)[: _WHITENER_ORDER + 1]
    return np.append(1, -linalg.solve_toeplitz(autocorrelation[:-1], autocorrelation[1:]))


def _find_steps(whitened: Array, whitener: Array, angular_frequency: float, half_width: int) -> Array:
    """Return the centres of the windows in which a step fits far better than a smooth change."""
    times = np.arange(-half_width - _WHITENER_ORDER, half_width)
    carrier = np.exp(1j * angular_frequency * times)
    smooth = [carrier * (times / half_width) ** degree for degree in range(3)]
    smooth += [carrier**order for order in _NUISANCE_ORDERS]
    columns = np.array([np.convolve(column, whitener, "valid") for column in [*smooth, carrier * (times >= 0)]])
    smooth_basis = linalg.orth(np.concatenate([columns[:-1].real, columns[:-1].imag]).T, 1e-6)
    step = np.column_stack([columns[-1].real, columns[-1].imag])
    step_basis = linalg.orth(step - smooth_basis @ (smooth_basis.T @ step), 1e-6)

    window_count = len(whitened) - 2 * half_width + 1
    fft_length = fft.next_fast_len(_FRAME_HALF_WIDTHS * half_width, real=True)  # for overlap-save
    hop = fft_length - 2 * half_width + 1
    spectra = fft.rfft(sliding_window_view(np.pad(whitened, (0, fft_length)), fft_length)[:window_count:hop])

    def compute_energies(basis: Array) -> Array:
        projections = (fft.irfft(spectra * each.conj(), fft_length)[:, :hop] for each in fft.rfft(basis.T, fft_length))
        return np.ravel(sum(each * each for each in projections))[:window_count]

    cumulative_energies = np.append(0, np.cumsum(whitened**2))
    step_energies = compute_energies(step_basis)
    energies = cumulative_energies[2 * half_width :] - cumulative_energies[:window_count]
    smooth_energies = compute_energies(smooth_basis)
    residual_energies = (energies - smooth_energies - step_energies).clip(0)
    residual_energies += _MIN_FLOOR_FRACTION * energies.mean() + 1e-300
    ratios = step_energies / residual_energies
    is_peak = ratios == ndimage.maximum_filter1d(ratios, 2 * half_width + 1)
    # A residual as large as the line may be a second jump in the window, so that much does not count as noise.
    typical_energy, line_energy = (np.median(each[::half_width]) for each in (residual_energies, smooth_energies))
    is_large = step_energies > _MIN_LARGE_STEP_FRACTION * line_energy
    noise_energies = residual_energies - is_large * (residual_energies - typical_energy).clip(0, line_energy)
    degrees_of_freedom = min(2 * half_width - 2 * len(columns) + 1, _MAX_DEGREES_OF_FREEDOM)
    min_ratio = np.expm1(2 * _MIN_LOG_LIKELIHOOD_RATIO / degrees_of_freedom)
    return np.asarray(half_width + np.flatnonzero(is_peak & (step_energies > min_ratio * noise_energies)))

"""Validation of an estimate against the primary: as a whole, at the ends of the segment, and at suspected faults."""

import itertools
import operator

import numpy as np

from widrow.kernels import stream
from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.estimator import ChannelEstimate
from widrow.tasks.cancellation.faults import Fault
from widrow.tasks.cancellation.preprocess import StandardizedReferences, StandardizedSignal
from widrow.tasks.cancellation.spectra import abs_squared, compute_spectrum, convolve, smooth_periodogram, to_single
from widrow.validation import Array

_PSD_FLOOR_FRACTION = 1e-6  # of the mean PSD of the baseline's residual
_GLITCH_HALF_WIDTH_SAMPLES = 8
_MIN_GLITCH_ENERGY_RATIO = 4  # of the residual's differences over the primary's
_MAX_BOUNDARY_TAP_COUNT = 2048  # the cost is quadratic
_MIN_TRIGGER_EVENT_COUNT = 3
_MIN_REFERENCE_SHARE = 0.01  # of the interference's energy
_EVENT_MARGIN_SAMPLES = 64
# Subtracting real interference can raise the variance, as when a trend in the signal of interest opposes it. Correct
# results have reached 3.7 dB.
_MAX_VARIANCE_RATIO = 2.5
_get_reference_index = operator.attrgetter("reference_index")


def compute_log_likelihood_ratio(primary: StandardizedSignal, candidate: Array, baseline: Array) -> float:
    """Return the Whittle (1953) log likelihood of the residual of `candidate`, minus that of `baseline`."""
    residuals = to_single(np.array([primary.fill_gaps(primary.samples - each) for each in (candidate, baseline)]))
    psd, baseline_psd = (smooth_periodogram(row, len(candidate)) for row in abs_squared(compute_spectrum(residuals)))
    psd_floor = _PSD_FLOOR_FRACTION * baseline_psd.mean()
    return float(np.log((baseline_psd + psd_floor) / (psd + psd_floor)).sum(dtype=float))


def bridge_false_transients(primary: StandardizedSignal, interference: Array) -> None:
    """Interpolate `interference`, in place, wherever subtracting it would add a large transient to the primary.

    A click or a dropout in a reference alone does that. A spike in the signal of interest is in the primary too, so
    it is kept whatever its size.
    """
    peak, residual_peak = _compute_peak_powers(primary.samples, interference, primary.sample_count)
    if residual_peak <= peak:
        return
    residual = primary.samples - interference
    indices = np.flatnonzero((abs_squared(residual) > peak) & primary.is_valid)
    offsets = np.arange(-_GLITCH_HALF_WIDTH_SAMPLES, _GLITCH_HALF_WIDTH_SAMPLES + 1)
    rows = np.clip(indices[:, np.newaxis] + offsets, 0, primary.sample_count - 1)
    residual_energy, primary_energy = (
        abs_squared(np.diff(each[rows])).sum(axis=1) for each in (residual, primary.samples)
    )
    is_kept = np.ones(len(interference), bool)
    is_kept[rows[residual_energy > _MIN_GLITCH_ENERGY_RATIO * primary_energy]] = False
    interference[~is_kept] = np.interp(np.flatnonzero(~is_kept), np.flatnonzero(is_kept), interference[is_kept])


def select_boundary_conditions(primary: StandardizedSignal, references: Array, path: Path, interference: Array) -> None:
    """Remove from `interference`, in place, what extrapolating `references` added at an end where they were at rest."""
    sample_count, max_delay = primary.sample_count, path.delay + path.taps - 1
    if path.taps > _MAX_BOUNDARY_TAP_COUNT:
        return
    head = 0, min(max(max_delay + 1, 0), sample_count), path.weights[0]
    tail = max(sample_count + path.delay - 1, 0), sample_count, path.weights[-1]
    for start, stop, weights in (head, tail):
        rows = slice(start, stop)
        extrapolation = np.zeros_like(interference[rows])
        _filter_extrapolation(references, sample_count, weights, start - path.delay, extrapolation)
        _subtract_if_smoother(primary.samples[rows], primary.is_valid[rows], interference[rows], extrapolation)


def confirm_faults(
    primary: StandardizedSignal,
    references: StandardizedReferences,
    estimate: ChannelEstimate,
    faults: list[Fault],
    unrepaired: Array,
) -> list[Fault]:
    """Return the suspected faults that the primary does not share, given the `estimate` from repaired `references`.

    Several jumps in a reference that explains nothing else may be trigger pulses, so they are not confirmed.
    """
    path = estimate.get_fixed_path()
    residual = np.where(primary.is_valid, primary.samples - estimate.interference, np.nan)[: primary.sample_count]
    margin = _EVENT_MARGIN_SAMPLES + estimate.path.taps
    confirmed = []
    for index, group in itertools.groupby(sorted(faults, key=_get_reference_index), _get_reference_index):
        suspected, row = list(group), int(np.count_nonzero(references.is_active[:index]))
        if not (references.is_active[index] and path.energies[row] > _MIN_REFERENCE_SHARE * path.energies.sum()):
            events = [fault for fault in suspected if fault.kind != "drift"]
            confirmed += suspected if len(events) < _MIN_TRIGGER_EVENT_COUNT else []
            continue
        response = path.weights[0, :, row]
        standardized = (unrepaired[index] - references.means[row]) / references.scales[row]
        repair = np.nan_to_num(standardized - references.signals[row, : len(standardized)])
        reach = abs(path.delay) + path.taps
        output = convolve(np.pad(repair, reach, "edge"), response)[reach - path.delay :][: len(repair)]
        for fault in suspected:
            if fault.kind == "drift" and fault.excess is not None:
                rows, change = slice(None), fault.excess * response.sum() / references.scales[row]
            else:
                start, stop = (edge + estimate.path.delay for edge in (fault.rows.start, fault.rows.stop))
                rows = slice(max(start - margin, 0), max(stop + 2 * margin, 0))
                change = output[rows]
            is_valid = ~np.isnan(residual[rows])
            before, after = residual[rows][is_valid], (residual[rows] - change)[is_valid]
            max_ratio = _MAX_VARIANCE_RATIO if fault.kind == "drift" else 1
            if not len(before) or after.var() >= max_ratio * before.var():
                confirmed.append(fault)
    return confirmed


def is_offset_supported(primary: StandardizedSignal, interference: Array, deviation: complex, offset: complex) -> bool:
    """Return whether a segment whose mean is `deviation` from the recording's could have `offset` as interference."""
    residual = primary.compute_residual(interference)
    power = np.vdot(residual, residual).real / primary.valid_count
    return bool(power + abs(deviation - offset) ** 2 < _MAX_VARIANCE_RATIO * (power + abs(deviation) ** 2))


@kernel
def _compute_peak_powers(samples: Array, interference: Array, sample_count: int) -> tuple[float, float]:
    """Return the largest squared magnitudes of `samples` and of `samples - interference`."""
    # Non-negative floats have the order of their bit patterns, and only an integer maximum is vectorised.
    peak = residual_peak = np.int64(0)
    for n in range(sample_count):
        peak = max(peak, np.float64(stream.abs_squared(samples[n])).view(np.int64))
        residual_peak = max(residual_peak, np.float64(stream.abs_squared(samples[n] - interference[n])).view(np.int64))
    return np.int64(peak).view(np.float64), np.int64(residual_peak).view(np.float64)


@kernel
def _filter_extrapolation(references: Array, sample_count: int, weights: Array, first_index: int, out: Array) -> None:
    """Add to `out` the response to the samples of the circular `references` that are outside the recording."""
    for n in range(len(out)):
        for tap in range(len(weights)):
            index = first_index + n - tap
            if not 0 <= index < sample_count:
                for row in range(len(references)):
                    out[n] += weights[tap, row] * references[row, index % references.shape[1]]


@kernel
def _subtract_if_smoother(samples: Array, is_valid: Array, interference: Array, component: Array) -> None:
    """Subtract `component` from `interference` if that reduces the energy of the residual's differences.

    Differences ignore the slow part of the signal of interest, which is usually the strongest.
    """
    energy_change = 0.0
    for n in range(1, len(samples)):
        if is_valid[n] and is_valid[n - 1]:
            difference = samples[n] - interference[n] - samples[n - 1] + interference[n - 1]
            new_difference = difference + component[n] - component[n - 1]
            energy_change += stream.abs_squared(new_difference) - stream.abs_squared(difference)
    if energy_change < 0:
        for n in range(len(samples)):
            interference[n] -= component[n]

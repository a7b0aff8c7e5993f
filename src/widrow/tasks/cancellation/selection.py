"""Selection of the cheapest offline estimator that the evidence supports, for each channel of a segment."""

import functools
import math
from copy import replace

import numpy as np

from widrow.tasks.cancellation import coupling
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.estimator import ChannelEstimate, Segment
from widrow.tasks.cancellation.fixed import model as fixed_path
from widrow.tasks.cancellation.leakage import transients
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.spectra import abs_squared, compute_spectrum, convolve, filter_circularly, to_single
from widrow.tasks.cancellation.validate import (
    bridge_false_transients,
    compute_log_likelihood_ratio,
    select_boundary_conditions,
)
from widrow.tasks.signals import compute_ratio_db

MAX_SMOOTHER_WEIGHT_COUNT = 4096  # taps times references
_MAX_WEIGHT_ENERGY = 30.0  # for signals of unit variance; larger weights mostly cancel each other
_MIN_RESTART_LOG_LIKELIHOOD = 20.0
_MAX_SHORT_TAP_COUNT = 48  # a smoother that needs fewer leaves nothing for the echo canceller
_MIN_LONG_TAP_COUNT = 896  # from which the echo canceller is as accurate as the smoother
_MAX_SMOOTHER_OPERATION_COUNT = 2e10  # squared weights times samples, for a long path; about two seconds
_MAX_EXHAUSTIVE_SAMPLES = 32_768  # up to which the smoother is tried on a response of moderate length
_MAX_OVERSAMPLED_SAMPLES = 2**18  # the same, on any response if the interference is oversampled
_OVERSAMPLED_BIN_FRACTION = 0.125
_OVERSAMPLED_POWER_FRACTION = 0.98  # in that fraction of the bins, from the lowest
_RESPONSE_ENERGY_QUANTILES = (0.005, 0.995)
_MIN_ECHO_GAIN_DB = 1.0  # over the smoother; so many weights fit some of the signal too
_MIN_COUPLING_GAIN_DB = 0.1  # on a long path
_MAX_TRANSIENT_GAIN_DB = 1.0  # of a filter over one gain; fitted events improve only the lowest frequencies
_TRANSIENT_NOTE = (
    "The primary's own events are in the reference too, so the path was limited to one gain, which preserves them."
)


def select_estimate(segment: Segment, primary: StandardizedSignal) -> ChannelEstimate:
    """Run the estimators in order of cost, each only if the evidence calls for it, and return the best estimate."""
    if not (primary.scale and len(segment.references)):
        return ChannelEstimate.make_empty(segment, "")
    estimate = _fit_fixed_path(segment, primary)
    options = segment.options
    if gain_estimate := _fit_gains_if_transients_leak(segment, primary, estimate):
        return gain_estimate
    is_uncorrelated = options.is_unmatched and not (estimate.path.taps or estimate.response_length)
    if is_uncorrelated and not segment.has_narrowband_reference:
        return estimate  # a time-varying path could only fit the harmonics of one voice to those of another
    is_constrained = options.taps not in (None, estimate.path.taps) or options.memory not in (None, math.inf)
    if not (estimate.is_adequate or is_constrained):
        estimate = _fit_varying_gain(segment, primary, estimate) or estimate
    if estimate.is_adequate and not is_constrained:
        return _correct_estimate(segment, primary, _validate_estimate(segment, primary, estimate))

    if not estimate.is_adequate and (time_constant := _find_ac_coupling(segment, primary, estimate.path)):
        coupled = _estimate_with_ac_coupling(segment, primary, time_constant)
        if coupled.path.taps < fixed_path.MAX_WEIGHT_COUNT:
            return coupled
        # The test assumes a short path. A long one can resemble the filter by chance.
        uncoupled = _select_general_estimate(segment, primary, estimate)
        return coupled if _compute_gain_db(primary, coupled, uncoupled) > _MIN_COUPLING_GAIN_DB else uncoupled
    return _select_general_estimate(segment, primary, estimate)


def _select_general_estimate(
    segment: Segment, primary: StandardizedSignal, estimate: ChannelEstimate
) -> ChannelEstimate:
    """Return the estimate of the smoother or the echo canceller. `estimate` is that of the fixed-path estimator."""
    options = segment.options
    tap_count = options.taps or estimate.response_length
    if not estimate.is_adequate and segment.has_narrowband_reference:
        # A long filter on a tone imitates a varying gain, which is a poor start for the smoother.
        estimate = _fit_fixed_path(segment, primary, is_short=True)

    # The other estimators are imported on demand, because their kernels take time to load.
    @functools.cache
    def estimate_echo() -> ChannelEstimate:
        from widrow.tasks.cancellation.echo import offline as echo_canceller

        return echo_canceller.estimate_interference(segment, primary)

    is_real = segment.dtype is float
    if is_real and (options.taps or 0) * len(segment.references) > MAX_SMOOTHER_WEIGHT_COUNT:
        return estimate_echo()
    is_long = is_real and tap_count >= fixed_path.MAX_WEIGHT_COUNT
    is_smoother_slow = tap_count >= _MIN_LONG_TAP_COUNT or primary.sample_count > _MAX_EXHAUSTIVE_SAMPLES
    if is_long and is_smoother_slow:
        is_length_reliable = options.taps or not (segment.has_narrowband_reference or _is_oversampled(estimate_echo()))
        if is_length_reliable and _is_echo_conclusive(primary, estimate_echo(), estimate, tap_count):
            return estimate_echo()
    from widrow.tasks.cancellation.smoother import model as smoother

    estimate = _validate_estimate(segment, primary, smoother.estimate_interference(segment, primary, estimate.path))
    # Sidelobes of the correlation, as from a drifting path, can make a short response look long.
    is_short = estimate.path.taps and estimate.response_length < _MAX_SHORT_TAP_COUNT and not is_smoother_slow
    estimate = _correct_estimate(segment, primary, estimate)
    if is_long and not is_short and _is_echo_better(primary, estimate_echo(), estimate):
        return estimate_echo()
    return estimate


def apply_path(segment: Segment, primary: StandardizedSignal, path: Path) -> ChannelEstimate:
    """Return the estimate of a fixed `path` that was fitted elsewhere."""
    estimate = ChannelEstimate.make_empty(segment, "the fitted model")
    if not (primary.scale and path.weights.any()):
        return estimate
    return _validate_estimate(segment, primary, _make_fixed_estimate(segment, path, estimate.method))


def _make_fixed_estimate(segment: Segment, path: Path, method: str) -> ChannelEstimate:
    outputs = np.array(
        [
            filter_circularly(signal[np.newaxis], response[:, np.newaxis], path.delay, segment.padded_length)
            for signal, response in zip(segment.references.signals, path.weights[0].T, strict=True)
        ]
    )
    return ChannelEstimate(outputs.sum(axis=0), replace(path, energies=np.vecdot(outputs, outputs).real), method)


def _fit_gains_if_transients_leak(
    segment: Segment, primary: StandardizedSignal, estimate: ChannelEstimate
) -> ChannelEstimate | None:
    """Return the estimate with one gain for each reference, if `estimate` has fitted the primary's own events."""
    options = segment.options
    if options.signal_leakage is False or options.taps or segment.dtype is complex:
        return None
    # Sources that mix without delay give a two-sided filter, unlike a physical path.
    if not estimate.path.delay < 0 < estimate.path.delay + estimate.path.taps:
        return None
    rows = primary.is_valid if len(primary.gap_indices) else slice(primary.sample_count)
    samples, references = primary.samples[rows], segment.references.signals[:, rows]
    if not transients.detect_fitted_transients(samples, references, estimate.interference[rows]):
        return None
    path = Path.from_response(transients.fit_gains(samples, references)[np.newaxis], 0)
    gain_estimate = _make_fixed_estimate(segment, replace(path, notes=(_TRANSIENT_NOTE,)), estimate.method)
    return gain_estimate if _compute_gain_db(primary, estimate, gain_estimate) < _MAX_TRANSIENT_GAIN_DB else None


def _fit_varying_gain(segment: Segment, primary: StandardizedSignal, fixed: ChannelEstimate) -> ChannelEstimate | None:
    """Return the estimate of the response of `fixed` with a varying gain, if that is adequate."""
    is_short = fixed.path.taps and fixed.response_length < fixed_path.MAX_WEIGHT_COUNT
    if not is_short or segment.dtype is complex or segment.options.memory or segment.options.taps:
        return None
    if segment.has_narrowband_reference:  # the response may be imitating the gain
        return None
    from widrow.tasks.cancellation.fixed import gain

    return gain.estimate_interference(segment, primary, fixed.path)


def _find_ac_coupling(segment: Segment, primary: StandardizedSignal, path: Path) -> float | None:
    """Return the time constant of a high-pass filter that only the primary has passed through, in samples."""
    is_searched = path.taps and segment.dtype is float and not segment.options.taps
    if not is_searched or segment.has_narrowband_reference:
        return None
    peak_delay = path.delay + int(np.abs(path.weights[0]).sum(axis=1).argmax())
    spectrum = compute_spectrum(to_single(primary.fill_gaps(primary.samples.copy())))
    return coupling.find_time_constant(spectrum, segment.reference_spectra, peak_delay)


def _estimate_with_ac_coupling(segment: Segment, primary: StandardizedSignal, time_constant: float) -> ChannelEstimate:
    """Estimate from references that have passed through the same high-pass filter."""
    frequencies = 2 * np.pi * np.fft.rfftfreq(segment.padded_length)
    filtered = segment.filter_references(coupling.compute_highpass_response(time_constant, frequencies))
    estimate = _select_general_estimate(filtered, primary, _fit_fixed_path(filtered, primary))
    path = estimate.get_fixed_path()
    if not path.taps:
        return estimate
    tail = coupling.compute_highpass_tail(time_constant)
    correction = Path.from_response(np.column_stack([convolve(tail, taps) for taps in path.weights[0].T]), path.delay)
    estimate = estimate.add_correction(np.zeros_like(estimate.interference), correction)
    return estimate._replace(coupling_samples=time_constant)


def _correct_estimate(segment: Segment, primary: StandardizedSignal, estimate: ChannelEstimate) -> ChannelEstimate:
    """Add what the transfer functions still find in the residual, unless the user has fixed the path's extent."""
    options = segment.options
    if not estimate.is_whitening_strong or options.taps or options.delay is not None or segment.dtype is complex:
        return estimate
    if not (path := segment.transfer_functions.fit_correction(primary, estimate.interference)):
        return estimate
    output = filter_circularly(segment.references.signals, path.weights[0], path.delay, segment.padded_length)
    return estimate.add_correction(output, path)


def _is_oversampled(estimate: ChannelEstimate) -> bool:
    """Return whether the interference has so little bandwidth that a long response has few degrees of freedom."""
    if len(estimate.interference) > _MAX_OVERSAMPLED_SAMPLES:
        return False
    powers = abs_squared(compute_spectrum(to_single(estimate.interference)))
    low_power = powers[: int(_OVERSAMPLED_BIN_FRACTION * len(powers))].sum()
    return bool(low_power > _OVERSAMPLED_POWER_FRACTION * powers.sum())


def _is_echo_conclusive(
    primary: StandardizedSignal, echo: ChannelEstimate, fixed: ChannelEstimate, tap_count: int
) -> bool:
    """Return whether `echo` found a path so long that the smoother would be slow on it."""
    if not echo.path.taps:
        return False
    operation_count = (tap_count * echo.path.weights.shape[2]) ** 2 * primary.sample_count
    if tap_count >= _MIN_LONG_TAP_COUNT and operation_count > _MAX_SMOOTHER_OPERATION_COUNT:
        return True
    # The correlation shows only the strong part of a fast decay, so the fitted response is measured too.
    energies = np.cumsum(np.square(echo.path.weights[-1]).sum(axis=1))
    start, stop = np.searchsorted(energies, np.multiply(_RESPONSE_ENERGY_QUANTILES, energies[-1]))
    is_long = stop - start > fixed_path.MAX_WEIGHT_COUNT and primary.sample_count > _MAX_EXHAUSTIVE_SAMPLES
    return bool(is_long) and _compute_gain_db(primary, echo, fixed) > 0


def _is_echo_better(primary: StandardizedSignal, echo: ChannelEstimate, baseline: ChannelEstimate) -> bool:
    if not echo.path.taps:
        return False
    echo_power, power = (primary.compute_residual(each.interference).var() for each in (echo, baseline))
    if echo_power >= power:
        return False
    # Noise may fill most frequencies, and the mean over them then understates the gain, so the total counts too.
    gain_db, total_gain_db = _compute_gain_db(primary, echo, baseline), compute_ratio_db(power, echo_power)
    min_gain_db = 0 if baseline.response_length >= _MIN_LONG_TAP_COUNT else _MIN_ECHO_GAIN_DB
    return gain_db > 0 and gain_db + total_gain_db > min_gain_db


def _validate_estimate(segment: Segment, primary: StandardizedSignal, estimate: ChannelEstimate) -> ChannelEstimate:
    if estimate.path.taps:
        select_boundary_conditions(primary, segment.references.signals, estimate.path, estimate.interference)
        bridge_false_transients(primary, estimate.interference)
    return estimate


def _fit_fixed_path(segment: Segment, primary: StandardizedSignal, *, is_short: bool = False) -> ChannelEstimate:
    """Fit a fixed path near no delay, and again at the strongest lag if the interference may be narrowband.

    Whitening hides the lag of such interference, and large weights can imitate it at the wrong lag.
    """
    estimate = fixed_path.estimate_interference(segment, primary, is_short=is_short)
    path = estimate.path
    is_conclusive = estimate.is_adequate and np.vdot(path.weights, path.weights).real < _MAX_WEIGHT_ENERGY
    is_diffuse = estimate.response_length >= fixed_path.MIN_DIFFUSE_RESPONSE_LENGTH
    if is_conclusive or is_diffuse or segment.options.delay is not None:
        return estimate
    lag = segment.lag_search.find_dominant_lag(primary.samples)
    if lag is None or path.delay <= lag < path.delay + path.taps:
        return estimate
    restarted = fixed_path.estimate_interference(segment, primary, replace(path, delay=lag), is_short=is_short)
    log_likelihood_ratio = compute_log_likelihood_ratio(primary, restarted.interference, estimate.interference)
    return restarted if log_likelihood_ratio > _MIN_RESTART_LOG_LIKELIHOOD else estimate


def _compute_gain_db(primary: StandardizedSignal, candidate: ChannelEstimate, baseline: ChannelEstimate) -> float:
    log_likelihood_ratio = compute_log_likelihood_ratio(primary, candidate.interference, baseline.interference)
    return float(10 / np.log(10) * log_likelihood_ratio / (len(primary.samples) / 2))

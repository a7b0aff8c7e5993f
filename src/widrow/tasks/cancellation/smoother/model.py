"""Fitting the smoother's model to one channel: the order in which its terms and its noise model are updated."""

import math

import numpy as np

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.estimator import STRONG_WHITENING_GAIN_DB, ChannelEstimate, Segment
from widrow.tasks.cancellation.gains.model import get_snapshot_times
from widrow.tasks.cancellation.preprocess import StandardizedSignal
from widrow.tasks.cancellation.smoother.doppler import exclude_doppler_shift
from widrow.tasks.cancellation.smoother.noise_model import NoiseModel
from widrow.tasks.cancellation.smoother.terms import GAIN_BLOCK_SIZE, PathEstimator
from widrow.tasks.cancellation.spectra import abs_squared

_MAX_WINDOW_ITERATIONS = 6
_CONVERGED_ENERGY_FRACTION = 0.005  # a refit that reduces the weighted residual by less leaves the noise model valid
_WINDOW_ENERGY_FRACTION = 0.05  # the same, for the purpose of finding the window
_TAIL_ITERATIONS = 2
_MIN_JUMP_SEPARATION_SAMPLES = 2 * GAIN_BLOCK_SIZE  # closer jumps are reported as one


def estimate_interference(
    segment: Segment, primary: StandardizedSignal, initial: Path | None = None
) -> ChannelEstimate:
    """Alternate between fitting the terms and fitting the noise model (iterated generalised least squares)."""
    noise_model = NoiseModel(primary)
    path_estimator = PathEstimator(segment, noise_model, initial)

    converged_energy = _CONVERGED_ENERGY_FRACTION * primary.valid_count

    def refit_noise_model() -> None:
        output = path_estimator.sum_outputs()
        noise_model.fit(float(np.vdot(output, output).real) / len(output) or 1.0)
        path_estimator.whiten_references()

    # A long filter on a tone imitates a varying gain, so the gain is fitted before the window may grow.
    is_search_deferred = segment.has_tonal_reference and bool(initial and initial.taps)
    # Interference outside the window is modelled as noise, and is detectable only after the rest is subtracted.
    for _ in range(_MAX_WINDOW_ITERATIONS):
        refit_noise_model()
        energy_reduction = path_estimator.refit_terms()
        if not is_search_deferred and path_estimator.update_window():
            energy_reduction = math.inf
        elif energy_reduction < _WINDOW_ENERGY_FRACTION * primary.valid_count:
            break
    while True:
        if path_estimator.add_varying_term():
            path_estimator.refit_terms(reselect_model=False)
        elif not noise_model.is_tolerant and noise_model.detect_mismatch(path_estimator.sum_outputs()):
            noise_model.is_tolerant = True
            refit_noise_model()
            path_estimator.refit_terms()
            path_estimator.update_window()
        else:
            break
        refit_noise_model()
        energy_reduction = path_estimator.refit_terms()
    # The time-varying terms may have masked part of the fixed path.
    is_changed = (is_search_deferred or bool(path_estimator.gain_models)) and path_estimator.update_window()
    if path_estimator.add_tail_term():
        is_changed = True
        for _ in range(_TAIL_ITERATIONS):
            path_estimator.refit_terms(reselect_model=False)
            refit_noise_model()
    if is_changed or energy_reduction > converged_energy:
        refit_noise_model()
        path_estimator.refit_terms()
    path_estimator.prune_terms()
    if segment.dtype is complex:
        path_estimator.terms[1:] = [
            exclude_doppler_shift(term, path_estimator.terms[0], primary.sample_count)
            for term in path_estimator.terms[1:]
        ]

    estimate = ChannelEstimate.make_empty(segment, "the path smoother")._replace(
        response_length=path_estimator.terms[0].window.tap_count,
        is_whitening_strong=noise_model.prediction_gain_db >= STRONG_WHITENING_GAIN_DB,
    )
    interference = path_estimator.sum_outputs()
    if interference.any():
        interference = interference + sum(
            segment.references.modulate_means(term.window.to_impulse_response(term.shape.weights), term.gain)
            for term in path_estimator.terms
            if term.gain_model
        )
        estimate = estimate._replace(interference=interference, path=_build_path(path_estimator, primary.sample_count))
    return estimate


def _build_path(path_estimator: PathEstimator, sample_count: int) -> Path:
    gain_models, terms = path_estimator.gain_models, path_estimator.terms
    times = get_snapshot_times(sample_count) if gain_models else get_snapshot_times(sample_count, 1)
    start, stop = min(term.window.start for term in terms), max(term.window.stop for term in terms)
    signals = path_estimator.segment.references.signals
    weights = np.zeros((len(times), stop - start, len(signals)), signals.dtype)
    contributions = np.zeros_like(signals)
    for term in terms:
        response = term.window.to_impulse_response(term.shape.weights)
        weights[:, term.window.start - start : term.window.stop - start] += term.gain[times, None, None] * response
        tap_matrix = path_estimator.get_unwhitened_tap_matrix(term.window)
        contributions += term.gain * tap_matrix.filter_each_reference(term.shape.weights)
    energies = abs_squared(contributions[:, :sample_count]).sum(axis=1)
    jumps = sorted({jump for term in terms for jump in term.jumps if jump < sample_count})
    distinct_jumps = tuple(
        jump
        for jump, previous_jump in zip(jumps, [-math.inf, *jumps], strict=False)
        if jump - previous_jump > _MIN_JUMP_SEPARATION_SAMPLES
    )
    memory = min((gain_model.memory * GAIN_BLOCK_SIZE for gain_model in gain_models), default=math.inf)
    return Path(weights, times, start, memory, distinct_jumps, energies)

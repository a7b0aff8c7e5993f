"""The path to one channel, as a sum of terms that are each a shape times a gain.

The terms are fitted by backfitting (Hastie and Tibshirani 1990). Within a term, the shape and the gain are updated
alternately, each accounting for the posterior variance of the other, as in mean-field variational Bayes.
"""

import math
from copy import replace
from dataclasses import dataclass
from typing import cast

import numpy as np
from scipy import linalg

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.estimator import Segment
from widrow.tasks.cancellation.gains.model import GainModel, GainSmoother, interpolate_blocks
from widrow.tasks.cancellation.smoother.jumps import refine_jumps
from widrow.tasks.cancellation.smoother.noise_model import NoiseModel
from widrow.tasks.cancellation.smoother.references import WhitenedReferences, cache_tap_matrices
from widrow.tasks.cancellation.smoother.shapes import ShapePosterior, compute_overfit_penalty, fit_shape
from widrow.tasks.cancellation.smoother.window import WindowSearch, make_warm_start_window
from widrow.tasks.cancellation.spectra import abs_squared, compute_spectrum, sum_blocks, to_single
from widrow.tasks.cancellation.taps import (
    WEIGHT_BLOCK_SIZE,
    DelayWindow,
    GaussianTapMatrix,
    TapMatrix,
    sum_block_products,
)
from widrow.validation import Array

_BLOCKS_PER_GAIN = 2
GAIN_BLOCK_SIZE = _BLOCKS_PER_GAIN * WEIGHT_BLOCK_SIZE  # samples per step of the Kalman smoother
MIN_TERM_LOG_EVIDENCE = 20.0
_ARD_ITERATIONS = 2
_MAX_ENERGY_INCREASE_PER_SAMPLE = 0.01  # of the weighted residual, for a refitted term to be accepted

_MAX_VARYING_TERM_COUNT = 8
_MAX_VARYING_WEIGHT_COUNT = 144  # taps times references in a time-varying term
_MIN_ADDITIONAL_TERM_LOG_EVIDENCE = 4  # for a time-varying term after the first
_NEW_TERM_ITERATIONS = 3
_CONVERGED_EVIDENCE_FRACTION = 0.01  # a smaller change in the log evidence of a new term ends its iterations
_GAIN_PRIOR_FACTOR = 2  # the prior variance of a gain over its current mean square
_MIN_MEMORY_FACTOR = 2  # the minimum memory in blocks, over the variance inflation
_MAX_JUMP_SHIFT_SAMPLES = 3 * GAIN_BLOCK_SIZE

_MIN_EIGENVALUE_FRACTION = 1e-3  # of the largest eigenvalue of the Gram matrix
_MAX_SUBSPACE_DIMENSION = 48
_MIN_PROPOSAL_BLOCK_COUNT = 3
_MIN_PROPOSAL_SCORE = 3.0  # the normalised leading eigenvalue minus its expected value for noise

_TAIL_SPACING_STEP_HZ = 1000  # the tail's tap spacing grows by one weight block for each multiple of this in fs
_MIN_TAIL_TAP_COUNT = 4
_MAX_TAIL_TAP_COUNT = 64
_MAX_TAIL_WEIGHT_COUNT = 192  # taps times references
_MIN_SAMPLED_ROWS_PER_WEIGHT = 8
_TAIL_LENGTH_DIVISOR = 16  # the tail spans at most 1/16 of the valid samples


@dataclass(frozen=True)
class PathTerm:
    """`gain` times the references filtered by `shape`. If `gain_model` is None, the gain is 1."""

    window: DelayWindow
    shape: ShapePosterior
    gain: Array  # for each sample
    gain_power: Array  # the posterior mean of |gain|**2, for each weight block
    output: Array  # the signal that was last subtracted from the residual
    log_evidence: float = 0
    gain_model: GainModel | None = None
    jumps: tuple[int, ...] = ()  # sample indices


class PathEstimator:
    """Fits the terms of one channel's path, and keeps the residual in `noise_model` up to date.

    An update is computed with the approximation that whitening commutes with the gains, and is then accepted or
    rejected on the exact whitened residual.
    """

    def __init__(self, segment: Segment, noise_model: NoiseModel, initial: Path | None) -> None:
        self.segment = segment
        self.references = segment.references
        self.noise_model = noise_model
        self.options = segment.options
        self.get_unwhitened_tap_matrix = cache_tap_matrices(self.references.signals, segment.reference_spectra)
        term = self._make_zero_term(make_warm_start_window(segment, initial, noise_model.valid_count))
        if initial and initial.taps:
            weights = initial.get_mean_response(term.window.start, term.window.tap_count)[::-1].T.ravel()
            output = self.get_unwhitened_tap_matrix(term.window).compute_output(weights)
            term = replace(term, shape=term.shape._replace(weights=weights), output=output)
            noise_model.residual -= output
        self.terms = [term]

    def whiten_references(self) -> None:
        """Apply the current whitening filter to the references. Call this after each fit of the noise model."""
        self.whitened = WhitenedReferences(self.segment, self.noise_model)

    @property
    def gain_models(self) -> list[GainModel]:
        """The process model of each time-varying term."""
        return [term.gain_model for term in self.terms if term.gain_model]

    def sum_outputs(self) -> Array:
        return sum((term.output for term in self.terms[1:]), self.terms[0].output)

    def update_window(self) -> bool:
        """Search for a better delay window for the fixed term, which must be up to date; return whether it changed."""
        old_term = self.terms[0]
        search = WindowSearch(self.segment, self.whitened, self.noise_model)
        target = self._compute_partial_residual(old_term)
        window, shape = search.optimize_window(old_term.window, old_term.shape, target)
        if window == old_term.window:
            return False
        term = replace(old_term, window=window, shape=shape, log_evidence=shape.log_evidence)
        self.terms[0] = cast(PathTerm, self._commit_term(term, math.inf))
        return True

    def refit_terms(self, *, reselect_model: bool = True) -> float:
        """Refit each term to its partial residual, and return the reduction in the weighted residual energy.

        If `reselect_model` is true, also select each term's process model.
        """
        initial_energy = self.noise_model.compute_energy(self.noise_model.whitened_residual)
        for index, old_term in reversed(list(enumerate(self.terms))):
            target = self._compute_partial_residual(old_term)
            term = self._refit_shape(
                self._refit_gain(old_term, target, reselect_model) if old_term.gain_model else old_term, target
            )
            self.terms[index] = (
                self._commit_term(term, _MAX_ENERGY_INCREASE_PER_SAMPLE * self.noise_model.valid_count) or old_term
            )
        return initial_energy - self.noise_model.compute_energy(self.noise_model.whitened_residual)

    def add_tail_term(self) -> bool:
        """Try a long, fixed, low-pass term centred on the first term, and return whether it was added."""
        fixed_window = self.terms[0].window
        fs = self.options.fs or 0
        spacing = WEIGHT_BLOCK_SIZE * max(round(fs / _TAIL_SPACING_STEP_HZ), 1)
        tap_count = min(
            _MAX_TAIL_TAP_COUNT,
            _MAX_TAIL_WEIGHT_COUNT // len(self.references.signals),
            self.noise_model.valid_count // (_TAIL_LENGTH_DIVISOR * spacing),
        )
        if tap_count < _MIN_TAIL_TAP_COUNT or self.options.taps or self.options.delay is not None:
            return False
        window = DelayWindow.from_gaussian_taps((fixed_window.start + fixed_window.stop) // 2, tap_count, spacing)
        term, target = self._make_zero_term(window), self.noise_model.whitened_residual
        min_log_evidence = 2 * MIN_TERM_LOG_EVIDENCE + compute_overfit_penalty(term.shape, tap_count)
        # The Gram matrix is most of the cost, and a sample of its rows shows that most paths have no tail.
        block_weights = self.whitened.block_weights
        if (step := len(block_weights) // (_MIN_SAMPLED_ROWS_PER_WEIGHT * len(term.shape.weights))) > 1:
            tap_matrix = cast(GaussianTapMatrix, self.whitened.get_tap_matrix(window))
            cross_correlation = tap_matrix.correlate_signal(self.whitened.sample_weights * target)
            shape = fit_shape(tap_matrix.compute_gram(block_weights, step), cross_correlation, tap_count, None, 1)
            if shape.log_evidence < min_log_evidence / 2:
                return False
        return self._add_term(self._refit_shape(term, target), min_log_evidence)

    def add_varying_term(self) -> bool:
        """Try a time-varying term in the most significant direction of change, and return whether it was added."""
        if len(self.gain_models) == _MAX_VARYING_TERM_COUNT or self.options.memory == math.inf:
            return False
        term = self._propose_varying_term()
        if not term:
            return False
        target = self.noise_model.whitened_residual
        term = self._refit_gain(term, target, reselect_model=True)
        for iteration in range(_NEW_TERM_ITERATIONS):
            if (previous := term.log_evidence) < 0:
                return False
            term = self._refit_gain(self._refit_shape(term, target), target, reselect_model=iteration == 1)
            if abs(term.log_evidence - previous) < _CONVERGED_EVIDENCE_FRACTION * previous:
                break
        # Once the path is known to vary, further directions have a high prior probability.
        min_log_evidence = (
            _MIN_ADDITIONAL_TERM_LOG_EVIDENCE
            if self.gain_models
            else MIN_TERM_LOG_EVIDENCE + compute_overfit_penalty(term.shape, term.window.tap_count)
        )
        if self._add_term(term, min_log_evidence):
            return True
        # A jump is where whitening commutes worst with the gain, so the exact residual may accept the term without it.
        if not (term.gain_model and term.gain_model.jumps):
            return False
        term = replace(term, gain_model=term.gain_model._replace(jumps=()))
        return self._add_term(self._refit_gain(term, target, reselect_model=False), min_log_evidence)

    def prune_terms(self) -> None:
        """Remove the terms with too little log evidence. This is the last step, so the residual is not updated.

        The fixed term is zeroed only if no other term remains.
        """
        fixed_term, *other_terms = self.terms
        significant_terms = [term for term in other_terms if term.log_evidence > MIN_TERM_LOG_EVIDENCE]
        if (
            not significant_terms
            and fixed_term.log_evidence - compute_overfit_penalty(fixed_term.shape, fixed_term.window.tap_count)
            < MIN_TERM_LOG_EVIDENCE
        ):
            fixed_term = self._make_zero_term(fixed_term.window)
        self.terms = [fixed_term, *significant_terms]

    def _add_term(self, term: PathTerm, min_log_evidence: float) -> bool:
        if term.log_evidence < min_log_evidence:
            return False
        committed_term = self._commit_term(term, -term.log_evidence / 2)
        if not committed_term:
            return False
        self.terms.append(committed_term)
        return True

    def _make_zero_term(self, window: DelayWindow) -> PathTerm:
        fft_length = self.noise_model.fft_length
        signals = self.references.signals
        zero_weights = np.zeros(len(signals) * window.tap_count, signals.dtype)
        shape = ShapePosterior(
            weights=zero_weights,
            prior_variance=zero_weights.real[:0],
            determined_fraction=zero_weights.real,
            log_evidence=0,
            kl_divergence=0,
            relative_error=0,
        )
        return PathTerm(
            window,
            shape,
            gain=np.ones(fft_length),
            gain_power=np.ones(fft_length // WEIGHT_BLOCK_SIZE),
            output=np.zeros(fft_length, signals.dtype),
        )

    def _compute_partial_residual(self, term: PathTerm) -> Array:
        """Return the whitened residual plus the whitened output of `term`."""
        tap_matrix = self.whitened.get_tap_matrix(term.window)
        target: Array = self.noise_model.whitened_residual + term.gain * tap_matrix.compute_output(term.shape.weights)
        return target

    def _commit_term(self, term: PathTerm, max_energy_increase: float) -> PathTerm | None:
        """Update the residual and return `term` with its new output, or None if the noise model rejects the update."""
        output = term.gain * self.get_unwhitened_tap_matrix(term.window).compute_output(term.shape.weights)
        is_accepted = self.noise_model.subtract_signal(
            output - term.output, max_energy_increase * self.whitened.variance_inflation
        )
        return replace(term, output=output) if is_accepted else None

    def _refit_shape(self, term: PathTerm, target: Array) -> PathTerm:
        tap_matrix = self.whitened.get_tap_matrix(term.window)
        if term.gain_model:
            gram = tap_matrix.compute_gram(self.whitened.block_weights * term.gain_power)
        else:
            gram = self.whitened.get_gram(term.window)
        cross_correlation = tap_matrix.correlate_signal(self.whitened.sample_weights * term.gain.conj() * target)
        prior_variance = term.shape.prior_variance if len(term.shape.prior_variance) else None
        shape = fit_shape(gram, cross_correlation, tap_matrix.tap_count, prior_variance, _ARD_ITERATIONS)
        return replace(term, shape=shape, log_evidence=term.log_evidence if term.gain_model else shape.log_evidence)

    def _refit_gain(self, term: PathTerm, target: Array, reselect_model: bool) -> PathTerm:
        regressor = self.whitened.get_tap_matrix(term.window).compute_output(term.shape.weights)
        variance_inflation = max(
            self.whitened.variance_inflation,
            self.noise_model.compute_variance_inflation(abs_squared(compute_spectrum(to_single(regressor)))),
        )
        block_weights = self.noise_model.block_weights / variance_inflation
        energies, correlations = (
            sum_blocks(block_weights * sum_block_products(regressor, each), _BLOCKS_PER_GAIN)
            for each in (regressor, target)
        )
        prior_variance = _GAIN_PRIOR_FACTOR * float(np.mean(term.gain_power))
        smoother = GainSmoother(energies.real * (1 + term.shape.relative_error), correlations, prior_variance)
        if term.gain_model and not reselect_model:
            gain_model = term.gain_model
        elif memory := self.options.memory:
            gain_model = smoother.select_model(memory / GAIN_BLOCK_SIZE, memory / GAIN_BLOCK_SIZE)
        else:  # a gain that varies much faster than the residual would overfit it
            gain_model = smoother.select_model(_MIN_MEMORY_FACTOR * variance_inflation, math.inf)
        posterior = smoother.compute_posterior(gain_model)
        gain = interpolate_blocks(posterior.mean, GAIN_BLOCK_SIZE, self.noise_model.fft_length, gain_model.jumps)
        jumps = []
        if gain_model.jumps:
            filtered_reference = self.get_unwhitened_tap_matrix(term.window).compute_output(term.shape.weights)
            residual = self.noise_model.residual + term.output - gain * filtered_reference
            jump_indices = [GAIN_BLOCK_SIZE * block_index for block_index in gain_model.jumps]
            jumps = refine_jumps(
                self.noise_model, residual, filtered_reference, gain, jump_indices, _MAX_JUMP_SHIFT_SAMPLES
            )
        gain_power = sum_block_products(gain, gain).real / WEIGHT_BLOCK_SIZE
        gain_power += posterior.variance.repeat(_BLOCKS_PER_GAIN)
        log_evidence = posterior.log_evidence - term.shape.kl_divergence
        return replace(
            term, gain=gain, gain_power=gain_power, log_evidence=log_evidence, gain_model=gain_model, jumps=tuple(jumps)
        )

    def _select_varying_window(self) -> DelayWindow:
        """Return the fixed term's window or, if that is too long, its part with the most energy."""
        fixed_term = self.terms[0]
        tap_count = max(_MAX_VARYING_WEIGHT_COUNT // len(self.references.signals), 2)
        if fixed_term.window.tap_count <= tap_count:
            return fixed_term.window
        tap_energies = abs_squared(fixed_term.window.to_impulse_response(fixed_term.shape.weights)).sum(axis=1)
        start = fixed_term.window.start + int(np.convolve(tap_energies, np.ones(tap_count), "valid").argmax())
        return DelayWindow(start, start + tap_count)

    def _propose_varying_term(self) -> PathTerm | None:
        """Return a term in the direction where the gradients of adjacent blocks are most correlated, if significant.

        A slowly changing path makes those gradients correlated; white noise does not. The direction is the leading
        eigenvector of their lag-one autocovariance, a variant of AMUSE (Tong et al. 1991), over doubling block sizes.
        """
        tap_matrix = cast(TapMatrix, self.whitened.get_tap_matrix(self._select_varying_window()))
        eigenvalues, eigenvectors = linalg.eigh(self.whitened.get_gram(tap_matrix.window), check_finite=False)
        components = np.flatnonzero(eigenvalues > _MIN_EIGENVALUE_FRACTION * eigenvalues[-1])[-_MAX_SUBSPACE_DIMENSION:]
        if not len(components):
            return None
        basis = eigenvectors[:, components] / np.sqrt(eigenvalues[components])
        weighted_residual = self.whitened.sample_weights * self.noise_model.whitened_residual
        gradients = tap_matrix.correlate_blocks(weighted_residual, 2 * GAIN_BLOCK_SIZE) @ basis.conj()
        best_score = _MIN_PROPOSAL_SCORE
        weights = None
        while len(gradients) >= _MIN_PROPOSAL_BLOCK_COUNT:
            autocovariance = gradients[1:].T @ gradients[:-1].conj()
            lag_eigenvalues, directions = np.linalg.eigh(autocovariance + autocovariance.conj().T)
            direction = directions[:, -1]
            score = lag_eigenvalues[-1] * math.sqrt(len(gradients)) - 2 * math.sqrt(len(components))
            if score > best_score:
                best_score = score
                weights = basis @ direction * math.sqrt(lag_eigenvalues[-1] * len(gradients))
            gradients = gradients[: len(gradients) // 2 * 2].reshape(-1, 2, len(components)).sum(axis=1)
        if weights is None:
            return None
        zero_term = self._make_zero_term(tap_matrix.window)
        return replace(zero_term, shape=zero_term.shape._replace(weights=weights))

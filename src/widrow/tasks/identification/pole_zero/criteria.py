"""Statistical tests on output-error fits, which allow for a correlated residual."""

import math

import numpy as np

from widrow.tasks.identification import evidence
from widrow.tasks.identification.pole_zero.output_error import OutputErrorFit, OutputErrorProblem, Structure
from widrow.tasks.identification.regression import combine_rows, factorize_rows, project_signal, solve_factor
from widrow.validation import Array

MIN_SAMPLES_PER_PARAMETER = 3

_EXTRA_PENALTY = 4  # per parameter, beyond the BIC's; a spare pole can choose among many frequencies
_MIN_FREE_FRACTION = 0.25  # of the samples; a lower bound on the degrees of freedom
_WINDOW_MARGIN_TAPS = 6
_COHERENCE_THRESHOLD = 11  # minus the log of the probability that noise reaches a coherence in one band
_DRIFT_ERROR_FRACTION = 0.2
_SLOW_TIME_CONSTANT_FRACTION = 0.1  # of the recording


class ModelCriteria:
    """Compares the fits of one `problem`, which has `sample_count` usable samples."""

    def __init__(self, problem: OutputErrorProblem, sample_count: int) -> None:
        self.problem, self.sample_count = problem, sample_count
        self.penalty = math.log(max(sample_count, 1)) + _EXTRA_PENALTY  # per parameter, in units of the noise variance

    def estimate_noise_variance(self, fit: OutputErrorFit, change: Array) -> float:
        """Return the variance of the white noise that equals the residual of `fit` at the frequencies of `change`."""
        inflation = max(evidence.compute_variance_inflation(fit.residual, change), 1)
        # In a narrow band, each parameter absorbs as much noise as `inflation` samples hold.
        absorbed_count = inflation * (fit.parameter_count + fit.pole_count + 1)
        return inflation * fit.error / max(self.sample_count - absorbed_count, _MIN_FREE_FRACTION * self.sample_count)

    def compute_reduction(self, fit: OutputErrorFit, other: OutputErrorFit) -> float:
        """Return the error of `other` minus that of `fit`, on the samples that both fit, in units of the noise."""
        is_shared = self.problem.get_fitted_mask(fit.structure) & self.problem.get_fitted_mask(other.structure)
        residual, other_residual = fit.residual * is_shared, other.residual * is_shared
        if fit.pole_count > other.pole_count:
            other_residual = self._remove_free_response(other, fit) * is_shared
        elif other.pole_count > fit.pole_count:
            residual = self._remove_free_response(fit, other) * is_shared
        variance = self.estimate_noise_variance(fit if fit.error < other.error else other, residual - other_residual)
        return (evidence.compute_energy(other_residual) - evidence.compute_energy(residual)) / variance

    def _remove_free_response(self, fit: OutputErrorFit, larger: OutputErrorFit) -> Array:
        """Return the residual of `fit`, less what the initial state of `larger` could explain.

        Through its initial state, a slow pole fits any trend or tone in d. That is no evidence that x excites it.
        """
        if larger.structure.is_at_rest or larger.time_constant < _SLOW_TIME_CONSTANT_FRACTION * self.sample_count:
            return fit.residual
        blocks = [
            *self.problem.build_regressors(fit.structure, fit.denominator),
            self.problem.build_sensitivities(fit.denominator, fit.output),
            *self.problem.build_state_regressors(larger.structure, larger.denominator),
        ]
        mask = self.problem.get_fitted_mask(fit.structure)
        return np.asarray((fit.residual - project_signal(fit.residual, blocks, mask)) * mask)

    def find_disturbance(self, fit: OutputErrorFit) -> Array | None:
        """Return the centred free response of the slow poles that x does not excite: a trend or a tone in d."""
        if fit.structure.is_at_rest:
            return None
        poles = np.roots(fit.denominator)
        is_slow = np.abs(poles) > math.exp(-1 / (_SLOW_TIME_CONSTANT_FRACTION * self.sample_count))
        is_removed, disturbance = np.zeros(len(poles), bool), None
        mask, desired = self.problem.get_fitted_mask(fit.structure), fit.output + fit.bias + fit.residual
        for pole in poles[is_slow]:
            is_tested = is_removed | (poles == pole) | (poles == pole.conjugate())
            if np.array_equal(is_tested, is_removed):
                continue
            removed, kept = np.poly(poles[is_tested]), np.atleast_1d(np.poly(poles[~is_tested]))
            free = self.problem.build_state_regressors(fit.structure._replace(taps=1), removed)[0]
            blocks = [free, *self.problem.build_regressors(fit.structure, kept)]
            weights = solve_factor(factorize_rows([*blocks, desired[None]], mask))
            residual = (desired - combine_rows(weights, blocks)) * mask
            tolerance = 2 * len(free) * self.penalty * self.estimate_noise_variance(fit, residual - fit.residual)
            if abs(pole) > math.exp(-1 / self.sample_count):  # the integral of x fits part of any drift by chance
                tolerance = max(tolerance, _DRIFT_ERROR_FRACTION * fit.error)
            if evidence.compute_energy(residual) - fit.error < tolerance:
                is_removed, disturbance = is_tested, combine_rows(weights, [free])
        return None if disturbance is None else disturbance - disturbance[mask].mean()

    def is_preferred(self, fit: OutputErrorFit, other: OutputErrorFit) -> bool:
        """Compare by the Bayesian information criterion (Schwarz, 1978)."""
        return self.compute_reduction(fit, other) > self.penalty * (fit.parameter_count - other.parameter_count)

    def find_missing_mode(self, fit: OutputErrorFit) -> tuple[float, bool]:
        """Return the frequency at which the inputs explain most of the residual, and whether they explain any."""
        spectra = evidence.compute_spectrum(np.vstack([self.problem.inputs, fit.residual]))
        powers = np.abs(evidence.smooth_spectrum(np.abs(spectra) ** 2))
        powers += 1e-10 * powers.mean(axis=1, keepdims=True) + 1e-100
        cross_spectra = evidence.smooth_spectrum(spectra[:-1].conj() * spectra[-1])
        explained = (np.abs(cross_spectra) ** 2 / powers[:-1]).max(axis=0)
        cycles_per_bin = (1 if fit.residual.dtype.kind == "c" else 0.5) / len(explained)
        min_coherence = 1 - math.exp(-_COHERENCE_THRESHOLD / evidence.get_smoothing_width(len(explained)))
        return cycles_per_bin * int(explained.argmax()), bool(np.any(explained > min_coherence * powers[-1]))

    def propose_window(self, fit: OutputErrorFit, *, has_fixed_delay: bool, has_fixed_taps: bool) -> Structure:
        """Return the nearby range of numerator lags that is best for the model linearised about `fit`."""
        delay, taps = fit.structure[:2]
        input_count = len(fit.numerators)
        spare_count = self.sample_count // MIN_SAMPLES_PER_PARAMETER - fit.parameter_count
        margin = min(_WINDOW_MARGIN_TAPS, max(spare_count // (2 * input_count), 0))
        low = delay if has_fixed_delay else max(delay - margin, 0)
        wide = fit.structure._replace(delay=low, taps=delay + taps + margin - low)
        rows = [
            *self.problem.build_regressors(wide, fit.denominator),
            self.problem.build_sensitivities(fit.denominator, fit.output),
            (fit.output + fit.bias + fit.residual)[None],
        ]
        is_fitted = self.problem.get_fitted_mask(fit.structure)
        factor = factorize_rows(rows, is_fitted)
        tap_columns = np.arange(input_count * wide.taps).reshape(input_count, -1).T
        other_columns = np.arange(tap_columns.size, len(factor) - 1)
        penalty = self.penalty * self.estimate_noise_variance(fit, fit.output)
        scores = {}
        last_start = 0 if has_fixed_delay else min(wide.taps - (taps if has_fixed_taps else 1), 2 * margin)
        for start in range(last_start + 1):
            order = np.concatenate([other_columns, tap_columns[start:].ravel(), [-1]])
            projections = np.abs(np.linalg.qr(factor[:, order], "r")[:, -1]) ** 2
            errors = np.cumsum(projections[::-1])[::-1][len(other_columns) :: input_count]  # by number of taps
            for count in [taps] if has_fixed_taps else range(1, len(errors)):
                scores[low + start, count] = errors[count] + penalty * (input_count * count + (low + start > 1))
        delay, taps = min(scores, key=scores.__getitem__)
        return fit.structure._replace(delay=delay, taps=taps)

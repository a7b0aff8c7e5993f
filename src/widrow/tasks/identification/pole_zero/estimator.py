"""The pole-zero model of one output: selection of its order, delay, numerator length, bias and initial state."""

import copy
import math
from typing import Literal

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.formatting import format_count
from widrow.tasks.identification import evidence
from widrow.tasks.identification.delay import find_onset_lag, find_peak_lag
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.pole_zero.criteria import MIN_SAMPLES_PER_PARAMETER, ModelCriteria
from widrow.tasks.identification.pole_zero.output_error import OutputErrorFit, OutputErrorProblem, Structure
from widrow.tasks.identification.regression import factorize_rows, get_lagged_rows, project_signal
from widrow.tasks.identification.response import MAX_POLE_COUNT, Response
from widrow.validation import Array

type PoleCount = int | Literal["auto"]

_EXCITATION_TOLERANCE = 1e-11  # of the norm of x; a lagged copy that adds less is linearly dependent
_EXCITATION_TEST_SAMPLES = 4096
_MIN_REJECTED_ORDER_COUNT = 2  # in succession, before the search stops
_MAX_REJECTED_ORDER_COUNT = 4  # the same, if the residual shows a missing mode
_ONSET_MARGIN_TAPS = 4  # a response that starts weakly is detected late
_MAX_WINDOW_ITERATIONS = 6
_MAX_EXCESS_PARAMETER_COUNT = 2  # beyond the best model so far, for one with fewer poles
_MIN_TIME_CONSTANT_COUNT = 2  # that the recording should span
_NEW_POLE_RADIUS = 0.95
_MAX_ONSET_SAMPLES = 64  # an input that is constant afterwards cannot be distinguished from an initial state


class PoleZeroEstimator:
    """Estimates the model for one output. `taps`, `delay`, `bias` and `at_rest` are inferred if they are None."""

    def __init__(
        self,
        x: NormalizedSignal,
        d: NormalizedSignal,
        taps: int | None,
        delay: int | None,
        bias: bool | None,
        at_rest: bool | None,
    ) -> None:
        self.x, self.d = x, d
        self.taps, self.delay, self.bias, self.at_rest = taps, delay, bias, at_rest
        self.notes: list[str] = []
        self.onset_lag = find_onset_lag(x, d, find_peak_lag(x, d, self.notes)) if delay is None else delay
        self.initial_delay = (
            self.onset_lag if taps or delay is not None else max(self.onset_lag - _ONSET_MARGIN_TAPS, 0)
        )
        self.problem = OutputErrorProblem(x, d, self.initial_delay)
        self.input_count, sample_count = self.problem.inputs.shape
        self.valid_count = int(self.problem.is_valid[self.initial_delay :].sum())
        self.criteria = ModelCriteria(self.problem, self.valid_count)
        settled = self.problem.inputs[:, min(_MAX_ONSET_SAMPLES, sample_count // 4) :]
        if np.all(settled == settled[:, :1]):
            self.at_rest, self.bias = at_rest is not False, bool(bias)

    def estimate_response(self, poles: PoleCount) -> Response:
        """Return the model in the caller's units."""
        min_count = 1 if poles == "auto" else poles
        max_count, reason = self._compute_order_limit(MAX_POLE_COUNT if poles == "auto" else poles)
        if min_count > max_count:
            raise WidrowError(
                f"poles={poles!r} cannot be fitted: {reason}, so the limit is {format_count(max_count, 'pole')}; "
                "reduce poles, or record more data with a broadband input"
            )
        select_fit = self._search_order if poles == "auto" else self._fit_order
        fit = select_fit(max_count)
        if (disturbance := self.criteria.find_disturbance(fit)) is not None:
            self.problem.desired -= disturbance
            self.notes.append("d has a trend or a tone that x does not explain; the model and its score omit it.")
            fit = select_fit(max_count)
        fit = self._remove_unneeded_terms(self._limit_time_constant(fit))
        if poles == "auto" and fit.pole_count >= max_count - 1:
            self.notes.append(f"The system may have more than the {format_count(max_count, 'pole')} searched.")
        if _MIN_TIME_CONSTANT_COUNT * fit.time_constant > self.valid_count:
            self.notes.append("A pole decays too slowly for this recording, so its damping and gain are uncertain.")
        return self._make_response(fit)

    def _compute_order_limit(self, requested_count: int) -> tuple[int, str]:
        """Return the largest number of poles, up to `requested_count`, that the data determines, and the reason."""
        state_count = 1 + len(self.problem.restarts)
        spare_count = self.valid_count // MIN_SAMPLES_PER_PARAMETER - 1 - self.input_count * (self.taps or 1)
        limit = min(max(spare_count // (1 + state_count + (0 if self.taps else self.input_count)), 0), requested_count)
        reason = f"x and d have {format_count(self.valid_count, 'usable sample')}"
        if self.at_rest or not limit:  # the response to the onset of any input reveals every pole
            return limit, reason
        # A transfer function with k coefficients needs an input with k linearly independent lags.
        lag_count = limit + (self.taps or limit + 1)
        for stop in (lag_count + _EXCITATION_TEST_SAMPLES, None):  # the start of a broadband input is sufficient
            inputs = self.problem.inputs[:, :stop]
            is_full = np.arange(inputs.shape[1]) >= lag_count
            factors = (
                factorize_rows([np.ones((1, len(row))), get_lagged_rows(row, 0, lag_count)], is_full) for row in inputs
            )
            pivots = [np.abs(factor.diagonal()[1:]) for factor in factors]
            rank = max(int(np.sum(values > _EXCITATION_TOLERANCE * values[0])) for values in pivots)
            if rank == lag_count:
                return limit, reason
        limit = max(rank - self.taps if self.taps else (rank - 1) // 2, 0)
        return limit, f"x excites only {format_count(rank, 'coefficient')}"

    def _fit_from(self, denominator: Array) -> OutputErrorFit:
        taps = self.taps or len(denominator) + self.onset_lag - self.initial_delay
        structure = Structure(self.initial_delay, taps, self.bias is not False, bool(self.at_rest))
        return self.problem.fit_denominator(structure, self.problem.stabilize_denominator(denominator))

    def _fit_from_origin(self, pole_count: int) -> OutputErrorFit:
        return self._fit_from(np.eye(1, pole_count + 1, dtype=self.x.dtype)[0])

    def _fit_order(self, pole_count: int) -> OutputErrorFit:
        """Fit `pole_count` poles. If the residual shows a missed mode, also add the poles one mode at a time."""
        fit = self._select_window(self._fit_from_origin(pole_count))
        if not self.criteria.find_missing_mode(fit)[1]:
            return fit
        fits = [self._fit_from_origin(0)]
        while len(fits) <= pole_count:
            fits.append(self._fit_next_order(fits))
        alternative = self._select_window(fits[-1])
        return alternative if self.criteria.is_preferred(alternative, fit) else fit

    def _fit_next_order(self, fits: list[OutputErrorFit]) -> OutputErrorFit:
        """Return the best of several starts with one pole more than the last of `fits`, which has every lower order."""
        is_complex = self.x.dtype.kind == "c"
        candidates = [self._fit_from(np.append(fits[-1].denominator, 0))]
        if is_complex or len(fits) > 1:
            base = fits[-1 if is_complex else -2]
            pole = _NEW_POLE_RADIUS * np.exp(2j * np.pi * self.criteria.find_missing_mode(base)[0])
            factor = [1, -pole] if is_complex else [1, -2 * pole.real, abs(pole) ** 2]
            candidates.append(self._fit_from(np.convolve(base.denominator, factor)))
        return min(candidates, key=lambda fit: fit.error)

    def _search_order(self, max_count: int) -> OutputErrorFit:
        """Raise the order until that stops helping, then try lower orders with numerators of their own length."""
        fits = [best := self._fit_from_origin(0)]
        while len(fits) <= max_count and not self._is_search_complete(best, len(fits) - 1 - best.pole_count):
            fits.append(self._fit_next_order(fits))
            if self.criteria.is_preferred(fits[-1], best):
                best = fits[-1]
        best = self._select_window(best)
        for fit in reversed(fits[: best.pole_count]):
            candidate = self._select_window(fit, best.parameter_count + _MAX_EXCESS_PARAMETER_COUNT)
            if self.criteria.is_preferred(candidate, best):
                best = candidate
            elif fit.pole_count < best.pole_count - 1:
                break
        return best

    def _is_search_complete(self, best: OutputErrorFit, rejected_count: int) -> bool:
        """Return whether to stop after `rejected_count` orders above that of `best` have not improved on it."""
        if rejected_count < _MIN_REJECTED_ORDER_COUNT:
            return False
        return rejected_count >= _MAX_REJECTED_ORDER_COUNT or not self.criteria.find_missing_mode(best)[1]

    def _select_window(self, fit: OutputErrorFit, max_parameter_count: float = math.inf) -> OutputErrorFit:
        """Move the ends of the numerator while the criterion improves, up to `max_parameter_count`."""
        for _ in range(0 if self.taps and self.delay is not None else _MAX_WINDOW_ITERATIONS):
            structure = self.criteria.propose_window(
                fit, has_fixed_delay=self.delay is not None, has_fixed_taps=bool(self.taps)
            )
            if structure == fit.structure or self.input_count * structure.taps > max_parameter_count:
                break
            candidate = self.problem.fit_denominator(structure, fit.denominator, is_near=True)
            if not self.criteria.is_preferred(candidate, fit):
                break
            fit = candidate
        return fit

    def _limit_time_constant(self, fit: OutputErrorFit) -> OutputErrorFit:
        """Prefer poles that decay within the recording. A slower one leaves the equilibrium undetermined."""
        max_time_constant = self.valid_count / (2 * _MIN_TIME_CONSTANT_COUNT)
        if fit.structure.is_at_rest or fit.time_constant < max_time_constant:
            return fit
        bounded = copy.copy(self.problem)
        bounded.max_radius = math.exp(-1 / max_time_constant)
        candidate = bounded.fit_denominator(fit.structure, bounded.stabilize_denominator(fit.denominator))
        if self.criteria.compute_reduction(fit, candidate) > self.criteria.penalty:
            return fit
        self.problem.max_radius = bounded.max_radius
        return candidate

    def _remove_unneeded_terms(self, fit: OutputErrorFit) -> OutputErrorFit:
        """Drop the initial state and the bias, if they were left to the data and are not significant."""
        structures = [
            fit.structure._replace(has_bias=has_bias, is_at_rest=is_at_rest)
            for is_at_rest in ((True, False) if self.at_rest is None else (self.at_rest,))
            for has_bias in ((False, True) if self.bias is None else (self.bias,))
        ]
        # A state of zero would gain half of this by chance.
        threshold = self.criteria.penalty + 2 * max(fit.pole_count, fit.structure.taps - 1)
        for structure in structures[:-1]:
            candidate = self.problem.fit_denominator(structure, fit.denominator, is_near=True)
            if self.criteria.compute_reduction(fit, candidate) < threshold and self._fits_start(candidate, fit):
                return candidate
        return fit

    def _fits_start(self, candidate: OutputErrorFit, fit: OutputErrorFit) -> bool:
        """Return whether `candidate` also fits the samples before the delay, which `fit` may have left out."""
        delay = fit.structure.delay
        threshold = (evidence.SIGNIFICANCE_THRESHOLD + MIN_SAMPLES_PER_PARAMETER * delay) * fit.error
        return evidence.compute_energy(candidate.residual[:delay]) <= threshold / self.valid_count

    def _compute_held_out_db(self, fit: OutputErrorFit) -> float:
        """Refit without the held-out segments, and return `fit_db` on them."""
        is_held_out = self.problem.is_valid & evidence.make_held_out_mask(fit.structure.delay, len(fit.output))
        training = copy.copy(self.problem)
        training.is_valid = self.problem.is_valid & ~is_held_out
        refit = training.fit_denominator(fit.structure, fit.denominator, is_near=True)
        desired = fit.output + fit.bias + fit.residual
        residual = desired - refit.output - refit.bias
        # The state after a gap is not part of the model, and the training samples may not determine it.
        if self.problem.restarts:
            blocks = self.problem.build_state_regressors(fit.structure, refit.denominator)
            residual = residual - project_signal(residual, blocks, self.problem.get_fitted_mask(fit.structure))
        return evidence.compute_fit_db(desired[is_held_out], residual[is_held_out])

    def _make_response(self, fit: OutputErrorFit) -> Response:
        delay, _, has_bias, is_at_rest = fit.structure
        weights = fit.numerators.T * (self.d.scales / self.x.scales)
        bias = fit.bias * self.d.scales[0] + self.d.means[0] if has_bias else 0.0
        if has_bias and not is_at_rest:
            bias -= weights.sum(axis=0) @ self.x.means / fit.denominator.sum()
        if not is_at_rest and self.at_rest is None:
            self.notes.append("The system was not at rest at the start, so its initial state was fitted too.")
        is_single_transient = evidence.is_single_transient(self.x, delay, len(fit.output), delay)
        fit_db = math.nan if is_single_transient else self._compute_held_out_db(fit)
        reason = evidence.SINGLE_TRANSIENT_REASON if is_single_transient else evidence.NO_HOLD_OUT_REASON
        used_count = int(self.problem.get_fitted_mask(fit.structure).sum())
        untested = reason if math.isnan(fit_db) else ""
        return Response(
            weights, delay, bias, used_count, fit_db, tuple(self.notes), untested, is_at_rest, fit.denominator
        )

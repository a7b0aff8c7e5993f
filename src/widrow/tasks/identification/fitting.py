"""The FIR fit for one output: selection of its delay, length and bias, and hold-out validation."""

import math
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.identification import evidence
from widrow.tasks.identification.delay import find_peak_lag
from widrow.tasks.identification.normal_equations import (
    LeastSquaresSolution,
    NormalEquations,
    NormalizedSignal,
    build_normal_equations,
)
from widrow.tasks.identification.prior import select_prior
from widrow.tasks.identification.response import Response
from widrow.tasks.signals import compute_ratio_db
from widrow.validation import Array

MAX_WEIGHT_COUNT = 8192

# Hypothesis tests. Thresholds and penalties are squared errors, in units of the noise variance.
_CHOW_THRESHOLD_PER_SAMPLE = 3
_TAP_PENALTY = 5  # the value 2 of Akaike (1974) admits too many taps that fit only noise
_MIN_DEGREES_OF_FREEDOM = 8  # a test needs more than this
_RESIDUAL_FLOOR_FRACTION = 1e-12  # of the energy of d; allows for rounding error
_CHOW_TOLERANCE_FRACTION = 1e-8  # of the energy of d
_MIN_R_SQUARED = 0.1  # a fit below this has failed
_MIN_R_SQUARED_RATIO = 10  # by which a delayed fit must exceed a failed fit at delay 0

# Regularisation.
_MAX_WHITE_NOISE_GAIN = 4  # relative to the power gain for x; above it, the weights may be mostly noise
_MAX_REGULARIZED_ENERGY_RATIO = 0.5  # if the prior leaves more of the weights' energy, the data determined them

# Hold-out validation.
_POOR_FIT_DB = 10

# Search for the delay and the length.
_MAX_SEARCH_WEIGHT_COUNT = 5120
_MIN_SAMPLES_PER_WEIGHT = 3
_INITIAL_WINDOW_TAPS = 256
_TAPS_BEFORE_PEAK = 64
_TAPS_AFTER_PEAK = 192
_MARGIN_DIVISOR = 4  # window length / end margin, and end margin / start margin
_ZERO_DELAY_TOLERANCE = 0.02  # the relative increase in residual that is accepted in order to start at delay 0
_TRUNCATION_FRACTION = 0.9  # of the maximum length; a longer response may be truncated


class _FirFit(NamedTuple):
    delay: int
    taps: int
    equations: NormalEquations
    solution: LeastSquaresSolution
    has_bias: bool
    first_index: int  # of the samples used


class ResponseEstimator:
    """Estimates the filter for one output. `bias` and `at_rest` are inferred from the data if they are None."""

    def __init__(self, x: NormalizedSignal, d: NormalizedSignal, bias: bool | None, at_rest: bool | None) -> None:
        self.x, self.d = x, d
        self.bias = bias
        self.at_rest = at_rest
        self.sample_count, self.input_count = x.columns.shape
        self.notes: list[str] = []

    def estimate_response(self, taps: int | None, delay: int | None) -> Response:
        """Return the filter in the caller's units. `taps` and `delay` are estimated if they are None."""
        if taps is None:
            fit = self._regularize_fit(self._fit_window(*self._search_window(delay)), delay)
        else:
            fit = self._fit_window(delay or 0, taps)
            if delay is None and self._compute_r_squared(fit) < _MIN_R_SQUARED:
                peak_lag = find_peak_lag(self.x, self.d, self.notes)
                if peak_lag >= taps:
                    delayed_fit = self._fit_window(
                        min(max(self._search_window(None)[0], peak_lag - taps // 2), peak_lag), taps
                    )
                    if self._compute_r_squared(delayed_fit) > max(
                        _MIN_R_SQUARED_RATIO * self._compute_r_squared(fit), 0
                    ):
                        fit = delayed_fit
        weights, bias, _ = fit.solution
        weights = weights.reshape(self.input_count, fit.taps).T * (self.d.scales / self.x.scales)
        bias = bias * self.d.scales[0] + self.d.means[0] - weights.sum(axis=0) @ self.x.means if fit.has_bias else 0.0
        if fit.first_index and self.at_rest is None:
            self.notes.append(
                f"The system was not at rest at the start, so the first {fit.first_index:,} samples are unused."
            )
        used_count = int(fit.equations.sample_count)
        r_squared = self._compute_r_squared(fit)
        fit_db = self._compute_held_out_db(fit)
        untested_reason = evidence.NO_HOLD_OUT_REASON if math.isnan(fit_db) else ""
        if (
            fit_db < _POOR_FIT_DB
            and r_squared > _MIN_R_SQUARED
            and evidence.is_single_transient(self.x, fit.first_index, self.sample_count, fit.delay)
        ):
            fit_db = math.nan
            untested_reason = evidence.SINGLE_TRANSIENT_REASON
        is_at_rest = not fit.first_index
        return Response(weights, fit.delay, bias, used_count, fit_db, tuple(self.notes), untested_reason, is_at_rest)

    def _regularize_fit(self, fit: _FirFit, delay: int | None) -> _FirFit:
        """Return `fit`, or a fit with a decaying prior if its weights are mostly noise in bands that x lacks."""
        weight_energy = evidence.compute_energy(fit.solution.weights)
        if weight_energy < _MAX_WHITE_NOISE_GAIN:
            return fit
        # Such weights can imitate the taps outside their window, so the search ended with too narrow a window.
        start = max(fit.delay - min(fit.taps, _TAPS_BEFORE_PEAK), 0) if delay is None else delay
        stop = fit.delay + fit.taps + min(fit.taps, _TAPS_BEFORE_PEAK)
        if stop - start > self._compute_max_taps():
            start, stop = fit.delay, fit.delay + fit.taps
        widened = self._fit_window(start, stop - start)
        equations = widened.equations
        noise_variance = self._estimate_noise_variance(equations, widened.solution.residual)
        equations.prior_precisions = select_prior(self.x, self.d, equations, start, widened.solution, noise_variance)
        solution = self._solve_equations(equations, widened.taps)[0 if widened.has_bias else 1]
        if evidence.compute_energy(solution.weights) > _MAX_REGULARIZED_ENERGY_RATIO * weight_energy:
            return fit
        self.notes.append("x does not determine every tap, so the taps are regularised by a decaying prior.")
        return widened._replace(solution=solution)

    def _solve_equations(
        self, equations: NormalEquations, taps: int
    ) -> tuple[LeastSquaresSolution, LeastSquaresSolution]:
        """Return the solution with a bias, and the solution whose bias is zero in the caller's units."""
        return equations.solve_weights(
            np.repeat(-self.x.means / self.x.scales, taps), -self.d.means[0] / self.d.scales[0]
        )

    def _estimate_noise_variance(self, equations: NormalEquations, residual: float) -> float:
        """Return `residual` divided by its degrees of freedom."""
        degrees_of_freedom = max(equations.sample_count - len(equations.cross_correlation) - 1, 1)
        return max(residual, _RESIDUAL_FLOOR_FRACTION * equations.desired_energy, 1e-300) / degrees_of_freedom

    def _compute_r_squared(self, fit: _FirFit) -> float:
        """Return the fraction of the variance of d that `fit` explains, adjusted for its degrees of freedom."""
        noise_variance = self._estimate_noise_variance(fit.equations, fit.solution.residual)
        return 1 - noise_variance * fit.equations.sample_count / (fit.equations.centered_energy or 1)

    def _fit_window(self, delay: int, taps: int) -> _FirFit:
        """Fit `taps` weights from `delay`, testing whether to use the initial samples and whether to add a bias."""
        weight_count = self.input_count * taps
        startup_length = min(delay + taps - 1, self.sample_count)
        equations = build_normal_equations(self.x, self.d, [(startup_length, self.sample_count)], delay, taps)
        first_index = startup_length
        is_testable = equations.sample_count > weight_count + _MIN_DEGREES_OF_FREEDOM
        solutions = self._solve_equations(equations, taps) if is_testable and not self.at_rest else None
        if startup_length and self.at_rest is not False:
            pooled = build_normal_equations(self.x, self.d, [(0, startup_length)], delay, taps)
            added_count = pooled.sample_count
            pooled.merge_sums(equations)
            if pooled.sample_count >= weight_count:
                # Chow (1960) test of whether the samples whose regressors extend before index 0 fit the same filter.
                pooled_solutions = self._solve_equations(pooled, taps)
                residual_increase = pooled_solutions[0].residual - (solutions[0].residual if solutions else math.inf)
                threshold = 0.0
                if solutions:
                    noise_variance = self._estimate_noise_variance(equations, solutions[0].residual)
                    threshold = (
                        _CHOW_THRESHOLD_PER_SAMPLE * added_count + evidence.SIGNIFICANCE_THRESHOLD
                    ) * noise_variance
                if residual_increase <= threshold + _CHOW_TOLERANCE_FRACTION * pooled.desired_energy:
                    equations, solutions = pooled, pooled_solutions
                    first_index = 0
        if equations.sample_count < weight_count:
            raise WidrowError(
                f"{weight_count:,} weights need at least as many samples without gaps, but x and d have "
                f"{equations.sample_count:,}; reduce taps or use a longer recording"
            )
        unconstrained, constrained = solutions or self._solve_equations(equations, taps)
        # The response to a constant input cannot be distinguished from a bias.
        is_identifiable = equations.sample_count > weight_count + _MIN_DEGREES_OF_FREEDOM and equations.gram[0, 0] != 0
        bias_threshold = evidence.SIGNIFICANCE_THRESHOLD * self._estimate_noise_variance(
            equations, unconstrained.residual
        )
        is_significant = is_identifiable and constrained.residual - unconstrained.residual > bias_threshold
        has_bias = bool(is_significant) if self.bias is None else self.bias
        return _FirFit(delay, taps, equations, unconstrained if has_bias else constrained, has_bias, first_index)

    def _compute_held_out_db(self, fit: _FirFit) -> float:
        """Refit without the held-out segments, and return `fit_db` on them. This modifies `fit.equations`."""
        held_out = build_normal_equations(
            self.x,
            self.d,
            evidence.split_segments(fit.first_index, self.sample_count)[evidence.HELD_OUT_SEGMENTS],
            fit.delay,
            fit.taps,
        )
        if held_out.sample_count < 2 or fit.equations.sample_count - held_out.sample_count <= len(
            held_out.cross_correlation
        ):
            return math.nan
        fit.equations.merge_sums(held_out, np.subtract)
        unconstrained, constrained = self._solve_equations(fit.equations, fit.taps)
        return compute_ratio_db(
            held_out.centered_energy, held_out.compute_residual(unconstrained if fit.has_bias else constrained)
        )

    def _search_window(self, delay: int | None) -> tuple[int, int]:
        """Return the delay and the length, widening a window of lags until it contains the response and any echo."""
        max_taps = self._compute_max_taps()
        low = (
            max(find_peak_lag(self.x, self.d, self.notes) - min(_TAPS_BEFORE_PEAK, max_taps // _MARGIN_DIVISOR), 0)
            if delay is None
            else delay
        )
        initial_taps = min(_INITIAL_WINDOW_TAPS, max_taps)
        # A periodic input correlates with d at many lags; prefer the shortest.
        if low and delay is None:
            undelayed_score, delayed_score = (
                self._compute_r_squared(self._fit_window(start, initial_taps)) for start in (0, low)
            )
            if undelayed_score > max(
                delayed_score - _ZERO_DELAY_TOLERANCE * (1 - delayed_score) - 1e-9, delayed_score / 2
            ):
                low = 0
        high = low + initial_taps
        while True:
            fit = self._fit_window(low, high - low)
            # With a step input the first tap is collinear with the bias, so it would be pruned as insignificant.
            start, stop = self._select_support(fit, fixed_start=delay is not None or not fit.equations.gram[0, 0])
            margin = fit.taps // _MARGIN_DIVISOR
            new_low = max(low - fit.taps, 0) if delay is None and start < low + margin // _MARGIN_DIVISOR else low
            new_high = high + fit.taps if stop > high - margin else high
            if (new_low, new_high) == (low, high):
                echo_lag = find_peak_lag(self.x, self.d, self.notes, (fit.delay, fit.solution))
                if echo_lag and not low <= echo_lag < high:
                    new_low = min(low, max(echo_lag - _TAPS_BEFORE_PEAK, 0)) if delay is None else low
                    new_high = max(high, echo_lag + _TAPS_AFTER_PEAK)
            new_high = min(new_high, low + max_taps, self.sample_count)
            new_window = max(new_low, new_high - max_taps), max(new_high, high)
            if new_window == (low, high):
                break
            low, high = new_window
        if stop - start > _TRUNCATION_FRACTION * max_taps > 1:
            self.notes.append(f"The response may be longer than the {max_taps:,} taps searched; set taps to fit more.")
        return start, stop - start

    def _compute_max_taps(self) -> int:
        finite_count = int(np.sum(np.isfinite(self.x.columns).all(axis=1) & np.isfinite(self.d.columns[:, 0])))
        max_weight_count = min(_MAX_SEARCH_WEIGHT_COUNT, finite_count // _MIN_SAMPLES_PER_WEIGHT)
        return max(min(max_weight_count // self.input_count, self._compute_gap_limited_taps()), 1)

    def _compute_gap_limited_taps(self) -> int:
        """Return the largest tap count for which about a quarter of the regressors contain no gap in x."""
        gap_indices = np.flatnonzero(~np.isfinite(self.x.columns).all(axis=1))
        run_lengths = np.sort(np.diff(gap_indices, prepend=-1, append=self.sample_count) - 1)
        return max(int(run_lengths[np.searchsorted(run_lengths.cumsum(), run_lengths.sum() / 2)]) // 2, 1)

    def _select_support(self, fit: _FirFit, *, fixed_start: bool) -> tuple[int, int]:
        """Return the range of lags that minimises the residual plus a penalty per tap, a variant of the AIC.

        One Cholesky factorisation gives the residual for every length, and a second one for every start.
        """
        penalty = _TAP_PENALTY * self._estimate_noise_variance(fit.equations, fit.solution.residual) * self.input_count
        columns = np.arange(self.input_count * fit.taps).reshape(self.input_count, fit.taps).T

        def select_tap_count(column_order: Array) -> int:
            reductions = (
                (np.abs(fit.equations.factorize_gram(column_order.ravel())[1]) ** 2)
                .reshape(column_order.shape)
                .sum(axis=1)
            )
            scores = np.cumsum(reductions - penalty)
            return int(np.argmax(scores >= scores.max() - penalty)) + 1

        stop = select_tap_count(columns)
        return fit.delay + (0 if fixed_start else stop - select_tap_count(columns[:stop][::-1])), fit.delay + stop

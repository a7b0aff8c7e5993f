"""The output-error fit of a pole-zero model of given orders.

Only the denominator is iterated; for each one, the numerators, the bias and the initial state are solved exactly.
Steiglitz and McBride (1965), "A technique for the identification of linear systems", give the start for Gauss-Newton.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from widrow.tasks.identification.evidence import compute_energy
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.regression import combine_rows, factorize_rows, get_lagged_rows, solve_factor
from widrow.tasks.identification.response import filter_all_pole
from widrow.tasks.signals import find_runs
from widrow.validation import Array

_MAX_STEIGLITZ_MCBRIDE_ITERATIONS = 10
_MAX_GAUSS_NEWTON_ITERATIONS = 20
_STEP_SIZES = (1, 0.4, 0.1, 0.02)
_STEIGLITZ_MCBRIDE_TOLERANCE = 0.02  # a relative change in the squared error
# Gauss-Newton stops at a smaller reduction in the squared error: in units of the noise variance, and relative.
_GAUSS_NEWTON_TOLERANCE = 1
_MIN_RELATIVE_REDUCTION = 1e-4
_MAX_TIME_CONSTANT_RECORDINGS = 100  # bounds the radius of a pole, such as an integrator's
_MAX_RESTART_COUNT = 8  # gaps in x after which the state is estimated again; the shorter ones are only interpolated
_MIN_SAMPLES_PER_RESTART = 200
_ERROR_FLOOR = 1e-20  # per sample, at the unit scale of d; allows for rounding error


class Structure(NamedTuple):
    """The discrete choices in a model, other than its number of poles."""

    delay: int
    taps: int
    has_bias: bool
    is_at_rest: bool


class OutputErrorFit(NamedTuple):
    """A model in normalised units, and its residual, which is zero at the samples that were not fitted."""

    structure: Structure
    denominator: Array
    numerators: Array  # shape (inputs, taps)
    bias: Any
    output: Array  # without the bias
    residual: Array
    error: float  # the residual sum of squares, with a floor

    @property
    def pole_count(self) -> int:
        return len(self.denominator) - 1

    @property
    def time_constant(self) -> float:
        """That of the slowest pole, in samples."""
        radius = np.abs(np.roots(self.denominator)).max(initial=0)
        return -1 / math.log(radius) if radius else 0

    @property
    def parameter_count(self) -> int:
        """The number of coefficients, plus one for a dead time; the bias and the initial state are not counted."""
        return self.pole_count + self.numerators.size + (self.structure.delay > 1)


class OutputErrorProblem:
    """The signals of one output's fit, and the iterations on them. `is_valid` selects the samples to fit."""

    def __init__(self, x: NormalizedSignal, d: NormalizedSignal, delay: int) -> None:
        sample_count = len(x.columns)
        self.inputs, self.desired = x.read_segment(0, sample_count), d.read_segment(0, sample_count)[0]
        self.input_offsets, self.output_offset = x.means / x.scales, d.means[0] / d.scales[0]
        is_missing = np.isnan(self.inputs).any(axis=0)
        self.is_valid = ~np.isnan(self.desired) & ~get_lagged_rows(is_missing, delay, 1)[0]
        self.desired = np.nan_to_num(self.desired)
        gaps = sorted(find_runs(is_missing).tolist(), key=lambda gap: gap[0] - gap[1])
        restart_count = min(_MAX_RESTART_COUNT, 1 + sample_count // _MIN_SAMPLES_PER_RESTART)
        self.restarts = [stop + delay for _, stop in gaps[:restart_count] if stop + delay < sample_count]
        if gaps:
            for row in self.inputs:
                _interpolate_gaps(row)
        self.max_radius = math.exp(-1 / (_MAX_TIME_CONSTANT_RECORDINGS * sample_count))

    def build_regressors(self, structure: Structure, denominator: Array) -> list[Array]:
        """Return blocks of rows: one for the numerator of each input, then those of the state, then the bias."""
        delay, taps, has_bias, is_at_rest = structure
        inputs = self.inputs if has_bias and not is_at_rest else self.inputs + self.input_offsets[:, None]
        blocks = [get_lagged_rows(row, delay, taps) for row in filter_all_pole(denominator, inputs)]
        bias_rows = np.ones((int(has_bias), len(self.desired)))
        return [*blocks, *self.build_state_regressors(structure, denominator), bias_rows]

    def build_state_regressors(self, structure: Structure, denominator: Array) -> list[Array]:
        """Return a block that spans the free responses, for each sample at which the state is unknown."""
        starts = self.restarts if structure.is_at_rest else [structure.delay, *self.restarts]
        if not starts:
            return []
        transient = filter_all_pole(denominator, np.eye(1, len(self.desired))[0])
        return [get_lagged_rows(transient, start, max(len(denominator), structure.taps) - 1) for start in starts]

    def get_fitted_mask(self, structure: Structure) -> Array:
        """Return the mask of the valid samples that do not depend on an unknown input from before the start."""
        mask: Array = self.is_valid.copy()
        mask[: 0 if structure.is_at_rest else structure.delay] = False
        return mask

    def _solve_numerators(self, structure: Structure, denominator: Array, blocks: list[Array]) -> OutputErrorFit:
        desired = self.desired if structure.has_bias else self.desired + self.output_offset
        mask = self.get_fitted_mask(structure)
        weights = solve_factor(factorize_rows([*blocks, desired[None]], mask))
        bias = weights[-1] if structure.has_bias else 0.0
        output = combine_rows(weights, blocks[:-1])
        residual = np.where(mask, desired - output - bias, 0)
        numerators = weights[: len(self.inputs) * structure.taps].reshape(-1, structure.taps)
        error = compute_energy(residual) + _ERROR_FLOOR * len(residual)
        return OutputErrorFit(structure, denominator, numerators, bias, output, residual, error)

    def build_sensitivities(self, denominator: Array, output: Array) -> Array:
        """Return the derivatives of `output` with respect to `denominator[1:]`, as rows."""
        return get_lagged_rows(-filter_all_pole(denominator, output), 1, len(denominator) - 1)

    def fit_denominator(self, structure: Structure, denominator: Array, *, is_near: bool = False) -> OutputErrorFit:
        """Return the local optimum from `denominator`. If that `is_near` it, Steiglitz-McBride is skipped."""
        blocks = self.build_regressors(structure, denominator)
        fit = self._solve_numerators(structure, denominator, blocks)
        if not fit.pole_count:
            return fit
        if not is_near:
            fit, blocks = self._run_steiglitz_mcbride(fit, blocks)
        for _ in range(_MAX_GAUSS_NEWTON_ITERATIONS):
            step, predicted_reduction = self._compute_step(fit, blocks, fit.output)
            tolerance = fit.error * max(_GAUSS_NEWTON_TOLERANCE / len(self.desired), _MIN_RELATIVE_REDUCTION)
            if predicted_reduction < tolerance:
                break
            previous_error = fit.error
            for step_size in _STEP_SIZES:
                candidate = self._take_step(fit, step_size * step)
                if candidate[0].error < fit.error:
                    fit, blocks = candidate
                    break
            if previous_error - fit.error < tolerance:
                break
        return fit

    def _run_steiglitz_mcbride(self, fit: OutputErrorFit, blocks: list[Array]) -> tuple[OutputErrorFit, list[Array]]:
        """Return the best iterate, since the error need not fall monotonically."""
        best = fit, blocks
        for iteration in range(_MAX_STEIGLITZ_MCBRIDE_ITERATIONS):
            previous_error = fit.error
            fit, blocks = self._take_step(fit, self._compute_step(fit, blocks, fit.output + fit.residual)[0])
            if fit.error < best[0].error:
                best = fit, blocks
            if iteration and abs(fit.error - previous_error) < _STEIGLITZ_MCBRIDE_TOLERANCE * fit.error:
                break
        return best

    def _compute_step(self, fit: OutputErrorFit, blocks: list[Array], output: Array) -> tuple[Array, float]:
        """Return the change in the denominator, and the reduction in the error that the linearisation predicts.

        The step is Gauss-Newton's if `output` is the model's, and Steiglitz and McBride's if it is the measured one.
        """
        rows = [*blocks, self.build_sensitivities(fit.denominator, output), fit.residual[None]]
        factor = factorize_rows(rows, self.get_fitted_mask(fit.structure))
        return np.append(0, solve_factor(factor)[-fit.pole_count :]), compute_energy(factor[:-1, -1])

    def _take_step(self, fit: OutputErrorFit, step: Array) -> tuple[OutputErrorFit, list[Array]]:
        denominator = self.stabilize_denominator(fit.denominator + step)
        blocks = self.build_regressors(fit.structure, denominator)
        return self._solve_numerators(fit.structure, denominator, blocks), blocks

    def stabilize_denominator(self, denominator: Array) -> Array:
        """Reflect unstable poles into the unit circle, which preserves the shape of the magnitude response."""
        if _is_stable((denominator / self.max_radius ** np.arange(len(denominator))).tolist()):
            return denominator
        poles = np.roots(denominator)
        radii = np.abs(poles)
        is_outside = radii > self.max_radius
        poles[is_outside] *= np.minimum(1 / radii[is_outside], self.max_radius) / radii[is_outside]
        stable = np.poly(poles).astype(complex) if denominator.dtype.kind == "c" else np.poly(poles).real
        # Rounding the coefficients can move clustered poles out again.
        while (radius := np.abs(np.roots(stable)).max()) >= 1:
            stable = stable * (self.max_radius / radius**2) ** np.arange(len(stable))
        return np.asarray(stable)


def _is_stable(coefficients: list[Any]) -> bool:
    """Apply the Schur-Cohn test, which is faster than finding the roots."""
    while len(coefficients) > 1:
        reflection = coefficients[-1] / coefficients[0]
        if not abs(reflection) < 1:
            return False
        pairs = zip(coefficients[:-1], coefficients[:0:-1], strict=True)
        coefficients = [value - reflection * mirrored.conjugate() for value, mirrored in pairs]
    return True


def _interpolate_gaps(signal: Array) -> None:
    """Fill the gaps of a centred `signal` in place: linearly if it is smooth, and with zeros if it is white."""
    is_missing = np.isnan(signal)
    values, indices = signal[~is_missing], np.arange(len(signal))
    correlation = max(float(np.vdot(values[1:], values[:-1]).real), 0.0) / (compute_energy(values) or 1)
    signal[is_missing] = correlation * np.interp(indices[is_missing], indices[~is_missing], values)

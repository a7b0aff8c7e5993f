"""Exact least squares: the normal equations if they are accurate enough, otherwise QR, with iterative refinement.

For the methods, see Björck (1996), "Numerical Methods for Least Squares Problems", chapter 2.
"""

import copy
import math
from collections.abc import Iterator

import numpy as np
from scipy import linalg
from scipy.linalg import blas, lapack

from widrow.networks.sufficient_statistics import (
    LeastSquaresSolution,
    SufficientStatistics,
    compute_r_factor,
    solve_statistics,
)
from widrow.networks.validation import require_finite
from widrow.validation import Array

_EPSILON = float(np.finfo(float).eps)
_BLOCK_ELEMENT_COUNT = 2**15  # so that a block of rows fits in the CPU cache
_MIN_GRAM_BLOCK_ROW_COUNT = 256
_MIN_QR_BLOCK_ROWS_PER_COLUMN = 8
_ORIGIN_SAMPLE_ROW_COUNT = 64  # approximate size of the subsample that estimates the mean
# Condition numbers of the scaled Gram matrix up to which the normal equations give 12 digits.
_MAX_UNREFINED_CONDITION = 1e4
_MAX_REFINED_CONDITION = 1e9
_MIN_COLUMN_NORM = 1e-140  # below this, products in the Gram matrix may underflow
_PIVOT_TOLERANCE_FACTOR = 10  # a Cholesky pivot must exceed the rounding error by this factor
_MAX_REFINEMENT_STEPS = 8


def solve_least_squares(
    x: Array, y: Array, weights: Array | None, solver: str, rank: int | None, fit_intercept: bool
) -> LeastSquaresSolution:
    """Solve for all rows, and refine the solution if rounding error may have reduced its accuracy."""
    problem = _LeastSquaresProblem(x, y, weights, fit_intercept)
    if solver == "auto" and rank is None:
        with np.errstate(all="ignore"):  # these return None on non-finite inputs or overflow
            gram_solution = (
                problem.solve_dual_normal_equations()
                if len(x) <= x.shape[1]
                else problem.solve_normal_equations(_MAX_REFINED_CONDITION)
            )
        if gram_solution:
            return gram_solution
    solution = solve_statistics(problem.compute_qr_statistics(), solver, rank)
    if solver in ("auto", "qr") and rank is None and solution.rank == x.shape[1]:
        return problem.refine_solution(solution, np.arange(x.shape[1]), math.inf)
    return solution


def compute_statistics(
    x: Array, y: Array, weights: Array | None, solver: str, fit_intercept: bool
) -> SufficientStatistics:
    """Compute the sufficient statistics of one batch of rows."""
    problem = _LeastSquaresProblem(x, y, weights, fit_intercept)
    with np.errstate(all="ignore"):
        gram_solution = (
            problem.solve_normal_equations(_MAX_UNREFINED_CONDITION)
            if solver == "auto" and len(x) > x.shape[1]
            else None
        )
    return gram_solution.statistics if gram_solution else problem.compute_qr_statistics()


def _factor_cholesky(gram: Array) -> tuple[Array, float]:
    """Return the upper Cholesky factor, and an estimate of the condition number with the diagonal scaled to 1."""
    norms = np.sqrt(np.diag(gram))
    scaled = gram / norms / norms[:, None]
    if not (gram.size and np.isfinite(scaled).all() and norms.min() > _MIN_COLUMN_NORM):
        return gram, math.inf
    factor, lapack_status = lapack.dpotrf(scaled)
    reciprocal_condition = 0 if lapack_status else lapack.dpocon(factor, np.abs(scaled).sum(axis=0).max())[0]
    return factor * norms, 1 / reciprocal_condition if reciprocal_condition else math.inf


class _LeastSquaresProblem:
    """Inputs, targets and sample weights. They are read in blocks, and copied in full only if the matrix is wide."""

    def __init__(self, x: Array, y: Array, weights: Array | None, fit_intercept: bool) -> None:
        self.x = x
        self.y = y
        self.weights = weights
        self.fit_intercept = fit_intercept
        self.input_count = x.shape[1]
        self.column_count = 1 + x.shape[1] + y.shape[1]
        self.total_weight = float(len(x) if weights is None else weights.sum())
        self.rank_tolerance = max(2 * _EPSILON * (self.input_count + math.sqrt(len(x))), float(np.finfo(x.dtype).eps))
        self.origin = np.zeros(self.column_count - 1)
        if fit_intercept:  # the origin approximates the mean, and equals the value of a constant column exactly
            sampled_rows = slice(None, None, max(1, len(x) // _ORIGIN_SAMPLE_ROW_COUNT))
            sample = np.hstack([x[sampled_rows], y[sampled_rows]], dtype=float)
            with np.errstate(all="ignore"):
                sample_weights = None if weights is None else weights[sampled_rows]
                self.origin = sample[0] + np.average(sample - sample[0], axis=0, weights=sample_weights)

    def iter_blocks(self, min_row_count: int) -> Iterator[Array]:
        """Yield weighted rows of [1, inputs, targets], relative to the origin. All blocks use the same buffer."""
        block_length = min(len(self.x), max(min_row_count, _BLOCK_ELEMENT_COUNT // self.column_count))
        buffer = np.ones((block_length, self.column_count), order="F" if np.isfortran(self.x) else "C")
        for start in range(0, len(self.x), block_length):
            rows = slice(start, start + block_length)
            block = buffer[: len(self.x) - start]
            np.subtract(self.x[rows], self.origin[: self.input_count], out=block[:, 1 : 1 + self.input_count])
            np.subtract(self.y[rows], self.origin[self.input_count :], out=block[:, 1 + self.input_count :])
            if self.weights is not None:
                block[:, 0] = np.sqrt(self.weights[rows])
                block[:, 1:] *= block[:, :1]
            yield block

    def make_statistics(self, factor: Array, targets: Array, offset: Array) -> SufficientStatistics:
        """Assemble the statistics. `offset` is the mean minus the origin."""
        mean = self.origin + offset
        return SufficientStatistics(
            factor,
            targets,
            mean[: self.input_count],
            mean[self.input_count :],
            self.total_weight,
            self.rank_tolerance,
            len(self.x),
        )

    def compute_qr_statistics(self) -> SufficientStatistics:
        """Compute the statistics by blockwise Householder QR, which is stable for any condition number."""
        require_finite(self.x)
        rows = np.empty((0, self.column_count if self.fit_intercept else self.column_count - 1))
        for block in self.iter_blocks(_MIN_QR_BLOCK_ROWS_PER_COLUMN * self.column_count):
            rows = compute_r_factor(np.vstack([rows, block if self.fit_intercept else block[:, 1:]]))
        offset = np.zeros(self.column_count - 1)
        if self.fit_intercept:  # eliminating the column of ones has centred the others
            offset = rows[0, 1:] / rows[0, 0]
            rows = rows[1:, 1:]
        return self.make_statistics(
            rows[: self.input_count, : self.input_count], rows[: self.input_count, self.input_count :], offset
        )

    def solve_normal_equations(self, max_condition: float) -> LeastSquaresSolution | None:
        """Solve by Cholesky, in one pass with half the operations of QR. Return None if that would be inaccurate."""
        gram = np.zeros((self.column_count, self.column_count), order="F")
        for block in self.iter_blocks(_MIN_GRAM_BLOCK_ROW_COUNT):
            is_row_major = not np.isfortran(block)
            gram = blas.dsyrk(
                1.0, block.T if is_row_major else block, beta=1.0, c=gram, trans=not is_row_major, overwrite_c=True
            )
        offset = gram[0, 1:] / self.total_weight if self.fit_intercept else np.zeros(self.column_count - 1)
        gram = (gram + np.triu(gram, 1).T)[1:, 1:]
        squared_norms = np.diag(gram)[: self.input_count]
        active_columns = np.flatnonzero(squared_norms)
        if (
            len(active_columns) < self.input_count
            and (self.x[:, squared_norms == 0] != self.origin[: self.input_count][squared_norms == 0]).any()
        ):
            return None  # a column is not constant, but its squares underflow
        gram = gram - self.total_weight * np.outer(offset, offset)
        r_factor, condition = _factor_cholesky(gram[np.ix_(active_columns, active_columns)])
        # Account for the cancellation in centring.
        condition *= np.max(squared_norms[active_columns] / np.diag(gram)[active_columns], initial=1)
        if not (condition <= max_condition and np.isfinite(gram[: self.input_count]).all()):
            return None
        factor = np.zeros((len(active_columns), self.input_count))
        coef = np.zeros((self.input_count, self.y.shape[1]))
        targets = linalg.solve_triangular(
            r_factor, gram[active_columns, self.input_count :], trans="T", check_finite=False
        )
        factor[:, active_columns] = r_factor
        coef[active_columns] = linalg.solve_triangular(r_factor, targets, check_finite=False)
        statistics = self.make_statistics(factor, targets, offset)
        min_pivots = _PIVOT_TOLERANCE_FACTOR * self.rank_tolerance * statistics.compute_column_norms()[active_columns]
        if (np.diag(r_factor) <= min_pivots).any():
            return None  # a column may be constant or linearly dependent, to within rounding error
        solution = LeastSquaresSolution(coef, statistics.compute_intercept(coef), len(active_columns), statistics)
        if condition <= _MAX_UNREFINED_CONDITION:
            return solution
        return self.refine_solution(solution, active_columns, condition)

    def solve_dual_normal_equations(self) -> LeastSquaresSolution | None:
        """Solve a wide problem, whose minimum-norm solution is a combination of the rows; None if ill-conditioned."""
        (block,) = self.iter_blocks(len(self.x))
        offset = np.zeros(self.column_count - 1)
        rows = block[:, 1:]
        if self.fit_intercept:  # a Householder reflection maps the column of ones onto the first row, which is dropped
            reflector = block[:, 0].copy()
            sums = reflector @ rows
            reflector_norm = math.sqrt(self.total_weight)
            offset = sums / self.total_weight
            rows = rows[1:]
            rows -= np.outer(
                reflector[1:],
                (sums + reflector_norm * block[0, 1:]) / (reflector_norm * (reflector_norm + reflector[0])),
            )
        factor, targets = rows[:, : self.input_count], rows[:, self.input_count :]
        r_factor, condition = _factor_cholesky(factor @ factor.T)
        statistics = self.make_statistics(factor, targets, offset)
        noise_floor = (
            _PIVOT_TOLERANCE_FACTOR
            * self.rank_tolerance
            * math.sqrt(self.total_weight)
            * np.linalg.norm(statistics.input_mean)
        )
        if condition > _MAX_UNREFINED_CONDITION or np.diag(r_factor).min() <= max(
            noise_floor, math.sqrt(_EPSILON) * r_factor.max()
        ):
            return None
        coef = factor.T @ linalg.cho_solve((r_factor, False), targets, check_finite=False)
        return LeastSquaresSolution(coef, statistics.compute_intercept(coef), len(factor), statistics)

    def refine_solution(
        self, solution: LeastSquaresSolution, active_columns: Array, condition: float
    ) -> LeastSquaresSolution:
        """Apply iterative refinement. Each Newton step multiplies the error by about `condition` times epsilon."""
        # Imported lazily: most problems do not need Numba.
        from widrow.networks.refinement import compute_compensated_gradient

        statistics = solution.statistics
        coef = solution.coef.copy()
        intercept = solution.intercept.copy()
        r_factor = statistics.factor[:, active_columns]
        column_norms = statistics.compute_column_norms()[active_columns, None]
        previous_step_norm = math.inf
        for _ in range(_MAX_REFINEMENT_STEPS):
            with np.errstate(all="ignore"):
                gradient = compute_compensated_gradient(self.x, self.y, self.weights, coef, intercept)
                centered_gradient = (gradient[:-1] - np.outer(statistics.input_mean, gradient[-1]))[active_columns]
                step = linalg.cho_solve((r_factor, False), centered_gradient, check_finite=False)
                step_norm = np.abs(column_norms * step).max()
            if not 0 < step_norm < previous_step_norm / 2:
                break
            coef[active_columns] += step
            mean_residual = gradient[-1] / self.total_weight if self.fit_intercept else 0.0
            intercept += mean_residual - statistics.input_mean[active_columns] @ step
            if step_norm * min(1, condition * _EPSILON) <= _EPSILON * np.abs(column_norms * coef[active_columns]).max():
                break
            previous_step_norm = step_norm
        return LeastSquaresSolution(
            coef, intercept, solution.rank, copy.replace(statistics, projected_targets=statistics.factor @ coef)
        )

"""Sufficient statistics for least squares, in square-root (QR) form, which can be merged and solved.

Merging is the pairwise update of Chan, Golub and LeVeque (1979), applied to the R factor instead of sums of squares.
"""

import copy
import dataclasses
import math

import numpy as np
from scipy import linalg
from scipy.linalg import lapack

from widrow.model_state import MAX_COUNT, Fields, validate_array, validate_index
from widrow.validation import Array, validate_real

_FULL_RANK_MARGIN = 0.01  # maximum ratio of the rank tolerance to the lower bound on the smallest singular value
_DEPENDENCE_TOLERANCE = 1e-12  # a column is dependent if its leverage is below 1 by more than this
_QR_BLOCK_COLUMN_COUNT = 32
_MIN_PRIVATE_ROWS_PER_COLUMN = 2
_SINGLETON_TOLERANCE = 1e-9  # relative


@dataclasses.dataclass(frozen=True)
class SufficientStatistics:
    """A reduced problem: `|factor @ coef - projected_targets|` has the same minimiser as the error on all rows."""

    factor: Array  # no more rows than columns; its Gram matrix is that of the centred, weighted inputs
    projected_targets: Array
    input_mean: Array  # both means are zero if there is no intercept
    target_mean: Array
    total_weight: float
    rank_tolerance: float  # singular values below this, relative to the column norms, are rounding error
    row_count: int

    def reorder_columns(self, input_order: list[int] | slice, target_order: list[int] | slice) -> SufficientStatistics:
        """Return the statistics with permuted columns. `factor` is then not triangular, which merging restores."""
        return copy.replace(
            self,
            factor=self.factor[:, input_order],
            projected_targets=self.projected_targets[:, target_order],
            input_mean=self.input_mean[input_order],
            target_mean=self.target_mean[target_order],
        )

    def reveals_rows(self, rank: int) -> bool:
        """Return whether training rows can be identified or recovered from these statistics.

        They can be if there are few distinct rows per column, since the rows then span a subspace or have a high
        leverage. So can the only row in which some column is not zero, from that column's cross-products.
        """
        input_count = len(self.input_mean)
        if self.row_count <= _MIN_PRIVATE_ROWS_PER_COLUMN * (input_count + 1) or 2 * rank < input_count:
            return True
        # With equal weights, the norm of such a column equals the magnitude of its sum.
        sums = math.sqrt(self.total_weight * self.row_count) * np.abs(self.input_mean)
        return bool(np.isclose(self.compute_column_norms(), sums, rtol=_SINGLETON_TOLERANCE, atol=0).any())

    def merge_with(self, other: SufficientStatistics) -> SufficientStatistics:
        """Return the statistics of the rows of both operands."""
        total_weight = self.total_weight + other.total_weight
        other_fraction = other.total_weight / total_weight
        input_count = len(self.input_mean)
        input_shift = other.input_mean - self.input_mean
        target_shift = other.target_mean - self.target_mean
        mean_correction = math.sqrt(self.total_weight * other_fraction) * np.append(input_shift, target_shift)
        stacked_rows = np.block(
            [[self.factor, self.projected_targets], [other.factor, other.projected_targets], [mean_correction]]
        )
        r_factor = compute_r_factor(stacked_rows)[:input_count]
        return SufficientStatistics(
            factor=r_factor[:, :input_count],
            projected_targets=r_factor[:, input_count:],
            input_mean=self.input_mean + other_fraction * input_shift,
            target_mean=self.target_mean + other_fraction * target_shift,
            total_weight=total_weight,
            rank_tolerance=math.hypot(self.rank_tolerance, other.rank_tolerance),
            row_count=self.row_count + other.row_count,
        )

    def export_fields(self) -> Fields:
        """Return the fields under their names in a saved file."""
        return {
            "factor": self.factor,
            "projected_targets": self.projected_targets,
            "input_mean": self.input_mean,
            "target_mean": self.target_mean,
            "total_weight": self.total_weight,
            "rank_tolerance": self.rank_tolerance,
            "row_count": self.row_count,
        }

    @classmethod
    def from_fields(cls, fields: Fields, input_count: int, output_count: int) -> SufficientStatistics:
        """Validate what `export_fields` returned against the network's size."""
        factor = validate_array("factor", fields["factor"], (None, input_count))
        return cls(
            factor,
            validate_array("projected_targets", fields["projected_targets"], (len(factor), output_count)),
            validate_array("input_mean", fields["input_mean"], (input_count,)),
            validate_array("target_mean", fields["target_mean"], (output_count,)),
            validate_real("total_weight", fields["total_weight"]),
            validate_real("rank_tolerance", fields["rank_tolerance"]),
            validate_index("row_count", fields["row_count"], MAX_COUNT),
        )

    def compute_intercept(self, coef: Array) -> Array:
        """Return the optimal intercept for `coef`."""
        return np.asarray(self.target_mean - self.input_mean @ coef)

    def compute_column_norms(self) -> Array:
        """Return the norm of each column before centring; its rounding errors are proportional to this."""
        rows = np.vstack([self.factor, math.sqrt(self.total_weight) * self.input_mean])
        peaks = np.abs(rows).max(axis=0)
        peaks[peaks == 0] = 1
        return np.asarray(peaks * np.linalg.norm(rows / peaks, axis=0).clip(min=1))


@dataclasses.dataclass(frozen=True)
class LeastSquaresSolution:
    """The weights, a column for each output, and the statistics from which they were computed."""

    coef: Array
    intercept: Array
    rank: int
    statistics: SufficientStatistics


def solve_statistics(statistics: SufficientStatistics, solver: str, rank: int | None) -> LeastSquaresSolution:
    """Return the minimum-norm least-squares solution, restricted to the first `rank` singular vectors if given."""
    factor = statistics.factor
    targets = statistics.projected_targets
    column_norms = statistics.compute_column_norms()
    scaled = factor / column_norms  # so that the rank does not depend on the units of the inputs
    is_varying = np.linalg.norm(scaled, axis=0) > statistics.rank_tolerance
    if rank is None and solver in ("auto", "qr") and _is_certainly_full_rank(scaled, statistics.rank_tolerance):
        coef = linalg.solve_triangular(factor, targets)
        return LeastSquaresSolution(coef, statistics.compute_intercept(coef), len(column_norms), statistics)
    u, singular_values, vt = np.linalg.svd(scaled[:, is_varying], full_matrices=False)
    effective_rank = int(np.sum(singular_values > statistics.rank_tolerance))
    if rank is not None and rank < effective_rank:
        u, singular_values, vt = linalg.svd(factor, full_matrices=False)
        effective_rank = rank
        coef = vt[:rank].T @ (u[:, :rank].T @ targets / singular_values[:rank, None])
    elif effective_rank == len(column_norms) and solver in ("auto", "qr"):
        coef = linalg.solve_triangular(factor, targets)
    else:
        coef = np.zeros((len(column_norms), targets.shape[1]))
        row_space = vt[:effective_rank]
        scaled_coef = row_space.T @ (u[:, :effective_rank].T @ targets / singular_values[:effective_rank, None])
        coef[is_varying] = _solve_minimum_norm(scaled_coef, row_space, column_norms[is_varying])
    return LeastSquaresSolution(coef, statistics.compute_intercept(coef), effective_rank, statistics)


def _is_certainly_full_rank(r_factor: Array, tolerance: float) -> bool:
    """Return whether a bound shows that all singular values exceed `tolerance`, at 1/20 of the cost of an SVD."""
    if r_factor.shape[0] != r_factor.shape[1]:
        return False
    inverse, lapack_status = lapack.dtrtri(r_factor)
    return bool(not lapack_status and np.abs(inverse).max() * len(inverse) * tolerance < _FULL_RANK_MARGIN)


def _solve_minimum_norm(scaled_coef: Array, row_space: Array, column_norms: Array) -> Array:
    """Return the minimum-norm `coef` for which `column_norms * coef` equals `scaled_coef` in the given row space.

    The rows of `row_space` are orthonormal.
    """
    coef: Array = scaled_coef / column_norms[:, None]
    # Only linearly dependent columns have free coefficients. Including an independent column of much smaller norm would
    # amplify their rounding errors.
    dependent = np.flatnonzero(np.sum(row_space**2, axis=0) < 1 - _DEPENDENCE_TOLERANCE)
    if len(dependent):
        dependent = dependent[
            np.argsort(-column_norms[dependent])
        ]  # QR is accurate on small rows only if they are last
        row_space = row_space[:, dependent]
        if len(dependent) < len(column_norms):
            _, singular_values, vt = linalg.svd(row_space, full_matrices=False)
            row_space = vt[singular_values > 0.5]  # each is 0 or 1
        basis, r_factor, pivots = linalg.qr((row_space * column_norms[dependent]).T, mode="economic", pivoting=True)
        coef[dependent] = basis @ linalg.solve_triangular(
            r_factor, (row_space @ scaled_coef[dependent])[pivots], trans="T"
        )
    return coef


def compute_r_factor(rows: Array) -> Array:
    """Return R of the QR factorisation, using LAPACK's recursive `dgeqrt`, which is the fastest for tall matrices."""
    order = min(rows.shape)
    factors: Array = lapack.dgeqrt(min(order, _QR_BLOCK_COLUMN_COUNT), rows)[0]
    return np.triu(factors[:order])

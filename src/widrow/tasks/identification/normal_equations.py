"""The exact normal equations of an FIR filter over any set of samples, without forming the regressor matrix.

This is the covariance method (Makhoul, 1975, "Linear prediction: a tutorial review"). Columns are ordered by input,
then by tap. The inner product of two columns differs from that of the columns one tap earlier only by the boundary
terms of each run of samples.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy import linalg

from widrow.kernels.correlation import sum_along_diagonals
from widrow.tasks.identification.correlation import compute_correlations
from widrow.tasks.signals import compute_mean_and_scale, find_gap_free_windows, find_runs
from widrow.validation import Array, DType

_CHUNK_SAMPLES = 2**18
_CHUNK_ELEMENT_COUNT = 2**19
_MIN_CHUNK_SAMPLES_PER_TAP = 64
_BOUNDARIES_PER_BATCH = 1024
_GRAM_ROWS_PER_BLOCK = 512
# Both are relative to the mean diagonal element of the Gram matrix.
_MIN_PIVOT_RATIO = 1e-11
_RIDGE_RATIOS = (0, 1e-10, 1e-6, 1)


class SegmentSource(Protocol):
    """The inputs of an FIR filter, at unit scale."""

    channel_count: int
    dtype: DType

    def read_segment(self, start: int, stop: int) -> Array:
        """Return a new array of shape (channels, stop - start), with NaN in gaps."""


class NormalizedSignal:
    """Reads segments of `columns`, centred and scaled. Samples before index 0 are zero before normalisation."""

    def __init__(self, columns: Array, dtype: type) -> None:
        self.columns = columns
        self.channel_count: int = columns.shape[1]
        self.dtype: DType = np.dtype(dtype)
        self.means, self.scales = map(np.array, zip(*map(compute_mean_and_scale, columns.T), strict=True))

    def read_segment(self, start: int, stop: int) -> Array:
        """Return the normalised samples with shape (channels, stop - start) and NaN in gaps."""
        values: Array = np.zeros((self.columns.shape[1], stop - start), self.dtype)
        values[:, min(max(-start, 0), stop - start) :] = self.columns[max(start, 0) : max(stop, 0)].T
        values[~np.isfinite(values)] = np.nan
        values -= self.means[:, None]
        values /= self.scales[:, None]
        return values


class LeastSquaresSolution(NamedTuple):
    """The weights, the bias and the residual sum of squares."""

    weights: Array
    bias: Any
    residual: float


@dataclass
class NormalEquations:
    """Sums over the samples used, of products of the regressor u and the desired signal d."""

    gram: Array  # conj(u) u'
    cross_correlation: Array  # conj(u) d
    input_sums: Array  # u
    desired_sum: Any = 0.0  # d
    desired_energy: float = 0.0  # |d|^2
    sample_count: int = 0
    prior_precisions: Array | None = None  # noise variance / prior variance, for each weight

    def merge_sums(self, other: NormalEquations, operation: Any = np.add) -> None:
        """Add the samples of `other`, or remove them if `operation` is `np.subtract`."""
        operation(self.gram, other.gram, out=self.gram)
        for name in ("cross_correlation", "input_sums", "desired_sum", "desired_energy", "sample_count"):
            setattr(self, name, operation(getattr(self, name), getattr(other, name)))

    def compute_residual(self, solution: LeastSquaresSolution) -> float:
        """Return the residual sum of squares of `solution` on these samples."""
        weights, bias, _ = solution
        weight_terms = np.vdot(weights, self.gram @ weights - 2 * self.cross_correlation)
        bias_terms = np.conj(bias) * (2 * (self.input_sums @ weights - self.desired_sum) + self.sample_count * bias)
        return max(float((self.desired_energy + weight_terms + bias_terms).real), 0)

    @property
    def centered_energy(self) -> float:
        """The energy of d about its mean."""
        return max(float(self.desired_energy - abs(self.desired_sum) ** 2 / self.sample_count), 0)

    def factorize_gram(self, columns: Array | None = None) -> tuple[Array, Array]:
        """Return the Cholesky factor L of the centred Gram matrix of `columns`, and L^-1 times the cross-correlation.

        The squared magnitudes of the latter are the reductions in the residual as each column is added.
        """
        selection = slice(None) if columns is None else columns
        input_sums = self.input_sums[selection]
        mean_diagonal = self.gram.diagonal().real.mean() + _MIN_PIVOT_RATIO
        rank_one_update: Any = linalg.get_blas_funcs("geru" if self.gram.dtype.kind == "c" else "ger", [self.gram])
        for ridge in _RIDGE_RATIOS:  # if the matrix is singular, a small ridge gives the minimum-norm solution
            matrix = (self.gram.copy() if columns is None else self.gram[np.ix_(columns, columns)]).T
            if matrix.dtype.kind == "c":
                np.conjugate(matrix, out=matrix)
            matrix = rank_one_update(-1 / self.sample_count, input_sums.conj(), input_sums, a=matrix, overwrite_a=True)
            matrix[np.diag_indices_from(matrix)] += ridge * mean_diagonal
            if self.prior_precisions is not None:
                matrix[np.diag_indices_from(matrix)] += self.prior_precisions[selection]
            potrf: Any = linalg.get_lapack_funcs("potrf", [matrix])
            matrix, error_code = potrf(matrix, lower=True, overwrite_a=True, clean=False)
            if not error_code and (ridge or matrix.diagonal().real.min() ** 2 > _MIN_PIVOT_RATIO * mean_diagonal):
                break
        cross_covariance = self.cross_correlation[selection] - input_sums.conj() * self.desired_sum / self.sample_count
        return matrix, linalg.solve_triangular(matrix, cross_covariance, lower=True, check_finite=False)

    def solve_weights(self, origin: Array, target: Any) -> tuple[LeastSquaresSolution, LeastSquaresSolution]:
        """Return the unconstrained solution, and the one constrained to output `target` for the regressor `origin`."""
        factor, projections = self.factorize_gram()
        input_means, desired_mean = self.input_sums / self.sample_count, self.desired_sum / self.sample_count
        whitened_offset = linalg.solve_triangular(factor, (input_means - origin).conj(), lower=True, check_finite=False)
        weights, correction = linalg.solve_triangular(
            factor, np.column_stack([projections, whitened_offset]), lower=True, trans="C", check_finite=False
        ).T
        residual = max(self.centered_energy - float(np.vdot(projections, projections).real), 0)
        constraint_error = desired_mean - target - (input_means - origin) @ weights
        leverage = 1 / self.sample_count + np.vdot(whitened_offset, whitened_offset).real
        constrained_weights = weights + correction * constraint_error / leverage
        return (
            LeastSquaresSolution(weights, desired_mean - input_means @ weights, residual),
            LeastSquaresSolution(
                constrained_weights,
                target - origin @ constrained_weights,
                residual + abs(constraint_error) ** 2 / leverage,
            ),
        )


def build_normal_equations(
    x: SegmentSource, d: NormalizedSignal, segments: Iterable[tuple[int, int]], delay: int, taps: int
) -> NormalEquations:
    """Sum over the samples in `segments` where d is finite, and x is finite at lags `delay` to `delay + taps - 1`."""
    input_count = x.channel_count
    weight_count = input_count * taps
    equations = NormalEquations(
        np.zeros((weight_count, weight_count), x.dtype),
        np.zeros(weight_count, x.dtype),
        np.zeros(weight_count, x.dtype),
    )
    first_rows = np.zeros((input_count + 1, weight_count), x.dtype)  # products with each input's first tap, and with d
    sum_increments = np.zeros((input_count, taps), x.dtype)  # of `input_sums`, from one tap to the next
    boundary_regressors: list[Array] = []
    signs: list[float] = []

    def flush_boundaries() -> None:
        """Add the terms of the regressors at which runs start, and subtract those at which they stop."""
        rows = np.reshape(boundary_regressors, (-1, weight_count))
        sum_increments[:] += (signs @ rows).reshape(input_count, taps)
        signed_columns = rows.conj().T * signs
        for first_row in range(0, weight_count, _GRAM_ROWS_PER_BLOCK):  # avoids a temporary as large as `gram`
            block = slice(first_row, first_row + _GRAM_ROWS_PER_BLOCK)
            equations.gram[block] += signed_columns[block] @ rows
        boundary_regressors.clear()
        signs.clear()

    first_tap_sums = np.zeros(input_count, x.dtype)
    chunk_length = min(_CHUNK_SAMPLES, max(_CHUNK_ELEMENT_COUNT // input_count, _MIN_CHUNK_SAMPLES_PER_TAP * taps))
    chunks = (
        (chunk_start, min(chunk_start + chunk_length, segment_stop))
        for segment_start, segment_stop in segments
        for chunk_start in range(segment_start, segment_stop, chunk_length)
    )
    for start, stop in chunks:
        inputs = x.read_segment(start - delay - taps + 1, stop - delay)
        desired = d.read_segment(start, stop)
        is_valid = ~np.isnan(desired[0])
        is_missing = np.isnan(inputs)
        if is_missing.any():
            is_valid &= find_gap_free_windows(is_missing, taps)
            inputs[is_missing] = 0
        signals = np.vstack([inputs[:, taps - 1 :], desired])  # each input's first tap, then d
        signals[:, ~is_valid] = 0
        first_rows += compute_correlations(signals, inputs, taps).reshape(input_count + 1, weight_count)
        first_tap_sums += signals[:-1].sum(axis=1)
        equations.desired_sum += signals[-1].sum()
        equations.desired_energy += np.vdot(signals[-1], signals[-1]).real
        equations.sample_count += int(is_valid.sum())
        for index, boundary in enumerate(find_runs(is_valid).flat):
            boundary_regressors.append(np.zeros((input_count, taps), x.dtype))
            boundary_regressors[-1][:, 1:] = inputs[:, boundary : boundary + taps - 1][:, ::-1]
            signs.append(-1.0 if index % 2 else 1.0)
            if len(boundary_regressors) == _BOUNDARIES_PER_BATCH:
                flush_boundaries()
    flush_boundaries()
    equations.gram[::taps], equations.gram[:, ::taps] = first_rows[:-1], first_rows[:-1].conj().T
    sum_along_diagonals(equations.gram.reshape(input_count, taps, input_count, taps))
    equations.cross_correlation = first_rows[-1].conj()
    equations.input_sums = (first_tap_sums[:, None] + sum_increments.cumsum(axis=1)).ravel()
    return equations

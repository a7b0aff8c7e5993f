"""Forward selection of regressors, stopped by cross-validation. It needs only the Gram matrix of each fold."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widrow.validation import Array

_RIDGE_FRACTION = 1e-11  # of each regressor's energy
_MIN_NOVELTY_FRACTION = 1e-8  # of a candidate's energy that the selected regressors must leave unexplained
_MIN_INITIAL_NOVELTY_FRACTION = 1e-3  # the same for the required ones, which would otherwise cancel a large weight
_MIN_ERROR_FRACTION = 1e-14  # of the target's energy; anything less is rounding error
_MAX_EXCESS_ERROR = 4.0  # in noise variances over the least held-out error, for a smaller subset to be preferred


class Subset(NamedTuple):
    weights: Array  # of all regressors; zero for those that were not selected
    gain_db: float  # the reduction in held-out error, from that of the required regressors alone


def solve_normal_equations(gram: Array, right_side: Array) -> Array:
    """Return the least-squares weights, also for regressors that are zero or collinear."""
    ridge = _RIDGE_FRACTION * gram.diagonal().real
    return np.linalg.solve(gram + np.diag(np.where(ridge > 0, ridge, 1)), right_side)


def select_subset(grams: Array, required_count: int, max_count: int, row_count: int) -> Subset:
    """Add from 1 to `max_count` candidates to the first `required_count` regressors.

    `grams` has the Gram matrix of each fold of the `row_count` rows. The target is the last column.
    """
    total = grams.sum(axis=0)
    errors = np.full(max_count + 1, _MIN_ERROR_FRACTION * total[-1, -1].real + np.finfo(float).tiny)
    for held_out in grams:
        residuals = np.array(list(_iter_residuals(total - held_out, required_count, max_count)))
        errors += np.maximum(np.vecdot(residuals, residuals @ held_out.T).real, 0)
    count = 1 + int(np.argmax(errors[1:] <= errors[1:].min() * (1 + _MAX_EXCESS_ERROR / row_count)))
    *_, residual = _iter_residuals(total, required_count, count)
    return Subset(-residual[:-1], float(10 * np.log10(errors[0] / errors[count])))


def _iter_residuals(gram: Array, required_count: int, max_count: int) -> Iterator[Array]:
    """Yield the target's residual, as weights on all columns, after the required regressors and each greedy step."""
    required, others = slice(required_count), slice(required_count, None)
    projections = solve_normal_equations(gram[required, required], gram[required, others])
    # Each remaining column less its projection on the selected ones, and the Gram matrix of those.
    columns = np.concatenate([-projections, np.eye(len(gram) - required_count)])
    remaining = gram[others, others] - gram[others, required] @ projections
    total_energies = gram.diagonal().real[required_count:-1]
    is_novel = remaining.diagonal().real[:-1] > _MIN_INITIAL_NOVELTY_FRACTION * total_energies
    min_energies = np.where(is_novel, _MIN_NOVELTY_FRACTION * total_energies, np.inf)
    yield columns[:, -1]
    for _ in range(max_count):
        energies = remaining.diagonal().real[:-1]
        gains = np.abs(remaining[:-1, -1]) ** 2 / np.where(energies > min_energies, energies, np.inf)
        if gains.max() > 0:
            index = gains.argmax()
            factors = remaining[index] / energies[index]
            columns = columns - np.outer(columns[:, index], factors)
            remaining = remaining - np.outer(remaining[:, index], factors)
        yield columns[:, -1]

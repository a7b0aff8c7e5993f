"""Input statistics that predict a filter's behaviour: the maximum stable step size and the eigenvalue spread.

See Widrow and Stearns (1985), "Adaptive Signal Processing".
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.delays import as_delays, lag
from widrow.tasks.signals import copy_as_double, find_runs
from widrow.validation import Array, as_signal

MAX_WEIGHT_COUNT = 1024
MAX_ELEMENT_COUNT = 2**23  # of the regressor matrix; longer recordings are subsampled
MIN_EIGENVALUE_RATIO = 1e-13  # relative to the largest eigenvalue; modes below it are unexcited


def max_step(
    x: ArrayLike, taps: int | None = None, *, delays: Sequence[int] | Array | None = None, bias: bool = False
) -> float:
    """Return the largest `mu` for which no `LMS` update overshoots on `x`: 1 / (maximum regressor energy).

    This step size is stable for any desired signal, unlike `2 / largest eigenvalue`. One tenth of it gives a lower
    steady-state error.

    Parameters
    ----------
    x
        Typical input, of shape (samples,) or (samples, channels). Non-finite samples are treated as gaps.
    taps
        Use the delays 0 to `taps - 1`.
    delays
        Explicit delays, as an alternative to `taps`.
    bias
        Whether the filter has a bias weight.

    Returns
    -------
    float

    Examples
    --------
    >>> max_step([1, 2, 0, 1], taps=2)
    0.2
    """
    tap_delays, columns = as_delays(taps, delays), as_input_columns(x)
    columns[np.isnan(columns)] = 0
    delay_mask = np.zeros(tap_delays.max() + 1, bool)
    delay_mask[tap_delays] = True
    cumulative_energy = np.zeros(len(delay_mask) + len(columns))
    energies = np.full(len(columns), 1.0 if bias else 0.0)
    with np.errstate(over="ignore", invalid="ignore"):
        np.cumsum(np.einsum("nc,nc->n", columns, columns.conj()).real, out=cumulative_energy[len(delay_mask) :])
        # The energy in a run of consecutive delays is a difference of two cumulative sums.
        for start, stop in find_runs(delay_mask):
            energies += cumulative_energy[len(delay_mask) - start :][: len(columns)]
            energies -= cumulative_energy[len(delay_mask) - stop :][: len(columns)]
    if not 0 < energies.max(initial=0) < np.inf:
        raise WidrowError(
            "x is silent at these delays, or too large or small to be squared; pass a segment of typical input"
        )
    return float(1 / energies.max())


def eigenvalue_spread(x: ArrayLike, taps: int | None = None, *, delays: Sequence[int] | Array | None = None) -> float:
    """Return the ratio of the largest to the smallest eigenvalue of the input's correlation matrix.

    It is infinite if the matrix is singular. It approximates the ratio of the slowest to the fastest time constant
    of LMS and NLMS.

    Parameters
    ----------
    x
        Typical input, of shape (samples,) or (samples, channels). Non-finite samples are treated as gaps.
    taps
        Use the delays 0 to `taps - 1`.
    delays
        Explicit delays, as an alternative to `taps`.

    Returns
    -------
    float
        1 for white input, and greater than 1 otherwise.

    Examples
    --------
    >>> round(eigenvalue_spread(np.sin(np.pi / 3 * np.arange(601)), taps=2), 6)
    3.0
    """
    columns = as_input_columns(x)
    columns /= np.fmax.reduce(np.abs(columns), None, initial=0) or 1  # prevents overflow and underflow of squares
    regressors = build_regressors(columns, np.zeros(len(columns)), as_delays(taps, delays), bias=False)[0]
    eigenvalues = np.linalg.eigvalsh(regressors.conj().T @ regressors)
    return (
        float(eigenvalues[-1] / eigenvalues[0]) if eigenvalues[0] > MIN_EIGENVALUE_RATIO * eigenvalues[-1] else np.inf
    )


def as_input_columns(x: ArrayLike) -> Array:
    """Return a double-precision copy of `x` with shape (samples, channels) and NaN in gaps."""
    signal = copy_as_double(as_signal("x", x))
    return signal if signal.ndim == 2 else signal[:, np.newaxis]


def build_regressors(columns: Array, d: Array, delays: Array, bias: bool) -> tuple[Array, Array]:
    """Return the gap-free regressors as rows, and the corresponding samples of `d`."""
    input_weight_count = len(delays) * columns.shape[1]
    weight_count = input_weight_count + 1 if bias else input_weight_count
    if weight_count > MAX_WEIGHT_COUNT:
        raise WidrowError(
            f"the filter must have at most {MAX_WEIGHT_COUNT:,} weights, not {weight_count:,}; "
            "use fewer taps or input channels"
        )
    indices = np.arange(delays.max(), len(columns))
    if len(indices) * weight_count > MAX_ELEMENT_COUNT:
        # Subsample at random, because a fixed stride could alias with a periodic input.
        indices = np.random.default_rng(0).choice(indices, MAX_ELEMENT_COUNT // weight_count, replace=False)
        rows = columns[indices[:, np.newaxis] - delays]
    else:
        rows = lag(columns, delays=delays)[delays.max() :]
    rows = rows.reshape(len(indices), input_weight_count)
    rows = np.column_stack([rows, np.ones(len(rows))]) if bias else rows
    if not (np.isfinite(columns).all() and np.isfinite(d).all()):
        is_complete = np.isfinite(rows).all(axis=1) & np.isfinite(d[indices])
        rows, indices = rows[is_complete], indices[is_complete]
    if len(rows) < 2 * weight_count or not (rows[0].any() or rows.any()):
        raise WidrowError(
            f"x must contain at least {2 * weight_count + delays.max()} samples without gaps, not all zero"
        )
    return rows, d[indices]

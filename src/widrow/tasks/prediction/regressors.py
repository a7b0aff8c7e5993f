"""The rows on which an adaptive predictor is trained and evaluated."""

import numpy as np

from widrow.validation import Array


def view_lags(signal: Array, taps: int, delay: int, fill_value: float = 0) -> Array:
    """Return `widrow.lag` of `signal` for `taps` delays starting at `delay`, as a strided view."""
    padded = np.pad(signal, (taps - 1 + delay, 0), constant_values=fill_value)
    return np.lib.stride_tricks.sliding_window_view(padded, taps)[: len(signal), ::-1]


def interleave_rows(training_lags: Array, targets: Array, prediction_lags: Array) -> tuple[Array, Array]:
    """Return the input and the desired signal of a filter whose odd outputs are predictions. Column 0 is constant.

    Even rows train the filter. Odd rows only predict: desired=NaN disables their update. The output on a training row
    is not causal: the weights depend on all but the last sample, and the safeguards on that too.
    """
    rows = np.ones((2 * len(targets), 1 + training_lags.shape[1]), targets.dtype)
    rows[::2, 1:], rows[1::2, 1:] = training_lags, prediction_lags
    desired = np.full(len(rows), np.nan, targets.dtype)
    desired[::2] = targets
    return rows, desired

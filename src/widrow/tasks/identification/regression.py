"""Least squares on a few long regressors, through the triangular factor of the data matrix."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import linalg

from widrow.validation import Array

_CHUNK_ELEMENT_COUNT = 2**17
_MIN_PIVOT_RATIO = 1e-5  # of a column's norm; below this, the Gram matrix has lost too many digits
_RANK_TOLERANCE = 1e-13  # of the largest singular value


def get_lagged_rows(signal: Array, first_lag: int, count: int) -> Array:
    """Return a view whose row k is `signal` delayed by `first_lag + k` samples, with zeros before the start."""
    padded = np.concatenate([np.zeros(first_lag + max(count - 1, 0), signal.dtype), signal])
    stride = padded.itemsize
    return np.ndarray((count, len(signal)), padded.dtype, padded, max(count - 1, 0) * stride, (-stride, stride))


def factorize_rows(blocks: Sequence[Array], is_valid: Array) -> Array:
    """Return the square factor R of the QR factorisation of a matrix, without forming the whole matrix.

    Its columns are the rows of `blocks`, at the samples where `is_valid`.
    """
    size, dtype = sum(map(len, blocks)), np.result_type(*blocks)
    chunk_length = max(_CHUNK_ELEMENT_COUNT // size, 4 * size)
    chunks = [slice(start, start + chunk_length) for start in range(0, len(is_valid), chunk_length)]

    def read_rows(chunk: slice) -> Array:
        rows = np.concatenate([block[:, chunk] for block in blocks], out=np.empty((size, len(is_valid[chunk])), dtype))
        if not is_valid[chunk].all():
            rows[:, ~is_valid[chunk]] = 0
        return rows

    gram = sum(rows.conj() @ rows.T for rows in map(read_rows, chunks))
    potrf: Any = linalg.get_lapack_funcs("potrf", dtype=dtype)
    factor, error_code = potrf(gram)
    if not error_code and np.all(factor.diagonal().real ** 2 > _MIN_PIVOT_RATIO**2 * np.diagonal(gram).real):
        return np.asarray(factor)
    factor = np.zeros((size, size), dtype)
    for chunk in chunks:
        factor = np.linalg.qr(np.hstack([factor.T, read_rows(chunk)]).T, "r")
    return np.asarray(factor)


def solve_factor(factor: Array) -> Array:
    """Return the least-squares weights of all columns of `factor` but the last, which is the target."""
    norms = np.linalg.norm(factor[:, :-1], axis=0)
    if len(norms) and np.all(np.abs(factor.diagonal()[:-1]) > _MIN_PIVOT_RATIO * norms):
        trtrs: Any = linalg.get_lapack_funcs("trtrs", dtype=factor.dtype)
        return np.asarray(trtrs(factor[:-1, :-1], factor[:-1, -1])[0])
    norms[norms == 0] = 1
    return np.asarray(np.linalg.lstsq(factor[:, :-1] / norms, factor[:, -1], _RANK_TOLERANCE)[0] / norms)


def project_signal(signal: Array, blocks: Sequence[Array], is_valid: Array) -> Array:
    """Return the combination of the rows of `blocks` that is closest to `signal` where `is_valid`."""
    return combine_rows(solve_factor(factorize_rows([*blocks, signal[None]], is_valid)), blocks)


def combine_rows(weights: Array, blocks: Sequence[Array]) -> Array:
    """Return the sum of the rows of `blocks`, each times its element of `weights`."""
    output = np.zeros(blocks[0].shape[1], np.result_type(weights, *blocks))
    start = 0
    for block in blocks:
        output += np.einsum("k,kn->n", weights[start : start + len(block)], block)
        start += len(block)
    return output

"""The Hermitian matrix Q of the RLS and Kalman filters: the covariance P up to a scale factor (see `least_squares`).

Only its lower triangle is stored, as 4 x 4 tiles in access order. Each sample's rank-1 downdate is deferred until the
next sample's product with Q, so that both take a single pass over the matrix.
"""

from typing import Any

import numpy as np

from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import (
    add,
    conjugate,
    fma,
    load,
    multiply_by_real,
    reduce_sum,
    reduce_sum_four,
    store,
    zeros,
)
from widrow.validation import Array


@inline
def get_padded_size(size: int) -> int:
    """Round `size` up to a multiple of the tile width, 4."""
    return (size + 3) & -4


@inline
def get_storage_size(size: int) -> int:
    """Return the number of elements that Q occupies, for a padded `size`."""
    return size * (size + 4) // 2


@inline
def get_diagonal_index(k: int) -> int:
    """Return the offset of Q[k, k]."""
    return 8 * (k >> 2) * ((k >> 2) + 3) + 5 * (k & 3)


def compute_tile_offsets(order: Array) -> tuple[Array, Array]:
    """Return the offset of Q[order[i], order[j]] for each i and j, and a mask of those that are stored."""
    rows, columns = order[:, np.newaxis], order[np.newaxis, :]
    tile_rows, tile_columns = rows >> 2, columns >> 2
    offsets = 8 * tile_rows * (tile_rows + 1) + 16 * tile_columns + 4 * (rows & 3) + (columns & 3)
    return offsets, tile_columns <= tile_rows


@inline
def symmetrize_diagonal_tiles(matrix: Pointer, size: int) -> None:
    """Make the diagonal tiles Hermitian. Rounding breaks their symmetry, and forgetting would amplify the error."""
    for k in range(0, size, 4):
        tile = matrix + get_diagonal_index(k)
        for row in range(4):
            tile[5 * row] = tile[5 * row].real
            for column in range(row):
                tile[4 * column + row] = tile[4 * row + column].conjugate()


@inline
def _downdate_tile(tile: Pointer, factors: tuple[Any, ...], gain: Any) -> tuple[Any, ...]:
    """Add factors[row] * gain to each row of a tile, and return the new rows."""
    a, b = fma(factors[0], gain, load(tile, 4)), fma(factors[1], gain, load(tile + 4, 4))
    c, d = fma(factors[2], gain, load(tile + 8, 4)), fma(factors[3], gain, load(tile + 12, 4))
    store(tile, a)
    store(tile + 4, b)
    store(tile + 8, c)
    store(tile + 12, d)
    return a, b, c, d


@inline
def downdate_and_multiply(
    tile: Pointer, size: int, downdate_factor: float, gain_vector: Pointer, scratch: Pointer, regressor: Pointer
) -> Any:
    """Apply the pending downdate to Q, and return the quadratic form u' Q conj(u), where u is `regressor`.

    The downdate subtracts `downdate_factor * conj(g) g'`, where g is `gain_vector` and ' is the transpose.
    `gain_vector` is then overwritten with conj(Q conj(u)). `tile` points to the start of Q, `size` is padded, and
    `scratch` has `size` elements.
    """
    downdate_factor = -downdate_factor
    zero_vector = zeros(gain_vector, 4)
    for i in range(0, size, 4):
        g, u = gain_vector + i, regressor + i
        factors = (
            multiply_by_real(g[0].conjugate(), downdate_factor),
            multiply_by_real(g[1].conjugate(), downdate_factor),
            multiply_by_real(g[2].conjugate(), downdate_factor),
            multiply_by_real(g[3].conjugate(), downdate_factor),
        )
        u0, u1, u2, u3 = u[0], u[1], u[2], u[3]
        sum_a = sum_b = sum_c = sum_d = zero_vector
        for j in range(0, i, 4):  # a tile below the diagonal also represents its conjugate transpose
            a, b, c, d = _downdate_tile(tile, factors, load(gain_vector + j, 4))
            store(scratch + j, fma(u3, d, fma(u2, c, fma(u1, b, fma(u0, a, load(scratch + j, 4))))))
            v = conjugate(load(regressor + j, 4))
            sum_a, sum_b, sum_c, sum_d = fma(v, a, sum_a), fma(v, b, sum_b), fma(v, c, sum_c), fma(v, d, sum_d)
            tile += 16
        a, b, c, d = _downdate_tile(tile, factors, load(gain_vector + i, 4))
        diagonal_product = add(fma(u1, b, fma(u0, a, zero_vector)), fma(u3, d, fma(u2, c, zero_vector)))
        store(scratch + i, add(diagonal_product, conjugate(reduce_sum_four(sum_a, sum_b, sum_c, sum_d))))
        tile += 16
    quadratic_form = zero_vector
    for j in range(0, size, 4):
        gain = load(scratch + j, 4)
        store(gain_vector + j, gain)
        quadratic_form = fma(conjugate(load(regressor + j, 4)), gain, quadratic_form)
    return reduce_sum(quadratic_form).real

"""The terms of a truncated Volterra series: products of delayed samples.

See Mathews (1991), "Adaptive polynomial filters". A term is a tuple of indices into one row of a tapped delay line.
With `n` entries in that row, the index `n + k` is the complex conjugate of entry `k`.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from widrow.kernels.jit import kernel
from widrow.validation import Array

type Product = tuple[int, ...]


def iter_volterra_terms(delays: Array, order: int, spread: int, *, baseband: bool) -> Iterator[Product]:
    """Yield the linear terms, then the products of up to `order` entries whose `delays` differ by at most `spread`.

    A `baseband` series has only the odd degrees 2q + 1, and the last q factors of each term are conjugated.
    """
    yield from ((index,) for index in range(len(delays)))
    indices = np.argsort(delays, kind="stable").tolist()
    stops = np.searchsorted(delays[indices], delays[indices] + spread, side="right")
    for degree in range(3, order + 1, 2) if baseband else range(2, order + 1):
        conjugate_count = degree // 2 if baseband else 0
        for start, stop in enumerate(stops):
            window = indices[start:stop]
            for factors in itertools.combinations_with_replacement(window, degree - conjugate_count):
                for conjugates in itertools.combinations_with_replacement(window, conjugate_count):
                    if window[0] in factors + conjugates:  # any other term belongs to a later window
                        yield (*factors, *(len(delays) + index for index in conjugates))


def build_factor_table(terms: list[Product], entry_count: int) -> Array:
    """Return `terms` as the columns of an array, padded with the index `2 * entry_count`, which is the constant 1."""
    return np.array(list(itertools.zip_longest(*terms, fillvalue=2 * entry_count)), np.uint32)


@kernel
def _multiply_factors(factors: Array, factor_table: Array, products: Array) -> None:
    for n in range(len(factors)):
        values, row = factors[n], products[n]
        for k in range(len(row)):
            row[k] = values[factor_table[0, k]]
        for position in range(1, len(factor_table)):
            for k in range(len(row)):
                row[k] *= values[factor_table[position, k]]


def compute_volterra_products(rows: Array, factor_table: Array) -> Array:
    """Return the value of each term of `factor_table`, for each of the `rows` of a tapped delay line."""
    factors = np.hstack([rows, rows.conj(), np.ones((len(rows), 1), rows.dtype)])
    products = np.empty((len(rows), factor_table.shape[1]), rows.dtype)
    _multiply_factors(np.ascontiguousarray(factors), factor_table, products)
    return products

"""The gradient of the squared error in doubled precision, for iterative refinement.

Dot products use algorithm Dot2 of Ogita, Rump and Oishi (2005), "Accurate sum and dot product". Each accumulator is an
unevaluated sum `high + low`, their p and s.
"""

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.kernels.simd.intrinsics import two_product
from widrow.validation import Array

_BLOCK_ELEMENT_COUNT = 2**17  # input elements converted to float64 at a time


def compute_compensated_gradient(x: Array, y: Array, weights: Array | None, coef: Array, intercept: Array) -> Array:
    """Compute `[x, 1].T @ (weights * (y - x @ coef - intercept))`, rounded once."""
    high, low = np.zeros((2, y.shape[1], x.shape[1] + 1))
    parameters = np.ascontiguousarray(np.vstack([coef, intercept]).T)
    block_length = max(1, _BLOCK_ELEMENT_COUNT // x.shape[1])
    for start in range(0, len(x), block_length):
        rows = slice(start, start + block_length)
        inputs = np.ones((len(x[rows]), x.shape[1] + 1))
        inputs[:, :-1] = x[rows]
        sample_weights = np.ones(len(inputs)) if weights is None else weights[rows]
        _accumulate_gradient(inputs, np.array(y[rows], float, order="C"), sample_weights, parameters, high, low)
    return np.asarray(high + low).T


@inline
def _add_product(high: float, low: float, a: float, b: float) -> tuple[float, float]:
    """Return high + low + a * b as a new (high, low) pair: TwoProduct, then TwoSum."""
    product, product_error = two_product(a, b)
    total = high + product
    rounded_product = total - high
    return total, low + (((high - (total - rounded_product)) + (product - rounded_product)) + product_error)


@inline
def _accumulate_row(
    row: Array, target: float, sample_weight: float, parameters: Array, high: Array, low: Array
) -> None:
    residual, residual_low = target, 0.0
    for j in range(len(row)):
        residual, residual_low = _add_product(residual, residual_low, -row[j], parameters[j])
    residual, residual_low = _add_product(sample_weight * residual_low, 0.0, sample_weight, residual)
    for j in range(len(row)):
        high[j], low[j] = _add_product(high[j], low[j] + residual_low * row[j], residual, row[j])


@kernel
def _accumulate_gradient(x: Array, y: Array, sample_weights: Array, parameters: Array, high: Array, low: Array) -> None:
    for n in range(len(x)):
        for k in range(len(parameters)):
            _accumulate_row(x[n], y[n, k], sample_weights[n], parameters[k], high[k], low[k])

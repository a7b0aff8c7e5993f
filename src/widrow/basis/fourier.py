"""Random Fourier features, whose inner products approximate a Gaussian kernel.

See Rahimi and Recht (2007), "Random features for large-scale kernel machines".
"""

import functools
import math

import numpy as np

from widrow.kernels.jit import kernel
from widrow.validation import Array

# The Taylor series of sin(2 pi t) / t in t**2, highest power first. The error is below 1e-13 for |t| <= 1/4.
_SINE_COEFFICIENTS = np.array([(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(9)][::-1])
_PARAMETER_CACHE_SIZE = 32


@kernel
def _evaluate_cosines(inputs: Array, frequencies: Array, phases: Array, features: Array) -> None:
    """Set `features` to `cos(2 pi (inputs @ frequencies + phases))`. Unlike `math.cos`, the polynomial vectorises."""
    for n in range(len(inputs)):
        row = features[n]
        for k in range(len(row)):
            row[k] = phases[k]
        for column in range(len(frequencies)):
            value = inputs[n, column]
            for k in range(len(row)):
                row[k] += value * frequencies[column, k]
        for k in range(len(row)):
            cycles = 0.25 - abs(row[k] - np.rint(row[k]))
            series = 0.0
            for index in range(len(_SINE_COEFFICIENTS)):
                series = series * (cycles * cycles) + _SINE_COEFFICIENTS[index]
            row[k] = series * cycles


@functools.lru_cache(_PARAMETER_CACHE_SIZE)
def draw_fourier_parameters(input_count: int, feature_count: int) -> tuple[Array, Array]:
    """Return the frequencies, of shape (real or imaginary part, inputs, features), and the phases, both in cycles."""
    # Saved weights depend on these values, and only the stream of RandomState is frozen across NumPy releases.
    rng = np.random.RandomState(0)
    phases = rng.random_sample(feature_count)
    return rng.standard_normal((2, input_count, feature_count)) / math.tau, phases


def compute_fourier_features(inputs: Array, feature_count: int) -> Array:
    """Return `feature_count` real features of each row of `inputs`, for a Gaussian kernel of width 1."""
    frequencies, phases = draw_fourier_parameters(inputs.shape[1], feature_count)
    parts = np.hstack([inputs.real, inputs.imag]) if inputs.dtype.kind == "c" else inputs
    features = np.empty((len(inputs), feature_count))
    part_frequencies = np.concatenate(frequencies)[: parts.shape[1]]
    _evaluate_cosines(np.ascontiguousarray(parts, float), part_frequencies, phases, features)
    return features

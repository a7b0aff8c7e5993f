"""The regularised least-squares inverse of an FIR system, with a modelling delay.

See Widrow and Stearns (1985), "Adaptive Signal Processing", on inverse modelling.
"""

import numpy as np
from scipy import linalg

from widrow.tasks.signals import compute_ratio_db
from widrow.validation import Array

_MIN_NOISE_FRACTION = 1e-12
_DELAY_TOLERANCE_RATIO = 1.01  # delays whose squared error is within this factor of the minimum are equivalent


def compute_inverse(system: Array, taps: int, delay: int | None, noise_fractions: Array) -> tuple[Array, int, float]:
    """Return weights of shape (taps, outputs, inputs), the cascade's delay, and its error from a pure delay in dB.

    `system` has shape (length, inputs, outputs). `noise_fractions` is noise power / total power for each output.
    """
    _, input_count, output_count = system.shape
    convolution_matrix = np.block(
        [[linalg.convolution_matrix(path, taps) for path in paths.T] for paths in system.swapaxes(0, 1)]
    )
    ridge = np.repeat(np.maximum(noise_fractions, _MIN_NOISE_FRACTION) * np.sum(np.abs(system) ** 2, axis=(0, 1)), taps)
    factor = linalg.cholesky(convolution_matrix.conj().T @ convolution_matrix + np.diag(ridge), lower=True)
    # Forward substitution alone gives the residual for every delay.
    projections = linalg.solve_triangular(factor, convolution_matrix.conj().T, lower=True).reshape(
        len(factor), input_count, -1
    )
    if delay is None:  # select the shortest of the equivalent delays
        residuals = np.maximum(input_count - np.sum(np.abs(projections) ** 2, axis=(0, 1)), 1e-12)
        delay = int(np.argmax(residuals <= _DELAY_TOLERANCE_RATIO * residuals.min()))
    weights = linalg.solve_triangular(factor, projections[..., delay], lower=True, trans="C")
    errors = (convolution_matrix @ weights).reshape(input_count, -1, input_count)
    errors[:, delay] -= np.eye(input_count)
    return (
        weights.reshape(output_count, taps, input_count).swapaxes(0, 1),
        delay,
        compute_ratio_db(np.sum(np.abs(errors) ** 2), input_count),
    )

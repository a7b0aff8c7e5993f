"""Online mixing of candidate predictors, weighted by their recent errors.

A variant of the exponentially weighted average forecaster (Cesa-Bianchi and Lugosi, 2006, "Prediction, Learning, and
Games"), with discounted losses.
"""

import numpy as np

from widrow.kernels.jit import kernel
from widrow.validation import Array

_ERROR_POWER_MEMORY_SAMPLES = 64
# The loss is a Student's t negative log-likelihood: _LOSS_GAIN * log(1 + error^2 / (_LOSS_SCALE * error power)).
_LOSS_GAIN = 4
_LOSS_SCALE = 8
_MIN_RELATIVE_LOG_LIKELIHOOD = -500  # nats; prevents underflow


@kernel
def _integrate_rows(values: Array, forgetting: float, state: Array, sums: Array) -> None:
    """Compute `sums[n] = forgetting * sums[n - 1] + values[n]` along each row; `state` holds the last sums."""
    for n in range(values.shape[1]):
        for row in range(len(values)):  # innermost, because the rows have no data dependency on each other
            sums[row, n] = state[row] = forgetting * state[row] + values[row, n]


class LeakyIntegrator:
    """Exponentially weighted running sums along each row, with state preserved between calls."""

    def __init__(self, memory: float) -> None:
        self._forgetting = 1 - 1 / memory
        self._state = np.zeros(0)

    def __call__(self, values: Array) -> Array:
        if not len(self._state):
            self._state = np.zeros(len(values))
        sums = np.empty(values.shape)
        _integrate_rows(np.ascontiguousarray(values, float), self._forgetting, self._state, sums)
        return sums


class DelayBuffer:
    """Delays each row by `initial_values.shape[1]` samples. The output starts with `initial_values`."""

    def __init__(self, initial_values: Array) -> None:
        self._buffer = initial_values

    def __call__(self, values: Array) -> Array:
        delayed, self._buffer = np.split(np.hstack([self._buffer, values]), [values.shape[1]], axis=1)
        return delayed


class PredictorMixer:
    """Weights each candidate by its likelihood over about `memory` samples, raised to the power `learning_rate`."""

    def __init__(self, memory: float, learning_rate: float) -> None:
        self._loss_integrator = LeakyIntegrator(memory)
        self._error_integrator = LeakyIntegrator(_ERROR_POWER_MEMORY_SAMPLES)
        self._count_integrator = LeakyIntegrator(_ERROR_POWER_MEMORY_SAMPLES)
        self._learning_rate = learning_rate

    def update_weights(self, errors: Array) -> Array:
        """Return the mixture weights after each sample. `errors` has shape (candidates, samples) and NaN in gaps."""
        is_finite = ~np.isnan(errors[:1])
        squared_errors = np.where(is_finite, np.abs(errors) ** 2, 0)
        # Errors are normalised by the best candidate's error power. The logarithm limits the effect of outliers.
        error_power = self._error_integrator(squared_errors).min(axis=0) / np.maximum(
            self._count_integrator(is_finite), 1e-9
        )
        losses = self._loss_integrator(_LOSS_GAIN * np.log1p(squared_errors / (_LOSS_SCALE * error_power + 1e-200)))
        weights: Array = np.exp(
            self._learning_rate * np.maximum(losses.min(axis=0) - losses, _MIN_RELATIVE_LOG_LIKELIHOOD)
        )
        weights /= weights.sum(axis=0)
        return weights

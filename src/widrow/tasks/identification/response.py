"""The linear model of one output: an FIR filter for each input, followed by a shared all-pole filter."""

import math
from typing import Any, NamedTuple

import numpy as np

from widrow.filters.frozen import convolve_columns
from widrow.validation import Array

MAX_POLE_COUNT = 32

_DENORMAL_GUARD = 1e-60  # added to a signal of unit scale, so that a decaying output never becomes denormal
_TRUNCATION_RATIO = 1e-6  # of the impulse response's norm
_MAX_IMPULSE_RESPONSE_SAMPLES = 2**20


class Response(NamedTuple):
    """The transfer functions from all inputs to one output."""

    weights: Array  # the numerators, of shape (taps, inputs), starting at `delay`
    delay: int
    bias: Any
    samples: int  # the number used in the fit
    fit_db: float  # variance / mean squared error on held-out samples; NaN if validation is not possible
    notes: tuple[str, ...]
    untested: str = ""  # the reason that `fit_db` is NaN
    is_at_rest: bool = True  # whether the input was zero before the recording
    denominator: Array = np.ones(1)

    @property
    def pole_count(self) -> int:
        return len(self.denominator) - 1

    @property
    def numerators(self) -> Array:
        """`weights` from delay 0."""
        return np.pad(self.weights, ((self.delay, 0), (0, 0)))

    @property
    def dc_gains(self) -> Array:
        return np.asarray(self.weights.sum(axis=0) / self.denominator.sum())

    def compute_sections(self) -> list[Array]:
        """Return the second-order sections of the path from each input."""
        from widrow.tasks.identification.sections import compute_sections  # imports scipy.signal, which is slow

        return [compute_sections(numerator, self.delay, self.denominator) for numerator in self.weights.T]

    def filter_inputs(self, x: Array, initial_input: Array) -> Array:
        """Return the output for the finite columns `x`, from the steady state for a constant `initial_input`."""
        output = convolve_columns(x - initial_input if initial_input.any() else x, self.numerators[..., None])[:, 0]
        if self.pole_count:
            scale = np.abs(output).max(initial=0) or 1
            output = scale * filter_all_pole(self.denominator, output / scale)
        return np.asarray(output + (self.bias + initial_input @ self.dc_gains))

    def compute_impulse_response(self) -> Array:
        """Return the response from `delay`, of shape (taps, inputs), until its tail is 120 dB below its energy."""
        if not self.pole_count:
            return self.weights
        # The factor of 2 allows for repeated poles, which decay more slowly than their radius implies.
        radius = max(np.abs(np.roots(self.denominator)).max(), _TRUNCATION_RATIO)
        tail_length = min(2 * math.log(_TRUNCATION_RATIO) / math.log(radius), _MAX_IMPULSE_RESPONSE_SAMPLES)
        scales = np.abs(self.weights).max(axis=0) + np.finfo(float).tiny
        impulses = np.pad(self.weights / scales, ((0, math.ceil(tail_length) + self.pole_count), (0, 0)))
        response = filter_all_pole(self.denominator, impulses.T).T
        tail_energies = np.cumsum(np.abs(response[::-1]) ** 2, axis=0)[::-1]
        length = np.sum(tail_energies > _TRUNCATION_RATIO**2 * tail_energies[0] + _DENORMAL_GUARD, axis=0).max()
        return np.asarray(response[: max(length, len(self.weights))] * scales)


def filter_all_pole(denominator: Array, signals: Array) -> Array:
    """Filter `signals`, which have about unit scale, by 1 / `denominator` along their last axis."""
    from scipy.signal import lfilter  # slow to import, and not needed for an FIR model

    return np.asarray(lfilter([1.0], denominator, signals + _DENORMAL_GUARD))

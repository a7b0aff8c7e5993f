"""The nonlinear model of one output."""

from typing import Literal, NamedTuple

import numpy as np

from widrow.tasks.identification.nonlinear.curve import Curve
from widrow.tasks.identification.nonlinear.polynomial import Polynomial
from widrow.tasks.identification.response import Response
from widrow.validation import Array

type ModelKind = Literal["Hammerstein", "Wiener", "polynomial"]


class NonlinearModel(NamedTuple):
    """A linear `response` with a curve on each input, a curve on its output, or a polynomial in parallel."""

    response: Response
    input_curves: tuple[Curve, ...] = ()
    output_curve: Curve | None = None
    polynomial: Polynomial | None = None

    @property
    def kind(self) -> ModelKind:
        return "Hammerstein" if self.input_curves else "Wiener" if self.output_curve else "polynomial"

    @property
    def curves(self) -> tuple[Curve, ...]:
        """The static curves: one for each input of a Hammerstein model, or the one of a Wiener model."""
        return (self.output_curve,) if self.output_curve else self.input_curves

    @property
    def weight_count(self) -> int:
        """The number of weights in the curves or the polynomial."""
        parts = [self.polynomial] if self.polynomial else self.curves
        return sum(int(np.count_nonzero(part.weights)) for part in parts)

    def transform_inputs(self, x: Array) -> Array:
        """Return the input of `response`."""
        if not self.input_curves:
            return x
        return np.column_stack([curve(column) for curve, column in zip(self.input_curves, x.T, strict=True)])

    def filter_inputs(self, x: Array, initial_input: Array) -> Array:
        """Return the output for the finite columns `x`, from the steady state for a constant `initial_input`."""
        output = self.response.filter_inputs(self.transform_inputs(x), self.transform_inputs(initial_input[None])[0])
        if self.polynomial:
            return np.asarray(output + self.polynomial.filter_inputs(x, initial_input))
        return self.output_curve(output) if self.output_curve else output

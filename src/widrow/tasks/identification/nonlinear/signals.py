"""The signals of one output's nonlinear fit, and the samples on which its models can be compared."""

from typing import NamedTuple

import numpy as np

from widrow.tasks.identification.linear import LinearOptions, fit_linear_model
from widrow.tasks.identification.nonlinear.model import NonlinearModel
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.response import Response
from widrow.tasks.signals import find_gap_free_windows
from widrow.validation import Array

_SETTLED_ENERGY_FRACTION = 1e-5  # of an impulse response; what remains when a transient is considered over
_MAX_SETTLING_FRACTION = 0.1  # of the recording


class FitSignals(NamedTuple):
    """Double-precision signals, with NaN in gaps."""

    x: Array  # shape (samples, inputs)
    d: Array
    filled_x: Array  # with each input's mean in its gaps
    means: Array
    scale: float  # of d

    def mask_unsettled(self, response: Response) -> Array:
        """Return d, with NaN where `response` depends on the input before the start or in a gap."""
        magnitudes = np.abs(response.compute_impulse_response()).max(axis=1)
        tail_energies = np.cumsum((magnitudes[::-1] / (magnitudes.max() or 1)) ** 2)
        length = max(int(np.sum(tail_energies > _SETTLED_ENERGY_FRACTION * tail_energies[-1])), 1)
        if response.pole_count:
            length = min(length, int(_MAX_SETTLING_FRACTION * len(self.d)))
        is_missing = np.pad(np.isnan(self.x).T, ((0, 0), (response.delay + length - 1, 0)), constant_values=True)
        return np.where(find_gap_free_windows(is_missing, length)[: len(self.d)], self.d, np.nan)

    def compute_residual(self, model: Response | NonlinearModel) -> Array:
        """Return the residual at the unit scale of d, with NaN where the model has not settled."""
        d = self.mask_unsettled(model.response if isinstance(model, NonlinearModel) else model)
        if isinstance(model, NonlinearModel) and model.polynomial:  # it may reach further than the linear part
            d -= model.polynomial.filter_inputs(self.x, np.nan * self.means)
            model = model.response
        return np.asarray((d - model.filter_inputs(self.filled_x, self.means)) / self.scale)


def fit_response(inputs: Array, d: Array, options: LinearOptions) -> Response:
    return fit_linear_model(NormalizedSignal(inputs, inputs.dtype.type), d, options)

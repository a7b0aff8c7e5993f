"""The linear fit for one output, with or without poles."""

from typing import Literal, NamedTuple

from widrow.tasks.identification.drift import estimate_response
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.response import Response
from widrow.validation import Array


class LinearOptions(NamedTuple):
    """The validated arguments of `identify`."""

    taps: int | None
    delay: int | None
    poles: int | Literal["auto"] | None
    bias: bool | None
    at_rest: bool | None


def fit_linear_model(x: NormalizedSignal, d: Array, options: LinearOptions) -> Response:
    """Return the model from `x` to the 1-D output `d`."""
    taps, delay, poles, bias, at_rest = options
    if not poles:
        return estimate_response(x, d, taps, delay, bias, at_rest)
    from widrow.tasks.identification.pole_zero.estimator import PoleZeroEstimator

    estimator = PoleZeroEstimator(x, NormalizedSignal(d[:, None], x.dtype.type), taps, delay, bias, at_rest)
    return estimator.estimate_response(poles)

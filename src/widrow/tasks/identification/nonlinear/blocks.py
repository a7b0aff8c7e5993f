"""Hammerstein and Wiener models, whose static curves and linear part are fitted alternately.

See Narendra and Gallman (1966), "An iterative method for the identification of nonlinear systems using a Hammerstein
model".
"""

from collections.abc import Sequence
from itertools import zip_longest

import numpy as np

from widrow.tasks.identification.linear import LinearOptions
from widrow.tasks.identification.nonlinear.curve import Curve, fit_curves, make_candidate_curve
from widrow.tasks.identification.nonlinear.model import NonlinearModel
from widrow.tasks.identification.nonlinear.signals import FitSignals, fit_response
from widrow.tasks.identification.response import Response
from widrow.validation import Array

_MAX_CURVE_ELEMENT_COUNT = 2**17  # samples times inputs; a curve has few weights, so an excerpt determines it
_MAX_ITERATIONS = 12
_TOLERANCE = 0.02  # a relative reduction in the squared error
_DERIVATIVE_STEP = 1e-3  # at the unit scale of a curve's input


def fit_input_curves(signals: FitSignals, response: Response, previous: Sequence[Curve] = ()) -> NonlinearModel:
    """Return the best Hammerstein model whose linear part is `response`, up to a gain for each input."""
    excerpt = _select_excerpt(signals)
    candidates = [make_candidate_curve(column, curve) for column, curve in zip_longest(signals.x.T, previous)]
    gains = np.array([curve.normalization.scale for curve in candidates]) / signals.scale

    def filter_term(index: int, values: Array) -> Array:
        path = response._replace(weights=gains[index] * response.weights[:, [index]], bias=0.0)
        return path.filter_inputs(values[:, None], values.mean()[None])

    target = signals.mask_unsettled(response)[excerpt] / signals.scale
    if excerpt.start:
        target[: response.delay + len(response.compute_impulse_response())][: len(target) // 2] = np.nan
    fitted = fit_curves(candidates, signals.filled_x[excerpt], target, filter_term)
    curves, path_gains = zip(*map(Curve.rescale_to_signal, fitted, signals.x.T, strict=True), strict=True)
    weights = response.weights * (gains * signals.scale / path_gains)
    model = NonlinearModel(response._replace(weights=weights, bias=0.0), curves)
    bias = np.nanmean(signals.compute_residual(model)) * signals.scale
    return model._replace(response=model.response._replace(bias=bias))


def fit_output_curve(signals: FitSignals, response: Response, previous: Curve | None = None) -> NonlinearModel:
    """Return the best Wiener model whose linear part is `response`."""
    d = signals.mask_unsettled(response)
    output = np.where(np.isnan(d), np.nan, response.filter_inputs(signals.filled_x, signals.means))
    indices = np.flatnonzero(~np.isnan(d))
    indices = indices[:: len(indices) // _MAX_CURVE_ELEMENT_COUNT + 1]
    (curve,) = fit_curves([make_candidate_curve(output, previous)], output[indices, None], d[indices] / signals.scale)
    scaled = curve._replace(weights=curve.weights * signals.scale, offset=curve.offset * signals.scale)
    return NonlinearModel(response, output_curve=scaled)


def _select_excerpt(signals: FitSignals) -> slice:
    """Return the samples around the input's largest deviation from its mean."""
    length = _MAX_CURVE_ELEMENT_COUNT // signals.x.shape[1]
    peak_index = int(np.where(np.isnan(signals.d), 0, np.abs(signals.filled_x[:, 0] - signals.means[0])).argmax())
    start = max(min(peak_index - length // 2, len(signals.d) - length), 0)
    return slice(start, start + length)


def refit_model(signals: FitSignals, model: NonlinearModel, options: LinearOptions) -> NonlinearModel:
    """Fit the linear part for the curves of `model`, and then the curves for that linear part."""
    if model.input_curves:
        response = fit_response(model.transform_inputs(signals.x), signals.d, options)
        return fit_input_curves(signals, response, model.input_curves)
    response = fit_response(signals.x, _compute_inner_target(signals, model), options)
    return fit_output_curve(signals, response, model.output_curve)


def _compute_inner_target(signals: FitSignals, model: NonlinearModel) -> Array:
    """Return the target for a Wiener model's linear part: a Gauss-Newton step with the mean slope in the Hessian."""
    curve = model.curves[0]
    inner = model.response.filter_inputs(signals.filled_x, signals.means)
    residual = signals.compute_residual(model)
    step = _DERIVATIVE_STEP * curve.normalization.scale
    directions = np.array([1, 1j] if inner.dtype.kind == "c" else [1])
    slopes = np.array([curve(inner + step * each) - curve(inner - step * each) for each in directions])
    slopes /= 2 * _DERIVATIVE_STEP * signals.scale
    gradient = directions @ (slopes.conj() * residual).real
    return np.asarray(inner + curve.normalization.scale * gradient / (np.mean(np.abs(slopes) ** 2) or 1))


def fix_structure(options: LinearOptions, response: Response) -> LinearOptions:
    """Return `options` with the orders and the delay of `response`."""
    return options._replace(taps=len(response.weights), delay=response.delay, poles=response.pole_count)


def refine_model(signals: FitSignals, model: NonlinearModel, options: LinearOptions) -> NonlinearModel:
    """Alternate until the error settles. A lower error reveals more taps, so the structure is then selected again."""
    error, selects_structure = _compute_mean_error(signals, model), False
    for _ in range(_MAX_ITERATIONS):
        fixed = fix_structure(options, model.response)
        candidate = refit_model(signals, model, options if selects_structure else fixed)
        candidate_error = _compute_mean_error(signals, candidate)
        has_settled = not candidate_error < (1 - _TOLERANCE) * error
        if candidate_error < error:
            model, error = candidate, candidate_error
        if has_settled and selects_structure:
            break
        selects_structure = has_settled
    return model


def _compute_mean_error(signals: FitSignals, model: NonlinearModel) -> float:
    return float(np.nanmean(np.abs(signals.compute_residual(model)) ** 2))

"""Selection of a nonlinear model for one output, by its error on held-out samples."""

import math
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.formatting import format_count
from widrow.tasks.identification import evidence
from widrow.tasks.identification.linear import LinearOptions
from widrow.tasks.identification.nonlinear import blocks
from widrow.tasks.identification.nonlinear.model import NonlinearModel
from widrow.tasks.identification.nonlinear.polynomial import fit_polynomial
from widrow.tasks.identification.nonlinear.signals import FitSignals, fit_response
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.response import Response
from widrow.tasks.signals import compute_mean_and_scale, copy_as_double
from widrow.validation import Array

_MAX_INPUT_COUNT = 8
_MIN_SAMPLE_COUNT = 200
_MAX_SPANNED_TAP_COUNT = 32
_MIN_LINEAR_FIT_DB = 3  # below this, the nonlinearity may be even, and the linear fit may have missed the delay
_FIT_TOLERANCE_DB = 0.5
_SIGNIFICANCE_THRESHOLD = 8  # a reduction in the held-out error, in units of the noise variance
_MIN_RELATIVE_ERROR = 1e-12  # of the held-out variance; less is rounding error
_MIN_BLOCK_GAIN_FRACTION = 0.5  # of the polynomial's gain in dB; a first curve that gains less is not refined
_LINEAR_NOTE = "No nonlinear model predicts the held-out samples significantly better, so the model is linear."


class _Candidate(NamedTuple):
    model: NonlinearModel | None  # None for the linear model
    residual: Array  # NaN outside the held-out samples

    @property
    def error(self) -> float:
        return float(np.nanmean(np.abs(self.residual) ** 2)) + _MIN_RELATIVE_ERROR


def select_nonlinear_model(
    x: NormalizedSignal, d: Array, linear: Response, options: LinearOptions
) -> tuple[Response, NonlinearModel | None]:
    """Return the linear part and the best model for `d`, which is None unless it significantly beats `linear`."""
    inputs, d = (copy_as_double(values).astype(x.dtype, copy=False) for values in (x.columns, d))
    signals = FitSignals(inputs, d, np.where(np.isnan(inputs), x.means, inputs), x.means, compute_mean_and_scale(d)[1])
    is_held_out = evidence.make_held_out_mask(0, len(d))
    linear_residual = signals.compute_residual(linear)
    _validate_size(x.channel_count, ~np.isnan(linear_residual), is_held_out)
    training = signals._replace(d=np.where(is_held_out, np.nan, d))

    def validate_model(model: NonlinearModel) -> _Candidate:
        return _Candidate(model, np.where(is_held_out, signals.compute_residual(model), np.nan))

    unchanged = linear._replace(notes=(*linear.notes, _LINEAR_NOTE)), None
    best = baseline = _Candidate(None, np.where(is_held_out, linear_residual, np.nan))
    start = _select_start(signals, linear, options)
    # Complex baseband signals are band-limited and aligned to a fraction of a sample, which takes later samples too.
    min_lag = options.delay if options.delay is not None else -math.inf if x.dtype.kind == "c" else 0
    polynomial = baseline
    if fits := fit_polynomial(inputs, linear_residual * signals.scale, start, min_lag):
        polynomial = validate_model(NonlinearModel(linear, polynomial=fits[0]))
    block_options = options._replace(bias=True, at_rest=False)
    # A memory polynomial is the standard model of a complex system with a short response.
    is_spanned = fits and x.dtype.kind == "c" and len(linear.compute_impulse_response()) <= _MAX_SPANNED_TAP_COUNT
    for fit_curves, response in (
        [] if is_spanned else [(blocks.fit_input_curves, start), (blocks.fit_output_curve, linear)]
    ):
        candidate = validate_model(model := fit_curves(training, response))
        if _is_promising(candidate, polynomial, baseline):
            candidate = validate_model(blocks.refine_model(training, model, block_options))
            best = candidate if _is_better(candidate, best) else best
    if fits and not fits[1].is_linear and _is_better(polynomial, best):
        best, model = polynomial, NonlinearModel(linear, polynomial=fits[1])
    elif best.model:
        model = blocks.refit_model(signals, best.model, blocks.fix_structure(block_options, best.model.response))
    else:
        return unchanged
    is_scored = ~np.isnan(best.residual)
    fit_db = evidence.compute_fit_db(d[is_scored] / signals.scale, best.residual[is_scored])
    if fit_db < linear.fit_db - _FIT_TOLERANCE_DB:  # the baseline here lacks the fitted initial state and any drift
        return unchanged
    notes = (*model.response.notes, f"The linear model alone gives {linear.fit_db:.1f} dB.")
    response = model.response._replace(fit_db=fit_db, notes=notes, untested="", is_at_rest=linear.is_at_rest)
    return response, model._replace(response=response)


def _validate_size(input_count: int, is_usable: Array, is_held_out: Array) -> None:
    if input_count > _MAX_INPUT_COUNT:
        raise WidrowError(
            f"nonlinear=True takes at most {_MAX_INPUT_COUNT} inputs, but x has {input_count}; select fewer"
        )
    held_out_count = np.sum(is_usable & is_held_out)
    if is_usable.sum() < _MIN_SAMPLE_COUNT or not 1 < held_out_count < is_usable.sum() / 2:
        raise WidrowError(
            f"nonlinear=True needs at least {_MIN_SAMPLE_COUNT} usable samples, spread over the recording, but x and d "
            f"have {format_count(int(is_usable.sum()), 'sample')} that the start and the gaps do not affect; "
            "use a longer recording"
        )


def _select_start(signals: FitSignals, linear: Response, options: LinearOptions) -> Response:
    """Return the linear part for a first curve. An even curve hides its input from `linear`, but not its magnitude."""
    input_count = signals.x.shape[1]
    if signals.x.dtype.kind == "c" or (input_count == 1 and linear.fit_db > _MIN_LINEAR_FIT_DB):
        return linear
    inputs = np.hstack([signals.x, np.abs(signals.x - signals.means)])
    both = fit_response(inputs, signals.d, options._replace(bias=True))
    if not both.fit_db > max(linear.fit_db, 0):
        return linear
    odd, even = np.hsplit(both.weights, 2)
    return both._replace(weights=np.where(np.abs(odd).max(axis=0) > np.abs(even).max(axis=0), odd, even))


def _is_promising(candidate: _Candidate, polynomial: _Candidate, baseline: _Candidate) -> bool:
    """Return whether a model with its first curves is worth the cost of refining it."""
    gain, polynomial_gain = (math.log(baseline.error / each.error) for each in (candidate, polynomial))
    return _is_better(candidate, baseline) and gain > _MIN_BLOCK_GAIN_FRACTION * polynomial_gain


def _is_better(candidate: _Candidate, other: _Candidate) -> bool:
    """Return whether `candidate` has a significantly lower error, on the held-out samples that both predict."""
    is_shared = ~np.isnan(candidate.residual + other.residual)
    residual, other_residual = candidate.residual[is_shared], other.residual[is_shared]
    if len(residual) < 2:
        return False
    inflation = max(evidence.compute_variance_inflation(residual, residual - other_residual), 1)
    reduction = evidence.compute_energy(other_residual) - evidence.compute_energy(residual)
    return reduction > _SIGNIFICANCE_THRESHOLD * inflation * candidate.error + _MIN_RELATIVE_ERROR * len(residual)

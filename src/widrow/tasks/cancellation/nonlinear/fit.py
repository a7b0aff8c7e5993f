"""Fitting a curve ahead of a fixed linear path: a Hammerstein model.

The curves and the path are fitted alternately, as by Narendra and Gallman (IEEE Transactions on Automatic Control
11(3), 1966). Each curve is a few of many candidate terms, and cross-validation selects their number.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widrow.basis.terms import LINEAR, Term, evaluate_terms
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.nonlinear.candidates import list_candidates
from widrow.tasks.cancellation.nonlinear.excerpts import read_excerpt, select_excerpt, standardize_rows
from widrow.tasks.cancellation.nonlinear.regression import PathRegression
from widrow.tasks.cancellation.nonlinear.screening import MIN_SAMPLE_COUNT, FitRequest
from widrow.tasks.cancellation.nonlinear.subsets import select_subset
from widrow.tasks.cancellation.nonlinear.transform import MAX_LAG_SAMPLES, Curve, ReferenceTransform, make_phasor
from widrow.validation import Array

_CONSTANT = Term(power=0)
_EXCERPT_SAMPLES = 32_768
_MAX_ITERATIONS = 8
_MIN_LOG_POWER_CHANGE = 0.003  # of the noise, for another iteration
_FOLD_COUNT = 4
_BLOCKS_PER_FOLD = 8
_MAX_TERM_COUNT = 32  # for each curve
_MIN_SAMPLES_PER_TERM = 64
_MAX_LEAD_SAMPLES = 2
_MIN_PRECURSOR_TAPS = 4  # before the strongest tap, which a lead must leave to the path
_MAX_CARRIER_LEVEL = 10.0  # standard deviations of the reference; more implies that the path blocks its carrier
_MIN_CARRIER_LEVEL = 0.003

# The reduction in held-out error that a curve must give. A real reference often contains some of the signal of
# interest, of which a curve can fit a little, so the threshold is far above chance.
_MIN_REAL_GAIN_DB = 1.0
_MIN_COMPLEX_GAIN_DB = 0.02
_MIN_CHI_SQUARE = 60.0
_FIRST_GAIN_FRACTION = 0.25  # of those, in the first iteration, in which the path is still inaccurate


class TransformFit(NamedTuple):
    transform: ReferenceTransform
    window: range  # the delays around the strongest tap
    lead: int  # the number of later samples that a causal transform may read
    gain_db: float  # the reduction in held-out error that the curves give


def fit_transform(primary: Array, references: Array, request: FitRequest) -> TransformFit | None:
    """Return the transform of `references`, which have a row for each, or None if too few samples are finite.

    NaN marks a gap.
    """
    path = request.path
    strongest = request.suspects[0].reference_index if request.suspects else int(path.energies.argmax())
    is_gap = np.isnan(read_excerpt(primary, path.delay, path.delay + references.shape[1]))
    rows = select_excerpt(np.where(is_gap, np.nan, references[strongest]), _EXCERPT_SAMPLES)
    excerpt, offsets, scales = standardize_rows(references[:, rows])
    excerpt[np.isfinite(excerpt).sum(axis=1) < MIN_SAMPLE_COUNT // 2] = 0  # a missing reference is not one long gap
    target, _, target_scale = standardize_rows(primary)
    if request.carrier_offset:
        target *= make_phasor(-request.carrier_offset, len(target))
    if path.taps:
        path = Path.from_response(path.weights.mean(axis=0) * scales / target_scale, path.delay)
    else:  # the path has no linear part
        index, _, lag = request.suspects[0]
        path = Path.from_response(np.eye(len(references))[[index]], max(lag, 0) if request.is_causal else lag)
    regression = PathRegression(target, excerpt, rows.start, path, 0 if request.is_causal else None)
    if regression.valid_count < MIN_SAMPLE_COUNT // 2:
        return None
    window = range(regression.delay + regression.window.start, regression.delay + regression.window.stop)
    peak_delay = regression.delay + int(np.abs(regression.response).sum(axis=1).argmax())
    lead = int(np.clip(peak_delay - _MIN_PRECURSOR_TAPS, 0, _MAX_LEAD_SAMPLES)) if request.may_lead else 0
    fitter = _CurveFitter(regression, excerpt, request, lead if request.is_causal else MAX_LAG_SAMPLES)
    curves, gain_db = fitter.fit()
    if request.carrier_offset:
        curves[strongest] = _add_carrier_level(curves[strongest], excerpt[strongest], fitter.regression, strongest)
    return TransformFit(
        ReferenceTransform(offsets, scales, tuple(curves), request.carrier_offset), window, lead, gain_db
    )


class _CurveFitter:
    def __init__(self, regression: PathRegression, references: Array, request: FitRequest, max_lead: int) -> None:
        self.regression, self.references, self.is_forced = regression, references, request.is_forced
        self.filled = np.nan_to_num(references)
        self.linear_spectra = regression.transform(self.filled)
        self.suspects = [suspect for suspect in request.suspects if self.filled[suspect.reference_index].any()]
        indices = [suspect.reference_index for suspect in self.suspects]
        self.candidates = {
            index: list_candidates(references[index][np.isfinite(references[index])], max_lead) for index in indices
        }
        self.candidate_spectra = {index: self._transform_candidates(index) for index in indices}
        is_complex = references.dtype.kind == "c"
        chance_db = 10 * np.log10(1 + _MIN_CHI_SQUARE / regression.valid_count / (2 if is_complex else 1))
        self.min_gain_db = max(chance_db, _MIN_COMPLEX_GAIN_DB if is_complex else _MIN_REAL_GAIN_DB)

    def _transform_candidates(self, index: int) -> Array:
        terms, lags = zip(*self.candidates[index], strict=True)
        rows = evaluate_terms(terms, self.filled[index])
        return self.regression.transform(np.array([np.roll(row, lag) for row, lag in zip(rows, lags, strict=True)]))

    def fit(self) -> tuple[list[Curve | None], float]:
        """Return the curves, or none if the evidence is weak, and their gain. `regression` is left with their path."""
        curves: list[Curve | None] = [None] * len(self.references)
        log_power, gain_db = self._fit_first_path(), 0.0
        for iteration in range(_MAX_ITERATIONS if self.candidates else 0):
            curves, gain_db = self._refit_curves()
            if not (iteration or self.is_forced) and gain_db < _FIRST_GAIN_FRACTION * self.min_gain_db:
                break
            previous_log_power, log_power = log_power, self._refit_path(curves)
            if iteration and previous_log_power - log_power < _MIN_LOG_POWER_CHANGE:
                break
        if gain_db < self.min_gain_db and not self.is_forced:
            curves = [None] * len(curves)
            self._refit_path(curves)
        return curves, gain_db

    def _fit_first_path(self) -> float:
        """Fit the path from the references, or from the suspected terms if it has no linear part."""
        term_curves: list[Curve | None] = [None] * len(self.references)
        for index, term, _ in self.suspects:
            term_curves[index] = _make_curve(self.references[index], [(term, 0)], np.ones(1))
        initial, fits = self.regression, []
        for curves in ([None] * len(term_curves), term_curves):
            self.regression = copy.copy(initial)
            fits.append((self._refit_path(curves), curves, self.regression))  # unweighted, for the first noise model
        _, curves, self.regression = min(fits, key=lambda fit: fit[0])
        return self._refit_path(curves)

    def _refit_path(self, curves: Sequence[Curve | None]) -> float:
        spectra = self.linear_spectra.copy()
        for index, curve in enumerate(curves):
            if curve:
                spectra[index] = self.regression.transform(curve.evaluate(self.filled[index]))
        return self.regression.refit(spectra)

    def _refit_curves(self) -> tuple[list[Curve | None], float]:
        """Select terms that pass through the current path, beside a free linear path. Return their held-out gain."""
        regression = self.regression
        linear_rows = regression.build_rows(self.linear_spectra)
        term_rows = [
            regression.whiten_spectra(spectra, regression.response[:, index])
            for index, spectra in self.candidate_spectra.items()
        ]
        rows = np.concatenate([linear_rows[:-1], *term_rows, linear_rows[-1:]])
        blocks = np.array_split(rows[:, rows[0] != 0], _FOLD_COUNT * _BLOCKS_PER_FOLD, axis=1)
        grams = np.zeros((_FOLD_COUNT, len(rows), len(rows)), rows.dtype)
        for block_index, block in enumerate(blocks):
            grams[block_index % _FOLD_COUNT] += block.conj() @ block.T
        max_count = min(_MAX_TERM_COUNT * len(term_rows), regression.valid_count // _MIN_SAMPLES_PER_TERM)
        subset = select_subset(grams, len(linear_rows) - 1, max_count, regression.valid_count)
        linear_weights, *term_weights, _ = np.split(
            subset.weights, np.cumsum([len(linear_rows) - 1, *map(len, term_rows)])
        )
        linear_response = regression.unpack_response(linear_weights)
        curves: list[Curve | None] = [None] * len(self.references)
        for (index, candidates), weights in zip(self.candidates.items(), term_weights, strict=True):
            if selected := np.flatnonzero(weights).tolist():
                slope = self._project_linear_path(index, linear_response[:, index])
                pairs = [(LINEAR, 0), *(candidates[k] for k in selected)]
                curves[index] = _make_curve(self.references[index], pairs, np.append(slope, weights[selected]))
        return curves, subset.gain_db

    def _project_linear_path(self, index: int, response: Array) -> complex:
        """Return the multiple of the current path from reference `index` that is nearest to `response`."""
        regression, spectrum = self.regression, self.linear_spectra[index]
        current, output = (
            regression.whiten_spectra(spectrum, taps) for taps in (regression.response[:, index], response)
        )
        return np.vdot(current, output).item() / (np.vdot(current, current).real.item() or 1)


def _make_curve(reference: Array, pairs: list[tuple[Term, int]], coefficients: Array) -> Curve:
    """Return the sum of the (term, lag) `pairs`, with the mean, power and phase of the standardised `reference`."""
    x = reference[np.isfinite(reference)]
    limits = (-np.abs(x).max(), np.abs(x).max()) if x.dtype.kind == "c" else (x.min(), x.max())
    terms, lags = zip((_CONSTANT, 0), *pairs, strict=True)
    curve = Curve(terms, lags, np.append(0, coefficients).astype(x.dtype), (float(limits[0]), float(limits[1])))
    output, mean, scale = standardize_rows(curve.evaluate(x))
    correlation = np.vdot(output, x) / len(x)
    return curve._replace(
        coefficients=np.append(-mean, coefficients) * (np.sign(correlation) or 1) / scale,
        distortion_db=float(10 * np.log10(max(1 - abs(correlation) ** 2, np.finfo(float).eps))),
    )


def _add_carrier_level(curve: Curve | None, reference: Array, regression: PathRegression, index: int) -> Curve | None:
    """Add the constant whose shifted copy is the tone that the primary has at the carrier offset."""
    gain = regression.response[:, index].sum()
    if not _MIN_CARRIER_LEVEL * abs(gain) < abs(regression.residual_mean) < _MAX_CARRIER_LEVEL * abs(gain):
        return curve
    curve = curve or _make_curve(reference, [(LINEAR, 0)], np.ones(1))
    coefficients = curve.coefficients.copy()
    coefficients[0] += regression.residual_mean / gain
    return curve._replace(coefficients=coefficients)

"""A static nonlinearity, as a weighted sum of powers and hinges."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from widrow.basis import terms as basis
from widrow.tasks.identification.evidence import compute_energy
from widrow.tasks.identification.nonlinear.subset import solve_best_subset
from widrow.tasks.identification.ranges import NONLINEAR_MARGIN, SignalRange
from widrow.tasks.identification.regression import combine_rows, factorize_rows
from widrow.tasks.signals import compute_mean_and_scale
from widrow.validation import Array

_MAX_KNOT_COUNT = 32
_COMPLEX_KNOT_COUNT = 10  # fewer, since they cover only magnitudes
_MIN_SAMPLES_PER_KNOT = 50
_MIN_SAMPLES_BEYOND_KNOT = 10
_MAX_CORNER_COUNT = 4
_CORNER_WIDTH_FRACTION = 0.06  # of the range
_CHUNK_SAMPLES = 2**15


class Normalization(NamedTuple):
    """Maps a signal to unit scale. A complex one is not centred, so that its magnitude keeps its meaning."""

    center: float
    scale: float
    range: SignalRange

    @classmethod
    def from_signal(cls, signal: Array) -> Normalization:
        mean, scale = compute_mean_and_scale(signal)
        if signal.dtype.kind == "c":
            return cls(0.0, max(scale, abs(mean)), SignalRange.from_signal(signal))
        return cls(float(mean), scale, SignalRange.from_signal(signal))

    def normalize_signal(self, signal: Array) -> Array:
        """Return `signal` at unit scale, clipped near the fitted range, beyond which a polynomial would diverge."""
        return (self.range.widen_range(NONLINEAR_MARGIN).clip_signal(signal) - self.center) / self.scale


class Curve(NamedTuple):
    """A static nonlinearity. Call it with an array to evaluate it."""

    normalization: Normalization
    terms: tuple[basis.Term, ...]
    weights: Array
    offset: Any = 0.0

    def __call__(self, values: Any) -> Array:
        values = np.asarray(values, np.result_type(np.asarray(values), self.weights))
        normalized = self.normalization.normalize_signal(values.ravel())
        chunks = np.split(normalized, range(_CHUNK_SAMPLES, len(normalized), _CHUNK_SAMPLES))
        output = np.concatenate([self.weights @ basis.evaluate_terms(self.terms, chunk) for chunk in chunks])
        return np.asarray(output.reshape(values.shape) + self.offset)

    def make_grid(self, point_count: int) -> Array:
        """Return evenly spaced inputs over the fitted range; magnitudes, if the curve is complex."""
        low, high = self.normalization.range
        return np.linspace(0 if self.weights.dtype.kind == "c" else low, high, point_count)

    def find_corners(self) -> Array:
        """Return the inputs at which the slope changes most, with neighbouring hinges merged into one."""
        is_hinge = np.array([term.is_hinge for term in self.terms], bool)
        knots = np.array([term.knot for term in self.terms])[is_hinge]
        slope_changes = self.weights[is_hinge] * np.where(knots < 0, -1, 1)
        center, scale, (low, high) = self.normalization
        corners = []
        for knot in knots[np.argsort(-np.abs(slope_changes))[:_MAX_CORNER_COUNT]]:
            is_near = np.abs(knots - knot) < _CORNER_WIDTH_FRACTION * (high - low) / scale
            corners.append((slope_changes[is_near] @ knots[is_near] / (slope_changes[is_near].sum() or 1)).real)
        return np.asarray(center + scale * np.unique(corners))

    def rescale_to_signal(self, signal: Array) -> tuple[Curve, Any]:
        """Return this curve, rescaled to keep the mean, power and polarity of `signal`, and the gain applied."""
        values = signal[np.isfinite(signal)]
        output, scale = self(values), self.normalization.scale
        centered, centered_output = (values - values.mean()) / scale, output - output.mean()
        phase = np.sign(np.vdot(centered_output, centered)) or 1
        gain = phase * scale * np.sqrt(compute_energy(centered) / (compute_energy(centered_output) or 1)) or scale
        offset = values.mean() + gain * (self.offset - output.mean())
        return self._replace(weights=gain * self.weights, offset=offset), gain


def make_candidate_curve(signal: Array, previous: Curve | None = None) -> Curve:
    """Return the identity, as a curve with every candidate term for `signal`, and the corners of a `previous` fit."""
    normalization = Normalization.from_signal(signal)
    values = normalization.normalize_signal(signal[np.isfinite(signal)])
    is_complex = signal.dtype.kind == "c"
    levels = np.sort(np.abs(values) if is_complex else values)
    knot_count = min(_COMPLEX_KNOT_COUNT if is_complex else _MAX_KNOT_COUNT, len(values) // _MIN_SAMPLES_PER_KNOT)
    knots = np.linspace(levels[_MIN_SAMPLES_BEYOND_KNOT], levels[-1 - _MIN_SAMPLES_BEYOND_KNOT], knot_count)
    if previous:
        knots = np.append(knots, (previous.find_corners() - normalization.center) / normalization.scale)
    smooth = (basis.CONJUGATE, *basis.make_envelope_terms((1, 2))) if is_complex else basis.make_power_terms((2, 3))
    terms = (basis.LINEAR, *smooth, *basis.make_hinge_terms(knots))
    weights = normalization.scale * np.eye(1, len(terms), dtype=signal.dtype)[0]
    return Curve(normalization, terms, weights, normalization.center)


def fit_curves(
    candidates: Sequence[Curve], signals: Array, target: Array, filter_term: Callable[[int, Array], Array] | None = None
) -> list[Curve]:
    """Fit a curve to each column of `signals`, so that their sum plus a constant matches `target` where it is finite.

    `filter_term(index, values)` is a linear filter that follows the curve at `index`; without one, the constant is the
    first curve's offset.
    """
    blocks = []
    for index, (curve, signal) in enumerate(zip(candidates, signals.T, strict=True)):
        rows = basis.evaluate_terms(curve.terms, curve.normalization.normalize_signal(signal))
        blocks.append(np.array([filter_term(index, row) for row in rows]) if filter_term else rows)
    is_valid = np.isfinite(target)
    factor = factorize_rows([np.ones((1, len(target))), *blocks, target[None]], is_valid)[1:, 1:]
    gram = factor.conj().T @ factor
    weights = solve_best_subset(gram[:-1, :-1], gram[:-1, -1], gram[-1, -1].real, int(is_valid.sum()))
    constant = 0.0 if filter_term else (target - combine_rows(weights, blocks))[is_valid].mean()
    curves: list[Curve] = []
    for curve, values in zip(
        candidates, np.split(weights, np.cumsum([len(block) for block in blocks[:-1]], dtype=int)), strict=True
    ):
        indices = np.flatnonzero(values)
        terms = tuple(curve.terms[index] for index in indices)
        curves.append(Curve(curve.normalization, terms, values[indices], 0.0 if curves else constant))
    return curves

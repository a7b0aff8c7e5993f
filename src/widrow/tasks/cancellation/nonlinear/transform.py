"""What a channel's references pass through before its linear path: a curve for each, and a frequency shift."""

import math
from typing import NamedTuple, Self

import numpy as np

from widrow.basis.terms import Term, decode_terms, encode_terms, evaluate_terms
from widrow.errors import WidrowError
from widrow.model_state import Fields, validate_finite_array, validate_index
from widrow.validation import Array, validate_real

MAX_LAG_SAMPLES = 12  # of a term and its envelope together, in either direction
_EDGE_FRACTION = 0.2  # of the fitted range, whose slope a curve keeps beyond that range


class Curve(NamedTuple):
    """A weighted sum of delayed terms of one standardised reference."""

    terms: tuple[Term, ...]
    lags: tuple[int, ...]  # of each term, in samples
    coefficients: Array
    limits: tuple[float, float]  # the range that was fitted; for a complex reference, of its magnitude
    distortion_db: float = 0  # the fraction of its output's power that is not a multiple of its input

    @property
    def is_nonlinear(self) -> bool:
        return any(term.is_hinge or term.degree > 1 for term in self.terms)

    @property
    def has_image(self) -> bool:
        """Whether it adds the conjugate of the reference, as IQ imbalance does."""
        return any(term.degree == term.conjugate_power == 1 for term in self.terms)

    def evaluate(self, x: Array) -> Array:
        """Return the output for the samples `x`, whose first and last values continue beyond the ends."""
        x = np.pad(x, MAX_LAG_SAMPLES, "edge")
        clipped = np.sign(x) * np.minimum(np.abs(x), self.limits[1]) if x.dtype.kind == "c" else x.clip(*self.limits)
        output = self._sum_terms(clipped)
        is_outside = np.abs(x) > (self.limits[1] if x.dtype.kind == "c" else np.abs(clipped))
        if is_outside.any():
            excess = np.divide(np.abs(x), np.abs(clipped), out=np.ones(len(x)), where=is_outside) - 1
            edge_change = output - self._sum_terms((1 - _EDGE_FRACTION) * clipped)
            output += excess[MAX_LAG_SAMPLES:-MAX_LAG_SAMPLES] / _EDGE_FRACTION * edge_change
        return output

    def _sum_terms(self, padded: Array) -> Array:
        distinct_terms = list(dict.fromkeys(self.terms))
        rows = dict(zip(distinct_terms, evaluate_terms(distinct_terms, padded), strict=True))
        output = np.zeros(len(padded) - 2 * MAX_LAG_SAMPLES, np.result_type(padded, self.coefficients))
        for term, lag, coefficient in zip(self.terms, self.lags, self.coefficients, strict=True):
            output += coefficient * rows[term][MAX_LAG_SAMPLES - lag :][: len(output)]
        return output

    def to_fields(self) -> Fields:
        return {
            "terms": encode_terms(self.terms),
            "lags": list(self.lags),
            "coefficients": self.coefficients.copy(),
            "limits": list(self.limits),
            "distortion_db": self.distortion_db,
        }

    @classmethod
    def from_fields(cls, fields: Fields, kinds: str) -> Self:
        """Validate the fields of a saved file. `kinds` are the permitted kinds of dtype."""
        terms = decode_terms("terms", fields["terms"])
        lags = tuple(validate_index("each lag", lag, MAX_LAG_SAMPLES + 1, -MAX_LAG_SAMPLES) for lag in fields["lags"])
        if len(lags) != len(terms):
            raise WidrowError(f"lags must have one entry for each of the {len(terms)} terms, got {len(lags)}")
        low, high = fields["limits"]
        limits = (
            -validate_real("the negated lower limit", -low, exclusive_minimum=True),
            validate_real("the upper limit", high, exclusive_minimum=True),
        )
        coefficients = validate_finite_array("coefficients", fields["coefficients"], (len(terms),), kinds)
        return cls(
            terms, lags, coefficients, limits, validate_real("distortion_db", fields["distortion_db"], -math.inf, 0)
        )


class ReferenceTransform(NamedTuple):
    """Reference x becomes `scale * curve((x - offset) / scale) * exp(2j * pi * carrier_offset * n)`."""

    offsets: Array
    scales: Array
    curves: tuple[Curve | None, ...]  # None for the identity
    carrier_offset: float = 0  # in cycles per sample

    @property
    def is_identity(self) -> bool:
        """Whether it only removes the offsets."""
        return not (self.carrier_offset or any(self.curves))

    @property
    def linear_gains(self) -> Array:
        """For each reference, the regression of its output on its input, by which a change in its mean is scaled."""
        gains = [math.sqrt(1 - 10 ** (curve.distortion_db / 10)) if curve else 1 for curve in self.curves]
        return np.zeros(len(gains)) if self.carrier_offset else np.array(gains)

    def get_distorting_curves(self) -> dict[int, Curve]:
        """Return the curves that do more than add a constant, by the index of their reference."""
        return {index: each for index, each in enumerate(self.curves) if each and (each.is_nonlinear or each.has_image)}

    def apply(self, references: Array, first_index: int = 0) -> Array:
        """Return the transformed `references`, with a row for each. Their first sample has n = `first_index`."""
        rows = np.where(np.isfinite(references), references, np.nan) - self.offsets[:, np.newaxis]
        for row, scale, curve in zip(rows, self.scales, self.curves, strict=True):
            if curve:
                with np.errstate(invalid="ignore"):  # NaN is a gap
                    row[:] = scale * curve.evaluate(row / scale)
        if self.carrier_offset:
            rows *= make_phasor(self.carrier_offset, rows.shape[1], first_index)
        return np.asarray(rows)

    def convert_units(self, offsets: Array | float, scales: Array) -> Self:
        """Return the same transform for references that are `offsets + scales * x`."""
        return self._replace(offsets=offsets + scales * self.offsets, scales=scales * self.scales)

    def sample_curve(self, index: int, point_count: int = 201) -> tuple[Array, Array]:
        """Return constant inputs over the fitted range of reference `index`, and the outputs, in its units.

        For a complex reference the inputs are magnitudes, and each output is the mean over the phase, derotated.
        """
        curve = self.curves[index]
        if not curve:
            raise WidrowError(f"index={index} selects a reference whose path is linear, so it has no curve")
        is_complex = np.iscomplexobj(curve.coefficients)
        inputs = np.linspace(0 if is_complex else curve.limits[0], curve.limits[1], point_count)
        phasors = make_phasor(1 / 8, 8) if is_complex else np.ones(1)
        hold_count = 2 * MAX_LAG_SAMPLES + 1
        outputs = curve.evaluate(np.outer(inputs, phasors).repeat(hold_count))[MAX_LAG_SAMPLES::hold_count]
        outputs = (outputs.reshape(point_count, -1) / phasors).mean(axis=1)
        return self.scales[index] * inputs + (0 if is_complex else self.offsets[index]), self.scales[index] * outputs

    def to_fields(self) -> Fields:
        return {
            "offsets": self.offsets.copy(),
            "scales": self.scales.copy(),
            "curves": [curve and curve.to_fields() for curve in self.curves],
            "carrier_offset": self.carrier_offset,
        }

    @classmethod
    def from_fields(cls, fields: Fields, reference_count: int, is_complex: bool) -> Self:
        """Validate the fields of a saved file."""
        kinds, max_offset = ("fc", 0.5) if is_complex else ("f", 0)
        curves = tuple(None if item is None else Curve.from_fields(item, kinds) for item in fields["curves"])
        scales = validate_finite_array("scales", fields["scales"], (reference_count,))
        if len(curves) != reference_count or (scales <= 0).any():
            raise WidrowError(f"a transform must have {reference_count} curves and positive scales")
        return cls(
            validate_finite_array("offsets", fields["offsets"], (reference_count,), kinds).astype(
                complex if is_complex else float
            ),
            scales,
            curves,
            validate_real("carrier_offset", fields["carrier_offset"], -max_offset, max_offset),
        )


def make_phasor(frequency: float, sample_count: int, first_index: int = 0) -> Array:
    """Return `exp(2j * pi * frequency * n)` from n = `first_index`."""
    return np.exp(2j * np.pi * (frequency * np.arange(first_index, first_index + sample_count) % 1))

"""Polynomial and hinge functions of one real or complex signal, which should be scaled to about unit power.

The envelope terms are those of Morgan, Ma, Kim, Zierdt and Pastalan, "A generalized memory polynomial model for digital
predistortion of RF power amplifiers", IEEE Transactions on Signal Processing 54(10), 2006.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.model_state import validate_finite_array, validate_index
from widrow.validation import Array

MAX_POWER = 15
MAX_ENVELOPE_LAG_SAMPLES = 1024


class Term(NamedTuple):
    """The function `x[n]**power * conj(x[n])**conjugate_power * abs(x[n - envelope_lag])**envelope_power`.

    If `is_hinge`, it is instead the part of `x` beyond `knot`. For a real signal that is `max(x - knot, 0)`, or
    `min(x - knot, 0)` if `knot` is negative. For a complex one it is `max(abs(x) - knot, 0)` with the phase of `x`.
    """

    power: int = 1
    conjugate_power: int = 0
    envelope_power: int = 0
    envelope_lag: int = 0  # in samples; negative for a later sample
    is_hinge: bool = False
    knot: float = 0.0

    @property
    def degree(self) -> int:
        return self.power + self.conjugate_power + self.envelope_power


LINEAR = Term()
CONJUGATE = Term(power=0, conjugate_power=1)  # the image that IQ imbalance adds


def make_power_terms(degrees: Iterable[int]) -> tuple[Term, ...]:
    """Return `x**degree` for each of `degrees`."""
    return tuple(Term(power=degree) for degree in degrees)


def make_envelope_terms(envelope_powers: Iterable[int], envelope_lags: Sequence[int] = (0,)) -> tuple[Term, ...]:
    """Return `x[n] * abs(x[n - lag])**power` for each power and lag."""
    return tuple(Term(envelope_power=power, envelope_lag=lag) for power in envelope_powers for lag in envelope_lags)


def make_conjugate_terms(degree: int) -> tuple[Term, ...]:
    """Return every product of `degree` factors that are `x` or `conj(x)`."""
    return tuple(Term(degree - count, count) for count in range(degree + 1))


def make_hinge_terms(knots: Iterable[float]) -> tuple[Term, ...]:
    """Return a hinge at each of `knots`. With `LINEAR`, they span the piecewise-linear functions."""
    return tuple(Term(is_hinge=True, knot=float(knot)) for knot in knots)


def evaluate_terms(terms: Sequence[Term], x: Array) -> Array:
    """Return the terms of the floating-point signal `x`, with shape (terms, *x.shape). Time is the last axis.

    A lagged envelope is zero beyond the ends of `x`. NaN propagates to every value that depends on it.
    """

    @functools.cache
    def get_power(exponent: int) -> Array:
        return x if exponent == 1 else np.asarray(get_power(exponent - 1) * x)

    @functools.cache
    def get_envelope(exponent: int) -> Array:
        return np.asarray(np.abs(x) if exponent == 1 else get_envelope(exponent - 1) * get_envelope(1))

    rows = np.empty((len(terms), *x.shape), x.dtype)
    for row, term in zip(rows, terms, strict=True):
        if term.is_hinge:
            row[...] = _evaluate_hinge(x, term.knot)
            continue
        row[...] = get_power(term.power) if term.power else 1
        if term.conjugate_power:
            row *= get_power(term.conjugate_power).conj()
        if term.envelope_power:
            row *= _delay_signal(get_envelope(term.envelope_power), term.envelope_lag)
    return rows


def _evaluate_hinge(x: Array, knot: float) -> Array:
    if x.dtype.kind == "c":
        return np.asarray(np.sign(x) * np.maximum(np.abs(x) - knot, 0))
    return np.asarray(np.minimum(x - knot, 0) if knot < 0 else np.maximum(x - knot, 0))


def _delay_signal(x: Array, lag: int) -> Array:
    if not lag:
        return x
    delayed = np.zeros_like(x)
    if lag > 0:
        delayed[..., lag:] = x[..., :-lag]
    else:
        delayed[..., :lag] = x[..., -lag:]
    return delayed


def encode_terms(terms: Sequence[Term]) -> Array:
    """Return an array for a saved file, with a row for each term and a column for each field of `Term`."""
    return np.array(terms, float).reshape(len(terms), len(Term._fields))


def decode_terms(name: str, values: object) -> tuple[Term, ...]:
    """Validate what `encode_terms` returned, and return the terms. `name` is the field that errors name."""
    terms = []
    for *exponents, lag, is_hinge, knot in validate_finite_array(name, values, (None, len(Term._fields))).tolist():
        power, conjugate_power, envelope_power = (
            validate_index(f"each power in {name}", exponent, MAX_POWER + 1) for exponent in exponents
        )
        lag = validate_index(f"each lag in {name}", lag, MAX_ENVELOPE_LAG_SAMPLES + 1, -MAX_ENVELOPE_LAG_SAMPLES)
        if is_hinge not in (0, 1):
            raise WidrowError(f"each is_hinge in {name} must be 0 or 1, not {is_hinge}")
        terms.append(Term(power, conjugate_power, envelope_power, lag, bool(is_hinge), knot))
    return tuple(terms)

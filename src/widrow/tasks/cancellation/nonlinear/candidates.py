"""The delayed terms from which a curve is selected."""

import numpy as np

from widrow.basis import terms as basis
from widrow.basis.terms import Term
from widrow.validation import Array

_REAL_KNOT_COUNT = 48
_COMPLEX_KNOT_COUNT = 10
_MIN_OUTER_SAMPLE_COUNT = 16  # beyond the outermost knots
_SHORT_LAGS = (-1, 0, 1)
_LAGS = (-2, -1, 0, 1, 2)
_IMAGE_LAGS = range(-4, 9)  # a receiver's image passes through the conjugate of the path, which takes more to imitate


def list_candidates(x: Array, max_lead: int) -> list[tuple[Term, int]]:
    """Return (term, lag) pairs for the finite, standardised samples `x`. None reads over `max_lead` samples ahead."""
    if x.dtype.kind == "c":
        groups = [
            (basis.make_hinge_terms(_place_knots(np.abs(x), _COMPLEX_KNOT_COUNT)), (0,)),
            ((basis.CONJUGATE,), _IMAGE_LAGS),
            (basis.make_envelope_terms((2, 4)), _LAGS),
            (basis.make_envelope_terms((1, 6)), (0,)),
            (basis.make_envelope_terms((2,), (-2, -1, 1, 2)), _SHORT_LAGS),
            (basis.make_conjugate_terms(2), _LAGS),
            ((Term(3), Term(1, 2), Term(0, 3)), _SHORT_LAGS),
        ]
    else:
        groups = [
            (basis.make_hinge_terms(_place_knots(x, _REAL_KNOT_COUNT)), (0,)),
            (basis.make_power_terms((2, 3)), _LAGS),
            (basis.make_power_terms((4, 5)), (0,)),
        ]
    pairs = [(term, lag) for terms, lags in groups for term in terms for lag in lags]
    return [(term, lag) for term, lag in pairs if min(lag, lag + term.envelope_lag) >= -max_lead]


def _place_knots(values: Array, count: int) -> Array:
    """Return knots midway between even spacing and quantiles, so that both the bulk and the tails are resolved."""
    margin = min(_MIN_OUTER_SAMPLE_COUNT / len(values), 0.5)
    quantiles = np.quantile(values, np.linspace(margin, 1 - margin, count))
    return np.unique((quantiles + np.linspace(quantiles[0], quantiles[-1], count)) / 2)

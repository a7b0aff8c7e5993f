"""The basis functions equal their definitions, and survive encoding."""

import numpy as np
import pytest

from widrow import WidrowError
from widrow.basis import terms as basis


def test_polynomial_terms_equal_their_definitions():
    x = np.random.default_rng(0).standard_normal((50, 2)) @ [1, 1j]
    terms = (*basis.make_power_terms([2]), *basis.make_conjugate_terms(3), *basis.make_envelope_terms([3], (-2, 0, 1)))
    expected = [
        x**2,
        *(x ** (3 - count) * x.conj() ** count for count in range(4)),
        x * np.abs(np.r_[x[2:], 0, 0]) ** 3,
        x * np.abs(x) ** 3,
        x * np.abs(np.r_[0, x[:-1]]) ** 3,
    ]
    np.testing.assert_allclose(basis.evaluate_terms(terms, x), expected)


def test_subtracting_hinges_clips_the_signal():
    x = np.linspace(-3, 3, 25)
    np.testing.assert_allclose(x - basis.evaluate_terms(basis.make_hinge_terms([-1, 2]), x).sum(0), np.clip(x, -1, 2))
    z = x * np.exp(0.7j)
    np.testing.assert_allclose(
        z - basis.evaluate_terms(basis.make_hinge_terms([1]), z)[0], x.clip(-1, 1) * np.exp(0.7j)
    )


def test_decoding_restores_terms_and_rejects_invalid_powers():
    terms = (basis.CONJUGATE, *basis.make_envelope_terms([2], [-1]), *basis.make_hinge_terms([-0.5]))
    assert basis.decode_terms("terms", basis.encode_terms(terms)) == terms
    with pytest.raises(WidrowError, match="each power in terms"):
        basis.decode_terms("terms", basis.encode_terms([basis.Term(power=99)]))

"""A cheap test of whether the residual of a linear path is correlated with nonlinear terms of a reference.

It is a score test whose variance is estimated as by White (Econometrica 48(4), 1980), so that neither an impulsive
signal nor a drifting path passes for distortion.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from widrow.basis.terms import CONJUGATE, Term, evaluate_terms, make_envelope_terms
from widrow.kernels import stream
from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.nonlinear.excerpts import read_excerpt, select_excerpt, standardize_rows
from widrow.tasks.cancellation.spectra import abs_squared, to_single
from widrow.validation import Array

MIN_SAMPLE_COUNT = 512
MAX_CURVE_COUNT = 3  # for each channel

_ODD_TERM, _EVEN_TERM = Term(envelope_power=1), Term(power=0, envelope_power=1)
_REAL_TERMS = (_ODD_TERM, _EVEN_TERM)
_COMPLEX_TERMS = (*_REAL_TERMS, CONJUGATE, Term(power=2), *make_envelope_terms((2,), (-1, 1)))
_REAL_EXCERPT_SAMPLES = 4096
_COMPLEX_EXCERPT_SAMPLES = 16_384  # weaker distortion is accepted in complex signals
_LAG_COUNT = 12
_LEADING_LAG_COUNT = 3  # of those, before the path's strongest tap
_PREDICTOR_ORDER = 4  # of the filter that whitens a term, and that removes its linear part
_RIDGE_FRACTION = 1e-6  # of the excerpt's energy
_TINY = np.finfo(np.float32).tiny
_CLIP_RATIO = 2.0  # of the largest magnitude that the residual keeps, to its mean magnitude
_MIN_ENERGY_FRACTION = 0.05  # of the interference, for a reference to be tested
_MIN_CHI_SQUARE = 30.0  # for one term and lag; by chance about once in a million channels
_CHI_SQUARE_PER_TERM = 10.0  # added to that for each further term, when their evidence is summed


class Suspect(NamedTuple):
    """A reference that appears to be distorted, with the term and the lag that show it best."""

    reference_index: int
    term: Term
    lag: int


class FitRequest(NamedTuple):
    path: Path  # the first estimate, in the signals' units
    suspects: list[Suspect]  # the references that may have a curve
    carrier_offset: float = 0  # in cycles per sample
    is_forced: bool = False  # whether to return curves whatever their evidence
    is_causal: bool = False
    may_lead: bool = False  # whether a causal curve may read ahead, by part of the path's delay


class _Probe(NamedTuple):
    """The whitened nonlinear part of each term of one reference, of shape (terms, samples)."""

    start: int
    innovations: Array
    powers: Array


class DistortionScreen:
    """Tests any number of channels against `references`, which have a row for each. They share the probes."""

    def __init__(self, references: Array) -> None:
        self.references = references
        is_complex = references.dtype.kind == "c"
        self._terms = _COMPLEX_TERMS if is_complex else _REAL_TERMS
        self._length = _COMPLEX_EXCERPT_SAMPLES if is_complex else _REAL_EXCERPT_SAMPLES
        self._probes: dict[int, _Probe] = {}

    def find_suspects(
        self, primary: Array, interference: Array | None, path: Path, *, is_forced: bool = False
    ) -> list[Suspect]:
        """Return the references whose terms predict `primary - interference`; if `is_forced`, all that were tested.

        `path` gave that `interference`, which is None if it has been subtracted. In `primary`, NaN marks a gap.
        """
        suspects = []
        for index in select_strongest_references(path):
            peak = path.delay + int(np.abs(path.weights[-1, :, index]).argmax()) if path.taps else 0
            first_lag = peak - _LEADING_LAG_COUNT
            if (probe := self._probes.get(index)) is None:
                probe = self._probes[index] = self._make_probe(self.references[index])
            chi_squares, valid_fraction = _test_probe(primary, interference, probe, first_lag)
            if valid_fraction < 0.5:  # the shared excerpt is in a gap of this channel
                is_gap = np.isnan(read_excerpt(primary, peak, peak + self.references.shape[1]))
                probe = self._make_probe(np.where(is_gap, np.nan, self.references[index]))
                chi_squares, _ = _test_probe(primary, interference, probe, first_lag)
            term_index, lag_index = divmod(int(chi_squares.argmax()), _LAG_COUNT)
            if is_forced or _is_significant(chi_squares.max(axis=1).tolist()):
                suspects.append(Suspect(index, self._terms[term_index], first_lag + lag_index))
        return suspects

    def _make_probe(self, reference: Array) -> _Probe:
        rows, order = select_excerpt(reference, self._length), _PREDICTOR_ORDER
        x = standardize_rows(reference[rows])[0]
        linear_lags = sliding_window_view(np.nan_to_num(x), 2 * order + 1).T
        innovations = []
        for values in np.nan_to_num(standardize_rows(evaluate_terms(self._terms, x))[0]):
            lags = sliding_window_view(values[:-order], order + 1).T
            regressors = np.concatenate([linear_lags, lags[:-1]])
            gram = regressors.conj() @ regressors.T + _RIDGE_FRACTION * len(x) * np.eye(len(regressors))
            innovations.append(lags[-1] - np.linalg.solve(gram, regressors.conj() @ lags[-1]) @ regressors)
        single = to_single(np.array(innovations))
        return _Probe(rows.start + order, single, abs_squared(single))


def select_strongest_references(path: Path) -> list[int]:
    """Return the indices of the references that contribute most to `path`; the first ones if it has no taps."""
    energies = path.energies.tolist()
    threshold = _MIN_ENERGY_FRACTION * sum(energies)
    indices = sorted(range(len(energies)), key=lambda index: -energies[index])[:MAX_CURVE_COUNT]
    return [index for index in indices if energies[index] >= threshold]


def _is_significant(chi_squares: list[float]) -> bool:
    """Return whether the statistics of the terms show distortion, singly or together."""
    return max(*chi_squares, sum(chi_squares) - _CHI_SQUARE_PER_TERM * (len(chi_squares) - 1)) > _MIN_CHI_SQUARE


def _test_probe(primary: Array, interference: Array | None, probe: _Probe, first_lag: int) -> tuple[Array, float]:
    """Return the statistic of each term and lag, and the fraction of the residual's samples that are usable."""
    start = probe.start + first_lag - 1
    residual = np.zeros(probe.innovations.shape[1] + _LAG_COUNT, probe.innovations.dtype)
    rows = slice(max(start, 0), max(min(start + len(residual), len(primary)), 0))
    inside = residual[max(-start, 0) :][: len(primary[rows])]
    np.subtract(primary[rows], 0 if interference is None else interference[rows], out=inside)
    chi_squares = np.empty((len(probe.innovations), _LAG_COUNT))
    valid_count = _fill_chi_squares(residual, probe.innovations, probe.powers, chi_squares)
    return (2 if residual.dtype.kind == "c" else 1) * chi_squares, valid_count / len(residual)


@kernel
def _fill_chi_squares(residual: Array, innovations: Array, powers: Array, chi_squares: Array) -> int:
    """Test `residual`, whitened to first order and clipped, at each lag. Return its number of usable samples."""
    zero, length = residual.dtype.type(0), len(residual) - 1
    valid_count, energy, correlation = 0, _TINY, zero
    for n in range(len(residual)):
        is_valid = stream.abs_squared(residual[n]) > 0
        residual[n] = residual[n] if is_valid else zero
        valid_count += is_valid
        energy += stream.abs_squared(residual[n])
    later = residual[1:]
    for n in range(length):
        correlation += residual[n].conjugate() * later[n]
    coefficient = residual.dtype.type(correlation / energy)
    whitened, magnitudes, magnitude_sum = np.empty(length, residual.dtype), np.empty(length, np.float32), _TINY
    for n in range(length):
        whitened[n] = later[n] - coefficient * residual[n]
        magnitudes[n] = math.sqrt(stream.abs_squared(whitened[n]))
        magnitude_sum += magnitudes[n]
    limit, residual_powers = np.float32(_CLIP_RATIO * magnitude_sum / length) + _TINY, np.empty(length, np.float32)
    for n in range(length):
        whitened[n] *= np.float32(1) / max(magnitudes[n], limit)
        residual_powers[n] = stream.abs_squared(whitened[n])
    for term in range(len(chi_squares)):
        for lag in range(_LAG_COUNT):
            score, variance = zero, _TINY
            for n in range(innovations.shape[1]):
                score += innovations[term, n].conjugate() * whitened[np.uint64(n + lag)]
                variance += powers[term, n] * residual_powers[np.uint64(n + lag)]
            chi_squares[term, lag] = stream.abs_squared(score) / variance
    return valid_count

"""A sparse polynomial of delayed inputs: a generalised memory polynomial if complex, else a Volterra series."""

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from widrow.basis import terms as basis
from widrow.tasks.identification import evidence
from widrow.tasks.identification.nonlinear.curve import Normalization
from widrow.tasks.identification.nonlinear.subset import solve_best_subset
from widrow.tasks.identification.normal_equations import NormalEquations, NormalizedSignal, build_normal_equations
from widrow.tasks.identification.response import Response
from widrow.validation import Array

_MEMORY_TAPS = 10  # of each term
_TAPS_BEFORE_PEAK = 3
_MAX_LINEAR_SHIFTS = 4  # shifted copies of the linear term on either side, each covering _MEMORY_TAPS lags
_MAX_RELATIVE_LAG_SAMPLES = 3  # between the factors of a product
_MIN_SAMPLE_COUNT = 100
_CHUNK_SAMPLES = 2**14


class Factor(NamedTuple):
    """A basis function of one input, delayed by `lag` samples."""

    channel: int
    term: basis.Term = basis.LINEAR
    lag: int = 0

    def format_powers(self) -> list[str]:
        """Return text such as ["u1[n]", "abs(u1[n-1])**2"], in which u1 is the first normalised input."""
        term = self.term
        sample, envelope = (
            f"u{self.channel + 1}[n{-lag:+}]" if lag else f"u{self.channel + 1}[n]"
            for lag in (self.lag, self.lag + term.envelope_lag)
        )
        powers = {sample: term.power, f"conj({sample})": term.conjugate_power, f"abs({envelope})": term.envelope_power}
        return [text if power == 1 else f"{text}**{power}" for text, power in powers.items() if power]


type Product = tuple[Factor, ...]


class ExpandedSignal:
    """Reads segments of the `products` of normalised `inputs` (channels, samples), which are `fill` beyond the ends."""

    def __init__(self, inputs: Array, products: tuple[Product, ...], fill: Any = np.nan) -> None:
        self.inputs, self.products, self.fill = inputs, products, fill
        self.channel_count, self.dtype = len(products), inputs.dtype
        self.factors = sorted({factor for product in products for factor in product})
        self.margin = max((abs(factor.lag) + abs(factor.term.envelope_lag) for factor in self.factors), default=0)

    def read_segment(self, start: int, stop: int) -> Array:
        """Return the products, with shape (products, stop - start)."""
        first, length = start - self.margin, stop - start
        inputs = np.full((len(self.inputs), length + 2 * self.margin), self.fill, self.dtype)
        available = self.inputs[:, max(first, 0) : max(stop + self.margin, 0)]
        inputs[:, max(-first, 0) : max(-first, 0) + available.shape[1]] = available
        values = {}
        for channel, signal in enumerate(inputs):
            terms = list({factor.term for factor in self.factors if factor.channel == channel})
            values[channel] = dict(zip(terms, basis.evaluate_terms(terms, signal), strict=True))
        rows = np.empty((self.channel_count, length), self.dtype)
        for row, product in zip(rows, self.products, strict=True):
            row[:], *others = (values[channel][term][self.margin - lag :][:length] for channel, term, lag in product)
            for other in others:
                row *= other
        return rows


class Polynomial(NamedTuple):
    """A sum of FIR filters, each of one product of the normalised inputs."""

    normalizations: tuple[Normalization, ...]
    products: tuple[Product, ...]
    weights: Array  # shape (taps, products), starting at `delay`
    delay: int  # negative if later samples are used
    bias: Any

    @property
    def lookahead(self) -> int:
        """The number of later input samples that the output depends on."""
        first_lags = self.delay + (self.weights != 0).argmax(axis=0)
        offsets = [min(lag + min(term.envelope_lag, 0) for _, term, lag in product) for product in self.products]
        return -int(np.min(first_lags + offsets, initial=0))

    @property
    def is_linear(self) -> bool:
        return all(len(product) == 1 and product[0].term == basis.LINEAR for product in self.products)

    def format_products(self) -> list[str]:
        return [" * ".join(text for factor in product for text in factor.format_powers()) for product in self.products]

    def filter_inputs(self, x: Array, initial_input: Array) -> Array:
        """Return the output for the columns `x`, which equal `initial_input` beyond both ends. NaN propagates."""
        inputs, fill = (_normalize_inputs(self.normalizations, values) for values in (x, initial_input[None]))
        expanded = ExpandedSignal(inputs, self.products, fill)
        output, taps = np.full(len(x), self.bias, self.weights.dtype), len(self.weights)
        for start in range(0, len(x), _CHUNK_SAMPLES):
            chunk = output[start : start + _CHUNK_SAMPLES]
            rows = expanded.read_segment(start - self.delay - taps + 1, start + len(chunk) - self.delay)
            for offset, partial_sum in enumerate(self.weights[::-1] @ rows):
                chunk += partial_sum[offset : offset + len(chunk)]
        return output


def _normalize_inputs(normalizations: tuple[Normalization, ...], x: Array) -> Array:
    return np.array([each.normalize_signal(column) for each, column in zip(normalizations, x.T, strict=True)])


def fit_polynomial(
    x: Array, residual: Array, response: Response, min_lag: float
) -> tuple[Polynomial, Polynomial] | None:
    """Model the `residual` of the linear `response` from the lags of `x` that are at least `min_lag`.

    Return a fit without the held-out segments and a fit to all samples, or None if gaps leave too few.
    """
    normalizations = tuple(map(Normalization.from_signal, x.T))
    powers = np.abs(response.compute_impulse_response() * [each.scale for each in normalizations]).sum(axis=1)
    delay = int(max(response.delay + int(powers.argmax()) - _TAPS_BEFORE_PEAK, min_lag))
    # The linear term is fitted again, since the products are correlated with it.
    first_shift = max(math.floor((response.delay - _TAPS_BEFORE_PEAK * 2 - delay) / _MEMORY_TAPS), -_MAX_LINEAR_SHIFTS)
    last_shift = min((response.delay + len(powers) - delay) // _MEMORY_TAPS + 1, _MAX_LINEAR_SHIFTS)
    shifts = sorted({int(max(_MEMORY_TAPS * index, min_lag - delay)) for index in range(first_shift, last_shift + 1)})
    linear = [(Factor(channel, lag=shift),) for channel in range(x.shape[1]) for shift in shifts]
    nonlinear = (
        _list_complex_products(x.shape[1], delay - min_lag) if x.dtype.kind == "c" else _list_real_products(x.shape[1])
    )
    expanded = ExpandedSignal(_normalize_inputs(normalizations, x), (*linear, *nonlinear))
    target = NormalizedSignal(residual[:, None], x.dtype.type)
    segments = evidence.split_segments(0, len(x))
    held_out = segments[evidence.HELD_OUT_SEGMENTS]
    training = zip([0] + [stop for _, stop in held_out[:-1]], [start for start, _ in held_out], strict=True)
    equations = build_normal_equations(expanded, target, training, delay, _MEMORY_TAPS)
    if equations.sample_count < _MIN_SAMPLE_COUNT:
        return None

    def solve_polynomial() -> Polynomial:
        weights, bias = _solve_centered(equations)
        weights = weights.reshape(-1, _MEMORY_TAPS).T * target.scales[0]
        is_used = weights.any(axis=0)
        products = tuple(itertools.compress(expanded.products, is_used))
        return Polynomial(
            normalizations, products, weights[:, is_used], delay, bias * target.scales[0] + target.means[0]
        )

    validation_fit = solve_polynomial()
    equations.merge_sums(build_normal_equations(expanded, target, held_out, delay, _MEMORY_TAPS))
    return validation_fit, solve_polynomial()


def _solve_centered(equations: NormalEquations) -> tuple[Array, Any]:
    """Return the sparse weights and the bias."""
    means = equations.input_sums / equations.sample_count
    gram = equations.gram - np.outer(means.conj(), equations.input_sums)
    cross_covariance = equations.cross_correlation - means.conj() * equations.desired_sum
    weights = solve_best_subset(gram, cross_covariance, equations.centered_energy, equations.sample_count)
    return weights, equations.desired_sum / equations.sample_count - means @ weights


def _list_complex_products(channel_count: int, max_lead: float) -> list[Product]:
    """Return the image, and each input times powers of an envelope that leads it by at most `max_lead` samples."""
    envelope_lags = [lag for lag in (-2, -1, 1, 2) if -lag <= max_lead]
    terms = (
        basis.CONJUGATE,
        *basis.make_envelope_terms((1, 2, 3, 4, 6)),
        *basis.make_envelope_terms((1, 2, 3), envelope_lags),
    )
    power = basis.Term(power=0, envelope_power=2)
    products: list[Product] = [(Factor(channel, term),) for channel in range(channel_count) for term in terms]
    return products + [(Factor(i), Factor(j, power)) for i, j in itertools.permutations(range(channel_count), 2)]


def _list_real_products(channel_count: int) -> list[Product]:
    """Return powers, quadratic and cubic products of nearby samples, and products of two inputs."""
    lags = range(_MAX_RELATIVE_LAG_SAMPLES + 1)
    lag_sets = [(0, *others) for count in (1, 2) for others in itertools.combinations_with_replacement(lags, count)]
    products: list[Product] = []
    for channel in range(channel_count):
        products += [tuple(Factor(channel, lag=lag) for lag in lag_set) for lag_set in lag_sets]
        products += [(Factor(channel, term),) for term in basis.make_power_terms((4, 5))]
    return products + [(Factor(i), Factor(j)) for i, j in itertools.combinations(range(channel_count), 2)]

"""The adaptive Volterra filter."""

import bisect
import functools
import itertools
import math
from typing import Any, Unpack

import numpy as np

from widrow.basis.volterra import Product, build_factor_table, compute_volterra_products, iter_volterra_terms
from widrow.errors import WidrowError
from widrow.filters.nonlinear import ExpandingRunner, NonlinearFilter
from widrow.filters.runner import FilterDesign
from widrow.filters.settings import FilterOptions, Setting
from widrow.validation import Array, DType, validate_bool, validate_integer

_MAX_ORDER = 9
_MAX_PRODUCT = 1e300
_MAX_DEFAULT_TERM_COUNT = 200  # the default `spread` is the largest that stays within this
_TERM_CACHE_SIZE = 16


@functools.lru_cache(_TERM_CACHE_SIZE)
def _list_terms(delay_bytes: bytes, order: int, spread: int | None, baseband: bool, max_count: int) -> list[Product]:
    """Return the terms for a delay line whose entries have these delays; `max_count + 1` if there are more."""
    delays = np.frombuffer(delay_bytes, np.int64)

    def list_first_terms(spread: int, count: int) -> list[Product]:
        return list(itertools.islice(iter_volterra_terms(delays, order, spread, baseband=baseband), count))

    if spread is None:
        spread = bisect.bisect_right(
            range(1, np.ptp(delays) + 1),
            _MAX_DEFAULT_TERM_COUNT,
            key=lambda candidate: len(list_first_terms(candidate, _MAX_DEFAULT_TERM_COUNT + 1)),
        )
    return list_first_terms(spread, max_count + 1)


class _VolterraRunner(ExpandingRunner):
    factor_table: Array

    def compute_terms(self, rows: Array) -> Array:
        # An infinite product would count as a gap. A finite one overflows in the kernel, which reports it.
        max_magnitude = _MAX_PRODUCT ** (1 / len(self.factor_table))
        rows = np.where(np.isfinite(rows) & (np.abs(rows) > max_magnitude), max_magnitude, rows)
        return compute_volterra_products(rows.reshape(len(rows), -1), self.factor_table)


class Volterra(NonlinearFilter):
    """A polynomial filter: `RLS` on the delayed samples and their products.

    `weights` has a row for each of `terms`, and `impulse_response` is its linear part. The cost per sample is the
    square of the number of terms. See Mathews (1991), "Adaptive polynomial filters".

    Parameters
    ----------
    taps
        The number of delays. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    order
        The largest number of factors in a product, from 1 to 9.
    spread
        The largest difference between the delays in a product, in samples; 0 keeps only the powers of each sample.
        By default it is the largest that gives at most 200 terms, or 0 if none does.
    baseband
        For the complex envelope of a radio signal: use only the odd degrees, with conjugated factors as in
        `x[n] * x[n - 1] * conj(x[n - 2])`.
    forgetting, delta, safeguards
        As for `RLS`. The default memory is 1,000 samples, or 16 for each term of one input if that is more.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal(500)
    >>> volterra = Volterra(2, order=2)
    >>> output, error = volterra.adapt(x, x + 0.5 * x * np.append(0, x[:-1]))
    >>> {term: round(float(w), 2) for term, w in zip(volterra.terms, volterra.weights) if abs(w) > 0.01}
    {(0,): 1.0, (0, 1): 0.5}
    """

    order = Setting(lambda order: validate_integer("order", order, 1, _MAX_ORDER))
    spread = Setting(lambda spread: None if spread is None else validate_integer("spread", spread, 0, 2**31))
    baseband = Setting(lambda baseband: validate_bool("baseband", baseband))

    def __init__(
        self,
        taps: int | None = None,
        order: int = 3,
        *,
        spread: int | None = None,
        baseband: bool = False,
        forgetting: float | None = None,
        delta: float | None = None,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, forgetting, delta=delta, safeguards=safeguards, **options)
        self.order = order
        self.spread = spread
        self.baseband = baseband
        self._fit_defaults_to_terms(forgetting)

    @property
    def terms(self) -> list[tuple[Any, ...]]:
        """The factors of each weight's term: their delays, or (delay, column) pairs if `x` has columns."""
        input_shape = self._runner.input_shape if self._runner else ()
        delays = self._delays.tolist()
        factors = list(itertools.product(delays, range(input_shape[0]))) if input_shape else delays
        terms = self._get_terms(math.prod(input_shape))
        return [tuple(factors[index % len(factors)] for index in term) for term in terms]

    def _get_terms(self, channel_count: int) -> list[Product]:
        delay_bytes = self._delays.repeat(channel_count).tobytes()
        terms = _list_terms(delay_bytes, self.order, self.spread, self.baseband, self.MOST_WEIGHTS)
        if len(terms) > self.MOST_WEIGHTS:
            raise WidrowError(
                f"Volterra takes at most {self.MOST_WEIGHTS:,} terms, but order={self.order} and spread={self.spread} "
                f"give more for {self.taps * channel_count:,} delayed samples; reduce taps, order or spread"
            )
        return terms

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        return f"use safeguards=True, and keep d and x ** {self.order} below 1e150 in magnitude", None

    def _count_terms(self, channel_count: int) -> int:
        return len(self._get_terms(channel_count))

    def _instantiate_runner(
        self, design: FilterDesign, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> ExpandingRunner:
        runner = _VolterraRunner(design, dtype, input_shape, output_shape, self._delays)
        channel_count = math.prod(input_shape)
        runner.factor_table = build_factor_table(self._get_terms(channel_count), self.taps * channel_count)
        return runner

"""Benchmark cases and their baselines."""

from collections.abc import Callable
from typing import Any, NamedTuple

Call = Callable[..., Any]

MAX_COMPETITOR_TIME_RATIO = 1.0
MAX_WRAPPER_TIME_RATIO = 1.2


class Baseline(NamedTuple):
    """The call that a case is compared with. A slow one runs on at most `max_size`, and its time is extrapolated."""

    kind: str
    max_time_ratio: float | None  # widrow's time divided by the baseline's
    name: str
    call: Call
    max_size: int | None


def make_competitor(name: str, call: Call, max_size: int | None = None) -> Baseline:
    """Return a baseline in which another library performs the same computation."""
    return Baseline("competitor", MAX_COMPETITOR_TIME_RATIO, name, call, max_size)


def make_wrapped_call(name: str, call: Call) -> Baseline:
    """Return a baseline that is the underlying call of a widrow wrapper."""
    return Baseline("wrapped call", MAX_WRAPPER_TIME_RATIO, name, call, None)


def make_proxy(name: str, call: Call, max_size: int | None = None) -> Baseline:
    """Return a baseline that performs a similar computation, for cases with no equivalent."""
    return Baseline("proxy", None, name, call, max_size)


class BenchmarkCase(NamedTuple):
    """`make_inputs(size)` returns the arguments of both `call` and the baseline's call. They must be picklable."""

    name: str  # the first word is the public name that it covers
    make_inputs: Callable[[int], tuple[Any, ...]]
    sizes: tuple[int, ...]  # small, then large
    call: Call
    baseline: Baseline

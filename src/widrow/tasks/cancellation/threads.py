"""Running independent channels on all cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import cast

from threadpoolctl import ThreadpoolController

from widrow.cpu import get_available_cpu_count

_THREADPOOL_CONTROLLER = ThreadpoolController()


def limit_blas_threads() -> AbstractContextManager[object]:
    """Return a context in which BLAS has one thread. The canceller's matrix products are too small for more."""
    return cast("AbstractContextManager[object]", _THREADPOOL_CONTROLLER.limit(limits=1, user_api="blas"))


def map_on_threads[Item, Output](function: Callable[[Item], Output], items: Sequence[Item]) -> list[Output]:
    """Return `function` of each item. After an exception, such as Ctrl-C, the remaining items are skipped."""
    if len(items) == 1:
        return [function(items[0])]
    pool = ThreadPoolExecutor(get_available_cpu_count())
    try:
        return list(pool.map(function, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)

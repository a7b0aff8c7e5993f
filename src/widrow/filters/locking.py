"""Mutual exclusion for filters, whose kernels release the GIL and index their state without bounds checks."""

import functools
from collections.abc import Callable
from threading import RLock
from typing import Concatenate, Protocol


class _Lockable(Protocol):
    _lock: RLock


def hold_lock[S: _Lockable, **P, R](method: Callable[Concatenate[S, P], R]) -> Callable[Concatenate[S, P], R]:
    """Make `method` hold its instance's lock. This adds a call, so per-sample methods take the lock themselves."""

    @functools.wraps(method)
    def locked_method(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with self._lock:
            return method(self, *args, **kwargs)

    return locked_method

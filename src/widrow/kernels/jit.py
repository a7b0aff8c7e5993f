"""Decorators that compile kernels with Numba and cache them on disk."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn, cast

import numba
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import register_jitable

from widrow.errors import WidrowError

# Full fast-math assumes that NaN never occurs, and would remove the checks for missing samples.
_ORDERED_FASTMATH = {"contract", "nsz"}
_REASSOCIATING_FASTMATH = _ORDERED_FASTMATH | {"reassoc", "arcp"}

logger = logging.getLogger("widrow.compile")


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Mark `function` for inlining into kernels. Sums are evaluated in source order."""
    return cast(Function, register_jitable(forceinline=True, fastmath=_ORDERED_FASTMATH, error_model="numpy")(function))


def vectorized[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `inline`, but allow reassociation, so that the compiler can vectorise scalar loops."""
    return cast(
        Function, register_jitable(forceinline=True, fastmath=_REASSOCIATING_FASTMATH, error_model="numpy")(function)
    )


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large or frequently called function once, instead of inlining it into each calling kernel."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False, "error_model": "numpy"}
    return cast(Function, numba.njit(function, fastmath=_ORDERED_FASTMATH | {"reassoc"}, **options))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    """Define a function that emits LLVM IR: `definition` maps argument types to (signature, code generator)."""
    return cast(Callable[..., Any], numba_intrinsic(prefer_literal=True)(definition))


def kernel[Function: Callable[..., Any]](function: Function, variant: str = "") -> Function:
    """Make `function` callable from Python: compiled on first use, cached on disk, and run without the GIL.

    For a closure, `variant` must identify every captured value, because captured values are not otherwise in the cache
    key. Return only scalars, and write array results to arguments: Ctrl-C corrupts a returned tuple of arrays.
    """
    if numba.config.DISABLE_JIT:
        return cast(Function, _raise_jit_disabled)
    digest = hashlib.sha256((variant + _compute_source_digest()).encode()).hexdigest()[:16]
    function.__qualname__ = f"{function.__name__}_{digest}"
    dispatcher = numba.njit(function, nogil=True, fastmath=_REASSOCIATING_FASTMATH, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # no writable cache directory: compile in each process
        dispatcher._cache = _NameKeyedCache(function)
    return cast(Function, dispatcher)


def compile_entry_point[Function: Callable[..., Any]](function: Function, variant: str, signature: Any) -> Function:
    """Compile a `kernel` now, with no type dispatch. The caller must pass arguments that match `signature`."""
    if numba.config.DISABLE_JIT:
        _raise_jit_disabled()
    return cast(Function, cast(Any, kernel(function, variant)).compile(signature))


def _raise_jit_disabled(*_: object) -> NoReturn:
    raise WidrowError("NUMBA_DISABLE_JIT is set, but widrow's kernels only run compiled; unset that variable")


class _NameKeyedCache(FunctionCache):  # type: ignore[misc]
    """A cache keyed by function name. Numba keys a closure by its pickle, which differs in every process."""

    def _index_key(self, signature: Any, codegen: Any) -> tuple[Any, ...]:
        return signature, codegen.magic_tuple()

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base method first imports the entire compiler, which dominates the time of a short run.
        rtsys.initialize(context)
        try:
            overload = self._load_overload(signature, context)
        except Exception:  # unpickling a corrupt file can raise any exception
            overload = None
            with contextlib.suppress(OSError):
                self.flush()  # saving reads the index, so replace it with an empty one
        if overload is None:
            logger.info("Compiling for this machine; this happens once.")
        return overload

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except Exception as error:  # a full disk, or a corrupt index that cannot be replaced
            logger.debug("The kernel was not cached: %r", error)


@functools.cache
def _compute_source_digest() -> str:
    """Hash all kernel sources. Numba only detects edits to a kernel's own file, not to the functions it inlines."""
    kernels_directory = Path(__file__).parent
    sources = ((path, path.read_bytes()) for path in sorted(kernels_directory.parent.rglob("*.py")))
    kernel_sources = (
        text for path, text in sources if path.is_relative_to(kernels_directory) or b"widrow.kernels.jit" in text
    )
    return hashlib.sha256(b"".join(kernel_sources)).hexdigest()

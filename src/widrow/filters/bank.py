"""Many independent filters in one call, parallelised over SIMD lanes and threads."""

import contextlib
import copy
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from widrow.cpu import get_available_cpu_count
from widrow.errors import DivergenceError, WidrowError
from widrow.filters.base import Filter
from widrow.filters.lms import LMS
from widrow.filters.locking import hold_lock
from widrow.filters.nlms import NLMS
from widrow.filters.runner import Runner
from widrow.filters.validation import mask_desired
from widrow.kernels.filter_bank import MAX_TAP_COUNT, compile_bank_kernel
from widrow.kernels.simd.split_complex import LANES
from widrow.model_state import ModelState
from widrow.validation import (
    Array,
    DType,
    as_numeric_array,
    as_signal,
    get_working_dtype,
    promote_to_complex_like,
    validate_integer,
)

_MAX_ELEMENTS_PER_CALL = 2**20  # a few milliseconds, so that Ctrl-C takes effect promptly
_MIN_ELEMENTS_PER_THREAD = 2**16


class Bank:
    """Independent filters, each with one input and one output: many channels, trials or step sizes at once.

    Each gives the same result as it would separately, to rounding. Any mixture of filters runs on multiple threads.
    Real `LMS` or `NLMS` filters of equal length up to 64, with no leak, shape, bias or recording, also use SIMD lanes.

    Parameters
    ----------
    filters
        These are copied, so `[widrow.NLMS(16)] * 64` makes 64 filters. `bank[k]` is the k-th copy.
    threads
        The maximum number of threads; by default, one for each processor.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal(500)
    >>> bank = Bank(NLMS(2, mu) for mu in (0, 0.5))
    >>> output, error = bank.adapt(x, np.convolve(x, [1, 0.5])[:500])
    >>> bank.weights.round(3).tolist()
    [[0.0, 1.0], [0.0, 0.5]]
    """

    def __init__(self, filters: Iterable[Filter], *, threads: int | None = None) -> None:
        members = list(filters) if isinstance(filters, Iterable) else []
        if not (members and all(isinstance(member, Filter) for member in members)):
            raise WidrowError("filters must be a list of filters, such as [widrow.NLMS(16)] * 64")
        self._lock = threading.RLock()
        self._filters = [copy.copy(member) for member in members]
        self.threads = None if threads is None else validate_integer("threads", threads, 1)

    @hold_lock
    def adapt(self, x: ArrayLike, d: ArrayLike, learn: ArrayLike | None = None) -> tuple[Array, Array]:
        """Run `Filter.adapt` on every filter. `x` and `d` each have a column per filter, or are one shared signal."""
        x, d = self._broadcast_columns("x", x), self._broadcast_columns("d", d)
        if len(x) != len(d):
            raise WidrowError(f"x has {len(x)} samples and d has {len(d)}; they must match, with time along axis 0")
        if learn is not None:
            output = self.adapt(x, mask_desired(d, learn))[0]
            return output, d - output
        dtype = get_working_dtype(x.dtype, d.dtype)
        runners = [
            member._ensure_runner(member._promote_dtype_for_range(x[:, k], dtype), (), ())
            for k, member in enumerate(self)
        ]
        results = np.empty(
            (2, *d.shape), promote_to_complex_like(dtype, np.result_type(*{runner.dtype for runner in runners}))
        )
        with _roll_back_on_error(runners):
            self._run_filters(x, d, results)
        return results[0], results[1]

    @hold_lock
    def update(self, x: ArrayLike, d: ArrayLike) -> tuple[Array, Array]:
        """Run `adapt` on one sample."""
        x, d = as_numeric_array("x", x), as_numeric_array("d", d)
        runners = [member._runner for member in self]
        is_real = "c" not in x.dtype.kind + d.dtype.kind
        if x.shape == d.shape == (len(self),) and all(
            runner and (is_real or runner.dtype.kind == "c") for runner in runners
        ):
            # On divergence, `adapt` below diverges again and reports the index of the filter.
            with contextlib.suppress(DivergenceError), _roll_back_on_error(cast(list[Runner], runners)):
                rows = np.array(list(map(Filter.update, self._filters, x.tolist(), d.tolist(), strict=True)))
                output, error = rows.T.astype(
                    promote_to_complex_like(get_working_dtype(x.dtype, d.dtype), rows.dtype), order="C"
                )
                return output, error
        output, error = self.adapt(x[np.newaxis], d[np.newaxis])
        return output[0], error[0]

    def apply(self, x: ArrayLike) -> Array:
        """Filter `x` with the current weights and zero initial conditions."""
        return np.column_stack(
            [member.apply(column) for member, column in zip(self, self._broadcast_columns("x", x).T, strict=True)]
        )

    @hold_lock
    def reset(self) -> None:
        """Reset every filter."""
        for member in self:
            member.reset()

    @property
    def weights(self) -> Array:
        """The weights, with a column for each filter; shorter filters are padded with zeros."""
        columns = [member.weights for member in self]
        row_count = max(map(len, columns))
        weights = np.column_stack([np.pad(column, (0, row_count - len(column))) for column in columns])
        weights.flags.writeable = False
        return weights

    def __len__(self) -> int:
        return len(self._filters)

    def __iter__(self) -> Iterator[Filter]:
        return iter(self._filters)

    def __getitem__(self, index: int) -> Filter:
        return self._filters[index]

    def __repr__(self) -> str:
        suffix = f", and {len(self) - 1} more" if len(self) > 1 else ""
        return f"Bank([{self[0]!r}{suffix}])"

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(type(self), threads=self.threads), (self._filters,)

    def _export_state(self) -> ModelState:
        return ModelState({"filters": list(self._filters), "threads": self.threads}, {})

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        return cls(**state.params)

    def _broadcast_columns(self, name: str, values: ArrayLike) -> Array:
        signal = as_signal(name, values)
        if signal.shape[1:] not in ((), (1,), (len(self),)):
            raise WidrowError(
                f"{name} has {signal.shape[1]} columns; pass 1 column, or one for each of {len(self)} filters"
            )
        return np.broadcast_to(signal if signal.ndim == 2 else signal[:, np.newaxis], (len(signal), len(self)))

    def _run_filters(self, x: Array, d: Array, results: Array) -> None:
        thread_count = 1 + d.size // _MIN_ELEMENTS_PER_THREAD
        if thread_count > 1:  # counting the CPUs needs an import, which would slow a short call
            thread_count = min(thread_count, self.threads or get_available_cpu_count())
        vector_count = len(self) // LANES if self._can_use_simd(results.dtype) else 0
        # In double precision the SIMD kernel is memory-bound, so threads that share rows would be slower.
        simd_thread_count = thread_count if results.dtype == np.float32 else 1
        group_starts = [
            indices * LANES for indices in np.array_split(np.arange(vector_count), simd_thread_count) if len(indices)
        ]
        groups = [range(indices[0], indices[-1] + LANES) for indices in group_starts]
        rows_per_call = max(1, _MAX_ELEMENTS_PER_CALL // len(self))
        with ThreadPoolExecutor(thread_count) as pool:
            for start in range(0, len(d), rows_per_call):
                signals = [
                    np.ascontiguousarray(signal[start : start + rows_per_call], results.dtype if groups else None)
                    for signal in (x, d)
                ]
                signals += list(results[:, start : start + rows_per_call])
                jobs: list[Callable[[], None]] = [
                    partial(self._run_simd_group, group, start, signals) for group in groups
                ]
                jobs += [
                    partial(self._run_single_filter, k, start, signals) for k in range(vector_count * LANES, len(self))
                ]
                list((pool.map if thread_count > 1 else map)(operator.call, jobs))

    def _can_use_simd(self, dtype: DType) -> bool:
        """Return whether the SIMD kernel can run these filters, one in each lane."""
        first_filter = self[0]
        runners = [cast(Runner, member._runner) for member in self]
        design = runners[0].design
        samples_until_update = runners[0].workspaces[0].header["samples_until_update"]
        return (
            isinstance(first_filter, LMS | NLMS)
            and not (
                first_filter.leak
                or first_filter.shape
                or first_filter._has_bias
                or getattr(first_filter, "momentum", 0)
            )
            and design.layout.max_delay + 1 == first_filter.taps <= MAX_TAP_COUNT
            and design.precision == dtype
            and dtype.kind == "f"
            and all(runner.design.rule is design.rule and runner.dtype == dtype for runner in runners)
            and all(runner.design.layout.max_delay == design.layout.max_delay for runner in runners)
            and all(member.taps == first_filter.taps and not member._record_every for member in self)
            and all(runner.workspaces[0].header["samples_until_update"] == samples_until_update for runner in runners)
        )

    def _run_simd_group(self, group: range, start: int, signals: list[Array]) -> None:
        runners = [cast(Runner, self[k]._runner) for k in group]
        kernel = compile_bank_kernel(runners[0].design.rule, isinstance(self[0], NLMS), runners[0].dtype)
        memories = np.stack([runner.workspaces[0].memory for runner in runners])
        if kernel(memories, *(signal.ravel()[group.start :] for signal in signals), len(self), len(signals[0])):
            for runner, memory in zip(runners, memories, strict=True):
                runner.workspaces[0].memory[:] = memory
        else:  # rerun separately, so that the filter that diverged raises its error
            for k in group:
                self._run_single_filter(k, start, signals)

    def _run_single_filter(self, index: int, start: int, signals: list[Array]) -> None:
        x, d, output, error = (signal[:, index] for signal in signals)
        try:
            output[:], error[:] = self[index].adapt(x, d)
        except DivergenceError as cause:
            divergence_index = start + (cause.sample or 0)
            message = (
                f"filter {index} of the bank, {self[index]!r} diverged at sample {divergence_index}: {cause.remedy}"
            )
            raise DivergenceError(message, divergence_index, cause.safe_mu, cause.remedy) from None


@contextlib.contextmanager
def _roll_back_on_error(runners: list[Runner]) -> Iterator[None]:
    """Restore the state of all `runners` if the enclosed block raises an exception."""
    checkpoints = [runner.create_checkpoint() for runner in runners]
    try:
        yield
    except BaseException:
        for runner, checkpoint in zip(runners, checkpoints, strict=True):
            runner.roll_back(checkpoint)
        raise

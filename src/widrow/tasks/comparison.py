"""Run several filters on the same signals, and compare their convergence, final error and throughput."""

import copy
import math
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from widrow.errors import DivergenceError, WidrowError
from widrow.filters.base import Filter
from widrow.tasks.formatting import replace_unprintable
from widrow.tasks.summaries import Result, as_finite_or_none
from widrow.validation import Array, as_signal

_CURVE_POINT_COUNT = 400
_MIN_WINDOW_SAMPLES = 25
_FINAL_FRACTION = 0.2  # of the finite samples; the final error is measured over them
_SETTLING_MARGIN_DB = 3


@dataclass(frozen=True, eq=False)
class Trial:
    """The result for one filter. Levels are error power in dB relative to the power of the desired signal.

    Attributes
    ----------
    name, filter
        The filter's label, and a copy of the filter in its state at the end of the run.
    curve_db
        The level in each of the comparison's windows.
    final_db
        The level over the last fifth of the run.
    settled
        The number of samples until the level is within 3 dB of `final_db`.
    samples_per_second
        Throughput by CPU time, excluding compilation.
    failure
        The error message if the filter diverged; the metrics are then NaN.
    """

    name: str
    filter: Filter
    curve_db: Array = field(repr=False)
    final_db: float = math.nan
    settled: float = math.nan
    samples_per_second: float = math.nan
    failure: str | None = None


@dataclass(frozen=True, repr=False, eq=False)
class Comparison(Result):
    """The result of `compare`. Print it for a table, plot it with `widrow.plot`, or index it by name or position.

    Attributes
    ----------
    trials
        For each filter its `.name`, `.filter`, `.curve_db`, `.final_db`, `.settled`, `.samples_per_second`
        and `.failure`.
    times
        The sample index at the end of each window of the curves.
    """

    trials: tuple[Trial, ...]
    times: Array

    def __getitem__(self, key: int | str) -> Trial:
        return {trial.name: trial for trial in self.trials}[key] if isinstance(key, str) else self.trials[key]

    @property
    def best(self) -> Trial:
        """The trial with the lowest final error."""
        return min(self.trials, key=lambda trial: math.inf if trial.failure else trial.final_db)

    def text(self) -> str:
        """Return a table of each filter's final error, settling time and throughput; `print` shows the same text."""
        names = [replace_unprintable(trial.name) for trial in self.trials]
        width = max(map(len, [*names, "Filter"]))
        lines = [f"{'Filter':{width}}  Final error (dB)  Samples to settle  Million samples/s"]
        for name, trial in zip(names, self.trials, strict=True):
            metrics = f"{trial.final_db:16.1f}  {trial.settled:17,.0f}  {trial.samples_per_second / 1e6:17.2f}"
            lines.append(f"{name:{width}}  {trial.failure or metrics}")
        return "\n".join(lines)

    def as_dict(self) -> dict[str, Any]:
        """Return the table as JSON-serialisable data. The metrics of a filter that diverged are None."""
        trials = [
            {"name": trial.name, "failure": trial.failure}
            | {name: as_finite_or_none(getattr(trial, name)) for name in ("final_db", "settled", "samples_per_second")}
            for trial in self.trials
        ]
        return {"samples": int(self.times[-1]), "trials": trials}


def compare(filters: Iterable[Filter] | Mapping[str, Filter], x: ArrayLike, d: ArrayLike) -> Comparison:
    """Run a copy of each filter on the same signals. Divergence is reported, and does not stop the other filters.

    Parameters
    ----------
    filters
        A list of filters, or a dictionary of filters by name.
    x, d
        The input and the desired signal, as for `Filter.adapt`.

    Returns
    -------
    Comparison
        Print it for a table, and `widrow.plot` it for the learning curves.

    Examples
    --------
    >>> import widrow
    >>> x, noise = np.random.default_rng(0).standard_normal((2, 5000))
    >>> compare([widrow.NLMS(4, mu=1), widrow.NLMS(4, mu=0.1)], x, x + 0.1 * noise).best.name
    'NLMS(mu=0.1)'
    """
    candidates = filters.values() if isinstance(filters, Mapping) else filters
    members = list(candidates) if isinstance(candidates, Iterable) else []
    if not (members and all(isinstance(member, Filter) for member in members)):
        raise WidrowError("filters must be a list or a dictionary of filters, such as [widrow.NLMS(8), widrow.RLS(8)]")
    names = list(map(str, filters)) if isinstance(filters, Mapping) else _make_filter_names(members)
    x, d = as_signal("x", x), as_signal("d", d)
    desired_rms = _compute_rms(d)
    if not desired_rms > 0:
        raise WidrowError("d is empty or silent; pass a desired signal with finite, nonzero samples")
    window_length = max(_MIN_WINDOW_SAMPLES, len(d) // _CURVE_POINT_COUNT)
    starts = np.arange(0, max(len(d) - _MIN_WINDOW_SAMPLES, 0) + 1, window_length)
    finite_indices = np.flatnonzero(np.isfinite(d).reshape(len(d), -1).any(axis=1))
    windows = _ErrorWindows(starts, finite_indices[int(len(finite_indices) * (1 - _FINAL_FRACTION))], desired_rms)
    trials = (_run_trial(name, member, x, d, windows) for name, member in zip(names, members, strict=True))
    return Comparison(tuple(trials), np.append(starts[1:], len(d)))


class _ErrorWindows(NamedTuple):
    """The start indices of the learning curve's windows and of the final segment, and the RMS of `d`."""

    starts: Array
    final_start: int
    desired_rms: float

    def compute_levels_db(self, error: Array) -> tuple[Array, float]:
        """Return the error level in each window, and in the final segment."""
        segments = (*np.split(error, self.starts[1:]), error[self.final_start :])
        rms_values = np.array([_compute_rms(segment) for segment in segments])
        levels_db = 20 * np.log10(np.maximum(rms_values / self.desired_rms, 1e-15))
        return levels_db[:-1], float(levels_db[-1])


def _compute_rms(signal: Array) -> float:
    """Return the RMS of the finite samples, or NaN if there are none. SciPy's norm avoids overflow of the squares."""
    is_finite = np.isfinite(signal)
    values = signal.ravel() if is_finite.all() else signal[is_finite]
    values = values.astype(np.result_type(values, float), copy=False)
    return float(linalg.norm(values, check_finite=False)) / math.sqrt(len(values)) if len(values) else math.nan


def _make_filter_names(filters: list[Filter]) -> list[str]:
    """Return each filter's class name, with the options that differ among the filters of that class."""
    names = []
    for member in filters:
        options = [
            {"taps": other.taps} | other._settings for other in [member, *filters] if type(other) is type(member)
        ]
        differing_options = [
            f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
            for key, value in options[0].items()
            if any(not np.array_equal(value, other.get(key, math.nan)) for other in options)
        ]
        names.append(type(member).__name__ + (f"({', '.join(differing_options)})" if differing_options else ""))
    return [
        f"{name} #{names[:index].count(name) + 1}" if names.count(name) > 1 else name
        for index, name in enumerate(names)
    ]


def _run_trial(name: str, prototype: Filter, x: Array, d: Array, windows: _ErrorWindows) -> Trial:
    copy.copy(prototype).adapt(x[:0], d[:0])  # compile before timing
    trial_filter = copy.copy(prototype)
    start_time = time.thread_time()
    try:
        error = trial_filter.adapt(x, d)[1]
    except DivergenceError as divergence:
        reason = f"diverged at sample {divergence.sample}: {trial_filter._get_divergence_remedy(x)[0]}"
        return Trial(name, trial_filter, np.full(len(windows.starts), np.nan), failure=reason)
    seconds = max(time.thread_time() - start_time, 1e-9)
    curve_db, final_db = windows.compute_levels_db(error)
    settling_index = windows.starts[np.argmax(curve_db <= final_db + _SETTLING_MARGIN_DB)]
    return Trial(name, trial_filter, curve_db, final_db, float(settling_index), len(d) / seconds)

"""Cancellation in which each channel has its own references."""

import threading
from collections.abc import Iterator, Sequence

import numpy as np

from widrow.tasks.cancellation.engine import Engine, Finding, Hum, Path
from widrow.tasks.cancellation.sources import SampleSource
from widrow.tasks.cancellation.threads import limit_blas_threads, map_on_threads
from widrow.validation import Array


class SharedSource:
    """A source whose columns several engines read in step. It keeps the last block, so that each is read once."""

    def __init__(self, source: SampleSource) -> None:
        self.source = source
        self._rows, self._block = slice(0), np.empty(0)
        self._lock = threading.Lock()

    def read_rows(self, rows: slice) -> Array:
        with self._lock:
            if rows != self._rows:
                self._rows, self._block = rows, self.source[rows]
            return self._block


class SharedColumns:
    """A `SampleSource` of some columns of a `SharedSource`."""

    def __init__(self, shared: SharedSource, columns: Sequence[int]) -> None:
        self._shared, self._columns = shared, list(columns)
        self.shape, self.dtype = (shared.source.shape[0], len(columns)), shared.source.dtype

    def __getitem__(self, rows: slice, /) -> Array:
        return self._shared.read_rows(rows)[:, self._columns]


class ChannelwiseEngine:
    """Joins an engine for each channel. `reference_indices` lists the references of each."""

    def __init__(self, engines: Sequence[Engine], reference_indices: Sequence[Sequence[int]]) -> None:
        self.engines, self._reference_indices = engines, reference_indices

    @property
    def name(self) -> str:
        names = {name for engine in self.engines for name in engine.name.split(" and ")}
        return " and ".join(sorted(names - {"no estimator"})) or "no estimator"

    @property
    def paths(self) -> list[Path]:
        return [engine.paths[0] for engine in self.engines]

    @property
    def hums(self) -> list[list[Hum]]:
        return [engine.hums[0] for engine in self.engines]

    @property
    def findings(self) -> list[Finding]:
        findings = {}
        for channel, (engine, indices) in enumerate(zip(self.engines, self._reference_indices, strict=True)):
            for finding in engine.findings:
                index = channel if finding.is_about_primary else indices[finding.signal_index]
                findings[finding.kind, index] = finding._replace(signal_index=index)
        return list(findings.values())

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        iterators = [iter(engine) for engine in self.engines]
        while True:
            # The engines have equal shapes and options, so their blocks have equal lengths.
            with limit_blas_threads():  # outermost, so that the threads' own limits cannot outlast the call
                blocks = [block for block in map_on_threads(lambda each: next(each, None), iterators) if block]
            if not blocks:
                return
            yield np.hstack([primary for primary, _ in blocks]), np.hstack([output for _, output in blocks])

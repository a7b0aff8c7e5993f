"""Temporary storage for arrays that may exceed the available memory."""

import tempfile
from collections.abc import Sequence

import numpy as np

from widrow.validation import Array

_MAX_MEMORY_BYTES = 2**25
_CACHE_ELEMENT_COUNT = 2**15  # chunk size that fits the CPU cache


class Spool:
    """Rows of float64 values with random access, kept in memory up to a size limit and then in a temporary file."""

    def __init__(self, column_count: int) -> None:
        self.column_count = column_count
        self.row_count = 0
        self._file = tempfile.SpooledTemporaryFile(_MAX_MEMORY_BYTES)  # noqa: SIM115 (its owner calls `close`)

    def append(self, values: Array) -> None:
        """Add rows at the end."""
        self._file.seek(8 * self.column_count * self.row_count)
        self._file.write(np.ascontiguousarray(values, np.float64).reshape(-1).data)
        self.row_count += len(values)

    def read(self, start: int, stop: int, columns: Sequence[int] | None = None) -> Array:
        """Return the rows from `start` to `stop`, restricted to `columns` if given."""
        if columns is None or list(columns) == list(range(self.column_count)):
            values = np.empty((min(stop, self.row_count) - start, self.column_count))
            self._file.seek(8 * self.column_count * start)
            self._file.readinto(values.reshape(-1).data)
            return values
        values = np.empty((min(stop, self.row_count) - start, len(columns)))
        chunk_length = 1 + _CACHE_ELEMENT_COUNT // self.column_count
        is_contiguous = list(columns) == list(range(columns[0], columns[-1] + 1))
        column_indexer = slice(columns[0], columns[-1] + 1) if is_contiguous else list(columns)
        for chunk_start in range(0, len(values), chunk_length):
            chunk = values[chunk_start : chunk_start + chunk_length]
            chunk[:] = self.read(start + chunk_start, start + chunk_start + len(chunk))[:, column_indexer]
        return values

    def close(self) -> None:
        """Release the memory or the temporary file."""
        self._file.close()

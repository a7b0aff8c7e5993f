"""A new table as a DataFrame, for the formats that store numbers, times and text as such."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from widrow.io.blocks import concatenate_blocks
from widrow.io.roles import is_integer_valued
from widrow.io.tables.cells import parse_number
from widrow.io.tables.layout import TableLayout
from widrow.io.tables.output import TableOutput
from widrow.io.tables.passthrough import PassthroughColumns
from widrow.io.tables.text import EMBEDDED_NEWLINE

_INTEGER = re.compile(r"(-?[1-9][0-9]*|0)?")
_ZERO_PADDED_INTEGER = re.compile(r"0[0-9]+")


def build_dataframe(output: TableOutput) -> tuple[pd.DataFrame, list[str]]:
    """Return the table, and notes on any information lost."""
    row_count, source = output.metadata.sample_count, output.source
    data = concatenate_blocks(output.blocks, row_count, order="F")
    channels = [pd.Series(values, copy=False) for values in data.T]
    if source and output.columns:
        # Counters and identifiers keep their type and all their digits, unless they were changed.
        indices = [index for index, values in enumerate(data.T) if is_integer_valued(values)]
        originals = _read_columns(PassthroughColumns(source, [output.columns[index] for index in indices]), row_count)
        for index, original in zip(indices, originals, strict=True):
            if pd.to_numeric(original, errors="coerce").astype(float).equals(channels[index]):
                channels[index] = original
    times = [pd.Series(np.arange(row_count) / fs)] if (fs := output.added_time_rate) else []
    copied = _read_columns(output.passthrough, row_count) if output.passthrough else []
    frame = pd.concat(output.arrange_columns(times, copied, channels), axis=1)
    frame.columns = [heading or f"column {index + 1}" for index, heading in enumerate(output.headings)]
    notes = output.get_loss_notes()
    if source and output.columns and source.has_titles:
        notes.append("The output omits the lines above the header.")
    return frame, notes


def _read_columns(passthrough: PassthroughColumns, row_count: int) -> list[pd.Series[Any]]:
    source = passthrough.table_metadata
    if not passthrough.columns:
        return []
    if (passthrough.first_row, passthrough.row_step, row_count) == (0, 1, source.metadata.sample_count) and (
        typed_columns := source.text_file.read_typed_columns(passthrough.columns)
    ):
        return typed_columns
    columns = zip(*itertools.islice(passthrough.iter_cells(row_count), row_count), strict=True)
    return [
        _parse_column(cells, source.layout, column, is_numeric=column not in source.text_columns)
        for column, cells in zip(passthrough.columns, columns, strict=True)
    ]


def _parse_column(cells: Sequence[str], layout: TableLayout, column: int, *, is_numeric: bool) -> pd.Series[Any]:
    """Return the cells as integers, floats or times if that loses nothing, and otherwise as text."""
    texts = [_decode_cell(cell.strip()) for cell in cells]
    series = pd.Series([text or None for text in texts], dtype="str")
    with contextlib.suppress(ValueError, OverflowError, TypeError):
        if layout.kinds[column] == "timestamp":
            return pd.to_datetime(series, format="ISO8601")
        if is_numeric and all(map(_INTEGER.fullmatch, texts)):
            return pd.Series([int(text) if text else None for text in texts], dtype="int64" if all(texts) else "Int64")
        if is_numeric and not any(map(_ZERO_PADDED_INTEGER.fullmatch, texts)):
            return pd.Series([parse_number(text, layout.decimal_mark) for text in texts], dtype=float)
    return series


def _decode_cell(cell: str) -> str:
    """Return the text of a CSV cell. Unlike `unquote_cell`, this keeps apostrophes and quoted padding."""
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"'
    return (cell[1:-1].replace('""', '"') if is_quoted else cell).replace(EMBEDDED_NEWLINE, "\n")

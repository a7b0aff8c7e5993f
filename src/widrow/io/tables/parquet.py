"""Parquet files. Their numbers are read and replaced directly; CSV text is generated only for code that needs it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import iter_block_slices
from widrow.io.dependencies import import_optional
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.pcm import DtypeConverter
from widrow.io.reader import MAX_CHANNEL_COUNT
from widrow.io.tables import timestamps
from widrow.io.tables.cells import CellKind, classify_cell, quote_cell
from widrow.io.tables.header import TableHeader, split_known_unit
from widrow.io.tables.layout import SINGLE_COLUMN_SEPARATOR, TableLayout, classify_column
from widrow.io.tables.output import TableOutput
from widrow.io.tables.text import EMBEDDED_NEWLINE, LineBlock, TextFile
from widrow.validation import Array

pa = import_optional("pyarrow", "a Parquet file", "tables")
pq = import_optional("pyarrow.parquet", "a Parquet file", "tables")

_INSPECTED_ROW_COUNT = 200
_BLOCKS_PER_ROW_GROUP = 4
_READ_BUFFER_BYTES = 2**16  # by default the whole file is buffered, which doubles the memory


@dataclass(frozen=True, kw_only=True)
class ParquetTable(TextFile):
    """An Arrow table as CSV text, with a line for its header and one for each row."""

    table: Any  # as stored
    names: list[str]  # as in `to_csv`: the index of a DataFrame comes first, and may have no name
    columns: list[Any]
    field_indices: list[int | None]  # of each of `columns` in `table`

    @property
    def size(self) -> int:
        return int(self.table.nbytes)

    def detach(self) -> Self:
        return self

    def iter_blocks(self, size_factor: int = 1) -> Iterator[LineBlock]:
        for rows in iter_block_slices(len(self.table), len(self.columns)):
            start_line = rows.start + 1 if rows.start else 0
            yield LineBlock("\n".join(self.format_lines(rows)), start_line, start_line + 1, rows.stop / len(self.table))

    def format_lines(self, rows: slice) -> list[str]:
        """Return a line for each of `rows`. The header precedes row 0."""
        header = [] if rows.start else [list(map(_quote_text, self.names))]
        table = zip(*(_format_cells(column[rows]) for column in self.columns), strict=True)
        return [",".join(cells) or '""' for cells in itertools.chain(header, table)]

    def read_typed_columns(self, columns: Sequence[int]) -> list[Any]:
        return [self.columns[column].to_pandas(integer_object_nulls=True) for column in columns]


def open_table(path: Path) -> ParquetTable:
    with (
        translate_parser_errors(f"{path} cannot be read as Parquet"),
        pq.ParquetFile(path, pre_buffer=False, buffer_size=_READ_BUFFER_BYTES) as file,
    ):
        if len(file.schema_arrow) > MAX_CHANNEL_COUNT:
            raise WidrowError(f"{path} has over {MAX_CHANNEL_COUNT:,} columns; save it with a row for each sample")
        table = file.read()
        index_columns = (table.schema.pandas_metadata or {}).get("index_columns", [])
        # pandas stores an index of evenly spaced integers as metadata only.
        fields: list[tuple[str, Any, int | None]] = [
            (str(index["name"]), pa.chunked_array([index["start"] + index["step"] * np.arange(len(table))]), None)
            for index in index_columns
            if isinstance(index, dict) and index["name"]
        ]
    if not (len(table) and table.num_columns):
        raise WidrowError(f"{path} contains no rows")
    for index, name in sorted(enumerate(table.column_names), key=lambda field: field[1] not in index_columns):
        fields.append(("" if name.startswith("__index_level_") else name, table[index], index))
    names, columns, indices = map(list, zip(*fields, strict=True))
    separator = "," if len(columns) > 1 else SINGLE_COLUMN_SEPARATOR
    return ParquetTable(
        path,
        separator=separator,
        description="Parquet",
        table=table,
        names=names,
        columns=columns,
        field_indices=indices,
    )


def _quote_text(text: str) -> str:
    return quote_cell(text, ",").replace("\n", EMBEDDED_NEWLINE)


def _format_cells(column: Any) -> list[str]:
    if pa.types.is_duration(column.type):
        return [f"{seconds} s" if np.isfinite(seconds) else "" for seconds in _read_values(column).tolist()]
    if _is_numeric(column) or pa.types.is_temporal(column.type):
        return list(column.cast(pa.string()).fill_null("").to_pylist())
    return ["" if value is None else _quote_text(str(value)) for value in column.to_pylist()]


def _is_numeric(column: Any) -> bool:
    return bool(
        pa.types.is_floating(column.type) or pa.types.is_integer(column.type) or pa.types.is_decimal(column.type)
    )


def _classify_column(column: Any) -> CellKind:
    if _is_numeric(column):
        return "number"
    cells = [cell for cell in _format_cells(column[:_INSPECTED_ROW_COUNT]) if classify_cell(cell) != "gap"]
    is_time = pa.types.is_temporal(column.type) or (cells and classify_column(cells) == "timestamp")
    return "timestamp" if is_time else "text"


def _read_values(column: Any, day_first: bool = False) -> Array:
    """Return the numbers of a column, or its times in seconds, with NaN for a null."""
    if _is_numeric(column):
        return np.asarray(column.to_numpy(), float)
    if pa.types.is_duration(column.type):
        return np.asarray(column.to_numpy() / np.timedelta64(1, "s"))
    if pa.types.is_timestamp(column.type):
        return timestamps.convert_to_seconds(column.to_numpy())
    return timestamps.parse_timestamps(_format_cells(column), day_first)


class ParquetScan:
    """The attributes of a `TableScan`, from the schema instead of a pass over the text."""

    def __init__(self, text_file: ParquetTable) -> None:
        self.text_file, self.sample_count = text_file, len(text_file.table)
        self.head_lines = text_file.format_lines(slice(0, _INSPECTED_ROW_COUNT))
        kinds = tuple(map(_classify_column, text_file.columns))
        names, units = zip(*(split_known_unit(name.strip()) for name in text_file.names), strict=True)
        header = TableHeader(names, units, (0,))
        day_first = "timestamp" in kinds and timestamps.is_day_first(
            _format_cells(text_file.columns[kinds.index("timestamp")][:_INSPECTED_ROW_COUNT])
        )
        self.layout = TableLayout(text_file.separator, ".", kinds, header, 1, None, day_first, keep_empty_rows=True)
        self.numeric_columns = self.layout.get_columns("number")
        self.text_columns = self.layout.get_columns("text", "timestamp")
        self.is_integer = np.array([pa.types.is_integer(column.type) for column in text_file.columns])
        self.notes: list[str] = []
        if not self.numeric_columns:
            raise WidrowError(f"{text_file.path} has no column of a numeric type; convert its text to numbers")

    def read(self, start: int, stop: int, columns: Sequence[int] | None = None) -> Array:
        """Return the rows from `start` to `stop`, restricted to `columns` if given. Text is NaN."""
        columns = range(len(self.layout.kinds)) if columns is None else columns
        values = np.empty((len(columns), stop - start))
        for row, column in zip(values, columns, strict=True):
            cells = self.text_file.columns[column][start:stop]
            row[:] = np.nan if self.layout.kinds[column] == "text" else _read_values(cells, self.layout.day_first)
        return values.T

    def close(self) -> None:
        """Do nothing: the table is in memory."""


def write_table(path: Path, output: TableOutput) -> list[str]:
    """Write a Parquet file, and return notes on any information lost."""
    source = output.source
    if source and isinstance(source.text_file, ParquetTable) and output.columns == source.channel_columns:
        return _rewrite_table(path, source.text_file, source.channel_columns, output)
    from widrow.io.tables.typed_columns import build_dataframe  # imports pandas

    frame, notes = build_dataframe(output)
    with translate_parser_errors("the table cannot be written as Parquet; write .csv"):
        table = pa.Table.from_pandas(frame, preserve_index=False)
    pq.write_table(table, path, use_dictionary=_get_dictionary_columns(table))
    return notes


def _get_dictionary_columns(table: Any) -> list[str]:
    """Return the columns for dictionary encoding. On floats it is slow, and saves nothing."""
    return [field.name for field in table.schema if not pa.types.is_floating(field.type)]


def _rewrite_table(path: Path, source: ParquetTable, columns: list[int], output: TableOutput) -> list[str]:
    """Copy the table with its types and metadata, and with the samples of `output` in `columns`."""
    schema = source.table.schema
    field_indices = [source.field_indices[column] for column in columns]
    converters = {
        index: DtypeConverter(np.dtype(field.type.to_pandas_dtype()), clip=output.options.clip)
        for index, field in enumerate(schema)
        if pa.types.is_integer(field.type)
    }

    def iter_tables() -> Iterator[Any]:
        start = 0
        for block in output.blocks:
            arrays = source.table.slice(start, len(block)).columns
            for index, values in zip(field_indices, block.T, strict=True):
                if index is not None:
                    arrays[index] = _replace_values(arrays[index], values, converters.get(index))
            yield pa.Table.from_arrays(arrays, schema=schema)
            start += len(block)

    with pq.ParquetWriter(path, schema, use_dictionary=_get_dictionary_columns(source.table)) as writer:
        for tables in itertools.batched(iter_tables(), _BLOCKS_PER_ROW_GROUP, strict=False):
            writer.write_table(pa.concat_tables(tables))
    return [note for converter in converters.values() for note in converter.notes]


def _replace_values(original: Any, values: Array, converter: DtypeConverter | None) -> Any:
    """Return `values` in the type of `original`, or that column itself if they are equal."""
    if not pa.types.is_floating(original.type) and np.array_equal(_read_values(original), values, equal_nan=True):
        return original  # a float may not represent it exactly
    is_null = np.isnan(values) if original.null_count or not pa.types.is_floating(original.type) else None
    with translate_parser_errors(f"the samples do not fit the column's type, {original.type}; write .csv"):
        values = converter(np.where(np.isnan(values), 0, values)) if converter else values
        return pa.array(values, mask=is_null).cast(original.type)

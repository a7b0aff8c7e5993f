"""Writing a table: a modified copy of the input if the recording still matches it, or else a new table."""

import itertools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions
from widrow.io.compression import get_content_suffix
from widrow.io.reader import RecordingMetadata
from widrow.io.tables.cells import escape_cell, escape_formula, quote_cell, requote_cell
from widrow.io.tables.containers import import_container_module
from widrow.io.tables.output import TableOutput
from widrow.io.tables.rewriter import rewrite_table, select_separator
from widrow.io.tables.text import EMBEDDED_NEWLINE, TextFile
from widrow.validation import Array

_SUFFIXES = (".csv", ".tsv", ".txt", ".dat")


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write a table, and return notes on any information lost."""
    output = TableOutput.from_recording(metadata, blocks, options)
    if module := import_container_module(path):
        return list(module.write_table(path, output))
    if get_content_suffix(path) not in (*_SUFFIXES, output.source and get_content_suffix(output.source.text_file.path)):
        raise WidrowError(f"the output's name must end in a format's suffix, such as .wav, {', '.join(_SUFFIXES)}")
    if output.source and output.columns:
        rewrite_table(path, output.source, output.columns, blocks)
    else:
        _write_new_table(path, output)
    return output.get_loss_notes()


def _write_new_table(path: Path, output: TableOutput) -> None:
    """Write a time column if needed for the rate, any passthrough columns, and the channels at full precision."""
    passthrough = output.passthrough
    separator = "\t" if get_content_suffix(path) == ".tsv" else ","
    decimal_mark = "."
    if passthrough:  # its cells are copied verbatim, so new numbers must use the same dialect
        decimal_mark = passthrough.table_metadata.layout.decimal_mark or "."
        source_separator = select_separator(path, passthrough.table_metadata)
        separator = source_separator if source_separator in ",;\t|" else separator
        separator = ";" if separator == decimal_mark else separator
    names, fs = output.headings, output.added_time_rate
    passthrough_rows = passthrough.iter_cells(output.metadata.sample_count) if passthrough else None
    written_count = 0
    text_format = TextFile(path)
    if passthrough and passthrough.table_metadata.text_file.can_encode("".join(names)):
        text_format = passthrough.table_metadata.text_file
    with text_format.open_output(path) as file:
        file.write(separator.join(quote_cell(escape_formula(name), separator) for name in names) + "\n")
        for block in output.blocks:
            times = [_format_values((written_count + np.arange(len(block))) / fs, decimal_mark)] if fs else []
            rows = itertools.islice(passthrough_rows or (), len(block))
            copied = [_format_cells(cells, separator) for cells in zip(*rows, strict=True)]
            channels = [_format_values(column, decimal_mark) for column in block.T]
            columns = output.arrange_columns(times, copied, channels)
            file.write("\n".join([*map(separator.join, zip(*columns, strict=True)), ""]))
            written_count += len(block)


def _format_cells(cells: Iterable[str], separator: str) -> Iterable[str]:
    return (escape_cell(requote_cell(cell, separator)).replace(EMBEDDED_NEWLINE, "\n") for cell in cells)


def _format_values(values: Array, decimal_mark: str) -> Iterable[str]:
    # `tolist` would convert float32 to double, which prints spurious digits.
    texts = map(str, values if values.dtype == np.float32 else values.tolist())
    return texts if decimal_mark == "." else (text.replace(".", decimal_mark) for text in texts)

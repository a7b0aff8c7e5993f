"""Applying a saved network to the rows of a table."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import widrow
from widrow.errors import WidrowError
from widrow.io.tables.cells import escape_cell, escape_formula, quote_cell, requote_cell
from widrow.io.tables.dataframe import DataTable
from widrow.io.tables.text import EMBEDDED_NEWLINE, TextFile
from widrow.jobs.features import ColumnEncoding, OneHotEncoder, read_features
from widrow.jobs.headings import HeadingIndex
from widrow.jobs.outputs import OutputFiles
from widrow.validation import Array

_BATCH_ELEMENT_COUNT = 2**20  # of the one-hot inputs


def apply_file(
    model_path: Path, table_path: Path, keep_selectors: Sequence[str], outputs: OutputFiles
) -> tuple[str, list[str]]:
    """Return CSV text with the `keep_selectors` columns and the predictions for each row, and notes for the user."""
    outputs.check_writable([model_path, table_path])
    suffix = outputs.output.suffix.lower() if outputs.output else ".csv"
    if suffix not in (".csv", ".tsv", ".txt"):
        raise WidrowError(f"predictions are written as text; -o must end in .csv or .tsv, got {outputs.output}")
    if table_path.suffix.lower() == ".json" != model_path.suffix.lower():
        raise WidrowError(f"the model argument must precede the table: widrow apply {table_path} {model_path}")
    network = widrow.load(model_path)
    if not hasattr(network, "n_features_in_"):
        is_calibration = isinstance(network, widrow.Calibration | widrow.Calibrator)
        remedy = "widrow calibrate --using" if is_calibration else "widrow.load in Python"
        raise WidrowError(f"{model_path} contains a {type(network).__name__}, not a trained network; use {remedy}")
    table = DataTable(table_path)
    heading_index = HeadingIndex(table)
    kept_columns = heading_index.select_columns(keep_selectors)
    table_columns = getattr(network, "table_columns_", {})
    encoding = table_columns.get("inputs") or _make_numeric_encoding(network, table)
    input_columns, unit_notes = heading_index.match_columns(list(encoding))
    features = read_features(table, input_columns, encoding)

    is_valid = np.isfinite(features).all(axis=1)
    if not is_valid.any():
        raise WidrowError(
            f"every row of {table_path} has an empty cell or a category that was not in the training data"
        )
    notes = [*table.notes, *unit_notes]
    record_indices = np.flatnonzero(table.is_record)
    if not is_valid.all():
        notes.append(
            f"No prediction for {np.sum(~is_valid):,} of the rows, first row {record_indices[is_valid.argmin()] + 1}: "
            "each has an empty cell, or a category that was not in the training data."
        )
    predictions = _predict_rows(network, features[is_valid], encoding)
    target_names = table_columns.get("targets") or getattr(network, "target_names_", np.empty(0)).tolist()
    target_names = target_names or [f"output {index + 1}" for index in range(predictions.shape[1])]
    headings = [table.headings[column] for column in kept_columns] + [f"predicted {name}" for name in target_names]
    separator = "\t" if suffix == ".tsv" else ","
    lines = _iter_lines(table, kept_columns, predictions, record_indices[is_valid], separator)
    header = separator.join(quote_cell(escape_formula(heading), separator) for heading in headings)
    text = "\n".join([header, *lines, ""])
    with outputs.write_atomically([model_path, table_path]) as temporary_files:
        if temporary_files.output:
            # In the input's encoding, even text that was decoded with the wrong code page keeps its bytes.
            text_file = table.text_file if table.text_file.can_encode(text) else TextFile(table_path)
            with TextFile(table_path, text_file.encoding).open_output(temporary_files.output) as file:
                file.write(text)
    return text, notes


def _predict_rows(network: Any, features: Array, encoding: ColumnEncoding) -> Array:
    """Return a row of outputs for each row of `features`, encoding a bounded number of them at a time."""
    vars(network).pop("feature_names_in_", None)  # already matched; checking them again would cost time in each batch
    encoder = OneHotEncoder(encoding)
    batch_length = max(_BATCH_ELEMENT_COUNT // len(encoder.names), 1)
    batches = []
    for start in range(0, len(features), batch_length):
        inputs = encoder.encode_rows(features[start : start + batch_length])
        batches.append(
            network.predict(inputs) if hasattr(network, "predict") else network.transform(inputs).astype(int)
        )
    return np.concatenate(batches).reshape(len(features), -1)


def _make_numeric_encoding(network: Any, table: DataTable) -> ColumnEncoding:
    """Return an all-numeric encoding, for a network that was trained in Python and has no `table_columns_`."""
    if hasattr(network, "feature_names_in_"):
        return dict.fromkeys(network.feature_names_in_)
    if len(table.headings) != network.n_features_in_:
        raise WidrowError(
            f"the model's {network.n_features_in_} inputs have no names, "
            f"and {table.path} has {len(table.headings)} columns; "
            "supply only those columns in order, or train on a DataFrame"
        )
    return dict.fromkeys(table.headings.values())


def _iter_lines(
    table: DataTable, kept_columns: list[int], predictions: Array, row_indices: Array, separator: str
) -> Iterator[str]:
    """Yield a line for each row of `table`. `predictions` are for the rows at `row_indices`."""
    output_cells = np.full((len(table.is_record), predictions.shape[1]), "", object)
    texts = list(map(str, predictions.ravel().tolist()))
    if predictions.dtype.kind in "OU":
        cell_by_label = {label: quote_cell(escape_formula(label), separator) for label in set(texts)}
        texts = [cell_by_label[label] for label in texts]
    output_cells[row_indices] = np.array(texts, object).reshape(predictions.shape)
    for kept_cells, predicted_cells in zip(table.iter_row_cells(kept_columns), output_cells.tolist(), strict=True):
        cells = [escape_cell(requote_cell(cell, separator)) for cell in kept_cells] + predicted_cells
        yield separator.join(cells).replace(EMBEDDED_NEWLINE, "\n") or '""'  # readers skip a blank line

"""Formatting numbers in the style of an existing table column."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from widrow.io.tables.cells import unquote_cell
from widrow.io.tables.layout import TableLayout
from widrow.validation import Array

_NUMBER_PARTS = re.compile(r"(\d*)(?:[.,](\d*))?(?:([eE])|[dD])?")
_LEADING_PADDING = re.compile(r"\n\s")
_INSPECTED_CELL_COUNT = 200
_MAX_DIGIT_COUNT = 17  # enough to round-trip a double
_MIN_SCIENTIFIC_DIGIT_COUNT = 4
_ROUND_TRIP_DECIMAL_PLACES = 15  # from this precision on, use the shortest round-trip representation
_ROUNDING_TOLERANCE = 1e-15  # relative


class NumberFormat:
    """The number format of a column. Its precision is at least the highest observed in that column."""

    def __init__(self, layout: TableLayout) -> None:
        self._decimal_mark = layout.decimal_mark
        self._separator = layout.separator
        self._decimal_places = 0
        self._digit_count = 1
        self._exponent_letter = ""

    def update_precision(self, cells: Sequence[str], values: Array) -> None:
        """Update the format from some `cells` of the column, and from `values`, which may cover more rows."""
        inspected_cells = cells[:: len(cells) // _INSPECTED_CELL_COUNT + 1]
        unsigned_cells = (unquote_cell(cell).lstrip("+-(") for cell in inspected_cells)
        matches = [match for match in map(_NUMBER_PARTS.match, unsigned_cells) if match and match[0]]
        self._digit_count = max([self._digit_count, *(len(match[1] + (match[2] or "")) for match in matches)])
        scientific = [match for match in matches if match[0][-1] in "eEdD"]
        if 2 * len(scientific) > len(matches):
            self._exponent_letter = scientific[0][3] or "E"
        self._decimal_places = max([self._decimal_places, *(len(match[2] or "") for match in matches)])
        values = values[np.abs(values) < 2**53]
        while self._decimal_places < _MAX_DIGIT_COUNT and np.any(
            np.abs(np.round(values, self._decimal_places) - values) > _ROUNDING_TOLERANCE * np.abs(values)
        ):
            self._decimal_places += 1

    def format_cells(self, values: Array, original_cells: Sequence[str]) -> list[str]:
        """Format `values`, with the quoting and padding of the `original_cells` that they replace."""
        if self._exponent_letter:
            # A round number such as 1e-06 understates the precision of its column.
            digit_count = min(max(self._digit_count, _MIN_SCIENTIFIC_DIGIT_COUNT), _MAX_DIGIT_COUNT)
            spec = f".{digit_count - 1}{self._exponent_letter}"
        else:
            spec = f"z.{self._decimal_places}f" if self._decimal_places < _ROUND_TRIP_DECIMAL_PLACES else ""
        texts = list(map(float.__format__, values.tolist(), itertools.repeat(spec)))
        for index in np.flatnonzero(np.isnan(values)):
            texts[index] = "NaN"
        if self._decimal_mark == ",":
            texts = [text.replace(".", ",") for text in texts]
        if self._decimal_mark == self._separator or original_cells[0].lstrip().startswith('"'):
            texts = [f'"{text}"' for text in texts]
        has_padding = _LEADING_PADDING.search("\n" + "\n".join(original_cells))
        return list(map(_pad_cell, texts, original_cells, strict=False)) if has_padding else texts


def _pad_cell(text: str, original_cell: str) -> str:
    if not original_cell[:1].isspace():
        return text
    return original_cell[0] + (text.rjust(len(original_cell) - 1) if original_cell[1:2] == " " else text)

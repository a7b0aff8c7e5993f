"""Conversion of table cells to network inputs: text as categories, and their one-hot encoding."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

from widrow.io.tables.cells import unquote_cell
from widrow.io.tables.dataframe import DataTable
from widrow.io.tables.text import EMBEDDED_NEWLINE
from widrow.validation import Array

type ColumnEncoding = dict[str, list[str] | None]  # each column's categories, or None if it is numeric

_MAX_CODE_LENGTH = 2  # characters; in a column of such codes, as AA, Aa and aa, letter case is significant
_FORMULA_ESCAPE = re.compile(r"^'(?=[-=+@])")
_ZERO_FRACTION = re.compile(r"(?<=\d)\.0+$")


def read_texts(table: DataTable, columns: Sequence[int]) -> list[Array]:
    """Return the text of each of `columns`, without invisible differences: quotes, padding and Unicode form."""
    texts = []
    for cells in table.read_cells(columns):
        text_by_cell = {cell: _normalize_text(cell) for cell in set(cells)}
        texts.append(np.array(list(map(text_by_cell.get, cells)), object))
    return texts


def merge_spellings(texts: Array, heading: str) -> tuple[Array, list[str]]:
    """Replace each text by its most common variant in letter case and punctuation, and return a note on that."""
    counts = Counter(texts.tolist())
    spellings: dict[str, str] = {}
    replacements = {text: spellings.setdefault(_fold_text(text), text) for text, _ in counts.most_common()}
    if not (variant := next((text for text, spelling in replacements.items() if text != spelling), None)):
        return texts, []
    subject = f"In {heading}, {replacements[variant]!r} and {variant!r} were treated as"
    if all(len(text) <= _MAX_CODE_LENGTH for text in counts):
        return texts, [f"{subject} two categories; check for a typing error."]
    return np.array([replacements[text] for text in texts], object), [f"{subject} one category."]


def find_category_indices(texts: Array, categories: list[str]) -> Array:
    """Return the index in `categories` of each text, or of its only variant there; NaN if there is none."""
    exact_indices = {category: index for index, category in enumerate(categories)}
    folded_indices: dict[str, float] = {}
    for index, folded in enumerate(map(_fold_text, categories)):
        folded_indices[folded] = np.nan if folded in folded_indices else index
    indices = {text: exact_indices.get(text, folded_indices.get(_fold_text(text), np.nan)) for text in set(texts)}
    return np.array(list(map((indices | {"": np.nan}).get, texts)), float)


def read_features(table: DataTable, columns: Sequence[int], encoding: ColumnEncoding) -> Array:
    """Return a column of numbers or category indices for each of `columns`; NaN if empty or an unknown category."""
    is_numeric = np.array([categories is None for categories in encoding.values()])
    numbers = table.read_numbers(np.compress(is_numeric, columns).tolist())
    if is_numeric.all():
        return numbers
    features = np.empty((len(numbers), len(columns)))
    features[:, is_numeric] = numbers
    category_lists = [categories for categories in encoding.values() if categories is not None]
    texts = read_texts(table, np.compress(~is_numeric, columns).tolist())
    features[:, ~is_numeric] = np.transpose(list(map(find_category_indices, texts, category_lists, strict=True)))
    return features


class OneHotEncoder:
    """Expands each column of category indices into a column for each category."""

    def __init__(self, encoding: ColumnEncoding) -> None:
        self.names = [
            name
            for heading, categories in encoding.items()
            for name in ([heading] if categories is None else [f"{heading}={category}" for category in categories])
        ]
        self._is_numeric = np.array([categories is None for categories in encoding.values()])
        widths = [1 if categories is None else len(categories) for categories in encoding.values()]
        self._offsets = np.cumsum(widths) - widths

    def encode_rows(self, features: Array) -> Array:
        """Return the network's inputs for finite `features`."""
        if self._is_numeric.all():
            return features
        inputs = np.zeros((len(features), len(self.names)))
        inputs[:, self._offsets[self._is_numeric]] = features[:, self._is_numeric]
        active_columns = self._offsets[~self._is_numeric] + features[:, ~self._is_numeric].astype(int)
        np.put_along_axis(inputs, active_columns, 1, axis=1)
        return inputs


def _normalize_text(cell: str) -> str:
    text = unicodedata.normalize("NFC", unquote_cell(cell.strip("\0")))
    return _FORMULA_ESCAPE.sub("", text).replace("\xa0", " ").replace(EMBEDDED_NEWLINE, "\n")


def _fold_text(text: str) -> str:
    """Return `text` without the differences that typing causes: case, spaces, a final dot, and 2.0 for 2."""
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return _ZERO_FRACTION.sub("", folded).rstrip(" .") or folded

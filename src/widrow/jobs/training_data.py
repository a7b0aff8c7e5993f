"""Selection of the inputs, targets and rows of a table to train on."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.channels import format_channel_list
from widrow.io.tables.dataframe import DataTable
from widrow.jobs.features import ColumnEncoding, OneHotEncoder, find_category_indices, merge_spellings, read_texts
from widrow.jobs.headings import HeadingIndex
from widrow.validation import Array

BASE_CATEGORY_LIMIT = 20  # accepted for any row count; beyond this, the limit is half the row count
_MAX_CATEGORY_COUNT = 1000
_MIN_MEAN_GROUP_SIZE = 1.2  # rows
# "None" and "-" are absent, since they are common class labels.
_MISSING_LABELS = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?"}
_CANONICAL_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")
_NUMERIC_CODE = re.compile(r"0[0-9]+|[0-9]{16,}")  # a number would lose the zero, or some digits

# Words of a heading, in lower case and joined by spaces.
_IDENTIFIER_NAME = re.compile(r"(.* )?(id|uuid|guid|identifier)|id .*")
_SERIAL_NAME = re.compile(
    r"(.* )?(no|nr|num|number|key|index|idx|serial)|column 1|unnamed 0|row|sample|record|case|obs(ervation)?|"
)
_SUBJECT_NAME = re.compile(r"(subject|patient|participant|person|animal|speaker)( (id|no|nr|num|number))?")
_TIME_NAME = re.compile(r"(.* )?(time|timestamp|date|year|day|t)( .*)?")


class TrainingData(NamedTuple):
    """The complete rows of a table."""

    x: Array  # one-hot encoded
    input_names: list[str]  # of the columns of `x`
    encoding: ColumnEncoding
    targets: list[str]
    labels: Array | None  # the targets as classes, with a column for each; None if they cannot be classes
    values: Array | None  # the targets as numbers; None if any is text
    prefers_labels: bool  # whether the numbers are codes, such as 01
    groups: Array | None  # rows with the same repeated identifier belong in the same fold
    skipped_count: int
    notes: list[str]


def read_training_data(
    table: DataTable, target_selectors: Sequence[str], input_selectors: Sequence[str], ignored_selectors: Sequence[str]
) -> TrainingData:
    """Return the rows that have every input and target. Without `input_selectors`, identifiers are not inputs."""
    heading_index = HeadingIndex(table)
    targets = heading_index.select_columns(target_selectors)
    ignored = heading_index.select_columns(ignored_selectors)
    inputs = [
        column for column in heading_index.select_columns(input_selectors or ["*"]) if column not in targets + ignored
    ]
    named_columns = [
        column for column in table.headings if column not in targets and _has_identifier_name(table, column)
    ]
    text_columns = list({*targets, *named_columns, *(column for column in inputs if table.kinds[column] != "number")})
    texts = dict(zip(text_columns, read_texts(table, text_columns), strict=True))
    identifiers = [column for column in named_columns if _is_identifier(table, column, texts[column])]
    notes = list(table.notes)
    if not input_selectors:
        inputs = _drop_non_features(table, inputs, identifiers, texts, notes)
    if not inputs:
        available = format_channel_list(list(table.headings.values()))
        raise WidrowError(f"{table.path} has no remaining input column; its columns are {available}")

    numeric_columns = [column for column in inputs + targets if table.kinds[column] == "number"]
    numbers = dict(zip(numeric_columns, table.read_numbers(numeric_columns).T, strict=True))
    is_complete = _find_complete_rows(table, inputs, targets, numbers, texts)
    has_numeric_targets = all(column in numbers for column in targets)
    values = np.column_stack([numbers[column][is_complete] for column in targets]) if has_numeric_targets else None
    prefers_labels = any(any(map(_NUMERIC_CODE.fullmatch, set(texts[column]))) for column in targets)
    labels = None
    if values is None or prefers_labels or len(np.unique(values)) <= 2 or not (values % 1).any():
        labels = _read_labels([texts[column][is_complete] for column in targets], table.headings[targets[0]], notes)
        if not input_selectors and (values is None or prefers_labels or len(np.unique(values)) <= BASE_CATEGORY_LIMIT):
            counters = [
                column for column in inputs if column in numbers and _is_row_counter(table, column, numbers[column])
            ]
            inputs = _drop_columns(table, inputs, counters, "row numbers", notes)

    encoding: ColumnEncoding = {}
    features = np.empty((int(is_complete.sum()), len(inputs)), order="F")
    for index, column in enumerate(inputs):
        heading = table.headings[column]
        if column in numbers:
            encoding[heading], features[:, index] = None, numbers[column][is_complete]
        else:
            encoding[heading], features[:, index] = _encode_categories(texts[column][is_complete], heading, notes)
    encoder = OneHotEncoder(encoding)
    return TrainingData(
        encoder.encode_rows(features),
        encoder.names,
        encoding,
        [table.headings[column] for column in targets],
        labels,
        values,
        prefers_labels,
        _find_groups([texts[column][is_complete] for column in identifiers if column not in inputs]),
        len(table.is_record) - len(features),
        notes,
    )


def _drop_non_features(
    table: DataTable, inputs: list[int], identifiers: list[int], texts: dict[int, Array], notes: list[str]
) -> list[int]:
    """Return `inputs` without the identifiers, the dates and the empty columns, and add notes to `notes`."""
    timestamp_columns = [column for column in inputs if table.kinds[column] == "timestamp"]
    dates = [column for column in timestamp_columns if len(set(texts[column])) > BASE_CATEGORY_LIMIT]
    empty_columns = [column for column in inputs if table.kinds[column] == "gap"]
    for reason, columns in (("identifiers", identifiers), ("dates", dates), ("empty", empty_columns)):
        inputs = _drop_columns(table, inputs, columns, reason, notes)
    return inputs


def _find_complete_rows(
    table: DataTable, inputs: list[int], targets: list[int], numbers: dict[int, Array], texts: dict[int, Array]
) -> Array:
    """Return a mask of the rows that have every input and target. In a text input, NA is a category."""
    is_missing = {column: np.isnan(values) for column, values in numbers.items()}
    for column in inputs + targets:
        if column not in numbers:
            is_missing[column] = np.isin(texts[column], list(_MISSING_LABELS) if column in targets else [""])
    is_complete: Array = ~np.any(list(is_missing.values()), axis=0)
    if is_complete.sum() < 2:
        emptiest = max(is_missing, key=lambda column: is_missing[column].sum())
        remedy = "add rows" if is_complete.all() else f"--ignore {table.headings[emptiest]!r}"
        raise WidrowError(f"{table.path} has fewer than two rows with no empty cell; {remedy}")
    return is_complete


def _split_words(table: DataTable, column: int) -> str:
    heading = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", table.headings[column])
    return " ".join(re.findall(r"[^\W_]+", heading.lower()))


def _has_identifier_name(table: DataTable, column: int) -> bool:
    words = _split_words(table, column)
    return any(pattern.fullmatch(words) for pattern in (_IDENTIFIER_NAME, _SERIAL_NAME, _SUBJECT_NAME))


def _is_identifier(table: DataTable, column: int, texts: Array) -> bool:
    """Return whether a column with the name of an identifier has the values of one, not a measurement or a category."""
    words = _split_words(table, column)
    distinct_texts = set(texts) - {""}
    if table.kinds[column] == "number" and any("." in text or "," in text for text in distinct_texts):
        return False
    if _SUBJECT_NAME.fullmatch(words):
        return len(distinct_texts) > 2
    if _IDENTIFIER_NAME.fullmatch(words):
        return len(distinct_texts) > min(BASE_CATEGORY_LIMIT, len(texts) - 1)
    if len(distinct_texts) < len(texts):
        return False
    # A count under such a name can be unique by chance, but it is then neither ordered nor in a long table.
    is_ordered = all(map(str.isdecimal, texts)) and bool(np.all(np.diff(texts.astype(float)) > 0))
    return is_ordered or (len(texts) > BASE_CATEGORY_LIMIT and words != "column 1")


def _is_row_counter(table: DataTable, column: int, numbers: Array) -> bool:
    """Return whether a column only numbers the rows, and so reveals the class if the table is sorted by it."""
    is_counter = len(numbers) > BASE_CATEGORY_LIMIT and numbers[0] in (0, 1) and bool(np.all(np.diff(numbers) == 1))
    return is_counter and not _TIME_NAME.fullmatch(_split_words(table, column))


def _drop_columns(table: DataTable, inputs: list[int], dropped: list[int], reason: str, notes: list[str]) -> list[int]:
    """Return `inputs` without `dropped`, unless none would remain, and add a note to `notes`."""
    remaining = [column for column in inputs if column not in dropped]
    if not remaining or len(remaining) == len(inputs):
        return inputs
    headings = ", ".join(table.headings[column] for column in dropped if column in inputs)
    notes.append(f"Not used as inputs ({reason}): {headings}. To use a column, list it in --inputs.")
    return remaining


def _read_labels(texts: list[Array], heading: str, notes: list[str]) -> Array:
    """Return a column of labels for each of `texts`: integers if they print as they were written, or else text."""
    labels, spelling_notes = merge_spellings(np.concatenate(texts), heading)
    notes += spelling_notes
    dtype = int if all(map(_CANONICAL_INTEGER.fullmatch, set(labels))) else str
    return labels.astype(dtype).reshape(len(texts), -1).T


def _encode_categories(texts: Array, heading: str, notes: list[str]) -> tuple[list[str], Array]:
    texts, spelling_notes = merge_spellings(texts, heading)
    notes += spelling_notes
    categories = sorted(set(texts))
    if len(categories) > min(max(BASE_CATEGORY_LIMIT, len(texts) / 2), _MAX_CATEGORY_COUNT):
        raise WidrowError(
            f"the column {heading!r} has {len(categories):,} distinct text values, too many for categories; "
            f"exclude it with --ignore {heading!r}"
        )
    return categories, find_category_indices(texts, categories)


def _find_groups(identifiers: list[Array]) -> Array | None:
    """Return the group of each row, from the identifier with the fewest distinct values, if they often repeat."""
    group_indices = [np.unique(texts, return_inverse=True)[1] for texts in identifiers]
    groups = min(group_indices, key=np.max, default=None)
    return groups if groups is not None and 0 < groups.max() < len(groups) / _MIN_MEAN_GROUP_SIZE else None

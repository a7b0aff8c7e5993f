"""Finding the columns of a table by their headings, in any letter case, and checking their units."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from widrow.errors import WidrowError
from widrow.io import channels
from widrow.io.tables.dataframe import DataTable
from widrow.io.tables.header import split_heading


class HeadingIndex:
    """A lookup of the columns of `table` that takes constant time for each heading."""

    def __init__(self, table: DataTable) -> None:
        self._path = table.path
        self._headings = table.headings
        self._columns_by_name = defaultdict[str, list[int]](list)
        for column, heading in table.headings.items():
            self._columns_by_name[normalize_heading(heading)[0]].append(column)

    def select_columns(self, selectors: Iterable[str]) -> list[int]:
        """Return the columns that match `selectors`: names, patterns or numbers."""
        columns, headings = list(self._headings), list(self._headings.values())
        selected_columns = []
        for selector in (part for text in selectors for part in channels.split_selectors(headings, text)):
            unit = normalize_heading(selector)[1]
            matches = [column for column in self._find_columns(selector) if unit in ("", self._get_unit(column))]
            if len({self._headings[column] for column in matches}) > 1:
                first, second = (self._headings[column] for column in matches[:2])
                raise WidrowError(
                    f"{selector!r} could be {first!r} or {second!r} in {self._path}; specify the full heading"
                )
            selected_columns += matches or [
                columns[index] for index in channels.select_channels(headings, [selector], self._path)
            ]
        counts = Counter(headings)
        for column in selected_columns:
            if counts[self._headings[column]] > 1:
                raise WidrowError(f"{self._path} has more than one column named {self._headings[column]!r}; rename one")
        return list(dict.fromkeys(selected_columns))

    def match_columns(self, headings: Sequence[str]) -> tuple[list[int], list[str]]:
        """Return the column for each of a model's `headings`, and notes on units that cannot be verified."""
        columns = []
        notes = []
        for heading in headings:
            if len(matches := self._find_columns(heading)) != 1:
                problem_text = "more than one column" if matches else "no column"
                available = channels.format_channel_list(list(self._headings.values()))
                raise WidrowError(
                    f"{self._path} has {problem_text} named {heading!r}, which the model requires; it has {available}"
                )
            model_unit, table_unit = normalize_heading(heading)[1], self._get_unit(matches[0])
            table_heading = self._headings[matches[0]]
            if model_unit and table_unit and model_unit != table_unit:
                raise WidrowError(
                    f"the model was trained on {heading!r}, but {self._path} has {table_heading!r}; convert that "
                    "column, or if the units are the same, spell them identically"
                )
            if model_unit != table_unit:
                notes.append(f"The column {table_heading!r} was assumed to have the unit of the model's {heading!r}.")
            columns.append(matches[0])
        return columns, notes

    def _find_columns(self, heading: str) -> list[int]:
        """Return the best matches for `heading`: exact, or ignoring case and brackets, or ignoring the unit."""
        name, unit = normalize_heading(heading)
        columns = self._columns_by_name.get(name, [])
        return (
            [column for column in columns if self._headings[column] == heading]
            or [column for column in columns if self._get_unit(column) == unit]
            or columns
        )

    def _get_unit(self, column: int) -> str:
        return normalize_heading(self._headings[column])[1]


def normalize_heading(heading: str) -> tuple[str, str]:
    """Return the normalised name and unit of `heading`. The unit keeps its case, since mV differs from MV."""
    name, unit = split_heading(unicodedata.normalize("NFKC", heading))
    return name.casefold(), unit.strip().replace("\u03bc", "u")

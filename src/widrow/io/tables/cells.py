"""Splitting, classifying and parsing the cells of a table."""

import functools
import math
import re
import unicodedata
from typing import Literal

type CellKind = Literal["number", "timestamp", "text", "gap"]

WHITESPACE_SEPARATOR = " "  # represents any run of whitespace
MAX_PREVIEW_CHARACTERS = 40  # of a cell or line quoted in a message

_MISSING_VALUE_TOKENS = {"", "nan", "-nan", "na", "n/a", "#n/a", "<na>", "null", "none", "-", "--", "\u2014", "?", "."}
_UNGROUPED_NUMBER = re.compile(r"[-+]?(?:(?:[0-9]+[.,]?[0-9]*|[.,][0-9]+)(?:[ed][-+]?[0-9]+)?|inf|infinity)")
_GROUPED_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}([.,' ])[0-9]{3}(?:\1[0-9]{3})*(?:(?!\1)[.,][0-9]*)?")
_AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # the mark may be decimal or thousands
_ACCOUNTING_NEGATIVE = re.compile(r"^(?:\(([\d.,][-+\d.,'e]*)\)|([\d.,][\d.,']*)-)$")  # (0.13) or 0.13-
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIMESTAMP = re.compile(
    rf"\[?(?:[a-z]{{3,9}},? )?(?:\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}|\d+:\d\d|\d\d?[- ]{_MONTH}[- ]\d|{_MONTH} \d\d?,? \d)"
    r"[-+\d:.,/ a-z\]]*"
)
# A number with an optional unit, or a missing value. These start with a sign, but are data.
_SIGNED_VALUE = re.compile(r"(?i)[-+](?:[\d.,:' ]*\d\.?(?:[ed][-+]?\d+)? ?(?:%|[^\W\d]{0,7})|inf(?:inity)?|nan|-)")
_FORMULA_CELL = re.compile(r'(\s*"?\s*)([-=+@].*?)("?\s*)', re.S)
_FORMULA_HINT = re.compile(r"[=@]|[-+](?![\d.]+(?:[,;\t|]|$))")  # rules out most lines faster than splitting them
_CONFUSABLES = str.maketrans({"\u2212": "-", "\u2013": "-", "\u2019": "'", "\u200b": None, "\ufeff": None})


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, including their quotes and padding."""
    if separator != WHITESPACE_SEPARATOR and '"' not in line:
        return line.split(separator)
    return _compile_cell_pattern(separator).findall(line)


@functools.cache
def _compile_cell_pattern(separator: str) -> re.Pattern[str]:
    if separator == WHITESPACE_SEPARATOR:
        return re.compile(r'\s*+(?:"(?:[^"]|"")*+"(?!\S)|\S+)')
    escaped = re.escape(separator)
    return re.compile(rf'(?:^|(?<={escaped}))(?: *"(?:[^"]|"")*+" *(?={escaped}|$)|[^{escaped}]*)(?={escaped}|$)')


def unquote_cell(cell: str) -> str:
    """Return `cell` without its padding and quotes."""
    cell = cell.strip()
    if len(cell) > 1 and cell[0] == cell[-1] and cell[0] in "\"'":
        return cell[1:-1].replace('""', '"').strip()
    return cell


def normalize_cell(cell: str) -> str:
    """Return `cell` unquoted and in lower case, with ASCII signs and digits, and a negative number's sign first."""
    cell = unquote_cell(cell)
    cell = (cell if cell.isascii() else unicodedata.normalize("NFKC", cell).translate(_CONFUSABLES).strip()).lower()
    return _ACCOUNTING_NEGATIVE.sub(r"-\1\2", cell) if cell.endswith((")", "-")) else cell


def classify_cell(cell: str) -> CellKind:
    """Return the kind of `cell`. A "timestamp" has the form of a date or a time of day; a "gap" is a missing value."""
    if _UNGROUPED_NUMBER.fullmatch(cell):  # fast path: most cells need no normalisation
        return "number"
    cell = normalize_cell(cell)
    if cell in _MISSING_VALUE_TOKENS:
        return "gap"
    if _UNGROUPED_NUMBER.fullmatch(cell) or _GROUPED_NUMBER.fullmatch(cell):
        return "number"
    return "timestamp" if _TIMESTAMP.fullmatch(cell) else "text"


def detect_decimal_mark(cell: str) -> str:
    """Return the decimal mark in `cell`, or "" if it has none or is ambiguous."""
    cell = normalize_cell(cell)
    if _AMBIGUOUS_NUMBER.fullmatch(cell):
        return ""
    if match := _GROUPED_NUMBER.fullmatch(cell):
        return {".": ",", ",": "."}.get(match[1]) or "".join(mark for mark in ".," if mark in cell)
    return "".join(mark for mark in ".," if mark in cell) if _UNGROUPED_NUMBER.fullmatch(cell) else ""


def is_ambiguous_number(cell: str) -> bool:
    """Return whether `cell` is a number such as 1,234, whose mark may be a decimal or a thousands separator."""
    return bool(_AMBIGUOUS_NUMBER.fullmatch(normalize_cell(cell)))


def parse_number(cell: str, decimal_mark: str) -> float | None:
    """Return the value of `cell`: NaN if it is missing, None if it is not an unambiguous number."""
    cell = normalize_cell(cell)
    if cell in _MISSING_VALUE_TOKENS:
        return math.nan
    if _AMBIGUOUS_NUMBER.fullmatch(cell):
        return float(cell.replace(",", ".")) if decimal_mark and decimal_mark in cell else None
    if match := _GROUPED_NUMBER.fullmatch(cell):
        cell = cell.replace(match[1], "")
    return float(cell.replace(",", ".").replace("d", "e")) if _UNGROUPED_NUMBER.fullmatch(cell) else None


def quote_cell(text: str, separator: str) -> str:
    """Return `text` as a CSV cell: in quotes if it contains `separator`, a quote or a line break."""
    return '"' + text.replace('"', '""') + '"' if set(text) & {separator, '"', "\r", "\n"} else text


def requote_cell(cell: str, separator: str) -> str:
    """Return a cell from another table, adding quotes if it contains `separator` and has none."""
    cell = cell.strip()
    return quote_cell(cell, separator) if separator in cell and not cell.startswith('"') else cell


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would otherwise evaluate it as a formula."""
    is_formula = len(text) > 1 and text[0] in "=+-@\t\r" and not _SIGNED_VALUE.fullmatch(text)
    return f"'{text}" if is_formula else text


def escape_cell(cell: str) -> str:
    """Apply `escape_formula` to a cell as it is in a file, keeping its quotes and padding."""
    if not (match := _FORMULA_CELL.fullmatch(cell)):
        return cell
    return match[1] + escape_formula(match[2]) + match[3]


def escape_line(line: str, separator: str) -> str:
    """Apply `escape_cell` to each cell of `line`."""
    if not _FORMULA_HINT.search(line):
        return line
    return ("" if separator == WHITESPACE_SEPARATOR else separator).join(map(escape_cell, split_cells(line, separator)))

"""Parsing the lines above the numeric block: column names, units, and a stated sampling rate."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from widrow.io.tables.cells import (
    WHITESPACE_SEPARATOR,
    CellKind,
    classify_cell,
    parse_number,
    split_cells,
    unquote_cell,
)

COMMENT_PREFIX = re.compile(r"\s*(?:#(?!N/A|[A-Z/0]+[!?])|%|//)+\s*")

_UNIT_SECONDS = {"s": 1, "sec": 1, "second": 1, "min": 60, "minute": 60, "h": 3600, "hr": 3600, "hour": 3600}
_PREFIX_FACTORS = {"": 1.0, "m": 1e-3, "milli": 1e-3, "u": 1e-6, "μ": 1e-6, "micro": 1e-6, "n": 1e-9, "nano": 1e-9}
_DURATION = re.compile(
    rf"(\d*\.?\d+(?:e-?\d+)?)? ?({'|'.join(_PREFIX_FACTORS)})({'|'.join(_UNIT_SECONDS)})s?|(millis|micros)"
)
_UNIT_SYMBOL = (
    r"(?:[pnuµμmckMG]|(?i:milli|micro))?(?:[sVAgmTNKWJ]|Pa|Hz|Ω|(?i:sec|second|volt|amp|ampere|ohm|newton|bar|rad)s?)"
    r"|(?i:sequence|min|h|mmHg|deg|°[CF]?|%|dB\w*|bpm|counts?|adu|lsb|a\.?u\.?|nu|samples?|hh:mm:ss\S*)"
)
_UNIT = re.compile(rf"[(\[].*[)\]]|(?:[\d.]+ ?)?(?:{_UNIT_SYMBOL})(?:\^?[23²³])?(?:[/*·]\S+)?")
_HEADER_CANDIDATE = re.compile(r'(?!"?sep=).*(?:[^\W_]|%\W*$)')  # "sep=" is a hint for Excel
_NAME_AND_UNIT = re.compile(r"(.*\S)\s*(?:\(([^()]*)\)|\[([^\[\]]*)\])")

_VALUE_WITH_UNIT = r"[ _]?(?:in )?[(\[]?(?P<before>[a-zµμ/]{1,7}\b)?[^\w.-]*"
_VALUE_WITH_UNIT += r"(?P<value>\d+(?:[.,']\d+| \d{3}\b)*(?:e[-+]?\d+)?)[\s,;\"]*(?P<after>[a-zµμ/]*)"
_RATE = re.compile(
    r"(?:sampl(?:e|ing)[ _-]?(?:rate|freq(?:uency)?)|sampled at|abtastrate|\b(?:fs|srate|sfreq)|^\W*rate)"
    rf"{_VALUE_WITH_UNIT}",
    re.I,
)
_INTERVAL = re.compile(rf"(?:sampl(?:e|ing)[ _-]?(?:interval|period)|\bdelta[ _]?[xt]|\bdt){_VALUE_WITH_UNIT}", re.I)
# Keys whose value is in the line below: Vicon's section titles, and Rigol's sampling interval.
_STACKED_KEYS = dict.fromkeys(["devices", "trajectories", "model outputs", "joints"], "fs") | {"increment": "dt"}
_RATE_UNIT = re.compile(r"([kKMG]?)(?i:hz|hertz|sps|(?:sa?|samples)(?:/s(?:ec(?:ond)?)?)?|)")


class TableHeader(NamedTuple):
    """The name and unit of each column, and the indices of the lines that contain them."""

    names: tuple[str, ...] = ()  # "" for a column with none
    units: tuple[str, ...] = ()
    line_indices: tuple[int, ...] = ()


def find_header(preamble: Sequence[str], separator: str, kinds: Sequence[CellKind]) -> TableHeader:
    """Return the names and units in the last lines of `preamble`, if they have a cell for each column."""
    line_indices = [index for index, line in enumerate(preamble) if _HEADER_CANDIDATE.match(line)][-2:]
    rows = [_split_header_line(preamble[index], separator, kinds) for index in line_indices]
    if len(rows) == 2 and rows[0] and rows[1] and _is_unit_row(rows[1]) and not _is_unit_row(rows[0]):
        units = [unit[1:-1] if re.fullmatch(r"[(\[].*[)\]]", unit) else re.sub("^-+$", "", unit) for unit in rows[1]]
        names, inline_units = zip(*map(split_known_unit, rows[0]), strict=True)
        unit_pairs = zip(inline_units, units + [""] * len(names), strict=False)
        merged_units = tuple(row_unit or inline_unit for inline_unit, row_unit in unit_pairs)
        return TableHeader(names, merged_units, tuple(line_indices))
    if rows and 2 * sum(map(bool, rows[-1])) >= kinds.count("number") > 0:
        names, inline_units = zip(*map(split_known_unit, rows[-1]), strict=True)
        return TableHeader(names, inline_units, (line_indices[-1],))
    return TableHeader()


def _split_header_line(line: str, separator: str, kinds: Sequence[CellKind]) -> list[str]:
    """Return the cells of a candidate header line, or an empty list if it is a title."""
    if parse_stated_rate([line], separator, ".") or (len(kinds) == 1 and re.search(r"\w: |\w ?= ?\w", line)):
        return []
    required_count = max(index for index, kind in enumerate(kinds) if kind != "gap") + 1
    candidate_texts = [line[comment.end() :], line] if (comment := COMMENT_PREFIX.match(line)) else [line]
    for text in candidate_texts:
        candidate_splits = [split_cells(text, separator)]
        if separator == WHITESPACE_SEPARATOR:  # names may contain spaces
            candidate_splits += [re.findall(r"\S+(?: [(\[]\S*[)\]])?", text), re.split(r"\s{2,}|\t|,", text.strip())]
        for cells in candidate_splits:
            if "timestamp" in map(classify_cell, cells):  # a title, such as "Date,2024-01-02"
                return []
            allows_extra_cells = separator != WHITESPACE_SEPARATOR and len(kinds) > 1
            if len(cells) == required_count or (allows_extra_cells and len(cells) > required_count):
                return [re.sub(r"^'(?=[-=+@])", "", " ".join(unquote_cell(cell).split())) for cell in cells]
    return []


def _is_unit_row(cells: Sequence[str]) -> bool:
    nonempty_cells = [cell for cell in cells if classify_cell(cell) != "gap"]
    return 2 * sum(bool(_UNIT.fullmatch(cell)) for cell in nonempty_cells) >= len(nonempty_cells)


def split_heading(text: str) -> tuple[str, str]:
    """Split "name [unit]" or "name (unit)". Without either, the unit is empty."""
    match = _NAME_AND_UNIT.fullmatch(text)
    return (match[1], match[2] or match[3] or "") if match else (text, "")


def split_known_unit(cell: str) -> tuple[str, str]:
    """Split off a unit in square brackets, or a known unit in parentheses."""
    name, unit = split_heading(cell)
    return (name, unit) if cell.endswith("]") or _UNIT.fullmatch(unit) or parse_time_unit(unit) else (cell, "")


def guess_unit(name: str) -> str:
    """Return a possible unit at the end of `name` that is too uncertain to split off: "Temp (C)", "depth_mm"."""
    if match := _NAME_AND_UNIT.fullmatch(name):
        return match[2] or ""
    *leading_words, last_word = re.split(r"[\s_/]+", name)
    is_unit = last_word in ("C", "F", "degC", "degF") or _UNIT.fullmatch(last_word)
    return last_word if leading_words and is_unit else ""


def format_heading(name: str, unit: str) -> str:
    """Return "name [unit]", or `name` if `unit` is empty."""
    return f"{name} [{unit}]" if unit else name


def parse_time_unit(unit: str) -> float | None:
    """Return the length in seconds of a unit such as "ms" or "0.008 sec", or None if it is not a time unit."""
    if not (match := _DURATION.fullmatch(unit.casefold())):
        return None
    if match[4]:  # "millis" or "micros"
        return _PREFIX_FACTORS[match[4][:-1]]
    return float(match[1] or 1) * _PREFIX_FACTORS[match[2]] * _UNIT_SECONDS[match[3]]


def parse_stated_rate(lines: Sequence[str], separator: str, decimal_mark: str) -> float | None:
    """Return the sampling rate in Hz that one of `lines` states as a rate or an interval, or None."""
    for pattern in (_RATE, _INTERVAL):
        for match in filter(None, map(pattern.search, lines)):
            has_trailing_unit = parse_time_unit(match["after"]) or re.search("(?i)hz|sps|/", match["after"])
            trailing_unit = match["after"] if has_trailing_unit else ""
            text, unit = match["value"], match["before"] or trailing_unit
            if separator == "," and not trailing_unit.lower().endswith("hz"):
                text = text.split(",")[0]
            if (value := parse_number(text, decimal_mark)) is None and pattern is _RATE:
                value = parse_number(re.sub("[.,]", "", text), decimal_mark)  # the mark is a thousands separator
            if value and 0 < (rate := _convert_to_hertz(value, unit, is_rate=pattern is _RATE)) < math.inf:
                return float(f"{rate:.12g}")
    return None


def join_stacked_values(lines: Sequence[str], separator: str) -> Iterator[str]:
    """Yield "key: value" for each number in `lines` that has text directly above it."""
    for keys, values in itertools.pairwise(split_cells(line, separator) for line in lines):
        for key, value in zip(map(unquote_cell, keys), values, strict=False):
            if classify_cell(value) == "number" and classify_cell(key) == "text" and not re.search(r"\d", key):
                yield f"{_STACKED_KEYS.get(key.lower(), key)}: {unquote_cell(value)}"


def _convert_to_hertz(value: float, unit: str, *, is_rate: bool) -> float:
    """Return the rate in Hz, or NaN if the unit is ambiguous.

    For example, a "sample rate divider" is not a rate, and an interval of 4 may be in milliseconds.
    """
    if seconds := parse_time_unit(unit):
        return 1 / value / seconds
    if not is_rate:
        return math.nan if unit or value.is_integer() else 1 / value
    match = _RATE_UNIT.fullmatch(unit)
    return value * {"K": 1e3, "M": 1e6, "G": 1e9}.get(match[1].upper(), 1) if match else math.nan

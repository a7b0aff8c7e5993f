"""Reading a text file as blocks of lines."""

import contextlib
import copy
import functools
import io
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import numpy as np

from widrow.errors import WidrowError
from widrow.io.compression import open_compressed, open_decompressed
from widrow.validation import Array

MAX_LINE_CHARACTERS = 2**20
EMBEDDED_NEWLINE = "\x1e"  # replaces a line break inside a quoted cell, so that each row is one string

_BLOCK_CHARACTERS = 2**20
_ENCODING_PREFIX_BYTES = 2**16  # used to detect the encoding
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "utf_16_le", "utf_16_be", "latin_1"]
_QUOTED_CELL = re.compile(r'(?<![^\n,;\t|])"(?:[^"]|"")*+"(?![^\n,;\t|])')
_MAX_LINES_PER_CELL = 100


@dataclass
class LineBlock:
    """A block of complete lines."""

    text: str
    start_line: int  # the number of `lines` in earlier blocks
    first_line_number: int = 1  # from 1, counting line breaks inside cells
    progress_fraction: float = 1  # of the file, up to the end of this block

    @functools.cached_property
    def lines(self) -> list[str]:
        return self.text.removesuffix("\n").split("\n") if self.text else []

    @functools.cached_property
    def utf8_bytes(self) -> bytes:
        """The text encoded as UTF-8, with a line feed after the last line."""
        text = self.text if self.text.endswith("\n") or not self.text else self.text + "\n"
        return text.encode(errors="surrogateescape")

    @functools.cached_property
    def line_count(self) -> int:
        """`len(lines)`, at about a tenth of the cost."""
        return int(np.count_nonzero(np.frombuffer(self.utf8_bytes, np.uint8) == ord("\n")))

    def get_line_number(self, index: int) -> int:
        """Return the line number of `lines[index]` in the file, counted from 1."""
        return self.first_line_number + index + sum(line.count(EMBEDDED_NEWLINE) for line in self.lines[:index])


@dataclass(frozen=True)
class TextFile:
    """A text file and its encoding. Undecodable bytes are preserved when it is read and rewritten."""

    path: Path
    encoding: str = "utf_8"
    newline: str = "\n"
    content: Array | None = None  # if set, these bytes are read instead of the file
    # For text that is generated from a binary format:
    separator: str = ""
    description: str = ""
    other_parts: tuple[str, ...] = ()  # of the file, which only an output of the same format keeps

    @classmethod
    def from_path(cls, path: Path) -> TextFile:
        with path.open("rb") as binary_file, open_decompressed(binary_file, path) as file:
            prefix = file.read(_ENCODING_PREFIX_BYTES)
            if file.read(1):  # a truncated multibyte character would rule out UTF-8
                prefix = prefix.rstrip(bytes(range(128, 256)))
        # Digits provide no language statistics, so no encoding is ruled out for looking unlike a language.
        match = charset_normalizer.from_bytes(prefix, steps=1, cp_isolation=_ENCODINGS, threshold=math.inf).best()
        assert match is not None  # Latin-1 decodes any bytes
        newline = re.search(r"\r\n|\r(?!\r)|\n", str(match))
        encoding = "utf_8_sig" if match.bom and match.encoding == "utf_8" else match.encoding
        return cls(path, encoding, newline[0] if newline else "\n")

    def can_encode(self, text: str) -> bool:
        """Return whether the encoding can represent every character of `text`."""
        return text.encode(self.encoding, "replace").decode(self.encoding) == text

    @contextlib.contextmanager
    def open_output(self, path: Path) -> Iterator[TextIO]:
        """Open `path` for writing, with the encoding and line ending of this file."""
        with (
            open_compressed(path) as stream,
            io.TextIOWrapper(stream, self.encoding, self._error_handler, self.newline) as file,
        ):
            yield file

    def detach(self) -> TextFile:
        """Return a copy that stays valid without the file."""
        return copy.replace(self, content=np.fromfile(self.path, np.uint8))

    def read_typed_columns(self, columns: Sequence[int]) -> list[Any]:
        """Return a Series for each of `columns`, or an empty list if the file stores no column types."""
        return []

    @property
    def size(self) -> int:
        """The file size in bytes."""
        return self.path.stat().st_size if self.content is None else len(self.content)

    def iter_blocks(self, size_factor: int = 1) -> Iterator[LineBlock]:
        """Yield the file in blocks, with line feeds as line endings. `size_factor` enlarges all but the first."""
        size = self.size
        binary_file = self.path.open("rb") if self.content is None else io.BytesIO(self.content.data)
        start_line = 0
        line_number = 1
        with (
            binary_file,
            open_decompressed(binary_file, self.path) as stream,
            io.TextIOWrapper(stream, self.encoding, self._error_handler) as file,
        ):
            while text := self._read_complete_rows(file, _BLOCK_CHARACTERS * (size_factor if start_line else 1)):
                block = LineBlock(text, start_line, line_number, binary_file.tell() / size)
                yield block
                start_line += block.line_count
                line_number += block.line_count + (text.count(EMBEDDED_NEWLINE) if EMBEDDED_NEWLINE in text else 0)

    @property
    def _error_handler(self) -> str:
        return "replace" if self.encoding.startswith(("utf_16", "utf_32")) else "surrogateescape"

    def _read_complete_rows(self, file: TextIO, character_count: int) -> str:
        text = file.read(character_count)
        text += file.readline(MAX_LINE_CHARACTERS)
        if len(text) - text.rfind("\n") > MAX_LINE_CHARACTERS:
            raise WidrowError(f"{self.path} has a line of over {MAX_LINE_CHARACTERS:,} characters; use one per sample")
        if '"' not in text or _has_balanced_quotes_per_line(text):
            return text
        for _ in range(_MAX_LINES_PER_CELL):
            if text.count('"') % 2 == 0:
                break
            text += file.readline(MAX_LINE_CHARACTERS)
        return _QUOTED_CELL.sub(lambda cell: cell[0].replace("\n", EMBEDDED_NEWLINE), text)


def _has_balanced_quotes_per_line(text: str) -> bool:
    utf8_bytes = np.frombuffer(text.encode(errors="surrogateescape"), np.uint8)
    quote_offsets = np.flatnonzero(utf8_bytes == ord('"'))
    newline_offsets = np.flatnonzero(utf8_bytes == ord("\n"))
    return not (np.searchsorted(quote_offsets, newline_offsets) % 2).any()

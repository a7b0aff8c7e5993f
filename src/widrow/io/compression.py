"""Files whose last suffix names a compression method, such as data.csv.gz."""

import bz2
import contextlib
import gzip
import importlib
import lzma
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, Literal

from widrow.errors import WidrowError
from widrow.io.parser_errors import translate_parser_errors

_CODECS: dict[str, Callable[[IO[bytes], Any], Any]] = {
    ".bz2": bz2.open,
    # Without a timestamp, equal content gives an equal file. Level 6 is the default of the gzip command.
    ".gz": lambda file, mode: gzip.GzipFile(mode=mode, compresslevel=6, fileobj=file, mtime=0),
    ".xz": lzma.open,
    ".zst": lambda file, mode: importlib.import_module("compression.zstd").open(file, mode),  # optional in CPython
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in (*_CODECS, ".zip")


def get_content_suffix(path: Path) -> str:
    """Return the suffix that precedes any compression suffix, in lower case."""
    return Path(path.stem if is_compressed(path) else path).suffix.lower()


@contextlib.contextmanager
def open_decompressed(file: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """Yield a stream of the content of `file`, which holds the bytes of `path`."""
    if not is_compressed(path):
        yield file
        return
    with translate_parser_errors(f"{path} cannot be decompressed"), _open_codec(file, path, "r") as stream:
        yield stream


@contextlib.contextmanager
def open_compressed(path: Path) -> Iterator[IO[bytes]]:
    """Create `path`, and yield a stream that compresses as its suffix specifies."""
    with (
        path.open("wb") as file,
        _open_codec(file, path, "w") if is_compressed(path) else contextlib.nullcontext(file) as stream,
    ):
        yield stream


@contextlib.contextmanager
def _open_codec(file: IO[bytes], path: Path, mode: Literal["r", "w"]) -> Iterator[Any]:
    suffix = path.suffix.lower()
    if suffix != ".zip":
        with _CODECS[suffix](file, mode) as stream:
            yield stream
        return
    with zipfile.ZipFile(file, mode, zipfile.ZIP_DEFLATED) as archive:
        names = [name for name in archive.namelist() if not (name.endswith("/") or name.startswith("__MACOSX/"))]
        if mode == "r" and len(names) != 1:
            raise WidrowError(f"{path} contains {len(names):,} files, but must contain one table; extract it")
        with archive.open(names[0] if names else path.stem, mode, force_zip64=True) as stream:
            yield stream

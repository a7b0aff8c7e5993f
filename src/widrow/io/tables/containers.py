"""The binary formats that contain a table. Each is presented as CSV text, so that one parser serves all tables.

The module of a format has `open_table(path)`, which returns a `TextFile`, and `write_table(path, output)`.
"""

import importlib
from pathlib import Path
from types import ModuleType

from widrow.io.tables.text import TextFile

_MODULES = {".xlsx": "workbook", ".parquet": "parquet"}


def import_container_module(path: Path) -> ModuleType | None:
    """Return the module for the suffix of `path`, or None if it is a text file."""
    name = _MODULES.get(path.suffix.lower())
    return importlib.import_module(f"widrow.io.tables.{name}") if name else None


def open_table(path: Path) -> TextFile:
    """Return the text of the table at `path`."""
    module = import_container_module(path)
    text_file: TextFile = module.open_table(path) if module else TextFile.from_path(path)
    return text_file


def get_text_name(path: Path) -> str:
    """Return the file name for a copy of the text of the table at `path`."""
    return f"{path.name}.csv" if path.suffix.lower() in _MODULES else path.name

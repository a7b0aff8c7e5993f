"""Imports of optional dependencies."""

import importlib
from types import ModuleType

from widrow.errors import WidrowError


def import_optional(module: str, purpose: str, extra: str = "formats") -> ModuleType:
    """Import and return `module`, or raise `WidrowError` with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        remedy = f'in a clone of widrow, run pip install ".[{extra}]"'
        raise WidrowError(f"{purpose} needs the {module} library; {remedy}") from None

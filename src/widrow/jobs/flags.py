"""Adds command-line flags to the notes and errors of lower layers, whose messages are shared with the Python API."""

import contextlib
from collections.abc import Iterator

from widrow.errors import RemedyParameter, WidrowError
from widrow.io.notes import get_remedy_parameter

_FLAG_HINTS: dict[RemedyParameter, str] = {
    "force": "To replace it, add --force.",
    "fs": "To set the sampling rate, use --fs.",
    "reference": "To select the reference channels, use --reference.",
    "sample_format": "To keep them, use --sample-format f32.",
}


def format_note(note: str) -> str:
    """Return `note` as a plain `str`, followed by the flag that resolves it, if any."""
    parameter = get_remedy_parameter(note)
    return f"{note} {_FLAG_HINTS[parameter]}" if parameter else str(note)


@contextlib.contextmanager
def add_flag_to_errors() -> Iterator[None]:
    """Append the flag to the message of a `WidrowError` that has a `parameter`. Nested uses append it once."""
    try:
        yield
    except WidrowError as error:
        if error.parameter is None:
            raise
        raise WidrowError(f"{error}. {_FLAG_HINTS[error.parameter]}") from None

"""Translating the exceptions of third-party parsers into `WidrowError`."""

import contextlib
from collections.abc import Iterator

from widrow.errors import WidrowError

_MAX_CAUSE_CHARACTERS = 200


@contextlib.contextmanager
def translate_parser_errors(message: str) -> Iterator[None]:
    """Re-raise any exception as `WidrowError` with `message`, except OS errors.

    Parsers raise arbitrary exception types for a corrupt file.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, WidrowError) or getattr(error, "errno", None):
            raise
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS] or type(error).__name__
        raise WidrowError(f"{message} ({cause})") from None

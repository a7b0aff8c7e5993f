"""Notes that a parameter resolves. Any other note is a plain `str`."""

from typing import Self

from widrow.errors import RemedyParameter


class Note(str):
    """A note's text, with the `parameter` that resolves it, so that no caller has to parse the text."""

    parameter: RemedyParameter | None

    def __new__(cls, text: str, parameter: RemedyParameter | None = None) -> Self:
        note = super().__new__(cls, text)
        note.parameter = parameter
        return note


def get_remedy_parameter(note: str) -> RemedyParameter | None:
    """Return the parameter that resolves `note`, if there is one."""
    return note.parameter if isinstance(note, Note) else None

"""The base class of task results, which provide a text summary and a JSON-serialisable one."""

import abc
import math
from typing import Any


class Result(abc.ABC):
    """The result of a task. Printing it gives `text()`."""

    @abc.abstractmethod
    def text(self) -> str:
        """Return a summary of the selected settings and the results."""

    @abc.abstractmethod
    def as_dict(self) -> dict[str, Any]:
        """Return the summary as data that strict JSON can represent."""

    def __repr__(self) -> str:
        return self.text()


def as_finite_or_none(value: float) -> float | None:
    """Return `value` as a float, or None if it is NaN or infinite, which JSON cannot represent."""
    return float(value) if math.isfinite(value) else None

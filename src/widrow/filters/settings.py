"""Declaration and validation of filter options."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypedDict, cast

from numpy.typing import ArrayLike

from widrow.validation import Array


class Configurable(Protocol):
    """The part of a filter that a `Setting` uses."""

    _settings: dict[str, Any]

    @property
    def _is_running(self) -> bool: ...

    def _apply_settings(self) -> None: ...


class FilterOptions(TypedDict, total=False):
    """The keywords that every filter takes; see `Filter`."""

    delays: Sequence[int] | Array | None
    bias: bool
    weights: ArrayLike | None
    record_every: int | None


class Setting[Value]:
    """A descriptor for a filter option, validated on assignment. Only a `live` option can change after construction.

    An option that the filter does not use is left unset, and reads as None.
    """

    def __init__(self, validate: Callable[[Any], Value], *, live: bool = False) -> None:
        self.validate = validate
        self.live = live

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: Configurable | None, owner: type) -> Value:
        return cast(Value, self if instance is None else instance._settings.get(self.name))

    def __set__(self, instance: Configurable, value: Value) -> None:
        if (self.name in instance._settings or instance._is_running) and not self.live:
            raise AttributeError(
                f"{self.name} is fixed at construction; construct a new filter with weights=old.weights"
            )
        instance._settings[self.name] = self.validate(value)
        instance._apply_settings()

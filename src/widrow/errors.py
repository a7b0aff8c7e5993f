"""Exceptions for errors that the user can correct."""

from typing import Literal

type RemedyParameter = Literal["force", "fs", "reference", "sample_format"]


class WidrowError(ValueError):
    """An argument or input is invalid. The message states the cause and the remedy."""

    def __init__(self, *args: object, parameter: RemedyParameter | None = None) -> None:
        super().__init__(*args)
        self.parameter = parameter  # the parameter that resolves the error; the CLI reports its flag


class DivergenceError(WidrowError):
    """The weights diverged. The filter is restored to its last stable state.

    Attributes
    ----------
    sample
        The sample index at which divergence was detected, relative to the start of the call; None if the step size
        was rejected before filtering.
    safe_mu
        A step size that is stable on the same input; None for a filter that has no step size.
    """

    def __init__(self, message: str, sample: int | None = None, safe_mu: float | None = None, remedy: str = "") -> None:
        super().__init__(message)
        self.sample = sample
        self.safe_mu = safe_mu
        self.remedy = remedy  # the end of the message, for callers that count samples from another origin

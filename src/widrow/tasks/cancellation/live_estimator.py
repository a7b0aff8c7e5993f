"""The protocol of a live estimator. Signals have the shape (samples, channels), and NaN marks a gap."""

from typing import Any, Protocol

from widrow.tasks.cancellation.channel_state import ChannelState
from widrow.tasks.cancellation.engine import Path
from widrow.validation import Array


class LiveEstimator(Protocol):
    """A causal estimator of the interference."""

    frozen: bool  # if true, cancel with the current path and do not adapt

    def process(self, primary: Array, reference: Array) -> Array:
        """Return the cleaned primary, with a fixed latency that is independent of the chunk sizes."""

    def get_paths(self) -> list[Path]:
        """Return the current path to each channel."""

    def get_channel_states(self) -> list[ChannelState]:
        """Return the fitted state of each channel."""

    def warm_start(self, states: list[ChannelState]) -> None:
        """Continue from the states of any estimator. This one must not have processed any samples."""

    def export_checkpoint(self) -> list[Any]:
        """Return a copy of the internal state, as numbers, arrays and lists."""

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        """Validate and load what `export_checkpoint` returned for the same options and channel counts."""

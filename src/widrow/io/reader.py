"""The interface of every format: metadata, and samples that can be read by slices of time."""

import abc
import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from widrow.io.channels import ChannelRole
from widrow.io.roles import infer_roles
from widrow.mne_metadata import TypedChannels
from widrow.validation import Array, DType

type ProgressCallback = Callable[[str, float], None]  # (stage name, completed fraction of the stage)

USER_RATE_SOURCE = "as given"  # the `rate_source` when the caller passes `fs`
MAX_CHANNEL_COUNT = 20_000


def ignore_progress(stage: str, progress_fraction: float) -> None:
    """Discard a progress update. This is the default `ProgressCallback`."""


class ReadOptions(NamedTuple):
    """Options for opening a file."""

    progress: ProgressCallback = ignore_progress
    selectors: Sequence[str] = ()  # of the channels that the caller needs; they choose among a file's variables


@dataclass(frozen=True)
class RecordingMetadata:
    """The properties of a recording, without its samples."""

    sample_count: int
    fs: float | None
    channels: tuple[str, ...]
    units: tuple[str, ...]
    format_metadata: object = None  # format-specific properties needed to write a file like the input
    format_description: str = ""  # a short description of the format
    rate_source: str = "from the header"
    roles: tuple[ChannelRole, ...] = ()  # one for each channel, or empty if all are signals
    carried: tuple[str, ...] = ()  # parts of the file other than channels, which are written back unchanged
    notes: tuple[str, ...] = ()  # complete sentences on irregularities that may affect how the samples are interpreted
    # The rate of each channel, if they differ. Channels whose rate is not `fs` are read with a zero-order hold.
    channel_rates: tuple[float, ...] = ()
    multirate_suffix: str = ""  # the suffix of the only output format that preserves `channel_rates`
    discontinuities: tuple[int, ...] = ()  # the index of the first sample after each jump in time
    bad_intervals: tuple[tuple[int, int], ...] = ()  # the (start, stop) sample indices of each bad annotation
    typed_channels: TypedChannels | None = None  # if the format has channel types
    line_frequency: float | None = None  # of the mains, in Hz

    def expand_selectors(self, selectors: Sequence[str], *, is_reference: bool) -> Sequence[str]:
        """Return `selectors` with any channel types replaced by names, and without bad channels."""
        channels = self.typed_channels
        return channels.expand_selectors(selectors, is_reference=is_reference) if channels else selectors

    def format_loss_notes(self, format_name: str) -> list[str]:
        """Return a note for each part in `carried`, for an output format that cannot store them."""
        return [f"The output omits {part}, which {format_name} cannot store." for part in self.carried]

    @property
    def name_unit_pairs(self) -> list[tuple[str, str]]:
        """Each channel's name and unit."""
        return list(zip(self.channels, self.units, strict=True))

    def get_names_and_units(self, channels: Sequence[int]) -> tuple[list[str], list[str]]:
        """Return the names and the units of the channels with these indices."""
        return [self.channels[index] for index in channels], [self.units[index] for index in channels]

    @property
    def signal_indices(self) -> list[int]:
        """The indices of the channels that are not triggers, status words, counters, timestamps or calendar fields."""
        roles = self.roles or [ChannelRole.SIGNAL] * len(self.channels)
        return [index for index, role in enumerate(roles) if role is ChannelRole.SIGNAL]


class Reader(abc.ABC):
    """An open file. `reader[start:stop]` is an array of shape (samples, channels), in any order and repeatedly."""

    path: Path
    metadata: RecordingMetadata
    dtype: DType
    stores_integers = False  # whether all samples are integers in the file, and are scaled when read

    @abc.abstractmethod
    def _read(self, start: int, stop: int) -> Array: ...

    def close(self) -> None:  # noqa: B027 (most formats keep no file open)
        """Release the file."""

    def select_channel_rate(self, channels: Sequence[int]) -> None:  # noqa: B027 (most formats have one rate)
        """For a multirate file, read at the sampling rate of `channels`, which must all have the same rate."""

    def assign_roles(self) -> None:
        """Complete `metadata.roles` from the names and samples of the channels."""
        metadata = self.metadata
        roles = metadata.roles or [ChannelRole.SIGNAL] * self.shape[1]
        roles = infer_roles(self.__getitem__, metadata.sample_count, metadata.channels, roles, self.stores_integers)
        self.metadata = copy.replace(metadata, roles=tuple(roles))

    def detach(self) -> tuple[Array, object]:
        """Return all samples and format metadata that stays valid without the file. Call this last."""
        return self[:], self.metadata.format_metadata

    @property
    def shape(self) -> tuple[int, int]:
        return self.metadata.sample_count, len(self.metadata.channels)

    def __getitem__(self, rows: slice, /) -> Array:
        start, stop, _ = rows.indices(self.metadata.sample_count)
        return self._read(start, stop) if start < stop else np.empty((0, self.shape[1]), self.dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

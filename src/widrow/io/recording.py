"""A recording held in memory."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from widrow.errors import WidrowError
from widrow.io.channels import format_channel_list, make_default_channel_names, select_channels
from widrow.io.reader import RecordingMetadata
from widrow.tasks.formatting import format_rate
from widrow.validation import Array, RecordingBase, as_signal, validate_sampling_rate


@dataclass(eq=False, repr=False)
class Recording(RecordingBase):
    """Samples with their sampling rate and channel names. `recording["name"]` gets or sets a channel.

    Parameters
    ----------
    data
        The samples, of shape (samples, channels); a 1-D array is one channel. NaN is a gap.
    fs
        The sampling rate in Hz, or None if it is unknown.
    channels, units
        The name and the unit of each channel; an unknown unit is "".
    origin
        The metadata of the source file, whose conventions `widrow.write` keeps.

    Examples
    --------
    >>> recording = Recording([[1, 10], [2, 20]], fs=250, channels=["abdomen", "chest"])
    >>> recording["Chest"].tolist()
    [10.0, 20.0]
    """

    data: Array
    fs: float | None = None
    channels: Sequence[str] = ()
    units: Sequence[str] = ()
    origin: RecordingMetadata | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        data = as_signal("data", self.data)
        data = data if data.dtype.kind in "fc" else data.astype(float)
        self.data = data[:, None] if data.ndim == 1 else data
        self.fs = validate_sampling_rate(self.fs)
        channel_count = self.data.shape[1]
        self.channels = _validate_channel_strings("channels", self.channels, make_default_channel_names(channel_count))
        self.units = _validate_channel_strings("units", self.units, ("",) * channel_count)

    @property
    def discontinuities(self) -> tuple[int, ...]:
        """The index of the first sample after each jump in the file's times, for `widrow.cancel`."""
        return self.origin.discontinuities if self.origin else ()

    def __getitem__(self, selectors: str | int | Sequence[str | int]) -> Array:
        """Return the channels with these names, patterns or numbers from 1; 1-D if a single selector matches one."""
        return self.data[:, self._select_columns(selectors)]

    def __setitem__(self, selectors: str | int | Sequence[str | int], values: Array) -> None:
        """Replace the samples of these channels."""
        self.data[:, self._select_columns(selectors)] = values

    def _select_columns(self, selectors: str | int | Sequence[str | int]) -> int | list[int]:
        selected_indices = select_channels(self.channels, as_selectors(selectors), "the recording")
        is_single = len(selected_indices) == 1 and isinstance(selectors, str | int)
        return selected_indices[0] if is_single else selected_indices

    def __repr__(self) -> str:
        rate_text = format_rate(self.fs) if self.fs else "an unknown rate"
        channel_list = format_channel_list(self.channels)
        return f"<Recording of {len(self.data):,} samples at {rate_text}; channels {channel_list}>"


def make_recording(data: Array, metadata: RecordingMetadata, selected_indices: Sequence[int] = ()) -> Recording:
    """Return a `Recording` of the channels in `selected_indices`, or of all channels if it is empty."""
    if not selected_indices or list(selected_indices) == list(range(data.shape[1])):
        return Recording(data, metadata.fs, metadata.channels, metadata.units, origin=metadata)
    names, units = metadata.get_names_and_units(selected_indices)
    return Recording(data[:, selected_indices], metadata.fs, names, units, origin=metadata)


def as_selectors(selectors: str | int | Sequence[str | int]) -> list[str]:
    """Return one or several channel names or numbers as a list of strings."""
    return [str(selector) for selector in ([selectors] if isinstance(selectors, str | int) else selectors)]


def _validate_channel_strings(name: str, raw_value: Sequence[str], default: tuple[str, ...]) -> list[str]:
    strings = as_selectors(raw_value) or list(default)
    if len(strings) != len(default):
        raise WidrowError(
            f"{name} has {len(strings)} entries, but data has {len(default)} channels; "
            "give one per channel, with time along axis 0"
        )
    return strings

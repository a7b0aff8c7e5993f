"""Reading a file that is a sequence of frames, in each of which a channel has a fixed number of samples."""

import abc
import copy
from collections.abc import Iterable, Sequence

import numpy as np

from widrow.errors import WidrowError
from widrow.io.channels import ChannelRole
from widrow.io.reader import USER_RATE_SOURCE, Reader
from widrow.validation import Array


class FrameReader(Reader):
    """Reads at the rate of any channel. Channels of other rates are converted by zero-order hold."""

    dtype = np.dtype(np.float64)
    stores_integers = True
    _discontinuous_frames: Sequence[int] = ()  # the indices of the frames that follow a jump in time

    @abc.abstractmethod
    def _read_frames(self, start: int, stop: int) -> Iterable[Array]:
        """Return the samples of each channel, with one row per frame."""

    def _set_frames(self, frame_count: int, lengths: Sequence[int], rates: Sequence[float]) -> None:
        """Store each channel's samples per frame and rate, and select the rate with the most samples in all."""
        self._frame_count, self._lengths, self._rates = frame_count, lengths, tuple(rates)
        self.metadata = copy.replace(self.metadata, channel_rates=self._rates if len(set(rates)) > 1 else ())
        self._set_rate(lengths.index(max(dict.fromkeys(lengths), key=lambda length: length * lengths.count(length))))

    def _set_rate(self, channel: int) -> None:
        length = self._lengths[channel]
        fs = self.metadata.fs if self.metadata.rate_source == USER_RATE_SOURCE else self._rates[channel]
        roles = tuple(ChannelRole.SIGNAL if other == length else ChannelRole.OTHER_RATE for other in self._lengths)
        discontinuities = tuple(frame * length for frame in self._discontinuous_frames)
        self.metadata = copy.replace(
            self.metadata, sample_count=self._frame_count * length, fs=fs, roles=roles, discontinuities=discontinuities
        )

    def select_channel_rate(self, channels: Sequence[int]) -> None:
        names_by_rate = {self._rates[index]: self.metadata.channels[index] for index in reversed(channels)}
        if len(names_by_rate) > 1:
            examples = ", ".join(f"{name} has {rate:g} Hz" for rate, name in reversed(names_by_rate.items()))
            raise WidrowError(f"the channels of {self.path} differ in rate ({examples}); select channels of one rate")
        if self.metadata.roles[channels[0]] is ChannelRole.OTHER_RATE:
            self._set_rate(channels[0])
            self.assign_roles()

    def _read(self, start: int, stop: int) -> Array:
        length = self.shape[0] // self._frame_count
        first_frame, skipped_count = divmod(start, length)
        stop_frame = -(-stop // length)
        channels = np.empty((self.shape[1], stop_frame - first_frame, length))
        for index, frames in enumerate(self._read_frames(first_frame, stop_frame)):
            own_length = frames.shape[1]
            channels[index] = frames if own_length == length else frames[:, np.arange(length) * own_length // length]
        return channels.reshape(len(channels), -1).T[skipped_count : skipped_count + stop - start]

"""The result of `cancel`: the signals, their report, and the fitted model."""

import functools
from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.tasks.cancellation.breakdown import BreakdownAccumulator
from widrow.tasks.cancellation.report import Report
from widrow.tasks.cancellation.sources import iter_block_ranges
from widrow.tasks.summaries import Result
from widrow.validation import Array


@dataclass(frozen=True, repr=False)
class Cancellation(Result):
    """The result of `cancel`. Print it for a summary, or draw it with `widrow.plot`.

    The properties give one value for a 1-D primary, and otherwise one for each channel.

    Attributes
    ----------
    cleaned
        The primary without the interference, with the same shape and dtype.
    interference
        The removed signal: `primary - cleaned`.
    uncleaned
        For each sample, whether a gap in the reference affects it.
    report
        The selected parameters and the attenuation of each channel.
    axis
        The time axis of `cleaned`.
    """

    cleaned: Array
    interference: Array
    uncleaned: Array
    report: Report
    axis: int
    _scales: Array  # the typical size of each channel
    _apply_model: Callable[[ArrayLike, ArrayLike | None], Cancellation]

    def apply(self, primary: ArrayLike, reference: ArrayLike | None = None) -> Array:
        """Return other data, cleaned with the fitted model. A path that varied is replaced by its mean.

        The signals must have the channels, units, sampling rate and time axis of those that were fitted.
        """
        if self.report.events and not self.report.events.is_detected:
            raise WidrowError("apply cannot know the events of other data; call cancel with their indices as events")
        return self._apply_model(primary, reference).cleaned

    @property
    def fs(self) -> float | None:
        """The sampling rate in Hz, if it was given."""
        return self.report.fs

    @property
    def removed_db(self) -> Any:
        """The ratio of the primary's variance to that of the cleaned signal, in dB."""
        return self._squeeze_channels(np.array([channel.removed_db for channel in self.report.channels]))

    @property
    def taps(self) -> Any:
        """The length of the path in samples; 0 if no interference was detected."""
        return self._squeeze_channels(np.array([channel.path.taps for channel in self.report.channels]))

    @property
    def delay(self) -> Any:
        """The delay of the path's first tap in samples; negative if it uses future samples of the reference."""
        return self._squeeze_channels(np.array([channel.path.delay for channel in self.report.channels]))

    @property
    def path(self) -> Any:
        """The path over time: `.weights` of shape (times, taps, references), `.times`, `.memory` and `.jumps`.

        If it is nonlinear or has a carrier offset, the references first pass through its `.transform`.
        """
        return self._squeeze_channels([channel.path for channel in self.report.channels])

    @property
    def carrier_offset(self) -> Any:
        """The frequency shift from the references to the primary, in Hz, or in cycles per sample without `fs`."""
        transforms = (channel.path.transform for channel in self.report.channels)
        offsets = np.array([transform.carrier_offset if transform else 0.0 for transform in transforms])
        return self._squeeze_channels(offsets * (self.fs or 1))

    @property
    def shares(self) -> Any:
        """Each reference's fraction of the power removed by all references."""
        return self._squeeze_channels(np.array([channel.shares for channel in self.report.channels]))

    @property
    def hum(self) -> Any:
        """The `.frequency` and `.harmonics` of the strongest hum removed, or None."""
        return self._squeeze_channels([channel.hum for channel in self.report.channels])

    @property
    def hums(self) -> Any:
        """The same for every source of hum. `.track` has (sample index, frequency) pairs."""
        return self._squeeze_channels([channel.hums for channel in self.report.channels])

    @property
    def events(self) -> Array | None:
        """The sample index of each event, such as a beat's peak; empty if none was found, None without `events`."""
        return self.report.events.indices if self.report.events else None

    @property
    def template(self) -> Array | None:
        """The mean event, of shape (lags,) or (lags, channels), in the primary's units."""
        return self._squeeze_channels(self.report.events.template.T).T if self.report.events else None

    @property
    def template_lags(self) -> Array | None:
        """The lag in samples from an event's index to each row of `template`."""
        return self.report.events.lags if self.report.events else None

    def text(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> str:
        """Return a short summary of the selected parameters and the attenuation.

        Parameters
        ----------
        names, references
            A label for each channel and for each reference. By default they are numbered from 1.
        """
        return self._full_report.text(names, references)

    def as_dict(self, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return the summary as a JSON-serialisable dict. Lengths and times are in samples.

        Parameters
        ----------
        names
            A label for each channel. By default they are numbered from 1.
        """
        return self._full_report.as_dict(names)

    def _get_labels(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        """Return the channels' names and units and the references' names, if the input had them."""
        return (), (), ()

    def _get_columns(self) -> list[Array]:
        """Return `cleaned` and `interference` with shape (samples, channels). Epochs are concatenated."""
        signals = map(np.asarray, (self.cleaned, self.interference))
        return [np.moveaxis(signal, self.axis, self.axis // 2).reshape(self.report.samples, -1) for signal in signals]

    @functools.cached_property
    def _full_report(self) -> Report:
        """The report with its breakdown, which takes a pass over the signals."""
        cleaned, interference = self._get_columns()
        accumulator = BreakdownAccumulator(
            len(cleaned), self.fs, self._scales, resolves_lines=self.report.is_hum_requested
        )
        for start, stop in iter_block_ranges(*cleaned.shape):
            with np.errstate(invalid="ignore"):
                accumulator.add_block(cleaned[start:stop] + interference[start:stop], cleaned[start:stop])
        return replace(self.report, breakdown=accumulator.build_breakdown())

    def _squeeze_channels(self, values: Any) -> Any:
        """Return the only element of the per-channel `values` if the primary is 1-D, and otherwise all of them."""
        return values[0] if self.cleaned.ndim == 1 else values

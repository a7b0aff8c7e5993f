"""The summary of a cancellation: what was selected, what was removed, and what was wrong with the signals."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from widrow.tasks.cancellation.breakdown import Breakdown
from widrow.tasks.cancellation.engine import Finding, Hum, Path
from widrow.tasks.cancellation.events.summary import EventReport
from widrow.tasks.cancellation.hum.lines import (
    describe_steady_lines,
    find_strongest_channels,
    format_lines,
    measure_lines,
)
from widrow.tasks.cancellation.nonlinear.summary import describe_transform, format_transform
from widrow.tasks.cancellation.suppressor.advice import suggest_suppression
from widrow.tasks.formatting import format_count, format_duration, format_extent, make_labels, select_frequency_unit
from widrow.tasks.summaries import as_finite_or_none
from widrow.validation import Array

_MAX_LISTED_CHANNEL_COUNT = 16
_MAX_LISTED_JUMP_COUNT = 3
_MAX_LISTED_REFERENCE_COUNT = 4
_MAX_LISTED_HARMONIC_COUNT = 8
_MAX_LISTED_FINDING_COUNT = 4  # of each kind
_UNCHANGED_DB = 100  # a change this far below the signal is rounding error

_FINDING_SENTENCES = {
    "missing": "{signal} is missing throughout and was not used; check the channel selection and the sensor.",
    "flat": "{signal} is flat and cannot predict any interference; check the channel selection and the sensor.",
    "leakage": "{signal} also contains the signal of interest, so only its dominant source was removed.",
    "average": "{signal} is the mean of the channels, so each was cleaned with the mean of the others.",
    "lag": "{signal} lags the primary, so it was not used; only offline cancelling can compensate for that.",
    "saturation": "{signal} is saturated {when}; the interference there was left in.",
    "glitch": "{signal} has a glitch {when}, which was not subtracted.",
    "step": "{signal} has a step {when}, which was not subtracted.",
    "drift": "{signal} has a drift that the primary does not share, which was not subtracted.",
    "constant": "{signal} is constant {when}; those samples were left unchanged.",
    "coupling": "{signal} is AC-coupled, with a time constant of {time}; the references were filtered to match.",
    "trend": (
        "{signal} and the primary both have a slow trend, which was left in because it may be signal; "
        "to remove it, use common_trend=True or --common-trend."
    ),
}

# The references of a channel, if they differ: the one with its index, or all other channels.
type Pairing = Literal["paired", "crosstalk"]


@dataclass(frozen=True)
class ChannelReport:
    """The result for one channel of the primary."""

    removed_db: float  # the ratio of its variance before cancellation to its variance after
    path: Path
    hums: tuple[Hum, ...]  # one for each source
    has_events: bool = False

    @property
    def hum(self) -> Hum | None:
        """The strongest source of hum."""
        return max(self.hums, key=lambda hum: hum.energy, default=None)

    @property
    def shares(self) -> Array:
        """Each reference's fraction of the power removed by all references."""
        total = self.path.energies.sum()
        return self.path.energies / total if total else self.path.energies


@dataclass(frozen=True)
class Report:
    """The summary of a cancellation, without the signals. Its size is bounded for any length of recording."""

    samples: int
    fs: float | None
    method: str
    channels: tuple[ChannelReport, ...]
    uncleaned: int  # the number of samples that a gap in the reference affects
    findings: tuple[Finding, ...] = ()
    pairing: Pairing | None = None
    breakdown: Breakdown | None = None
    is_hum_requested: bool = False
    events: EventReport | None = None
    notes: tuple[str, ...] = ()  # complete sentences on the stages around the estimators
    is_suppressed: bool = False  # whether the residual echo suppressor followed them

    def text(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> str:
        """Return a text summary. `names` and `references` replace the default labels, which are numbered from 1."""
        method = f"{self.method}, and suppressed the residual echo" if self.is_suppressed else self.method
        lines = [f"Cancelled {format_extent(self.samples, self.fs)} with {method}."]
        listed_channels = self.channels if names else self.channels[:_MAX_LISTED_CHANNEL_COUNT]
        labels = make_labels(names, len(listed_channels))
        for index, label in enumerate(labels):
            lines.append(
                f"  {label + ':':{max(map(len, labels)) + 1}} {self._format_channel(index, names, references)}"
            )
        if omitted_count := len(self.channels) - len(listed_channels):
            lines.append(f"  and {omitted_count} more channels")
        if self.events:
            lines.append(self.events.format_summary(self.fs))
        lines += self._format_hum_lines(names) + self._format_breakdown()
        if self.uncleaned:
            lines.append(f"Gaps in the reference left {self.uncleaned:,} samples partly uncleaned.")
        return "\n".join(lines + self.get_notes(names, references))

    def get_notes(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> list[str]:
        """Return a sentence for each finding, and for each note on a path."""
        notes = list(dict.fromkeys(note for channel in self.channels for note in channel.path.notes))
        if self.is_hum_requested and self.breakdown:
            notes += describe_steady_lines(self.breakdown, [channel.hums for channel in self.channels])
        notes += self.notes
        if self.breakdown and not self.is_suppressed:
            paths = [channel.path for channel in self.channels]
            notes += suggest_suppression(paths, self.breakdown.has_residual_echo, self.fs)
        for kind, sentence in _FINDING_SENTENCES.items():
            findings = [finding for finding in self.findings if finding.kind == kind]
            is_channel = any(finding.is_about_primary for finding in findings) or self.pairing == "crosstalk"
            noun, labels = ("Channel", names) if is_channel else ("Reference", references)
            for finding in findings[:_MAX_LISTED_FINDING_COUNT]:
                label = labels[finding.signal_index] if len(labels) > finding.signal_index else finding.signal_index + 1
                time = self._format_time(finding.sample)
                when = f"at {time}"
                if finding.occurrence_count > 1:
                    when += f" and {format_count(finding.occurrence_count - 1, 'more time')}"
                notes.append(sentence.format(signal=f"{noun} {label}", when=when, time=time))
            if omitted_count := len(findings[_MAX_LISTED_FINDING_COUNT:]):
                notes.append(f"That is also true of {format_count(omitted_count, 'more ' + noun.lower())}.")
        return notes

    def as_dict(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> dict[str, Any]:
        """Return the summary as a JSON-serialisable dict. Lengths and times are in samples."""
        channels: list[dict[str, Any]] = [
            {
                "name": name,
                "removed_db": channel.removed_db,
                "taps": channel.path.taps,
                "delay": channel.path.delay,
                "memory": as_finite_or_none(channel.path.memory),
                "jumps": list(channel.path.jumps),
                "shares": channel.shares.tolist(),
                "hum": channel.hum and self._get_hum_data(channel.hum, index),
                "hums": [self._get_hum_data(hum, index) for hum in channel.hums],
                **describe_transform(channel.path.transform, self.fs),
            }
            for index, (name, channel) in enumerate(
                zip(make_labels(names, len(self.channels)), self.channels, strict=True)
            )
        ]
        if self.breakdown:
            for index, data in enumerate(channels):
                data["band_db"] = self.breakdown.band_db[:, index].tolist()
                data["quiet_db"] = as_finite_or_none(self.breakdown.quiet_db[index])
        band_edges = self.breakdown.band_edges.tolist() if self.breakdown else []
        summary_data = {"samples": self.samples, "fs": self.fs, "method": self.method, "uncleaned": self.uncleaned}
        return summary_data | {
            "band_edges": band_edges,
            "channels": channels,
            "events": self.events and self.events.as_dict(self.fs),
            "notes": self.get_notes(names, references),
        }

    def _get_hum_data(self, hum: Hum, index: int) -> dict[str, Any]:
        data: dict[str, Any] = {"frequency": hum.frequency, "harmonics": list(hum.harmonics)}
        if self.breakdown:
            lines = measure_lines(self.breakdown, hum, index)
            data["removed_db"] = max(line.before_db - line.after_db for line in lines)
            data["lines"] = [line._asdict() for line in lines]
        return data

    def _format_hum(self, hum: Hum, index: int) -> str:
        harmonics = f"harmonics {', '.join(map(str, hum.harmonics))}"
        if len(hum.harmonics) > _MAX_LISTED_HARMONIC_COUNT:
            harmonics = f"{len(hum.harmonics)} harmonics up to order {hum.harmonics[-1]}"
        reduction = f", reduced by {self._get_hum_data(hum, index)['removed_db']:z.0f} dB" if self.breakdown else ""
        return f"hum at {hum.frequency:.2f} Hz, {harmonics}{reduction}"

    def _format_hum_lines(self, names: Sequence[str]) -> list[str]:
        """Return, for each source, the levels of its lines in the channel where it was strongest."""
        if not self.breakdown:
            return []
        labels = make_labels(names, len(self.channels))
        return [
            f"Lines above their neighbourhood{f' in {labels[index]}' if len(labels) > 1 else ''}: "
            f"{format_lines(self.breakdown, hum, index)}."
            for index, hum in find_strongest_channels([channel.hums for channel in self.channels], self.breakdown)
        ]

    def _format_breakdown(self) -> list[str]:
        """Return the lines on the channels that were changed."""
        indices = [index for index, each in enumerate(self.channels) if each.path.taps or each.hum or each.has_events]
        if not (indices and self.breakdown):
            return []
        lines = []
        unit, scale = select_frequency_unit(self.fs)
        edges = [f"{edge * scale:.6g}" for edge in self.breakdown.band_edges]
        if edges:
            inner_bands = (f"at {low}-{high}" for low, high in itertools.pairwise(edges))
            bands = [f"below {edges[0]} {unit}", *inner_bands, f"above {edges[-1]}"]
            levels = np.median(self.breakdown.band_db[:, indices], axis=1)
            parts = (f"{level:z.1f} dB {band}" for level, band in zip(levels, bands, strict=True))
            subject = "Removed by band" if len(indices) == 1 else "Removed by band (median of the channels)"
            lines.append(f"{subject}: {', '.join(parts)}.")
        quiet_db = np.fmin.reduce(self.breakdown.quiet_db[indices])
        if np.isnan(quiet_db):
            return lines
        change = "nothing was changed"
        if quiet_db < _UNCHANGED_DB:
            change = f"the change is {abs(quiet_db):.0f} dB {'below' if quiet_db > 0 else 'above'} the cleaned signal"
            change += " in the channel that changed most" if len(indices) > 1 else ""
        return [*lines, f"In the quarter of the time with the least interference, {change}."]

    def _format_channel(self, index: int, names: Sequence[str], references: Sequence[str]) -> str:
        channel = self.channels[index]
        path = channel.path
        details = []
        if path.taps:
            details.append(f"{format_count(path.taps, 'tap')} from delay {path.delay}")
            if not math.isnan(path.memory) and not (path.jumps and math.isinf(path.memory)):
                details.append("fixed path" if math.isinf(path.memory) else f"memory {self._format_time(path.memory)}")
            if 0 < len(path.jumps) <= _MAX_LISTED_JUMP_COUNT:
                details.append("jumps at " + " and ".join(map(self._format_time, path.jumps)))
            elif path.jumps:
                details.append(f"{len(path.jumps)} jumps")
        if path.taps and path.transform:
            details += format_transform(path.transform, self.fs, self._label_references(index, names, references))
        if len(channel.shares) > 1 and channel.shares.any():
            labels = self._label_references(index, names, references)
            largest_indices = np.argsort(-channel.shares, kind="stable")[:_MAX_LISTED_REFERENCE_COUNT]
            details.append(", ".join(f"{channel.shares[k]:.0%} from {labels[k]}" for k in largest_indices))
        details += [self._format_hum(hum, index) for hum in channel.hums]
        if channel.has_events:
            details.append("event template")
        if not details:
            return "nothing to remove; left unchanged"
        return f"{channel.removed_db:4.1f} dB removed; " + "; ".join(details)

    def _label_references(self, index: int, names: Sequence[str], references: Sequence[str]) -> list[str]:
        """Return a label for each reference of channel `index`."""
        if self.pairing == "crosstalk":
            return [label for other, label in enumerate(make_labels(names, len(self.channels))) if other != index]
        return make_labels(() if self.pairing else references, len(self.channels[index].shares), "reference")

    def _format_time(self, sample_count: float) -> str:
        if not self.fs:
            return f"{sample_count:,.0f} samples"
        seconds = sample_count / self.fs
        return format_duration(float(f"{seconds:.3g}") if seconds < 100 else round(seconds))

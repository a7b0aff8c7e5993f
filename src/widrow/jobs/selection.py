"""Resolution of the `--primary` and `--reference` selectors to channels and files."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from widrow.errors import WidrowError
from widrow.io.channels import ChannelRole, format_channel_list, match_selector, select_channels, split_selectors
from widrow.io.formats import open_recording
from widrow.io.reader import ProgressCallback, Reader, RecordingMetadata
from widrow.jobs.flags import format_note
from widrow.jobs.sources import ColumnSource, ResampledSource, StackedSource
from widrow.tasks.cancellation.sources import SampleSource
from widrow.tasks.formatting import format_duration

_RATE_RELATIVE_TOLERANCE = 1e-4  # a reference whose sampling rate differs by more is resampled


class ReferenceFile(NamedTuple):
    """A file named as a reference."""

    path: Path
    channels: tuple[str, ...]  # selectors; empty for all signal channels


class ReferenceSources(NamedTuple):
    """The reference sources, at the primary's sampling rate."""

    sources: list[SampleSource]
    names: list[str]
    notes: list[str]
    length_notes: list[str]  # true only if the signals start together

    def stack_sources(self) -> SampleSource | None:
        """Return all references as one source, as long as the longest."""
        return StackedSource(self.sources, max(source.shape[0] for source in self.sources)) if self.sources else None


@dataclass(frozen=True)
class ChannelSelection:
    """The primary channels, and the reference channels and files."""

    primaries: list[int]
    references: list[int]  # channels of the same recording
    files: list[ReferenceFile]
    notes: tuple[str, ...] = ()

    @classmethod
    def from_selectors(
        cls, metadata: RecordingMetadata, primary: Sequence[str], reference: Sequence[str], source_name: object
    ) -> ChannelSelection:
        """Resolve the `primary` and `reference` selectors. `source_name` identifies the recording in error messages."""
        channels = metadata.channels
        primary = metadata.expand_selectors(primary, is_reference=False)
        reference = metadata.expand_selectors(reference, is_reference=True)
        references = list[int]()
        files = list[ReferenceFile]()
        for selector_list in reference:
            for selector in (
                [selector_list] if parse_reference_file(selector_list) else split_selectors(channels, selector_list)
            ):
                matched_indices = match_selector(channels, selector)
                file = parse_reference_file(selector)
                if matched_indices and file:
                    raise WidrowError(
                        f"{selector!r} is both a channel and a file; "
                        f"write ./{selector} for the file, or the channel's number"
                    )
                if not (matched_indices or file):
                    raise WidrowError(
                        f"{selector!r} is neither a file nor a channel of {source_name}, "
                        f"whose channels are {format_channel_list(channels)}"
                    )
                if file:
                    files.append(file)
                if matched_indices:
                    references += [
                        index for index in select_channels(channels, [selector], source_name) if index not in references
                    ]
        primaries = select_channels(channels, primary, source_name) or [
            index for index in metadata.signal_indices if index not in references
        ]
        if conflicting_names := [channels[index] for index in primaries if index in references]:
            raise WidrowError(
                f"{conflicting_names[0]} is both a primary and a reference; remove it from --primary or --reference"
            )
        if not primaries:
            raise WidrowError(
                f"{source_name} has no other signal; select one with --primary: {format_channel_list(channels)}"
            )
        skipped_channels = [
            f"{channels[index]} ({role})"
            for index, role in enumerate(metadata.roles)
            if role is not ChannelRole.SIGNAL and index not in references
        ]
        notes = []
        if skipped_channels and not primary:
            notes.append(f"Skipped, unless selected with --primary: {', '.join(skipped_channels)}.")
        return cls(primaries, references, list(dict.fromkeys(files)), tuple(notes))

    @classmethod
    def from_reader(cls, reader: Reader, primary: Sequence[str], reference: Sequence[str]) -> ChannelSelection:
        """Resolve selectors for a file whose channels may differ in rate, and set `reader` to the primaries' rate."""
        if primary and reader.metadata.channel_rates:
            reader.select_channel_rate(select_channels(reader.metadata.channels, primary, reader.path))
        selection = cls.from_selectors(reader.metadata, primary, reference, reader.path)
        rates = reader.metadata.channel_rates
        other_rate_indices = [
            index for index in selection.references if rates and rates[index] != rates[selection.primaries[0]]
        ]
        files = [
            ReferenceFile(reader.path, (_get_channel_selector(reader.metadata.channels, index),))
            for index in other_rate_indices
        ]
        return cls(
            selection.primaries,
            [index for index in selection.references if index not in other_rate_indices],
            files + selection.files,
            selection.notes,
        )

    def open_references(
        self, reader: Reader, exit_stack: contextlib.ExitStack, progress: ProgressCallback
    ) -> ReferenceSources:
        """Return the references among the channels of `reader`, followed by those in reference files."""
        metadata = reader.metadata
        if any(file.path.samefile(reader.path) and not file.channels for file in self.files):
            raise WidrowError(
                f"{reader.path} would be its own reference; set --reference to some of its channels or to another file"
            )
        files = self.open_files(metadata.fs, metadata.sample_count, exit_stack, progress)
        internal_sources: list[SampleSource] = [ColumnSource(reader, self.references)] if self.references else []
        names = metadata.get_names_and_units(self.references)[0] + files.names
        return files._replace(sources=internal_sources + files.sources, names=names, notes=[*self.notes, *files.notes])

    def open_files(
        self, fs: float | None, sample_count: int | None, exit_stack: contextlib.ExitStack, progress: ProgressCallback
    ) -> ReferenceSources:
        """Open the reference files for a primary with rate `fs` and length `sample_count` (None for a stream)."""
        references = ReferenceSources([], [], [], [])
        for path, selectors in self.files:
            reader = exit_stack.enter_context(open_recording(path, selectors, progress=progress))
            metadata = reader.metadata
            if not (columns := select_channels(metadata.channels, selectors, path) or metadata.signal_indices):
                raise WidrowError(f"{path} contains no signal channel; select a channel, as in {path}:1")
            reader.select_channel_rate(columns)
            metadata = reader.metadata
            source: SampleSource = ColumnSource(reader, columns)
            notes = []
            if len(columns) > 1:
                notes.append(f"Each of {len(columns)} channels is a reference.")
            if fs and metadata.fs and abs(metadata.fs / fs - 1) > _RATE_RELATIVE_TOLERANCE:
                source = ResampledSource(source, metadata.fs, fs)
                notes.append(f"Resampled from {metadata.fs:g} to {fs:g} Hz.")
            elif not (fs and metadata.fs) and fs != metadata.fs:
                notes.append("Assumed to have the primary's sampling rate, since only one of the two specifies one.")
            length_notes = _make_length_notes(source.shape[0], sample_count, fs)
            references.length_notes.extend(f"{path.name}: {note}" for note in length_notes)
            references.sources.append(source)
            references.names.extend(
                path.name if len(metadata.channels) == 1 else f"{path.name}:{metadata.channels[index]}"
                for index in columns
            )
            references.notes.extend(f"{path.name}: {format_note(note)}" for note in (*metadata.notes, *notes))
        return references


def format_sample_position(sample_index: int, fs: float | None) -> str:
    """Format a sample index for a message, with its time if `fs` is known."""
    return f"sample {sample_index:,}" + (f" ({format_duration(sample_index / fs)})" if fs else "")


def _get_channel_selector(channels: Sequence[str], index: int) -> str:
    """Return a selector for channel `index`: its name if that is unique, and otherwise its number."""
    return channels[index] if channels.count(channels[index]) == 1 else str(index + 1)


def _make_length_notes(reference_length: int, sample_count: int | None, fs: float | None) -> list[str]:
    if sample_count is None or reference_length == sample_count:
        return []
    if reference_length > sample_count:
        return [f"Longer than the primary; the part after {format_sample_position(sample_count, fs)} was not used."]
    return [
        f"Ends at {format_sample_position(reference_length, fs)}, "
        f"so the last {sample_count - reference_length:,} samples are processed without this reference."
    ]


def parse_reference_file(selector: str) -> ReferenceFile | None:
    """Return the file that `selector` names, as FILE or FILE:CHANNELS, or None if it names no file."""
    name, _, channels = selector.rpartition(":")
    with contextlib.suppress(OSError):  # a long channel list can exceed the maximum file name length
        if Path(selector).exists() and not Path(selector).is_dir():
            return ReferenceFile(Path(selector), ())
        if Path(name).is_file():
            return ReferenceFile(Path(name), (channels,))
    return None

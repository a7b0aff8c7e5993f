"""How a recording that is written as a table relates to the table that it was read from."""

from collections.abc import Iterable
from typing import NamedTuple, Self

from widrow.io.blocks import WriteOptions
from widrow.io.channels import find_channel_indices
from widrow.io.reader import RecordingMetadata
from widrow.io.tables.header import format_heading
from widrow.io.tables.passthrough import PassthroughColumns
from widrow.io.tables.reader import TableMetadata
from widrow.validation import Array


class TableOutput(NamedTuple):
    """A recording to write, and the parts of its source table that still apply."""

    metadata: RecordingMetadata
    blocks: Iterable[Array]
    options: WriteOptions
    source: TableMetadata | None
    columns: list[int] | None  # the column of each channel in `source`, if the rows and the channels' order match
    passthrough: PassthroughColumns | None  # the columns that a new table copies from `source`
    notes: list[str]

    @classmethod
    def from_recording(cls, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> Self:
        source = metadata.format_metadata
        if isinstance(source, PassthroughColumns):
            return cls(metadata, blocks, options, source.table_metadata, None, source if source.columns else None, [])
        if not isinstance(source, TableMetadata):
            return cls(metadata, blocks, options, None, None, None, metadata.format_loss_notes("a table"))
        if options.rate_changed or source.metadata.sample_count != metadata.sample_count:
            labels = [source.layout.format_column(each) for each in source.text_columns if each != source.time_column]
            notes = [
                f"The recording no longer matches its source table, so the text in {label} was dropped."
                for label in labels
            ]
            return cls(metadata, blocks, options, source, None, None, notes)
        indices = find_channel_indices(source.metadata.name_unit_pairs, metadata.name_unit_pairs)
        is_in_order = indices and indices == sorted(indices)
        columns = [source.channel_columns[index] for index in indices or ()] if is_in_order else None
        passthrough = PassthroughColumns.from_table(source)
        return cls(metadata, blocks, options, source, columns, passthrough if passthrough.columns else None, [])

    @property
    def added_time_rate(self) -> float | None:
        """The sampling rate, if a new table needs a time column of its own to state it."""
        fs = self.metadata.fs
        return None if self.passthrough and fs and self.passthrough.has_sampling_rate(fs) else fs

    @property
    def headings(self) -> list[str]:
        """The headings of a new table."""
        channel_headings = list(map(format_heading, self.metadata.channels, self.metadata.units, strict=True))
        copied_headings = self.passthrough.headings if self.passthrough else []
        return self.arrange_columns(["time [s]"] if self.added_time_rate else [], copied_headings, channel_headings)

    def get_loss_notes(self) -> list[str]:
        """Return notes on the parts of the source that an output of another format omits."""
        parts = self.source.text_file.other_parts if self.source and self.columns else ()
        return [*self.notes, *(f"The output omits {part}." for part in parts)]

    def arrange_columns[Column](
        self, times: list[Column], copied: list[Column], channels: list[Column]
    ) -> list[Column]:
        """Return the columns of a new table in order: any added `times`, the `copied` columns and the `channels`."""
        if self.columns and self.passthrough:
            by_index = dict(zip(self.passthrough.columns + self.columns, copied + channels, strict=True))
            return times + [by_index[index] for index in sorted(by_index)]
        leading_count = len(copied) - (self.passthrough.trailing_count if self.passthrough else 0)
        return times + copied[:leading_count] + channels + copied[leading_count:]

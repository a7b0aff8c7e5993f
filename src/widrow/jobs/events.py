"""Resolution of `--events` to "auto", or to the sample indices that a trigger channel or a file of times gives."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import iter_block_slices
from widrow.io.channels import format_channel_list, match_selector, select_channels
from widrow.io.reader import Reader
from widrow.io.roles import is_integer_valued, split_words
from widrow.jobs.selection import ReferenceFile, parse_reference_file
from widrow.tasks.cancellation.events.arguments import MIN_EVENT_COUNT, Events, format_values
from widrow.tasks.formatting import format_count
from widrow.validation import Array

# The seconds in each unit that a column's heading may name; None for samples.
_UNIT_WORDS: dict[str, float | None] = dict.fromkeys(["sample", "samples"])
_UNIT_WORDS |= dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1.0)
_UNIT_WORDS |= dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3)
_UNIT_WORDS |= dict.fromkeys(["us", "µs", "μs", "microseconds"], 1e-6) | dict.fromkeys(["min", "minutes"], 60.0)
_COLUMN_WORDS = ("onset", "onsets", "time", "times", "sample", "samples")  # in order of preference
_MAX_LEVEL_SAMPLE_COUNT = 2**16  # of a trigger channel, to find its idle level
_MIN_IDLE_FRACTION = 0.25  # of the samples; a channel that starts at a level this common starts idle
_MAX_CODE_COUNT = 256  # a channel with more values, or whose idle level is not constant, is analogue
_TRIGGER_FRACTIONS = (0.25, 0.5)  # of an analogue trigger's height: a pulse ends below one and starts above the other


class EventSelection(NamedTuple):
    """The events, and the channel or the file that they came from."""

    events: Events | None = None
    channel: int | None = None
    paths: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    def exclude_trigger(self, primaries: list[int]) -> list[int]:
        if primaries == [self.channel]:
            raise WidrowError("the trigger channel of --events is the only primary; select others with --primary")
        return [index for index in primaries if index != self.channel]


def parse_event_file(selector: object) -> ReferenceFile | None:
    """Return the file that the value of `--events` names, if any."""
    return parse_reference_file(selector) if isinstance(selector, str) and selector.lower() != "auto" else None


def select_events(selector: object, reader: Reader) -> EventSelection:
    """Resolve the value of `--events` for the recording in `reader`."""
    if not isinstance(selector, str):
        return EventSelection()
    if selector.lower() == "auto":
        return EventSelection("auto")
    channels, file = reader.metadata.channels, parse_event_file(selector)
    matches = match_selector(channels, selector)
    if file and matches:
        raise WidrowError(
            f"--events {selector} is both a channel and a file; "
            f"write ./{selector} for the file, or the channel's number"
        )
    if file:
        indices, note = _read_event_file(file, reader.shape[0], reader.metadata.fs)
        selection = EventSelection(indices, None, (file.path,), (note,))
    elif matches and len(matches := select_channels(channels, [selector], reader.path)) == 1:
        indices = _find_pulses(reader, matches[0])
        selection = EventSelection(indices, matches[0])
    else:
        raise WidrowError(
            f"--events must be auto, a file of times or one channel of {reader.path}, got {selector!r}; "
            f"the channels are {format_channel_list(channels)}"
        )
    if len(indices) < MIN_EVENT_COUNT:
        raise WidrowError(
            f"--events {selector} has {format_count(len(indices), 'event')}, and at least {MIN_EVENT_COUNT} are "
            "required; check the selection, or use a longer recording"
        )
    return selection


def _find_pulses(reader: Reader, channel: int) -> Array:
    """Return the first sample of each departure of a trigger channel from its idle level."""
    sample_count, channel_count = reader.shape
    step, parts, extremes = -(-sample_count // _MAX_LEVEL_SAMPLE_COUNT), [], []
    for rows in iter_block_slices(sample_count, channel_count):
        values = reader[rows][:, channel].real.astype(float)
        if len(values := values[np.isfinite(values)]):
            parts.append(values[::step].copy())
            extremes += [values.min(), values.max()]
    if not parts:
        return np.zeros(0, np.int64)
    samples = np.concatenate(parts)
    idle = samples[0] if np.mean(samples == samples[0]) > _MIN_IDLE_FRACTION else np.median(samples)
    is_digital = np.mean(samples == idle) > _MIN_IDLE_FRACTION and len(np.unique(samples)) <= _MAX_CODE_COUNT
    is_digital = is_digital and not np.any((samples > idle) & (samples.min() < idle))
    height = 0 if is_digital else np.abs(np.subtract(extremes, idle)).max()
    low, high = np.multiply(_TRIGGER_FRACTIONS, height)
    onsets, was_active = [], False
    for rows in iter_block_slices(sample_count, channel_count):
        deviations = np.abs(reader[rows][:, channel].real - idle)
        decided_indices = np.flatnonzero((deviations <= low) | (deviations > high))
        is_active = np.append(was_active, deviations[decided_indices] > high)
        onsets.append(rows.start + decided_indices[is_active[1:] & ~is_active[:-1]])
        was_active = is_active[-1]
    return np.concatenate(onsets)


def _read_event_file(file: ReferenceFile, sample_count: int, fs: float | None) -> tuple[Array, str]:
    """Return the sample indices in a table, and a note on how they were read."""
    heading, values = _read_time_column(file)
    missing_count, values = np.count_nonzero(np.isnan(values)), values[~np.isnan(values)]
    units = [_UNIT_WORDS[word] for word in split_words(heading) if word in _UNIT_WORDS]
    # Without a unit, integers that would be past the end as seconds can only be samples.
    is_index = is_integer_valued(values) and (not fs or values.max(initial=0) * fs > 2 * sample_count)
    is_time = any(word in _COLUMN_WORDS[:4] for word in split_words(heading))
    unit_seconds = units[-1] if units else None if is_index and not is_time else 1.0
    if unit_seconds and not fs:
        raise WidrowError(f"the times in {file.path} require the sampling rate", parameter="fs")
    if not unit_seconds and len(fractions := values[values != np.rint(values)]):
        raise WidrowError(
            f"{file.path} has sample indices that are not integers: {format_values(fractions)}; round them"
        )
    indices = np.rint(values * (unit_seconds * fs if unit_seconds and fs else 1))
    unit = f"times in units of {unit_seconds:g} s" if unit_seconds else "sample indices from 0"
    unit = "times in seconds" if unit_seconds == 1 else unit
    if len(outside := values[(indices < 0) | (indices >= sample_count)]):
        raise WidrowError(
            f"{file.path} has {unit} outside the recording's {sample_count:,} samples: {format_values(outside)}; "
            'remove them, or give the unit in the heading, as in "time (ms)" or "sample"'
        )
    skipped = f", without {format_count(int(missing_count), 'missing value')}" if missing_count else ""
    return indices.astype(np.int64), f"{file.path.name}: Read as {unit}{skipped}."


def _read_time_column(file: ReferenceFile) -> tuple[str, Array]:
    """Return the heading and the values of the selected column, of the only one, or of the one named for times."""
    from widrow.io.tables.dataframe import DataTable

    table = DataTable(file.path)
    columns, headings = list(table.headings), list(table.headings.values())
    numeric = [index for index, column in enumerate(columns) if table.kinds[column] == "number"]
    named = ([index for index in numeric if word in split_words(headings[index])] for word in _COLUMN_WORDS)
    candidates = select_channels(headings, file.channels, file.path) or next(filter(None, named), numeric)
    if len(candidates) != 1:
        raise WidrowError(
            f"{file.path} must have one column of times as numbers, but has {format_channel_list(headings)}; "
            f"select one, as in --events {file.path}:1"
        )
    return headings[candidates[0]], table.read_numbers([columns[candidates[0]]])[:, 0]

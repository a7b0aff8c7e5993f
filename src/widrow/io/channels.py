"""The roles, names and selection of the channels of a file."""

import enum
from collections.abc import Iterable, Sequence

from widrow.channel_selection import fill_missing_names as fill_missing_names
from widrow.channel_selection import format_channel_list as format_channel_list
from widrow.channel_selection import make_default_channel_names as make_default_channel_names
from widrow.channel_selection import match_selector as match_selector
from widrow.channel_selection import select_channels as select_channels
from widrow.channel_selection import split_selectors as split_selectors

type NameAndUnit = tuple[str, str]


class ChannelRole(enum.StrEnum):
    """The type of data in a channel. The values appear in the output of `widrow info --json`."""

    SIGNAL = "signal"
    STATUS = "status"
    COUNTER = "counter"
    TIMESTAMPS = "time stamps"
    CALENDAR = "calendar"
    EMPTY = "empty"
    BAD = "marked bad"
    OTHER_RATE = "at another rate"


def find_channel_indices(available: Sequence[NameAndUnit], requested: Iterable[NameAndUnit]) -> list[int] | None:
    """Return the index in `available` of each `requested` (name, unit) pair, or None if any is missing.

    Duplicate pairs are matched in order.
    """
    unmatched: list[NameAndUnit | None] = list(available)
    indices = []
    for pair in requested:
        if pair not in unmatched:
            return None
        indices.append(unmatched.index(pair))
        unmatched[indices[-1]] = None
    return indices

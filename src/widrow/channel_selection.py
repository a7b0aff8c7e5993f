"""Channel selection by name, glob pattern or number."""

import fnmatch
import re
import unicodedata
from collections.abc import Iterable, Sequence

from widrow.errors import WidrowError

_NUMBER_RANGE = re.compile(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?")
_MAX_LISTED_CHANNELS = 80


def select_channels(channels: Sequence[str], selectors: Iterable[str], source_name: object) -> list[int]:
    """Return the unique indices of the `channels` that match `selectors`, in order. `source_name` is for errors."""
    selected_indices: list[int] = []
    for selector in (part for selector_list in selectors for part in split_selectors(channels, selector_list)):
        if not (indices := match_selector(channels, selector)):
            channel_list = format_channel_list(channels)
            raise WidrowError(f"{source_name} has no channel {selector!r}; its channels are {channel_list}")
        if len(indices) > 1 and _normalize_name(channels[indices[0]]) == _normalize_name(selector):
            numbers = " and ".join(str(index + 1) for index in indices)
            raise WidrowError(f"channels {numbers} of {source_name} are all named {selector!r}; select by number")
        selected_indices += indices
    return list(dict.fromkeys(selected_indices))


def split_selectors(channels: Sequence[str], selector: str) -> list[str]:
    """Split a comma-separated `selector`, unless it matches a channel as it is."""
    if match_selector(channels, selector):
        return [selector]
    return [part.strip() for part in selector.split(",") if part.strip()] or [selector]


def match_selector(channels: Sequence[str], selector: str) -> list[int]:
    """Return the indices of the `channels` that match `selector`. A name takes precedence over a number."""
    normalized_names = [_normalize_name(name) for name in channels]
    normalized_selector = _normalize_name(selector)
    if selector in channels:
        return [index for index, name in enumerate(channels) if name == selector]
    if normalized_selector in normalized_names:
        return [index for index, name in enumerate(normalized_names) if name == normalized_selector]
    if match := _NUMBER_RANGE.fullmatch(normalized_selector):
        first, last = int(match[1]), int(match[2] or match[1])
        return list(range(first - 1, last)) if 1 <= first <= last <= len(channels) else []
    return [index for index, name in enumerate(normalized_names) if fnmatch.fnmatchcase(name, normalized_selector)]


def format_channel_list(channels: Sequence[str]) -> str:
    """Format the channel numbers and names for a message."""
    if tuple(channels) == make_default_channel_names(len(channels)):
        return f"numbered from 1 to {len(channels)}"
    listing = ", ".join(f"{index + 1} {name}" for index, name in enumerate(channels[:_MAX_LISTED_CHANNELS]))
    return listing + (", ... (`widrow info` lists all)" if len(channels) > _MAX_LISTED_CHANNELS else "")


def make_default_channel_names(channel_count: int) -> tuple[str, ...]:
    """Return the default names "channel 1", "channel 2", and so on."""
    return fill_missing_names([None] * channel_count)


def fill_missing_names(names: Sequence[str | None]) -> tuple[str, ...]:
    """Return `names` with each empty entry replaced by its default name."""
    return tuple(name or f"channel {index + 1}" for index, name in enumerate(names))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().strip()

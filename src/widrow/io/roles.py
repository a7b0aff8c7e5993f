"""The one rule, for every format, that distinguishes signals from triggers, masks, counters and timestamps."""

import itertools
import re
from collections.abc import Callable, Sequence

import numpy as np

from widrow.io.blocks import get_block_length, iter_block_slices
from widrow.io.channels import ChannelRole
from widrow.validation import Array

_STATUS_WORDS = re.compile(
    r"trigger|status|marker|counter|annot|not used"
    r"|\b(trig|event(code|id)?|digital|index|seq(uence)?|label|stim(ulus|uli)?|sti|flag|frame|mask|ttl)s?\b"
)
_SIGNAL_WORDS = re.compile(r"\b(e[cekmo]g|ppg)\b")  # as in "EMG index finger"
_TIME_WORDS = re.compile(r"\b(time(stamp)?|tick)s?\b")
_HEAD_SAMPLE_COUNT = 1024  # inspected for counters and timestamps
_MIN_CLOCK_SAMPLE_COUNT = 500  # a shorter integer ramp may be a series to forecast
_MIN_UNIT_STEP_FRACTION = 0.85  # of the steps of a counter
_MIN_EPOCH_RATIO = 1e5  # of a timestamp to its step


@np.errstate(all="ignore")  # samples may be infinite, or have differences that overflow
def infer_roles(
    read_rows: Callable[[slice], Array],
    sample_count: int,
    names: Sequence[str],
    format_roles: Sequence[ChannelRole],
    stores_integers: bool,
) -> list[ChannelRole]:
    """Return each channel's role. Those of `format_roles` other than SIGNAL are kept."""
    head = read_rows(slice(min(_HEAD_SAMPLE_COUNT, get_block_length(len(names)))))
    roles = [
        _infer_time_role(name, values) if role is ChannelRole.SIGNAL else role
        for name, values, role in zip(names, head.T, format_roles, strict=True)
    ]
    distinct_values = {index: set[complex]() for index, role in enumerate(roles) if role is ChannelRole.SIGNAL}
    named_indices = {index for index in distinct_values if has_status_name(names[index])}
    undecided_indices = set(distinct_values)
    for block in itertools.chain([head], map(read_rows, iter_block_slices(sample_count, len(names), len(head)))):
        for index in list(undecided_indices):
            values = np.unique(block[:, index])
            distinct_values[index].update(values[~np.isnan(values)][:3].tolist())
            if index in named_indices and not (stores_integers or is_integer_valued(values)):
                named_indices.remove(index)
            if len(distinct_values[index]) > 2 and index not in named_indices:
                undecided_indices.remove(index)
        if not undecided_indices:
            break
    # If no other channel is a signal, binary channels such as symbols are the signals.
    has_signal = len(undecided_indices) < len(distinct_values)
    for index in undecided_indices:
        if not distinct_values[index]:
            roles[index] = ChannelRole.EMPTY
        elif has_signal or index in named_indices:
            roles[index] = ChannelRole.STATUS
    return roles


def _infer_time_role(name: str, values: Array) -> ChannelRole:
    if len(values) < 3 or np.iscomplexobj(values):
        return ChannelRole.SIGNAL
    if is_counter(values):
        return ChannelRole.COUNTER
    if not (np.all(values[1:] >= values[:-1]) and np.isfinite(values).all() and values[-1] > values[0]):
        return ChannelRole.SIGNAL
    steps = np.diff(values)
    is_clock = values[0] > _MIN_EPOCH_RATIO * steps.mean() or np.ptp(steps) < 0.1 * steps.mean()
    is_clock = is_clock and len(values) >= _MIN_CLOCK_SAMPLE_COUNT and is_integer_valued(values)
    if is_clock or _TIME_WORDS.search(" ".join(split_words(name))):
        return ChannelRole.TIMESTAMPS
    return ChannelRole.SIGNAL


def has_status_name(name: str) -> bool:
    """Return whether `name` is that of a trigger, marker or similar channel."""
    words = " ".join(split_words(re.sub(r"\d", " ", name)))
    return bool(_STATUS_WORDS.search(words) and not _SIGNAL_WORDS.search(words))


def split_words(name: str) -> list[str]:
    """Split `name` into lower-case words, at punctuation and at the capitals of camel case."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def is_counter(values: Array) -> bool:
    """Return whether the values increase by 1, apart from occasional wraparound."""
    if not is_integer_valued(values):
        return False
    steps = np.diff(values[np.isfinite(values)])
    return len(steps) > 1 and bool(np.mean(steps == 1) >= _MIN_UNIT_STEP_FRACTION)


def is_integer_valued(values: Array) -> bool:
    """Return whether every value is an integer or NaN."""
    return bool(np.all((values == np.rint(values)) | np.isnan(values)))

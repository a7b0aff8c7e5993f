"""The options of offline cancellation, and their validation."""

from typing import TypedDict

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.base import Filter
from widrow.tasks.cancellation.engine import MIN_SAMPLE_COUNT, EngineOptions
from widrow.tasks.cancellation.fit_mask import TimeRanges
from widrow.tasks.cancellation.mains import HumOption
from widrow.tasks.cancellation.sources import SampleSource
from widrow.tasks.formatting import format_count
from widrow.validation import validate_integer

_MIN_HUM_CYCLES = 5


class CancelOptions(TypedDict, total=False):
    """The keyword arguments of `cancel`."""

    fs: float | None
    hum: HumOption
    events: ArrayLike | None
    discontinuities: ArrayLike | None
    taps: int | None
    delay: int | None
    memory: float | None
    method: Filter | None
    live: bool
    signal_leakage: bool | None
    nonlinear: bool | None
    fit_mask: ArrayLike | TimeRanges | None
    common_trend: bool
    paired: bool
    crosstalk: bool
    suppress_residual: bool


def get_apply_options(options: CancelOptions) -> CancelOptions:
    """Return the options that still apply when a fitted model cleans other data."""
    return CancelOptions(
        fs=options.get("fs"),
        hum=options.get("hum"),
        events=options.get("events"),
        paired=options.get("paired", False),
        crosstalk=options.get("crosstalk", False),
        suppress_residual=options.get("suppress_residual", False),
    )


def assign_references(
    channel_count: int, reference: SampleSource | None, paired: bool, crosstalk: bool
) -> list[list[int]] | None:
    """Return the indices of each channel's references, or None if every channel uses all of them."""
    if crosstalk and reference is None and not paired:
        if channel_count < 2:
            raise WidrowError(f"crosstalk requires at least 2 channels or recordings, got {channel_count}")
        return [[other for other in range(channel_count) if other != channel] for channel in range(channel_count)]
    if not paired:
        return None
    reference_count = 0 if reference is None else reference.shape[1]
    if reference_count != channel_count:
        raise WidrowError(
            f"paired requires one reference for each channel, but there are {format_count(channel_count, 'channel')} "
            f"and {format_count(reference_count, 'reference')}"
        )
    return [[channel] for channel in range(channel_count)]


def validate_discontinuities(discontinuities: ArrayLike | None, sample_count: int) -> tuple[int, ...]:
    values = [] if discontinuities is None else np.ravel(discontinuities).tolist()
    indices = {validate_integer("each of discontinuities", value, 0, sample_count) for value in values}
    return tuple(sorted(indices - {0, sample_count}))


def check_length(sample_count: int, options: EngineOptions, mains_frequencies: tuple[float, ...]) -> None:
    if sample_count < MIN_SAMPLE_COUNT:
        raise WidrowError(
            f"the primary has {sample_count} samples, and at least {MIN_SAMPLE_COUNT} are required; "
            "use a longer recording"
        )
    if (options.taps or 0) > sample_count // 2:
        raise WidrowError(f"taps={options.taps} is too large for {sample_count} samples; use at most half the length")
    longest = np.diff([0, *options.discontinuities, sample_count]).max()
    if mains_frequencies and options.fs and longest < _MIN_HUM_CYCLES * options.fs / min(mains_frequencies):
        raise WidrowError(
            f"{longest} samples at fs={options.fs:g} contain fewer than {_MIN_HUM_CYCLES} cycles of hum at "
            f"{min(mains_frequencies):g} Hz; use a longer recording, or longer epochs"
        )


def check_method(method: object, engine_options: dict[str, object]) -> None:
    if not isinstance(method, Filter):
        raise WidrowError(f"method must be a filter, such as widrow.NLMS(32, mu=0.1), not {method!r}")
    if conflicting_names := [name for name, value in engine_options.items() if value is not None]:
        raise WidrowError(
            f"{conflicting_names[0]} cannot be combined with method, which runs the filter unchanged; omit one of them"
        )

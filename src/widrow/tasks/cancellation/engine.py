"""The interface between the canceller and its engines: options and results.

Engines take arrays of shape (samples, channels), already validated, in which NaN marks a gap.
"""

import math
from collections.abc import Iterator
from copy import replace
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.cancellation.nonlinear.transform import ReferenceTransform
from widrow.validation import Array, validate_bool, validate_integer, validate_real, validate_sampling_rate

MAX_REFERENCE_COUNT = 256
MIN_SAMPLE_COUNT = 32
MAX_SAMPLES_PER_CALL = 2**18  # the maximum for one call of an audio kernel, which Ctrl-C cannot interrupt
FLAT_TOLERANCE = 1e-14  # a signal whose standard deviation is at most this fraction of its magnitude is constant
MIN_AUDIO_RATE_HZ = 8000
MAX_AUDIO_RATE_HZ = 384_000
MAX_UNSHIFTED_DELAY_SAMPLES = 256  # a larger `delay` is applied as an offset when the reference is read
_MAX_ABS_DELAY_SAMPLES = 2**40


class EngineOptions(NamedTuple):
    """The sampling rate in Hz, and the user's settings in samples. The engine selects any setting that is None."""

    fs: float | None = None
    taps: int | None = None
    delay: int | None = None  # of the first tap; negative if the reference lags the primary
    memory: float | None = None  # the time over which the path is approximately constant; infinite for a fixed path
    signal_leakage: bool | None = None  # whether the references contain the signal of interest
    nonlinear: bool | None = None  # whether the references are distorted before their paths
    common_trend: bool = False  # offline only
    crosstalk: bool = False  # offline only; whether each reference is another source's microphone
    discontinuities: tuple[int, ...] = ()  # offline only; the index of the first sample after each jump in time
    is_unmatched: bool = False  # offline only; whether the offset search found the reference nowhere in the primary

    @classmethod
    def from_arguments(
        cls,
        fs: float | None,
        taps: int | None,
        delay: int | None,
        memory: float | None,
        signal_leakage: bool | None,
        nonlinear: bool | None,
    ) -> EngineOptions:
        """Validate the user's arguments."""
        return cls(
            validate_sampling_rate(fs),
            None if taps is None else validate_integer("taps", taps, 1),
            None
            if delay is None
            else validate_integer("delay", delay, -_MAX_ABS_DELAY_SAMPLES, _MAX_ABS_DELAY_SAMPLES),
            memory if memory is None or memory == math.inf else validate_real("memory", memory, 1),
            None if signal_leakage is None else validate_bool("signal_leakage", signal_leakage),
            None if nonlinear is None else validate_bool("nonlinear", nonlinear),
        )

    def check_size(self, reference_count: int, max_weight_count: int | None) -> None:
        """Raise `WidrowError` if the number of references or of weights exceeds the engine's limit."""
        if reference_count > MAX_REFERENCE_COUNT:
            raise WidrowError(f"reference must have at most {MAX_REFERENCE_COUNT} channels, got {reference_count}")
        if max_weight_count and (self.taps or 1) * reference_count > max_weight_count:
            raise WidrowError(
                f"taps={self.taps} for each of {reference_count} references exceeds this engine's limit of "
                f"{max_weight_count:,} weights; use fewer taps or references, or pass a filter as method"
            )


@dataclass(frozen=True)
class Path:
    """The impulse response from the references to one channel. It has no taps if no interference was detected."""

    weights: Array  # (times, taps, references), in the signals' units
    times: Array  # the sample index of each row of `weights`
    delay: int = 0  # of the first tap
    memory: float = math.inf
    jumps: tuple[int, ...] = ()  # sample indices of abrupt changes in the path
    energies: Array = field(default_factory=lambda: np.zeros(0))  # of each reference's part of the interference
    notes: tuple[str, ...] = ()  # complete sentences for the summary
    transform: ReferenceTransform | None = None  # of the references, before `weights`

    @classmethod
    def make_empty(cls, reference_count: int) -> Path:
        """Return a path with no taps."""
        return cls(np.zeros((0, 0, reference_count)), np.zeros(0, np.int64), energies=np.zeros(reference_count))

    @classmethod
    def from_response(cls, response: Array, delay: int) -> Path:
        """Return the fixed path whose `response`, of shape (taps, references), starts at `delay`."""
        return cls(response[np.newaxis], np.zeros(1, np.int64), delay, energies=np.zeros(response.shape[1]))

    @classmethod
    def from_snapshots(cls, snapshots: list[tuple[int, int, Array]]) -> Path:
        """Build a path from (time, first delay, weights) snapshots, zero-padded to the union of their delays."""
        start = min(delay for _, delay, _ in snapshots)
        stop = max(delay + len(taps) for _, delay, taps in snapshots)
        weights = [np.pad(taps, ((delay - start, stop - delay - len(taps)), (0, 0))) for _, delay, taps in snapshots]
        return cls(np.array(weights), np.array([time for time, _, _ in snapshots]), start)

    def get_mean_response(self, delay: int, tap_count: int) -> Array:
        """Return the mean over time at `tap_count` lags from `delay`, with zeros where the path has no taps."""
        indices = np.arange(tap_count) + delay - self.delay
        is_inside = (indices >= 0) & (indices < self.taps)
        return np.where(is_inside[:, np.newaxis], self.weights.mean(axis=0).take(indices, axis=0, mode="clip"), 0)

    def to_fixed(self) -> Path:
        """Return the mean over time."""
        if len(self.times) <= 1:
            return self
        fixed = Path.from_response(self.weights.mean(axis=0), self.delay)
        return replace(fixed, energies=self.energies, transform=self.transform)

    def add_fixed(self, other: Path) -> Path:
        """Return the sum of this path and the fixed path `other`."""
        if not (self.taps and other.taps):
            return self if self.taps else other
        start, stop = min(self.delay, other.delay), max(self.delay + self.taps, other.delay + other.taps)
        weights = np.pad(self.weights, ((0, 0), (self.delay - start, stop - self.delay - self.taps), (0, 0)))
        weights = weights + other.get_mean_response(start, stop - start)
        return replace(self, weights=weights, delay=start, energies=self.energies + other.energies)

    @property
    def taps(self) -> int:
        return int(self.weights.shape[1])


class Hum(NamedTuple):
    """One source of hum in one channel."""

    frequency: float  # the fundamental's mean, in Hz
    harmonics: tuple[int, ...]  # the orders removed; 1 is the fundamental
    energy: float
    nominal: float  # the frequency that was requested
    track: tuple[tuple[int, float], ...] = ()  # (sample index, the fundamental's frequency); offline only


type FaultKind = Literal["saturation", "glitch", "step", "drift"]


class Finding(NamedTuple):
    """Something about one signal that the summary names."""

    kind: FaultKind | Literal["constant", "coupling", "trend", "leakage", "average", "lag", "flat", "missing"]
    signal_index: int
    sample: int = 0  # where it first occurs; for "coupling", the time constant
    occurrence_count: int = 1

    @property
    def is_about_primary(self) -> bool:
        return self.kind in ("constant", "coupling")


class Engine(Protocol):
    """Estimates the interference in a whole recording. Its properties are valid after it has been iterated over."""

    @property
    def name(self) -> str: ...

    @property
    def paths(self) -> list[Path]: ...

    @property
    def hums(self) -> list[list[Hum]]: ...

    @property
    def findings(self) -> list[Finding]: ...

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        """Yield consecutive blocks of the primary and of its interference."""


def check_reference(has_reference: bool, has_hum: bool) -> None:
    if not (has_reference or has_hum):
        raise WidrowError(
            "reference or hum is required; pass a reference that recorded the interference. Without one, "
            'hum="auto" removes mains hum, and offline events="auto" removes a heartbeat; '
            "crosstalk=True removes each channel from the others, "
            "and widrow.enhance separates tones from broadband noise"
        )


def make_identical_reference_error(channel_index: int, reference_index: int) -> WidrowError:
    return WidrowError(
        f"reference {reference_index + 1} is identical to channel {channel_index + 1} of the primary, so that "
        "channel would be cancelled entirely; use a reference that records the interference"
    )

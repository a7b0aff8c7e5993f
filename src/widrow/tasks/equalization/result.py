"""`Equalization`, the result of `equalize`."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from widrow.tasks.equalization.live import Equalizer
from widrow.tasks.formatting import format_count, format_frequencies
from widrow.tasks.signals import compute_ratio_db
from widrow.tasks.summaries import Result, as_finite_or_none
from widrow.validation import Array

MIN_LOCKED_FRACTION = 0.95  # of the span, for `Equalization.locked`
MAX_LOCKED_ERROR_RATE = 0.01  # of the decoded symbols, as estimated from the EVM
_MIN_REPORTED_SWEEP = 2e-4  # cycles per symbol
_MAX_LISTED_BURST_COUNT = 20  # in the text; `as_dict` has them all


@dataclass(frozen=True, repr=False, eq=False)
class Burst:
    """One transmission in a recording, with its own clock, carrier and channel.

    Attributes
    ----------
    span, samples
        Its slice of the result's symbols, and of the received samples.
    locked, locked_share, evm
        As for `Equalization`.
    clock_offset
        The symbol rate's offset from the nominal one, in ppm; None if it could not be measured.
    symbol_indices, sample_positions, frequency_offsets
        For equally spaced symbols in the span: the index, the position in the received samples, and the carrier offset.
    """

    span: slice
    samples: slice
    locked: bool
    locked_share: float
    evm: float
    clock_offset: float | None
    symbol_indices: Array
    sample_positions: Array
    frequency_offsets: Array

    @property
    def frequency_offset(self) -> float:
        """The final carrier frequency offset, in Hz with `fs`, and otherwise in cycles per sample."""
        return float(self.frequency_offsets[-1])

    def as_dict(self) -> dict[str, Any]:
        """Return the summary as JSON-serialisable data. Non-finite values are None."""
        return {
            "span": [self.span.start, self.span.stop],
            "samples": [self.samples.start, self.samples.stop],
            "locked": self.locked,
            "locked_share": self.locked_share,
            "evm": as_finite_or_none(self.evm),
            "clock_offset": self.clock_offset,
            "initial_frequency_offset": float(self.frequency_offsets[0]),
            "frequency_offset": self.frequency_offset,
        }

    def __repr__(self) -> str:
        return (
            f"<Burst of symbols {self.span.start:,} to {self.span.stop:,}: {'locked' if self.locked else 'not locked'}>"
        )


@dataclass(frozen=True, repr=False, eq=False)
class Equalization(Result):
    """The result of `equalize`. Print it for a summary, or plot it with `widrow.plot`.

    Attributes
    ----------
    soft, symbols
        The soft output and the hard decision for each symbol. Both are NaN in gaps. `symbols` is NaN wherever
        it could not be decoded, as in silence or beyond the end of the recording.
    span
        The slice of symbols from the start of the first burst to the end of the last.
    bursts
        A `Burst` for each transmission; a continuous signal is one.
    evm
        The error vector magnitude: the RMS of `soft - symbols`, relative to the constellation's RMS.
    locked_share
        The fraction of the bursts' symbols that was decoded, with one delay and rotation in each burst.
    delay
        The delay of the channel's strongest path, in symbols; None without training.
    equalizer
        The `Equalizer` of the longest burst in its final state, with its `.weights`. If the recording was resampled,
        or its level varied, they are for the corrected and normalised samples.
    received
        The samples of the longest burst, truncated if it is long.
    samples_per_symbol, fs
        As given.
    notes
        Additional messages for the summary, one sentence each.
    """

    soft: Array
    symbols: Array
    span: slice
    evm: float
    locked_share: float
    delay: int | None
    equalizer: Equalizer
    received: Array
    notes: tuple[str, ...]
    bursts: tuple[Burst, ...]
    samples_per_symbol: float
    fs: float | None
    _is_resampled: bool  # if so, the symbols are not at equal steps in the received samples
    _main_burst: Burst  # the one with the most decoded symbols
    _is_reliable: bool  # whether the expected error rate is low, and any training resolved the delay and rotation

    @property
    def locked(self) -> bool:
        """Whether 95% of the signal was decoded, with under 1% of errors expected, and aligned with any training."""
        return self._is_reliable and self.locked_share >= MIN_LOCKED_FRACTION

    @property
    def undecoded_count(self) -> int:
        """The number of `symbols` that are NaN."""
        return int(np.isnan(self.symbols).sum())

    @property
    def frequency_offset(self) -> float:
        """The longest burst's final carrier offset, in Hz with `fs`, and otherwise in cycles per sample."""
        return self._main_burst.frequency_offset

    @property
    def clock_offset(self) -> float | None:
        """The longest burst's symbol rate offset in ppm, positive if it is fast; None if it could not be measured."""
        return self._main_burst.clock_offset

    @property
    def taps(self) -> int:
        """The forward filter's length in samples."""
        return self.equalizer.taps

    @property
    def _title(self) -> str:
        return f"Equalised {format_count(len(self.soft), 'symbol')} of {self.equalizer.constellation.name}."

    @property
    def _lock_status(self) -> str:
        status = "Locked" if self.locked else "Not locked"
        if 0 < self.locked_share < MIN_LOCKED_FRACTION:
            status = f"Locked only {self.locked_share:.0%} of the time"
        evm_db_text = f" ({compute_ratio_db(self.evm**2, 1):.1f} dB)" if math.isfinite(self.evm) else ""
        return f"{status}: EVM {self.evm:.1%}{evm_db_text}"

    def text(self) -> str:
        """Return a summary of the selected settings and the results; `print` shows the same text."""
        equalizer = self.equalizer
        rate_text = f"{self.samples_per_symbol:g} sample{'' if self.samples_per_symbol == 1 else 's'}"
        details = [f"{format_count(equalizer.taps, 'tap')} at {rate_text} per symbol"]
        if equalizer.feedback:
            details.append(format_count(equalizer.feedback, "decision feedback tap"))
        details.append("blind start" if self.delay is None else f"trained; delay {format_count(self.delay, 'symbol')}")
        if len(self.bursts) == 1:
            details += self._format_offsets(self._main_burst)
        status = self._lock_status
        if self.undecoded_count:
            status += f"; {format_count(self.undecoded_count, 'symbol')} not decoded (NaN)"
        lines = ["; ".join(details), status, *self._format_bursts()]
        return "\n".join([self._title, *(f"  {line}" for line in lines), *self.notes])

    def _format_offsets(self, burst: Burst) -> list[str]:
        details = [] if burst.clock_offset is None else [f"clock offset {round(burst.clock_offset):+,} ppm"]
        if self.soft.dtype.kind == "c":
            extremes = burst.frequency_offsets[[0, -1]].tolist()
            is_sweeping = (
                abs(extremes[1] - extremes[0]) > _MIN_REPORTED_SWEEP * (self.fs or 1) / self.samples_per_symbol
            )
            text = format_frequencies(extremes if is_sweeping else extremes[1:], self.fs, 3)
            details.append(f"carrier offset {text.replace(', ', ' to ')}")
        return details

    def _format_bursts(self) -> list[str]:
        """Return a line for each burst, unless there is one that fills the recording."""
        if len(self.bursts) == 1:
            is_whole = self.span.stop - self.span.start >= MIN_LOCKED_FRACTION * len(self.soft)
            return [] if is_whole else [f"One burst: symbols {self.span.start:,} to {self.span.stop:,}"]
        lines = []
        for number, burst in enumerate(self.bursts[:_MAX_LISTED_BURST_COUNT], 1):
            status = f"EVM {burst.evm:.1%}" + ("" if burst.locked else ", not locked")
            details = "; ".join([status, *self._format_offsets(burst)])
            lines.append(f"Burst {number}: symbols {burst.span.start:,} to {burst.span.stop:,}; {details}")
        if len(self.bursts) > len(lines):
            lines.append(f"and {format_count(len(self.bursts) - len(lines), 'more burst')}")
        return lines

    def as_dict(self) -> dict[str, Any]:
        """Return the summary as JSON-serialisable data. Non-finite values are None."""
        return {
            "symbols": len(self.soft),
            "fs": self.fs,
            "constellation": self.equalizer.constellation.name,
            "taps": self.taps,
            "feedback": self.equalizer.feedback,
            "samples_per_symbol": self.samples_per_symbol,
            "locked": self.locked,
            "locked_share": self.locked_share,
            "undecoded_count": self.undecoded_count,
            "evm": as_finite_or_none(self.evm),
            "delay": self.delay,
            "frequency_offset": self.frequency_offset,
            "clock_offset": self.clock_offset,
            "span": [self.span.start, self.span.stop],
            "bursts": [burst.as_dict() for burst in self.bursts],
            "notes": list(self.notes),
        }

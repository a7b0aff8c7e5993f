"""The spectral lines for the summary: those that were removed, and steady ones that were not requested."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.breakdown import Breakdown, divide_db
from widrow.tasks.cancellation.engine import Hum
from widrow.tasks.cancellation.mains import MAX_FREQUENCY_DEVIATION_FRACTION, fold_frequency
from widrow.tasks.formatting import format_count

NEIGHBORHOOD_HALF_WIDTH_BINS = 20
_MAX_LISTED_LINE_COUNT = 6  # of one source
_MAX_STEADY_LINE_COUNT = 3
_MIN_STEADY_FRACTION = 0.75  # of the frames
_MIN_STEADY_LEVEL_DB = 10


class LineLevel(NamedTuple):
    """One harmonic in one channel. The levels are relative to the cleaned signal's median power around it."""

    order: int
    frequency: float  # in Hz, after aliasing
    before_db: float
    after_db: float


def _get_neighborhood(index: int) -> slice:
    return slice(max(index - NEIGHBORHOOD_HALF_WIDTH_BINS, 1), index + NEIGHBORHOOD_HALF_WIDTH_BINS + 1)


def _measure_levels(breakdown: Breakdown, index: int, channel: int) -> list[float]:
    """Return the levels of bin `index` before and after cancelling."""
    spectra = breakdown.spectra[..., channel]
    return list(divide_db(spectra[:, index], np.median(spectra[1, _get_neighborhood(index)])).tolist())


def measure_lines(breakdown: Breakdown, hum: Hum, channel: int) -> list[LineLevel]:
    fs = 2 * breakdown.frequencies[-1]
    lines = []
    for order in hum.harmonics:
        frequency = float(fold_frequency(order * hum.frequency, fs))
        lines.append(
            LineLevel(
                order, frequency, *_measure_levels(breakdown, round(frequency / breakdown.frequencies[1]), channel)
            )
        )
    return lines


def find_strongest_channels(hums: Sequence[Sequence[Hum]], breakdown: Breakdown) -> list[tuple[int, Hum]]:
    """Return, for each source, the channel in which it stood highest above its neighbourhood, and its record there."""
    candidates = [
        (max(line.before_db for line in measure_lines(breakdown, hum, channel)), channel, hum)
        for channel, channel_hums in enumerate(hums)
        for hum in channel_hums
    ]
    strongest = {hum.nominal: (channel, hum) for _, channel, hum in sorted(candidates, key=lambda each: each[0])}
    return [strongest[nominal] for nominal in sorted(strongest)]


def select_highest_lines(lines: list[LineLevel], count: int) -> list[LineLevel]:
    return sorted(sorted(lines, key=lambda line: -line.before_db)[:count])


def format_lines(breakdown: Breakdown, hum: Hum, channel: int) -> str:
    lines = measure_lines(breakdown, hum, channel)
    parts = [
        f"{line.frequency:.1f} Hz from {line.before_db:z.0f} to {line.after_db:z.0f} dB"
        for line in select_highest_lines(lines, _MAX_LISTED_LINE_COUNT)
    ]
    if len(lines) > len(parts):
        parts.append(f"and {format_count(len(lines) - len(parts), 'lower line')}")
    return ", ".join(parts)


def describe_steady_lines(breakdown: Breakdown, hums: Sequence[Sequence[Hum]]) -> list[str]:
    """Return a sentence for each line that remains throughout, except the harmonics of one that has a sentence."""
    spectra, bin_width = breakdown.spectra[1], breakdown.frequencies[1]
    is_peak = (spectra[1:-1] > spectra[:-2]) & (spectra[1:-1] >= spectra[2:])
    peaks = np.argwhere(is_peak & (breakdown.line_fractions[1:-1] >= _MIN_STEADY_FRACTION)) + np.array([1, 0])
    removed = sorted({hum.nominal for channel_hums in hums for hum in channel_hums})
    levels: dict[float, float] = {}
    for index, channel in peaks[peaks[:, 0] > NEIGHBORHOOD_HALF_WIDTH_BINS].tolist():
        # The exact interpolation between bins for a Hann window (Grandke, 1983).
        below, center, above = np.sqrt(spectra[index - 1 : index + 2, channel])
        frequency = (index + 2 * (above - below) / (below + 2 * center + above)) * bin_width
        level_db = _measure_levels(breakdown, index, channel)[1]
        is_requested = any(abs(frequency / each - 1) < MAX_FREQUENCY_DEVIATION_FRACTION for each in removed)
        if level_db > _MIN_STEADY_LEVEL_DB and not is_requested:
            related = (each for each in levels if abs(frequency - round(frequency / each) * each) < bin_width)
            if (fundamental := next(related, frequency)) > frequency - bin_width:
                levels[fundamental] = max(levels.get(fundamental, 0), level_db)
    sentences = []
    for frequency in sorted(sorted(levels, key=lambda each: -levels[each])[:_MAX_STEADY_LINE_COUNT]):
        values = [f"{each:g}" for each in (*removed, round(frequency, 1))]
        sentences.append(
            f"A steady line at {frequency:.1f} Hz, {levels[frequency]:.0f} dB above its neighbourhood, was left in; "
            f"to remove it, use hum=[{', '.join(values)}] or --hum {','.join(values)}."
        )
    return sentences

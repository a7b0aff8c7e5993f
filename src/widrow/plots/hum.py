"""Panels for the hum of a cancellation: the spectrum around each line, and the frequency over time."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import SubFigure

from widrow.plots.figures import get_time_scale, sanitize_label
from widrow.tasks.cancellation.breakdown import divide_db
from widrow.tasks.cancellation.hum.lines import (
    NEIGHBORHOOD_HALF_WIDTH_BINS,
    find_strongest_channels,
    measure_lines,
    select_highest_lines,
)
from widrow.tasks.cancellation.report import Report

_MAX_SPECTRUM_COUNT = 6
_MIN_FREQUENCY_SPAN_FRACTION = 0.002  # so that a steady frequency looks steady


def draw_hum(subfigure: SubFigure, report: Report, names: Sequence[str]) -> None:
    """Draw each source in the channel where it was strongest."""
    breakdown = report.breakdown
    assert breakdown
    sources = find_strongest_channels([channel.hums for channel in report.channels], breakdown)[:_MAX_SPECTRUM_COUNT]
    lines = [
        (channel, line)
        for channel, hum in sources
        for line in select_highest_lines(measure_lines(breakdown, hum, channel), _MAX_SPECTRUM_COUNT // len(sources))
    ]
    tracks = [hum for _, hum in sources if hum.track]
    row = subfigure.subplots(
        1, len(lines) + bool(tracks), squeeze=False, width_ratios=[1] * len(lines) + [2] * bool(tracks)
    )[0]
    for axes, (channel, line) in zip(row, lines, strict=False):
        is_near = (
            np.abs(breakdown.frequencies - line.frequency) <= NEIGHBORHOOD_HALF_WIDTH_BINS * breakdown.frequencies[1]
        )
        spectra = breakdown.spectra[:, is_near, channel]
        before_db, after_db = divide_db(spectra, np.median(spectra[1]))
        axes.plot(breakdown.frequencies[is_near], before_db, color="0.6", label="before")
        axes.plot(breakdown.frequencies[is_near], after_db, color="tab:blue", label="after")
        name = f", {sanitize_label(names[channel], 14)}" if len(names) > 1 else ""
        axes.set(title=f"{line.frequency:.1f} Hz{name}", xlabel="Frequency (Hz)", xmargin=0)
        axes.grid(alpha=0.3)
    row[0].set_ylabel("dB above the neighbourhood")
    row[0].legend(fontsize="small", loc="upper right")
    if tracks:
        axes, time_scale = row[-1], get_time_scale(report.samples, report.fs)
        for hum in tracks:
            times, frequencies = np.transpose(hum.track)
            axes.plot(
                times / time_scale.rate, frequencies - hum.nominal, ".", markersize=3, label=f"{hum.nominal:g} Hz"
            )
        half_span = _MIN_FREQUENCY_SPAN_FRACTION * tracks[0].nominal / 2
        axes.set_ylim(min(axes.get_ylim()[0], -half_span), max(axes.get_ylim()[1], half_span))
        axes.set(
            title="Frequency less the nominal (Hz)", xlabel=time_scale.label, xlim=(0, report.samples / time_scale.rate)
        )
        axes.legend(fontsize="small")
        axes.grid(alpha=0.3)

"""Panels of a cancellation plot: the events' template, and where they are."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure

from widrow.plots.figures import get_time_scale
from widrow.plots.overview import CancellationOverview
from widrow.tasks.cancellation.events.summary import EventReport

_MAX_POINT_COUNT = 5000


def draw_events(
    subfigure: SubFigure,
    events: EventReport,
    overview: CancellationOverview,
    channels: Sequence[int],
    names: Sequence[str],
) -> None:
    """Draw the template of `channels`, the events in a close-up of the one that has the largest, and their rate."""
    template_axes, close_up_axes, rate_axes = subfigure.subplots(1, 3, width_ratios=[2, 3, 2])
    templates, fs = events.template[:, channels].real, overview.fs
    template_axes.plot(events.lags * (1000 / fs if fs else 1), templates, linewidth=0.9, label=names)
    template_axes.set(title="Template", xlabel=f"Time from the event ({'ms' if fs else 'samples'})")
    template_axes.margins(x=0)
    template_axes.legend(fontsize="small", loc="upper right")
    largest = int(np.ptp(templates, axis=0).argmax())
    _draw_close_up(close_up_axes, events, overview, channels[largest])
    close_up_axes.set_title(f"{'Detected beats' if events.is_detected else 'Events'} in {names[largest]}")
    _draw_rate(rate_axes, events, overview)
    for axes in template_axes, rate_axes:
        axes.grid(alpha=0.3)


def _draw_close_up(axes: Axes, events: EventReport, overview: CancellationOverview, channel: int) -> None:
    time_scale = get_time_scale(overview.sample_count, overview.fs)
    before, after = overview.close_up[:2, :, channel]
    times = (overview.close_up_start + np.arange(len(before))) / time_scale.rate
    offsets = events.indices - overview.close_up_start
    offsets = offsets[(offsets >= 0) & (offsets < len(before))]
    axes.plot(times, before, color="0.6", linewidth=0.6, label="before")
    axes.plot(times, after, color="tab:blue", linewidth=0.6, label="after")
    axes.plot(times[offsets], before[offsets], "o", color="tab:red", markersize=4, label="event")
    axes.set_xlabel(time_scale.label)
    axes.margins(x=0)
    axes.legend(fontsize="small", loc="lower right", ncols=3)


def _draw_rate(axes: Axes, events: EventReport, overview: CancellationOverview) -> None:
    """Draw a point for each interval, so that a missed or a false event stands out."""
    time_scale, fs = get_time_scale(overview.sample_count, overview.fs), overview.fs
    times, intervals = events.indices[1:] / time_scale.rate, np.diff(events.indices)
    if events.is_detected and fs:
        values, label = 60 * fs / intervals, "Beats per minute"
    else:
        values, label = (1000 * intervals / fs, "Interval (ms)") if fs else (intervals, "Interval (samples)")
    axes.plot(times, values, ".", color="tab:red", markersize=3, rasterized=len(times) > _MAX_POINT_COUNT)
    axes.set(title=label, xlabel=time_scale.label, xlim=(0, overview.sample_count / time_scale.rate))
    axes.set_ylim(0, 1.2 * values.max(initial=1))

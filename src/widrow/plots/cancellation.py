"""Plot of a cancellation: the signals before and after, what was removed, their spectra, and the estimated path."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from widrow.errors import WidrowError
from widrow.io.blocks import iter_block_slices
from widrow.io.channels import make_default_channel_names, select_channels
from widrow.io.recording import as_selectors
from widrow.plots.events import draw_events
from widrow.plots.figures import convert_to_db, create_figure, get_frequency_scale, get_time_scale, sanitize_label
from widrow.plots.hum import draw_hum
from widrow.plots.overview import CancellationOverview
from widrow.plots.paths import draw_paths
from widrow.tasks.cancellation.report import Report
from widrow.tasks.cancellation.result import Cancellation
from widrow.tasks.formatting import select_frequency_unit
from widrow.validation import Array

_MAX_CHANNEL_COUNT = 6
# The label and colour of each element of the overview's first axis.
_STAGE_STYLES = (("before", "0.6"), ("after", "tab:blue"), ("removed", "tab:orange"))
_SPECTROGRAM_RANGE_DB = 80
_LEVEL_RANGE_DB = 100
_LEVEL_WINDOWS_PER_SECOND = 4  # shorter averaging windows would resolve single syllables
_MIN_LEVEL_WINDOW_COUNT = 10


class ChannelLabels(NamedTuple):
    """The names and units of the primaries, and the names of the references."""

    channels: Sequence[str]
    units: Sequence[str] = ()
    references: Sequence[str] = ()


def draw_figure(
    result: Cancellation,
    *,
    names: Sequence[str] = (),
    references: Sequence[str] = (),
    channels: str | int | Sequence[str | int] = (),
    managed: bool = True,
) -> Figure:
    """Draw `result` with channel `names`. `channels` selects channels by name, pattern or 1-based number."""
    cleaned, interference = result._get_columns()
    report = result._full_report if result.report.is_hum_requested else result.report
    default_names, units, default_references = result._get_labels()
    names, references = as_selectors(names) or default_names, as_selectors(references) or default_references
    channel_count = cleaned.shape[1]
    for name, values, expected_count in (
        ("names", names, channel_count),
        ("references", references, channel_count if report.pairing else len(report.channels[0].shares)),
    ):
        if len(as_selectors(values)) not in (0, expected_count):
            raise WidrowError(f"{name} must have {expected_count} entries, got {len(as_selectors(values))}")
    labels = ChannelLabels(
        as_selectors(names) or make_default_channel_names(channel_count), units, as_selectors(references)
    )
    plotted_channels = select_channels(labels.channels, as_selectors(channels), "the result")
    overview = CancellationOverview(cleaned.shape, cleaned.dtype, result.fs)
    with np.errstate(invalid="ignore"):
        for rows in iter_block_slices(len(cleaned), channel_count):
            overview.add_block(cleaned[rows] + interference[rows], cleaned[rows])
    return draw_overview(overview, report, labels, plotted_channels, managed=managed)


def draw_overview(
    overview: CancellationOverview,
    report: Report,
    labels: ChannelLabels,
    plotted_channels: Sequence[int] = (),
    *,
    managed: bool = False,
) -> Figure:
    """Draw `plotted_channels`. The default is the first channels of audio, or else those with the most dB removed."""
    removed_db = np.nan_to_num([channel.removed_db for channel in report.channels])
    spectrogram_count = overview.spectrogram[0].shape[-1] if overview.spectrogram else 0
    if not plotted_channels:
        plotted_channels = range(spectrogram_count) or sorted(
            np.argsort(-removed_db, kind="stable")[:_MAX_CHANNEL_COUNT].tolist()
        )
    is_audio = max(plotted_channels) < spectrogram_count
    heights = [(5.2 if is_audio else 1.55) * len(plotted_channels) + 0.7]
    has_path_panels = any(channel.path.taps for channel in report.channels) or len(removed_db) > len(plotted_channels)
    if has_hum_panels := any(channel.hums for channel in report.channels):
        heights.append(2.6)
    if has_path_panels:
        heights.append(3.0)
    if events := report.events if report.events and report.events.template.size else None:
        heights.append(3.0)
    figure = create_figure(15, sum(heights) + 0.4, managed=managed)
    subfigures = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    subset_text = (
        ""
        if len(plotted_channels) == len(removed_db)
        else f"; {len(plotted_channels)} of {len(removed_db)} channels shown"
    )
    figure.suptitle(f"Cancelled with {sanitize_label(report.method, 120)}{subset_text}")
    names = [
        sanitize_label(labels.channels[channel], 24)
        + (f" ({sanitize_label(labels.units[channel], 12)})" if labels.units and labels.units[channel] else "")
        for channel in plotted_channels
    ]
    (_draw_audio if is_audio else _draw_traces)(subfigures[0], overview, plotted_channels, names, removed_db)
    if has_hum_panels:
        draw_hum(subfigures[1], report, labels.channels)
    if events:
        draw_events(subfigures[-1], events, overview, plotted_channels, names)
    if has_path_panels:
        draw_paths(
            subfigures[2 if has_hum_panels else 1],
            report,
            labels.channels,
            () if report.pairing else labels.references,
            max(plotted_channels, key=lambda channel: removed_db[channel]),
        )
    return figure


def _draw_traces(
    subfigure: SubFigure,
    overview: CancellationOverview,
    plotted_channels: Sequence[int],
    names: list[str],
    removed_db: Array,
) -> None:
    has_close_up = overview.close_up.shape[1] < overview.sample_count and overview.bin_size > 1
    time_scale = get_time_scale(overview.sample_count, overview.fs)
    width_ratios = [3, 3, 3, 3, 2.5] if has_close_up else [3, 3, 3, 2.5]
    rows = subfigure.subplots(
        len(plotted_channels), len(width_ratios), sharex="col", squeeze=False, width_ratios=width_ratios
    )
    for row, channel, name in zip(rows, plotted_channels, names, strict=True):
        for stage in range(len(_STAGE_STYLES)):
            _draw_signal(row[stage], overview, stage, channel, time_scale.rate)
        row[0].set_ylabel(name)
        # The same span as the primary's, so that a small change looks small.
        half_span, center = np.ptp(row[0].get_ylim()) / 2, np.mean(row[2].get_ylim())
        if half_span > np.ptp(row[2].get_ylim()) / 2:
            row[2].set_ylim(center - half_span, center + half_span)
        _draw_caption(row[1], f"{removed_db[channel]:z.1f} dB removed")
        if has_close_up:
            times = (overview.close_up_start + np.arange(overview.close_up.shape[1])) / time_scale.rate
            for samples, (_, color) in zip(overview.close_up[:2, :, channel], _STAGE_STYLES[:2], strict=True):
                row[3].plot(times, samples, color=color, linewidth=0.6)
            row[3].margins(x=0)
        _draw_spectra(row[-1], overview, channel)
    titles = [stage + (" (real part)" if overview.is_complex else "") for stage in ("Before", "After", "Removed")]
    if has_close_up:
        titles.append("Close-up")
    for axes, title in zip(rows[0], [*titles, "Spectra (dB)"], strict=True):
        axes.set_title(title)
    for axes in rows[-1, :-1]:
        axes.set_xlabel(time_scale.label)
    rows[-1, -1].set_xlabel(get_frequency_scale(overview.fs).label)
    rows[0, -1].legend(fontsize="small", loc="upper right")


def _draw_audio(
    subfigure: SubFigure,
    overview: CancellationOverview,
    plotted_channels: Sequence[int],
    names: list[str],
    removed_db: Array,
) -> None:
    assert overview.fs
    time_scale = get_time_scale(overview.sample_count, overview.fs)
    spectrogram = np.stack(overview.spectrogram, axis=-1)
    duration = overview.sample_count / time_scale.rate
    panels = subfigure.subfigures(len(plotted_channels), squeeze=False)[:, 0]
    for panel, channel, name in zip(panels, plotted_channels, names, strict=True):
        top_row, bottom_row = panel.subplots(2, 4)
        levels_db = convert_to_db(spectrogram[:, :, channel], _SPECTROGRAM_RANGE_DB)
        peak_db = np.nanmax(levels_db, initial=-300)
        extent = (0, spectrogram.shape[-1] * overview.hop_size / time_scale.rate, 0, overview.fs / 2000)
        for stage, (title, _) in enumerate(_STAGE_STYLES):
            image = top_row[stage].imshow(
                levels_db[stage],
                "magma",
                aspect="auto",
                origin="lower",
                extent=extent,
                vmin=peak_db - _SPECTROGRAM_RANGE_DB,
                vmax=peak_db,
            )
            top_row[stage].set(title=f"{name}, {title}", ylabel="Frequency (kHz)", xlim=(0, duration))
            _draw_signal(bottom_row[stage // 2], overview, stage, channel, time_scale.rate)
        panel.colorbar(image, ax=top_row[2], label="dB")
        bottom_row[0].set(title="Waveform", xlabel=time_scale.label)
        bottom_row[1].set(title="Removed waveform", xlabel=time_scale.label, ylim=bottom_row[0].get_ylim())
        _draw_spectra(top_row[3], overview, channel)
        top_row[3].set(title="Spectra (dB)", xlabel="Frequency (Hz)", xscale="log", xlim=overview.frequencies[[1, -1]])
        top_row[3].legend(fontsize="small")

        max_bins_per_window = max(1, overview.energy.shape[1] // _MIN_LEVEL_WINDOW_COUNT)
        bins_per_window = int(
            np.clip(overview.fs / _LEVEL_WINDOWS_PER_SECOND / overview.bin_size, 1, max_bins_per_window)
        )
        window_starts = np.arange(0, overview.energy.shape[1], bins_per_window)
        sample_counts = np.diff(
            np.minimum(window_starts * overview.bin_size, overview.sample_count), append=overview.sample_count
        )
        power_db = convert_to_db(
            np.add.reduceat(overview.energy[..., channel], window_starts, axis=1) / sample_counts, _LEVEL_RANGE_DB
        )
        times = (window_starts * overview.bin_size + sample_counts / 2) / time_scale.rate
        bottom_row[2].plot(times, power_db[0] - power_db[1], color="tab:green")
        bottom_row[2].set(
            title=f"Power removed (dB): {removed_db[channel]:z.1f} overall", xlabel=time_scale.label, xlim=(0, duration)
        )
        for level_db, (_, color) in zip(power_db[:2], _STAGE_STYLES[:2], strict=True):
            bottom_row[3].plot(times, level_db, color=color)
        bottom_row[3].set(title="Level (dB)", xlabel=time_scale.label, xlim=(0, duration))
        for axes in bottom_row[2:]:
            axes.grid(alpha=0.3)


def _draw_signal(axes: Axes, overview: CancellationOverview, stage: int, channel: int, rate: float) -> None:
    minima = overview.minima[stage, :, channel]
    maxima = overview.maxima[stage, :, channel]
    times = np.arange(len(minima)) * overview.bin_size / rate
    color = _STAGE_STYLES[stage][1]
    if overview.bin_size == 1:
        axes.plot(times, minima, color=color, linewidth=0.6)
    else:  # the min/max envelope preserves every peak at any recording length
        axes.fill_between(times, minima, maxima, color=color, linewidth=0.5)
    axes.set_xlim(0, overview.sample_count / rate)


def _draw_spectra(axes: Axes, overview: CancellationOverview, channel: int) -> None:
    first_bin = 0 if overview.is_complex else 1  # skip DC, since the mean was subtracted
    frequencies = overview.frequencies[first_bin:] * select_frequency_unit(overview.fs).scale
    for levels_db, (label, color) in zip(convert_to_db(overview.spectra[..., channel]), _STAGE_STYLES, strict=True):
        axes.plot(frequencies, levels_db[first_bin:], color=color, linewidth=0.9, label=label)
    axes.margins(x=0)
    axes.grid(alpha=0.3)


def _draw_caption(axes: Axes, text: str) -> None:
    box_style = {"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1}
    axes.text(0.99, 0.96, text, transform=axes.transAxes, ha="right", va="top", fontsize="small", bbox=box_style)

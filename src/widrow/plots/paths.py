"""Panels of a cancellation plot: the path, its curves, its change over time, and each reference's contribution."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize, SymLogNorm
from matplotlib.figure import SubFigure
from matplotlib.ticker import MaxNLocator

from widrow.plots.figures import compute_bin_extremes, convert_to_db, get_time_scale, sanitize_label
from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.nonlinear.summary import format_carrier_offset
from widrow.tasks.cancellation.nonlinear.transform import ReferenceTransform
from widrow.tasks.cancellation.report import Report
from widrow.tasks.formatting import select_time_unit
from widrow.validation import Array

_MAX_REFERENCE_COUNT = 6
_MAX_TICK_LABEL_COUNT = 12
_MAX_IMAGE_ROW_COUNT = 400
_MAX_MILLISECOND_AXIS_SECONDS = 10  # shorter delays are labelled in ms
_PEAK_TO_LINEAR_RANGE_RATIO = 300  # the symmetric-log colour scale is linear below peak / this ratio


def draw_paths(
    subfigure: SubFigure, report: Report, names: Sequence[str], references: Sequence[str], channel: int
) -> None:
    """Draw the path to `channel`, and the dB removed from every channel, split by reference."""
    path = report.channels[channel].path
    fractions = np.array([channel_report.shares for channel_report in report.channels])
    labels = [
        sanitize_label(name, 28)
        for name in references or [f"reference {index + 1}" for index in range(fractions.shape[1])]
    ]
    has_weights = bool(path.weights.size)
    is_time_varying = len(path.weights) > 1
    has_contribution_panel = len(names) > 1 or len(labels) > 1
    has_curves = bool(has_weights and path.transform and path.transform.get_distorting_curves())
    panel_count = 1 if has_curves else 0
    if has_weights:
        panel_count += 2 if is_time_varying else 1
    if has_contribution_panel:
        panel_count += 1
    panels = list(subfigure.subplots(1, max(1, panel_count), squeeze=False)[0])
    plotted_references = sorted(np.argsort(-fractions.sum(axis=0), kind="stable")[:_MAX_REFERENCE_COUNT].tolist())
    if has_curves and path.transform:
        _draw_curves(panels.pop(0), path.transform, labels)
    if has_weights:
        unit, rate = _select_delay_unit(path, report.fs)
        delays = (path.delay + np.arange(path.taps)) / rate
        delay_label = f"Delay ({unit})"
        weights = np.abs(path.weights) if np.iscomplexobj(path.weights) else path.weights
        axes = panels.pop(0)
        for color_index, index in enumerate(plotted_references):
            axes.plot(
                delays,
                weights[-1, :, index],
                ".-" if path.taps <= 64 else "-",
                color=f"C{color_index}",
                linewidth=0.8,
                label=labels[index],
            )
        time_text = ", at the end" if is_time_varying else ""
        magnitude_text = " (magnitude)" if np.iscomplexobj(path.weights) else ""
        axes.set(title=f"Path to {sanitize_label(names[channel])}{time_text}{magnitude_text}", xlabel=delay_label)
        if path.transform and path.transform.carrier_offset:
            axes.set_title(f"{axes.get_title()}\ncarrier offset {format_carrier_offset(path.transform, report.fs)}")
        axes.grid(alpha=0.3)
        if len(labels) > 1:
            axes.legend(fontsize="small")
        if is_time_varying:
            strongest_reference = int(np.argmax(fractions[channel]))
            axes = panels.pop(0)
            _draw_path_history(axes, path, weights[..., strongest_reference], delays, report)
            axes.set_title(f"Path from {labels[strongest_reference]} over time")
            axes.set_ylabel(delay_label if path.taps > 1 else "Weight")
    if has_contribution_panel:
        _draw_contributions(
            panels[0], report, names, fractions[:, plotted_references], [labels[index] for index in plotted_references]
        )


def _draw_curves(axes: Axes, transform: ReferenceTransform, labels: list[str]) -> None:
    """Draw the output against the input; for complex references, the gain and the phase against the magnitude."""
    is_complex = np.iscomplexobj(transform.offsets)
    phase_axes = axes.twinx() if is_complex else None
    for index in transform.get_distorting_curves():
        inputs, outputs = transform.sample_curve(index)
        inputs = (inputs - (0 if is_complex else transform.offsets[index])) / transform.scales[index]
        outputs = outputs / transform.scales[index]
        if phase_axes:
            inputs, outputs = inputs[1:], outputs[1:] / inputs[1:]
            phase_axes.plot(inputs, np.angle(outputs, deg=True), "--", color=f"C{index}", linewidth=0.8)
        axes.plot(inputs, convert_to_db(abs(outputs) ** 2) if is_complex else outputs, f"C{index}", label=labels[index])
    if phase_axes:
        phase_axes.set_ylabel("Phase (degrees, dashed)")
    axes.set(
        title="Fitted curve",
        xlabel="Reference's magnitude (RMS units)" if is_complex else "Reference (standard deviations)",
        ylabel="Gain (dB)" if is_complex else "Input of the path",
    )
    axes.grid(alpha=0.3)
    if len(labels) > 1:
        axes.legend(fontsize="small")


def _select_delay_unit(path: Path, fs: float | None) -> tuple[str, float]:
    """Return a unit for the path's delays, and the number of samples per unit."""
    if not fs:
        return "samples", 1
    max_delay_seconds = (abs(path.delay) + path.taps) / fs
    name, scale = (
        select_time_unit(max_delay_seconds) if max_delay_seconds >= _MAX_MILLISECOND_AXIS_SECONDS else ("ms", 1000)
    )
    return name, fs / scale


def _draw_path_history(axes: Axes, path: Path, weights: Array, delays: Array, report: Report) -> None:
    label, rate = get_time_scale(report.samples, report.fs)
    times = path.times / rate
    if path.taps == 1:
        axes.plot(times, weights[:, 0])
    else:
        # Each row shows its largest tap, so that downsampling to pixels preserves the peak of a long path.
        bin_starts = np.arange(0, path.taps, -(-path.taps // _MAX_IMAGE_ROW_COUNT))
        minima, maxima = compute_bin_extremes(weights, bin_starts, axis=1)
        peak = np.abs(weights).max() or 1
        image = np.where(maxima >= -minima, maxima, minima).T
        # Use a logarithmic scale for a long path: a reverberation tail is far weaker than the first reflection.
        color_norm = (
            SymLogNorm(peak / _PEAK_TO_LINEAR_RANGE_RATIO, vmin=-peak, vmax=peak)
            if path.taps > _MAX_IMAGE_ROW_COUNT
            else Normalize(-peak, peak)
        )
        mesh = axes.pcolormesh(times, delays[bin_starts], image, cmap="RdBu_r", norm=color_norm, rasterized=True)
        axes.figure.colorbar(mesh, ax=axes)
    for jump in path.jumps:
        axes.axvline(jump / rate, color="black", linestyle=":", linewidth=1)
    axes.set(xlabel=label, xlim=(0, report.samples / rate))


def _draw_contributions(axes: Axes, report: Report, names: Sequence[str], fractions: Array, labels: list[str]) -> None:
    """Draw a bar of the dB removed from each channel, stacked by each reference's fraction."""
    removed_db = np.nan_to_num([channel.removed_db for channel in report.channels])
    bar_positions = np.arange(1, len(names) + 1)
    bar_bottoms = np.zeros(len(names))
    axes.bar(bar_positions, removed_db, color="0.75")
    for color_index, (label, fraction) in enumerate(zip(labels, fractions.T, strict=True)):
        axes.bar(bar_positions, fraction * removed_db, bottom=bar_bottoms, color=f"C{color_index}", label=label)
        bar_bottoms = bar_bottoms + fraction * removed_db
    axes.set(title="Removed (dB)" + (", by reference" if len(labels) > 1 else ""), xlim=(0, len(names) + 1))
    if len(names) <= _MAX_TICK_LABEL_COUNT:
        axes.set_xticks(bar_positions, [sanitize_label(name, 16) for name in names], rotation=20, ha="right")
    else:
        axes.set_xlabel("Channel")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(labels) > 1:
        axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))

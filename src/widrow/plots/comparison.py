"""Plot of a filter comparison: learning curves, final errors and throughput."""

import numpy as np
from matplotlib.figure import Figure

from widrow.plots.figures import create_figure, sanitize_label
from widrow.tasks.comparison import Comparison

_LINE_STYLES = ("-", "--", ":")


def draw_figure(comparison: Comparison, *, managed: bool = True) -> Figure:
    """Draw `comparison`. Each filter has the same colour in all panels."""
    trials = comparison.trials
    figure = create_figure(11, 5 + 0.25 * len(trials), managed=managed)
    panels = figure.subplot_mosaic("CC;ES", height_ratios=[4, 0.6 + 0.25 * len(trials)])
    curve_axes, error_axes, throughput_axes = (panels[key] for key in "CES")
    names = [sanitize_label(trial.name) + (" (diverged)" if trial.failure else "") for trial in trials]
    bar_positions = np.arange(len(trials))
    colors = [f"C{index}" for index in range(len(trials))]
    for index, trial in enumerate(trials):
        line_style = _LINE_STYLES[index // 10 % len(_LINE_STYLES)]
        curve_axes.plot(
            comparison.times, trial.curve_db, line_style, color=colors[index], linewidth=1, label=names[index]
        )
    curve_axes.set(
        title="Error power (dB relative to the desired signal)", xlabel="Sample", xlim=(0, comparison.times[-1])
    )
    curve_axes.legend(fontsize="small", loc="upper right", ncols=1 + len(trials) // 7)
    curve_axes.grid(alpha=0.3)
    for axes, title, values, label_format in (
        (error_axes, "Final error (dB)", [trial.final_db for trial in trials], "%.1f"),
        (throughput_axes, "Million samples per second", [trial.samples_per_second / 1e6 for trial in trials], "%.3g"),
    ):
        axes.bar_label(axes.barh(bar_positions, values, color=colors), fmt=label_format, padding=3, fontsize="small")
        axes.set(title=title, ylim=(len(trials) - 0.5, -0.5), yticks=[], xmargin=0.12)
    error_axes.set_yticks(bar_positions, names, fontsize="small")
    return figure

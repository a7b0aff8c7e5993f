"""Plot of a filter: its weights, its frequency response, and its recorded weight history."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widrow.errors import WidrowError
from widrow.filters.base import Filter
from widrow.plots.figures import convert_to_db, create_figure, get_frequency_scale, sanitize_label
from widrow.validation import Array, validate_sampling_rate

MAX_RESPONSE_COUNT = 8
_MAX_TRAJECTORY_COUNT = 10
_MAX_SNAPSHOT_COUNT = 4000
_MIN_FFT_SIZE = 1024
_RESPONSE_RANGE_DB = 100


def draw_figure(adaptive_filter: Filter, *, fs: float | None = None, managed: bool = True) -> Figure:
    """Draw the current state of `adaptive_filter`. With `fs`, frequencies are in Hz."""
    if not isinstance(adaptive_filter, Filter):
        raise WidrowError("plot takes one filter of a bank, such as bank[0]")
    fs = validate_sampling_rate(fs)
    recorded_weights = adaptive_filter.recorded_weights if adaptive_filter.record_every else np.empty(0)
    weights = adaptive_filter._linear_weights
    is_nonlinear = adaptive_filter.weights.size > weights.size
    is_combiner = adaptive_filter.taps == 1 and weights.size > 1
    linear_panel_count = 1 if is_combiner else 2
    panel_count = linear_panel_count + 1 if is_nonlinear else linear_panel_count
    if len(recorded_weights):
        panel_count += 1
    figure = create_figure(5 * panel_count, 3.8, managed=managed)
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    figure.suptitle(sanitize_label(repr(adaptive_filter), 55 * panel_count))
    if is_combiner:
        draw_weights(panels[0], np.arange(weights.size), weights.reshape(-1, 1), [""])
        panels[0].set_xlabel("Weight, by input and then output" if weights.ndim > 2 else "Input")
    else:
        columns = weights.reshape(adaptive_filter.taps, -1)
        plotted_columns = np.sort(np.argsort(-np.linalg.norm(columns, axis=0), kind="stable")[:MAX_RESPONSE_COUNT])
        labels = [
            _format_weight_label(weights.shape[1:], column, ":, ") if weights.ndim > 1 else ""
            for column in plotted_columns
        ]
        draw_weights(panels[0], adaptive_filter.delays, columns[:, plotted_columns], labels)
        panels[0].set_xlabel("Delay (samples)")
        if len(plotted_columns) < columns.shape[1]:
            panels[0].set_title(f"Weights: the {len(plotted_columns)} largest of {columns.shape[1]} responses")
        response = adaptive_filter.impulse_response
        draw_response(panels[1], response.reshape(len(response), -1)[:, plotted_columns], fs)
    if is_nonlinear:
        _draw_nonlinear_weights(panels[linear_panel_count], adaptive_filter.weights, weights.size)
    if len(recorded_weights):
        _draw_weight_history(panels[-1], recorded_weights, adaptive_filter.record_every or 1)
    for axes in panels:
        axes.grid(alpha=0.3)
    return figure


def draw_weights(axes: Axes, delays: Array, columns: Array, labels: list[str]) -> None:
    """Plot each column of weights against `delays`, with separate real and imaginary lines for a complex column."""
    order = np.argsort(delays)
    marker = "." if len(delays) <= 128 else ""
    for color_index, (column, label) in enumerate(zip(columns[order].T, labels, strict=True)):
        components = [(column.real, "-", " real"), (column.imag, "--", " imaginary")] if np.iscomplexobj(column) else []
        for values, line_style, label_suffix in components or [(column, "-", "")]:
            axes.plot(
                delays[order],
                values,
                marker + line_style,
                color=f"C{color_index}",
                linewidth=0.8,
                label=(label + label_suffix).strip(),
            )
    axes.set_title("Weights")
    axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    if axes.get_legend_handles_labels()[1]:
        axes.legend(fontsize="small")


def draw_response(axes: Axes, responses: Array, fs: float | None) -> None:
    """Plot the magnitude response of each column of impulse `responses`."""
    fft_size = max(_MIN_FFT_SIZE, 2 * len(responses))
    sample_spacing = 1 / get_frequency_scale(fs).rate
    if np.iscomplexobj(responses):
        frequencies = np.fft.fftshift(np.fft.fftfreq(fft_size, sample_spacing))
        gains = np.fft.fftshift(np.fft.fft(responses, fft_size, axis=0), axes=0)
    else:
        frequencies = np.fft.rfftfreq(fft_size, sample_spacing)
        gains = np.fft.rfft(responses, fft_size, axis=0)
    if responses.any():
        axes.plot(frequencies, convert_to_db(np.abs(gains) ** 2, _RESPONSE_RANGE_DB), linewidth=1)
    axes.set(title="Frequency response (dB)", xlim=frequencies[[0, -1]])
    axes.set_xlabel(get_frequency_scale(fs).label)


def _draw_nonlinear_weights(axes: Axes, weights: Array, linear_weight_count: int) -> None:
    """Plot the rows of `weights` that follow its first `linear_weight_count` entries."""
    columns = weights.reshape(len(weights), -1)
    indices = np.arange(linear_weight_count // columns.shape[1], len(columns))
    columns = columns[indices, :MAX_RESPONSE_COUNT]
    labels = [f"output {index}" if weights.ndim > 1 else "" for index in range(columns.shape[1])]
    draw_weights(axes, indices, columns, labels)
    axes.set(title="Nonlinear weights", xlabel="Term")


def _draw_weight_history(axes: Axes, recorded_weights: Array, record_interval: int) -> None:
    snapshot_indices = np.arange(0, len(recorded_weights), -(-len(recorded_weights) // _MAX_SNAPSHOT_COUNT))
    trajectories = recorded_weights[snapshot_indices].reshape(len(snapshot_indices), -1)
    title = "Recorded weights" + (" (magnitude)" if np.iscomplexobj(trajectories) else "")
    trajectories = np.abs(trajectories) if np.iscomplexobj(trajectories) else trajectories
    plotted_columns = np.sort(np.argsort(-np.abs(trajectories).mean(axis=0), kind="stable")[:_MAX_TRAJECTORY_COUNT])
    for column in plotted_columns:
        axes.plot(
            (snapshot_indices + 1) * record_interval,
            trajectories[:, column],
            linewidth=0.9,
            label=_format_weight_label(recorded_weights.shape[1:], column),
        )
    if len(plotted_columns) < trajectories.shape[1]:
        title += f": the {len(plotted_columns)} largest"
    axes.set(title=title, xlabel="Samples")
    axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))


def _format_weight_label(shape: tuple[int, ...], flat_index: int, index_prefix: str = "") -> str:
    return f"weights[{index_prefix}{', '.join(map(str, np.unravel_index(flat_index, shape)))}]"

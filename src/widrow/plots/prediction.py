"""Plots of a prediction, with its forecast and surprise, and of the two components of a line enhancement."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from widrow.errors import WidrowError
from widrow.plots.figures import (
    compute_bin_extremes,
    convert_to_db,
    create_figure,
    get_frequency_scale,
    get_time_scale,
    sanitize_label,
)
from widrow.tasks import signals
from widrow.tasks.formatting import make_labels
from widrow.tasks.prediction.enhancement import Enhancement
from widrow.tasks.prediction.prediction import Forecast, Prediction
from widrow.validation import Array

_MAX_CHANNEL_COUNT = 6
_MAX_BIN_COUNT = 4000
_CLOSE_UP_SAMPLES = 200
_SURPRISE_LINEAR_LIMIT = 10  # the surprise axis is logarithmic above this value
_HISTORY_TO_FORECAST_RATIO = 5  # the close-up length divided by the default forecast length
_MIN_FRAMES_PER_SERIES = 8  # shortens the spectrum frame for a short series
_MIN_FRAME_SAMPLES = 16
_MAX_FRAME_SAMPLES = 4096
_SPECTRUM_RANGE_DB = 100


def draw_figure(
    result: Prediction | Enhancement | Forecast,
    *,
    names: Sequence[str] = (),
    steps: int | None = None,
    level: float | None = None,
    managed: bool = True,
) -> Figure:
    """Draw the first six channels, labelled with `names`. For a complex signal, the real part is plotted."""
    if not isinstance(result, Prediction) and (steps, level) != (None, None):
        raise WidrowError(f"steps and level apply only to the result of predict; omit them for {type(result).__name__}")
    if isinstance(result, Forecast):
        forecast = result
        result = forecast._prediction
    elif isinstance(result, Prediction):
        default_steps = min(_CLOSE_UP_SAMPLES, len(result._series)) // _HISTORY_TO_FORECAST_RATIO + 1
        steps = default_steps if steps is None else steps
        forecast = result.forecast(steps) if level is None else result.forecast(steps, level)
    is_prediction = isinstance(result, Prediction)
    summary_data = result.as_dict()
    channel_count = len(summary_data["channels"])
    time_scale = get_time_scale(summary_data["samples"], result.fs)
    channel_labels = make_labels(names, channel_count)[:_MAX_CHANNEL_COUNT]
    figure = create_figure(15, 0.6 + 2.8 * len(channel_labels), managed=managed)
    figure.suptitle(
        result._title + (f" The first {len(channel_labels)} channels:" if channel_count > len(channel_labels) else "")
    )
    panels = figure.subplots(len(channel_labels), 3, squeeze=False)
    for channel, (name, row) in enumerate(zip(channel_labels, panels, strict=True)):
        if isinstance(result, Prediction):
            _draw_prediction(row, result, forecast, channel, time_scale.rate)
        else:
            _draw_components(row, result, channel, time_scale.rate)
        row[0].set_ylabel(sanitize_label(name))
    titles = ("Last samples and forecast", "Surprise") if is_prediction else ("Close-up", "Spectra (dB)")
    for axes, title in zip(panels[0], ("Full series", *titles), strict=True):
        axes.set_title(title)
    panels[0, 1].legend(fontsize="small", loc="upper left", ncols=3)
    for axes in panels[-1]:
        axes.set_xlabel(time_scale.label)
    if not is_prediction:
        panels[-1, 2].set_xlabel(get_frequency_scale(result.fs).label)
    return figure


def _draw_prediction(row: Sequence[Axes], result: Prediction, forecast: Forecast, channel: int, rate: float) -> None:
    series = result._series[:, channel]
    predicted = result._predicted[:, channel]
    for axes, start in ((row[0], 0), (row[1], max(len(series) - _CLOSE_UP_SAMPLES, 0))):
        _draw_trace(axes, series[start:], start, rate, "0.6", "series")
        _draw_trace(axes, predicted[start:], start, rate, "tab:blue", "predicted")
    _draw_nonlinear_weights(row[0], result._channels[channel].nonlinear_weights, rate)
    values, lower, upper = (
        result._layout.to_columns(component)[:, channel].real
        for component in (forecast.values, forecast.lower, forecast.upper)
    )
    _draw_trace(row[1], values, len(series), rate, "tab:orange", f"forecast, {100 * forecast.level:g}%")
    times = (len(series) + np.arange(len(values))) / rate
    row[1].fill_between(times, lower, upper, color="tab:orange", alpha=0.25, linewidth=0)
    if len(values) == 1:  # a single point is not visible as a line or a band
        row[1].plot(times, values, ".", color="tab:orange")
        row[1].vlines(times, lower, upper, color="tab:orange", alpha=0.5)
    surprise = result._layout.to_columns(result.surprise)[:, channel]
    _draw_trace(row[2], surprise, 0, rate, "tab:red", "surprise")
    decades = np.log10(np.nanmax(surprise, initial=1) / _SURPRISE_LINEAR_LIMIT)
    if decades > 0.5:
        # The linear range keeps half of the axis height, regardless of the maximum.
        row[2].set_yscale("symlog", linthresh=_SURPRISE_LINEAR_LIMIT, linscale=decades)
        exponents = np.arange(2, decades + 1, np.ceil(decades / 3))
        ticks = [0, _SURPRISE_LINEAR_LIMIT / 2, _SURPRISE_LINEAR_LIMIT, *10 ** exponents[exponents - 1 > decades / 5]]
        row[2].set_yticks(ticks, [f"{tick:g}" for tick in ticks])
        row[2].set_ylim(bottom=0)


def _draw_nonlinear_weights(axes: Axes, weights: Array, rate: float) -> None:
    """Plot the mixture weight of the nonlinear predictor, if it ran, on a second vertical axis."""
    if weights.any():
        weight_axes = axes.twinx()
        _draw_trace(weight_axes, weights, 0, rate, "tab:green", "nonlinear")
        weight_axes.set_ylim(-0.02, 1.02)
        weight_axes.set_ylabel("Nonlinear weight", color="tab:green")


def _draw_components(row: Sequence[Axes], result: Enhancement, channel: int, rate: float) -> None:
    periodic, broadband = (
        result._layout.to_columns(component)[:, channel] for component in (result.periodic, result.broadband)
    )
    middle_index = len(periodic) // 2
    frame_length = min(max(len(periodic) // _MIN_FRAMES_PER_SERIES, _MIN_FRAME_SAMPLES), _MAX_FRAME_SAMPLES)
    components = (
        (periodic + broadband, "0.6", "series"),
        (broadband, "tab:orange", "broadband"),
        (periodic, "C0", "periodic"),
    )
    series_scale = signals.compute_mean_and_scale(periodic + broadband)[1]
    for component, color, label in components:
        _draw_trace(row[0], component, 0, rate, color, label)
        _draw_trace(
            row[1], component[middle_index : middle_index + _CLOSE_UP_SAMPLES], middle_index, rate, color, label
        )
        frequencies, power = signals.compute_power_spectrum(component, frame_length)
        power = power * (signals.compute_mean_and_scale(component)[1] / series_scale) ** 2
        if power.any():
            row[2].plot(
                frequencies * get_frequency_scale(result.fs).rate,
                convert_to_db(power, _SPECTRUM_RANGE_DB),
                color=color,
                linewidth=0.8,
            )


def _draw_trace(axes: Axes, values: Array, start: int, rate: float, color: str, label: str) -> None:
    """Plot `values` as a line. A long signal is decimated to the minimum and maximum of each bin."""
    values = values.real
    sample_indices = np.arange(0, len(values), -(-len(values) // _MAX_BIN_COUNT))
    if len(sample_indices) < len(values):
        values = np.column_stack(compute_bin_extremes(values, sample_indices)).ravel()
        sample_indices = sample_indices.repeat(2)
    axes.plot((start + sample_indices) / rate, values, color=color, linewidth=0.8, label=label)

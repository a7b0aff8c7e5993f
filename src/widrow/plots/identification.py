"""Plot of an identified system, or of its inverse: its responses, its poles and zeros, and its nonlinearity."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure

from widrow.plots.figures import create_figure, sanitize_label
from widrow.plots.filters import MAX_RESPONSE_COUNT, draw_response, draw_weights
from widrow.tasks.formatting import make_labels, select_frequency_unit
from widrow.tasks.identification.nonlinear.model import NonlinearModel
from widrow.tasks.identification.result import Identification
from widrow.tasks.identification.system import Inverse
from widrow.validation import Array

_MAX_NONLINEAR_ROW_COUNT = 3
_CURVE_POINT_COUNT = 400
_MAX_ROOT_RADIUS = 2  # the limit of the axes; zeros beyond it are not shown
_MAX_PLOTTED_ZERO_COUNT = 128
_PHASE_FLOOR_FRACTION = 0.1  # of the peak magnitude; the phase of a smaller sample is mostly noise


def draw_figure(
    system: Identification | Inverse, *, names: Sequence[str] = (), references: Sequence[str] = (), managed: bool = True
) -> Figure:
    """Draw `system`, with these `names` for its outputs and `references` for its inputs."""
    _, input_count, output_count = system._weights.shape
    input_names, output_names = (
        make_labels(references, input_count, "input"),
        make_labels(names, output_count, "output"),
    )
    path_labels = [
        sanitize_label(f"{source} to {target}") if input_count * output_count > 1 else ""
        for source in input_names
        for target in output_names
    ][:MAX_RESPONSE_COUNT]
    models = system._models if isinstance(system, Identification) else ()
    nonlinear_outputs = [(index, model) for index, model in enumerate(models) if model][:_MAX_NONLINEAR_ROW_COUNT]
    figure = create_figure(12, 4 * (1 + len(nonlinear_outputs)), managed=managed)
    subset_text = f" The first {len(path_labels)} paths:" if len(path_labels) < input_count * output_count else ""
    figure.suptitle(system._title + subset_text)
    linear_row, *other_rows = figure.subfigures(1 + len(nonlinear_outputs), squeeze=False)[:, 0]
    _draw_linear_part(linear_row, system, path_labels)
    for row, (index, model) in zip(other_rows, nonlinear_outputs, strict=True):
        assert isinstance(system, Identification) and system._excerpt
        row.suptitle(sanitize_label(f"{output_names[index]}: {model.kind} model", 80))
        x, d = system._excerpt
        _draw_nonlinearity(row, model, np.where(np.isfinite(x), x, system._input_means), d[:, index], input_names)
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    return figure


def _draw_linear_part(row: SubFigure, system: Identification | Inverse, path_labels: list[str]) -> None:
    tap_count = len(system._weights)
    columns = system._weights.reshape(tap_count, -1)[:, :MAX_RESPONSE_COUNT]
    first_nonzero_index = int(columns.any(axis=1).argmax())
    has_poles = isinstance(system, Identification) and any(response.pole_count for response in system.responses)
    impulse_axes, frequency_axes, *other_axes = row.subplots(1, 3 if has_poles else 2)
    start = max(first_nonzero_index - (tap_count - first_nonzero_index) // 8 - 1, 0)
    draw_weights(impulse_axes, np.arange(start, tap_count), columns[start:], path_labels)
    impulse_axes.set(title="Impulse response", xlabel="Delay (samples)")
    if isinstance(system, Inverse):
        draw_response(frequency_axes, columns[first_nonzero_index:], None)
        return
    draw_response(frequency_axes, columns[first_nonzero_index:], system.fs)
    bands = np.array([band for bands in system._unexcited_bands for band in bands])
    for index, (low, high) in enumerate(bands * select_frequency_unit(system.fs).scale):
        frequency_axes.axvspan(low, high, color="0.5", alpha=0.25, linewidth=0, label=None if index else "not excited")
    if len(bands):
        frequency_axes.legend(fontsize="small")
    if has_poles:
        _draw_roots(other_axes[0], system)


def _draw_roots(axes: Axes, system: Identification) -> None:
    """Draw the poles and the zeros of each path, in the colour of its responses."""
    circle = np.exp(2j * np.pi * np.linspace(0, 1, _CURVE_POINT_COUNT))
    axes.plot(circle.real, circle.imag, color="0.5", linewidth=0.8)
    paths = [(each, each.weights[:, index]) for index in range(len(system._input_means)) for each in system.responses]
    radius = 1.0
    for index, (response, numerator) in enumerate(paths[:MAX_RESPONSE_COUNT]):
        zeros = np.roots(numerator) if len(numerator) <= _MAX_PLOTTED_ZERO_COUNT else np.empty(0)
        for roots, marker in ((np.roots(response.denominator), "x"), (zeros, "o")):
            axes.plot(roots.real, roots.imag, marker, color=f"C{index}", fillstyle="none")
        radius = max(radius, np.abs(zeros).max(initial=0))
    limits = 1.1 * min(radius, _MAX_ROOT_RADIUS) * np.array([-1, 1])
    axes.set(title="Poles (x) and zeros (o)", xlabel="Real part", ylabel="Imaginary part", xlim=limits, ylim=limits)
    axes.set_aspect("equal")


def _draw_nonlinearity(row: SubFigure, model: NonlinearModel, x: Array, d: Array, input_names: list[str]) -> None:
    """Draw the curves of a Hammerstein model; for the others, the output against that of the linear part."""
    is_complex = model.response.weights.dtype.kind == "c"
    x = x.astype(model.response.weights.dtype)
    panels = row.subplots(1, 2 if is_complex else 1, squeeze=False)[0]
    if model.input_curves:
        for curve, name in zip(model.input_curves, input_names, strict=True):
            inputs = curve.make_grid(_CURVE_POINT_COUNT)
            _draw_characteristic(panels, inputs, curve(inputs), label=sanitize_label(name))
    else:
        startup = slice(min(len(model.response.numerators), len(x) // 2), None)
        linear_output = model.response.filter_inputs(x, x.mean(axis=0))[startup]
        for label, output in (("measured", d), ("model", model.filter_inputs(x, x.mean(axis=0)))):
            output = np.where(np.isfinite(output), output, np.nan)[startup]
            _draw_characteristic(panels, linear_output, output, label=label, marker=".", markersize=2, linestyle="")
    source = "input" if model.input_curves else "linear part's output"
    if is_complex:
        panels[0].set(title="AM/AM", xlabel=f"Magnitude of the {source}", ylabel="Output magnitude")
        panels[1].set(title="AM/PM", xlabel=f"Magnitude of the {source}", ylabel="Phase shift (degrees)")
    else:
        title = "Static curve" if model.curves else "Departure from the linear part"
        panels[0].set(title=title, xlabel=source.capitalize(), ylabel="Output")
    panels[0].legend(fontsize="small", markerscale=4)


def _draw_characteristic(panels: Sequence[Axes], inputs: Array, outputs: Array, **style: Any) -> None:
    if len(panels) == 1:
        panels[0].plot(inputs, outputs, **style)
        return
    magnitudes = np.abs(inputs)
    panels[0].plot(magnitudes, np.abs(outputs), **style)
    is_shown = magnitudes > _PHASE_FLOOR_FRACTION * magnitudes.max()
    panels[1].plot(magnitudes[is_shown], np.angle(outputs[is_shown] / inputs[is_shown], deg=True), **style)

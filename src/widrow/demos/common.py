"""Colours, and small helpers that several demonstrations use."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

import widrow
from widrow.plots.figures import sanitize_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.lines import Line2D

type Array = NDArray[Any]

GRAY, BLUE, ORANGE = "0.6", "tab:blue", "tab:orange"
DIVERGED_STATUS = "Diverged: the learning rate is above the stability limit."

_BOUNDARY_HALF_LENGTH = 100  # in data units; beyond the limits of every panel
_DIVERGENCE_WINDOW_SAMPLES = 10
_DIVERGENCE_ERROR_RATIO = 10  # relative to the peak of the desired signal
_MAX_NAME_LENGTH = 24  # characters
_MAX_UNIT_LENGTH = 8


def add_line(axes: Axes, style: str = "-", color: str = BLUE, label: str | None = None, **options: Any) -> Line2D:
    """Add an empty line, whose data the redraw callback sets."""
    return axes.plot([], [], style, color=color, label=label, **options)[0]


def add_legend(axes: Axes, markerscale: float = 1) -> None:
    """Add a one-row legend above the panel, so that it covers no data."""
    spacing: dict[str, Any] = {"borderaxespad": 0, "columnspacing": 1.1, "handlelength": 1.5, "handletextpad": 0.5}
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=5, frameon=False, markerscale=markerscale, **spacing)


def compute_boundary_points(weights: Array, bias: float) -> Array:
    """Return the x and y of two distant points on the line `weights @ point + bias == 0`; NaN if it is undefined."""
    norm = np.hypot(*weights)
    if not norm > 0:
        return np.full((2, 2), np.nan)
    normal = weights / norm
    return np.asarray(
        -bias / norm * normal[:, None]
        + np.outer([-normal[1], normal[0]], [-_BOUNDARY_HALF_LENGTH, _BOUNDARY_HALF_LENGTH])
    )


def compute_adaptation_errors(adaptive_filter: widrow.Filter, x: Array, d: Array) -> Array:
    """Return the errors of `adaptive_filter.adapt`, with NaN from the sample at which it diverges."""
    errors = np.full(len(d), np.nan)
    stop = len(d)
    while stop:
        try:
            errors[:stop] = adaptive_filter.adapt(x[:stop], d[:stop])[1]
            break
        except widrow.DivergenceError as error:  # the filter's state was rolled back
            stop = min(error.sample or 0, stop - 1)
    return errors


def has_diverged(errors: Array, d: Array) -> bool:
    """Return whether the final errors are NaN or far larger than `d`, as they are before `DivergenceError`."""
    final_errors = errors[np.isfinite(d)][-_DIVERGENCE_WINDOW_SAMPLES:]
    return not np.abs(final_errors).max() <= _DIVERGENCE_ERROR_RATIO * np.nanmax(np.abs(d))


def compute_rms(values: Array) -> float:
    return float(np.sqrt(np.nanmean(values**2)))


def format_channel_label(recording: widrow.Recording, index: int) -> str:
    """Format a channel's name and unit as a label: truncated, printable, and with mathtext escaped."""
    name, unit = recording.channels[index][:_MAX_NAME_LENGTH], recording.units[index][:_MAX_UNIT_LENGTH]
    return sanitize_label(f"{name} ({unit})" if unit else name)

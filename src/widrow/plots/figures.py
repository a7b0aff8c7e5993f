"""Shared helpers for creating, labelling and saving figures."""

import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.tasks.formatting import replace_unprintable, select_frequency_unit, select_time_unit
from widrow.validation import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Metadata for each suffix. Dates are omitted so that output files are reproducible.
_IMAGE_METADATA: dict[str, dict[str, None] | None] = {
    ".png": None,
    ".svg": {"Date": None},
    ".pdf": {"CreationDate": None},
}
_IMAGE_METADATA |= dict.fromkeys([".jpg", ".jpeg", ".webp"])
_IMAGE_DPI = 110
_MIN_POWER = 1e-300  # keeps the logarithm finite


def create_figure(width: float, height: float, *, managed: bool = True) -> Figure:
    """Create a figure of `width` by `height` inches. Only a `managed` one is registered with pyplot."""
    if managed:
        from matplotlib.pyplot import figure

        return figure(figsize=(width, height), layout="constrained")
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def sanitize_label(text: str, max_length: int = 40) -> str:
    """Return `text` as a label: truncated, printable, not parsed as mathtext, and not hidden from a legend."""
    text = replace_unprintable(text)
    text = text if len(text) <= max_length else text[: max_length - 1] + "…"
    return re.sub("^_", " _", text).replace("$", r"\$")


class AxisScale(NamedTuple):
    """An axis's label, and the sampling rate in its unit."""

    label: str
    rate: float


def get_time_scale(sample_count: int, fs: float | None) -> AxisScale:
    """Return the scale of a time axis of `sample_count` samples. Divide sample indices by its `rate`."""
    if not fs:
        return AxisScale("Sample", 1)
    unit, scale = select_time_unit(sample_count / fs)
    return AxisScale(f"Time ({unit})", fs / scale)


def get_frequency_scale(fs: float | None) -> AxisScale:
    """Return the scale of a frequency axis. Multiply cycles per sample by its `rate`."""
    unit, scale = select_frequency_unit(fs)
    return AxisScale(f"Frequency ({unit})", (fs or 1) * scale)


def convert_to_db(power: Array, range_db: float = 150) -> Array:
    """Convert `power` to dB, clipped at `range_db` below its peak. NaN is preserved."""
    floor = max(float(np.nanmax(power, initial=0)) * 10 ** (-range_db / 10), _MIN_POWER)
    levels_db: Array = 10 * np.log10(np.maximum(power.astype(float), floor))
    return levels_db


def compute_bin_extremes(values: Array, bin_starts: Array, axis: int = 0) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each bin along `axis`. Only a bin that is all NaN gives NaN."""
    return np.fmin.reduceat(values, bin_starts, axis), np.fmax.reduceat(values, bin_starts, axis)


def check_image_path(path: Path) -> None:
    """Raise `WidrowError` if `save_figure` does not support the suffix of `path`."""
    if path.suffix.lower() not in _IMAGE_METADATA:
        raise WidrowError(f"the plot's file name must end in one of {', '.join(_IMAGE_METADATA)}, got {path}")


def save_figure(figure: Figure, path: Path) -> None:
    """Write `figure` to an image file. The same figure gives the same bytes."""
    import matplotlib

    metadata = _IMAGE_METADATA[path.suffix.lower()]
    with matplotlib.rc_context({"svg.hashsalt": "widrow"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # characters missing from the font are drawn as boxes
        figure.savefig(path, dpi=_IMAGE_DPI, metadata=metadata)

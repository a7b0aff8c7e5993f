"""Plot of a calibration: the directions of its poses, and their magnitudes before and after calibration."""

import numpy as np
from matplotlib.figure import Figure

from widrow.plots.figures import create_figure
from widrow.tasks.calibration.geometry import normalize_rows
from widrow.tasks.calibration.live import Calibrator
from widrow.tasks.calibration.result import Calibration

# Longitude and latitude of each axis label, in degrees.
_AXIS_LABEL_POSITIONS = {"+x": (0, 0), "+y": (90, 0), "-y": (-90, 0), "-x": (170, 0), "+z": (0, 80), "-z": (0, -80)}


def draw_figure(subject: Calibration | Calibrator, *, managed: bool = True) -> Figure:
    """Draw a calibration, or a calibrator's current calibration."""
    calibration = subject.calibration if isinstance(subject, Calibrator) else subject
    figure = create_figure(13, 4.6, managed=managed)
    figure.suptitle(calibration._title)
    panels = figure.subplot_mosaic(
        [["sphere", "before"], ["sphere", "after"]], per_subplot_kw={"sphere": {"projection": "mollweide"}}
    )
    x, y, z = normalize_rows(calibration.apply(calibration.poses)).T
    sphere_axes = panels["sphere"]
    sphere_axes.plot(np.arctan2(y, x), np.arcsin(np.clip(z, -1, 1)), ".", markersize=5, alpha=0.6)
    for name, (longitude, latitude) in _AXIS_LABEL_POSITIONS.items():
        sphere_axes.text(np.radians(longitude), np.radians(latitude), name, color="tab:red", ha="center", va="center")
    sphere_axes.set(title=f"{calibration.coverage:.0%} of directions covered", xticklabels=[], yticklabels=[])
    for (name, color), magnitudes in zip((("before", "0.5"), ("after", "C0")), calibration.lengths, strict=True):
        panels[name].plot(100 * (magnitudes - 1), ".", color=color, markersize=3)
        panels[name].set(title=f"Magnitudes {name}: standard deviation {magnitudes.std():.3%}", ylabel="Error (%)")
    panels["after"].set_xlabel("Reading")
    for axes in panels.values():
        axes.grid(alpha=0.3)
    return figure

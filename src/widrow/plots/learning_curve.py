"""Plot of a predicted learning curve, with the minimum error that it approaches."""

import numpy as np
from matplotlib.figure import Figure

from widrow.plots.figures import convert_to_db, create_figure
from widrow.tasks.learning_curve import LearningCurve

_MAX_POINT_COUNT = 4000


def draw_figure(curve: LearningCurve, *, managed: bool = True) -> Figure:
    """Draw the expected squared error of `curve` in dB."""
    figure = create_figure(8, 4.5, managed=managed)
    axes = figure.subplots()
    levels_db = convert_to_db(np.append(curve.error_power, curve.least_error_power))
    sample_indices = np.arange(0, len(curve.error_power), 1 + len(curve.error_power) // _MAX_POINT_COUNT)
    axes.plot(sample_indices, levels_db[sample_indices], label="expected")
    axes.axhline(levels_db[-1], color="0.4", linestyle="--", linewidth=1, label="minimum (Wiener solution)")
    axes.set(
        title=f"Predicted learning curve: misadjustment {curve.misadjustment:.1%}",
        xlabel="Sample",
        ylabel="Error power (dB)",
    )
    axes.legend(fontsize="small")
    axes.grid(alpha=0.3)
    return figure

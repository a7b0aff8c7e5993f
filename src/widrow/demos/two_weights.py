"""A noise canceller with two weights, so that its error surface can be plotted.

The set-up is `nnd10nc`, from chapter 10 of Hagan, Demuth and Beale, "Neural Network Design".
"""

import numpy as np

import widrow
from widrow.demos.common import (
    BLUE,
    GRAY,
    ORANGE,
    add_legend,
    add_line,
    compute_adaptation_errors,
    compute_rms,
    has_diverged,
)
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

SAMPLE_INDICES = np.arange(91)
REFERENCE = 1.2 * np.sin(2 * np.pi * SAMPLE_INDICES / 3)
NOISE = 0.12 * np.sin(2 * np.pi * SAMPLE_INDICES / 3 + np.pi / 2)
SIGNAL = np.random.default_rng(0).uniform(-0.2, 0.2, len(SAMPLE_INDICES))
INITIAL_WEIGHTS = (0.0, -2.0)
STEADY_STATE_SAMPLE_COUNT = 30  # the final samples, whose residual RMS is reported

# The error surface, from complete cycles of the reference.
LAG_MATRIX = widrow.lag(REFERENCE, taps=2)[1:]
CORRELATION = LAG_MATRIX.T @ LAG_MATRIX / len(LAG_MATRIX)
OPTIMAL_WEIGHTS = widrow.LinearNetwork(fit_intercept=False).fit(LAG_MATRIX, NOISE[1:]).coef_


def build_demo() -> Demo:
    demo = Demo(
        "The two-weight canceller",
        "LMS descends the error surface: a higher rate is faster but noisier, and momentum smooths the trajectory.",
        rate=RangeControl("Learning rate", minimum=0, maximum=2, initial=0.2),
        momentum=RangeControl("Momentum", minimum=0, maximum=1, initial=0.0),
    )
    signal_axes, error_axes, surface_axes = demo.create_panels("AC;BC", widths=(5, 4))
    signal_axes.plot(SIGNAL, color=GRAY, linewidth=3, label="signal")
    restored_line = add_line(signal_axes, "-", BLUE, "restored")
    signal_axes.set(ylabel="Signal", xlim=(0, 90), ylim=(-1, 1))
    residual_line = add_line(error_axes, "-", ORANGE, "residual noise")
    error_axes.set(xlabel="Sample", ylabel="Difference", xlim=(0, 90))
    grid = np.stack(np.meshgrid(*[np.linspace(-2.5, 2.5, 80)] * 2), axis=-1)
    excess_mse = np.sum((grid - OPTIMAL_WEIGHTS) @ CORRELATION * (grid - OPTIMAL_WEIGHTS), axis=-1)
    surface_axes.contour(grid[..., 0], grid[..., 1], np.sqrt(excess_mse), 12, colors="0.75", linewidths=0.8)
    trajectory_line = add_line(surface_axes, ".-", BLUE, "weights")
    surface_axes.plot(*INITIAL_WEIGHTS, "s", color="black", label="start")
    surface_axes.plot(*OPTIMAL_WEIGHTS, "*", color=ORANGE, markersize=13, markeredgecolor="black", label="optimum")
    surface_axes.set(xlabel="Weight at delay 0", ylabel="Weight at delay 1", xlim=(-2.5, 2.5), ylim=(-2.5, 2.5))
    for axes in (signal_axes, error_axes, surface_axes):
        add_legend(axes)

    def redraw_panels(rate: float, momentum: float) -> str:
        lms = widrow.LMS(2, rate, momentum=momentum, weights=INITIAL_WEIGHTS, record_every=1)
        cleaned = compute_adaptation_errors(lms, REFERENCE, SIGNAL + NOISE)
        restored_line.set_data(SAMPLE_INDICES, cleaned)
        residual = cleaned - SIGNAL
        residual_line.set_data(SAMPLE_INDICES, residual)
        axis_limit = max(2.4, 1.1 * np.nanmax(np.abs(residual)))
        error_axes.set_ylim(-axis_limit, axis_limit)
        trajectory_line.set_data(*np.vstack([INITIAL_WEIGHTS, lms.recorded_weights]).T)
        if has_diverged(cleaned, SIGNAL + NOISE):
            return f"Diverging. With no momentum, the rate must stay under 2 / trace R = {2 / CORRELATION.trace():.3f}."
        return (
            f"The noise's RMS is {compute_rms(NOISE):.3f} before, and "
            f"{compute_rms(residual[-STEADY_STATE_SAMPLE_COUNT:]):.3f} in the last {STEADY_STATE_SAMPLE_COUNT} samples."
        )

    return demo.connect_redraw(redraw_panels)

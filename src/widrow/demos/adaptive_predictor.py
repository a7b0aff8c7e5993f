"""An LMS predictor compared with a frozen least-squares predictor, on a tone whose frequency changes.

The set-up is `applin2`, an example of MATLAB's Neural Network Toolbox.
"""

import numpy as np

import widrow
from widrow.demos.common import (
    BLUE,
    DIVERGED_STATUS,
    GRAY,
    ORANGE,
    Array,
    add_legend,
    add_line,
    compute_adaptation_errors,
    compute_rms,
    has_diverged,
)
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

SAMPLE_INDICES = np.arange(163)
CHANGE_INDEX = 81
INITIAL_CYCLES_PER_SAMPLE = 0.1
STEADY_STATE_SAMPLE_COUNT = 40  # the final samples, whose RMS error is reported
DELAYS = [1, 2, 3, 4, 5]


def generate_tone(ratio: float) -> Array:
    """Generate a tone whose frequency is multiplied by `ratio` at `CHANGE_INDEX`. In `applin2`, `ratio` is 0.96."""
    cycles = INITIAL_CYCLES_PER_SAMPLE * np.where(
        SAMPLE_INDICES < CHANGE_INDEX, SAMPLE_INDICES, 2 * CHANGE_INDEX + ratio * (SAMPLE_INDICES - CHANGE_INDEX)
    )
    return np.sin(2 * np.pi * cycles)


def build_demo() -> Demo:
    demo = Demo(
        "The adaptive predictor",
        "Both filters learn the first tone; when it changes, only the one that is still adapting recovers.",
        rate=RangeControl("Learning rate", minimum=0.005, maximum=0.8, initial=0.1, is_logarithmic=True),
        ratio=RangeControl("Frequency ratio", minimum=0.5, maximum=2.5, initial=2.0),
    )
    signal_axes, error_axes = demo.create_panels("A;B", sharex=True)
    signal_line = add_line(signal_axes, "-", GRAY, "signal", linewidth=3)
    prediction_line = add_line(signal_axes, ".", BLUE, "adaptive prediction")
    signal_axes.set(ylabel="Signal", xlim=(0, SAMPLE_INDICES[-1]), ylim=(-1.6, 1.6))
    frozen_error_line = add_line(error_axes, "--", ORANGE, "frozen: least squares on the first tone")
    adaptive_error_line = add_line(error_axes, "-", BLUE, "adaptive", linewidth=2)
    error_axes.set(xlabel="Sample", ylabel="Error", ylim=(-2, 2))
    for axes in (signal_axes, error_axes):
        axes.axvline(CHANGE_INDEX, color="black", linestyle=":", linewidth=1)
        add_legend(axes)

    def redraw_panels(rate: float, ratio: float) -> str:
        tone = generate_tone(ratio)
        adaptive_errors = compute_adaptation_errors(widrow.LMS(delays=DELAYS, mu=rate, bias=True), tone, tone)
        lag_matrix = widrow.lag(tone, delays=DELAYS)
        frozen_errors = tone - widrow.LinearNetwork().fit(lag_matrix[:CHANGE_INDEX], tone[:CHANGE_INDEX]).predict(
            lag_matrix
        )
        signal_line.set_data(SAMPLE_INDICES, tone)
        prediction_line.set_data(SAMPLE_INDICES, tone - adaptive_errors)
        adaptive_error_line.set_data(SAMPLE_INDICES, adaptive_errors)
        frozen_error_line.set_data(SAMPLE_INDICES, frozen_errors)
        if has_diverged(adaptive_errors, tone):
            return DIVERGED_STATUS
        adaptive_rms = compute_rms(adaptive_errors[-STEADY_STATE_SAMPLE_COUNT:])
        frozen_rms = compute_rms(frozen_errors[-STEADY_STATE_SAMPLE_COUNT:])
        return (
            f"RMS of the last {STEADY_STATE_SAMPLE_COUNT} errors: {adaptive_rms:.4f} adaptive, {frozen_rms:.4f} frozen."
        )

    return demo.connect_redraw(redraw_panels)

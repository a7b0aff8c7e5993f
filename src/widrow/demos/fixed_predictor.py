"""A linear network on a delay line, fitted once to predict a tone.

The set-up is `applin1`, an example of MATLAB's Neural Network Toolbox.
"""

import numpy as np

import widrow
from widrow.demos.common import BLUE, GRAY, ORANGE, add_legend, add_line, compute_rms
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

TIMES_SECONDS = 0.025 * np.arange(201)
TONE = np.sin(4 * np.pi * TIMES_SECONDS)
MAX_DELAY_COUNT = 20


def build_demo() -> Demo:
    demo = Demo(
        "The fixed predictor",
        "Two past samples are enough to predict a pure tone; in noise, more of them help by averaging.",
        delays=RangeControl("Delays", minimum=1, maximum=MAX_DELAY_COUNT, initial=5),
        noise=RangeControl("Noise", minimum=0, maximum=0.5, initial=0.0),
    )
    unit_noise = np.random.default_rng(0).standard_normal(len(TIMES_SECONDS))

    signal_axes, error_axes, weight_axes = demo.create_panels("AC;BC", widths=(5, 2))
    signal_line = add_line(signal_axes, "-", GRAY, "signal", linewidth=3)
    prediction_line = add_line(signal_axes, ".", BLUE, "prediction")
    signal_axes.set(ylabel="Signal", xlim=(0, 5), ylim=(-2, 2))
    error_line = add_line(error_axes, "-", ORANGE, "error")
    error_axes.set(xlabel="Time (s)", ylabel="Error", xlim=(0, 5))
    weight_axes.axhline(0, color=GRAY, linewidth=0.8)
    weight_line = add_line(weight_axes, "o:", BLUE, "weights")
    weight_axes.set(xlabel="Delay (samples)", ylabel="Weight", xlim=(0, MAX_DELAY_COUNT + 1), ylim=(-1.2, 2.1))
    for axes in (signal_axes, error_axes, weight_axes):
        add_legend(axes)

    def redraw_panels(delays: int, noise: float) -> str:
        signal = TONE + noise * unit_noise
        lags = np.arange(1, delays + 1)  # delay 0 is the target itself
        lag_matrix = widrow.lag(signal, delays=lags)
        network = widrow.LinearNetwork().fit(lag_matrix, signal)
        prediction = network.predict(lag_matrix)
        signal_line.set_data(TIMES_SECONDS, signal)
        prediction_line.set_data(TIMES_SECONDS, prediction)
        errors = signal - prediction
        error_line.set_data(TIMES_SECONDS, errors)
        axis_limit = 1.2 * np.abs(errors).max()
        error_axes.set_ylim(-axis_limit, axis_limit)
        weight_line.set_data(lags, network.coef_)
        return (
            f"RMS error {compute_rms(errors[delays:]):.2g} once the delay line is full. "
            f"The bias is {network.intercept_:.5f}."
        )

    return demo.connect_redraw(redraw_panels)

"""An LMS equaliser for binary symbols on a channel with intersymbol interference."""

import numpy as np

import widrow
from widrow.demos.common import (
    BLUE,
    DIVERGED_STATUS,
    GRAY,
    Array,
    add_legend,
    add_line,
    compute_adaptation_errors,
    has_diverged,
)
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

SYMBOL_COUNT = 1000
SAMPLES_PER_SYMBOL = 8
TAP_COUNT = 15
DELAY_SYMBOLS = 5  # the decision delay, which lets the filter cancel the precursor
MINOR_ECHO_GAIN = 0.3  # of the precursor and the second postcursor, relative to the first postcursor
EYE_SYMBOL_INDICES = np.arange(800, 950)  # after the last training symbol
EYE_SAMPLE_OFFSETS = np.arange(-SAMPLES_PER_SYMBOL, SAMPLES_PER_SYMBOL + 1)


def simulate_channel(symbols: Array, echo: float) -> Array:
    """Return a waveform of Hann pulses, each with one precursor and two postcursor echoes."""
    distorted = np.convolve(symbols, [MINOR_ECHO_GAIN * echo, 1, echo, MINOR_ECHO_GAIN * echo])[1 : len(symbols) + 1]
    return np.convolve(
        np.kron(distorted, np.eye(SAMPLES_PER_SYMBOL)[0]),
        np.hanning(2 * SAMPLES_PER_SYMBOL + 1),
        "same",
    )


def compute_eye_diagram(waveform: Array) -> tuple[Array, Array]:
    """Return the x and y of two symbol periods around each decision instant, as one NaN-separated line."""
    traces = np.column_stack(
        [
            waveform[SAMPLES_PER_SYMBOL * EYE_SYMBOL_INDICES[:, None] + EYE_SAMPLE_OFFSETS],
            np.full(len(EYE_SYMBOL_INDICES), np.nan),
        ]
    )
    return np.tile(np.append(EYE_SAMPLE_OFFSETS / SAMPLES_PER_SYMBOL, np.nan), len(EYE_SYMBOL_INDICES)), traces.ravel()


def build_demo() -> Demo:
    demo = Demo(
        "Equaliser eye diagram",
        "Echoes cause intersymbol interference; LMS, trained on known symbols, cancels it and the eye opens.",
        training=RangeControl("Training symbols", minimum=0, maximum=750, initial=600),
        rate=RangeControl("Learning rate", minimum=0.001, maximum=0.15, initial=0.02, is_logarithmic=True),
        echo=RangeControl("Echo", minimum=0, maximum=1, initial=0.7),
        noise=RangeControl("Noise", minimum=0, maximum=0.3, initial=0.02),
    )
    rng = np.random.default_rng(0)
    symbols = rng.choice([-1.0, 1.0], SYMBOL_COUNT)
    unit_noise = rng.standard_normal(SYMBOL_COUNT * SAMPLES_PER_SYMBOL)
    targets = widrow.lag(symbols, delays=[DELAY_SYMBOLS])[:, 0]

    received_axes, equalized_axes, error_axes = demo.create_panels("ABC")
    received_line = add_line(received_axes, "-", GRAY, "received", linewidth=0.6)
    equalized_line = add_line(equalized_axes, "-", BLUE, "equalised", linewidth=0.6)
    for axes in (received_axes, equalized_axes):
        axes.set(xlabel="Time (symbols)", xlim=(-1, 1), ylim=(-2.8, 2.8), xticks=[-1, 0, 1])
    received_axes.set_ylabel("Amplitude")
    error_line = add_line(error_axes, "-", BLUE, "training error", linewidth=0.8)
    error_axes.set(xlabel="Symbol", ylabel="Error", xlim=(0, 750), ylim=(-2.8, 2.8))
    for axes in (received_axes, equalized_axes, error_axes):
        add_legend(axes)

    def redraw_panels(training: int, rate: float, echo: float, noise: float) -> str:
        waveform = simulate_channel(symbols, echo) + noise * unit_noise
        lms = widrow.LMS(TAP_COUNT, rate, weights=np.eye(TAP_COUNT)[DELAY_SYMBOLS])  # initially a pure delay
        errors = compute_adaptation_errors(lms, waveform[::SAMPLES_PER_SYMBOL][:training], targets[:training])
        # Apply the symbol-spaced weights to the oversampled waveform.
        equalized = np.roll(
            widrow.lag(waveform, delays=SAMPLES_PER_SYMBOL * np.arange(TAP_COUNT)) @ lms.weights,
            -SAMPLES_PER_SYMBOL * DELAY_SYMBOLS,
        )
        received_line.set_data(*compute_eye_diagram(waveform))
        equalized_line.set_data(*compute_eye_diagram(equalized))
        error_line.set_data(np.arange(training), errors)
        if training > DELAY_SYMBOLS and has_diverged(errors, targets[:training]):
            return DIVERGED_STATUS
        margins = [
            samples[SAMPLES_PER_SYMBOL * EYE_SYMBOL_INDICES] * symbols[EYE_SYMBOL_INDICES]
            for samples in (waveform, equalized)
        ]
        eye_states = [
            f"{margin.min():.0%} open" if margin.min() > 0 else f"closed ({np.sum(margin <= 0)} errors)"
            for margin in margins
        ]
        return f"On {len(EYE_SYMBOL_INDICES)} new symbols, the eye was {eye_states[0]}, and is now {eye_states[1]}."

    return demo.connect_redraw(redraw_panels)

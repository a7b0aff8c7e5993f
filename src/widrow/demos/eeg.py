"""LMS cancellation of mains hum and its second harmonic from an EEG.

The set-up is a variant of `nnd10eeg`, from chapter 10 of Hagan, Demuth and Beale, "Neural Network Design" (the
textbook, below).
"""

import numpy as np
from scipy import signal

import widrow
from widrow.demos.common import (
    BLUE,
    GRAY,
    ORANGE,
    Array,
    add_legend,
    add_line,
    compute_adaptation_errors,
    compute_rms,
    format_channel_label,
    has_diverged,
)
from widrow.demos.controls import ChoiceControl, RangeControl
from widrow.demos.window import Demo

SAMPLING_RATE_HZ = 60 * 3.33  # the textbook has 3.33 samples per mains cycle
MAX_DURATION_SECONDS = 5
# Of the fundamental and the second harmonic.
REFERENCE_AMPLITUDES = (1.2, 0.6)
HUM_AMPLITUDES = (1.2, 0.45)
HUM_PHASES_RADIANS = (np.pi / 2, 0.4 * np.pi)
REFERENCE_POWER = (REFERENCE_AMPLITUDES[0] ** 2 + REFERENCE_AMPLITUDES[1] ** 2) / 2
HUM_GAIN_PER_STD = 5  # the textbook's EEG has a standard deviation of 0.2
# The simulated EEG: white noise through a one-pole low-pass filter and through a resonator.
BACKGROUND_GAIN_MICROVOLTS = 3
BACKGROUND_POLE = 0.9
ALPHA_GAIN_MICROVOLTS = 60
ALPHA_FREQUENCY_HZ = 10
ALPHA_QUALITY_FACTOR = 5


def generate_mains(sample_count: int, period: float) -> tuple[Array, Array]:
    """Return the mains reference, and the hum at the electrode. `period` is in samples."""
    phase = 2 * np.pi * np.arange(sample_count) / period
    reference = REFERENCE_AMPLITUDES[0] * np.sin(phase) + REFERENCE_AMPLITUDES[1] * np.sin(2 * phase)
    hum_fundamental = HUM_AMPLITUDES[0] * np.sin(phase + HUM_PHASES_RADIANS[0])
    hum_harmonic = HUM_AMPLITUDES[1] * np.sin(2 * phase + HUM_PHASES_RADIANS[1])
    return reference, hum_fundamental + hum_harmonic


def simulate_eeg() -> widrow.Recording:
    """Simulate an alpha rhythm on a low-pass noise background."""
    background, rhythm = np.random.default_rng(0).standard_normal(
        (2, round(MAX_DURATION_SECONDS * SAMPLING_RATE_HZ) + 1)
    )
    resonator = signal.iirpeak(ALPHA_FREQUENCY_HZ, ALPHA_QUALITY_FACTOR, SAMPLING_RATE_HZ)
    trace = BACKGROUND_GAIN_MICROVOLTS * signal.lfilter([1], [1, -BACKGROUND_POLE], background)
    trace += ALPHA_GAIN_MICROVOLTS * signal.lfilter(*resonator, rhythm)
    return widrow.Recording(trace, SAMPLING_RATE_HZ, ["simulated EEG"], ["µV"])


def build_demo(primary: widrow.Recording | None = None) -> Demo:
    recording = primary or simulate_eeg()
    fs = recording.fs or SAMPLING_RATE_HZ
    channel_count = len(recording.channels)
    # At a higher sampling rate, more taps and a smaller learning rate reproduce the textbook's behaviour.
    oversampling = max(1, round(fs / SAMPLING_RATE_HZ))
    demo = Demo(
        "EEG with mains hum",
        "LMS filters the mains reference to match the hum; the remaining error signal is the EEG.",
        rate=RangeControl(
            "Learning rate",
            minimum=0.0005 / oversampling**2,
            maximum=0.3 / oversampling,
            initial=float(f"{0.02 / oversampling**2:.2g}"),
            is_logarithmic=True,
        ),
        taps=RangeControl("Taps", minimum=1, maximum=32 * oversampling, initial=11 * oversampling),
        hum=RangeControl("Hum added", minimum=0, maximum=2, initial=1.0),
        frequency=ChoiceControl("Mains (Hz)", options=("50", "60"), initial="60"),
        seconds=RangeControl("Seconds", minimum=0.2, maximum=MAX_DURATION_SECONDS, initial=0.5),
        channel=RangeControl("Channel", minimum=1, maximum=channel_count, initial=1) if channel_count > 1 else None,
    )
    input_axes, output_axes = demo.create_panels("A;B", sharex=True)
    noisy_line = add_line(input_axes, "-", ORANGE, "with hum added")
    original_line = add_line(output_axes, "-", GRAY, "original", linewidth=3)
    restored_line = add_line(output_axes, "-", BLUE, "restored")
    title = input_axes.set_title("", loc="right", size="medium")
    input_axes.set_ylabel("Electrode")
    output_axes.set(xlabel="Time (s)", ylabel="EEG")
    add_legend(input_axes)
    add_legend(output_axes)

    def redraw_panels(rate: float, taps: int, hum: float, frequency: str, seconds: float, channel: int = 1) -> str:
        trace = recording.data[: round(seconds * fs) + 1, channel - 1].astype(float)
        times = np.arange(len(trace)) / fs
        finite_values = trace[np.isfinite(trace)]
        is_usable = len(finite_values) > 1 and np.isfinite(trace[len(trace) // 2 :]).any() and finite_values.std() > 0
        trace, trace_std = (trace - finite_values.mean(), finite_values.std()) if is_usable else (trace * np.nan, 1)
        reference, noise = generate_mains(len(trace), fs / float(frequency))
        noise *= HUM_GAIN_PER_STD * trace_std * hum
        cleaned = compute_adaptation_errors(widrow.LMS(taps, rate), reference, trace + noise)
        for curve, values in ((noisy_line, trace + noise), (original_line, trace), (restored_line, cleaned)):
            curve.set_data(times, values)
        input_axes.set(xlim=(0, times[-1]), ylim=(-20 * trace_std, 20 * trace_std))
        title.set_text(format_channel_label(recording, channel - 1))
        output_axes.set(ylim=(-5 * trace_std, 5 * trace_std))
        if not is_usable:
            return "This channel is flat or missing here; choose another."
        if fs == 2 * float(frequency):
            return "At this sampling rate the reference is sampled only at its zero crossings, so LMS cannot adapt."
        if has_diverged(cleaned, trace + noise):
            max_rate = 2 / REFERENCE_POWER / taps
            return f"Diverged. With {taps} taps, the rate must stay under about 2 / trace R = {max_rate:.3g}."
        second_half = slice(-(len(trace) // 2), None)
        residual_rms = compute_rms((cleaned - trace)[second_half])
        if not hum:
            return f"No hum was added. The cancelled component has {residual_rms / trace_std:.0%} of the trace's RMS."
        attenuation_db = 20 * np.log10(compute_rms(noise[second_half]) / residual_rms)
        direction = "weaker" if attenuation_db > 0 else "stronger"
        return f"In the second half, the hum is {abs(attenuation_db):.1f} dB {direction}."

    return demo.connect_redraw(redraw_panels)

"""Fetal ECG extraction: chest leads are the reference for cancelling the maternal ECG from abdominal leads.

Widrow et al. (1975), "Adaptive noise cancelling: principles and applications".
"""

import functools

import numpy as np

import widrow
from widrow.demos import MAX_DURATION_SECONDS, ecg_simulation
from widrow.demos.common import BLUE, GRAY, ORANGE, Array, add_legend, add_line, compute_rms, format_channel_label
from widrow.demos.controls import RangeControl
from widrow.demos.window import Demo

WINDOW_SECONDS = 4


def simulate_recordings() -> tuple[widrow.Recording, widrow.Recording]:
    _, abdomen, chest, _ = ecg_simulation.simulate_fetal_ecg()
    names = [f"simulated abdomen {lead}" for lead in (1, 2, 3)]
    return widrow.Recording(abdomen, ecg_simulation.SAMPLING_RATE_HZ, names, ["µV"] * 3), widrow.Recording(
        chest, ecg_simulation.SAMPLING_RATE_HZ
    )


def remove_mean(samples: Array) -> Array:
    return np.asarray(samples - np.ma.masked_invalid(samples).mean(axis=0).filled(0), float)


def compute_axis_limits(samples: Array) -> tuple[float, float]:
    """Return symmetric axis limits that contain `samples`."""
    peak = 1.15 * float(np.nanmax(np.abs(samples), initial=0)) or 1
    return -peak, peak


def build_demo(primary: widrow.Recording | None = None, reference: widrow.Recording | None = None) -> Demo:
    if primary is None and reference is None:
        primary, reference = simulate_recordings()
    if primary is None or reference is None:
        raise widrow.WidrowError(
            "fetal-ecg needs abdominal leads as primary, and chest leads as reference", parameter="reference"
        )
    if primary.fs != reference.fs or len(primary.data) != len(reference.data):
        raise widrow.WidrowError(
            f"primary ({len(primary.data)} samples, fs={primary.fs}) and reference ({len(reference.data)} samples, "
            f"fs={reference.fs}) must have the same length and sampling rate; choose other channels"
        )
    fs = primary.fs or ecg_simulation.SAMPLING_RATE_HZ
    lead_count = len(primary.channels)
    abdomen, chest = (
        remove_mean(recording.data[: round(MAX_DURATION_SECONDS * fs)]) for recording in (primary, reference)
    )
    times = np.arange(len(abdomen)) / fs
    max_start = round(times[-1] - WINDOW_SECONDS, 1)
    demo = Demo(
        "The fetal ECG",
        "Subtracting the filtered chest leads cancels the maternal ECG and leaves the faster fetal ECG.",
        step=RangeControl("NLMS step", minimum=0.001, maximum=1.9, initial=0.01, is_logarithmic=True),
        taps=RangeControl("NLMS taps", minimum=1, maximum=32, initial=4),
        start=RangeControl("From (s)", minimum=0, maximum=max_start, initial=float(max_start))
        if max_start > 0
        else None,
        lead=RangeControl("Lead", minimum=1, maximum=lead_count, initial=1) if lead_count > 1 else None,
    )
    raw_axes, nlms_axes, automatic_axes = demo.create_panels("A;B;C", sharex=True)
    raw_line = add_line(raw_axes, "-", GRAY, "as recorded")
    nlms_line = add_line(nlms_axes, "-", ORANGE, "NLMS, tuned by the sliders")
    automatic_line = add_line(automatic_axes, "-", BLUE, "widrow.cancel, with default settings")
    title = raw_axes.set_title("", loc="right", size="medium")
    automatic_axes.set_xlabel("Time (s)")
    for axes, label in ((raw_axes, "Abdomen"), (nlms_axes, "Cleaned"), (automatic_axes, "Cleaned")):
        axes.set_ylabel(label)
        add_legend(axes)

    @functools.cache
    def cancel_lead(lead: int) -> Array:
        return widrow.cancel(abdomen[:, lead - 1], chest, fs=fs).cleaned

    def redraw_panels(step: float, taps: int, start: float = 0, lead: int = 1) -> str:
        recorded = abdomen[:, lead - 1]
        automatic_output = cancel_lead(lead)
        nlms_output = widrow.NLMS(taps, step).adapt(chest, recorded)[1]
        is_visible = (times >= start) & (times <= start + WINDOW_SECONDS)
        for curve, values in ((raw_line, recorded), (nlms_line, nlms_output), (automatic_line, automatic_output)):
            curve.set_data(times[is_visible], values[is_visible])
        raw_axes.set(
            xlim=(start, min(start + WINDOW_SECONDS, times[-1])), ylim=compute_axis_limits(recorded[is_visible])
        )
        title.set_text(format_channel_label(primary, lead - 1))
        limits = compute_axis_limits(1.3 * automatic_output[is_visible])
        nlms_axes.set_ylim(limits)
        automatic_axes.set_ylim(limits)
        if not np.nan_to_num(recorded[is_visible]).any():
            return "This lead is flat or missing here."
        rms_values = [compute_rms(values[is_visible]) for values in (recorded, nlms_output, automatic_output)]
        return "RMS {:.3g} as recorded, {:.3g} after NLMS, and {:.3g} after widrow.cancel.".format(*rms_values)

    return demo.connect_redraw(redraw_panels)

"""Demonstrations with sliders, for teaching. They use only widrow's public names, and implement no algorithm."""

import difflib
import importlib
import inspect
from typing import TYPE_CHECKING

import widrow

if TYPE_CHECKING:
    from widrow.demos.window import Demo

# Each is built by `build_demo` in the module of the same name.
DEMOS = {
    "four-points": "An Adaline's boundary converges to the least-squares boundary.",
    "two-clusters": "Two one-hot outputs define the same boundary.",
    "fixed-predictor": "Least squares predicts a tone from its past samples.",
    "adaptive-predictor": "The tone changes: LMS tracks it, and a frozen filter does not.",
    "two-weights": "A canceller's weights descend its error surface.",
    "eeg": "Mains hum is cancelled from an EEG, simulated or your own.",
    "fetal-ecg": "The maternal ECG is cancelled, leaving the fetal ECG; simulated or your own.",
    "equalizer": "The eye diagram of a digital link opens as the equaliser adapts.",
    "calibration": "Minimal disturbance keeps a drifting accelerometer calibrated.",
    "xor": "A Madaline learns XOR, which one Adaline cannot.",
    "invariance": "Slabs give a shift-invariant code, and a descrambler restores the pattern.",
}


# Limits on a user's recording.
SAMPLING_RATE_RANGE_HZ = (100, 20_000)
MAX_DURATION_SECONDS = 30  # later samples are ignored
_MIN_SAMPLE_COUNT = 100


def make(name: str, *, primary: widrow.Recording | None = None, reference: widrow.Recording | None = None) -> "Demo":  # noqa: UP037 (so that `inspect.signature` needs no import of Matplotlib)
    """Build one of `DEMOS`. `matplotlib.pyplot.show()` then opens it, and its `set` moves the sliders.

    Instead of their simulations, "eeg" takes a `primary`, and "fetal-ecg" a `primary` and a `reference`.
    """
    build_demo = importlib.import_module(f"{__name__}.{resolve_demo_name(name).replace('-', '_')}").build_demo
    recordings = {
        role: recording
        for role, recording in {"primary": primary, "reference": reference}.items()
        if recording is not None
    }
    min_fs, max_fs = SAMPLING_RATE_RANGE_HZ
    for role, recording in recordings.items():
        if role not in inspect.signature(build_demo).parameters:
            raise widrow.WidrowError(f"{name} takes no {role} recording; eeg takes a primary, and fetal-ecg both")
        if not isinstance(recording, widrow.Recording):
            raise widrow.WidrowError(f"{role} must be a Recording; make one with widrow.Recording(samples, fs)")
        if not recording.fs:
            raise widrow.WidrowError(f"the {role}'s sampling rate is unknown; set fs", parameter="fs")
        if not min_fs <= recording.fs <= max_fs:
            raise widrow.WidrowError(
                f"{name} needs a sampling rate from {min_fs} to {max_fs:,} Hz, not {recording.fs:g}"
            )
        if recording.data.dtype.kind == "c" or len(recording.data) < _MIN_SAMPLE_COUNT:
            raise widrow.WidrowError(
                f"{role} must be real and have at least {_MIN_SAMPLE_COUNT} samples, "
                f"not {len(recording.data)} samples of {recording.data.dtype}"
            )
    demo: Demo = build_demo(**recordings)
    return demo


def resolve_demo_name(name: str) -> str:
    """Return the key of `DEMOS` that matches `name`, ignoring case and treating "_" as "-"."""
    key = name.lower().replace("_", "-")
    if key in DEMOS:
        return key
    suggestions = [candidate for candidate in DEMOS if key in candidate] or difflib.get_close_matches(key, DEMOS)
    remedy = f"did you mean {' or '.join(suggestions)}?" if suggestions else f"choose from {', '.join(DEMOS)}"
    raise widrow.WidrowError(f"there is no demonstration {name!r}; {remedy}")

"""A transform of the references, as the summary describes it."""

from collections.abc import Sequence
from typing import Any

from widrow.tasks.cancellation.nonlinear.transform import ReferenceTransform
from widrow.tasks.formatting import select_frequency_unit


def describe_transform(transform: ReferenceTransform | None, fs: float | None) -> dict[str, Any]:
    """Return the JSON-serialisable fields. The carrier offset is in Hz, or in cycles per sample without `fs`."""
    curves = [
        {
            "reference": index + 1,
            "nonlinear": curve.is_nonlinear,
            "iq_imbalance": curve.has_image,
            "distortion_db": curve.distortion_db,
        }
        for index, curve in (transform.get_distorting_curves() if transform else {}).items()
    ]
    return {"curves": curves, "carrier_offset": transform.carrier_offset * (fs or 1) if transform else 0.0}


def format_transform(transform: ReferenceTransform, fs: float | None, labels: Sequence[str]) -> list[str]:
    """Return a phrase for each curve and for the carrier offset. `labels` are those of the references."""
    phrases = []
    for index, curve in transform.get_distorting_curves().items():
        kinds = {"nonlinearity": curve.is_nonlinear, "IQ imbalance": curve.has_image}
        kind = " and ".join(name for name, is_present in kinds.items() if is_present)
        source = f" of {labels[index]}" if len(labels) > 1 else ""
        phrases.append(f"{kind}{source} at {curve.distortion_db:z.0f} dB")
    if transform.carrier_offset:
        phrases.append(f"carrier offset {format_carrier_offset(transform, fs)}")
    return phrases


def format_carrier_offset(transform: ReferenceTransform, fs: float | None) -> str:
    unit, scale = select_frequency_unit(fs)
    return f"{transform.carrier_offset * (fs or 1) * scale:+,.6g} {unit}"

"""The text and the JSON data that describe the model of one output, and the excitation of one input."""

from typing import TYPE_CHECKING, Any

import numpy as np

from widrow.tasks.formatting import format_count, select_frequency_unit
from widrow.tasks.identification.response import Response
from widrow.tasks.summaries import as_finite_or_none
from widrow.validation import Array

if TYPE_CHECKING:
    from widrow.tasks.identification.nonlinear.model import NonlinearModel

_MAX_LISTED_BAND_COUNT = 4
_MAX_LISTED_MODE_COUNT = 6
_MIN_REPORTED_FIT_DB = 0.05
_CURVE_POINT_COUNT = 129


def format_output(name: str, response: Response, model: NonlinearModel | None, fs: float | None) -> list[str]:
    """Return the lines of the summary for one output."""
    details = [f"{format_count(len(response.weights), 'tap')} from delay {response.delay}"]
    if response.pole_count:
        details[0] = f"{format_count(response.pole_count, 'pole')} and {details[0]}"
    if response.bias and not model:
        details.append(f"offset {response.bias:.6g}")
    if response.untested:
        details.append(response.untested)
    elif response.fit_db < _MIN_REPORTED_FIT_DB:
        details.append("explains none of the held-out variance")
    else:
        explained_fraction = 1 - 10 ** (-response.fit_db / 10)
        details.append(f"explains {explained_fraction:.2%} of the held-out variance ({response.fit_db:.1f} dB)")
    notes = [_format_model(model)] if model else []
    if response.pole_count:
        notes.append(_format_modes(np.roots(response.denominator), response.denominator.dtype.kind == "c", fs))
    return [f"  {name}: {'; '.join(details)}", *(f"    {note}" for note in (*notes, *response.notes))]


def _format_model(model: NonlinearModel) -> str:
    size = format_count(model.weight_count, "weight")
    if not model.polynomial:
        position = "after" if model.output_curve else "before"
        return f"Nonlinear: a static curve with {size} {position} the filter ({model.kind} model)."
    lookahead = model.polynomial.lookahead
    suffix = f"; it uses {format_count(lookahead, 'later sample')} of x" if lookahead else ""
    return f"Nonlinear: a memory polynomial with {size} in parallel with the filter{suffix}."


def _format_modes(poles: Array, is_complex: bool, fs: float | None) -> str:
    """Describe each pole, or each conjugate pair, from the slowest."""
    unit, scale = select_frequency_unit(fs)
    modes = sorted((pole for pole in poles.astype(complex) if is_complex or pole.imag >= 0), key=abs, reverse=True)
    texts = [
        f"{abs(pole):.5g} at {np.angle(pole) / (2 * np.pi) * (fs or 1) * scale:.4g}"
        for pole in modes[:_MAX_LISTED_MODE_COUNT]
    ]
    return f"Pole radii: {', '.join(texts)} {unit}{_format_omitted(len(modes) - len(texts), 'more')}."


def _format_omitted(count: int, text: str) -> str:
    return f" and {count} {text}" if count > 0 else ""


def format_unexcited_bands(name: str, bands: list[tuple[float, float]], fs: float | None) -> str:
    unit, scale = select_frequency_unit(fs)
    texts = [f"{low * scale:.4g} to {high * scale:.4g}" for low, high in bands[:_MAX_LISTED_BAND_COUNT]]
    suffix = _format_omitted(len(bands) - len(texts), "more bands")
    return f"Not excited by {name}, so the estimate is unreliable: {', '.join(texts)} {unit}{suffix}."


def encode_numbers(values: Any) -> Any:
    """Return a number or nested lists; each complex value becomes [real, imaginary]."""
    array = np.asarray(values)
    return (np.stack([array.real, array.imag], axis=-1) if array.dtype.kind == "c" else array).tolist()


def describe_output(name: str, response: Response, model: NonlinearModel | None) -> dict[str, Any]:
    """Return the JSON data for one output."""
    data = {
        "name": name,
        "taps": len(response.weights),
        "delay": response.delay,
        "fit_db": as_finite_or_none(response.fit_db),
        "used": response.samples,
        "bias": encode_numbers(response.bias),
        "at_rest": response.is_at_rest,
        "poles": encode_numbers(np.roots(response.denominator).astype(complex)),
        "nonlinear": _describe_model(model) if model else None,
    }
    if response.pole_count or model:
        data["b"], data["a"] = encode_numbers(response.numerators.T), encode_numbers(response.denominator)
    if response.pole_count:
        data["sos"] = [encode_numbers(sections) for sections in response.compute_sections()]
    return data


def _describe_model(model: NonlinearModel) -> dict[str, Any]:
    data: dict[str, Any] = {"kind": model.kind, "weight_count": model.weight_count}
    if polynomial := model.polynomial:
        columns = zip(polynomial.format_products(), polynomial.weights.T, strict=True)
        return data | {
            "centers": [each.center for each in polynomial.normalizations],
            "scales": [each.scale for each in polynomial.normalizations],
            "delay": polynomial.delay,
            "lookahead": polynomial.lookahead,
            "bias": encode_numbers(polynomial.bias),
            "terms": {text: encode_numbers(weights) for text, weights in columns},
        }
    grids = [(curve, curve.make_grid(_CURVE_POINT_COUNT)) for curve in model.curves]
    return data | {"curves": [{"input": grid.tolist(), "output": encode_numbers(curve(grid))} for curve, grid in grids]}

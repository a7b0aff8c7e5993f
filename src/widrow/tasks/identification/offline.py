"""`identify`: the least-squares model of a system."""

from typing import TYPE_CHECKING, Literal

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.labels import align_by_index
from widrow.tasks.identification.fitting import MAX_WEIGHT_COUNT
from widrow.tasks.identification.linear import LinearOptions, fit_linear_model
from widrow.tasks.identification.normal_equations import NormalizedSignal
from widrow.tasks.identification.ranges import SignalRange
from widrow.tasks.identification.response import MAX_POLE_COUNT
from widrow.tasks.identification.result import Identification
from widrow.tasks.identification.system import stack_padded
from widrow.tasks.signals import as_columns, compute_power_spectrum, find_runs, require_samples
from widrow.validation import Array, validate_bool, validate_integer, validate_sampling_rate

if TYPE_CHECKING:
    from widrow.tasks.identification.nonlinear.model import NonlinearModel

_PLOTTED_SAMPLE_COUNT = 8192  # kept in a nonlinear result
_MAX_NUMERATOR_WEIGHT_COUNT = 512
_MAX_FRAME_SAMPLES = 512
_MIN_FRAME_COUNT = 4
_UNEXCITED_POWER_RATIO = 1e-4  # relative to the input's mean power


def identify(
    x: ArrayLike,
    d: ArrayLike,
    taps: int | None = None,
    *,
    delay: int | None = None,
    poles: int | Literal["auto"] | None = None,
    nonlinear: bool = False,
    fs: float | None = None,
    bias: bool | None = None,
    at_rest: bool | None = None,
    axis: int = 0,
) -> Identification:
    """Estimate the system from `x` to `d` by least squares; by default, as an FIR filter. No tuning is required.

    Parameters
    ----------
    x, d
        The system's input and output, of shape (samples,) or (samples, channels). Non-finite samples are treated as
        gaps, and are excluded. Two pandas objects are aligned by their indexes, and sorted if those are times.
    taps, delay
        The number of weights for each input, and the delay of the first; by default, estimated from the data. With
        `taps` alone the delay is 0, unless the response lies entirely beyond those taps. With `poles`, they
        describe the numerator.
    poles
        The number of poles of a stable pole-zero model, up to 32, or "auto" to estimate it.
    nonlinear
        Whether to try Hammerstein, Wiener and memory polynomial models too. The one with the lowest held-out error is
        kept, if it is significantly better than the linear model.
    fs
        The sampling rate in Hz, for the report and the plot.
    bias
        Whether to fit a constant offset; by default, only if it is statistically significant.
    at_rest
        Whether x was zero before the start. If not, the samples that depend on earlier input are excluded, or
        with `poles` the initial state is fitted. By default, this is tested.
    axis
        The time axis.

    Returns
    -------
    Identification
        `.weights` is the impulse response; `.apply(x)` runs the model, and `.inverse()` inverts it. With `poles`,
        `.b`, `.a` and `.sos` are the filter in SciPy's forms.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal(1000)
    >>> system = identify(x, np.convolve(x, [0, 0, 1, 0.5, -0.2])[:1000])
    >>> system.delay, system.weights.round(6).tolist()
    (2, [0.0, 0.0, 1.0, 0.5, -0.2])
    """
    x, d = align_by_index(("x", "d"), x, d, axis)
    inputs, input_layout = as_columns("x", x, axis)
    outputs, output_layout = as_columns("d", d, axis)
    sample_count, input_count = inputs.shape
    fs = validate_sampling_rate(fs)
    if sample_count != len(outputs):
        raise WidrowError(f"x has {sample_count:,} samples and d has {len(outputs):,}; trim them to the same length")
    require_samples("x", inputs, 2)
    require_samples("d", outputs, 2)
    if not np.any(inputs, where=np.isfinite(inputs)):
        raise WidrowError("x is silent, so the system cannot be identified; excite it with noise or a sweep")
    for name, value in (("bias", bias), ("at_rest", at_rest)):
        if not isinstance(value, bool | np.bool_ | None):
            raise WidrowError(f"{name} must be True, False or None, not {value!r}")
    nonlinear = validate_bool("nonlinear", nonlinear)
    if isinstance(poles, str) and poles != "auto":
        raise WidrowError(f'poles must be "auto" or an integer from 0 to {MAX_POLE_COUNT}, not {poles!r}')
    if not isinstance(poles, str | None):
        poles = validate_integer("poles", poles, 0, MAX_POLE_COUNT)
    max_weight_count = min(_MAX_NUMERATOR_WEIGHT_COUNT if poles else MAX_WEIGHT_COUNT, sample_count)
    taps = None if taps is None else validate_integer("taps", taps, 1, max_weight_count // input_count)
    delay = None if delay is None else validate_integer("delay", delay, 0, sample_count - 1)

    dtype = complex if "c" in (inputs.dtype.kind, outputs.dtype.kind) else float
    normalized = NormalizedSignal(inputs, dtype)
    bias, at_rest = (None if value is None else bool(value) for value in (bias, at_rest))
    options = LinearOptions(taps, delay, poles, bias, at_rest)
    responses = [fit_linear_model(normalized, output, options) for output in outputs.T]
    models: list[NonlinearModel | None] = [None] * len(responses)
    if nonlinear:
        from widrow.tasks.identification.nonlinear.selection import select_nonlinear_model

        for index, output in enumerate(outputs.T):
            responses[index], models[index] = select_nonlinear_model(normalized, output, responses[index], options)
    return Identification(
        _weights=stack_padded(
            [np.pad(each.compute_impulse_response(), ((each.delay, 0), (0, 0))) for each in responses]
        ),
        _bias=np.array([response.bias for response in responses]),
        _input_means=normalized.means,
        _layouts=(input_layout, output_layout),
        responses=tuple(responses),
        samples=sample_count,
        fs=fs,
        _models=tuple(models),
        _input_scales=normalized.scales,
        _input_ranges=tuple(map(SignalRange.from_signal, inputs.T)),
        _output_ranges=tuple(map(SignalRange.from_signal, outputs.T)),
        _unexcited_bands=tuple(_find_unexcited_bands(column, fs) for column in inputs.T),
        _excerpt=(inputs[:_PLOTTED_SAMPLE_COUNT].copy(), outputs[:_PLOTTED_SAMPLE_COUNT].copy())
        if any(models)
        else None,
    )


def _find_unexcited_bands(channel: Array, fs: float | None) -> list[tuple[float, float]]:
    """Return the frequency bands in which `channel` has too little power to identify the response."""
    frame_length = min(_MAX_FRAME_SAMPLES, max(len(channel) // _MIN_FRAME_COUNT, 2))
    if not np.any(channel[frame_length:] != channel[-1]):  # the window would attenuate an initial impulse or step
        channel = np.pad(channel[: 2 * frame_length], (frame_length, 0))
    frequencies, power = compute_power_spectrum(channel, frame_length)
    frequencies = frequencies * (fs or 1)
    bin_ranges = find_runs(power <= _UNEXCITED_POWER_RATIO * power.mean())
    return [(float(frequencies[start]), float(frequencies[stop - 1])) for start, stop in bin_ranges if stop - start > 2]

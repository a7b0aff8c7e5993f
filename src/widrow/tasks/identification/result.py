"""The result of `identify`: the filter, its summary and its inverse."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.frozen import convolve_columns
from widrow.tasks.formatting import format_count, format_extent, make_labels
from widrow.tasks.identification import summary
from widrow.tasks.identification.inverse import compute_inverse
from widrow.tasks.identification.ranges import LINEAR_MARGIN, NONLINEAR_MARGIN, SignalRange, warn_if_extrapolating
from widrow.tasks.identification.response import Response
from widrow.tasks.identification.system import FixedSystem, Inverse, stack_padded
from widrow.tasks.summaries import Result
from widrow.validation import Array, get_working_dtype, validate_bool, validate_integer, validate_real

if TYPE_CHECKING:
    from widrow.tasks.identification.nonlinear.model import NonlinearModel

_MAX_INVERSE_WEIGHT_COUNT = 4096
_DEFAULT_INVERSE_LENGTH_RATIO = 8  # relative to the length of the system
_MIN_DEFAULT_INVERSE_TAP_COUNT = 64
_MAX_DEFAULT_INVERSE_WEIGHT_COUNT = 2048
_MIN_OPERATING_POINT_RATIO = 0.5  # an input's mean / its mean absolute deviation; a smaller mean counts as zero
_MAX_FACTORED_TAP_COUNT = 64  # the roots of a longer polynomial are not accurate enough to filter with


@dataclass(frozen=True, repr=False, eq=False)
class Identification(FixedSystem, Result):
    """The result of `identify`. Print it for a summary, or plot it with `widrow.plot`.

    `taps`, `delay` and `fit_db` are scalars for a 1-D `d`, and otherwise have one value per output. For a
    nonlinear model, `weights` and the other filter attributes describe its linear part.

    Attributes
    ----------
    samples
        The length of the signals.
    fs
        The sampling rate in Hz, or None if it is unknown.
    responses
        For each output, its `.weights` starting at `.delay`, and its `.notes`.
    """

    responses: tuple[Response, ...]
    samples: int
    fs: float | None
    _models: tuple[NonlinearModel | None, ...]
    _input_scales: Array
    _input_ranges: tuple[SignalRange, ...]
    _output_ranges: tuple[SignalRange, ...]
    _unexcited_bands: tuple[list[tuple[float, float]], ...]
    _excerpt: tuple[Array, Array] | None  # the first columns of x and d, for the plot of a nonlinear model

    @property
    def taps(self) -> Any:
        """The number of fitted weights per input, starting at `delay`."""
        return self._layouts[1].pack_channel_values([len(response.weights) for response in self.responses])

    @property
    def delay(self) -> Any:
        """The bulk delay: the number of leading zeros in `weights`."""
        return self._layouts[1].pack_channel_values([response.delay for response in self.responses])

    @property
    def fit_db(self) -> Any:
        """The variance of d / the mean squared error, on samples held out from a second fit; NaN if not validated."""
        return self._layouts[1].pack_channel_values([response.fit_db for response in self.responses])

    @property
    def unexcited(self) -> Any:
        """For each input, the bands (low, high) with too little power to identify the response; in Hz with `fs`."""
        return self._layouts[0].pack_channel_values(self._unexcited_bands)

    @property
    def b(self) -> Array:
        """The numerator for `scipy.signal.lfilter`, with the delay; of shape (length, *x.shape[1:], *d.shape[1:])."""
        return self._drop_absent_axes(stack_padded([response.numerators for response in self.responses]))

    @property
    def a(self) -> Array:
        """The denominator, which all inputs of an output share; of shape (length, *d.shape[1:])."""
        denominators = stack_padded([response.denominator for response in self.responses])
        return denominators[:, 0] if self._layouts[1].is_1d else denominators

    @property
    def sos(self) -> Array:
        """The filter for `scipy.signal.sosfilt`, with the delay; of shape (sections, 6, *x.shape[1:], *d.shape[1:])."""
        sections = [
            np.stack(response.compute_sections(), axis=-1) for response in self._get_factorable_responses("sos")
        ]
        stacked = stack_padded(sections)
        stacked[:, 0] += stacked[:, 3] == 0  # turns the padding into sections that pass the signal unchanged
        stacked[:, 3] = 1
        return self._drop_absent_axes(stacked)

    @property
    def poles(self) -> Any:
        """The poles, all inside the unit circle; for several outputs, a list with those of each."""
        return self._layouts[1].pack_channel_values([np.roots(response.denominator) for response in self.responses])

    @property
    def zeros(self) -> Any:
        """The zeros, without those of the delay; for several channels, lists indexed by input and then by output."""
        responses = self._get_factorable_responses("zeros")
        zeros = [[np.roots(each.weights[:, index]) for each in responses] for index in range(len(self._input_means))]
        packed = [self._layouts[1].pack_channel_values(row) for row in zeros]
        return packed[0] if self._layouts[0].is_1d else packed

    def _get_factorable_responses(self, name: str) -> tuple[Response, ...]:
        taps = max(len(response.weights) for response in self.responses)
        if taps > _MAX_FACTORED_TAP_COUNT:
            raise WidrowError(
                f"{name} needs a numerator of at most {_MAX_FACTORED_TAP_COUNT} taps, but this one has {taps:,}; "
                'use b and a, or fit with poles="auto"'
            )
        return self.responses

    @property
    def nonlinear(self) -> Any:
        """The nonlinear model, with its `.kind` and its static `.curves`, or None; for several outputs, a list."""
        return self._layouts[1].pack_channel_values(self._models)

    def apply(self, x: ArrayLike, *, at_rest: bool | None = None) -> Array:
        """Run the model on `x`. Non-finite samples are replaced by the input's mean.

        A `UserWarning` is issued if `x` or the output is far outside the range that was fitted.

        Parameters
        ----------
        x
            A signal with the channels and the time axis of the fitted input. A DataFrame's columns are matched by name,
            and a time index is sorted.
        at_rest
            Whether x was zero before its start, or else at the mean of the fitted input. By default, it was at that
            mean if the fitted system was not at rest and the mean is far from zero.

        Returns
        -------
        ndarray
            The output, with the same length as `x`.
        """
        columns, layout = self._read_input(x)
        if any(self._models) and columns.dtype.kind == "c" != self._weights.dtype.kind:
            raise WidrowError("x is complex, but this nonlinear model was fitted on real signals; pass a real x")
        initial_inputs = self._select_initial_inputs(None if at_rest is None else validate_bool("at_rest", at_rest))
        output = self._compute_output(columns, initial_inputs)
        input_ranges, output_ranges = self._input_ranges, self._output_ranges
        if not np.all(initial_inputs):  # a system that starts from rest has been at zero
            input_ranges = tuple(each.include_value(0) for each in input_ranges)
            output_ranges = tuple(map(SignalRange.include_value, output_ranges, self._bias.real, strict=True))
        if not warn_if_extrapolating(
            "x", columns, input_ranges, NONLINEAR_MARGIN if any(self._models) else LINEAR_MARGIN
        ):
            warn_if_extrapolating("the output", output, output_ranges, LINEAR_MARGIN)
        return self._restore_output(output, layout)

    def _select_initial_inputs(self, at_rest: bool | None) -> Array:
        """Return the value of each input before the start, with shape (outputs, inputs)."""
        if at_rest is not None:
            return np.tile(self._input_means * (not at_rest), (len(self.responses), 1))
        has_operating_point = np.abs(self._input_means) > _MIN_OPERATING_POINT_RATIO * self._input_scales
        return np.outer(
            [not response.is_at_rest for response in self.responses], self._input_means * has_operating_point
        )

    def _compute_output(self, columns: Array, initial_inputs: Array) -> Array:
        if not (initial_inputs.any() or any(self._models) or any(each.pole_count for each in self.responses)):
            return np.asarray(convolve_columns(columns, self._weights) + self._bias)  # one FFT of x for all outputs
        columns = columns.astype(np.result_type(get_working_dtype(columns.dtype), self._weights), copy=False)
        parts = zip(self._models, self.responses, initial_inputs.astype(columns.dtype), strict=True)
        return np.column_stack(
            [(model or response).filter_inputs(columns, initial) for model, response, initial in parts]
        )

    def inverse(self, taps: int | None = None, *, delay: int | None = None, noise: float | None = None) -> Inverse:
        """Return the least-squares inverse of this filter, up to a delay.

        Parameters
        ----------
        taps
            The length of the inverse; by default eight times the system's, from 64 to 2,048.
        delay
            The delay of the cascade, including the bulk delay; by default the delay with the lowest error.
        noise
            The fraction of the output's power that is noise. It limits the gain where the system's gain is low.
            By default, the fraction that the fit does not explain.

        Returns
        -------
        Inverse
            With `.weights`, `.delay` and `.apply`.
        """
        if any(self._models):
            raise WidrowError(
                "a nonlinear model has no inverse filter; fit one with identify(d, x, nonlinear=True), "
                "or invert the linear model from nonlinear=False"
            )
        bulk_delay = min(response.delay for response in self.responses)
        system = self._weights[bulk_delay:] * self._input_scales[:, None]
        length, input_count, output_count = system.shape
        if output_count < input_count:
            raise WidrowError(
                f"{input_count} inputs cannot be recovered from {format_count(output_count, 'output')}; "
                "d needs at least as many channels as x"
            )
        output_peaks = np.abs(system).max(axis=(0, 1))
        if not output_peaks.all():
            raise WidrowError("the filter is zero, and has no inverse; check that d depends on x")
        if length * input_count > 2 * _MAX_INVERSE_WEIGHT_COUNT:
            raise WidrowError(
                f"the responses span {length:,} samples, and at most {2 * _MAX_INVERSE_WEIGHT_COUNT // input_count:,} "
                "can be inverted; align the channels of d, or decimate a slowly decaying system"
            )
        if taps is None:
            taps = min(
                max(_DEFAULT_INVERSE_LENGTH_RATIO * length, _MIN_DEFAULT_INVERSE_TAP_COUNT),
                _MAX_DEFAULT_INVERSE_WEIGHT_COUNT // output_count,
            )
        taps = validate_integer("taps", taps, 1, _MAX_INVERSE_WEIGHT_COUNT // output_count)
        noise_fractions = np.array([min(10 ** (-response.fit_db / 10), 1) for response in self.responses])
        noise_fractions = (
            np.nan_to_num(noise_fractions) if noise is None else np.full(output_count, validate_real("noise", noise))
        )
        lag = (
            None
            if delay is None
            else validate_integer("delay", delay, bulk_delay, bulk_delay + length + taps - 2) - bulk_delay
        )
        weights, lag, error_db = compute_inverse(system / output_peaks, taps, lag, noise_fractions)
        weights *= self._input_scales / output_peaks[:, None]
        output_means = self._input_means @ self._weights.sum(axis=0) + self._bias
        bias = self._input_means - output_means @ weights.sum(axis=0) if self._bias.any() else np.zeros(input_count)
        return Inverse(weights, bias, output_means, self._layouts[::-1], bulk_delay + lag, error_db)

    @property
    def _title(self) -> str:
        return f"Identified from {format_extent(self.samples, self.fs)}."

    def text(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> str:
        """Return a summary of the selected settings and the results; `print` shows the same text.

        Parameters
        ----------
        names, references
            One name per output and per input; by default they are numbered from 1.
        """
        lines = [self._title]
        for parts in self._list_outputs(names):
            lines += summary.format_output(*parts, self.fs)
        lines += [
            summary.format_unexcited_bands(*parts, self.fs) for parts in self._list_inputs(references) if parts[1]
        ]
        return "\n".join(lines)

    def as_dict(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> dict[str, Any]:
        """Return the summary as JSON-serialisable data. Non-finite values are None.

        Parameters
        ----------
        names, references
            One name per output and per input; by default they are numbered from 1.
        """
        return {
            "samples": self.samples,
            "fs": self.fs,
            "inputs": [{"name": name, "unexcited": bands} for name, bands in self._list_inputs(references)],
            "outputs": [summary.describe_output(*parts) for parts in self._list_outputs(names)],
            "notes": [note for response in self.responses for note in response.notes],
        }

    def _list_outputs(self, names: Sequence[str]) -> list[tuple[str, Response, NonlinearModel | None]]:
        return list(zip(make_labels(names, len(self.responses), "output"), self.responses, self._models, strict=True))

    def _list_inputs(self, names: Sequence[str]) -> list[tuple[str, list[tuple[float, float]]]]:
        return list(zip(make_labels(names, len(self._input_means), "input"), self._unexcited_bands, strict=True))

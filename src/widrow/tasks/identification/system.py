"""A fixed multichannel system, which takes signals in the caller's layout, and the inverse of an identified one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.frozen import convolve_columns
from widrow.labels import get_channel_labels, select_channels_by_label, sort_by_time
from widrow.tasks.formatting import format_count
from widrow.tasks.signals import SignalLayout, as_columns
from widrow.validation import Array, get_working_dtype, promote_to_complex_like


@dataclass(frozen=True, repr=False, eq=False)
class FixedSystem:
    """A system with its impulse response, and the layouts of its input and its output."""

    _weights: Array  # shape (taps, inputs, outputs)
    _bias: Array
    _input_means: Array  # substituted for missing input samples
    _layouts: tuple[SignalLayout, SignalLayout]  # of the input and the output

    @property
    def weights(self) -> Array:
        """The impulse response from delay 0, of shape (delays, *x.shape[1:], *d.shape[1:])."""
        weights = self._drop_absent_axes(self._weights)
        return weights.astype(get_working_dtype(*(layout.dtype for layout in self._layouts)))

    def _drop_absent_axes(self, values: Array) -> Array:
        """Return `values`, of shape (..., inputs, outputs), without the axis of a 1-D input or output."""
        input_index, output_index = (0 if layout.is_1d else slice(None) for layout in self._layouts)
        return values[..., input_index, output_index]

    @property
    def bias(self) -> Any:
        """The constant added to each output; zero if no bias was fitted."""
        return self._bias[0] if self._layouts[1].is_1d else self._bias

    def _read_input(self, x: ArrayLike) -> tuple[Array, SignalLayout]:
        """Return the columns of `x` with the means in their gaps, and the layout of `x`."""
        input_layout = self._layouts[0]
        axis = input_layout.axis
        x = select_channels_by_label("x", x, get_channel_labels(input_layout.pandas_template, axis), axis)
        columns, layout = as_columns("x", sort_by_time(x, axis), axis)
        if columns.shape[1] != len(self._input_means):
            raise WidrowError(
                f"x has {format_count(columns.shape[1], 'channel')}, but this filter expects {len(self._input_means)}"
            )
        if not np.isfinite(columns).all():
            columns = np.where(np.isfinite(columns), columns, self._input_means)
        return columns, layout

    def _restore_output(self, output: Array, layout: SignalLayout) -> Array:
        """Return the columns `output` in the layout of the fitted output, with the precision and times of `layout`."""
        dtype = promote_to_complex_like(layout.dtype, output.dtype)
        return self._layouts[1]._replace(dtype=dtype).restore_with_time_index(output, layout)


@dataclass(frozen=True, repr=False, eq=False)
class Inverse(FixedSystem):
    """The result of `Identification.inverse`: a filter that recovers a system's input from its output.

    Attributes
    ----------
    delay
        The delay of the recovered input, in samples.
    error_db
        The error of the system and its inverse in cascade, relative to that pure delay, for white input.
    """

    delay: int
    error_db: float

    def apply(self, x: ArrayLike) -> Array:
        """Filter `x` with zero initial conditions. Non-finite samples are replaced by the input's mean.

        Parameters
        ----------
        x
            A signal with the channels and the time axis of this filter's input. A DataFrame's columns are matched by
            name, and a time index is sorted.

        Returns
        -------
        ndarray
            The output, with the same length as `x`.
        """
        columns, layout = self._read_input(x)
        return self._restore_output(convolve_columns(columns, self._weights) + self._bias, layout)

    @property
    def _title(self) -> str:
        length_text = format_count(len(self._weights), "tap")
        return f"Inverse of {length_text} with delay {self.delay}: error {self.error_db:.1f} dB."

    def __repr__(self) -> str:
        return self._title


def stack_padded(arrays: list[Array]) -> Array:
    """Stack `arrays` along a new last axis, after padding their first axis with zeros to one length."""
    stacked = np.zeros((max(map(len, arrays)), *arrays[0].shape[1:], len(arrays)), np.result_type(*arrays))
    for index, array in enumerate(arrays):
        stacked[: len(array), ..., index] = array
    return stacked

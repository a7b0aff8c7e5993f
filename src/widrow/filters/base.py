"""The base class of every filter: the streaming protocol, shapes, dtypes, recorded weights and error recovery."""

import abc
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import DivergenceError, WidrowError
from widrow.filters.delays import as_delays
from widrow.filters.frozen import apply_weights
from widrow.filters.locking import hold_lock
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.serialization import SerializationMixin
from widrow.filters.validation import (
    as_finite_array,
    mask_desired,
    validate_coefficient_shapes,
    validate_sample_shape,
    validate_weights,
)
from widrow.filters.workspace import Workspace
from widrow.kernels.stream import compile_update_kernel, noop
from widrow.validation import (
    Array,
    DType,
    as_numeric_array,
    as_signal,
    get_working_dtype,
    promote_to_complex_like,
    validate_integer,
)

_MAX_CHANNEL_PAIR_COUNT = 2**14  # inputs times outputs
# Single-precision input whose first samples are all below this amplitude is processed in double precision.
_MIN_SINGLE_PRECISION_AMPLITUDE = 1e-12
_RANGE_CHECK_SAMPLES = 4096
_REAL_SCALAR_TYPES = frozenset({float, int, np.float64, np.float32})
_SCALAR_TYPES = _REAL_SCALAR_TYPES | {complex, np.complex128, np.complex64}


class Filter(SerializationMixin):
    """An adaptive filter: `output = sum(weights[k] * x[n - delays[k]]) + bias`, and `error = d - output`.

    The first call fixes the number of inputs and outputs. Each output has independent weights.

    Parameters
    ----------
    taps
        Use the delays 0 to `taps - 1`.
    delays
        Explicit delays, with one weight for each; an alternative to `taps`.
    bias
        Whether to adapt a constant offset too.
    weights
        The initial weights; zeros by default.
    record_every
        The interval, in samples, at which the weights are appended to `recorded_weights`.
    """

    MOST_WEIGHTS = 2**22  # the maximum of taps times inputs

    def __init__(
        self,
        taps: int | None = None,
        *,
        delays: Sequence[int] | Array | None = None,
        bias: bool = False,
        weights: ArrayLike | None = None,
        record_every: int | None = None,
    ) -> None:
        if not isinstance(bias, bool | np.bool_):
            raise WidrowError(
                f"bias must be True or False, not {bias!r}; to set an initial value, assign .bias afterwards"
            )
        self._lock = threading.RLock()
        self._delays = as_delays(taps, delays)
        self._has_bias = bool(bias)
        self._record_every = 0 if record_every is None else validate_integer("record_every", record_every, 1)
        self._settings: dict[str, Any] = {}
        self._initial_weights = None if weights is None else self._validate_weights(weights)
        self._validate_size(1)
        self.reset()

    # Methods that each algorithm implements or overrides.

    @abc.abstractmethod
    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        """Return the memory layout and the update rule for `channel_count` inputs of this `dtype`."""

    @abc.abstractmethod
    def _configure_workspace(self, workspace: Workspace) -> None:
        """Write the settings into a new or running `workspace`."""

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        """Return the remedy for divergence on the input `x`, and a safe step size if one is known."""
        return "use safeguards=True, and keep the squares of x and d within the range of their type", None

    def _refresh_weights(self, runner: Runner) -> None:
        """Recompute the transversal weights, if the algorithm stores them in another form."""

    def _get_weight_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of one output's weights, if a sample of the input has `input_shape`."""
        return (self.taps, *input_shape)

    def _validate_weights(self, weights: ArrayLike) -> Array:
        """Return a copy of `weights`, after the checks that do not depend on the shapes of the signals."""
        return validate_weights(weights, self.taps)

    def _instantiate_runner(
        self, design: FilterDesign, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> Runner:
        return Runner(design, dtype, input_shape, output_shape)

    @property
    def _linear_weights(self) -> Array:
        """The weights of the delayed samples, with a row for each tap."""
        return self.weights

    # The streaming protocol.

    def adapt(self, x: ArrayLike, d: ArrayLike, learn: ArrayLike | None = None) -> tuple[Array, Array]:
        """Filter the input `x` and adapt towards the desired signal `d`; return the output and the error.

        Both have time along axis 0. State persists between calls, so any chunking gives the result of one call. A call
        that fails or is interrupted is rolled back. `learn` contains True or False for each sample, or for each entry
        of `d`: where it is False, the filter runs with its weights frozen.
        """
        if learn is not None:
            d = as_signal("d", d)
            output = self.adapt(x, mask_desired(d, learn))[0]
            return output, d - output
        if type(x) is type(d) is np.ndarray and x.dtype is d.dtype is self._fast_path_dtype:
            # Fast path: for short chunks, the checks and conversions below would dominate the run time.
            sample_count = x.size
            memory, kernel, strides, max_chunk_samples = self._fast_path
            if x.strides == d.strides == strides and sample_count == d.size <= max_chunk_samples:
                output, error = np.empty(sample_count, d.dtype), np.empty(sample_count, d.dtype)
                with self._lock:
                    memory_backup = memory.copy()
                    if kernel(memory, x, d, output, error, error) == sample_count:
                        return output, error
                    memory[:] = memory_backup
        return self._adapt_signals(as_signal("x", x), as_signal("d", d))

    @hold_lock
    def _adapt_signals(self, x: Array, d: Array) -> tuple[Array, Array]:
        if len(x) != len(d):
            raise WidrowError(f"x has {len(x)} samples and d has {len(d)}; they must match, with time along axis 0")
        dtype = get_working_dtype(x.dtype, d.dtype)
        runner = self._ensure_runner(self._promote_dtype_for_range(x, dtype), x.shape[1:], d.shape[1:])
        output, error = np.empty((2, len(runner.workspaces), len(d)), promote_to_complex_like(dtype, runner.dtype))
        divergence_index = runner.run(x, d, output, error)
        if divergence_index >= 0:
            for workspace in runner.workspaces:
                workspace.restore_stable_weights()
                self._configure_workspace(workspace)
            remedy, safe_mu = self._get_divergence_remedy(x)
            raise DivergenceError(
                f"{self!r} diverged at sample {divergence_index}: {remedy}", divergence_index, safe_mu, remedy
            )
        return output.T.reshape(d.shape), error.T.reshape(d.shape)

    def update(self, x: ArrayLike, d: ArrayLike) -> tuple[Any, Any]:
        """Run `adapt` on one sample: `x` and `d` are scalars, or one row of each signal."""
        with self._lock:
            if type(x) in self._fast_path_scalar_types and type(d) in self._fast_path_scalar_types:
                result: tuple[Any, Any] = self._update_kernel(self._memory, x, d)
                if result[0] == result[0]:  # NaN means divergence, for which `adapt` raises the error
                    return result
            return self._update_rows(x, d)

    def _update_rows(self, x: ArrayLike, d: ArrayLike) -> tuple[Any, Any]:
        rows = [as_numeric_array(name, value)[np.newaxis] for name, value in (("x", x), ("d", d))]
        if self._runner:  # Python scalars have no dtype, so keep the filter's precision
            rows = [row.astype(promote_to_complex_like(self._runner.dtype, row.dtype), copy=False) for row in rows]
        output, error = self.adapt(*rows)
        runner = cast(Runner, self._runner)
        design = runner.design
        if runner.is_scalar and not self._record_every:
            self._update_kernel: Callable[..., Any] = compile_update_kernel(design.rule, design.precision)
            if design.rule.adapt_sample is noop:  # such a rule modifies its state before it detects divergence
                self._update_kernel = partial(_update_with_rollback, self._update_kernel)
            self._fast_path_scalar_types: frozenset[type] = (
                _SCALAR_TYPES if design.precision.kind == "c" else _REAL_SCALAR_TYPES
            )
        return (output.item(), error.item()) if output.ndim == 1 else (output[0], error[0])

    @hold_lock
    def apply(self, x: ArrayLike) -> Array:
        """Filter `x` with the current weights and zero initial conditions, without changing the state."""
        x = as_signal("x", x)
        weights, bias = self._get_coefficients_for_input(x)
        dtype = promote_to_complex_like(get_working_dtype(x.dtype), np.result_type(weights, bias))
        return apply_weights(x, self._delays, weights, bias, dtype)

    def _get_coefficients_for_input(self, x: Array) -> tuple[Array, Array]:
        """Return the weights and the bias, and reject an `x` whose shape does not match them."""
        weights, bias = self.weights, np.asarray(self.bias)
        if self._runner:
            validate_sample_shape("x", x.shape[1:], self._runner.input_shape)
        weight_shape = self._get_weight_shape(x.shape[1:])
        if not self._runner and self._weights is None:
            weights = np.zeros(weight_shape)
        validate_coefficient_shapes(weights, bias, weight_shape, weights.shape[len(weight_shape) :])
        return weights, bias

    @hold_lock
    def reset(self) -> None:
        """Restore the state that the filter had at construction."""
        # These two are used only until a runner exists.
        self._weights = self._initial_weights
        self._bias = np.zeros(())
        self._set_runner(None)

    # Properties.

    @property
    def delays(self) -> Array:
        """The delay of each weight, in samples."""
        return self._delays.copy()

    @property
    def record_every(self) -> int | None:
        """The interval between recorded weights, in samples, or None if none are recorded."""
        return self._record_every or None

    @property
    def taps(self) -> int:
        """The number of delays."""
        return len(self._delays)

    @property
    @hold_lock
    def weights(self) -> Array:
        """A read-only copy, of shape (taps, *x.shape[1:], *d.shape[1:]). Assign to it to change them."""
        if self._runner:
            self._refresh_weights(self._runner)
            weights = self._runner.unpack_weights(
                np.stack([workspace.weights for workspace in self._runner.workspaces], axis=-1)
            )
        else:
            weights = np.zeros(self._get_weight_shape(())) if self._weights is None else self._weights.copy()
        weights.flags.writeable = False
        return weights

    @weights.setter
    def weights(self, weights: ArrayLike) -> None:
        self._assign_weights(self._validate_weights(weights), np.asarray(self.bias))

    @property
    def bias(self) -> Any:
        """The constant added to each output; zero unless `bias=True`."""
        if not (runner := self._runner):
            return self._bias[()]
        return np.array([workspace.bias for workspace in runner.workspaces], runner.dtype).reshape(runner.output_shape)[
            ()
        ]

    @bias.setter
    def bias(self, bias: ArrayLike) -> None:
        if not self._has_bias:
            raise WidrowError("this filter has no bias; construct it with bias=True")
        self._assign_weights(self.weights if self._runner else self._weights, as_finite_array("bias", bias))

    @property
    def impulse_response(self) -> Array:
        """The weights at every delay from 0, with zeros at those not used."""
        weights = self._linear_weights
        response = np.zeros((self._delays.max() + 1, *weights.shape[1:]), weights.dtype)
        response[self._delays] = weights
        return response

    @property
    def recorded_weights(self) -> Array:
        """The weights after every `record_every` samples, along a new first axis."""
        return self._get_recorded_weights_and_bias()[0]

    @property
    def recorded_bias(self) -> Array:
        """The bias that corresponds to each entry of `recorded_weights`."""
        return self._get_recorded_weights_and_bias()[1]

    def __repr__(self) -> str:
        options = self._get_delay_params() | self._settings | ({"bias": True} if self._has_bias else {})
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in options.items())})"

    @hold_lock
    def __getstate__(self) -> dict[str, Any]:
        attribute_names = ("_delays", "_has_bias", "_record_every", "_initial_weights", "_weights", "_bias")
        runner_state = self._runner.export() if self._runner else None
        return {name: getattr(self, name) for name in attribute_names} | {
            "_settings": dict(self._settings),
            "runner": runner_state,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._lock = threading.RLock()
        vars(self).update({name: value for name, value in state.items() if name != "runner"})
        self._set_runner(self._restore_runner(state["runner"]) if state["runner"] else None)

    # Creating the runner, and matching it to the signals' shapes and dtype.

    @property
    def _is_running(self) -> bool:
        return self._runner is not None

    @hold_lock
    def _apply_settings(self) -> None:
        if self._runner:
            for workspace in self._runner.workspaces:
                self._configure_workspace(workspace)

    def _promote_dtype_for_range(self, x: Array, dtype: DType) -> DType:
        """Return `dtype`, or double precision if the squares of the first input samples could underflow."""
        may_underflow = (
            not self._runner
            and dtype.char in "fF"
            and 0 < np.fmax.reduce(abs(x[:_RANGE_CHECK_SAMPLES]), None, initial=0) < _MIN_SINGLE_PRECISION_AMPLITUDE
        )
        return np.promote_types(dtype, np.float64) if may_underflow else dtype

    def _ensure_runner(self, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Runner:
        """Return the runner, after creating it or promoting its dtype if necessary."""
        if self._runner:
            validate_sample_shape("x", input_shape, self._runner.input_shape)
            validate_sample_shape("d", output_shape, self._runner.output_shape)
            promoted_dtype = np.promote_types(dtype, self._runner.dtype)
            if promoted_dtype == self._runner.dtype:
                return self._runner
            runner = self._restore_runner(self._runner.export() | {"dtype": promoted_dtype.name})
        else:
            self._validate_size(math.prod(input_shape), math.prod(output_shape))
            if self._weights is None and not self._has_bias:
                runner = self._create_runner(dtype, input_shape, output_shape)
            else:
                weight_shape = (*self._get_weight_shape(input_shape), *output_shape)
                weights = np.zeros(weight_shape) if self._weights is None else self._weights
                runner = self._create_runner(
                    promote_to_complex_like(dtype, np.result_type(weights, self._bias)), input_shape, output_shape
                )
                self._load_weights(runner, weights, self._bias)
        self._set_runner(runner)
        return runner

    def _create_runner(self, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Runner:
        design = self._make_design(math.prod(input_shape), dtype)
        runner = self._instantiate_runner(design, dtype, input_shape, output_shape)
        for workspace in runner.workspaces:
            workspace.set_fields(record_every=self._record_every)
            self._configure_workspace(workspace)
        return runner

    def _restore_runner(self, runner_state: dict[str, Any]) -> Runner:
        """Create a runner from the result of `Runner.export`."""
        runner = self._create_runner(np.dtype(runner_state["dtype"]), runner_state["inputs"], runner_state["outputs"])
        runner.snapshots = list(runner_state["snapshots"])
        self._restore_workspaces(runner, runner_state["workspaces"])
        return runner

    def _restore_workspaces(self, runner: Runner, states: list[Any]) -> None:
        for workspace, state in zip(runner.workspaces, states, strict=True):
            workspace.restore(state)
            self._configure_workspace(workspace)

    def _set_runner(self, runner: Runner | None) -> None:
        self._runner = runner
        self._fast_path_dtype: DType | None = None  # the dtype that the fast path of `adapt` accepts
        self._fast_path_scalar_types = frozenset()  # the types that the fast path of `update` accepts
        if runner:
            dtype = runner.design.precision
            self._memory = runner.workspaces[0].memory
            if dtype == runner.dtype and runner.is_scalar and not self._record_every:
                self._fast_path_dtype = dtype
                self._fast_path = (self._memory, runner.kernel, (dtype.itemsize,), runner.max_chunk_samples)

    @hold_lock
    def _assign_weights(self, weights: Array | None, bias: Array) -> None:
        if (runner := self._runner) and weights is not None:
            dtype = promote_to_complex_like(runner.dtype, np.result_type(weights, bias))
            self._load_weights(self._ensure_runner(dtype, runner.input_shape, runner.output_shape), weights, bias)
        else:
            self._weights = weights
            self._bias = bias

    def _load_weights(self, runner: Runner, weights: Array, bias: Array) -> None:
        validate_coefficient_shapes(weights, bias, runner.weight_shape, runner.output_shape)
        runner.load_weights(weights, bias)

    @hold_lock
    def _get_recorded_weights_and_bias(self) -> tuple[Array, Array]:
        if not self._record_every:
            raise WidrowError("no weights were recorded; construct the filter with record_every=1, or more")
        if not (self._runner and self._runner.snapshots):
            return np.empty((0, *self.weights.shape)), np.empty((0, *np.shape(self.bias)))
        snapshots = np.concatenate(self._runner.snapshots)
        bias = snapshots[:, -1] if self._has_bias else np.zeros_like(snapshots[:, -1])
        bias = bias.reshape(-1, *self._runner.output_shape)
        return self._runner.unpack_weights(snapshots), bias.astype(self._runner.dtype)

    def _validate_size(self, channel_count: int, output_count: int = 1) -> None:
        # Each output stores the history of every input.
        if output_count > 1 and channel_count * output_count > _MAX_CHANNEL_PAIR_COUNT:
            raise WidrowError(
                f"x has {channel_count:,} columns and d has {output_count:,}, which exceeds "
                f"{_MAX_CHANNEL_PAIR_COUNT:,} input-output pairs; check that time runs along axis 0"
            )
        if self.taps * channel_count > self.MOST_WEIGHTS:
            raise WidrowError(
                f"{type(self).__name__} takes at most {self.MOST_WEIGHTS:,} weights, not {self.taps:,} taps times "
                f"{channel_count:,} inputs; use fewer taps, and check that time runs along axis 0"
            )


def _update_with_rollback(update_kernel: Callable[..., Any], memory: Array, x: complex, d: complex) -> Any:
    """Call `update_kernel`, and restore `memory` if its output is NaN, which signals divergence."""
    memory_backup = memory.copy()
    result = update_kernel(memory, x, d)
    if result[0] != result[0]:
        memory[:] = memory_backup
    return result

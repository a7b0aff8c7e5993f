"""The base of the nonlinear filters: RLS on a basis expansion of the delay line."""

import abc
import math
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.locking import hold_lock
from widrow.filters.rls import RLS, make_least_squares_design
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.validation import as_finite_array
from widrow.filters.workspace import Workspace
from widrow.model_state import Fields, validate_array
from widrow.validation import Array, DType, as_signal, get_working_dtype, promote_to_complex_like

# Nonlinear terms extrapolate poorly, so a rare input can cause a burst although the weights are sound. A reset would
# make the next burst more likely. Only a squared error above this multiple of the peak power of d causes one.
_MAX_MUTED_BURST_RATIO = 1000


class ExpandingRunner(Runner, abc.ABC):
    """A runner that holds the delay line itself, and passes its terms to the kernel as the inputs of one tap."""

    def __init__(
        self,
        design: FilterDesign,
        dtype: DType,
        input_shape: tuple[int, ...],
        output_shape: tuple[int, ...],
        delays: Array,
    ) -> None:
        super().__init__(design, dtype, input_shape, output_shape)
        self.is_scalar = False
        self.weight_shape = (design.layout.width,)
        self.delays = delays
        # Entries are replaced and never modified, so a shallow copy is a checkpoint.
        self.input_state = {"recent_input": np.zeros((delays.max(), *input_shape), design.precision)}

    @abc.abstractmethod
    def compute_terms(self, rows: Array) -> Array:
        """Expand `rows` of shape (samples, taps, inputs). The first terms are the entries of each row."""

    def restore_input_state(self, fields: Fields) -> None:
        """Validate and load the entries of `input_state` from `fields`."""
        for name, current in self.input_state.items():
            kinds = "fc" if current.dtype.kind == "c" else "f"
            self.input_state[name] = validate_array(name, fields[name], current.shape, kinds).astype(current.dtype)

    def advance_delay_line(self, x: Array, history: Array) -> tuple[Array, Array]:
        """Return the terms for each sample of `x`, which follows `history`, and the new history."""
        samples = np.concatenate([history, x])
        rows = samples[len(history) + np.arange(len(x))[:, None] - self.delays]
        return self.compute_terms(rows.reshape(len(x), len(self.delays), -1)), samples[len(x) :]

    def create_checkpoint(self) -> tuple[Any, ...]:
        return super().create_checkpoint(), dict(self.input_state)

    def roll_back(self, checkpoint: tuple[Any, ...]) -> None:
        super().roll_back(checkpoint[0])
        self.input_state = dict(checkpoint[1])

    def get_recent_input(self, sample_count: int) -> Array:
        history = self.input_state["recent_input"]
        return history[len(history) - sample_count :].copy()

    def export(self) -> dict[str, Any]:
        return super().export() | self.input_state

    def _run_chunk(self, x: Array, d: Array, output: Array, error: Array) -> int:
        history = self.input_state["recent_input"]
        terms, self.input_state["recent_input"] = self.advance_delay_line(x.astype(history.dtype), history)
        return super()._run_chunk(terms, d, output, error)


class NonlinearFilter(RLS):
    """`RLS` with one weight for each term of an expansion of the delay line. The linear terms come first."""

    @abc.abstractmethod
    def _count_terms(self, channel_count: int) -> int:
        """Return the number of terms for `channel_count` inputs, or raise an error if it exceeds `MOST_WEIGHTS`."""

    @abc.abstractmethod
    def _instantiate_runner(
        self, design: FilterDesign, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]
    ) -> ExpandingRunner: ...

    @hold_lock
    def apply(self, x: ArrayLike) -> Array:
        """Filter `x` with the current weights and zero initial conditions, without changing the state."""
        x = as_signal("x", x)
        weights, bias = self._get_coefficients_for_input(x)
        dtype = promote_to_complex_like(get_working_dtype(x.dtype), np.result_type(weights, bias))
        runner = cast(ExpandingRunner, self._runner or self._create_runner(dtype, x.shape[1:], ()))
        history = np.zeros((self._delays.max(), *x.shape[1:]), np.promote_types(dtype, np.float64))
        output = np.empty((len(x), *weights.shape[1:]), dtype)
        for start in range(0, len(x), runner.max_chunk_samples):
            chunk = slice(start, start + runner.max_chunk_samples)
            terms, history = runner.advance_delay_line(np.where(np.isfinite(x[chunk]), x[chunk], 0), history)
            output[chunk] = terms @ weights + bias
        return output

    @property
    def _linear_weights(self) -> Array:
        weights = self.weights
        input_shape = self._runner.input_shape if self._runner else ()
        return weights[: self.taps * math.prod(input_shape)].reshape(self.taps, *input_shape, *weights.shape[1:])

    def _fit_defaults_to_terms(self, forgetting: float | None) -> None:
        """Validate the number of terms, and derive the default `forgetting` from it instead of from `taps`."""
        memory = self._get_default_memory(self._count_terms(1))
        if forgetting is None:
            self.forgetting = 1 - 1 / memory

    def _get_weight_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self._count_terms(math.prod(input_shape)),)

    def _validate_weights(self, weights: ArrayLike) -> Array:
        array = as_finite_array("weights", weights)
        if array.ndim not in (1, 2) or len(array) < self.taps:
            raise WidrowError(f"weights has the shape {array.shape}, but must have a row for each term")
        return array

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        return make_least_squares_design(np.zeros(1, np.int64), self._count_terms(channel_count), self._has_bias, dtype)

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        workspace.set_fields(max_muted_burst_ratio=_MAX_MUTED_BURST_RATIO)

    def _restore_runner(self, runner_state: dict[str, Any]) -> Runner:
        runner = cast(ExpandingRunner, super()._restore_runner(runner_state))
        runner.restore_input_state(runner_state)
        return runner

    def _get_fitted_state(self, runner: Runner) -> Fields:
        input_state = cast(ExpandingRunner, runner).input_state
        return super()._get_fitted_state(runner) | {name: values.copy() for name, values in input_state.items()}

    def _create_runner_for_state(self, fitted_state: Fields) -> Runner:
        runner = cast(ExpandingRunner, super()._create_runner_for_state(fitted_state))
        runner.restore_input_state(fitted_state)
        return runner

    def _fill_delay_line(self, runner: Runner, recent_input: Array) -> None:
        """Do nothing: `_create_runner_for_state` has restored the delay line."""

"""Conversion of a filter to and from the `ModelState` that `widrow.save` and `widrow.load` use."""

import abc
import math
from typing import Any, Self, cast

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.runner import Runner
from widrow.filters.validation import as_finite_array
from widrow.filters.workspace import Workspace
from widrow.model_state import MAX_COUNT, Checkpoint, Fields, ModelState, validate_array, validate_index
from widrow.validation import Array, DType, as_signal, validate_choice


class SerializationMixin(abc.ABC):
    """The base class that gives `Filter` the methods of `Serializable`.

    An algorithm with additional public state extends `_get_fitted_state` and `_warm_start`. One that stores indices in
    its workspace extends `_validate_indices`.
    """

    _CHECKPOINT_LAYOUT = "filter/1"  # a subclass whose state changes overrides it

    # Assigned by `Filter`.
    _delays: Array
    _has_bias: bool
    _record_every: int
    _settings: dict[str, Any]
    _initial_weights: Array | None
    _weights: Array | None
    _bias: Array
    _runner: Runner | None

    def _get_delay_params(self) -> Fields:
        if np.array_equal(self._delays, np.arange(self.taps)):
            return {"taps": self.taps}
        return {"delays": self._delays.tolist()}

    def _export_state(self) -> ModelState:
        params = self._get_delay_params() | self._settings
        params |= {"bias": self._has_bias, "weights": self._initial_weights, "record_every": self.record_every}
        if not (runner := self._runner):
            return ModelState(params, {"weights": self._weights, "bias": self._bias, "sample_count": None})
        fitted_state = self._get_fitted_state(runner)
        checkpoint = Checkpoint(self._CHECKPOINT_LAYOUT, [workspace.export() for workspace in runner.workspaces])
        return ModelState(params, fitted_state, checkpoint)

    def _get_fitted_state(self, runner: Runner) -> Fields:
        fitted_state = {
            "weights": self.weights,
            "bias": np.asarray(self.bias),
            "sample_count": int(runner.workspaces[0].header["sample_count"]),
            "recent_input": runner.get_recent_input(int(self._delays.max())),
        }
        if self._record_every:
            fitted_state |= {"recorded_weights": self.recorded_weights, "recorded_bias": self.recorded_bias}
        return fitted_state

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        params, fitted_state = state.params, state.fitted_state
        if "mu" in params:  # assigning mu accepts values that some constructors reject
            model = cls(**params | {"mu": params.get("min_mu", 0)})
            cast(Any, model).mu = params["mu"]
        else:
            model = cls(**params)
        if fitted_state["sample_count"] is None:
            weights = None if fitted_state["weights"] is None else model._validate_weights(fitted_state["weights"])
            model._assign_weights(weights, as_finite_array("bias", fitted_state["bias"]))
            return model
        runner = model._create_runner_for_state(fitted_state)
        if (checkpoint := state.get_checkpoint_state(cls._CHECKPOINT_LAYOUT)) is None:
            model._warm_start(runner, fitted_state)
        else:
            model._restore_workspaces(runner, checkpoint)
        for workspace in runner.workspaces:
            if workspace.header["sample_count"] != fitted_state["sample_count"]:
                raise WidrowError(
                    f"sample_count is {fitted_state['sample_count']!r}, "
                    f"but the checkpoint has {workspace.header['sample_count']}"
                )
            model._validate_indices(workspace)
        if model._record_every:
            shape = (None, *runner.weight_shape, *runner.output_shape)
            weights = validate_array("recorded_weights", fitted_state["recorded_weights"], shape, "fc")
            bias = validate_array(
                "recorded_bias", fitted_state["recorded_bias"], (len(weights), *runner.output_shape), "fc"
            )
            runner.restore_snapshots(weights, bias)
        return model

    def _create_runner_for_state(self, fitted_state: Fields) -> Runner:
        """Create and install a runner with the shapes and the dtype of a saved filter."""
        weights, recent_input = fitted_state["weights"], fitted_state["recent_input"]
        input_shape = as_signal("recent_input", recent_input).shape[1:]
        output_shape = np.shape(fitted_state["bias"])
        if len(output_shape) > 1 or 0 in output_shape:
            raise WidrowError(f"bias must have the shape () or (outputs,), not {output_shape}")
        self._validate_size(math.prod(input_shape), math.prod(output_shape))
        validate_array("weights", weights, (*self._get_weight_shape(input_shape), *output_shape), "fc")
        validate_choice("the dtype of weights", weights.dtype.name, ("float32", "float64", "complex64", "complex128"))
        validate_array("recent_input", recent_input, (int(self._delays.max()), *input_shape), weights.dtype.kind)
        runner = self._create_runner(weights.dtype, input_shape, output_shape)
        self._set_runner(runner)
        return runner

    def _warm_start(self, runner: Runner, fitted_state: Fields) -> None:
        """Continue from the weights and the delay line; all other estimates restart."""
        self._load_weights(
            runner, self._validate_weights(fitted_state["weights"]), as_finite_array("bias", fitted_state["bias"])
        )
        self._fill_delay_line(runner, fitted_state["recent_input"].astype(runner.dtype))
        for workspace in runner.workspaces:
            workspace.set_fields(sample_count=validate_index("sample_count", fitted_state["sample_count"], MAX_COUNT))
        self._apply_settings()

    def _fill_delay_line(self, runner: Runner, recent_input: Array) -> None:
        self.adapt(recent_input, np.zeros((len(recent_input), *runner.output_shape), runner.dtype), learn=False)

    def _validate_indices(self, workspace: Workspace) -> None:
        """Reject a restored `workspace` in which an index of the algorithm is out of range."""
        workspace.validate_indices()

    # Implemented by `Filter`.

    @property
    @abc.abstractmethod
    def taps(self) -> int: ...

    @property
    @abc.abstractmethod
    def record_every(self) -> int | None: ...

    @property
    @abc.abstractmethod
    def weights(self) -> Array: ...

    @property
    @abc.abstractmethod
    def bias(self) -> Any: ...

    @property
    @abc.abstractmethod
    def recorded_weights(self) -> Array: ...

    @property
    @abc.abstractmethod
    def recorded_bias(self) -> Array: ...

    @abc.abstractmethod
    def adapt(self, x: ArrayLike, d: ArrayLike, learn: ArrayLike | None = None) -> tuple[Array, Array]: ...

    @abc.abstractmethod
    def _get_weight_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]: ...

    @abc.abstractmethod
    def _validate_weights(self, weights: ArrayLike) -> Array: ...

    @abc.abstractmethod
    def _apply_settings(self) -> None: ...

    @abc.abstractmethod
    def _create_runner(self, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Runner: ...

    @abc.abstractmethod
    def _restore_workspaces(self, runner: Runner, states: list[Any]) -> None: ...

    @abc.abstractmethod
    def _set_runner(self, runner: Runner | None) -> None: ...

    @abc.abstractmethod
    def _assign_weights(self, weights: Array | None, bias: Array) -> None: ...

    @abc.abstractmethod
    def _load_weights(self, runner: Runner, weights: Array, bias: Array) -> None: ...

    @abc.abstractmethod
    def _validate_size(self, channel_count: int, output_count: int = 1) -> None: ...

"""Widrow-Hoff training state. It is separate from the kernel so that loading does not import Numba."""

import dataclasses

import numpy as np

from widrow.model_state import MAX_COUNT, Fields, validate_array, validate_index
from widrow.validation import Array, validate_real

_SEED_LIMIT = 2**128  # exclusive


@dataclasses.dataclass(frozen=True)
class TrainingState:
    """The state that persists between calls of `widrow_hoff.train_network`."""

    parameters: Array  # a row for each output: its weights, then its bias
    velocity: Array  # the previous update, for momentum
    input_mean: Array  # of the inputs so far; updated only while the learning rate is automatic
    input_std: Array
    total_weight: float
    row_count: int
    seed: int

    @classmethod
    def from_parameters(cls, parameters: Array, seed: int) -> TrainingState:
        """Return the initial state: zero velocity and no rows processed."""
        input_mean, input_std = np.zeros((2, parameters.shape[1] - 1))
        return cls(parameters, np.zeros_like(parameters), input_mean, input_std, 0.0, 0, seed)

    def export_fields(self) -> Fields:
        """Return the fields under their names in a saved file. `parameters` is saved as the network's weights."""
        return {
            "velocity": self.velocity,
            "input_mean": self.input_mean,
            "input_std": self.input_std,
            "total_weight": self.total_weight,
            "row_count": self.row_count,
            "seed": self.seed,
        }

    @classmethod
    def from_fields(cls, fields: Fields, parameters: Array) -> TrainingState:
        """Validate what `export_fields` returned against the shape of `parameters`."""
        input_shape = (parameters.shape[1] - 1,)
        return cls(
            parameters,
            np.ascontiguousarray(validate_array("velocity", fields["velocity"], parameters.shape), float),
            validate_array("input_mean", fields["input_mean"], input_shape),
            validate_array("input_std", fields["input_std"], input_shape),
            validate_real("total_weight", fields["total_weight"]),
            validate_index("row_count", fields["row_count"], MAX_COUNT),
            validate_index("seed", fields["seed"], _SEED_LIMIT),
        )

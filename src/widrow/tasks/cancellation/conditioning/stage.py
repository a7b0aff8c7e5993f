"""What the live stages that decide from recent samples have in common."""

import abc
import math

import numpy as np

from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.engine import Finding, Path
from widrow.validation import Array


@kernel
def _run_one_pole_filter(samples: Array, pole: float, state: Array, out: Array) -> None:
    for n in range(len(samples)):
        for index in range(len(state)):
            if abs(samples[n, index]) < math.inf:
                state[index] = samples[n, index] + pole * (state[index] - samples[n, index])
            out[n, index] = state[index]


def smooth_causally(samples: Array, time_constant: float, state: Array) -> Array:
    """Return the exponential moving average of each column, which continues from `state` and holds in a gap."""
    out = np.empty(samples.shape)
    _run_one_pole_filter(np.ascontiguousarray(samples, float), math.exp(-1 / time_constant), state, out)
    return out


class ScheduledStage(abc.ABC):
    """Modifies real signals of shape (samples, channels), by settings that it derives from a circular `history`."""

    def __init__(self, history_length: int, channel_count: int, reference_count: int) -> None:
        self.reference_count = reference_count
        self.history = np.zeros((history_length, reference_count + channel_count))  # the references first

    @abc.abstractmethod
    def get_decision_time(self, sample_count: int) -> int:
        """Return the sample count of the first decision after `sample_count`."""

    @abc.abstractmethod
    def update_settings(self, signals: Array, sample_count: int) -> bool:
        """Decide from the history `signals`, with a row for each. Return whether the estimator must start again."""

    @abc.abstractmethod
    def transform(self, primary: Array, reference: Array, sample_count: int) -> tuple[Array, Array]:
        """Return the signals for the estimator. `sample_count` samples precede them."""

    @property
    @abc.abstractmethod
    def is_active(self) -> bool:
        """Whether `transform` changes anything."""

    @abc.abstractmethod
    def get_state_arrays(self) -> list[Array]:
        """Return the arrays that hold all state other than the history."""

    @abc.abstractmethod
    def get_findings(self) -> list[Finding]: ...

    def extend_paths(self, paths: list[Path]) -> list[Path]:
        """Add to the estimator's `paths` whatever this stage subtracts from the primary."""
        return paths

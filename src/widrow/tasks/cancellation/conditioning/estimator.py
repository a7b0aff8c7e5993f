"""The live estimators behind the stages that condition their signals."""

import functools
from typing import Any

import numpy as np

from widrow.model_state import MAX_COUNT, restore_array, validate_finite_array, validate_index
from widrow.tasks.cancellation.channel_state import ChannelState
from widrow.tasks.cancellation.conditioning.detectors import HistoryDetectors
from widrow.tasks.cancellation.conditioning.gate import CrosstalkGate
from widrow.tasks.cancellation.conditioning.jumps import JumpRepair
from widrow.tasks.cancellation.conditioning.stage import ScheduledStage
from widrow.tasks.cancellation.engine import EngineOptions, Finding, Path
from widrow.tasks.cancellation.leakage.envelopes import DEFAULT_FS_HZ
from widrow.tasks.cancellation.live_estimator import LiveEstimator
from widrow.tasks.cancellation.live_selection import EstimatorSelector, get_latency
from widrow.tasks.cancellation.nonlinear.live import NonlinearEstimator
from widrow.tasks.cancellation.tracker.path import PathTracker
from widrow.validation import Array, get_working_dtype

_NEVER = 2**62


def _create_linear_estimator(
    reference_count: int, is_complex: bool, channel_count: int, options: EngineOptions
) -> LiveEstimator:
    if is_complex:  # the echo canceller takes only real signals
        return PathTracker(channel_count, reference_count, options, np.dtype(complex))
    return EstimatorSelector(channel_count, reference_count, options)


class ConditionedEstimator:
    """A `LiveEstimator`. For real signals it has the latency that `get_latency` returns, and otherwise none."""

    def __init__(self, channel_count: int, reference_count: int, options: EngineOptions, is_complex: bool) -> None:
        self._counts, self._options, self._is_complex = (channel_count, reference_count), options, is_complex
        self._estimator = self._create_estimator()
        self._jumps = JumpRepair(reference_count, options.fs or DEFAULT_FS_HZ, complex if is_complex else float)
        self._stage: ScheduledStage | None = None
        # Audio has too many samples to keep minutes of them, and its estimator ignores the lowest frequencies.
        if not (is_complex or get_latency(options.fs)):
            self._stage = HistoryDetectors(channel_count, reference_count, options)
        elif not is_complex and options.signal_leakage is not False:
            self._stage = CrosstalkGate(channel_count, reference_count, get_latency(options.fs))
        self._sample_count = 0
        self._schedule_boundary()

    def _create_estimator(self) -> NonlinearEstimator:
        create_linear = functools.partial(_create_linear_estimator, self._counts[1], self._is_complex)
        return NonlinearEstimator(self._counts, self._options, self._is_complex, create_linear)

    def _schedule_boundary(self) -> None:
        """Set the sample count of the next decision or wrap of the history, and what to do until then."""
        self._boundary = self._decision_time = _NEVER
        self._is_recording = self._is_transforming = False
        if self._stage:
            length = len(self._stage.history)
            self._decision_time = self._stage.get_decision_time(self._sample_count)
            self._boundary = min(self._decision_time, (self._sample_count // length + 1) * length)
            self._is_recording = self._decision_time - self._boundary < length
            self._is_transforming = self._stage.is_active

    @property
    def frozen(self) -> bool:
        return self._estimator.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._estimator.frozen = frozen

    def process(self, primary: Array, reference: Array) -> Array:
        dtype = np.result_type(get_working_dtype(reference.dtype), np.complex64 if self._is_complex else np.float32)
        reference = self._jumps.repair(np.ascontiguousarray(reference, dtype).ravel()).reshape(reference.shape)
        outputs: list[Array] = []
        while len(primary) or not outputs:
            count = self._boundary - self._sample_count
            outputs.append(self._estimator.process(*self._condition_signals(primary[:count], reference[:count])))
            primary, reference = primary[count:], reference[count:]
            if self._sample_count == self._decision_time and not self.frozen:
                self._update_settings()
            if self._sample_count == self._boundary:
                self._schedule_boundary()
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def try_process_flat(self, primary: Array, reference: Array) -> Array | None:
        """Process one real channel and one reference, 1-D and of one float dtype, or return None to use `process`."""
        if self._is_transforming or self._sample_count + len(primary) >= self._boundary:
            return None
        reference = self._jumps.repair(reference)
        if self._is_recording:
            self._condition_signals(primary[:, np.newaxis], reference[:, np.newaxis])
        else:
            self._sample_count += len(primary)
        cleaned = self._estimator.try_process_flat(primary, reference)
        if cleaned is None:
            return self._estimator.process(primary[:, np.newaxis], reference[:, np.newaxis])[:, 0].astype(primary.dtype)
        return cleaned

    def _condition_signals(self, primary: Array, reference: Array) -> tuple[Array, Array]:
        """Record and transform samples that end at or before the boundary."""
        start = self._sample_count
        self._sample_count += len(primary)
        if self._stage and self._is_recording:
            rows = self._stage.history[start % len(self._stage.history) :][: len(primary)]
            rows[:, : reference.shape[1]], rows[:, reference.shape[1] :] = reference, primary
        if self._stage and self._is_transforming:
            return self._stage.transform(primary, reference, start)
        return primary, reference

    def _update_settings(self) -> None:
        """Let the stage decide. If it has changed the signals, a new estimator learns from the transformed history."""
        assert self._stage
        history = np.roll(self._stage.history[: self._sample_count], -self._sample_count, axis=0)
        if self._stage.update_settings(np.ascontiguousarray(history.T), self._sample_count):
            reference, primary = np.hsplit(history, [self._counts[1]])
            self._estimator = self._create_estimator()
            self._estimator.process(*self._stage.transform(primary, reference, self._sample_count - len(history)))

    def get_paths(self) -> list[Path]:
        paths = self._estimator.get_paths()
        return self._stage.extend_paths(paths) if self._stage else paths

    def get_findings(self) -> list[Finding]:
        return self._jumps.get_findings() + (self._stage.get_findings() if self._stage else [])

    def get_channel_states(self) -> list[ChannelState]:
        return self._estimator.get_channel_states()

    def warm_start(self, states: list[ChannelState]) -> None:
        self._estimator.warm_start(states)

    def _get_state_arrays(self) -> list[Array]:
        return [self._jumps.states, *(self._stage.get_state_arrays() if self._stage else [])]

    def _get_used_history(self) -> Array:
        return self._stage.history[: self._sample_count] if self._stage else np.zeros(0)

    def export_checkpoint(self) -> list[Any]:
        arrays = [array.copy() for array in self._get_state_arrays()]
        return [self._estimator.export_checkpoint(), self._sample_count, arrays, self._get_used_history().copy()]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        estimator, sample_count, arrays, history = checkpoint
        self._estimator.restore_checkpoint(estimator)
        self._sample_count = validate_index("sample count", sample_count, MAX_COUNT)
        for target, values in zip(self._get_state_arrays(), arrays, strict=True):
            restore_array("conditioning", target, validate_finite_array("conditioning", values, target.shape, "fc"))
        restore_array("recent samples", self._get_used_history(), history)
        self._schedule_boundary()

"""The suppressor for one channel of a stream."""

from typing import Any

import numpy as np

from widrow.errors import WidrowError
from widrow.model_state import MAX_COUNT, restore_array, validate_finite_array, validate_index
from widrow.tasks.cancellation.engine import MAX_AUDIO_RATE_HZ, MAX_SAMPLES_PER_CALL, MIN_AUDIO_RATE_HZ
from widrow.tasks.cancellation.suppressor.frames import CLEANED, FIRST_REFERENCE, PRIMARY, compile_process_kernel
from widrow.tasks.cancellation.suppressor.state import (
    BUFFER_COUNT,
    FAR_END_DTYPE,
    FRAME_HOPS,
    LATENCY_HOPS,
    MODEL_DTYPE,
    make_frame_config,
)
from widrow.validation import Array, validate_bool

_PRESUMPTION_FRAMES = 190  # of far-end activity, for which echo is presumed while a live estimator first converges


def validate_suppression(suppress_residual: bool, fs: float | None) -> bool:
    """Return `suppress_residual`, after checking that `fs` allows it."""
    if (
        validate_bool("suppress_residual", suppress_residual)
        and not MIN_AUDIO_RATE_HZ <= (fs or 0) <= MAX_AUDIO_RATE_HZ
    ):
        raise WidrowError(
            f"suppress_residual is for audio, and requires fs from {MIN_AUDIO_RATE_HZ} to {MAX_AUDIO_RATE_HZ} Hz, "
            f"got fs={fs}; specify the sampling rate, or omit suppress_residual"
        )
    return bool(suppress_residual)


def check_suppressed_signals(reference_count: int, is_complex: bool) -> None:
    if is_complex or not reference_count:
        problem = "the signals are complex" if is_complex else "reference is None"
        raise WidrowError(f"suppress_residual requires real signals and a reference, but {problem}; omit it")


def get_suppressor_latency(fs: float) -> int:
    """Return the delay that the suppressor adds, in samples: at most 16 ms."""
    return LATENCY_HOPS * make_frame_config(fs).hop


class ResidualSuppressor:
    """Attenuates the echo that a linear estimator leaves in one channel. Any chunking gives the same output."""

    def __init__(
        self, fs: float, reference_count: int, *, is_live: bool, estimator_latency: int = 0, reference_delay: int = 0
    ) -> None:
        """The references are delayed by `reference_delay` samples; their echo may follow by up to 1 s more."""
        self.frozen = False
        self._hop, self._tables = make_frame_config(fs)
        self._delays = np.array([0, estimator_latency, *[reference_delay] * reference_count], np.int64)
        self._sample_count = 0
        self._model, self._far_ends = np.zeros(1, MODEL_DTYPE), np.zeros(reference_count, FAR_END_DTYPE)
        self._model["presumption_frames"] = _PRESUMPTION_FRAMES if is_live else 0
        line_length = 1 << (FRAME_HOPS * self._hop + int(self._delays.max())).bit_length()
        self._lines = np.zeros((len(self._delays), line_length))
        self._buffers = np.zeros((BUFFER_COUNT, self._tables.shape[1]))

    def process(self, primary: Array, cleaned: Array, reference: Array) -> Array:
        """Return the 1-D `cleaned` without its residual echo. `reference` is 1-D, or has a column for each."""
        if len(cleaned) > MAX_SAMPLES_PER_CALL:
            split_indices = range(MAX_SAMPLES_PER_CALL, len(cleaned), MAX_SAMPLES_PER_CALL)
            parts = (np.split(signal, split_indices) for signal in (primary, cleaned, reference))
            return np.concatenate(list(map(self.process, *parts, strict=True)))
        signals = np.empty((len(self._lines), len(cleaned)))
        signals[CLEANED], signals[PRIMARY], signals[FIRST_REFERENCE:] = cleaned, primary, reference.T
        arrays = self._model, self._far_ends, self._lines, self._buffers, self._tables, self._delays
        compile_process_kernel()(*arrays, self._hop, self._sample_count, self.frozen, signals)
        self._sample_count += len(cleaned)
        return np.array(signals[CLEANED], cleaned.dtype)

    def _get_state_arrays(self) -> list[Array]:
        return [self._model.view(float), self._far_ends.view(float), self._buffers]

    def export_checkpoint(self) -> list[Any]:
        return [self._sample_count, self._lines.copy(), [array.copy() for array in self._get_state_arrays()]]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        sample_count, lines, arrays = checkpoint
        self._sample_count = validate_index("sample count", sample_count, MAX_COUNT)
        restore_array("recent samples", self._lines, lines)
        for target, values in zip(self._get_state_arrays(), arrays, strict=True):
            target[...] = validate_finite_array("suppressor", values, target.shape)

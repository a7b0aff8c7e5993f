"""The live echo canceller without latency.

The filters adapt by blocks, and their impulse response is applied in the time domain, as in the delayless subband
filter of Morgan and Thi (1995).
"""

from typing import Any

import numpy as np

from widrow.kernels.stream import BURST_POWER_RATIO
from widrow.model_state import restore_array
from widrow.tasks.cancellation.channel_state import ChannelState
from widrow.tasks.cancellation.echo.live import LiveEchoCanceller
from widrow.tasks.cancellation.echo.warm_start import compute_impulse_response
from widrow.tasks.cancellation.engine import EngineOptions
from widrow.validation import Array

_CREST_FACTOR = 3  # a signal's peak amplitude over its RMS


class ZeroLatencyEchoCanceller(LiveEchoCanceller):
    """Cancels each block with the main filter's impulse response at the end of the previous block."""

    def __init__(self, channel_count: int, reference_count: int, options: EngineOptions) -> None:
        super().__init__(channel_count, reference_count, options)
        header = self._states[0].header
        self._recent_reference = np.full((header["max_delay"] + header["tap_count"], reference_count), np.nan)

    def process(self, primary: Array, reference: Array) -> Array:
        header = self._states[0].header
        cleaned = primary.astype(float)
        start = 0
        while start < len(primary):
            rows = slice(start, start + header["block_length"] - header["buffered_count"])
            history = np.concatenate([self._recent_reference, reference[rows]])
            sample_count = len(reference[rows])
            interference = self._predict_interference(history, sample_count)
            cleaned[rows] -= np.where(self._find_bursts(primary[rows], interference), 0, interference)
            super().process(primary[rows], reference[rows])
            self._recent_reference = history[sample_count:]
            start += sample_count
        return cleaned

    def _predict_interference(self, history: Array, sample_count: int) -> Array:
        """Return the interference in the last `sample_count` samples of the reference `history`."""
        interference = np.zeros((sample_count, len(self._states)))
        for channel, state in enumerate(self._states):
            response = compute_impulse_response(state)
            stop = len(history) - state.delays.min()
            centered = history[stop - sample_count - len(response) + 1 : stop] - state.signals["mean"][1:]
            centered[~np.isfinite(centered)] = 0
            for column, taps in zip(centered.T, response.T, strict=True):
                interference[:, channel] += np.convolve(column, taps, "valid")
        return interference

    def _find_bursts(self, primary: Array, interference: Array) -> Array:
        """Return where subtraction would far exceed the primary's peak, as after a click in a reference alone."""
        microphones = np.array([state.signals[0] for state in self._states])
        centered = primary - microphones["mean"]
        peaks = np.maximum(np.abs(centered), _CREST_FACTOR * microphones["peak_rms"])
        return np.asarray(np.abs(centered - interference) > BURST_POWER_RATIO**0.5 * peaks)

    def get_channel_states(self) -> list[ChannelState]:
        return [state._replace(pending_residual=np.zeros(0)) for state in super().get_channel_states()]

    def warm_start(self, states: list[ChannelState]) -> None:
        super().warm_start(states)
        history = max((state.recent_reference for state in states), key=len)[-len(self._recent_reference) :]
        self._recent_reference[len(self._recent_reference) - len(history) :] = history

    def export_checkpoint(self) -> list[Any]:
        return [super().export_checkpoint(), self._recent_reference.copy()]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        filters, recent_reference = checkpoint
        super().restore_checkpoint(filters)
        restore_array("recent reference", self._recent_reference, recent_reference)

"""The state of the tracking loop between blocks, and the layout of its input and output."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from widrow.model_state import Fields, restore_array, validate_array
from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.tracking_kernels import (
    BLOCK_SYMBOLS,
    CARRIER_FREQUENCY,
    CARRIER_PHASE,
    deinterleave_samples,
    track_blocks,
)
from widrow.tasks.signals import find_gap_free_windows
from widrow.validation import Array

MAX_SAMPLE_MAGNITUDE = 1e6  # after normalisation; larger samples are treated as gaps
_INITIAL_STEP_SIZE = 0.02


class SymbolSegment(NamedTuple):
    """Normalised samples of complete symbols, in the layout that `TrackingLoop` reads."""

    planes: Array  # one row per polyphase component: `span - 1` symbols of history, the segment, then zero padding
    valid_mask: Array  # for each symbol 1, or 0 if its regressor overlaps a gap

    @classmethod
    def from_rows(cls, rows: Array, span: int, center: complex, gain: float) -> SymbolSegment:
        """Build a segment from one row of samples per symbol. The first `span - 1` rows are history."""
        symbol_count = len(rows) - span + 1
        planes = np.zeros((rows.shape[1], len(rows) + 3 * BLOCK_SYMBOLS), np.complex64)
        valid_mask = np.zeros(-(-symbol_count // BLOCK_SYMBOLS) * BLOCK_SYMBOLS, np.float32)
        valid_mask[:symbol_count] = 1
        energy = deinterleave_samples(np.ascontiguousarray(rows), complex(center), float(gain), planes)
        if not energy < MAX_SAMPLE_MAGNITUDE**2:
            is_missing = ~(np.abs(planes) < MAX_SAMPLE_MAGNITUDE)
            planes[is_missing] = 0
            valid_mask[:symbol_count] = find_gap_free_windows(is_missing, span)[:symbol_count]
        return cls(planes, valid_mask)


class LoopOutputs(NamedTuple):
    """The outputs of a `TrackingLoop` for one segment."""

    soft: Array
    decisions: Array  # the training symbol where there is one
    phasors: Array  # the derotation applied to each symbol
    mse: float  # between `soft` and `decisions`; NaN if no symbol is valid


@dataclass
class TrackingLoop:
    """The state of the equaliser and the PLL between blocks. Its input is `(sample - center) * gain`."""

    span: int  # the forward filter's length in symbols
    center: complex
    gain: float
    weights: Array  # one row per polyphase component, oldest first, padded to a multiple of BLOCK_SYMBOLS
    gradients: Array  # of the previous block
    feedback: Array
    bias: Array
    scalars: Array
    past_decisions: Array  # the feedback filter's delay line

    @classmethod
    def create_zeroed(cls, samples_per_symbol: int, span: int, feedback_count: int) -> TrackingLoop:
        """Return a loop whose weights are all zero."""
        weights, gradients = np.zeros((2, samples_per_symbol, -(-span // BLOCK_SYMBOLS) * BLOCK_SYMBOLS), np.complex64)
        feedback, bias, past_decisions = (np.zeros(size, np.complex64) for size in (feedback_count, 1, feedback_count))
        scalars = np.array([0, 0, _INITIAL_STEP_SIZE, 1, 0, 0])
        return cls(span, 0, 1, weights, gradients, feedback, bias, scalars, past_decisions)

    def copy(self) -> TrackingLoop:
        return TrackingLoop(self.span, *self.export_checkpoint())

    def export_checkpoint(self) -> list[Any]:
        """Return a copy of every field after `span`."""
        return [self.center, self.gain, *(array.copy() for array in self._get_arrays())]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        """Load the result of `export_checkpoint` from a loop of the same size."""
        input_offset, input_gain, *arrays = checkpoint
        self.center, self.gain = complex(input_offset), float(input_gain)
        for target, values in zip(self._get_arrays(), arrays, strict=True):
            restore_array("loop state", target, values)

    def _get_arrays(self) -> tuple[Array, ...]:
        return self.weights, self.gradients, self.feedback, self.bias, self.scalars, self.past_decisions

    def get_fitted_state(self) -> Fields:
        """Return the filters and the carrier estimate; `weights` applies to `(sample - input_offset) * input_gain`."""
        return {
            "input_offset": complex(self.center),
            "input_gain": float(self.gain),
            "weights": self.weights[:, : self.span].T.ravel()[::-1].copy(),
            "feedback_weights": self.feedback.copy(),
            "bias": complex(self.bias[0]),
            "carrier_phase": float(self.scalars[CARRIER_PHASE]),
            "carrier_frequency": float(self.scalars[CARRIER_FREQUENCY]),
            "recent_decisions": self.past_decisions.copy(),
        }

    def warm_start(self, fitted_state: Fields) -> None:
        """Load the result of `get_fitted_state` into a zeroed loop."""
        self.center, self.gain = complex(fitted_state["input_offset"]), float(fitted_state["input_gain"])
        weights = validate_array("weights", fitted_state["weights"], (self.span * len(self.weights),), "c")
        self.weights[:, : self.span] = weights[::-1].reshape(self.span, -1).T
        restore_array("feedback_weights", self.feedback, fitted_state["feedback_weights"])
        restore_array("recent_decisions", self.past_decisions, fitted_state["recent_decisions"])
        self.bias[0] = complex(fitted_state["bias"])
        self.scalars[CARRIER_PHASE] = float(fitted_state["carrier_phase"])
        self.scalars[CARRIER_FREQUENCY] = float(fitted_state["carrier_frequency"])

    def process_segment(
        self,
        segment: SymbolSegment,
        training_symbols: Array,
        constellation: Constellation,
        *,
        adapt_weights: bool,
        track_carrier: bool,
        has_partial_block: bool = False,
    ) -> LoopOutputs:
        """Equalise `segment`. `training_symbols` has a symbol or NaN for each output, and may end before the segment.

        If `has_partial_block`, the last block produces outputs but does not update the state, so it can be rerun.
        """
        symbol_count, feedback_count = len(segment.valid_mask), len(self.feedback)
        update_stop = symbol_count - BLOCK_SYMBOLS if has_partial_block else symbol_count
        soft, decisions, phasors = np.empty((3, symbol_count + feedback_count), np.complex64)
        decisions[:feedback_count] = self.past_decisions
        soft = soft[:symbol_count]
        if len(training_symbols):
            padding = np.full(max(symbol_count - len(training_symbols), 0), np.nan, np.complex64)
            training_symbols = np.append(training_symbols[:symbol_count], padding)
        squared_error_sum = track_blocks(
            (self.weights, self.gradients, self.feedback, self.bias, self.scalars),
            (segment.planes, segment.valid_mask, training_symbols, soft, decisions, phasors),
            (constellation.normalized_points, constellation.grid, float(constellation.lock_threshold)),
            np.array([self.span, adapt_weights, track_carrier, update_stop]),
        )
        self.past_decisions = decisions[update_stop : update_stop + feedback_count].copy()
        valid_count = np.count_nonzero(segment.valid_mask[:update_stop])
        self.scalars[CARRIER_PHASE] %= 2 * math.pi
        mse = squared_error_sum / valid_count if valid_count else math.nan
        return LoopOutputs(soft, decisions[feedback_count:], phasors[:symbol_count], mse)


def decide_symbols(values: Array, constellation: Constellation) -> Array:
    """Return the point of `constellation.normalized_points` nearest to each of `values`."""
    segment = SymbolSegment.from_rows(values.reshape(-1, 1), span=1, center=0, gain=1)
    loop = TrackingLoop.create_zeroed(samples_per_symbol=1, span=1, feedback_count=0)
    loop.weights[0, 0] = 1
    outputs = loop.process_segment(
        segment, np.empty(0, np.complex64), constellation, adapt_weights=False, track_carrier=False
    )
    return outputs.decisions[: values.size].reshape(values.shape)

"""Export and validated restoration of the state of a streaming equaliser."""

import math
from typing import Any

import numpy as np

from widrow.errors import WidrowError
from widrow.model_state import (
    MAX_COUNT,
    Checkpoint,
    Fields,
    ModelState,
    validate_array,
    validate_finite_array,
    validate_index,
)
from widrow.tasks.equalization.acquisition import WINDOW_SYMBOLS
from widrow.tasks.equalization.history import SymbolHistory
from widrow.tasks.equalization.receiver import MAX_LOCK_CHECK_INTERVAL_SYMBOLS, Receiver
from widrow.tasks.equalization.resampling import LOOKAHEAD_SAMPLES, SyncTrack
from widrow.tasks.equalization.steering import TimingLoop
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS
from widrow.validation import get_working_dtype, validate_bool

_LAYOUT = "equalizer/2"
_RELEASED_LAYOUT = "equalizer/1"  # has no synchroniser, and a second-order PLL
_MAX_PERIOD_RATIO = 1.5  # between the symbol period of a saved track and the nominal one


def export_receiver(receiver: Receiver) -> tuple[Fields, Checkpoint]:
    """Return the fitted state and the checkpoint of `receiver`."""
    history, processed_count, timing = receiver._history, receiver._processed_count, receiver._timing
    first_sample = math.floor(history.get_position(processed_count - receiver._span_symbols + 1))
    first_sample = max(first_sample - (LOOKAHEAD_SAMPLES if history.track else 0), history.first_sample_index)
    training_lag = receiver.delay - receiver._preamble_shift * receiver.trained
    fitted_state = receiver._loop.get_fitted_state() | {
        "delay": int(receiver.delay),
        "locked": bool(receiver.locked),
        "trained": bool(receiver.trained),
        "frozen": bool(receiver.frozen),
        "recent_input": history.samples[first_sample - history.first_sample_index :],
        "training": history.get_training(
            processed_count - training_lag, history.first_training_index + len(history.training_symbols)
        ),
    }
    if history.track:
        fitted_state["synchronization"] = _export_track(history.track.translate(-processed_count, -first_sample))
    checkpoint = [
        [
            processed_count,
            receiver._initial_symbol_index,
            receiver._next_lock_check,
            receiver._failure_count,
            receiver._error_symbol_count,
            receiver._squared_error_sum,
        ],
        [history.samples, history.first_symbol_index, history.training_symbols, history.first_training_index],
        receiver._loop.export_checkpoint(),
        receiver._initial_loop and receiver._initial_loop.export_checkpoint(),
        history.track and _export_track(history.track),
        [complex(timing.reference), float(timing.error), timing.next_update],
        [receiver._burst_start, receiver._level_change_index, *receiver._lock_edges],
        [receiver._preamble, receiver._preamble_start, receiver._preamble_shift, receiver._is_preamble_detected],
    ]
    return fitted_state, Checkpoint(_LAYOUT, checkpoint)


def restore_receiver(receiver: Receiver, state: ModelState) -> None:
    """Load `state` into the new `receiver`: exactly if the checkpoint's layout is known, or else by a warm start."""
    fitted_state = state.fitted_state
    receiver.delay = validate_index("delay", fitted_state["delay"], MAX_COUNT)
    receiver.locked = validate_bool("locked", fitted_state["locked"])
    receiver.trained = receiver._is_preamble_detected = validate_bool("trained", fitted_state["trained"])
    receiver.frozen = validate_bool("frozen", fitted_state["frozen"])
    receiver._record_lock_edge(0)
    if (checkpoint := state.get_checkpoint_state(_LAYOUT)) is not None:
        _restore_synchronizer(receiver, *checkpoint[4:])
        _restore_equalizer(receiver, *checkpoint[:4])
    elif (checkpoint := state.get_checkpoint_state(_RELEASED_LAYOUT)) is not None:
        counters, history, *loops = checkpoint
        _restore_equalizer(receiver, counters, history, *(loop and _add_sweep_state(loop) for loop in loops))
    else:
        _warm_start(receiver, fitted_state)
    if receiver.trained:
        validate_index("delay", receiver.delay - receiver._preamble_shift, WINDOW_SYMBOLS + receiver._span_symbols)


def _add_sweep_state(loop: list[Any]) -> list[Any]:
    *fields, scalars, past_decisions = loop
    return [*fields, np.append(scalars, [0.0, 0.0]), past_decisions]


def _export_track(track: SyncTrack) -> Fields:
    return {
        "first_symbol": track.first_symbol,
        "sample_positions": track.positions,
        "carrier_phases": track.phases,
        "input_offset": complex(track.center),
        "input_gain": float(track.gain),
    }


def _restore_track(fields: Fields, nominal_period: float) -> SyncTrack:
    """Return the track in `fields`. Its positions must ascend, because the resampler does not check bounds."""
    positions = validate_finite_array("sample_positions", fields["sample_positions"], (None,)).astype(float)
    phases = validate_finite_array("carrier_phases", fields["carrier_phases"], positions.shape).astype(float)
    period_ratios = np.diff(positions) / (BLOCK_SYMBOLS * nominal_period)
    if len(positions) < 2 or not np.all((period_ratios > 1 / _MAX_PERIOD_RATIO) & (period_ratios < _MAX_PERIOD_RATIO)):
        raise WidrowError(f"sample_positions must have 2 or more values, about {BLOCK_SYMBOLS} symbols apart")
    first_symbol = validate_index("first_symbol", fields["first_symbol"], MAX_COUNT, -MAX_COUNT)
    return SyncTrack(first_symbol, positions, phases, complex(fields["input_offset"]), float(fields["input_gain"]))


def _warm_start(receiver: Receiver, fitted_state: Fields) -> None:
    """Continue from the saved filters, with index 0 at the first symbol that they have not adapted to."""
    receiver._loop.warm_start(fitted_state)
    first_symbol = 1 - receiver._span_symbols
    if "synchronization" in fitted_state:
        receiver._history.track = _restore_track(fitted_state["synchronization"], receiver.samples_per_symbol)
        first_symbol = 0
    training_lag = min(receiver.delay, WINDOW_SYMBOLS)
    receiver._preamble_shift = receiver.delay - training_lag
    _restore_history(receiver, fitted_state["recent_input"], first_symbol, fitted_state["training"], -training_lag)
    if receiver.locked:
        receiver._next_lock_check = MAX_LOCK_CHECK_INTERVAL_SYMBOLS


def _restore_synchronizer(
    receiver: Receiver, track: Fields | None, timing: list[Any], burst_indices: list[int], preamble: list[Any]
) -> None:
    if track is not None:
        receiver._history.track = _restore_track(track, receiver.samples_per_symbol)
    reference, error, next_update = timing
    validate_finite_array("timing state", np.array([reference, error], complex), (2,), "c")
    next_update = validate_index("next timing update", next_update, MAX_COUNT)
    receiver._timing = TimingLoop(complex(reference), float(error), next_update)
    receiver._burst_start, receiver._level_change_index, *receiver._lock_edges = (
        validate_index("burst index", index, MAX_COUNT) for index in burst_indices
    )
    symbols, start, shift, is_detected = preamble
    receiver._preamble = validate_array("preamble", symbols, (None,), "c").astype(np.complex64)
    receiver._preamble_start = validate_index("preamble start", start, MAX_COUNT)
    receiver._preamble_shift = validate_index("preamble shift", shift, start + 1)
    receiver._is_preamble_detected = validate_bool("preamble status", is_detected)


def _restore_equalizer(
    receiver: Receiver, counters: list[Any], history: list[Any], loop: list[Any], initial_loop: list[Any] | None
) -> None:
    *indices, squared_error_sum = counters
    indices = [validate_index("symbol counter", index, MAX_COUNT) for index in indices]
    processed_count, initial_index, next_check, receiver._failure_count, receiver._error_symbol_count = indices
    receiver._squared_error_sum = float(squared_error_sum)
    validate_index("next lock check", next_check, processed_count + WINDOW_SYMBOLS + 1, start=processed_count + 1)
    validate_index("first symbol of the fit", initial_index, processed_count + 1)
    block_indices = [processed_count, initial_index, next_check, receiver._burst_start, receiver._level_change_index]
    if any(index % BLOCK_SYMBOLS for index in block_indices):
        raise WidrowError(f"the symbol counters must be multiples of {BLOCK_SYMBOLS}, got {block_indices}")
    validate_index("start of the burst", max(block_indices[-2:]), processed_count + 1)
    receiver._processed_count, receiver._initial_symbol_index = processed_count, initial_index
    receiver._next_lock_check = next_check
    _restore_history(receiver, *history)
    if initial_loop is not None:
        receiver._initial_loop = receiver._loop.copy()
        receiver._initial_loop.restore_checkpoint(initial_loop)
    receiver._loop.restore_checkpoint(loop)


def _restore_history(receiver: Receiver, samples: Any, first_symbol: int, training: Any, first_training: int) -> None:
    """Set the history. Without a track, it must cover every symbol that the loop or a new acquisition can read."""
    samples = validate_array("recent_input", samples, (None,), "fc")
    processed_count, span, track = receiver._processed_count, receiver._span_symbols, receiver._history.track
    max_first_symbol = MAX_COUNT if track else max(processed_count - WINDOW_SYMBOLS, 0) - span + 1
    lookback = 2 * WINDOW_SYMBOLS + span
    receiver._history = SymbolHistory(
        receiver._history.samples_per_symbol,
        samples.astype(get_working_dtype(samples.dtype)),
        validate_index("first stored symbol", first_symbol, max_first_symbol + 1, start=-span),
        validate_array("training", training, (None,), "c").astype(np.complex64),
        validate_index("first training symbol", first_training, processed_count + 1, processed_count - lookback),
        track,
    )
    tolerance = WINDOW_SYMBOLS // BLOCK_SYMBOLS if track else 0  # a new clock estimate moves the end of the samples
    last_symbol = receiver._history.symbol_count
    validate_index("last stored symbol", last_symbol, processed_count + BLOCK_SYMBOLS, processed_count - tolerance)

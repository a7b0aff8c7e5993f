"""The state of a streaming equaliser, and its schedule of lock checks, acquisitions and refits."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from widrow.tasks.equalization.acquisition import WINDOW_SYMBOLS, AcquisitionWindow, find_training
from widrow.tasks.equalization.bursts import DETECTOR_MEMORY_SYMBOLS, DETECTOR_WINDOW_SYMBOLS, detect_level_change
from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.history import SymbolHistory
from widrow.tasks.equalization.resampling import SyncTrack
from widrow.tasks.equalization.steering import (
    TimingLoop,
    create_identity_track,
    estimate_track,
    extend_track,
    has_carrier_moved,
    is_locked_to_alias,
    transfer_loop,
)
from widrow.tasks.equalization.tracking import LoopOutputs, SymbolSegment, TrackingLoop
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS, CARRIER_FREQUENCY, CARRIER_SWEEP
from widrow.validation import Array

MAX_LOCK_CHECK_INTERVAL_SYMBOLS = 4096
_MIN_LOCK_CHECK_INTERVAL_SYMBOLS = 64
_SWEEP_LOCK_CHECK_INTERVAL_SYMBOLS = 2048  # limits how far a carrier sweep is extrapolated
_MAX_PREDICTION_ERROR = math.tau * 0.001  # of the extrapolated carrier, in radians per symbol
_BACKOFF_FAILURE_COUNT = 4  # from this many consecutive failed checks, acquisition is retried less often
_BACKOFF_INTERVAL_CHECKS = 8
_TRAINING_MARGIN_SYMBOLS = 64  # a burst may start this long before its detected start
_HISTORY_MARGIN_SYMBOLS = 256  # a new clock estimate moves the start of the acquisition window
_MAX_BURST_COUNT = 1000


class _Fit(NamedTuple):
    loop: TrackingLoop  # at symbol `start`
    mse: float
    history: SymbolHistory
    start: int
    lag: int | None  # of the training symbols; None if the fit is blind


class Receiver:
    """The part of `Equalizer` that decides when and from which samples to fit. Indices count symbols in the stream."""

    constellation: Constellation
    samples_per_symbol: float
    feedback: int
    synchronize: bool
    _span_symbols: int

    def _reset_state(self) -> None:
        column_count = math.ceil(self.samples_per_symbol)
        self.delay = self._center_delay
        self.locked = False
        self.trained = False
        self.frozen = False
        self._history = SymbolHistory.create_empty(column_count, self._span_symbols - 1)
        if column_count != self.samples_per_symbol:
            self._history.track = SyncTrack.create_uniform(self.samples_per_symbol)
        self._loop = TrackingLoop.create_zeroed(column_count, self._span_symbols, self.feedback)
        self._timing = TimingLoop()
        # The state at `_initial_symbol_index`, stored so that it can be refitted to more symbols.
        self._initial_loop: TrackingLoop | None = None
        self._initial_symbol_index = 0
        self._processed_count = 0  # symbols that `_loop` has adapted to
        self._next_lock_check = _MIN_LOCK_CHECK_INTERVAL_SYMBOLS
        self._failure_count = 0  # consecutive failed lock checks
        # Both are accumulated since the last lock check.
        self._squared_error_sum = 0.0
        self._error_symbol_count = 0
        self._burst_start = 0
        self._level_change_index = 0
        self._lock_edges: list[int] = []  # where lock was gained, lost, gained and so on
        self._preamble = np.empty(0, np.complex64)  # the latest training, which each later burst may repeat
        self._preamble_start = 0  # where the history has it
        self._preamble_shift = 0  # from where the caller gave it to `_preamble_start`
        self._is_preamble_detected = False

    @property
    def _center_delay(self) -> int:
        """The delay of the centre tap, in symbols."""
        return (self._span_symbols - 1) // 2

    @property
    def _output_count(self) -> int:
        return max(self._history.symbol_count, self._processed_count)

    @property
    def _lock_threshold(self) -> float:
        return self.constellation.get_lock_threshold(self._history.samples.dtype.kind == "c")

    def _set_training(self, training_symbols: Array) -> None:
        """Store `training_symbols`, which start at the next symbol."""
        if self.trained:
            self.delay -= self._preamble_shift
        self._preamble, self._preamble_start = training_symbols[:WINDOW_SYMBOLS], self._output_count
        self._preamble_shift, self._is_preamble_detected = 0, self.trained and self.locked
        self._history.set_training(self._preamble_start, training_symbols)

    def _get_aligned_training(self, start: int, stop: int) -> Array:
        """Return the training symbols for the outputs from `start` to `stop`; none unless they were detected."""
        lag = self.delay - self._preamble_shift
        return self._history.get_training(start - lag, stop - lag)[: None if self.trained else 0]

    def _advance_loop(self, rows: Array, stop: int) -> LoopOutputs:
        """Equalise `rows` up to symbol `stop`, and accumulate the error for the next lock check."""
        start, self._processed_count = self._processed_count, stop // BLOCK_SYMBOLS * BLOCK_SYMBOLS
        outputs = self._run_loop(rows, start, stop)
        if not math.isnan(outputs.mse):
            self._squared_error_sum += min(outputs.mse, 1) * (self._processed_count - start)
            self._error_symbol_count += self._processed_count - start
        return outputs

    def _run_loop(self, rows: Array, start: int, stop: int) -> LoopOutputs:
        loop = self._loop
        return loop.process_segment(
            SymbolSegment.from_rows(rows, self._span_symbols, loop.center, loop.gain),
            self._get_aligned_training(start, stop),
            self.constellation,
            adapt_weights=not self.frozen and bool(loop.weights.any()),
            track_carrier=rows.dtype.kind == "c",
            has_partial_block=(stop - start) % BLOCK_SYMBOLS > 0,
        )

    def _discard_history(self) -> None:
        first_needed = self._processed_count - WINDOW_SYMBOLS - self._span_symbols
        self._history.discard_before(first_needed - _HISTORY_MARGIN_SYMBOLS, first_needed - WINDOW_SYMBOLS)

    def _find_level_change(self, start: int, stop: int) -> tuple[int | None, int]:
        """Return the first change in power that is detected after `start`, and where it is; or None and `stop`."""
        # The detector's reference must not include the previous change.
        first_window = max(start, self._level_change_index + DETECTOR_MEMORY_SYMBOLS - 1) // DETECTOR_WINDOW_SYMBOLS
        first_detection = (first_window + 1) * DETECTOR_WINDOW_SYMBOLS
        if first_detection > stop or not self.synchronize:
            return None, stop
        symbols = range(first_detection - DETECTOR_MEMORY_SYMBOLS, stop - stop % DETECTOR_WINDOW_SYMBOLS)
        return detect_level_change(self._history, symbols) or (None, stop)

    def _handle_events(self, position: int, change_index: int | None) -> bool:
        """React to a lock check or a change in power at `position`. Return whether the signal was reacquired."""
        if change_index is not None:
            self._level_change_index = change_index
            if self.locked:  # the burst may have ended, so check the next symbols alone
                self._squared_error_sum, self._error_symbol_count = 0.0, 0
                self._next_lock_check = position + _MIN_LOCK_CHECK_INTERVAL_SYMBOLS
            else:
                self._next_lock_check = position
        if position != self._next_lock_check:
            return False
        is_reacquired = self._check_lock(position)
        self._record_lock_edge(position)
        interval = max(position - self._burst_start, _MIN_LOCK_CHECK_INTERVAL_SYMBOLS)
        if self.synchronize and self.locked:
            scalars = self._loop.scalars
            is_sweep_changing = scalars[CARRIER_SWEEP] and abs(scalars[CARRIER_FREQUENCY]) > _MAX_PREDICTION_ERROR
            self._steer_track(position)
            if is_sweep_changing and self._history.track:
                interval = min(interval, _SWEEP_LOCK_CHECK_INTERVAL_SYMBOLS)
        self._next_lock_check = position + min(interval, MAX_LOCK_CHECK_INTERVAL_SYMBOLS)
        return is_reacquired

    def _record_lock_edge(self, position: int) -> None:
        if self.locked != len(self._lock_edges) % 2:
            self._lock_edges.append(position)
            if len(self._lock_edges) > 2 * _MAX_BURST_COUNT:
                del self._lock_edges[:2]

    def _steer_track(self, position: int) -> None:
        history = self._history
        correction = self._timing.compute_correction(history, self._loop, position)
        if not (history.track or correction or has_carrier_moved(self._loop, self._initial_loop)):
            return
        loops = [loop for loop in (self._loop, self._initial_loop) if loop]
        track = history.track or create_identity_track(history, loops, position)
        self._history.track = extend_track(track, self._loop, position, correction, self.samples_per_symbol)

    def _check_lock(self, position: int) -> bool:
        """Update `locked`. Then refit to all symbols since acquisition if they fit in one window, or reacquire.

        Return whether a new acquisition replaced the loop.
        """
        squared_error_sum, symbol_count = self._squared_error_sum, self._error_symbol_count
        self._squared_error_sum, self._error_symbol_count = 0.0, 0
        if not symbol_count and self.locked:  # the entire interval was a gap
            return False
        self.locked = self.locked and squared_error_sum < symbol_count * self._lock_threshold
        if self.frozen:
            self._initial_loop = None
            return False
        is_change_recent = position - self._level_change_index <= DETECTOR_MEMORY_SYMBOLS
        if not self.locked and is_change_recent and self._level_change_index > self._burst_start:
            self._start_burst(self._level_change_index)
        is_new_burst = position - self._burst_start <= WINDOW_SYMBOLS
        if self.locked:
            self._failure_count = 0
        elif not is_new_burst:
            self._failure_count += 1
        # Reacquire even if locked while there are training symbols that have not been detected.
        has_pending_training = (
            not self.trained and is_new_burst and len(self._history.get_training(self._get_search_start(), position))
        )
        is_retry_due = (
            self._failure_count < _BACKOFF_FAILURE_COUNT or self._failure_count % _BACKOFF_INTERVAL_CHECKS == 0
        )
        if has_pending_training or (not self.locked and is_retry_due):
            window_length = MAX_LOCK_CHECK_INTERVAL_SYMBOLS if self._failure_count == 2 else WINDOW_SYMBOLS
            if self._acquire_lock(max(position - window_length, self._burst_start), position):
                return True
        if self.locked and self._initial_loop and position - self._initial_symbol_index <= WINDOW_SYMBOLS:
            self._refit_loop(self._initial_loop, self._initial_symbol_index, position)
            return not self.locked and self._acquire_lock(self._initial_symbol_index, position)
        return False

    def _start_burst(self, start: int) -> None:
        """Exclude the symbols before `start` from acquisition, and expect the latest training again."""
        self._burst_start, self._failure_count = start, 0
        shift = start - _TRAINING_MARGIN_SYMBOLS - self._preamble_start
        is_stale = self._is_preamble_detected or shift > WINDOW_SYMBOLS // 2
        is_continuing = self.trained and len(self._get_aligned_training(start, start + 1))
        if len(self._preamble) and shift > 0 and is_stale and not is_continuing:
            self._preamble_start += shift
            self._preamble_shift += shift
            self._history.set_training(self._preamble_start, self._preamble)
            self._is_preamble_detected = self.trained = False

    def _get_search_start(self) -> int:
        """Return the first symbol at which the training may start."""
        return self._burst_start if self._is_preamble_detected else min(self._preamble_start, self._burst_start)

    def _list_candidate_histories(self, start: int, stop: int) -> list[SymbolHistory]:
        """Return the samples before symbol `stop` with each track that is worth fitting, in order of preference."""
        history = self._history.truncate(stop)
        if not self.synchronize:
            return [history]
        estimate = estimate_track(history, start, self.samples_per_symbol, self.constellation)
        estimated = replace(history, track=estimate.track)
        if not estimate.has_correction:
            return [estimated if history.track else history]
        # Periodic data can have spurious lines, so the current track always remains a candidate.
        return [estimated, history] if history.track else [history, estimated]

    def _acquire_lock(self, start: int, stop: int, *, from_stream_start: bool = False) -> bool:
        """Fit a new loop to symbols `start` to `stop`, and return whether it replaced the current one."""
        best_fit = None
        for history in self._list_candidate_histories(start, stop):
            fit = self._fit_loop(history, start, stop, from_stream_start=from_stream_start)
            if fit and (not best_fit or fit.mse < best_fit.mse):
                best_fit = fit
                if fit.mse < self._lock_threshold:
                    break
        if not best_fit:
            return False
        is_locked = bool(best_fit.mse < self._lock_threshold)
        # After a failed fit, keep the established weights, delay and rotation, which may become valid again.
        has_burst_ended = self._burst_start > 0 and len(self._lock_edges) > 0
        is_first_fit = (stop <= WINDOW_SYMBOLS and not has_burst_ended) or not self._loop.weights.any()
        if not is_locked and (self.locked or not math.isfinite(best_fit.mse) or not is_first_fit):
            return False
        self.locked, self.trained = is_locked, best_fit.lag is not None
        self.delay = self._center_delay + (0 if best_fit.lag is None else best_fit.lag + self._preamble_shift)
        self._is_preamble_detected |= self.trained and is_locked
        self._replace_loop(
            best_fit.loop, best_fit.history, best_fit.start, best_fit.start if from_stream_start else stop
        )
        return True

    def _fit_loop(self, history: SymbolHistory, start: int, stop: int, *, from_stream_start: bool) -> _Fit | None:
        """Return a data-aided fit if the training is detected, and otherwise a blind one unless already locked."""
        search_start = max(self._get_search_start(), stop - WINDOW_SYMBOLS) if start == self._burst_start else start
        training_symbols = history.get_training(search_start, stop)
        detection = len(training_symbols) and find_training(history.get_received(search_start, stop), training_symbols)
        if not detection:
            if self.locked:
                return None
            return _Fit(
                *self._make_window(history, start, stop, training_symbols[:0]).fit_blind(), history, start, None
            )
        if not from_stream_start:  # samples before the training sequence may be unrelated
            training_start = search_start + int(np.isnan(training_symbols).argmin()) + detection.lag
            start = min(training_start, stop - BLOCK_SYMBOLS) // BLOCK_SYMBOLS * BLOCK_SYMBOLS
        delay = self._center_delay + detection.lag
        window = self._make_window(history, start, stop, history.get_training(start - delay, stop - delay))
        return _Fit(*window.fit_trained(detection.frequency), history, start, detection.lag)

    def _refit_loop(self, initial_loop: TrackingLoop, start: int, stop: int) -> None:
        """Refine the loop, and any track, on symbols `start` to `stop`, or clear `locked` if the lock is false."""
        fits = []
        for history in self._list_candidate_histories(start, stop)[: 1 if self._history.track else None]:
            loop = initial_loop
            if history.track:
                loop = transfer_loop(initial_loop, self._history, history.track, start)
                if not self.trained and is_locked_to_alias(
                    loop, history.track, start, self.constellation.carrier_order
                ):
                    self.locked = False
                    return
            window = self._make_window(history, start, stop, self._get_aligned_training(start, stop))
            fits.append(_Fit(*window.refine_loop(loop), history, start, None))
        fit = min(fits, key=lambda fit: fit.mse)
        if fit.mse < self._lock_threshold or not fit.history.track:
            self._replace_loop(fit.loop, fit.history, start, stop)

    def _make_window(self, history: SymbolHistory, start: int, stop: int, training_symbols: Array) -> AcquisitionWindow:
        rows = history.get_received(start - self._span_symbols + 1, stop)
        return AcquisitionWindow(rows, training_symbols, self.constellation, self._loop)

    def _replace_loop(self, loop: TrackingLoop, history: SymbolHistory, start: int, position: int) -> None:
        """Switch to the track of `history`, and to `loop`, and advance that from symbol `start` to `position`."""
        self._initial_loop = loop.copy()
        self._initial_symbol_index = start
        self._loop, self._history.track, self._timing = loop, history.track, TimingLoop()
        if position > start:
            self._run_loop(history.get_received(start - self._span_symbols + 1, position), start, position)

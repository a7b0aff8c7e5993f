"""Selection between the live estimators, by cost and evidence.

The *base* estimator is the cheaper one at the required latency, and always runs. The other, the *candidate*, starts
when the base's result shows that it may do better, and stops when no channel has used it for some time. Each channel
uses the one with the higher likelihood on new samples, by a two-sided CUSUM (Page, 1954). Decisions are made at fixed
sample counts, so they do not depend on the chunk sizes.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from widrow.model_state import MAX_COUNT, restore_array, validate_finite_array, validate_index
from widrow.tasks.cancellation import evidence
from widrow.tasks.cancellation.channel_state import ChannelState, pad_or_trim_start
from widrow.tasks.cancellation.echo.config import get_block_length
from widrow.tasks.cancellation.echo.live import LiveEchoCanceller
from widrow.tasks.cancellation.echo.zero_latency import ZeroLatencyEchoCanceller
from widrow.tasks.cancellation.engine import MAX_AUDIO_RATE_HZ, MIN_AUDIO_RATE_HZ, EngineOptions, Path
from widrow.tasks.cancellation.live_estimator import LiveEstimator
from widrow.tasks.cancellation.tracker.path import SINGLE_SAMPLE_TAP_COUNT, PathTracker, estimate_work
from widrow.validation import Array, DType

_MAX_TRACKER_WORK_PER_SECOND = 6e8  # in the units of `estimate_work`; about a quarter of one core
_MAX_TRACKER_DELAY_SAMPLES = 2**23

# In blocks of the echo canceller: 128 samples up to 8 kHz, and at most 16 ms above. Each is a power of two.
_COMPARISON_PERIOD_BLOCKS = 4
_MIN_TEST_PERIOD_BLOCKS = 16  # between tests of whether to start the candidate; doubles after each test
_MAX_TEST_PERIOD_BLOCKS = 128  # also the length of the correlation: twice the echo canceller's range of delays

_TRIAL_COMPARISON_COUNT = 48  # after which an unused candidate stops; about 3 s of audio
_RETRY_TEST_COUNT = 8  # test periods from then until the next test; about 16 s of audio
_MAX_SCORE = 20.0  # limit on the summed log likelihood ratio, so that old evidence cannot delay a switch


def get_latency(fs: float | None) -> int:
    """Return the delay of the output in samples: one block of the echo canceller, or 0 outside its range of rates."""
    if fs is None or not MIN_AUDIO_RATE_HZ <= fs <= MAX_AUDIO_RATE_HZ:
        return 0
    return get_block_length(fs)


def _discard_path(state: ChannelState) -> ChannelState:
    """Return the offsets, powers, delay and recent samples of `state`, with no path and no noise model.

    A candidate starts because the base fits badly. Trusting that fit costs a tracker about 20 dB for many seconds.
    """
    return state._replace(impulse_response=np.zeros_like(state.impulse_response), innovation_power=0.0)


class EstimatorSelector:
    """A `LiveEstimator` for real signals, with the latency that `get_latency` returns."""

    def __init__(self, channel_count: int, reference_count: int, options: EngineOptions) -> None:
        options.check_size(reference_count, None)
        self._counts = channel_count, reference_count
        self._options = options
        self._latency = get_latency(options.fs)
        # At other rates than audio's, the echo canceller has no latency and is sized for the nearest audio rate.
        self._echo_rate = min(max(options.fs or 0, MIN_AUDIO_RATE_HZ), MAX_AUDIO_RATE_HZ)
        self._block_length = get_block_length(self._echo_rate)
        self._comparison_period = _COMPARISON_PERIOD_BLOCKS * self._block_length
        tracker_work = channel_count * estimate_work(reference_count, options) * self._echo_rate
        # The echo canceller is cheaper than the tracker only if it may delay the output by a block.
        self._is_tracker_base = tracker_work < math.inf and not self._latency
        self._is_tracker_affordable = tracker_work <= _MAX_TRACKER_WORK_PER_SECOND
        self._base = self._create_tracker(options.delay) if self._is_tracker_base else self._create_echo_canceller()
        self._candidate: LiveEstimator | None = None
        self._candidate_delay = 0  # the longest delay that a candidate tracker is allocated for
        self._pending_output = np.zeros((self._latency, channel_count))  # delays a candidate tracker's output
        self._sample_count = 0
        self._countdown = 1  # decisions until the candidate stops, or until the next test if there is none
        self._decision_time = 0  # the sample count of the next decision
        self._scores = np.zeros((2, channel_count))  # for the candidate, before and after the last decision
        # Circular buffers. The reference is needed only for the evidence that starts the echo canceller.
        history_length = _MAX_TEST_PERIOD_BLOCKS * self._block_length
        self._reference_history = np.zeros((history_length if self._is_tracker_base else 0, reference_count))
        self._base_output = np.zeros((len(self._reference_history) or self._comparison_period, channel_count))
        self._candidate_output = np.zeros((self._comparison_period, channel_count))
        self._flat_kernel: tuple[DType, Callable[[Array, Array, Array], None]] | None = None
        self._schedule_decision()

    def _create_tracker(self, delay: int | None) -> LiveEstimator:
        return PathTracker(*self._counts, self._options._replace(delay=delay), np.dtype(float))

    def _create_echo_canceller(self) -> LiveEstimator:
        estimator_class = LiveEchoCanceller if self._latency else ZeroLatencyEchoCanceller
        return estimator_class(*self._counts, self._options._replace(fs=self._echo_rate))

    def _create_candidate(self) -> LiveEstimator:
        return self._create_echo_canceller() if self._is_tracker_base else self._create_tracker(self._candidate_delay)

    @property
    def frozen(self) -> bool:
        return self._base.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._base.frozen = frozen
        if self._candidate:
            self._candidate.frozen = frozen

    def process(self, primary: Array, reference: Array) -> Array:
        cleaned = np.empty_like(primary)
        start = 0
        while start < len(primary):
            stop = min(start + self._decision_time - self._sample_count, len(primary))
            cleaned[start:stop] = self._run_estimators(primary[start:stop], reference[start:stop])
            self._sample_count += stop - start
            if self._sample_count == self._decision_time:
                self._scores[0] = self._scores[1]
                if not self.frozen:
                    self._update_selection()
                self._schedule_decision()
            start = stop
        return cleaned

    def try_process_flat(self, primary: Array, reference: Array) -> Array | None:
        """Process one channel and one reference, 1-D and of one float dtype, or return None if `process` is needed."""
        sample_count = len(primary)
        if self._candidate or not self._latency or self._sample_count + sample_count >= self._decision_time:
            return None
        if not self._flat_kernel or self._flat_kernel[0] is not primary.dtype:
            self._flat_kernel = primary.dtype, cast(LiveEchoCanceller, self._base).get_flat_kernel(primary.dtype)
        cleaned = np.empty(sample_count, primary.dtype)
        self._flat_kernel[1](primary, reference, cleaned)
        self._sample_count += sample_count
        return cleaned

    def _schedule_decision(self) -> None:
        """Set `_decision_time` to the next multiple of the comparison period, or of the test period."""
        period = self._comparison_period
        if not self._candidate:
            block_count = max(self._sample_count // self._block_length, _MIN_TEST_PERIOD_BLOCKS)
            period = min(1 << (block_count.bit_length() - 1), _MAX_TEST_PERIOD_BLOCKS) * self._block_length
        self._decision_time = (self._sample_count // period + 1) * period

    def _run_estimators(self, primary: Array, reference: Array) -> Array:
        """Return the output for samples that end at or before the next decision."""
        cleaned = self._base.process(primary, reference)
        sample_count = len(primary)
        start = self._sample_count % len(self._base_output)
        if self._is_tracker_base:
            self._reference_history[start : start + sample_count] = reference
        if self._is_tracker_base or self._candidate:
            self._base_output[start : start + sample_count] = cleaned
        if not self._candidate:
            return cleaned
        queue = np.concatenate([self._pending_output, self._candidate.process(primary, reference)])
        candidate_output, self._pending_output = queue[:sample_count], queue[sample_count:]
        position = self._sample_count % self._comparison_period
        self._candidate_output[position : position + sample_count] = candidate_output
        progress = np.arange(position, position + sample_count)[:, np.newaxis] / self._comparison_period
        # A switch is a linear crossfade over one period.
        was_selected, is_selected = self._scores > 0
        weights = (1 - progress) * was_selected + progress * is_selected
        with np.errstate(invalid="ignore"):  # an infinite sample is a gap
            return np.asarray((1 - weights) * cleaned + weights * candidate_output)

    def _update_selection(self) -> None:
        self._countdown -= 1
        if self._candidate:
            start = (self._sample_count - self._comparison_period) % len(self._base_output)
            base_output = self._base_output[start : start + self._comparison_period]
            ratios = evidence.compute_log_likelihood_ratios(self._candidate_output, base_output)
            self._scores[1] = np.clip(self._scores[1] + np.nan_to_num(ratios), -_MAX_SCORE, _MAX_SCORE)
            if np.any(self._scores > 0):
                self._countdown = _TRIAL_COMPARISON_COUNT
            elif not self._countdown:
                self._candidate, self._countdown = None, _RETRY_TEST_COUNT
        elif not self._countdown:
            self._countdown = 1
            if states := self._find_long_paths() if self._is_tracker_base else self._find_short_paths():
                self._start_candidate([_discard_path(state) for state in states])

    def _find_long_paths(self) -> list[ChannelState] | None:
        """Return the states from which to start the echo canceller, if the tracker has left interference."""
        reference = self._reference_history[: self._sample_count]
        residuals = self._base_output[: self._sample_count].T
        states = self._base.get_channel_states()
        resolved_tap_count = self._options.taps or SINGLE_SAMPLE_TAP_COUNT
        if not any(
            evidence.has_unmodelled_correlation(
                residual, reference, slice(state.delay, state.delay + resolved_tap_count)
            )
            for residual, state in zip(residuals, states, strict=True)
        ):
            return None
        oldest_first = np.roll(reference, -self._sample_count, axis=0)
        return [
            state._replace(recent_reference=np.where(np.isfinite(oldest_first), oldest_first, state.reference_offsets))
            for state in states
        ]

    def _find_short_paths(self) -> list[ChannelState] | None:
        """Return the states from which to start the tracker, if it is affordable and a channel's path is compact."""
        if not self._is_tracker_affordable:
            return None
        tap_energies = cast(LiveEchoCanceller, self._base).compute_tap_energies()
        onsets = [evidence.find_compact_onset(energies, SINGLE_SAMPLE_TAP_COUNT) for energies in tap_energies]
        if all(onset is None for onset in onsets):
            return None
        states = self._base.get_channel_states()
        if self._options.delay is not None:
            return states
        return [state._replace(delay=state.delay + (onset or 0)) for state, onset in zip(states, onsets, strict=True)]

    def _start_candidate(self, states: list[ChannelState]) -> None:
        self._candidate_delay = max(state.delay for state in states)
        self._candidate = self._create_candidate()
        self._candidate.warm_start(states)
        pending_columns = [pad_or_trim_start(state.pending_residual, self._latency) for state in states]
        self._pending_output = np.column_stack(pending_columns)
        self._countdown = _TRIAL_COMPARISON_COUNT
        self._scores[:] = 0

    def _select_items[Item](self, get_items: Callable[[LiveEstimator], list[Item]]) -> list[Item]:
        """Return each channel's item from the estimator that it uses."""
        base_items = get_items(self._base)
        candidate_items = get_items(self._candidate) if self._candidate else base_items
        return [(candidate_items if score > 0 else base_items)[k] for k, score in enumerate(self._scores[1])]

    def get_paths(self) -> list[Path]:
        return self._select_items(lambda estimator: estimator.get_paths())

    def get_channel_states(self) -> list[ChannelState]:
        states = self._select_items(lambda estimator: estimator.get_channel_states())
        return [
            state._replace(pending_residual=pending.copy()) if score > 0 else state
            for state, pending, score in zip(states, self._pending_output.T, self._scores[1], strict=True)
        ]

    def warm_start(self, states: list[ChannelState]) -> None:
        self._base.warm_start(states)
        if self._is_tracker_base:
            pairs = zip(states, self._base.get_channel_states(), strict=True)
            is_truncated = [len(saved.impulse_response) > len(kept.impulse_response) for saved, kept in pairs]
            if any(is_truncated):
                self._start_candidate(states)
                self._scores[:] = is_truncated
                self._schedule_decision()

    def export_checkpoint(self) -> list[Any]:
        counters = [self._sample_count, self._countdown, self._candidate_delay]
        candidate = self._candidate.export_checkpoint() if self._candidate else None
        buffers = [buffer.copy() for buffer in self._get_used_buffers()]
        return [self._base.export_checkpoint(), candidate, counters, self._scores.copy(), buffers]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        base, candidate, (sample_count, countdown, candidate_delay), scores, buffers = checkpoint
        self._base.restore_checkpoint(base)
        self._sample_count = validate_index("sample count", sample_count, MAX_COUNT)
        self._countdown = validate_index("countdown", countdown, _TRIAL_COMPARISON_COUNT + 1, start=1)
        self._candidate_delay = validate_index("candidate delay", candidate_delay, _MAX_TRACKER_DELAY_SAMPLES)
        self._scores[:] = validate_finite_array("scores", scores, self._scores.shape)
        if candidate is not None:
            self._candidate = self._create_candidate()
            self._candidate.restore_checkpoint(candidate)
        for buffer, values in zip(self._get_used_buffers(), buffers, strict=True):
            restore_array("recent samples", buffer, values)
        self._schedule_decision()

    def _get_used_buffers(self) -> list[Array]:
        """Return views of the buffered samples that a later decision or output can depend on."""
        buffers = [self._reference_history, self._base_output] if self._is_tracker_base or self._candidate else []
        buffers = [buffer[: self._sample_count] for buffer in buffers]
        if self._candidate:
            buffers += [self._candidate_output[: self._sample_count % self._comparison_period], self._pending_output]
        return buffers

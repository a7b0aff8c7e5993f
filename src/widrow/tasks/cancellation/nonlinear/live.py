"""The live stage: at fixed sample counts, test the recent samples of each channel for distortion and a carrier offset.

A channel with either gets a `Branch`, which learns from those samples, and takes over if it cleans them better.
"""

from typing import Any, cast

import numpy as np

from widrow.model_state import MAX_COUNT, Fields, restore_array, validate_finite_array, validate_index
from widrow.tasks.cancellation.channel_state import ChannelState
from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.evidence import compute_log_likelihood_ratios
from widrow.tasks.cancellation.live_selection import EstimatorSelector, get_latency
from widrow.tasks.cancellation.nonlinear.branch import Branch, EstimatorFactory
from widrow.tasks.cancellation.nonlinear.excerpts import filter_references, standardize_rows
from widrow.tasks.cancellation.nonlinear.screening import DistortionScreen, FitRequest
from widrow.tasks.cancellation.nonlinear.transform import ReferenceTransform, make_phasor
from widrow.validation import Array

# Powers of two, so that the history is in order at every decision.
_FIRST_DECISION_SAMPLES = 2048
_HISTORY_SAMPLES = 2**14
_MIN_HISTORY_SAMPLES = 2**12
_MAX_HISTORY_ELEMENT_COUNT = 2**22  # samples times signals
_AUDIO_HISTORY_BLOCKS = 256  # of the echo canceller; about 4 s, in which it converges
_AUDIO_PERIOD_HISTORIES = 4  # between tests of linear audio, whose estimator is so cheap that tests would slow it

_MIN_LOG_LIKELIHOOD_RATIO = 30.0  # nats, over the second half of the history
_RETRY_FACTOR = 2  # by which the sample count must grow after a fit that was rejected
_MAX_RETRY_HISTORIES = 16
_MAX_CARRIER_ERROR_CYCLES = 0.02  # over the history, which a branch's estimator is left to track


class NonlinearEstimator:
    """A `LiveEstimator`. Channels without a branch share one linear estimator."""

    def __init__(
        self, counts: tuple[int, int], options: EngineOptions, is_complex: bool, create_estimator: EstimatorFactory
    ) -> None:
        """`counts` are those of the channels and of the references."""
        self._channel_count, self._reference_count = counts
        self._options, self._is_complex, self._create_estimator = options, is_complex, create_estimator
        self._linear = create_estimator(self._channel_count, options)
        self._branches: dict[int, Branch] = {}
        self._is_tested = not options.signal_leakage if options.nonlinear is None else options.nonlinear
        self._latency = 0 if is_complex else get_latency(options.fs)
        signal_count = self._reference_count + 2 * self._channel_count
        length = _AUDIO_HISTORY_BLOCKS * self._latency or _HISTORY_SAMPLES
        while length * signal_count > _MAX_HISTORY_ELEMENT_COUNT and length > _MIN_HISTORY_SAMPLES:
            length //= 2
        # A row for each reference, primary and output.
        self._history = np.zeros((signal_count, length), complex if is_complex else float)
        self._retry_times = np.zeros(self._channel_count)
        self._sample_count = 0
        self._schedule_boundary()

    def _schedule_boundary(self) -> None:
        """Set the sample count at which the next history starts or is complete, and whether it has started."""
        count, length = self._sample_count, self._history.shape[1]
        first_time = length if self._latency else _FIRST_DECISION_SAMPLES
        period = length * (_AUDIO_PERIOD_HISTORIES if self._latency and not self._branches else 1)
        if not (self._is_tested or self._is_complex):
            decision_time = MAX_COUNT
        elif count < length:
            decision_time = max(1 << count.bit_length(), first_time)
        else:
            decision_time = (count // period + 1) * period
        self._is_recording = count >= decision_time - length
        self._boundary = decision_time if self._is_recording else decision_time - length

    @property
    def frozen(self) -> bool:
        return self._linear.frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        self._linear.frozen = frozen
        for branch in self._branches.values():
            branch.estimator.frozen = frozen

    def process(self, primary: Array, reference: Array) -> Array:
        outputs: list[Array] = []
        while len(primary) or not outputs:
            count = self._boundary - self._sample_count
            outputs.append(self._run_estimators(primary[:count], reference[:count]))
            primary, reference = primary[count:], reference[count:]
            if self._sample_count == self._boundary:
                if self._is_recording and not self.frozen:
                    self._update_branches()
                self._schedule_boundary()
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def try_process_flat(self, primary: Array, reference: Array) -> Array | None:
        """Process one real channel and one reference, 1-D and of one float dtype, or return None to use `process`."""
        start, stop = self._sample_count, self._sample_count + len(primary)
        if self._branches or stop >= self._boundary:
            return None
        cleaned = cast(EstimatorSelector, self._linear).try_process_flat(primary, reference)
        if cleaned is not None:
            self._sample_count = stop
            if self._is_recording:
                history = self._history
                columns = slice(start % history.shape[1], stop % history.shape[1])
                history[0, columns], history[1, columns], history[2, columns] = reference, primary, cleaned
        return cleaned

    def _run_estimators(self, primary: Array, reference: Array) -> Array:
        """Return the output for samples that end at or before the boundary."""
        if len(self._branches) < self._channel_count:
            cleaned = self._linear.process(primary, reference)
        else:
            cleaned = np.empty(primary.shape, self._history.dtype)
        for channel, branch in self._branches.items():
            cleaned[:, channel] = branch.process(primary[:, channel], reference)
        if self._is_recording:
            start = self._sample_count % self._history.shape[1]
            np.concatenate((reference, primary, cleaned), 1, out=self._history[:, start : start + len(primary)].T)
        self._sample_count += len(primary)
        return cleaned

    def _update_branches(self) -> None:
        channels = np.flatnonzero(self._retry_times <= self._sample_count).tolist()
        if not channels:
            return
        history = self._history[:, : self._sample_count]
        history[np.isinf(history)] = np.nan
        references, primaries, outputs = np.split(history, np.cumsum([self._reference_count, self._channel_count]))
        screen, paths = DistortionScreen(references), self.get_paths()
        for channel in channels:
            primary, output = primaries[channel], outputs[channel]
            if not (request := self._test_channel(channel, screen, paths[channel], primary, output)):
                continue
            if branch := self._fit_branch(request, references, primary, output, self._branches.get(channel)):
                self._branches[channel] = branch
            else:
                max_wait = _MAX_RETRY_HISTORIES * self._history.shape[1]
                self._retry_times[channel] = min(_RETRY_FACTOR * self._sample_count, self._sample_count + max_wait)

    def _test_channel(
        self, channel: int, screen: DistortionScreen, path: Path, primary: Array, output: Array
    ) -> FitRequest | None:
        """Return what to fit, if the channel's present model is inadequate."""
        branch, carrier_offset, is_shifted = self._branches.get(channel), 0.0, False
        if self._is_complex:
            from widrow.tasks.cancellation.nonlinear.carrier import find_carrier

            carrier_offset, path = find_carrier(primary, screen.references, path, is_causal=True) or (0.0, path)
            error = carrier_offset - (branch.transform.carrier_offset if branch else 0)
            is_shifted = abs(error) * len(primary) > _MAX_CARRIER_ERROR_CYCLES
        is_growing = self._sample_count <= self._history.shape[1]  # so a refit has more samples than the last
        is_due = is_shifted or (is_growing if branch else bool(self._options.nonlinear))
        suspects = []
        if self._is_tested:
            if branch or self._latency:
                residual = output[self._latency :]
            else:  # the tracker's gain follows the distortion, which would hide it
                residual = primary - filter_references(screen.references, path)
            residual = standardize_rows(residual)[0]
            if branch and branch.transform.carrier_offset:
                residual *= make_phasor(-branch.transform.carrier_offset, len(residual))
            if is_due or screen.find_suspects(residual, None, path):
                suspects = screen.find_suspects(residual, None, path, is_forced=True)
        if not (suspects or is_shifted):
            return None
        return FitRequest(path, suspects, carrier_offset, bool(self._options.nonlinear), is_causal=True)

    def _fit_branch(
        self, request: FitRequest, references: Array, primary: Array, output: Array, previous: Branch | None
    ) -> Branch | None:
        """Return a branch that has processed the history, if it does better there than the channel's `output`."""
        from widrow.tasks.cancellation.nonlinear.fit import fit_transform

        # The tracker resolves few delays by itself, which limits a radio's deep cancellation.
        has_window = self._is_complex and self._options.taps is None and self._options.delay is None
        fit = fit_transform(primary, references, request._replace(may_lead=has_window))
        if not fit or (fit.transform.is_identity and not previous):
            return None
        window = None
        if has_window:
            window = range(max(fit.window.start - fit.lead, 0), fit.window.stop - fit.lead)
        branch = Branch(fit.transform, fit.lead, window, self._create_estimator, self._options)
        if previous and self._latency:  # a room takes longer than the history to learn in full
            branch.estimator.warm_start(previous.estimator.get_channel_states())
        outputs = np.array([branch.process(primary, references.T), output])[:, len(output) // 2 :]
        if request.is_forced and not previous:
            return branch
        outputs /= standardize_rows(primary)[2]
        columns = outputs[..., np.newaxis].view(float)  # the real and imaginary parts
        return branch if compute_log_likelihood_ratios(*columns).sum() > _MIN_LOG_LIKELIHOOD_RATIO else None

    def get_paths(self) -> list[Path]:
        paths = self._linear.get_paths()
        for channel, branch in self._branches.items():
            paths[channel] = branch.get_path()
        return paths

    def get_channel_states(self) -> list[ChannelState]:
        states = self._linear.get_channel_states()
        for channel, branch in self._branches.items():
            states[channel] = branch.estimator.get_channel_states()[0]._replace(transform=branch.to_fields())
        return states

    def warm_start(self, states: list[ChannelState]) -> None:
        self._linear.warm_start(states)
        for channel, state in enumerate(states):
            if state.transform is not None:
                self._restore_branch(channel, state.transform).estimator.warm_start([state])
        self._schedule_boundary()

    def _restore_branch(self, channel: int, fields: Fields) -> Branch:
        transform = ReferenceTransform.from_fields(fields, self._reference_count, self._is_complex)
        self._branches[channel] = Branch.from_fields(fields, transform, self._create_estimator, self._options)
        return self._branches[channel]

    def _get_used_history(self) -> Array:
        return self._history[:, : self._sample_count % self._history.shape[1] if self._is_recording else 0]

    def export_checkpoint(self) -> list[Any]:
        branches = [
            [channel, branch.to_fields(), branch.estimator.export_checkpoint()]
            for channel, branch in self._branches.items()
        ]
        arrays = [self._retry_times.copy(), self._get_used_history().copy()]
        return [self._linear.export_checkpoint(), branches, self._sample_count, *arrays]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        linear, branches, sample_count, retry_times, history = checkpoint
        self._linear.restore_checkpoint(linear)
        for channel, fields, estimator in branches:
            branch = self._restore_branch(validate_index("channel", channel, self._channel_count), fields)
            branch.estimator.restore_checkpoint(estimator)
        self._sample_count = validate_index("sample count", sample_count, MAX_COUNT)
        self._retry_times[:] = validate_finite_array("retry times", retry_times, self._retry_times.shape)
        self._schedule_boundary()
        restore_array("recent samples", self._get_used_history(), history)

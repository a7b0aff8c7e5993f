"""Muting a reference while it contains only the primary's own source, as another talker's microphone does.

Such a reference lags the primary, which interference cannot. The ratio of their levels at those times is the leakage's
gain, and the reference passes while it is well above the level that this predicts.
"""

import math

import numpy as np

from widrow.tasks.cancellation.conditioning.stage import ScheduledStage, smooth_causally
from widrow.tasks.cancellation.engine import Finding
from widrow.tasks.cancellation.leakage.convolutive import find_lag
from widrow.tasks.cancellation.spectra import split_blocks
from widrow.validation import Array

# In blocks of the echo canceller, which last at most 16 ms.
_HISTORY_BLOCKS = 32
_EARLY_BLOCKS = 256  # in which there is a test for each history
_LATE_PERIOD_BLOCKS = 128
_ENVELOPE_BLOCKS = 3

_MIN_LAG_SAMPLES = 4
_MIN_RATIO_CHANGE = 4.0  # from the ratio of the powers while the reference leads, for a test to be worth making
_CLOSED_RATIO = 2.0  # of the reference's power over the predicted leakage
_OPEN_RATIO = 4.0


class CrosstalkGate(ScheduledStage):
    def __init__(self, channel_count: int, reference_count: int, block_length: int) -> None:
        super().__init__(_HISTORY_BLOCKS * block_length, channel_count, reference_count)
        self._block_length = block_length
        # The reference's power over the primary's while it lags, and while it leads; zero until that has occurred.
        self._leakage_gains, self._leading_ratios = np.zeros((2, channel_count, reference_count))
        self._envelopes = np.zeros(reference_count + channel_count)

    def get_decision_time(self, sample_count: int) -> int:
        is_early = sample_count < _EARLY_BLOCKS * self._block_length
        period = (_HISTORY_BLOCKS if is_early else _LATE_PERIOD_BLOCKS) * self._block_length
        return (sample_count // period + 1) * period

    def update_settings(self, signals: Array, sample_count: int) -> bool:
        if not np.isfinite(signals.sum()):
            return False
        references, primaries = signals[: self.reference_count], signals[self.reference_count :]
        powers = split_blocks(signals, self._block_length).var(axis=2).mean(axis=1)
        is_selected = np.ones(_HISTORY_BLOCKS, bool)
        for channel, index in np.ndindex(self._leakage_gains.shape):
            if not (powers[index] and powers[self.reference_count + channel]):
                continue
            ratio = float(powers[index]) / float(powers[self.reference_count + channel])
            if math.isinf(ratio) or 0 < self._leading_ratios[channel, index] < _MIN_RATIO_CHANGE * ratio:
                continue
            scaled = primaries[channel] / np.sqrt(powers[self.reference_count + channel])
            lag = find_lag(scaled, references[index] / np.sqrt(powers[index]), is_selected, self._block_length)
            if lag is not None:
                ratios = self._leakage_gains if lag >= _MIN_LAG_SAMPLES else self._leading_ratios
                ratios[channel, index] = np.sqrt(ratio) * np.sqrt(ratios[channel, index] or ratio)
        # A delay can change so that the same source leads.
        self._leakage_gains[(self._leading_ratios > 0) & (self._leading_ratios < 2 * self._leakage_gains)] = 0
        return False

    @property
    def is_active(self) -> bool:
        return bool(np.count_nonzero(self._leakage_gains))

    def transform(self, primary: Array, reference: Array, sample_count: int) -> tuple[Array, Array]:
        powers = np.square(np.hstack([reference, primary]), dtype=float)
        envelopes = smooth_causally(powers, _ENVELOPE_BLOCKS * self._block_length, self._envelopes)
        leakage = envelopes[:, self.reference_count :] @ self._leakage_gains + np.finfo(float).tiny
        excess = np.clip(envelopes[:, : self.reference_count] - _CLOSED_RATIO * leakage, 0, None)
        gates = excess / np.maximum(excess, (_OPEN_RATIO - _CLOSED_RATIO) * leakage)
        with np.errstate(invalid="ignore"):  # an infinite sample is a gap
            return primary, (reference * np.where(self._leakage_gains.any(axis=0), gates, 1)).astype(reference.dtype)

    def get_state_arrays(self) -> list[Array]:
        return [self._leakage_gains, self._leading_ratios, self._envelopes]

    def get_findings(self) -> list[Finding]:
        indices = np.flatnonzero(self._leakage_gains.any(axis=0)).tolist()
        return [Finding("leakage" if self._leading_ratios[:, index].any() else "lag", index) for index in indices]

"""The stage that replaces references by leakage-free ones, before any estimator."""

from typing import NamedTuple, Self

import numpy as np

from widrow.tasks.cancellation.engine import EngineOptions
from widrow.tasks.cancellation.leakage.convolutive import ConvolutiveLeakage, fit_convolutive_leakage
from widrow.tasks.cancellation.leakage.envelopes import DEFAULT_FS_HZ, compute_medians, find_intermittent_rows
from widrow.tasks.cancellation.leakage.instantaneous import InstantaneousFit, InstantaneousLeakage
from widrow.validation import Array


class Leakage(NamedTuple):
    """What has been detected so far. Signals are real, have a row for each channel and are near unit scale."""

    instantaneous: InstantaneousLeakage | None
    convolutive: dict[tuple[int, int], ConvolutiveLeakage]  # by the indices of the primary and the reference

    @classmethod
    def make_empty(cls) -> Self:
        return cls(None, {})

    def get_reference_indices(self) -> list[int]:
        """Return the references that contain the signal of interest."""
        if self.instantaneous:
            return [int(index) for index in np.flatnonzero(self.instantaneous.is_explained)]
        return sorted({index for _, index in self.convolutive})

    def refit(self, signals: Array, is_intermittent: Array, options: EngineOptions) -> Leakage:
        """Return the model of a new segment, whose references are the first rows of `signals`.

        A segment in which one source is silent has no evidence, so it keeps the model of the previous one.
        """
        fs, is_forced = options.fs or DEFAULT_FS_HZ, bool(options.signal_leakage)
        references, primaries = np.split(signals, [len(is_intermittent)])
        convolutive = dict(self.convolutive)

        def fit_channel(channel: int) -> None:
            for index in np.flatnonzero(is_intermittent).tolist():
                pair = _center_pair(primaries[channel], references[index])
                if model := fit_convolutive_leakage(*pair, fs, is_forced=is_forced or options.crosstalk):
                    convolutive[channel, index] = model

        # One channel shows whether there are delays, which saves testing each channel of an EEG.
        if not self.instantaneous:
            fit_channel(0)
        if not convolutive:
            fit = InstantaneousFit(signals, is_intermittent, fs)
            instantaneous = fit.fit() if is_forced or fit.test() == "two paths" else None
            if instantaneous or self.instantaneous:
                return Leakage(instantaneous or self.instantaneous, {})
        for channel in range(1, len(primaries)):
            fit_channel(channel)
        return Leakage(None, convolutive)

    def estimate_images(self, signals: Array) -> Array:
        """Return the part of each signal that the instantaneous sources explain."""
        assert self.instantaneous
        model = self.instantaneous._replace(offsets=compute_medians(signals))
        return np.asarray(model.mixing @ model.estimate_sources(signals))

    def clean_references(self, channel: int, primary: Array, references: Array) -> Array:
        """Return `references` without the convolutive leakage from the primary with index `channel`."""
        cleaned = references.copy()
        for index, reference in enumerate(references):
            if model := self.convolutive.get((channel, index)):
                cleaned[index] = model.remove_leakage(*_center_pair(primary, reference))
        return cleaned


def find_suspect_references(references: Array, options: EngineOptions) -> Array:
    """Return, for each reference, whether to test it for leakage. This is all that most recordings cost."""
    if options.signal_leakage is False or references.dtype.kind == "c":
        return np.zeros(len(references), bool)
    if options.signal_leakage or options.crosstalk:
        return np.asarray(np.nan_to_num(np.diff(references)).any(axis=1))
    return find_intermittent_rows(references, options.fs or DEFAULT_FS_HZ)


def _center_pair(primary: Array, reference: Array) -> tuple[Array, Array]:
    """Return both signals without their means, and with zeros where either is missing."""
    pair = np.array([primary, reference])
    is_valid = ~np.isnan(pair).any(axis=0)
    pair = np.where(is_valid, pair - pair.sum(axis=1, where=is_valid, keepdims=True) / max(is_valid.sum(), 1), 0)
    return pair[0], pair[1]

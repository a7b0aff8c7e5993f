"""The offline tests for drift, AC coupling and instantaneous leakage, repeated on the recent samples."""

from copy import replace

import numpy as np

from widrow.tasks.cancellation import coupling
from widrow.tasks.cancellation.conditioning.stage import ScheduledStage, smooth_causally
from widrow.tasks.cancellation.engine import MIN_SAMPLE_COUNT, EngineOptions, Finding, Path
from widrow.tasks.cancellation.leakage.envelopes import DEFAULT_FS_HZ
from widrow.tasks.cancellation.leakage.instantaneous import InstantaneousFit, InstantaneousLeakage
from widrow.tasks.cancellation.leakage.model import find_suspect_references
from widrow.tasks.cancellation.nonlinear.leakage import is_leakage_refuted
from widrow.tasks.cancellation.spectra import compute_spectrum, split_blocks
from widrow.validation import Array

_HISTORY_SECONDS = 60
_MIN_HISTORY_SAMPLES = 2**13
_MAX_HISTORY_SAMPLES = 2**16
_MAX_HISTORY_ELEMENT_COUNT = 2**22  # samples times channels
_FIRST_DECISION_SAMPLES = 1024
_DECISIONS_PER_OCTAVE = 4  # of the sample count, until the history is full; then that many for each history
_MAX_TESTED_CHANNEL_COUNT = 3  # for drift and coupling; all must agree, because they share the references
_TAPER_FRACTION = 0.3  # of the history
_MIN_DRIFT_SECONDS = 10
_DRIFT_BLOCK_COUNT = 64
_MIN_DRIFT_VARIANCE_FRACTION = 0.5
_MAX_PRIMARY_TREND_RATIO = 0.25  # of the fractions of the variance that are trend, in a primary and in the reference
_MIN_LEAKAGE_SECONDS = 18  # before which a drifting path has too few active intervals to be told from leakage
_CONFIRMING_TEST_COUNT = 2  # in a row, to start or to drop a model of leakage


class HistoryDetectors(ScheduledStage):
    def __init__(self, channel_count: int, reference_count: int, options: EngineOptions) -> None:
        signal_count = reference_count + channel_count
        self._options, self._fs = options, options.fs or DEFAULT_FS_HZ
        length = min(_HISTORY_SECONDS * self._fs, _MAX_HISTORY_SAMPLES, _MAX_HISTORY_ELEMENT_COUNT / signal_count)
        super().__init__(max(2 ** round(np.log2(max(length, 1))), _MIN_HISTORY_SAMPLES), channel_count, reference_count)
        self._drift_lines = np.zeros((2, reference_count))  # the value at sample 0, and the slope
        self._discard_stops = np.zeros(reference_count)  # the sample count before which each is treated as missing
        self._coupling_samples = np.zeros(())
        self._lowpass_state = np.zeros(reference_count)
        # The leakage model, with a source for each reference; unused ones are zero.
        self._is_explained, self._source_powers = np.zeros((2, reference_count))
        self._contrary_count = np.zeros(())
        self._veto_stop = np.zeros(())  # the sample count until which no model is accepted
        self._thresholds = np.ones(reference_count)
        self._offsets = np.zeros(signal_count)
        self._unmixing = np.zeros((reference_count, signal_count))
        self._mixing = np.zeros((signal_count, reference_count))
        self._image_energies = np.zeros(channel_count)

    def get_decision_time(self, sample_count: int) -> int:
        octave = 1 << (max(sample_count, 1).bit_length() - 1)
        period = min(octave, len(self.history)) // _DECISIONS_PER_OCTAVE
        return (sample_count // period + 1) * period if octave >= _FIRST_DECISION_SAMPLES else _FIRST_DECISION_SAMPLES

    @property
    def is_active(self) -> bool:
        return bool(self._coupling_samples or np.count_nonzero(self._drift_lines) or np.count_nonzero(self._unmixing))

    def update_settings(self, signals: Array, sample_count: int) -> bool:
        is_finite = np.isfinite(signals)
        means = signals.sum(axis=1, where=is_finite) / np.maximum(is_finite.sum(axis=1), 1)
        signals = np.where(is_finite, signals - means[:, np.newaxis], np.nan)
        scales = np.fmax.reduce(np.abs(signals), axis=1, initial=0)
        scales[scales == 0] = 1
        signals /= scales[:, np.newaxis]
        is_changed = self._update_dead_references(is_finite[: self.reference_count], sample_count)
        is_changed |= self._update_leakage(signals, means, scales, sample_count)
        if not self._is_explained.any():
            is_changed |= self._update_drift(signals, means, scales, sample_count)
            # This test costs the most, and an amplifier does not change, so it is made twice for each octave.
            if sample_count // (sample_count & -sample_count) in (1, 3):
                is_changed |= self._update_coupling(signals, means)
        return is_changed

    def _update_dead_references(self, is_finite: Array, sample_count: int) -> bool:
        """Discard a reference's only few samples, from which the tracker has taken a far too small scale."""
        counts = is_finite.sum(axis=1)
        is_dead = (counts > 0) & (counts < MIN_SAMPLE_COUNT) & ~is_finite[:, -MIN_SAMPLE_COUNT:].any(axis=1)
        is_dead &= (self._discard_stops == 0) & (sample_count == is_finite.shape[1])
        self._discard_stops[is_dead] = sample_count
        return bool(is_dead.any())

    def _update_leakage(self, signals: Array, means: Array, scales: Array, sample_count: int) -> bool:
        is_suspect = find_suspect_references(signals[: self.reference_count], self._options)
        is_early = sample_count < _MIN_LEAKAGE_SECONDS * self._fs and not self._options.signal_leakage
        if not is_suspect.any():
            return False
        fit = InstantaneousFit(signals, is_suspect, self._fs)
        verdict = "two paths" if self._options.signal_leakage else fit.test()
        if verdict == "one path":  # a later test may mistake a change of that path for a second one
            self._veto_stop[...] = sample_count + len(self.history)
        is_positive = verdict == "two paths" and sample_count >= self._veto_stop and not is_early
        # The test is repeated many times, so one result is not trusted to start or to end the model.
        is_contrary = is_positive != self._is_explained.any()
        self._contrary_count[...] = self._contrary_count + 1 if is_contrary else 0
        if is_contrary and self._contrary_count < _CONFIRMING_TEST_COUNT and not self._options.signal_leakage:
            return False
        self._contrary_count[...] = 0
        if not (model := fit.fit() if is_positive else None):
            was_active = bool(self._is_explained.any())
            self._is_explained[:] = self._unmixing[:] = 0
            return was_active
        if not self._is_explained.any() and is_leakage_refuted(signals, model.is_explained, self._options):
            self._veto_stop[...] = sample_count + len(self.history)
            return False
        is_changed = not np.array_equal(model.is_explained, self._is_explained)
        count = len(model.unmixing)
        self._is_explained[:], self._offsets[:] = model.is_explained, means + model.offsets * scales
        self._unmixing[:] = self._mixing[:] = 0
        self._unmixing[:count], self._mixing[:, :count] = model.unmixing / scales, model.mixing * scales[:, np.newaxis]
        self._thresholds[:count] = model.thresholds
        return is_changed

    def _update_drift(self, signals: Array, means: Array, scales: Array, sample_count: int) -> bool:
        """Steer each drift's line to meet the latest fit. A line that starts is subtracted from the history too."""
        lines, length = self._drift_lines, signals.shape[1]
        if length < _MIN_DRIFT_SECONDS * self._fs:
            return False
        interval = self.get_decision_time(sample_count) - sample_count
        values, was_drifting = lines[0] + sample_count * lines[1], lines.any(axis=0)
        slopes = _fit_drift_slopes(signals, self.reference_count) * scales[: self.reference_count]
        fitted_values = means[: self.reference_count] + slopes * length / 2
        is_started = (slopes != 0) & ~was_drifting
        values[is_started] = fitted_values[is_started]
        lines[1] = np.where(slopes != 0, slopes + (fitted_values - values) / interval, 0)
        lines[0] = values - sample_count * lines[1]
        return bool(is_started.any())

    def _update_coupling(self, signals: Array, means: Array) -> bool:
        if self._coupling_samples or self._options.taps:
            return False
        rows = np.nan_to_num(signals[: self.reference_count + _MAX_TESTED_CHANNEL_COUNT])
        ramp = np.linspace(-1, 1, rows.shape[1])
        rows -= np.outer(rows @ ramp / (ramp @ ramp), ramp)  # a drift would pass for coupling
        if not rows.any(axis=1).all():
            return False
        taper = np.sin(np.pi / 2 * np.minimum((1 - np.abs(ramp)) / _TAPER_FRACTION, 1)) ** 2
        references, primaries = np.split(compute_spectrum(rows * taper), [self.reference_count])
        time_constants = []
        for spectrum in primaries:
            if not (time_constant := coupling.find_time_constant(spectrum, references, self._options.delay or 0)):
                return False
            time_constants.append(time_constant)
        self._coupling_samples[...] = np.median(time_constants)
        self._lowpass_state[:] = np.where(self._drift_lines.any(axis=0), 0, means[: self.reference_count])
        return True

    def _get_leakage(self) -> InstantaneousLeakage:
        return InstantaneousLeakage(
            self._is_explained > 0, self._offsets, self._unmixing, self._mixing, self._thresholds, self._fs
        )

    def transform(self, primary: Array, reference: Array, sample_count: int) -> tuple[Array, Array]:
        times = np.arange(sample_count, sample_count + len(reference))[:, np.newaxis]
        reference = np.where(times < self._discard_stops, np.nan, reference)
        if self._is_explained.any():
            model, signals = self._get_leakage(), np.hstack([reference, primary]).T
            sources = model.extract_sources(np.where(np.isfinite(signals), signals, np.nan))
            powers = smooth_causally(sources.T**2, model.envelope_samples, self._source_powers)
            gates = model.compute_gates(np.maximum(powers.T, sources**2 / 2))
            reference_images, images = np.hsplit((model.mixing @ (sources * gates)).T, [self.reference_count])
            self._image_energies += np.vecdot(images.T, images.T)
            return (primary - images).astype(primary.dtype), np.where(
                model.is_explained, 0, reference - reference_images
            )
        reference = reference - (self._drift_lines[0] + times * self._drift_lines[1])
        if self._coupling_samples:
            reference = reference - smooth_causally(reference, float(self._coupling_samples), self._lowpass_state)
        return primary, reference

    def extend_paths(self, paths: list[Path]) -> list[Path]:
        if not self._is_explained.any():
            return paths
        source_paths = map(self._get_leakage().get_path, range(len(paths)), self._image_energies, strict=True)
        return [
            replace(path.add_fixed(source_path), times=path.times)
            for path, source_path in zip(paths, source_paths, strict=True)
        ]

    def get_state_arrays(self) -> list[Array]:
        faults = [self._discard_stops, self._drift_lines, self._coupling_samples, self._lowpass_state]
        model = [self._is_explained, self._offsets, self._unmixing, self._mixing, self._thresholds]
        return [*faults, *model, self._source_powers, self._image_energies, self._contrary_count, self._veto_stop]

    def get_findings(self) -> list[Finding]:
        findings = [Finding("leakage", index) for index in np.flatnonzero(self._is_explained).tolist()]
        findings += [Finding("drift", index) for index in np.flatnonzero(self._drift_lines.any(axis=0)).tolist()]
        if self._coupling_samples:
            findings += [Finding("coupling", k, int(self._coupling_samples)) for k in range(len(self._image_energies))]
        return findings


def _fit_drift_slopes(signals: Array, reference_count: int) -> Array:
    """Return each reference's slope per sample, or zero unless a trend dominates it and not the primaries.

    The primaries are regressors too: they explain the slow part of the interference, which would add to the slope.
    """
    rows = np.nan_to_num(signals[: reference_count + _MAX_TESTED_CHANNEL_COUNT])
    blocks = split_blocks(rows, rows.shape[1] // _DRIFT_BLOCK_COUNT)
    means = blocks.mean(axis=2)
    times = (np.arange(means.shape[1]) - (means.shape[1] - 1) / 2) * blocks.shape[2]
    fractions = (means @ times / (times @ times)) ** 2 * times.var() / (rows.var(axis=1) + np.finfo(float).tiny)
    threshold = max(_MIN_DRIFT_VARIANCE_FRACTION, fractions[reference_count:].max() / _MAX_PRIMARY_TREND_RATIO)
    regressors = np.column_stack([times, np.ones(len(times)), *means[reference_count:]])
    slopes = np.linalg.lstsq(regressors, means[:reference_count].T)[0][0]
    return np.asarray(slopes * (fractions[:reference_count] > threshold))

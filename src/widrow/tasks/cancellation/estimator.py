"""What each offline estimator is given, and what it returns. All signals are standardised.

An estimator is a function `estimate_interference(segment, primary, initial=None) -> ChannelEstimate`, where `initial`
is another estimator's path, from which to start.
"""

import copy
import functools
from typing import NamedTuple

import numpy as np

from widrow.tasks.cancellation.align import LagSearch
from widrow.tasks.cancellation.delay_lines import DelayLines
from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.preprocess import StandardizedReferences, get_segment_lengths
from widrow.tasks.cancellation.spectra import (
    abs_squared,
    compute_spectrum,
    invert_spectrum,
    smooth_periodogram,
    to_single,
)
from widrow.tasks.cancellation.transfer import TransferFunctions
from widrow.validation import Array

STRONG_WHITENING_GAIN_DB = 9.0  # a noise model with this prediction gain may be hiding narrowband interference

_MIN_NARROWBAND_BIN_COUNT = 128
_NARROWBAND_BIN_FRACTION = 0.002
_NARROWBAND_POWER_FRACTION = 0.99  # in that many bins
_MAX_WINDOW_REACH_SAMPLES = 512  # how far a fixed path's window can extend beyond the lags searched


class Segment:
    """One segment's references and options, and the products of the references that all channels share."""

    def __init__(self, references: StandardizedReferences, options: EngineOptions) -> None:
        """There may be no `references`."""
        self.references = references
        self.options = options
        self.dtype = complex if references.signals.dtype.kind == "c" else float
        self._lengths = get_segment_lengths(references.sample_count, options)
        self.padded_length = self._lengths.padded

    def filter_references(self, response: Array) -> Segment:
        """Return this segment with each reference multiplied by the frequency `response`, and not scaled again."""
        references = copy.copy(self.references)
        references.signals = invert_spectrum(compute_spectrum(references.signals) * response, self.padded_length)
        references.signal_means = np.zeros(len(references))
        return Segment(references, self.options)

    @functools.cached_property
    def lag_search(self) -> LagSearch:
        return LagSearch(self.references.signals, self._lengths.max_lag)

    @functools.cached_property
    def delay_lines(self) -> DelayLines:
        max_delay = self._lengths.max_delay + _MAX_WINDOW_REACH_SAMPLES
        return DelayLines(self.references.signals, self.references.valid_count, max_delay)

    @functools.cached_property
    def transfer_functions(self) -> TransferFunctions:
        return TransferFunctions(self.references.signals, self.references.sample_count)

    @functools.cached_property
    def reference_spectra(self) -> Array:
        return compute_spectrum(to_single(self.references.signals))

    @functools.cached_property
    def has_narrowband_reference(self) -> bool:
        """Whether a reference is, like mains hum, too narrow in frequency to resolve the length of a path."""
        return self._is_power_concentrated(0)

    @functools.cached_property
    def has_tonal_reference(self) -> bool:
        """Whether a reference is narrowband for another reason than slow drift."""
        return self.has_narrowband_reference and self._is_power_concentrated(_MIN_NARROWBAND_BIN_COUNT)

    def _is_power_concentrated(self, first_bin: int) -> bool:
        """Return whether a few of the bins from `first_bin` have nearly all the power of a reference."""
        powers = abs_squared(self.reference_spectra)
        bin_count = max(_MIN_NARROWBAND_BIN_COUNT, int(_NARROWBAND_BIN_FRACTION * powers.shape[1]))
        stop = powers.shape[1] - (first_bin if self.dtype is complex else 0)  # negative frequencies are last
        peak_powers = np.sort(powers[:, first_bin:stop], axis=1)[:, -bin_count:].sum(axis=1)
        return bool((peak_powers > _NARROWBAND_POWER_FRACTION * powers.sum(axis=1)).any())

    @functools.cached_property
    def reference_psd(self) -> Array:
        """The sum of the references' smoothed spectra."""
        return smooth_periodogram(abs_squared(self.reference_spectra).sum(axis=0), self.padded_length)


class ChannelEstimate(NamedTuple):
    """An estimator's result for one channel of one segment."""

    interference: Array  # of the padded length; exactly zero if none was detected
    path: Path
    method: str  # the estimator's name in a summary
    is_adequate: bool = True  # False if there is evidence that a more general estimator would do better
    response_length: int = 0  # the number of lags over which the primary may be correlated with the references
    is_whitening_strong: bool = True  # if so, the path may be poorly determined where the residual is strongest
    coupling_samples: float = 0  # the time constant of the primary's AC coupling, if it has one
    correction: Path | None = None  # a fixed path whose output `interference` includes, besides that of `path`

    @classmethod
    def make_empty(cls, segment: Segment, method: str) -> ChannelEstimate:
        return cls(np.zeros(segment.padded_length, segment.dtype), Path.make_empty(len(segment.references)), method)

    def add_correction(self, output: Array, correction: Path) -> ChannelEstimate:
        """Return this estimate plus the fixed path `correction` and its `output`."""
        powers = abs_squared(correction.weights[0]).sum(axis=0)
        correction = copy.replace(correction, energies=powers / (powers.sum() or 1) * np.vdot(output, output).real)
        total = self.correction.add_fixed(correction) if self.correction else correction
        return self._replace(interference=self.interference + output, correction=total)

    def get_fixed_path(self) -> Path:
        """Return the mean path over time, with its correction."""
        return self.path.to_fixed().add_fixed(self.correction) if self.correction else self.path.to_fixed()

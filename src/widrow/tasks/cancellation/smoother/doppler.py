"""Telling a Doppler-shifted copy of the reference, which is a moving target, from a path that drifts."""

from copy import replace

import numpy as np

from widrow.tasks.cancellation.smoother.terms import GAIN_BLOCK_SIZE, PathTerm
from widrow.tasks.cancellation.spectra import abs_squared, compute_spectrum

_MIN_CYCLE_COUNT = 3  # in the segment; a slower rotation cannot be told from drift
_LINE_BIN_FRACTION = 0.1  # of the bins up to the highest frequency that has the gain's energy
_MIN_LINE_BIN_COUNT = 4  # the main lobe of a Hann window
_MIN_LINE_ENERGY_FRACTION = 0.8


def exclude_doppler_shift(term: PathTerm, fixed_term: PathTerm, sample_count: int) -> PathTerm:
    """Return `term`, or only its constant part if its complex gain rotates at a few steady frequencies.

    A term that is stronger than `fixed_term` is kept: it is the main path, with a carrier offset.
    """
    if (
        not term.gain_model
        or np.vdot(term.output, term.output).real > np.vdot(fixed_term.output, fixed_term.output).real
    ):
        return term
    gain = term.gain[:sample_count:GAIN_BLOCK_SIZE]
    window = np.hanning(len(gain))
    mean = np.average(gain, weights=window)
    powers = abs_squared(compute_spectrum((gain - mean) * window))
    cycle_counts = np.abs(np.fft.fftfreq(len(gain), 1 / len(gain)))
    order = np.argsort(-powers)
    line_bins = order[: 1 + np.searchsorted(np.cumsum(powers[order]), _MIN_LINE_ENERGY_FRACTION * powers.sum())]
    max_bin_count = max(_MIN_LINE_BIN_COUNT, _LINE_BIN_FRACTION * 2 * cycle_counts[line_bins].max())
    if len(line_bins) > max_bin_count or cycle_counts[line_bins].min() < _MIN_CYCLE_COUNT:
        return term
    unit_output = np.divide(term.output, term.gain, out=np.zeros_like(term.output), where=term.gain != 0)
    return replace(term, gain=np.full_like(term.gain, mean), output=mean * unit_output, gain_model=None, jumps=())

"""Detection of a seasonal period, from the periodogram at its harmonics."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import fft

from widrow.validation import Array

_MAX_HARMONIC_COUNT = 30
_MAX_SHORT_PERIOD_SAMPLES = 24  # two cycles suffice up to this period; over a longer one, a random walk imitates them
_MIN_CYCLE_COUNT = 2.5  # for longer periods
_ZERO_PADDING_FACTOR = 16
_INITIAL_STEP_CYCLES = 0.05  # over the length of the series, in the search for the exact period


class Season(NamedTuple):
    """A seasonal pattern, represented by the sinusoids at the first harmonics of its period."""

    period: int  # in samples
    harmonic_count: int

    def build_regressors(self, times: Array) -> Array:
        """Return a column for each cosine and sine, except a sine at the Nyquist frequency, which is zero."""
        phases = 2 * np.pi / self.period * np.outer(times % self.period, np.arange(1, self.harmonic_count + 1))
        return np.hstack([np.cos(phases), np.sin(phases[:, : (self.period - 1) // 2])])


def find_seasons(series: Array) -> list[Season]:
    """Return the best candidates in the detrended series and in its differences, if they are significant."""
    candidates = (_find_season(values, len(series)) for values in (series, np.diff(series)))
    return list(dict.fromkeys(filter(None, candidates)))


def _find_season(values: Array, sample_count: int) -> Season | None:
    """Return the season with the best Bayesian information criterion in white noise, or None if no season is best."""
    max_period = max(int(sample_count / _MIN_CYCLE_COUNT), min(sample_count // 2, _MAX_SHORT_PERIOD_SAMPLES))
    times = np.flatnonzero(~np.isnan(values))
    if max_period < 2 or len(times) < 4:
        return None
    residuals = np.zeros_like(values)
    residuals[times] = values[times] - np.polyval(np.polyfit(times, values[times], 1), times)
    energy = np.vdot(residuals, residuals).real
    if not energy:
        return None
    fft_size = fft.next_fast_len(_ZERO_PADDING_FACTOR * len(values))
    fractions = np.abs(fft.fft(residuals, fft_size)) ** 2 / (len(times) * energy)
    periods = np.arange(2, max_period + 1)[:, None]
    harmonics = np.arange(1, min(_MAX_HARMONIC_COUNT, max_period // 2) + 1)
    bins = np.rint(fft_size * harmonics / periods).astype(int) % fft_size
    column_counts = 1 + np.sign(periods - 2 * harmonics)  # 2 below the Nyquist frequency, 1 at it and 0 above it
    explained = np.cumsum(column_counts * (fractions[bins] + fractions[-bins]) / 2, axis=1)
    # The periodogram only approximates least squares, so it cannot resolve a smaller unexplained fraction.
    unexplained = np.maximum(1 - explained, 1 / len(times))
    scores = len(times) * np.log(unexplained) + math.log(len(times)) * np.cumsum(column_counts, axis=1)
    period_index, harmonic_index = np.unravel_index(scores.argmin(), scores.shape)
    if scores.min() >= 0:
        return None
    season = Season(int(period_index) + 2, int(harmonic_index) + 1)
    return _refine_season(season, times, values[times]) if season.period > _MAX_SHORT_PERIOD_SAMPLES else season


def _refine_season(season: Season, times: Array, values: Array) -> Season:
    """Return a local minimum of the exact criterion. Over a few cycles, the periodogram's peak is biased."""

    @functools.cache
    def compute_score(candidate: Season) -> float:
        regressors = np.column_stack([np.ones(len(times)), times / times[-1], candidate.build_regressors(times)])
        residuals = values - regressors @ np.linalg.lstsq(regressors.T @ regressors, regressors.T @ values)[0]
        energy = float(np.vdot(residuals, residuals).real) + 1e-300
        return len(times) * math.log(energy) + len(regressors.T) * math.log(len(times))

    step = max(round(_INITIAL_STEP_CYCLES * season.period**2 / len(times)), 1)
    while step:
        periods = season.period - step, season.period + step
        neighbors = [
            season._replace(period=period) for period in periods if 2 * season.harmonic_count <= period <= times[-1]
        ]
        best = min([season, *neighbors], key=compute_score)
        step, season = (step // 2 if best == season else step), best
    while season.harmonic_count > 1:
        simpler = season._replace(harmonic_count=season.harmonic_count - 1)
        if compute_score(simpler) > compute_score(season):
            break
        season = simpler
    return season

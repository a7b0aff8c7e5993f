"""The first estimate of a source's track and its change points, from one harmonic: the pilot."""

import numpy as np

from widrow.tasks.cancellation.hum.change_points import find_change_points, revise_change_points
from widrow.tasks.cancellation.hum.knots import Knots
from widrow.tasks.cancellation.hum.smoothing import compute_constant_log_evidence, fit_trajectory
from widrow.tasks.cancellation.hum.track import Track
from widrow.tasks.cancellation.spectra import abs_squared
from widrow.tasks.signals import find_runs
from widrow.validation import Array

_MAX_BRIDGED_KNOT_COUNT = 8  # the phase after a longer gap is unknown
_MAX_SEGMENTATION_ITERATIONS = 8
_FIT_ITERATIONS = 3
_MIN_LOG_EVIDENCE = 15.0
_STEP_KNOT_COUNT = 8  # on each side of a change point
_MIN_STEP_SNR = 12.0
_MAX_SHORT_KNOT_COUNT = 4
# For the ratio of the magnitudes on the two sides of a change point.
_MAX_SHORT_DEVIATION = 0.15
_MAX_OFF_RATIO = 0.2
_MIN_SPLICE_RATIO = 0.92


def track_pilot(
    samples: Array, is_valid: Array, discontinuities: Array, frequency: float, order: int, knot_spacing: float
) -> Pilot | None:
    """Return the harmonic `order` of a source near `frequency` cycles per sample, or None if noise would explain it.

    `discontinuities` include 0 and the sample count.
    """
    gaps = find_runs(~is_valid)
    known = np.union1d(discontinuities, gaps[gaps[:, 1] - gaps[:, 0] > _MAX_BRIDGED_KNOT_COUNT * knot_spacing])
    edges = find_change_points(samples, is_valid, order * frequency, known)
    for _ in range(_MAX_SEGMENTATION_ITERATIONS):
        pilot = Pilot(samples, Track(Knots(edges, knot_spacing, is_valid), frequency), order)
        revised = np.setdiff1d(edges, pilot.find_false_change_points(known))
        if len(revised) == len(edges):
            residual = pilot.compute_residual(samples) * is_valid
            revised = revise_change_points(residual, edges, known, pilot.get_end_amplitudes(), order * frequency)
        if np.array_equal(revised, edges):
            break
        edges = revised
    if pilot.log_evidence < _MIN_LOG_EVIDENCE:
        return None
    # A splice or a switch is abrupt. A change in coupling takes time, and a step would add a spike to the signal.
    edges = np.append(pilot.track.knots.times[pilot.track.knots.piece_starts], len(samples))
    if (is_gradual := pilot.find_coupling_changes() & ~np.isin(edges, known)).any():
        pilot = Pilot(samples, Track(Knots(edges, knot_spacing, is_valid, is_gradual), frequency), order)
    return pilot


class Pilot:
    """One harmonic, whose complex amplitude is a smooth trajectory. Fitting it initialises `track`."""

    def __init__(self, samples: Array, track: Track, order: int) -> None:
        self.track, self.order = track, order
        knots = track.knots
        amplitudes = np.zeros(len(knots), complex)
        for _ in range(_FIT_ITERATIONS):
            carrier_phases = track.phases = track.angular_frequency * knots.times
            residuals = track.demodulate_residual(samples, np.array([order]), amplitudes[np.newaxis])
            self._observations, self._weights = amplitudes + residuals[0], knots.estimate_weights(residuals)[0]
            amplitudes, variation_log_evidence = fit_trajectory(self._observations, self._weights, knots.is_connected)
            self.magnitude = float(np.sqrt(np.mean(abs_squared(amplitudes)))) + 1e-100
            track.envelope = np.abs(amplitudes) / self.magnitude
            track.phases = carrier_phases + np.unwrap(np.angle(amplitudes)) / order
            track.update_frequency()
            amplitudes *= np.exp(1j * order * (carrier_phases - track.angular_frequency * knots.times))
        self.log_evidence = variation_log_evidence + compute_constant_log_evidence(
            self._observations, self._weights, knots.is_connected, self.magnitude**2
        )

    def compute_residual(self, samples: Array) -> Array:
        amplitudes = self.magnitude * self.track.envelope[np.newaxis].astype(complex)
        return self.track.compute_residual(samples, np.array([self.order]), amplitudes)

    def get_end_amplitudes(self) -> Array:
        """Return the amplitude, with the carrier's phase, at the start and at the stop of each piece."""
        track = self.track
        indices = np.column_stack([track.knots.piece_starts, track.knots.piece_stops - 1])
        return np.asarray(self.magnitude * track.envelope[indices] * np.exp(1j * self.order * track.phases[indices]))

    def find_coupling_changes(self) -> Array:
        """Return, for each edge, whether the magnitude changes there although the source stays on."""
        magnitudes = np.abs(self.get_end_amplitudes())
        smaller, larger = np.sort([magnitudes[:-1, 1], magnitudes[1:, 0]], axis=0)
        return np.pad((smaller > _MAX_OFF_RATIO * larger) & (smaller < _MIN_SPLICE_RATIO * larger), 1)

    def find_false_change_points(self, known: Array) -> Array:
        """Return the change points across which the amplitude is continuous, given the noise around them."""
        knots = self.track.knots
        starts, stops = knots.piece_starts[:, np.newaxis], knots.piece_stops[:, np.newaxis]
        offsets = np.arange(_STEP_KNOT_COUNT)
        means, variance = [], 0.0
        for indices, pieces in ((stops - 1 - offsets, slice(-1)), (starts + offsets, slice(1, None))):
            weights = self._weights.take(indices, mode="clip") * (offsets < stops - starts) + 1e-100
            means.append(np.average(self._observations.take(indices, mode="clip"), axis=1, weights=weights)[pieces])
            variance += 1 / weights.sum(axis=1)[pieces]
        # The means differ on a slope too, and the trajectory's ends are noisy, so both must show a step.
        ends = self.get_end_amplitudes()
        step_powers = np.minimum(abs_squared(means[1] - means[0]), abs_squared(ends[1:, 0] - ends[:-1, 1]))
        is_false = step_powers < _MIN_STEP_SNR * variance
        # A short piece would fit a transient too, so its magnitude must be a neighbour's, typical or zero.
        magnitudes = np.pad(np.abs(ends), ((1, 1), (0, 0)), constant_values=1e-100)
        ratios = magnitudes[1:-1] / (np.column_stack([magnitudes[:-2, 1], magnitudes[2:, 0]]) + 1e-100)
        is_plausible = (np.abs(ratios - 1) < _MAX_SHORT_DEVIATION) | (ratios < _MAX_OFF_RATIO)
        typical_magnitude = self.magnitude * np.average(self.track.envelope, weights=self.track.envelope**2 + 1e-100)
        is_plausible |= np.abs(np.abs(ends) - typical_magnitude) < _MAX_SHORT_DEVIATION * typical_magnitude
        is_transient = (knots.piece_stops - knots.piece_starts <= _MAX_SHORT_KNOT_COUNT) & ~is_plausible.any(axis=1)
        edges = knots.times[knots.piece_starts]
        is_known = np.isin(edges, known)
        is_false |= is_transient[1:] | (is_transient & is_known)[:-1]  # its other end may be a true jump
        return np.asarray(edges[1:][is_false & ~is_known[1:]])

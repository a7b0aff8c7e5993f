"""The phase and the envelope of one source, from all its harmonics in one signal."""

import numpy as np

from widrow.tasks.cancellation.hum.knots import Knots
from widrow.tasks.cancellation.hum.smoothing import fit_trajectory
from widrow.tasks.cancellation.spectra import abs_squared
from widrow.validation import Array

_MIN_ORDER_COUNT = 4  # in the first joint step; each further step doubles it, as the phase becomes more precise
_FINAL_ITERATIONS = 3
_MIN_GAIN_SNR = 4.0  # a harmonic's squared gain over the variance of its estimate
_STEADY_QUANTILES = (0.1, 0.9)
_MIN_STEADY_RATIO = 0.5  # of those quantiles of the envelope
_MIN_STEADY_ENERGY_FRACTION = 0.85  # the envelope of Gaussian noise has 0.79
_MAX_IMAGE_BEAT_CYCLES = 0.06  # between two knots; a faster beat is smoothed out
_LISTED_POINT_COUNT = 128
_MIN_KNOT_SNR = 0.5  # of a weak piece in which the source is on
_MIN_ENVELOPE_POWER = 1e-2  # damps the phase's step where there is no hum


class Track:
    """The envelope, of about unit mean square, and the fundamental's phase in radians, at each knot."""

    def __init__(self, knots: Knots, frequency: float) -> None:
        """`frequency` is the fundamental's first estimate, in cycles per sample."""
        self.knots = knots
        self.angular_frequency = 2 * np.pi * frequency
        self.phases = self.angular_frequency * knots.times
        self.envelope = np.ones(len(knots))

    @property
    def angular_frequencies(self) -> Array:
        """The slope of the phase between each two knots."""
        return np.asarray(np.diff(self.phases) / np.maximum(self.knots.lengths, 1))

    @property
    def interval_energies(self) -> Array:
        """The energy of the envelope between each two knots."""
        magnitudes = np.minimum(self.envelope[:-1], self.envelope[1:]).clip(0)
        return np.asarray(magnitudes**2 * self.knots.lengths * self.knots.is_connected)

    @property
    def is_steady_while_on(self) -> bool:
        """Whether the envelope varies little within each piece, unlike that of narrowband noise."""
        knots = self.knots
        sums = np.add.reduceat(knots.supports * self.envelope, knots.piece_starts)
        steady_energy = np.sum(sums**2 / (np.add.reduceat(knots.supports, knots.piece_starts) + 1e-100))
        return bool(steady_energy > _MIN_STEADY_ENERGY_FRACTION * knots.supports @ self.envelope**2)

    @property
    def mean_angular_frequency(self) -> float:
        return float(np.average(self.angular_frequencies, weights=self.interval_energies + 1e-100))

    def list_angular_frequencies(self) -> list[tuple[int, float]]:
        """Return (sample index, angular frequency) at evenly spaced times at which the source is on."""
        energies = self.interval_energies
        indices = np.flatnonzero(energies > _MIN_ENVELOPE_POWER * energies.mean())
        indices = indices[:: len(indices) // _LISTED_POINT_COUNT + 1]
        return list(zip(self.knots.times[indices].tolist(), self.angular_frequencies[indices].tolist(), strict=True))

    @property
    def is_steady(self) -> bool:
        low, high = np.quantile(self.envelope, _STEADY_QUANTILES, weights=self.knots.supports, method="inverted_cdf")
        return bool(low > _MIN_STEADY_RATIO * high)

    def find_image_overlaps(self, orders: Array) -> Array:
        """Return, for each order, whether it is so near to half the sampling rate that it overlaps its image."""
        beat_cycles = (orders * self.angular_frequency / np.pi + 0.5) % 1 - 0.5
        return np.asarray(np.abs(beat_cycles) * self.knots.lengths.max() < _MAX_IMAGE_BEAT_CYCLES)

    def demodulate(self, rows: Array, orders: Array, *, is_local: bool = False) -> Array:
        """Return amplitudes of shape (orders, knots, rows), which are averaged over all knots unless `is_local`."""
        amplitudes = self.knots.demodulate(rows, self.phases, orders, self.angular_frequency)
        # The image would double a correction.
        for index in np.flatnonzero(self.find_image_overlaps(orders)):
            amplitudes[index] /= 2 if is_local else 1 + abs(np.exp(2j * orders[index] * self.phases).mean())
        return amplitudes

    def subtract(self, rows: Array, orders: Array, amplitudes: Array) -> None:
        self.knots.subtract(rows, self.phases, orders, amplitudes)

    def compute_residual(self, samples: Array, orders: Array, amplitudes: Array) -> Array:
        """Return `samples` without the harmonics with `amplitudes`, of shape (orders, knots)."""
        residual = samples.copy()
        self.subtract(residual[np.newaxis], orders, amplitudes[..., np.newaxis])
        return residual

    def demodulate_residual(self, samples: Array, orders: Array, amplitudes: Array) -> Array:
        residual = self.compute_residual(samples, orders, amplitudes)
        return self.demodulate(residual[np.newaxis], orders, is_local=True)[..., 0]

    def update_frequency(self) -> None:
        if (energies := self.interval_energies).any():
            median = np.quantile(self.angular_frequencies, 0.5, weights=energies, method="inverted_cdf")
            self.angular_frequency = float(median)

    def refine(self, samples: Array, orders: Array, gains: Array, is_aliased: Array) -> Array:
        """Refine the track and `gains`, in place, by Gauss-Newton steps. Return the weights of the knots.

        Aliased harmonics do not inform the track. A gain that noise would explain becomes zero.
        """
        count = max(_MIN_ORDER_COUNT, int(np.flatnonzero(gains)[-1]) + 1)
        while count < len(orders):
            self._step(samples, orders[:count], gains[:count], is_aliased[:count])
            count *= 2
        for _ in range(_FINAL_ITERATIONS):
            weights = self._step(samples, orders, gains, is_aliased)
        return weights

    def _step(self, samples: Array, orders: Array, gains: Array, is_aliased: Array) -> Array:
        knots, envelope = self.knots, self.envelope
        amplitudes = np.outer(gains, envelope)
        residuals = self.demodulate_residual(samples, orders, amplitudes)
        weights = knots.estimate_weights(residuals, np.abs(gains)[:, np.newaxis])
        weighted = weights * (amplitudes + residuals)
        gain_precisions = weights @ envelope**2 + 1e-300
        gains[:] = weighted @ envelope / gain_precisions
        gains *= 1 - _MIN_GAIN_SNR / np.maximum(abs_squared(gains) * gain_precisions, _MIN_GAIN_SNR)
        if not (tracked_gains := gains * ~is_aliased).any():
            return weights
        # Each of the two real parameters has half of the noise power.
        envelope_precisions = 2 * abs_squared(tracked_gains) @ weights + 1e-300
        phase_precisions = 2 * abs_squared(orders * tracked_gains) @ weights + 1e-300
        phase_gradients = 2 * ((orders * tracked_gains.conj()) @ weighted).imag * envelope
        carrier_phases = self.angular_frequency * knots.times
        phases = self.phases + phase_gradients / (phase_precisions * (envelope**2 + _MIN_ENVELOPE_POWER))
        deviations = fit_trajectory(phases - carrier_phases, phase_precisions * envelope**2, knots.is_connected)
        self.phases = carrier_phases + deviations.values.real
        envelope = 2 * (tracked_gains.conj() @ weighted).real / envelope_precisions
        self.envelope = fit_trajectory(envelope, envelope_precisions, knots.is_connected).values.real
        self._silence_pieces(envelope_precisions)
        self.update_frequency()
        return weights

    def _silence_pieces(self, precisions: Array) -> None:
        """Set the envelope to zero in the pieces in which the source is off."""
        knots = self.knots
        totals = np.add.reduceat(precisions, knots.piece_starts)
        means = np.add.reduceat(precisions * np.abs(self.envelope), knots.piece_starts) / totals
        snrs = means**2 * totals / (knots.piece_stops - knots.piece_starts)
        is_off = (means**2 < _MIN_ENVELOPE_POWER) & (snrs < _MIN_KNOT_SNR)
        self.envelope[np.repeat(is_off, knots.piece_stops - knots.piece_starts)] = 0

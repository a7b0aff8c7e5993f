"""Complex demodulation on a grid of knots, between which every amplitude and phase is interpolated linearly."""

import math

import numpy as np
from scipy import ndimage

from widrow.kernels.jit import inline, kernel, vectorized
from widrow.tasks.cancellation.spectra import abs_squared
from widrow.validation import Array

_HIGHPASS_KNOT_COUNT = 21  # the length of the moving average that separates a line from the noise around it
_LOCAL_KNOT_COUNT = 3  # over which the noise power is averaged
_MIN_POOLED_ORDER_COUNT = 20  # with this many harmonics, neighbouring ones are averaged too
_FLOOR_QUANTILE = 0.05  # of the local noise power
_FLOOR_FACTOR = 2.0  # times that quantile, added to the local power
_MIN_NOISE_POWER = 1e-24  # for signals of unit variance
_CORRELATION_FACTOR = 1.875  # about this many knots carry the information of one, since they share samples


class Knots:
    """The knots of one source. A change point has two, one for each side."""

    def __init__(self, edges: Array, spacing: float, is_valid: Array, is_gradual: Array | bool = False) -> None:
        """`edges` are the change points, with 0 and the sample count. `spacing` is in samples.

        The two knots of an edge that `is_gradual` are one spacing apart; those of any other coincide.
        """
        lengths = np.diff(edges)
        margins = np.minimum(spacing / 2, np.minimum(np.append(0, lengths), np.append(lengths, 0)) / 3) * is_gradual
        pieces = [
            np.linspace(start, stop, max(round((stop - start) / spacing), 1) + 1)
            for start, stop in zip((edges + margins)[:-1], (edges - margins)[1:], strict=True)
        ]
        self.times = np.rint(np.concatenate(pieces)).astype(np.int64)
        self.lengths = np.diff(self.times)
        self.piece_stops = np.cumsum([len(piece) for piece in pieces])
        self.piece_starts = np.append(0, self.piece_stops[:-1])
        self.is_connected = ~np.isin(np.arange(1, len(self.times)), self.piece_starts)
        self.sample_weights = (is_valid & np.roll(is_valid, 1)).astype(float)  # of the first differences
        self.sample_weights[edges[:-1]] = 0
        self.supports = np.zeros(len(self.times))  # the weighted number of samples at each knot
        _sum_supports(self.sample_weights, self.times, self.supports)

    def __len__(self) -> int:
        return len(self.times)

    def demodulate(self, rows: Array, phases: Array, orders: Array, angular_frequency: float) -> Array:
        """Return the amplitudes in `rows` at each multiple `orders` of `phases`, of shape (orders, knots, rows).

        Neighbouring knots and harmonics leak into each other, so the result is exact only where it is zero. Callers
        therefore demodulate a residual, and add the amplitudes that they subtracted.
        """
        amplitudes = np.zeros((len(orders), len(self), len(rows)), complex)
        factors = 2 / (1 - np.exp(-1j * orders * angular_frequency))
        _project(rows, self.sample_weights, self.times, phases, orders, factors, self.supports, amplitudes)
        return amplitudes

    def subtract(self, rows: Array, phases: Array, orders: Array, amplitudes: Array) -> None:
        """Subtract from `rows` the harmonics with `amplitudes`, of shape (orders, knots, rows)."""
        _subtract_harmonics(rows, self.times, phases, orders, np.ascontiguousarray(amplitudes))

    def compute_noise(self, residuals: Array, max_magnitudes: Array | float = math.inf) -> Array:
        """Return the demodulated `residuals` less their slow part, which is hum up to `max_magnitudes`."""
        slow = np.empty_like(residuals)
        for piece in map(slice, self.piece_starts, self.piece_stops, strict=True):
            ndimage.uniform_filter1d(residuals[:, piece], _HIGHPASS_KNOT_COUNT, axis=1, output=slow[:, piece])
        if np.ndim(max_magnitudes):
            slow *= np.minimum(max_magnitudes / (np.abs(slow) + _MIN_NOISE_POWER), 1)
        return np.subtract(residuals, slow, out=slow)

    def compute_weights(self, noise_powers: Array) -> Array:
        """Return the precision of each knot, from `noise_powers` of shape (orders, knots).

        The floor gives the weights of a Student's t model, so that heartbeats, words and notes count for little.
        """
        densities = noise_powers * self.supports
        size = (3 if len(densities) >= _MIN_POOLED_ORDER_COUNT else 1, _LOCAL_KNOT_COUNT)
        local = np.maximum(ndimage.uniform_filter(densities, size), _MIN_NOISE_POWER)
        floors = np.quantile(local[:, self.supports >= self.supports.mean() / 2], _FLOOR_QUANTILE, axis=1)
        return np.asarray(self.supports / (_CORRELATION_FACTOR * (local + _FLOOR_FACTOR * floors[:, np.newaxis])))

    def estimate_weights(self, residuals: Array, max_magnitudes: Array | float = math.inf) -> Array:
        """Return the precisions, of shape (orders, knots), of the demodulated `residuals` of one signal."""
        return self.compute_weights(abs_squared(self.compute_noise(residuals, max_magnitudes)))


@kernel
def _sum_supports(sample_weights: Array, times: Array, supports: Array) -> None:
    for knot in range(len(times) - 1):
        for time in range(times[knot], times[knot + 1]):
            fraction = (time - times[knot]) / (times[knot + 1] - times[knot])
            supports[knot] += sample_weights[time] * (1 - fraction)
            supports[knot + 1] += sample_weights[time] * fraction


# The rows of an interval's basis: the fundamental's phasor, the current harmonic's, and a ramp from 0 to 1.
_STEP_REAL, _STEP_IMAG, _REAL, _IMAG, _RAMP = range(5)


@inline
def _start_basis(basis: Array, length: int, start_phase: float, stop_phase: float) -> None:
    """Set `basis` to the harmonic of order 0."""
    step = (stop_phase - start_phase) / max(length, 1)
    phasor, rotation = complex(math.cos(start_phase), math.sin(start_phase)), complex(math.cos(step), math.sin(step))
    for n in range(length):
        basis[_STEP_REAL, n], basis[_STEP_IMAG, n] = phasor.real, phasor.imag
        basis[_REAL, n], basis[_IMAG, n], basis[_RAMP, n] = 1, 0, n / length
        phasor *= rotation


@vectorized
def _raise_order(basis: Array, length: int, count: int) -> None:
    step_real, step_imag, real, imag = basis[_STEP_REAL], basis[_STEP_IMAG], basis[_REAL], basis[_IMAG]
    for _ in range(count):
        for n in range(length):
            product_real = real[n] * step_real[n] - imag[n] * step_imag[n]
            imag[n] = real[n] * step_imag[n] + imag[n] * step_real[n]
            real[n] = product_real


@kernel
def _project(
    rows: Array,
    sample_weights: Array,
    times: Array,
    phases: Array,
    orders: Array,
    factors: Array,
    supports: Array,
    amplitudes: Array,
) -> None:
    """Correlate the first difference of each row, which has no drift, with each harmonic under each knot's triangle."""
    max_length = np.diff(times).max()
    basis, differences = np.empty((5, max_length)), np.zeros((len(rows), max_length))
    for knot in range(len(times) - 1):
        start, length = times[knot], times[knot + 1] - times[knot]
        _start_basis(basis, length, phases[knot], phases[knot + 1])
        for row in range(len(rows)):
            for n in range(0 if start else 1, length):
                time = np.uint64(start + n)
                differences[row, np.uint64(n)] = sample_weights[time] * (
                    rows[row, time] - rows[row, time - np.uint64(1)]
                )
        for index in range(len(orders)):
            _raise_order(basis, length, orders[index] - (orders[index - 1] if index else 0))
            left_factor = factors[index] * (1 / max(supports[knot], 1))
            right_factor = factors[index] * (1 / max(supports[knot + 1], 1))
            for row in range(len(rows)):
                real = imag = ramp_real = ramp_imag = 0.0
                for n in range(length):
                    ramped = differences[row, n] * basis[_RAMP, n]
                    real += differences[row, n] * basis[_REAL, n]
                    imag -= differences[row, n] * basis[_IMAG, n]
                    ramp_real += ramped * basis[_REAL, n]
                    ramp_imag -= ramped * basis[_IMAG, n]
                amplitudes[index, knot, row] += left_factor * complex(real - ramp_real, imag - ramp_imag)
                amplitudes[index, knot + 1, row] += right_factor * complex(ramp_real, ramp_imag)


@kernel
def _subtract_harmonics(rows: Array, times: Array, phases: Array, orders: Array, amplitudes: Array) -> None:
    basis = np.empty((5, np.diff(times).max()))
    for knot in range(len(times) - 1):
        start, length = times[knot], times[knot + 1] - times[knot]
        _start_basis(basis, length, phases[knot], phases[knot + 1])
        for index in range(len(orders)):
            _raise_order(basis, length, orders[index] - (orders[index - 1] if index else 0))
            for row in range(len(rows)):
                left = amplitudes[index, knot, row]
                slope = amplitudes[index, knot + 1, row] - left
                for n in range(length):
                    real, imag = left.real + slope.real * basis[_RAMP, n], left.imag + slope.imag * basis[_RAMP, n]
                    rows[row, np.uint64(start + n)] -= real * basis[_REAL, n] - imag * basis[_IMAG, n]

"""Which harmonics of a source can be told from each other, and from the signal of interest."""

from collections.abc import Sequence

import numpy as np

from widrow.tasks.cancellation.hum.track import Track
from widrow.tasks.cancellation.mains import MAX_EVOKED_FREQUENCY_HZ, fold_frequency, get_harmonic_orders
from widrow.validation import Array

_MIN_SEPARATION_FRACTION = 0.02  # of the fundamental; nearer lines can be separated only by how their phases drift
_INTERFERING_ORDERS = (1, 2, 3)  # of another source
_MAX_COHERENCE = 0.5


def select_orders(
    track: Track, pilot_order: int, nominal: float, fs: float, other_frequencies: Sequence[float]
) -> tuple[Array, Array]:
    """Return the orders to fit, and whether each is aliased; the pilot never counts as aliased.

    `other_frequencies` are the fundamentals of other sources in the signal, in Hz.
    """
    frequency = track.angular_frequency * fs / (2 * np.pi)
    orders = np.union1d(get_harmonic_orders(frequency, fs), [pilot_order]).astype(np.int64)
    other_lines = fold_frequency(np.outer(other_frequencies, _INTERFERING_ORDERS).ravel(), fs)
    distances = np.abs(fold_frequency(orders * frequency, fs)[:, np.newaxis] - other_lines)
    orders = orders[(orders == pilot_order) | (distances > _MIN_SEPARATION_FRACTION * frequency).all(axis=1)]
    is_aliased = ((orders + _MIN_SEPARATION_FRACTION) * frequency > fs / 2) & (orders != pilot_order)
    is_selected = ~is_aliased
    is_selected[is_aliased] = [_is_distinct(track, order, nominal, fs) for order in orders[is_aliased]]
    return orders[is_selected], is_aliased[is_selected]


def _is_distinct(track: Track, order: int, nominal: float, fs: float) -> bool:
    """Return whether the phase of an aliased harmonic differs from that of every line it could be mistaken for."""
    frequency = track.angular_frequency * fs / (2 * np.pi)
    # Harmonics j and k coincide if k - j or k + j times the frequency is a multiple of fs.
    multiples = np.arange(1, 2 * order)
    multiples = multiples[fold_frequency(multiples * frequency, fs) < _MIN_SEPARATION_FRACTION * frequency]
    if len(multiples) > 1:  # a third line at one frequency would only fit the errors of the other two
        return False
    phase_differences = [multiple * track.phases for multiple in multiples]
    if fold_frequency(order * frequency, fs) < MAX_EVOKED_FREQUENCY_HZ:
        phase_differences.append(order * (track.phases - 2 * np.pi * nominal / fs * track.knots.times))
    weights = track.envelope**2 * track.knots.supports
    return all(abs(weights @ np.exp(1j * phases)) < _MAX_COHERENCE * weights.sum() for phases in phase_differences)

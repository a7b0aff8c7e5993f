"""The live hum stage, and its saved state."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from widrow.model_state import Fields, restore_array, validate_array, validate_finite_array, validate_index
from widrow.tasks.cancellation.engine import Hum
from widrow.tasks.cancellation.live_hum.loop import get_update_interval, process_chunk
from widrow.tasks.cancellation.live_hum.state import INITIAL_PREDICTOR, MAIN, HumConfig, HumState, create_state
from widrow.tasks.cancellation.mains import MAX_EVOKED_FREQUENCY_HZ, fold_frequency
from widrow.validation import Array, validate_real

_MAX_ORDER = 14
_MAX_ALIASED_ORDER = 7
_MIN_REPORTED_ENERGY_FRACTION = 1e-3  # of the strongest line's energy
_MIN_SAMPLES_PER_CYCLE = 2.4  # of the highest line, after averaging
_MIN_STEPS_PER_SECOND = 2000
_MAX_INDEPENDENT_STEPS_PER_SECOND = 250  # faster steps of a real signal stay correlated after whitening
_MAX_ELEMENTS_PER_CALL = 2**18  # Ctrl-C is handled only between kernel calls


def _make_config(nominal_frequencies: Sequence[float], fs: float) -> HumConfig:
    fundamentals = [(source, 1) for source in range(len(nominal_frequencies))]
    used_frequencies = {round(fold_frequency(nominal, fs)) for nominal in nominal_frequencies}
    harmonics = []
    for order in range(2, _MAX_ORDER + 1):
        for source, nominal in enumerate(nominal_frequencies):
            alias = fold_frequency(order * nominal, fs)
            is_safe_alias = order <= _MAX_ALIASED_ORDER and alias > MAX_EVOKED_FREQUENCY_HZ
            if (order * nominal <= fs / 2 or is_safe_alias) and round(alias) not in used_frequencies:
                used_frequencies.add(round(alias))  # lines that coincide need one oscillator
                harmonics.append((source, order))
    sources, orders = np.array(sorted(fundamentals + harmonics)).T.copy()
    frequencies = np.array(nominal_frequencies, float)
    min_rate = max(_MIN_STEPS_PER_SECOND, _MIN_SAMPLES_PER_CYCLE * (orders * frequencies[sources]).max())
    block_size = max(int(fs / min_rate), 1)
    independence = min(_MAX_INDEPENDENT_STEPS_PER_SECOND * block_size / fs, 1.0)
    delays = np.exp(-1j * math.tau * orders * frequencies[sources] * block_size / fs)
    noise_gains = np.abs((1 - delays) * (1 - INITIAL_PREDICTOR * delays)) ** -2
    return HumConfig(
        sources, orders, math.tau * frequencies / fs, block_size, fs / block_size, independence, noise_gains
    )


class HumTracker:
    """Cancels the hum of all sources. The channels share the oscillators, and contribute to one frequency estimate."""

    def __init__(self, channel_count: int, fs: float, nominal_frequencies: Sequence[float]) -> None:
        self.frozen = False
        self._nominal_frequencies, self._radians_to_hz = nominal_frequencies, fs / math.tau
        self._config = _make_config(nominal_frequencies, fs)
        self._state = create_state(self._config, channel_count)

    def process(self, primary: Array) -> Array:
        primary = np.require(primary, float, ["C", "W"])
        cleaned = np.empty_like(primary)
        chunk_length = max(_MAX_ELEMENTS_PER_CALL // primary.shape[1], 1)
        for start in range(0, len(primary), chunk_length):
            rows = slice(start, start + chunk_length)
            process_chunk(self._config, self._state, primary[rows], self.frozen, cleaned[rows])
        return cleaned

    def get_hums(self) -> list[list[Hum]]:
        """Return the sources that have been removed from each channel."""
        config, hums = self._config, []
        for energies in self._state.energies:
            is_removed = energies > _MIN_REPORTED_ENERGY_FRACTION * energies.max()
            hums.append(
                [
                    Hum(self._get_frequency(source), tuple(config.orders[mask].tolist()), energies[mask].sum(), nominal)
                    for source, nominal in enumerate(self._nominal_frequencies)
                    if (mask := is_removed & (config.sources == source)).any()
                ]
            )
        return hums

    def _get_frequency(self, source: int) -> float:
        return float(self._state.frequencies[source] * self._radians_to_hz)

    def get_fitted_state(self) -> list[Fields]:
        """Return each source's complex amplitudes at the next sample, of shape (channels, harmonics)."""
        config, state = self._config, self._state
        phases = (state.phases + state.frequencies * state.position)[config.sources] * config.orders
        amplitudes = state.output_weights.view(complex).conj() * np.exp(1j * phases)
        return [
            {
                "frequency": self._get_frequency(source),
                "harmonics": config.orders[config.sources == source],
                "amplitudes": amplitudes[:, config.sources == source],
                "energies": state.energies[:, config.sources == source],
            }
            for source in range(len(state.phases))
        ]

    def warm_start(self, fitted_state: list[Fields]) -> None:
        """Continue from what `get_fitted_state` returned."""
        config, state = self._config, self._state
        for source, (fields, nominal) in enumerate(zip(fitted_state, self._nominal_frequencies, strict=True)):
            frequency = validate_real("hum frequency", fields["frequency"], nominal / 2, 2 * nominal)
            state.frequencies[source] = frequency / self._radians_to_hz
            harmonics = validate_array("harmonics", fields["harmonics"], (None,), "i")
            shape = (len(state.scalars), len(harmonics))
            # The saved harmonics may differ from these.
            selection = (harmonics[:, np.newaxis] == config.orders) & (config.sources == source)
            amplitudes = validate_finite_array("amplitudes", fields["amplitudes"], shape, "fc") @ selection
            state.output_weights[:] += amplitudes.astype(complex).conj().view(float)
            state.energies[:] += validate_finite_array("energies", fields["energies"], shape) @ selection
        state.weights[:, MAIN] = state.previous_weights[:] = state.output_weights
        state.peak_powers[:] = np.abs(state.output_weights.view(complex)) ** 2

    def export_checkpoint(self) -> list[Any]:
        """Return a copy of the internal state."""
        return [array.copy() for array in self._state]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        """Validate and load what `export_checkpoint` returned."""
        for name, target, values in zip(HumState._fields, self._state, checkpoint, strict=True):
            restore_array(name, target, values)
        validate_index("position in the period", self._state.position[0], get_update_interval(self._config))

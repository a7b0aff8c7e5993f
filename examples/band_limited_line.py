"""Find the maximum symbol rate of a band-limited line with and without an equaliser, at the same error rate.

    python examples/band_limited_line.py                 a simulated line
    python examples/band_limited_line.py backplane.s4p   a measured pair, from ports 1 and 3 to ports 2 and 4

The rate of fixed-amplitude binary symbols is raised until the error rate exceeds 1e-3. The receiver noise is white,
so its power grows with the symbol rate. The receiver without an equaliser uses its best sampling instant.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from scipy import fft, signal

import widrow

SYMBOL_COUNT = 20_000
TRAINING_SYMBOL_COUNT = 1000
OVERSAMPLING_FACTOR = 8  # simulated samples per symbol
FEEDBACK_TAP_COUNT = 12
RATE_TOLERANCE_RATIO = 1.02  # the search stops at this resolution
MAX_ERROR_RATE = 1e-3
SNRS_DB = 30, 50  # at the minimum symbol rate, for a lossless line

FrequencyResponse = Callable[[np.ndarray], np.ndarray]  # from frequencies in Hz to gains


def compute_butterworth_response(frequencies: np.ndarray) -> np.ndarray:
    """Return the response of a Butterworth low-pass filter of order 2, 3 dB down at 3 kHz."""
    return signal.freqs(*signal.butter(2, 3000, analog=True), frequencies)[1]


def read_touchstone_response(path: Path) -> FrequencyResponse:
    """Return the differential response (SDD21) from a four-port Touchstone file."""
    lines = [line.partition("!")[0].lower() for line in path.read_text(encoding="latin-1").splitlines()]
    options = next(line for line in lines if line.startswith("#")).split()
    table = np.array(" ".join(line for line in lines if not line.startswith("#")).split(), float).reshape(-1, 33)
    measured_frequencies = table[:, 0] * {"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}[options[1]]
    first_values, second_values = table[:, 1::2], table[:, 2::2]
    magnitudes = 10 ** (first_values / 20) if "db" in options else first_values
    s_parameters = (
        first_values + 1j * second_values if "ri" in options else magnitudes * np.exp(1j * np.radians(second_values))
    ).reshape(-1, 4, 4)
    gains = (s_parameters[:, 1, 0] - s_parameters[:, 1, 2] - s_parameters[:, 3, 0] + s_parameters[:, 3, 2]) / 2
    phases = np.unwrap(np.angle(gains))
    phases -= (
        measured_frequencies * np.polyfit(measured_frequencies[:100], phases[:100], 1)[0]
    )  # remove the propagation delay
    phases -= 2 * np.pi * np.round(phases[0] / (2 * np.pi))
    return lambda frequencies: (
        np.interp(frequencies, measured_frequencies, np.abs(gains), right=0)
        * np.exp(1j * np.interp(frequencies, measured_frequencies, phases))
    )


def simulate_transmission(
    channel_response: FrequencyResponse, symbol_rate: float, noise_std: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the symbols, and the oversampled line output averaged over the preceding half symbol."""
    rng = np.random.default_rng(0)
    transmitted = rng.choice([-1.0, 1.0], SYMBOL_COUNT)
    waveform = np.pad(transmitted, 100).repeat(OVERSAMPLING_FACTOR)
    waveform = fft.irfft(
        fft.rfft(waveform) * channel_response(fft.rfftfreq(len(waveform), 1 / (OVERSAMPLING_FACTOR * symbol_rate)))
    )
    waveform += noise_std * np.sqrt(OVERSAMPLING_FACTOR) * rng.standard_normal(len(waveform))
    return transmitted, signal.lfilter(np.ones(OVERSAMPLING_FACTOR // 2) / (OVERSAMPLING_FACTOR // 2), 1, waveform)


def compute_unequalized_error_rate(transmitted: np.ndarray, waveform: np.ndarray) -> float:
    """Return the lowest error rate of a sign slicer, over sampling instants and full- or half-symbol averaging."""
    sampling_offsets = range(98 * OVERSAMPLING_FACTOR, 110 * OVERSAMPLING_FACTOR)
    waveforms = waveform, waveform + np.roll(waveform, OVERSAMPLING_FACTOR // 2)
    return min(
        np.mean(np.sign(candidate[offset::OVERSAMPLING_FACTOR][:SYMBOL_COUNT]) != transmitted)
        for candidate in waveforms
        for offset in sampling_offsets
    )


def make_equalized_receiver(feedback_taps: int) -> Callable[[np.ndarray, np.ndarray], float]:
    def compute_error_rate(transmitted: np.ndarray, waveform: np.ndarray) -> float:
        result = widrow.equalize(
            waveform[:: OVERSAMPLING_FACTOR // 2],
            "bpsk",
            transmitted[:TRAINING_SYMBOL_COUNT],
            2,
            feedback=feedback_taps,
        )
        # Like the sign slicer above, decide every symbol; `symbols` is NaN where the decisions are doubtful.
        decisions = np.sign(result.soft[TRAINING_SYMBOL_COUNT:SYMBOL_COUNT])
        return np.mean(decisions != transmitted[TRAINING_SYMBOL_COUNT:])

    return compute_error_rate


def find_max_symbol_rate(
    channel_response: FrequencyResponse,
    min_symbol_rate: float,
    snr_db: float,
    compute_error_rate: Callable[[np.ndarray, np.ndarray], float],
) -> float:
    """Return the highest symbol rate with an error rate of at most MAX_ERROR_RATE, to within 2 %."""

    def is_reliable(symbol_rate: float) -> bool:
        return (
            compute_error_rate(
                *simulate_transmission(
                    channel_response, symbol_rate, np.sqrt(symbol_rate / min_symbol_rate) * 10 ** (-snr_db / 20)
                )
            )
            <= MAX_ERROR_RATE
        )

    reliable_rate = min_symbol_rate
    step_ratio = 2.0
    while step_ratio > RATE_TOLERANCE_RATIO:
        if is_reliable(reliable_rate * step_ratio):
            reliable_rate *= step_ratio
        else:
            step_ratio = np.sqrt(step_ratio)
    return reliable_rate


if __name__ == "__main__":
    channel_response, min_symbol_rate = (
        (read_touchstone_response(Path(sys.argv[1])), 1e9) if sys.argv[1:] else (compute_butterworth_response, 3e3)
    )
    receivers = {
        "no equaliser": compute_unequalized_error_rate,
        "linear": make_equalized_receiver(0),
        "decision feedback": make_equalized_receiver(FEEDBACK_TAP_COUNT),
    }
    for snr_db in SNRS_DB:
        print(f"SNR {snr_db} dB at {min_symbol_rate:.3g} symbols per second")
        rates = {
            name: find_max_symbol_rate(channel_response, min_symbol_rate, snr_db, compute_error_rate)
            for name, compute_error_rate in receivers.items()
        }
        for name, symbol_rate in rates.items():
            ratio = symbol_rate / rates["no equaliser"]
            print(f"{name:>19}: {symbol_rate:9.3g} symbols per second, {ratio:.1f} times")

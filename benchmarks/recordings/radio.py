"""Radio: a full-duplex transceiver, a power amplifier, and telemetry from satellites."""

import binascii
from functools import partial

import numpy as np
import soundfile
from identification import build_memory_polynomial
from job import Job, format_power_ratio, format_probe_gain, get_path
from scipy import io, ndimage, signal

import widrow

SAMPLES_PER_SYMBOL = 4
HDLC_FLAG = "01111110"
MIN_FRAME_BITS = 136
CRC_RESIDUE = 0x1D0F  # of CRC-CCITT over a frame and its complemented check sequence


def make_full_duplex_job() -> Job:
    """The probe is a remote QPSK signal, 35 dB below the self-interference."""
    record = io.loadmat(next(get_path("full_duplex").glob("*.mat")))
    x, received = record["txSamples"].ravel(), record["analogResidual"].ravel()
    received = received - received.mean()
    probe = 10 ** (-35 / 20) * received.std() * 1j ** np.random.default_rng(0).integers(4, size=len(x))

    def subtract_polynomial(samples: np.ndarray) -> np.ndarray:
        """Fit all odd terms up to the seventh order, with 13 taps each (Balatsoukas-Stimming, SPAWC 2018)."""
        u = x / x.std()
        terms = [u**power * u.conj() ** (order - power) for order in range(1, 8, 2) for power in range(order + 1)]
        regressors = widrow.lag(np.column_stack(terms), delays=range(7, 20)).reshape(len(u), -1)
        adjoint = regressors[30:].conj().T
        return samples - regressors @ np.linalg.solve(adjoint @ regressors[30:], adjoint @ samples[30:])

    return Job(
        "Full-duplex radio",
        "polynomial canceller",
        received,
        lambda samples: widrow.cancel(samples, x).cleaned,
        subtract_polynomial,
        lambda cleaned: format_power_ratio(received[30:-30], cleaned[30:-30]),
        partial(format_probe_gain, received, probe),
    )


def make_amplifier_job() -> Job:
    """Removal is the fraction of the output that the model predicts on the test set."""
    directory = next(get_path("amplifiers").rglob("train_input.csv")).parent
    x, d, x_test, d_test = (
        np.loadtxt(directory / f"{part}_{name}.csv", delimiter=",", skiprows=1).view(complex).ravel()
        for part in ("train", "test")
        for name in ("input", "output")
    )

    def run_memory_polynomial(samples: np.ndarray) -> np.ndarray:
        return build_memory_polynomial(x_test) @ np.linalg.lstsq(build_memory_polynomial(x)[50:-50], samples[50:-50])[0]

    return Job(
        "Model of a power amplifier",
        "memory polynomial",
        d,
        lambda samples: widrow.identify(x, samples, nonlinear=True).apply(x_test),
        run_memory_polynomial,
        lambda output: format_power_ratio(d_test[50:-50], (d_test - output)[50:-50]),
    )


def read_baseband(path) -> np.ndarray:
    """Return a recording of BPSK at SAMPLES_PER_SYMBOL, with its mean carrier frequency removed."""
    audio, fs = soundfile.read(path)
    baud, carrier_hz = (1200, 1500) if path.stem == "pwsat2" else (9600, 12_000)
    mixed = signal.hilbert(audio) * np.exp(-2j * np.pi * carrier_hz * np.arange(len(audio)) / fs)
    samples = signal.resample_poly(mixed, SAMPLES_PER_SYMBOL * baud, fs)
    frequencies, powers = signal.periodogram(samples**2, detrend=False, return_onesided=False)
    return samples * np.exp(-1j * np.pi * frequencies[powers.argmax()] * np.arange(len(samples)))


def demodulate_feedforward(samples: np.ndarray) -> np.ndarray:
    """Return soft symbols, with timing from the squared envelope (Oerder and Meyr) and the carrier from the square."""
    filtered = signal.convolve(samples, signal.firwin(8 * SAMPLES_PER_SYMBOL + 1, 0.28), "same")
    symbol_times = np.arange(len(samples)) / SAMPLES_PER_SYMBOL
    clock_line = np.abs(filtered) ** 2 * np.exp(-2j * np.pi * symbol_times)
    clock = symbol_times + np.unwrap(np.angle(ndimage.uniform_filter1d(clock_line, 1000))) / (2 * np.pi)
    symbols = np.interp(np.arange(clock[-1]), np.maximum.accumulate(clock), filtered)
    return symbols / np.exp(0.5j * np.unwrap(np.angle(ndimage.gaussian_filter1d(symbols**2, 8))))


def count_frames(soft_symbols: np.ndarray) -> int:
    """Return the number of distinct AX.25 frames with a valid checksum, whether G3RUH-scrambled or not."""
    bits = ~np.diff(np.nan_to_num(soft_symbols.real) > 0)  # NRZI
    frames = set()
    for stream in bits, bits[17:] ^ bits[5:-12] ^ bits[:-17]:
        fields = (stream + np.uint8(ord("0"))).tobytes().decode().split(HDLC_FLAG)
        frames |= {field.replace("111110", "11111") for field in fields}
    octets = [int(frame, 2).to_bytes(len(frame) // 8) for frame in frames if frame and len(frame) % 8 == 0]
    return sum(8 * len(each) >= MIN_FRAME_BITS and binascii.crc_hqx(each, 0xFFFF) == CRC_RESIDUE for each in octets)


def make_satellite_job() -> Job:
    recordings = [read_baseband(path) for path in sorted(get_path("satellites").glob("*.flac"))]
    boundaries = np.cumsum([len(each) for each in recordings])[:-1]

    def run_on_recordings(run, samples: np.ndarray) -> np.ndarray:
        return np.array([run(each) for each in np.split(samples, boundaries)], dtype=object)

    def equalize_samples(samples: np.ndarray) -> np.ndarray:
        return widrow.equalize(samples, "bpsk", samples_per_symbol=SAMPLES_PER_SYMBOL).soft

    return Job(
        "Satellite telemetry",
        "feed-forward receiver",
        np.concatenate(recordings),
        partial(run_on_recordings, equalize_samples),
        partial(run_on_recordings, demodulate_feedforward),
        lambda outputs: f"{sum(map(count_frames, outputs))} frames",
    )

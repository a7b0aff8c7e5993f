"""A radio link with known symbols, clock and carrier, synthesised without the library's resampler."""

import numpy as np
from scipy import fft, interpolate, signal

import widrow

OVERSAMPLING = 8
GUARD_SYMBOLS = 12
ROLL_OFF = 0.35


def draw_symbols(rng, name, count):
    return rng.choice(widrow.Equalizer(name).constellation.points, count)


def modulate_symbols(rng, symbols, samples_per_symbol, ppm=0, carrier=(0, 0)):
    """Return root-raised-cosine pulses with an echo. `ppm` and `carrier`, in cycles per symbol, may be ramps."""
    impulses = np.zeros(OVERSAMPLING * (len(symbols) + 2 * GUARD_SYMBOLS), symbols.dtype)
    impulses[OVERSAMPLING * GUARD_SYMBOLS :: OVERSAMPLING][: len(symbols)] = OVERSAMPLING * symbols
    frequencies = fft.fftfreq(len(impulses), 1 / OVERSAMPLING)
    response = np.sqrt(0.5 - 0.5 * np.sin(np.pi * np.clip((np.abs(frequencies) - 0.5) / ROLL_OFF, -0.5, 0.5)))
    echo = 0.2 * np.exp(-2j * np.pi * frequencies * rng.uniform(1, 2))
    waveform = fft.ifft(fft.fft(impulses) * response * (1 + echo))
    duration = len(impulses) / OVERSAMPLING - 1
    sample_count = int(duration * samples_per_symbol / (1 + 1e-6 * np.mean(ppm)))
    clock_rates = 1 + 1e-6 * np.linspace(*np.broadcast_to(ppm, 2), sample_count)
    times = np.cumsum(clock_rates) / samples_per_symbol
    samples = interpolate.CubicSpline(np.arange(len(waveform)) / OVERSAMPLING, waveform)(times)
    if carrier is None:
        return samples.real
    cycles = np.cumsum(np.linspace(*carrier, sample_count)) / samples_per_symbol
    return samples * np.exp(2j * np.pi * (cycles + rng.random()))


def add_noise(rng, samples, samples_per_symbol, snr_db):
    """Add white noise that has the power -`snr_db` after a matched filter."""
    noise = rng.standard_normal((len(samples), 2)) @ (np.sqrt([0.5, -0.5 + 0j]) if np.iscomplexobj(samples) else [1, 0])
    return samples + noise * np.sqrt(samples_per_symbol) * 10 ** (-snr_db / 20)


def measure_error_db(soft, symbols):
    """Return the MSE at the single best delay and phase, so that a slip counts. Silence gives 0 dB."""
    soft = np.pad(np.nan_to_num(soft), len(symbols))
    correlations = signal.correlate(soft, symbols, "valid")
    delay = np.abs(correlations).argmax()
    aligned = soft[delay : delay + len(symbols)] * np.exp(-1j * np.angle(correlations[delay]))
    return 10 * np.log10(np.mean(np.abs(aligned - symbols) ** 2))

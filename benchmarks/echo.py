"""Compare the echo canceller with SpeexDSP, and FrequencyDomainLMS with C. Needs Debian's libspeexdsp1, and gcc.

python benchmarks/echo.py                                     a simulated room
python benchmarks/echo.py microphone.wav loudspeaker.wav      a recorded echo, mono at 16 kHz, with no near-end speech
"""

import ctypes
import ctypes.util
import sys
import time

from timing import measure_min_times, measure_speedup, print_row

# isort: split
import numpy as np
import soundfile
from filters import generate_noise, run_c_filter
from scipy import signal

import widrow

FS = 16_000  # Hz
CHUNK_SAMPLES = 160
SPEEX_FRAME_SAMPLES = 256
SPEEX_TAP_COUNT = 4096
SPEEX_ECHO_SET_SAMPLING_RATE = 24  # request code from speex_echo.h


def cancel_with_speex(microphone: np.ndarray, loudspeaker: np.ndarray) -> np.ndarray:
    library = ctypes.CDLL(ctypes.util.find_library("speexdsp"))
    library.speex_echo_state_init.restype = ctypes.c_void_p
    cancel_frame = library.speex_echo_cancellation
    cancel_frame.argtypes = [ctypes.c_void_p] * 4
    samples = np.zeros((3, len(microphone) + SPEEX_FRAME_SAMPLES), np.int16)
    samples[:2, : len(microphone)] = np.rint(np.clip([microphone, loudspeaker], -1, 1) * 32767)
    microphone_address, loudspeaker_address, output_address = (row.ctypes.data for row in samples)
    state = ctypes.c_void_p(library.speex_echo_state_init(SPEEX_FRAME_SAMPLES, SPEEX_TAP_COUNT))
    library.speex_echo_ctl(state, SPEEX_ECHO_SET_SAMPLING_RATE, ctypes.byref(ctypes.c_int(FS)))
    for byte_offset in range(0, 2 * len(microphone), 2 * SPEEX_FRAME_SAMPLES):
        cancel_frame(
            state, microphone_address + byte_offset, loudspeaker_address + byte_offset, output_address + byte_offset
        )
    library.speex_echo_state_destroy(state)
    return samples[2, : len(microphone)] / 32767


def split_into_chunks(*signals: np.ndarray) -> list[list[np.ndarray]]:
    return [[samples[k : k + CHUNK_SAMPLES] for samples in signals] for k in range(0, len(signals[0]), CHUNK_SAMPLES)]


def cancel_live(microphone: np.ndarray, loudspeaker: np.ndarray) -> np.ndarray:
    canceller = widrow.Canceller(fs=FS)
    return np.concatenate([canceller.process(*pair) for pair in split_into_chunks(microphone, loudspeaker)])


def cancel_offline(microphone: np.ndarray, loudspeaker: np.ndarray) -> np.ndarray:
    return widrow.cancel(microphone, loudspeaker, fs=FS).cleaned


def measure_max_chunk_seconds(microphone: np.ndarray, loudspeaker: np.ndarray) -> float:
    """Return the slowest chunk's time. Each chunk's time is the minimum of three runs, to exclude OS jitter."""
    pairs = split_into_chunks(microphone, loudspeaker)
    times = np.empty((3, len(pairs)))
    for run_times in times:
        canceller = widrow.Canceller(fs=FS)
        for index, pair in enumerate(pairs):
            start = time.perf_counter()
            canceller.process(*pair)
            run_times[index] = time.perf_counter() - start
    return float(times.min(axis=0)[1:].max())


def simulate_echo() -> list[np.ndarray]:
    """Return microphone and loudspeaker signals: 15 s of syllable-modulated noise, in a room with an RT60 of 0.4 s."""
    rng = np.random.default_rng(0)
    times = np.arange(15 * FS) / FS
    envelope = np.interp(times, np.linspace(0, 15, 120), rng.random(120) ** 3)
    loudspeaker = 0.05 * envelope * signal.lfilter([1, -1], [1, -1.7, 0.74], rng.standard_normal(len(times)))
    impulse_response = 0.02 * rng.standard_normal(FS // 2) * 1e-3 ** (times[: FS // 2] / 0.4)
    impulse_response[40] = 0.4
    echo = signal.fftconvolve(loudspeaker, impulse_response)[: len(times)]
    return [echo + 1e-4 * rng.standard_normal(len(times)), loudspeaker]


def main(paths: list[str]) -> None:
    signals = [soundfile.read(path)[0] for path in paths] or simulate_echo()
    microphone, loudspeaker = (samples[: min(map(len, signals))].astype(np.float32) for samples in signals)
    cancellers = {
        "SpeexDSP": cancel_with_speex,
        "widrow, live in 10 ms chunks": cancel_live,
        "widrow, offline": cancel_offline,
    }
    times = measure_min_times(*(lambda run=run: run(microphone, loudspeaker) for run in cancellers.values()), rounds=5)
    print_row("", "echo removed (dB)", "speed relative to SpeexDSP", is_header=True)
    for (name, run), seconds in zip(cancellers.items(), times, strict=True):
        erle_db = 10 * np.log10(microphone.var() / run(microphone, loudspeaker).var())
        print_row(name, f"{erle_db:.1f}", f"{times[0] / seconds:.2f}")
    delay_change_signals = np.concatenate([microphone, np.roll(microphone, FS // 2)]), np.tile(loudspeaker, 2)
    print(
        f"\nThe slowest chunk, with a change of delay: {1000 * measure_max_chunk_seconds(*delay_change_signals):.2f} ms"
    )
    x, d = generate_noise(64_000, "float32")
    ratio = measure_speedup(
        lambda: widrow.FrequencyDomainLMS(4096).adapt(x, d), lambda: run_c_filter("NLMS", 4096, x, d)
    )
    print(f"FrequencyDomainLMS at 4,096 taps, compared with NLMS in C: {ratio:.1f}")


if __name__ == "__main__":
    main(sys.argv[1:])

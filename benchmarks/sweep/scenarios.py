"""Input generators for the sweep. Each scenario takes a size and returns a tuple of arguments."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import widrow

Arrays = tuple[np.ndarray, ...]
FS = 360  # Hz
AUDIO_FS = 16_000  # Hz
SAMPLES_PER_POSE = 57


def generate_noise(*shape: int, seed: int = 0) -> np.ndarray:
    """Return unit-power uniform noise, which is fast to generate."""
    return (np.random.default_rng(seed).random(shape) - 0.5) * 12**0.5


def simulate_fir_path(sample_count: int) -> Arrays:
    """Return an input, and the noisy output of a short FIR path."""
    x = generate_noise(sample_count)
    return x, np.convolve(x, [0, 0.9, -0.5, 0.3, 0.1])[:sample_count] + 0.1 * generate_noise(sample_count, seed=1)


def simulate_multichannel_path(sample_count: int) -> Arrays:
    """Return the inputs and noisy delayed outputs of 19 channels."""
    x = generate_noise(sample_count, 19)
    return x, 0.7 * np.roll(x, 2, axis=0) + 0.1 * generate_noise(sample_count, 19, seed=1)


def simulate_hum(sample_count: int) -> Arrays:
    times = np.arange(sample_count) / FS
    return (
        np.sin(2 * np.pi * 50.1 * times) + 0.3 * np.sin(2 * np.pi * 150.3 * times) + 0.3 * generate_noise(sample_count),
    )


def simulate_echo(sample_count: int) -> Arrays:
    """Return a syllable-modulated far-end signal, and its echo at the microphone."""
    from scipy.signal import lfilter, oaconvolve

    times = np.arange(sample_count) / AUDIO_FS
    far_end = (
        0.03 * (1.05 + np.sin(19 * times) * np.sin(3 * times)) * lfilter([1], [1, -0.8], generate_noise(sample_count))
    )
    impulse_response = np.append(np.zeros(131), 0.03 * generate_noise(3001, seed=1) * np.exp(-np.arange(3001) / 500))
    microphone = oaconvolve(far_end, impulse_response)[:sample_count] + 1e-4 * generate_noise(sample_count, seed=2)
    return far_end.astype(np.float32), microphone.astype(np.float32)


def simulate_qpsk(symbol_count: int) -> Arrays:
    """Return received and transmitted QPSK symbols."""
    transmitted = np.sign(generate_noise(symbol_count, 2)) @ [1, 1j] / 2**0.5
    received = np.convolve(transmitted, [1, 0.3j, -0.1])[:symbol_count] + 0.03 * generate_noise(
        symbol_count, 2, seed=1
    ) @ [1, 1j]
    return received.astype(np.complex64), transmitted.astype(np.complex64)


def simulate_poses(pose_count: int) -> Arrays:
    directions = np.random.default_rng(0).standard_normal((pose_count, 3))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    return ([510, 495, 523] + directions * [101, 97, 104] + 0.3 * generate_noise(pose_count, 3),)


def simulate_sensor_log(sample_count: int) -> Arrays:
    """Return a 50 Hz sensor log in which each pose lasts SAMPLES_PER_POSE samples."""
    return (
        np.repeat(simulate_poses(sample_count // SAMPLES_PER_POSE + 1)[0], SAMPLES_PER_POSE, axis=0)[:sample_count]
        + 0.3 * generate_noise(sample_count, 3),
    )


def make_regression_data(row_count: int) -> Arrays:
    x = generate_noise(row_count, 61)
    return x, x @ generate_noise(61, seed=1) + generate_noise(row_count, seed=2)


def make_classification_data(row_count: int) -> Arrays:
    x = generate_noise(row_count, 23)
    return x, np.argmax(x @ generate_noise(23, 3, seed=1) + generate_noise(row_count, 3, seed=2), axis=1)


def make_binary_images(image_count: int) -> Arrays:
    return (np.sign(generate_noise(image_count, 7, 7)),)


def make_linear_layers(width: int) -> tuple[Any, ...]:
    return ([(generate_noise(width, width, seed=seed) / width**0.5, generate_noise(width)) for seed in range(3)],)


def make_recording(sample_count: int, channel_count: int = 5, fs: float = FS) -> widrow.Recording:
    """Return a noise recording, rounded up to an integer number of seconds as EDF requires."""
    return widrow.Recording(0.2 * generate_noise(int(-(-sample_count // fs) * fs), channel_count), fs)


def make_iq_recording(sample_count: int) -> widrow.Recording:
    return widrow.Recording(0.3 * simulate_qpsk(sample_count)[0], 250_000)


def make_result_factory(
    build: Callable[..., Any], make_signals: Callable[[int], Arrays]
) -> Callable[[int], tuple[Any, ...]]:
    """Return an input factory that yields the result of `build` on the signals."""
    return lambda size: (build(*make_signals(size)),)


def make_model_factory(
    build: Callable[..., Any], make_signals: Callable[[int], Arrays], training_size: int = 1009
) -> Callable[..., Any]:
    """Return an input factory that yields a model built at `training_size`, and an input of the requested size."""
    return lambda input_size: (build(*make_signals(training_size)), make_signals(input_size)[0])


def make_file_factory(
    filename: str, make_signals: Callable[[int], Arrays], fs: float | None = None
) -> Callable[[int], tuple[str]]:
    """Return an input factory that writes the signals to `filename`, as channels c1, c2 and so on."""

    def write_input_file(size: int) -> tuple[str]:
        data = np.column_stack(make_signals(size))
        widrow.write(filename, widrow.Recording(data, fs, [f"c{k + 1}" for k in range(data.shape[1])]))
        return (filename,)

    return write_input_file


def save_model(model: Any) -> tuple[Any, ...]:
    """Save `model` to model.json, and return it with the file's parsed JSON."""
    import json

    widrow.save(model, "model.json")
    return model, json.loads(Path("model.json").read_text())

"""A model of every serializable class, with the input on which it is trained and the input on which it resumes.

`python tests/saved/cases.py ARCHIVE.zip` saves each model with the installed release, with its expected output.
Archives of released formats are never regenerated, so a case must not change once an archive contains it.
"""

import io
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal

import widrow


class Case(NamedTuple):
    train: Callable  # returns the model
    resume: Callable  # takes the model and returns its output


def make_noise(seed, shape, dtype=float):
    # RandomState's stream is frozen across NumPy releases.
    real, imaginary = np.random.RandomState(seed).standard_normal((2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def make_filter_case(create_filter, dtype=float, input_shape=(), output_shape=()):
    x = make_noise(1, (1500, *input_shape), dtype)
    response = signal.lfilter([0, 0, 0.7, -0.3, 0.1], 1, x.reshape(1500, -1).sum(axis=1))
    d = (response + 0.03 * make_noise(2, (*output_shape, 1500), dtype)).T.astype(dtype)

    def train():
        model = create_filter()
        model.adapt(x[:1391], d[:1391])
        return model

    return Case(train, lambda model: model.adapt(x[1391:], d[1391:])[1])


def make_canceller_case(fs, seconds, *, reference_count=1, channel_count=1, lag=0, dtype=float, **options):
    split = seconds * fs + 37
    sample_count = split + min(fs, 3000)
    reference = 3 * make_noise(3, (sample_count, reference_count), dtype) + 1
    interference = signal.lfilter([0] * lag + [0.1, 0.9, -0.5, 0.2], 1, reference.sum(axis=1))
    if "hum" in options:
        phase = 2 * np.pi * 50.05 * np.arange(sample_count) / fs
        interference += 2 * np.sin(phase + 1) + 0.5 * np.cos(2 * phase)
    clean_signal = signal.lfilter([0.05], [1, -0.6], make_noise(4, (sample_count, channel_count), dtype), axis=0)
    primary = clean_signal + np.outer(interference, 1 + np.arange(channel_count)) - 0.2

    def process(model, rows):
        return model.process(primary[rows], reference[rows] if reference_count else None)

    def train():
        model = widrow.Canceller(fs, **options)
        process(model, slice(split))
        return model

    return Case(train, lambda model: process(model, slice(split, None)))


def make_equalizer_case(samples_per_symbol, feedback):
    symbols = np.exp(0.5j * np.pi * (np.random.RandomState(5).randint(4, size=800) + 0.5))
    received = signal.lfilter([1, 0.3 - 0.2j, 0.1], 1, np.repeat(symbols, samples_per_symbol))
    received *= np.exp(0.002j * np.arange(len(received)))
    received += 0.02 * make_noise(6, received.shape, complex)
    split = 601 * samples_per_symbol - 1

    def train():
        model = widrow.Equalizer("qpsk", samples_per_symbol, feedback=feedback)
        model.process(received[:split], training=symbols[:200])
        return model

    return Case(train, lambda model: model.process(received[split:])[0])


def make_readings():
    directions = make_noise(7, (260, 3))
    return 200 * directions / np.linalg.norm(directions, axis=1, keepdims=True) * [1, 1.2, 0.8] + [500, 510, 490]


def make_calibrator_case(pose_count):
    def train():
        model = widrow.Calibrator("magnetometer", norm=50)
        model.process(make_readings()[:pose_count])
        return model

    def resume(model):
        model.process(make_readings()[pose_count:])
        return model.calibration.apply(make_readings())

    return Case(train, resume)


def make_network_case(create_network, method_name):
    features = pd.DataFrame(make_noise(8, (60, 4)), columns=list("abcd"))
    targets = (features.a > features.b).astype(int)

    def resume(model):
        if hasattr(model, "partial_fit"):
            model.partial_fit(features[40:], targets[40:])
        return getattr(model, method_name)(features)

    return Case(lambda: create_network().fit(features[:40], targets[:40]), resume)


def make_untrained_case():
    def train():
        model = widrow.NLMS(3, weights=[1, 0, 0], bias=True)
        model.weights, model.bias = [0, 0, 0.7], 0.1
        return model

    return make_filter_case(train)._replace(train=train)


CASES = {
    "LMS": make_filter_case(lambda: widrow.LMS(delays=[9, 2, 3, 4], mu=0.03, momentum=0.3)),
    "NLMS": make_filter_case(lambda: widrow.NLMS(6, 0.2, bias=True, record_every=300), float, (2,), (2,)),
    "NLMS-complex64": make_filter_case(lambda: widrow.NLMS(6), np.complex64),
    "NLMS-shaped": make_filter_case(lambda: widrow.NLMS(6, shape="log-cosh")),
    "NLMS-untrained": make_untrained_case(),
    "BlockLMS": make_filter_case(lambda: widrow.BlockLMS(6, mu=0.01, block=4)),
    "VariableStepLMS": make_filter_case(lambda: widrow.VariableStepLMS(6, mu=0.02, rho=1e-5, max_mu=0.1)),
    "GNGD": make_filter_case(lambda: widrow.GNGD(6)),
    "SetMembershipNLMS": make_filter_case(lambda: widrow.SetMembershipNLMS(6, bound=0.06)),
    "ProportionateNLMS": make_filter_case(lambda: widrow.ProportionateNLMS(6)),
    "AffineProjection": make_filter_case(lambda: widrow.AffineProjection(6)),
    "FilteredXLMS": make_filter_case(lambda: widrow.FilteredXLMS(6, secondary=[0, 1, 0.2])),
    "RLS": make_filter_case(lambda: widrow.RLS(5, bias=True), complex, (2,)),
    "Kalman": make_filter_case(lambda: widrow.Kalman(6)),
    "LatticeRLS": make_filter_case(lambda: widrow.LatticeRLS(6)),
    "FrequencyDomainLMS": make_filter_case(lambda: widrow.FrequencyDomainLMS(20)),
    "FrequencyDomainKalman": make_filter_case(lambda: widrow.FrequencyDomainKalman(20, bias=True)),
    "Bank": make_filter_case(lambda: widrow.Bank([widrow.NLMS(6), widrow.Kalman(5)], threads=1)),
    "Canceller": make_canceller_case(200, 10, reference_count=2, channel_count=2, taps=6),
    "Canceller-delayed": make_canceller_case(200, 10, lag=60),
    "Canceller-complex": make_canceller_case(10_000, 1, dtype=complex, taps=6),
    "Canceller-hum": make_canceller_case(250, 10, reference_count=0, hum="auto"),
    "Canceller-echo": make_canceller_case(8000, 4, lag=700, taps=256),
    "Canceller-echo-hum": make_canceller_case(8000, 4, taps=128, delay=0, hum=50),
    "Equalizer": make_equalizer_case(1, 0),
    "Equalizer-feedback": make_equalizer_case(2, 2),
    "Calibration": Case(lambda: widrow.calibrate(make_readings()), lambda model: model.apply(make_readings())),
    "Calibrator": make_calibrator_case(200),
    "Calibrator-collecting": make_calibrator_case(20),
    "LinearNetwork": make_network_case(widrow.LinearNetwork, "predict"),
    "Adaline": make_network_case(lambda: widrow.Adaline("widrow-hoff", epochs=5, random_state=0), "decision_function"),
    "Madaline": make_network_case(lambda: widrow.Madaline(3, epochs=20, random_state=0), "decision_function"),
    "InvarianceNetwork": make_network_case(lambda: widrow.InvarianceNetwork(random_state=0), "transform"),
}


def write_archive(path):
    with zipfile.ZipFile(path, "x", zipfile.ZIP_LZMA) as archive, tempfile.TemporaryDirectory() as directory:
        for name, case in CASES.items():
            model, model_path = case.train(), Path(directory, f"{name}.json")
            widrow.save(model, model_path)
            archive.write(model_path, model_path.name)
            np.save(expected := io.BytesIO(), case.resume(model))
            archive.writestr(f"{name}.npy", expected.getvalue())


if __name__ == "__main__":
    write_archive(sys.argv[1])

"""Baseline implementations using other libraries. The subprocesses that time a first call never import this module."""

import hashlib
import json
from functools import partial
from pathlib import Path
from typing import Any

import edfio
import numpy as np
import padasip
import pandas as pd
import soundfile
import wfdb
from echo import cancel_with_speex as cancel_with_speex
from filters import run_c_filter as run_c_filter
from matplotlib.figure import Figure
from scipy import io, linalg, ndimage, optimize, signal
from sklearn import linear_model, model_selection, neural_network

import widrow

Array = np.ndarray

MIN_FFT_TAP_COUNT = 64


def make_padasip_filter(name: str, taps: int) -> Any:
    options = {"RLS": {"mu": 0.999}, "AP": {"order": 4}, "VSLMS_Mathews": {"ro": 1e-10}}.get(name, {})
    return getattr(padasip.filters, f"Filter{name}")(taps, **{"mu": 1e-4, "w": "zeros"} | options)


def run_padasip_batch(name: str, taps: int, x: Array, d: Array) -> None:
    make_padasip_filter(name, taps).run(d, widrow.lag(x, taps))


def run_padasip_updates(name: str, taps: int, x: Array, d: Array) -> None:
    adaptive_filter = make_padasip_filter(name, taps)
    for row, target in zip(widrow.lag(x, taps), d, strict=True):
        adaptive_filter.predict(row)
        adaptive_filter.adapt(target, row)


def apply_fir(weights: Array, x: Array) -> Array:
    """Filter `x` with the faster SciPy method for the length of `weights`."""
    return (
        signal.lfilter(weights, 1, x) if len(weights) < MIN_FFT_TAP_COUNT else signal.oaconvolve(x, weights)[: len(x)]
    )


def make_lag_matrix(x: Array, taps: int) -> Array:
    return linalg.toeplitz(x, np.zeros(taps))


def compute_wiener_error(x: Array, d: Array, taps: int) -> Array:
    """Return the error signal of the least-squares filter."""
    regressors = make_lag_matrix(x, taps)
    return d - regressors @ np.linalg.lstsq(regressors, d)[0]


def solve_inverse_filters(weights: Array, taps: int) -> None:
    """Solve for the least-squares inverse at every delay, so that the best can be chosen."""
    convolution_matrix = linalg.convolution_matrix(weights, taps)
    np.linalg.lstsq(convolution_matrix, np.eye(len(convolution_matrix)))


def compute_max_energy(x: Array, taps: int) -> float:
    return taps * ndimage.uniform_filter1d(x**2, taps).max()


def compute_eigenvalues(x: Array, taps: int) -> Array:
    regressors = make_lag_matrix(x, taps)
    return np.linalg.eigvalsh(regressors.T @ regressors)


def apply_notch_filters(x: Array, fs: float) -> Array:
    sections = [np.concatenate(signal.iirnotch(frequency_hz, 30, fs)) for frequency_hz in (50, 100, 150)]
    return signal.sosfiltfilt(sections, x)


def simulate_forecast_intervals(weights: Array, steps: int) -> Array:
    """Return 95 % intervals of an autoregressive model, from as many sample paths as `forecast` simulates."""
    paths = signal.lfilter([1], np.append(1, -weights), np.random.default_rng(0).standard_normal((4000, steps)))
    return np.quantile(paths, [0.025, 0.975], axis=0)


def fit_ellipsoid(poses: Array) -> None:
    """Fit the nine ellipsoid parameters with SciPy, using the outlier-robust Cauchy loss."""
    points = (poses - poses.mean(axis=0)) / poses.std(axis=0)
    upper_indices = np.triu_indices(3)
    matrix = np.zeros((3, 3))

    def compute_residuals(parameters: Array) -> Array:
        matrix[upper_indices] = parameters[3:]
        return np.linalg.norm((points - parameters[:3]) @ matrix.T, axis=1) - 1

    optimize.least_squares(
        compute_residuals, np.append(np.zeros(3), 0.6 * np.eye(3)[upper_indices]), loss="cauchy", f_scale=0.02
    )


def find_static_poses(log: Array, window: int) -> Array:
    blocks = log[: len(log) // window * window].reshape(-1, window, 3)
    window_variances = blocks.var(axis=1).sum(axis=1)
    return blocks.mean(axis=1)[window_variances < 9 * np.quantile(window_variances, 0.05)]


def make_linear_regression() -> Any:
    return linear_model.LinearRegression()


def make_ridge_classifier() -> Any:
    return linear_model.RidgeClassifier(alpha=0)


def make_sgd_regressor() -> Any:
    return linear_model.SGDRegressor(penalty=None, learning_rate="constant", eta0=1e-3, max_iter=5, tol=None)


def make_sgd_partial_fit() -> Any:
    model = linear_model.SGDClassifier("squared_error", penalty=None, learning_rate="constant", eta0=1e-3)
    return partial(model.partial_fit, classes=[0, 1, 2])


def make_mlp_classifier(hidden_unit_count: int, epochs: int) -> Any:
    return neural_network.MLPClassifier((hidden_unit_count,), max_iter=epochs, n_iter_no_change=epochs, random_state=0)


def copy_coefficients(model: Any, network: Any) -> Any:
    """Copy the weights of `network` into the scikit-learn linear `model`, and return it."""
    vars(model).update({name: getattr(network, name) for name in ("coef_", "intercept_", "n_features_in_")})
    if hasattr(network, "classes_"):
        model.classes_ = network.classes_
    return model


def make_logistic_regression(network: Any) -> Any:
    return copy_coefficients(linear_model.LogisticRegression(), network)


def apply_sign_layers(network: Any, x: Array) -> Array:
    (first_weights, second_weights), (first_bias, second_bias) = network.coefs_, network.intercepts_
    return np.sign(x @ first_weights + first_bias) @ second_weights + second_bias


def compute_slab_outputs(images: Array, slab_count: int = 64) -> Array:
    """Return the median of each slab's units, computed as one matrix product with every shift of its weights."""
    weights = np.random.default_rng(0).standard_normal((slab_count, *images.shape[1:]))
    shifts = np.stack([np.roll(weights, shift, (1, 2)) for shift in np.ndindex(images.shape[1:])], axis=1)
    sums = images.reshape(len(images), -1) @ shifts.reshape(-1, images[0].size).T
    return np.median(sums.reshape(len(images), slab_count, -1), axis=2)


def read_file(filename: str) -> Any:
    match Path(filename).suffix[1:]:
        case "csv":
            return pd.read_csv(filename).to_numpy()
        case "edf" | "bdf" as suffix:
            return np.column_stack(
                [edf_signal.data for edf_signal in getattr(edfio, f"read_{suffix}")(filename).signals]
            )
        case "mat":
            return io.loadmat(filename)
        case "npy":
            return np.load(filename)
        case "npz":
            return dict(np.load(filename))
        case "hea":
            return wfdb.read_record(Path(filename).stem, layout="uniform").signals.values
        case "sigmf-meta":
            return json.loads(Path(filename).read_text()), np.fromfile(
                Path(filename).with_suffix(".sigmf-data"), np.complex64
            )
        case "cf32":
            return np.fromfile(filename, np.complex64)
        case "cs16":
            return (np.fromfile(filename, np.int16) / 2**15).view(complex)
    return soundfile.read(filename)


def write_file(filename: str, recording: widrow.Recording) -> None:
    data, fs = recording.data, recording.fs
    names = [f"c{k}" for k in range(len(recording.channels))]
    suffix = Path(filename).suffix[1:]
    match suffix:
        case "csv":
            pd.DataFrame(data, np.arange(len(data)) / fs, names).to_csv(filename)
        case "edf" | "bdf":
            file_class, signal_class = (edfio.Edf, edfio.EdfSignal) if suffix == "edf" else (edfio.Bdf, edfio.BdfSignal)
            file_class([signal_class(column, fs) for column in data.T]).write(filename)
        case "mat":
            io.savemat(filename, {"data": data, "fs": fs})
        case "npy":
            np.save(filename, data)
        case "npz":
            np.savez(filename, data=data, fs=fs)
        case "hea":
            wfdb.wrsamp(Path(filename).stem, fs, ["mV"] * len(names), names, data, fmt=["16"] * len(names))
        case "sigmf-meta":
            data.tofile(Path(filename).with_suffix(".sigmf-data"))
            Path(filename).write_text(json.dumps({"core:sha512": hashlib.sha512(data).hexdigest()}))
        case "cs16":
            np.rint(data.view(np.float32) * 2**15).astype(np.int16).tofile(filename)
        case _:
            soundfile.write(filename, data, int(fs), {"wav": "FLOAT", "flac": "PCM_24"}.get(suffix))


def plot_lines(sample_count: int, panel_count: int) -> None:
    """Save a figure with one line in each panel."""
    figure = Figure((12, 2.5 * panel_count), layout="constrained")
    for axes in figure.subplots(panel_count, squeeze=False).flat:
        axes.plot(np.random.default_rng(0).standard_normal(sample_count), linewidth=0.5)
    figure.savefig("baseline.png")


def train_model(filename: str) -> None:
    """Read, cross-validate, fit and save."""
    table = pd.read_csv(filename)
    x, y = table.iloc[:, :-1], table.iloc[:, -1]
    model_selection.cross_val_predict(widrow.LinearNetwork(), x, y, cv=5)
    widrow.save(widrow.LinearNetwork().fit(x, y), "baseline.json")


def apply_model(filename: str) -> None:
    pd.DataFrame(widrow.load("model.json").predict(pd.read_csv(filename).iloc[:, :-1])).to_csv(
        "baseline.csv", index=False
    )

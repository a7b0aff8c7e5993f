"""Generalised least squares for a fixed path on an excerpt, with coloured noise of varying power."""

import numpy as np
from scipy import fft, linalg

from widrow.tasks.cancellation.engine import Path
from widrow.tasks.cancellation.nonlinear.excerpts import read_excerpt
from widrow.tasks.cancellation.nonlinear.subsets import solve_normal_equations
from widrow.tasks.cancellation.nonlinear.transform import MAX_LAG_SAMPLES
from widrow.tasks.cancellation.spectra import abs_squared, compute_spectrum, invert_spectrum
from widrow.validation import Array

_MAX_WINDOW_TAPS = 32  # that are refitted around the strongest tap; the others keep their shape
_MAX_WINDOW_WEIGHT_COUNT = 96
_MAX_WINDOW_REFERENCE_COUNT = 8
_MIN_SAMPLES_PER_WEIGHT = 32
_MAX_RESPONSE_FRACTION = 0.25  # of the excerpt
_WHITENER_ORDER = 8
_WHITENER_FLOOR_FRACTION = 1e-3  # of the residual's power; bounds the gain in an empty band
_POWER_WINDOW_SAMPLES = 17
_POWER_FLOOR_FRACTION = 0.5  # of the median local power


class PathRegression:
    """Holds the fitted `response`, of shape (taps, references) from `delay`, and the noise model of its residual.

    Signals are rows of the excerpt's length, with zeros in the gaps. They are passed as spectra.
    """

    def __init__(self, primary: Array, references: Array, start: int, path: Path, min_delay: int | None) -> None:
        """`references` are an excerpt that begins at index `start` of `primary`, and `path` is the first estimate."""
        self.sample_count = sample_count = references.shape[1]
        self.fft_length = fft.next_fast_len(sample_count + sample_count % 2, real=True)
        tap_energies = abs_squared(path.weights.mean(axis=0))
        strongest = np.argsort(-tap_energies.sum(axis=0), kind="stable")
        self._window_references = strongest[:_MAX_WINDOW_REFERENCE_COUNT]
        weight_count = min(_MAX_WINDOW_WEIGHT_COUNT, sample_count // _MIN_SAMPLES_PER_WEIGHT)
        tap_count = int(np.clip(weight_count // len(self._window_references), 1, _MAX_WINDOW_TAPS))
        first = path.delay + int(tap_energies.sum(axis=1).argmax()) - tap_count // 3
        first = first if min_delay is None else max(first, min_delay)
        max_length = int(_MAX_RESPONSE_FRACTION * sample_count)
        self.delay = max(min(path.delay, first), first - max_length // 8)
        length = min(max(path.delay + path.taps, first + tap_count) - self.delay, max_length)
        self.response = path.get_mean_response(self.delay, length).astype(references.dtype)
        self.window = range(first - self.delay, first - self.delay + tap_count)
        excerpt = read_excerpt(primary, start + self.delay, start + self.delay + sample_count)
        self._is_valid = self._find_valid_rows(excerpt, references)
        self.valid_count = int(self._is_valid.sum())
        self.target = np.nan_to_num(excerpt)
        self.residual_mean: complex = 0
        self._whitener: Array = np.ones(1)
        self._row_weights = self._is_valid.astype(float)

    def _find_valid_rows(self, target: Array, references: Array) -> Array:
        """Return whether each row is free of gaps and of the excerpt's ends, through all the filters."""
        reach = len(self.response) + _WHITENER_ORDER + MAX_LAG_SAMPLES
        is_gap = np.pad(np.isnan(references).any(axis=0), (reach, MAX_LAG_SAMPLES), constant_values=True)
        counts = np.concatenate([[0], np.cumsum(is_gap)])
        is_target_gap = np.convolve(np.isnan(target), np.ones(_WHITENER_ORDER + 1))[: len(target)] > 0
        return np.asarray((counts[reach + MAX_LAG_SAMPLES + 1 :] == counts[: len(target)]) & ~is_target_gap)

    def transform(self, rows: Array) -> Array:
        return compute_spectrum(rows, self.fft_length)

    def filter_spectra(self, spectra: Array, response: Array) -> Array:
        """Return the signals of `spectra`, filtered by the last axis of `response`."""
        filtered = spectra * self.transform(response.astype(self.target.dtype))
        return invert_spectrum(filtered, self.fft_length)[..., : self.sample_count]

    def whiten_spectra(self, spectra: Array, response: Array) -> Array:
        """Return the signals of `spectra`, filtered by `response` and the noise model, and weighted."""
        return np.asarray(self.filter_spectra(spectra, np.convolve(response, self._whitener)) * self._row_weights)

    def build_rows(self, spectra: Array) -> Array:
        """Return the regressors of a linear path from the signals of `spectra`, and lastly the target.

        They are a constant, each signal through the taps outside the window, and the lags of the window.
        """
        whitened = spectra * self.transform(self._whitener.astype(self.target.dtype))
        outer_outputs = self.filter_spectra(whitened, self._get_outer_response().T)
        signals = self.filter_spectra(whitened[self._window_references], np.ones(1))
        lags = [np.roll(signal, lag) for signal in signals for lag in self.window]
        target = np.convolve(self.target, self._whitener)[: self.sample_count]
        return np.asarray(np.array([np.ones(self.sample_count), *outer_outputs, *lags, target]) * self._row_weights)

    def _get_outer_response(self) -> Array:
        response = self.response.copy()
        response[self.window.start : self.window.stop, self._window_references] = 0
        return response

    def unpack_response(self, weights: Array) -> Array:
        """Return the response for `weights` on the regressors of `build_rows`."""
        gains, taps = np.split(weights[1:], [self.response.shape[1]])
        response = self._get_outer_response() * gains
        response[self.window.start : self.window.stop, self._window_references] = taps.reshape(-1, len(self.window)).T
        return np.asarray(response)

    def refit(self, spectra: Array) -> float:
        """Fit the response to the signals of `spectra`, and then the noise model. Return the mean log noise power."""
        rows = self.build_rows(spectra)
        gram = rows.conj() @ rows.T
        self.response = self.unpack_response(solve_normal_equations(gram[:-1, :-1], gram[:-1, -1]))
        residual = self.target - self.filter_spectra(spectra, self.response.T).sum(axis=0)
        self.residual_mean = residual[self._is_valid].mean()
        residual = (residual - self.residual_mean) * self._is_valid
        lags = range(_WHITENER_ORDER + 1)
        autocorrelation = np.array([np.vdot(residual[: len(residual) - lag], residual[lag:]) for lag in lags])
        autocorrelation[0] = (1 + _WHITENER_FLOOR_FRACTION) * autocorrelation[0] + 1e-20
        self._whitener = np.append(1, -linalg.solve_toeplitz(autocorrelation[:-1], autocorrelation[1:]))
        powers = abs_squared(np.convolve(residual, self._whitener)[: self.sample_count]) * self._is_valid
        window = np.ones(_POWER_WINDOW_SAMPLES)
        powers = np.convolve(powers, window, "same") / np.maximum(np.convolve(self._is_valid, window, "same"), 1)
        powers += _POWER_FLOOR_FRACTION * np.median(powers[self._is_valid]) + 1e-20
        self._row_weights = self._is_valid / np.sqrt(powers)
        return float(np.log(powers[self._is_valid]).mean())

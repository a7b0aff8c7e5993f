"""Data-aided and blind acquisition of the delay, the carrier and the weights from a window of symbols."""

import math
from typing import NamedTuple

import numpy as np
from scipy import fft, linalg

from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.tracking import LoopOutputs, SymbolSegment, TrackingLoop, decide_symbols
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS, CARRIER_FREQUENCY, CARRIER_PHASE
from widrow.tasks.equalization.validation import contains_data
from widrow.tasks.signals import compute_mean_and_scale
from widrow.validation import Array

WINDOW_SYMBOLS = 8192
OVERFIT_PENALTY = 4  # the mean squared error is multiplied by 1 + OVERFIT_PENALTY * weights / symbols
_MAX_FREQUENCY_OFFSET = 0.02  # cycles per symbol

# Detection of the training sequence.
_MIN_TRAINING_SYMBOLS = 8
_MAX_TEMPLATE_SYMBOLS = 512
_DETECTION_MARGIN_NATS = 4  # the false alarm probability is about exp(-margin)
_MAX_THRESHOLD_PER_SYMBOL = 0.4  # keeps short training sequences detectable
_FIRST_PEAK_FRACTION = 0.7  # of the highest peak
_PEAK_SEARCH_SYMBOLS = 4

# Least-squares fitting.
_MAX_FITTED_TRAINING_SYMBOLS = 4 * _MAX_TEMPLATE_SYMBOLS
_FINE_FREQUENCY_COUNT = 65
_MIN_SYMBOLS_PER_WEIGHT = 5
_RIDGE_RATIO = 1e-8  # relative to the mean diagonal element of the Gram matrix
_MIN_DECISION_SYMBOLS = 32  # for blind or decision-directed fitting
_MAX_REFINEMENT_ITERATIONS = 16
_CONVERGED_MSE_RATIO = 0.99  # between successive iterations
_OUTLIER_ERROR_RATIO = 5  # relative to the median decision error

# Blind acquisition.
_SECOND_TAP_GAIN = 0.7  # of the alternative initial filter
_NONCIRCULAR_PSEUDOVARIANCE = 0.5  # |E[s^2]| above which the carrier is removed first
_PRODUCT_LAG_COUNT = 4
_SKEWNESS_TOLERANCE = 1e-3
_MAX_KURTOSIS_ITERATIONS = 60
_KURTOSIS_DAMPING = 0.3  # weight of the previous iterate
_KURTOSIS_TOLERANCE = 2e-3  # change in the unit-norm weights
_FALLBACK_NONLINEARITY_ORDER = 4
_ZERO_PADDING_FACTOR = 8
_PHASE_CANDIDATE_COUNT = 128
_PHASE_SEARCH_SYMBOLS = 256
_PHASE_PENALTY_PER_RADIAN = 1e-3  # selects the smallest of the equivalent rotations


class TrainingDetection(NamedTuple):
    """The position and carrier frequency offset of a detected training sequence."""

    lag: int  # in symbols
    frequency: float  # in radians per symbol
    peak_to_threshold: float  # squared normalised correlation / detection threshold


def find_training(received_rows: Array, training_symbols: Array) -> TrainingDetection | None:
    """Search lags and frequency offsets with a matched filter. Return None if no correlation peak is significant."""
    training_indices = np.flatnonzero(~np.isnan(training_symbols[: len(received_rows)]))
    if len(training_indices) < _MIN_TRAINING_SYMBOLS:
        return None
    first_index = training_indices[0]
    mean, scale = compute_mean_and_scale(received_rows.ravel())
    template = np.nan_to_num(
        training_symbols[first_index : min(first_index + _MAX_TEMPLATE_SYMBOLS, training_indices[-1] + 1)]
    )
    searched_rows = received_rows[first_index:]
    planes = np.where(np.isfinite(searched_rows), (searched_rows - mean) / scale, 0).T.astype(np.complex64)
    lag_count = planes.shape[1]
    fft_size = fft.next_fast_len(lag_count + len(template))
    cumulative_energy = np.append(0, np.cumsum(np.mean(np.abs(planes) ** 2, axis=0, dtype=float)))
    window_stops = np.minimum(np.arange(lag_count) + len(template), lag_count)
    local_power = (cumulative_energy[window_stops] - cumulative_energy[:lag_count]) / len(template)
    noise_floor = (
        np.maximum(local_power, 0.5 * cumulative_energy[-1] / lag_count + 1e-30) * np.vdot(template, template).real
    )
    max_offset_index = round(2 * _MAX_FREQUENCY_OFFSET * len(template)) if received_rows.dtype.kind == "c" else 0
    offsets = np.pi / len(template) * np.arange(-max_offset_index, max_offset_index + 1)
    spectra = fft.fft(planes, fft_size)
    best_scores, best_offsets = np.zeros(lag_count), np.zeros(lag_count)
    for offset in offsets:
        template_spectrum = fft.fft(
            (template * np.exp(1j * offset * np.arange(len(template)))).astype(np.complex64), fft_size
        )
        scores = np.max(np.abs(fft.ifft(spectra * template_spectrum.conj())[:, :lag_count]) ** 2, axis=0) / noise_floor
        best_offsets[scores > best_scores] = offset
        best_scores = np.maximum(best_scores, scores)
    threshold = min(
        math.log(lag_count * len(offsets)) + _DETECTION_MARGIN_NATS, _MAX_THRESHOLD_PER_SYMBOL * len(training_indices)
    )
    if best_scores.max() < threshold:
        return None
    lag = int(np.argmax(best_scores > _FIRST_PEAK_FRACTION * best_scores.max()))  # the first, if the sequence repeats
    lag += int(best_scores[lag : lag + _PEAK_SEARCH_SYMBOLS].argmax())
    return TrainingDetection(lag, float(best_offsets[lag]), float(best_scores[lag] / threshold))


class AcquisitionWindow:
    """Least-squares fits to one window. `received_rows` has one row per symbol, after `span - 1` rows of history.

    Each fit returns the loop state for the start of the window, and its mean squared error.
    """

    def __init__(
        self, received_rows: Array, training_symbols: Array, constellation: Constellation, prototype: TrackingLoop
    ) -> None:
        self.constellation = constellation
        self.training_symbols = training_symbols
        self.track_carrier = received_rows.dtype.kind == "c"
        self.zero_loop = TrackingLoop.create_zeroed(received_rows.shape[1], prototype.span, len(prototype.feedback))
        mean, scale = compute_mean_and_scale(received_rows[prototype.span - 1 :].ravel())
        self.zero_loop.center, self.zero_loop.gain = np.asarray(mean).item(), 1 / scale
        self.segment = SymbolSegment.from_rows(
            received_rows, prototype.span, self.zero_loop.center, self.zero_loop.gain
        )
        self.valid_indices = np.flatnonzero(self.segment.valid_mask)
        windows = np.lib.stride_tricks.sliding_window_view(self.segment.planes, prototype.span, axis=1)
        self.regressors = windows.swapaxes(0, 1)[: len(self.segment.valid_mask)]

    def fit_trained(self, frequency: float) -> tuple[TrackingLoop, float]:
        """Fit to the training symbols. `frequency` is a coarse carrier offset in radians per symbol."""
        training_indices = np.intersect1d(np.flatnonzero(~np.isnan(self.training_symbols)), self.valid_indices)
        training_indices = training_indices[
            training_indices < training_indices[:1].sum() + _MAX_FITTED_TRAINING_SYMBOLS
        ]
        if len(training_indices) < _MIN_TRAINING_SYMBOLS:
            return self.fit_blind()
        if self.track_carrier:  # select the frequency with the lowest least-squares residual
            whitened = self._whiten_regressors(training_indices)[0]
            frequency_step = np.pi / min(len(training_indices), _MAX_TEMPLATE_SYMBOLS)
            candidates = frequency + frequency_step * np.linspace(-1, 1, _FINE_FREQUENCY_COUNT)
            projections = whitened.conj().T @ (
                self.training_symbols[training_indices, None] * np.exp(1j * np.outer(training_indices, candidates))
            )
            frequency = candidates[np.sum(np.abs(projections) ** 2, axis=0).argmax()]
        targets = np.zeros(len(self.regressors), np.complex64)
        targets[training_indices] = self.training_symbols[training_indices]
        loop = self._solve_weights(training_indices, targets, np.exp(-1j * frequency * np.arange(len(targets))))
        loop.scalars[CARRIER_FREQUENCY] = frequency
        return self.refine_loop(loop)

    def fit_blind(self) -> tuple[TrackingLoop, float]:
        """Fit by minimising kurtosis, which intersymbol interference increases, and then refine with decisions."""
        best_fit = self.zero_loop, math.inf
        if len(self.valid_indices) < _MIN_DECISION_SYMBOLS:
            return best_fit
        whitened, whitening_matrix, tap_slice = self._whiten_regressors(self.valid_indices)
        center_samples = self.regressors[self.valid_indices, :, self.zero_loop.span // 2]
        initial_outputs = [
            center_samples[:, np.sum(np.abs(center_samples) ** 2, axis=0).argmax()],
            center_samples.sum(axis=1),
        ]
        initial_outputs[1] = initial_outputs[1] + _SECOND_TAP_GAIN * np.roll(initial_outputs[1], 1) * (
            1j if self.track_carrier else 1
        )
        phasors = np.ones(len(center_samples), complex)
        if self.track_carrier and abs(np.mean(self.constellation.normalized_points**2)) > _NONCIRCULAR_PSEUDOVARIANCE:
            # A carrier offset makes a noncircular signal circular, so remove it first. The product of two samples
            # has a spectral line at twice the offset.
            products = (initial_outputs[0] * np.roll(initial_outputs[0], lag) for lag in range(_PRODUCT_LAG_COUNT))
            phasors = np.exp(
                -1j * max(self._find_spectral_line(product, 2) for product in products)[1] * self.valid_indices
            )
        for initial_output in initial_outputs:
            weights = _minimize_kurtosis(whitened * phasors[:, None], initial_output * phasors)
            loop = self.zero_loop.copy()
            loop.weights[:, tap_slice] = (whitening_matrix @ weights).reshape(len(loop.weights), -1)
            if self.track_carrier:
                loop.scalars[[CARRIER_PHASE, CARRIER_FREQUENCY]] = self._estimate_carrier(whitened @ weights)
            elif (
                np.mean(self.constellation.normalized_points.real**3) * np.mean((whitened @ weights).real ** 3)
                < -_SKEWNESS_TOLERANCE
            ):
                loop.weights *= -1
            best_fit = min(best_fit, self.refine_loop(loop), key=lambda fit: fit[1])
            if best_fit[1] < self.constellation.lock_threshold:
                break
        decisions = self._evaluate_loop(best_fit[0]).decisions[self.valid_indices]
        return best_fit if contains_data(decisions, self.constellation) else (best_fit[0], max(best_fit[1], 1))

    def refine_loop(self, loop: TrackingLoop) -> tuple[TrackingLoop, float]:
        """Iterate decision-directed least squares until the error stops decreasing."""
        loop = loop.copy()
        loop.weights *= np.float32(loop.gain / self.zero_loop.gain)
        loop.center, loop.gain = self.zero_loop.center, self.zero_loop.gain
        outputs = self._evaluate_loop(loop)
        if len(self.valid_indices) >= _MIN_DECISION_SYMBOLS:
            for _ in range(_MAX_REFINEMENT_ITERATIONS):
                # Exclude outliers: decisions are spurious where there is no signal, as at the ends of a burst.
                errors = np.abs(outputs.soft - outputs.decisions)[self.valid_indices]
                inlier_indices = self.valid_indices[errors <= _OUTLIER_ERROR_RATIO * np.median(errors)]
                refitted = self._solve_weights(inlier_indices, outputs.decisions, outputs.phasors)
                phases = -np.unwrap(
                    np.angle(outputs.phasors[::BLOCK_SYMBOLS]) + loop.scalars[CARRIER_FREQUENCY] * self._block_starts
                )
                frequency_error = np.polyfit(self._block_starts, phases, 1)[0] if self.track_carrier else 0
                refitted.scalars[CARRIER_PHASE] = loop.scalars[CARRIER_PHASE]
                refitted.scalars[CARRIER_FREQUENCY] = loop.scalars[CARRIER_FREQUENCY] + frequency_error
                previous_mse = outputs.mse
                loop = refitted
                outputs = self._evaluate_loop(loop)
                if not outputs.mse < _CONVERGED_MSE_RATIO * previous_mse:
                    break
        # The in-sample error is biased low, because the weights were fitted to these decisions.
        weight_count = np.count_nonzero(loop.weights) + len(loop.feedback)
        overfit_factor = 1 + OVERFIT_PENALTY * weight_count / max(len(self.valid_indices), 1)
        return loop, (outputs.mse if outputs.mse < 1 else 1) * overfit_factor

    @property
    def _block_starts(self) -> Array:
        return np.arange(0, len(self.regressors), BLOCK_SYMBOLS)

    def _evaluate_loop(self, loop: TrackingLoop) -> LoopOutputs:
        """Run a copy of `loop` over the window, with carrier tracking and fixed weights."""
        return loop.copy().process_segment(
            self.segment,
            self.training_symbols,
            self.constellation,
            adapt_weights=False,
            track_carrier=self.track_carrier,
        )

    def _build_design_matrix(self, indices: Array) -> tuple[Array, slice]:
        """Return the regressors at `indices`, limited to the central taps that they determine, and those taps."""
        _, plane_count, span = self.regressors.shape
        half_width = max(len(indices) // (2 * _MIN_SYMBOLS_PER_WEIGHT * plane_count), 1)
        tap_slice = slice(max(span // 2 - half_width, 0), min(span // 2 + half_width + 1, span))
        return self.regressors[indices, :, tap_slice].reshape(len(indices), -1).astype(complex), tap_slice

    def _whiten_regressors(self, indices: Array) -> tuple[Array, Array, slice]:
        """Return the whitened regressors at `indices`, the whitening matrix, and the slice of taps used."""
        design, tap_slice = self._build_design_matrix(indices)
        factor = linalg.cholesky(_compute_gram(design) / len(design))
        whitening_matrix = linalg.solve_triangular(factor, np.eye(len(factor)))
        return design @ whitening_matrix, whitening_matrix, tap_slice

    def _solve_weights(self, indices: Array, targets: Array, phasors: Array) -> TrackingLoop:
        """Return a loop with the least-squares forward weights, bias and feedback for `targets` at `indices`."""
        loop = self.zero_loop.copy()
        design, tap_slice = self._build_design_matrix(indices)
        feedback_count, forward_count = len(loop.feedback), design.shape[1]
        past_targets = np.pad(targets, (feedback_count, 0))[indices[:, None] + np.arange(feedback_count)[::-1]]
        phasor_column = phasors[indices, None]
        design = np.hstack([design * phasor_column, phasor_column, past_targets])
        solution = linalg.cho_solve(
            linalg.cho_factor(_compute_gram(design)), targets[indices].conj().dot(design).conj()
        )
        loop.weights[:, tap_slice] = solution[:forward_count].reshape(len(loop.weights), -1)
        loop.bias[:], loop.feedback[:] = solution[forward_count], solution[forward_count + 1 :]
        return loop

    def _estimate_carrier(self, outputs: Array) -> tuple[float, float]:
        """Return the carrier phase by grid search, and the frequency by the Mth-power method.

        If E[s^M] is nonzero for the symbols s, `outputs**M` has a spectral line at M times the frequency offset.
        See Viterbi and Viterbi (1983).
        """
        candidate_orders = self.constellation.carrier_order, _FALLBACK_NONLINEARITY_ORDER
        frequency = max(self._find_spectral_line(outputs**order, order) for order in candidate_orders)[1]
        phases = np.linspace(-np.pi, np.pi, _PHASE_CANDIDATE_COUNT, endpoint=False)
        derotated = outputs[:_PHASE_SEARCH_SYMBOLS] * np.exp(
            -1j * (frequency * self.valid_indices[:_PHASE_SEARCH_SYMBOLS] + phases[:, None])
        )
        squared_errors = np.sum(np.abs(derotated - decide_symbols(derotated, self.constellation)) ** 2, axis=1)
        return phases[np.argmin(squared_errors * (1 + _PHASE_PENALTY_PER_RADIAN * np.abs(phases)))], frequency

    def _find_spectral_line(self, signal: Array, order: int) -> tuple[float, float]:
        """Return the normalised magnitude of the strongest line in `signal`, and its angular frequency / `order`."""
        padded = np.zeros(fft.next_fast_len(_ZERO_PADDING_FACTOR * len(self.regressors)), complex)
        padded[self.valid_indices] = signal
        offsets = fft.fftfreq(len(padded), order)
        magnitudes = np.abs(fft.fft(padded)) / (np.linalg.norm(signal) or 1)
        magnitudes[np.abs(offsets) > _MAX_FREQUENCY_OFFSET] = 0
        return magnitudes.max(), 2 * np.pi * offsets[magnitudes.argmax()]


def _compute_gram(design: Array) -> Array:
    """Return the Gram matrix of `design`, with a small ridge that makes it positive definite."""
    gram: Array = design.conj().T @ design
    gram[np.diag_indices_from(gram)] += _RIDGE_RATIO * gram.trace().real / len(gram) + 1e-12
    return gram


def _minimize_kurtosis(whitened: Array, initial_output: Array) -> Array:
    """Return unit-norm weights that minimise the output's kurtosis, starting from the fit to `initial_output`.

    A damped form of Shalvi and Weinstein (1993), "Super-exponential methods for blind deconvolution".
    """
    pseudoinverse = whitened.conj().T / len(whitened)
    weights: Array = pseudoinverse @ initial_output
    weights /= np.linalg.norm(weights) or 1
    for _ in range(_MAX_KURTOSIS_ITERATIONS):
        output = whitened @ weights
        # The negative fourth-order cross-cumulant of the output and the regressor.
        update = pseudoinverse @ (output * (2 - np.abs(output) ** 2) + np.mean(output**2) * output.conj())
        update = update / (np.linalg.norm(update) or 1) + _KURTOSIS_DAMPING * weights
        previous_weights, weights = weights, update / (np.linalg.norm(update) or 1)
        if np.linalg.norm(weights - previous_weights) < _KURTOSIS_TOLERANCE:
            break
    return weights

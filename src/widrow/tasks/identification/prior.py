"""An exponentially decaying Gaussian prior on the taps, with the scale and the decay that maximise the evidence.

See Chen, Ohlsson and Ljung (2012), "On the estimation of transfer functions, regularizations and Gaussian processes -
revisited".
"""

import copy
import functools

import numpy as np

from widrow.tasks.identification.evidence import compute_energy, compute_variance_inflation
from widrow.tasks.identification.normal_equations import LeastSquaresSolution, NormalEquations, NormalizedSignal
from widrow.tasks.identification.response import Response
from widrow.validation import Array

_ENERGY_STEP_RATIO = 8  # between the candidates for the weights' total prior variance
_MAX_ENERGY_STEP_COUNT = 12
_DECAYS = (0, 2, 4, 8, 16)  # the fall in the log of the variance over the window
_INITIAL_DECAY_INDEX = 2


def select_prior(
    x: NormalizedSignal,
    d: NormalizedSignal,
    equations: NormalEquations,
    delay: int,
    solution: LeastSquaresSolution,
    noise_variance: float,
) -> Array:
    """Return the `prior_precisions` for `equations`, whose unregularised `solution` starts at `delay`."""
    input_count = x.columns.shape[1]
    weights = solution.weights.reshape(input_count, -1).T
    noise_variance *= _estimate_variance_inflation(x, d, Response(weights, delay, solution.bias, 0, 0, ()))
    trial = copy.copy(equations)

    def compute_precisions(energy_step: int, decay_index: int) -> Array:
        profile = np.tile(np.exp(-np.linspace(0, _DECAYS[decay_index], len(weights))), input_count)
        return np.asarray(noise_variance * profile.sum() / (float(_ENERGY_STEP_RATIO) ** energy_step * profile))

    @functools.cache
    def compute_log_evidence(point: tuple[int, int]) -> float:
        if abs(point[0]) > _MAX_ENERGY_STEP_COUNT or not 0 <= point[1] < len(_DECAYS):
            return -np.inf
        trial.prior_precisions = compute_precisions(*point)
        factor, projections = trial.factorize_gram()
        log_determinant = np.log(factor.diagonal().real ** 2 / trial.prior_precisions).sum()
        return float(compute_energy(projections) / noise_variance - log_determinant)

    point = 0, _INITIAL_DECAY_INDEX
    for energy_change, decay_change in ((-1, 0), (1, 0), (0, 1), (0, -1)):
        while compute_log_evidence(
            neighbor := (point[0] + energy_change, point[1] + decay_change)
        ) > compute_log_evidence(point):
            point = neighbor
    return compute_precisions(*point)


def _estimate_variance_inflation(x: NormalizedSignal, d: NormalizedSignal, response: Response) -> float:
    """Return the factor by which the residual is stronger in the band of the output than white noise would be."""
    sample_count, startup_length = len(x.columns), len(response.numerators)
    inputs = x.read_segment(0, sample_count)
    output = response.filter_inputs(np.nan_to_num(inputs).T, np.zeros(len(inputs)))
    residual = d.read_segment(0, sample_count)[0] - output
    missing_counts = np.cumsum(np.isnan(inputs).any(axis=0))
    is_valid = (missing_counts[startup_length:] == missing_counts[:-startup_length]) & ~np.isnan(
        residual[startup_length:]
    )
    signals = (np.where(is_valid, values[startup_length:], 0) for values in (residual, output))
    return max(compute_variance_inflation(*signals), 1) if is_valid.any() else 1

"""Selection of a time-varying gain's process model by marginal likelihood, and the gain's posterior under it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from widrow.kernels.simd.split_complex import LANES
from widrow.tasks.cancellation.gains import kalman
from widrow.validation import Array

_JUMP_PENALTY = 16.0  # log evidence per jump, in addition to the cost of encoding its block index
_MAX_JUMP_COUNT = 24
_MIN_JUMP_SQUARED_RESIDUAL = 16.0  # in variances; a smaller one is unlikely to outweigh the penalty
_INITIAL_SLOPE_MEMORIES = 8  # the prior slope changes the gain by one prior standard deviation in this many memories
_MEMORY_REFINEMENT_FACTORS = (0.7, 0.85, 1, 1.2, 1.4)

# Time-varying process noise. A score ratio is a local mean squared score over its expected value.
_SCALE_VARIATION_PENALTY = 2.0  # log evidence per unit of total variation of log(process_noise_scale)
_MAX_SCALE_ITERATIONS = 5
_MIN_SCALE_IMPROVEMENT = 1  # log evidence
_SCORE_HALF_WIDTH_MEMORIES = 2  # half-width of the window that averages the squared scores
_SCORE_RATIO_THRESHOLD = 4  # the process noise is rescaled only if the score ratio reaches this in some block
_NEUTRAL_SCORE_RATIO = 2  # the score ratio that leaves the scale unchanged
_BURST_SCALE_THRESHOLD = 2  # blocks with a larger process_noise_scale count as a burst of process noise
_BURST_MEMORY_FACTORS = (1, 1.4, 2)


class GainModel(NamedTuple):
    """The process model: a random walk (`order` 1) or an integrated random walk (`order` 2).

    `memory` is the time constant of the smoother, in blocks, and determines the process noise.
    """

    order: int = 1
    memory: float = math.inf
    jumps: tuple[int, ...] = ()  # indices of the blocks that start with a step change
    process_noise_scale: Array | None = None  # multiplier for each block; None for constant process noise


class GainPosterior(NamedTuple):
    """The smoothed gain in each block, and the score statistics for a change of state there.

    `squared_scores / score_variances` are the squared auxiliary residuals of Harvey and Koopman (1992).
    """

    mean: Array
    variance: Array
    squared_scores: Array  # |r|**2, of shape (2, blocks): for the gain and for the slope
    score_variances: Array  # the diagonal of N, which is their expected value under the model
    log_evidence: float


class GainSmoother:
    """Kalman smoothing and model selection for one gain. `prior_variance` is that of its first value and its jumps."""

    def __init__(self, precision: Array, weighted_observation: Array, prior_variance: float) -> None:
        self.precision = precision
        self.prior_variance = prior_variance
        self._observation_parts = np.array([weighted_observation.real, weighted_observation.imag])
        self._is_complex = weighted_observation.dtype.kind == "c"
        self._block_count = len(precision)
        self._mean_precision = float(np.mean(precision)) + 1e-300

    def compute_posterior(self, model: GainModel) -> GainPosterior:
        history = np.empty((kalman.HISTORY_ROW_COUNT, self._block_count + LANES))
        log_evidence = self._run_filters([model], history)[0]
        mean, variance = np.empty(self._block_count, complex), np.empty(self._block_count)
        squared_scores, score_variances = np.empty((2, 2, self._block_count))
        kalman.run_kalman_smoother(history, mean, variance, squared_scores, score_variances)
        mean = mean if self._is_complex else mean.real
        return GainPosterior(mean, variance, squared_scores, score_variances, log_evidence)

    def _run_filters(self, models: Sequence[GainModel], history: Array) -> list[float]:
        """Return each model's log evidence against a zero gain, less the penalties for jumps and varying noise.

        There are at most LANES `models`, and they differ only in their order and memory.
        """
        variances = np.zeros((3, LANES))
        for lane, (order, memory, _, _) in enumerate(models):
            variances[order - 1, lane] = memory ** (-2.0 * order) / self._mean_precision
            slope_horizon = min(self._block_count, _INITIAL_SLOPE_MEMORIES * memory)
            variances[2, lane] = self.prior_variance / slope_horizon**2 * (order - 1)
        jumps, scale = models[0].jumps, models[0].process_noise_scale
        penalty = len(jumps) * (_JUMP_PENALTY + 2 * math.log(self._block_count))
        if scale is None:
            scale = np.ones(self._block_count)
        else:
            penalty += _SCALE_VARIATION_PENALTY * np.abs(np.diff(np.log(scale))).sum()
        jump_variances = np.zeros(self._block_count)
        jump_variances[[0, *jumps]] = self.prior_variance
        energies, products = np.empty(LANES), np.empty((-(-self._block_count // kalman.BLOCKS_PER_PRODUCT), LANES))
        kalman.run_kalman_filters(
            self.precision, self._observation_parts, variances, scale, jump_variances, history, energies, products
        )
        log_evidences: list[float] = (energies + np.log(products.T).sum(axis=1) - penalty).tolist()
        return log_evidences[: len(models)]

    def select_model(self, min_memory: float, max_memory: float) -> GainModel:
        """Return the model with the largest log evidence, for a memory from `min_memory` to `max_memory` blocks."""
        max_grid_memory = min(max_memory, self._block_count / 2) if min_memory < max_memory else max_memory
        memories = (
            max_grid_memory / 2.0 ** np.arange(1 + max(math.log2(max_grid_memory / min_memory), 0) // 1)
        ).tolist()
        grid = [GainModel(1, max_memory)] + [GainModel(order, memory) for order in (1, 2) for memory in memories]
        best = self._select_best(grid)
        if self._has_outlier(best[1]) and (detected_jumps := self._detect_jumps(grid[0])):
            # Without process noise, a smooth change is fitted by many steps. Keep only the jumps that are still needed
            # with process noise (backward elimination).
            model = self._select_best(candidate._replace(jumps=detected_jumps) for candidate in grid)[1]
            for jump in detected_jumps:
                other_jumps = tuple(other for other in model.jumps if other != jump)
                model = self._select_best([model, model._replace(jumps=other_jumps)])[1]
            best = self._select_best([best[1], *(candidate._replace(jumps=model.jumps) for candidate in grid)])
        if min_memory < max_memory and best[1].memory < max_grid_memory:
            refined_memories = (best[1].memory * factor for factor in _MEMORY_REFINEMENT_FACTORS)
            best = self._select_best(
                best[1]._replace(memory=memory) for memory in refined_memories if memory >= min_memory
            )
            best = self._fit_process_noise_scale(*best, min_memory)
        return best[1]

    def _select_best(self, models: Iterable[GainModel]) -> tuple[float, GainModel]:
        scored: list[tuple[float, GainModel]] = []
        for _, group in itertools.groupby(models, lambda model: (model.jumps, id(model.process_noise_scale))):
            for batch in itertools.batched(group, LANES, strict=False):
                scored += zip(self._run_filters(batch, np.empty((0, 0))), batch, strict=True)
        return max(scored, key=lambda pair: pair[0])

    def _has_outlier(self, model: GainModel) -> bool:
        """Return whether an auxiliary residual is too large for `model`, as it would be at a jump."""
        posterior = self.compute_posterior(model)
        squared_residuals = posterior.squared_scores[0, 1:] / posterior.score_variances[0, 1:]
        return bool(squared_residuals.max() > _MIN_JUMP_SQUARED_RESIDUAL)

    def _detect_jumps(self, model: GainModel) -> tuple[int, ...]:
        """Add jumps greedily, each at the largest auxiliary residual, while the log evidence increases."""
        posterior = self.compute_posterior(model)
        while len(model.jumps) < _MAX_JUMP_COUNT:
            block_index = int((posterior.squared_scores[0] / posterior.score_variances[0])[1:].argmax()) + 1
            candidate = model._replace(jumps=tuple(sorted({*model.jumps, block_index})))
            candidate_posterior = self.compute_posterior(candidate)
            if candidate_posterior.log_evidence <= posterior.log_evidence:
                break
            posterior, model = candidate_posterior, candidate
        return model.jumps

    def _fit_process_noise_scale(
        self, log_evidence: float, model: GainModel, min_memory: float
    ) -> tuple[float, GainModel]:
        """Increase the process noise where the squared scores far exceed their variance, and try reducing it elsewhere.

        This is a heuristic, local variant of the fixed-point update for a variance parameter.
        """
        for _ in range(_MAX_SCALE_ITERATIONS):
            posterior = self.compute_posterior(model)
            order = model.order
            taper = np.hanning(min(2 * int(_SCORE_HALF_WIDTH_MEMORIES * model.memory) + 3, self._block_count))
            squared_scores, score_variances = (
                np.convolve(statistic[order - 1], taper, "same")
                for statistic in (posterior.squared_scores, posterior.score_variances)
            )
            if (squared_scores < _SCORE_RATIO_THRESHOLD * score_variances).all():
                break
            previous_scale = 1 if model.process_noise_scale is None else model.process_noise_scale
            scale = np.maximum(previous_scale * squared_scores / (_NEUTRAL_SCORE_RATIO * score_variances), 1)
            candidates = []
            for factor in _BURST_MEMORY_FACTORS:  # a longer memory between bursts, with the same process noise in them
                memory = factor * model.memory
                compensated_scale = scale * factor ** np.where(scale > _BURST_SCALE_THRESHOLD, 2 * order, 0)
                max_scale = (2 * memory / min_memory) ** (2 * order)
                candidates.append(GainModel(order, memory, model.jumps, np.minimum(compensated_scale, max_scale)))
            best = self._select_best(candidates)
            if best[0] <= log_evidence + _MIN_SCALE_IMPROVEMENT:
                break
            log_evidence, model = best
        return log_evidence, model


def get_snapshot_times(sample_count: int, snapshot_count: int = 64) -> Array:
    """Return the sample indices at which a time-varying path is reported."""
    return ((np.arange(snapshot_count) + 0.5) * sample_count / snapshot_count).astype(np.int64)


def interpolate_blocks(block_values: Array, block_size: int, sample_count: int, jumps: tuple[int, ...] = ()) -> Array:
    """Interpolate linearly between block centres, with a step at the start of each block in `jumps`."""
    offsets = (np.arange(block_size) - (block_size - 1) / 2) / block_size
    slopes = np.diff(block_values, prepend=block_values[0], append=block_values[-1])
    slopes[list(jumps)] = 0
    coefficients = np.column_stack([block_values, slopes[:-1], slopes[1:]])
    samples: Array = coefficients @ np.array([np.ones(block_size), np.minimum(offsets, 0), np.maximum(offsets, 0)])
    return samples.ravel()[:sample_count]

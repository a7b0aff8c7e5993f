"""Compiled loops of the synchroniser: interpolation, block powers and ridge tracking."""

import cmath

import numpy as np

from widrow.kernels.jit import inline, kernel
from widrow.kernels.simd.pointers import Pointer, allocate_stack, get_pointer
from widrow.kernels.simd.vectors import fma, load, reduce_sum_four, store, zeros
from widrow.validation import Array

INTERPOLATOR_TAP_COUNT = 8
POSITION_FRACTION_BITS = 32  # fixed-point positions make the output independent of where a call starts
TABLE_INDEX_BITS = 8
_LANE_COUNT = 4
RIDGE_MAX_STEP_BINS = 8
_RIDGE_STEP_COST = 0.15  # per squared bin, in units of the mean power


@inline
def _multiply_taps(samples: Pointer, table: Pointer, position: int) -> object:
    """Return four partial sums of the interpolated value at the fixed-point `position`."""
    table_index = (position >> (POSITION_FRACTION_BITS - TABLE_INDEX_BITS)) & (2**TABLE_INDEX_BITS - 1)
    x, taps = samples + (position >> POSITION_FRACTION_BITS), table + table_index * INTERPOLATOR_TAP_COUNT
    partial_sums = fma(load(taps, _LANE_COUNT), load(x, _LANE_COUNT), zeros(x, _LANE_COUNT))
    return fma(load(taps + _LANE_COUNT, _LANE_COUNT), load(x + _LANE_COUNT, _LANE_COUNT), partial_sums)


@kernel
def interpolate_blocks(samples: Array, table: Array, positions: Array, phases: Array, output: Array) -> None:
    """Write to each row of `output` equally spaced, derotated samples between two of `positions` and `phases`.

    `positions` ascend, and locate the interpolator's first tap. The row length is a multiple of 4.
    """
    block_count, block_length = output.shape
    x, taps = get_pointer(samples), get_pointer(table)
    initial_phasors = allocate_stack(x, _LANE_COUNT)
    zero_vector = zeros(x, _LANE_COUNT)
    for block in range(block_count):
        position = positions[block]
        step = (positions[block + 1] - position) // block_length
        phasor = cmath.rect(1.0, -phases[block])
        phasor_step = cmath.rect(1.0, (phases[block] - phases[block + 1]) / block_length)
        for lane in range(_LANE_COUNT):
            initial_phasors[lane] = np.complex64(phasor)
            phasor *= phasor_step
        phasors = load(initial_phasors, _LANE_COUNT)
        vector_step = np.complex64((phasor_step * phasor_step) * (phasor_step * phasor_step))
        target = get_pointer(output) + block * block_length
        for index in range(0, block_length, _LANE_COUNT):
            values = reduce_sum_four(
                _multiply_taps(x, taps, position),
                _multiply_taps(x, taps, position + step),
                _multiply_taps(x, taps, position + 2 * step),
                _multiply_taps(x, taps, position + 3 * step),
            )
            store(target + index, fma(phasors, values, zero_vector))
            phasors = fma(vector_step, phasors, zero_vector)
            position += _LANE_COUNT * step


@kernel
def measure_variances(samples: Array, boundaries: Array, first_sample: int, variances: Array) -> None:
    """Write the variance between successive `boundaries`, where `samples[0]` has the index `first_sample`.

    It is NaN for a block that has a gap, or that is not within `samples`.
    """
    for block in range(len(variances)):
        start, stop = int(boundaries[block]) - first_sample, int(boundaries[block + 1]) - first_sample
        variances[block] = np.nan
        if not 0 <= start < stop <= len(samples):
            continue
        x, count = get_pointer(samples) + start, stop - start
        real_sum = imaginary_sum = energy = 0.0
        for index in range(count):
            difference = x[index] - x[0]  # avoids cancellation if there is a large offset
            real, imaginary = np.float64(difference.real), np.float64(difference.imag)
            real_sum += real
            imaginary_sum += imaginary
            energy += real * real + imaginary * imaginary
        variances[block] = (energy - (real_sum * real_sum + imaginary_sum * imaginary_sum) / count) / count


@kernel
def find_power_step(powers: Array, reference_count: int, min_ratio: float) -> int:
    """Return the first index from which two `powers` differ by `min_ratio` from the mean of those before; or -1."""
    for index in range(reference_count, len(powers) - 1):
        reference = 0.0
        for lag in range(reference_count):
            reference += powers[index - 1 - lag] / reference_count
        first, second = powers[index], powers[index + 1]
        if first > min_ratio * reference and second > min_ratio * reference:
            return index
        if min_ratio * first < reference and min_ratio * second < reference:
            return index
    return -1


@kernel
def find_ridge(scores: Array, path: Array, scratch: Array) -> None:
    """Write the bin of each frame on the best continuous path through `scores`, by the Viterbi algorithm.

    `scores` has shape (frames, bins), is circular in frequency, and is overwritten. `path` is not wrapped.
    `scratch` has two rows of `bins + 2 * RIDGE_MAX_STEP_BINS` elements.
    """
    frame_count, bin_count = scores.shape
    previous, best = get_pointer(scratch), get_pointer(scratch) + scratch.shape[1]
    for frame in range(1, frame_count):
        for index in range(bin_count):
            previous[index + RIDGE_MAX_STEP_BINS] = best[index] = scores[frame - 1, index]
        for index in range(RIDGE_MAX_STEP_BINS):
            previous[index] = previous[index + bin_count]
            previous[index + bin_count + RIDGE_MAX_STEP_BINS] = previous[index + RIDGE_MAX_STEP_BINS]
        for step in range(-RIDGE_MAX_STEP_BINS, RIDGE_MAX_STEP_BINS + 1):
            cost, shifted = np.float32(_RIDGE_STEP_COST * step**2), previous + (RIDGE_MAX_STEP_BINS + step)
            for index in range(bin_count):
                best[index] = max(best[index], shifted[index] - cost)
        for index in range(bin_count):
            scores[frame, index] += best[index]
    path[-1] = 0
    for index in range(bin_count):
        if scores[-1, index] > scores[-1, path[-1]]:
            path[-1] = index
    for frame in range(frame_count - 2, -1, -1):
        best_score = -np.inf
        for step in range(-RIDGE_MAX_STEP_BINS, RIDGE_MAX_STEP_BINS + 1):
            score = scores[frame, (path[frame + 1] + step) % bin_count] - _RIDGE_STEP_COST * step**2
            if score > best_score:
                best_score, path[frame] = score, path[frame + 1] + step

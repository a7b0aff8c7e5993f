"""Causal repair of a reference's glitches, steps and jumps to a rail.

A difference far larger than any recent one is subtracted at once, as an offset. The offset is dropped if more large
differences follow, which marks the onset of a real signal, or when the reference returns to its level.
"""

import math

import numpy as np

from widrow.kernels.jit import kernel
from widrow.tasks.cancellation.engine import Finding
from widrow.validation import Array

_WARMUP_SAMPLES = 256
_MIN_JUMP_RATIO = 4.0  # over the decaying peak of the differences
_PEAK_MEMORY_SECONDS = 30
_TRIAL_SAMPLES = 8  # after a jump, in which another large difference cancels it
_SIMILAR_FRACTION = 0.25  # of a jump, for a difference to be comparable or a level to be restored
_MAX_STEP_COUNT = 2  # more are taken as the reference's own, such as a staircase

(
    _SAMPLE_COUNT,
    _PREVIOUS,  # the last finite sample
    _PREVIOUS_COUNT,  # the sample count there
    _PEAK,  # of the magnitude of ordinary differences
    _OFFSET,
    _JUMP,  # the last one
    _JUMP_AGE,  # in samples
    _STEP_COUNT,
    _FIRST_STEP_SAMPLE,
    _RAIL_COUNT,  # jumps that were followed by equal samples
    _FIRST_RAIL_SAMPLE,
) = range(11)


@kernel
def _repair_jumps(reference: Array, states: Array, peak_decay: float, repaired: Array) -> None:
    """`reference` and `repaired` are flat, with the references interleaved."""
    for index in range(len(states)):
        state = states[index]
        count, previous, peak = state[_SAMPLE_COUNT].real, state[_PREVIOUS], state[_PEAK].real
        previous_count = state[_PREVIOUS_COUNT].real
        offset, jump, age = state[_OFFSET], state[_JUMP], state[_JUMP_AGE].real
        for n in range(index, len(reference), len(states)):
            value = repaired[n] = reference[n]
            count += 1
            if not abs(value) < math.inf:
                continue
            is_contiguous = count == previous_count + 1 and count > 1  # any change across a gap is plausible
            difference = value - previous if is_contiguous else 0
            previous, previous_count = value, count
            size, age = abs(difference), age + 1
            is_large = size > _MIN_JUMP_RATIO * peak and peak > 0 and count > _WARMUP_SAMPLES
            if offset == 0 and not is_large:
                peak = max(peak * peak_decay, size)
                continue
            is_on_trial = jump != 0 and age <= _TRIAL_SAMPLES
            if is_on_trial and (is_large or size > _SIMILAR_FRACTION * abs(jump)):
                offset, peak, jump = offset - jump, max(size, abs(jump)), 0
            elif is_large and abs(offset + difference) < _SIMILAR_FRACTION * abs(offset):
                offset, peak, jump = 0, size, 0
            elif is_large and state[_STEP_COUNT].real < _MAX_STEP_COUNT:
                offset, jump, age = offset + difference, difference, 0
            else:
                peak = max(peak * peak_decay, size)
            is_at_rail = jump != 0 and size == 0 and is_contiguous
            if jump != 0 and age == _TRIAL_SAMPLES:
                column = _RAIL_COUNT if is_at_rail else _STEP_COUNT
                state[column + 1] = state[column + 1] if state[column] != 0 else count - age - 1
                state[column] += 1
            repaired[n] = math.nan if is_at_rail else value - offset
        state[_SAMPLE_COUNT], state[_PREVIOUS], state[_PEAK] = count, previous, peak
        state[_PREVIOUS_COUNT] = previous_count
        state[_OFFSET], state[_JUMP], state[_JUMP_AGE] = offset, jump, age


class JumpRepair:
    """Holds the state for each reference in a row of `states`."""

    def __init__(self, reference_count: int, fs: float, dtype: type) -> None:
        self.states: Array = np.zeros((reference_count, _FIRST_RAIL_SAMPLE + 1), dtype)
        self._peak_decay = math.exp(-1 / max(_PEAK_MEMORY_SECONDS * fs, _WARMUP_SAMPLES))

    def repair(self, reference: Array) -> Array:
        """Return a copy of the flat, interleaved `reference` without its jumps."""
        repaired = np.empty(len(reference), reference.dtype)
        _repair_jumps(reference, self.states, self._peak_decay, repaired)
        return repaired

    def get_findings(self) -> list[Finding]:
        findings = []
        for index, state in enumerate(self.states.real):
            if state[_STEP_COUNT]:
                findings.append(Finding("step", index, int(state[_FIRST_STEP_SAMPLE]), int(state[_STEP_COUNT])))
            if state[_RAIL_COUNT]:
                findings.append(Finding("saturation", index, int(state[_FIRST_RAIL_SAMPLE]), int(state[_RAIL_COUNT])))
        return findings

"""One pass of an `Equalizer` over a recording, keeping only the decisions that can be trusted."""

import copy
import itertools
import math
from dataclasses import dataclass

import numpy as np

from widrow.tasks.equalization.acquisition import OVERFIT_PENALTY, WINDOW_SYMBOLS
from widrow.tasks.equalization.alignment import (
    MIN_ALIGNED_RUN_SYMBOLS,
    Alignment,
    align_to_previous_run,
    align_to_training,
)
from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.live import Equalizer
from widrow.tasks.equalization.segmentation import find_locked_symbols
from widrow.tasks.equalization.tracking import decide_symbols
from widrow.tasks.equalization.validation import contains_data, estimate_error_rate
from widrow.tasks.signals import find_runs
from widrow.validation import Array

_MIN_RUN_SYMBOLS = 32
_MAX_BRIDGED_GAP_SYMBOLS = 32  # the carrier loop keeps its phase across this many missing symbols
_MIN_VERIFIED_SYMBOLS = 16  # training symbols within a run
_MIN_VERIFIED_FRACTION = 0.8


@dataclass
class Decoding:
    """The outputs for the symbols of a stream. `symbols` is NaN where they could not be decoded."""

    soft: Array
    symbols: Array
    equalizer: Equalizer
    training_lag: int | None  # the index of the first training symbol; None if the training was not matched
    is_ambiguous: bool  # whether the training matches at several lags or rotations
    aligned_count: int  # decoded symbols with one delay and rotation: that of the training, or the most common
    misaligned_index: int | None  # the first decoded symbol whose delay or rotation may differ from those before it
    evm: float
    error_rate: float  # expected among the decoded symbols
    frequencies: Array  # the PLL's for each block, in radians per symbol


def decode_stream(
    rows: Array, training: Array | None, prototype: Equalizer, window_length: int, *, is_blind: bool
) -> Decoding:
    """Equalise `rows`, one for each symbol, with a copy of the new equaliser `prototype`.

    It acquires on the first `window_length` symbols. If `is_blind`, `training` serves only to align the decisions.
    """
    equalizer, constellation = copy.deepcopy(prototype), prototype.constellation
    half_width = equalizer.delay  # of the forward filter, in symbols
    # NaN padding flushes the last symbols through the filter.
    stream = np.append(rows, np.full(half_width * rows.shape[1], np.nan, rows.dtype))
    equalizer.prepare(stream[: window_length * rows.shape[1]], None if is_blind else training)
    was_locked = equalizer.locked
    soft, symbols, intervals = equalizer._process_chunk(stream, None if is_blind else training)
    soft, symbols = soft[half_width:], symbols[half_width:]

    is_complex = rows.dtype.kind == "c"
    squared_errors = np.abs((soft - symbols) * (1 / constellation.scale)) ** 2
    overfit_factor = 1 + OVERFIT_PENALTY * (np.count_nonzero(equalizer.weights) + equalizer.feedback) / len(rows)
    runs = []
    if was_locked or equalizer.locked or any(interval.is_locked for interval in intervals):
        restarts = [interval.stop - half_width for interval in intervals if interval.is_reacquired]
        runs = _find_locked_runs(
            squared_errors, constellation.get_lock_threshold(is_complex) / overfit_factor, restarts
        )

    known_symbols, training_lag, is_ambiguous = np.empty(0), None, False
    if training is not None:
        known_symbols = constellation.normalize_training(training)
        prefix = constellation.normalize_symbols(soft[:WINDOW_SYMBOLS])
        alignment, is_ambiguous = align_to_training(prefix, known_symbols, constellation)
        if alignment:
            training_lag = alignment.lag
            _realign_outputs((soft, symbols), range(len(soft)), alignment._replace(lag=0), constellation)
            known_symbols = np.append(np.full(training_lag, np.nan), known_symbols)

    groups = _group_runs(rows, soft, symbols, runs, constellation)
    if training_lag is None:
        groups = [group for group in groups if _has_data(group, symbols, constellation)]
        aligned_count = max((sum(map(len, group)) for group in groups), default=0)
        misaligned_index = groups[1][0].start if len(groups) > 1 else None
    else:
        is_verified = [_matches_training(group, symbols, known_symbols, constellation) for group in groups]
        misaligned_index = None if all(is_verified) else groups[is_verified.index(False)][0].start
        groups = list(itertools.compress(groups, is_verified))
        aligned_count = sum(len(run) for group in groups for run in group)

    is_decoded = np.zeros(len(symbols), bool)
    for run in itertools.chain.from_iterable(groups):
        is_decoded[run.start : run.stop] = True
    symbols[~is_decoded] = np.nan
    is_finite = ~np.isnan(squared_errors)
    decoded_errors = squared_errors[is_decoded & is_finite]
    measured_errors = decoded_errors if len(decoded_errors) else squared_errors[is_finite]
    evm = math.sqrt(measured_errors.mean(dtype=float)) if len(measured_errors) else math.nan
    error_rate = estimate_error_rate(decoded_errors, constellation, is_complex=is_complex)
    phasors = np.concatenate([interval.phasors for interval in intervals])
    frequencies = np.angle(phasors[:, 0] * phasors[:, 1].conj())
    return Decoding(
        soft,
        symbols,
        equalizer,
        training_lag,
        is_ambiguous,
        aligned_count,
        misaligned_index,
        evm,
        error_rate,
        frequencies,
    )


def _find_locked_runs(squared_errors: Array, threshold: float, restarts: list[int]) -> list[range]:
    """Return the runs of low error. They also end at a long gap, and where the equaliser reacquired the signal."""
    is_locked = find_locked_symbols(squared_errors, threshold)
    for start, stop in find_runs(np.isnan(squared_errors)):
        if stop - start > _MAX_BRIDGED_GAP_SYMBOLS:
            is_locked[start:stop] = False
    runs: list[range] = []
    for start, stop in find_runs(is_locked).tolist():
        boundaries = [start, *(index for index in restarts if start < index < stop), stop]
        runs += itertools.starmap(range, itertools.pairwise(boundaries))
    return [run for run in runs if len(run) >= _MIN_RUN_SYMBOLS]


def _group_runs(
    rows: Array, soft: Array, symbols: Array, runs: list[range], constellation: Constellation
) -> list[list[range]]:
    """Return groups of runs with a common delay and rotation, to which their outputs are corrected in place."""
    groups = [[run] for run in runs[:1]]
    decisions = constellation.normalize_symbols(symbols) if len(runs) > 1 else symbols
    for run in runs[1:]:
        # A run too short to estimate the channel from must not separate its neighbours.
        group = next(
            (group for group in reversed(groups) if max(map(len, group)) > MIN_ALIGNED_RUN_SYMBOLS), groups[-1]
        )
        previous_run = next((other for other in reversed(group) if len(other) > MIN_ALIGNED_RUN_SYMBOLS), group[-1])
        if alignment := align_to_previous_run(rows, decisions, previous_run, run, constellation):
            run = _realign_outputs((soft, symbols), run, alignment, constellation)
            decisions[run.start : run.stop] = constellation.normalize_symbols(symbols[run.start : run.stop])
            group.append(run)
        else:
            groups.append([run])
    return groups


def _realign_outputs(
    outputs: tuple[Array, Array], run: range, alignment: Alignment, constellation: Constellation
) -> range:
    """Apply `alignment` to the soft outputs and decisions of `run`, in place. Return the part that stays in it."""
    lag, rotation = alignment
    if not lag and rotation == 1:
        return run
    target = range(run.start + max(-lag, 0), run.stop - max(lag, 0))
    for output, is_decision in zip(outputs, (False, True), strict=True):
        values = constellation.normalize_symbols(output[target.start + lag : target.stop + lag]) * rotation
        if is_decision:  # removes the rounding error of the rotation
            values = np.where(np.isnan(values), np.nan, decide_symbols(values, constellation))
        values = constellation.center + constellation.scale * values
        output[target.start : target.stop] = values if output.dtype.kind == "c" else values.real
    return target


def _has_data(group: list[range], symbols: Array, constellation: Constellation) -> bool:
    return any(contains_data(symbols[run.start : run.stop], constellation) for run in group)


def _matches_training(group: list[range], symbols: Array, known_symbols: Array, constellation: Constellation) -> bool:
    """Return whether the decisions in `group` agree with the training symbols that it covers."""
    indices = np.concatenate([np.arange(run.start, min(run.stop, len(known_symbols))) for run in group])
    distances = np.abs(constellation.normalize_symbols(symbols[indices]) - known_symbols[indices])
    distances = distances[~np.isnan(distances)]
    min_count = min(_MIN_VERIFIED_SYMBOLS, int(np.sum(~np.isnan(known_symbols))) // 2)
    return len(distances) >= min_count and np.mean(distances < constellation.min_distance / 2) >= _MIN_VERIFIED_FRACTION

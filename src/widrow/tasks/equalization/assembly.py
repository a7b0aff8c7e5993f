"""Assembly of the decoded regions of a recording into one `Equalization`."""

import math

import numpy as np

from widrow.tasks.equalization.acquisition import WINDOW_SYMBOLS
from widrow.tasks.equalization.decoding import Decoding
from widrow.tasks.equalization.live import Equalizer
from widrow.tasks.equalization.regions import DecodedRegion
from widrow.tasks.equalization.result import MAX_LOCKED_ERROR_RATE, MIN_LOCKED_FRACTION, Burst, Equalization
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS
from widrow.tasks.formatting import format_count
from widrow.validation import Array

_TRAJECTORY_STEP_SYMBOLS = 64
_MAX_TRAJECTORY_POINT_COUNT = 1000
_RATE_AVERAGE_SYMBOLS = 256


def build_result(
    regions: list[DecodedRegion], samples: Array, settings: Equalizer, *, has_training: bool
) -> Equalization:
    """Join `regions`, with a symbol for each nominal period between them, and any first training symbol at index 0."""
    period = settings.samples_per_symbol
    starts, row_count, position = [], 0, 0.0
    for region in regions:
        starts.append(row_count + max(round((region.track.get_position(0) - position) / period), 0))
        row_count, position = starts[-1] + len(region.rows), region.track.get_position(len(region.rows))
    row_count += max(int((len(samples) - position) / period), 0)

    # Bursts before the first one with training have no place in an output that starts at that training.
    first_trained = next((index for index, region in enumerate(regions) if region.delay is not None), None)
    delay = None if first_trained is None else starts[first_trained] + (regions[first_trained].delay or 0)
    regions, starts = regions[first_trained:], [start - (delay or 0) for start in starts[first_trained:]]
    soft, symbols = np.zeros(row_count, regions[0].soft.dtype), np.full(row_count, np.nan, regions[0].soft.dtype)
    bursts, notes = [], []
    for start, region in zip(starts, regions, strict=True):
        target = slice(max(start, 0), start + len(region.rows))
        soft[target] = region.soft[max(-start, 0) :]
        is_kept = delay is None or region.delay is not None
        if is_kept:
            symbols[target] = region.symbols[max(-start, 0) :]
            notes += _list_notes(region.decoding, start + region.first_decoded_row, has_training=has_training)
        decoded_count = min(region.decoding.aligned_count, int(np.sum(~np.isnan(symbols[target]))))
        bursts.append(_describe_burst(region, start, decoded_count, settings, has_training=has_training))

    signal_counts = [region.signal_count for region in regions]
    locked_share = float(np.average([burst.locked_share for burst in bursts], weights=signal_counts))
    if delay is not None and (untrained_count := sum(region.delay is None for region in regions)):
        notes.append(
            f"The training symbols were not found in {format_count(untrained_count, 'burst')}, "
            "so those symbols are NaN and only soft is given."
        )
    if first_trained:
        notes.append(f"The output omits {format_count(first_trained, 'burst')} before the first training symbols.")
    if locked_share < MIN_LOCKED_FRACTION:
        notes.append("Check the constellation and samples_per_symbol; training, more taps or feedback may help.")
    decoded_counts = np.array([region.decoding.aligned_count for region in regions])
    weights = decoded_counts if decoded_counts.any() else np.array(signal_counts)
    mse = np.average(np.where(weights, [burst.evm**2 for burst in bursts], 0), weights=weights)
    main_index = int(weights.argmax())
    main_region, main_span = regions[main_index], bursts[main_index].samples
    return Equalization(
        soft=soft,
        symbols=symbols,
        span=slice(bursts[0].span.start, bursts[-1].span.stop),
        evm=math.sqrt(mse),
        locked_share=locked_share,
        delay=delay,
        equalizer=main_region.decoding.equalizer,
        received=samples[main_span][: round(WINDOW_SYMBOLS * period)].copy(),
        notes=tuple(dict.fromkeys(notes)),
        bursts=tuple(bursts),
        samples_per_symbol=period,
        fs=settings.fs,
        _is_resampled=any(region.is_resampled for region in regions),
        _main_burst=bursts[main_index],
        _is_reliable=all(
            region.is_reliable(has_training=has_training)
            for region, weight in zip(regions, weights, strict=True)
            if weight
        ),
    )


def _describe_burst(
    region: DecodedRegion, first_index: int, decoded_count: int, settings: Equalizer, *, has_training: bool
) -> Burst:
    """Return the report on `region`, whose first row has the index `first_index` in the result."""
    span, track, decoding = region.span, region.track, region.decoding
    point_count = min(len(span) // _TRAJECTORY_STEP_SYMBOLS + 2, _MAX_TRAJECTORY_POINT_COUNT)
    row_indices = np.linspace(span.start, span.stop, point_count).round()
    positions = track.evaluate(row_indices)[0]
    # The track may follow phase noise, so its rates are averaged.
    starts = np.clip(
        row_indices - _RATE_AVERAGE_SYMBOLS / 2, span.start, max(span.stop - _RATE_AVERAGE_SYMBOLS, span.start)
    )
    increments = np.subtract(track.evaluate(starts + _RATE_AVERAGE_SYMBOLS), track.evaluate(starts))
    periods, frequencies = increments / _RATE_AVERAGE_SYMBOLS
    frequencies += _smooth_loop_frequency(decoding, row_indices - region.first_decoded_row)
    frequency_offsets = frequencies / (2 * np.pi * periods) * (settings.fs or 1)
    locked_share = decoded_count / region.signal_count
    return Burst(
        span=slice(first_index + span.start, first_index + span.stop),
        samples=slice(max(round(positions[0]), 0), round(positions[-1])),
        locked=locked_share >= MIN_LOCKED_FRACTION and region.is_reliable(has_training=has_training),
        locked_share=locked_share,
        evm=decoding.evm,
        clock_offset=None if region.clock_offset is None else 1e6 * region.clock_offset,
        symbol_indices=first_index + row_indices,
        sample_positions=positions,
        frequency_offsets=frequency_offsets,
    )


def _smooth_loop_frequency(decoding: Decoding, symbol_indices: Array) -> Array:
    """Return the PLL's frequency at `symbol_indices`, from the decoded blocks if any: it wanders in noise."""
    blocks = np.flatnonzero(~np.isnan(decoding.symbols[::BLOCK_SYMBOLS]))
    blocks = blocks if len(blocks) else np.arange(len(decoding.frequencies))
    group_length = min(len(blocks), _RATE_AVERAGE_SYMBOLS // BLOCK_SYMBOLS)
    groups = blocks[: len(blocks) - len(blocks) % group_length].reshape(-1, group_length)
    frequencies = np.median(decoding.frequencies[groups], axis=1)
    return np.asarray(np.interp(symbol_indices, BLOCK_SYMBOLS * groups.mean(axis=1), frequencies))


def _list_notes(decoding: Decoding, offset: int, *, has_training: bool) -> list[str]:
    """Return the notes on the delay, the rotation and the error rate. `offset` converts indices of `decoding`."""
    is_blind = decoding.training_lag is None
    notes = []
    if not has_training:
        notes.append("Without training, the delay and the constellation's rotation are unknown.")
    elif is_blind:
        notes.append(
            "The training symbols were not found, so the delay and the constellation's rotation are unknown; "
            "check training and samples_per_symbol."
        )
    elif decoding.is_ambiguous:
        notes.append(
            "The training symbols match at several delays or rotations, so these are ambiguous; "
            "use a sequence that does not repeat, such as the preamble with its sync word."
        )
    if decoding.misaligned_index is not None:
        consequence = "may differ" if is_blind else "are unknown, so those symbols are NaN and only soft is given"
        notes.append(
            f"Lock was lost and regained at symbol {decoding.misaligned_index + offset:,}; "
            f"after that, the delay and the rotation {consequence}."
        )
    if decoding.error_rate > MAX_LOCKED_ERROR_RATE:
        notes.append(f"At this EVM, about {decoding.error_rate:.0%} of the decisions are wrong.")
    return notes

"""`equalize`: offline equalisation of a complete recording."""

import itertools
import math

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.labels import sort_by_time
from widrow.tasks.equalization.alignment import align_to_previous_run
from widrow.tasks.equalization.assembly import build_result
from widrow.tasks.equalization.bursts import find_bursts
from widrow.tasks.equalization.live import Equalizer
from widrow.tasks.equalization.passes import MIN_SYMBOL_COUNT
from widrow.tasks.equalization.regions import BURST_MARGIN_SYMBOLS, DecodedRegion, decode_region
from widrow.tasks.equalization.result import MIN_LOCKED_FRACTION, Equalization
from widrow.tasks.signals import as_columns
from widrow.validation import Array, as_numeric_array


def equalize(
    received: ArrayLike,
    constellation: str | ArrayLike,
    training: ArrayLike | None = None,
    samples_per_symbol: float = 1,
    *,
    fs: float | None = None,
    taps: int | None = None,
    feedback: int = 0,
    synchronize: bool = True,
    axis: int = 0,
) -> Equalization:
    """Recover the transmitted symbols: find each burst, its clock and its carrier, and remove intersymbol interference.

    Parameters
    ----------
    received
        One channel of baseband samples, in any units; they may be real if the constellation is. Non-finite samples
        are treated as gaps.
    constellation
        "bpsk", "qpsk", "8psk", "pam4", "16qam", "64qam" or similar, with unit power; or an array of points.
    training
        The first symbols of each burst, with NaN if unknown. Then `symbols[k]` is the decision for `training[k]`.
        Without it, acquisition is blind, and the delay and the constellation's rotation stay unknown.
    samples_per_symbol
        The nominal rate: 1, or any number from 2 to 64. From 2, the symbol clock is recovered.
    fs
        The sampling rate in Hz, for the report.
    taps
        The forward filter's length in samples; by default 31 symbols, or fewer at high rates.
    feedback
        The number of decision feedback taps. They help if the channel has deep spectral notches.
    synchronize
        Whether to recover the symbol clock, follow a carrier sweep and separate bursts, where the signal needs it.
    axis
        The time axis.

    Returns
    -------
    Equalization
        `.soft` and `.symbols` have one value per symbol period. A symbol that could not be decoded is NaN.

    Examples
    --------
    >>> sent = np.random.default_rng(0).choice([-1, 1], 1000)
    >>> result = equalize(np.convolve(sent, [0, 0.3, 0.2, -0.1]), "bpsk", training=sent[:100])
    >>> result.locked, bool(np.all(result.symbols[:1000] == sent))
    (True, True)
    """
    settings = Equalizer(
        constellation, samples_per_symbol, fs=fs, taps=taps, feedback=feedback, synchronize=synchronize
    )
    samples = settings.constellation.validate_received(as_columns("received", sort_by_time(received, axis), axis)[0])
    _require_symbols(samples, math.ceil(settings.samples_per_symbol))
    training = None if training is None else as_numeric_array("training", training)
    regions = _decode_bursts(samples, training, settings)
    return build_result(regions, samples, settings, has_training=training is not None)


def _require_symbols(samples: Array, row_length: int) -> None:
    rows = samples[: len(samples) // row_length * row_length].reshape(-1, row_length)
    checked_rows = rows[:MIN_SYMBOL_COUNT] if np.isfinite(rows[:MIN_SYMBOL_COUNT]).all() else rows
    complete_count = int(np.isfinite(checked_rows).all(axis=1).sum())
    if complete_count < MIN_SYMBOL_COUNT:
        raise WidrowError(f"received must contain at least {MIN_SYMBOL_COUNT} complete symbols, got {complete_count}")


def _decode_bursts(samples: Array, training: Array | None, settings: Equalizer) -> list[DecodedRegion]:
    """Decode each burst on its own, unless they are one transmission with dropouts."""
    bursts = find_bursts(samples, settings.samples_per_symbol, settings.constellation)

    def decode_jointly() -> DecodedRegion:
        return decode_region(samples, range(len(samples)), range(bursts[0].start, bursts[-1].stop), training, settings)

    if len(bursts) == 1 or not settings.synchronize:
        return [decode_jointly()]
    # Regions start on the nominal symbol grid, so that the channels of successive bursts can be compared.
    period = settings.samples_per_symbol
    margin = round(BURST_MARGIN_SYMBOLS * period)
    regions = []
    for burst in bursts:
        start = round(max(burst.start - margin, 0) // period * period)
        region = range(start, min(burst.stop + margin, len(samples)))
        regions.append(decode_region(samples, region, burst, training, settings))
    is_training_missing = training is not None and any(region.delay is None for region in regions)
    if is_training_missing or any(_is_continuation(*pair) for pair in itertools.pairwise(regions)):
        joint = decode_jointly()
        separate_count = sum(region.decoding.aligned_count for region in regions)
        is_training_kept = joint.delay is not None or all(region.delay is None for region in regions)
        if is_training_kept and joint.decoding.aligned_count > MIN_LOCKED_FRACTION * separate_count:
            return [joint]
    return regions


def _is_continuation(previous: DecodedRegion, region: DecodedRegion) -> bool:
    """Return whether `region` has the channel and the carrier phase of `previous`, as after a dropout."""
    if previous.is_resampled or region.is_resampled or region.delay is not None:
        return False
    distance = previous.track.count_symbols(region.track.positions[0] + 0.5)
    constellation = region.decoding.equalizer.constellation

    def concatenate_rows(first: Array, second: Array) -> Array:
        idle = np.full((max(distance - len(first), 0), *first.shape[1:]), np.nan, first.dtype)
        return np.concatenate([first[:distance], idle, second])

    decisions = constellation.normalize_symbols(concatenate_rows(previous.symbols, region.symbols))
    run = range(distance + region.span.start, distance + region.span.stop)
    rows = concatenate_rows(previous.rows, region.rows)
    return align_to_previous_run(rows, decisions, previous.span, run, constellation) is not None

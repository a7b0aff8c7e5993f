"""Synchronisation and equalisation of one region of a recording: a burst, with the idle samples around it."""

import math
from dataclasses import dataclass

import numpy as np

from widrow.tasks.equalization.decoding import Decoding
from widrow.tasks.equalization.live import Equalizer
from widrow.tasks.equalization.passes import MIN_SYMBOL_COUNT, decode_rows, select_better
from widrow.tasks.equalization.resampling import SyncTrack
from widrow.tasks.equalization.result import MAX_LOCKED_ERROR_RATE, MIN_LOCKED_FRACTION
from widrow.tasks.equalization.synchronization import Synchronization, create_nominal_track, synchronize_samples
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS
from widrow.validation import Array

BURST_MARGIN_SYMBOLS = 32  # for the uncertainty of a burst's edges, and for the forward filter
_MAX_RESIDUAL_FREQUENCY_RANGE = math.tau * 0.0015  # radians per symbol


@dataclass
class DecodedRegion:
    """The outputs for each row of a region. With training, output `delay + k` is that for `training[k]`."""

    rows: Array  # the equaliser's input, one row for each symbol
    track: SyncTrack  # from a row to its sample index in the recording
    clock_offset: float | None
    is_resampled: bool
    soft: Array
    symbols: Array
    span: range  # the rows in which there was a signal
    delay: int | None
    decoding: Decoding
    first_decoded_row: int  # index 0 of `decoding`

    @property
    def signal_count(self) -> int:
        """The number of symbols in the span, excluding gaps."""
        return max(int(np.sum(~np.isnan(self.soft[self.span.start : self.span.stop]))), 1)

    def is_reliable(self, *, has_training: bool) -> bool:
        """Return whether the expected error rate is low, and any training resolved the delay and the rotation."""
        is_training_resolved = self.delay is not None and not self.decoding.is_ambiguous
        return self.decoding.error_rate <= MAX_LOCKED_ERROR_RATE and (is_training_resolved or not has_training)


def decode_region(
    samples: Array, region: range, burst: range, training: Array | None, settings: Equalizer
) -> DecodedRegion:
    """Decode the sample range `region`, whose signal is in `burst`, with the options of the equaliser `settings`."""
    samples_per_symbol, constellation = settings.samples_per_symbol, settings.constellation
    column_count = math.ceil(samples_per_symbol)
    prototype = settings._create_symbol_synchronous()
    region_samples, burst_samples = samples[region.start : region.stop], samples[burst.start : burst.stop]

    def decode_track(track: SyncTrack, *, is_resampled: bool) -> tuple[Array, range, tuple[int, Decoding]]:
        row_count = track.count_symbols(region.stop + 0.5)
        if is_resampled:
            rows = track.resample(samples, 0, row_count, column_count).astype(samples.dtype, copy=False)
        else:
            rows = region_samples[: row_count * column_count].reshape(-1, column_count)
        start = max(track.count_symbols(burst.start) - BURST_MARGIN_SYMBOLS, 0)
        stop = min(track.count_symbols(burst.stop) + BURST_MARGIN_SYMBOLS, row_count)
        return rows, range(start, stop), decode_rows(rows, (start, stop), training, prototype)

    nominal_track = create_nominal_track(burst_samples, samples_per_symbol).translate(0, region.start)
    estimate = Synchronization(nominal_track, has_correction=False, clock_offset=None, has_carrier_line=False)
    if settings.synchronize:
        estimate = synchronize_samples(burst_samples, samples_per_symbol, constellation, remove_phase_noise=True)
    track, is_resampled = nominal_track, samples_per_symbol != column_count
    if estimate.has_correction:
        track = estimate.track.translate(0, burst.start).start_at(region.start)
    rows, burst_rows, best = decode_track(track, is_resampled=is_resampled or estimate.has_correction)
    clock_offset = estimate.clock_offset
    if estimate.has_correction and _is_track_suspect(best[1], len(burst_rows)):
        nominal = decode_track(nominal_track, is_resampled=is_resampled)
        candidates = sorted([nominal[2], best], key=lambda candidate: candidate[1].evm)
        # The lower EVM decides, unless the other decodes more than the margins and the threshold can explain.
        min_gain = 2 * BURST_MARGIN_SYMBOLS + (1 - MIN_LOCKED_FRACTION) * candidates[0][1].aligned_count
        if select_better(candidates[0], candidates[1], min_gain) is not best:
            (rows, burst_rows, best), track, clock_offset = nominal, nominal_track, None
    start, decoding = best
    soft, symbols = np.zeros_like(decoding.soft, shape=len(rows)), np.full(len(rows), np.nan, decoding.soft.dtype)
    soft[start : start + len(decoding.soft)], symbols[start : start + len(decoding.soft)] = (
        decoding.soft,
        decoding.symbols,
    )
    delay = None if decoding.training_lag is None else start + decoding.training_lag
    span = _find_span(symbols, range(burst_rows.start, min(burst_rows.stop, start + len(decoding.soft))), delay)
    is_resampled = is_resampled or track is not nominal_track
    return DecodedRegion(rows, track, clock_offset, is_resampled, soft, symbols, span, delay, decoding, start)


def _is_track_suspect(decoding: Decoding, row_count: int) -> bool:
    """Return whether the track may follow a line of periodic data: much is undecoded, or the PLL opposes it."""
    if decoding.aligned_count < MIN_LOCKED_FRACTION * row_count - 2 * BURST_MARGIN_SYMBOLS:
        return True
    frequencies = decoding.frequencies[np.flatnonzero(~np.isnan(decoding.symbols[::BLOCK_SYMBOLS]))]
    return len(frequencies) > 0 and bool(np.ptp(frequencies) > _MAX_RESIDUAL_FREQUENCY_RANGE)


def _find_span(symbols: Array, burst: range, delay: int | None) -> range:
    """Return `burst` less its margins of silence, extended to every decoded symbol, and starting at any training."""
    start, stop = burst.start, burst.stop
    is_decoded = ~np.isnan(symbols)
    if is_decoded.any():
        first_decoded, decoded_stop = int(is_decoded.argmax()), len(symbols) - int(is_decoded[::-1].argmax())
        start = first_decoded if first_decoded < start + MIN_SYMBOL_COUNT else start
        stop = decoded_stop if decoded_stop > stop - MIN_SYMBOL_COUNT else stop
    start = start if delay is None else delay
    return range(start, max(stop, start + 1))

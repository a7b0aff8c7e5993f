"""`Equalizer`: streaming equalisation and synchronisation."""

import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.model_state import ModelState
from widrow.tasks.equalization.acquisition import WINDOW_SYMBOLS
from widrow.tasks.equalization.checkpoint import export_receiver, restore_receiver
from widrow.tasks.equalization.constellations import Constellation
from widrow.tasks.equalization.receiver import Receiver
from widrow.tasks.equalization.synchronization import MIN_TIMING_SAMPLES_PER_SYMBOL
from widrow.tasks.equalization.tracking import LoopOutputs, decide_symbols
from widrow.tasks.equalization.tracking_kernels import BLOCK_SYMBOLS, CARRIER_FREQUENCY
from widrow.validation import (
    Array,
    promote_to_complex_like,
    validate_bool,
    validate_integer,
    validate_real,
    validate_sampling_rate,
)

_MAX_SAMPLES_PER_SYMBOL = 64
_MAX_TAP_COUNT = 1024
_MAX_FEEDBACK_TAP_COUNT = 256
_DEFAULT_TAP_COUNT = 64  # limited to the following range of lengths
_MIN_DEFAULT_SPAN_SYMBOLS = 9
_MAX_DEFAULT_SPAN_SYMBOLS = 31


class ProcessedInterval(NamedTuple):
    """The outputs from `start` to `stop` of a chunk, between two lock checks."""

    start: int
    stop: int
    is_locked: bool  # at the check before them
    is_reacquired: bool  # at the check after them, so that the delay and the rotation may change
    phasors: Array  # the derotation of the first two symbols of each block


class Equalizer(Receiver):
    """Recover the transmitted symbols from a stream of received samples.

    The weights are fitted to all received samples after 64 symbols, then after 128 and so on; the soft output is
    zero until the first fit. Adaptation is then decision-directed, with reacquisition if lock is lost; each burst
    restarts this schedule. The result is independent of the chunk sizes, and `widrow.save` stores the complete state.

    Parameters
    ----------
    constellation
        "bpsk", "qpsk", "8psk", "pam4", "16qam", "64qam" or similar, with unit power; or an array of points.
    samples_per_symbol
        The nominal rate: 1, or any number from 2 to 64. From 2, the symbol clock is recovered.
    fs
        The sampling rate in Hz, for `frequency_offset`.
    taps
        The forward filter's length in samples; by default 31 symbols, or fewer at high rates.
    feedback
        The number of decision feedback taps. They help if the channel has deep spectral notches.
    synchronize
        Whether to recover the symbol clock, follow a carrier sweep and detect bursts, where the signal needs it.

    Attributes
    ----------
    delay
        The output delay in symbols, relative to the training sequence once it is detected, or else to the input.
    locked, trained
        Whether the latest lock check passed, and whether training symbols resolved the delay and phase ambiguity.
    frozen
        If True, the weights stay fixed. Carrier tracking continues.

    Examples
    --------
    >>> sent = np.random.default_rng(0).choice([-1, 1], 1000)
    >>> equalizer = Equalizer("bpsk")
    >>> soft, symbols = equalizer.process(np.convolve(sent, [0.3, 0.2])[:1000], training=sent[:100])
    >>> bool(np.all(symbols[500:] == sent[500 - equalizer.delay : -equalizer.delay]))
    True
    """

    def __init__(
        self,
        constellation: str | ArrayLike,
        samples_per_symbol: float = 1,
        *,
        fs: float | None = None,
        taps: int | None = None,
        feedback: int = 0,
        synchronize: bool = True,
    ) -> None:
        self.constellation = Constellation.from_spec(constellation)
        self.fs = validate_sampling_rate(fs)
        self._constellation_spec = constellation if isinstance(constellation, str) else self.constellation.points
        self.samples_per_symbol = _validate_samples_per_symbol(samples_per_symbol)
        column_count = math.ceil(self.samples_per_symbol)
        if taps is None:
            self._span_symbols = min(
                max(_DEFAULT_TAP_COUNT // column_count, _MIN_DEFAULT_SPAN_SYMBOLS), _MAX_DEFAULT_SPAN_SYMBOLS
            )
        else:
            self._span_symbols = math.ceil(validate_integer("taps", taps, 1, _MAX_TAP_COUNT) / column_count)
        self.taps = self._span_symbols * column_count
        self.feedback = validate_integer("feedback", feedback, 0, _MAX_FEEDBACK_TAP_COUNT)
        self.synchronize = validate_bool("synchronize", synchronize)
        self.reset()

    def reset(self) -> None:
        """Restore the initial state."""
        self._reset_state()

    @property
    def frequency_offset(self) -> float:
        """The carrier frequency offset, in Hz with `fs`, and otherwise in cycles per sample."""
        period, frequency = self._get_rates()
        return float((frequency + self._loop.scalars[CARRIER_FREQUENCY]) / (2 * math.pi * period)) * (self.fs or 1)

    @property
    def clock_offset(self) -> float:
        """The correction to the nominal symbol rate in ppm, positive for a fast clock; 0 while none is needed."""
        return round(1e6 * (self.samples_per_symbol / self._get_rates()[0] - 1), 3) + 0.0

    @property
    def bursts(self) -> list[slice]:
        """The slices of the output, counted from the start of the stream, that were locked; the latest 1,000."""
        edges = [*self._lock_edges, self._output_count]
        return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=False)]

    @property
    def weights(self) -> Array:
        """The impulse response of the forward filter, excluding the carrier phase."""
        gain = self._loop.gain * (self._history.track.gain if self._history.track else 1)
        return np.asarray(self._loop.weights[:, : self._span_symbols].T.ravel()[::-1].astype(complex) * gain)

    def process(self, received: ArrayLike, training: ArrayLike | None = None) -> tuple[Array, Array]:
        """Equalise the next chunk.

        Parameters
        ----------
        received
            The next chunk of samples, of any length.
        training
            The transmitted symbols from the start of this chunk, with NaN if unknown. They may extend beyond it,
            and are searched for again at the start of each later burst.

        Returns
        -------
        soft, symbols : ndarray
            The soft output and the hard decision for each complete symbol, delayed by `delay` symbols. The decision is
            NaN while the equaliser is not locked.
        """
        soft, symbols, intervals = self._process_chunk(received, training)
        for interval in intervals:
            if not interval.is_locked:
                symbols[interval.start : interval.stop] = np.nan
        return soft, symbols

    def _process_chunk(
        self, received: ArrayLike, training: ArrayLike | None
    ) -> tuple[Array, Array, list[ProcessedInterval]]:
        """Return the soft outputs, a decision for each even if it is not locked, and the lock status over time."""
        first_index = position = self._output_count
        samples = self._append_input(received, training)
        dtype = promote_to_complex_like(samples.dtype, self.constellation.points.dtype)
        intervals, results = [], np.empty((2, self._output_count - position), dtype)
        while position < (stop := self._history.symbol_count):
            start, end = self._processed_count, min(stop, self._next_lock_check)
            change_index, end = self._find_level_change(position, end)
            if end - first_index > results.shape[1]:  # the clock is faster than it was at the start of the chunk
                results = np.pad(results, ((0, 0), (0, stop - first_index + results.shape[1] // 32 - results.shape[1])))
            rows = self._history.get_received(start - self._span_symbols + 1, end)
            outputs = self._advance_loop(rows, end)
            target = slice(position - first_index, end - first_index)
            self._write_outputs(outputs, slice(position - start, end - start), position, results[:, target])
            self._mark_gaps(rows[position - start + self._span_symbols // 2 :], position, results[:, target])
            is_locked = self.locked
            is_reacquired = self._handle_events(end, change_index)
            phasors = outputs.phasors.reshape(-1, BLOCK_SYMBOLS)[:, :2].copy()
            intervals.append(ProcessedInterval(target.start, target.stop, is_locked, is_reacquired, phasors))
            position = end
        self._discard_history()
        return results[0, : position - first_index], results[1, : position - first_index], intervals

    def prepare(self, received: ArrayLike, training: ArrayLike | None = None) -> None:
        """Reset, and fit to the start of a stream. Then pass that stream to `process` from its first sample.

        Parameters
        ----------
        received, training
            As for `process`. Only the first 8,192 symbols are used.
        """
        self.reset()
        self._append_input(received, training)
        self._acquire_lock(0, min(self._history.symbol_count, WINDOW_SYMBOLS), from_stream_start=True)
        acquired_state = self._loop, self._history.track, self.delay, self.locked, self.trained
        self.reset()
        self._loop, self._history.track, self.delay, self.locked, self.trained = acquired_state
        self._next_lock_check = WINDOW_SYMBOLS
        self._record_lock_edge(0)

    def _create_symbol_synchronous(self) -> Equalizer:
        """Return a new equaliser with the same filters, for samples that are already synchronised."""
        column_count = math.ceil(self.samples_per_symbol)
        return Equalizer(
            self._constellation_spec,
            column_count,
            fs=self.fs and self.fs * (column_count / self.samples_per_symbol),
            taps=min(self.taps, _MAX_TAP_COUNT),
            feedback=self.feedback,
            synchronize=False,
        )

    def _get_rates(self) -> tuple[float, float]:
        """Return the current samples per symbol, and the carrier frequency that is removed before the filter."""
        track = self._history.track
        return track.get_rates(self._processed_count) if track else (self.samples_per_symbol, 0.0)

    def _append_input(self, received: ArrayLike, training: ArrayLike | None) -> Array:
        samples = self.constellation.validate_received(received)
        if training is not None and len(training_symbols := self.constellation.normalize_training(training)):
            self._set_training(training_symbols)
        self._history.append_samples(samples)
        return samples

    def _write_outputs(self, outputs: LoopOutputs, source_slice: slice, position: int, results: Array) -> None:
        """Write the soft outputs and the decisions, even for training symbols, in the constellation's units."""
        constellation = self.constellation
        values = outputs.soft[source_slice]
        has_training = len(self._get_aligned_training(position, position + len(values)))
        decisions = decide_symbols(values, constellation) if has_training else outputs.decisions[source_slice]
        for target, source in zip(results, (values, decisions), strict=True):
            target[:] = source if target.dtype.kind == "c" else source.real
            if abs(constellation.center) + abs(constellation.scale - 1) > 1e-9:
                target *= constellation.scale
                target += constellation.center if target.dtype.kind == "c" else constellation.center.real

    def _mark_gaps(self, center_rows: Array, position: int, results: Array) -> None:
        """Set `results` to NaN where the samples at the filter's centre, `center_rows`, are missing."""
        samples = center_rows[: results.shape[1]]
        if not np.isfinite(np.vdot(samples, samples)):
            is_in_stream = position - self._center_delay + np.arange(len(samples)) >= 0
            results[:, ~np.isfinite(samples).all(axis=1) & is_in_stream] = np.nan

    def _export_state(self) -> ModelState:
        params = {
            "constellation": self._constellation_spec,
            "samples_per_symbol": self.samples_per_symbol,
            "fs": self.fs,
            "taps": min(self.taps, _MAX_TAP_COUNT),  # rounding up to a multiple of samples_per_symbol can exceed it
            "feedback": self.feedback,
        }
        return ModelState(params if self.synchronize else params | {"synchronize": False}, *export_receiver(self))

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        equalizer = cls(**state.params)
        restore_receiver(equalizer, state)
        return equalizer

    def __repr__(self) -> str:
        status = "locked" if self.locked else "not locked"
        return f"<Equalizer for {self.constellation.name}: {self.taps} taps, {self.feedback} feedback taps; {status}>"


def _validate_samples_per_symbol(value: object) -> float:
    """Return `value` as an int if it is integral, and otherwise as a float."""
    rate = validate_real("samples_per_symbol", value, 1, _MAX_SAMPLES_PER_SYMBOL)
    if 1 < rate < MIN_TIMING_SAMPLES_PER_SYMBOL:
        raise WidrowError(
            f"samples_per_symbol must be 1 or at least {MIN_TIMING_SAMPLES_PER_SYMBOL}, not {rate:g}; "
            "upsample received first, for example with scipy.signal.resample_poly"
        )
    return int(rate) if rate.is_integer() else rate

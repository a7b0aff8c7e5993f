"""`Canceller`: streaming interference cancellation, one chunk at a time."""

import threading
from copy import replace
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.model_state import MAX_COUNT, Checkpoint, Fields, ModelState, restore_array, validate_array, validate_index
from widrow.tasks.cancellation.channel_state import ChannelState, pad_or_trim_start
from widrow.tasks.cancellation.conditioning.estimator import ConditionedEstimator
from widrow.tasks.cancellation.conditioning.identity import IdentityCheck
from widrow.tasks.cancellation.engine import MAX_REFERENCE_COUNT, EngineOptions, Finding, Hum, Path, check_reference
from widrow.tasks.cancellation.events.arguments import reject_live_events
from widrow.tasks.cancellation.live_estimator import LiveEstimator
from widrow.tasks.cancellation.live_hum.tracker import HumTracker
from widrow.tasks.cancellation.live_selection import get_latency
from widrow.tasks.cancellation.mains import HumOption, check_hum_dtype, get_hum_option, resolve_mains_frequencies
from widrow.tasks.cancellation.reference_gains import BOOST_GAIN, apply_gains, discard_references, find_gain_change
from widrow.tasks.cancellation.suppressor.stream import (
    ResidualSuppressor,
    check_suppressed_signals,
    get_suppressor_latency,
    validate_suppression,
)
from widrow.validation import Array, DType, as_signal, get_working_dtype, validate_bool

_PARAMETER_NAMES = ("fs", "taps", "delay", "memory", "signal_leakage", "nonlinear")
_MAX_DELAY_SAMPLES = 2**22
_CHECKPOINT_LAYOUT = "canceller/6"


def _format_layout(channel_count: int, reference_count: int, is_complex: bool) -> str:
    counts = f"{channel_count} and {reference_count}"
    return f"{counts} (complex)" if is_complex else counts


class Canceller:
    """Removes interference from a live signal. It is causal and needs no tuning.

    Any chunking gives the same result, and memory stays constant. The first chunk fixes the numbers of channels.
    `widrow.save` stores it with its fitted state. Calls from several threads take turns.

    Parameters
    ----------
    fs
        The sampling rate in Hz. Recommended; required for `hum` and for audio.
    hum
        Remove the lines near this frequency or list of frequencies, and their harmonics.
        "auto" searches near 50 and 60 Hz.
    taps, delay
        Fix the path's length, or the delay of its first tap, in samples.
    memory
        Fix the number of samples over which the path is approximately constant; `math.inf` for a fixed path.
    signal_leakage
        Whether the reference also contains the signal of interest. By default this is detected from the data.
    nonlinear
        Whether the path clips or distorts the reference, or has IQ imbalance. By default this is detected.
    events
        Offline only: any value raises an error. Use `cancel`.
    suppress_residual
        Also attenuate the echo that a linear filter leaves in audio. This adds at most 16 ms of latency.

    Examples
    --------
    >>> canceller = Canceller(fs=250)
    >>> clean_signal, noise = np.random.default_rng(0).standard_normal((2, 20, 250))
    >>> for signal, reference in zip(clean_signal, noise):
    ...     cleaned = canceller.process(signal + 5 * reference, reference)
    >>> bool(np.std(cleaned - signal) < 0.2)
    True
    """

    def __init__(
        self,
        fs: float | None = None,
        *,
        hum: HumOption = None,
        taps: int | None = None,
        delay: int | None = None,
        memory: float | None = None,
        signal_leakage: bool | None = None,
        nonlinear: bool | None = None,
        events: None = None,
        suppress_residual: bool = False,
    ) -> None:
        reject_live_events(events)
        self._options = EngineOptions.from_arguments(fs, taps, delay, memory, signal_leakage, nonlinear)
        self._mains_frequencies = resolve_mains_frequencies(hum, self._options.fs)
        self._is_suppressing = validate_suppression(suppress_residual, self.fs)
        if (delay or 0) < 0:
            raise WidrowError(
                f"delay={delay} is negative, which requires future samples; delay the primary, or cancel offline"
            )
        if (delay or 0) > _MAX_DELAY_SAMPLES:
            raise WidrowError(
                f"delay={delay} is over the live limit of {_MAX_DELAY_SAMPLES:,} samples; "
                "delay the reference yourself, or cancel offline"
            )
        self._lock = threading.RLock()
        self.reset()

    @property
    def fs(self) -> float | None:
        """The sampling rate in Hz, if it was given."""
        return self._options.fs

    @property
    def latency(self) -> int:
        """The delay of the output in samples: 0 below 8 kHz, else at most 16 ms, and 16 more with suppression."""
        return get_latency(self.fs) + (get_suppressor_latency(self.fs or 0) if self._is_suppressing else 0)

    @property
    def frozen(self) -> bool:
        """Whether adaptation is disabled. If set, cancellation continues with the current path."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        with self._lock:
            self._frozen = bool(frozen)
            for stage in self._get_stages():
                stage.frozen = self._frozen

    @property
    def paths(self) -> list[Path]:
        """The current path for each channel."""
        with self._lock:
            if not self._estimator:
                return [Path.make_empty(0)] * self._layout[0]
            return [self._restore_units(path) for path in self._estimator.get_paths()]

    def _restore_units(self, path: Path) -> Path:
        """Return `path` from the references before their gains."""
        transform = path.transform and path.transform.convert_units(0, 1 / np.maximum(self._gains, 1))
        return replace(path, weights=path.weights * self._gains, transform=transform)

    @property
    def hums(self) -> list[Hum | None]:
        """For each channel, the strongest hum that has been removed, or None."""
        return [max(hums, key=lambda hum: hum.energy, default=None) for hums in self._get_hums()]

    def _get_hums(self) -> list[list[Hum]]:
        with self._lock:
            return self._hum_tracker.get_hums() if self._hum_tracker else [[] for _ in range(self._layout[0])]

    def _get_findings(self) -> list[Finding]:
        return self._estimator.get_findings() if self._estimator else []

    def reset(self) -> None:
        """Discard all state, including the numbers of channels."""
        with self._lock:
            self._layout = (0, 0, False)  # (channel_count, reference_count, is_complex)
            self._estimator: ConditionedEstimator | None = None
            self._identity_check = IdentityCheck(0, 0)
            self._gains = np.zeros(0)  # of the references; see `reference_gains`
            self._hum_tracker: HumTracker | None = None
            self._suppressors: list[ResidualSuppressor] = []
            self._pending_output: Array | None = None  # delay line that pads an estimator's latency to `latency`
            self._frozen = False
            self._fast_path_dtype: DType | None = None  # the dtype that the fast path of `process` accepts

    def process(self, primary: ArrayLike, reference: ArrayLike | None = None) -> Array:
        """Return the next chunk of the cleaned primary, with the shape and dtype of `primary`."""
        with self._lock:
            # Fast path: for short audio chunks, validation and conversions would dominate the run time.
            if (
                type(primary) is type(reference) is np.ndarray
                and primary.dtype is reference.dtype is self._fast_path_dtype
                and primary.ndim == 1 == reference.ndim
                and primary.size == reference.size
            ):
                cleaned = cast("ConditionedEstimator", self._estimator).try_process_flat(primary, reference)
                if cleaned is not None:
                    return self._suppressors[0].process(primary, cleaned, reference) if self._suppressors else cleaned
            return self._validate_and_process(primary, reference)

    def _validate_and_process(self, primary: ArrayLike, reference: ArrayLike | None) -> Array:
        signal = as_signal("primary", primary)
        d = signal[:, np.newaxis] if signal.ndim == 1 else signal
        x = d[:, :0] if reference is None else as_signal("reference", reference)
        x = x[:, np.newaxis] if x.ndim == 1 else x
        if len(d) != len(x):
            raise WidrowError(f"primary has {len(d)} samples and reference has {len(x)}; the chunk lengths must match")
        dtype = d.dtype if d.dtype.char in "fd" and d.dtype.isnative else get_working_dtype(d.dtype)
        layout = (d.shape[1], x.shape[1], dtype.kind == "c" or x.dtype.kind == "c")
        if layout != self._layout:
            self._initialize_stages(layout)
        if len(self._identity_check.pairs):
            self._identity_check.check_chunk(d, x)
        if self._layout[2]:
            dtype = np.promote_types(dtype, np.complex64)
        cleaned = d.astype(dtype, copy=False)
        if self._estimator:
            cleaned = self._subtract_interference(cleaned, x)
        if self._hum_tracker:
            cleaned = self._hum_tracker.process(cleaned)
        if self._suppressors:
            cleaned = np.column_stack(
                [each.process(d[:, k], cleaned[:, k], x) for k, each in enumerate(self._suppressors)]
            )
        if self._pending_output is not None:
            cleaned, self._pending_output = np.split(np.concatenate([self._pending_output, cleaned]), [len(cleaned)])
        is_settled = not (self._hum_tracker or len(self._identity_check.pairs))
        if self._layout == (1, 1, False) and is_settled and self._gains[0] == 1:
            self._fast_path_dtype = dtype
        return cleaned.astype(dtype, copy=False).reshape(signal.shape)

    def _subtract_interference(self, primary: Array, reference: Array) -> Array:
        """Run the estimator on the scaled references, and restart it where a reference outgrows its gain."""
        assert self._estimator
        if set(self._gains.tolist()) == {1}:
            return self._estimator.process(primary, reference)
        outputs = [primary[:0]]
        while len(primary):
            stop, gains = find_gain_change(self._gains, reference)
            outputs.append(self._estimator.process(primary[:stop], apply_gains(self._gains, reference[:stop])))
            is_outgrown = (self._gains == BOOST_GAIN) & (gains == 1)
            if is_outgrown.any():
                states = [discard_references(state, is_outgrown) for state in self._estimator.get_channel_states()]
                self._estimator = self._create_estimator(*self._layout)
                self._estimator.warm_start(states)
                self._estimator.frozen = self._frozen
            primary, reference, self._gains = primary[stop:], reference[stop:], gains
        return np.concatenate(outputs)

    def _create_estimator(self, channel_count: int, reference_count: int, is_complex: bool) -> ConditionedEstimator:
        return ConditionedEstimator(channel_count, reference_count, self._options, is_complex)

    def _create_suppressor(self, reference_count: int) -> ResidualSuppressor:
        fs, delay = self.fs or 0, self._options.delay or 0
        return ResidualSuppressor(
            fs, reference_count, is_live=True, estimator_latency=get_latency(fs), reference_delay=delay
        )

    def _get_stages(self) -> list[LiveEstimator | HumTracker | ResidualSuppressor]:
        return [*filter(None, [self._estimator]), *filter(None, [self._hum_tracker]), *self._suppressors]

    def _initialize_stages(self, layout: tuple[int, int, bool]) -> None:
        channel_count, reference_count, is_complex = layout
        if self._layout[0]:
            if layout[:2] == self._layout[:2] and self._layout[2]:
                return
            raise WidrowError(
                f"the channel counts of primary and reference are {_format_layout(*layout)}, "
                f"but were {_format_layout(*self._layout)} in earlier chunks; call reset() first"
            )
        check_reference(reference_count > 0, bool(self._mains_frequencies))
        check_hum_dtype(self._mains_frequencies, np.dtype(complex if is_complex else float))
        if self._is_suppressing:
            check_suppressed_signals(reference_count, is_complex)
            self._suppressors = [self._create_suppressor(reference_count) for _ in range(channel_count)]
        self._estimator = self._create_estimator(*layout) if reference_count else None
        self._gains = np.zeros(reference_count)
        self._identity_check = IdentityCheck(channel_count, reference_count)
        if self.latency and (is_complex or not reference_count):
            self._pending_output = np.zeros((self.latency, channel_count))
        if self._mains_frequencies:
            self._hum_tracker = HumTracker(channel_count, self.fs or 0, self._mains_frequencies)
        self._layout = layout
        self.frozen = self._frozen  # the setter propagates the flag to the new stages

    def __repr__(self) -> str:
        arguments = [f"{name}={value!r}" for name, value in self._get_params().items() if value is not None]
        return f"Canceller({', '.join(arguments)})"

    def _get_params(self) -> Fields:
        params = {name: getattr(self._options, name) for name in _PARAMETER_NAMES}
        params |= {"suppress_residual": True} if self._is_suppressing else {}
        return params | {"hum": get_hum_option(self._mains_frequencies)}

    def _export_state(self) -> ModelState:
        with self._lock:
            channel_states = self._estimator.get_channel_states() if self._estimator else []
            fitted_state = self._get_stream_state() | {
                "channels": [state._asdict() for state in channel_states],
                "hum": self._hum_tracker.get_fitted_state() if self._hum_tracker else [],
            }
            return ModelState(self._get_params(), fitted_state, self._export_checkpoint())

    def _get_stream_state(self) -> Fields:
        channel_count, reference_count, is_complex = self._layout
        return {
            "channel_count": channel_count,
            "reference_count": reference_count,
            "is_complex": is_complex,
            "frozen": self._frozen,
            "pending_output": self._pending_output,
            "reference_gains": self._gains.copy(),
        }

    def _export_checkpoint(self) -> Checkpoint:
        return Checkpoint(_CHECKPOINT_LAYOUT, [stage.export_checkpoint() for stage in self._get_stages()])

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        canceller = cls.__new__(cls)
        canceller._restore_params(state.params)
        fitted_state = state.fitted_state
        # Checked before any memory is allocated, so that the size of the file bounds it.
        stages = [fitted_state["channels"], *(hum["amplitudes"] for hum in fitted_state["hum"])]
        if {len(stage) for stage in stages if len(stage)} != {fitted_state["channel_count"]} - {0}:
            raise WidrowError(f"channels must have channel_count={fitted_state['channel_count']} entries")
        canceller._restore_state(state)
        return canceller

    def _restore_params(self, params: Fields) -> None:
        Canceller.__init__(self, **{name: value for name, value in params.items() if name != "hum"})
        # Format 1 could name a frequency above half the sampling rate.
        self._mains_frequencies = resolve_mains_frequencies(params.get("hum"), self.fs, allows_aliases=True)

    def _restore_state(self, state: ModelState) -> None:
        fitted_state = state.fitted_state
        checkpoint = state.get_checkpoint_state(_CHECKPOINT_LAYOUT)
        channel_count = validate_index("channel_count", fitted_state["channel_count"], MAX_COUNT)
        reference_count = validate_index("reference_count", fitted_state["reference_count"], MAX_REFERENCE_COUNT + 1)
        is_complex = validate_bool("is_complex", fitted_state["is_complex"])
        if channel_count:
            self._initialize_stages((channel_count, reference_count, is_complex))
            self._identity_check = IdentityCheck(0, 0)  # its start is unknown
        gains = fitted_state.get("reference_gains", np.ones_like(self._gains))  # format 1 has none
        restore_array("reference_gains", self._gains, gains)
        if not np.isin(self._gains, (0, 1, BOOST_GAIN)).all():
            raise WidrowError(f"reference_gains must be 0, 1 or {BOOST_GAIN}, not {self._gains}")
        if self._pending_output is not None:
            kinds = "fc" if is_complex else "f"
            pending = validate_array("pending_output", fitted_state["pending_output"], (None, channel_count), kinds)
            self._pending_output = pad_or_trim_start(pending, self.latency)
        if checkpoint is None:
            self._warm_start(fitted_state)
        else:
            for stage, values in zip(self._get_stages(), checkpoint, strict=True):
                stage.restore_checkpoint(values)
        self.frozen = validate_bool("frozen", fitted_state["frozen"])

    def _warm_start(self, fitted_state: Fields) -> None:
        _, reference_count, is_complex = self._layout
        if self._estimator:
            states = [ChannelState.from_fields(item, reference_count, is_complex) for item in fitted_state["channels"]]
            self._estimator.warm_start(states)
        if self._hum_tracker:
            self._hum_tracker.warm_start(fitted_state["hum"])

    def __getstate__(self) -> ModelState:
        """Export a checkpoint, because pickle would turn the estimators' array views into independent copies."""
        with self._lock:
            return ModelState(self._get_params(), self._get_stream_state(), self._export_checkpoint())

    def __setstate__(self, state: ModelState) -> None:
        self._restore_params(state.params)
        self._restore_state(state)

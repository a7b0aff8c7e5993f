"""The tracker as a live estimator for short paths."""

import math
from typing import Any, NamedTuple

import numpy as np

from widrow.kernels.covariance import get_padded_size, get_storage_size
from widrow.model_state import MAX_COUNT, restore_array, validate_index
from widrow.tasks.cancellation.channel_state import ChannelState
from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.tracker import warm_start
from widrow.tasks.cancellation.tracker.loop import compile_tracker_kernel
from widrow.tasks.cancellation.tracker.state import (
    DELAY,
    NONCAUSAL_LAG,
    SAMPLE_COUNT,
    WHITENER_ORDER,
    TrackerConfig,
    TrackerState,
    create_state,
)
from widrow.validation import Array, DType

MAX_WEIGHT_COUNT = 512

# The default taps: single-sample taps, followed by taps of increasing width.
_DEFAULT_WEIGHT_COUNT = 96
SINGLE_SAMPLE_TAP_COUNT = 12
_TAP_WIDTH_DIVISOR = 3  # a tap's width is its delay over this
_DEFAULT_SPAN_SECONDS = 0.1
_MAX_DEFAULT_SPAN_SAMPLES = 512
_MAX_SEARCH_LAG_SAMPLES = 1024

_DEFAULT_FS_HZ = 360.0
_MIN_FS_HZ = 100  # time constants are converted to samples at a rate within these limits
_MAX_FS_HZ = 50_000
_PROCESS_NOISE_FS_EXPONENT = 1.5  # above the default rate, process noise per sample falls with this power of the rate

# Ctrl-C is handled only between kernel calls. Work is counted in covariance elements.
_MAX_WORK_PER_CALL = 2**26
_OVERHEAD_WORK_PER_SAMPLE = 2000


class _PathModel(NamedTuple):
    """One Kalman filter's model. Its prior variance is an exponential decay plus an inverse-square tail."""

    process_noise_rate: float  # fraction of the path's power per sample, at _DEFAULT_FS_HZ
    decay_samples: float  # the delay over which the exponential falls by a factor of e
    tail_fraction: float  # the tail's height relative to the exponential's, at zero delay


_PATH_MODELS = (
    _PathModel(process_noise_rate=1e-9, decay_samples=5, tail_fraction=0.005),
    _PathModel(process_noise_rate=1e-8, decay_samples=2, tail_fraction=1e-3),
    _PathModel(process_noise_rate=1e-7, decay_samples=0.6, tail_fraction=1e-4),
    _PathModel(process_noise_rate=2e-6, decay_samples=2, tail_fraction=1e-3),
    _PathModel(process_noise_rate=4e-5, decay_samples=2, tail_fraction=1e-3),
    _PathModel(process_noise_rate=1e-2, decay_samples=2, tail_fraction=1e-3),
)


def _compute_rates(fs: float | None) -> tuple[float, Array]:
    """Return the effective samples per second, and each filter's process noise rate."""
    samples_per_second = float(min(max(fs or _DEFAULT_FS_HZ, _MIN_FS_HZ), _MAX_FS_HZ))
    rates = np.array([model.process_noise_rate for model in _PATH_MODELS])
    return samples_per_second, rates * min(_DEFAULT_FS_HZ / samples_per_second, 1) ** _PROCESS_NOISE_FS_EXPONENT


def _make_config(reference_count: int, options: EngineOptions) -> TrackerConfig:
    samples_per_second, rates = _compute_rates(options.fs)
    single_tap_count = options.taps or max(min(SINGLE_SAMPLE_TAP_COUNT, _DEFAULT_WEIGHT_COUNT // reference_count), 1)
    edges = list(range(single_tap_count + 1))
    if not options.taps:
        span = min(_DEFAULT_SPAN_SECONDS * samples_per_second, _MAX_DEFAULT_SPAN_SAMPLES)
        while edges[-1] < span and len(edges) * reference_count <= _DEFAULT_WEIGHT_COUNT:
            edges.append(edges[-1] + max(edges[-1] // _TAP_WIDTH_DIVISOR, 1))
    delays = np.array(edges[:-1])
    decays = np.array([[model.decay_samples] for model in _PATH_MODELS])
    tails = np.array([[model.tail_fraction] for model in _PATH_MODELS])
    envelopes = np.exp(-delays / decays) + tails / (1 + delays / SINGLE_SAMPLE_TAP_COUNT) ** 2
    if options.taps:
        envelopes[0] = 1
    if options.memory:
        rates = np.array([1 / options.memory**2])
        envelopes = envelopes[:1]
    return TrackerConfig(
        tap_edges=np.array(edges, np.int64),
        prior_envelopes=np.repeat((envelopes / envelopes.sum(axis=1, keepdims=True))[:, None], reference_count, axis=1),
        process_noise_rates=rates,
        samples_per_second=samples_per_second,
        max_lag=int(min(samples_per_second, _MAX_SEARCH_LAG_SAMPLES)) if options.delay is None else 0,
    )


def _estimate_channel_work(config: TrackerConfig) -> int:
    filter_count, reference_count, tap_count = config.prior_envelopes.shape
    covariance_size = get_storage_size(get_padded_size(reference_count * tap_count))
    return int(filter_count * covariance_size) + _OVERHEAD_WORK_PER_SAMPLE


def estimate_work(reference_count: int, options: EngineOptions) -> float:
    """Return the cost of one sample of one channel in covariance elements, or infinity over `MAX_WEIGHT_COUNT`."""
    if (options.taps or 1) * reference_count > MAX_WEIGHT_COUNT:
        return math.inf
    return _estimate_channel_work(_make_config(reference_count, options))


class PathTracker:
    """A `LiveEstimator` with no latency. It computes in `dtype`, which is float64 or complex128."""

    def __init__(self, channel_count: int, reference_count: int, options: EngineOptions, dtype: DType) -> None:
        options.check_size(reference_count, MAX_WEIGHT_COUNT)
        self.frozen = False
        self._config = config = _make_config(reference_count, options)
        self._state = state = create_state(config, channel_count, options.delay or 0, dtype)
        self._dtype = state.weights.dtype
        self._kernel = compile_tracker_kernel(self._dtype)
        self._workspace = np.zeros(4 * state.weights.shape[2] + (WHITENER_ORDER + 1) ** 2, self._dtype)
        work_per_sample = _estimate_channel_work(config) * len(state.scalars)
        self._chunk_length = max(1, _MAX_WORK_PER_CALL // work_per_sample)

    def process(self, primary: Array, reference: Array) -> Array:
        primary, reference = (np.ascontiguousarray(signal, self._dtype) for signal in (primary, reference))
        cleaned = np.empty_like(primary)
        for start in range(0, len(cleaned), self._chunk_length):
            rows = slice(start, start + self._chunk_length)
            self._kernel(
                self._config, self._state, primary[rows], reference[rows], self.frozen, cleaned[rows], self._workspace
            )
        return cleaned

    @property
    def weights(self) -> Array:
        """The mixture's weights, of shape (channels, references, taps)."""
        shape = (*self._state.energies.shape, len(self._config.tap_edges) - 1)
        return self._state.weights[:, -1, : math.prod(shape[1:])].reshape(shape)

    def _compute_responses(self) -> Array:
        """Return the impulse responses, of shape (channels, taps, references)."""
        widths = np.diff(self._config.tap_edges)
        return np.repeat(self.weights / widths, widths, axis=2).swapaxes(1, 2)

    def get_paths(self) -> list[Path]:
        responses = self._compute_responses()
        paths = []
        for response, scalars, energies in zip(responses, self._state.scalars, self._state.energies, strict=True):
            lag = scalars[NONCAUSAL_LAG]
            note = f"The reference lags by {lag:.0f} samples, which only offline cancelling can compensate for."
            tap_count = len(response) if energies.any() else 0
            path = Path(
                response[None, :tap_count],
                np.array([int(scalars[SAMPLE_COUNT])]),
                delay=int(scalars[DELAY]),
                memory=math.nan,
                energies=energies.copy(),
                notes=(note,) if lag else (),
            )
            paths.append(path)
        return paths

    def get_channel_states(self) -> list[ChannelState]:
        responses = enumerate(self._compute_responses())
        return [warm_start.get_channel_state(self._state, channel, response) for channel, response in responses]

    def warm_start(self, states: list[ChannelState]) -> None:
        for channel, state in enumerate(states):
            # A view of this channel alone, since each channel has a different reference history.
            view = TrackerState(*(array[channel : channel + 1] for array in self._state))
            warm_start.set_signal_statistics(self._config, view, state)
            reference = np.array(
                state.recent_reference[-min(state.sample_count, view.raw.shape[2]) :], self._dtype, order="C"
            )
            if state.sample_count:
                view.scalars[0, SAMPLE_COUNT] = state.sample_count - len(reference)
                missing = np.full((len(reference), 1), np.nan, self._dtype)
                self._kernel(self._config, view, missing, reference, True, missing.copy(), self._workspace)
            warm_start.set_path(self._config, view, state)

    def export_checkpoint(self) -> list[Any]:
        return [array.copy() for array in self._state]

    def restore_checkpoint(self, checkpoint: list[Any]) -> None:
        max_delay = max(int(self._state.scalars[0, DELAY]), self._config.max_lag)
        for name, target, values in zip(TrackerState._fields, self._state, checkpoint, strict=True):
            restore_array(name, target, values)
        for scalars in self._state.scalars:
            validate_index("sample count", scalars[SAMPLE_COUNT], MAX_COUNT)
            validate_index("delay", scalars[DELAY], max_delay + 1)

"""The configuration of one microphone's echo canceller, and Python access to its state and estimated path."""

import math
from typing import Any, NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.kernels.fft import compute_bin_frequencies, compute_twiddles, invert_spectra
from widrow.kernels.simd.pointers import ALIGNMENT_BYTES, allocate_aligned
from widrow.model_state import MAX_COUNT, restore_array, validate_index
from widrow.tasks.cancellation.echo.state import (
    FILTER_DTYPE,
    HEADER_DTYPE,
    HOLD_BLOCKS,
    MAIN,
    SEARCH_BIN_COUNT,
    SIGNAL_DTYPE,
    TREND_COUNT,
)
from widrow.tasks.cancellation.engine import EngineOptions
from widrow.validation import Array, validate_real

MAX_DELAY_SECONDS = 1.02  # range of the delay search
MAX_TAP_COUNT = 2**18
_MAX_BLOCK_SECONDS = 0.016
_PRE_PEAK_SECONDS = 0.006  # modelled before the peak of the impulse response
_MAX_SEARCH_RATE_HZ = 5800  # of the decimated signals
_PREEMPHASIS_AT_16_KHZ = 0.6  # filter coefficient
_MAX_PROCESS_NOISE_FRACTION = 0.5  # per block, when `memory` is given
_PRIOR_ENVELOPE_FLOOR = 1e-6  # fraction of the first partition's prior variance


class KalmanTuning(NamedTuple):
    """The path model and step sizes of one Kalman filter. Rates are per 16 ms."""

    max_path_seconds: float
    prior_variance_scale: float  # initial variance, as a multiple of the estimated path gain
    prior_decay_db: float  # decay of that variance along the impulse response
    process_noise_fraction: float  # fraction of the path's power that changes
    process_noise_floor: float  # power that changes where the weights are zero, as a fraction of the path gain
    weight_power_fraction: float  # how much of the process noise is proportional to each weight's own power
    noise_smoothing: float  # forgetting factor of the measurement noise spectrum
    noise_overestimate: float  # multiplies the measurement noise in the innovation variance
    information_weight: float  # fraction of a block's information that reduces the variances
    gain_step: float  # fraction of a broadband gain error that is corrected per block
    delay_step: float  # the same for a fractional delay error


MAIN_TUNING = KalmanTuning(
    max_path_seconds=math.inf,
    prior_variance_scale=1,
    prior_decay_db=2,
    process_noise_fraction=5e-5,
    process_noise_floor=1e-3,
    weight_power_fraction=0.5,
    noise_smoothing=0.5,
    noise_overestimate=1,
    information_weight=0.5,
    gain_step=0,
    delay_step=0.6,
)
SHADOW_TUNING = KalmanTuning(
    max_path_seconds=0.128,
    prior_variance_scale=12,
    prior_decay_db=2.5,
    process_noise_fraction=0.1,
    process_noise_floor=0.2,
    weight_power_fraction=1,
    noise_smoothing=0.98,
    noise_overestimate=8,
    information_weight=0.35,
    gain_step=0.25,
    delay_step=0.3,
)

_FLOAT64_REGIONS = {"io_buffer", "raw_block"}  # these hold the caller's unscaled samples
# Sizes, tables and scratch space follow from the configuration, and are not saved.
_UNSAVED_NAMES = {
    *("size_bytes", "block_length", "tap_count", "partition_count", "reference_count", "capacity"),
    *("decimation_factor", "pre_peak_taps", "relative_block_duration", "preemphasis"),
    *("min_delay", "max_delay", "max_replay_blocks", "recovers_from_jumps", "hold_scratch", "hold_twiddles"),
    *("twiddles", "frequencies", "trend_basis", "search_twiddles", "prior_envelope"),
    *("scratch", "search_scratch", "microphone_block", "echo_spectrum", "delay_phasor", "echo", "error", "precision"),
    *KalmanTuning._fields,
}


def get_block_length(fs: float) -> int:
    return 1 << int(math.log2(fs * _MAX_BLOCK_SECONDS))


def get_decimation_factor(fs: float) -> int:
    """Return the factor by which signals are decimated for the delay search."""
    return _round_up_to_power_of_two(fs / _MAX_SEARCH_RATE_HZ)


class EchoConfig(NamedTuple):
    """The sizes that follow from the sampling rate and the user's options."""

    fs: float
    block_length: int
    tap_count: int
    memory: float | None

    @classmethod
    def from_options(cls, options: EngineOptions, default_path_seconds: float) -> EchoConfig:
        """Return the configuration for `options.taps` taps, or else for about `default_path_seconds`."""
        assert options.fs is not None
        block_length = get_block_length(options.fs)
        default_tap_count = round(default_path_seconds * options.fs / block_length) * block_length
        tap_count = options.taps or min(default_tap_count, MAX_TAP_COUNT)
        if tap_count > MAX_TAP_COUNT:
            raise WidrowError(
                f"taps={tap_count:,} is over the limit of {MAX_TAP_COUNT:,}; specify a long bulk delay with delay="
            )
        return cls(options.fs, block_length, tap_count, options.memory)

    @property
    def partition_count(self) -> int:
        return -(-self.tap_count // self.block_length)

    @property
    def relative_block_duration(self) -> float:
        return self.block_length / self.fs / _MAX_BLOCK_SECONDS

    @property
    def preemphasis(self) -> float:
        """The coefficient a in x[n] - a x[n - 1], which reduces spectral leakage from strong low frequencies."""
        return float(_PREEMPHASIS_AT_16_KHZ ** (16_000 / self.fs))

    @property
    def pre_peak_taps(self) -> int:
        """The number of taps before the peak of the impulse response."""
        return min(round(_PRE_PEAK_SECONDS * self.fs), self.tap_count // 4)

    @property
    def tunings(self) -> tuple[KalmanTuning, KalmanTuning]:
        """The tunings of the main and the shadow filter. They are equal if `memory` is given."""
        if self.memory is None:
            return MAIN_TUNING, SHADOW_TUNING
        fraction = min(self.block_length / self.memory, _MAX_PROCESS_NOISE_FRACTION) / self.relative_block_duration
        delay_step = MAIN_TUNING.delay_step if fraction > 0 else 0.0
        tuning = MAIN_TUNING._replace(process_noise_fraction=fraction, delay_step=delay_step)
        return tuning, tuning


def _compute_region_sizes(config: EchoConfig, reference_count: int, capacity: int, live: bool) -> list[dict[str, int]]:
    """Return, for each record, the size of each region in float32 elements. Checkpoints depend on the order."""
    block_length, partition_count = config.block_length, config.partition_count
    search_length = 2 * SEARCH_BIN_COUNT if live else 0
    hold_length = HOLD_BLOCKS * block_length if live else 0
    weight_count = reference_count * partition_count * block_length
    header_sizes = {
        "twiddles": 2 * block_length,
        "frequencies": block_length,
        "microphone_block": block_length,
        "scratch": (partition_count + 3) * block_length,
        "io_buffer": 2 * block_length,
        "mixing_sums": 4 * block_length,
        "search_scratch": 2 * search_length,
        "search_twiddles": search_length,
        "hold_samples": 2 * hold_length,
        "hold_scratch": 6 * hold_length,
        "hold_twiddles": 2 * hold_length,
        "trend_basis": TREND_COUNT * block_length,
        "trend_powers": 2 * TREND_COUNT + 1,
    }
    signal_sizes = {"raw_block": 2 * block_length, "delay_line": capacity, "decimated": search_length}
    reference_sizes = signal_sizes | {
        "spectra": 2 * partition_count * block_length,
        "power_spectrum": block_length,
        "cross_spectrum": search_length,
    }
    filter_sizes = {
        "weights": 2 * weight_count,
        "variances": weight_count,
        "prior_envelope": partition_count,
        "shared_power": reference_count * block_length,
        "measurement_noise": block_length,
        "precision": block_length,
        **dict.fromkeys(("echo_spectrum", "delay_phasor", "echo", "error"), 2 * block_length),
    }
    return [header_sizes, signal_sizes, *[reference_sizes] * reference_count, filter_sizes, filter_sizes]


class EchoState:
    """NumPy views of the `memory` that the kernels operate on. The module `state` defines the layout."""

    def __init__(self, memory: Array, region_sizes: list[dict[str, int]]) -> None:
        self.memory = memory
        self.region_sizes = region_sizes
        self.header: Any = np.frombuffer(memory, HEADER_DTYPE, 1)[0]
        signal_count = 1 + self.header["reference_count"]
        self.signals: Any = np.frombuffer(memory, SIGNAL_DTYPE, signal_count, self.header["signals_offset"])
        self.filters: Any = np.frombuffer(memory, FILTER_DTYPE, 2, self.header["filters_offset"])
        self._records = [self.header, *self.signals, *self.filters]

    @classmethod
    def from_config(cls, config: EchoConfig, reference_count: int, history_length: int, *, live: bool) -> EchoState:
        """Allocate an initial state whose delay lines hold at least `history_length` samples."""
        block_length = config.block_length
        capacity = _round_up_to_power_of_two(history_length)
        region_sizes = _compute_region_sizes(config, reference_count, capacity, live)
        filters_offset = HEADER_DTYPE.itemsize + (1 + reference_count) * SIGNAL_DTYPE.itemsize
        end = filters_offset + 2 * FILTER_DTYPE.itemsize
        region_offsets: list[dict[str, int]] = [{} for _ in region_sizes]
        for offsets, sizes in zip(region_offsets, region_sizes, strict=True):
            for name, size in sizes.items():
                offsets[f"{name}_offset"] = start = end + -end % ALIGNMENT_BYTES
                end = start + 4 * size
        memory = allocate_aligned(end + -end % ALIGNMENT_BYTES)
        header = np.frombuffer(memory, HEADER_DTYPE, 1)[0]
        set_fields(
            header,
            size_bytes=len(memory),
            reference_count=reference_count,
            signals_offset=HEADER_DTYPE.itemsize,
            filters_offset=filters_offset,
            block_length=block_length,
            tap_count=config.tap_count,
            partition_count=config.partition_count,
            capacity=capacity,
            relative_block_duration=config.relative_block_duration,
            preemphasis=config.preemphasis,
            pre_peak_taps=config.pre_peak_taps,
            decimation_factor=get_decimation_factor(config.fs),
        )
        state = cls(memory, region_sizes)
        for record, offsets in zip(state._records, region_offsets, strict=True):
            set_fields(record, **offsets)
        state.get_region(header, "twiddles", 2 * block_length)[:] = compute_twiddles(block_length)
        if live:
            state.get_region(header, "search_twiddles", 2 * SEARCH_BIN_COUNT)[:] = compute_twiddles(SEARCH_BIN_COUNT)
            hold_twiddles = compute_twiddles(HOLD_BLOCKS * block_length)
            state.get_region(header, "hold_twiddles", len(hold_twiddles))[:] = hold_twiddles
        state.get_region(header, "frequencies", block_length)[:] = compute_bin_frequencies(block_length)
        polynomials = np.linalg.qr(np.vander(np.linspace(-1, 1, block_length), TREND_COUNT, increasing=True))[0]
        state.get_region(header, "trend_basis", TREND_COUNT * block_length)[:] = polynomials.T.ravel()
        for record, tuning in zip(state.filters, config.tunings, strict=True):
            state._set_tuning(record, tuning, config)
        return state

    def export_checkpoint(self) -> list[list[Any]]:
        """Return, for each record, the scalars and then the arrays that persist between blocks."""
        return [
            [
                [record[name].item() for name in _get_saved_scalar_names(record)],
                *(values.copy() for values in self._get_saved_regions(record, sizes).values()),
            ]
            for record, sizes in zip(self._records, self.region_sizes, strict=True)
        ]

    def restore_checkpoint(self, checkpoint: list[list[Any]]) -> None:
        """Validate and load what `export_checkpoint` returned for the same configuration."""
        for record, sizes, (scalars, *arrays) in zip(self._records, self.region_sizes, checkpoint, strict=True):
            set_fields(record, **dict(zip(_get_saved_scalar_names(record), scalars, strict=True)))
            for (name, region), values in zip(self._get_saved_regions(record, sizes).items(), arrays, strict=True):
                restore_array(name, region, values)
        header = self.header
        block_length = int(header["block_length"])
        validate_index("block count", header["block_index"], MAX_COUNT // block_length)
        validate_index("newest partition", header["newest_partition"], header["partition_count"])
        validate_index("buffered sample count", header["buffered_count"], block_length)
        validate_index("held block count", header["held_block_count"], HOLD_BLOCKS)
        for delay in self.delays:
            validate_index("delay", delay, header["max_delay"] + 1, start=header["min_delay"])
        # These are rounded and added to the delays.
        for shift in (header["clock_drift"], *self.filters["fractional_delay"]):
            validate_real("fractional delay", float(shift), -block_length, block_length)

    def _get_saved_regions(self, record: Any, sizes: dict[str, int]) -> dict[str, Array]:
        regions = {
            name: self.get_region(record, name, size) for name, size in sizes.items() if name not in _UNSAVED_NAMES
        }
        return {name: region.view(float) if name in _FLOAT64_REGIONS else region for name, region in regions.items()}

    def _set_tuning(self, kalman: Any, tuning: KalmanTuning, config: EchoConfig) -> None:
        """Write `tuning` to the filter record `kalman`, with its rates converted from per 16 ms to per block."""
        duration, partition_count = config.relative_block_duration, config.partition_count
        set_fields(kalman, **{name: value for name, value in tuning._asdict().items() if name in kalman.dtype.names})
        set_fields(
            kalman,
            process_noise_fraction=tuning.process_noise_fraction * duration,
            noise_smoothing=tuning.noise_smoothing**duration,
            partition_count=math.ceil(min(partition_count, tuning.max_path_seconds * config.fs / config.block_length)),
        )
        envelope = 10 ** (-tuning.prior_decay_db / 10 * duration * np.arange(partition_count)) + _PRIOR_ENVELOPE_FLOOR
        self.get_region(kalman, "prior_envelope", partition_count)[:] = envelope / envelope.sum()

    def get_region(self, record: Any, name: str, count: int) -> Array:
        """Return a float32 view of the first `count` elements of a region."""
        return np.frombuffer(self.memory, np.float32, count, record[f"{name}_offset"])

    @property
    def delays(self) -> Array:
        """The delay of each reference's first tap, in samples."""
        return np.array(self.signals["delay"][1:])

    def _compute_weight_spectra(self) -> Array:
        """Return the main filter's weights in the signals' units, of shape (references, partitions, bins)."""
        reference_count, partition_count = self.header["reference_count"], self.header["partition_count"]
        bin_count = self.header["block_length"]
        weights = self.get_region(self.filters[MAIN], "weights", 2 * reference_count * partition_count * bin_count)
        parts = weights.astype(float).reshape(reference_count, partition_count, 2, bin_count)
        scales = self.signals["scale"]
        return np.asarray((parts[:, :, 0] + 1j * parts[:, :, 1]) * scales[1:, None, None] / scales[0])

    def compute_impulse_response(self, start_delay: int, stop_delay: int) -> Array:
        """Return the path at the delays in `range(start_delay, stop_delay)`, of shape (taps, references)."""
        delayed_spectra = self._compute_weight_spectra() * np.exp(
            1j * compute_bin_frequencies(self.header["block_length"]) * self.filters[MAIN]["fractional_delay"]
        )
        tap_indices = np.arange(self.header["tap_count"])
        columns = [
            np.interp(
                np.arange(start_delay, stop_delay), delay + tap_indices, taps.ravel()[tap_indices], left=0, right=0
            )
            for delay, taps in zip(self.delays, invert_spectra(delayed_spectra), strict=True)
        ]
        return np.column_stack(columns)

    def estimate_echo_energies(self) -> Array:
        """Estimate each reference's total echo energy, assuming that the path has always had its current value."""
        bin_count = self.header["block_length"]
        scales = self.signals["scale"][1:]
        powers = np.array([self.get_region(record, "power_spectrum", bin_count) for record in self.signals[1:]], float)
        powers /= np.abs(1 - self.header["preemphasis"] * np.exp(1j * compute_bin_frequencies(bin_count))) ** 2
        gains = (np.abs(self._compute_weight_spectra()) ** 2).sum(axis=1)
        return np.asarray((gains * powers).sum(axis=1) / (2 * bin_count) / np.where(scales, scales, 1) ** 2)


def _get_saved_scalar_names(record: Any) -> list[str]:
    return [name for name in record.dtype.names if name not in _UNSAVED_NAMES and not name.endswith("_offset")]


def set_fields(record: Any, **values: float) -> None:
    for name, value in values.items():
        record[name] = value


def _round_up_to_power_of_two(value: float) -> int:
    return 1 << math.ceil(math.log2(max(value, 1)))

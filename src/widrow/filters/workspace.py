"""The block of memory that stores one output's filter state, laid out as `kernels.stream` expects."""

import functools
import math
from typing import Any

import numpy as np

from widrow.kernels.simd.pointers import ALIGNMENT_BYTES, allocate_aligned
from widrow.kernels.stream import LEVEL_DECAY_SAMPLES, make_header_dtype
from widrow.model_state import MAX_COUNT, restore_array, validate_index
from widrow.validation import Array, DType, validate_real

PADDING_ELEMENTS = 32  # no kernel reads or writes further than this past the end of a run
# Samples appended to the delay line at a time: enough to amortise the overhead, few enough to stay in cache.
_SEGMENT_SAMPLES = 1024
_SEGMENT_SCALING_CHANNELS = 64  # the segment's divisor increases by 1 for each multiple of this channel count
DEFAULT_UPDATE_INTERVAL_SAMPLES = 256  # between calls of `UpdateRule.run_periodic_update`
_MIN_PLANAR_RUN_TAPS = 8  # a run's overhead in a block kernel is about the cost of this many taps in a per-sample one
_LAYOUT_CACHE_SIZE = 16
_PERSISTENT_FIELDS = (
    "sample_count",
    "samples_until_update",
    "recovery_countdown",
    "peak_power",
    "max_energy",
    "initial_weight_energy",
    "bias_input",
)


def _round_up(count: Any, multiple: int) -> Any:
    return -(-count // multiple) * multiple


class MemoryLayout:
    """The position in memory of each weight and each input sample.

    Consecutive delays form a run, whose weights are stored oldest first. In a planar layout, which block kernels need,
    each channel has a separate plane and separate runs, each aligned to a block. Otherwise the channels are interleaved
    and the weights are packed. A bias is the last weight, and its input is a plane of constants. If `extra_history` is
    positive, the layout is always planar, and the delay line stores that many samples more than the weights need.
    """

    def __init__(
        self, delays: Array, channel_count: int, has_bias: bool, *, prefer_planar: bool, extra_history: int = 0
    ) -> None:
        order = np.argsort(-delays)
        descending_delays = delays[order]
        first_tap_indices = np.flatnonzero(np.diff(descending_delays, prepend=-1) != -1)
        run_lengths = np.diff(first_tap_indices, append=len(delays))
        self.has_bias = has_bias
        self.max_delay = int(descending_delays[0]) + extra_history
        self.is_planar = extra_history > 0 or (
            prefer_planar
            and (
                len(first_tap_indices) * channel_count == 1
                or len(delays) >= _MIN_PLANAR_RUN_TAPS * len(first_tap_indices)
            )
        )
        self.plane_count, self.width = (channel_count, 1) if self.is_planar else (1, channel_count)
        self.capacity = max(
            _SEGMENT_SAMPLES // (1 + channel_count // _SEGMENT_SCALING_CHANNELS),
            _round_up(self.max_delay, max(DEFAULT_UPDATE_INTERVAL_SAMPLES, extra_history)),
            1,
        )
        self.plane_size = (self.max_delay + self.capacity) * self.width + 3 * PADDING_ELEMENTS

        plane_offsets = self.plane_size * np.arange(self.plane_count)[:, None]
        delay_line_offsets = (
            (self.max_delay - descending_delays[first_tap_indices]) * self.width + plane_offsets
        ).ravel()
        run_sizes = np.tile(run_lengths * self.width, self.plane_count)
        if has_bias:
            delay_line_offsets = np.append(delay_line_offsets, self.plane_count * self.plane_size + extra_history)
            run_sizes = np.append(run_sizes, 1)
        padded_sizes = _round_up(run_sizes, PADDING_ELEMENTS) if self.is_planar else run_sizes
        weight_offsets = np.cumsum(padded_sizes) - padded_sizes
        self.runs = np.column_stack([delay_line_offsets, weight_offsets, run_sizes]).astype(np.int64)
        self.size = int(weight_offsets[-1] + run_sizes[-1])

        plane_weight_offsets = self.runs[: self.plane_count * len(first_tap_indices), 1].reshape(self.plane_count, -1).T
        offsets_in_run = (np.arange(len(delays)) - np.repeat(first_tap_indices, run_lengths)) * self.width
        self.weight_indices = np.empty((len(delays), channel_count), np.int64)
        self.weight_indices[order] = (
            np.repeat(plane_weight_offsets, run_lengths, axis=0) + offsets_in_run[:, None] + np.arange(self.width)
        )


def get_layout(
    delays: Array, channel_count: int, has_bias: bool, *, prefer_planar: bool, extra_history: int = 0
) -> MemoryLayout:
    """Return a cached `MemoryLayout`: building one takes as long as filtering thousands of samples."""
    return _get_cached_layout(delays.tobytes(), channel_count, has_bias, prefer_planar, extra_history)


@functools.lru_cache(_LAYOUT_CACHE_SIZE)
def _get_cached_layout(
    delay_bytes: bytes, channel_count: int, has_bias: bool, prefer_planar: bool, extra_history: int
) -> MemoryLayout:
    return MemoryLayout(
        np.frombuffer(delay_bytes, np.int64),
        channel_count,
        has_bias,
        prefer_planar=prefer_planar,
        extra_history=extra_history,
    )


@functools.lru_cache(_LAYOUT_CACHE_SIZE)
def _make_workspace_template(
    layout: MemoryLayout, header_dtype: DType, rule_state_size: int
) -> tuple[dict[str, slice], Array]:
    """Return the byte range of each region, and the initial bytes of a workspace (its header and run table)."""
    weight_count = layout.size + PADDING_ELEMENTS
    element_bytes = header_dtype["zero"].itemsize
    total_plane_count = layout.plane_count + 1 if layout.has_bias else layout.plane_count
    sizes = {"runs": layout.runs.nbytes}
    sizes |= dict.fromkeys(("weights", "last_stable_weights", "regressor"), weight_count * element_bytes)
    sizes |= {
        "rule_state": rule_state_size * element_bytes,
        "delay_line": total_plane_count * layout.plane_size * element_bytes,
    }
    regions = {}
    end = header_dtype.itemsize
    for name, size in sizes.items():
        start = _round_up(end, ALIGNMENT_BYTES)
        end = start + size
        regions[name] = slice(start, end)
    values: dict[str, float] = {f"{name}_offset": region.start for name, region in regions.items()}
    values |= {
        name: getattr(layout, name) for name in ("capacity", "max_delay", "plane_count", "width", "plane_size", "size")
    }
    values |= {"run_count": len(layout.runs), "is_contiguous": len(layout.runs) == 1, "bias_input": layout.has_bias}
    values |= {
        "update_interval": DEFAULT_UPDATE_INTERVAL_SAMPLES,
        "samples_until_update": DEFAULT_UPDATE_INTERVAL_SAMPLES,
        "divergence_threshold": math.inf,
        "peak_decay": 1,
    }
    initial_bytes = np.zeros(regions["runs"].stop, np.uint8)
    initial_bytes[: header_dtype.itemsize].view(header_dtype)[0] = tuple(
        values.get(name, 0) for name in header_dtype.names or ()
    )
    initial_bytes[regions["runs"]].view(np.int64)[:] = layout.runs.ravel()
    return regions, initial_bytes


class Workspace:
    """One output's state: `memory` for the kernels, and views of its regions for Python."""

    def __init__(self, layout: MemoryLayout, fields: tuple[str, ...], rule_state_size: int, dtype: DType) -> None:
        self.layout = layout
        self.fields = fields
        self.table_size = 0  # elements at the start of `rule_state` that are constant tables, and are never cleared
        header_dtype = make_header_dtype(fields, dtype)
        regions, initial_bytes = _make_workspace_template(layout, header_dtype, rule_state_size)
        self.memory = allocate_aligned(regions["delay_line"].stop)
        self.memory[: len(initial_bytes)] = initial_bytes
        self.header: Any = np.frombuffer(self.memory, header_dtype, 1)[0]
        self.weights, self.last_stable_weights, self.rule_state, delay_line = (
            self.memory[regions[name]].view(dtype)
            for name in ("weights", "last_stable_weights", "rule_state", "delay_line")
        )
        self.delay_line = delay_line.reshape(-1, layout.plane_size)
        if layout.has_bias:
            self.delay_line[-1] = 1

    def set_fields(self, **values: float) -> None:
        """Write fields of the header."""
        for name, value in values.items():
            self.header[name] = value

    def configure_safeguards(self, enabled: bool, update_interval: int = DEFAULT_UPDATE_INTERVAL_SAMPLES) -> None:
        """Enable or disable the burst safeguard, and set the samples between periodic updates."""
        decay = math.exp(-update_interval / LEVEL_DECAY_SAMPLES) if enabled else 1
        self.set_fields(
            safeguards_enabled=enabled,
            update_interval=update_interval,
            samples_until_update=min(update_interval, int(self.header["samples_until_update"])),
            peak_decay=decay,
        )

    def load_weights(self, weights: Array, bias: complex) -> None:
        """Load user-supplied `weights`, of shape (delays, channels), and `bias`."""
        self.weights[self.layout.weight_indices] = weights
        if self.layout.has_bias:
            self.weights[self.layout.size - 1] = bias / self.header["bias_input"]
        self.last_stable_weights[:] = self.weights
        self.set_fields(initial_weight_energy=float(np.vdot(self.weights, self.weights).real))

    @property
    def bias(self) -> Any:
        return self.weights[self.layout.size - 1] * self.header["bias_input"] if self.layout.has_bias else 0

    def restore_stable_weights(self) -> None:
        """Restore the last stable weights if the current ones are diverging or the state is not finite."""
        if self.header["recovery_countdown"] or not (
            np.isfinite(self.weights).all() and np.isfinite(self.rule_state).all()
        ):
            self.weights[:] = self.last_stable_weights
            self.rule_state[self.table_size :] = 0
            self.set_fields(recovery_countdown=0)

    @property
    def history(self) -> Array:
        """A view of the last `layout.max_delay` input samples, with a row for each plane."""
        layout = self.layout
        start = self.header["position"] * self.layout.width
        return self.delay_line[: layout.plane_count, start : start + layout.max_delay * layout.width]

    def get_recent_input(self, sample_count: int) -> Array:
        """Return the last `sample_count` input samples, oldest first, with a column for each channel."""
        samples = self.history.T.reshape(self.layout.max_delay, self.layout.plane_count * self.layout.width)
        return samples[len(samples) - sample_count :].copy()

    def export(self) -> list[Any]:
        """Return the state that persists between samples: the scalars, then each array."""
        scalars = [self.header[name].item() for name in _PERSISTENT_FIELDS + self.fields]
        return [scalars, *(array.copy() for array in self._get_state_arrays().values())]

    def restore(self, state: list[Any]) -> None:
        """Load into a new workspace what `export` returned, in this precision or another."""
        scalars, *arrays = state
        self.set_fields(**dict(zip(_PERSISTENT_FIELDS + self.fields, scalars, strict=True)))
        for (name, target), values in zip(self._get_state_arrays().items(), arrays, strict=True):
            restore_array(name, target, values)
        self.delay_line[self.layout.plane_count :] = self.header["bias_input"]

    def _get_state_arrays(self) -> dict[str, Array]:
        return {
            "weights": self.weights[: self.layout.size],
            "fallback weights": self.last_stable_weights[: self.layout.size],
            "input history": self.history,
            "algorithm state": self.rule_state,
        }

    def validate_indices(self) -> None:
        """Reject restored scalars that would make the stream kernel access memory out of bounds."""
        validate_index("sample count", self.header["sample_count"], MAX_COUNT)
        validate_index(
            "samples until the next update",
            self.header["samples_until_update"],
            self.header["update_interval"] + 1,
            start=1,
        )
        validate_real("bias input", float(self.header["bias_input"]), 0, math.inf if self.layout.has_bias else 0)

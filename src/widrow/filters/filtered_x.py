"""Filtered-x LMS, for active noise control."""

from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.filters.gradient import validate_leak
from widrow.filters.lms import DIVERGENCE_POWER_RATIO
from widrow.filters.normalized import LEVEL_FIELDS, NormalizedFilter, track_input_level
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.validation import as_finite_array
from widrow.filters.workspace import Workspace, get_layout
from widrow.kernels.indirect import is_finite, make_indirect_block_processor
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import (
    StateRecord,
    UpdateRule,
    compute_output_and_energy,
    copy_elements,
    fill_elements,
    flush_denormals,
    get_rule_state,
    get_run,
    get_weights,
    noop,
)
from widrow.model_state import validate_index
from widrow.validation import Array, DType, validate_bool, validate_real

_MAX_PATH_SAMPLES = 2**16

# The rule state contains, in order: the secondary path and its estimate, time-reversed and padded to one length; the
# filtered regressor; and ring buffers of the filtered inputs, of the control signal and of each input. Each ring buffer
# stores every sample twice, so that its history is always contiguous.
#
# In the notation of Kuo and Morgan (1996), "Active Noise Control Systems", the control signal is y(n), the secondary
# path is S(z), and the filtered regressor is x'(n).


@inline
def _get_filtered_regressor(state: StateRecord) -> Pointer:
    return get_rule_state(state) + 2 * int(state.path_length)


@inline
def _filter_sample(path: Pointer, ring: Pointer, path_length: int, ring_index: int, sample: Any, zero: Any) -> Any:
    """Append `sample` to the buffer `ring`, and return the next output of the FIR filter `path`."""
    ring[ring_index] = ring[ring_index + path_length] = sample
    return compute_output_and_energy(path, ring + ring_index + 1, path_length, zero)[0]


@inline
def _compute_output(state: StateRecord, regressor: Pointer) -> tuple[Any, bool]:
    """Advance one sample. Return the secondary path's output, and whether x'(n) is free of missing samples."""
    weights = get_weights(state)
    zero = state.zero
    width = state.width
    path_length = int(state.path_length)
    control, energy = compute_output_and_energy(weights, regressor, state.size, zero)
    if is_finite(energy):
        state.max_energy = max(state.max_energy, energy * state.path_gain)
    else:
        control = zero
        for k in range(state.size):
            control += weights[k] * regressor[k] if is_finite(regressor[k]) else zero
    filtered_regressor = _get_filtered_regressor(state)
    row_count = state.max_delay + 1 - int(state.min_delay)
    filtered_inputs = filtered_regressor + state.size
    ring_index = int(state.ring_index)
    row_index = int(state.row_index)
    state.ring_index = (ring_index + 1) % path_length
    state.row_index = (row_index + 1) % row_count
    state.gap_countdown = max(state.gap_countdown - 1, 0)
    rings = filtered_inputs + 2 * row_count * width
    for channel in range(width):
        sample = regressor[state.size - width + channel]
        if not is_finite(sample):
            sample = zero
            state.gap_countdown = row_count + path_length - 1
        filtered_sample = _filter_sample(
            get_rule_state(state) + path_length,
            rings + 2 * path_length * (1 + channel),
            path_length,
            ring_index,
            sample,
            zero,
        )
        filtered_inputs[row_index * width + channel] = filtered_inputs[(row_index + row_count) * width + channel] = (
            filtered_sample
        )
    for run_index in range(state.run_count):
        input_offset, weight_offset, run_length = get_run(state, run_index)
        copy_elements(
            filtered_regressor + weight_offset, filtered_inputs + (row_index + 1) * width + input_offset, run_length
        )
    return _filter_sample(get_rule_state(state), rings, path_length, ring_index, control, zero), not state.gap_countdown


@vectorized
def _update_weights(state: StateRecord, regressor: Pointer, error: Any) -> None:
    """Apply w = (1 - leak) w + mu e(n) conj(x'(n)), dividing mu by eps + |x'(n)|^2 if `normalize` is set."""
    weights = get_weights(state)
    filtered_regressor = _get_filtered_regressor(state)
    step_size = state.mu
    retention = state.retention
    if state.burst_countdown:
        state.burst_countdown -= 1
    elif error != 0:
        if state.normalize:
            if state.energy_floor == 0:
                track_input_level(state, filtered_regressor)
            step_size /= (
                max(state.energy_floor, state.eps)
                + compute_output_and_energy(filtered_regressor, filtered_regressor, state.size, state.zero)[1]
            )
        gain = multiply_by_real(error, step_size)
        for k in range(state.size):
            weights[k] = multiply_by_real(weights[k], retention) + gain * filtered_regressor[k].conjugate()


@inline
def _recover_from_burst(state: StateRecord, regressor: Pointer, output: Any) -> Any:
    """Zero the weights, and suspend adaptation until the earlier output has left the secondary path."""
    fill_elements(get_weights(state), state.zero, state.size)
    state.burst_countdown = state.path_length
    return output


@inline
def _run_periodic_update(state: StateRecord, regressor: Pointer) -> None:
    flush_denormals(get_weights(state), state.size)
    track_input_level(state, _get_filtered_regressor(state))


_FIELDS = ("mu", "retention", "energy_floor", *LEVEL_FIELDS, "normalize", "path_length", "path_gain", "min_delay")
_COUNTER_FIELDS = (
    "ring_index",
    "row_index",
    "gap_countdown",  # samples until a missing input no longer affects the filtered regressor
    "burst_countdown",  # samples until a burst has left the secondary path
)
_FILTERED_X_RULE = UpdateRule(
    "filtered-x",
    _FIELDS + _COUNTER_FIELDS,
    noop,
    noop,
    _run_periodic_update,
    make_indirect_block_processor(_compute_output, _update_weights, _recover_from_burst),
)


def _validate_path(name: str, path: ArrayLike) -> Array:
    array = as_finite_array(name, path)
    if array.ndim != 1 or len(array) > _MAX_PATH_SAMPLES or not array.any():
        raise WidrowError(
            f"{name} must be a 1-D impulse response, not all zeros, of at most {_MAX_PATH_SAMPLES:,} samples; "
            f"its shape is {array.shape}"
        )
    array.flags.writeable = False
    return array


class FilteredXLMS(NormalizedFilter):
    """Filtered-x LMS: the filter drives a loudspeaker, whose sound reaches the microphone by a secondary path.

    `adapt(x, d)` simulates the loop. `d` is the noise at the microphone, `output` is the loudspeaker's sound there, and
    `error` is the residual. `apply` returns the loudspeaker's control signal. See Morgan (1980) and Burgess (1981).

    Parameters
    ----------
    taps
        The number of weights. `delays`, `weights` and `record_every` are as for every `Filter`.
    mu
        The step size. The longer the secondary path's delay, the smaller it must be.
    secondary
        The true impulse response from the filter's output to the microphone.
    estimate
        The model of the secondary path; by default, `secondary`. Its phase error must be within 90 degrees.
    normalize
        Whether to divide the step size by the filtered input's energy. If not, `mu` has units and there are no
        safeguards.
    eps, leak, safeguards
        As for `NLMS`.
    """

    mu = Setting(lambda mu: validate_real("mu", mu), live=True)
    secondary = Setting(lambda path: _validate_path("secondary", path))
    estimate = Setting(lambda path: _validate_path("estimate", path))
    normalize = Setting(lambda value: validate_bool("normalize", value))
    leak = Setting(validate_leak)

    def __init__(
        self,
        taps: int | None = None,
        mu: float = 0.1,
        *,
        secondary: ArrayLike,
        estimate: ArrayLike | None = None,
        normalize: bool = True,
        eps: float = 0,
        leak: float = 0,
        safeguards: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        if self._has_bias:
            raise WidrowError(
                "FilteredXLMS does not support bias=True, as a loudspeaker cannot reproduce DC; omit bias"
            )
        self.mu = mu
        self.normalize = normalize
        self.eps = eps
        self.leak = leak
        self.safeguards = safeguards and normalize
        self.secondary = _validate_path("secondary", secondary)
        self.estimate = _validate_path("estimate", secondary if estimate is None else estimate)

    def _stack_paths(self) -> Array:
        """Return `secondary` and `estimate` as two rows, padded to one length and time-reversed."""
        path_length = max(len(self.secondary), len(self.estimate))
        return np.array([np.pad(path, (0, path_length - len(path)))[::-1] for path in (self.secondary, self.estimate)])

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        layout = get_layout(self._delays, channel_count, False, prefer_planar=False)
        rule_state_size = (
            self._stack_paths().size * (2 + channel_count) + layout.size + 2 * (layout.max_delay + 1) * channel_count
        )
        return FilterDesign(layout, _FILTERED_X_RULE, dtype, rule_state_size)

    def _ensure_runner(self, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Runner:
        has_complex_path = np.iscomplexobj(self.secondary) or np.iscomplexobj(self.estimate)
        return super()._ensure_runner(
            np.promote_types(dtype, np.complex64) if has_complex_path else dtype, input_shape, output_shape
        )

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        paths = self._stack_paths()
        workspace.rule_state[: paths.size] = paths.ravel()
        workspace.set_fields(
            retention=1 - self.leak,
            normalize=self.normalize,
            divergence_threshold=DIVERGENCE_POWER_RATIO,
            min_delay=self._delays.min(),
        )
        workspace.set_fields(path_length=paths.shape[1], path_gain=np.abs(self.secondary).sum() ** 2)

    def _validate_indices(self, workspace: Workspace) -> None:
        super()._validate_indices(workspace)
        validate_index("path buffer index", workspace.header["ring_index"], self._stack_paths().shape[1])
        validate_index("filtered input index", workspace.header["row_index"], int(np.ptp(self._delays)) + 1)

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        return "reduce mu, and check that the phase of estimate matches that of secondary within 90 degrees", None

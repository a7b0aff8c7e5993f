"""Partitioned-block frequency-domain adaptive filters, for long impulse responses."""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Unpack

import numpy as np

from widrow.errors import DivergenceError, WidrowError
from widrow.filters.base import Filter
from widrow.filters.lms import DIVERGENCE_POWER_RATIO
from widrow.filters.normalized import track_input_level
from widrow.filters.runner import FilterDesign, Runner
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import MemoryLayout, Workspace, get_layout
from widrow.kernels import overlap_save
from widrow.kernels.fft import MIN_BIN_COUNT, compute_twiddles
from widrow.kernels.jit import inline, subroutine
from widrow.kernels.overlap_save import (
    ERROR_SPECTRUM,
    INPUTS,
    SHARED_POWER,
    SMOOTHED_POWER,
    TOTAL_POWER,
    VARIANCES,
    WEIGHTS,
    get_bin_count,
    get_partition_region,
    get_region,
)
from widrow.kernels.partitions import (
    add_innovation_variance,
    add_power,
    apply_gain_hysteresis,
    apply_kalman_update,
    compute_gradient,
    estimate_path_gain,
    normalize_innovation,
    update_prior_variance,
)
from widrow.kernels.simd.array_ops import dot, fill_zeros
from widrow.kernels.stream import StateRecord, UpdateRule, fill_elements, noop
from widrow.validation import Array, DType, validate_bool, validate_integer, validate_real

_MAX_BLOCK_SAMPLES = 2**16
_MAX_STATE_ELEMENTS_PER_WEIGHT = 16  # the rule state is limited to this multiple of `Filter.MOST_WEIGHTS`
_LEVEL_FIELDS = ("eps", "energy_floor", "power_estimate", "input_count")

_LMS_DEFAULT_MU = 0.5
_LMS_DEFAULT_PARTITION_COUNT = 4
_LMS_POWER_SMOOTHING = 0.9  # forgetting factor per block
_LMS_ENERGY_FLOOR_DIVISOR = 4  # the floor of each bin is `energy_floor` divided by this
_LMS_SAFE_STEP_MARGIN = 0.7  # a factor that keeps the step size under its limit after rounding to one digit

_KALMAN_DEFAULT_PARTITION_COUNT = 8
_KALMAN_DEFAULT_MEMORY_SAMPLES_PER_TAP = 1000
_KALMAN_MAX_PROCESS_NOISE_FRACTION = 0.5  # of the state variance, per block
_KALMAN_SHARED_POWER_FLOOR = 0.01  # as a fraction of the prior variance
_KALMAN_NOISE_SMOOTHING = 0.5  # forgetting factor per block, of the measurement noise power
_KALMAN_NOISE_OVERESTIMATE = 1.0  # a factor on the measurement noise power
_KALMAN_NOISE_FLOOR_FRACTION = 1e-4  # of the block's error energy
_KALMAN_TRANSITION_GAIN = 1.0  # a factor on the weights, per block
_KALMAN_INFORMATION_WEIGHT = 0.5  # the fraction of a block's information that reduces the variance


@subroutine
def _compute_lms_update(state: StateRecord, energy: float) -> Any:
    """Write each partition's gradient, mu E(k) conj(X(k)) / P(k), over its weight spectrum.

    E is `error_spectrum`. P is the input power summed over partitions, or its smoothed value if that is larger.
    """
    bin_count = get_bin_count(state)
    error_spectrum = get_region(state, ERROR_SPECTRUM)
    total_power = get_region(state, TOTAL_POWER)
    smoothed_power = get_region(state, SMOOTHED_POWER)
    fill_zeros(total_power, bin_count)
    if state.normalize:
        for partition in range(int(state.partition_count)):
            add_power(total_power, get_partition_region(state, partition, INPUTS), bin_count)
    half = type(state.mu)(0.5)
    smoothing = type(state.mu)(_LMS_POWER_SMOOTHING)
    power_floor = max(state.energy_floor / _LMS_ENERGY_FLOOR_DIVISOR, state.eps)
    for k in range(bin_count):
        # A window spans two blocks, so half its power corresponds to the energy that NLMS divides by.
        power = half * total_power[k] + power_floor
        smoothed_power[k] = power + smoothing * (smoothed_power[k] - power)
        step_size = state.mu / max(power, smoothed_power[k]) if state.normalize else state.mu
        error_spectrum[k] *= step_size
        error_spectrum[bin_count + k] *= step_size
    for partition in range(int(state.partition_count)):
        compute_gradient(
            get_partition_region(state, partition, WEIGHTS),
            error_spectrum,
            get_partition_region(state, partition, INPUTS),
            bin_count,
        )
    return type(state.mu)(1)


@subroutine
def _compute_kalman_update(state: StateRecord, energy: float) -> Any:
    """Run one block of the diagonalised frequency-domain Kalman filter (Enzner and Vary, 2006).

    `weights` is the state W, `variances` is the diagonal of its covariance P, and `innovation_variance` is the sum of
    P |X|^2 over partitions, to which the measurement noise power is added.
    """
    bin_count = get_bin_count(state)
    partition_count = int(state.partition_count)
    error_spectrum = get_region(state, ERROR_SPECTRUM)
    innovation_variance = get_region(state, TOTAL_POWER)
    shared_power = get_region(state, SHARED_POWER)
    input_power = 0.0
    for partition in range(partition_count):
        inputs = get_partition_region(state, partition, INPUTS)
        input_power += dot(inputs, inputs, 2 * bin_count)
    if not (energy > 0 and state.eps < input_power < math.inf):
        return type(state.path_gain)(0)
    output_spectrum = overlap_save.compute_output_spectrum(state)
    desired_power = 2 * energy + dot(output_spectrum, output_spectrum, 2 * bin_count) / bin_count
    input_power_norm = state.input_power_norm * state.peak_decay
    state.path_gain, state.input_power_norm = estimate_path_gain(
        state.path_gain, input_power_norm, input_power / bin_count, desired_power
    )
    previous_prior_variance = float(state.prior_variance)
    prior_variance = apply_gain_hysteresis(state.prior_variance, state.path_gain)
    fill_zeros(innovation_variance, bin_count)
    fill_elements(shared_power, _KALMAN_SHARED_POWER_FLOOR * prior_variance * partition_count, bin_count)
    for partition in range(partition_count):
        weights = get_partition_region(state, partition, WEIGHTS)
        variances = get_partition_region(state, partition, VARIANCES)
        if prior_variance != previous_prior_variance:
            update_prior_variance(weights, variances, bin_count, previous_prior_variance, prior_variance)
        add_innovation_variance(
            innovation_variance, variances, get_partition_region(state, partition, INPUTS), bin_count
        )
        add_power(shared_power, weights, bin_count)
    state.prior_variance = prior_variance
    normalize_innovation(
        error_spectrum,
        innovation_variance,
        get_region(state, SMOOTHED_POWER),
        bin_count,
        _KALMAN_NOISE_SMOOTHING,
        _KALMAN_NOISE_OVERESTIMATE,
        state.eps + _KALMAN_NOISE_FLOOR_FRACTION * energy,
    )
    # Half of the process noise is proportional to each weight's power, and half to the mean over partitions.
    weight_power_factor = state.process_noise_fraction / 2
    shared_power_factor = state.process_noise_fraction / (2 * partition_count)
    process_noise = (state.process_noise_fraction, weight_power_factor, shared_power, shared_power_factor)
    for partition in range(partition_count):
        weights = get_partition_region(state, partition, WEIGHTS)
        variances = get_partition_region(state, partition, VARIANCES)
        apply_kalman_update(
            weights,
            variances,
            get_partition_region(state, partition, INPUTS),
            (error_spectrum, innovation_variance),
            process_noise,
            bin_count,
            _KALMAN_TRANSITION_GAIN,
            _KALMAN_INFORMATION_WEIGHT,
        )
    return type(state.path_gain)(0)


@inline
def _reset_path_gain(state: StateRecord) -> None:
    state.path_gain = state.input_power_norm = state.prior_variance = 0


@functools.cache
def _make_lms_rule(is_complex: bool) -> UpdateRule:
    fields = (*_LEVEL_FIELDS, "mu", "normalize")
    return overlap_save.make_block_rule(
        "FrequencyDomainLMS", fields, track_input_level, _compute_lms_update, noop, is_complex
    )


@functools.cache
def _make_kalman_rule(is_complex: bool) -> UpdateRule:
    fields = (*_LEVEL_FIELDS, "process_noise_fraction", "path_gain", "input_power_norm", "prior_variance")
    return overlap_save.make_block_rule(
        "FrequencyDomainKalman", fields, track_input_level, _compute_kalman_update, _reset_path_gain, is_complex
    )


def _validate_block(block: int) -> int:
    if validate_integer("block", block, MIN_BIN_COUNT, _MAX_BLOCK_SAMPLES) & (block - 1):
        raise WidrowError(f"block must be a power of two, such as {1 << int(block).bit_length()}, not {block}")
    return int(block)


class _PartitionedFilter(Filter):
    """The base class of both filters: the memory layout, the FFT tables and the default block length."""

    _make_rule: ClassVar[Callable[[bool], UpdateRule]]
    block = Setting(_validate_block)

    def _set_block(self, block: int | None, partition_count: int) -> None:
        """Set `block`; by default, so that the longest run of delays has at most `partition_count` partitions."""
        run_boundaries = np.flatnonzero(np.diff(np.sort(self._delays), prepend=-2, append=-2) != 1)
        default_block = 1 << math.ceil(math.log2(max(np.diff(run_boundaries).max() / partition_count, MIN_BIN_COUNT)))
        self.block = min(default_block, _MAX_BLOCK_SAMPLES) if block is None else block

    def _count_partitions(self, layout: MemoryLayout) -> int:
        return int((-(-layout.runs[:, 2] // self.block)).sum())

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        layout = get_layout(
            self._delays, channel_count, self._has_bias, prefer_planar=True, extra_history=2 * self.block
        )
        rule_state_size = (
            overlap_save.PARTITIONS + overlap_save.PARTITION_SIZE * self._count_partitions(layout)
        ) * self.block
        if rule_state_size > _MAX_STATE_ELEMENTS_PER_WEIGHT * self.MOST_WEIGHTS:
            raise WidrowError(
                f"block={self.block} needs too much memory for this many inputs or non-consecutive delays; use NLMS"
            )
        return FilterDesign(layout, type(self)._make_rule(dtype.kind == "c"), dtype, rule_state_size)

    def _configure_blocks(self, workspace: Workspace, *, safeguards: bool) -> bool:
        """Write the block settings. Return whether the spectra were reset: at the start, or on promotion to complex."""
        block = self.block
        limits = np.finfo(workspace.rule_state.dtype)
        bin_count = block * (2 if workspace.rule_state.dtype.kind == "c" else 1)
        is_reset = workspace.header["bin_count"] != bin_count
        clear_stop = None if is_reset else (overlap_save.VALID_FLAGS + 1) * block
        workspace.rule_state[overlap_save.VALID_FLAGS * block : clear_stop] = 0
        workspace.rule_state.view(limits.dtype)[: 2 * bin_count] = compute_twiddles(bin_count)
        workspace.table_size = 2 * block
        workspace.configure_safeguards(safeguards, block)
        workspace.set_fields(
            bin_count=bin_count,
            partition_count=self._count_partitions(workspace.layout),
            samples_until_update=block - workspace.header["sample_count"] % block,
        )
        workspace.set_fields(eps=float(limits.tiny / limits.eps), input_count=workspace.layout.weight_indices.size)
        return bool(is_reset)

    def _load_weights(self, runner: Runner, weights: Array, bias: Array) -> None:
        super()._load_weights(runner, weights, bias)
        if runner is self._runner:
            for workspace in runner.workspaces:
                self._configure_workspace(workspace)  # invalidates the spectra of the previous weights


class FrequencyDomainLMS(_PartitionedFilter):
    """Least mean squares for thousands of taps: the multidelay block filter of Soo and Pang (1990).

    The weights are updated once per block, but the output has no block latency. Each frequency bin has a separate step
    size, so it converges much faster than `NLMS` on coloured input.

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    mu
        The step size: the fraction of the error to correct at each frequency, up to 1.
    block
        The samples between updates: a power of two from 16. By default about a quarter of `taps`. A shorter block
        tracks changes sooner, and is faster if the signals arrive in short chunks.
    normalize
        Without it this is block LMS exactly, with no safeguards: `weights += mu * sum(error * conj(x))` over each
        block. `mu` is then in the input's units, and must be given.

    Examples
    --------
    >>> x = np.random.default_rng(0).standard_normal(100_000)
    >>> lms = FrequencyDomainLMS(2000)
    >>> output, error = lms.adapt(x, 0.5 * np.pad(x, (1500, 0))[:100_000])
    >>> int(lms.weights.argmax()), round(float(lms.weights.max()), 3)
    (1500, 0.5)
    """

    _make_rule = _make_lms_rule
    normalize = Setting(lambda value: validate_bool("normalize", value))
    mu = Setting(lambda mu: validate_real("mu", mu), live=True)

    def __init__(
        self,
        taps: int | None = None,
        mu: float | None = None,
        *,
        block: int | None = None,
        normalize: bool = True,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        if mu is None and not normalize:
            raise WidrowError("with normalize=False there is no default step size; pass mu, as for LMS")
        self.normalize = normalize
        self.mu = _LMS_DEFAULT_MU if mu is None else mu
        if normalize and self.mu > 1:
            raise DivergenceError(f"FrequencyDomainLMS may diverge with mu={self.mu:g}; use mu=1 or less", safe_mu=1.0)
        self._set_block(block, _LMS_DEFAULT_PARTITION_COUNT)

    def _configure_workspace(self, workspace: Workspace) -> None:
        self._configure_blocks(workspace, safeguards=self.normalize)
        workspace.set_fields(mu=self.mu, normalize=self.normalize, divergence_threshold=DIVERGENCE_POWER_RATIO)

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        # No update can overshoot while mu times the energy of all a block's regressors is at most 1.
        assert self._runner is not None
        powers = np.nan_to_num(np.abs(x.astype(complex)) ** 2, posinf=0).reshape(len(x), -1).sum(axis=1)
        cumulative_energy = np.cumsum(powers)
        window_length = int(np.ptp(self._delays)) + 1
        energy = (cumulative_energy - np.pad(cumulative_energy, (window_length, 0))[: len(x)]).max() * max(
            window_length / len(x), 1
        )
        if self._has_bias:
            energy += 1
        energy = max(energy, self._runner.workspaces[0].header["max_energy"])
        if self.normalize or not 0 < energy < math.inf:
            return super()._get_divergence_remedy(x)
        safe_mu = float(f"{_LMS_SAFE_STEP_MARGIN / (self.block * energy):.1g}")
        return f"mu={self.mu:g} is too large for this input; use mu={safe_mu:g} or less, or normalize=True", safe_mu


class FrequencyDomainKalman(_PartitionedFilter):
    """A Kalman filter for thousands of taps, which treats each frequency of each partition as independent.

    It weights each block by the estimated measurement noise, so adaptation slows during double talk, and it needs no
    step size. It is based on Enzner and Vary (2006), "Frequency-domain adaptive Kalman filter for acoustic echo control
    in hands-free telephones". The weights are updated once per block, but the output has no block latency.

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    memory
        The time constant of path changes, in samples; `math.inf` for a fixed path. By default
        1,000 times `taps`.
    block
        The samples between updates: a power of two from 16. By default about an eighth of `taps`.

    Examples
    --------
    >>> x, near_end = np.random.default_rng(0).standard_normal((2, 100_000))
    >>> near_end[np.arange(100_000) % 20_000 < 10_000] = 0
    >>> output, error = FrequencyDomainKalman(2000).adapt(x, near_end + 0.5 * np.pad(x, (1500, 0))[:100_000])
    >>> bool(np.std((error - near_end)[-10_000:]) < 0.03)
    True
    """

    _make_rule = _make_kalman_rule
    memory = Setting(lambda memory: math.inf if memory == math.inf else validate_real("memory", memory, 1), live=True)

    def __init__(
        self,
        taps: int | None = None,
        memory: float | None = None,
        *,
        block: int | None = None,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.memory = (
            _KALMAN_DEFAULT_MEMORY_SAMPLES_PER_TAP * max(self.taps, MIN_BIN_COUNT) if memory is None else memory
        )
        self._set_block(block, _KALMAN_DEFAULT_PARTITION_COUNT)

    def _configure_workspace(self, workspace: Workspace) -> None:
        if self._configure_blocks(workspace, safeguards=True):
            workspace.set_fields(path_gain=0, input_power_norm=0, prior_variance=0)
        workspace.set_fields(process_noise_fraction=min(self.block / self.memory, _KALMAN_MAX_PROCESS_NOISE_FRACTION))

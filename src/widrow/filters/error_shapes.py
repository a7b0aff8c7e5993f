"""Variants of LMS and NLMS that apply a nonlinearity to the error, or take the sign of the input.

These are the sign algorithms, least mean fourth (Walach and Widrow, 1984), the log-cosh cost, and the maximum
correntropy criterion (Singh and Principe, 2009). Each nonlinearity f is applied as scale * f(error / scale).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from widrow.errors import WidrowError
from widrow.filters.gradient import GradientFilter, validate_leak
from widrow.filters.runner import FilterDesign
from widrow.filters.settings import Setting
from widrow.filters.workspace import Workspace, get_layout
from widrow.kernels.jit import inline, vectorized
from widrow.kernels.lookahead import GainRule, KernelVariant, make_gradient_rule
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.vectors import multiply_by_real
from widrow.kernels.stream import StateRecord, UpdateRule, abs_squared, get_weights
from widrow.validation import DType, validate_real

# Single precision, so that these constants do not promote float32 kernels to float64.
_SCALE_SMOOTHING_RATE = np.float32(1 / 128)  # per sample
_OUTLIER_RATIO = np.float32(3)  # errors are clipped to this multiple of the tracked magnitude
_SCALE_MULTIPLIER = np.float32(1.5)  # the default `scale`, as a multiple of the tracked magnitude
_MIN_ERROR_SCALE = np.float32(1e-30)  # in the units of d
_TANH_SERIES_LIMIT = np.float32(2e-3)  # |error| / scale below which tanh uses its Taylor series
_ONE = np.float32(1)
_HALF = np.float32(0.5)
_THIRD = np.float32(1 / 3)


@inline
def track_error_scale(state: StateRecord, error: Any) -> Any:
    """Update the outlier-resistant running mean of |error|, and return its value before the update."""
    magnitude = abs(error)
    mean_magnitude = state.error_scale
    mean_magnitude = mean_magnitude if mean_magnitude > _MIN_ERROR_SCALE else max(magnitude, _MIN_ERROR_SCALE)
    state.error_scale = mean_magnitude + _SCALE_SMOOTHING_RATE * (
        min(magnitude, _OUTLIER_RATIO * mean_magnitude) - mean_magnitude
    )
    return mean_magnitude


@inline
def sign(number: Any) -> Any:
    if isinstance(number, (np.float32, np.float64)):
        return math.copysign(_ONE if number else _ONE - _ONE, number)
    return multiply_by_real(number, _ONE / abs(number)) if number != 0 else number


@inline
def _apply_sign(state: StateRecord, error: Any, scale: Any) -> Any:
    return multiply_by_real(sign(error), scale)


@inline
def _apply_cube(state: StateRecord, error: Any, scale: Any) -> Any:
    relative_power = abs_squared(multiply_by_real(error, _ONE / scale))
    return multiply_by_real(error, min(relative_power, _ONE) if state.safeguards_enabled else relative_power)


@inline
def _apply_tanh(state: StateRecord, error: Any, scale: Any) -> Any:
    relative_magnitude = abs(error) * (_ONE / scale)
    if relative_magnitude < _TANH_SERIES_LIMIT:
        return multiply_by_real(error, _ONE - _THIRD * relative_magnitude * relative_magnitude)
    exponential = math.exp(-relative_magnitude - relative_magnitude)  # math.tanh takes three times as long
    return multiply_by_real(sign(error), scale * (_ONE - exponential) / (_ONE + exponential))


@inline
def _apply_gaussian_kernel(state: StateRecord, error: Any, scale: Any) -> Any:
    return multiply_by_real(error, math.exp(-_HALF * abs_squared(multiply_by_real(error, _ONE / scale))))


_ERROR_NONLINEARITIES: dict[str, Callable[..., Any] | None] = {
    "sign-error": _apply_sign,
    "sign-data": None,
    "sign-sign": _apply_sign,
    "least-mean-fourth": _apply_cube,
    "log-cosh": _apply_tanh,
    "correntropy": _apply_gaussian_kernel,
}


@functools.cache
def _make_nonlinear_gain_rule(gain_rule: GainRule, nonlinearity: Callable[..., Any], tracks_scale: bool) -> GainRule:
    compute_base_gain = gain_rule.compute_gain

    @inline
    def compute_gain(state: StateRecord, error: Any, energy: float) -> Any:
        scale = _SCALE_MULTIPLIER * track_error_scale(state, error) if tracks_scale else state.fixed_error_scale
        return compute_base_gain(state, nonlinearity(state, error, scale), energy)

    name = f"{gain_rule.name} {nonlinearity.__name__} {tracks_scale}"
    return gain_rule._replace(
        name=name,
        compute_gain=compute_gain,
        fields=(*gain_rule.fields, "fixed_error_scale"),
        has_mutable_state=tracks_scale,
    )


@functools.cache
def _make_sign_data_rule(gain_rule: GainRule, is_normalized: bool, dtype: DType) -> UpdateRule:
    compute_gain = gain_rule.compute_gain
    observe_input = gain_rule.observe_input

    @vectorized
    def adapt_sample(state: StateRecord, regressor: Pointer, error: Any, energy: float) -> None:
        weights = get_weights(state)
        retention = state.retention
        energy = observe_input(state, regressor, energy)
        gain = compute_gain(state, error, energy)
        if is_normalized:  # scale sign(x) so that the output changes as much as it would with x
            l1_norm = state.zero.real
            for k in range(state.size):
                l1_norm += abs(regressor[k])
            gain = multiply_by_real(gain, energy / l1_norm if l1_norm else 0)
        for k in range(state.size):
            weights[k] = multiply_by_real(weights[k], retention) + gain * sign(regressor[k]).conjugate()

    return make_gradient_rule(gain_rule, KernelVariant(False, False, True), dtype)._replace(
        name=f"{gain_rule.name} sign-data", adapt_sample=adapt_sample
    )


def _validate_error_shape(shape: str) -> str:
    if not (isinstance(shape, str) and shape in _ERROR_NONLINEARITIES):
        raise WidrowError(f"shape must be None or one of {', '.join(_ERROR_NONLINEARITIES)}, not {shape!r}")
    return shape


class ErrorShapeFilter(GradientFilter):
    """A gradient filter with the options `leak`, `shape` and `scale`."""

    _base_gain_rule: ClassVar[GainRule]
    _is_normalized = False
    leak = Setting(validate_leak)
    shape: Setting[str | None] = Setting(_validate_error_shape)
    scale = Setting(lambda scale: None if scale is None else validate_real("scale", scale, exclusive_minimum=True))

    def _set_shape(self, shape: str | None, scale: float | None, default_scale: float | None) -> None:
        if shape is not None:
            self.shape = shape
        if self.shape and _ERROR_NONLINEARITIES[self.shape]:
            self.scale = scale
        elif scale != default_scale:
            raise WidrowError(
                f"scale={scale!r} has no effect with shape={shape!r}; omit scale, or choose a shape that uses it"
            )

    def _get_gain_rule(self) -> GainRule:
        nonlinearity = _ERROR_NONLINEARITIES[self.shape] if self.shape else None
        return (
            _make_nonlinear_gain_rule(self._base_gain_rule, nonlinearity, self.scale is None)
            if nonlinearity
            else self._base_gain_rule
        )

    def _make_design(self, channel_count: int, dtype: DType) -> FilterDesign:
        if self.shape not in ("sign-data", "sign-sign"):
            return super()._make_design(channel_count, dtype)
        layout = get_layout(self._delays, channel_count, self._has_bias, prefer_planar=False)
        return FilterDesign(layout, _make_sign_data_rule(self._get_gain_rule(), self._is_normalized, dtype), dtype, 0)

    def _configure_workspace(self, workspace: Workspace) -> None:
        workspace.set_fields(retention=1 - self.leak)
        if self.scale:
            workspace.set_fields(fixed_error_scale=self.scale)

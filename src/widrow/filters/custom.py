"""A user-defined LMS-type update rule, compiled into the same kernel as the built-in rules."""

import inspect
import numbers
import uuid
from collections.abc import Callable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, Unpack

import numpy as np
from numba.core.errors import NumbaError

from widrow.errors import WidrowError
from widrow.filters.gradient import GradientFilter, validate_leak
from widrow.filters.lms import UnnormalizedFilter
from widrow.filters.runner import Runner
from widrow.filters.settings import FilterOptions, Setting
from widrow.filters.workspace import Workspace
from widrow.kernels.jit import inline
from widrow.kernels.lookahead import GainRule
from widrow.kernels.simd.pointers import allocate_stack
from widrow.kernels.stream import StateRecord, get_weights
from widrow.validation import Array, DType

_GAIN_RULE_CACHE: dict[str, GainRule] = {}


def _validate_gain(gain: Any) -> FunctionType:
    gain = getattr(gain, "py_func", gain)  # unwrap a function that is already compiled by Numba
    if not (isinstance(gain, FunctionType) and gain.__code__.co_argcount == 3):
        raise WidrowError(f"gain must be a Python function of (error, energy, mu), not {gain!r}")
    return gain


def _compute_fingerprint(value: Any) -> str:
    """Return a cache key that covers everything that compiled code takes from `value`.

    A value with no stable representation gets a unique key, so its kernel is never reused.
    """
    value = getattr(value, "py_func", value)
    if isinstance(value, FunctionType) and not any(
        isinstance(constant, CodeType) for constant in value.__code__.co_consts
    ):
        code = value.__code__
        closure_variables = inspect.getclosurevars(value)
        variables = {**closure_variables.globals, **closure_variables.nonlocals}
        fingerprints = {
            name: _compute_fingerprint(variable)
            for name, variable in variables.items()
            if getattr(variable, "py_func", variable) is not value
        }
        # Loading a cached kernel imports the module of each function in it, so the key includes the module.
        body = code.co_code, code.co_consts, code.co_names, code.co_freevars, value.__defaults__
        return repr((value.__module__, body, sorted(fingerprints.items())))
    is_math_module = isinstance(value, ModuleType) and value.__name__ in ("math", "cmath", "numpy")
    if is_math_module or isinstance(value, numbers.Number | np.ufunc | BuiltinFunctionType):
        return f"{getattr(value, '__module__', '')} {value!r}"
    return uuid.uuid4().hex


def _get_custom_gain_rule(function: FunctionType) -> GainRule:
    fingerprint = _compute_fingerprint(function)
    if fingerprint not in _GAIN_RULE_CACHE:
        # Copy the function, since Numba caches the values that its globals had at the first compilation.
        user_gain = inline(FunctionType(function.__code__, function.__globals__, closure=function.__closure__))

        @inline
        def compute_gain(state: StateRecord, error: Any, energy: float) -> Any:
            result = allocate_stack(get_weights(state), 1)
            # The store casts the gain to the signals' dtype.
            result[0] = user_gain(error, max(energy, state.zero.real), state.mu)
            return result[0]

        _GAIN_RULE_CACHE[fingerprint] = GainRule(f"custom {fingerprint}", compute_gain)
    return _GAIN_RULE_CACHE[fingerprint]


class CustomLMS(UnnormalizedFilter, GradientFilter):
    """LMS with a user-defined gain: `weights += gain(error, energy, mu) * conj(x)`, where `energy` is `|x|^2`.

    Parameters
    ----------
    taps
        The number of weights. `delays`, `bias`, `weights` and `record_every` are as for every `Filter`.
    gain
        A function that Numba can compile: arithmetic, `math` and NumPy's scalar functions.
        The values of the other names that it uses are fixed when the filter first runs.
    mu
        Passed to `gain`. It can be changed while the filter runs, without recompilation.
    leak
        The leakage: the fraction by which the weights decay at each sample.
    """

    gain: Setting[Callable[..., Any]] = Setting(_validate_gain)
    leak = Setting(validate_leak)

    def __init__(
        self,
        taps: int | None = None,
        *,
        gain: Callable[..., Any],
        mu: float = 1,
        leak: float = 0,
        **options: Unpack[FilterOptions],
    ) -> None:
        super().__init__(taps, **options)
        self.gain = gain
        self.mu = mu
        self.leak = leak

    def _get_gain_rule(self) -> GainRule:
        return _get_custom_gain_rule(_validate_gain(self.gain))

    def _configure_workspace(self, workspace: Workspace) -> None:
        super()._configure_workspace(workspace)
        # The gain may depend on the energy in any way, so the energy must be accurate at every level.
        workspace.set_fields(retention=1 - self.leak, energy_floor=np.finfo(workspace.weights.dtype).tiny)

    def _create_runner(self, dtype: DType, input_shape: tuple[int, ...], output_shape: tuple[int, ...]) -> Runner:
        try:
            return super()._create_runner(dtype, input_shape, output_shape)
        except NumbaError as error:
            raise WidrowError(
                f"gain cannot be compiled for {dtype} signals; it must return a scalar of that dtype, using only "
                "arithmetic, math and NumPy. Numba's error is above."
            ) from error

    def _get_divergence_remedy(self, x: Array) -> tuple[str, float | None]:
        return "the gain is too large or not finite; reduce mu, and note that energy is 0 for silent input", None

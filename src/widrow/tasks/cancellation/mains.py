"""The frequencies of mains hum and its harmonics in a sampled signal."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from widrow.errors import WidrowError
from widrow.validation import DType, validate_real

MAX_FREQUENCY_DEVIATION_FRACTION = 0.02  # of the nominal frequency
MAX_EVOKED_FREQUENCY_HZ = 45.0  # an alias below this may be a steady-state evoked response
_AUTO_FREQUENCIES_HZ = (50.0, 60.0)
_MAX_SOURCE_COUNT = 16
_MAX_ALIASED_ORDER = 13
_MIN_HARMONIC_FREQUENCY_HZ = 2  # after aliasing

type HumOption = float | Sequence[float] | Literal["auto"] | None


def resolve_mains_frequencies(hum: object, fs: float | None, *, allows_aliases: bool = False) -> tuple[float, ...]:
    """Validate the option `hum`, and return the nominal frequencies that it selects, in Hz."""
    if hum is None:
        return ()
    if fs is None:
        raise WidrowError(f"hum={hum!r} requires the sampling rate; pass fs")
    if isinstance(hum, str):
        if hum.lower() != "auto":
            raise WidrowError(f'hum must be a frequency such as 50 or 60, a list of them, or "auto", not {hum!r}')
        frequencies = [each for each in _AUTO_FREQUENCIES_HZ if not _is_alias_near_zero(each, fs)]
    else:
        values = hum if isinstance(hum, Iterable) else [hum]
        frequencies = list(dict.fromkeys(validate_real("hum", value, 1) for value in values))
        if not 0 < len(frequencies) <= _MAX_SOURCE_COUNT:
            raise WidrowError(f"hum must list from 1 to {_MAX_SOURCE_COUNT} frequencies, got {len(frequencies)}")
    if not frequencies or _is_alias_near_zero(max(frequencies), fs):
        raise WidrowError(
            f"at fs={fs:g}, hum={hum!r} aliases to 0 Hz, where it is indistinguishable from baseline drift; "
            "omit hum, or record at another sampling rate"
        )
    if max(frequencies) >= fs / 2 and not (allows_aliases or isinstance(hum, str)):
        raise WidrowError(
            f"hum={max(frequencies):g} must be below the Nyquist frequency, {fs / 2:g} Hz at fs={fs:g}; check fs. "
            'If the line is aliased, give the frequency at which it appears, or use hum="auto" for mains'
        )
    return tuple(frequencies)


def get_hum_option(frequencies: tuple[float, ...]) -> HumOption:
    """Invert `resolve_mains_frequencies`."""
    if frequencies == _AUTO_FREQUENCIES_HZ:
        return "auto"
    return list(frequencies) if len(frequencies) > 1 else next(iter(frequencies), None)


def _is_alias_near_zero(frequency: float, fs: float) -> bool:
    return bool(fold_frequency(frequency, fs) <= 2 * MAX_FREQUENCY_DEVIATION_FRACTION * frequency)


def fold_frequency(frequency: Any, fs: float) -> Any:
    """Return the alias of `frequency` in the range from 0 to `fs` / 2."""
    return abs(frequency - (2 * frequency + fs) // (2 * fs) * fs)


def get_harmonic_orders(fundamental: float, fs: float) -> list[int]:
    """Return the harmonic orders to search: those below `fs` / 2, and low aliased orders, unless they are near 0 Hz."""
    max_order = max(int(fs / 2 / fundamental), _MAX_ALIASED_ORDER)
    return [
        order
        for order in range(1, max_order + 1)
        if fold_frequency(order * fundamental, fs) > _MIN_HARMONIC_FREQUENCY_HZ
    ]


def check_hum_dtype(mains_frequencies: tuple[float, ...], dtype: DType) -> None:
    if mains_frequencies and dtype.kind == "c":
        raise WidrowError(
            f"hum requires real signals, got dtype {dtype}; pass the real and imaginary parts as two channels"
        )

"""Whether a linear cancellation has left enough echo for the suppressor to be worth suggesting."""

import numpy as np

from widrow.tasks.cancellation.engine import MAX_AUDIO_RATE_HZ, MIN_AUDIO_RATE_HZ, Path
from widrow.validation import Array

_ADVICE = "Audible echo remains; to suppress it, use suppress_residual=True or --suppress-residual."

_MIN_PATH_SECONDS = 0.05  # a shorter path is not acoustic
_MIN_BLOCK_COUNT = 16
_STRONG_FRACTION = 0.25  # of the blocks; as many count as weak
_FLOOR_QUANTILE = 0.25  # of the output's power, which the near end's speech hardly affects
_MIN_FLOOR_RATIO = 2.0  # in the blocks with strong echo, over those with weak echo
_MIN_ECHO_FRACTION = 1e-4  # of the strong echo's power


def detect_residual_echo(cleaned_powers: Array, echo_powers: Array) -> bool:
    """Return whether the output's floor rises with the echo, from the power of each in the same short blocks."""
    is_valid = np.isfinite(cleaned_powers + echo_powers)
    if np.count_nonzero(is_valid) < _MIN_BLOCK_COUNT:
        return False
    order = np.flatnonzero(is_valid)[np.argsort(echo_powers[is_valid])]
    count = int(_STRONG_FRACTION * len(order))
    weak, strong = (np.quantile(cleaned_powers[rows], _FLOOR_QUANTILE) for rows in (order[:count], order[-count:]))
    return bool(strong > max(_MIN_FLOOR_RATIO * weak, _MIN_ECHO_FRACTION * echo_powers[order[-count]]))


def suggest_suppression(paths: list[Path], has_residual_echo: Array, fs: float | None) -> list[str]:
    """Return the sentence for the summary, if a channel with an acoustic path has residual echo."""
    if not (fs and MIN_AUDIO_RATE_HZ <= fs <= MAX_AUDIO_RATE_HZ):
        return []
    is_acoustic = np.array([path.taps >= _MIN_PATH_SECONDS * fs and np.isrealobj(path.weights) for path in paths])
    return [_ADVICE] if np.any(is_acoustic & has_residual_echo) else []

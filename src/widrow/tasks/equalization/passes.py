"""Repeated passes of the equaliser over one burst, with other settings where the first decodes too little."""

from widrow.tasks.equalization.acquisition import WINDOW_SYMBOLS, TrainingDetection, find_training
from widrow.tasks.equalization.decoding import Decoding, decode_stream
from widrow.tasks.equalization.levels import normalize_level
from widrow.tasks.equalization.live import Equalizer
from widrow.tasks.equalization.result import MIN_LOCKED_FRACTION
from widrow.validation import Array

MIN_SYMBOL_COUNT = 64
_MAX_SEARCH_SYMBOLS = 2**16  # the training sequence must start within these
_CONCLUSIVE_PEAK_TO_THRESHOLD = 3  # a stronger detection in the first window ends the search
_MAX_UNDECODED_SYMBOLS = 128  # with more, a second pass is made with gain control
_SHORT_WINDOW_SYMBOLS = 1024
_MIN_GAIN_SYMBOLS = 8  # decoded, for a later pass to replace an earlier one


def decode_rows(
    rows: Array, burst: tuple[int, int], training: Array | None, equalizer: Equalizer
) -> tuple[int, Decoding]:
    """Return the best decoding, and the index of its first row. Each further pass is made only if it may help."""

    def decode_range(
        samples: Array, start: int, stop: int, window_length: int = WINDOW_SYMBOLS, *, is_blind: bool = False
    ) -> tuple[int, Decoding]:
        detection = None if known_symbols is None else _search_training(samples, start, known_symbols)
        if detection:
            start = max(detection.lag - equalizer.delay, 0)
            stop = stop if stop > start + MIN_SYMBOL_COUNT else len(samples)
        found_training = training if detection else None
        return start, decode_stream(samples[start:stop], found_training, equalizer, window_length, is_blind=is_blind)

    known_symbols = None if training is None else equalizer.constellation.normalize_training(training)
    best = decode_range(rows, *burst)
    first_index = 0 if best[1].training_lag is None else best[0]
    if len(rows) - first_index - best[1].aligned_count > _MAX_UNDECODED_SYMBOLS:  # the level may have changed
        normalized = normalize_level(rows, equalizer.constellation)
        best = select_better(best, decode_range(normalized, first_index, len(rows)))
    min_count = MIN_LOCKED_FRACTION * (burst[1] - max(burst[0], first_index)) - MIN_SYMBOL_COUNT
    if best[1].aligned_count < min_count and len(rows) > _SHORT_WINDOW_SYMBOLS:  # a disturbance may have spoilt the fit
        best = select_better(best, decode_range(rows, *burst, _SHORT_WINDOW_SYMBOLS))
    if training is not None and (best[1].aligned_count < min_count or best[1].is_ambiguous):
        # A periodic training sequence does not determine the weights.
        best = select_better(best, decode_range(rows, *burst, is_blind=True))
    return best


def select_better(
    current: tuple[int, Decoding], candidate: tuple[int, Decoding], min_gain: float = _MIN_GAIN_SYMBOLS
) -> tuple[int, Decoding]:
    """Return `candidate` only if it matches the training where `current` does not, or decodes `min_gain` more."""
    ranks = [
        (decoding.training_lag is not None and decoding.aligned_count > 0, decoding.aligned_count + margin)
        for (_, decoding), margin in ((current, min_gain), (candidate, 0))
    ]
    return candidate if ranks[1] > ranks[0] else current


def _search_training(rows: Array, burst_start: int, training_symbols: Array) -> TrainingDetection | None:
    """Search the first window, where the training usually is, and a longer range only if that is inconclusive."""
    window_stop = burst_start + WINDOW_SYMBOLS
    detection = find_training(rows[:window_stop], training_symbols)
    is_conclusive = (
        detection
        and detection.peak_to_threshold > _CONCLUSIVE_PEAK_TO_THRESHOLD
        and detection.lag + len(training_symbols) < window_stop
    )
    if is_conclusive or len(rows) <= window_stop:
        return detection
    return find_training(rows[: burst_start + _MAX_SEARCH_SYMBOLS], training_symbols)

"""The suppressor's state and tables. The state holds only doubles and no indices, so any saved values are safe."""

import functools
import math
from typing import NamedTuple

import numpy as np

from widrow.kernels.fft import compute_bin_frequencies, compute_twiddles
from widrow.validation import Array, DType

HOP_SECONDS = 0.008  # at most; all rates and counts in this package are per frame of this hop
FRAME_HOPS = 4  # length of the analysis window
LATENCY_HOPS = 2  # length of the synthesis window
BAND_COUNT = 24
LAG_COUNT = 16  # of the far end's envelope, which covers an unknown delay of up to 1 s
LAG_STEP_FRAMES = 8
HISTORY_FRAMES = LAG_COUNT * LAG_STEP_FRAMES
POWER_FLOOR = 1e-60  # in scaled units; prevents denormals and division by zero

# The regressors of the residual's power: from the echo estimate, and then from the far end at each lag.
ECHO, ECHO_TAIL, ECHO_DISTORTION, FAR_END_DISTORTION, FIRST_LAG = range(5)
REGRESSOR_COUNT = FIRST_LAG + LAG_COUNT

_BAND_CORNER_HZ = 700  # bands are evenly spaced on the mel scale
_MAX_BAND_HZ = 24_000
_SPEECH_RANGE_HZ = (150, 5200)  # in which the near end is detected
_TILT_PIVOT_HZ = 1900
_MAX_TILT_HZ = 8000
_TILT_EXPONENT = 0.35  # of the mel-warped frequency; high frequencies need a larger margin on the residual


def _make_dtype(scalars: tuple[str, ...], bands: tuple[str, ...], **row_counts: int) -> DType:
    fields = [(name, float, ()) for name in scalars] + [(name, float, (BAND_COUNT,)) for name in bands]
    return np.dtype([*fields, *((name, float, (count, BAND_COUNT)) for name, count in row_counts.items())])


MODEL_DTYPE = _make_dtype(
    scalars=(
        "scale",  # of the microphone's samples
        "intact_frames",  # since the last gap or muting
        "confirmed_frames",  # of far-end activity for which the echo still counts as present
        "near_end_evidence",  # 1 or more is certain
        "presumption_frames",  # of far-end activity at the start, for which it is present without confirmation
        "broadband_echo",
        "random_state",  # of the comfort noise
    ),
    bands=(
        *("power", "echo_power", "microphone_power"),  # of the current frame; `power` is after linear cancellation
        *("fast_power", "slow_power", "smoothed_echo", "echo_tail", "mean_input", "mean_output"),
        *("noise", "residual", "steps", "masking_power", "gate"),
    ),
    minima=2,
    weights=REGRESSOR_COUNT,
    terms=REGRESSOR_COUNT,  # each regressor, and then its product with its weight
)
FAR_END_DTYPE = _make_dtype(
    scalars=("scale", "peak_power", "active_frames", "echo_sum", "power_sum"),
    bands=("power", "smoothed_power"),
    minima=2,
    history=HISTORY_FRAMES,
)

# The rows of a channel's buffers, each as long as the FFT.
SPECTRUM, ECHO_SPECTRUM, SCRATCH, ECHO_BIN_POWER, PREVIOUS_SNR, OVERLAP = range(BUFFER_COUNT := 6)
# The rows of the tables, of that length too.
ANALYSIS_WINDOW, SYNTHESIS_WINDOW, TWIDDLES, BAND_POSITIONS, BAND_NORMS, SPEECH_WEIGHTS, BAND_TILTS = range(7)


class FrameConfig(NamedTuple):
    """The sizes and tables that follow from the sampling rate."""

    hop: int
    tables: Array


@functools.lru_cache(maxsize=8)
def make_frame_config(fs: float) -> FrameConfig:
    hop = int(HOP_SECONDS * fs)
    fft_length = 1 << (FRAME_HOPS * hop - 1).bit_length()
    # Asymmetric windows (Mauler and Martin, 2007): the resolution of a long frame, with the latency of a short one.
    rise, fall = (np.pi / 2 * (np.arange(length) + 0.5) / length for length in ((FRAME_HOPS - 1) * hop, hop))
    analysis = np.concatenate([np.sin(rise), np.cos(fall)])
    synthesis = np.concatenate([np.sin(fall), np.cos(fall)]) ** 2 / analysis[-LATENCY_HOPS * hop :]

    # Bands are triangular. A bin at position 2.25 has the weight 0.75 in band 2, and 0.25 in band 3.
    spacing = math.log1p(min(fs / 2, _MAX_BAND_HZ) / _BAND_CORNER_HZ) / (BAND_COUNT - 1)
    frequencies = np.abs(compute_bin_frequencies(fft_length // 2)) * fs / (2 * np.pi)
    positions = np.minimum(np.log1p(frequencies / _BAND_CORNER_HZ) / spacing, np.nextafter(BAND_COUNT - 1, 0))
    bands = np.arange(BAND_COUNT)
    norms = 1 / np.maximum(1 - np.abs(positions - bands[:, np.newaxis]), 0).sum(axis=1)
    centers = _BAND_CORNER_HZ * np.expm1(spacing * bands)
    is_speech = (centers > _SPEECH_RANGE_HZ[0]) & (centers < _SPEECH_RANGE_HZ[1])
    tilts = (
        (np.minimum(centers, _MAX_TILT_HZ) + _BAND_CORNER_HZ) / (_TILT_PIVOT_HZ + _BAND_CORNER_HZ)
    ) ** _TILT_EXPONENT

    rows = analysis, synthesis, compute_twiddles(fft_length // 2), positions, norms, is_speech / is_speech.sum(), tilts
    return FrameConfig(hop, np.array([np.pad(row, (0, fft_length - len(row))) for row in rows]))

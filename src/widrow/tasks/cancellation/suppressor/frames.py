"""The compiled loop: buffering of the samples, the short-time Fourier transform, and overlap-add.

What the suppressor removes is synthesised and then subtracted, so the output equals the input wherever it is inactive.
"""

import functools
import math
from collections.abc import Callable

from numba import from_dtype, types

from widrow.kernels.fft import forward_fft, inverse_fft
from widrow.kernels.jit import compile_entry_point, subroutine
from widrow.kernels.simd.array_ops import copy_reals, fill_zeros
from widrow.kernels.simd.pointers import Pointer, get_pointer
from widrow.kernels.stream import StateRecord
from widrow.tasks.cancellation.echo.state import read_circular
from widrow.tasks.cancellation.suppressor import model as band_model
from widrow.tasks.cancellation.suppressor.gains import compute_removed_spectrum
from widrow.tasks.cancellation.suppressor.state import (
    ANALYSIS_WINDOW,
    BAND_COUNT,
    BAND_NORMS,
    BAND_POSITIONS,
    ECHO_SPECTRUM,
    FAR_END_DTYPE,
    FRAME_HOPS,
    LATENCY_HOPS,
    MODEL_DTYPE,
    OVERLAP,
    POWER_FLOOR,
    SCRATCH,
    SPECTRUM,
    SPEECH_WEIGHTS,
    SYNTHESIS_WINDOW,
    TWIDDLES,
)
from widrow.validation import Array

CLEANED, PRIMARY, FIRST_REFERENCE = range(3)  # the rows of the circular delay lines
_MAX_SCALED_AMPLITUDE = 1e20  # beyond which a signal is scaled again, so that no product of powers overflows


@subroutine
def _read_frame(frame: Pointer, line: Array, stop: int, length: int) -> tuple[float, bool]:
    """Copy the samples before `stop`, centred, with zeros in gaps. Return their level, and if there is no gap."""
    read_circular(frame, get_pointer(line), len(line), stop - length, length)
    total, count, level = 0.0, 0, 0.0
    for k in range(length):
        is_finite = abs(frame[k]) < math.inf
        total += frame[k] if is_finite else 0.0
        count += is_finite
    mean = total / max(count, 1)
    for k in range(length):
        frame[k] = frame[k] - mean if abs(frame[k]) < math.inf else 0.0
        level += abs(frame[k])
    return level / length, count == length


@subroutine
def _transform_frame(frame: Pointer, length: int, scale: float, tables: Array) -> None:
    window, fft_length = get_pointer(tables[ANALYSIS_WINDOW]), tables.shape[1]
    for k in range(length):
        frame[k] = frame[k] * scale * window[k]
    fill_zeros(frame + length, fft_length - length)
    forward_fft(frame, fft_length // 2, get_pointer(tables[TWIDDLES]))


@subroutine
def _compute_band_powers(spectrum: Pointer, tables: Array, powers: Array) -> None:
    bin_count, positions = tables.shape[1] // 2, get_pointer(tables[BAND_POSITIONS])
    sums = get_pointer(powers)
    fill_zeros(sums, BAND_COUNT)
    for k in range(bin_count):
        band, power = int(positions[k]), spectrum[k] ** 2 + spectrum[bin_count + k] ** 2
        upper_part = (positions[k] - band) * power
        sums[band] += power - upper_part
        sums[band + 1] += upper_part
    for band in range(BAND_COUNT):
        sums[band] = sums[band] * tables[BAND_NORMS, band] + POWER_FLOOR


@subroutine
def _update_scale(record: StateRecord, level: float) -> bool:
    """Scale a signal by its first level, or by one that is vastly larger. Return whether its scale changed."""
    if level > 0 and 1 / level < math.inf and not 0 < level * record.scale < _MAX_SCALED_AMPLITUDE:
        record.scale = 1 / level
        return True
    return False


@subroutine
def _process_frame(
    model: StateRecord, far_ends: Array, lines: Array, buffers: Array, tables: Array, hop: int, stop: int, frozen: bool
) -> bool:
    """Analyse the frame that ends at sample `stop`. Return whether the row `SPECTRUM` then holds a part to remove."""
    length, frame_index, fft_length = FRAME_HOPS * hop, stop // hop - 1, tables.shape[1]
    spectrum, echo = get_pointer(buffers[SPECTRUM]), get_pointer(buffers[ECHO_SPECTRUM])
    scratch, speech_weights = get_pointer(buffers[SCRATCH]), get_pointer(tables[SPEECH_WEIGHTS])
    cleaned_level, is_complete = _read_frame(spectrum, lines[CLEANED], stop, length)
    level, _ = _read_frame(echo, lines[PRIMARY], stop, length)
    is_adapting = is_complete and level > 0 and not frozen
    model.intact_frames = model.intact_frames + 1 if is_complete and level > 0 else 0
    is_rescaled = _update_scale(model, max(level, cleaned_level))
    if is_rescaled:
        band_model.reset_model(model)
    _transform_frame(spectrum, length, model.scale, tables)
    _transform_frame(echo, length, model.scale, tables)
    _compute_band_powers(spectrum, tables, model.power)
    _compute_band_powers(echo, tables, model.microphone_power)
    for k in range(fft_length):
        echo[k] -= spectrum[k]
    _compute_band_powers(echo, tables, model.echo_power)
    band_model.update_powers(model, frame_index)

    activity, is_presumed = 0.0, False
    for index in range(len(far_ends)):
        far_end = far_ends[index]
        far_level, _ = _read_frame(scratch, lines[FIRST_REFERENCE + index], stop, length)
        if _update_scale(far_end, far_level) or is_rescaled:
            band_model.reset_far_end(far_end)
        _transform_frame(scratch, length, far_end.scale, tables)
        _compute_band_powers(scratch, tables, far_end.power)
        activity = max(activity, band_model.update_far_end(model, far_end, frame_index, is_adapting))
        band_model.add_far_end_terms(model, far_end, frame_index, len(far_ends))
        is_presumed |= 0 < far_end.active_frames < model.presumption_frames

    is_present = band_model.confirm_echo(model, activity, speech_weights) or is_presumed
    band_model.predict_residual(model, speech_weights)
    if not (is_present and level > 0):
        return False
    if is_adapting:
        band_model.adapt_weights(model)
    compute_removed_spectrum(model, buffers, tables, fft_length / length)
    return True


@subroutine
def _add_overlap(model: StateRecord, buffers: Array, tables: Array, hop: int, is_active: bool) -> None:
    """Advance the row `OVERLAP` by a hop, and add the end of the removed frame. Its first hop is then complete."""
    frame, overlap = get_pointer(buffers[SPECTRUM]), get_pointer(buffers[OVERLAP])
    copy_reals(overlap, overlap + hop, hop)
    fill_zeros(overlap + hop, hop)
    if is_active:
        inverse_fft(frame, tables.shape[1] // 2, get_pointer(tables[TWIDDLES]))
        window, start = get_pointer(tables[SYNTHESIS_WINDOW]), (FRAME_HOPS - LATENCY_HOPS) * hop
        inverse_scale = 1 / model.scale
        for k in range(LATENCY_HOPS * hop):
            overlap[k] += frame[start + k] * window[k] * inverse_scale


@functools.cache
def compile_process_kernel() -> Callable[..., None]:
    def process_chunk(
        models: Array,
        far_ends: Array,
        lines: Array,
        buffers: Array,
        tables: Array,
        delays: Array,
        hop: int,
        sample_count: int,
        frozen: bool,
        signals: Array,
    ) -> None:
        """Replace the row `CLEANED` of `signals`, which follow `sample_count` samples. Each row has its delay."""
        mask, start = lines.shape[1] - 1, 0
        while start < signals.shape[1]:
            position = sample_count + start
            phase = position % hop
            count = min(hop - phase, signals.shape[1] - start)
            for row in range(len(lines)):
                line, samples, first = (
                    get_pointer(lines[row]),
                    get_pointer(signals[row]) + start,
                    position + delays[row],
                )
                for k in range(count):
                    line[(first + k) & mask] = samples[k]
            output, removed = get_pointer(signals[CLEANED]) + start, get_pointer(buffers[OVERLAP]) + phase
            for k in range(count):
                output[k] = get_pointer(lines[CLEANED])[(position + k - LATENCY_HOPS * hop) & mask] - removed[k]
            start += count
            if phase + count == hop:
                is_active = _process_frame(models[0], far_ends, lines, buffers, tables, hop, position + count, frozen)
                _add_overlap(models[0], buffers, tables, hop, is_active)

    matrix = types.float64[:, ::1]
    state_types = from_dtype(MODEL_DTYPE)[::1], from_dtype(FAR_END_DTYPE)[::1], matrix, matrix, matrix
    signature = *state_types, types.int64[::1], types.intp, types.intp, types.boolean, matrix
    return compile_entry_point(process_chunk, "", signature)

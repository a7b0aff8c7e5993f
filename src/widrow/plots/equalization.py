"""Plot of an equalisation: the constellation, or the eye diagram of real samples, before and after."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from scipy.signal import resample_poly

from widrow.plots.figures import convert_to_db, create_figure
from widrow.tasks.equalization.result import Equalization
from widrow.tasks.equalization.tracking import decide_symbols
from widrow.tasks.formatting import select_frequency_unit
from widrow.validation import Array

_MAX_SYMBOL_COUNT = 5000
_MAX_TRACE_COUNT = 400
_EVM_WINDOW_SYMBOLS = 128
_MIN_EVM_WINDOW_COUNT = 4  # shortens the window for a short signal
_TARGET_EVM_WINDOW_COUNT = 1000  # lengthens the window for a long signal
_DRIFT_DECIMALS = 6  # hides rounding errors, which the axis would magnify
_EYE_POINTS_PER_SYMBOL = 16  # at least
_EYE_TRANSIENT_SYMBOLS = 10  # discarded at each end, where the interpolation filter has edge effects


def draw_figure(result: Equalization, *, managed: bool = True) -> Figure:
    """Draw `result`, its error vector magnitude (EVM) over time, and any clock and carrier offsets."""
    has_offsets = result._is_resampled or len(result.bursts) > 1
    figure = create_figure(14, 8 if has_offsets else 4.8, managed=managed)
    constellation = result.equalizer.constellation
    figure.suptitle(f"{result._title} {result._lock_status}")
    if has_offsets:
        panels = figure.subplot_mosaic("AAABBB;CCDDEE", height_ratios=[3, 2])
        before_axes, after_axes, evm_axes, clock_axes, carrier_axes = (panels[name] for name in "ABCDE")
        _draw_offsets(clock_axes, carrier_axes, result)
    else:
        before_axes, after_axes, evm_axes = figure.subplots(1, 3)
    soft_symbols = np.concatenate([result.soft[burst.span] for burst in result.bursts])
    symbol_rows = _split_symbol_periods(result)
    samples_per_symbol = symbol_rows.shape[1]
    sampling_phase = int(np.nan_to_num(np.abs(symbol_rows - np.nanmean(symbol_rows))).sum(axis=0).argmax())
    if soft_symbols.dtype.kind == "c":
        for axes, values in (
            (before_axes, symbol_rows[:_MAX_SYMBOL_COUNT, sampling_phase]),
            (after_axes, soft_symbols[-_MAX_SYMBOL_COUNT:]),
        ):
            axes.plot(values.real, values.imag, ".", markersize=2, alpha=0.4)
            axes.set(xlabel="I", ylabel="Q")
            axes.set_aspect("equal", "datalim")
        after_axes.plot(constellation.points.real, constellation.points.imag, "+", color="tab:red")
    else:
        _draw_eye(before_axes, symbol_rows.ravel()[sampling_phase:], samples_per_symbol)
        _draw_eye(after_axes, soft_symbols[-_MAX_SYMBOL_COUNT:], 1)
    before_axes.set_title("Before")
    after_axes.set_title("After")
    _draw_evm(evm_axes, result)
    return figure


def _split_symbol_periods(result: Equalization) -> Array:
    """Return a row of the received samples for each nominal symbol period."""
    period, samples = result.samples_per_symbol, result.received
    starts = (np.arange(int((len(samples) - math.ceil(period)) / period) + 1) * period).astype(int)
    rows = samples[starts[:, None] + np.arange(math.ceil(period))]
    return np.where(np.isfinite(rows), rows, np.nan)


def _draw_offsets(clock_axes: Axes, carrier_axes: Axes, result: Equalization) -> None:
    """Draw the drift of each burst's symbols from the nominal clock, and its carrier frequency."""
    unit = select_frequency_unit(result.fs)
    for burst in result.bursts:
        elapsed_periods = (burst.sample_positions - burst.sample_positions[0]) / result.samples_per_symbol
        drift = burst.symbol_indices - burst.symbol_indices[0] - elapsed_periods
        clock_axes.plot(burst.symbol_indices, drift.round(_DRIFT_DECIMALS), color="tab:blue")
        carrier_axes.plot(burst.symbol_indices, unit.scale * burst.frequency_offsets, color="tab:blue")
    clock_axes.set(title="Clock drift (symbols)", xlabel="Symbol")
    carrier_axes.set(title=f"Carrier offset ({unit.name})", xlabel="Symbol")


def _draw_evm(evm_axes: Axes, result: Equalization) -> None:
    """Draw the EVM within each burst."""
    constellation = result.equalizer.constellation
    soft_symbols = np.full_like(result.soft, np.nan)
    for burst in result.bursts:
        soft_symbols[burst.span] = result.soft[burst.span]
    soft_symbols = soft_symbols[result.span]
    window_length = max(
        min(_EVM_WINDOW_SYMBOLS, len(soft_symbols) // _MIN_EVM_WINDOW_COUNT),
        len(soft_symbols) // _TARGET_EVM_WINDOW_COUNT,
        1,
    )
    # Where the symbols were not decoded, the error is measured from the nearest point.
    nearest_points = decide_symbols(constellation.normalize_symbols(soft_symbols), constellation)
    decisions = constellation.center + constellation.scale * nearest_points
    error_magnitudes = (
        np.abs(soft_symbols - decisions)[: len(soft_symbols) // window_length * window_length] / constellation.scale
    )
    mean_squared_errors = np.mean(error_magnitudes.reshape(-1, window_length) ** 2, axis=1)
    evm_axes.plot(
        result.span.start + window_length * (np.arange(len(mean_squared_errors)) + 0.5),
        convert_to_db(mean_squared_errors),
        linewidth=0.8,
    )
    evm_axes.axhline(
        10 * np.log10(constellation.get_lock_threshold(result.received.dtype.kind == "c")),
        color="tab:red",
        linestyle="--",
        label="lock threshold",
    )
    evm_axes.set(title="EVM (dB)", xlabel="Symbol")
    evm_axes.legend(fontsize="small")


def _draw_eye(axes: Axes, samples: Array, samples_per_symbol: int) -> None:
    """Draw an eye diagram of traces two symbols long, interpolated between the samples."""
    upsampling_factor = -(-_EYE_POINTS_PER_SYMBOL // samples_per_symbol)
    symbol_count = _MAX_TRACE_COUNT + 2 * _EYE_TRANSIENT_SYMBOLS
    interpolated = resample_poly(
        np.nan_to_num(samples[: symbol_count * samples_per_symbol]), upsampling_factor, 1, padtype="mean"
    )
    traces = np.lib.stride_tricks.sliding_window_view(interpolated, 2 * upsampling_factor * samples_per_symbol + 1)[
        :: upsampling_factor * samples_per_symbol
    ]
    traces = traces[_EYE_TRANSIENT_SYMBOLS:-_EYE_TRANSIENT_SYMBOLS]
    times = np.linspace(-1, 1, traces.shape[1])
    axes.add_collection(LineCollection([np.column_stack([times, trace]) for trace in traces], alpha=0.12))
    axes.autoscale()
    axes.set(xlabel="Time (symbols)", xlim=(-1, 1))

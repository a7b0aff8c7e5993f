"""`cancel`: interference cancellation for a complete recording in memory."""

import functools
from collections.abc import Hashable, Sequence
from copy import replace
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.labels import align_by_index, get_channel_labels, get_time_axis, is_pandas_object, select_channels_by_label
from widrow.mne_metadata import is_mne_object
from widrow.tasks.cancellation.epochs import (
    as_epochs,
    concatenate_epochs,
    concatenate_masks,
    concatenate_references,
    split_epochs,
)
from widrow.tasks.cancellation.model import FittedModel
from widrow.tasks.cancellation.options import CancelOptions, get_apply_options
from widrow.tasks.cancellation.pipeline import CancellationPipeline
from widrow.tasks.cancellation.result import Cancellation
from widrow.tasks.signals import as_columns
from widrow.validation import Array


def cancel(
    primary: ArrayLike,
    reference: ArrayLike | None = None,
    *,
    axis: int = 0,
    picks: str | Sequence[str] | None = None,
    **options: Unpack[CancelOptions],
) -> Cancellation:
    """Remove the part of `primary` that `reference` predicts, and optionally mains hum. No tuning is needed.

    The interference is the source that dominates the reference. Signal of interest that leaks into the reference is
    detected and preserved. Steps, drift and saturation that only the reference has are not subtracted.

    Parameters
    ----------
    primary
        The recording, of shape (samples,) or (samples, channels). Samples that are not finite are gaps.
        Epochs have the shape (epochs, channels, times), with `axis=-1`.
        A Series or DataFrame is returned as the same type, with its index and names.
    reference
        One or more recordings of the interference, in any units. If both are pandas objects, they are matched by
        their index. It must be as long as `primary`, unless `delay` is given or the signals are audio, in which it
        is found at any offset.
    axis
        The time axis.
    picks
        If `primary` is an MNE Raw, Epochs or Evoked: the channels to clean, by default its good brain channels. Like
        `reference`, they are then given by type, name or pattern, and `cleaned` is a copy of the whole object.
    fs : float, optional
        The sampling rate in Hz. Recommended; required for `hum`.
    hum : float, list of float or "auto", optional
        Remove the lines near these frequencies in Hz, and their harmonics. "auto" searches near 50 and 60 Hz.
    events : "auto" or array of int, optional
        Remove what repeats at these sample indices. "auto" finds the dominant heartbeat, and requires `fs`.
    discontinuities : array of int, optional
        The index of the first sample after each known jump in time, at which the phase of the hum may change.
    taps, delay : int, optional
        Fix the path's length, or the delay of its first tap (negative if the reference lags), in samples.
    memory : float, optional
        Fix the number of samples over which the path is approximately constant; `math.inf` for a fixed path.
    method : Filter, optional
        Run a copy of this filter instead, such as `widrow.NLMS(32, mu=0.1)`.
    live : bool, optional
        Process causally: return the output of a `Canceller`, compensated for its latency.
    signal_leakage : bool, optional
        Whether the reference also contains the signal of interest. By default this is detected from the data.
    nonlinear : bool, optional
        Whether the path clips or distorts the reference, or has IQ imbalance. By default this is detected.
    fit_mask : array of bool, optional
        Fit a fixed path where this is True, and clean every sample with it.
    common_trend : bool, optional
        Treat a slow trend that is in both signals as interference too.
    paired : bool, optional
        Clean channel k with reference k only.
    crosstalk : bool, optional
        Each signal is the microphone of one source. Without `reference`, clean each channel against all the others.
    suppress_residual : bool, optional
        Also attenuate the echo that a linear filter leaves in audio. Requires `fs`.

    Examples
    --------
    >>> clean_signal, noise = np.random.default_rng(0).standard_normal((2, 5000))
    >>> result = cancel(clean_signal + np.convolve(noise, [0, 0, 5, -3])[:5000], noise)
    >>> bool(np.std(result.cleaned - clean_signal) < 0.1)
    True
    """
    if is_mne_object(primary):
        from widrow.tasks.cancellation.mne_objects import cancel_mne_object

        return cancel_mne_object(primary, reference, picks, options)
    if picks is not None:
        raise WidrowError(f"picks={picks!r} requires an MNE object; otherwise pass only those channels as primary")
    return _run_pipeline(primary, reference, axis=axis, options=options)


class _Channels(NamedTuple):
    counts: tuple[int, int]  # of the primaries and the references
    primary_labels: list[Hashable] | None
    reference_labels: list[Hashable] | None


def _align_reference(primary: Any, reference: Any, axis: int) -> Any:
    """Return `reference` with the time index of `primary`, if both have one. The result keeps the primary's order."""
    if not (is_pandas_object(primary) and is_pandas_object(reference)):
        return reference
    primary_axis, reference_axis = get_time_axis(primary, axis), get_time_axis(reference, axis)
    index = primary.axes[primary_axis]
    if index.equals(reference.axes[reference_axis]):
        return reference
    return align_by_index(("primary", "reference"), primary, reference, axis, "left")[1].reindex(
        index, axis=reference_axis
    )


def _cancel_epochs(
    epochs: Array,
    reference: ArrayLike | None,
    options: CancelOptions,
    models: Sequence[FittedModel],
    fitted_channels: _Channels | None,
) -> Cancellation:
    """Clean the concatenated epochs, with a discontinuity at the start of each."""
    epoch_count, _, epoch_length = epochs.shape
    if options.get("discontinuities") is not None:
        raise WidrowError("discontinuities cannot be combined with epochs, whose boundaries are known; omit it")
    options = options | CancelOptions(discontinuities=epoch_length * np.arange(epoch_count))
    if (fit_mask := options.get("fit_mask")) is not None:
        options["fit_mask"] = concatenate_masks(fit_mask, epochs.shape)
    references = None if reference is None else concatenate_references(reference, epochs.shape)
    result = _run_pipeline(
        concatenate_epochs(epochs), references, axis=-1, options=options, models=models, fitted_channels=fitted_channels
    )
    return replace(
        result,
        cleaned=split_epochs(result.cleaned, epoch_count),
        interference=split_epochs(result.interference, epoch_count),
        uncleaned=result.uncleaned.reshape(epoch_count, epoch_length),
        axis=2,
    )


def _run_pipeline(
    primary: ArrayLike,
    reference: ArrayLike | None,
    *,
    axis: int,
    options: CancelOptions,
    models: Sequence[FittedModel] = (),
    fitted_channels: _Channels | None = None,
) -> Cancellation:
    """Clean the signals, with `models` if these have been fitted to `fitted_channels`."""
    if fitted_channels:
        primary = select_channels_by_label("primary", primary, fitted_channels.primary_labels, axis)
        reference = select_channels_by_label("reference", reference, fitted_channels.reference_labels, axis)
    if (epochs := as_epochs(primary, axis)) is not None:
        return _cancel_epochs(epochs, reference, options, models, fitted_channels)
    reference = _align_reference(primary, reference, axis)
    columns, layout = as_columns("primary", primary, axis)
    references = None if reference is None else as_columns("reference", reference, axis)[0]
    counts = columns.shape[1], 0 if references is None else references.shape[1]
    channels = _Channels(counts, get_channel_labels(primary, axis), get_channel_labels(reference, axis))
    if fitted_channels and fitted_channels.counts != counts:
        raise WidrowError(
            f"the model was fitted to (channels, references) = {fitted_channels.counts}, but the signals have {counts}"
        )
    pipeline = CancellationPipeline(columns, references, **options, models=models)
    if references is not None:
        pipeline.alignment.check_lengths(len(columns), len(references))
    blocks = [(block.cleaned, block.uncleaned) for block in pipeline]
    cleaned, uncleaned = blocks[0] if len(blocks) == 1 else map(np.concatenate, zip(*blocks, strict=True))
    del blocks  # frees their memory before the next array is allocated
    with np.errstate(invalid="ignore"):
        interference = np.subtract(columns, cleaned, dtype=pipeline.dtype, casting="same_kind")
    restore_layout = layout._replace(dtype=pipeline.dtype).restore_layout
    apply_model = functools.partial(
        _run_pipeline,
        axis=axis,
        options=get_apply_options(options),
        models=pipeline.get_models(),
        fitted_channels=channels,
    )
    return Cancellation(
        restore_layout(cleaned),
        restore_layout(interference),
        uncleaned,
        pipeline.build_report(),
        0 if layout.is_1d else layout.axis,
        pipeline.primary_scales,
        apply_model,
    )

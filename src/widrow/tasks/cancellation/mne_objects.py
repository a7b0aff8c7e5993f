"""`cancel` for MNE's Raw, Epochs and Evoked. Their samples are all handled with the shape (epochs, channels, times)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import mne
import numpy as np

from widrow.errors import WidrowError
from widrow.mne_metadata import STATUS_TYPES, TypedChannels, get_unit_symbols, is_mne_object
from widrow.tasks.cancellation.bad_intervals import create_pipeline, mask_bad_samples
from widrow.tasks.cancellation.epochs import concatenate_epochs, concatenate_references, split_epochs
from widrow.tasks.cancellation.mne_options import find_trigger_channels, resolve_options
from widrow.tasks.cancellation.model import FittedModel
from widrow.tasks.cancellation.options import CancelOptions, get_apply_options
from widrow.tasks.cancellation.pipeline import CancellationPipeline
from widrow.tasks.cancellation.result import Cancellation
from widrow.validation import Array, as_numeric_array

_BRAIN_TYPES = ("csd", "dbs", "ecog", "eeg", "fnirs", "grad", "hbo", "hbr", "mag", "seeg")  # MNE's data channels
_TILE_SAMPLE_COUNT = 512  # a transposition in tiles of this length stays in the cache


@dataclass(frozen=True, repr=False)
class MneCancellation(Cancellation):
    """A result whose `cleaned` has all channels of the input, and whose `interference` has the cleaned ones."""

    channels: list[str]  # the names of the cleaned channels, in the order of the per-channel properties
    references: list[str]
    _units: list[str]
    _picks: list[int]
    _bad_intervals: Array  # left out of the summary and the plot, which their artefacts would dominate
    _samples: tuple[Array, Array]  # of both objects, which MNE's methods may later crop, pick or resample in place

    def text(self, names: Sequence[str] = (), references: Sequence[str] = ()) -> str:
        return super().text(names or self.channels, references or self.references)

    def as_dict(self, names: Sequence[str] = ()) -> dict[str, Any]:
        return self._full_report.as_dict(names or self.channels, self.references)

    def _get_labels(self) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        return self.channels, self._units, self.references

    def _get_columns(self) -> list[Array]:
        cleaned, interference = self._samples
        signals = _copy_rows(cleaned, self._picks), concatenate_epochs(interference)
        return [mask_bad_samples(rows.T, self._bad_intervals) for rows in signals]

    def _squeeze_channels(self, values: Any) -> Any:
        return values


class _Fit(NamedTuple):
    """Fitted models, and the channels that they apply to."""

    models: Sequence[FittedModel]
    options: CancelOptions
    names: list[str]
    reference_names: list[str]  # empty if the reference was an array
    reference_count: int

    def apply_models(self, instance: Any, reference: Any) -> MneCancellation:
        if not is_mne_object(instance):
            raise WidrowError(f"the model was fitted to an MNE object, so it needs one, not {type(instance).__name__}")
        if missing_names := [name for name in (*self.names, *self.reference_names) if name not in instance.ch_names]:
            raise WidrowError(
                f"the model was fitted with the channels {', '.join(missing_names)}, which {_get_type_name(instance)} "
                "lacks; to keep the references in an average, call epochs.average(picks='all')"
            )
        if self.reference_names and reference is not None:
            raise WidrowError(f"the references are {', '.join(self.reference_names)}, as in the fit; omit reference")
        return cancel_mne_object(instance, self.reference_names or reference, self.names, self.options, self)


def cancel_mne_object(
    instance: Any, reference: Any, picks: Any, options: CancelOptions, fit: _Fit | None = None
) -> MneCancellation:
    """Return the result for a copy of `instance`. With `fit`, its models are applied instead of new ones."""
    channels, source_name = TypedChannels.from_info(instance.info), _get_type_name(instance)
    selectors = _as_strings(reference)
    reference_indices = channels.select(selectors or (), source_name, is_reference=True)
    excluded_indices = reference_indices + find_trigger_channels(options.get("events"), channels)
    primary_indices = _select_primaries(channels, picks, excluded_indices, source_name)
    cleaned = instance.copy()
    if not isinstance(cleaned, mne.Evoked):
        with mne.use_log_level("warning"):
            cleaned.load_data()
    samples = _get_samples(cleaned)
    if not len(samples):
        raise WidrowError("every epoch was dropped; see epochs.drop_log")
    rows = _copy_rows(samples, primary_indices)
    references = None
    if reference_indices:
        references = _copy_rows(samples, reference_indices).T
    elif reference is not None and selectors is None:
        references = _as_reference_rows(reference, cleaned, samples.shape).T
    reference_count = 0 if references is None else references.shape[1]
    if fit and fit.reference_count != reference_count:
        raise WidrowError(f"the model was fitted with {fit.reference_count} references, not {reference_count}")
    options, bad_intervals = resolve_options(cleaned, samples, options)
    pipeline = create_pipeline(rows.T, references, bad_intervals, options, fit.models if fit else ())
    uncleaned = _write_cleaned_samples(pipeline, samples, primary_indices)
    interference = split_epochs(rows, len(samples))
    with np.errstate(invalid="ignore"):
        for row, index in enumerate(primary_indices):  # the copy of the primaries becomes the interference
            interference[:, row] -= samples[:, index]
            _restore_baseline(cleaned, samples[:, index], interference[:, row])
    names, units = [channels.names[index] for index in primary_indices], get_unit_symbols(cleaned.info)
    reference_names = [channels.names[index] for index in reference_indices]
    return MneCancellation(
        cleaned,
        _wrap_interference(cleaned, interference, primary_indices),
        uncleaned.reshape(len(samples), -1) if isinstance(cleaned, mne.BaseEpochs) else uncleaned,
        pipeline.build_report(),
        cleaned._data.ndim - 1,
        pipeline.primary_scales,
        _Fit(pipeline.get_models(), get_apply_options(options), names, reference_names, reference_count).apply_models,
        names,
        reference_names,
        [units[index] for index in primary_indices],
        primary_indices,
        bad_intervals,
        (samples, interference),
    )


def _get_type_name(instance: Any) -> str:
    if isinstance(instance, mne.io.BaseRaw):
        return "the Raw"
    return "the Evoked" if isinstance(instance, mne.Evoked) else "the Epochs object"


def _as_strings(selectors: Any) -> list[str] | None:
    """Return one or several strings as a list, and None for anything else."""
    if isinstance(selectors, str):
        return [selectors]
    is_sequence = isinstance(selectors, list | tuple | np.ndarray) and np.iterable(selectors)
    return list(map(str, selectors)) if is_sequence and all(isinstance(each, str) for each in selectors) else None


def _select_primaries(channels: TypedChannels, picks: Any, excluded_indices: list[int], source_name: str) -> list[int]:
    """Return the indices of `picks`. The default is the good brain channels, or if there are none all other signals."""
    if picks is None:
        indices = [index for index, name in enumerate(channels.names) if name not in channels.bad_names]
        indices = [index for index in indices if index not in excluded_indices]
        brain_indices = [index for index in indices if channels.types[index].startswith(_BRAIN_TYPES)]
        indices = brain_indices or [index for index in indices if channels.types[index] not in STATUS_TYPES]
    elif (selectors := _as_strings(picks)) is None:
        raise WidrowError(f"picks must be channel types, names or patterns, not {picks!r}")
    else:
        indices = channels.select(selectors, source_name, is_reference=False)
        indices = [index for index in indices if index not in excluded_indices]
    if not indices:
        raise WidrowError(f"{source_name} has no good channel to clean other than the references; check picks")
    return indices


def _get_samples(instance: Any) -> Array:
    """Return a writable view of the samples. MNE has no public one for a Raw."""
    samples: Array = instance._data
    return samples if samples.ndim == 3 else samples[np.newaxis]


def _copy_rows(samples: Array, indices: Sequence[int]) -> Array:
    """Return a row of concatenated epochs for each of the channels at `indices`."""
    rows = np.empty((len(indices), *samples.shape[::2]), samples.dtype)
    for row, index in zip(rows, indices, strict=True):
        row[:] = samples[:, index]
    return rows.reshape(len(indices), -1)


def _as_reference_rows(reference: Any, instance: Any, shape: tuple[int, ...]) -> Array:
    """Return a row for each reference of an array with time along its last axis."""
    if is_mne_object(reference):
        raise WidrowError("reference must be channel types, names or patterns, or an array such as other.get_data()")
    if isinstance(instance, mne.BaseEpochs):
        return concatenate_references(reference, shape)
    rows = np.atleast_2d(as_numeric_array("reference", reference))
    if rows.shape[1:] != shape[2:]:
        raise WidrowError(
            "reference must be channel types, names or patterns, or an array of shape "
            f"(references, {shape[2]}), not {np.shape(reference)}"
        )
    return rows


def _write_cleaned_samples(pipeline: CancellationPipeline, samples: Array, indices: list[int]) -> Array:
    """Run `pipeline` into the channels at `indices`, and return the mask `uncleaned`."""
    if pipeline.dtype.kind == "c" != samples.dtype.kind:
        raise WidrowError("reference is complex, but the channels are real; pass its real and imaginary parts")
    masks = []
    for block in pipeline:
        masks.append(block.uncleaned)
        for epoch, times, rows in _iter_tiles(block.start, len(block.cleaned), samples.shape[2]):
            samples[epoch, indices, times] = block.cleaned[rows].T
    return np.concatenate(masks)


def _iter_tiles(start: int, count: int, epoch_length: int) -> Iterator[tuple[int, slice, slice]]:
    """Split `count` concatenated samples from `start`. Yield each part's epoch, times in it, and rows from `start`."""
    row = 0
    while row < count:
        epoch, time = divmod(start + row, epoch_length)
        length = min(_TILE_SAMPLE_COUNT, epoch_length - time, count - row)
        yield epoch, slice(time, time + length), slice(row, row + length)
        row += length


def _restore_baseline(instance: Any, cleaned: Array, interference: Array) -> None:
    """Keep the mean of one channel in each baseline period, so that `instance.baseline` remains true."""
    if (baseline := getattr(instance, "baseline", None)) is None:
        return
    is_baseline = (instance.times >= baseline[0]) & (instance.times <= baseline[1])
    if is_baseline.any():  # cropping may have removed it
        means = np.nan_to_num(interference[:, is_baseline].mean(axis=1, keepdims=True))
        interference -= means
        cleaned += means


def _wrap_interference(cleaned: Any, interference: Array, indices: list[int]) -> Any:
    """Return an object of the kind of `cleaned`, which shares the memory of `interference`."""
    with mne.use_log_level("error"):
        info = mne.pick_info(cleaned.info, indices)
        if isinstance(cleaned, mne.io.BaseRaw):
            return mne.io.RawArray(interference[0], info, cleaned.first_samp)
        if isinstance(cleaned, mne.Evoked):
            return mne.EvokedArray(interference[0], info, cleaned.tmin, cleaned.comment, cleaned.nave)
        return mne.EpochsArray(
            interference, info, cleaned.events, cleaned.tmin, cleaned.event_id, proj=False, on_missing="ignore"
        )

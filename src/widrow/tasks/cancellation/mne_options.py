"""The options of `cancel` that an MNE object determines."""

import math
from typing import Any

import mne
import numpy as np

from widrow.errors import WidrowError
from widrow.mne_metadata import (
    TypedChannels,
    find_bad_epoch_intervals,
    find_bad_intervals,
    find_discontinuities,
    select_hum,
)
from widrow.tasks.cancellation.epochs import concatenate_masks
from widrow.tasks.cancellation.options import CancelOptions
from widrow.validation import Array, validate_sampling_rate


def resolve_options(instance: Any, samples: Array, options: CancelOptions) -> tuple[CancelOptions, Array]:
    """Return the options for the concatenated epochs of `samples`, and the (start, stop) indices of bad intervals."""
    sampling_rate = instance.info["sfreq"]
    if not math.isclose(fs := validate_sampling_rate(options.get("fs")) or sampling_rate, sampling_rate, rel_tol=1e-6):
        raise WidrowError(f"fs={fs:g} was given or fitted, but info['sfreq'] is {sampling_rate:g}; they must be equal")
    hum = select_hum(options.get("hum"), instance.info["line_freq"], sampling_rate)
    options = options | CancelOptions(fs=sampling_rate, hum=hum)
    if (events := options.get("events")) is not None:
        options["events"] = _resolve_events(events, instance, samples)
    discontinuities = options.get("discontinuities")
    if isinstance(instance, mne.io.BaseRaw):
        known_indices = [] if discontinuities is None else np.ravel(discontinuities).tolist()
        options["discontinuities"] = [*known_indices, *find_discontinuities(instance)]
        return options, find_bad_intervals(instance)
    if isinstance(instance, mne.Evoked):
        return options, np.empty((0, 2), int)
    if discontinuities is not None:
        raise WidrowError("discontinuities cannot be combined with epochs, whose boundaries are known; omit it")
    options["discontinuities"] = samples.shape[2] * np.arange(len(samples))
    if (fit_mask := options.get("fit_mask")) is not None:
        options["fit_mask"] = concatenate_masks(fit_mask, samples.shape)
    return options, find_bad_epoch_intervals(instance)


def find_trigger_channels(events: object, channels: TypedChannels) -> list[int]:
    """Return the indices of the channels that the option `events` gives by name, type or pattern."""
    if not isinstance(events, str) or events.lower() == "auto":
        return []
    return [channels.names.index(name) for name in channels.match_names(events)]


def _resolve_events(events: Any, instance: Any, samples: Array) -> Any:
    """Return "auto" or indices in the concatenated epochs, for a trigger channel, an annotation or an event array."""
    if not isinstance(events, str):
        return _convert_event_array(events, instance) if np.shape(events)[1:] == (3,) else events
    if events.lower() == "auto":
        return events
    indices = find_trigger_channels(events, TypedChannels.from_info(instance.info))
    if len(indices) == 1:
        codes = samples[:, indices[0]].ravel()
        if not np.allclose(codes, np.rint(codes), rtol=1e-6, atol=0):
            raise WidrowError(
                f"events={events!r} is not a channel of trigger codes; "
                "for heartbeats, pass the array from mne.preprocessing.find_ecg_events"
            )
        return np.flatnonzero(np.diff(codes, prepend=codes.min()) > 0)
    if isinstance(instance, mne.io.BaseRaw) and events in instance.annotations.description:
        onsets = instance.get_annotation_spans()[0][instance.annotations.description == events]
        return instance.time_as_index(onsets, use_rounding=True)
    raise WidrowError(
        'events must be "auto", an array, one trigger channel or the description of annotations of a Raw, '
        f"but {events!r} matches {len(indices)} channels and no annotation"
    )


def _convert_event_array(events: Any, instance: Any) -> Array:
    """Return the indices of MNE's `events`, which count from the start of acquisition, if they are in the data."""
    if isinstance(instance, mne.Evoked):
        raise WidrowError("events of shape (events, 3) have no meaning for an Evoked; pass its sample indices")
    event_samples, length = np.asarray(events)[:, 0], len(instance.times)
    if isinstance(instance, mne.io.BaseRaw):
        zeros, ratio, offset = [instance.first_samp], 1, 0
    else:  # events keep the rate of the Raw when epochs are decimated
        fs = instance.info["sfreq"]
        zeros, ratio, offset = instance.events[:, 0], fs / instance._raw_sfreq, -instance.tmin * fs
    indices = []
    for epoch, zero in enumerate(zeros):
        times = np.rint((event_samples - zero) * ratio + offset).astype(np.int64)
        indices.append(epoch * length + times[(times >= 0) & (times < length)])
    return np.concatenate(indices)

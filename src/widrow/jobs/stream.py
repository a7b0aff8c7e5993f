"""Cancelling raw PCM as it arrives through a pipe."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

from widrow.errors import WidrowError
from widrow.io.channels import make_default_channel_names
from widrow.io.pcm import RawCodec, SampleFormat
from widrow.io.reader import MAX_CHANNEL_COUNT, RecordingMetadata, ignore_progress
from widrow.jobs.cancel import CancelRequest
from widrow.jobs.outputs import JobSummary, OutputFiles
from widrow.jobs.selection import ChannelSelection, format_sample_position
from widrow.jobs.sources import StackedSource
from widrow.tasks.cancellation.live import Canceller
from widrow.tasks.cancellation.sources import read_block
from widrow.tasks.formatting import format_extent
from widrow.validation import Array, validate_integer

_READ_SIZE_BYTES = 2**16
_UNBOUNDED_SAMPLE_COUNT = 2**62  # a stream's length is unknown
_FILE_ONLY_FLAGS = {
    "method": "--method",
    "events": "--events",
    "fit_mask": "--fit-range",
    "fit_file": "--fit-file",
    "common_trend": "--common-trend",
    "paired": "--paired",
    "crosstalk": "--crosstalk",
}
_FILE_SIGNATURES = {b"RIFF": "WAV", b"RIFX": "WAV", b"RF64": "WAV", b"riff": "W64", b"fLaC": "FLAC", b"OggS": "Ogg"}
_FILE_SIGNATURES |= {b"FORM": "AIFF", b"caff": "CAF", b".snd": "AU"}


def cancel_stream(
    source: io.BufferedIOBase, sink: BinaryIO, channel_count: int | None, request: CancelRequest
) -> JobSummary:
    """Copy all channels from `source` to `sink` with the primaries cleaned, preserving alignment and length."""
    request.validate()
    options = request.options
    if not (fs := options.get("fs")) or channel_count is None:
        raise WidrowError("raw PCM has no header; specify --fs and --channels, and --sample-format unless it is s16")
    specified = request.get_specified_options() | ({"fit_file": request.fit_file} if request.fit_file else {})
    if flags := [flag for name, flag in _FILE_ONLY_FLAGS.items() if name in specified]:
        raise WidrowError(f"{flags[0]} is supported for files only; omit it for a pipe")
    channel_count = validate_integer("--channels", channel_count, 1, MAX_CHANNEL_COUNT)
    codec = RawCodec(SampleFormat.from_name(request.sample_format or "s16"), channel_count)
    metadata = RecordingMetadata(0, fs, make_default_channel_names(channel_count), ("",) * channel_count)
    selection = ChannelSelection.from_selectors(metadata, request.primary, request.reference, "the stream")
    # Files can be read at any position, so their delay may be negative, and takes no memory.
    file_delay = 0 if selection.references or not selection.files else options.get("delay") or 0
    canceller = Canceller(
        fs=fs,
        hum=options.get("hum"),
        taps=options.get("taps"),
        delay=0 if file_delay else options.get("delay"),
        memory=options.get("memory"),
        signal_leakage=options.get("signal_leakage"),
        nonlinear=options.get("nonlinear"),
        suppress_residual=options.get("suppress_residual", False),
    )
    with contextlib.ExitStack() as exit_stack:
        sources, _, notes, _ = selection.open_files(fs, None, exit_stack, ignore_progress)
        file_references = StackedSource(sources, _UNBOUNDED_SAMPLE_COUNT) if sources else None
        pending_frames = np.empty((0, channel_count))
        consumed_count = 0
        discard_count = canceller.latency
        for chunk in _iter_chunks(source, codec, np.zeros((canceller.latency, channel_count)), notes):
            reference = chunk[:, selection.references]
            if file_references:
                start = consumed_count - file_delay
                reference = np.hstack([reference, read_block(file_references, start, start + len(chunk))])
            cleaned = canceller.process(chunk[:, selection.primaries], reference if reference.size else None)
            # Discard the first `latency` output samples, and buffer the other channels to keep them aligned.
            output_count = len(cleaned)
            cleaned = cleaned[discard_count:]
            discard_count = max(0, discard_count - output_count)
            output_frames, pending_frames = np.split(np.concatenate([pending_frames, chunk]), [len(cleaned)])
            output_frames[:, selection.primaries] = cleaned
            sink.write(codec.encode(output_frames))
            sink.flush()
            consumed_count += len(chunk)
    sample_count = consumed_count - canceller.latency
    for file, reference_file in zip(selection.files, sources, strict=True):
        if (reference_length := max(reference_file.shape[0] + file_delay, 0)) < sample_count:
            notes.append(
                f"{file.path.name}: Ends at {format_sample_position(reference_length, fs)}, "
                "so later samples are processed without this reference."
            )
    text = f"Cancelled {format_extent(sample_count, fs)}, live; the output latency is {canceller.latency} samples."
    summary_data = {"samples": sample_count, "fs": fs, "latency": canceller.latency}
    return OutputFiles().build_summary(text, summary_data, notes + codec.quantizer.notes)


def _read_prefix(source: io.BufferedIOBase) -> bytes:
    """Read and return the first bytes of `source`. Raise `WidrowError` if they are an audio file's signature."""
    prefix = b""
    while any(signature.startswith(prefix) for signature in _FILE_SIGNATURES) and (
        received_bytes := source.read1(_READ_SIZE_BYTES)
    ):
        prefix += received_bytes
    if format_name := _FILE_SIGNATURES.get(prefix[:4]):
        raise WidrowError(
            f"the stream starts with a file header ({format_name}), but a pipe requires raw PCM; "
            "pass the file name instead of -, or strip the header, as in: sox FILE -t s16 - | widrow cancel - ..."
        )
    return prefix


def _iter_chunks(source: io.BufferedIOBase, codec: RawCodec, flush_frames: Array, notes: list[str]) -> Iterator[Array]:
    """Yield complete frames as soon as they arrive, and then `flush_frames`."""
    buffer = b""
    for received_bytes in itertools.chain([_read_prefix(source)], iter(lambda: source.read1(_READ_SIZE_BYTES), b"")):
        buffer += received_bytes
        if complete_byte_count := len(buffer) - len(buffer) % codec.frame_size:
            yield codec.decode(buffer[:complete_byte_count])
            buffer = buffer[complete_byte_count:]
    if buffer:
        notes.append("The stream ended in the middle of a frame; check --channels and --sample-format.")
    if len(flush_frames):
        yield flush_frames

"""Metadata and per-channel statistics of a recording file."""

from pathlib import Path
from typing import Any

import numpy as np

from widrow.io.blocks import iter_block_slices
from widrow.io.channels import ChannelRole
from widrow.io.formats import open_recording
from widrow.io.reader import ProgressCallback, ignore_progress
from widrow.jobs.flags import format_note


def describe_file(path: Path, fs: float | None = None, progress: ProgressCallback = ignore_progress) -> dict[str, Any]:
    """Return the recording's metadata and each channel's range and missing-sample count, as JSON-compatible data."""
    with open_recording(path, fs=fs, progress=progress) as reader:
        metadata = reader.metadata
        sample_count, channel_count = reader.shape
        minima = np.full(channel_count, np.inf)
        maxima = np.full(channel_count, -np.inf)
        missing_counts = np.zeros(channel_count, int)
        for rows in iter_block_slices(sample_count, channel_count):
            block = np.asfortranarray(reader[rows])  # NumPy reduces a few long columns faster than many short rows
            block = np.abs(block) if block.dtype.kind == "c" else block
            is_finite = np.isfinite(block)
            minima = np.minimum(minima, block.min(axis=0, where=is_finite, initial=np.inf))
            maxima = np.maximum(maxima, block.max(axis=0, where=is_finite, initial=-np.inf))
            missing_counts += len(block) - is_finite.sum(axis=0)
            progress("Measuring", rows.stop / sample_count)
    channels = [
        {
            "number": index + 1,
            "name": metadata.channels[index],
            "unit": metadata.units[index],
            "fs": metadata.channel_rates[index] if metadata.channel_rates else metadata.fs,
            "role": (metadata.roles[index] if metadata.roles else ChannelRole.SIGNAL).value,
            "lowest": float(minima[index]) if missing_counts[index] < sample_count else None,
            "highest": float(maxima[index]) if missing_counts[index] < sample_count else None,
            "gaps": int(missing_counts[index]),
        }
        for index in range(channel_count)
    ]
    return {
        "format": metadata.format_description
        + (", complex (ranges are of the magnitude)" if reader.dtype.kind == "c" else ""),
        "samples": sample_count,
        "fs": metadata.fs,
        "fs_from": metadata.rate_source,
        "channels": channels,
        "carried": list(metadata.carried),
        "notes": [format_note(note) for note in metadata.notes],
    }

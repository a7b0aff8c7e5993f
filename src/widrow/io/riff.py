"""The metadata chunks of a WAV file, such as `bext`, cue points and ID3 tags, which libsndfile does not copy."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from widrow.errors import WidrowError

# Chunks that describe the encoding or the sample values, and padding.
_REGENERATED_CHUNKS = (b"fmt ", b"data", b"fact", b"ds64", b"PEAK", b"levl", b"MD5 ", b"JUNK", b"PAD ")
_SPEAKER_MASK = slice(20, 24)  # in the `fmt ` chunk of WAVE_FORMAT_EXTENSIBLE
_EXTENSIBLE_TAG = b"\xfe\xff"
_MAX_TRAILING_BYTES = 4096  # after the last chunk; more are taken to be samples


class WaveChunks(NamedTuple):
    """The metadata of a WAV file."""

    chunks: tuple[tuple[bytes, bytes], ...] = ()  # (identifier, content)
    speaker_mask: bytes = b""


def read_chunks(path: Path) -> WaveChunks:
    """Return the metadata of a RIFF or RF64 file, or raise `WidrowError` if it has samples beyond its `data` chunk."""
    chunks = []
    speaker_mask = b""
    with path.open("rb") as file:
        if file.read(4) not in (b"RIFF", b"RF64"):
            return WaveChunks()
        for identifier, size in _iter_chunks(file):
            if identifier == b"fmt " and (content := file.read(size)).startswith(_EXTENSIBLE_TAG):
                speaker_mask = content[_SPEAKER_MASK]
            elif identifier not in _REGENERATED_CHUNKS:
                chunks.append((identifier, file.read(size)))
        if path.stat().st_size - file.tell() > _MAX_TRAILING_BYTES and file.read(3) != b"ID3":
            raise WidrowError(
                f"{path} continues beyond the length in its header, as an unfinished WAV or one over 4 GiB does; "
                "convert it, as in: sox --ignore-length IN.wav OUT.w64"
            )
    return WaveChunks(tuple(chunks), speaker_mask)


def append_chunks(path: Path, wave_chunks: WaveChunks) -> None:
    """Add `wave_chunks` to the RIFF or RF64 file that libsndfile wrote to `path`."""
    with path.open("r+b") as file:
        is_rf64 = file.read(4) == b"RF64"
        for identifier, _ in _iter_chunks(file):
            if identifier == b"fmt " and file.read(2) == _EXTENSIBLE_TAG:
                file.seek(_SPEAKER_MASK.start - 2, os.SEEK_CUR)
                file.write(wave_chunks.speaker_mask)
        for identifier, content in wave_chunks.chunks:
            file.write(struct.pack("<4sI", identifier, len(content)) + content + bytes(len(content) % 2))
        riff_size = file.tell() - 8
        file.seek(20 if is_rf64 else 4)
        file.write(struct.pack("<Q" if is_rf64 else "<I", riff_size))


def _iter_chunks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's identifier and size, with `file` at its content. Leave `file` after the last chunk."""
    file_size = file.seek(0, os.SEEK_END)
    offset = 12
    rf64_data_size = 0
    while file.seek(offset) + 8 <= file_size:
        identifier, size = struct.unpack("<4sI", file.read(8))
        if identifier == b"data":
            size = rf64_data_size or size
        elif not re.fullmatch(rb"[ -~]{4}", identifier) or offset + 8 + size > file_size:
            file.seek(offset)
            return
        elif identifier == b"ds64":
            rf64_data_size = int.from_bytes(file.read(16)[8:], "little")
        yield identifier, size
        offset += 8 + size + size % 2

"""WAV, FLAC and the other audio formats that libsndfile supports."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions, get_block_length
from widrow.io.channels import make_default_channel_names
from widrow.io.pcm import SAMPLE_FORMATS, Quantizer, SampleFormat
from widrow.io.reader import Reader, ReadOptions, RecordingMetadata
from widrow.io.riff import WaveChunks, append_chunks, read_chunks
from widrow.io.spool import Spool
from widrow.validation import Array, get_working_dtype

# Decoded bit depth of each subtype that supports exact seeking and lossless rewriting.
_SUBTYPE_BITS = {sample_format.subtype: sample_format.bits for sample_format in SAMPLE_FORMATS}
_SUBTYPE_BITS |= {"PCM_S8": 8, "ULAW": 16, "ALAW": 16}
_FLOAT_SUBTYPES = ("FLOAT", "DOUBLE")
_TRUNCATED_CHUNK = re.compile(r"(?m)^\s*(?:data|SSND|Data Size|Riff size|riff)\s*: (\d+) \(should be (\d+)\)")
_PLACEHOLDER_SIZES = (range(0x7F000000, 0x80000001), range(0xFFFF0000, 2**32))  # of programs that write to a pipe
_MAX_WAV_BYTES = 2**32 - 2**26  # leaves space for metadata
_WAV_CONTAINERS = ("WAV", "WAVEX", "RF64")
_UNKNOWN_FRAME_COUNT = 2**62  # libsndfile reports at least this many frames if the header has no length
_INTEGER_RATE_TOLERANCE = 1e-6  # relative


class AudioMetadata(NamedTuple):
    """The properties needed to write an audio file in the format of the input."""

    container: str
    subtype: str
    tags: dict[str, str]
    wave_chunks: WaveChunks
    shape: tuple[int, int]


class AudioReader(Reader):
    """Reader for audio files. Formats without exact seeking, such as MP3, are decoded when opened."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        with _translate_libsndfile_errors(f"{path} cannot be read as audio"), contextlib.ExitStack() as exit_stack:
            self.path = path
            is_mp3 = path.suffix.lower() == ".mp3"
            binary_file = exit_stack.enter_context(path.open("rb"))  # libsndfile would hide the OS's error
            self._file = exit_stack.enter_context(soundfile.SoundFile(binary_file if is_mp3 else path))
            self.dtype = np.dtype(np.float32 if self._file.subtype == "FLOAT" else np.float64)
            self._spool = None
            if self._file.subtype not in _SUBTYPE_BITS:
                self._spool = exit_stack.enter_context(contextlib.closing(Spool(self._file.channels)))
                while len(block := self._file.read(get_block_length(self._file.channels), always_2d=True)):
                    self._spool.append(block)
                    options.progress("Reading", self._spool.row_count / self._file.frames)
                # libsndfile stops at the length that it estimated from the first frame, even if more frames follow.
                if is_mp3 and binary_file.read(3).startswith((b"\xff", b"ID3")):
                    raise WidrowError(f"{path} has no valid length tag, so it cannot be read whole; convert it to WAV")
            self.metadata = self._read_metadata()
            self._exit_stack = exit_stack.pop_all()

    def _read_metadata(self) -> RecordingMetadata:
        file = self._file
        if file.format == "RAW":  # libsndfile takes any .au file without a header for µ-law
            raise WidrowError(f"{self.path} has no audio header; convert it to WAV")
        wave_chunks = read_chunks(self.path)
        if not (sample_count := self._spool.row_count if self._spool else file.frames):
            raise WidrowError(f"{self.path} contains no samples")
        if sample_count >= _UNKNOWN_FRAME_COUNT:
            raise WidrowError(f"{self.path} has no length in its header; convert it again, to a file and not a pipe")
        for declared_size, actual_size in _TRUNCATED_CHUNK.findall(file.extra_info):
            is_placeholder = any(int(declared_size) in sizes for sizes in _PLACEHOLDER_SIZES)
            if int(declared_size) > int(actual_size) + 1 and not is_placeholder:  # a padding byte may be missing
                raise WidrowError(f"{self.path} is shorter than its header states; copy it again, or repair it in SoX")
        may_be_truncated = sample_count < 0.99 * file.frames or "lacks an end-of-stream" in file.extra_info
        chunk_names = [name.decode().strip() for name, content in wave_chunks.chunks if content[:4] != b"INFO"]
        return RecordingMetadata(
            sample_count,
            float(file.samplerate),
            make_default_channel_names(file.channels),
            ("",) * file.channels,
            AudioMetadata(file.format, file.subtype, file.copy_metadata(), wave_chunks, (sample_count, file.channels)),
            format_description=f"{file.format}, {file.subtype_info}",
            carried=(f"the metadata chunks {', '.join(chunk_names)}",) if chunk_names else (),
            notes=("The compressed stream ends early, so it may be truncated.",) if may_be_truncated else (),
        )

    def _read(self, start: int, stop: int) -> Array:
        if self._spool:
            return self._spool.read(start, stop)
        with _translate_libsndfile_errors(f"{self.path} is damaged or truncated"):
            self._file.seek(start)
            samples: Array = self._file.read(stop - start, self.dtype.name, always_2d=True)
        if len(samples) < stop - start:
            raise WidrowError(f"{self.path} ends at sample {start + len(samples):,}, before the length in its header")
        return samples

    def close(self) -> None:
        self._exit_stack.close()


open_file = AudioReader


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write an audio file, and return notes on any information lost."""
    audio_metadata = metadata.format_metadata if isinstance(metadata.format_metadata, AudioMetadata) else None
    container = _select_container(path, audio_metadata)
    channel_count = len(metadata.channels)
    subtype = _select_subtype(container, audio_metadata, options.sample_format)
    byte_count = metadata.sample_count * channel_count * _SUBTYPE_BITS[subtype] // 8
    if container in _WAV_CONTAINERS and byte_count > _MAX_WAV_BYTES:
        container = "RF64"
    wave_chunks = None
    if audio_metadata and audio_metadata.container in _WAV_CONTAINERS and container in _WAV_CONTAINERS:
        # Cue points and time references count samples, and the speaker mask counts channels.
        if audio_metadata.shape[0] == metadata.sample_count and not options.rate_changed:
            wave_chunks = audio_metadata.wave_chunks
        if wave_chunks and audio_metadata.shape[1] != channel_count:
            wave_chunks = wave_chunks._replace(speaker_mask=b"")
    quantizer = Quantizer(_SUBTYPE_BITS[subtype], clip=options.clip and audio_metadata is not None)
    fs = _validate_integer_rate(metadata.fs)
    with (
        _translate_libsndfile_errors(f"{container} with {channel_count} channels at {fs} Hz could not be written"),
        soundfile.SoundFile(path, "w", fs, channel_count, subtype, format=container) as file,
    ):
        if audio_metadata and not (wave_chunks and wave_chunks.chunks):
            for tag, text in audio_metadata.tags.items():
                with contextlib.suppress(soundfile.LibsndfileError):  # not every container supports every tag
                    setattr(file, tag, text)
        for block in blocks:
            if subtype in _FLOAT_SUBTYPES:
                file.write(np.ascontiguousarray(block, get_working_dtype(block.dtype)))
            elif subtype.endswith("LAW"):  # libsndfile's A-law and µ-law tables do not cover the minimum integer
                file.write(np.maximum(quantizer(block), -(2**31) + 2**16))
            else:
                file.write(quantizer(block))
    if wave_chunks:
        append_chunks(path, wave_chunks)
    notes = quantizer.notes + ([] if wave_chunks else metadata.format_loss_notes("the new audio file"))
    if audio_metadata and audio_metadata.subtype != subtype and not options.sample_format:
        notes.append(f"The samples were written as {subtype}, not {audio_metadata.subtype}.")
    return notes


def _select_container(path: Path, audio_metadata: AudioMetadata | None) -> str:
    container = path.suffix[1:].upper()
    if container in ("OGG", "OPUS", "MP3"):
        raise WidrowError(f"{container} is a lossy format; write WAV or FLAC")
    if container == "WAV" and audio_metadata and audio_metadata.container in ("WAVEX", "RF64"):
        return audio_metadata.container
    return "AIFF" if container == "AIF" else container


def _select_subtype(container: str, audio_metadata: AudioMetadata | None, sample_format: str | None) -> str:
    if sample_format:
        if not soundfile.check_format(container, subtype := SampleFormat.from_name(sample_format).subtype):
            raise WidrowError(f"{container} does not support the sample format {sample_format}; write a WAV file")
        return subtype
    subtypes = ["FLOAT", "PCM_24"]
    if audio_metadata and (bits := _SUBTYPE_BITS.get(audio_metadata.subtype)):
        subtypes[:0] = [audio_metadata.subtype, "PCM_16"] if bits <= 16 else [audio_metadata.subtype]
    return next(subtype for subtype in subtypes if soundfile.check_format(container, subtype))


def _validate_integer_rate(fs: float | None) -> int:
    if not fs:
        raise WidrowError("an audio file needs a sampling rate; set fs, or write a table (.csv)", parameter="fs")
    if abs(fs - round(fs)) > _INTEGER_RATE_TOLERANCE * fs or fs >= 2**31:
        message = f"an audio file cannot store the sampling rate {fs:.9g} Hz; write a table (.csv), or change fs"
        raise WidrowError(message, parameter="fs")
    return round(fs)


@contextlib.contextmanager
def _translate_libsndfile_errors(message: str) -> Iterator[None]:
    try:
        yield
    except soundfile.LibsndfileError as error:
        cause = "is the disk full?" if error.error_string == "System error." else error.error_string
        raise WidrowError(f"{message}: {cause}") from None

"""`read` and `write`, and format selection by file suffix.

A format is a module or package with `open_file(path, options)`, which returns a `Reader`, and
`write_blocks(path, metadata, blocks, options)`, which returns notes on any information lost. A format of several
files also has `list_files(path)`.
"""

import contextlib
import copy
import enum
import importlib
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType

from widrow.errors import WidrowError
from widrow.io.atomic import PathLike, validate_input_file, write_atomically
from widrow.io.blocks import WriteOptions, iter_block_slices
from widrow.io.channels import select_channels
from widrow.io.compression import get_content_suffix, is_compressed
from widrow.io.notes import get_remedy_parameter
from widrow.io.reader import USER_RATE_SOURCE, ProgressCallback, Reader, ReadOptions, RecordingMetadata, ignore_progress
from widrow.io.recording import Recording, as_selectors, make_recording
from widrow.validation import Array, validate_sampling_rate


class Format(enum.Enum):
    """A file format. Its value names its module, which is imported on first use."""

    AUDIO = "widrow.io.audio"
    EDF = "widrow.io.edf"
    IQ = "widrow.io.iq"
    MATLAB = "widrow.io.matlab"
    MNE = "widrow.io.mne_formats"
    NUMPY = "widrow.io.npy"
    TABLE = "widrow.io.tables"
    WFDB = "widrow.io.physionet"

    def import_module(self) -> ModuleType:
        return importlib.import_module(self.value)


# Instruments export text tables with arbitrary suffixes, so any suffix not listed here is read as a table.
_SUFFIXES = {
    Format.AUDIO: re.compile("wav|flac|aiff?|au|caf|rf64|w64|ogg|opus|mp3"),
    Format.EDF: re.compile("edf|bdf"),
    Format.IQ: re.compile("sigmf-(meta|data)|cfile|cf32|fc32|cf64|ci16|cs16|sc16|ci8|cs8|cu8"),
    Format.MATLAB: re.compile("mat"),
    Format.MNE: re.compile("vhdr|vmrk|set|fif|snirf|ds|sqd|con"),
    Format.NUMPY: re.compile("npy|npz"),
    Format.WFDB: re.compile("hea"),
}
_COMPLEX_FORMATS = (Format.IQ, Format.MATLAB, Format.NUMPY)
_UNSUPPORTED_FORMAT_NAMES = {"tdms": "NI TDMS", "acq": "Biopac AcqKnowledge", "h5": "HDF5", "hdf5": "HDF5"}
_UNSUPPORTED_SUFFIXES = re.compile(r"abf|gdf|json|m4a|mp4|nwb|ods|pdf|png|smr|svg|tar|xdf|xls[bm]?")
_SIGMF_ARCHIVE_SUFFIX = re.compile(r"\.sigmf(\.gz|\.xz|\.zip)?$", re.I)


def read(
    path: PathLike, *, channels: str | int | Sequence[str | int] | None = None, fs: float | None = None
) -> Recording:
    """Read a table (text, Excel or Parquet), audio, EDF, BDF, MATLAB, NumPy, WFDB, SigMF, raw IQ, or a format of MNE.

    An irregularity in the file, such as a jump in the time column, causes a warning.

    Parameters
    ----------
    path
        The input file.
    channels
        The channels to read: names, glob patterns, or numbers from 1. They must have the same sampling rate.
    fs
        The sampling rate in Hz. It overrides the rate in the file.

    Returns
    -------
    Recording
        The samples in the file's physical units, or for audio with a full scale of 1.

    Raises
    ------
    WidrowError
        If the file is missing, damaged or ambiguous, or lacks one of the `channels`.

    See Also
    --------
    write : Write a recording.
    """
    selectors = [] if channels is None else as_selectors(channels)
    with open_recording(path, selectors, fs=fs) as reader:
        selected_indices = select_channels(reader.metadata.channels, selectors, path)
        reader.select_channel_rate(selected_indices or range(reader.shape[1]))
        data, format_metadata = reader.detach()
    for note in reader.metadata.notes:
        hint = " To set the sampling rate, pass fs=." if get_remedy_parameter(note) == "fs" else ""
        warnings.warn(f"{path}: {note}{hint}", stacklevel=2)
    return make_recording(data, copy.replace(reader.metadata, format_metadata=format_metadata), selected_indices)


def write(path: PathLike, recording: Recording, *, sample_format: str | None = None) -> None:
    """Write a recording atomically, in the format given by the suffix of `path`. An existing file is replaced.

    A recording from `read` keeps the conventions, precision and other columns of its source file. Out-of-range or
    missing samples that the format cannot store raise an error.

    Parameters
    ----------
    path
        The output file.
    recording
        The recording to write. For an array, pass `Recording(data, fs)`.
    sample_format
        For audio: "u8", "s16", "s24", "s32", "f32" or "f64".

    Raises
    ------
    WidrowError
        If the path cannot be written, or the format cannot store the samples or their rate.

    See Also
    --------
    read : Read a recording.
    """
    if not isinstance(recording, Recording):
        raise WidrowError(f"recording must be a Recording, got {type(recording).__name__}; use Recording(data, fs)")
    recording = copy.replace(recording)  # revalidates attributes assigned after construction
    with write_atomically(path) as temporary_path:
        notes = write_recording(temporary_path, recording, sample_format)
    for note in notes:
        warnings.warn(f"{path}: {note}", stacklevel=2)


def write_recording(path: Path, recording: Recording, sample_format: str | None = None) -> list[str]:
    """Write an in-memory recording with `write_blocks`, and return its notes."""
    data, origin = recording.data, recording.origin
    metadata = RecordingMetadata(len(data), recording.fs, tuple(recording.channels), tuple(recording.units))
    if origin:
        metadata = copy.replace(metadata, format_metadata=origin.format_metadata, carried=origin.carried)
    options = WriteOptions(sample_format, rate_changed=bool(origin and origin.fs != recording.fs))
    return write_blocks(path, metadata, (data[rows] for rows in iter_block_slices(*data.shape)), options)


def open_recording(
    path: PathLike, channels: Sequence[str] = (), fs: float | None = None, progress: ProgressCallback = ignore_progress
) -> Reader:
    """Open a file for reading by slices. `channels` choose among its variables, and `fs` overrides its rate."""
    fs = validate_sampling_rate(fs)
    path = _find_wfdb_header(Path(path)) or path
    module = get_format(path).import_module()
    is_ctf_directory = Path(path).suffix == ".ds" and Path(path).is_dir()
    path = Path(path) if is_ctf_directory else validate_input_file(path)
    reader: Reader = module.open_file(path, ReadOptions(progress, channels))
    with contextlib.ExitStack() as exit_stack:
        exit_stack.push(reader)
        reader.assign_roles()
        exit_stack.pop_all()
    if fs:
        notes = tuple(note for note in reader.metadata.notes if get_remedy_parameter(note) != "fs")
        reader.metadata = copy.replace(reader.metadata, fs=fs, rate_source=USER_RATE_SOURCE, notes=notes)
    return reader


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write consecutive blocks of all channels, and return notes on any information lost."""
    file_format = get_format(path)
    if not metadata.sample_count:
        raise WidrowError("the recording has no samples to write")
    if options.sample_format and file_format is not Format.AUDIO:
        raise WidrowError(f"the sample format {options.sample_format} applies only to audio; omit it, or write WAV")
    blocks = blocks if file_format in _COMPLEX_FORMATS else _reject_complex_blocks(blocks)
    notes = list(file_format.import_module().write_blocks(path, metadata, blocks, options))
    if file_format in (Format.AUDIO, Format.EDF, Format.WFDB):
        _check_complete(path, metadata.sample_count)
    if metadata.channel_rates and path.suffix.lower() != metadata.multirate_suffix:
        notes.append("Channels with other sampling rates were resampled to the output rate by zero-order hold.")
    return notes


def _check_complete(path: Path, sample_count: int) -> None:
    """Read back the last sample: libsndfile and `ndarray.tofile` do not report a failure of their final write."""
    with contextlib.suppress(WidrowError), get_format(path).import_module().open_file(path, ReadOptions()) as reader:
        if reader.metadata.channel_rates or reader.shape[0] >= sample_count:
            reader[-1:]
            return
    raise WidrowError(f"the end of {path.name} could not be written; is the disk full?")


def get_recording_paths(path: Path) -> list[Path]:
    """Return `path` and, if it is readable, the other files of its recording."""
    with contextlib.suppress(WidrowError, OSError):
        main_path = _find_wfdb_header(path) or path
        if (file_format := get_format(main_path)) in (Format.IQ, Format.MNE, Format.WFDB):
            return list(dict.fromkeys([path, main_path, *file_format.import_module().list_files(main_path)]))
    return [path]


def get_output_name(path: Path) -> str:
    """Return the output file name for the input `path`: the same name, unless its format is read-only."""
    suffix = path.suffix.lower()[1:]
    if suffix in ("ogg", "opus", "mp3"):
        return f"{path.stem}.wav"
    if suffix in ("vhdr", "set", "fif"):
        return f"{path.stem}.{suffix}"
    if _SUFFIXES[Format.MNE].fullmatch(suffix):
        return f"{path.stem}_raw.fif"
    name = (_find_wfdb_header(path) or path).name
    return _SIGMF_ARCHIVE_SUFFIX.sub(".sigmf-meta", path.stem + ".sigmf" if suffix == "sigmf-data" else name)


def _reject_complex_blocks(blocks: Iterable[Array]) -> Iterator[Array]:
    for block in blocks:
        if block.dtype.kind == "c":
            raise WidrowError("this format stores no complex samples; write .npy, .npz, .mat, .sigmf-meta or .cf32")
        yield block


def _find_wfdb_header(path: Path) -> Path | None:
    """Return the path of the WFDB header that references this .dat file, or None."""
    if path.suffix != ".dat" or not (header_path := path.with_suffix(".hea")).is_file():
        return None
    return header_path if os.fsencode(path.name) in header_path.read_bytes() else None


def get_format(path: PathLike) -> Format:
    """Return the format for the suffix of `path`, or raise `WidrowError` if it is unsupported."""
    suffix = Path(path).suffix.lower()[1:]
    if _SIGMF_ARCHIVE_SUFFIX.search(str(path)):
        return Format.IQ
    if suffix == "iq":
        raise WidrowError("a .iq file does not specify its sample type; rename it to .cf32, .cs16, .cs8 or .cu8")
    if is_compressed(Path(path)):
        return _get_compressed_format(Path(path))
    if suffix in _UNSUPPORTED_FORMAT_NAMES or _UNSUPPORTED_SUFFIXES.fullmatch(suffix):
        name = _UNSUPPORTED_FORMAT_NAMES.get(suffix, f".{suffix}")
        raise WidrowError(f"{name} files are not supported; use a table (.csv, .xlsx), WAV, EDF or .npz")
    return next((file_format for file_format in _SUFFIXES if _SUFFIXES[file_format].fullmatch(suffix)), Format.TABLE)


def _get_compressed_format(path: Path) -> Format:
    if path.name.lower().endswith(".fif.gz"):
        return Format.MNE
    if get_format(path.stem) is not Format.TABLE or get_content_suffix(path) in (".xlsx", ".parquet"):
        raise WidrowError(f"{path.name} is compressed, which is supported only for text tables, .fif.gz and SigMF")
    return Format.TABLE

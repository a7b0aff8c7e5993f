"""Radio captures: raw interleaved IQ, whose suffix gives its sample type, and SigMF, which adds JSON metadata.

The sigmf package locates and verifies the samples. They are decoded here, because it rounds them to single precision.
"""

import json
import re
import tarfile
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.blocks import WriteOptions
from widrow.io.channels import make_default_channel_names
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.pcm import DtypeConverter
from widrow.io.reader import MAX_CHANNEL_COUNT, Reader, ReadOptions, RecordingMetadata
from widrow.validation import Array, DType, get_working_dtype, validate_integer, validate_real

_META_SUFFIX = ".sigmf-meta"
_DATA_SUFFIX = ".sigmf-data"
_LAYOUT_FIELDS = ("core:dataset", "core:trailing_bytes", "core:header_bytes", "core:sha512")  # of the input's data file
# Any other raw suffix is itself the name of a SigMF datatype.
_RAW_DATATYPES = {".cfile": "cf32", ".fc32": "cf32", ".sc16": "ci16", ".cs16": "ci16", ".cs8": "ci8"}


class IqDatatype(NamedTuple):
    """A SigMF datatype, such as ci16_le. Integers are scaled to a full scale of 1."""

    name: str
    stored_dtype: DType
    is_complex: bool
    scale: float
    zero_offset: float

    @classmethod
    def from_name(cls, name: str) -> IqDatatype:
        if not (match := re.fullmatch(r"([cr])(f(?:32|64)|[iu](?:8|16|32))(?:_([lb])e)?", name)):
            raise ValueError(f"unknown sample type {name}")
        kind, bits = match[2][0], int(match[2][1:])
        scale = 1 if kind == "f" else 2.0 ** (bits - 1)
        stored_dtype = np.dtype(f"{'>' if match[3] == 'b' else '<'}{kind}{bits // 8}")
        return cls(name, stored_dtype, match[1] == "c", scale, scale if kind == "u" else 0)

    @classmethod
    def from_raw_path(cls, path: Path) -> IqDatatype:
        return cls.from_name(_RAW_DATATYPES.get(path.suffix.lower(), path.suffix.lower()[1:]))


class IqMetadata(NamedTuple):
    """The properties needed to write a capture in the format of the input."""

    datatype: IqDatatype
    description: dict[str, Any]
    sample_count: int


class IqReader(Reader):
    """Reader for raw IQ, a SigMF file pair, or a SigMF archive."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = self._data_path = path
        self._data_offset = 0
        self._buffer = fs = None
        description: dict[str, Any] = {}
        notes = []
        channel_count = 1
        if _is_raw(path):
            datatype = self._datatype = IqDatatype.from_raw_path(path)
            sample_count, trailing_bytes = divmod(path.stat().st_size, 2 * datatype.stored_dtype.itemsize)
            if trailing_bytes:
                notes.append("The file ends with an incomplete sample; check its sample type.")
        else:
            with translate_parser_errors(f"{path} is not a valid SigMF recording"):
                file, notes = _open_sigmf(path)
                description = file.ordered_metadata()
                datatype = self._datatype = IqDatatype.from_name(description["global"]["core:datatype"])
                channel_count = validate_integer("core:num_channels", file.num_channels, 1, MAX_CHANNEL_COUNT)
                if "core:sample_rate" in description["global"]:
                    fs = validate_real("core:sample_rate", file.sample_rate, exclusive_minimum=True)
            self._data_path, self._data_offset, self._buffer = file.data_file, file.data_offset, file.data_buffer
            sample_count = file.sample_count
        self._real_dtype = get_working_dtype(datatype.stored_dtype)
        self.dtype = np.result_type(self._real_dtype, np.complex64) if datatype.is_complex else self._real_dtype
        self._values_per_frame = channel_count * (2 if datatype.is_complex else 1)
        if not sample_count:
            raise WidrowError(f"{path} contains no samples")
        self.metadata = RecordingMetadata(
            sample_count,
            fs,
            make_default_channel_names(channel_count),
            ("",) * channel_count,
            IqMetadata(datatype, description, sample_count),
            format_description=f"{'SigMF' if description else 'raw IQ'}, {datatype.name}",
            carried=("the annotations",) if description.get("annotations") else (),
            notes=tuple(notes),
        )

    def _read(self, start: int, stop: int) -> Array:
        datatype = self._datatype
        offset = self._data_offset + start * self._values_per_frame * datatype.stored_dtype.itemsize
        count = (stop - start) * self._values_per_frame
        if self._buffer:  # a compressed archive
            components = np.frombuffer(self._buffer.getbuffer(), datatype.stored_dtype, count, offset).copy()
        else:
            components = np.fromfile(self._data_path, datatype.stored_dtype, count, offset=offset)
        if datatype.scale == 1:
            scaled = components.astype(self._real_dtype, copy=False)
        else:
            scaled = np.multiply(components, 1 / datatype.scale, dtype=self._real_dtype)
        if datatype.zero_offset:
            scaled -= datatype.zero_offset / datatype.scale
        return scaled.view(self.dtype).reshape(-1, self.shape[1])


open_file = IqReader


def list_files(path: Path) -> list[Path]:
    """Return the metadata and data files of a SigMF pair."""
    if path.suffix.lower() not in (_META_SUFFIX, _DATA_SUFFIX):
        return []
    with translate_parser_errors(f"{path} is not a valid SigMF recording"):
        dataset = json.loads(path.with_suffix(_META_SUFFIX).read_bytes())["global"].get("core:dataset")
        return [path.with_suffix(_META_SUFFIX), path.parent / (dataset or path.stem + _DATA_SUFFIX)]


def _is_raw(path: Path) -> bool:
    return not path.suffix.lower().startswith((".sigmf", ".gz", ".xz", ".zip"))


def _open_sigmf(path: Path) -> tuple[Any, list[str]]:
    """Return a `SigMFFile` whose checksum is verified, and notes on irregularities."""
    import sigmf

    if not (pair_paths := list_files(path)):  # sigmf would mix up the recordings of an archive that has several
        with zipfile.ZipFile(path) if path.suffix.lower() == ".zip" else tarfile.open(path) as archive:
            names = archive.namelist() if isinstance(archive, zipfile.ZipFile) else archive.getnames()
        if sum(name.endswith(_META_SUFFIX) for name in names) != 1:
            raise WidrowError(f"{path} must contain exactly one recording; extract it, and read a {_META_SUFFIX} file")
    elif not pair_paths[1].is_file():
        raise WidrowError(f"there is no file {pair_paths[1]}, which contains the samples of {path}")
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught_warnings:
        file = sigmf.fromfile(path)
    notes = [str(warning.message) for warning in caught_warnings if "core:dataset" not in str(warning.message)]
    header_sizes = [capture.get("core:header_bytes", 0) for capture in file.get_captures()]
    if any(header_sizes[1:]) or (any(header_sizes) and not (pair_paths and file.data_offset)):
        raise WidrowError(f"{path} has header bytes between its captures or no core:dataset; extract the samples")
    if len(header_sizes) > 1:
        notes.append(f"The {len(header_sizes)} captures were concatenated.")
    return file, notes


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write raw IQ or a SigMF file pair, and return notes on any information lost."""
    suffix = path.suffix.lower()
    iq_metadata = metadata.format_metadata if isinstance(metadata.format_metadata, IqMetadata) else None
    is_sigmf = suffix in (_META_SUFFIX, _DATA_SUFFIX)
    if not (is_sigmf or _is_raw(path)):
        raise WidrowError(f"SigMF archives are read-only; give the output the suffix {_META_SUFFIX}")
    if not is_sigmf and len(metadata.channels) > 1:
        raise WidrowError(f"raw IQ stores one channel, got {len(metadata.channels)}; write a {_META_SUFFIX} file")
    datatype = (iq_metadata.datatype if iq_metadata else None) if is_sigmf else IqDatatype.from_raw_path(path)
    converter = None
    with (path.with_suffix(_DATA_SUFFIX) if is_sigmf else path).open("wb") as file:
        for block in blocks:
            if not datatype or (np.iscomplexobj(block) and not datatype.is_complex):
                datatype = IqDatatype.from_name(f"{'c' if np.iscomplexobj(block) else 'r'}f{8 * block.real.itemsize}")
            converter = converter or DtypeConverter(datatype.stored_dtype, clip=options.clip and bool(iq_metadata))
            real_dtype = np.result_type(block.real, datatype.stored_dtype, np.float32)  # exact for every stored integer
            sample_dtype = np.result_type(real_dtype, 1j) if datatype.is_complex else real_dtype
            components = np.ascontiguousarray(block, sample_dtype).view(real_dtype)
            scaled = components if datatype.scale == 1 else components * datatype.scale + datatype.zero_offset
            file.write(converter(scaled).view(np.uint8).data)
    notes = converter.notes if converter else []
    if not (is_sigmf and datatype):
        return notes + metadata.format_loss_notes("raw IQ")
    return notes + _write_sigmf_description(path.with_suffix(_META_SUFFIX), metadata, datatype)


def _write_sigmf_description(path: Path, metadata: RecordingMetadata, datatype: IqDatatype) -> list[str]:
    """Write the SigMF metadata file, and return notes on any information lost."""
    import sigmf

    iq_metadata = metadata.format_metadata if isinstance(metadata.format_metadata, IqMetadata) else None
    notes = [] if iq_metadata else metadata.format_loss_notes("SigMF")
    description: dict[str, Any] = {"global": {}, "captures": [{"core:sample_start": 0}], "annotations": []}
    if iq_metadata and iq_metadata.sample_count == metadata.sample_count:
        description |= iq_metadata.description
    elif iq_metadata and iq_metadata.description:
        notes.append("The recording's length has changed, so its captures and annotations were dropped.")
    name = datatype.name if "_" in datatype.name or datatype.stored_dtype.itemsize == 1 else f"{datatype.name}_le"
    global_fields, *captures = (
        {key: value for key, value in fields.items() if key not in _LAYOUT_FIELDS}
        for fields in (description["global"], *description["captures"])
    )
    global_fields |= {"core:datatype": name, "core:num_channels": len(metadata.channels)}
    if metadata.fs:
        global_fields["core:sample_rate"] = metadata.fs
    description |= {"global": global_fields, "captures": captures}
    file = sigmf.SigMFFile(description, path.with_suffix(_DATA_SUFFIX))
    path.write_text(file.dumps())
    return notes

"""NumPy .npy and .npz files. Pickled data is never loaded."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from widrow.io.blocks import WriteOptions
from widrow.io.channels import make_default_channel_names
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.pcm import DtypeConverter
from widrow.io.reader import Reader, ReadOptions, RecordingMetadata
from widrow.io.variables import VariablesMetadata, VariablesReader, build_variables, get_compatible_metadata
from widrow.validation import Array


class _MemmapReader(VariablesReader):
    def _read(self, start: int, stop: int) -> Array:
        self._variables = _map_variables(self.path)  # a persistent mapping would keep every page read resident
        return super()._read(start, stop)

    def detach(self) -> tuple[Array, VariablesMetadata]:
        self._variables = {"data": np.load(self.path)}
        self._format_metadata = self._format_metadata._replace(arrays=self._variables)
        return super().detach()


def open_file(path: Path, options: ReadOptions) -> Reader:
    """Memory-map a .npy file, or load a .npz file into memory."""
    with translate_parser_errors(f"{path} is truncated, or is not a NumPy file of numeric arrays"):
        if path.suffix.lower() == ".npy":
            return _MemmapReader(path, _map_variables(path), "NumPy array", ())
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            variables = dict(archive)
        return VariablesReader(path, variables, "NumPy archive", options.selectors)


def _map_variables(path: Path) -> dict[str, Array]:
    return {"data": np.lib.format.open_memmap(path, "r")}


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write a .npy or .npz file, and return notes on any information lost."""
    source = get_compatible_metadata(path, metadata, options)
    if path.suffix.lower() == ".npy":
        return _write_npy(path, metadata, blocks, source, options.clip)
    variables, notes = source.build_replacements(blocks, options) if source else build_variables(metadata, blocks)
    with zipfile.ZipFile(path, "w") as archive:  # variable names could collide with the parameters of np.savez
        for name, array in {**(source.arrays if source else {}), **variables}.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    return notes


def _write_npy(
    path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], source: VariablesMetadata | None, clip: bool
) -> list[str]:
    variable = source.channel_variables[0] if source else None
    original = variable.to_columns(source.arrays["data"]) if source and variable else None
    shape = variable.shape if variable else (metadata.sample_count, len(metadata.channels))
    converter = None
    with path.open("wb") as file:
        for block in blocks:
            if not converter:
                converter = DtypeConverter(block.dtype if original is None else original.dtype, clip=clip)
                # (channels, samples) in Fortran order has the same bytes as (samples, channels) in C order.
                header = {"descr": converter.dtype.str, "fortran_order": bool(variable and variable.time_axis)}
                np.lib.format.write_array_header_1_0(file, header | {"shape": shape})
            original_block, original = (None, None) if original is None else np.split(original, [len(block)])
            file.write(np.ascontiguousarray(converter(block, original_block)).view(np.uint8).data)
    notes = (converter.notes if converter else []) + ([] if source else metadata.format_loss_notes("a .npy file"))
    if not variable and (metadata.fs or metadata.channels != make_default_channel_names(len(metadata.channels))):
        notes.append("A .npy file stores no sampling rate or channel names; use .npz to keep them.")
    return notes

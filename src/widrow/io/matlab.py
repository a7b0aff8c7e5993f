"""MATLAB files: v4 and new files through SciPy, v5 to v7 through `mat5`, and v7.3 (HDF5) through h5py."""

import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import scipy.io.matlab

from widrow.errors import WidrowError
from widrow.io import mat5
from widrow.io.blocks import WriteOptions
from widrow.io.dependencies import import_optional
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.pcm import DtypeConverter
from widrow.io.reader import Reader, ReadOptions, RecordingMetadata
from widrow.io.variables import VariablesReader, build_variables, get_compatible_metadata
from widrow.validation import Array

_scipy: Any = scipy.io.matlab  # its type stubs accept only paths, but the functions also accept open files
_VERSION_NAMES = ("v4", "v5 to v7", "v7.3")
_LAST_PYTHON_WITH_H5PY = (3, 14)  # as in the `formats` extra
_MAX_COMPRESSION_RATIO = 2000  # about twice the limit of deflate
_TEXT_HEADER = b"MATLAB 5.0 MAT-file".ljust(116)  # SciPy's header has a timestamp, so it is not reproducible


def open_file(path: Path, options: ReadOptions) -> Reader:
    """Load a MATLAB file into memory. A text file, from `save -ascii`, is read as a table."""
    with path.open("rb") as file:
        header = file.read(mat5.HEADER_BYTES)
    if header.startswith((b"# Created by Octave", b"# name:", b"Octave-1-")):
        raise WidrowError(f"{path} is in Octave's own format; save it in Octave with the -v7 option")
    if b"\0" not in header:
        from widrow.io import tables

        return tables.open_file(path, options)
    content = path.read_bytes()
    with translate_parser_errors(f"{path} is damaged, or is not a MATLAB file"):
        if (version := _scipy.matfile_version(path)[0]) == 2:
            with _import_h5py(path).File(path, "r") as file:
                variables = {name: _read_dataset(dataset, len(content)) for name, dataset in _iter_datasets(file)}
        else:
            variables = mat5.read_arrays(content) if version else _load_v4(content)
    arrays = {name: np.asarray(value) for name, value in variables.items()}
    return VariablesReader(path, arrays, f"MATLAB {_VERSION_NAMES[version]}", options.selectors, (content, version))


def write_blocks(path: Path, metadata: RecordingMetadata, blocks: Iterable[Array], options: WriteOptions) -> list[str]:
    """Write a copy of the input with the channels replaced, or else a v5 file; return notes on information lost."""
    if format_metadata := get_compatible_metadata(path, metadata, options):
        variables, notes = format_metadata.build_replacements(blocks, options)
        content, version = format_metadata.original
    else:
        variables, notes = build_variables(metadata, blocks, "F")
        version = None
    with translate_parser_errors("the MATLAB file could not be written; write .npz or a table (.csv)"):
        if version == 2:
            path.write_bytes(content)
            _replace_in_hdf5(path, variables)
        elif version == 1:
            path.write_bytes(mat5.replace_arrays(content, variables))
        elif version == 0:
            _scipy.savemat(path, _load_v4(content) | variables, appendmat=False, format="4")
        else:
            with path.open("wb") as file:
                _scipy.savemat(file, variables)
                file.seek(0)
                file.write(_TEXT_HEADER)
    return notes


def _load_v4(content: bytes) -> dict[str, Any]:
    return dict(_scipy.loadmat(io.BytesIO(content), spmatrix=False))


def _import_h5py(path: Path) -> ModuleType:
    try:
        return import_optional("h5py", f"{path}, a MATLAB v7.3 file,")
    except WidrowError:
        if sys.version_info[:2] == _LAST_PYTHON_WITH_H5PY:
            raise
        raise WidrowError(
            f"{path} is a MATLAB v7.3 file, which needs h5py, and h5py has no build for this Python version; "
            "use Python 3.14, or save the file in MATLAB with the -v7 option"
        ) from None


def _replace_in_hdf5(path: Path, variables: dict[str, Array]) -> None:
    with _import_h5py(path).File(path, "r+") as file:
        for name, dataset in _iter_datasets(file):
            if name in variables and dataset.dtype.names:
                converter = DtypeConverter(dataset.dtype["real"], clip=False)
                parts = [converter(variables[name].T.real), converter(variables[name].T.imag)]
                dataset[...] = np.rec.fromarrays(parts, dataset.dtype)
            elif name in variables:
                dataset[...] = variables[name].T.astype(dataset.dtype)


def _iter_datasets(item: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the HDF5 datasets in `item`, with the names that `mat5` would give them."""
    if hasattr(item, "keys"):
        for key, member in item.items():
            if not key.startswith("#"):
                yield from _iter_datasets(member, f"{name}.{key}".lstrip("."))
    elif item.dtype.kind == "O" and item.nbytes <= _MAX_COMPRESSION_RATIO * item.file.id.get_filesize():
        parent, _, field = name.rpartition(".")
        is_cell = item.attrs.get("MATLAB_class") == b"cell"  # otherwise a field of a structure array
        for number, reference in enumerate(item[()].flat, 1):
            member_name = f"{name}{{{number}}}" if is_cell else f"{parent}({number}).{field}"
            yield from _iter_datasets(item.file[reference], member_name)
    else:
        yield name, item


def _read_dataset(dataset: Any, file_size: int) -> Array:
    if dataset.external or dataset.is_virtual or dataset.nbytes > _MAX_COMPRESSION_RATIO * file_size:
        raise ValueError("an array declares more data than the file contains")
    matlab_class = dataset.attrs.get("MATLAB_class")
    if dataset.attrs.get("MATLAB_empty") or not matlab_class or "MATLAB_object_decode" in dataset.attrs:
        return np.array("" if matlab_class == b"char" else None)
    array: Array = dataset[()].T
    if matlab_class == b"char":
        return np.array([row.astype("<u2").tobytes().decode("utf_16_le", "replace") for row in array])
    return array["real"] + 1j * array["imag"] if array.dtype.names else array

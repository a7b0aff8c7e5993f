"""Atomic file output, and checks that protect inputs and existing files from being overwritten."""

import contextlib
import filecmp
import os
import secrets
import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from widrow.errors import WidrowError

type PathLike = str | os.PathLike[str]

_active_directories: set[Path] = set()  # the temporary directories of this process


def validate_input_file(path: PathLike) -> Path:
    """Return `path` as a `Path`, or raise `WidrowError` unless it is a non-empty regular file."""
    path = Path(path)
    if not path.exists():
        raise WidrowError(f"there is no file {path}")
    if not path.is_file():
        file_type = "a directory" if path.is_dir() else "a stream"
        raise WidrowError(f"{path} is {file_type}; give the path of a regular file")
    if not path.stat().st_size:
        raise WidrowError(f"{path} is empty")
    return path


def check_output(path: PathLike, inputs: Iterable[PathLike] = (), *, force: bool = True) -> None:
    """Raise `WidrowError` if `path` is not writable, is one of `inputs`, or exists and `force` is false."""
    path = Path(path)
    if path.is_dir():
        raise WidrowError(f"{path} is a directory; give the path of a file")
    if not path.resolve().parent.is_dir():
        raise WidrowError(f"the directory {path.parent} does not exist; create it, or choose another output path")
    if path.exists():
        if not path.is_file():
            raise WidrowError(f"{path} is not a regular file; choose another output path")
        if any(Path(source).exists() and path.samefile(source) for source in inputs):
            raise WidrowError(f"{path} is an input, and is never overwritten; give the output another name")
        if not force:
            raise _make_exists_error(path)
    if not os.access(path.resolve().parent, os.W_OK) or (path.exists() and not os.access(path, os.W_OK)):
        raise WidrowError(f"there is no permission to write {path}; choose another output path")


@contextlib.contextmanager
def write_atomically(path: PathLike, *, force: bool = True) -> Iterator[Path]:
    """Yield a temporary path with the same file name, which is renamed to `path` if the block raises no exception.

    If `force` is false, an existing file is an error unless the new content is identical.
    """
    with write_all_atomically([path], force=force) as (temporary_path,):
        yield temporary_path


@contextlib.contextmanager
def write_all_atomically(
    paths: Sequence[PathLike], *, force: bool = True, inputs: Sequence[PathLike] = ()
) -> Iterator[list[Path]]:
    """Apply `write_atomically` to a group of files: none is renamed until all are written.

    Each temporary file has its own hidden directory. Other files written there, such as the signal file of a WFDB
    header, are moved with it.
    """
    for path in paths:
        check_output(path)
    targets = [Path(path).resolve() for path in paths]  # write to the target of a symlink; do not replace the link
    if len(set(targets)) < len(targets):
        raise WidrowError(f"{paths[-1]} is the path of two outputs; give each a different path")
    directories = [target.with_name(f"{_get_temporary_prefix(target)}-{secrets.token_hex(6)}") for target in targets]
    temporary_paths = [directory / Path(path).name for directory, path in zip(directories, paths, strict=True)]
    _active_directories.update(directories)
    try:
        for directory in directories:
            directory.mkdir()
        yield temporary_paths
        moves = []
        for path, temporary_path, target in zip(paths, temporary_paths, targets, strict=True):
            siblings = [sibling for sibling in temporary_path.parent.iterdir() if sibling != temporary_path]
            companions = [(sibling, Path(path).with_name(sibling.name)) for sibling in siblings]
            for _, companion in companions:
                check_output(companion, inputs)
            moves += [*companions, (temporary_path, target)]
        for temporary_path, target in moves:
            if target.exists():
                if not force and not filecmp.cmp(temporary_path, target, shallow=False):
                    raise _make_exists_error(target)
                with temporary_path.open("r+b") as file:
                    os.fsync(file.fileno())  # some file systems report a full disk only now
                shutil.copymode(target, temporary_path)
        for temporary_path, target in moves:
            temporary_path.replace(target)
    finally:
        for directory in directories:
            shutil.rmtree(directory, ignore_errors=True)
        _active_directories.difference_update(directories)


def remove_own_temporary_files() -> None:
    """Delete the temporary directories of this process, before it exits without unwinding."""
    for directory in list(_active_directories):
        shutil.rmtree(directory, ignore_errors=True)


def remove_temporary_files(paths: Iterable[Path]) -> None:
    """Delete the temporary directories left by processes that were killed while writing `paths`."""
    prefixes = {target.with_name(_get_temporary_prefix(target)) for target in map(Path.resolve, paths)}
    for parent in {prefix.parent for prefix in prefixes}:
        for directory in parent.glob(".widrow-*"):
            if parent / directory.name.rpartition("-")[0] in prefixes:
                shutil.rmtree(directory, ignore_errors=True)


def _get_temporary_prefix(target: Path) -> str:
    return f".widrow-{zlib.crc32(os.fsencode(target.name)):x}"


def _make_exists_error(path: PathLike) -> WidrowError:
    return WidrowError(f"{path} exists; give another name", parameter="force")

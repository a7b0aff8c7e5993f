"""Models as versioned JSON files; docs/saving.md describes the format. No file can make `load` run code."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

import widrow
from widrow.errors import WidrowError
from widrow.io import format1, json_codec
from widrow.io.atomic import PathLike, validate_input_file, write_atomically
from widrow.model_state import Checkpoint, Fields, ModelState, Serializable
from widrow.validation import validate_bool

FORMAT_NAME = "widrow-model"
FORMAT_VERSION = 2
_PREFIX_BYTES = 128
_SAVED_PREFIX = re.compile(rb'\{"sha256":"[0-9a-f]{64}","(checkpoint|class)":')  # how `save` starts a file
# What Python and NumPy raise for a value of the wrong type or structure.
_CONTENT_ERRORS = (ArithmeticError, AttributeError, LookupError, MemoryError, RecursionError, TypeError, ValueError)


def save(model: object, path: PathLike, *, include_statistics: bool = False) -> None:
    """Write a model to a JSON file, from which `load` restores it.

    Parameters
    ----------
    model
        A network or a calibration; or a filter, bank, canceller, calibrator or equaliser, with its state.
    path
        The file. An existing file is replaced only if it is a saved model, and only once the new one is complete.
    include_statistics
        Store a network's statistics even if they reveal training rows. `partial_fit` and `merge` need them.

    Raises
    ------
    WidrowError
        If `model` is not an instance of one of widrow's own classes, or `path` cannot be written or is another
        kind of file.

    See Also
    --------
    load : Read the file.
    """
    fields = _encode_model(model, include_statistics=validate_bool("include_statistics", include_statistics))
    content = _serialize_canonically({"format": FORMAT_NAME, "version": FORMAT_VERSION} | fields)
    if not _is_replaceable(Path(path)):
        raise WidrowError(f"{path} exists and is not a saved model, so save does not replace it; give another name")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b'{"sha256":"%b",%b\n' % (_compute_checksum(content).encode(), content[1:]))


def load(path: PathLike) -> Any:
    """Read a file that `save` wrote, in this release or an earlier one. No file can make this run code.

    Parameters
    ----------
    path
        The file.

    Returns
    -------
    object
        The model, ready to continue from where it was saved.

    Raises
    ------
    WidrowError
        If the file is corrupt, was edited, or has a newer format.

    See Also
    --------
    save : Write the file.
    """
    document = _read_document(path)
    class_name = document.get("class")
    if _find_model_class(class_name) is None:
        raise WidrowError(f"{path} contains a {class_name!r}, which this release lacks; upgrade widrow")
    try:
        with np.errstate(all="ignore"):  # edited values may overflow before they are rejected
            if document["version"] == 1:
                return _create_model(
                    format1.migrate_state(document["class"], json_codec.decode_value(document["state"]))
                )
            return _create_model(_decode_model(document))
    except _CONTENT_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise WidrowError(f"{path} does not contain a valid {class_name} ({cause}); save it again") from None


def _is_replaceable(path: Path) -> bool:
    """Return whether `path` holds no data, or holds a model, which may be truncated or reformatted."""
    if not path.is_file():
        return True
    with path.open("rb") as file:
        prefix = file.read(_PREFIX_BYTES)
        if not prefix or _SAVED_PREFIX.match(prefix):
            return True
        try:
            return (
                prefix.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{")
                and json.loads(prefix + file.read()).get("format") == FORMAT_NAME
            )
        except ValueError, RecursionError:
            return False


def _encode_model(model: Any, *, include_statistics: bool = False) -> Fields:
    class_name = type(model).__name__
    if _find_model_class(class_name) is not type(model):
        raise WidrowError(f"save takes one of widrow's own networks, filters or cancellers, not a {class_name}")
    export_state = model._export_state
    if not include_statistics:
        export_state = getattr(model, "_export_shareable_state", export_state)
    params, fitted_state, checkpoint = export_state()
    members = [_encode_model(member) for member in params.pop("filters", ())]  # of a Bank
    encoded_params = {name: json_codec.encode_value(value) for name, value in params.items()}
    return {
        "class": class_name,
        "params": encoded_params | ({"filters": members} if members else {}),
        "fitted_state": {name: json_codec.encode_value(value) for name, value in fitted_state.items()},
        "checkpoint": checkpoint and {"layout": checkpoint.layout, "state": json_codec.encode_value(checkpoint.state)},
    }


def _decode_model(document: Fields) -> tuple[str, ModelState]:
    params = {
        name: [_decode_model(member) for member in value] if name == "filters" else json_codec.decode_value(value)
        for name, value in document["params"].items()
    }
    fitted_state = {name: json_codec.decode_value(value) for name, value in document["fitted_state"].items()}
    if checkpoint := document["checkpoint"]:
        checkpoint = Checkpoint(checkpoint["layout"], json_codec.decode_value(checkpoint["state"]))
    return document["class"], ModelState(params, fitted_state, checkpoint)


def _create_model(saved_model: tuple[str, ModelState]) -> Serializable:
    class_name, state = saved_model
    model_class = _find_model_class(class_name)
    if model_class is None:
        raise WidrowError(f"{class_name!r} is not a class of this release")
    if "filters" in state.params:
        state.params["filters"] = [_create_model(member) for member in state.params["filters"]]
    return model_class._from_state(state)


def _find_model_class(name: object) -> type[Serializable] | None:
    """Return the public class of this name if it can be saved. A file cannot name anything else."""
    if not (isinstance(name, str) and name in dir(widrow) and name[0].isupper() and name != "Filter"):
        return None
    candidate = getattr(widrow, name)
    return candidate if hasattr(candidate, "_from_state") else None


def _read_document(path: PathLike) -> Fields:
    """Return the file's top-level fields, after verifying its format, version and checksum."""
    content = validate_input_file(path).read_bytes()
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        if content.lstrip()[:1] in b"{[":
            raise WidrowError(
                f"{path} is damaged, or is not a model saved by widrow ({error}); save it again"
            ) from None
        document = None
    if not isinstance(document, dict) or document.get("format") != FORMAT_NAME:
        raise WidrowError(f"{path} is not a model saved by widrow; create one with widrow.save or widrow train")
    version = document.get("version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise WidrowError(
            f"{path} is newer than this release: its format is {version}, not {FORMAT_VERSION}; upgrade widrow"
        )
    # The checksum covers values, not whitespace. Hashing the bytes as `save` wrote them is only a shortcut.
    checksum = document.pop("sha256", None)
    saved_content = b"{" + content.partition(b",")[2].rstrip()
    if checksum != _compute_checksum(saved_content) and checksum != _compute_checksum(_serialize_canonically(document)):
        raise WidrowError(f"{path} is damaged or was edited: its checksum is wrong; restore it, or save it again")
    return document


def _serialize_canonically(document: Fields) -> bytes:
    return json.dumps(document, sort_keys=True, separators=(",", ":")).encode()


def _compute_checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()

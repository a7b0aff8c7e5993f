"""Helpers for the classifiers: label encoding and decoding, and the range of the inputs."""

import numpy as np

from widrow.errors import WidrowError
from widrow.validation import Array

_EXTENT_SAMPLE_ROW_COUNT = 1000  # approximate size of the subsample that `estimate_extent` reads


def find_classes(labels: Array) -> Array:
    """Return the distinct labels, sorted."""
    classes = np.unique(labels)
    if len(classes) < 2:
        raise WidrowError(f"y contains only one class, {classes.tolist()}; a classifier needs rows of at least two")
    return classes


def encode_bipolar(labels: Array, classes: Array) -> Array:
    """Return a column of -1 and 1 for each class; with two classes, only the column of the second."""
    matches = labels[:, None] == classes
    is_valid = matches.any(axis=1)
    if not is_valid.all():
        raise WidrowError(
            f"y contains {labels[~is_valid].tolist()[0]!r}, which is not among the classes {classes.tolist()}; "
            "pass all labels as classes= in the first call"
        )
    return np.where(matches[:, 1:] if len(classes) == 2 else matches, 1.0, -1.0)


def decode_labels(outputs: Array, classes: Array) -> Array:
    """Return the class with the largest output, or for 1-D `outputs` the class selected by the sign."""
    return np.asarray(classes[(outputs > 0).astype(int) if outputs.ndim == 1 else outputs.argmax(axis=1)])


def estimate_extent(x: Array, previous_extent: Array | None = None) -> Array:
    """Estimate the minimum and maximum of each input from a subsample, for plot limits."""
    rows = x[:: max(1, len(x) // _EXTENT_SAMPLE_ROW_COUNT)].astype(float)
    rows = rows if previous_extent is None else np.vstack([rows, previous_extent])
    return np.array([rows.min(axis=0), rows.max(axis=0)])

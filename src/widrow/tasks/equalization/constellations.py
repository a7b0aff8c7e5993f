"""Symbol constellations: PSK, PAM, QAM and user-defined points."""

import functools
import re
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from widrow.errors import WidrowError
from widrow.validation import Array, as_numeric_array, get_working_dtype

_MAX_POINT_COUNT = 1024
_SUPPORTED_NAMES = "bpsk, qpsk, 8psk, 16psk, pam2 to pam16, 16qam, 64qam or 256qam"
_NAME_ALIASES = {"bpsk": "pam2", "2psk": "pam2", "qpsk": "4qam", "4psk": "4qam", "pam": "pam4"}
_MAX_CHECKED_VALUE_COUNT = 4096  # distinct training values compared with the points
_TRAINING_TOLERANCE = 0.1  # as a fraction of the minimum distance
_CONSTANT_MODULUS_TOLERANCE = 1e-3  # range of the moduli at unit power
_COLLINEAR_PSEUDOVARIANCE = 0.99  # |E[s^2]| above which the points lie on a line
# The lock threshold is the squared minimum distance divided by one of these, for points on a curve or in the plane.
_LOCK_DIVISOR_1D = 20
_LOCK_DIVISOR_2D = 12
_NEIGHBOR_DISTANCE_RATIO = 1.1  # relative to the minimum distance
_MAX_CARRIER_ORDER = 16
_MAX_LOCK_MSE = 0.17  # at unit power


@dataclass(frozen=True)
class Constellation:
    """The caller's `points`, and `normalized_points = (points - center) / size`, with zero mean and unit power."""

    name: str
    points: Array
    normalized_points: Array
    center: complex
    scale: float
    min_distance: float  # between `normalized_points`
    grid: Array  # (lowest level, step, step count) for each axis; empty unless the points form a rectangular grid

    @classmethod
    def from_spec(cls, spec: str | ArrayLike) -> Constellation:
        """Build a constellation from its name or its points."""
        points = _make_named_points(spec) if isinstance(spec, str) else as_numeric_array("constellation", spec)
        if points.ndim != 1 or not np.isfinite(points).all() or not 2 <= len(np.unique(points)) <= _MAX_POINT_COUNT:
            raise WidrowError(
                f"constellation must be a list of 2 to {_MAX_POINT_COUNT} distinct points, or {_SUPPORTED_NAMES}"
            )
        points = np.unique(points).astype(complex)
        center, scale = complex(points.mean()), float(points.std())
        normalized = (points - center) / scale
        min_distance = np.abs(normalized - normalized[:, None])[np.triu_indices(len(normalized), 1)].min()
        axis_levels = [np.unique(component.round(7)) for component in (normalized.real, normalized.imag)]
        is_uniform = all(np.allclose(np.diff(levels, 2), 0, atol=1e-6) for levels in axis_levels)
        grid = []
        if is_uniform and len(axis_levels[0]) * len(axis_levels[1]) == len(normalized):
            grid = [
                (levels[0], np.ptp(levels) / max(len(levels) - 1, 1) or 1, len(levels) - 1) for levels in axis_levels
            ]
        name = spec.upper() if isinstance(spec, str) else f"{len(points)} given points"
        points = points.real if np.abs(points.imag).max() < 1e-9 * scale else points
        return cls(
            name,
            points,
            normalized.astype(np.complex64),
            center,
            scale,
            min_distance,
            np.array(grid, np.float32).ravel(),
        )

    @property
    def is_real(self) -> bool:
        """Whether all the points lie on the real axis."""
        return self.points.dtype.kind == "f"

    @functools.cached_property
    def lock_threshold(self) -> float:
        """The lock threshold: about half the mean squared decision error of an unlocked output."""
        points = self.normalized_points
        is_on_curve = (
            np.ptp(np.abs(points)) < _CONSTANT_MODULUS_TOLERANCE or abs(np.mean(points**2)) > _COLLINEAR_PSEUDOVARIANCE
        )
        divisor = _LOCK_DIVISOR_1D if (is_on_curve and len(points) > 4) or self.is_real else _LOCK_DIVISOR_2D
        return min(self.min_distance**2 / divisor, _MAX_LOCK_MSE)

    def get_lock_threshold(self, is_complex: bool) -> float:
        """Return the threshold for real or complex samples. Quadrature noise does not affect real decisions."""
        return self.lock_threshold * (2 if is_complex and self.is_real else 1)

    @functools.cached_property
    def symmetries(self) -> Array:
        """The rotations about the centre that map the points onto themselves, as unit phasors starting with 1."""
        points = self.normalized_points
        outermost = points[np.abs(points).argmax()]
        rotations = points[np.abs(np.abs(points) - abs(outermost)) < _CONSTANT_MODULUS_TOLERANCE] / outermost
        order = sum(
            bool(np.abs(rotation * points[:, None] - points).min(axis=1).max() < _CONSTANT_MODULUS_TOLERANCE)
            for rotation in rotations
        )
        return np.exp(2j * np.pi * np.arange(order) / order)

    @functools.cached_property
    def carrier_order(self) -> int:
        """The power M of the symbols that has the most useful spectral line at M times the carrier frequency."""
        points = self.normalized_points[:, None]
        orders = np.arange(2, _MAX_CARRIER_ORDER + 1)
        line_strengths = (
            np.abs(np.mean(points**orders, axis=0)) / np.mean(np.abs(points) ** (2 * orders), axis=0) ** 0.5
        )
        return int(orders[np.argmax(line_strengths / orders)])

    @functools.cached_property
    def mean_neighbor_count(self) -> float:
        """The mean number of other points at about the minimum distance from a point."""
        distances = np.abs(self.normalized_points - self.normalized_points[:, None])
        return float(np.sum(distances < _NEIGHBOR_DISTANCE_RATIO * self.min_distance) / len(distances) - 1)

    def normalize_symbols(self, values: Array) -> Array:
        """Return `values`, in the units of `points`, on the scale of `normalized_points`."""
        return ((values - self.center) / self.scale).astype(np.complex64)

    def validate_received(self, received: ArrayLike) -> Array:
        """Return `received` as a 1-D array in the working dtype."""
        samples = as_numeric_array("received", received)
        if not samples.ndim or samples.shape[1:] not in ((), (1,)):
            raise WidrowError(
                f"received must be a single channel, got shape {samples.shape}; combine I and Q as I + 1j * Q"
            )
        if samples.dtype.kind != "c" and len(samples) and not self.is_real:
            raise WidrowError(f"{self.name} needs complex baseband samples, but received is real; pass I + 1j * Q")
        return samples.ravel().astype(get_working_dtype(samples.dtype), copy=False)

    def normalize_training(self, training: ArrayLike) -> Array:
        """Return `training`, which may have any scale, on the scale of `normalized_points`; NaN if unknown."""
        symbols = as_numeric_array("training", training)
        if symbols.ndim == 2 and 1 in symbols.shape:
            symbols = symbols.ravel()
        if symbols.ndim != 1:
            raise WidrowError(f"training must be a 1-D sequence of symbols, got shape {symbols.shape}")
        normalized = np.full(len(symbols), np.nan, np.complex64)
        is_finite = np.isfinite(symbols)
        values, value_indices = np.unique(symbols[is_finite].astype(complex), return_inverse=True)
        if not len(values):
            return normalized
        checked_values = values[:: 1 + len(values) // _MAX_CHECKED_VALUE_COUNT]
        peak = np.abs(values).max() or 1
        invalid_values_by_scale = []
        for scale in (1, np.abs(self.points).max() / peak):
            distances = np.abs(checked_values[:, None] * scale - self.points).min(axis=1)
            invalid_values_by_scale.append(
                checked_values[distances >= _TRAINING_TOLERANCE * self.min_distance * self.scale]
            )
            if not len(invalid_values_by_scale[-1]):
                normalized[is_finite] = (values[value_indices] * scale - self.center) / self.scale
                return normalized
        invalid_value = np.real_if_close(min(invalid_values_by_scale, key=len)[0])
        raise WidrowError(
            f"training contains values that are not points of {self.name}, such as {invalid_value:.3g}; "
            "pass symbol values, not bits or indices, or pass your own points as constellation"
        )


def _make_named_points(name: str) -> Array:
    """Return the points of the standard constellation `name`, at unit power."""
    canonical_name = re.sub("[-_ ]", "", name.lower())
    canonical_name = _NAME_ALIASES.get(canonical_name, canonical_name)
    modulation, digits = re.sub("[0-9]", "", canonical_name), re.sub("[^0-9]", "", canonical_name)
    order = int(digits[:5] or 0)
    points: Array
    if modulation == "psk" and order in (8, 16):
        points = np.exp(2j * np.pi * np.arange(order) / order)
    elif modulation == "pam" and 2 <= order <= 16:
        points = np.arange(1 - order, order, 2)
    elif modulation == "qam" and order in (4, 16, 64, 256):
        levels = np.arange(1 - order**0.5, order**0.5, 2)
        points = (levels[:, None] + 1j * levels).ravel()
    else:
        raise WidrowError(f"constellation must be {_SUPPORTED_NAMES}, or a list of points, not {name!r}")
    return np.asarray(points / np.sqrt(np.mean(np.abs(points) ** 2)))

"""The invariance network: slabs of sign units whose majority votes are invariant to translation of the pattern.

The idea and the term "slab" are from Widrow and Winter (1988), "Neural nets for adaptive filtering and adaptive
pattern recognition". The construction of the slabs, from random weights and median thresholds, is this project's own.
"""

import math
import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from widrow.errors import WidrowError
from widrow.model_state import Fields, validate_array
from widrow.networks import validation
from widrow.networks.estimator import Network
from widrow.validation import Array, validate_bool, validate_integer

_AUTO_SLAB_COUNTS = (64, 128, 256, 512)
_BLOCK_ELEMENT_COUNT = 2**18  # unit sums computed at a time
_ROUNDING_TOLERANCE = 1e-12  # of a unit's sum, per pixel, relative to the largest input
# If all sums of a slab are equal, its threshold is halfway to a sentinel value above them.
_SENTINEL_GAP_TOLERANCES = 1e6
_MIN_SENTINEL_GAP = 1e-300  # for all-zero inputs, whose tolerance is zero


class InvarianceNetwork(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Network):  # type: ignore[misc]
    """Encode a pattern as a vector of -1 and 1 that is invariant to circular shifts of the pattern.

    A slab has a sign unit for each shift of one random weight image, and outputs their majority vote. `fit` sets each
    slab's threshold so that it splits the patterns in half.

    Parameters
    ----------
    shape
        The height and width of a flattened pattern. By default it is square if it can be, and one row if not.
    slabs
        The length of the code. "auto" is 64, doubled up to 512 while more slabs can resolve code collisions.
    rotations
        Whether the code is also invariant to rotations by 90 degrees.
    random_state
        Seeds the weight images. None is the same as 0.

    Attributes
    ----------
    weights_, thresholds_
        Each slab's weight image, and the sum above which one of its units votes for 1.
    collisions_
        Pairs of rows of `X` that got the same code, but have different `y`; or with no `y`, are not shifts of
        each other. `fit` warns if there are any.

    Examples
    --------
    >>> patterns = np.random.default_rng(0).choice([-1, 1], (5, 4, 4))
    >>> network = InvarianceNetwork().fit(patterns)
    >>> np.array_equal(network.transform(patterns), network.transform(np.roll(patterns, 1, axis=2)))
    True
    """

    def __init__(
        self,
        shape: tuple[int, int] | None = None,
        *,
        slabs: int | str = "auto",
        rotations: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.shape = shape
        self.slabs = slabs
        self.rotations = rotations
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike | None = None) -> Self:
        """Generate random slabs for these patterns, and check that their codes are distinct.

        Parameters
        ----------
        X
            A stack of images, or one flattened in each row.
        y
            A label for each. Patterns with the same label may then share a code.

        Returns
        -------
        self
        """
        with validation.rollback_on_failure(self, reset=True):
            rows, image_shape = _flatten_patterns(X)
            x = validation.validate_inputs(self, rows, reset=True)
            shape = self._resolve_shape(x.shape[1], image_shape)
            requested_count = validation.validate_count_or_auto("slabs", self.slabs)
            rng = np.random.default_rng(validation.resolve_seed(self.random_state))
            targets = None if y is None else np.asarray(y)
            if targets is not None and targets.shape[:1] != (len(x),):
                raise WidrowError(f"y has the shape {targets.shape}, but X has {len(x)} patterns")
            for slab_count in (requested_count,) if requested_count else _AUTO_SLAB_COUNTS:
                is_separable = self._set_slabs(rng.standard_normal((slab_count, *shape)), x, targets)
                if not is_separable.any():
                    break
            if len(is_separable):
                warnings.warn(_format_collision_warning(self.collisions_, is_separable, slab_count), stacklevel=2)
        return self

    def transform(self, X: ArrayLike) -> Array:
        """Compute the code of each pattern.

        Parameters
        ----------
        X
            A stack of images, or one flattened in each row.

        Returns
        -------
        ndarray
            Of shape (patterns, slabs), with values -1 and 1.
        """
        check_is_fitted(self)
        rows, image_shape = _flatten_patterns(X)
        if image_shape not in (None, self.weights_.shape[1:]):
            raise WidrowError(
                f"X contains images of shape {image_shape}, but the slabs have the shape {self.weights_.shape[1:]}"
            )
        x = validation.validate_inputs(self, rows)
        return np.where(self._compute_median_sums(x) > self.thresholds_, 1, -1).astype(x.dtype)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self.weights_)

    def _restore_attributes(self, attributes: Fields) -> None:
        super()._restore_attributes(attributes)
        if "n_features_in_" in attributes:
            slab_count, height, width = validate_array("weights_", self.weights_, (None, None, None)).shape
            if not slab_count or height * width != self.n_features_in_:
                raise WidrowError(f"weights_ has the shape {self.weights_.shape}, for {self.n_features_in_} features")
            validate_array("thresholds_", self.thresholds_, (slab_count,))

    def _resolve_shape(self, pixel_count: int, image_shape: tuple[int, ...] | None) -> tuple[int, ...]:
        side = math.isqrt(pixel_count)
        shape = image_shape or ((side, side) if side * side == pixel_count else (1, pixel_count))
        if self.shape is not None:
            shape = tuple(
                validate_integer("each length in shape", length, 1) for length in np.ravel(self.shape).tolist()
            )
        if len(shape) != 2 or math.prod(shape) != pixel_count or image_shape not in (None, shape):
            raise WidrowError(
                f"shape is {self.shape}, but must be the height and width of X's patterns, of {pixel_count} values each"
            )
        if validate_bool("rotations", self.rotations) and shape[0] != shape[1]:
            raise WidrowError(f"rotations=True requires square patterns, not {shape}; pad them")
        return shape

    def _set_slabs(self, weights: Array, x: Array, targets: Array | None) -> Array:
        """Set the weights, thresholds and collisions. Return which collisions other slabs could resolve."""
        # Make alternate slabs zero-mean; otherwise the pattern's mean intensity would dominate every slab.
        weights[1::2] -= weights[1::2].mean(axis=(1, 2), keepdims=True)
        self.weights_: Array = weights
        sums = self._compute_median_sums(x)
        tolerance = _ROUNDING_TOLERANCE * x.shape[1] * float(np.abs(x).max())
        self.thresholds_ = _compute_median_thresholds(sums, tolerance)
        codes = np.packbits(sums > self.thresholds_, axis=1)
        _, first_indices, group_indices = np.unique(codes, axis=0, return_index=True, return_inverse=True)
        first_match = first_indices[group_indices]  # for each pattern, the first pattern with the same code
        # Only shifts of the same pattern have all sums equal.
        is_distinct = np.abs(sums - sums[first_match]).max(axis=1) > tolerance
        is_collision = (
            is_distinct if targets is None else (targets != targets[first_match]).reshape(len(x), -1).any(axis=1)
        )
        self.collisions_ = np.column_stack([first_match[is_collision], np.flatnonzero(is_collision)])
        return np.asarray(is_distinct[is_collision])

    def _compute_median_sums(self, x: Array) -> Array:
        """Compute the median of the units' sums for each pattern and slab; it determines the majority vote."""
        slab_count, *shape = self.weights_.shape
        rotation_count = 4 if self.rotations else 1
        rotated_weights = np.stack([np.rot90(self.weights_, k, (1, 2)) for k in range(rotation_count)], axis=1)
        spectra = fft.rfft2(rotated_weights).conj()
        median_index = (rotated_weights[0].size - 1) // 2
        sums = np.empty((len(x), slab_count))
        block_length = max(1, _BLOCK_ELEMENT_COUNT // rotated_weights.size)
        for start in range(0, len(x), block_length):
            patterns = x[start : start + block_length].astype(float).reshape(-1, 1, 1, *shape)
            unit_sums = fft.irfft2(fft.rfft2(patterns) * spectra, shape).reshape(len(patterns), slab_count, -1)
            sums[start : start + block_length] = np.partition(unit_sums, median_index)[..., median_index]
        return sums


def _flatten_patterns(patterns: Any) -> tuple[Any, tuple[int, ...] | None]:
    """Return one row per pattern, and the image shape if `patterns` is a stack of images."""
    with validation.translate_sklearn_errors():
        stack = patterns if hasattr(patterns, "ndim") else np.asarray(patterns)
    return (stack.reshape(len(stack), -1), stack.shape[1:]) if stack.ndim == 3 and len(stack) else (patterns, None)


def _compute_median_thresholds(sums: Array, tolerance: float) -> Array:
    """Return, for each column, the midpoint of the gap nearest the median.

    Only gaps wider than `tolerance` qualify, so that rounding error cannot move a sum across the threshold.
    """
    sorted_sums = np.sort(sums, axis=0)
    sorted_sums = np.vstack([sorted_sums, sorted_sums[-1] + _SENTINEL_GAP_TOLERANCES * tolerance + _MIN_SENTINEL_GAP])
    median_distance = np.abs(np.arange(1, len(sorted_sums)) - len(sums) / 2)[:, None]
    gap_indices = np.where(np.diff(sorted_sums, axis=0) > tolerance, median_distance, np.inf).argmin(axis=0)
    columns = np.arange(sums.shape[1])
    return np.asarray((sorted_sums[gap_indices, columns] + sorted_sums[gap_indices + 1, columns]) / 2)


def _format_collision_warning(pairs: Array, is_separable: Array, slab_count: int) -> str:
    first, second = pairs[np.argmax(is_separable)]
    remedy = (
        f"use more than {slab_count} slabs"
        if is_separable.any()
        else "one is a shift or rotation of the other, so remove it"
    )
    return f"patterns {first} and {second} get the same code: {remedy}. collisions_ lists all {len(pairs)} such pairs"

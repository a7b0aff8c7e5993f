"""One channel's own live estimator, behind a transform of the references."""

from collections.abc import Callable
from copy import replace
from typing import Self

import numpy as np

from widrow.model_state import MAX_COUNT, Fields, restore_array, validate_index
from widrow.tasks.cancellation.engine import EngineOptions, Path
from widrow.tasks.cancellation.live_estimator import LiveEstimator
from widrow.tasks.cancellation.nonlinear.transform import MAX_LAG_SAMPLES, ReferenceTransform
from widrow.validation import Array

_MAX_WINDOW_STOP_SAMPLES = 2**16

# Returns an estimator for this number of channels.
type EstimatorFactory = Callable[[int, EngineOptions], LiveEstimator]


class Branch:
    """The transformed references are `lead` samples late, so that a curve can read that far ahead.

    A `window` of delays replaces the estimator's own choice, and is relative to those late references.
    """

    def __init__(
        self,
        transform: ReferenceTransform,
        lead: int,
        window: range | None,
        create_estimator: EstimatorFactory,
        options: EngineOptions,
    ) -> None:
        self.transform, self._lead, self._window = transform, lead, window
        self.estimator = create_estimator(
            1, options._replace(delay=window.start, taps=len(window)) if window else options
        )
        self._recent_input = np.full((len(transform.scales), MAX_LAG_SAMPLES + lead), np.nan, transform.offsets.dtype)
        self._sample_count = 0

    def process(self, primary: Array, reference: Array) -> Array:
        """Return the cleaned 1-D `primary`."""
        rows = np.concatenate([self._recent_input, reference.T], axis=1)
        transformed = self.transform.apply(rows, self._sample_count)[:, MAX_LAG_SAMPLES:][:, : len(primary)]
        self._recent_input = rows[:, len(primary) :].copy()
        self._sample_count += len(primary)
        return self.estimator.process(primary[:, np.newaxis].astype(rows.dtype), transformed.T)[:, 0]

    def get_path(self) -> Path:
        path = self.estimator.get_paths()[0]
        return replace(path, delay=path.delay + self._lead, transform=self.transform)

    def to_fields(self) -> Fields:
        """Return all state other than the estimator's."""
        return self.transform.to_fields() | {
            "lead": self._lead,
            "window": [self._window.start, self._window.stop] if self._window else None,
            "sample_count": self._sample_count,
            "recent_input": self._recent_input.copy(),
        }

    @classmethod
    def from_fields(
        cls, fields: Fields, transform: ReferenceTransform, create_estimator: EstimatorFactory, options: EngineOptions
    ) -> Self:
        """Validate the fields of a saved file, other than those of its `transform`."""
        window = None
        if fields["window"] is not None:
            start, stop = (validate_index("window", edge, _MAX_WINDOW_STOP_SAMPLES) for edge in fields["window"])
            window = range(start, stop)
        branch = cls(
            transform, validate_index("lead", fields["lead"], MAX_LAG_SAMPLES), window, create_estimator, options
        )
        branch._sample_count = validate_index("sample_count", fields["sample_count"], MAX_COUNT)
        restore_array("recent_input", branch._recent_input, fields["recent_input"])
        return branch

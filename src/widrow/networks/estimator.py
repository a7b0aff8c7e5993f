"""The base class of the networks: a scikit-learn estimator that can be saved."""

from typing import Any, Self

from sklearn.base import BaseEstimator

from widrow.errors import WidrowError
from widrow.model_state import Fields, ModelState, validate_array, validate_index

_MAX_FEATURE_COUNT = 2**31


class Network(BaseEstimator):  # type: ignore[misc]
    """An estimator whose fitted attributes are its saved state; it has no checkpoint."""

    n_features_in_: int

    def _export_state(self) -> ModelState:
        params = self.get_params(deep=False)
        return ModelState(params, {name: value for name, value in vars(self).items() if name not in params})

    def _export_shareable_state(self) -> ModelState:
        """Return the state without any part from which training rows can be recovered."""
        return self._export_state()

    @classmethod
    def _from_state(cls, state: ModelState) -> Self:
        network = cls(**state.params)
        network._restore_attributes(dict(state.fitted_state))
        return network

    def _restore_attributes(self, attributes: Fields) -> None:
        """Set the fitted attributes. Subclasses extend this to validate their own."""
        for name, value in attributes.items():
            if hasattr(type(self), name):
                raise WidrowError(f"{name!r} is not a fitted attribute")
            setattr(self, name, value)
        if any(name.endswith("_") for name in attributes):
            self.n_features_in_ = validate_index("n_features_in_", self.n_features_in_, _MAX_FEATURE_COUNT, start=1)
        if "feature_names_in_" in attributes:
            validate_array("feature_names_in_", attributes["feature_names_in_"], (self.n_features_in_,), "OU")
        if "extent_" in attributes:
            validate_array("extent_", attributes["extent_"], (2, self.n_features_in_))


def validate_classes(classes: Any, output_count: int) -> None:
    """Require a class for each of several outputs, or two classes for a single output."""
    validate_array("classes_", classes, (max(output_count, 2),), "biufOU")

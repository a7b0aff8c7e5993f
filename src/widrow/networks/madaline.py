"""Madaline: a multilayer network of sign units.

The training rules follow Widrow and Lehr (1990), "30 years of adaptive neural networks".
"""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import column_or_1d

from widrow.errors import WidrowError
from widrow.model_state import Fields, validate_array, validate_index
from widrow.networks import labels, validation
from widrow.networks.estimator import Network, validate_classes
from widrow.validation import Array, validate_bool, validate_choice, validate_integer

RULES = ("I", "II", "III")
GATES = ("majority", "and", "or")
_MAX_UNIT_COUNT = 2**16 - 1  # per layer: Rule II packs a unit's index into 16 bits
_MAX_WEIGHT_COUNT = 2**26
_BLOCK_ROW_COUNT = 2048  # rows predicted at a time, so that their activations fit in the CPU cache


class Madaline(ClassifierMixin, Network):  # type: ignore[misc]
    """A classifier of layered units, each the sign of a weighted sum. Inputs need no scaling.

    Parameters
    ----------
    hidden
        The number of units in each hidden layer.
    rule
        "II" adapts every layer by trial flips of its units. "I" adapts one layer under a fixed `gate`, and takes two
        classes. "III" trains sigmoid units by perturbing their sums, and raises their slope towards a sign function.
    gate
        For Rule I: the second class needs the votes of a "majority" of the units, of all ("and") or of one ("or").
    epochs
        The maximum number of epochs per attempt. "auto" presents about 100,000 rows, in 10 to 600 epochs.
    attempts
        The maximum number of random initialisations to try while rows are misclassified. "auto" allows many for
        small problems and one for large problems.
    random_state
        Seeds the initial weights and the order of the rows. None is the same as 0.

    Attributes
    ----------
    classes_, multilabel_
        The labels, sorted, and whether `y` was a multilabel matrix.
    coefs_, intercepts_
        For each layer, the weights, of shape (inputs, units), and the biases. A unit gives 1 if its sum is above
        zero, and -1 otherwise.
    converged_
        Whether every training row is classified correctly.
    error_curve_
        The fraction of the training rows misclassified after each epoch that led to these weights.
    n_iter_, n_attempts_
        The total numbers of epochs and attempts.
    extent_
        The approximate minimum and maximum of each input in training; used for plot limits.

    Examples
    --------
    >>> corners = [[0, 0], [0, 1], [1, 0], [1, 1]]
    >>> Madaline(hidden=(2,)).fit(corners, [0, 1, 1, 0]).predict(corners).tolist()
    [0, 1, 1, 0]
    """

    classes_: Array

    def __init__(
        self,
        hidden: int | Sequence[int] = (8,),
        rule: str = "II",
        *,
        gate: str = "majority",
        epochs: int | str = "auto",
        attempts: int | str = "auto",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.hidden = hidden
        self.rule = rule
        self.gate = gate
        self.epochs = epochs
        self.attempts = attempts
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to these rows. A row's weight sets how often it is presented.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).
        y
            A label for each row, or a multilabel matrix of two values, such as 0 and 1.
        sample_weight
            The weight of each row; uniform by default.

        Returns
        -------
        self
        """
        from widrow.networks.rules import training  # imported lazily: prediction does not need Numba

        with validation.rollback_on_failure(self, reset=True):
            x, y = validation.validate_training_data(self, X, y, multi_output=True)
            validation.require_finite(x)
            with validation.translate_sklearn_errors():
                check_classification_targets(y)
                y = y if y.ndim == 2 and y.shape[1] > 1 else column_or_1d(y, warn=True)
            x, y, weights = validation.select_weighted_rows(x, y, sample_weight)
            targets = self._encode_targets(y)
            rule = validate_choice("rule", self.rule, RULES)
            hidden = self._validate_hidden_widths(targets.shape[1])
            config = training.TrainingConfig(
                rule=rule,
                hidden_widths=hidden,
                required_votes=self._get_required_votes(hidden, targets.shape[1]),
                max_epochs=validation.validate_count_or_auto("epochs", self.epochs),
                max_attempts=validation.validate_count_or_auto("attempts", self.attempts),
                seed=validation.resolve_seed(self.random_state),
            )
            result = training.train_layers(x, targets, weights, len(self.classes_) > 2, config)
            self.coefs_ = [matrix[:-1].copy() for matrix in result.matrices]
            self.intercepts_ = [matrix[-1].copy() for matrix in result.matrices]
            self.error_curve_ = result.error_curve.copy()
            self.n_iter_ = result.epoch_count
            self.n_attempts_ = result.attempt_count
            self.extent_ = labels.estimate_extent(x)
            self.converged_ = bool(np.all(self._decode_labels(self._compute_outputs(x)) == y))
        return self

    def decision_function(self, X: ArrayLike) -> Array:
        """Compute the weighted sums of the output units.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).

        Returns
        -------
        ndarray
            A column for each class or label; with two classes of shape (rows,), and positive for the second.
        """
        return self._compute_outputs(validation.validate_inputs(self, X))

    def predict(self, X: ArrayLike) -> Array:
        """Predict the class of each row, or its row of labels.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).

        Returns
        -------
        ndarray
            Values of `classes_`, in the layout that `y` had.
        """
        return self._decode_labels(self.decision_function(X))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = tags.classifier_tags.multi_label = self.rule != "I"
        return tags

    def _restore_attributes(self, attributes: Fields) -> None:
        super()._restore_attributes(attributes)
        if "n_features_in_" not in attributes:
            return
        width = self.n_features_in_
        validate_index("the number of layers", len(self.coefs_), math.inf, start=1)
        for coef, intercept in zip(self.coefs_, self.intercepts_, strict=True):
            width = validate_array("each of coefs_", coef, (width, None)).shape[1]
            validate_array("each of intercepts_", intercept, (width,))
        validate_classes(self.classes_, 1 if validate_bool("multilabel_", self.multilabel_) else width)

    def _compute_outputs(self, x: Array) -> Array:
        sums = np.empty((len(x), len(self.intercepts_[-1])))
        for start in range(0, len(x), _BLOCK_ROW_COUNT):
            layer_sums = x[start : start + _BLOCK_ROW_COUNT] @ self.coefs_[0] + self.intercepts_[0]
            for coef, intercept in zip(self.coefs_[1:], self.intercepts_[1:], strict=True):
                layer_sums = (2.0 * (layer_sums > 0) - 1) @ coef + intercept  # branch-free sign
            sums[start : start + _BLOCK_ROW_COUNT] = layer_sums
        return np.asarray(sums[:, 0] if sums.shape[1] == 1 else sums)

    def _decode_labels(self, outputs: Array) -> Array:
        if self.multilabel_:
            return np.asarray(self.classes_[(outputs > 0).astype(int)])
        return labels.decode_labels(outputs, self.classes_)

    def _encode_targets(self, y: Array) -> Array:
        self.classes_ = labels.find_classes(y)
        self.multilabel_ = y.ndim == 2
        if self.multilabel_ and len(self.classes_) > 2:
            raise WidrowError(
                f"y has {y.shape[1]} columns, so it must contain two values, such as 0 and 1, "
                f"not {len(self.classes_)}; train a network for each column"
            )
        return labels.encode_bipolar(y.ravel(), self.classes_).reshape(len(y), -1)

    def _validate_hidden_widths(self, output_count: int) -> list[int]:
        raw_widths: Any = [self.hidden] if isinstance(self.hidden, numbers.Integral) else self.hidden
        if not (isinstance(raw_widths, Sequence | np.ndarray) and len(raw_widths)):
            raise WidrowError(
                f"hidden must be a sequence of layer widths, such as (8,), not {raw_widths!r}; "
                "for no hidden layer, use Adaline"
            )
        hidden = [validate_integer("each width in hidden", width, 1, _MAX_UNIT_COUNT) for width in raw_widths]
        weight_count = sum(
            fan_in * unit_count
            for fan_in, unit_count in itertools.pairwise([self.n_features_in_, *hidden, output_count])
        )
        if weight_count > _MAX_WEIGHT_COUNT:
            raise WidrowError(
                f"hidden={self.hidden} needs {weight_count:,} weights, but the maximum is {_MAX_WEIGHT_COUNT:,}; "
                "use fewer units"
            )
        return hidden

    def _get_required_votes(self, hidden: list[int], output_count: int) -> int:
        """Return the number of hidden units that must output 1 for the Rule I gate to output 1."""
        gate = validate_choice("gate", self.gate, GATES)
        if self.rule == "I" and output_count > 1:
            raise WidrowError("Only binary classification is supported by rule='I', which has one gate; use rule='II'")
        if self.rule == "I" and len(hidden) > 1:
            raise WidrowError(f"rule='I' adapts one hidden layer, not hidden={self.hidden}; use rule='II'")
        return {"and": hidden[0], "or": 1, "majority": hidden[0] // 2 + 1}[gate]

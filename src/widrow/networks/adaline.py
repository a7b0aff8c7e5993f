"""Adaline: a linear combiner followed by a sign function, trained on the error of the linear output.

Widrow and Hoff (1960), "Adaptive switching circuits".
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from widrow.errors import WidrowError
from widrow.networks import labels, validation
from widrow.networks.combiner import Combiner
from widrow.validation import Array


class Boundary(NamedTuple):
    """The plane `weights @ x + bias == 0`. It prints as its equation.

    Attributes
    ----------
    weights, bias
        A weight for each input, and the constant term.
    names
        The input names.
    """

    weights: Array
    bias: float
    names: list[str]

    def solved_for(self, index: int = -1) -> tuple[Array, float]:
        """Solve the equation for one input in terms of the others.

        Parameters
        ----------
        index
            The index of the input; by default the last.

        Returns
        -------
        slopes : ndarray
            One for each of the other inputs.
        intercept : float
        """
        weight = self.weights[index]
        if not weight:
            raise WidrowError(f"the boundary does not depend on {self.names[index]}; solve for another input")
        return -np.delete(self.weights, index) / weight, float(-self.bias / weight)

    def __str__(self) -> str:
        terms = zip([*self.weights, self.bias], [*(f" {name}" for name in self.names), ""], strict=True)
        text = " ".join(f"{'-' if value < 0 else '+'} {abs(value):.6g}{name}" for value, name in terms)
        return f"{'-' if text[0] == '-' else ''}{text[2:]} = 0"


class Adaline(ClassifierMixin, Combiner):  # type: ignore[misc]
    """The least-squares classifier.

    Two classes use one unit, with targets -1 and 1. More classes use one unit each, with one-hot targets, and the
    prediction is the class with the largest output.

    Parameters
    ----------
    solver, rank, learning_rate, momentum, epochs, shuffle, fit_intercept, record_errors, random_state
        As for `LinearNetwork`.

    Attributes
    ----------
    classes_
        The labels, sorted.
    coef_, intercept_
        The weights, of shape (units, inputs), and the biases.
    rank_, singular_values_, loss_curve_, errors_
        As for `LinearNetwork`.
    extent_
        The approximate minimum and maximum of each input in training; used for plot limits.

    Examples
    --------
    >>> adaline = Adaline().fit([[2, 2], [1, -2], [-2, 2], [-1, 1]], ["no", "yes", "no", "yes"])
    >>> print(adaline.boundary())
    -0.152284 x0 - 0.507614 x1 + 0.380711 = 0
    """

    classes_: Array

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to these rows, discarding any previous fit.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).
        y
            A label for each row.
        sample_weight
            The weight of each row; uniform by default.

        Returns
        -------
        self
        """
        return self._fit_rows(X, y, None, sample_weight, is_full_fit=True)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, classes: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Update the fit with more rows: exactly and in constant memory, or by one Widrow-Hoff epoch.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).
        y
            A label for each row.
        classes
            All possible labels. Required in the first call, unless its `y` contains them all.
        sample_weight
            The weight of each row; uniform by default.

        Returns
        -------
        self
        """
        return self._fit_rows(X, y, classes, sample_weight, is_full_fit=False)

    def decision_function(self, X: ArrayLike) -> Array:
        """Compute the linear outputs, before the sign function.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).

        Returns
        -------
        ndarray
            Of shape (rows, classes); with two classes (rows,), and positive for the second.
        """
        outputs = self._compute_outputs(validation.validate_inputs(self, X))
        return outputs[:, 0] if len(self.classes_) == 2 else outputs

    def predict(self, X: ArrayLike) -> Array:
        """Predict the class of each row.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).

        Returns
        -------
        ndarray
            One of `classes_` for each row.
        """
        return labels.decode_labels(self.decision_function(X), self.classes_)

    def predict_proba(self, X: ArrayLike) -> Array:
        """Return the one-hot outputs, clipped at zero and normalised to sum to 1. They are not calibrated.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).

        Returns
        -------
        ndarray
            Of shape (rows, classes).
        """
        outputs = self.decision_function(X)
        if outputs.ndim == 1:
            outputs = (1 + np.outer(outputs, [-1, 1])) / 2
        max_output = outputs.max(axis=1, keepdims=True)
        # With no intercept, all outputs can be negative; the largest then gets probability 1.
        scores = np.where(max_output > 0, outputs.clip(min=0), outputs == max_output)
        return np.asarray(scores / scores.sum(axis=1, keepdims=True))

    def boundary(self, first: Any = None, second: Any = None) -> Boundary:
        """Return the decision boundary between two classes.

        Parameters
        ----------
        first, second
            Two of `classes_`; the positive side is `second`'s. Optional if there are only two classes.

        Returns
        -------
        Boundary
            With `.weights`, `.bias` and `.solved_for(index)`. It prints as its equation.
        """
        check_is_fitted(self)
        classes = self.classes_.tolist()
        if first is None and second is None and len(classes) == 2:
            first, second = classes
        if first == second or first not in classes or second not in classes:
            raise WidrowError(f"first and second must be two of the classes {classes}, not {first!r} and {second!r}")
        contrast = np.zeros(len(classes))
        contrast[[classes.index(first), classes.index(second)]] = -1, 1
        contrast = contrast[-len(self.coef_) :]
        return Boundary(contrast @ self.coef_, float(contrast @ self.intercept_), validation.get_input_names(self))

    def _fit_rows(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None,
        sample_weight: ArrayLike | None,
        *,
        is_full_fit: bool,
    ) -> Self:
        with validation.rollback_on_failure(self, reset=is_full_fit):
            x, y = validation.validate_training_data(self, X, y)
            with validation.translate_sklearn_errors():
                check_classification_targets(y)
            x, y, weights = validation.select_weighted_rows(x, y, sample_weight)
            if not hasattr(self, "classes_"):
                self.classes_ = labels.find_classes(y if classes is None else np.asarray(classes))
            elif classes is not None and not np.array_equal(np.unique(classes), self.classes_):
                raise WidrowError(f"classes is {classes!r}, but must be {self.classes_.tolist()}, as in the first call")
            targets = labels.encode_bipolar(y, self.classes_)
            self._train(
                x, targets if len(self.classes_) == 2 else targets.clip(min=0), weights, is_full_fit=is_full_fit
            )
            self.extent_ = labels.estimate_extent(x, getattr(self, "extent_", None))
        return self

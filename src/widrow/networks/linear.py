"""The linear network: least-squares regression with any number of outputs."""

from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import MultiOutputMixin, RegressorMixin

from widrow.errors import WidrowError
from widrow.labels import find_label_order, get_channel_labels, select_channels_by_label
from widrow.networks import dask_fit, validation
from widrow.networks.combiner import Combiner
from widrow.validation import Array, as_numeric_array


class LinearNetwork(MultiOutputMixin, RegressorMixin, Combiner):  # type: ignore[misc]
    """The affine map `X @ coef_.T + intercept_` that minimises the squared error.

    Parameters
    ----------
    solver
        "auto" is the fastest exact method that is accurate for the data. "qr" always factors the inputs, "pinv"
        applies their pseudoinverse, and "svd" truncates it at `rank`. All give the minimum-norm solution if
        the solution is not unique. "widrow-hoff" updates the weights row by row (LMS).
    rank
        The number of singular values to keep; see `singular_values_`. By default, all above rounding error.
    learning_rate
        Widrow-Hoff adds `learning_rate * error * x` to the weights. "auto" converges in any units: it standardises
        the inputs and anneals the rate. A rate that diverges raises `DivergenceError`.
    momentum
        The fraction of the previous update that is kept in each update, from 0 to 1.
    epochs
        Passes over the rows in `fit`. "auto" presents about a million rows, in 5 to 1,000 passes.
    shuffle
        Whether each pass takes the rows in a new random order.
    fit_intercept
        Whether to learn a bias.
    record_errors
        Keep every row's error, in the order presented, in `errors_`.
    random_state
        Seeds the shuffling. None is the same as 0.

    Attributes
    ----------
    coef_, intercept_
        The weights, of shape (outputs, inputs), and the biases. The first axis is omitted if `y` was 1-D.
    target_names_
        The column names of `y`, if it was a DataFrame with text names. Later targets are matched to them.
    rank_, singular_values_
        Of the centred inputs, after an exact solver.
    loss_curve_, errors_
        After Widrow-Hoff: the mean squared error of each pass, and each row's error before its update.

    Examples
    --------
    >>> network = LinearNetwork().fit([[2, 2], [1, -2], [-2, 2], [-1, 1]], [-1, 1, -1, 1])
    >>> (197 * network.coef_).round(9).tolist()
    [-30.0, -100.0]
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to these rows, discarding any previous fit. A Dask array is processed by chunk, on its cluster if any.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).
        y
            The targets, of shape (rows,) or (rows, outputs).
        sample_weight
            The weight of each row; uniform by default.

        Returns
        -------
        self
        """
        return self._fit_rows(X, y, sample_weight, is_full_fit=True)

    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Update the fit with more rows: exactly and in constant memory, or by one Widrow-Hoff epoch.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).
        y
            The targets, of shape (rows,) or (rows, outputs).
        sample_weight
            The weight of each row; uniform by default.

        Returns
        -------
        self
        """
        return self._fit_rows(X, y, sample_weight, is_full_fit=False)

    def predict(self, X: ArrayLike) -> Array:
        """Compute the outputs for each row.

        Parameters
        ----------
        X
            The inputs, of shape (rows, inputs).

        Returns
        -------
        ndarray
            Of shape (rows,) or (rows, outputs), as `y` was; in single precision if `X` is.
        """
        x = validation.validate_inputs(self, X)
        return self._compute_outputs(x).astype(x.dtype, copy=False)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Compute the coefficient of determination, averaged over the outputs.

        Parameters
        ----------
        X, y, sample_weight
            As for `fit`.

        Returns
        -------
        float
        """
        return float(super().score(X, self._match_targets(y), sample_weight))

    @classmethod
    def from_layers(cls, layers: Iterable[Any]) -> Self:
        """Collapse a stack of affine layers into one equivalent network.

        Parameters
        ----------
        layers
            Input layer first: each a trained `LinearNetwork`, or a pair `(weights, bias)` for `weights @ x + bias`.

        Returns
        -------
        LinearNetwork

        Examples
        --------
        >>> LinearNetwork.from_layers([([[1, 2], [3, 4]], [1, 0]), ([[1, -1]], 5)]).predict([[1, 1]]).tolist()
        [[2.0]]
        """
        layers = list(layers)
        if not layers:
            raise WidrowError("layers is empty; give at least one (weights, bias) pair")
        coef, intercept, is_1d = _parse_layer(0, layers[0])
        for index, layer in enumerate(layers[1:], 1):
            weights, bias, is_1d = _parse_layer(index, layer)
            if weights.shape[1] != len(coef):
                raise WidrowError(
                    f"layers[{index}] takes {weights.shape[1]} inputs, but the previous layer has {len(coef)} outputs; "
                    "weights have the shape (outputs, inputs)"
                )
            input_names = getattr(layer, "feature_names_in_", None)
            order = find_label_order(f"layers[{index}]", input_names, getattr(layers[index - 1], "target_names_", None))
            weights = weights[:, order or slice(None)]
            coef, intercept = weights @ coef, weights @ intercept + bias
        network = cls()
        network.n_features_in_ = coef.shape[1]
        if hasattr(layers[0], "feature_names_in_"):
            network.feature_names_in_ = layers[0].feature_names_in_
        network._set_weights(coef, intercept, is_1d)
        return network

    def _match_targets(self, y: ArrayLike) -> Any:
        return select_channels_by_label("y", y, getattr(self, "target_names_", None))

    def _fit_rows(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, *, is_full_fit: bool) -> Self:
        with validation.rollback_on_failure(self, reset=is_full_fit):
            if dask_fit.is_dask_array(X):
                fitted_network = dask_fit.fit_chunks(self, X, y, sample_weight)
                if hasattr(self, "coef_"):
                    return self.merge(fitted_network)
                self.__dict__.update(vars(fitted_network))
                return self
            names = None if hasattr(self, "coef_") else get_channel_labels(y)
            if names and all(isinstance(name, str) for name in names):
                self.target_names_ = np.array(names, object)
            x, y = validation.validate_training_data(self, X, self._match_targets(y), multi_output=True, y_numeric=True)
            if y.dtype.kind not in "biuf" or not np.isfinite(y).all():
                raise WidrowError("y must contain finite numbers; for labels, use Adaline or Madaline")
            self._train(*validation.select_weighted_rows(x, y, sample_weight), is_full_fit=is_full_fit)
        return self


def _parse_layer(index: int, layer: Any) -> tuple[Array, Array, bool]:
    """Return the weight matrix, a bias for each of its rows, and whether the weights were 1-D."""
    name = f"layers[{index}]"
    if hasattr(layer, "coef_"):
        layer = layer.coef_, layer.intercept_
    if not (isinstance(layer, tuple | list) and len(layer) == 2):
        raise WidrowError(f"{name} must be a trained LinearNetwork or a pair (weights, bias)")
    raw_weights, bias = (as_numeric_array(name, values).astype(float) for values in layer)
    weights = np.atleast_2d(raw_weights)
    if weights.ndim > 2 or bias.shape not in ((), (len(weights),)):
        raise WidrowError(
            f"{name} needs weights of shape (outputs, inputs) and a bias for each output, "
            f"not {raw_weights.shape} and {bias.shape}"
        )
    return weights, np.full(len(weights), bias), raw_weights.ndim < 2

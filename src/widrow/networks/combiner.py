"""The base class of `LinearNetwork` and `Adaline`: an affine map, its options and its solvers."""

import copy
import math
import warnings
from typing import Any, Self

import numpy as np
from scipy import linalg
from sklearn.base import is_classifier
from sklearn.utils.validation import check_is_fitted

from widrow.errors import WidrowError
from widrow.labels import find_label_order
from widrow.model_state import Fields, ModelState, validate_array
from widrow.networks import labels, least_squares, validation
from widrow.networks.estimator import Network, validate_classes
from widrow.networks.sufficient_statistics import LeastSquaresSolution, SufficientStatistics, solve_statistics
from widrow.networks.training_state import TrainingState
from widrow.validation import Array, validate_bool, validate_choice, validate_integer, validate_real

SOLVERS = ("auto", "qr", "pinv", "svd", "widrow-hoff")

# With epochs="auto", Widrow-Hoff presents about this many rows in total, within the epoch limits.
_AUTO_TOTAL_ROW_COUNT = 1e6
_MIN_AUTO_EPOCHS = 5
_MAX_AUTO_EPOCHS = 1000
_SAVE_HINT = "a saved network may lack them unless it was saved with include_statistics=True"


class Combiner(Network):
    """The map `X @ coef_.T + intercept_`; see `LinearNetwork` for the options."""

    coef_: Array
    intercept_: Any

    def __init__(
        self,
        solver: str = "auto",
        *,
        rank: int | None = None,
        learning_rate: float | str = "auto",
        momentum: float = 0,
        epochs: int | str = "auto",
        shuffle: bool = True,
        fit_intercept: bool = True,
        record_errors: bool = False,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.solver = solver
        self.rank = rank
        self.fit_intercept = fit_intercept
        self.learning_rate = learning_rate
        self.momentum = momentum
        self.epochs = epochs
        self.shuffle = shuffle
        self.record_errors = record_errors
        self.random_state = random_state

    def merge(self, other: Self) -> Self:
        """Merge in the fit of `other` to other rows. The result equals one exact fit to the rows of both.

        Parameters
        ----------
        other
            A network of the same class, trained by an exact solver on the same columns; named ones may be in any
            order. It is not changed.

        Returns
        -------
        self
        """
        for network in (self, other):
            check_is_fitted(network)
            if not hasattr(network, "_sufficient_statistics_"):
                raise WidrowError(f"merge needs the statistics of an exact solver, as with solver='auto'; {_SAVE_HINT}")
        for name in ("fit_intercept", "n_features_in_", "classes_"):
            value, other_value = getattr(self, name, None), getattr(other, name, None)
            if not np.array_equal(np.asarray(value), np.asarray(other_value)):
                raise WidrowError(
                    f"the networks differ in {name}, {value} and {other_value}; train both on the same columns"
                )
        if hasattr(self, "feature_names_in_") != hasattr(other, "feature_names_in_"):
            raise WidrowError("only one of the networks has feature_names_in_; train both on the same columns")
        if self.coef_.shape != other.coef_.shape:
            raise WidrowError(f"the weights' shapes differ, {self.coef_.shape} and {other.coef_.shape}")
        input_order, target_order = (
            find_label_order("other", getattr(other, name, None), getattr(self, name, None)) or slice(None)
            for name in ("feature_names_in_", "target_names_")
        )
        statistics = other._get_statistics().reorder_columns(input_order, target_order)
        self._merge_statistics(statistics, is_1d=self.coef_.ndim == 1)
        if hasattr(other, "extent_"):
            self.extent_: Array = labels.estimate_extent(other.extent_[:, input_order], self.extent_)
        return self

    @property
    def singular_values_(self) -> Array:
        """Singular values of the centred, weighted inputs, largest first. Choose `rank` where they drop sharply."""
        return linalg.svdvals(self._get_statistics().factor)

    def _get_statistics(self) -> SufficientStatistics:
        if not hasattr(self, "_sufficient_statistics_"):
            raise AttributeError(f"singular_values_ needs the statistics of an exact solver; {_SAVE_HINT}")
        return self._sufficient_statistics_

    def _compute_outputs(self, x: Array) -> Array:
        return np.asarray(x @ self.coef_.T + self.intercept_)

    def _train(self, x: Array, y: Array, weights: Array | None, *, is_full_fit: bool) -> None:
        """Train on all rows if `is_full_fit`, or else on one more batch. `coef_` is 1-D if `y` is."""
        solver, rank = self._validate_solver()
        is_1d = y.ndim == 1
        targets = y.reshape(len(y), -1)
        if hasattr(self, "coef_"):
            output_count = len(np.atleast_2d(self.coef_))
            if output_count != targets.shape[1]:
                raise WidrowError(f"y has {targets.shape[1]} columns, but this network has {output_count} outputs")
            is_1d = self.coef_.ndim == 1
        fit_intercept = validate_bool("fit_intercept", self.fit_intercept)
        if solver == "widrow-hoff":
            self._train_widrow_hoff(x, targets, weights, is_full_fit, is_1d)
        elif is_full_fit:
            self._set_solution(
                least_squares.solve_least_squares(x, targets, weights, solver, rank, fit_intercept), is_1d
            )
        else:
            self._merge_statistics(least_squares.compute_statistics(x, targets, weights, solver, fit_intercept), is_1d)

    def _validate_solver(self) -> tuple[str, int | None]:
        solver = validate_choice("solver", self.solver, SOLVERS)
        if self.rank is not None and solver not in ("auto", "svd"):
            raise WidrowError(f"rank={self.rank!r} needs solver='svd', not {solver!r}")
        if solver != "widrow-hoff" and (self.learning_rate != "auto" or self.momentum or self.record_errors):
            warnings.warn(
                f"solver={solver!r} ignores learning_rate, momentum and record_errors; they need solver='widrow-hoff'",
                stacklevel=2,
            )
        return solver, None if self.rank is None else validate_integer("rank", self.rank, 1, self.n_features_in_)

    def _merge_statistics(self, statistics: SufficientStatistics, is_1d: bool) -> None:
        if hasattr(self, "_sufficient_statistics_"):
            statistics = self._get_statistics().merge_with(statistics)
        elif hasattr(self, "coef_"):
            raise WidrowError(
                "partial_fit needs the statistics of an exact solver; continue with solver='widrow-hoff', or call fit; "
                f"{_SAVE_HINT}"
            )
        self._set_solution(solve_statistics(statistics, *self._validate_solver()), is_1d)

    def _set_solution(self, solution: LeastSquaresSolution, is_1d: bool) -> None:
        self._sufficient_statistics_: SufficientStatistics = solution.statistics
        self.rank_ = solution.rank
        self._set_weights(solution.coef.T, solution.intercept, is_1d)

    def _set_weights(self, coef: Array, intercept: Array, is_1d: bool) -> None:
        self.coef_, self.intercept_ = (coef[0].copy(), intercept[0]) if is_1d else (coef.copy(), intercept.copy())

    def _train_widrow_hoff(self, x: Array, y: Array, weights: Array | None, is_full_fit: bool, is_1d: bool) -> None:
        from widrow.networks import widrow_hoff  # imported lazily: the exact solvers rarely need Numba

        epochs = validation.validate_count_or_auto("epochs", self.epochs) or min(
            max(math.ceil(_AUTO_TOTAL_ROW_COUNT / len(x)), _MIN_AUTO_EPOCHS), _MAX_AUTO_EPOCHS
        )
        rate = self.learning_rate
        config = widrow_hoff.WidrowHoffConfig(
            learning_rate=None
            if rate == "auto"
            else validate_real('learning_rate, unless "auto",', rate, exclusive_minimum=True),
            momentum=validate_real("momentum", self.momentum, 0, 1),
            epochs=epochs if is_full_fit else None,
            shuffle=validate_bool("shuffle", self.shuffle),
            fit_intercept=bool(self.fit_intercept),
            record_errors=validate_bool("record_errors", self.record_errors),
        )
        parameters = np.zeros((y.shape[1], x.shape[1] + 1))
        if hasattr(self, "coef_"):
            parameters[:, :-1], parameters[:, -1] = self.coef_, self.intercept_
        if hasattr(self, "_training_state_"):
            training_state = copy.replace(self._training_state_, parameters=parameters)
        else:
            training_state = TrainingState.from_parameters(parameters, validation.resolve_seed(self.random_state))
        training_state, losses, errors = widrow_hoff.train_network(training_state, x, y, weights, config)
        self._training_state_: TrainingState = training_state
        self._set_weights(training_state.parameters[:, :-1], training_state.parameters[:, -1], is_1d)
        self.__dict__.setdefault("loss_curve_", []).extend(losses)
        if config.record_errors:
            errors = errors[:, 0] if is_1d else errors
            self.errors_: Array = np.concatenate([getattr(self, "errors_", errors[:0]), errors])
        for name in ("_sufficient_statistics_", "rank_"):
            self.__dict__.pop(name, None)

    def _export_state(self) -> ModelState:
        state = super()._export_state()
        statistics = state.fitted_state.pop("_sufficient_statistics_", None)
        if statistics:
            state.fitted_state["sufficient_statistics"] = statistics.export_fields()
        training_state = state.fitted_state.pop("_training_state_", None)
        if training_state:
            state.fitted_state["training_progress"] = training_state.export_fields()
        return state

    def _export_shareable_state(self) -> ModelState:
        state = self._export_state()
        if hasattr(self, "_sufficient_statistics_"):
            data_rank = self.rank_ if self.rank is None else self.n_features_in_
            if self._sufficient_statistics_.reveals_rows(data_rank):
                del state.fitted_state["sufficient_statistics"]
        if hasattr(self, "_training_state_") and not self.momentum:
            # The last update is a multiple of the last row, and only momentum needs it.
            state.fitted_state["training_progress"]["velocity"] = np.zeros_like(self._training_state_.velocity)
        return state

    def _restore_attributes(self, attributes: Fields) -> None:
        statistics = attributes.pop("sufficient_statistics", None)
        training_state = attributes.pop("training_progress", None)
        if attributes.keys() & {"_sufficient_statistics_", "_training_state_"}:
            raise WidrowError("fitted_state must not contain private training state")
        super()._restore_attributes(attributes)
        if "n_features_in_" not in attributes:
            return
        output_shape = np.shape(self.coef_)[:-1][:1]
        validate_array("coef_", self.coef_, (*output_shape, self.n_features_in_))
        validate_array("intercept_", np.asarray(self.intercept_), output_shape, "fiu")
        output_count = math.prod(output_shape)
        if "target_names_" in attributes:
            validate_array("target_names_", attributes["target_names_"], (output_count,), "OU")
        if is_classifier(self):
            validate_classes(attributes["classes_"], output_count)
        if statistics is not None:
            self._sufficient_statistics_ = SufficientStatistics.from_fields(
                statistics, self.n_features_in_, output_count
            )
        if training_state is not None:
            self._training_state_ = TrainingState.from_fields(
                training_state, np.c_[np.atleast_2d(self.coef_), np.ravel(self.intercept_)]
            )

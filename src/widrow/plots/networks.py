"""Plot of a trained network: its decision regions or predictions, and its learning curve."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from widrow.errors import WidrowError
from widrow.networks.combiner import Combiner
from widrow.networks.invariance import InvarianceNetwork
from widrow.networks.madaline import Madaline
from widrow.networks.validation import get_input_names
from widrow.plots import regions
from widrow.plots.figures import create_figure, sanitize_label
from widrow.validation import Array

_MAX_TICK_LABEL_COUNT = 30
_MAX_POINT_COUNT = 5000
_MAX_SLAB_COUNT = 64
_LOG_SCALE_LOSS_RATIO = 30  # a larger ratio of maximum to minimum loss uses a logarithmic axis


def draw_figure(
    network: Any, x: ArrayLike | None = None, y: ArrayLike | None = None, *, managed: bool = True
) -> Figure:
    """Draw `network`, or a scikit-learn pipeline that ends in one, with the optional inputs `x` and targets `y`."""
    estimator = network[-1] if isinstance(network, Pipeline) else network
    if not isinstance(estimator, Combiner | InvarianceNetwork | Madaline):
        raise WidrowError(
            f"plot takes a pipeline that ends in one of widrow's networks, not in {type(estimator).__name__}"
        )
    if not hasattr(estimator, "n_features_in_"):
        raise WidrowError(f"this {type(estimator).__name__} is not trained; call fit first")
    if y is not None and (x is None or np.shape(x)[:1] != np.shape(y)[:1]):
        raise WidrowError("y requires an x with the same number of rows")
    panels = _select_panels(network, estimator, x, None if y is None else np.asarray(y))
    figure = create_figure(5.2 * len(panels), 4.4, managed=managed)
    figure.suptitle(type(estimator).__name__ + (f", Rule {estimator.rule}" if hasattr(estimator, "rule") else ""))
    for axes, draw_panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        draw_panel(axes)
    return figure


def _select_panels(network: Any, estimator: Any, x: Any, y: Array | None) -> list[Callable[[Axes], None]]:
    """Return a function for each panel, which draws it on the given axes."""
    if hasattr(estimator, "thresholds_"):
        return [
            partial(_draw_slabs, estimator.weights_),
            *([] if x is None else [partial(_draw_codes, network.transform(x))]),
        ]
    predicted = None if x is None else network.predict(x)
    panels: list[Callable[[Axes], None]]
    if hasattr(estimator, "classes_") and regions.can_draw_regions(network, estimator, x):
        panels = [partial(regions.draw_regions, network, x, predicted if y is None else y)]
    elif not hasattr(estimator, "classes_") and predicted is not None and y is not None:
        panels = [partial(_draw_fit, network, x, y, predicted)]
    else:
        panels = [partial(_draw_weights, estimator)]
    if hasattr(estimator, "error_curve_"):
        panels.append(partial(_draw_error_curve, estimator.error_curve_))
    elif hasattr(estimator, "loss_curve_"):
        panels.append(partial(_draw_loss_curve, estimator.loss_curve_))
    elif hasattr(estimator, "singular_values_") and estimator.n_features_in_ > 2:
        panels.append(partial(_draw_singular_values, estimator.singular_values_, estimator.rank_))
    return panels


def _draw_fit(network: Any, x: Any, y: Array, predicted: Array, axes: Axes) -> None:
    if y.size != predicted.size:
        raise WidrowError(f"y has the shape {y.shape}, but the network's outputs have {predicted.shape}")
    x = np.asarray(x)
    plotted_rows = slice(None, None, 1 + len(y) // _MAX_POINT_COUNT)
    if network.n_features_in_ == 1:
        order = np.argsort(x[:, 0])
        axes.plot(x[plotted_rows], y[plotted_rows], ".", alpha=0.6)
        axes.plot(x[order], predicted[order], color="black", linewidth=1)
        axes.set(title="The fit", ylabel="output")
        axes.set_xlabel(sanitize_label(get_input_names(network)[0]))
    else:
        axes.plot(y[plotted_rows], predicted[plotted_rows], ".", alpha=0.6)
        axes.axline((float(y.mean()),) * 2, slope=1, color="black", linewidth=1)
        axes.set(title="The fit", xlabel="target", ylabel="output")


def _draw_weights(network: Any, axes: Axes) -> None:
    weights = regions.get_first_layer(network)[0].T
    names = get_input_names(network)
    if len(weights) == 1:
        axes.bar(range(len(names)), weights[0])
        axes.set(title="Weights")
    else:
        _draw_heatmap(axes, weights)
        axes.figure.colorbar(axes.images[0])
        axes.set(title="Weights on the inputs", ylabel="unit")
    if len(names) <= _MAX_TICK_LABEL_COUNT:
        axes.set_xticks(range(len(names)), list(map(sanitize_label, names)), rotation=90)
    else:
        axes.set_xlabel("input")


def _draw_error_curve(error_rates: Array, axes: Axes) -> None:
    _draw_learning_curve(axes, error_rates, "error rate")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=-0.02 * axes.get_ylim()[1])


def _draw_loss_curve(losses: list[float], axes: Axes) -> None:
    _draw_learning_curve(axes, np.array(losses), "mean squared error")
    axes.set_yscale("log" if 0 < _LOG_SCALE_LOSS_RATIO * min(losses) < max(losses) else "linear")


def _draw_learning_curve(axes: Axes, values: Array, y_label: str) -> None:
    axes.plot(np.arange(1, len(values) + 1), values, ".-" if len(values) < 50 else "-", linewidth=1)
    axes.set(title="Learning curve", xlabel="epoch", ylabel=y_label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_singular_values(values: Array, rank: int, axes: Axes) -> None:
    axes.plot(np.arange(1, len(values) + 1), values, ".-", linewidth=1)
    if rank < len(values):
        axes.axvline(rank + 0.5, color="black", linestyle=":", linewidth=1)
    axes.set(title=f"Singular values; {rank} used", xlabel="index", yscale="log" if values.any() else "linear")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _draw_slabs(weights: Array, axes: Axes) -> None:
    plotted_weights = weights[:_MAX_SLAB_COUNT]
    column_count = 8 if weights.shape[1] > 1 else 1
    padded = np.pad(
        plotted_weights, ((0, -len(plotted_weights) % column_count), (0, 1), (0, 1)), constant_values=np.nan
    )
    _draw_heatmap(axes, np.block([list(row) for row in np.split(padded, len(padded) // column_count)]))
    axes.set(title=f"Weight images of {len(plotted_weights)} slabs", xticks=[], yticks=[], frame_on=False)


def _draw_codes(codes: Array, axes: Axes) -> None:
    axes.imshow(codes, cmap="Greys", aspect="auto", interpolation="nearest")
    axes.set(title="Codes", xlabel="slab", ylabel="pattern")


def _draw_heatmap(axes: Axes, values: Array) -> None:
    color_limit = np.nanmax(np.abs(values)) or 1
    axes.imshow(values, cmap="RdBu_r", vmin=-color_limit, vmax=color_limit, aspect="auto", interpolation="nearest")
    axes.yaxis.set_major_locator(MaxNLocator(integer=True))

"""`plot`, which dispatches on the type of its argument."""

import importlib
import inspect
from typing import TYPE_CHECKING, Any, cast

from widrow.errors import WidrowError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The module whose `draw_figure` takes each class and its subclasses. Importing the classes would be slow, so a test
# resolves each name.
_PLOT_MODULES = {
    "sklearn.pipeline.Pipeline": "networks",
    "widrow.filters.bank.Bank": "filters",
    "widrow.filters.base.Filter": "filters",
    "widrow.networks.combiner.Combiner": "networks",
    "widrow.networks.invariance.InvarianceNetwork": "networks",
    "widrow.networks.madaline.Madaline": "networks",
    "widrow.tasks.calibration.live.Calibrator": "calibration",
    "widrow.tasks.calibration.result.Calibration": "calibration",
    "widrow.tasks.cancellation.result.Cancellation": "cancellation",
    "widrow.tasks.comparison.Comparison": "comparison",
    "widrow.tasks.equalization.result.Equalization": "equalization",
    "widrow.tasks.identification.result.Identification": "identification",
    "widrow.tasks.identification.system.Inverse": "identification",
    "widrow.tasks.learning_curve.LearningCurve": "learning_curve",
    "widrow.tasks.prediction.enhancement.Enhancement": "prediction",
    "widrow.tasks.prediction.prediction.Forecast": "prediction",
    "widrow.tasks.prediction.prediction.Prediction": "prediction",
}


# The quotes keep `inspect.signature(plot)` working without importing Matplotlib.
def plot(subject: object, *args: Any, managed: bool = True, **options: Any) -> "Figure":  # noqa: UP037
    """Draw a result, a filter or a trained network.

    Parameters
    ----------
    subject
        The result of any task, a forecast, the result of `compare` or `learning_curve`, a filter, a calibrator, or a
        trained network, alone or at the end of a scikit-learn pipeline.
    *args
        For a network: `x` and `y`, the patterns and targets to show it on.
    managed
        Whether to register the figure with pyplot, for `plt.show()`. If False, it needs no display and no closing.
    **options
        `names=` labels the channels of `cancel`, `predict`, `enhance` and `identify`, and `references=` the inputs of
        `cancel` and `identify`. `channels=` selects the channels of `cancel` to show. `fs=` sets a filter's sampling
        rate, so that its response is plotted in Hz.
        `steps=` and `level=` set the length and the interval coverage of the forecast drawn for `predict`.

    Returns
    -------
    matplotlib.figure.Figure
        A new figure.

    Raises
    ------
    WidrowError
        If the subject cannot be drawn, or does not accept one of the arguments.
    """
    for subject_class in type(subject).__mro__:
        if module_name := _PLOT_MODULES.get(f"{subject_class.__module__}.{subject_class.__qualname__}"):
            draw_figure = importlib.import_module(f"widrow.plots.{module_name}").draw_figure
            try:
                inspect.signature(draw_figure).bind(subject, *args, **options)
            except TypeError as error:
                raise WidrowError(f"plot of a {type(subject).__name__}: {error}; see help(widrow.plot)") from None
            return cast("Figure", draw_figure(subject, *args, managed=managed, **options))
    raise WidrowError(f"plot takes the result of a task, a filter or a trained network, not {type(subject).__name__}")

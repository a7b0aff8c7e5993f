"""`predict` and its result, `Prediction`."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widrow.labels import sort_by_time
from widrow.tasks.formatting import format_count, format_extent, make_labels
from widrow.tasks.prediction import ensemble
from widrow.tasks.prediction.forecasting import MAX_FORECAST_STEPS, compute_forecast
from widrow.tasks.prediction.mixing import LeakyIntegrator
from widrow.tasks.prediction.nonlinear import PredictorOptions, check_nonlinear_support
from widrow.tasks.signals import (
    SignalLayout,
    as_columns,
    compute_ratio_db,
    copy_as_double,
    forward_fill,
    require_samples,
)
from widrow.tasks.summaries import Result, as_finite_or_none
from widrow.validation import Array, validate_bool, validate_integer, validate_real, validate_sampling_rate

_MIN_SAMPLE_COUNT = 3
_MAX_TAP_COUNT = 512
_MAX_INTERVAL_PROBABILITY = 0.999
_SURPRISE_MEMORY_SAMPLES = 100
_SURPRISE_WARM_UP_SAMPLES = 20  # errors needed for a usable estimate of their RMS
_MIN_REPORTED_NONLINEAR_FRACTION = 0.01  # of the mixture weight
_BURN_IN_DIVISOR = 10  # the first tenth of the errors is excluded from the metrics


def predict(
    series: ArrayLike,
    ahead: int = 1,
    *,
    fs: float | None = None,
    taps: int | None = None,
    memory: float | None = None,
    nonlinear: bool | None = None,
    axis: int = 0,
) -> Prediction:
    """Predict each sample from those at least `ahead` samples earlier, selecting the model online.

    Parameters
    ----------
    series
        Real or complex, of shape (samples,) or (samples, channels); each channel is predicted from its own past.
        Non-finite samples are treated as gaps. A Series or DataFrame with a time index is sorted by it.
    ahead
        The prediction horizon in samples.
    fs
        The sampling rate in Hz, for the report and the plot.
    taps
        Fix the number of past samples used, up to 512.
    memory
        Fix the number of samples over which the series is approximately stationary; `math.inf` for no forgetting.
    nonlinear
        Whether a nonlinear predictor joins the linear ones, and makes the forecast. By default it does where it has
        predicted held-out past samples better.
    axis
        The time axis.

    Returns
    -------
    Prediction
        `.predicted` has the shape of the series, and `.forecast(steps)` extrapolates beyond its end.

    Examples
    --------
    >>> result = predict(np.sin(np.pi / 2 * np.arange(400)))
    >>> bool(np.allclose(result.forecast(4).values, [0, 1, 0, -1], atol=0.01))
    True
    """
    columns, layout = as_columns("series", sort_by_time(series, axis), axis)
    ahead = validate_integer("ahead", ahead, 1, require_samples("series", columns, _MIN_SAMPLE_COUNT) - 1)
    fs = validate_sampling_rate(fs)
    taps = None if taps is None else validate_integer("taps", taps, 1, _MAX_TAP_COUNT)
    if memory not in (None, math.inf):
        memory = validate_real("memory", memory, 2 * (taps or ensemble.MIN_DEFAULT_TAP_COUNT))
    values = copy_as_double(columns)
    options = PredictorOptions(taps, memory, None if nonlinear is None else validate_bool("nonlinear", nonlinear))
    if options.nonlinear:
        check_nonlinear_support(values, ahead, memory)
    predicted, channels = zip(*(ensemble.predict_channel(channel, ahead, options) for channel in values.T), strict=True)
    return Prediction(ahead, fs, values, np.column_stack(predicted), channels, options, layout)


@dataclass(frozen=True, repr=False, eq=False)
class Forecast:
    """The result of `Prediction.forecast`. Plot it with `widrow.plot`.

    Attributes
    ----------
    values
        The expected samples after the end of the series, in the same layout.
    lower, upper
        The prediction interval of each sample. For a complex series, it applies to the real and imaginary parts
        separately.
    level
        The probability that a sample falls between its bounds.
    """

    values: Array
    lower: Array
    upper: Array
    level: float
    _prediction: Prediction

    def __repr__(self) -> str:
        with np.printoptions(precision=4, threshold=8, edgeitems=3):
            return f"Forecast {self.values}\n  {self.level:.0%} from {self.lower}\n  up to {self.upper}"


@dataclass(frozen=True, repr=False, eq=False)
class Prediction(Result):
    """The result of `predict`. Print it for a summary, or plot it with `widrow.plot`.

    Signals have the shape of the series. Metrics are scalars for a 1-D series, and otherwise have one value per
    channel.

    Attributes
    ----------
    ahead
        The prediction horizon in samples.
    fs
        The sampling rate in Hz, or None if it is unknown.
    """

    ahead: int
    fs: float | None
    _series: Array
    _predicted: Array
    _channels: tuple[ensemble.ChannelSummary, ...]
    _options: PredictorOptions
    _layout: SignalLayout

    @property
    def predicted(self) -> Array:
        """Each sample as predicted from those at least `ahead` samples earlier; NaN where there are none."""
        return self._layout.restore_layout(self._predicted)

    @property
    def error(self) -> Array:
        """The series minus its prediction."""
        return self._layout.restore_layout(self._series - self._predicted)

    @functools.cached_property
    def surprise(self) -> Array:
        """Each error's magnitude divided by the running RMS of earlier errors: typically 1, and above 5 at a change."""
        errors = (np.abs(self._series - self._predicted) / [channel.scale for channel in self._channels]).T
        is_finite = ~np.isnan(errors)
        running_rms = np.sqrt(
            LeakyIntegrator(_SURPRISE_MEMORY_SAMPLES)(np.nan_to_num(errors) ** 2)
            / np.maximum(LeakyIntegrator(_SURPRISE_MEMORY_SAMPLES)(is_finite), 1e-300)
        )
        scores = np.zeros(errors.shape)
        scores[:, 1:] = errors[:, 1:] / np.maximum(running_rms[:, :-1], 1e-9)
        scores[is_finite.cumsum(axis=1) <= _SURPRISE_WARM_UP_SAMPLES] = 0
        scores = np.where(is_finite, scores, np.nan)
        return self._layout._replace(dtype=np.finfo(self._layout.dtype).dtype).restore_layout(scores.T)

    @property
    def gain_db(self) -> Any:
        """The reduction in squared error compared with repeating the last value, excluding the first tenth."""
        return self._layout.pack_channel_values([channel["gain_db"] for channel in self._channel_metrics])

    @property
    def taps(self) -> Any:
        """The tap count of the dominant predictor at the end; 0 if that predictor repeats the last value."""
        return self._layout.pack_channel_values([channel.taps for channel in self._channels])

    @property
    def memory(self) -> Any:
        """The memory of the dominant predictor at the end, in samples."""
        return self._layout.pack_channel_values([channel.memory for channel in self._channels])

    @property
    def nonlinear(self) -> Any:
        """Whether the dominant predictor at the end is the nonlinear one."""
        return self._layout.pack_channel_values([channel.is_nonlinear for channel in self._channels])

    def forecast(self, steps: int, level: float = 0.95) -> Forecast:
        """Forecast `steps` samples beyond the end, with intervals that include the uncertainty of the model.

        Parameters
        ----------
        steps
            The number of samples, up to 10,000.
        level
            The probability that each sample falls within its interval.

        Returns
        -------
        Forecast
            With `.values`, `.lower` and `.upper`.
        """
        steps = validate_integer("steps", steps, 1, MAX_FORECAST_STEPS)
        level = validate_real("level", level, 0, _MAX_INTERVAL_PROBABILITY, exclusive_minimum=True)
        with np.errstate(over="ignore"):  # growth may exceed the range of the dtype at a long horizon
            rows = np.stack(
                [compute_forecast(series, steps, level, *self._options) for series in self._series.T], axis=-1
            )
            values, lower, upper = map(self._layout._replace(pandas_template=None).restore_layout, rows)
        return Forecast(values, lower, upper, level, self)

    @functools.cached_property
    def _channel_metrics(self) -> list[dict[str, Any]]:
        channels = []
        signals = self._series.T, self._predicted.T, self._layout.to_columns(self.surprise).T
        for series, predicted, surprise, channel in zip(*signals, self._channels, strict=True):
            errors = (
                np.abs(series[self.ahead :] - [predicted[self.ahead :], forward_fill(series)[: -self.ahead]])
                / channel.scale
            )
            errors = errors[:, ~np.isnan(errors).any(axis=0)]
            model_mse, persistence_mse = np.mean(errors[:, errors.shape[1] // _BURN_IN_DIVISOR :] ** 2, axis=1)
            peak_index = int(np.nan_to_num(surprise).argmax())
            channels.append(
                {
                    "taps": channel.taps,
                    "memory": as_finite_or_none(channel.memory),
                    "nonlinear": channel.is_nonlinear,
                    "nonlinear_share": float(channel.nonlinear_weights.mean()),
                    "gain_db": compute_ratio_db(persistence_mse, model_mse),
                    "rms_error": channel.scale * math.sqrt(model_mse),
                    "rms_error_repeating": channel.scale * math.sqrt(persistence_mse),
                    "largest_surprise": float(np.nan_to_num(surprise[peak_index])),
                    "largest_surprise_at": peak_index,
                }
            )
        return channels

    @property
    def _title(self) -> str:
        return f"Predicted {format_extent(len(self._series), self.fs)}, {format_count(self.ahead, 'step')} ahead."

    def text(self, names: Sequence[str] = ()) -> str:
        """Return a summary of the selected settings and the results; `print` shows the same text.

        Parameters
        ----------
        names
            One name per channel; by default the channels are numbered from 1.
        """
        lines = [self._title]
        for channel in self.as_dict(names)["channels"]:
            gain_db, memory = channel["gain_db"], channel["memory"]
            memory_text = "no forgetting" if memory is None else f"a memory of {memory:,.0f} samples"
            predictor_text = (
                f"{format_count(channel['taps'], 'tap')} with {memory_text}" if channel["taps"] else "last value"
            )
            if channel["nonlinear"]:
                predictor_text = f"nonlinear, {format_count(channel['taps'], 'tap')}"
            lines += [
                f"  {channel['name']}: RMS error {channel['rms_error']:.4g}, "
                f"{abs(gain_db):.1f} dB {'worse' if gain_db < 0 else 'better'} than repeating the last value",
                f"    dominant predictor at the end: {predictor_text}; "
                f"largest surprise {channel['largest_surprise']:.3g}, at sample {channel['largest_surprise_at']:,}",
            ]
            if channel["nonlinear_share"] >= _MIN_REPORTED_NONLINEAR_FRACTION:
                lines.append(f"    the nonlinear predictor had {channel['nonlinear_share']:.0%} of the weight overall")
        return "\n".join(lines)

    def as_dict(self, names: Sequence[str] = ()) -> dict[str, Any]:
        """Return the summary as JSON-serialisable data. Non-finite values are None.

        Parameters
        ----------
        names
            One name per channel; by default the channels are numbered from 1.
        """
        named_metrics = zip(make_labels(names, len(self._channels)), self._channel_metrics, strict=True)
        channels = [{"name": name} | metrics for name, metrics in named_metrics]
        return {"samples": len(self._series), "fs": self.fs, "ahead": self.ahead, "channels": channels}

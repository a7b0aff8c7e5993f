"""`widrow predict`."""

from typing import Annotated

from cyclopts import Parameter

from widrow.cli.options import (
    DEFAULT_OPTIONS,
    OVERRIDES_GROUP,
    CommonOptions,
    Memory,
    PrimarySelectors,
    RecordingFile,
    Taps,
)


def predict(
    recording: RecordingFile,
    /,
    *,
    primary: PrimarySelectors = None,
    ahead: int = 1,
    forecast: int | None = None,
    level: float = 0.95,
    taps: Taps = None,
    memory: Memory = None,
    nonlinear: Annotated[bool | None, Parameter(group=OVERRIDES_GROUP, negative="--no-nonlinear")] = None,
    common_options: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Predict each sample from earlier ones, and forecast future samples.

    The output contains each channel, its prediction and its surprise (normalised error), followed by the forecast.

    widrow predict sunspots.csv --primary count --forecast 24 -o predicted.csv --plot predicted.png

    Parameters
    ----------
    primary
        The channels to predict: names, patterns or numbers. By default, all signals.
    ahead
        The prediction horizon, in samples.
    forecast
        The number of samples to forecast after the end of the recording.
    level
        The coverage probability of the forecast intervals.
    nonlinear
        Always or never use the nonlinear predictor. By default, it is used where it predicts past samples better.
    """
    from widrow.jobs.analysis import predict_file

    options = {"ahead": ahead, "taps": taps, "memory": memory, "nonlinear": nonlinear}
    common_options.run_task(predict_file, recording, primary, steps=forecast, level=level, **options)

"""`widrow identify`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from widrow.cli.options import (
    DEFAULT_OPTIONS,
    BooleanFlag,
    CommonOptions,
    Delay,
    PrimarySelectors,
    RecordingFile,
    ReferenceSelectors,
    Taps,
)


def identify(
    recording: RecordingFile,
    /,
    *,
    primary: PrimarySelectors = None,
    reference: ReferenceSelectors = None,
    poles: Annotated[int | Literal["auto"] | None, Parameter(show_choices=False)] = None,
    nonlinear: BooleanFlag = False,
    inverse: BooleanFlag = False,
    taps: Taps = None,
    delay: Delay = None,
    common_options: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Estimate a linear or nonlinear system from its input and its output.

    The output contains the impulse response, with a channel for each pair of input and output. For a nonlinear
    model, it is that of the linear part. --json gives the coefficients of every model.

    widrow identify microphone.wav --reference sweep.wav -o response.wav --plot response.png
    widrow identify rig.csv --reference drive --primary sensor --inverse -o inverse.csv
    widrow identify rig.csv --reference drive --primary sensor --poles auto --json

    Parameters
    ----------
    primary
        The system's outputs: names, patterns or numbers. By default, all signals that are not references.
    reference
        The system's inputs: channels, a file, or FILE:CHANNELS. May be repeated.
    poles
        Fit a stable pole-zero model with this number of poles, or "auto" to estimate the number.
    nonlinear
        Also try a static curve before or after the filter, and a memory polynomial; keep what validates best.
    inverse
        Also compute the delayed inverse, and write it instead of the response.
    delay
        The delay of the filter's first tap, in samples.
    """
    from widrow.jobs.analysis import identify_file

    options = {"poles": poles, "nonlinear": nonlinear, "taps": taps, "delay": delay}
    common_options.run_task(identify_file, recording, primary, reference=reference or (), inverse=inverse, **options)

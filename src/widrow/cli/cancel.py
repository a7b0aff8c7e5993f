"""`widrow cancel`."""

import io
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from cyclopts import CycloptsError, Group, Parameter

import widrow
from widrow.cli.options import (
    INPUT_GROUP,
    OUTPUT_GROUP,
    OUTPUT_PARAMETER,
    OVERRIDES_GROUP,
    BooleanFlag,
    Delay,
    ForceFlag,
    JsonFlag,
    Memory,
    PlotPath,
    PrimarySelectors,
    ReferenceSelectors,
    SamplingRate,
    Taps,
)
from widrow.cli.terminal import format_summary, print_message, print_result, show_progress_bar
from widrow.errors import WidrowError

if TYPE_CHECKING:
    from widrow.filters.base import Filter
    from widrow.jobs.cancel import CancelRequest
    from widrow.jobs.outputs import JobSummary, OutputFiles
    from widrow.tasks.cancellation.mains import HumOption

_SIGNAL_GROUP = Group("Signal of interest", sort_key=1.5)
_BATCH_GROUP = Group("Batch processing", sort_key=10)
_STDIO_PATH = Path("-")

# Each method's class, and the flag that sets its adaptation rate.
_METHODS = {
    "lms": ("LMS", "mu"),
    "nlms": ("NLMS", "mu"),
    "rls": ("RLS", "forgetting"),
    "proportionate-nlms": ("ProportionateNLMS", "mu"),
    "affine-projection": ("AffineProjection", "mu"),
    "gngd": ("GNGD", "mu"),
    "lattice-rls": ("LatticeRLS", "forgetting"),
    "kalman": ("Kalman", None),
    "frequency-domain-lms": ("FrequencyDomainLMS", "mu"),
    "frequency-domain-kalman": ("FrequencyDomainKalman", None),
    "volterra": ("Volterra", "forgetting"),
    "kernel-rls": ("KernelRLS", "forgetting"),
}


def cancel(
    recording: Annotated[Path, Parameter(allow_leading_hyphen=True)],
    /,
    *additional_recordings: Path,
    primary: PrimarySelectors = None,
    reference: ReferenceSelectors = None,
    hum: Annotated[str | None, Parameter(group=INPUT_GROUP)] = None,
    events: Annotated[str | None, Parameter(group=INPUT_GROUP)] = None,
    paired: Annotated[BooleanFlag, Parameter(group=INPUT_GROUP)] = False,
    crosstalk: Annotated[BooleanFlag, Parameter(group=INPUT_GROUP)] = False,
    suppress_residual: Annotated[BooleanFlag, Parameter(group=INPUT_GROUP)] = False,
    fs: SamplingRate = None,
    channels: Annotated[int | None, Parameter(group=INPUT_GROUP)] = None,
    output: Annotated[
        str | None, OUTPUT_PARAMETER, Parameter(allow_leading_hyphen=True)
    ] = None,  # a Path drops a trailing /
    plot: PlotPath = None,
    report: Annotated[Path | None, Parameter(group=OUTPUT_GROUP)] = None,
    sample_format: Annotated[str | None, Parameter(group=OUTPUT_GROUP)] = None,
    json: JsonFlag = False,
    force: ForceFlag = False,
    fit_range: Annotated[str | None, Parameter(group=_SIGNAL_GROUP)] = None,
    fit_file: Annotated[Path | None, Parameter(group=_SIGNAL_GROUP)] = None,
    common_trend: Annotated[BooleanFlag, Parameter(group=_SIGNAL_GROUP)] = False,
    signal_leakage: Annotated[bool | None, Parameter(group=_SIGNAL_GROUP, negative="--no-signal-leakage")] = None,
    jobs: Annotated[int | None, Parameter(group=_BATCH_GROUP)] = None,
    scheduler: Annotated[str | None, Parameter(group=_BATCH_GROUP)] = None,
    live: Annotated[BooleanFlag, Parameter(group=OVERRIDES_GROUP)] = False,
    nonlinear: Annotated[bool | None, Parameter(group=OVERRIDES_GROUP, negative="--no-nonlinear")] = None,
    taps: Taps = None,
    delay: Delay = None,
    memory: Memory = None,
    method: Annotated[str | None, Parameter(group=OVERRIDES_GROUP)] = None,
    mu: Annotated[float | None, Parameter(group=OVERRIDES_GROUP)] = None,
    forgetting: Annotated[float | None, Parameter(group=OVERRIDES_GROUP)] = None,
) -> None:
    """Remove interference or mains hum from a recording. Parameters are selected automatically.

    widrow cancel leads.csv --reference "chest*" -o cleaned.csv --plot cleaned.png
    widrow cancel microphone.wav --reference loudspeaker.wav -o cleaned.wav
    widrow cancel ecg.csv --hum auto -o cleaned.csv
    widrow cancel abdomen.csv --events auto -o cleaned.csv
    widrow cancel host.wav guest.wav --crosstalk -o cleaned/
    widrow cancel night/*.edf --reference ECG -o cleaned/

    Parameters
    ----------
    recording
        A file of any format that `widrow info` reads; or - to clean raw PCM, live, in a pipe.
    additional_recordings
        Additional recordings to clean with the same options.
    primary
        The channels to clean: as in abdomen, "lead*" or 1-5,8. By default, all signals that are not references.
    reference
        The signals that measure the interference: channels, a file, or FILE:CHANNELS. May be repeated.
    hum
        Remove mains hum and its harmonics: 50, 60, auto, or any frequencies in Hz, as in 16.7,50.
    events
        Remove interference that repeats: auto for a heartbeat, a trigger channel, or a file of times in seconds.
    paired
        Clean the first primary with the first reference only, and so on.
    crosstalk
        Remove each recording, or each channel of one recording, from all the others.
    suppress_residual
        For calls: also attenuate the echo that a linear filter leaves.
    fit_range
        Fit only these times in seconds, as in 0:60,120:180, and clean the whole recording.
    fit_file
        Fit this other recording of the same channels, such as a baseline.
    common_trend
        Also remove a slow trend that both signals have.
    signal_leakage
        Whether the references contain the signal of interest too. By default this is detected.
    nonlinear
        Whether the path clips or distorts the references, or has IQ imbalance. By default this is detected.
    channels
        The channel count of raw PCM.
    output
        The output file for all channels, with the primaries cleaned. For several recordings, a directory.
    report
        Write the summary, plots, settings and, for audio, players to this .html file.
    sample_format
        u8, s16, s24, s32, f32 or f64. Defaults to the input's format for an audio file, and to s16 for raw PCM.
    jobs
        The number of recordings to clean in parallel. By default, one per CPU core.
    scheduler
        Run on the Dask cluster at this address. Its workers must have access to the same files.
    live
        Process causally, without using future samples.
    delay
        The delay of the filter's first tap, in samples; negative if the reference lags the primary.
    method
        Run this filter instead, with --taps:
        lms, nlms, proportionate-nlms, affine-projection, gngd, frequency-domain-lms,
        rls, lattice-rls, kalman, frequency-domain-kalman, volterra or kernel-rls.
    mu
        The step size of an LMS method.
    forgetting
        The forgetting factor of an RLS method.
    """
    from widrow.jobs.cancel import CancelRequest, cancel_file
    from widrow.jobs.outputs import OutputFiles
    from widrow.tasks.cancellation.fit_mask import TimeRanges
    from widrow.tasks.cancellation.options import CancelOptions

    custom_filter = _build_filter(method, taps, mu=mu, forgetting=forgetting)
    options = CancelOptions(
        fs=fs,
        hum=_parse_hum(hum),
        events=events,
        taps=None if custom_filter else taps,
        delay=delay,
        memory=memory,
        method=custom_filter,
        live=live,
        signal_leakage=signal_leakage,
        nonlinear=nonlinear,
        fit_mask=None if fit_range is None else TimeRanges.from_text(fit_range),
        common_trend=common_trend,
        paired=paired,
        crosstalk=crosstalk,
        suppress_residual=suppress_residual,
    )
    request = CancelRequest(primary or (), reference or (), options, sample_format, fit_file and fit_file.absolute())
    output_path = None if output is None else Path(output)
    outputs = OutputFiles(output_path, plot, report, force)
    is_directory_output = output_path is not None and (output_path.is_dir() or str(output).endswith(("/", os.sep)))
    if recording != _STDIO_PATH and (output_path == _STDIO_PATH or channels is not None):
        raise WidrowError("-o - and --channels are for raw PCM from standard input; pass - as the recording too")
    if additional_recordings or is_directory_output or scheduler:
        output_directory = output_path if is_directory_output or (output_path and not output_path.suffix) else None
        summary = _run_batch([recording, *additional_recordings], request, output_directory, outputs, jobs, scheduler)
        print_result(format_summary(summary, json))
        if failed_count := summary.data["failed"]:
            raise WidrowError(
                f"{failed_count} of {len(summary.data['files'])} recordings failed; fix the errors, and run again"
            )
    elif recording == _STDIO_PATH:
        print_message(format_summary(_run_stream(request, outputs, channels), json))
    else:
        with show_progress_bar() as progress:
            summary = cancel_file(recording, request, outputs, progress)
        print_result(format_summary(summary, json))
        if not output:
            print_message("The cleaned recording was not saved; use -o to specify an output file.")


def _run_batch(
    recordings: list[Path],
    request: CancelRequest,
    output_directory: Path | None,
    outputs: OutputFiles,
    job_count: int | None,
    scheduler_address: str | None,
) -> JobSummary:
    from widrow.jobs.batch import cancel_batch

    if len(recordings) > 1 and not output_directory:
        raise CycloptsError(
            msg=f"{recordings[1]} is unexpected; join lists with commas, and quote patterns. "
            "For several recordings, set -o to a directory, as in cleaned/"
        )
    if not output_directory or _STDIO_PATH in recordings or outputs.plot:
        raise WidrowError("a batch reads files and writes to a directory; use -o DIRECTORY/, and omit - and --plot")
    with show_progress_bar() as progress:
        return cancel_batch(
            recordings,
            request,
            output_directory,
            report_path=outputs.report,
            force=outputs.force,
            job_count=job_count,
            scheduler_address=scheduler_address,
            progress=progress,
        )


def _run_stream(request: CancelRequest, outputs: OutputFiles, channel_count: int | None) -> JobSummary:
    from widrow.jobs.stream import cancel_stream

    if outputs.output not in (None, _STDIO_PATH) or outputs.plot or outputs.report:
        raise WidrowError(
            "raw PCM is written to standard output; omit -o, --plot and --report, or save it to a file first"
        )
    if sys.stdin.isatty() or sys.stdout.isatty():
        raise WidrowError(
            "- requires raw PCM on standard input and output, not a terminal; use pipes, or specify a file"
        )
    return cancel_stream(cast(io.BufferedIOBase, sys.stdin.buffer), sys.stdout.buffer, channel_count, request)


def _parse_hum(text: str | None) -> HumOption:
    if text is None:
        return None
    if text.lower() == "auto":
        return "auto"
    try:
        frequencies = [float(part.strip().removesuffix("hz")) for part in text.lower().split(",")]
    except ValueError:
        raise WidrowError(
            f"--hum must be frequencies in Hz, such as 50 or 60 or 16.7,50, or auto, got {text!r}"
        ) from None
    return frequencies if len(frequencies) > 1 else frequencies[0]


def _build_filter(method: str | None, taps: int | None, **rate_options: float | None) -> Filter | None:
    """Return the filter that `--method` selects, or None if `method` is None."""
    filter_options: dict[str, Any] = {name: value for name, value in rate_options.items() if value is not None}
    if method is not None and method.lower() not in _METHODS:
        raise WidrowError(f"--method must be one of {', '.join(_METHODS)}, got {method!r}")
    class_name, rate_flag = _METHODS[method.lower()] if method else ("", None)
    if invalid_flags := [flag for flag in filter_options if flag != rate_flag]:
        valid_methods = [method_name for method_name, (_, flag) in _METHODS.items() if flag == invalid_flags[0]]
        raise WidrowError(f"--{invalid_flags[0]} requires --method {' or '.join(valid_methods)}")
    if not method:
        return None
    if taps is None:
        raise WidrowError(f"--method {method} requires --taps; omit both to select the filter length automatically")
    if class_name == "LMS" and not filter_options:
        raise WidrowError("--method lms requires --mu; --method nlms normalises the step size automatically")
    return cast("Filter", getattr(widrow, class_name)(taps, **filter_options))

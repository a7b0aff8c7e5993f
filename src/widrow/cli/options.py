"""The flags that commands share. A command's docstring explains those that have no help here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter

from widrow.cli.terminal import format_summary, print_result, show_progress_bar

if TYPE_CHECKING:
    from widrow.jobs.outputs import JobSummary

INPUT_GROUP = Group("Input", sort_key=0)
OUTPUT_GROUP = Group("Output", sort_key=1)
OVERRIDES_GROUP = Group("Overrides", sort_key=2)

type BooleanFlag = Annotated[bool, Parameter(show_default=False)]
type SelectorList = Annotated[list[str] | None, Parameter(json_list=False)]

type RecordingFile = Annotated[
    Path, Parameter(help="A text table, or audio, EDF, BDF, MATLAB, NumPy, WFDB, SigMF or raw IQ.")
]
type PrimarySelectors = Annotated[SelectorList, Parameter(alias="-p", group=INPUT_GROUP)]
type ReferenceSelectors = Annotated[SelectorList, Parameter(alias="-r", group=INPUT_GROUP)]
type SamplingRate = Annotated[
    float | None, Parameter(group=INPUT_GROUP, help="The sampling rate in Hz; overrides the recording's rate.")
]

OUTPUT_PARAMETER = Parameter(alias="-o", group=OUTPUT_GROUP)
type OutputPath = Annotated[Path | None, OUTPUT_PARAMETER]
type PlotPath = Annotated[
    Path | None, Parameter(group=OUTPUT_GROUP, help="Plot the result to this .png, .svg or .pdf file.")
]
type JsonFlag = Annotated[BooleanFlag, Parameter(group=OUTPUT_GROUP, help="Print the summary as JSON.")]
type ForceFlag = Annotated[BooleanFlag, Parameter(group=OUTPUT_GROUP, help="Overwrite existing files.")]

type Taps = Annotated[int | None, Parameter(group=OVERRIDES_GROUP, help="The filter's length, in samples.")]
type Delay = Annotated[int | None, Parameter(group=OVERRIDES_GROUP)]
type Memory = Annotated[
    float | None,
    Parameter(
        group=OVERRIDES_GROUP, help="The filter's tracking time constant, in samples; inf for a time-invariant filter."
    ),
]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CommonOptions:
    """The flags of every task that loads the entire recording into memory."""

    fs: SamplingRate = None
    output: Annotated[OutputPath, Parameter(help="Write the result to this file, in the format of its suffix.")] = None
    plot: PlotPath = None
    json: JsonFlag = False
    force: ForceFlag = False

    def run_task(
        self, task: Callable[..., JobSummary], recording: Path, primary: list[str] | None, **options: Any
    ) -> None:
        """Run one of the functions of `widrow.jobs.analysis`, and print its summary."""
        from widrow.jobs.analysis import AnalysisJob
        from widrow.jobs.outputs import OutputFiles

        with show_progress_bar() as progress:
            job = AnalysisJob(
                recording, primary or (), self.fs, OutputFiles(self.output, self.plot, force=self.force), progress
            )
            with job.exit_stack:
                summary = task(job, **options)
        print_result(format_summary(summary, self.json))


DEFAULT_OPTIONS = CommonOptions()

"""A job's outputs: files, written all or none, and a summary."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from widrow.io.atomic import check_output, write_all_atomically
from widrow.io.formats import get_recording_paths
from widrow.jobs.flags import format_note
from widrow.plots.figures import check_image_path
from widrow.plots.report import check_report_path

# Up to this total input size, a job is fast enough to rerun to check whether an existing output would change.
_MAX_RERUN_INPUT_BYTES = 2**22


class JobSummary(NamedTuple):
    """The summary of a job, as text and as data for `--json`."""

    text: str
    data: dict[str, Any]


@dataclass(frozen=True)
class OutputFiles:
    """The paths of the requested output files."""

    output: Path | None = None
    plot: Path | None = None
    report: Path | None = None
    force: bool = False

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.output, self.plot, self.report) if path]

    def check_writable(self, inputs: Iterable[Path], *, slow: bool = False) -> None:
        """Raise `WidrowError` before the job runs if an output is unwritable.

        A `slow` job is never rerun only to compare its result with an existing output.
        """
        input_files = _list_input_files(inputs)
        can_rerun = (
            not slow and sum(path.stat().st_size for path in input_files if path.exists()) <= _MAX_RERUN_INPUT_BYTES
        )
        for path in self.paths:
            check_output(path, input_files, force=self.force or can_rerun)
        if self.plot:
            check_image_path(self.plot)
        if self.report:
            check_report_path(self.report)

    @contextlib.contextmanager
    def write_atomically(self, inputs: Iterable[Path]) -> Iterator[OutputFiles]:
        """Yield temporary paths for the outputs, and rename the files if the `with` block exits without an error."""
        with write_all_atomically(self.paths, force=self.force, inputs=_list_input_files(inputs)) as temporary_paths:
            output, plot, report = (
                path and temporary_paths[self.paths.index(path)] for path in (self.output, self.plot, self.report)
            )
            yield OutputFiles(output, plot, report)

    def build_summary(self, text: str, data: dict[str, Any], notes: Sequence[str] = ()) -> JobSummary:
        """Return a result's summary, extended with the job's `notes` and the paths written."""
        notes = [format_note(note) for note in notes]
        written_paths = list(map(str, self.paths))
        lines = [text, *notes]
        if written_paths:
            lines.append(f"Wrote {' and '.join(written_paths)}.")
        return JobSummary(
            "\n".join(lines), data | {"notes": [*data.get("notes", ()), *notes], "written": written_paths}
        )


def _list_input_files(inputs: Iterable[Path]) -> list[Path]:
    """Return all files of the recordings at `inputs`, including the companion files of multi-file formats."""
    return list({file_path for path in inputs for file_path in get_recording_paths(path)})

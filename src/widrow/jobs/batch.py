"""Resumable cancellation of many recordings into an output directory."""

import contextlib
import copy
import hashlib
import itertools
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from widrow.cpu import get_available_cpu_count
from widrow.errors import WidrowError
from widrow.io import format1
from widrow.io.atomic import check_output, remove_temporary_files, write_atomically
from widrow.io.formats import get_output_name, get_recording_paths
from widrow.io.reader import ProgressCallback, ignore_progress
from widrow.jobs.cancel import CancelRequest, cancel_file
from widrow.jobs.events import parse_event_file
from widrow.jobs.executors import map_in_processes, map_on_cluster
from widrow.jobs.outputs import JobSummary, OutputFiles
from widrow.jobs.selection import parse_reference_file
from widrow.plots.report import check_report_path, write_report
from widrow.validation import validate_integer

_COMPLETION_RECORD_DIRECTORY = ".widrow"
_MAX_JOB_COUNT = 1024
_METHOD_OPTIONS = ("taps", "mu", "forgetting")  # those that the command line can set


class BatchJob(NamedTuple):
    """The work for one recording, as sent to a worker."""

    recording: Path
    output: Path
    request: CancelRequest
    force: bool

    @property
    def completion_record_path(self) -> Path:
        """The path of the completion record, which identifies the inputs and options that produced the output."""
        return self.output.parent / _COMPLETION_RECORD_DIRECTORY / self.output.name

    def describe_inputs(self) -> list[Any]:
        """Return the name, size and modification time of each input file, and the channel selectors."""
        request = self.request
        files = [file for selector in self.request.reference if (file := parse_reference_file(selector))]
        files += filter(None, [parse_event_file(request.options.get("events"))])
        paths = [
            file_path
            for path in (self.recording, *(file.path for file in files), *filter(None, [request.fit_file]))
            for file_path in get_recording_paths(path)
        ]
        file_stats = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()]
        references = [
            file.channels if (file := parse_reference_file(selector)) else selector for selector in request.reference
        ]
        return [file_stats, list(request.primary), references]

    def compute_key(self) -> str:
        """Hash the inputs and the options that differ from their defaults, so that a new option changes no key."""
        options = self.request.get_specified_options()
        if method := self.request.options.get("method"):
            options["method"] = [type(method).__name__, *(getattr(method, name, None) for name in _METHOD_OPTIONS)]
        description = [self.describe_inputs(), sorted(options.items()), self.request.sample_format]
        return hashlib.sha256(json.dumps(description).encode()).hexdigest()

    def matches_record(self, record: dict[str, Any]) -> bool:
        """Return whether a completion record, of any release, is for these inputs and options."""
        if "version" in record:
            return bool(record["key"] == self.compute_key())
        options: dict[str, Any] = dict(self.request.options)
        if method := self.request.options.get("method"):
            options["method"] = type(method).__name__, method._export_state().params
        return bool(
            record["key"] == format1.compute_batch_key(self.describe_inputs(), options, self.request.sample_format)
        )


class BatchOutcome(NamedTuple):
    """The outcome for one recording."""

    status: Literal["done", "skipped", "failed"]
    summary: dict[str, Any] | None = None
    error_message: str = ""

    @property
    def detail_text(self) -> str:
        """The error message, or the range of dB removed followed by the notes."""
        if not self.summary:
            return self.error_message
        removed_levels_db = sorted(channel["removed_db"] for channel in self.summary["channels"])
        range_text = " to ".join(
            dict.fromkeys(f"{level_db:.1f}" for level_db in (removed_levels_db[0], removed_levels_db[-1]))
        )
        return " ".join([f"{range_text} dB removed.", *self.summary["notes"]])


def cancel_batch(
    recordings: Sequence[Path],
    request: CancelRequest,
    output_directory: Path,
    *,
    report_path: Path | None = None,
    force: bool = False,
    job_count: int | None = None,
    scheduler_address: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> JobSummary:
    """Clean each recording into `output_directory`, skipping completed ones. A failure does not stop the others."""
    request.validate()
    process_count = (
        get_available_cpu_count() if job_count is None else validate_integer("--jobs", job_count, 1, _MAX_JOB_COUNT)
    )
    if scheduler_address:  # a worker may have a different working directory
        request = copy.replace(
            request, reference=[_make_reference_absolute(selector) for selector in request.reference]
        )
        if parse_event_file(events := request.options.get("events")):
            request = copy.replace(request, options=request.options | {"events": _make_reference_absolute(str(events))})
    jobs_by_recording = _plan_jobs(list(dict.fromkeys(recordings)), request, output_directory, force)
    output_directory.mkdir(parents=True, exist_ok=True)
    if report_path:
        check_report_path(report_path)
        check_output(report_path, itertools.chain(*map(get_recording_paths, recordings)), force=force)
    outcomes = {job.output: outcome for job in jobs_by_recording.values() if (outcome := _find_completed_outcome(job))}
    if pending_jobs := [job for job in jobs_by_recording.values() if job.output not in outcomes]:
        results = (
            map_on_cluster(_run_job, pending_jobs, scheduler_address)
            if scheduler_address
            else map_in_processes(_run_job, pending_jobs, process_count)
        )
        try:
            with contextlib.closing(results):
                progress("Cancelling", len(outcomes) / len(jobs_by_recording))
                for job, outcome in results:
                    outcomes[job.output] = _verify_outcome(job, outcome)
                    progress("Cancelling", len(outcomes) / len(jobs_by_recording))
        finally:
            remove_temporary_files(path for job in pending_jobs for path in (job.output, job.completion_record_path))
    summary = _build_summary({path: outcomes[job.output] for path, job in jobs_by_recording.items()}, output_directory)
    if report_path:
        with write_atomically(report_path, force=force) as temporary_path:
            write_report(temporary_path, f"{len(jobs_by_recording)} recordings", summary.text, request.get_settings())
    return summary


def _build_summary(outcomes: dict[Path, BatchOutcome], output_directory: Path) -> JobSummary:
    path_width = max(len(str(path)) for path in outcomes)
    status_counts = Counter(outcome.status for outcome in outcomes.values())
    rows = [
        f"{path!s:{path_width}}  {outcome.status:7}  {outcome.detail_text}".rstrip()
        for path, outcome in outcomes.items()
    ]
    totals_text = (
        f"{status_counts['done']} done, {status_counts['skipped']} skipped as already complete, "
        f"{status_counts['failed']} failed"
    )
    files = [
        {"recording": str(path), "status": outcome.status, "summary": outcome.summary, "problem": outcome.error_message}
        for path, outcome in outcomes.items()
    ]
    text = "\n".join([*rows, f"{totals_text}; the outputs are in {output_directory}."])
    return JobSummary(text, {"files": files, "failed": status_counts["failed"]})


def _plan_jobs(
    recordings: list[Path], request: CancelRequest, output_directory: Path, force: bool
) -> dict[Path, BatchJob]:
    """Return the job for each recording.

    An output keeps its input's name and its path below the inputs' common parent.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise WidrowError(f"{output_directory} is a file; for several recordings, -o must be a directory")
    paths = [Path(os.path.abspath(path)) for path in recordings]  # noqa: PTH100 (do not resolve symlinks)
    common_parent = os.path.commonpath([path.parent for path in paths if path.exists()] or [paths[0].parent])
    resolved_inputs = {file.resolve() for path in paths for file in get_recording_paths(path)}
    jobs_by_recording = {}
    recordings_by_output = dict[Path, Path]()
    for recording, path in zip(recordings, paths, strict=True):
        output = (
            output_directory.absolute()
            / (path.parent.relative_to(common_parent) if path.is_relative_to(common_parent) else "")
            / get_output_name(path)
        )
        # A WFDB header's signal file could be another input, or belong to one.
        if output.resolve() in resolved_inputs or (
            output.suffix == ".hea" and output.with_suffix(".dat").resolve() in resolved_inputs
        ):
            raise WidrowError(f"{output} is an input, and is never overwritten; set -o to another directory")
        if recordings_by_output.setdefault(output, recording) != recording:
            raise WidrowError(
                f"{recordings_by_output[output]} and {recording} would both be written to {output.name}; omit one"
            )
        jobs_by_recording[recording] = BatchJob(path, output, request.add_other_tracks(path, paths), force)
    return jobs_by_recording


def _make_reference_absolute(selector: str) -> str:
    """Return `selector` with an absolute path if it names a file, and otherwise unchanged."""
    return str(Path.cwd() / selector) if parse_reference_file(selector) else selector


def _find_completed_outcome(job: BatchJob) -> BatchOutcome | None:
    """Return "skipped" if an earlier run completed `job`, "failed" if its output has changed since, or else None."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(job.completion_record_path.read_bytes())
        if not job.force and job.output.is_file() and job.matches_record(record):
            for name, fingerprint in record.get("outputs", {}).items():  # release 0.1.0 stored none
                if not _matches_fingerprint(job.output.parent / name, fingerprint):
                    message = f"the output {name} was truncated, changed or deleted; to redo it, delete its files"
                    return BatchOutcome("failed", None, message)
            return BatchOutcome("skipped", record["summary"])
    return None


def _verify_outcome(job: BatchJob, outcome: BatchOutcome | None) -> BatchOutcome:
    """Return a worker's `outcome`, or a failure if the worker died or its output is not visible to this process."""
    if outcome is None:
        return BatchOutcome("failed", None, "the worker process terminated, possibly out of memory")
    stored_outcome = _find_completed_outcome(job._replace(force=False))
    if outcome.status == "done" and not (stored_outcome and stored_outcome.status == "skipped"):
        message = f"{job.output} is missing or incomplete here; every worker must share the output directory"
        return BatchOutcome("failed", None, message)
    return outcome


def _run_job(job: BatchJob) -> BatchOutcome:
    if outcome := _find_completed_outcome(job):  # completed by a worker that terminated before reporting
        return outcome._replace(status="done") if outcome.status == "skipped" else outcome
    try:
        job.completion_record_path.parent.mkdir(parents=True, exist_ok=True)
        key = job.compute_key()
        summary = cancel_file(job.recording, job.request, OutputFiles(job.output, force=job.force)).data
        outputs = {path.name: _compute_fingerprint(path) for path in get_recording_paths(job.output)}
        with write_atomically(job.completion_record_path) as temporary_path:
            temporary_path.write_text(json.dumps({"version": 2, "key": key, "summary": summary, "outputs": outputs}))
    except Exception as error:
        return BatchOutcome("failed", None, str(error) if isinstance(error, WidrowError | OSError) else repr(error))
    return BatchOutcome("done", summary)


def _compute_fingerprint(path: Path) -> list[int | str]:
    """Return the size, modification time and SHA-256 digest of a file."""
    with path.open("rb") as file:
        return [path.stat().st_size, path.stat().st_mtime_ns, hashlib.file_digest(file, "sha256").hexdigest()]


def _matches_fingerprint(path: Path, fingerprint: list[int | str]) -> bool:
    size, modification_time, digest = fingerprint
    if not path.is_file() or path.stat().st_size != size:
        return False
    return path.stat().st_mtime_ns == modification_time or _compute_fingerprint(path)[2] == digest

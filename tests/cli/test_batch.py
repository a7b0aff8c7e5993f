"""Batch cancellation in real processes: locally, and on a Dask cluster on the loopback interface."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import widrow
from widrow.cli import main
from widrow.io.atomic import remove_temporary_files, write_atomically
from widrow.jobs import batch
from widrow.jobs.executors import map_in_processes

NLMS_ARGUMENTS = ["--reference", "noise", "--method", "nlms", "--taps", "4", "--mu", "0.1"]


@pytest.fixture
def recording_paths(tmp_path, monkeypatch, rng):
    monkeypatch.chdir(tmp_path)
    paths = [f"recordings/{subject}/{hour}.npz" for subject in "ab" for hour in range(3)]
    for recording_path in paths:
        Path(recording_path).parent.mkdir(parents=True, exist_ok=True)
        noise = rng.standard_normal(2000)
        np.savez(recording_path, lead=noise / 2, noise=noise)
    return paths


def read_statuses(capsys):
    return [entry["status"] for entry in json.loads(capsys.readouterr().out)["files"]]


def assert_cleaned(paths):
    for recording_path in paths:
        assert np.abs(np.load(recording_path.replace("recordings", "cleaned"))["lead"][1500:]).max() < 1e-3
    assert not list(Path("cleaned").rglob(".widrow-*"))


def test_batch_cancel_continues_after_failure_and_skips_completed_files(recording_paths, capsys):
    argv = ["cancel", "recordings/*/*.npz", *NLMS_ARGUMENTS, "-o", "cleaned", "--jobs", "2"]
    original_bytes = Path(recording_paths[1]).read_bytes()
    Path(recording_paths[1]).write_text("damaged")
    assert main(argv) == 1
    captured = capsys.readouterr()
    assert "recordings/a/1.npz  failed" in captured.out
    assert "5 done, 0 skipped as already complete, 1 failed" in captured.out
    Path(recording_paths[1]).write_bytes(original_bytes)
    assert main([*argv, "--json"]) == 0
    assert read_statuses(capsys) == ["skipped", "done"] + ["skipped"] * 4
    assert_cleaned(recording_paths)
    assert main([*argv, "--json"]) == 0
    assert read_statuses(capsys) == ["skipped"] * 6
    # Different options neither match the completion record nor overwrite the output.
    assert main(["cancel", recording_paths[0], *NLMS_ARGUMENTS[:-1], "0.2", "-o", "cleaned/a"]) == 1
    assert "add --force" in capsys.readouterr().out


@pytest.fixture
def run_batch_in_process(monkeypatch, capsys):
    """Return a function that runs a batch without worker processes, and returns the entry for each file."""
    monkeypatch.setattr(batch, "map_in_processes", lambda function, jobs, _: ((job, function(job)) for job in jobs))

    def run_batch(paths):
        main(["cancel", *paths, *NLMS_ARGUMENTS, "-o", "cleaned/", "--json"])
        return json.loads(capsys.readouterr().out)["files"]

    return run_batch


def test_batch_reports_changed_output_and_redoes_missing_output(recording_paths, run_batch_in_process):
    run_batch_in_process(recording_paths)
    truncated, replaced, deleted, touched = (
        Path(path.replace("recordings", "cleaned")) for path in recording_paths[:4]
    )
    os.truncate(truncated, 100)
    replaced.write_bytes(deleted.read_bytes())
    deleted.unlink()
    for path in (replaced, touched):
        os.utime(path, (1, 1))
    entries = run_batch_in_process(recording_paths)
    assert [entry["status"] for entry in entries] == ["failed", "failed", "done", "skipped", "skipped", "skipped"]
    assert "0.npz was truncated" in entries[0]["problem"] and truncated.stat().st_size == 100


def test_batch_reports_output_that_only_the_worker_can_see(recording_paths, run_batch_in_process, monkeypatch):
    def run_on_other_disk(function, jobs, _):
        return ((job, function(job._replace(output=Path("other_disk", job.output.name)))) for job in jobs)

    monkeypatch.setattr(batch, "map_in_processes", run_on_other_disk)
    (entry,) = run_batch_in_process(recording_paths[:1])
    assert entry["status"] == "failed" and "must share the output directory" in entry["problem"]


def test_temporary_files_of_a_killed_writer_are_removed(tmp_path):
    writers = [write_atomically(tmp_path / name) for name in ("killed.edf", "running.edf")]
    directories = [writer.__enter__().parent for writer in writers]
    remove_temporary_files([tmp_path / "killed.edf"])
    assert [directory.exists() for directory in directories] == [False, True]


WRITE_UNTIL_TERMINATED = """
import time
from widrow.io.atomic import write_atomically
with write_atomically("out.csv") as path:
    path.touch()
    print("writing", flush=True)
    time.sleep(600)
"""


def test_workers_clean_up_and_exit_when_parent_is_killed(tmp_path):
    items = [WRITE_UNTIL_TERMINATED, "pass"]  # one worker is busy, and the other is idle
    code = f"from widrow.jobs.executors import map_in_processes; list(map_in_processes(exec, {items!r}, 2))"
    with subprocess.Popen([sys.executable, "-c", code], cwd=tmp_path, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"writing\n"
        parent.kill()
        parent.communicate(timeout=60)  # the pipe closes when the last worker has exited
    assert not list(tmp_path.iterdir())


def test_batch_cancel_rejects_output_path_equal_to_input(recording_paths, capsys):
    assert main(["cancel", *recording_paths, *NLMS_ARGUMENTS, "-o", "recordings", "--force"]) == 1
    assert "is an input" in capsys.readouterr().err


def test_map_in_processes_isolates_item_that_crashes_worker():
    expressions = ["1", "__import__('os')._exit(1)", "3", "4"]
    assert dict(map_in_processes(eval, expressions, 2)) == dict(zip(expressions, [1, None, 3, 4], strict=True))


@pytest.fixture(scope="module")
def dask_client():
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None, "processes": False}
    with distributed.LocalCluster(n_workers=0, **options) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.fixture
def start_worker(dask_client, tmp_path):
    workers = []

    def start_worker_process():
        command = [sys.executable, "-m", "distributed.cli.dask_worker", dask_client.scheduler.address]
        flags = "--host 127.0.0.1 --nthreads 1 --no-nanny --no-dashboard --dashboard-address 127.0.0.1:0"
        workers.append(subprocess.Popen([*command, *flags.split()], cwd=tmp_path.parent, stderr=subprocess.DEVNULL))
        dask_client.wait_for_workers(len(workers), timeout=60)
        return workers[-1]

    yield start_worker_process
    for worker in workers:
        worker.kill()
        worker.wait()


def test_cluster_jobs_complete_after_worker_is_killed(recording_paths, dask_client, start_worker, capsys, rng):
    dask_array = pytest.importorskip("dask.array")
    batch_crash_worker = start_worker()
    start_worker()
    fit_crash_worker = start_worker()

    def install_crashing_writer(pid):
        if os.getpid() == pid:
            from widrow.io import npy

            npy.write_blocks = lambda path, *_: (path.touch(), os.kill(pid, signal.SIGKILL))

    dask_client.run(install_crashing_writer, batch_crash_worker.pid)
    assert (
        main(
            [
                "cancel",
                *recording_paths,
                *NLMS_ARGUMENTS,
                "-o",
                "cleaned/",
                "--json",
                "--scheduler",
                dask_client.scheduler.address,
            ]
        )
        == 0
    )
    assert batch_crash_worker.wait(10) == -signal.SIGKILL
    assert read_statuses(capsys) == ["done"] * 6
    assert_cleaned(recording_paths)

    def crash_on_chunk(chunk, pid=fit_crash_worker.pid):
        if os.getpid() == pid and len(chunk):
            os.kill(pid, signal.SIGKILL)
        return chunk

    x = rng.standard_normal((4000, 5)) + 100
    y = rng.standard_normal(4000)
    network = widrow.LinearNetwork().fit(dask_array.from_array(x, (200, 5)).map_blocks(crash_on_chunk, meta=x[:0]), y)
    assert fit_crash_worker.wait(10) == -signal.SIGKILL
    np.testing.assert_allclose(network.coef_, np.linalg.lstsq(x - x.mean(axis=0), y)[0], atol=1e-11)


def test_dask_fit_matches_in_memory_fit_for_irregular_chunks(rng):
    dask = pytest.importorskip("dask")
    dask_array = pytest.importorskip("dask.array")
    x = rng.standard_normal((90, 4))
    y = rng.standard_normal((90, 2))
    sample_weights = np.where(np.arange(90) > 9, rng.random(90), 0)
    chunked = dask_array.from_array(x, (3, 2))
    with dask.config.set(scheduler="synchronous"):
        network = widrow.LinearNetwork().fit(chunked[chunked[:, 0] < 9], dask_array.from_array(y, 7), sample_weights)
        with pytest.raises(widrow.WidrowError, match="X has 90 rows"):
            network.fit(chunked, y[1:])
    np.testing.assert_allclose(
        network.predict(x), widrow.LinearNetwork().fit(x, y, sample_weights).predict(x), atol=1e-12
    )

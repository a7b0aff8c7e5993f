"""End-to-end tests of `widrow cancel` and `widrow info`."""

import json
import os
import runpy
import shlex
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from scipy.signal import resample_poly

import widrow
from widrow.jobs import cancel
from widrow.tasks.cancellation.pipeline import CleanedBlock

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
WIDROW_COMMAND = [sys.executable, "-m", "widrow"]
NLMS_FLAGS = "--method nlms --taps 8 --mu 0.1"


@pytest.fixture(autouse=True)
def example_file(tmp_path):
    shutil.copy(EXAMPLES_DIRECTORY / "simulated_fetal_ecg.csv", tmp_path / "ecg.csv")


@pytest.fixture
def echo_scenario(rng):
    """Return the near-end, far-end and microphone signals of an echo scenario at 16 kHz."""
    far_end = resample_poly(rng.standard_normal(12_000), 4, 1) / 10
    near_end = rng.standard_normal(len(far_end)) / 1000
    return near_end, far_end, near_end + np.convolve(far_end, [0, 0, 0.5, 0.2])[: len(far_end)]


def snapshot_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_cancel_example_recovers_fetal_ecg_and_is_idempotent(run_cli):
    command_line = "cancel ecg.csv --reference 'Chest*' -o cleaned.csv --plot cleaned.png"
    assert "abdomen_3:" in run_cli(command_line).out
    initial_files = snapshot_directory()
    run_cli(command_line)
    assert snapshot_directory() == initial_files
    assert initial_files["cleaned.png"].startswith(b"\x89PNG")

    _, abdomen, _, fetus = runpy.run_path(str(EXAMPLES_DIRECTORY / "make_fetal_ecg.py"))["simulate_fetal_ecg"]()
    before, after = widrow.read("ecg.csv"), widrow.read("cleaned.csv")
    np.testing.assert_allclose(before["abd*"], abdomen, atol=0.006)
    np.testing.assert_allclose(after["abd*"], widrow.cancel(before["1-3"], before["4-6"], fs=250).cleaned, atol=0.006)
    np.testing.assert_array_equal(after["chest*"], before["chest*"])
    assert all(np.corrcoef(after.data[500:, lead], fetus[500:, lead])[0, 1] > 0.8 for lead in range(3))


def test_cancel_requires_force_to_overwrite_different_output(run_cli):
    run_cli(f"cancel ecg.csv -r 4 -o out.csv {NLMS_FLAGS}")
    initial_files = snapshot_directory()
    assert "--force" in run_cli(f"cancel ecg.csv -r 5 -o out.csv --plot out.svg {NLMS_FLAGS}", expected_status=1).err
    assert snapshot_directory() == initial_files
    run_cli(f"cancel ecg.csv -r 5 -o out.csv --force {NLMS_FLAGS}")
    assert snapshot_directory() != initial_files


@pytest.mark.parametrize(
    ("flags", "make_options"),
    [
        (NLMS_FLAGS, lambda: {"method": widrow.NLMS(8, mu=0.1)}),
        ("--method RLS --taps 4 --forgetting 0.999", lambda: {"method": widrow.RLS(4, forgetting=0.999)}),
        ("--taps 5 --delay -2 --memory inf", lambda: {"taps": 5, "delay": -2, "memory": np.inf}),
        ("--live --hum 50 --fs 500", lambda: {"live": True, "hum": 50, "fs": 500}),
    ],
)
def test_cancel_flags_match_library_options(flags, make_options, run_cli):
    summary = json.loads(run_cli(f"cancel ecg.csv -p abdomen_2 -r 4,6 -o out.csv --json {flags}").out)
    before = widrow.read("ecg.csv")
    result = widrow.cancel(before[2], before["4,6"], **{"fs": 250} | make_options())
    before[2] = result.cleaned
    np.testing.assert_allclose(widrow.read("out.csv").data, before.data, atol=0.006)
    assert (summary["channels"][0]["name"], summary["references"]) == ("abdomen_2", ["chest_1", "chest_3"])
    assert summary["channels"][0]["removed_db"] == pytest.approx(result.removed_db)


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("ecg.csv -o out.csv", "--hum"),
        ("absent.csv -r 1", "no file absent.csv"),
        (". -r 1", "directory"),
        ("ecg.csv -r thorax", "1 abdomen_1, 2 abdomen_2"),
        ("ecg.csv -r 4 -p 7", "6 chest_3"),
        ("ecg.csv -r 4 -p 1-4", "both a primary and a reference"),
        ("ecg.csv -r 1-6", "no other signal"),
        ("ecg.csv -r ecg.csv", "its own reference"),
        ("ecg.csv -r chest_1", "both a channel and a file"),
        ("ecg.csv -r 4 -o ./ecg.csv --force", "never overwritten"),
        ("ecg.csv -r ./chest_1 -o chest_1 --force", "never overwritten"),
        ("ecg.csv -r 4 -o absent/out.csv", "does not exist"),
        ("ecg.csv -r 4 -o out.xls", ".xls"),
        ("ecg.csv -r 4 -o out.csv --plot out.txt", ".png"),
        (f"ecg.csv -r 4 -o out.flac --plot out.png {NLMS_FLAGS}", "full scale"),
        ("ecg.csv -r 4 -o out.wav --sample-format s12", "s16"),
        ("ecg.csv -r 4 --fs 0", "fs must be"),
        ("ecg.csv -r 4 --mu 0.1", "--method"),
        ("ecg.csv -r 4 --method magic", "nlms"),
        ("ecg.csv -r 4 --method nlms", "--taps"),
        ("ecg.csv -r 4 --method lms --taps 4 --mu 5 -o out.csv", "mu"),
        ("ecg.csv --hum loud", "50 or 60"),
        ("chest_1 --hum 50", "--fs"),
        ("- -r 2", "--fs and --channels"),
    ],
)
def test_cancel_invalid_input_reports_error_and_changes_no_files(command_line, expected_message, run_cli):
    Path("chest_1").write_text("1.5\n0.5\n2.5\n")
    initial_files = snapshot_directory()
    assert expected_message in run_cli(f"cancel {command_line}", expected_status=1).err
    assert snapshot_directory() == initial_files


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [("-r 4 --taps many", "--taps"), ("--refrence 4", "--reference"), ("-r 4 5", "commas")],
)
def test_usage_error_exits_with_status_2(command_line, expected_message, run_cli):
    assert expected_message in run_cli(f"cancel ecg.csv {command_line}", expected_status=2).err
    assert list(snapshot_directory()) == ["ecg.csv"]


@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_signal_leaves_no_output_files(signal_name, run_cli, monkeypatch):
    number = getattr(signal, signal_name)
    monkeypatch.setattr(cancel.CancellationPipeline, "build_report", lambda *_: signal.raise_signal(number))
    previous_handler = signal.signal(number, signal.default_int_handler if number == signal.SIGINT else lambda *_: None)
    try:
        assert "interrupted" in run_cli(f"cancel ecg.csv -r 4 -o out.csv {NLMS_FLAGS}", expected_status=130).err
    finally:
        signal.signal(number, previous_handler)
    assert list(snapshot_directory()) == ["ecg.csv"]


def test_file_patterns_are_expanded_but_channel_patterns_are_not(run_cli):
    Path("chest_9").touch()
    assert "chest_3" in run_cli(f"cancel -r 'chest*' --force '*.csv' {NLMS_FLAGS}").out
    assert "no file *.edf" in run_cli("info '*.edf'", expected_status=1).err


@pytest.mark.parametrize("name", ["out.csv", "out.wav", "out.flac", "out.edf", "out.hea", "out.mat", "out.sigmf-meta"])
def test_full_disk_keeps_previous_output(name, run_cli, echo_scenario):
    resource = pytest.importorskip("resource")
    if name == "out.hea":
        pytest.importorskip("wfdb")
    soundfile.write("call.wav", np.column_stack(echo_scenario[:0:-1])[:5000], 16000)
    command_line = f"cancel call.wav -r 2 -o {name} --force {NLMS_FLAGS}"
    run_cli(command_line)
    initial_files = snapshot_directory()
    output_size = max(path.stat().st_size for path in Path().glob("out.*"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    for size_limit in (output_size // 3, output_size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, limits[1]))
        try:
            run_cli(command_line, expected_status=1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert snapshot_directory() == initial_files


def test_cancel_accepts_reference_with_different_rate_length_and_channel_count(run_cli, echo_scenario):
    near_end, far_end, microphone = echo_scenario
    soundfile.write("microphone.flac", microphone, 16000, "PCM_24")
    soundfile.write(
        "far.wav", resample_poly(np.column_stack([far_end, far_end / 2])[:40_000], 441, 160), 44100, "FLOAT"
    )
    stdout = run_cli("cancel microphone.flac -r far.wav -o out.wav").out
    assert all(
        expected_text in stdout
        for expected_text in ("from 44100 to 16000 Hz", "Ends at sample 40,000", "Each of 2 channels")
    )
    cleaned = soundfile.read("out.wav")[0]
    output_info = soundfile.info("out.wav")
    assert (output_info.frames, output_info.samplerate, output_info.subtype) == (48_000, 16000, "PCM_24")
    assert np.std((cleaned - near_end)[16_000:36_000]) < 0.1 * microphone.std()


def test_cancel_reports_clipping_and_float_output_avoids_it(run_cli, echo_scenario):
    _, far_end, microphone = echo_scenario
    microphone[30_000 + np.argmin(microphone[30_000:])] = 0.999  # a click of opposite sign to the echo
    soundfile.write("call.wav", np.column_stack([microphone, far_end]), 16000, "PCM_16")
    assert "clipped" in run_cli(f"cancel call.wav -r 2 -o out.wav {NLMS_FLAGS}").out
    run_cli(f"cancel call.wav -r 2 -o float.wav --sample-format f32 {NLMS_FLAGS}")
    assert soundfile.read("out.wav")[0].max() > 0.999 and soundfile.read("float.wav")[0].max() > 1
    np.testing.assert_array_equal(soundfile.read("out.wav")[0][:, 1], soundfile.read("call.wav")[0][:, 1])


def test_cancel_preserves_gaps_counters_and_text_columns(run_cli, rng):
    noise = rng.standard_normal(500)
    rows = [
        [str(n), "" if n == 300 else f"{2 * x:.3f}", f"{x:.3f}", str(n // 400), "at rest"] for n, x in enumerate(noise)
    ]
    Path("log.csv").write_text("\n".join(map(",".join, [["n", "a", "b", "trigger", "state"], *rows])))
    run_cli(f"cancel log.csv -r b -o out.csv {NLMS_FLAGS}")
    written = [csv_line.split(",") for csv_line in Path("out.csv").read_text().splitlines()[1:]]
    assert [row[:1] + row[2:] for row in written] == [row[:1] + row[2:] for row in rows]
    assert written[300][1] == "" and written[400][1] != rows[400][1]


def test_cancel_peak_memory_is_independent_of_recording_length(run_cli, rng, monkeypatch):
    class HalfGainPipeline:
        def __init__(self, primary, *_):
            self.primary, self.primary_scales = primary, np.ones(1)
            self.alignment = SimpleNamespace(is_identity=True, is_unmatched=False)

        def __iter__(self):
            for start in range(0, self.primary.shape[0], 20_000):
                block = self.primary[start : start + 20_000]
                yield CleanedBlock(start, block, block / 2, None)

        def build_report(self, breakdown):
            peak_memory_bytes.append(tracemalloc.get_traced_memory()[1])
            raise widrow.WidrowError("measured")

    monkeypatch.setattr(cancel, "create_pipeline", HalfGainPipeline)
    peak_memory_bytes = []
    for sample_count in (400_000, 4_000_000):
        soundfile.write("long.wav", rng.integers(-999, 999, (sample_count, 2), np.int16), 48000)
        tracemalloc.start()
        run_cli("cancel long.wav -r 2 -o out.wav --plot out.png --force", expected_status=1)
        tracemalloc.stop()
    assert peak_memory_bytes[1] < 1.2 * peak_memory_bytes[0]


def test_info_reports_channel_statistics_and_escapes_control_characters(run_cli):
    assert "4,000 samples at 250 Hz" in run_cli("info ecg.csv").out
    Path("odd.csv").write_text("n,\x1b[2Jvolts\n0,1.5\n1,\n2,-3\n3,0.5\n")
    assert "\x1b" not in run_cli("info odd.csv").out
    counter, volts = json.loads(run_cli("info odd.csv --json").out)["channels"]
    assert (counter["role"], volts["lowest"], volts["highest"], volts["gaps"]) == ("counter", -3, 1.5, 1)


def get_imported_modules(*arguments):
    process = subprocess.run(
        [sys.executable, "-X", "importtime", *WIDROW_COMMAND[1:], *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return {log_line.rpartition("|")[2].strip() for log_line in process.stderr.splitlines()}


@pytest.mark.parametrize(
    "arguments", [["--help"], ["cancel", "--help"], ["info", EXAMPLES_DIRECTORY / "simulated_fetal_ecg.csv"]]
)
def test_help_and_info_do_not_import_slow_modules(arguments):
    assert not get_imported_modules(*arguments) & {"numba", "pandas", "scipy", "matplotlib"}


def test_cancel_example_does_not_import_unused_modules():
    imported = get_imported_modules("cancel", EXAMPLES_DIRECTORY / "simulated_fetal_ecg.csv", "-r", "chest*")
    assert not imported & {"pandas", "scipy.signal", "matplotlib", "sklearn", "soundfile"}


@pytest.mark.skipif(not shutil.which("sox"), reason="sox is not installed")
def test_cancel_stream_between_sox_processes_matches_live_result(run_cli, echo_scenario):
    near_end, far_end, microphone = echo_scenario
    soundfile.write("call.wav", np.column_stack([microphone, far_end])[:-7], 16000, "PCM_24")
    raw_format = "-t s24 -r 16000 -c 2 -"
    cancel_command = f"{shlex.join(WIDROW_COMMAND)} cancel - --fs 16000 --channels 2 --sample-format s24 -r 2"
    subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"sox call.wav {raw_format} | {cancel_command} | sox {raw_format} out.wav"],
        check=True,
    )
    before, after = soundfile.read("call.wav")[0], soundfile.read("out.wav")[0]
    np.testing.assert_array_equal(after[:, 1], before[:, 1])
    assert np.std((after[:, 0] - near_end[:-7])[24_000:]) < 0.1 * microphone.std()
    expected = widrow.cancel(before[:, 0], before[:, 1], fs=16000, live=True).cleaned
    np.testing.assert_allclose(after[:-256, 0], expected[:-256], atol=1e-4)


def test_cancel_stream_writes_output_before_end_of_input(run_cli, echo_scenario):
    _, far_end, microphone = echo_scenario
    soundfile.write("far.wav", far_end, 16000)
    arguments = [*WIDROW_COMMAND, "cancel", "-", "--fs", "16000", "--channels", "1", "-r", "far.wav"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        os.write(process.stdin.fileno(), (microphone[:1001] * 2**15).astype("<i2").tobytes()[:-1])
        initial_output = os.read(process.stdout.fileno(), 4096)
        remaining_output, stderr = process.communicate()
    assert len(initial_output) >= 2 * (1000 - 256) and len(initial_output + remaining_output) == 2 * 1000
    assert b"middle of a frame" in stderr

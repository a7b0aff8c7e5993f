"""`widrow demo`."""

import os
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import widrow
from widrow.demos import DEMOS, ecg_simulation

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/simulated_fetal_ecg.csv"


@pytest.fixture(autouse=True)
def example_file(tmp_path):
    (tmp_path / "ecg.csv").write_bytes(EXAMPLE_PATH.read_bytes())


@pytest.fixture(autouse=True)
def headless_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_demo_list_does_not_import_slow_modules():
    code = "import sys, widrow.cli; widrow.cli.main(['demo']); assert not {'numba', 'matplotlib'} & set(sys.modules)"
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert [line.split()[0] for line in process.stdout.splitlines()] == list(DEMOS)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
@pytest.mark.parametrize("backend", ["", "tkagg"])
def test_demo_without_display_suggests_save_flag(backend):
    environment = {name: value for name, value in os.environ.items() if "DISPLAY" not in name} | {"MPLBACKEND": backend}
    process = subprocess.run(
        [sys.executable, "-m", "widrow", "demo", "xor"], capture_output=True, text=True, env=environment
    )
    assert process.returncode == 1 and process.stderr.endswith("add --save xor.png to write an image\n")


def test_demo_requires_force_to_overwrite_image(run_cli):
    run_cli("demo two-weights --save path.png")
    original_bytes = Path("path.png").read_bytes()
    assert plt.imread("path.png").shape[:2] == (660, 1100)
    output_text = run_cli("demo two-weights --set rate=1.5,momentum=0 --save path.png", expected_status=1).err
    assert "--force" in output_text and Path("path.png").read_bytes() == original_bytes
    output_text = run_cli("demo Two_Weights --set rate=1.5 --set momentum=0 --save path.png --force").out
    assert "Diverging" in output_text and Path("path.png").read_bytes() != original_bytes
    assert not plt.get_fignums()


def test_demo_accepts_user_recording(run_cli):
    simulated_status = run_cli("demo fetal-ecg --set lead=2 --save a.svg").out.splitlines()[0]
    assert run_cli("demo fetal-ecg ecg.csv -r 'chest*' --set lead=2 --save b.svg").out.startswith(simulated_status)
    assert simulated_status.startswith("RMS")
    output_text = run_cli("demo eeg ecg.csv --primary chest_1 --set frequency=50 --save c.svg").out
    assert "dB weaker" in output_text and "chest_1 (uV)" in Path("c.svg").read_text(encoding="utf-8")


def test_eeg_demo_skips_counter_column(run_cli):
    Path("eeg.csv").write_text("Sample Index,Cz\n" + "".join(f"{k},{k * k % 17}\n" for k in range(300)))
    assert "--fs" in run_cli("demo eeg eeg.csv --save a.svg", expected_status=1).err
    run_cli("demo eeg eeg.csv --fs 250 --save a.svg")
    assert "<!-- Cz -->" in Path("a.svg").read_text(encoding="utf-8")


def test_example_file_matches_simulation():
    _, abdomen, chest, _ = ecg_simulation.simulate_fetal_ecg()
    recording = widrow.read(EXAMPLE_PATH)
    assert abs(recording["abdomen*"] - abdomen).max() < 0.0051 > abs(recording["chest*"] - chest).max()


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("equaliser", "did you mean equalizer?"),
        ("predictor", "fixed-predictor or adaptive-predictor"),
        ("qqq", "choose from four-points"),
        ("--save a.png", "name a demonstration"),
        ("xor --save a.txt", "must end in"),
        ("xor --save nowhere/a.png", "does not exist"),
        ("xor --set units --save a.png", "NAME=VALUE"),
        ("two-weights --set mu=1 --save a.png", "choose from rate, momentum"),
        ("xor ecg.csv --save a.png", "takes no primary"),
        ("eeg --primary 1 --save a.png", "specify its file"),
        ("eeg absent.csv --save a.png", "no file"),
        ("eeg ecg.csv -p Cz --save a.png", "no channel 'Cz'"),
        ("eeg ecg.csv -r 4 --save a.png", "takes no reference"),
        ("fetal-ecg ecg.csv --save a.png", "--reference"),
        ("fetal-ecg ecg.csv -p 1-4 -r 4-6 --save a.png", "both a primary and a reference"),
        ("fetal-ecg ecg.csv -r ecg.csv:4 --save a.png", "must name channels of ecg.csv"),
    ],
)
def test_demo_invalid_arguments_report_remedy(run_cli, arguments, expected_message):
    assert expected_message in run_cli(f"demo {arguments}", expected_status=1).err
    assert [path.name for path in Path().iterdir()] == ["ecg.csv"] and not plt.get_fignums()

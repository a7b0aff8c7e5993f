"""The manual's examples run, its link targets exist, and its API reference is complete."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import padasip
import pandas as pd
import pytest
import soundfile

import widrow
from widrow.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
DOCUMENTED_SCHEDULER_ADDRESS = "tcp://127.0.0.1:8786"


def read_page(page):
    return page.read_text(encoding="utf-8")


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read_page(page), re.S | re.M)


def extract_commands(page):
    """Return the commands and pipelines that call widrow. The others install or start other programs."""
    script = re.sub(r"\\\n|(?<=\|)\n", "", "".join(extract_code_blocks(page, "sh")))
    return [line for line in re.split(r"\n|&&", script) if re.search(r"(^|\||-m)\s*widrow\b", line)]


def parametrize_pages(predicate):
    return pytest.mark.parametrize("page", [page for page in PAGES if predicate(page)], ids=lambda page: page.name)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    """Return a directory with a small file for each input path in the manual's commands."""
    directory = tmp_path_factory.mktemp("inputs")
    rng = np.random.default_rng(0)

    def write_table(name, fs=None, **columns):
        widrow.write(directory / name, widrow.Recording(np.column_stack(list(columns.values())), fs, list(columns)))

    reference, noise = 0.1 * rng.standard_normal((2, 16_000))
    echo = np.convolve(reference, [0, 0, 1, 0.5])[:16_000] + 0.01 * noise
    tone = np.sin(0.4 * np.pi * np.arange(16_000))
    for name, samples in {
        "loudspeaker": reference,
        "room": echo,
        "sweep": reference,
        "microphone": echo,
        "host": noise + 0.2 * np.roll(reference, 3),
        "guest": reference + 0.2 * np.roll(noise, 3),
        "bearing": noise + tone / 9,
    }.items():
        soundfile.write(directory / f"{name}.wav", samples, 16_000)
    soundfile.write(directory / "track.ogg", reference, 16_000)
    write_table("rig.csv", drive=reference[:2000], sensor=echo[:2000])
    write_table("ecg.csv", 250, ECG=(noise + tone)[:2000])
    write_table("sunspots.csv", count=(noise + tone)[:300] + 2)
    (directory / "night").mkdir()
    for name in "night/1.edf", "night/2.edf":
        write_table(name, 250, EEG=echo[:2000], ECG=reference[:2000])

    symbols = rng.choice([-3, -1, 1, 3], (4000, 2)) / np.sqrt(5)
    soundfile.write(directory / "iq.wav", 0.3 * np.repeat(symbols, 2, axis=0) + 0.03 * noise[:8000, None], 48_000)
    write_table("line.csv", line=np.convolve(symbols[:, 0], [1, 0.4])[:4000] + 0.1 * noise[:4000])
    write_table("preamble.csv", symbol=symbols[:300, 0])

    poses = rng.standard_normal((30, 3))
    static_samples = np.repeat(poses / np.linalg.norm(poses, axis=1, keepdims=True), 100, axis=0)
    for name in "log.csv", "walk.csv":
        x, y, z = (static_samples * [1, 1.1, 0.9] + 0.05 + 0.002 * rng.standard_normal(static_samples.shape)).T
        write_table(name, 50, acc_x=x, acc_y=y, acc_z=z)

    flower_table = pd.DataFrame(rng.random((60, 2)), columns=["petal", "sepal"]).rename_axis("id")
    flower_table.to_csv(directory / "new.csv")
    flower_table.assign(species=np.where(flower_table.petal > 0.5, "rose", "iris")).to_csv(directory / "flowers.csv")
    return directory


@pytest.fixture
def scheduler_address():
    """Yield the address of a local test cluster, which replaces the one that the manual starts."""
    distributed = pytest.importorskip("distributed")
    cluster_options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **cluster_options) as cluster:
        yield cluster.scheduler_address


def run_bash(line, widrow_command):
    script = f'set -o pipefail; widrow() {{ {widrow_command} "$@"; }}; {line}'
    return subprocess.run(["bash", "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout


@parametrize_pages(predicate=lambda page: extract_code_blocks(page, "python"))
def test_python_examples_run_without_error(page, working_directory):
    namespace = {"__name__": "__main__"}
    for example in extract_code_blocks(page, "python"):
        exec(compile(example, str(page), "exec"), namespace)
    assert "widrow" in namespace


@pytest.mark.skipif(os.name != "posix" or not shutil.which("bash"), reason="the examples are for bash")
@parametrize_pages(predicate=extract_commands)
def test_shell_examples_succeed_and_write_outputs(page, working_directory, input_directory, request, capsys):
    shutil.copytree(input_directory, working_directory, dirs_exist_ok=True)
    for line in extract_commands(page):
        output_paths = [Path(name) for name in re.findall(r"\s(?:-o|--plot|--report|--save) (\S+)", line)]
        for output_path in filter(Path.exists, output_paths):  # from an earlier example
            output_path.rename(f"earlier_{output_path}")
        if "--scheduler" in line:
            assert DOCUMENTED_SCHEDULER_ADDRESS in line
            line = line.replace(DOCUMENTED_SCHEDULER_ADDRESS, request.getfixturevalue("scheduler_address"))
        if "sox " in line and not shutil.which("sox"):
            pytest.skip("sox is not installed")
        if "|" in line:
            run_bash(line, shlex.join([sys.executable, "-m", "widrow"]))
        else:  # bash expands the arguments; calling main in-process avoids starting an interpreter
            argv = run_bash(line, r"printf '%s\0'").split("\0")[:-1]
            assert main(argv) == 0, f"{line}\n{capsys.readouterr().err}"
        assert all(output_path.stat().st_size for output_path in output_paths), line


def test_documented_padasip_equivalents_produce_equal_errors(rng):
    x, d = 0.5 * rng.standard_normal((2, 400))
    namespace = {"n": 9, "mu": 0.02, "eps": 0.5, "forgetting": 0.98, "lambd": 3, "ro": 1e-4, "order": 3}
    namespace |= vars(padasip.filters) | {name: getattr(widrow, name) for name in widrow.__all__}
    pairs = re.findall(r"^\| `(Filter\w+\(.*)\)` \| `(.*)` \|$", read_page(ROOT / "docs/padasip.md"), re.M)
    assert len(pairs) > 10
    for padasip_expression, widrow_expression in pairs:
        expected = eval(f"{padasip_expression}, w='zeros')", namespace).run(d, widrow.lag(x, 9))[1]
        np.testing.assert_allclose(
            eval(widrow_expression, namespace).adapt(x, d)[1], expected, atol=1e-9, err_msg=widrow_expression
        )


@parametrize_pages(predicate=lambda page: "](" in read_page(page))
def test_relative_link_targets_exist(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", read_page(page))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_readme_links_every_page_except_changelog():
    assert {page.name for page in PAGES[1:] if f"(docs/{page.name})" not in read_page(PAGES[0])} == {"changelog.md"}


def test_api_reference_lists_every_public_name_once():
    documented_names = re.findall(r"^::: widrow\.(\w+)$", read_page(ROOT / "docs/reference.md"), re.M)
    assert sorted(documented_names) == sorted(widrow.__all__)

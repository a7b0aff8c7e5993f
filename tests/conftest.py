import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

from widrow.cli import main


@pytest.fixture(autouse=True)
def close_figures():
    """Close the figures of each test, since pyplot warns about more than 20."""
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def recordings():
    """Return the directory of public recordings, which cannot be distributed with the project."""
    if not (directory := os.environ.get("WIDROW_RECORDINGS")):
        pytest.skip("WIDROW_RECORDINGS is not set")
    return Path(directory)


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """Return a function that runs a command in `tmp_path`, checks its exit status and returns `.out` and `.err`."""
    monkeypatch.chdir(tmp_path)

    def run_command(command_line, expected_status=0):
        status = main(shlex.split(command_line))
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return output

    return run_command

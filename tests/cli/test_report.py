"""The HTML file that --report writes, checked as text and in a browser."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import widrow
from widrow.cli import main

MARKUP_CHANNEL_NAME = "<img src=x><b>$lead$"
# The report's content security policy blocks scripts, so a second page inspects it through an iframe.
INSPECTOR_HTML = """<iframe src="report.html" onload="inspectReport(this.contentDocument)"></iframe><script>
function inspectReport(report) {
  document.body.textContent = "result " + JSON.stringify({
    imagesLoaded: [...report.images].map(image => image.naturalWidth > 500),
    audioSeconds: [...report.querySelectorAll("audio")].map(player => player.duration),
    boldCount: report.querySelectorAll("b").length,
    containsName: report.querySelector("pre").textContent.includes(NAME),
  }) + " end";
}</script>""".replace("NAME", json.dumps(MARKUP_CHANNEL_NAME))


@pytest.fixture
def report_path(tmp_path, rng):
    noise = rng.standard_normal(16_000)
    widrow.write(
        tmp_path / "in.npz", widrow.Recording(np.column_stack([noise / 2, noise]), 8000, [MARKUP_CHANNEL_NAME, "noise"])
    )
    arguments = [
        "-p",
        MARKUP_CHANNEL_NAME,
        "-r",
        "noise",
        "--method",
        "nlms",
        "--taps",
        "4",
        "--report",
        str(tmp_path / "report.html"),
    ]
    assert main(["cancel", str(tmp_path / "in.npz"), *arguments]) == 0
    return tmp_path / "report.html"


def test_report_is_self_contained_and_escapes_channel_names(report_path):
    text = report_path.read_text()
    assert re.findall(r'src="([^;"]*)', text) == [*3 * ["data:audio/wav"], "data:image/png"]
    assert "<b>" not in text
    assert "dB removed" in text
    assert "NLMS" in text.partition("Settings")[2]


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_loads_plot_and_all_audio_players_in_browser(report_path, tmp_path):
    inspector_path = tmp_path / "inspector.html"
    inspector_path.write_text(INSPECTOR_HTML)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --allow-file-access-from-files --dump-dom"
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags += " --no-sandbox"
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", inspector_path.as_uri()]
    dom_text = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    result = json.loads(re.search(r"result (\{.*\}) end", dom_text)[1])
    assert result == {"imagesLoaded": [True], "audioSeconds": [2, 2, 2], "boldCount": 0, "containsName": True}

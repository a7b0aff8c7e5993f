"""`widrow cancel --events`."""

import json
from pathlib import Path

import numpy as np
import pytest
from event_scenes import FS, compute_ringing, compute_snr_db, draw_background, draw_ecg, make_train

import widrow

SAMPLE_COUNT = 6000
INDICES = np.arange(125, 5700, 250) + np.arange(23) % 3 * 25


@pytest.fixture
def clean(rng, run_cli):
    """Write stimulated.csv, with three kinds of trigger channel, and return its clean signal."""
    clean = draw_background(rng, SAMPLE_COUNT)
    pulses = make_train(SAMPLE_COUNT, INDICES, lambda lags: (lags >= 0) & (lags < 5))
    columns = {
        "eeg": clean + 30 * make_train(SAMPLE_COUNT, INDICES, compute_ringing),
        "trigger": pulses * np.where(np.arange(SAMPLE_COUNT) < 3000, 1, 200),
        "ttl": 5 - 5 * pulses,
        "photodiode": pulses + 0.03 * rng.standard_normal(SAMPLE_COUNT),
    }
    widrow.write("stimulated.csv", widrow.Recording(np.column_stack(list(columns.values())), FS, list(columns)))
    return clean


def assert_events_are_removed(run_cli, clean, flags):
    summary = json.loads(run_cli(f"cancel stimulated.csv {flags} -o cleaned.csv --json").out)
    assert summary["events"]["count"] == len(INDICES)
    assert [channel["name"] for channel in summary["channels"]] == ["eeg"]
    assert compute_snr_db(widrow.read("cleaned.csv").data[:, 0], clean) > 8


@pytest.mark.parametrize(
    "flags", ["--events trigger --primary eeg", "--events TTL --primary eeg", "--events photodiode"]
)
def test_trigger_channel_gives_events(run_cli, clean, flags):
    assert_events_are_removed(run_cli, clean, flags)


@pytest.mark.parametrize(
    ("heading", "template", "factor", "selector"),
    [
        ("", "{:g}", 1 / FS, ""),
        ("", "{:g}", 1, ""),
        ("time (ms)\n", "{:g}", 1000 / FS, ""),
        ("onset\tduration\ttype\n", "{:g}\t0.5\tpulse", 1 / FS, ""),
        ("code,position\n", "7,{:g}", 1, ":position"),
    ],
)
def test_file_gives_events(run_cli, clean, heading, template, factor, selector):
    Path("events.txt").write_text(heading + "\n".join(map(template.format, INDICES * factor)))
    assert_events_are_removed(run_cli, clean, f"--primary eeg --events events.txt{selector}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time\n1\n2\n99.5\n", "outside the recording's 6,000 samples: 99.5"),
        ("sample\n1\n2.5\n", "not integers: 2.5"),
        ("1.5\n2.5\n", "has 2 events"),
        ("a,b\n1,2\n", "select one"),
    ],
)
@pytest.mark.usefixtures("clean")
def test_invalid_event_file_is_named(run_cli, text, message):
    Path("events.txt").write_text(text)
    assert message in run_cli("cancel stimulated.csv --events events.txt", 1).err


@pytest.mark.usefixtures("clean")
def test_unknown_selector_lists_channels(run_cli):
    assert "photodiode" in run_cli("cancel stimulated.csv --events stim", 1).err


@pytest.mark.usefixtures("clean")
def test_batch_runs_again_after_event_file_changes(run_cli):
    command = "cancel stimulated.csv --events events.txt -o out/ --jobs 1 --json"
    np.savetxt("events.txt", INDICES / FS)
    assert [json.loads(run_cli(command).out)["files"][0]["status"] for _ in range(2)] == ["done", "skipped"]
    np.savetxt("events.txt", INDICES[:-1] / FS)
    assert json.loads(run_cli(f"{command} --force").out)["files"][0]["status"] == "done"


def test_plot_shows_template_and_beats(rng):
    ecg, times = draw_ecg(rng, SAMPLE_COUNT)
    result = widrow.cancel(20 * ecg + draw_background(rng, SAMPLE_COUNT), events="auto", fs=FS)
    panels = {axes.get_title(): axes for axes in widrow.plot(result).axes}
    np.testing.assert_array_equal(panels["Template"].lines[0].get_ydata(), result.template)
    assert len(panels["Beats per minute"].lines[0].get_xdata()) == len(times) - 1
    assert np.isin(np.rint(panels["Detected beats in channel 1"].lines[-1].get_xdata() * FS), result.events).all()

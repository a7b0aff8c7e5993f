"""The wording and units of summaries and error messages."""

import re

import numpy as np
import pytest

import widrow
from widrow.tasks.formatting import format_duration, format_rate

SECONDS_PER_DAY = 86_400


def test_format_rate_and_format_duration_select_units():
    intervals = {0.004: "250 Hz", 10: "0.1 Hz", 60: "one a minute", 900: "one every 15 minutes", 3600: "one an hour"}
    intervals |= {
        SECONDS_PER_DAY: "one a day",
        1 / 3.8e-7: "one a month",
        90 * SECONDS_PER_DAY: "one every 90 days",
        365 * SECONDS_PER_DAY: "one a year",
    }
    intervals |= {90: "one every 1.5 minutes", 2 * 3600: "one every 2 hours"}
    assert [format_rate(1 / seconds) for seconds in intervals] == list(intervals.values())
    durations = {
        2.5: "2.5 s",
        1800: "30 minutes",
        SECONDS_PER_DAY: "24 hours",
        40 * SECONDS_PER_DAY: "40 days",
        3652.5 * SECONDS_PER_DAY: "10 years",
    }
    assert list(map(format_duration, durations)) == list(durations.values())


def test_enhance_reports_and_plots_daily_cycle_in_days(rng):
    series = np.sin(2 * np.pi * np.arange(960) / 12) + 0.1 * rng.standard_normal(960)
    result = widrow.enhance(series, fs=1 / 3600)
    assert "960 samples at one an hour" in result.text() and re.search(r"at (2|1.99\d) cycles per day", result.text())
    time_axes, _, spectrum_axes = widrow.plot(result, managed=False).axes
    assert time_axes.get_xlabel() == "Time (days)" and time_axes.lines[0].get_xdata()[-1] == pytest.approx(959 / 24)
    frequencies, levels = spectrum_axes.lines[0].get_data()
    assert spectrum_axes.get_xlabel() == "Frequency (cycles per day)" and frequencies[levels.argmax()] == pytest.approx(
        2
    )


@pytest.mark.parametrize("start", [0, 30, 105])
def test_identify_skips_validation_for_impulse_input(rng, start):
    x, response = np.eye(500)[start], np.exp(-np.arange(500) / 20)
    system = widrow.identify(x, np.convolve(x, response)[:500] + 0.001 * rng.standard_normal(500))
    np.testing.assert_allclose(system.weights[:60], response[:60], atol=0.01)
    assert "the input is a single transient" in system.text() and np.isnan(system.fit_db)
    assert "explains none" in widrow.identify(*rng.standard_normal((2, 500))).text()


@pytest.mark.parametrize(
    "task",
    [
        widrow.predict,
        lambda recording: widrow.cancel(recording, hum=50),
        lambda recording: widrow.Adaline().fit(recording, [1] * 500),
    ],
)
@pytest.mark.parametrize("channels", [1, 2])
def test_tasks_reject_recording_passed_as_samples(task, channels):
    with pytest.raises(widrow.WidrowError, match=r"recording\.data"):
        task(widrow.Recording(np.ones((500, channels)), 250))


@pytest.mark.parametrize(
    ("name", "training", "invalid_value"), [("bpsk", [0, 1], "0"), ("pam4", [-3, -1, 1, 2, 3], "2")]
)
def test_equalize_error_names_invalid_training_symbol(rng, name, training, invalid_value):
    with pytest.raises(widrow.WidrowError, match=f"such as {invalid_value};"):
        widrow.equalize(rng.standard_normal(500), name, training * 20)


def test_cancel_reports_constant_reference(rng):
    primary, noise = rng.standard_normal((2, 300))
    constant = np.full(300, 0.1)
    assert "Reference 1 is flat" in widrow.cancel(primary, constant).text()
    text = widrow.cancel(primary, np.column_stack([constant, noise, 0 * constant])).text()
    assert "Reference 1 is flat" in text and "Reference 3 is flat" in text
    assert "flat" not in widrow.cancel(primary, 1e6 + 1e-3 * noise).text()

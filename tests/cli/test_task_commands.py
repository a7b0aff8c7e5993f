"""End-to-end tests of the task commands and their plots."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import soundfile
from matplotlib import pyplot

import widrow


def write_table(path, fs=None, **columns):
    widrow.write(path, widrow.Recording(np.column_stack(list(columns.values())), fs, list(columns)))


def test_predict_and_enhance_recover_tone(run_cli, rng, tmp_path):
    tone = np.sin(2 * np.pi * 0.05 * np.arange(1010))
    write_table("in.csv", 100, tone=tone[:1000] + 0.02 * rng.standard_normal(1000), other=rng.standard_normal(1000))
    (channel,) = json.loads(run_cli("predict in.csv -p tone --forecast 10 -o out.csv --plot out.png --json").out)[
        "channels"
    ]
    np.testing.assert_allclose(channel["forecast"]["values"], tone[1000:], atol=0.05)
    np.testing.assert_allclose(widrow.read("out.csv")["tone predicted"][500:], tone[500:], atol=0.1)
    assert (tmp_path / "out.png").stat().st_size > 10_000

    assert json.loads(run_cli("enhance in.csv -o parts.csv --plot parts.svg --json").out)["channels"][0][
        "lines"
    ] == pytest.approx([5], abs=0.1)
    assert np.std(widrow.read("parts.csv")["tone periodic"] - tone[:1000]) < 0.03
    assert "--force" in run_cli("enhance in.csv -o out.csv", expected_status=1).err
    assert "never overwritten" in run_cli("enhance in.csv -o in.csv --force", expected_status=1).err


def test_predict_preserves_and_extends_calendar_columns(run_cli, rng, tmp_path):
    months = np.arange(67)
    sales = rng.standard_normal(67).round(2)
    frame = pd.DataFrame({"Year": 2010 + months // 12, "month": 1 + months % 12, "sales": sales})
    frame.to_csv("in.csv", index=False)
    assert [
        entry["name"] for entry in json.loads(run_cli("predict in.csv --forecast 20 -o out.csv --json").out)["channels"]
    ] == ["sales"]
    written = pd.read_csv("out.csv")
    months = np.arange(87)
    np.testing.assert_array_equal(written[["Year", "month"]].T, [2010 + months // 12, 1 + months % 12])
    assert [entry["name"] for entry in json.loads(run_cli("predict in.csv -p year --json").out)["channels"]] == ["Year"]

    frame.insert(2, "decimal", (frame.Year + (frame.month - 0.5) / 12).round(3))
    frame.to_csv("headerless.csv", index=False, header=False, sep=";")
    assert [entry["role"] for entry in json.loads(run_cli("info headerless.csv --json").out)["channels"]] == [
        "calendar"
    ] * 3 + ["signal"]
    write_table("other.csv", hour=np.arange(67) % 24, day=20 + sales, month=np.rint(100 * sales))
    assert [entry["role"] for entry in json.loads(run_cli("info other.csv --json").out)["channels"]] == [
        "calendar",
        "signal",
        "signal",
    ]


def test_predict_plot_shows_requested_forecast(run_cli, rng, monkeypatch):
    figures = []
    monkeypatch.setattr("widrow.jobs.analysis.save_figure", lambda figure, path: (figures.append(figure), path.touch()))
    series = np.append(np.ones(40), rng.standard_normal(80))
    pd.DataFrame({"date": pd.date_range("2010", periods=120, freq="MS"), "sales": series}).to_csv("in.csv", index=False)
    (channel,) = json.loads(run_cli("predict in.csv --forecast 7 --level 0.5 --plot out.png --json").out)["channels"]
    _, forecast_axes, surprise_axes = figures[0].axes
    assert forecast_axes.lines[-1].get_label() == "forecast, 50%" and forecast_axes.get_xlabel() == "Time (years)"
    np.testing.assert_allclose(forecast_axes.lines[-1].get_xdata(), np.arange(120, 127) / 12, rtol=0.002)
    np.testing.assert_allclose(forecast_axes.lines[-1].get_ydata(), channel["forecast"]["values"])
    assert channel["largest_surprise"] > 1e6
    assert (surprise_axes.transScale + surprise_axes.transLimits).transform((0, 5))[1] > 0.2


@pytest.mark.parametrize("suffix", ["wav", "flac", "ogg", "aiff", "au", "caf", "w64", "rf64"])
def test_cancel_stream_rejects_file_header(run_cli, monkeypatch, tmp_path, suffix):
    soundfile.write(f"in.{suffix}", np.zeros((100, 2)), 4000)
    file_buffer = io.BytesIO((tmp_path / f"in.{suffix}").read_bytes())
    pipe = SimpleNamespace(read1=lambda _: file_buffer.read(3))
    monkeypatch.setattr("sys.stdin", SimpleNamespace(buffer=pipe, isatty=lambda: False))
    assert "instead of -" in run_cli("cancel - --fs 4000 --channels 2 -r 2", expected_status=1).err


def test_identify_recovers_impulse_response_and_inverse(run_cli, rng):
    x = 0.1 * rng.standard_normal(2000)
    write_table("x.wav", 8000, x=x)
    write_table("d.wav", 8000, d=np.convolve(x, [0, 0, 1, 0.5])[:2000])
    (output,) = json.loads(run_cli("identify d.wav -r x.wav -o path.csv --plot path.png --json").out)["outputs"]
    assert (output["delay"], output["taps"]) == (2, 2)
    np.testing.assert_allclose(widrow.read("path.csv").data[:, 0], [0, 0, 1, 0.5], atol=1e-5)
    assert (
        json.loads(run_cli("identify d.wav -r x.wav --inverse -o inverse.csv --json").out)["inverse"]["error_db"] < -60
    )
    assert "--reference" in run_cli("identify d.wav", expected_status=1).err
    assert "never overwritten" in run_cli("identify d.wav -r x.wav -o x.wav --force", expected_status=1).err


def test_equalize_recovers_transmitted_symbols(run_cli, rng):
    transmitted = rng.choice([-1, 1], (1000, 2))
    received = np.convolve(transmitted @ [1, 1j], [1j, 0.4])
    write_table("iq.csv", i=received.real, q=received.imag)
    write_table("training.csv", i=transmitted[:100, 0], q=transmitted[:100, 1])
    assert json.loads(run_cli("equalize iq.csv qpsk --training training.csv -o out.csv --plot out.png --json").out)[
        "locked"
    ]
    np.testing.assert_array_equal(np.sign(widrow.read("out.csv")["symbol*"][:1000]), transmitted)
    write_table("line.csv", volts=np.convolve(transmitted[:, 0], [1, 0.4]))
    write_table("points.csv", level=[-1, 1])
    assert json.loads(run_cli("equalize line.csv points.csv --plot eye.png --json").out)["evm"] < 0.05


def test_calibrate_saves_and_applies_calibration(run_cli, rng):
    ground_truth = rng.standard_normal((200, 3))
    ground_truth /= np.linalg.norm(ground_truth, axis=1, keepdims=True)
    x, y, z = (ground_truth * [1000, 1100, 900] + 50).T
    write_table("log.csv", ax=x, ay=y, az=z, heat=x / 7)
    assert "--primary" in run_cli("calibrate log.csv", expected_status=1).err
    assert json.loads(run_cli("calibrate log.csv -p a* -o sensor.json --plot out.png --json").out)[
        "offset"
    ] == pytest.approx([50] * 3)
    run_cli("calibrate log.csv -p a* --using sensor.json -o out.csv")
    np.testing.assert_allclose(widrow.read("out.csv").data, np.column_stack([ground_truth, x / 7]), atol=1e-5)


def test_plot_draws_complex_results_and_inverses(rng):
    x = rng.standard_normal((300, 2)) @ [1, 1j]
    system = widrow.identify(x, np.convolve(x, [1, 0.5j])[:300])
    for subject, panel_count in ((system, 2), (system.inverse(), 2), (widrow.predict(x), 3), (widrow.enhance(x), 3)):
        figure = widrow.plot(subject)
        assert [bool(axes.lines) for axes in figure.axes] == [True] * panel_count
        pyplot.close(figure)


@pytest.mark.parametrize("csv_options", [{}, {"sep": ";", "decimal": ","}])
def test_passthrough_columns_are_preserved_and_extended_into_forecast(run_cli, rng, csv_options):
    months = pd.date_range("1990-01-01", periods=203, freq="MS").strftime("%d.%m.%Y")
    frame = pd.DataFrame({"month": months[:200], "issue": range(7, 207), "sales": np.sin(np.arange(200)).round(3)})
    frame["remark"] = ['dear, "very";\nsaid Zoë', "none"] * 100
    frame.to_csv("in.csv", index=False, **csv_options)
    run_cli("enhance in.csv -o parts.csv")
    components = pd.read_csv("parts.csv", **csv_options)
    pd.testing.assert_frame_equal(components.iloc[:, :3], frame.drop(columns="sales"))
    np.testing.assert_allclose(components["sales periodic"] + components["sales broadband"], frame.sales, atol=1e-12)
    run_cli("predict in.csv --forecast 3 -o out.csv")
    output_frame = pd.read_csv("out.csv", **csv_options)
    assert (output_frame.month.tolist(), output_frame.issue.tolist()) == (list(months), list(range(7, 210)))
    assert output_frame.remark[200:].isna().all()
    assert "output omits the text" in " ".join(json.loads(run_cli("enhance in.csv -o parts.npz --json").out)["notes"])


def test_calibrate_preserves_time_column(run_cli, rng):
    ground_truth = rng.standard_normal((200, 3))
    ground_truth /= np.linalg.norm(ground_truth, axis=1, keepdims=True)
    frame = pd.DataFrame((1000 * ground_truth).round().astype(int), columns=list("xyz"))
    frame.insert(0, "time [ms]", 5000 + 20 * np.arange(200))
    frame.to_csv("log.csv", index=False)
    run_cli("calibrate log.csv --poses -o out.csv")
    assert pd.read_csv("out.csv")["time [ms]"].equals(frame["time [ms]"])
    np.testing.assert_allclose(widrow.read("out.csv").data, ground_truth, atol=2e-3)
    run_cli("calibrate log.csv --poses --fs 10 -o other.csv")
    assert widrow.read("other.csv").fs == 10


def test_equalize_aligns_passthrough_rows_with_symbols(run_cli, rng):
    transmitted = rng.choice([-1, 1], 500)
    received = np.r_[np.zeros(6), transmitted.repeat(2)] + 0.01 * rng.standard_normal(1006)
    sources = ["idle"] * 6 + [f"symbol {k // 2}" for k in range(1000)]
    pd.DataFrame({"source": sources, "volts": received}).to_csv("line.csv", index=False)
    write_table("training.csv", level=transmitted[:100])
    run_cli("equalize line.csv bpsk --samples-per-symbol 2 --training training.csv -o out.csv")
    output_frame = pd.read_csv("out.csv")[:500]
    assert (output_frame.source.tolist(), output_frame.symbol.tolist()) == (
        [f"symbol {k}" for k in range(500)],
        transmitted.tolist(),
    )


def test_predict_json_encodes_complex_forecast_as_pairs(run_cli):
    np.save("tone.npy", np.exp(0.3j * np.arange(300)))
    (channel,) = json.loads(run_cli("predict tone.npy --forecast 1 --json").out)["channels"]
    np.testing.assert_allclose(channel["forecast"]["values"], [[np.cos(90), np.sin(90)]], atol=0.01)


def test_predict_rejects_unsupported_output_format_before_reading_input(run_cli):
    assert ".xls files are not supported" in run_cli("predict absent.csv -o out.xls", expected_status=1).err

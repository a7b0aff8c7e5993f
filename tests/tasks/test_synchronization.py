import json
import os
from pathlib import Path

import numpy as np
import pytest
from link_scenes import GUARD_SYMBOLS, add_noise, draw_symbols, measure_error_db, modulate_symbols
from scipy import signal

import widrow
from widrow.model_state import ModelState
from widrow.tasks.equalization.resampling import SyncTrack

SHORT_FILTER = {"taps": 20}  # keeps acquisition fast


def simulate_link(seed, name, samples_per_symbol, snr_db, symbol_count=3000, **impairments):
    rng = np.random.default_rng(seed)
    symbols = draw_symbols(rng, name, symbol_count)
    samples = modulate_symbols(rng, symbols, samples_per_symbol, **impairments)
    return symbols, add_noise(rng, samples, samples_per_symbol, snr_db)


def simulate_bursts(seed):
    """Return the symbols of three QPSK bursts with one preamble, their first sample indices, and the samples."""
    rng = np.random.default_rng(seed)
    preamble = draw_symbols(rng, "qpsk", 100)
    bursts = [np.append(preamble, draw_symbols(rng, "qpsk", 1100)) for _ in range(3)]
    pieces = [
        np.pad(level * modulate_symbols(rng, symbols, 2, ppm, (frequency, frequency)), rng.integers(700, 1500, 2))
        for symbols, level, ppm, frequency in zip(bursts, (1, 5, 1), (3000, 0, -3000), (0, 0.05, -0.01), strict=True)
    ]
    offsets = np.cumsum([0, *map(len, pieces[:-1])])
    starts = offsets + [np.flatnonzero(piece)[0] + 2 * GUARD_SYMBOLS for piece in pieces]
    return bursts, starts, add_noise(rng, np.concatenate(pieces), 2, 20)


def test_resampler_matches_analytic_signal_and_keeps_gap_length():
    track = SyncTrack(0, 10.3 + 2.37 * 16 * np.arange(9), 0.2 * 16 * np.arange(9), 0, 1)
    samples = np.exp(1.5j * np.arange(400))
    times = np.arange(3 * 5, 3 * 120) / 3
    expected = np.exp(1.5j * (10.3 + 2.37 * times) - 0.2j * times)
    np.testing.assert_allclose(track.resample(samples, 5, 120, 3).ravel(), expected, atol=0.015)
    samples[100:110] = np.nan
    is_missing = np.isin(np.round(10.3 + 2.37 * times), np.arange(100, 110))
    np.testing.assert_array_equal(np.isnan(track.resample(samples, 5, 120, 3).ravel()), is_missing)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("name", "samples_per_symbol", "snr_db", "ppm", "carrier"),
    [
        ("16qam", 2, 26, 3000, (0, 0)),
        ("qpsk", 2.4, 18, -3000, (-0.01, 0.015)),
        ("8psk", 2, 24, 0, (0.01, 0.02)),
        ("qpsk", 2, 18, 500, (0.2, 0.2)),
        ("pam4", 2, 26, 2000, None),
    ],
)
def test_offline_and_live_reach_noise_floor(seed, name, samples_per_symbol, snr_db, ppm, carrier):
    symbols, received = simulate_link(seed, name, samples_per_symbol, snr_db, ppm=ppm, carrier=carrier)
    received = 1e-20 * (received + 2)
    training = symbols[:200] if seed else None
    result = widrow.equalize(received, name, training, samples_per_symbol, **SHORT_FILTER)
    equalizer = widrow.Equalizer(name, samples_per_symbol, **SHORT_FILTER)
    soft = equalizer.process(received, training)[0]
    assert measure_error_db(result.soft, symbols) < 1 - snr_db
    assert measure_error_db(soft, symbols[2100:-20]) < 1.5 - snr_db
    for model in (result, equalizer):
        assert model.locked
        assert model.clock_offset == pytest.approx(ppm, abs=25)
        assert model.frequency_offset * samples_per_symbol == pytest.approx(carrier[1] if carrier else 0, abs=2e-3)
    if training is not None:
        assert np.mean(np.abs(result.symbols[:3000] - symbols) < 0.01) > 0.998
        assert np.abs(soft[equalizer.delay :][2100:2900] - symbols[2100:2900]).mean() < 0.2


@pytest.mark.parametrize("seed", range(2))
def test_link_without_offsets_is_not_resampled(seed):
    received = simulate_link(seed, "qpsk", 2, 18, carrier=(0.003, 0.003))[1]
    options = [{"samples_per_symbol": 2, "synchronize": flag, **SHORT_FILTER} for flag in (True, False)]
    offline = [widrow.equalize(received, "qpsk", **option) for option in options]
    assert offline[0].locked
    np.testing.assert_array_equal(offline[0].soft, offline[1].soft)
    np.testing.assert_array_equal(*(widrow.Equalizer("qpsk", **option).process(received)[0] for option in options))


def test_clock_offset_is_not_corrected_without_synchronize():
    received = simulate_link(0, "qpsk", 2, 18, 1000, ppm=8000)[1]
    assert widrow.equalize(received, "qpsk", samples_per_symbol=2, **SHORT_FILTER).locked
    assert not widrow.equalize(received, "qpsk", samples_per_symbol=2, synchronize=False, **SHORT_FILTER).locked


@pytest.mark.parametrize("seed", range(2))
def test_equalize_removes_fast_phase_noise(seed):
    symbols, received = simulate_link(seed, "bpsk", 2, 25)
    received *= np.exp(0.6j * np.sin(np.arange(len(received)) / 50))
    assert measure_error_db(widrow.equalize(received, "bpsk", None, 2, **SHORT_FILTER).soft, symbols) < -20


@pytest.mark.parametrize(("seed", "has_training"), [(0, True), (1, False), (2, True)])
def test_equalize_reports_and_decodes_each_burst(seed, has_training):
    bursts, starts, received = simulate_bursts(seed)
    result = widrow.equalize(received, "qpsk", bursts[0][:100] if has_training else None, 2, fs=2000, **SHORT_FILTER)
    assert result.locked
    assert [burst.clock_offset for burst in result.bursts] == pytest.approx([3000, 0, -3000], abs=100)
    assert [burst.frequency_offset for burst in result.bursts] == pytest.approx([0, 50, -10], abs=0.5)
    assert [burst.samples.start for burst in result.bursts] == pytest.approx(starts, abs=4 if has_training else 40)
    for burst, symbols in zip(result.bursts, bursts, strict=True):
        assert measure_error_db(result.soft[burst.span], symbols) < -18
        if has_training:
            np.testing.assert_allclose(result.symbols[burst.span][:1200], symbols, atol=1e-3)
    assert np.isnan(result.symbols[result.bursts[0].span.stop : result.bursts[1].span.start]).all()
    assert f"Burst 3: symbols {result.bursts[2].span.start:,} to" in str(result)
    assert json.loads(json.dumps(result.as_dict()))["bursts"][1]["locked"]


@pytest.mark.parametrize("seed", range(2))
def test_equalizer_finds_training_in_each_burst_for_any_chunking_and_saving(seed, tmp_path):
    bursts, starts, received = simulate_bursts(seed)
    whole, chunked = (widrow.Equalizer("qpsk", 2, **SHORT_FILTER) for _ in range(2))
    soft, symbols = whole.process(received, bursts[0][:100])
    assert len(whole.bursts) == 3
    for locked_slice, start, expected in zip(whole.bursts, starts, bursts, strict=True):
        assert 0 < locked_slice.start - start / 2 < 400
        assert 0 < locked_slice.stop - start / 2 - 1200 < 300
        assert measure_error_db(soft[locked_slice], expected[400:]) < -17
    np.testing.assert_allclose(symbols[whole.delay :][400:1200], bursts[2][400:], atol=1e-3)

    chunks = []
    boundaries = np.sort(np.random.default_rng(seed).integers(len(received), size=200))
    for index, chunk in enumerate(np.split(received, boundaries)):
        chunks.append(chunked.process(chunk, None if index else bursts[0][:100])[0])
        if index % 40 == 39:
            widrow.save(chunked, tmp_path / "equalizer.json")
            chunked = widrow.load(tmp_path / "equalizer.json")
    np.testing.assert_array_equal(np.concatenate(chunks), soft)
    assert chunked.bursts == whole.bursts


def test_equalizer_follows_clock_and_carrier_that_change_after_acquisition():
    symbols, received = simulate_link(0, "qpsk", 2, 20, 60_000, ppm=(0, 30), carrier=(0, 0.3))
    equalizer = widrow.Equalizer("qpsk", 2, **SHORT_FILTER)
    assert measure_error_db(equalizer.process(received)[0], symbols[1000:-20]) < -19
    assert equalizer.clock_offset == pytest.approx(30, abs=8)


def test_equalizer_with_track_warm_starts_and_rejects_invalid_track():
    symbols, received = simulate_link(0, "qpsk", 2.4, 20, ppm=3000, carrier=(0.03, 0.04))
    equalizer = widrow.Equalizer("qpsk", 2.4, **SHORT_FILTER)
    equalizer.process(received[:5001])
    params, fitted_state, _ = equalizer._export_state()
    restored = widrow.Equalizer._from_state(ModelState(params, fitted_state))
    assert measure_error_db(restored.process(received[5001:])[0], symbols[2100:-20]) < -18
    fitted_state["synchronization"]["sample_positions"] *= -1
    with pytest.raises(widrow.WidrowError, match="sample_positions"):
        widrow.Equalizer._from_state(ModelState(params, fitted_state))


@pytest.mark.parametrize("samples_per_symbol", [0.5, 1.5, 65, np.nan, "2"])
def test_equalizer_rejects_unsupported_samples_per_symbol(samples_per_symbol):
    with pytest.raises(widrow.WidrowError, match="samples_per_symbol"):
        widrow.Equalizer("qpsk", samples_per_symbol)


def test_command_accepts_fractional_rate_and_plots_offsets(run_cli):
    received = simulate_link(0, "qpsk", 2.4, 20, 1000, ppm=8000)[1]
    table = np.column_stack([np.arange(len(received)) / 2400, received.real, received.imag])
    np.savetxt("iq.csv", table, delimiter=",", header="time,I,Q", comments="")
    command = "equalize iq.csv qpsk --samples-per-symbol 2.4 --taps 20 --json"
    summary = json.loads(run_cli(f"{command} -o symbols.csv --plot link.png").out)
    assert summary["clock_offset"] == pytest.approx(8000, abs=100)
    assert len(widrow.read("symbols.csv").data) == summary["symbols"]
    assert json.loads(run_cli(f"{command} --no-synchronize").out)["clock_offset"] is None


def test_equalize_decodes_satellite_bursts():
    path = Path(os.environ.get("WIDROW_RECORDINGS", ""), "satellites", "pwsat2.flac")
    if not path.exists():
        pytest.skip("needs satellites/pwsat2.flac in WIDROW_RECORDINGS")
    recording = widrow.read(path)
    times = np.arange(len(recording.data)) / recording.fs
    baseband = signal.hilbert(recording.data[:, 0]) * np.exp(-2j * np.pi * 1500 * times)
    result = widrow.equalize(signal.resample_poly(baseband, 4800, int(recording.fs)), "bpsk", samples_per_symbol=4)
    assert [burst.locked for burst in result.bursts] == [True] * 3
    assert result.evm < 0.15

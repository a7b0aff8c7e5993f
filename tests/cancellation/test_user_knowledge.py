"""The options for what only the user knows, and the summary from which a user judges the result."""

import json

import numpy as np
import pandas as pd
import pytest
import soundfile
from cancellation.mixtures import compute_snr_db, compute_total_snr_db, make_crosstalk, make_eeg_with_blinks
from numpy.testing import assert_allclose
from scipy import signal

import widrow
from widrow.tasks.cancellation.breakdown import BreakdownAccumulator


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def make_shared_event(rng, sample_count=9000, delay=1):
    """Return a primary and a reference that both record an event, the clean primary, and the mask of other samples."""
    clean, noise, event = rng.standard_normal((3, sample_count))
    is_quiet = np.abs(np.arange(sample_count) - 0.7 * sample_count) > 1000
    event *= 10 * ~is_quiet
    reference = noise + event
    return clean + event + signal.lfilter([*np.zeros(delay), 3, -1], 1, reference), reference, clean + event, is_quiet


@pytest.mark.parametrize(("sample_count", "delay"), [(9000, 1), (9000, 700), (300_000, 1)])
def test_fit_mask_preserves_an_event_that_the_reference_records(sample_count, delay, rng):
    primary, reference, clean, is_quiet = make_shared_event(rng, sample_count, delay)
    result = widrow.cancel(primary, reference, fit_mask=is_quiet)
    assert compute_snr_db(result.cleaned[~is_quiet], clean[~is_quiet]) > 25
    assert compute_snr_db(result.cleaned[1000:4000], clean[1000:4000]) > 20
    assert "fitted to the selected samples" in str(result)


@pytest.mark.parametrize("options", [{}, {"live": True}, {"method": widrow.RLS(4)}, {"delay": 1}], ids=str)
def test_apply_equals_convolution_with_the_fitted_path(options, rng):
    primary, reference, _, _ = make_shared_event(rng)
    result = widrow.cancel(primary[:5000], reference[:5000], **options)
    response = np.roll(np.pad(result.path.weights[-1, :, 0], (0, 4000 - result.taps)), result.delay)
    expected = primary[5000:] - np.fft.irfft(np.fft.rfft(reference[5000:]) * np.fft.rfft(response))
    assert np.std((result.apply(primary[5000:], reference[5000:]) - expected)[100:-100]) < 1e-9


def test_paired_equals_separate_calls_and_applies_to_other_data(rng):
    clean, reference = rng.standard_normal((2, 3, 4000))
    primary = clean + np.array([[2], [-3], [0]]) * reference + np.roll(reference, 1, axis=0)
    result = widrow.cancel(primary, reference, axis=1, paired=True)
    assert_allclose(result.cleaned, [widrow.cancel(*pair).cleaned for pair in zip(primary, reference, strict=True)])
    assert list(result.taps > 0) == [True, True, False]
    assert_allclose(result.apply(primary, reference)[:, 20:-20], result.cleaned[:, 20:-20], atol=1e-9)
    live = widrow.cancel(primary, reference, axis=1, paired=True, live=True)
    assert_allclose(live.cleaned[1], widrow.cancel(primary[1], reference[1], live=True).cleaned)


def test_common_trend_is_named_and_removed_only_on_request(rng):
    bleaching = np.exp(-np.arange(3000) / 1500)
    clean = signal.lfilter([1], [1, -0.9], 3.0 * (rng.random(3000) < 0.005)) + 0.3 * rng.standard_normal(3000)
    primary, reference = clean + 20 * bleaching, bleaching + 0.05 * rng.standard_normal(3000)
    assert "common_trend" in str(widrow.cancel(primary, reference, taps=1))
    result = widrow.cancel(primary, reference, common_trend=True)
    assert compute_snr_db(result.cleaned, clean) > 6
    assert "common_trend" not in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fit_mask": np.ones(99, bool)}, r"each of the 100 samples, but has shape \(99,\)"),
        ({"fit_mask": np.arange(100)}, "dtype int64"),
        ({"fit_mask": np.arange(100) < 9}, "at most 9 consecutive samples, and at least 32"),
        ({"fit_mask": np.ones(100, bool), "live": True}, "fit_mask .* live=True"),
        ({"common_trend": True, "method": widrow.NLMS(2)}, "common_trend cannot be combined with method"),
        ({"paired": True}, "2 channels and 1 reference"),
    ],
)
def test_invalid_option_names_its_values(options, message):
    signals = np.random.default_rng(0).standard_normal((100, 3))
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(signals[:, :2], signals[:, 2], **options)


def test_wrong_channels_are_rejected():
    signals = np.random.default_rng(0).standard_normal((100, 3))
    with pytest.raises(widrow.WidrowError, match=r"\(2, 1\), but the signals have \(1, 1\)"):
        widrow.cancel(signals[:, :2], signals[:, 2]).apply(signals[:, 0], signals[:, 2])
    with pytest.raises(widrow.WidrowError, match="at least 2 channels"):
        widrow.cancel(signals[:, 0], crosstalk=True)
    with pytest.raises(widrow.WidrowError, match="identical"):
        widrow.cancel(signals[:, [0, 0]], crosstalk=True)
    with pytest.raises(widrow.WidrowError, match=r"hum=.*crosstalk=True.*enhance"):
        widrow.cancel(signals)


def test_band_figures_match_welch_spectra_for_any_block_size(rng):
    cleaned, noise = rng.standard_normal((2, 20_000, 2))
    primary = cleaned + 10 * signal.lfilter(*signal.butter(4, 10, fs=250), noise, axis=0)
    frequencies, psds = signal.welch(np.array([primary, cleaned]), 250, nperseg=2048, axis=1)
    for block_count in (1, 37):
        accumulator = BreakdownAccumulator(20_000, 250, np.ones(2))
        for blocks in zip(np.array_split(primary, block_count), np.array_split(cleaned, block_count), strict=True):
            accumulator.add_block(*blocks)
        breakdown = accumulator.build_breakdown()
        assert_allclose(breakdown.band_edges, [1, 3, 10, 30, 100])
        powers = np.add.reduceat(psds, np.searchsorted(frequencies, [0, *breakdown.band_edges]), axis=1)
        assert_allclose(breakdown.band_db, 10 * np.log10(powers[0] / powers[1]), atol=0.1)


def test_summary_gives_the_attenuation_of_a_line_with_little_power(rng):
    eeg = signal.lfilter([1], [1, -0.999], rng.standard_normal(15_000))
    result = widrow.cancel(eeg + np.sin(2 * np.pi * 50 * np.arange(15_000) / 250), hum=50, fs=250)
    assert result.removed_db < 0.1
    assert 20 < result.as_dict()["channels"][0]["hum"]["removed_db"] < 35


def test_summary_shows_how_much_inactive_intervals_changed():
    primary, reference, _ = make_eeg_with_blinks(np.random.default_rng(0), channel_count=2)
    results = widrow.cancel(primary, reference, fs=128), widrow.cancel(primary, reference, fs=128, method=widrow.RLS(1))
    safe, harmful = (result.as_dict()["channels"][0]["quiet_db"] for result in results)
    assert safe > 30 and harmful < 15
    assert "least interference, the change is" in str(results[1])


def test_fit_flags_equal_the_keywords(run_cli):
    primary, reference, _, is_quiet = make_shared_event(np.random.default_rng(0))
    for name, rows in (("all.npz", slice(None)), ("baseline.npz", slice(5000))):
        widrow.write(name, widrow.Recording(np.column_stack([primary, reference])[rows], 100, ["d", "x"]))
    summary = json.loads(run_cli("cancel all.npz -r x --fit-range :53,73.01: -o range.npz --json").out)
    assert len(summary["channels"][0]["band_db"]) == len(summary["band_edges"]) + 1
    assert_allclose(widrow.read("range.npz")["d"], widrow.cancel(primary, reference, fs=100, fit_mask=is_quiet).cleaned)
    run_cli("cancel all.npz -r x --fit-file baseline.npz -o file.npz")
    expected = widrow.cancel(primary[:5000], reference[:5000], fs=100).apply(primary, reference)
    assert_allclose(widrow.read("file.npz")["d"], expected)

    assert "START:STOP" in run_cli("cancel all.npz -r x --fit-range 60:10", 1).err
    assert "end at 90 s" in run_cli("cancel all.npz -r x --fit-range 100:200", 1).err
    widrow.write("other.npz", widrow.Recording(np.column_stack([primary, reference]), 200, ["d", "x"]))
    assert "at 200 Hz, but all.npz has d, x at 100 Hz" in run_cli("cancel all.npz -r x --fit-file other.npz", 1).err
    assert "is an input" in run_cli("cancel all.npz -r x --fit-file baseline.npz -o baseline.npz --force", 1).err


def test_crosstalk_flag_cleans_separate_tracks_and_the_channels_of_one_file(run_cli):
    microphones, clean = (0.1 * each for each in make_crosstalk(np.random.default_rng(0), seconds=9))
    for name, samples in (("host.wav", microphones[:, 0]), ("guest.wav", microphones[:, 1]), ("both.wav", microphones)):
        soundfile.write(name, samples, 8000, "FLOAT")
    run_cli("cancel host.wav guest.wav --crosstalk -o cleaned/ --jobs 1")
    run_cli("cancel both.wav --crosstalk -o cleaned.wav --plot cleaned.png")
    tracks = np.column_stack([soundfile.read(f"cleaned/{name}.wav")[0] for name in ("host", "guest")])
    assert compute_total_snr_db(tracks, clean) > compute_total_snr_db(microphones, clean) + 12
    assert_allclose(soundfile.read("cleaned.wav")[0], tracks, atol=1e-4)


def test_pandas_signals_are_matched_by_time_and_by_column(rng):
    reference = pd.DataFrame(rng.standard_normal((2000, 2)), pd.date_range("2020", periods=2000, freq="s"), ["a", "b"])
    primary = (reference.a - 3 * reference.b + 0.01 * rng.standard_normal(2000))[500:]
    result = widrow.cancel(primary, reference)
    assert result.delay == 0 and result.cleaned.std() < 0.011
    assert result.cleaned.index.equals(primary.index)
    assert result.apply(primary, reference[["b", "a"]]).std() < 0.011

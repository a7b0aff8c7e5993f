"""The signal of interest is preserved when the references contain it too."""

import pickle

import numpy as np
import pytest
from cancellation.mixtures import compute_total_snr_db, make_crosstalk, make_eeg_with_blinks, make_mixture
from numpy.testing import assert_allclose
from scipy import linalg, signal

import widrow
from widrow.tasks.cancellation.leakage import convolutive


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def process_in_chunks(canceller, primary, reference, chunk_size):
    starts = range(0, len(primary), chunk_size)
    return np.concatenate(
        [canceller.process(primary[k : k + chunk_size], reference[k : k + chunk_size]) for k in starts]
    )


@pytest.mark.parametrize(("channels", "min_snr_db"), [(slice(None), 13), (0, 8)], ids=["all", "one"])
def test_cancel_removes_blinks_and_preserves_eeg(channels, min_snr_db, rng):
    primary, reference, clean = make_eeg_with_blinks(rng)
    result = widrow.cancel(primary[:, channels], reference, fs=128)
    assert compute_total_snr_db(result.cleaned, clean[:, channels]) > min_snr_db
    assert "contains the signal of interest" in str(result)
    assert np.all(result.removed_db > 0)


def test_signal_leakage_overrides_detection():
    primary, reference, clean = make_eeg_with_blinks(np.random.default_rng(0), seconds=12, channel_count=2)
    forced, disabled = (widrow.cancel(primary, reference, fs=128, signal_leakage=value) for value in (True, False))
    assert compute_total_snr_db(forced.cleaned, clean) > compute_total_snr_db(disabled.cleaned, clean) + 5
    assert "contains the signal" not in str(disabled)
    with pytest.raises(widrow.WidrowError, match="signal_leakage must be True or False, not 'yes'"):
        widrow.cancel(primary, reference, signal_leakage="yes")


def test_leakage_model_is_independent_of_units_and_tolerates_gaps(rng):
    primary, reference, clean = make_eeg_with_blinks(rng)
    expected = widrow.cancel(primary, reference, fs=128).cleaned
    scaled = widrow.cancel(1e-6 * primary, reference * [1e150, 1e-150], fs=128).cleaned
    assert_allclose(1e6 * scaled, expected, atol=0.01)
    primary[:3000, 7] = primary[5000:5100] = np.nan
    cleaned = widrow.cancel(primary, reference, fs=128).cleaned
    assert np.array_equal(np.isnan(cleaned), np.isnan(primary))
    assert compute_total_snr_db(cleaned[:5000, :7], clean[:5000, :7]) > 14


def test_steady_reference_is_cancelled_beside_leaking_ones(rng):
    primary, reference, clean = make_eeg_with_blinks(rng, channel_count=4)
    noise = rng.standard_normal(len(primary))
    primary += 5 * np.convolve(noise, [0, 1, -0.5])[: len(noise), np.newaxis]
    result = widrow.cancel(primary, np.column_stack([reference, noise]), fs=128)
    assert compute_total_snr_db(result.cleaned, clean) > 10


def test_apply_separates_sources_in_other_data(rng):
    primary, reference, clean = make_eeg_with_blinks(rng, seconds=90)
    result = pickle.loads(pickle.dumps(widrow.cancel(primary[:7680], reference[:7680], fs=128)))
    assert compute_total_snr_db(result.apply(primary[7680:] + 50, reference[7680:] - 20), clean[7680:]) > 13


def test_intermittent_interference_through_a_filter_is_not_taken_for_leakage(rng):
    _, noise, clean = make_mixture(rng, 20_000)
    reference = noise * np.where(np.arange(20_000) % 2500 < 500, 10, 1)
    result = widrow.cancel(clean + signal.lfilter([0.3, 1, -0.6], 1, reference), reference, fs=360)
    assert result.report.get_notes() == []
    assert compute_total_snr_db(result.cleaned, clean) > 30


def test_canceller_removes_blinks_for_any_chunking_and_after_loading(rng, tmp_path):
    primary, reference, clean = make_eeg_with_blinks(rng, channel_count=4)
    expected = widrow.cancel(primary, reference, fs=128, live=True)
    assert compute_total_snr_db(expected.cleaned[4096:], clean[4096:]) > 10
    assert np.all(expected.taps > 0)
    canceller = widrow.Canceller(fs=128)
    first = process_in_chunks(canceller, primary[:5000], reference[:5000], 333)
    widrow.save(canceller, tmp_path / "canceller.json")
    second = process_in_chunks(widrow.load(tmp_path / "canceller.json"), primary[5000:], reference[5000:], 57)
    assert_allclose(np.concatenate([first, second]), expected.cleaned, atol=1e-6)


def test_cancel_removes_crosstalk_and_preserves_talker(rng):
    microphones, clean = make_crosstalk(rng)
    input_snr_db = compute_total_snr_db(microphones[:, 0], clean[:, 0])
    offline = widrow.cancel(*microphones.T, fs=8000)
    assert compute_total_snr_db(offline.cleaned, clean[:, 0]) > input_snr_db + 12
    live = widrow.cancel(*microphones.T, fs=8000, live=True)
    assert compute_total_snr_db(live.cleaned, clean[:, 0]) > input_snr_db + 4
    chunked = process_in_chunks(canceller := widrow.Canceller(fs=8000), *np.ascontiguousarray(microphones.T), 80)
    assert_allclose(chunked[canceller.latency :], live.cleaned[: -canceller.latency], atol=1e-4)


def test_crosstalk_preserves_a_talker_who_is_never_interrupted(rng):
    microphones, clean = make_crosstalk(rng)
    is_first = np.arange(len(clean)) // 12_000 % 2 == 0
    rows = is_first & np.roll(is_first, 1000)
    result = widrow.cancel(microphones[rows], fs=8000, crosstalk=True)
    assert compute_total_snr_db(result.cleaned[:, 0], clean[rows, 0]) > 20
    assert result.cleaned[:, 1].var() < 0.1 * microphones[rows, 1].var()


def test_leakage_response_matches_weighted_least_squares(rng):
    source = signal.lfilter([1], [1, -0.5], rng.standard_normal(4000))
    target, weights = np.roll(source, 7) + rng.standard_normal(4000), np.repeat(rng.random(8), 500)
    regressors = linalg.toeplitz(np.pad(source, (3, 0))[:4000], np.zeros(32)) * np.sqrt(weights)[:, np.newaxis]
    expected = linalg.lstsq(regressors, target * np.sqrt(weights))[0]
    assert_allclose(convolutive._fit_response(source, target, weights, 3, 32), expected, atol=1e-3)


def test_paired_cancel_preserves_transients_that_leak_into_the_reference(rng):
    events = signal.lfilter([1], [1, -0.97], 8.0 * (rng.random((12_000, 2)) < 0.004), axis=0)
    background = rng.standard_normal((12_000, 2))
    reference = background + 0.15 * events
    primary = events + 0.7 * background + rng.standard_normal((12_000, 2))
    result = widrow.cancel(primary, reference, fs=30, paired=True)
    events -= events.mean(axis=0)
    assert np.all(np.vecdot(result.cleaned.T, events.T) > 0.85 * np.vecdot(events.T, events.T))
    assert np.all(np.diff(result.cleaned, axis=0).var(axis=0) < 0.85 * np.diff(primary, axis=0).var(axis=0))


def test_average_reference_copies_no_spikes_to_other_electrodes(rng):
    spikes = np.convolve(rng.random(12_000) < 0.003, -25 * np.diff(np.hanning(10)), "same")
    common = signal.lfilter([2], [1, -0.95], rng.standard_normal((12_000, 1)), axis=0)
    clean = rng.standard_normal((12_000, 8)) + np.outer(spikes, np.arange(8) == 0)
    primary = clean + common * rng.uniform(0.8, 1.2, 8)
    cleaned = widrow.cancel(primary, primary.mean(axis=1)).cleaned
    assert_allclose(spikes @ cleaned / (spikes @ spikes), np.arange(8) == 0, atol=0.05)
    assert compute_total_snr_db(cleaned, clean) > 7


@pytest.mark.parametrize(("static_gain", "expected_gain"), [(100, 1), (0, 0)], ids=["target", "carrier offset"])
def test_doppler_shifted_copy_is_preserved_unless_it_is_the_main_path(static_gain, expected_gain, rng):
    reference, noise = rng.standard_normal((2, 16_000, 2)) @ [1, 1j]
    shifted = 2 * np.roll(reference, 2) * np.exp(2j * np.pi * 11.3 * np.arange(16_000) / 16_000)
    cleaned = widrow.cancel(static_gain * reference + shifted + 0.3 * noise, reference).cleaned
    assert np.var(cleaned - 0.3 * noise - expected_gain * shifted) < 0.01 * shifted.var()


@pytest.mark.parametrize("is_filtered", [False, True])
def test_cancel_removes_qrs_from_recorded_emg(is_filtered, recordings):
    data = np.load(recordings / "emg/diaphragm.npz")
    ecg, emg = data["ecg"][:40_000].astype(float), data["emg"][:40_000, 2].astype(float)
    passband = signal.butter(4, (20, 500), "band", fs=2000, output="sos")
    filtered_ecg, filtered_emg = signal.sosfiltfilt(passband, [ecg, emg])
    cleaned = widrow.cancel(*((filtered_emg, filtered_ecg) if is_filtered else (emg, ecg)), fs=2000).cleaned
    cleaned = cleaned if is_filtered else signal.sosfiltfilt(passband, cleaned)
    beats = signal.find_peaks(filtered_ecg[100:-100], 0.6 * filtered_ecg.max(), distance=800)[0]
    windows = beats[:, np.newaxis] + np.arange(40, 160)
    ratios = cleaned[windows].var(axis=1) / filtered_emg[windows].var(axis=1)
    assert 0.01 < np.quantile(ratios, 0.25) < 0.12  # the other beats coincide with breaths


@pytest.mark.parametrize("band_hz", [(3, 100), (1, 40)])
def test_band_passed_maternal_beats_are_not_mistaken_for_leaking_transients(band_hz, recordings):
    recording = widrow.read(recordings / "nifecgdb/ecgca300.edf")
    bandpass = signal.butter(3, band_hz, "bandpass", fs=recording.fs, output="sos")
    leads = signal.sosfiltfilt(bandpass, recording.data[:20_000], axis=0)
    assert widrow.cancel(leads[:, 3], leads[:, 0], fs=recording.fs).removed_db > 5

"""Hum and other lines, removed without a reference."""

import pickle

import edfio
import numpy as np
import pytest
from cancellation.mixtures import compute_snr_db, make_ecg, make_mains_hum
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, signal

import widrow
from widrow.tasks.cancellation.hum.knots import Knots
from widrow.tasks.cancellation.hum.smoothing import fit_trajectory

FS = 250


@pytest.fixture(params=range(3), ids="seed{}".format)
def rng(request):
    return np.random.default_rng(request.param)


def make_eeg(rng, seconds=30, channel_count=1, fs=FS):
    """Return noise of unit variance whose spectrum falls with frequency."""
    shape = (seconds * fs, channel_count)
    eeg = signal.lfilter([1], [1, -0.95], rng.standard_normal(shape), axis=0) + 0.3 * rng.standard_normal(shape)
    return (eeg / eeg.std()).squeeze()


def make_tone(frequency, sample_count, fs=FS):
    return np.sin(2 * np.pi * frequency / fs * np.arange(sample_count) + 1)


def get_gain(cleaned, component):
    return np.vdot(cleaned, component) / np.vdot(component, component)


def make_gate(rng, sample_count):
    return np.searchsorted(np.cumsum(rng.uniform(2, 5, 30)), np.arange(sample_count) / FS) % 2


def compute_best_notch_snr_db(primary, clean_signal, frequencies, apply_filter, fs=FS):
    cascades = ([np.concatenate(signal.iirnotch(f, f / width, fs)) for f in frequencies] for width in (0.5, 1, 2, 4, 8))
    return max(compute_snr_db(apply_filter(sections, primary), clean_signal) for sections in cascades)


def test_smoother_matches_dense_solution(rng):
    count = 60
    observations = np.exp(0.1j * np.arange(count)) + 0.1 * rng.standard_normal(count)
    weights, is_connected = rng.uniform(50, 150, count), np.arange(count - 1) != 25
    slopes = np.diff(np.eye(count), axis=0)[is_connected]
    curvatures = np.diff(np.eye(count), 2, axis=0)[is_connected[1:] & is_connected[:-1]]
    fits = []
    for penalty in weights.mean() * 10.0 ** np.arange(9, -2, -1):
        precision = np.diag(weights) + penalty * (curvatures.T @ curvatures + 1e-3 * slopes.T @ slopes)
        values = linalg.solve(precision, weights * observations)
        misfit = np.vdot(observations, weights * (observations - values)).real
        fits.append((misfit + np.linalg.slogdet(precision)[1] - len(slopes) * np.log(penalty), values))
    cost, expected = min(fits, key=lambda fit: fit[0])
    trajectory = fit_trajectory(observations, weights, is_connected)
    assert_allclose(trajectory.values, expected, atol=1e-8)
    assert trajectory.log_evidence == pytest.approx(fits[0][0] - cost, abs=0.1)


def test_subtraction_matches_direct_synthesis(rng):
    knots, orders = Knots(np.array([0, 200]), 15, np.ones(200, bool)), np.array([1, 2, 5])
    phases = 0.4 * knots.times + rng.standard_normal(len(knots))
    amplitudes = rng.standard_normal((3, len(knots), 4)).view(complex)
    rows, times = np.zeros((2, 200)), np.arange(200)
    knots.subtract(rows, phases, orders, amplitudes)
    phasors = np.exp(1j * np.interp(times, knots.times, phases))
    expected = sum(
        np.interp(times, knots.times, each[:, 1]) * phasors**k for k, each in zip(orders, amplitudes, strict=True)
    )
    assert_allclose(-rows[1], expected.real, atol=1e-10)


def test_intermittent_hum_is_removed_better_than_by_the_best_notch(rng):
    eeg = make_eeg(rng)
    primary = eeg + make_gate(rng, len(eeg)) * make_mains_hum(len(eeg), FS, 50, {1: 4})
    cleaned = widrow.cancel(primary, hum="auto", fs=FS).cleaned
    assert compute_snr_db(cleaned, eeg) > compute_best_notch_snr_db(primary, eeg, [50], signal.sosfiltfilt) + 8


def test_hum_is_removed_across_unmarked_lost_samples(rng):
    eeg = make_eeg(rng)
    is_received = np.ones(len(eeg), bool)
    is_received[rng.integers(len(eeg), size=15)] = False
    primary = (eeg + make_mains_hum(len(eeg), FS, 60, {1: 8}))[is_received]
    assert compute_snr_db(widrow.cancel(primary, hum=60, fs=FS).cleaned, eeg[is_received]) > 18


def test_gradual_change_of_coupling_adds_no_spike(rng):
    eeg = 0.02 * make_eeg(rng)
    gains = np.interp(np.arange(len(eeg)), [3000, 3008], [1, 0.5 * np.exp(1j)])
    primary = eeg + (gains * np.exp(2j * np.pi * 60 / FS * np.arange(len(eeg)))).real
    removed = widrow.cancel(primary, hum=60, fs=FS).interference
    assert np.abs(signal.sosfiltfilt(signal.butter(6, 35, fs=FS, output="sos"), removed)[100:-100]).max() < 0.03


@pytest.mark.parametrize(("hum", "frequencies"), [("auto", (50, 60)), ([16.7, 50], (16.7, 50.03))])
def test_several_sources_are_removed(hum, frequencies, rng):
    ecg = make_ecg(rng, 30 * 360, 360)
    primary = (
        ecg + make_mains_hum(len(ecg), 360, frequencies[0], {1: 1, 3: 0.2}) + make_tone(frequencies[1], len(ecg), 360)
    )
    result = widrow.cancel(primary, hum=hum, fs=360)
    assert compute_snr_db(result.cleaned, ecg) > 22
    assert_allclose([each.frequency for each in result.hums], frequencies, atol=0.05)


def test_every_harmonic_of_a_buzz_is_removed(rng):
    noise = 0.3 * make_eeg(rng, 6, fs=16_000)
    buzz = make_mains_hum(len(noise), 16_000, 50, dict.fromkeys(range(1, 156), 0.05))
    result = widrow.cancel(noise + buzz, hum=50, fs=16_000)
    assert compute_snr_db(result.cleaned, noise) > 17
    assert len(result.hum.harmonics) >= 150
    assert "harmonics up to order" in str(result)


def test_epochs_are_returned_in_their_shape(rng):
    eeg = make_eeg(rng, 60, 4)
    primary = eeg + np.outer(make_mains_hum(len(eeg), FS, 50, {1: 2, 2: 0.4}), [1, -0.5, 2, 0.7])
    indices = 370 * np.arange(40)[:, np.newaxis] + rng.integers(100, size=(40, 1)) + np.arange(200)
    result = widrow.cancel(primary[indices].swapaxes(1, 2), hum=50, fs=FS, axis=-1)
    assert result.cleaned.shape == (40, 4, 200)
    assert result.uncleaned.shape == (40, 200)
    assert compute_snr_db(result.cleaned, eeg[indices].swapaxes(1, 2)) > 27
    assert "hum at 50.0" in str(result)


def test_channel_whose_hum_differs_from_the_others_is_cleaned(rng):
    eeg, hum = make_eeg(rng, 30, 4), make_mains_hum(30 * FS, FS, 50, {1: 1})
    primary = eeg + hum[:, np.newaxis]
    primary[4000:, 2] += 30 * hum[4000:]
    cleaned = widrow.cancel(primary, hum=50, fs=FS).cleaned
    cleaned[3990:4010] = eeg[3990:4010]  # the change itself is cross-faded
    assert min(compute_snr_db(cleaned[:, k], eeg[:, k]) for k in range(4)) > 20


def test_gaps_and_constant_runs_are_unchanged(rng):
    eeg = make_eeg(rng, 30, 3)
    primary = eeg + make_mains_hum(len(eeg), FS, 50, {1: 3})[:, np.newaxis]
    primary[1000:2000, 0] = eeg[1000:2000, 0] = 0.25
    primary[3000:3700, 1] = primary[::97, 2] = np.nan
    cleaned = widrow.cancel(primary, hum=50, fs=FS).cleaned
    assert_array_equal(cleaned[1000:2000, 0], 0.25)
    assert_array_equal(np.isnan(cleaned), np.isnan(primary))
    assert np.nanvar(cleaned - eeg, axis=0).max() < 0.003


@pytest.mark.parametrize("fs", [101, 128])
def test_spike_is_preserved_and_does_not_spread(fs, rng):
    eeg = make_eeg(rng, 20, 5, fs)
    eeg[10 * fs] += 1e4
    result = widrow.cancel(eeg + make_mains_hum(len(eeg), fs, 16.7, {1: 2})[:, np.newaxis], hum=16.7, fs=fs)
    assert np.abs(result.cleaned - eeg).max() < 0.5
    assert "hum at 16.7" in str(result)


@pytest.mark.parametrize("scale", [1e-200, 1e150])
def test_result_does_not_depend_on_units(scale, rng):
    primary = make_eeg(rng, 10) + make_mains_hum(10 * FS, FS, 50, {1: 2})
    expected = widrow.cancel(primary, hum=50, fs=FS).cleaned
    assert_allclose(widrow.cancel(scale * primary, hum=50, fs=FS).cleaned / scale, expected, atol=1e-4)


@pytest.mark.parametrize("frequency", [247, 294])
def test_lone_tone_is_not_taken_for_a_harmonic(frequency, rng):
    primary = make_tone(frequency, 40_000, 8000) + 0.01 * rng.standard_normal(40_000)
    assert_array_equal(widrow.cancel(primary, hum="auto", fs=8000).cleaned, primary)


@pytest.mark.parametrize("live", [False, True])
def test_evoked_responses_are_not_taken_for_aliases(live, rng):
    responses = [0.3 * make_tone(frequency, 30 * FS) for frequency in (10, 20, 30, 40)]
    background = make_eeg(rng)
    cleaned = widrow.cancel(background + sum(responses) + 3 * make_tone(60, 30 * FS), hum=60, fs=FS, live=live).cleaned
    assert_allclose([get_gain(cleaned - background, each) for each in responses], 1, atol=0.01)
    assert get_gain(cleaned - background, make_tone(60, 30 * FS)) < 0.05


def test_gamma_bursts_beside_the_line_are_preserved(rng):
    eeg, times = make_eeg(rng), np.arange(30 * FS) / FS
    bursts = np.exp(-(((times % 1.7 - 0.8) / 0.1) ** 2)) * make_tone(48, len(eeg))
    cleaned = widrow.cancel(eeg + bursts + make_mains_hum(len(eeg), FS, 50, {1: 3}), hum=50, fs=FS).cleaned
    assert get_gain(cleaned - eeg, bursts) > 0.95
    assert compute_snr_db(cleaned, eeg + bursts) > 25


def test_summary_gives_line_levels_and_names_a_line_that_was_not_requested(rng):
    eeg = make_eeg(rng)
    result = widrow.cancel(eeg + make_mains_hum(len(eeg), FS, 50, {1: 2}) + make_tone(37.3, len(eeg)), hum=50, fs=FS)
    line = result.as_dict()["channels"][0]["hum"]["lines"][0]
    assert line["before_db"] > 30
    assert -7 < line["after_db"] < 3  # one bin of 0.25 Hz
    assert "use hum=[50, 37.3] or --hum 50,37.3" in str(result)
    assert get_gain(result.cleaned - eeg, make_tone(37.3, len(eeg))) == pytest.approx(1, abs=0.01)


def test_long_recording_has_one_bounded_frequency_track():
    eeg = make_eeg(np.random.default_rng(0), 3000)
    result = widrow.cancel(eeg + make_mains_hum(len(eeg), FS, 50, {1: 2}), hum=50, fs=FS)
    times, frequencies = np.transpose(result.hum.track)
    assert compute_snr_db(result.cleaned, eeg) > 28
    assert len(times) <= 512
    assert np.median(np.abs(frequencies - 50 - 0.04 * np.sin(0.3 * times / FS))) < 0.005
    titles = [axes.get_title() for axes in widrow.plot(result).axes]
    assert {"50.0 Hz", "Frequency less the nominal (Hz)"} <= set(titles)


def test_jumps_in_a_time_column_are_change_points(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    eeg, is_received = make_eeg(rng), np.arange(30 * FS) % 701 > 2
    table = np.column_stack([np.arange(len(eeg)) / FS, eeg + make_mains_hum(len(eeg), FS, 50, {1: 0.5})])[is_received]
    np.savetxt("eeg.csv", table, delimiter=",", header="time,eeg", comments="")
    assert widrow.read("eeg.csv").discontinuities == tuple(range(698, 7000, 698))
    run_cli("cancel eeg.csv --hum 16.7,50 -o cleaned.csv")
    assert compute_snr_db(widrow.read("cleaned.csv")["eeg"], eeg[is_received]) > 27


def test_records_of_a_discontinuous_edf_file_are_change_points(tmp_path):
    path = tmp_path / "night.edf"
    edfio.Edf([edfio.EdfSignal(np.arange(400.0), 100)], annotations=[]).write(path)
    content = path.read_bytes().replace(b"EDF+C", b"EDF+D").replace(b"+2\x14", b"+7\x14").replace(b"+3\x14", b"+8\x14")
    path.write_bytes(content)
    assert widrow.read(path).discontinuities == (200,)


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((500,), {"hum": 60, "fs": 100}, r"hum=60 must be below the Nyquist frequency, 50 Hz at fs=100"),
        ((500,), {"hum": [50, 125], "fs": 250}, "hum=125 must be below"),
        ((500,), {"hum": [], "fs": 250}, "from 1 to 16 frequencies, got 0"),
        ((500,), {"hum": [50, "60"], "fs": 250}, "not '60'"),
        ((500,), {"hum": 50, "fs": 250, "discontinuities": [501]}, "discontinuities.* 501"),
        ((5, 2, 100), {"hum": 50, "fs": 250}, r"\(epochs, channels, times\), with axis=-1"),
        ((50, 2, 10), {"hum": 50, "fs": 250, "axis": -1}, "10 samples.* fewer than 5 cycles"),
    ],
)
def test_invalid_hum_arguments_are_named(shape, options, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(np.random.default_rng(0).standard_normal(shape), **options)


def test_live_intermittent_hum_is_removed_as_well_as_by_the_best_causal_notch(rng):
    eeg = make_eeg(rng, 60)
    primary = eeg + make_gate(rng, len(eeg)) * make_mains_hum(len(eeg), FS, 50, {1: 4})
    cleaned = widrow.Canceller(FS, hum="auto").process(primary)
    assert compute_snr_db(cleaned, eeg) > compute_best_notch_snr_db(primary, eeg, [50], signal.sosfilt)


def test_live_signal_without_hum_is_nearly_unchanged(rng):
    ecg = make_ecg(rng, 20 * 360, 360)
    assert compute_snr_db(widrow.Canceller(360, hum="auto").process(ecg), ecg) > 45


def test_live_hum_survives_silence_gaps_and_glitches(rng):
    eeg = make_eeg(rng)
    primary = eeg + make_mains_hum(len(eeg), FS, 50, {1: 3})
    primary[:300], primary[2000:2500], primary[3000:3100], primary[4000] = 0, 2, np.nan, 1e200
    cleaned = widrow.Canceller(FS, hum=50).process(primary)
    assert_array_equal(cleaned[2002:2500], 2)
    assert_array_equal(np.isnan(cleaned), np.isnan(primary))
    assert compute_snr_db(cleaned[4500:], eeg[4500:]) > 18


@pytest.mark.parametrize("fs", [250, 8000])
def test_live_hum_list_gives_the_same_output_in_any_chunks_and_after_pickling(fs):
    eeg = 0.1 * make_eeg(np.random.default_rng(0), 4, 2, fs)
    primary = eeg + (make_tone(16.7, len(eeg), fs) + make_tone(50, len(eeg), fs))[:, np.newaxis]
    expected = widrow.Canceller(fs, hum=[16.7, 50]).process(primary)
    canceller, chunks = widrow.Canceller(fs, hum=[16.7, 50]), []
    for chunk in np.split(primary, [1, 8, 503, 777]):
        canceller = pickle.loads(pickle.dumps(canceller))
        chunks.append(canceller.process(chunk))
    assert_allclose(np.concatenate(chunks), expected, atol=1e-6)
    assert "hum=[16.7, 50.0]" in repr(canceller)
    assert compute_snr_db(expected[2 * fs :], np.roll(eeg, canceller.latency, axis=0)[2 * fs :]) > 10

"""`cancel` on MNE's Raw, Epochs and Evoked."""

import numpy as np
import pytest

import widrow
from widrow.mne_metadata import find_bad_intervals, find_discontinuities

mne = pytest.importorskip("mne")

from mne_scenes import EEG_NAMES, FS, SAMPLE_COUNT, add_bad_interval, compute_snr_db, make_raw  # noqa: E402


@pytest.fixture
def scene(rng):
    return make_raw(rng)


def make_epochs(raw, **options):
    return mne.Epochs(raw, mne.find_events(raw), tmin=-0.2, tmax=0.45, **options)


@pytest.mark.parametrize("reference", ["eog", "EOG", "?EOG", ["veog", "HEOG"], "VEOG,HEOG"])
def test_raw_gives_the_result_of_its_arrays(scene, reference):
    raw, _ = scene
    raw.annotations.append(raw.first_time + 3, 1, "note")
    original = raw.get_data()
    result = widrow.cancel(raw, reference)
    expected = widrow.cancel(original[:3], original[3:5], fs=FS, axis=1)
    np.testing.assert_array_equal(result.cleaned.get_data(), np.vstack([expected.cleaned, original[3:]]))
    np.testing.assert_array_equal(result.interference.get_data(), expected.interference)
    np.testing.assert_array_equal(raw.get_data(), original)
    assert (result.cleaned.first_samp, result.cleaned.annotations) == (raw.first_samp, raw.annotations)
    assert (result.channels, result.references) == (EEG_NAMES, ["VEOG", "HEOG"])


def test_input_that_is_not_loaded_stays_so(scene, tmp_path):
    raw, clean = scene
    raw.save(tmp_path / "a_raw.fif")
    raw = mne.io.read_raw(tmp_path / "a_raw.fif")
    epochs = make_epochs(raw)
    assert compute_snr_db(widrow.cancel(raw, "eog").cleaned.get_data("eeg"), clean) > 22
    assert widrow.cancel(epochs, "eog").cleaned.preload and not (raw.preload or epochs.preload)


def test_bad_channels_are_neither_cleaned_nor_used(scene):
    raw, _ = scene
    raw.info["bads"] = ["Cz", "HEOG"]
    result = widrow.cancel(raw, "eog")
    assert (result.channels, result.references) == (["Fz", "Pz"], ["VEOG"])
    assert result.cleaned.info["bads"] == ["Cz", "HEOG"]
    np.testing.assert_array_equal(result.cleaned.get_data(["Cz"]), raw.get_data(["Cz"]))
    assert widrow.cancel(raw, "eog", picks="Cz").channels == ["Cz"]
    with pytest.raises(widrow.WidrowError, match="marked bad"):
        widrow.cancel(raw, "HEOG")


def test_meg_is_cleaned_with_reference_sensors(scene):
    raw, clean = scene
    info = mne.create_info(raw.ch_names, FS, ["mag", "grad", "mag", "ref_meg", "ref_meg", "stim"])
    result = widrow.cancel(mne.io.RawArray(1e-8 * raw.get_data(), info), "ref_meg", picks="meg")
    assert compute_snr_db(result.cleaned.get_data(EEG_NAMES), 1e-8 * clean) > 22


@pytest.mark.parametrize("options", [{}, {"hum": 50}, {"live": True}])
def test_bad_intervals_do_not_affect_other_samples(scene, options):
    outputs = []
    for amplitude in (0, 0.01):
        raw = scene[0].copy()
        for start, stop in (0, 90), (2000, 2400), (2420, 2500), (5900, SAMPLE_COUNT):
            add_bad_interval(raw, start, stop, amplitude)
        outputs.append(widrow.cancel(raw, "eog", **options).cleaned)
    np.testing.assert_array_equal(*(output.get_data(reject_by_annotation="omit") for output in outputs))
    assert np.isfinite(outputs[1].get_data()).all()
    assert compute_snr_db(outputs[0].get_data("eeg")[:, 2000:2400], scene[1][:, 2000:2400]) > 15


def test_hum_alone_uses_line_frequency_and_cleans_bad_intervals(scene):
    raw, clean = scene
    tone = 1e-4 * np.sin(2 * np.pi * 50 * raw.times)
    raw[:3, :] = clean + tone + 1e-4 * np.sin(2 * np.pi * 60 * raw.times)
    raw.info["line_freq"] = 60
    add_bad_interval(raw, 2000, 2400, 0)
    cleaned = widrow.cancel(raw, hum="auto").cleaned.get_data("eeg") - tone
    assert compute_snr_db(cleaned, clean) > 15
    assert compute_snr_db(cleaned[:, 2000:2400], clean[:, 2000:2400]) > 10


def test_hum_auto_removes_an_aliased_line_frequency(rng):
    noise = 1e-6 * rng.standard_normal((1, 3000))
    raw = mne.io.RawArray(noise + 1e-5 * np.sin(2 * np.pi * 0.6 * np.arange(3000)), mne.create_info(1, 100, "eeg"))
    raw.info["line_freq"] = 60
    assert compute_snr_db(widrow.cancel(raw, hum="auto").cleaned.get_data(), noise) > 15


def test_paused_acquisition_stays_flat(scene):
    raw, _ = scene
    raw[:, 1000:1400] = 0
    raw.annotations.append(raw.first_time + 5, 2, "BAD_ACQ_SKIP")
    assert not widrow.cancel(raw, "eog").cleaned.get_data(start=1000, stop=1400).any()


def test_annotations_give_sample_indices(scene):
    raw = mne.concatenate_raws([scene[0], scene[0].copy()])
    onsets = raw.first_time + np.array([99.5, 300, 500, 700]) / FS
    raw.annotations.append(onsets, [9, 0, 1, 1], ["boundary", "New Segment/", "Comment/bad_eye", "note"])
    assert find_discontinuities(raw) == (100, 300, SAMPLE_COUNT)
    assert find_bad_intervals(raw).tolist() == [[500, 700], [SAMPLE_COUNT, SAMPLE_COUNT]]


def test_concatenated_runs_may_differ_in_offset(rng):
    (first, first_clean), (second, second_clean) = make_raw(rng), make_raw(rng)
    second[:5, :] = second.get_data(range(5)) + np.array([[20], [-10], [3], [1], [-20]]) * 1e-4
    runs = np.split(widrow.cancel(mne.concatenate_raws([first, second]), "eog").cleaned.get_data("eeg"), 2, axis=1)
    assert min(map(compute_snr_db, runs, (first_clean, second_clean), strict=True)) > 22


def test_epochs_keep_their_baseline_and_exclude_bad_intervals(scene):
    raw, clean = scene
    expected = raw.copy()
    expected[:3, :] = clean
    add_bad_interval(raw, 2080, 2150)
    epochs = make_epochs(raw, reject_by_annotation=False, preload=True)
    result = widrow.cancel(epochs, "eog")
    cleaned, is_good = result.cleaned.get_data("eeg"), np.arange(len(epochs)) != 10
    assert compute_snr_db(cleaned[is_good], make_epochs(expected).get_data("eeg")[is_good]) > 15
    np.testing.assert_allclose(cleaned[..., epochs.times <= 0].mean(axis=-1), 0, atol=1e-15)
    np.testing.assert_allclose(cleaned + result.interference.get_data(), epochs.get_data("eeg"), atol=1e-15)
    np.testing.assert_array_equal(result.cleaned.events, epochs.events)


def test_transient_cut_by_a_splice_is_no_step(rng):
    reference = np.convolve(rng.standard_normal(6000), np.ones(20), "same")
    reference[2960:3000] += np.linspace(0, 100, 40)
    primary = reference + rng.standard_normal(6000)
    primary[2960:3000] -= np.linspace(0, 100, 40)
    notes = [widrow.cancel(primary, reference, discontinuities=each).report.get_notes() for each in (None, [3000])]
    assert ["has a step" in "".join(each) for each in notes] == [True, False]


def test_evoked_is_cleaned_alone_or_with_a_fitted_model(scene):
    raw, clean = scene
    evoked = make_epochs(raw).average(picks="all")
    result = widrow.cancel(raw, "eog")
    raw[:3, :] = clean
    expected = make_epochs(raw).average().data
    for cleaned, min_snr_db in (result.apply(evoked), 20), (widrow.cancel(evoked, "eog").cleaned, 6):
        assert isinstance(cleaned, mne.Evoked) and cleaned.nave == evoked.nave
        assert compute_snr_db(cleaned.get_data("eeg"), expected) > min_snr_db
    with pytest.raises(widrow.WidrowError, match="VEOG, HEOG"):
        result.apply(evoked.pick("eeg"))


def test_summary_and_plot_name_channels_after_the_copy_changes(scene):
    result = widrow.cancel(scene[0], "eog")
    result.cleaned.pick(["Cz"]).crop(0, 1)
    assert "Pz:" in str(result) and "from VEOG" in str(result)
    assert result.as_dict()["channels"][0]["name"] == "Fz"
    assert widrow.plot(result, channels="Pz", managed=False).axes[0].get_ylabel() == "Pz (V)"


def test_reference_may_be_an_array(scene):
    raw, clean = scene
    result = widrow.cancel(raw.copy().pick("eeg"), raw.get_data("eog"))
    assert compute_snr_db(result.cleaned.get_data(), clean) > 22
    with pytest.raises(widrow.WidrowError, match="2 references"):
        result.apply(raw, raw.get_data("VEOG"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": "ecg"}, "types eeg, eog, stim, has no channel 'ecg'"),
        ({"reference": [3, 4]}, "channel types, names or patterns"),
        ({"reference": "eog", "picks": [0]}, "picks must be"),
        ({"reference": "eog", "picks": "eog"}, "no good channel"),
        ({"reference": "eog", "fs": 250}, "sfreq'] is 200"),
        ({}, "reference"),
    ],
)
def test_invalid_argument_is_named(scene, arguments, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(scene[0], **arguments)


def test_other_tasks_reject_an_object_by_name(scene):
    with pytest.raises(widrow.WidrowError, match="MNE object"):
        widrow.predict(scene[0])


def test_entirely_bad_recording_is_rejected(scene):
    add_bad_interval(scene[0], 0, SAMPLE_COUNT)
    with pytest.raises(widrow.WidrowError, match="annotated as bad"):
        widrow.cancel(scene[0], "eog")


@pytest.mark.parametrize("source", ["STI", "stim", "pulse", "array", "indices", "epochs"])
def test_events_are_found_from_the_first_sample(scene, source):
    raw, clean = scene
    events = mne.find_events(raw)
    indices = events[:, 0] - raw.first_samp
    raw.annotations.append(events[:, 0] / FS, 0, "pulse")
    raw[:3, :] = clean + np.convolve(raw.get_data("stim")[0] > 0, 3e-4 * np.hanning(20))[:SAMPLE_COUNT]
    add_bad_interval(raw, 2000, 2050)
    if source == "epochs":
        result = widrow.cancel(make_epochs(raw), events=events)
        np.testing.assert_array_equal(result.events, 40 + 131 * np.arange(len(result.cleaned)))
    else:
        result = widrow.cancel(raw, events={"array": events, "indices": indices}.get(source, source))
        np.testing.assert_array_equal(result.events, indices)
        assert compute_snr_db(result.cleaned.get_data("eeg")[:, 2050:], clean[:, 2050:]) > 12


@pytest.mark.parametrize(("events", "message"), [("VEOG", "not a channel of trigger codes"), ("x", "0 channels")])
def test_invalid_events_are_named(scene, events, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.cancel(scene[0], events=events)

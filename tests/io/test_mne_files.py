"""FIF, BrainVision and EEGLAB files, and the other formats that MNE reads."""

import edfio
import numpy as np
import pytest

import widrow

mne = pytest.importorskip("mne")

from mne_scenes import FS, SAMPLE_COUNT, add_bad_interval, make_raw  # noqa: E402

pytestmark = [pytest.mark.usefixtures("change_to_tmp_path"), pytest.mark.filterwarnings("ignore::UserWarning")]

NAMES = ["out_raw.fif", "out_raw.fif.gz", "out.vhdr", "out.set"]


def read_raw(name):
    return mne.io.read_raw(name, verbose="error")


@pytest.mark.parametrize("name", NAMES)
def test_copy_keeps_samples_triggers_and_annotations(rng, name):
    raw, _ = make_raw(rng)
    raw.set_meas_date(1e9)
    starts = np.append(np.arange(3, SAMPLE_COUNT - 100, 29), SAMPLE_COUNT - 57)
    raw.set_annotations(mne.Annotations(starts / FS, 57 / FS, "note, é"))
    raw.save("in_raw.fif")
    widrow.write(name, widrow.read("in_raw.fif"))
    written = read_raw(name)
    np.testing.assert_allclose(written.get_data(), raw.get_data(), rtol=1e-6)
    np.testing.assert_allclose(np.multiply(written.get_annotation_spans(), FS), [starts, starts + 57], atol=0.01)
    assert all(text.endswith("note, é") for text in written.annotations.description)
    assert mne.find_events(written, "STI")[:, 2].tolist() == mne.find_events(raw)[:, 2].tolist()


def test_command_gives_the_result_of_the_object(rng, run_cli):
    raw, _ = make_raw(rng)
    raw.info["bads"], raw.info["line_freq"] = ["Cz"], 60
    add_bad_interval(raw, 2000, 2400)
    raw.save("in_raw.fif", fmt="double")
    assert "Cz (marked bad)" in run_cli("cancel in_raw.fif --reference eog --hum auto -o out_raw.fif").out
    written, expected = read_raw("out_raw.fif"), widrow.cancel(raw, "eog", hum="auto").cleaned
    np.testing.assert_allclose(written.get_data(), expected.get_data(), atol=1e-12)
    assert (written.info["bads"], written.first_samp) == (["Cz"], raw.first_samp)
    assert written.get_channel_types() == raw.get_channel_types()


def test_batch_keeps_the_format(rng, run_cli):
    make_raw(rng)[0].export("in.vhdr", verbose="error")
    run_cli("cancel in.vhdr --reference ?EOG --jobs 1 -o cleaned/")
    assert read_raw("cleaned/in.vhdr").n_times == SAMPLE_COUNT


@pytest.mark.parametrize("name", NAMES)
def test_edf_is_converted_to_volts_with_annotations(rng, name):
    signal = edfio.EdfSignal(values := 50 * rng.standard_normal(400), FS, label="Cz", physical_dimension="uV")
    edfio.Edf([signal], annotations=[edfio.EdfAnnotation(0.5, 1, "N2")]).write("in.edf")
    widrow.write(name, widrow.read("in.edf"))
    written = read_raw(name)
    np.testing.assert_allclose(written.get_data()[0], 1e-6 * values, atol=1e-8)
    assert written.annotations.description[0].endswith("N2") and written.annotations.onset[0] == 0.5


def test_subset_keeps_info_and_shorter_recording_reports_loss(rng):
    raw, _ = make_raw(rng)
    raw.set_annotations(mne.Annotations(1, 1, "note", ch_names=[["Fz", "Cz"]])).save("in_raw.fif")
    recording = widrow.read("in_raw.fif", channels=["VEOG", "Cz"])
    widrow.write("out_raw.fif", recording)
    assert read_raw("out_raw.fif").get_channel_types() == ["eog", "eeg"]
    recording.data = recording.data[500:]
    with pytest.warns(UserWarning, match="omits the annotations"):
        widrow.write("out_raw.fif", recording)


@pytest.mark.parametrize("name", NAMES)
def test_gaps_are_kept(name):
    widrow.write(name, widrow.Recording([1, np.nan, 3], 10, ["Cz"], ["mV"]))
    np.testing.assert_allclose(widrow.read(name)["Cz"], [1e-3, np.nan, 3e-3], rtol=1e-6)


@pytest.mark.parametrize(("name", "fs", "message"), [("a.snirf", 10, "writes only"), ("a.fif", None, "sampling rate")])
def test_invalid_output_is_rejected(name, fs, message):
    with pytest.raises(widrow.WidrowError, match=message):
        widrow.write(name, widrow.Recording(np.ones(9), fs))


@pytest.mark.parametrize("name", ["test_NO.vhdr", "eeglab_2021.set", "nirx.snirf"])
def test_recorded_file_converts_to_fif(recordings, name):
    if name.endswith("snirf"):
        pytest.importorskip("h5py")
    widrow.write("out_raw.fif", widrow.read(recordings / "devices" / name))
    original, written = read_raw(recordings / "devices" / name), read_raw("out_raw.fif")
    np.testing.assert_allclose(written.get_data(), original.get_data(), rtol=1e-6)
    assert written.get_channel_types() == original.get_channel_types()
    assert list(written.annotations.description) == list(original.annotations.description)

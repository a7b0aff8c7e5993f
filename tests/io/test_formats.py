"""The binary formats, checked against their reference libraries."""

import hashlib
import json
import os

import edfio
import numpy as np
import pytest
import sigmf

import widrow
from widrow.cli import main

NLMS_ARGUMENTS = ["--method", "nlms", "--taps", "4", "--mu", "0.1"]
pytestmark = pytest.mark.usefixtures("change_to_tmp_path")


@pytest.fixture(params=["edf", "bdf"])
def edf_file(request, rng):
    """Return the name of a multirate file with annotations, and the edfio function that reads it."""
    is_bdf = request.param == "bdf"
    file_class, signal_class = (edfio.Bdf, edfio.BdfSignal) if is_bdf else (edfio.Edf, edfio.EdfSignal)
    noise = rng.standard_normal(4000)
    channels = [("SpO2", 1, 90 + noise[:20]), ("EEG", 200, noise / 2), ("ECG", 200, noise), ("Belt", 50, noise[:1000])]
    signals = [signal_class(values, fs, label=label, physical_dimension="uV") for label, fs, values in channels]
    name = f"sleep.{request.param}"
    file_class(signals, annotations=[edfio.EdfAnnotation(1.5, 2, "lights off")]).write(name)
    return name, edfio.read_bdf if is_bdf else edfio.read_edf


def test_edf_is_read_at_one_rate_and_round_trip_is_byte_identical(edf_file, tmp_path):
    name, read_with_edfio = edf_file
    with pytest.raises(widrow.WidrowError, match="SpO2 has 1 Hz, EEG has 200 Hz"):
        widrow.read(name)
    for channels, index, fs in [("E*", 1, 200), (4, 3, 50), ("spo2", 0, 1)]:
        recording = widrow.read(name, channels=channels)
        assert recording.fs == fs
        np.testing.assert_allclose(recording.data[:, 0], read_with_edfio(name).signals[index].data, atol=1e-9)
        widrow.write(f"copy_{name}", recording)
        assert (tmp_path / f"copy_{name}").read_bytes() == (tmp_path / name).read_bytes()


@pytest.mark.parametrize(("arguments", "changed_label"), [("-r ecg", "EEG"), ("-p 4 -r ecg", "Belt")])
def test_cancel_changes_only_the_primary_of_an_edf(edf_file, arguments, changed_label):
    name, read_with_edfio = edf_file
    assert main(["cancel", name, *arguments.split(), "-o", f"out_{name}", *NLMS_ARGUMENTS]) == 0
    before, after = read_with_edfio(name), read_with_edfio(f"out_{name}")
    assert after.annotations == before.annotations
    pairs = zip(before.signals, after.signals, strict=True)
    assert [old.label for old, new in pairs if not np.array_equal(old.digital, new.digital)] == [changed_label]
    assert changed_label != "EEG" or after.signals[1].data[2000:].std() < 1e-3


def test_predict_reads_edf_channel_at_its_native_rate(edf_file):
    assert main(["predict", edf_file[0], "--primary", "Belt", "--taps", "2", "-o", "belt.csv"]) == 0
    assert widrow.read("belt.csv").fs == pytest.approx(50)


def test_edf_writer_widens_physical_range_and_rejects_nan(edf_file):
    name, read_with_edfio = edf_file
    recording = widrow.read(name, channels="EEG")
    recording.data *= 1234.5
    with pytest.warns(UserWarning, match="range of EEG was widened"):
        widrow.write(f"out_{name}", recording)
    assert read_with_edfio(f"out_{name}").labels == ("SpO2", "EEG", "Belt")
    np.testing.assert_allclose(read_with_edfio(f"out_{name}").signals[1].data, recording.data[:, 0], atol=0.05)
    recording.data[5] = np.nan
    with pytest.raises(widrow.WidrowError, match="gaps"):
        widrow.write(f"out_{name}", recording)


def test_edf_record_count_may_be_unknown_but_not_overstated(edf_file, tmp_path):
    content = (path := tmp_path / edf_file[0]).read_bytes()
    path.write_bytes(content[:236] + b"-1      " + content[244:])
    assert len(widrow.read(path, channels="EEG").data) == 4000
    path.write_bytes(content[:-5])
    with pytest.raises(widrow.WidrowError, match="declares 20 records, but contains 19"):
        widrow.read(path, channels="EEG")


def test_edf_header_may_be_padded_with_nul(rng, tmp_path):
    widrow.write(path := tmp_path / "in.edf", widrow.Recording(rng.standard_normal(100), 50, ["Cz"]))
    expected, content = widrow.read(path), path.read_bytes()
    path.write_bytes(content[:512].replace(b" ", b"\0") + content[512:])
    recording = widrow.read(path)
    assert (recording.fs, recording.channels, recording.data.tolist()) == (50, ["Cz"], expected.data.tolist())


@pytest.mark.parametrize(("suffix", "bits"), [("edf", 16), ("bdf", 24)])
@pytest.mark.parametrize("seed", range(6))
def test_new_edf_keeps_trigger_codes_and_signals_of_any_scale(suffix, bits, seed):
    mne = pytest.importorskip("mne")
    rng = np.random.default_rng(seed)
    codes = rng.integers(1, [8, 255, 65_535][seed % 3], 10)
    status = np.zeros(500)
    status[25::50] = codes
    signal = 10.0 ** (4 * seed - 13) * rng.standard_normal(500)
    widrow.write(name := f"new.{suffix}", widrow.Recording(np.c_[signal, status], 250, ["MEG", "Status"], ["T", ""]))
    raw = mne.io.read_raw(name, preload=True, verbose="error")
    assert mne.find_events(raw, "Status", verbose="error")[:, 2].tolist() == codes.tolist()
    for data in (raw.get_data().T, widrow.read(name).data):
        np.testing.assert_allclose(data[:, 0], signal, rtol=0, atol=np.ptp(signal) / 2**bits)
        np.testing.assert_array_equal(data[:, 1], status)


def test_integers_too_wide_for_edf_are_reported_and_trigger_codes_rejected():
    with pytest.warns(UserWarning, match="integers of n were rounded to 16 bits"):
        widrow.write("new.edf", widrow.Recording([0, 1, 2**17, 0], 4, ["n"]))
    with pytest.raises(widrow.WidrowError, match="codes of Status span more than 16 bits"):
        widrow.write("new.edf", widrow.Recording([0, 1, 2**17, 0], 4, ["Status"]))


def test_brainvision_is_read_in_volts(rng, tmp_path):
    pytest.importorskip("mne")
    (samples := rng.integers(-999, 999, (50, 2), "<i2")).tofile("in.eeg")
    (tmp_path / "in.vhdr").write_text(
        "Brain Vision Data Exchange Header File Version 1.0\n[Common Infos]\nDataFile=in.eeg\nMarkerFile=in.vmrk\n"
        "DataFormat=BINARY\nDataOrientation=MULTIPLEXED\nNumberOfChannels=2\nSamplingInterval=2000\n"
        "[Binary Infos]\nBinaryFormat=INT_16\n[Channel Infos]\nCh1=Cz,,0.5,uV\nCh2=Pz,,0.5,uV\n"
    )
    (tmp_path / "in.vmrk").write_text(
        "Brain Vision Data Exchange Marker File, Version 1.0\n[Marker Infos]\nMk1=Stimulus,S  1,7,1,0\n"
    )
    recording = widrow.read("in.vhdr")
    assert (recording.fs, recording.channels, recording.units) == (500, ["Cz", "Pz"], ["V", "V"])
    np.testing.assert_allclose(recording.data, samples * 0.5e-6)
    with pytest.warns(UserWarning, match="omits the annotations"):
        widrow.write("out.mat", recording)


@pytest.mark.parametrize(("name", "expected"), [("in.tdms", "NI TDMS"), ("in.ACQ", "Biopac"), ("in.xdf", "xdf")])
def test_unsupported_format_is_named(name, expected, tmp_path):
    (tmp_path / name).write_text("1.5\n2.5\n")
    with pytest.raises(widrow.WidrowError, match=f"{expected}.* not supported"):
        widrow.read(name)


@pytest.mark.parametrize("suffix", ["edf", "bdf", "mat", "npz", "hea"])
def test_new_file_preserves_samples_rate_names_and_units(suffix, rng):
    if suffix == "hea":
        pytest.importorskip("wfdb")
    recording = widrow.Recording(rng.standard_normal((1001, 2)), 250, ["left", "right arm"], ["mV", "V"])
    widrow.write(f"new.{suffix}", recording)
    loaded = widrow.read(f"new.{suffix}")
    assert (loaded.fs, loaded.channels, loaded.units) == (250, recording.channels, recording.units)
    np.testing.assert_allclose(loaded.data, recording.data, atol=1e-4)


@pytest.mark.parametrize("shape", [(30,), (30, 2), (2, 30), (1, 30)])
@pytest.mark.parametrize("dtype", ["i2", ">f4", "c16"])
def test_numpy_keeps_its_shape_and_type(shape, dtype, rng):
    np.save("in.npy", array := rng.integers(-99, 99, shape).astype(dtype))
    recording = widrow.read("in.npy")
    assert len(recording.data) == 30
    recording.data += 1
    widrow.write("out.npy", recording)
    assert np.load("out.npy").dtype == array.dtype
    assert np.array_equal(np.load("out.npy"), array + 1)


@pytest.mark.parametrize("name", ["in.npy", "in.npz"])
def test_read_rejects_pickled_arrays(name):
    (np.save if name.endswith("y") else np.savez)(name, np.array([1.0, None], object))
    with pytest.raises(widrow.WidrowError, match="numeric arrays"):
        widrow.read(name)


@pytest.mark.parametrize(("datatype", "stored_dtype"), [("cf32_le", "<f4"), ("ci16_le", "<i2"), ("cu8", "u1")])
def test_sigmf_agrees_with_reference_library(datatype, stored_dtype, rng, tmp_path):
    rng.integers(0, 200, 80).astype(stored_dtype).tofile("in.sigmf-data")
    fields = {"core:datatype": datatype, "core:sample_rate": 1e6, "core:version": "1.2.0"}
    annotations = [{"core:sample_start": 3, "core:sample_count": 4}]
    (tmp_path / "in.sigmf-meta").write_text(json.dumps({"global": fields, "captures": [], "annotations": annotations}))
    sigmf.fromfile("in.sigmf-meta").archive("packed.sigmf")
    recording = widrow.read("in.sigmf-meta")
    assert np.array_equal(widrow.read("packed.sigmf").data, recording.data)
    widrow.write("out.sigmf-meta", recording)
    reference_file = sigmf.fromfile("out.sigmf-meta")
    reference_file.validate()
    np.testing.assert_allclose(reference_file.read_samples(), recording.data[:, 0], atol=1e-6)
    assert (recording.fs, reference_file.get_annotations()) == (1e6, annotations)


@pytest.fixture
def write_sigmf(rng, tmp_path):
    """Return a function that writes `in.sigmf-meta` and a data file with a checksum, and returns the samples."""

    def write_pair(data_name="in.sigmf-data", header=b"", trailer=b""):
        samples = rng.standard_normal((40, 2)) @ [1, 1j]
        (tmp_path / data_name).write_bytes(content := header + samples.astype("<c16").tobytes() + trailer)
        fields = {"core:datatype": "cf64_le", "core:version": "1.2.0", "core:dataset": data_name}
        fields |= {"core:sha512": hashlib.sha512(content).hexdigest(), "core:trailing_bytes": len(trailer)}
        captures = [{"core:sample_start": 0, "core:header_bytes": len(header), "core:frequency": 1e9}]
        (tmp_path / "in.sigmf-meta").write_text(json.dumps({"global": fields, "captures": captures, "annotations": []}))
        return samples

    return write_pair


def test_sigmf_with_wrong_checksum_is_rejected(write_sigmf):
    write_sigmf()
    os.truncate("in.sigmf-data", 320)
    with pytest.raises(widrow.WidrowError, match="hash does not match"):
        widrow.read("in.sigmf-meta")


@pytest.mark.parametrize("layout", [("in.sigmf-data",), ("capture.cf64", bytes(24), bytes(5))])
def test_sigmf_dataset_is_followed_and_output_refers_to_its_own(layout, write_sigmf, capsys):
    samples = write_sigmf(*layout)
    recording = widrow.read("in.sigmf-meta")
    np.testing.assert_array_equal(recording.data[:, 0], samples)
    recording.data *= 2
    widrow.write("out.sigmf-meta", recording)
    written = sigmf.fromfile("out.sigmf-meta")
    np.testing.assert_allclose(written.read_samples(), 2 * samples, rtol=1e-6)
    assert written.get_captures() == [{"core:sample_start": 0, "core:frequency": 1e9}]
    assert main(["cancel", "in.sigmf-meta", "--hum", "50", "-o", layout[0], "--force"]) == 1
    assert "is an input" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["packed.sigmf.gz", "packed.sigmf.xz", "packed.sigmf.zip"])
def test_compressed_sigmf_archive_is_read(name, rng):
    (samples := (rng.standard_normal((40, 2)) @ [1, 1j]).astype("<c8")).tofile("in.sigmf-data")
    file = sigmf.SigMFFile(data_file="in.sigmf-data", global_info={"core:datatype": "cf32_le", "core:sample_rate": 8})
    file.tofile(name)
    recording = widrow.read(name)
    assert (recording.fs, recording.data[:, 0].tolist()) == (8, samples.tolist())


def test_raw_iq_is_cleaned_and_never_clipped_silently(rng):
    noise = (rng.standard_normal((3000, 2)) @ [1, 1j]).astype(np.complex64)
    noise.tofile("noise.cf32")
    (noise * 0.5j).tofile("mixed.cfile")
    assert main(["cancel", "mixed.cfile", "-r", "noise.cf32", "-o", "out.cf32", *NLMS_ARGUMENTS]) == 0
    assert np.abs(np.fromfile("out.cf32", np.complex64)[2000:]).max() < 1e-3
    for name, message in [("out.cs16", "beyond the range"), ("out.csv", "no complex")]:
        with pytest.raises(widrow.WidrowError, match=message):
            widrow.write(name, widrow.read("noise.cf32"))


@pytest.mark.parametrize("suffix", ["edf", "mat", "npy", "npz", "sigmf-meta"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_file_returns_samples_or_error_with_path(suffix, rng, tmp_path):
    widrow.write(path := tmp_path / f"in.{suffix}", widrow.Recording(rng.standard_normal((500, 2)), 100))
    content = path.read_bytes()
    for length in range(1, len(content), len(content) // 25):
        path.write_bytes(content[:length])
        try:
            assert widrow.read(path).data.size
        except widrow.WidrowError as error:
            assert path.name in str(error)


def test_int64_is_kept_exactly_if_unchanged_and_rejected_on_overflow():
    np.save("in.npy", array := np.array([5, 2**63 - 1, 2**60 + 1]))  # which a double rounds
    recording = widrow.read("in.npy")
    recording.data[0] = 6
    widrow.write("out.npy", recording)
    assert np.load("out.npy").tolist() == [6, *array[1:]]
    with pytest.warns(UserWarning, match="omits the last digits"):
        widrow.write("out.csv", recording)
    recording.data[0] = 2.0**63
    with pytest.raises(widrow.WidrowError, match="beyond the range of int64"):
        widrow.write("out.npy", recording)

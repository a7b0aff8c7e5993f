import os
import struct

import numpy as np
import pytest
import soundfile

import widrow
from widrow.io.formats import open_recording
from widrow.io.pcm import SAMPLE_FORMATS, RawCodec


@pytest.fixture
def stereo_samples(rng):
    return np.vstack([[-1, 1], rng.uniform(-1, 1, (999, 2))])


@pytest.mark.parametrize(
    ("suffix", "subtype"),
    [("wav", subtype) for subtype in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "ULAW", "ALAW")]
    + [("flac", "PCM_16"), ("flac", "PCM_24"), ("aiff", "PCM_16")],
)
def test_audio_round_trip_preserves_samples_format_and_title(suffix, subtype, stereo_samples, tmp_path):
    input_path, output_path = tmp_path / f"a.{suffix}", tmp_path / f"b.{suffix}"
    with soundfile.SoundFile(input_path, "w", 22050, 2, subtype) as file:
        file.title = "take 2"
        file.write(stereo_samples)
    widrow.write(output_path, widrow.read(input_path))
    with soundfile.SoundFile(output_path) as file:
        assert (file.samplerate, file.subtype, file.title) == (22050, subtype, "take 2")
        np.testing.assert_array_equal(file.read(), soundfile.read(input_path)[0])


@pytest.mark.parametrize("name", ["a.flac", "a.ogg"])
def test_audio_reader_supports_random_access(name, stereo_samples, tmp_path):
    soundfile.write(tmp_path / name, stereo_samples, 8000)
    expected = soundfile.read(tmp_path / name)[0]
    with open_recording(tmp_path / name) as reader:
        for rows in (slice(700, 2000), slice(3, 400), slice(1000, None), slice(5, 2)):
            np.testing.assert_array_equal(reader[rows], expected[rows])


def test_float_wav_stores_large_values_and_nan_and_flac_rejects_invalid_input(tmp_path):
    recording = widrow.Recording([0.5, 300, np.nan], 8000)
    widrow.write(tmp_path / "a.wav", recording)
    np.testing.assert_array_equal(widrow.read(tmp_path / "a.wav").data, recording.data)
    for data, fs, message in [
        ([0.5, 3], 8000, "reach 3"),
        ([np.nan], 8000, "gaps"),
        ([0], None, "rate"),
        ([0], 2.5, "rate"),
    ]:
        with pytest.raises(widrow.WidrowError, match=message):
            widrow.write(tmp_path / "a.flac", widrow.Recording(data, fs))
    assert [path.name for path in tmp_path.iterdir()] == ["a.wav"]


@pytest.mark.parametrize("suffix", ["wav", "rf64", "w64", "aiff", "au", "caf", "flac"])
def test_truncated_or_invalid_audio_is_rejected(suffix, stereo_samples, tmp_path):
    soundfile.write(path := tmp_path / f"a.{suffix}", np.tile(stereo_samples, (20, 1)), 8000)
    for content in (path.read_bytes()[:20_044], b"1,2\n"):
        path.write_bytes(content)
        with pytest.raises(widrow.WidrowError, match=path.name):
            widrow.read(path)


@pytest.mark.parametrize("suffix", ["ogg", "mp3"])
def test_truncated_compressed_stream_is_reported(suffix, stereo_samples, tmp_path):
    soundfile.write(path := tmp_path / f"a.{suffix}", np.tile(stereo_samples, (40, 1)), 16000)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.warns(UserWarning, match="may be truncated"):
        widrow.read(path)


def test_mp3_without_length_tag_is_read_completely_or_rejected(rng, tmp_path):
    def write_without_tag(samples, **options):
        soundfile.write(path := tmp_path / "a.mp3", samples, 44100, **options)
        assert len(widrow.read(path).data) == len(samples)
        content = path.read_bytes()
        path.write_bytes(content[content.index(content[:2], 100) :])  # the first frame contains the tag
        return path

    burst = np.r_[rng.uniform(-0.5, 0.5, 5000), np.zeros(40_000)]
    assert len(widrow.read(write_without_tag(burst, bitrate_mode="CONSTANT", compression_level=0.5)).data) >= len(burst)
    with pytest.raises(widrow.WidrowError, match="no valid length tag"):
        widrow.read(write_without_tag(burst))


def test_wav_with_samples_beyond_its_declared_length_is_rejected(stereo_samples, tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.tile(stereo_samples, (9, 1)), 8000)
    content = path.read_bytes()
    path.write_bytes(content[:40] + struct.pack("<I", 0x7FFFF000) + content[44:])  # as SoX writes to a pipe
    assert len(widrow.read(path).data) == 9000
    for data_size, file_size in [(0, len(content)), (36_000, len(content) + 2**32)]:  # unfinished; wrapped around
        path.write_bytes(content[:40] + struct.pack("<I", data_size) + content[44:])
        os.truncate(path, file_size)  # a sparse file
        with pytest.raises(widrow.WidrowError, match="beyond the length in its header"):
            widrow.read(path)


@pytest.mark.parametrize("sample_format", [None, "f32"])
@pytest.mark.parametrize("output_name", ["b.wav", "b.rf64"])
def test_wav_keeps_metadata_chunks_and_speaker_mask(output_name, sample_format, stereo_samples, tmp_path):
    def encode_chunk(identifier, content):
        return identifier + struct.pack("<I", len(content)) + content + bytes(len(content) % 2)

    soundfile.write(path := tmp_path / "a.wav", stereo_samples, 8000, "PCM_24", format="WAVEX")
    body = bytearray(path.read_bytes()[12:])
    body[28:32] = rear_speakers = struct.pack("<I", 0x30)
    chunks = [
        encode_chunk(b"bext", b"scene 4".ljust(602, b"\0")),
        encode_chunk(b"cue ", struct.pack("<III4sIII", 1, 1, 500, b"data", 0, 0, 500)),
        encode_chunk(b"id3 ", b"ID3\3\0\0\0\0\0\1x"),
    ]
    path.write_bytes(encode_chunk(b"RIFF", b"WAVE" + chunks[0] + body + chunks[1] + chunks[2]))
    recording = widrow.read(path)
    recording.data = recording.data[::-1]
    widrow.write(output_path := tmp_path / output_name, recording, sample_format=sample_format)
    content = output_path.read_bytes()
    assert all(content.count(chunk) == 1 for chunk in chunks)
    assert content[content.index(b"fmt ") + 28 :][:4] == rear_speakers
    assert "should be" not in soundfile.info(output_path).extra_info
    np.testing.assert_allclose(soundfile.read(output_path)[0], recording.data, atol=1e-7)
    recording.data = recording.data[:400]
    with pytest.warns(UserWarning, match="omits the metadata chunks bext, cue, id3"):
        widrow.write(output_path, recording)


@pytest.mark.parametrize("sample_format", SAMPLE_FORMATS, ids=lambda sample_format: sample_format.name)
def test_raw_pcm_agrees_with_libsndfile(sample_format, stereo_samples, tmp_path):
    path = tmp_path / "a.raw"
    layout = {"subtype": sample_format.subtype, "endian": "LITTLE"}
    soundfile.write(path, stereo_samples, 8000, **layout)
    codec = RawCodec(sample_format, 2)
    samples = codec.decode(path.read_bytes())
    np.testing.assert_array_equal(samples, soundfile.read(path, samplerate=8000, channels=2, **layout)[0])
    assert codec.encode(samples) == path.read_bytes()

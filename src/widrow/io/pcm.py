"""PCM sample formats. Full scale is 1; integer formats can store neither larger values nor NaN."""

from typing import NamedTuple

import numpy as np

from widrow.errors import WidrowError
from widrow.io.notes import Note
from widrow.validation import Array, DType


class SampleFormat(NamedTuple):
    """A sample format, named as in SoX and FFmpeg."""

    name: str
    subtype: str  # libsndfile's name
    bits: int

    @classmethod
    def from_name(cls, name: str) -> SampleFormat:
        for sample_format in SAMPLE_FORMATS:
            if sample_format.name == name.lower().removesuffix("le"):
                return sample_format
        names = ", ".join(sample_format.name for sample_format in SAMPLE_FORMATS)
        raise WidrowError(f"the sample format must be one of {names}, got {name!r}")

    @property
    def is_float(self) -> bool:
        return self.name.startswith("f")


SAMPLE_FORMATS = (
    SampleFormat("u8", "PCM_U8", 8),
    SampleFormat("s16", "PCM_16", 16),
    SampleFormat("s24", "PCM_24", 24),
    SampleFormat("s32", "PCM_32", 32),
    SampleFormat("f32", "FLOAT", 32),
    SampleFormat("f64", "DOUBLE", 64),
)
_DTYPE_REMEDY = "write another format, such as .npz"
_FLOAT_REMEDY = "use the sample format f32, in a WAV file"


class Quantizer:
    """Quantises blocks of samples to `bits` bits, and counts the clipped samples."""

    def __init__(self, bits: int, *, clip: bool) -> None:
        self._bits = bits
        self._clip = clip
        self._clipped_count = 0
        self._peak = 0.0

    def __call__(self, samples: Array) -> Array:
        """Return the quantised samples, left-justified in 32-bit integers."""
        peak = float(np.maximum(samples.max(initial=0), -samples.min(initial=0)))  # NaN if any sample is
        if not np.isfinite(peak):
            raise WidrowError(f"the recording has gaps, which {self._bits}-bit integers cannot store; {_FLOAT_REMEDY}")
        if peak > 1:
            if not self._clip:
                raise WidrowError(f"samples reach {peak:.4g}, but full scale is 1; scale them down, or {_FLOAT_REMEDY}")
            self._clipped_count += int(np.count_nonzero(np.abs(samples) > 1))
            self._peak = max(self._peak, peak)
        scale = 2.0 ** (self._bits - 1)
        quantized_samples = np.multiply(samples, scale, dtype=np.float64, order="C")
        if peak * scale > scale - 1:
            quantized_samples.clip(-scale, scale - 1, out=quantized_samples)
        words: Array = np.rint(quantized_samples, out=quantized_samples).astype(np.int32)
        words <<= 32 - self._bits
        return words

    @property
    def notes(self) -> list[str]:
        if not self._clipped_count:
            return []
        text = f"{self._clipped_count:,} samples were clipped, by up to {20 * np.log10(self._peak):.1f} dB."
        return [Note(text, "sample_format")]


class RawCodec:
    """Converts between headerless interleaved little-endian PCM and arrays."""

    def __init__(self, sample_format: SampleFormat, channel_count: int) -> None:
        self._format = sample_format
        self._channel_count = channel_count
        self._sample_bytes = sample_format.bits // 8
        self._sign_mask = 128 if sample_format.name == "u8" else 0  # XOR converts offset binary to two's complement
        self.frame_size = self._sample_bytes * channel_count
        self.quantizer = Quantizer(sample_format.bits, clip=True)

    def decode(self, frames: bytes) -> Array:
        if self._format.is_float:
            return np.frombuffer(frames, f"<f{self._sample_bytes}").reshape(-1, self._channel_count).astype(np.float64)
        words = np.zeros((len(frames) // self._sample_bytes, 4), np.uint8)
        sample_bytes = np.frombuffer(frames, np.uint8).reshape(-1, self._sample_bytes)
        words[:, -self._sample_bytes :] = sample_bytes ^ self._sign_mask
        samples: Array = words.view("<i4").reshape(-1, self._channel_count) / 2**31
        return samples

    def encode(self, samples: Array) -> bytes:
        if self._format.is_float:
            return samples.astype(f"<f{self._sample_bytes}").tobytes()
        words = self.quantizer(samples).astype("<i4").reshape(-1, 1).view(np.uint8)
        return np.bitwise_xor(words[:, -self._sample_bytes :], self._sign_mask).astype(np.uint8).tobytes()


class DtypeConverter:
    """Converts blocks of samples to `dtype`, and counts the clipped values."""

    def __init__(self, dtype: DType, *, clip: bool) -> None:
        self.dtype = dtype
        self._clip = clip
        self._clipped_count = 0

    def __call__(self, samples: Array, original: Array | None = None) -> Array:
        """Convert `samples`. Those equal to `original` keep its value, which a float may not represent exactly."""
        if original is not None and self.dtype.kind in "iu" and self.dtype.itemsize == 8:
            is_unchanged = samples == original
            return np.where(is_unchanged, original, self(np.where(is_unchanged, 0, samples))).astype(self.dtype)
        if self.dtype.kind != "c" and np.iscomplexobj(samples):
            if samples.imag.any():
                raise WidrowError(f"the file's type, {self.dtype.name}, cannot store complex samples; {_DTYPE_REMEDY}")
            samples = samples.real
        if self.dtype.kind in "fc":
            return samples.astype(self.dtype, copy=False)
        quantized_samples = np.rint(samples)
        min_sample, max_sample = quantized_samples.min(initial=0), quantized_samples.max(initial=0)
        if not (np.isfinite(min_sample) and np.isfinite(max_sample)):
            raise WidrowError(f"the recording has gaps, which {self.dtype.name} cannot store; {_DTYPE_REMEDY}")
        dtype_min, dtype_max = (0, 1) if self.dtype == bool else (np.iinfo(self.dtype).min, np.iinfo(self.dtype).max)
        if int(min_sample) < dtype_min or int(max_sample) > dtype_max:
            if not self._clip:
                raise WidrowError(f"samples are beyond the range of {self.dtype.name}; scale them, or {_DTYPE_REMEDY}")
            upper_bound = quantized_samples.dtype.type(dtype_max)  # as a float, the maximum may round up and overflow
            upper_bound = np.nextafter(upper_bound, 0) if int(upper_bound) > dtype_max else upper_bound
            self._clipped_count += int(np.sum((quantized_samples < dtype_min) | (quantized_samples > upper_bound)))
            quantized_samples = quantized_samples.clip(dtype_min, upper_bound)
        return np.asarray(quantized_samples, self.dtype)

    @property
    def notes(self) -> list[str]:
        if not self._clipped_count:
            return []
        return [f"{self._clipped_count:,} values were clipped to fit {self.dtype.name}."]

"""The fitted state of one channel, in a standard form from which any live estimator can be warm-started."""

from typing import NamedTuple, Self

import numpy as np

from widrow.model_state import MAX_COUNT, Fields, validate_array, validate_finite_array, validate_index
from widrow.validation import Array, validate_real

_MAX_DELAY_SAMPLES = 2**23


class ChannelState(NamedTuple):
    """The model `primary = primary_offset + impulse_response * (reference - reference_offsets) + noise`.

    All values are in the signals' units. The field names are the keys in a saved file.
    """

    sample_count: int
    impulse_response: Array  # (taps, references)
    delay: int  # of the first tap, in samples
    clock_drift: float  # growth of the delay, in samples per sample
    primary_offset: complex
    reference_offsets: Array
    primary_power: float
    reference_powers: Array
    noise_ar: Array  # the prediction-error filter of the noise, with a leading 1
    innovation_power: float  # of the noise after that filter
    interference_energies: Array  # of each reference's part of the interference so far
    recent_reference: Array  # (samples, references), oldest first
    pending_residual: Array  # the primary minus the interference, for the samples not yet output because of latency
    transform: Fields | None = None  # what the references pass through first; see `nonlinear.branch`

    @classmethod
    def from_fields(cls, fields: Fields, reference_count: int, is_complex: bool) -> Self:
        """Validate the fields of a saved file."""
        kinds = "fc" if is_complex else "f"
        vector_shape, matrix_shape = (reference_count,), (None, reference_count)
        return cls(
            validate_index("sample_count", fields["sample_count"], MAX_COUNT),
            validate_finite_array("impulse_response", fields["impulse_response"], matrix_shape, kinds),
            validate_index("delay", fields["delay"], _MAX_DELAY_SAMPLES),
            validate_real("clock_drift", fields["clock_drift"], -1, 1),
            validate_finite_array("primary_offset", np.asarray(fields["primary_offset"]), (), kinds).item(),
            validate_finite_array("reference_offsets", fields["reference_offsets"], vector_shape, kinds),
            validate_real("primary_power", fields["primary_power"]),
            np.abs(validate_finite_array("reference_powers", fields["reference_powers"], vector_shape)),
            validate_finite_array("noise_ar", fields["noise_ar"], (None,), kinds),
            validate_real("innovation_power", fields["innovation_power"]),
            validate_finite_array("interference_energies", fields["interference_energies"], vector_shape),
            validate_array("recent_reference", fields["recent_reference"], matrix_shape, kinds),
            validate_array("pending_residual", fields["pending_residual"], (None,), kinds),
            fields.get("transform"),
        )

    def get_response(self, delay: int, tap_count: int) -> Array:
        """Return the impulse response at `tap_count` lags from `delay`, with zeros where it has no taps."""
        indices = np.arange(tap_count) + delay - self.delay
        is_inside = (indices >= 0) & (indices < len(self.impulse_response))
        response = np.zeros((tap_count, len(self.reference_offsets)), self.impulse_response.dtype)
        response[is_inside] = self.impulse_response[indices[is_inside]]
        return response

    def predict_recent_interference(self, sample_count: int) -> Array:
        """Return the interference in the last `sample_count` samples of `recent_reference`."""
        length = sample_count + self.delay + len(self.impulse_response)
        centered = pad_or_trim_start(self.recent_reference - self.reference_offsets, length)[: length - self.delay]
        pairs = zip(centered.T, self.impulse_response.T, strict=True)
        return np.asarray(sum(np.convolve(column, taps, "valid")[1:] for column, taps in pairs))


def pad_or_trim_start(samples: Array, length: int) -> Array:
    """Return the last `length` rows of `samples`, zero-padded at the start if there are fewer."""
    last_rows = samples[max(len(samples) - length, 0) :]
    return np.concatenate([np.zeros((length - len(last_rows), *samples.shape[1:]), samples.dtype), last_rows])

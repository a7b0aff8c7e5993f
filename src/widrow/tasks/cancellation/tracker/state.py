"""The configuration and the state of the tracker's kernel."""

from typing import NamedTuple

import numpy as np

from widrow.kernels.covariance import get_padded_size, get_storage_size
from widrow.kernels.jit import inline
from widrow.kernels.simd.pointers import Pointer, get_pointer
from widrow.validation import Array, DType

WHITENER_ORDER = 8  # of the linear predictor that whitens the clean signal
_INITIAL_WHITENER = (1, -1.4, 0.45)  # prediction-error filter of a low-pass signal, used until the first fit

# The columns of TrackerState.statistics. Checkpoints depend on the order of all columns and fields.
(
    ORIGIN,  # the first valid sample, which is subtracted from all
    MEAN,
    SMOOTHED_MEAN,
    OFFSET,  # the mean smoothed twice, which the output uses
    POWER,
    DIFFERENCE_POWER,  # of the first difference
    PEAK_POWER,  # decaying maximum of POWER
    VALID_COUNT,  # finite samples so far
    GAP_LENGTH,  # consecutive missing samples
    PRIOR_VARIANCE,  # the total added so far to the covariances of this reference's weights
) = range(10)
# The columns of TrackerState.scalars.
(
    SAMPLE_COUNT,
    DELAY,  # of the first tap, in samples
    GAP_COUNTDOWN,  # samples until adaptation resumes after a gap
    PEAK_SAMPLE_POWER,  # decaying maximum of the primary's squared magnitude
    LOG_NOISE_POWER,  # running mean of the logarithm of the measurement noise
    UPDATE_COUNT,
    NONCAUSAL_LAG,  # samples by which a reference lags the primary, or 0
) = range(7)
# The columns of TrackerState.filter_scalars.
PENDING_DOWNDATE, ERROR_POWER, LOG_LIKELIHOOD, MIXTURE_WEIGHT = range(4)


class TrackerConfig(NamedTuple):
    """The constant parameters of a tracker."""

    tap_edges: Array  # tap k is the mean over the delays in range(tap_edges[k], tap_edges[k + 1])
    prior_envelopes: Array  # (filters, references, taps): each weight's fraction of the prior variance
    process_noise_rates: Array  # for each filter, the process noise per sample as a fraction of the path's power
    samples_per_second: float  # converts the time constants of the running statistics to samples
    max_lag: int  # range of the delay search in each direction, in samples; 0 for a fixed delay


class TrackerState(NamedTuple):
    """The first axis of each array is the channel. The primary is the last signal; the null model, the last filter."""

    scalars: Array
    statistics: Array  # (signals, columns)
    raw: Array  # (signals, 2 * length): circular, newest first and written twice, so that any window is contiguous
    whitened: Array  # the same, whitened
    residuals: Array  # the last WHITENER_ORDER + 1, newest first
    residual_moments: Array  # their weighted covariance matrix
    whitener: Array
    filter_scalars: Array  # (filters, columns)
    weights: Array  # (filters, padded weight count); the null model's row holds the mixture
    gains: Array
    covariances: Array
    correlations: Array  # (references, 2 * max_lag): lags at which the reference leads, then those at which it lags
    energies: Array  # of each reference's part of the interference


def create_state(config: TrackerConfig, channel_count: int, delay: int, dtype: DType) -> TrackerState:
    filter_count, reference_count, tap_count = config.prior_envelopes.shape
    weight_count = get_padded_size(reference_count * tap_count)
    buffer_length = max(delay, config.max_lag) + int(config.tap_edges[-1]) + WHITENER_ORDER + 1

    def allocate_zeros(*shape: int, dtype: DType | type = dtype) -> Array:
        return np.zeros((channel_count, *shape), dtype)

    state = TrackerState(
        scalars=allocate_zeros(NONCAUSAL_LAG + 1, dtype=float),
        statistics=allocate_zeros(reference_count + 1, PRIOR_VARIANCE + 1),
        raw=allocate_zeros(reference_count + 1, 2 * buffer_length),
        whitened=allocate_zeros(reference_count + 1, 2 * buffer_length),
        residuals=allocate_zeros(WHITENER_ORDER + 1),
        residual_moments=allocate_zeros(WHITENER_ORDER + 1, WHITENER_ORDER + 1),
        whitener=allocate_zeros(WHITENER_ORDER + 1),
        filter_scalars=allocate_zeros(filter_count + 1, MIXTURE_WEIGHT + 1, dtype=float),
        weights=allocate_zeros(filter_count + 1, weight_count),
        gains=allocate_zeros(filter_count, weight_count),
        covariances=allocate_zeros(filter_count, get_storage_size(weight_count)),
        correlations=allocate_zeros(reference_count, 2 * config.max_lag),
        energies=allocate_zeros(reference_count, dtype=float),
    )
    state.scalars[:, DELAY] = delay
    state.whitener[:, : len(_INITIAL_WHITENER)] = _INITIAL_WHITENER
    return state


@inline
def get_vector(array: Array, channel: int) -> Pointer:
    """Return a pointer to array[channel], for a 2-D array."""
    return get_pointer(array) + channel * array.shape[1]


@inline
def get_row(array: Array, channel: int, index: int) -> Pointer:
    """Return a pointer to array[channel, index], for a 3-D array."""
    return get_pointer(array) + (channel * array.shape[1] + index) * array.shape[2]

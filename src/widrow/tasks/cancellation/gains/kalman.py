"""The Kalman filter and smoother for a time-varying gain.

The state is (gain, slope): the local linear trend model of Durbin and Koopman (2012), "Time Series Analysis by State
Space Methods", 2nd edition, whose symbols the kernels use. There is one observation y with variance H for each block,
given in information form: `precision` = 1 / H and `weighted_observation` = y / H. Up to a constant, the log likelihood
of a gain g in block b is `2 * real(conj(g) * weighted_observation[b]) - precision[b] * |g|**2`, in half nats if the
signals are real.

The recursion is bound by latency, so a SIMD lane for each of several models, and an imaginary part, cost little.
"""

from widrow.kernels.jit import kernel
from widrow.kernels.simd.pointers import get_pointer
from widrow.kernels.simd.split_complex import (
    LANES,
    conj,
    get_real_part,
    load_real,
    load_repeated,
    make_complex,
    max_lanes,
    store_lanes,
)
from widrow.validation import Array

BLOCKS_PER_PRODUCT = 8  # few enough that a product of H / F does not underflow

# Rows of the history that the forward pass stores for the backward pass. A complex value has two.
_PREDICTED_GAIN = 0  # a[0]
_WEIGHTED_INNOVATION = 2  # v / F
_INNOVATION_PRECISION = 4  # 1 / F
_GAIN_VARIANCE = 5  # P[0, 0]
_GAIN_SLOPE_COVARIANCE = 6  # P[0, 1]
HISTORY_ROW_COUNT = 7


@kernel
def run_kalman_filters(
    precision: Array,
    weighted_observation: Array,
    variances: Array,
    process_noise_scale: Array,
    jump_variances: Array,
    history: Array,
    explained_energies: Array,
    ratio_products: Array,
) -> None:
    """Run the forward pass (Durbin and Koopman 2012, section 4.3) for LANES models.

    `weighted_observation` has a row for each part. The rows of `variances` are each model's process noise for the gain
    and for the slope, and its initial slope variance. A model's log evidence is its element of `explained_energies`
    plus the logarithms of its column of `ratio_products`. If `history` has columns, it is filled for the first model.

    The state a is (gain, slope), with covariance P = [[p00, p01], [p01, p11]] and transition T = [[1, 1], [0, 1]].
    The innovation is v = y - gain, with variance F = p00 + H. The process noise of block b is added before its update.
    """
    gain_noise, slope_noise = load_real(get_pointer(variances)), load_real(get_pointer(variances) + LANES)
    p11 = load_real(get_pointer(variances) + 2 * LANES)
    zero = p00 = p01 = explained_energy = p11 * 0
    gain = slope = make_complex(zero, zero)
    ratio_product = zero + 1
    stride = history.shape[1]
    for b in range(len(precision)):
        p00 = p00 + (gain_noise * process_noise_scale[b] + jump_variances[b])
        p11 = p11 + slope_noise * process_noise_scale[b]
        variance_ratio = 1 / (1 + precision[b] * p00)  # H / F
        observation = load_repeated(get_pointer(weighted_observation) + b, len(precision), 1)
        scaled_innovation = observation - precision[b] * gain  # v / H
        innovation_precision = precision[b] * variance_ratio  # 1 / F
        weighted_innovation = scaled_innovation * variance_ratio  # v / F
        if stride:  # the following blocks overwrite the other lanes
            column = get_pointer(history) + b
            store_lanes(column + _PREDICTED_GAIN * stride, stride, gain)
            store_lanes(column + _WEIGHTED_INNOVATION * stride, stride, weighted_innovation)
            store_lanes(column + _INNOVATION_PRECISION * stride, 0, innovation_precision)
            store_lanes(column + _GAIN_VARIANCE * stride, 0, p00)
            store_lanes(column + _GAIN_SLOPE_COVARIANCE * stride, 0, p01)
        # |y|**2 / H - |v|**2 / F, in a form that stays finite when the precision is zero.
        explained_energy += get_real_part(conj(gain) * (observation + scaled_innovation))
        explained_energy += get_real_part(scaled_innovation * conj(weighted_innovation)) * p00
        ratio_product = ratio_product * variance_ratio if b % BLOCKS_PER_PRODUCT else variance_ratio
        store_lanes(get_pointer(ratio_products) + b // BLOCKS_PER_PRODUCT * LANES, 0, ratio_product)
        # Measurement update.
        gain, slope = gain + p00 * weighted_innovation, slope + p01 * weighted_innovation
        p11 = max_lanes(p11 - p01 * p01 * innovation_precision, zero)
        p00, p01 = p00 * variance_ratio, p01 * variance_ratio
        # Time update: a = T a and P = T P T'.
        gain = gain + slope
        p00, p01 = p00 + 2 * p01 + p11, p01 + p11
    store_lanes(get_pointer(explained_energies), 0, explained_energy)


@kernel
def run_kalman_smoother(
    history: Array, mean: Array, variance: Array, squared_scores: Array, score_variances: Array
) -> None:
    """Run the backward pass, which needs no matrix inversion (Durbin and Koopman 2012, sections 4.4 and 4.5).

    The weighted sum of later innovations is r = (r0, r1), with covariance N = [[n00, n01], [n01, n11]].
    L = T - K Z = [[l00, 1], [l10, 1]]. The smoothed state is a + P r, with covariance P - P N P. `mean` is complex.
    """
    r0 = r1 = 0j
    n00 = n01 = n11 = 0.0
    for b in range(len(mean) - 1, -1, -1):
        gain = complex(history[_PREDICTED_GAIN, b], history[_PREDICTED_GAIN + 1, b])
        weighted_innovation = complex(history[_WEIGHTED_INNOVATION, b], history[_WEIGHTED_INNOVATION + 1, b])
        innovation_precision = history[_INNOVATION_PRECISION, b]
        p00, p01 = history[_GAIN_VARIANCE, b], history[_GAIN_SLOPE_COVARIANCE, b]
        l00, l10 = 1 - innovation_precision * (p00 + p01), -innovation_precision * p01
        # r = Z' v / F + L' r and N = Z' Z / F + L' N L.
        r0, r1 = weighted_innovation + l00 * r0 + l10 * r1, r0 + r1
        new_n00 = innovation_precision + l00 * l00 * n00 + 2 * l00 * l10 * n01 + l10 * l10 * n11
        n00, n01, n11 = new_n00, l00 * (n00 + n01) + l10 * (n01 + n11), n00 + 2 * n01 + n11
        mean[b] = gain + p00 * r0 + p01 * r1
        variance[b] = max(p00 - (p00 * p00 * n00 + 2 * p00 * p01 * n01 + p01 * p01 * n11), 0.0)
        squared_scores[0, b], squared_scores[1, b] = (r0 * r0.conjugate()).real, (r1 * r1.conjugate()).real
        score_variances[0, b], score_variances[1, b] = max(n00, 1e-300), max(n11, 1e-300)

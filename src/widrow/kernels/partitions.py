"""Operations of a partitioned-block frequency-domain filter, each on one partition's spectrum (see `fft`).

A long filter is split into partitions of one block each (Soo and Pang, 1990). Each multiplies the spectrum of two
blocks of input, and the second half of the inverse transform of the products' sum is one block of output.

The Kalman operations follow Enzner and Vary (2006), "Frequency-domain adaptive Kalman filter for acoustic echo control
in hands-free telephones", with a diagonal covariance. In each bin, `inputs` is X, `weights` is W, `variances` is the
state error variance P, `error` is the innovation E, and `noise_power` is the measurement noise power.
"""

import math
from typing import Any

from widrow.kernels.jit import inline, subroutine
from widrow.kernels.simd.pointers import Pointer
from widrow.kernels.simd.split_complex import LANES, abs_squared_lanes, conj, load_complex, load_real, store_lanes

# The hysteresis band of the path gain, as ratios of the new gain to the old.
_MIN_GAIN_RATIO = 0.8
_MAX_GAIN_RATIO = 1.25


@subroutine
def add_output(output: Pointer, weights: Pointer, inputs: Pointer, bin_count: int) -> None:
    """Add W * X to `output`."""
    for k in range(0, bin_count, LANES):
        store_lanes(
            output + k,
            bin_count,
            load_complex(output + k, bin_count)
            + load_complex(weights + k, bin_count) * load_complex(inputs + k, bin_count),
        )


@subroutine
def compute_gradient(gradient: Pointer, error: Pointer, inputs: Pointer, bin_count: int) -> None:
    """Write E * conj(X) to `gradient`."""
    for k in range(0, bin_count, LANES):
        store_lanes(
            gradient + k, bin_count, load_complex(error + k, bin_count) * conj(load_complex(inputs + k, bin_count))
        )


@inline
def add_power(total_power: Pointer, spectrum: Pointer, bin_count: int) -> None:
    """Add the squared magnitude of `spectrum` to `total_power`."""
    for k in range(0, bin_count, LANES):
        store_lanes(
            total_power + k, 0, load_real(total_power + k) + abs_squared_lanes(load_complex(spectrum + k, bin_count))
        )


@subroutine
def add_innovation_variance(total_power: Pointer, variances: Pointer, inputs: Pointer, bin_count: int) -> None:
    """Add P * |X|**2, this partition's contribution to the innovation variance, to `total_power`."""
    for k in range(0, bin_count, LANES):
        store_lanes(
            total_power + k,
            0,
            load_real(total_power + k)
            + load_real(variances + k) * abs_squared_lanes(load_complex(inputs + k, bin_count)),
        )


@subroutine
def normalize_innovation(
    error: Pointer,
    innovation_variance: Pointer,
    noise_power: Pointer,
    bin_count: int,
    smoothing_factor: Any,
    noise_overestimate: Any,
    noise_floor: Any,
) -> None:
    """Update `noise_power` by exponential smoothing, and divide `error` by the innovation variance.

    `innovation_variance` contains the sum of P * |X|**2 on entry. `noise_power * noise_overestimate` is added to it,
    and it is overwritten with the reciprocal of the total, the precision.
    """
    for k in range(0, bin_count, LANES):
        innovation = load_complex(error + k, bin_count)
        power = abs_squared_lanes(innovation)
        power += (load_real(noise_power + k) - power) * smoothing_factor + noise_floor
        precision = 1 / (load_real(innovation_variance + k) + power * noise_overestimate)
        store_lanes(noise_power + k, 0, power)
        store_lanes(innovation_variance + k, 0, precision)
        store_lanes(error + k, bin_count, innovation * precision)


@inline
def apply_kalman_update(
    weights: Pointer,
    variances: Pointer,
    inputs: Pointer,
    innovation: tuple[Pointer, Pointer],
    process_noise: tuple[Any, Any, Pointer, Any],
    bin_count: int,
    weight_scale: Any,
    information_weight: Any,
) -> None:
    """Apply the Kalman measurement update, then the time update of the path's random-walk model.

    `innovation` is the (error, precision) that `normalize_innovation` wrote. In the time update,
    `process_noise_fraction` of each variance is replaced by process noise, partly proportional to |W|**2 and partly to
    a power spectrum shared by all partitions. The weights are first multiplied by `weight_scale`. `information_weight`
    is the fraction of the block's information that is treated as new.
    """
    error, precision = innovation
    process_noise_fraction, weight_power_factor, shared_power, shared_power_factor = process_noise
    for k in range(0, bin_count, LANES):
        x = load_complex(inputs + k, bin_count)
        variance = load_real(variances + k)
        weight = (
            load_complex(weights + k, bin_count) * weight_scale
            + load_complex(error + k, bin_count) * conj(x) * variance
        )
        store_lanes(weights + k, bin_count, weight)
        variance *= (1 - process_noise_fraction) - variance * abs_squared_lanes(x) * load_real(precision + k) * (
            information_weight * (1 - process_noise_fraction)
        )
        store_lanes(
            variances + k,
            0,
            variance
            + abs_squared_lanes(weight) * weight_power_factor
            + load_real(shared_power + k) * shared_power_factor,
        )


@inline
def estimate_path_gain(
    gain: float, input_power_norm: float, input_power: float, desired_power: float
) -> tuple[float, float]:
    """Update the path's power `gain` by least-squares regression of `desired_power` on `input_power`.

    Return the new gain and the new `input_power_norm`, the Euclidean norm of the input powers so far.
    """
    updated_norm = math.hypot(input_power_norm, input_power)
    return gain * (input_power_norm / updated_norm) ** 2 + desired_power / updated_norm * (
        input_power / updated_norm
    ), updated_norm


@inline
def apply_gain_hysteresis(old_gain: float, new_gain: float) -> float:
    """Return `new_gain` if the change justifies calling `update_prior_variance`, otherwise `old_gain`."""
    return float(old_gain if _MIN_GAIN_RATIO * old_gain < new_gain < _MAX_GAIN_RATIO * old_gain else new_gain)


@subroutine
def update_prior_variance(
    weights: Pointer, variances: Pointer, bin_count: int, old_variance: float, new_variance: float
) -> None:
    """Change the prior variance from `old_variance` (0 if there is none yet) to `new_variance`.

    A tighter prior is added as information, which shrinks weights that were fitted to noise while the input power was
    low.
    """
    for k in range(bin_count):
        if old_variance == 0:
            variances[k] = new_variance
        elif new_variance > old_variance:
            variances[k] *= new_variance / old_variance
        else:
            shrinkage = 1 / (1 + variances[k] * (1 / new_variance - 1 / old_variance))
            variances[k] *= shrinkage
            weights[k] *= shrinkage
            weights[bin_count + k] *= shrinkage

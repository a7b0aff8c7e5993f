"""Change-point refinement to single-sample resolution: a jump that is off by one sample can dominate the error."""

import itertools

import numpy as np

from widrow.tasks.cancellation.smoother.noise_model import NoiseModel
from widrow.tasks.cancellation.spectra import compute_spectrum, invert_spectrum
from widrow.validation import Array


def refine_jumps(
    noise_model: NoiseModel,
    residual: Array,
    filtered_reference: Array,
    gain: Array,
    jump_indices: list[int],
    max_shift: int,
) -> list[int]:
    """Move each step of `gain`, in place, to the sample that minimises the whitened energy; return the new indices.

    `residual` is the residual after subtracting `gain * filtered_reference`. Each step moves by at most `max_shift`
    samples from its element of `jump_indices`.
    """
    # The energy is quadratic in the residual. These are half its gradient and one column of half its circulant Hessian.
    gradient = invert_spectrum(
        compute_spectrum(noise_model.whiten_signal(residual)) * noise_model.whitening_response, noise_model.fft_length
    )
    hessian_column = invert_spectrum(noise_model.whitening_response.astype(complex) ** 2, noise_model.fft_length)

    def compute_energy_changes(indices: Array, gain_change: Array) -> Array:
        """Return the change in energy from adding `gain_change` to the gain at each prefix of `indices`."""
        output_change = gain_change * filtered_reference[indices]
        quadratic = (output_change.conj()[:, None] * hessian_column[indices[:, None] - indices] * output_change).real
        energy_changes: Array = quadratic.cumsum(0).cumsum(1).diagonal() - 2 * np.cumsum(
            (output_change.conj() * gradient[indices]).real
        )
        return energy_changes

    shift_limits = [
        min(max_shift, (stop - start) // 2)
        for start, stop in itertools.pairwise([0, *jump_indices, noise_model.fft_length])
    ]
    refined_indices = []
    for index, (max_advance, max_delay) in zip(jump_indices, itertools.pairwise(shift_limits), strict=True):
        step = gain[index] - gain[index - 1]
        advance_costs = compute_energy_changes(index - 1 - np.arange(max_advance), step)
        delay_costs = compute_energy_changes(index + np.arange(max_delay), -step)
        refined_index = index - max_advance + int(np.concatenate([advance_costs[::-1], [0], delay_costs]).argmin())
        gain[refined_index:index] += step
        gain[index:refined_index] -= step
        refined_indices.append(refined_index)
    return refined_indices

"""A simulated fetal ECG: no person was recorded.

Each heart is a dipole whose P, QRS and T waves are Gaussians, a simplified variant of the dipole model of Sameni,
Clifford, Jutten and Shamsollahi (2007). The maternal dipole rotates with respiration. The chest leads measure it alone;
the abdominal leads measure it low-pass filtered by tissue, plus the fetal dipole at about a tenth of its amplitude.
"""

import numpy as np

from widrow.demos.common import Array

SAMPLING_RATE_HZ = 250
DURATION_SECONDS = 16
MATERNAL_BEATS_PER_MINUTE = 78
FETAL_BEATS_PER_MINUTE = 141
FETAL_TIME_SCALE = 0.55  # duration of the fetal waves relative to the maternal waves
EXTRA_BEAT_COUNT = 4  # so that the beats extend past both ends of the recording
LEAD_IN_SECONDS = 1.2  # the beat sequence starts this long before the recording
# Heart rate variability: a sinusoidal and a random component, as fractions of the RR interval.
RR_MODULATION_DEPTH = 0.03
RR_MODULATION_RADIANS_PER_BEAT = 1.3
RR_JITTER_STD = 0.01
RESPIRATION_HZ = 0.27
RESPIRATION_ROTATION_RADIANS = 0.06
RESPIRATION_GAIN_DEPTH = 0.015  # fraction of the abdominal gain
TISSUE_IMPULSE_RESPONSE = [0.2, 0.5, 0.2, 0.1]
ABDOMINAL_NOISE_MICROVOLTS = 1.2  # standard deviation
CHEST_NOISE_MICROVOLTS = 2

# For P, Q, R, S and T: the time from the R peak and the width, in seconds, and the dipole.
WAVES = [
    (-0.170, 0.024, (0.10, 0.09, -0.02)),
    (-0.028, 0.009, (-0.12, -0.05, -0.20)),
    (0.000, 0.011, (1.00, 0.60, 0.30)),
    (0.026, 0.010, (-0.20, -0.30, 0.45)),
    (0.250, 0.050, (0.26, 0.12, -0.14)),
]
# The gain from each dipole axis (column) to each lead (row), in microvolts.
MATERNAL_CHEST_GAINS = np.array([[900, 150, -300], [350, 950, 200], [-250, 200, 1000]])
MATERNAL_ABDOMINAL_GAINS = np.array([[210, 90, -60], [-120, -190, 70], [150, -40, 160]])
FETAL_ABDOMINAL_GAINS = np.array([[24, 10, -8], [14, -6, 22], [-20, -14, 6]])


def simulate_dipole(times: Array, beats_per_minute: float, time_scale: float, rng: np.random.Generator) -> Array:
    """Return the dipole, of shape (samples, 3). `time_scale` scales the duration of a beat's waves."""
    beat_count = int(DURATION_SECONDS * beats_per_minute / 60) + EXTRA_BEAT_COUNT
    intervals = (
        60
        / beats_per_minute
        * (
            1
            + RR_MODULATION_DEPTH * np.sin(RR_MODULATION_RADIANS_PER_BEAT * np.arange(beat_count))
            + RR_JITTER_STD * rng.standard_normal(beat_count)
        )
    )
    beat_offsets = (times[:, None] - (np.cumsum(intervals) - LEAD_IN_SECONDS)) / time_scale
    waves = [
        np.outer(np.exp(-0.5 * ((beat_offsets - center) / width) ** 2).sum(axis=1), dipole)
        for center, width, dipole in WAVES
    ]
    return np.asarray(sum(waves))


def simulate_fetal_ecg(seed: int = 0) -> tuple[Array, Array, Array, Array]:
    """Return the times, the abdominal leads, the chest leads, and the fetal component of the abdominal leads."""
    rng = np.random.default_rng(seed)
    times = np.arange(SAMPLING_RATE_HZ * DURATION_SECONDS) / SAMPLING_RATE_HZ
    respiration = np.sin(2 * np.pi * RESPIRATION_HZ * times)[:, None]
    maternal_dipole = simulate_dipole(times, MATERNAL_BEATS_PER_MINUTE, 1, rng)
    maternal_dipole += RESPIRATION_ROTATION_RADIANS * respiration * np.cross(maternal_dipole, [0, 0, 1])
    filtered_dipole = np.column_stack(
        [np.convolve(axis, TISSUE_IMPULSE_RESPONSE)[: len(times)] for axis in maternal_dipole.T]
    )
    fetal_ecg = simulate_dipole(times, FETAL_BEATS_PER_MINUTE, FETAL_TIME_SCALE, rng) @ FETAL_ABDOMINAL_GAINS.T
    abdomen = (
        fetal_ecg
        + (1 + RESPIRATION_GAIN_DEPTH * respiration) * filtered_dipole @ MATERNAL_ABDOMINAL_GAINS.T
        + ABDOMINAL_NOISE_MICROVOLTS * rng.standard_normal(fetal_ecg.shape)
    )
    chest = maternal_dipole @ MATERNAL_CHEST_GAINS.T + CHEST_NOISE_MICROVOLTS * rng.standard_normal(fetal_ecg.shape)
    return times, abdomen, chest, fetal_ecg

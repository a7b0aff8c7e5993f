"""A simulated EEG recording for the tests of MNE's objects and files."""

import mne
import numpy as np

FS = 200
SAMPLE_COUNT = 6000
EEG_NAMES = ["Fz", "Cz", "Pz"]


def make_raw(rng):
    """Return a Raw whose EEG contains its two EOG channels, and the clean EEG."""
    clean, eog = 1e-5 * rng.standard_normal((3, SAMPLE_COUNT)), 5e-5 * rng.standard_normal((2, SAMPLE_COUNT))
    trigger = np.zeros(SAMPLE_COUNT)
    trigger[100::200] = np.resize([1, 3, 255], SAMPLE_COUNT // 200)
    info = mne.create_info([*EEG_NAMES, "VEOG", "HEOG", "STI"], FS, ["eeg"] * 3 + ["eog"] * 2 + ["stim"])
    data = np.vstack([clean + [[0.8, 0.3], [0.5, -0.4], [0.3, 0.6]] @ eog, eog, trigger])
    return mne.io.RawArray(data, info, first_samp=1234, verbose="error"), clean


def add_bad_interval(raw, start, stop, amplitude=0.01):
    """Add an artefact to the EEG and EOG between these samples, and annotate it."""
    raw[:5, start:stop] = raw.get_data(range(5), start, stop) + amplitude * np.sin(np.arange(stop - start))
    raw.annotations.append(raw.first_time + start / FS, (stop - start) / FS, "BAD_movement")


def compute_snr_db(cleaned, clean):
    return 10 * np.log10(clean.var(axis=-1).sum() / (cleaned - clean).var(axis=-1).sum())

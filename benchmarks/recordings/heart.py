"""Recordings in which a heartbeat is the interference. Removal is measured around its QRS complexes."""

from functools import partial

import events
import numpy as np
from job import Job, filter_band, format_power_ratio, format_probe_gain, get_path, get_window_indices, make_pulse_train
from scipy import signal

import widrow


def find_beats(leads: np.ndarray, fs: float) -> np.ndarray:
    magnitude = np.linalg.norm(filter_band(leads, 5, 30, fs), axis=1)
    return signal.find_peaks(magnitude, np.quantile(magnitude, 0.995) / 2, distance=0.4 * fs)[0]


def format_qrs_removal(samples: np.ndarray, beats: np.ndarray, fs: float, cleaned: np.ndarray) -> str:
    rows = get_window_indices(beats, int(0.05 * fs), len(samples)).ravel()
    return format_power_ratio(*(filter_band(each, 3, 100, fs)[rows] for each in (samples, cleaned)))


def make_fetal_probe(leads: np.ndarray, fs: float) -> np.ndarray:
    """Return narrow biphasic pulses at 140 per minute, with the size of a typical fetal beat."""
    pulse = np.hanning(int(0.05 * fs)) * np.sin(np.linspace(0, 2 * np.pi, int(0.05 * fs)))
    return make_pulse_train(len(leads), filter_band(leads, 3, 100, fs).std() * pulse, 0.43 * fs)


def make_emg_job() -> Job:
    """Both methods work at 20 to 500 Hz. The probe is bursts of noise at 30 to 200 Hz."""
    recording, fs = np.load(get_path("emg/diaphragm.npz")), 2000
    ecg = recording["ecg"].astype(float)[:, np.newaxis]
    emg, reference = (filter_band(each, 20, 500, fs) for each in (recording["emg"].astype(float), ecg))
    noise = filter_band(np.random.default_rng(0).standard_normal(len(emg)), 30, 200, fs)
    probe = emg.std() * noise * make_pulse_train(len(emg), np.hanning(fs), 4 * fs)

    def subtract_mean_beat(samples: np.ndarray) -> np.ndarray:
        rows = get_window_indices(find_beats(ecg, fs), fs // 8, len(samples))
        template, cleaned = samples[rows].mean(axis=0), samples.copy()
        gains = (samples[rows] * template).sum(axis=1, keepdims=True) / np.square(template).sum(axis=0)
        cleaned[rows] -= gains * template
        return cleaned

    return Job(
        "ECG in diaphragm EMG",
        "scaled templates",
        emg,
        lambda samples: widrow.cancel(samples, reference, fs=fs).cleaned,
        subtract_mean_beat,
        partial(format_qrs_removal, emg, find_beats(ecg, fs), fs),
        partial(format_probe_gain, emg, probe),
    )


def make_chest_lead_job() -> Job:
    """The baseline is the least-squares filter with 64 ms of taps on each side, fitted to the band-passed leads."""
    recording = widrow.read(min(get_path("nifecgdb").glob("*.edf")))
    fs = recording.fs
    leads = filter_band(recording.data[: int(60 * fs)], 3, 100, fs)
    chest, abdomen = leads[:, :2], leads[:, 2:]

    def subtract_least_squares_fit(samples: np.ndarray) -> np.ndarray:
        half_width = int(0.064 * fs)
        regressors = widrow.lag(np.roll(chest, -half_width, axis=0), 2 * half_width).reshape(len(chest), -1)
        return samples - regressors @ np.linalg.lstsq(regressors.T @ regressors, regressors.T @ samples)[0]

    return Job(
        "Fetal ECG, with chest leads",
        "least-squares filter",
        abdomen,
        lambda samples: widrow.cancel(samples, chest, fs=fs).cleaned,
        subtract_least_squares_fit,
        partial(format_qrs_removal, abdomen, find_beats(chest, fs), fs),
        partial(format_probe_gain, abdomen, make_fetal_probe(abdomen, fs)),
    )


def make_abdominal_job() -> Job:
    """Each record is cleaned alone, and the figures are medians over the leads of all records."""
    records = [events.read_leads(path) for path in sorted(get_path("cinc2013").glob("*.hea"))]
    leads = np.hstack([record / record.std() for record in records])

    def run_on_records(run, samples: np.ndarray) -> np.ndarray:
        return np.hstack([run(record) for record in np.hsplit(samples, len(records))])

    def format_removal(cleaned: np.ndarray) -> str:
        powers = []
        for before, after in zip(np.hsplit(leads, len(records)), np.hsplit(cleaned, len(records)), strict=True):
            rows = get_window_indices(find_beats(before, events.FS), events.FS // 20, len(before)).ravel()
            powers.append(before[rows].var(axis=0) / after[rows].var(axis=0))
        return f"{10 * np.log10(np.median(powers)):.1f} dB"

    return Job(
        "Fetal ECG, without chest leads",
        "PCA templates",
        leads,
        partial(run_on_records, lambda record: widrow.cancel(record, events="auto", fs=events.FS).cleaned),
        partial(run_on_records, events.subtract_pca_templates),
        format_removal,
        partial(format_probe_gain, leads, make_fetal_probe(leads, events.FS)),
    )

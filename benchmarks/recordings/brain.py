"""Recordings of the brain: EEG, two-photon imaging, MEG and fNIRS."""

import contextlib
import io
import warnings
from functools import partial

import mne
import numpy as np
from job import Job, filter_band, format_power_ratio, format_probe_gain, get_path, get_window_indices, make_pulse_train
from meegkit import dss, tspca
from scipy import ndimage, signal, stats
from sklearn.decomposition import FastICA

import widrow


def make_eye_job() -> Job:
    """Removal is that of the mean blink at FPz. Preservation is the SNR, against the input, far from any blink."""
    channels, fs = np.fromfile(get_path("eeg/eeglab_data.fdt"), "<f4").reshape(-1, 32).astype(float), 128
    eog, eeg = channels[:, [1, 5]], np.delete(channels, [1, 5], axis=1)
    filtered, filtered_eog = (filter_band(each, 1, 30, fs) for each in (eeg, eog))
    blinks = get_window_indices(signal.find_peaks(filtered[:, 0], 120, distance=fs // 2)[0], fs // 3, len(eeg))
    eye_level = ndimage.maximum_filter1d(np.abs(np.column_stack([filtered_eog, filtered[:, 0]])).max(axis=1), 2 * fs)
    is_quiet = eye_level < np.median(eye_level)

    def remove_components(samples: np.ndarray) -> np.ndarray:
        """Remove the component that is most correlated with each eye channel."""
        ica = FastICA(random_state=0)
        with warnings.catch_warnings(action="ignore"):
            sources = ica.fit_transform(np.column_stack([samples, eog]))
        correlations = np.corrcoef(filtered_eog.T, filter_band(sources, 1, 30, fs).T)[:2, 2:]
        indices = np.unique(np.abs(correlations).argmax(axis=1))
        return samples - sources[:, indices] @ ica.mixing_[:-2, indices].T

    def format_removal(cleaned: np.ndarray) -> str:
        return format_power_ratio(
            *(each[blinks, 0].mean(axis=0) for each in (filtered, filter_band(cleaned, 1, 30, fs)))
        )

    def format_preservation(run) -> str:
        return format_power_ratio(filtered[is_quiet], filter_band(eeg - run(eeg), 1, 30, fs)[is_quiet])

    run_widrow = lambda samples: widrow.cancel(samples, eog, fs=fs).cleaned  # noqa: E731
    return Job(
        "Eye artefacts in EEG", "FastICA", eeg, run_widrow, remove_components, format_removal, format_preservation
    )


def make_neuropil_job() -> Job:
    """Removal is that of the smoothed trace's robust variance. Preservation is the size of its own transients."""
    traces, fs = np.load(get_path("neuropil/suite2p_30hz.npz")), 30.42
    cells, neuropil = traces["F"].T.astype(float), traces["Fneu"].T.astype(float)

    def smooth_traces(samples: np.ndarray) -> np.ndarray:
        return ndimage.uniform_filter1d(samples - np.median(samples, axis=0), 9, axis=0)

    def format_removal(cleaned: np.ndarray) -> str:
        before, after = (stats.median_abs_deviation(smooth_traces(each)) for each in (cells, cleaned))
        return f"{np.median(20 * np.log10(before / after)):.1f} dB"

    def format_preservation(run) -> str:
        excess = smooth_traces(cells - neuropil)
        is_peak = excess > np.quantile(excess, 0.99, axis=0)
        before, after = (smooth_traces(each).mean(axis=0, where=is_peak) for each in (cells, run(cells)))
        return f"{np.median(after / before):.0%}"

    return Job(
        "Neuropil in two-photon traces",
        "F - 0.7 Fneu",
        cells,
        lambda samples: widrow.cancel(samples, neuropil, fs=fs, paired=True).cleaned,
        lambda samples: samples - 0.7 * neuropil,
        format_removal,
        format_preservation,
    )


def make_meg_job() -> Job:
    """Removal is at 1 to 150 Hz, and the probe is an evoked field."""
    recording = np.load(next(get_path("meg").glob("*.npz")))
    meg, references = (1e12 * recording[name].astype(float) for name in ("meg", "reference"))  # pT
    fs = float(recording["fs"])
    probe = make_pulse_train(len(meg), 0.2 * np.diff(np.hanning(int(0.2 * fs))) * 0.2 * fs / np.pi, 0.8 * fs)
    return Job(
        "Environmental noise in MEG",
        "meegkit's `tsr`",
        meg,
        lambda samples: widrow.cancel(samples, references, fs=fs).cleaned,
        lambda samples: np.squeeze(tspca.tsr(samples.copy(), references.copy(), shifts=np.arange(-8, 9))[0]),
        lambda cleaned: format_power_ratio(*(filter_band(each, 1, 150, fs)[250:-250] for each in (meg, cleaned))),
        partial(format_probe_gain, meg, probe),
    )


def make_fnirs_job() -> Job:
    """Removal is at 0.01 to 0.2 Hz in oxyhaemoglobin, and the probe is a haemodynamic response."""
    nirs = mne.preprocessing.nirs
    with mne.use_log_level("error"):
        raw = nirs.beer_lambert_law(nirs.optical_density(mne.io.read_raw(get_path("fnirs/short_channels.snirf"))))
    raw.pick("hbo")
    signals, fs = raw.get_data(units="uM").T, raw.info["sfreq"]
    is_short = nirs.source_detector_distances(raw.info) < 0.015  # m
    long_channels, short_channels = signals[:, ~is_short], signals[:, is_short] - signals[:, is_short].mean(axis=0)
    positions = np.array([channel["loc"][:3] for channel in raw.info["chs"]])
    nearest_indices = [np.linalg.norm(positions[is_short] - each, axis=1).argmin() for each in positions[~is_short]]
    nearest = short_channels[:, nearest_indices]
    return Job(
        "Scalp blood flow in fNIRS",
        "nearest short channel",
        long_channels,
        lambda samples: widrow.cancel(samples, short_channels, fs=fs).cleaned,
        lambda samples: samples - nearest * (samples * nearest).sum(axis=0) / np.square(nearest).sum(axis=0),
        lambda cleaned: format_power_ratio(*(filter_band(each, 0.01, 0.2, fs) for each in (long_channels, cleaned))),
        partial(format_probe_gain, long_channels, make_pulse_train(len(signals), np.hanning(16 * fs) / 2, 30 * fs)),
    )


def make_hum_job() -> Job:
    """Removal is within 0.5 Hz of the line. The probe is bursts of 45 Hz, with alternating signs over the channels."""
    recording = widrow.read(get_path("mains_eeg/biosemi16.bdf"))
    eeg, fs = recording.data[:, :16] - recording.data[:, :16].mean(axis=0), recording.fs
    line = filter_band(eeg, 49.5, 50.5, fs)
    burst = np.hanning(fs // 2) * np.sin(2 * np.pi * 45 * np.arange(fs // 2) / fs)
    interior = slice(int(3 * fs), -int(3 * fs))
    probe, signs = make_pulse_train(len(eeg), line[interior].std() * burst, 3 * fs), (-1) ** np.arange(16)

    def run_zapline(samples: np.ndarray) -> np.ndarray:
        with contextlib.redirect_stdout(io.StringIO()):
            return dss.dss_line(samples, 50, fs, nremove=3, nfft=int(fs))[0]

    return Job(
        "Mains hum in EEG",
        "ZapLine",
        eeg,
        lambda samples: widrow.cancel(samples, hum="auto", fs=fs).cleaned,
        run_zapline,
        lambda cleaned: format_power_ratio(line[interior], filter_band(cleaned, 49.5, 50.5, fs)[interior]),
        lambda run: format_probe_gain(eeg * signs, probe, lambda samples: run(samples * signs) * signs),
    )

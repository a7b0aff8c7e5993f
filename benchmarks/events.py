"""Compare the CPU time of `cancel(events="auto")` with that of PCA templates, each with its own beat detection.

The records are the abdominal leads in cinc2013/*.hea of the directory WIDROW_RECORDINGS, decimated to 250 Hz.
"""

import os
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import numpy as np
from scipy import signal

import widrow

FS = 250
RANK = 3


def read_leads(path: Path) -> np.ndarray:
    recording = widrow.read(path)
    bandpass = signal.butter(4, (3, 100), "bandpass", fs=recording.fs, output="sos")
    return signal.sosfiltfilt(bandpass, np.nan_to_num(recording.data), axis=0)[:: round(recording.fs / FS)]


def subtract_pca_templates(leads: np.ndarray) -> np.ndarray:
    """Project each beat of each lead off that lead's first singular vectors (Kanjilal et al., 1997)."""
    qrs = signal.sosfiltfilt(signal.butter(4, (5, 25), "bandpass", fs=FS, output="sos"), leads, axis=0)
    magnitude = np.abs(np.linalg.svd(qrs, full_matrices=False)[0][:, 0])
    beats = signal.find_peaks(magnitude, np.percentile(magnitude, 99.5) / 2, distance=0.4 * FS)[0]
    interval = int(np.median(np.diff(beats)))
    windows = np.clip(beats[:, np.newaxis] + np.arange(interval) - interval // 3, 0, len(leads) - 1)
    cleaned = leads.copy()
    for lead in cleaned.T:
        epochs = lead[windows]
        basis = np.linalg.svd(epochs, full_matrices=False)[2][:RANK]
        lead[windows] = epochs - epochs @ basis.T @ basis
    return cleaned


if __name__ == "__main__":
    records = [read_leads(path) for path in sorted(Path(os.environ["WIDROW_RECORDINGS"]).glob("cinc2013/*.hea"))]
    widrow_time, baseline_time = measure_min_times(
        lambda: [widrow.cancel(leads, events="auto", fs=FS) for leads in records],
        lambda: [subtract_pca_templates(leads) for leads in records],
    )
    print_row("Records", "widrow, ms each", "PCA templates, ms each", "Ratio", is_header=True)
    milliseconds = (f"{1000 * seconds / len(records):.0f}" for seconds in (widrow_time, baseline_time))
    print_row(len(records), *milliseconds, f"{widrow_time / baseline_time:.1f}")

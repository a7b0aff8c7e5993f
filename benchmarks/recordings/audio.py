"""Echo in calls."""

from functools import partial

import calls
import numpy as np
import soundfile
from job import Job, Method, get_path
from pystoi import stoi


def make_call_job() -> Job:
    """Both run live, on the held-out clips of the far end alone. Preservation is the STOI of an added talker."""
    paths = sorted(get_path("echo/clips").glob("*_mic.*"))
    names = {name for name in calls.HELD_OUT_NAMES if name.startswith(("st_", "mv_"))}
    pairs = [calls.read_pair(path) for path in paths if path.stem.removesuffix("_mic") in names]
    microphones, loudspeakers = zip(*pairs, strict=True)
    boundaries = np.cumsum([len(each) for each in microphones])[:-1]

    def run_on_clips(run, samples: np.ndarray) -> np.ndarray:
        return np.concatenate(list(map(run, np.split(samples, boundaries), loudspeakers, strict=True)))

    def format_removal(cleaned: np.ndarray) -> str:
        clips = zip(microphones, np.split(cleaned, boundaries), strict=True)
        return f"{np.median([10 * np.log10(before.var() / after.var()) for before, after in clips]):.1f} dB"

    def format_preservation(run: Method) -> str:
        rows, talkers = calls.TALKER_SAMPLES, [np.zeros_like(each) for each in microphones]
        for talker, microphone, path in zip(talkers, microphones, sorted(get_path("echo/speech").glob("*"))):  # noqa: B905
            speech = np.resize(soundfile.read(path)[0], len(talker[rows]))
            talker[rows] = speech * microphone.std() / speech.std()
        outputs = np.split(run((np.concatenate(microphones) + np.concatenate(talkers)) / 2), boundaries)
        scores = [stoi(talker[rows], output[rows], calls.FS) for talker, output in zip(talkers, outputs, strict=True)]
        return f"STOI {np.median(scores):.2f}"

    run_widrow, run_baseline = (partial(run_on_clips, run) for run in (calls.suppress_live, calls.run_aec3))
    samples = np.concatenate(microphones)
    return Job("Echo in calls", "WebRTC's AEC3", samples, run_widrow, run_baseline, format_removal, format_preservation)

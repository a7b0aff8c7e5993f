"""Compare residual echo suppression with WebRTC's AEC3. Needs pywebrtc-audio, speechmos, pesq and pystoi.

python benchmarks/calls.py RECORDINGS            quality on the tuning clips and on the held-out clips, and then speed
python benchmarks/calls.py RECORDINGS --quality  quality only

RECORDINGS has pairs echo/*/NAME_mic.flac and NAME_lpb.flac from the Microsoft AEC Challenge, and read speech in
echo/speech, all at 16 kHz. A pair is double talk if its name starts with dt_ or its directory is doubletalk.
"""

import argparse
from collections import defaultdict
from pathlib import Path

from timing import measure_min_times, print_row

# isort: split
import numpy as np
import soundfile
from echo import FS, cancel_offline, split_into_chunks
from pesq import pesq
from pystoi import stoi
from pywebrtc_audio import AudioProcessor
from speechmos import aecmos

import widrow

# The suppressor's constants were tuned without these.
HELD_OUT_NAMES = {
    *("mv_dFw0R", "st_0sjDo", "st_5Glxr", "st_Fi0kR", "st_mqTmW"),
    *("dt_DMTgm", "dt_QtLE7", "QtLE7_moving"),
}
MAX_CLIP_SAMPLES = 19 * FS  # AECMOS rates under 20 s
TALKER_SAMPLES = slice(4 * FS, 10 * FS)  # in which known speech is added to a recorded echo
AEC3_LATENCY_SAMPLES = 128
AEC3_FRAME_SAMPLES = 160
COLUMNS = ("echo, single talk", "echo, double talk", "talker, double talk", "STOI", "PESQ")


def run_aec3(microphone: np.ndarray, loudspeaker: np.ndarray) -> np.ndarray:
    output = AudioProcessor(sample_rate=FS, echo_cancellation=True).process(microphone, loudspeaker)
    return np.pad(output[AEC3_LATENCY_SAMPLES:], (0, AEC3_LATENCY_SAMPLES))


def suppress_live(microphone: np.ndarray, loudspeaker: np.ndarray) -> np.ndarray:
    canceller = widrow.Canceller(fs=FS, suppress_residual=True)
    pairs = split_into_chunks(*(np.pad(samples, (0, canceller.latency)) for samples in (microphone, loudspeaker)))
    return np.concatenate([canceller.process(*pair) for pair in pairs])[canceller.latency :]


def suppress_offline(microphone: np.ndarray, loudspeaker: np.ndarray) -> np.ndarray:
    return widrow.cancel(microphone, loudspeaker, fs=FS, suppress_residual=True).cleaned


METHODS = {
    "AEC3": run_aec3,
    "widrow, offline, linear only": cancel_offline,
    "widrow, live in 10 ms chunks": suppress_live,
    "widrow, offline": suppress_offline,
}


def read_pair(path: Path) -> list[np.ndarray]:
    paths = path, path.with_name(path.name.replace("_mic.", "_lpb."))
    signals = [soundfile.read(each, dtype="float32")[0] for each in paths]
    length = min(*map(len, signals), MAX_CLIP_SAMPLES) // AEC3_FRAME_SAMPLES * AEC3_FRAME_SAMPLES
    return [samples[:length] for samples in signals]


def compute_aecmos(microphone: np.ndarray, loudspeaker: np.ndarray, output: np.ndarray, talk_type: str) -> list[float]:
    """Return the echo score and the score of the talker's degradation, each from 1 (worst) to 5."""
    scores = aecmos.run({"mic": microphone, "lpb": loudspeaker, "enh": output.clip(-1, 1)}, FS, talk_type)
    return [scores["echo_mos"], scores["deg_mos"]]


def score_clip(path: Path, speech: np.ndarray, method_name: str) -> list[float]:
    """Return a value for each of `COLUMNS`, with NaN for those that do not apply to this clip."""
    (microphone, loudspeaker), run = read_pair(path), METHODS[method_name]
    output = run(microphone, loudspeaker)
    if path.name.startswith("dt_") or path.parent.name == "doubletalk":
        return [np.nan, *compute_aecmos(microphone, loudspeaker, output, "dt"), np.nan, np.nan]
    echo_score = compute_aecmos(microphone, loudspeaker, output, "st")[0]
    mixture = microphone[: TALKER_SAMPLES.stop].copy()
    talker = speech[: len(mixture[TALKER_SAMPLES])] * mixture.std() / speech.std()
    mixture[TALKER_SAMPLES] += talker
    output = run(mixture / max(np.abs(mixture).max(), 1), loudspeaker[: len(mixture)])[TALKER_SAMPLES]
    return [echo_score, np.nan, np.nan, stoi(talker, output, FS), pesq(FS, talker, output, "wb")]


def print_quality(paths: list[Path], speech_paths: list[Path]) -> None:
    scores = defaultdict(list)
    for index, path in enumerate(paths):
        speech = soundfile.read(speech_paths[index % len(speech_paths)])[0]
        group = "held out" if path.stem.removesuffix("_mic") in HELD_OUT_NAMES else "tuning"
        for name in METHODS:
            scores[group, name].append(score_clip(path, speech, name))
    print_row("Clips", "Method", *COLUMNS, is_header=True)
    for (group, name), rows in scores.items():
        print_row(f"{len(rows)} {group}", name, *(f"{mean:.2f}" for mean in np.nanmean(rows, axis=0)))


def print_speed(paths: list[Path]) -> None:
    pairs = list(map(read_pair, paths))
    calls = (lambda run=run: [run(*pair) for pair in pairs] for run in METHODS.values())
    times = measure_min_times(*calls, rounds=3)
    print_row("Method", "speed relative to AEC3", is_header=True)
    for name, seconds in zip(METHODS, times, strict=True):
        print_row(name, f"{times[0] / seconds:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recordings", type=Path)
    parser.add_argument("--quality", action="store_true")
    arguments = parser.parse_args()
    paths, speech_paths = (sorted(arguments.recordings.glob(each)) for each in ("echo/*/*_mic.*", "echo/speech/*"))
    if not (paths and speech_paths):
        parser.error(f"{arguments.recordings} must contain echo/*/*_mic.* and echo/speech/*")
    print_quality(paths, speech_paths)
    if not arguments.quality:
        print()
        print_speed(paths)


if __name__ == "__main__":
    main()

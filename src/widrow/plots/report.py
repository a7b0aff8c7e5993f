"""A self-contained HTML report: a summary, a plot, the settings, and audio players."""

import base64
import html
import io
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from widrow.errors import WidrowError
from widrow.plots.figures import save_figure
from widrow.validation import Array

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from widrow.plots.overview import CancellationOverview

_EXCERPT_SECONDS = 60
_MAX_EXCERPT_SAMPLES = 60 * 48_000
_MAX_PLAYBACK_RATE_HZ = 384_000
_HTML_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; media-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem; color: #222 }
h1 { overflow-wrap: anywhere }
pre { white-space: pre-wrap; background: #f4f4f4; padding: 1rem }
img { max-width: 100% }
th { text-align: left; padding-right: 2rem; font-weight: 500 }
</style>"""


class AudioExcerpt:
    """The start of an audio recording's first two channels, before and after cancellation, and their difference."""

    def __init__(self, fs: float) -> None:
        self.fs = round(fs)
        self._remaining_count = min(round(fs) * _EXCERPT_SECONDS, _MAX_EXCERPT_SAMPLES)
        self._blocks: list[Array] = []

    @classmethod
    def from_overview(cls, overview: CancellationOverview) -> AudioExcerpt | None:
        """Return an empty excerpt for the recording of `overview`, or None if a browser cannot play it."""
        return cls(overview.fs) if overview.is_audio and overview.fs and overview.fs <= _MAX_PLAYBACK_RATE_HZ else None

    def add_block(self, before: Array, after: Array) -> None:
        """Append the next block, of shape (samples, channels)."""
        if self._remaining_count > 0:
            self._blocks.append(
                np.stack([before[: self._remaining_count, :2], after[: self._remaining_count, :2]], dtype=np.float32)
            )
            self._remaining_count -= len(before)

    def render_players(self) -> str:
        """Return the HTML of the audio players, with the audio embedded."""
        import soundfile

        signals = np.nan_to_num(np.concatenate(self._blocks, axis=1), copy=False, posinf=0, neginf=0)
        signals /= max(1, signals.max(), -signals.min())  # a common gain keeps the two levels comparable
        rows = []
        removed = np.clip(signals[0] - signals[1], -1, 1)
        for label, samples in zip(("Before", "After", "Removed"), [*signals, removed], strict=True):
            wav_buffer = io.BytesIO()
            soundfile.write(wav_buffer, samples, self.fs, "PCM_16", format="WAV")
            data_url = _make_data_url("audio/wav", wav_buffer.getvalue())
            rows.append(f'<tr><th>{label}<td><audio controls aria-label="{label}" src="{data_url}"></audio>')
        return f"<h2>Listen</h2><p>The first {signals.shape[1] / self.fs:.3g} s.<table>{''.join(rows)}</table>"


def check_report_path(path: Path) -> None:
    """Raise `WidrowError` unless `path` has an HTML suffix."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise WidrowError(f"--report must end in .html, got {path}")


def write_report(
    path: Path,
    title: str,
    summary: str,
    settings: Mapping[str, object],
    figure: Figure | None = None,
    excerpt: AudioExcerpt | None = None,
) -> None:
    """Write the HTML report to `path`. All text is escaped here."""
    title = html.escape(title)
    sections = [_HTML_HEAD, f"<title>{title}: widrow</title><h1>{title}</h1><pre>{html.escape(summary)}</pre>"]
    if excerpt:
        sections.append(excerpt.render_players())
    if figure:
        with tempfile.TemporaryDirectory() as directory:
            image_path = Path(directory, "plot.png")
            save_figure(figure, image_path)
            data_url = _make_data_url("image/png", image_path.read_bytes())
        sections.append(f'<h2>Plots</h2><img alt="The signals, their spectra, and the path" src="{data_url}">')
    rows = (f"<tr><th>{html.escape(name)}<td>{html.escape(str(value))}" for name, value in settings.items())
    sections.append(f"<h2>Settings</h2><table>{''.join(rows)}</table></html>\n")
    path.write_text("\n".join(sections), encoding="utf-8", errors="replace")


def _make_data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"

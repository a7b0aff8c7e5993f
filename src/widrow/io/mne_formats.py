"""Reading the EEG, MEG and fNIRS formats through MNE. `mne_export` writes them."""

from pathlib import Path

import numpy as np

from widrow.io.channels import ChannelRole
from widrow.io.dependencies import import_optional
from widrow.io.mne_export import MneMetadata, write_blocks
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.reader import Reader, ReadOptions, RecordingMetadata
from widrow.mne_metadata import STATUS_TYPES, TypedChannels, find_bad_intervals, find_discontinuities, get_unit_symbols
from widrow.validation import Array

__all__ = ["list_files", "open_file", "write_blocks"]


class MneReader(Reader):
    """Reader for a continuous recording, in SI units."""

    dtype = np.dtype(np.float64)

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        mne = import_optional("mne", str(path), "mne")
        if path.suffix.lower() == ".snirf":
            import_optional("h5py", str(path), "mne")
        with translate_parser_errors(f"MNE cannot read {path} as a continuous recording"):
            raw = self.raw = mne.io.read_raw(path, verbose="error")
        channels = TypedChannels.from_info(raw.info)
        roles = [ChannelRole.STATUS if kind in STATUS_TYPES else ChannelRole.SIGNAL for kind in channels.types]
        for name in channels.bad_names:
            roles[channels.names.index(name)] = ChannelRole.BAD
        self.metadata = RecordingMetadata(
            int(raw.n_times),
            raw.info["sfreq"],
            tuple(raw.ch_names),
            get_unit_symbols(raw.info),
            MneMetadata.from_raw(raw),
            format_description=f"{type(raw).__name__.removeprefix('Raw') or 'FIF'}, through MNE",
            roles=tuple(roles),
            carried=("the annotations",) if len(raw.annotations) else (),
            discontinuities=find_discontinuities(raw),
            bad_intervals=tuple(map(tuple, find_bad_intervals(raw).tolist())),
            typed_channels=channels,
            line_frequency=raw.info["line_freq"],
        )

    def _read(self, start: int, stop: int) -> Array:
        with translate_parser_errors(f"the samples of {self.path} are damaged or truncated"):
            return np.asarray(self.raw.get_data(start=start, stop=stop, verbose="error").T)


open_file = MneReader


def list_files(path: Path) -> list[Path]:
    """Return the files that contain the samples and the markers of the recording at `path`."""
    paths = [Path(name) for name in MneReader(path, ReadOptions()).raw.filenames if name]
    marker_path = path.with_suffix(".vmrk")
    return [*paths, marker_path] if path.suffix == ".vhdr" and marker_path.exists() else paths

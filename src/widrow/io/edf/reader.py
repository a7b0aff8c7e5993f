"""Reading EDF and BDF at the sampling rate of any of their channels."""

import copy
import decimal
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from widrow.errors import WidrowError
from widrow.io.edf.records import HEADER_BLOCK_BYTES, EdfMetadata, parse_header, parse_number
from widrow.io.frames import FrameReader
from widrow.io.parser_errors import translate_parser_errors
from widrow.io.reader import ReadOptions, RecordingMetadata
from widrow.tasks.formatting import format_count
from widrow.validation import Array


class EdfReader(FrameReader):
    """Reader for an EDF or BDF file, whose frames are its data records."""

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path = path
        with path.open("rb") as file, translate_parser_errors(f"{path} has no valid EDF or BDF header"):
            header = file.read(HEADER_BLOCK_BYTES)
            source = self._source = parse_header(path, header, file)
            declared_count = int(parse_number(header[236:244]))
            record_seconds = decimal.Decimal(repr(parse_number(header[244:252])))
        if not (source.signals and source.record_count > 0 and record_seconds > 0):
            raise WidrowError(f"{path} contains no samples")
        if declared_count > source.record_count:
            raise WidrowError(
                f"{path} declares {declared_count:,} records, but contains {source.record_count:,}; "
                "copy it again, or recover it with edfio.read_edf(IN).write(OUT)"
            )
        format_name = "BDF" if source.sample_bytes == 3 else "EDF"
        lengths = [signal.samples_per_record for signal in source.signals]
        notes = []
        if header[193:197] == b"DF+D":
            skipped_records = np.abs(np.diff(source.read_record_onsets()) / float(record_seconds) - 1)
            self._discontinuous_frames = (np.flatnonzero(skipped_records * max(lengths) > 0.5) + 1).tolist()
        if jump_count := len(self._discontinuous_frames):
            notes.append(f"The time has {format_count(jump_count, 'jump')} (EDF+D); the records were concatenated.")
        self.metadata = RecordingMetadata(
            0,
            None,
            source.names,
            tuple(signal.unit for signal in source.signals),
            source,
            format_description=f"{format_name}+" if header[193:196] == b"DF+" else format_name,
            carried=("the annotations",) if source.header_signal_count > len(source.signals) else (),
            notes=tuple(notes),
            multirate_suffix=f".{format_name.lower()}",
        )
        self._set_frames(source.record_count, lengths, [float(length / record_seconds) for length in lengths])

    def _read_frames(self, start: int, stop: int) -> Iterable[Array]:
        records = self._source.read_records(start, stop)
        return (signal.decode(records) for signal in self._source.signals)

    def detach(self) -> tuple[Array, EdfMetadata]:
        self._source = copy.replace(self._source, source=self.path.read_bytes())
        return self[:], self._source

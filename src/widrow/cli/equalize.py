"""`widrow equalize`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from widrow.cli.options import DEFAULT_OPTIONS, CommonOptions, PrimarySelectors, RecordingFile, Taps


def equalize(
    recording: RecordingFile,
    constellation: str,
    /,
    *,
    primary: PrimarySelectors = None,
    training: Path | None = None,
    samples_per_symbol: float = 1,
    feedback: int = 0,
    taps: Taps = None,
    synchronize: Annotated[bool, Parameter(negative="--no-synchronize")] = True,
    common_options: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Recover the symbols of a digital link from its baseband samples.

    The output contains the soft output and the decision for each symbol.

    widrow equalize iq.wav 16qam --samples-per-symbol 2 --plot eye.png
    widrow equalize line.csv pam4 --training preamble.csv --feedback 8 -o symbols.csv

    Parameters
    ----------
    constellation
        bpsk, qpsk, 8psk, pam4, 16qam, 64qam and so on; or a table of the constellation points.
    primary
        One channel, or two for I and Q. By default, all signals.
    training
        A table of the first symbols of each burst: one column, or I and Q. Without it, acquisition is blind.
    samples_per_symbol
        The nominal number of samples per symbol: 1, or any number from 2 to 64.
    feedback
        The number of decision-feedback taps.
    synchronize
        Recover the symbol clock, follow a carrier sweep and separate bursts, where the signal needs it.
    """
    from widrow.jobs.analysis import equalize_file

    options = {"samples_per_symbol": samples_per_symbol, "taps": taps, "feedback": feedback, "synchronize": synchronize}
    common_options.run_task(
        equalize_file, recording, primary, constellation=constellation, training=training, **options
    )

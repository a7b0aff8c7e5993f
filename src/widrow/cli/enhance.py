"""`widrow enhance`."""

from widrow.cli.options import DEFAULT_OPTIONS, CommonOptions, Delay, PrimarySelectors, RecordingFile, Taps


def enhance(
    recording: RecordingFile,
    /,
    *,
    primary: PrimarySelectors = None,
    taps: Taps = None,
    delay: Delay = None,
    common_options: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Split a recording into its periodic and broadband parts, with no reference.

    The output has two channels per input channel: periodic, then broadband. More taps give narrower passbands.

    widrow enhance bearing.wav -o parts.wav --plot parts.png

    Parameters
    ----------
    primary
        The channels to split: names, patterns or numbers. By default, all signals.
    delay
        The decorrelation delay, in samples: the lag at which the broadband part is no longer predictable.
    """
    from widrow.jobs.analysis import enhance_file

    common_options.run_task(enhance_file, recording, primary, taps=taps, delay=delay)

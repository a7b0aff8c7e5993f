"""`widrow demo`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

import widrow
from widrow import demos
from widrow.cli.options import ForceFlag, PrimarySelectors, SamplingRate
from widrow.cli.terminal import print_message, print_result
from widrow.errors import WidrowError
from widrow.jobs.flags import format_note

if TYPE_CHECKING:
    from widrow.io.recording import Recording


def demo(
    name: str | None = None,
    recording: Path | None = None,
    /,
    *,
    settings: Annotated[list[str] | None, Parameter(name="--set", json_list=False)] = None,
    save: Path | None = None,
    force: ForceFlag = False,
    primary: PrimarySelectors = None,
    reference: Annotated[list[str] | None, Parameter(alias="-r", json_list=False)] = None,
    fs: SamplingRate = None,
) -> None:
    """Show a demonstration with sliders, or list them.

    widrow demo two-weights
    widrow demo two-weights --set rate=1.2,momentum=0.5 --save path.png
    widrow demo eeg night.edf --primary Cz
    widrow demo fetal-ecg leads.csv --primary "abdomen*" --reference "chest*"

    Parameters
    ----------
    name
        The demonstration's name. Omit it to list the demonstrations.
    recording
        For eeg and fetal-ecg: a recording to use instead of the simulation.
    settings
        Initial slider values, as in rate=0.5,taps=4.
    save
        Write this image file instead of opening a window: .png, .svg or .pdf.
    primary
        The recording's EEG channels, or its abdominal leads: names, patterns or numbers.
    reference
        The recording's chest leads.
    """
    if name is None:
        if settings or save or primary or reference or fs:
            raise WidrowError(f"name a demonstration first: {', '.join(demos.DEMOS)}")
        print_result("\n".join(f"{name:20}{summary}" for name, summary in demos.DEMOS.items()))
        print_message("\n`widrow demo NAME` opens one; --save FILE writes an image instead.")
        return
    name = demos.resolve_demo_name(name)
    initial_values = _parse_slider_values(settings or [])
    if not recording and (primary or reference or fs):
        raise WidrowError(f"--primary, --reference and --fs describe a recording; specify its file after {name}")

    import matplotlib.pyplot as plt

    from widrow.io.atomic import check_output, write_atomically
    from widrow.plots import figures

    if save:
        figures.check_image_path(save)
        check_output(save, [recording] if recording else [])
        plt.switch_backend("agg")
    else:
        _require_gui_backend(name)
    demonstration = demos.make(
        name, **(_read_demo_inputs(recording, primary or [], reference or [], fs) if recording else {})
    )
    try:
        demonstration.set(**initial_values)
        if save:
            with write_atomically(save, force=force) as temporary_path:
                figures.save_figure(demonstration.figure, temporary_path)
            print_result(demonstration.status)
        else:
            plt.show()
    finally:
        plt.close(demonstration.figure)


def _parse_slider_values(arguments: list[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for argument in arguments for pair in argument.split(",")]
    for name, separator, _ in pairs:
        if not separator:
            raise WidrowError(f"--set must be NAME=VALUE, as in rate=0.5, got {name!r}")
    return {name.strip().lower(): value.strip() for name, _, value in pairs}


def _require_gui_backend(demo_name: str) -> None:
    import matplotlib.pyplot as plt
    from matplotlib.backend_bases import FigureManagerBase

    try:
        test_figure = plt.figure()
        is_interactive = (
            type(test_figure.canvas.manager) is not FigureManagerBase
        )  # non-interactive backends use the base class
        plt.close(test_figure)
    except ImportError:  # the configured GUI toolkit failed to load
        is_interactive = False
    if not is_interactive:
        raise WidrowError(
            f"cannot open a window: no display, or neither Tk nor Qt; add --save {demo_name}.png to write an image"
        )


def _read_demo_inputs(path: Path, primary: list[str], reference: list[str], fs: float | None) -> dict[str, Recording]:
    """Read the start of the selected channels, and return them keyed by "primary" and "reference"."""
    from widrow.io.formats import open_recording
    from widrow.jobs.selection import ChannelSelection

    with open_recording(path, fs=fs) as reader:
        selection = ChannelSelection.from_reader(reader, primary, reference)
        if selection.files:
            raise WidrowError(f"--reference must name channels of {path} that have the primary's sampling rate")
        reader.select_channel_rate(selection.primaries + selection.references)
        metadata = reader.metadata
        data = reader[: math.ceil(demos.MAX_DURATION_SECONDS * min(metadata.fs or 1, demos.SAMPLING_RATE_RANGE_HZ[1]))]
    for note in metadata.notes:
        print_message(format_note(note))
    return {
        role: widrow.Recording(data[:, indices], metadata.fs, *metadata.get_names_and_units(indices))
        for role, indices in (("primary", selection.primaries), ("reference", selection.references))
        if indices
    }

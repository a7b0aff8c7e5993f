"""`widrow info`."""

from typing import Any

from widrow.cli.options import JsonFlag, RecordingFile, SamplingRate
from widrow.cli.terminal import format_summary, print_result, show_progress_bar
from widrow.io.channels import ChannelRole
from widrow.tasks.formatting import format_duration, format_rate


def info(recording: RecordingFile, /, *, fs: SamplingRate = None, json: JsonFlag = False) -> None:
    """Show a recording's length, sampling rate and channels."""
    from widrow.jobs.info import describe_file

    with show_progress_bar() as progress:
        file_info = describe_file(recording, fs, progress)
    text = "\n".join([f"{recording}: {file_info['format']}", *_format_info_lines(file_info)])
    print_result(format_summary((text, file_info), json))


def _format_info_lines(file_info: dict[str, Any]) -> list[str]:
    sample_count = file_info["samples"]
    fs = file_info["fs"]
    rate_text = (
        f"{format_rate(fs, 9)} ({file_info['fs_from']}), {format_duration(sample_count / fs)}"
        if fs
        else "an unknown sampling rate; set it with --fs"
    )
    rows = [
        (
            f"{channel['number']:4}",
            channel["name"],
            "" if channel["lowest"] is None else f"{channel['lowest']:.6g} to {channel['highest']:.6g}",
            channel["unit"],
            f"{channel['gaps']:,} missing" if channel["gaps"] else "",
            f"at {format_rate(channel['fs'])}" if channel["role"] == ChannelRole.OTHER_RATE else "",
            ""
            if channel["role"] in (ChannelRole.SIGNAL, ChannelRole.OTHER_RATE)
            else f"{channel['role']}, not a signal",
        )
        for channel in file_info["channels"]
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table_lines = [
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width) for row in rows
    ]
    passthrough_lines = [f"Not channels: {'; '.join(file_info['carried'])}."] if file_info["carried"] else []
    return [
        f"{sample_count:,} samples at {rate_text}",
        *map(str.rstrip, table_lines),
        *passthrough_lines,
        *file_info["notes"],
    ]

"""`widrow calibrate`."""

from pathlib import Path
from typing import Literal

from widrow.cli.options import DEFAULT_OPTIONS, BooleanFlag, CommonOptions, PrimarySelectors, RecordingFile


def calibrate(
    recording: RecordingFile,
    /,
    *,
    primary: PrimarySelectors = None,
    sensor: Literal["accelerometer", "magnetometer"] | None = None,
    norm: float | None = None,
    poses: BooleanFlag = False,
    using: Path | None = None,
    common_options: CommonOptions = DEFAULT_OPTIONS,
) -> None:
    """Estimate the scale, skew and offset of an accelerometer or a magnetometer.

    A .json output contains the calibration; any other output contains all channels, with these three calibrated.

    widrow calibrate log.csv --primary "acc*" --norm 9.81 -o sensor.json --plot sensor.png
    widrow calibrate walk.csv --primary "acc*" --using sensor.json -o calibrated.csv

    Parameters
    ----------
    primary
        The x, y and z channels: names, patterns or numbers. By default, all signals, or those named in --using.
    sensor
        The type of sensor. By default, accelerometer.
    norm
        The target magnitude of the calibrated readings, such as 9.81. By default 1, or that of --using.
    poses
        Treat each row as a pose. By default, stationary poses are detected in an accelerometer log with a known rate.
    using
        Apply this saved calibration instead of fitting one. Its axes are matched to the channels by name.
    """
    from widrow.jobs.calibrate import calibrate_file

    common_options.run_task(calibrate_file, recording, primary, using=using, poses=poses, sensor=sensor, norm=norm)

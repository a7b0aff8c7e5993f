"""The `widrow` command. Each subcommand is the function of the same name in the module of the same name.

`--help` imports those modules, so they import any dependency slower than NumPy inside their functions.
"""

import contextlib
import glob
import logging
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from cyclopts import App, CycloptsError, Parameter, UnusedCliTokensError

from widrow.cli.terminal import print_message
from widrow.errors import WidrowError
from widrow.jobs.flags import add_flag_to_errors

_COMMAND_SUMMARIES = {
    "cancel": "Remove interference or mains hum from a recording.",
    "predict": "Predict each sample from earlier ones, and forecast future samples.",
    "enhance": "Split a recording into its periodic and broadband parts, with no reference.",
    "identify": "Estimate a linear or nonlinear system from its input and its output.",
    "equalize": "Recover the symbols of a digital link from its baseband samples.",
    "calibrate": "Estimate the scale, skew and offset of an accelerometer or a magnetometer.",
    "info": "Show a recording's length, sampling rate and channels.",
    "train": "Train a network on a table, and report its cross-validated score.",
    "apply": "Predict the target for each row of a table with a trained network.",
    "demo": "Show a demonstration with sliders, or list them.",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv`, by default `sys.argv[1:]`, and return its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        with _report_compilation(), _treat_termination_as_interrupt(), add_flag_to_errors():
            app = _build_app(argv)
            app(_expand_file_patterns(app, argv), exit_on_error=False, print_error=False)
    except UnusedCliTokensError as error:
        print_message(
            f"widrow: {' '.join(error.unused_tokens or ())} is unexpected; join lists with commas, and quote patterns"
        )
        return 2
    except CycloptsError as error:
        print_message(f"widrow: {error}")
        return 2
    except WidrowError as error:
        print_message(f"widrow: {error}")
        return 1
    except BrokenPipeError:  # the pipe is closed; prevent a second error when Python flushes stdout at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print_message(
            f"widrow: {error.filename}: {error.strerror}" if error.filename else f"widrow: {error.strerror or error}"
        )
        return 1
    except MemoryError:
        print_message("widrow: out of memory; try fewer channels or taps")
        return 1
    except KeyboardInterrupt:
        print_message("widrow: interrupted")
        return 130
    return 0


def _build_app(argv: Sequence[str]) -> App:
    app = App(
        name="widrow",
        help="Adaptive filters and interference cancellation with automatic parameter selection.",
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for name, summary in _COMMAND_SUMMARIES.items():
        # A summary lets the command list skip the import, but would replace the command's own full help.
        app.command(f"widrow.cli.{name}:{name}", name=name, help=None if name in argv[:1] else summary)
    return app


def _expand_file_patterns(app: App, argv: Sequence[str]) -> list[str]:
    """Expand patterns such as *.edf among the input files, which the shells of Windows pass on unexpanded."""
    if not any(set(token) & set("*?[") for token in argv):
        return list(argv)
    arguments = app.parse_args(argv, exit_on_error=False, print_error=False)[1].args
    patterns = [path for path in arguments if isinstance(path, Path) and not path.exists()]
    expanded_argv = []
    for token in argv:
        matches = sorted(glob.glob(token, recursive=True)) if Path(token) in patterns else []  # noqa: PTH207
        expanded_argv += matches or [token]
    return expanded_argv


class _FirstRecordHandler(logging.Handler):
    """A logging handler that prints only the first record."""

    def emit(self, record: logging.LogRecord) -> None:
        print_message(record.getMessage())
        self.setLevel(logging.CRITICAL)


@contextlib.contextmanager
def _report_compilation() -> Iterator[None]:
    """Print one message if any kernel is compiled inside the `with` block."""
    logger = logging.getLogger("widrow.compile")
    handler = _FirstRecordHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


@contextlib.contextmanager
def _treat_termination_as_interrupt() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, so that they leave no temporary files, as Ctrl-C does."""
    with contextlib.ExitStack() as exit_stack:
        for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):
            if number and signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                exit_stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield

"""Terminal output: results on standard output, and messages on standard error."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import TextIO

_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def print_result(text: str) -> None:
    """Print a result to standard output."""
    _print_escaped(text, sys.stdout)


def print_message(text: str) -> None:
    """Print a message to standard error."""
    _print_escaped(text, sys.stderr)


def format_summary(summary: tuple[str, object], as_json: bool) -> str:
    """Return a job's summary as text, or as strict JSON in which non-finite numbers are null."""
    text, summary_data = summary
    if not as_json:
        return text
    nonstrict_json = json.dumps(summary_data, default=lambda complex_number: [complex_number.real, complex_number.imag])
    return json.dumps(json.loads(nonstrict_json, parse_constant=lambda _: None), indent=2)


@contextlib.contextmanager
def show_progress_bar() -> Iterator[Callable[[str, float], None]]:
    """Yield a callback that takes a stage name and its completed fraction. The bar appears only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda stage, fraction: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task_id = bar.add_task("", total=1, visible=False)
        yield lambda stage, fraction: bar.update(task_id, description=stage, completed=fraction, visible=True)


def _print_escaped(text: str, stream: TextIO) -> None:
    """Print `text`, escaping control characters and unencodable characters, which names read from files may contain."""
    text = _CONTROL_CHARACTER_PATTERN.sub(lambda match: ascii(match[0])[1:-1], text)
    encoding = stream.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)

"""Notices and progress, which go to stderr, and text made safe to show."""

import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from fcdb.errors import spelled

LOG_INTERVAL_SECONDS = 10
# Whether the current operation was given `quiet`, for code that calls libraries with progress bars.
in_quiet_call = ContextVar("in_quiet_call", default=False)
# A function that is told of all progress in place of the terminal, as (label, done, total).
progress_listener = ContextVar[Callable[[str, int, int], None] | None]("listener", default=None)
# A lone sign or a signed number is harmless.
_FORMULA = re.compile(r"\s*(?![+-]\d[\d.]*\Z)[=+@-]\s*\S")


def printable(text: str) -> str:
    r"""Escape control characters, so that a user's text cannot drive the terminal.

    >>> print(printable("a\nb\x1b[2J"))
    a\nb\x1b[2J
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def printable_lines(text: str) -> str:
    """Like `printable`, but keep the line breaks."""
    return "\n".join(map(printable, text.split("\n")))


def spreadsheet_safe(cell: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula.

    >>> [spreadsheet_safe(cell) for cell in ("=1+1", "-5", "-", -5)]
    ["'=1+1", '-5', '-', -5]
    """
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def human_size(n_bytes: float) -> str:
    """Format a number of bytes in decimal units.

    >>> human_size(2_140_000_000)
    '2.1 GB'
    """
    for unit in ("B", "kB", "MB", "GB"):
        if n_bytes < 1000:
            return f"{n_bytes:.0f} B" if unit == "B" else f"{n_bytes:.1f} {unit}"
        n_bytes /= 1000
    return f"{n_bytes:,.1f} TB"


def quiet_downloads() -> AbstractContextManager[Any]:
    """Return a context that hides the Hugging Face hub's progress bars if the call is quiet."""
    from huggingface_hub.utils.tqdm import disable_progress_bars

    return disable_progress_bars("huggingface_hub") if in_quiet_call.get() else nullcontext()


@dataclass(frozen=True)
class Reporter:
    """Prints a command's notices and progress to stderr, unless `quiet`."""

    quiet: bool = False

    def say(self, message: str) -> None:
        """Print a notice to stderr, unless the reporter is quiet.

        When fcdb is used from Python, options such as `--max-tokens` are rewritten as keywords.
        """
        if self.quiet:
            return
        with suppress(BrokenPipeError):  # Work goes on when nobody is listening.
            print(printable_lines(spelled(message)), file=sys.stderr, flush=True)

    @contextmanager
    def progress(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yield a function to call with each further amount of work done, out of `total`.

        Progress is shown on stderr, as a bar on a terminal and otherwise as occasional lines.
        """
        if listener := progress_listener.get():
            done = 0

            def advance(amount: int) -> None:
                nonlocal done
                done += amount
                listener(label, done, total)

            yield advance
            return
        if self.quiet or not sys.stderr.isatty():
            yield self._progress_log(label, total)
            return
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=Console(stderr=True), speed_estimate_period=300) as bar:
            task = bar.add_task(escape(label), total=total)
            yield lambda amount: bar.advance(task, amount)

    def _progress_log(self, label: str, total: int) -> Callable[[int], None]:
        started, last_line, done = time.monotonic(), float("-inf"), 0

        def advance(amount: int) -> None:
            nonlocal last_line, done
            done, now = done + amount, time.monotonic()
            if done >= total:
                self.say(f"{label}: done in {now - started:.1f} s")
            elif now - last_line >= LOG_INTERVAL_SECONDS:
                left = timedelta(seconds=round((now - started) * (total - done) / done))
                self.say(f"{label}: {done / total:.0%}, about {left} left")
                last_line = now

        return advance

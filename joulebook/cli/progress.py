"""What a command tells its user on standard error, beside its result."""

import logging
import sys
import threading
import time
from contextlib import ExitStack
from typing import Self

from joulebook.core.text import printable

log = logging.getLogger(__name__)


def say(*sentences: str | None) -> None:
    for sentence in filter(None, sentences):
        log.info("%s", printable(sentence))


def warn(*sentences: str) -> None:
    for sentence in sentences:
        log.warning("%s", printable(sentence))


class Progress:
    """A line that shows long work going on. Short work, a pipe and a log file get none."""

    def __init__(self, doing: str, quiet_s: float = 1.0) -> None:
        self._doing, self._rows = doing, 0
        self._started_s = time.monotonic()
        self._timer = threading.Timer(quiet_s, self._show)
        self._shown = ExitStack()

    def stage(self, doing: str) -> None:
        self._doing, self._rows = doing, 0

    def rows_read(self, rows: int) -> None:
        self._rows = rows

    def __enter__(self) -> Self:
        if sys.stderr and sys.stderr.isatty():
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._timer.is_alive():
            self._timer.join()
        self._shown.close()

    def __rich__(self) -> str:
        rows = f": {self._rows:,} rows" if self._rows else ""
        return f"{self._doing}{rows} ({time.monotonic() - self._started_s:.0f} s)"

    def _show(self) -> None:
        from rich.console import Console
        from rich.live import Live
        from rich.spinner import Spinner

        console = Console(file=sys.stderr, soft_wrap=True, highlight=False)
        if console.is_dumb_terminal:
            return
        self._shown.enter_context(Live(Spinner("line", self), console=console, transient=True, redirect_stdout=False))
        console.show_cursor()  # A signal would leave it hidden.
        # Live has put itself in sys.stderr, and prints what is written there above its line.
        for handler in logging.getLogger("joulebook").handlers:
            if isinstance(handler, logging.StreamHandler) and (before := handler.setStream(sys.stderr)):
                self._shown.callback(handler.setStream, before)

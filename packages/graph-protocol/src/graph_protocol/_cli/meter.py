"""Telling the user that long work is still going."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from graph_protocol._support.text import printable, shorten

# Seconds before the first report and between later ones. A terminal redraws one line; a log grows.
_TERMINAL_PACE = (0.5, 0.2)
_LOG_PACE = (5.0, 30.0)


@contextmanager
def progress(
    label: str, total: int | None = None, *, delay: float | None = None
) -> Iterator[Callable[[], None]]:
    """Report on stderr while the block runs, and yield a function to call after each step.

    Quick work prints nothing. After `delay` seconds a terminal gets one line, which is redrawn and
    then erased, and a log gets a line now and then. A thread does the printing, so the clock also
    runs during one long call.
    """
    meter = _Meter(label, total, sys.stderr)
    first, later = _TERMINAL_PACE if meter.on_terminal else _LOG_PACE
    thread = threading.Thread(
        target=meter.run, args=(first if delay is None else delay, later), daemon=True
    )
    thread.start()
    try:
        yield meter.advance
    finally:
        meter.finished.set()
        thread.join()


class _Meter:
    def __init__(self, label: str, total: int | None, stream: TextIO) -> None:
        self.on_terminal = stream.isatty()
        self.finished = threading.Event()
        self._label = printable(label)
        self._total = total
        self._stream = stream
        self._done = 0
        self._start = time.monotonic()

    def advance(self) -> None:
        self._done += 1

    def run(self, first: float, later: float) -> None:
        if self.finished.wait(first):
            return
        self._draw()
        while not self.finished.wait(later):
            self._draw()
        if self.on_terminal:
            self._write("\r\x1b[K")

    def _draw(self) -> None:
        steps = "" if self._total is None else f" {self._done:,}/{self._total:,}"
        line = f"{self._label}{steps} ({time.monotonic() - self._start:.0f} s)"
        if self.on_terminal:
            # A line that wraps cannot be redrawn.
            columns = max(shutil.get_terminal_size().columns - 1, 20)
            self._write(f"\r{shorten(line, columns)}\x1b[K")
        else:
            self._write(f"{line}\n")

    def _write(self, text: str) -> None:
        with suppress(OSError):  # The work matters more than news of it.
            print(text, end="", file=self._stream, flush=True)

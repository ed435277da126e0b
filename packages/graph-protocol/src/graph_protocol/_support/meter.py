"""Telling the user that long work is still going."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from graph_protocol._support.text import printable, shorten


@contextmanager
def progress(
    label: str, total: int | None = None, *, delay: float | None = None, to_files: bool = False
) -> Iterator[Callable[[], None]]:
    """Report on stderr while the block runs, and yield a function to call after each step.

    Quick work prints nothing. After `delay` seconds a terminal or a Jupyter notebook gets one line,
    which is redrawn. A pipe or a file gets a line now and then, but only with `to_files`, which is
    for commands: a library logs instead. A thread does the printing, so the clock also runs during
    one long call.
    """
    kind = _meter_for(sys.stderr, to_files)
    if kind is None:
        yield lambda: None
        return
    meter = kind(label, total, sys.stderr)
    first = meter.delay if delay is None else delay
    thread = threading.Thread(target=meter.run, args=(first,), daemon=True)
    thread.start()
    try:
        yield meter.advance
    finally:
        meter.finished.set()
        thread.join()


def _meter_for(stream: TextIO | None, to_files: bool) -> type[_Meter] | None:
    if type(stream).__module__.startswith("ipykernel."):
        return _NotebookMeter
    # A service may have no stderr, a closed one, or an object that only has `write`.
    with suppress(AttributeError, ValueError):
        if stream.isatty():  # type: ignore[union-attr]
            return _TerminalMeter
    return _Meter if to_files else None


class _Meter:
    """It writes lines to a file: the first after `delay` seconds, and then one each `interval`."""

    delay, interval = 5.0, 30.0
    # Work may be nested, or go on in several threads. The meter that has this lock is shown.
    _turn = threading.Lock()

    def __init__(self, label: str, total: int | None, stream: TextIO) -> None:
        self.finished = threading.Event()
        self._label = printable(label)
        self._total = total
        self._stream = stream
        self._done = 0
        self._start = time.monotonic()

    def advance(self) -> None:
        self._done += 1

    def run(self, delay: float) -> None:
        while not self.finished.wait(delay):
            delay = self.interval
            if self._turn.acquire(blocking=False):
                try:
                    self._show()
                finally:
                    self._turn.release()

    def _show(self) -> None:
        self._draw(self._line())
        while not self.finished.wait(self.interval):
            self._draw(self._line())
        self._close()

    def _line(self) -> str:
        steps = "" if self._total is None else f" {self._done:,}/{self._total:,}"
        return f"{self._label}{steps} ({time.monotonic() - self._start:.0f} s)"

    def _draw(self, line: str) -> None:
        self._write(f"{line}\n")

    def _close(self) -> None:
        pass

    def _write(self, text: str) -> None:
        with suppress(OSError, ValueError):  # The work matters more than news of it.
            print(text, end="", file=self._stream, flush=True)


class _TerminalMeter(_Meter):
    delay, interval = 0.5, 0.2

    def _draw(self, line: str) -> None:
        # A line that wraps cannot be redrawn.
        import shutil  # which is slow to import, and needed only on a terminal

        columns = max(shutil.get_terminal_size().columns - 1, 20)
        self._write(f"\r{shorten(line, columns)}\x1b[K")

    def _close(self) -> None:
        self._write("\r\x1b[K")


class _NotebookMeter(_Meter):
    """A notebook can overwrite a line but not erase it, so the last one stays."""

    delay, interval = 0.5, 0.5

    def _draw(self, line: str) -> None:
        self._write(f"\r{line}")

    def _close(self) -> None:
        self._write(f"\r{self._line()}\n")

"""Holding signals back while torch is in the middle of an export's bookkeeping.

A request's timeout is often an exception from a signal handler. Raised at an arbitrary line of
torch, it can leave tracing modes on for good. So the handler runs when the model's own code does.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from irloom._torch import private
from irloom._torch.capture.state.authors import Author, author_of_globals
from irloom._torch.capture.state.watcher import unwatched


class Interrupted(BaseException):
    """Carries what a handler raised out of an export, past any `except Exception`."""


class HeldSignals:
    """`is_in_model` is to be true while the model runs, apart from the time in its ops."""

    def __init__(self) -> None:
        self.is_in_model = False
        self._handlers: dict[int, Callable[..., Any]] = {}
        self._pending: dict[int, types.FrameType | None] = {}

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        try:
            if threading.current_thread() is threading.main_thread():
                for number in signal.valid_signals():
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        signal.signal(number, self._receive)
            yield
        finally:
            self._release()

    def deliver(self) -> None:
        """Run the handlers of the signals so far. They are no part of the trace."""
        while self._pending:
            number, frame = self._pending.popitem()
            try:
                with private.untraced():
                    unwatched(self._handlers[number], number, frame)
            except BaseException as error:
                raise Interrupted(error) from None

    def _receive(self, number: int, frame: types.FrameType | None) -> None:
        is_insistent = number == signal.SIGINT and number in self._pending
        self._pending[number] = frame
        if is_insistent or (self.is_in_model and _is_models(frame)):
            self.deliver()

    def _release(self) -> None:
        try:
            for number, handler in self._handlers.items():
                if signal.getsignal(number) == self._receive:
                    signal.signal(number, handler)
        except BaseException as error:  # from a handler that is back in its place
            self._release()
            raise Interrupted(error) from None
        self.deliver()


def _is_models(frame: Any) -> bool:
    """Whether the model's code is running, or waiting in the standard library."""
    while frame.f_globals.get("__name__", "").partition(".")[0] in sys.stdlib_module_names:
        frame = frame.f_back
    return author_of_globals(frame.f_globals) is not Author.RUNTIME

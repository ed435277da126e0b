"""Keeping an export to its own thread, and out of forked processes.

`torch.export` keeps its state in globals, so only one thread exports at a time. Others go on
running fused and plain modules meanwhile.
"""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from irloom._torch import private
from irloom._torch.capture.state.authors import Author, author_of_globals

# How long a fork waits for another thread's export, which could itself be waiting for the fork.
_FORK_WAIT_SECONDS = 20
# These do what they do in eager only if they are told that nothing is being compiled.
_EAGER_MODULES = ("torch.nn.modules.", "transformers.utils.output_capturing")


class _Thread(threading.local):
    is_exporting = False
    has_lock_for_fork = False
    # Whether the user's code has asked if it is being compiled.
    has_asked = False


thread = _Thread()


class _Process:
    lock = threading.RLock()
    # Whether this is a worker that was forked with torch in the middle of an export.
    is_torn = False


def refusal() -> str | None:
    """Why this process cannot export."""
    return "the process was forked in the middle of an export" if _Process.is_torn else None


def turn_to_export() -> Any:
    """A context that only one thread is in at a time."""
    return _Process.lock


@contextlib.contextmanager
def exporting() -> Iterator[None]:
    try:
        thread.is_exporting, thread.has_asked = True, False
        with (
            private.export_confined(lambda: thread.is_exporting, _is_compiling),
            private.numbers_as_text(_is_user_formatting),
        ):
            yield
    finally:
        thread.is_exporting = False


def _is_compiling() -> bool:
    """Whoever asks is told no, and takes eager's path, unless it is a library in the export.

    A library asks so as to skip what cannot be traced, and computes the same either way.
    """
    frame: Any = sys._getframe(2)
    if frame.f_code.co_name == "is_fx_symbolic_tracing":  # which is true of any other FX tracing
        return True
    if not thread.is_exporting:
        return False
    while frame.f_code.co_name.lstrip("_").startswith("is_"):  # a helper, asking for its caller
        frame = frame.f_back
    if author_of_globals(frame.f_globals) is Author.USER:
        thread.has_asked = True
        return False
    return not frame.f_globals["__name__"].startswith(_EAGER_MODULES)


def _is_user_formatting() -> bool:
    """The user's code may make a key of a number. Libraries put numbers only in their messages."""
    return thread.is_exporting and author_of_globals(sys._getframe(2).f_globals) is Author.USER


def _is_not_exporting(record: logging.LogRecord) -> bool:
    return not thread.is_exporting


# It logs a traceback for each bad request, which then gets the module's own error.
logging.getLogger("torch._subclasses.fake_tensor").addFilter(_is_not_exporting)


def _before_fork() -> None:
    thread.has_lock_for_fork = _Process.lock.acquire(timeout=_FORK_WAIT_SECONDS)


def _after_fork_in_parent() -> None:
    if thread.has_lock_for_fork:
        _Process.lock.release()


def _after_fork_in_child() -> None:
    _Process.lock = threading.RLock()
    _Process.is_torn |= not thread.has_lock_for_fork


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=_after_fork_in_parent,
        after_in_child=_after_fork_in_child,
    )

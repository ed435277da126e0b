"""Keeping other threads' calls out while a module is being exported.

Exporting puts fake tensors in the place of a module's weights, and patches `nn.Module` for the
whole process. This is a readers-writer lock whose readers pay only for two list operations.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

_POLL_SECONDS = 1e-3

_writer = threading.RLock()
_exporters: list[int] = []  # the thread that holds `_writer`, once for each time that it does
_callers: list[int] = []  # a thread for each call under way


def enter_call() -> int:
    """Wait for any export, and return what `leave_call` takes."""
    own = threading.get_ident()
    is_nested = own in _callers
    _callers.append(own)
    if _exporters and own not in _exporters and not is_nested:
        _callers.remove(own)
        with _writer:
            _callers.append(own)
    return own


leave_call = _callers.remove


@contextlib.contextmanager
def exclusively() -> Iterator[None]:
    """Wait until no other thread is in a call, and hold new ones back."""
    own = threading.get_ident()
    # Two threads that both want to export must not wait for each other's calls.
    withdrawn = [own] * _callers.count(own)
    for thread in withdrawn:
        _callers.remove(thread)
    try:
        with _writer:
            _exporters.append(own)
            try:
                while _callers:
                    time.sleep(_POLL_SECONDS)
                yield
            finally:
                _exporters.pop()
                _callers.extend(withdrawn)
                withdrawn = []
    finally:
        _callers.extend(withdrawn)

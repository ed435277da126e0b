"""Keeping signals out of llvmlite.

Python runs a signal's handler between any two bytecodes, and Ctrl-C's raises. In llvmlite that can
leave its lock held or an object freed twice, and in one of its finalizers the exception is lost.
Handlers run only on the main thread, so that thread has another one call llvmlite, and waits.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")


def off_main_thread(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """After Ctrl-C the caller raises at once, and the function runs on to its end by itself."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        if threading.current_thread() is not threading.main_thread():
            return function(*args, **kwargs)
        results: list[_T] = []
        errors: list[BaseException] = []
        running = threading.Lock()

        def run() -> None:
            try:
                results.append(function(*args, **kwargs))
            except BaseException as error:
                errors.append(error)
            running.release()

        thread = threading.Thread(target=run, name="gpu_vectorize compiler")
        running.acquire()
        try:
            thread.start()
        except RuntimeError:  # the system has no thread to spare, or Python is shutting down
            return function(*args, **kwargs)
        running.acquire()  # after an interrupted `join`, Python would not wait for it at exit
        thread.join()
        if errors:
            raise errors.pop()
        return results.pop()

    return call

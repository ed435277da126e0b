"""A compile error as the user should see it: without the compiler's frames, and at their line."""

from __future__ import annotations

import functools
import linecache
import sys
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gpu_vectorize._python.errors import CompileError, Place, library_of, seen_from

_P = ParamSpec("_P")
_T = TypeVar("_T")


def short_traceback(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Mark a public entry point. A call of a vectorized function does the same in line."""

    @functools.wraps(function)
    def entry(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        __tracebackhide__ = True
        try:
            return function(*args, **kwargs)
        except CompileError as error:
            raise for_the_user(error) from None

    return entry


def for_the_user(error: CompileError) -> CompileError:
    """The error to raise from a public entry point.

    One in a library's function that the user vectorized as it is moves to the line of their call.
    """
    library = library_of(error.place.filename)
    for frame, line in traceback.walk_stack(sys._getframe()) if library else ():
        filename = frame.f_code.co_filename
        owner = library_of(filename)
        if owner == library != "gpu_vectorize":
            break  # the library made the call itself
        if owner is None:
            text = linecache.getline(filename, line).rstrip()
            start = len(text) - len(text.lstrip())
            return seen_from(Place(filename, line, text, start + 1, len(text) - start), error)
    return error.with_traceback(None)

"""Telling why an export failed."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator

from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from irloom._torch.capture.state.authors import Author, author_of_class, author_of_globals


def interruption(error: BaseException) -> BaseException | None:
    """What stopped an export from outside, such as a timeout. torch may have wrapped it."""
    for each in _chain(error):
        frames = [frame for frame, _ in traceback.walk_tb(each.__traceback__)]
        if isinstance(each, TimeoutError | MemoryError):
            return each
        # torch does not raise a user's class of exception. Another thread has sent it.
        is_foreign = author_of_class(type(each)) is not Author.RUNTIME
        if is_foreign and frames and author_of_globals(frames[-1].f_globals) is Author.RUNTIME:
            return each
    return None


def depends_on_data(error: BaseException) -> bool:
    """Whether the trace stopped where Python needed a tensor's value, as it would each time."""
    return any(isinstance(each, GuardOnDataDependentSymNode) for each in _chain(error))


def explanation(name: str, error: BaseException) -> str:
    """The cause, the last line of the model that ran, and what to do."""
    cause = str(error).strip().partition("\n")[0][:200].rstrip(". ") or type(error).__name__
    if depends_on_data(error):
        cause = "it has data-dependent control flow or sizes"
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        is_plumbing = frame.f_globals.get("__name__") == "torch.nn.modules.module"
        if author_of_globals(frame.f_globals) is not Author.RUNTIME and not is_plumbing:
            place = f" (in {frame.f_code.co_qualname}, {frame.f_code.co_filename}:{line})"
    return (
        f"torch.export cannot trace {name}: {cause}{place}. "
        'Try torch.compile(model, backend="irloom"), which runs what it cannot trace in Python'
    )


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An exception and those that led to it, up to any that the caller is handling."""
    while error is not None and error is not sys.exception():
        yield error
        error = error.__cause__ or error.__context__

"""The two reasons not to read an archive."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from graph_protocol._support import shorten


class ArchiveError(Exception):
    """The archive is damaged, or beyond a limit. `place` grows as the error leaves each level."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause, self.place = cause, ""

    def __str__(self) -> str:
        return f"{self.cause} (in {self.place})" if self.place else self.cause


class NeedsTrust(ArchiveError):
    """The archive has something that is not known to be harmless."""


@contextmanager
def inside(entry: str) -> Iterator[None]:
    """Name the archive's entry in any error."""
    try:
        yield
    except ArchiveError as error:
        field = error.place.removeprefix(".")
        error.place = f"{entry}, at {shorten(field, 200)}" if field else entry
        raise


def quoted(value: object) -> str:
    """Something from the file, for one line of a message."""
    return shorten(repr(value), 100)
